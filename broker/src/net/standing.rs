//! What a broker says of its copy of the metadata. Without a controller it serves no Kafka request,
//! and that is when the operator must know.

use evenkeel_metadata::BrokerId;
use evenkeel_peer::PeerId;
use serde_json::{Value, json};

use crate::broker::Broker;

/// As many as a KafkaCluster's status lists.
const MOST_STRANDED: usize = 2000;

/// `stranded` are the partitions that only the brokers in `without` could lead.
pub(super) async fn describe(broker: &Broker, without: &[BrokerId]) -> anyhow::Result<Value> {
    let (control, has_controller) = (&broker.control, broker.control.is_in_touch());
    let state = if has_controller { control.state() } else { control.newest_state().await?.into() };
    let pair = |peer: PeerId| json!([peer.node, peer.disk.to_string()]);
    let quorums = control.quorums().into_iter().map(|it| Vec::from_iter(it.into_iter().map(pair)));
    let stranded = (!without.is_empty()).then(|| state.partitions()).into_iter().flatten();
    let stranded = stranded
        .filter(|(_, it)| it.isr.iter().chain(&it.eligible).all(|id| without.contains(id)))
        .map(|(id, _)| state.partition_name(id).to_string());
    Ok(json!({
        "disk": broker.replicas.peers.id().disk.to_string(),
        "last": control.last_entry(),
        "quorums": Vec::from_iter(quorums),
        "registered": Vec::from_iter(state.brokers().map(|it| pair(it.into()))),
        "hasController": has_controller,
        "stranded": Vec::from_iter(stranded.take(MOST_STRANDED)),
    }))
}
