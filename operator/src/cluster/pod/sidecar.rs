//! What an application's containers get from the broker beside them.

use evenkeel_crds::KafkaCluster;
use evenkeel_planner::BrokerId;
use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
use serde_json::json;

use super::config_map::RACK;
use crate::cluster::{
    api::typed,
    names::{self, CLIENT_PORT},
};

/// Annotations that have Istio and Linkerd start their proxies before the broker, which needs them.
pub const NATIVE_PROXY: [&str; 2] =
    ["sidecar.istio.io/nativeSidecar", "config.alpha.linkerd.io/proxy-enable-native-sidecar"];

const LOGIN_DIR: &str = "/etc/evenkeel/login";
const LOGIN_VOLUME: &str = "evenkeel-login";

/// Gives the variables, and the login of `sidecarUser`, to the containers of the user's `spec`.
pub fn connect(spec: &mut PodSpec, cluster: &KafkaCluster, id: BrokerId, config_map: &str) {
    let mut variables: Vec<EnvVar> = typed(json!([
        {"name": "KAFKA_BOOTSTRAP_SERVERS", "value": format!("localhost:{CLIENT_PORT}")},
        {"name": "EVENKEEL_BROKER_ID", "value": id.to_string()},
        {"name": RACK, "valueFrom": {"configMapKeyRef": {"name": config_map, "key": RACK}}},
        {"name": "EVENKEEL_CLIENT_RACK", "value": format!("$({RACK})@{id}")},
    ]));
    let user = cluster.spec.sidecar_user.as_ref().filter(|_| !spec.containers.is_empty());
    if let Some(user) = user {
        variables.push(typed(json!({"name": "EVENKEEL_LOGIN_DIR", "value": LOGIN_DIR})));
        let secret = json!({"secretName": names::user(cluster, user), "defaultMode": 0o440});
        let volume = json!({"name": LOGIN_VOLUME, "secret": secret});
        spec.volumes.get_or_insert_default().push(typed(volume));
    }
    for container in &mut spec.containers {
        let own = container.env.take().unwrap_or_default();
        // Ours come first, so that the container's own can refer to them.
        let mut all = variables.clone();
        all.retain(|ours| own.iter().all(|theirs| theirs.name != ours.name));
        all.extend(own);
        container.env = Some(all);
        if user.is_some() {
            let mount = json!({"name": LOGIN_VOLUME, "mountPath": LOGIN_DIR, "readOnly": true});
            container.volume_mounts.get_or_insert_default().push(typed(mount));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_application_gets_only_its_own_login_and_keeps_its_own_variables() {
        let connected = |spec: &str| {
            let cluster = KafkaCluster::new("demo", evenkeel_crds::yaml::from_str(spec).unwrap());
            let own = json!([{"name": "KAFKA_BOOTSTRAP_SERVERS", "value": "other:1"}]);
            let mut pod = typed(json!({"containers": [{"name": "app", "env": own}]}));
            connect(&mut pod, &cluster, 2, "map");
            pod
        };
        let plain = connected("{}");
        let env = plain.containers[0].env.iter().flatten();
        assert_eq!(
            Vec::from_iter(env.map(|it| (it.name.as_str(), it.value.as_deref()))),
            [
                ("EVENKEEL_BROKER_ID", Some("2")),
                (RACK, None),
                ("EVENKEEL_CLIENT_RACK", Some("$(EVENKEEL_RACK)@2")),
                ("KAFKA_BOOTSTRAP_SERVERS", Some("other:1"))
            ]
        );
        assert_eq!(plain.volumes, None);
        let volumes = json!(connected("sidecarUser: shop").volumes);
        assert_eq!(volumes[0]["secret"]["secretName"], "demo-user-shop");
    }
}
