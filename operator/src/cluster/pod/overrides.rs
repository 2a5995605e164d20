//! Reads `podTemplate` and `resources`, of the spec and of pools, which the schema leaves unchecked.

use evenkeel_crds::KafkaCluster;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{Container, PodTemplateSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::cluster::names::CONTAINER;

/// Without requests, a pod is the first to be evicted. These let a small cluster start anywhere.
const DEFAULT_REQUESTS: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "256Mi")];

/// The user's additions to each pod.
#[derive(Debug)]
pub struct Overrides {
    /// The template without the broker's container.
    pub pod: PodTemplateSpec,
    /// What is merged into the broker's container.
    pub broker: Container,
}

impl Overrides {
    /// Those of a broker in this pool. The error names the field at fault.
    pub fn parse(cluster: &KafkaCluster, pool: Option<&str>) -> Result<Self, String> {
        let spec = &cluster.spec;
        let mut all = Self::of_template("spec", &spec.pod_template)?;
        let mut resources: ResourceRequirements = strictly("spec.resources", &spec.resources)?;
        if let Some(pool) = cluster.pool(pool) {
            let owner = format!("spec.pools[{}]", pool.name);
            let own = Self::of_template(&owner, &pool.pod_template)?;
            all.pod.merge_from(own.pod);
            all.broker.merge_from(own.broker);
            if !pool.resources.is_empty() {
                resources = strictly(&format!("{owner}.resources"), &pool.resources)?;
            }
        }
        // Kubernetes takes a limit for the request too.
        let is_limited =
            |name: &str| resources.limits.as_ref().is_some_and(|it| it.contains_key(name));
        for (name, amount) in DEFAULT_REQUESTS.into_iter().filter(|(name, _)| !is_limited(name)) {
            let requests = resources.requests.get_or_insert_default();
            requests.entry(name.to_owned()).or_insert(Quantity(amount.to_owned()));
        }
        all.broker.resources = Some(resources);
        Ok(all)
    }

    /// What is wrong with those of any pool, or of none.
    pub fn fault(cluster: &KafkaCluster) -> Option<String> {
        let pools = cluster.spec.pools.iter().map(|pool| Some(pool.name.as_str()));
        [None].into_iter().chain(pools).find_map(|pool| Self::parse(cluster, pool).err())
    }

    fn of_template(owner: &str, template: &Map<String, Value>) -> Result<Self, String> {
        let mut pod: PodTemplateSpec = strictly(&format!("{owner}.podTemplate"), template)?;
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
            return Err(format!("{owner}.podTemplate may not set {what}"));
        }
        broker.name = CONTAINER.to_owned();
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
        let cluster = KafkaCluster::new("demo", evenkeel_crds::yaml::from_str(spec).unwrap());
        Overrides::parse(&cluster, Some("large"))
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
            serde_json::json!({"requests": {"cpu": "0.5", "memory": "256Mi"}, "limits": {"cpu": "2"}})
        );
    }

    #[test]
    fn a_pool_adds_to_the_template_and_replaces_the_resources() {
        let merged = parse(
            "{resources: {requests: {cpu: 4}}, pools: [
               {name: large, brokers: 1, resources: {limits: {memory: 128Mi}},
                podTemplate: {spec: {nodeSelector: {b: '2'}}}}],
              podTemplate: {spec: {nodeSelector: {a: '1'}, priorityClassName: high}}}",
        )
        .unwrap();
        assert_eq!(
            serde_json::json!(merged.pod.spec),
            serde_json::json!({"containers": [], "nodeSelector": {"b": "2"}, "priorityClassName": "high"})
        );
        assert_eq!(
            serde_json::json!(merged.broker.resources),
            serde_json::json!({"requests": {"cpu": "100m"}, "limits": {"memory": "128Mi"}})
        );
        let error =
            parse("pools: [{name: large, brokers: 1, podTemplate: {sepc: {}}}]").unwrap_err();
        assert_eq!(error, "spec.pools[large].podTemplate.sepc is not a known field");
    }
}
