//! The first entry of a cluster that is revived from one broker's copy of the metadata.

use crate::{BrokerInfo, ClusterState, Entry, MetadataRecord, Partition};

/// Entries that the copy lacks may have given out epochs and producer ids. Revival skips past them.
const LEADER_EPOCH_LEAP: i32 = 1000;
const PRODUCER_ID_LEAP: i64 = 1 << 32;

impl ClusterState {
    /// Fences every broker in one step, so that every in-sync replica stays eligible. Fenced one
    /// by one, a survivor could leave the ISR first, and only lost replicas would remain.
    pub fn revival(&self) -> Entry {
        let brokers = self.brokers().map(|broker| BrokerInfo { fenced: true, ..broker.clone() });
        let partitions = self.partitions().map(|(id, old)| {
            let stopped = Partition {
                isr: Vec::new(),
                eligible: [&old.isr[..], &old.eligible].concat(),
                leader: None,
                successor: None,
                leader_epoch: old.leader_epoch + LEADER_EPOCH_LEAP,
                partition_epoch: old.partition_epoch + 1,
                ..old.clone()
            };
            MetadataRecord::Partition(id, stopped)
        });
        let records = (brokers.map(|broker| MetadataRecord::Broker(broker.into())))
            .chain(partitions)
            .chain([MetadataRecord::NextProducerId(self.next_producer_id() + PRODUCER_ID_LEAP)]);
        Entry { base_version: self.version(), records: records.collect() }
    }
}
