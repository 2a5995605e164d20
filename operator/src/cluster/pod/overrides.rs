//! Reads `spec.podTemplate` and `spec.resources`, which the schema leaves unchecked.

use evenkeel_crds::KafkaClusterSpec;
use k8s_openapi::api::core::v1::{Container, PodTemplateSpec, ResourceRequirements};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::cluster::names::CONTAINER;

/// The user's additions to each pod.
#[derive(Debug)]
pub struct Overrides {
    /// The template without the broker's container.
    pub pod: PodTemplateSpec,
    /// What is merged into the broker's container.
    pub broker: Container,
}

impl Overrides {
    /// The error names the field at fault.
    pub fn parse(spec: &KafkaClusterSpec) -> Result<Self, String> {
        let mut pod: PodTemplateSpec = strictly("spec.podTemplate", &spec.pod_template)?;
        let resources: ResourceRequirements = strictly("spec.resources", &spec.resources)?;
        let pod_spec = pod.spec.get_or_insert_default();
        let at = pod_spec.containers.iter().position(|container| container.name == CONTAINER);
        let mut broker = at.map(|at| pod_spec.containers.remove(at)).unwrap_or_default();

        let mut volumes = pod_spec.volumes.iter().flatten();
        let mut init_containers = pod_spec.init_containers.iter().flatten();
        let sets_command = broker.command.is_some() || broker.args.is_some();
        let sets_restart_policy = pod_spec.restart_policy.as_ref().is_some_and(|it| it != "Always");
        let has_our_volume = volumes.any(|volume| volume.name.starts_with("evenkeel-"));
        let has_broker_init = init_containers.any(|container| container.name == CONTAINER);
        let refused = [
            (broker.image.is_some(), "the broker's image; use spec.image"),
            (broker.resources.is_some(), "the broker's resources; use spec.resources"),
            (sets_command, "the broker's command or args; use spec.config"),
            (pod_spec.hostname.is_some() || pod_spec.subdomain.is_some(), "hostname or subdomain"),
            (sets_restart_policy, "restartPolicy"),
            (has_our_volume, "a volume whose name starts with evenkeel-"),
            (has_broker_init, "an init container named broker; list it under containers"),
        ];
        if let Some((_, what)) = refused.iter().find(|(found, _)| *found) {
            return Err(format!("spec.podTemplate may not set {what}"));
        }
        broker.name = CONTAINER.to_owned();
        broker.resources = Some(resources);
        Ok(Self { pod, broker })
    }
}

/// Parses, and refuses the misspelt fields that serde would drop in silence.
fn strictly<T: DeserializeOwned + Serialize>(
    field: &str,
    written: &Map<String, Value>,
) -> Result<T, String> {
    let written = Value::Object(written.clone());
    let parsed: T = T::deserialize(&written).map_err(|error| format!("{field}: {error}"))?;
    let kept = serde_json::to_value(&parsed).map_err(|error| format!("{field}: {error}"))?;
    match dropped(&written, &kept) {
        Some(path) => Err(format!("{field}{path} is not a known field")),
        None => Ok(parsed),
    }
}

/// The path of the first field of `written` that `kept` lacks.
fn dropped(written: &Value, kept: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => {
            fields.iter().filter(|(_, value)| !value.is_null()).find_map(|(name, value)| {
                let rest =
                    kept.get(name).map_or(Some(String::new()), |kept| dropped(value, kept))?;
                Some(format!(".{name}{rest}"))
            })
        }
        Value::Array(items) => (0..items.len())
            .find_map(|at| Some(format!("[{at}]{}", dropped(&items[at], &kept[at])?))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(spec: &str) -> Result<Overrides, String> {
        Overrides::parse(&evenkeel_crds::yaml::from_str(spec).unwrap())
    }

    #[test]
    fn a_misspelt_field_is_named() {
        let error = parse("podTemplate: {spec: {containers: [{name: app, imag: x}]}}").unwrap_err();
        assert_eq!(error, "spec.podTemplate.spec.containers[0].imag is not a known field");
    }

    #[test]
    fn what_another_field_owns_is_refused() {
        let error =
            parse("podTemplate: {spec: {containers: [{name: broker, image: x}]}}").unwrap_err();
        assert!(error.contains("use spec.image"), "{error}");
    }

    #[test]
    fn quantities_need_no_quotes() {
        let template = parse("resources: {requests: {cpu: 0.5}, limits: {cpu: 2}}").unwrap();
        let resources = serde_json::to_value(template.broker.resources).unwrap();
        assert_eq!(
            resources,
            serde_json::json!({"requests": {"cpu": "0.5"}, "limits": {"cpu": "2"}})
        );
    }
}
