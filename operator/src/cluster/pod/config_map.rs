//! The ConfigMap that lets a pod start, and that goes when the pod goes.

use std::collections::BTreeMap;

use evenkeel_crds::KafkaCluster;
use evenkeel_protocol::properties::escape;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{Resource, ResourceExt};

use crate::{
    cluster::{names, pod_state::config_of},
    owned,
};

pub const CONFIG_FILE: &str = "server.properties";
/// These two depend on the node, so the containers' variables of the same names come from here.
pub const RACK: &str = "EVENKEEL_RACK";
pub const EXTERNAL_ADDRESS: &str = "KAFKA_EXTERNAL_ADDRESS";

/// `rack` is empty if the pod's node has none.
pub fn config_map(cluster: &KafkaCluster, pod: &Pod, name: String, rack: &str) -> ConfigMap {
    let config = config_of(pod);
    let mut settings: Vec<_> = config.iter().map(|(key, value)| (&**key, &*value.0)).collect();
    settings.extend((!rack.is_empty()).then_some(("broker.rack", rack)));
    settings.push(("auto.leader.rebalance.enable", "false"));
    let file = settings.iter().map(|(key, value)| format!("{}={}\n", escape(key), escape(value)));
    let mut data =
        BTreeMap::from([(CONFIG_FILE.into(), file.collect()), (RACK.into(), rack.into())]);
    let address = pod.annotations().get(names::EXTERNAL_ADDRESS);
    data.extend(address.map(|address| (EXTERNAL_ADDRESS.into(), address.clone())));
    let mut metadata = owned::metadata(cluster, name);
    metadata.owner_references = Some(pod.owner_ref(&()).into_iter().collect());
    ConfigMap { metadata, immutable: Some(true), data: Some(data), binary_data: None }
}
