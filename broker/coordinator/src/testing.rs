//! What the tests of both coordinators share.

use evenkeel_metadata::{ClusterState, Entry, MetadataRecord, Partition, PartitionId, TopicId};

use crate::{Context, Machine};

/// Applies these records as the cluster's next version.
pub(crate) fn apply(cluster: &mut ClusterState, records: impl IntoIterator<Item = MetadataRecord>) {
    let entry = Entry { base_version: cluster.version(), records: Vec::from_iter(records) };
    cluster.apply(&entry).unwrap();
}

/// Replaces any topic of that name.
pub(crate) fn create_topic(cluster: &mut ClusterState, name: &str, partitions: i32) {
    let id = TopicId::from_u128(u128::from(cluster.version()) + 1);
    let removed = cluster.topic_named(name).map(|old| MetadataRecord::TopicRemoved(old.id));
    let created = MetadataRecord::Topic { id, name: name.to_owned() };
    let partitions = (0..partitions).map(|index| {
        MetadataRecord::Partition(PartitionId { topic: id, index }, Partition::default())
    });
    apply(cluster, removed.into_iter().chain([created]).chain(partitions));
}

/// Lets `ms` go by from the time in `cx`, with a stop at each timeout on the way.
pub(crate) fn pass(machine: &mut impl Machine, mut cx: Context<'_>, ms: u64) {
    let until_ms = cx.monotonic_ms + ms;
    while let Some(due_ms) = machine.next_timeout_ms().filter(|&due_ms| due_ms <= until_ms) {
        let step_ms = due_ms.saturating_sub(cx.monotonic_ms);
        cx.monotonic_ms += step_ms;
        cx.unix_ms += step_ms as i64;
        machine.handle_timeouts(cx);
        assert!(machine.next_timeout_ms().is_none_or(|ms| ms > cx.monotonic_ms), "it would spin");
    }
}
