//! Keeping `lost.records`, by which a loss stays visible until a person has accepted it.

use super::Controller;
use crate::lost_records::{LOST_RECORDS, LostRecords};
use crate::{BrokerId, ConfigOwner, MetadataRecord, PartitionId};

impl Controller {
    /// Raft has seen a broker's log go back, so its replicas are old copies too.
    pub fn handle_restored(&mut self, broker: BrokerId) {
        self.restored.insert(broker);
    }

    /// Whether an unclean stop can cost this replica committed records. Its static configs are
    /// taken to be this broker's.
    pub(super) fn caches_writes(&self, id: PartitionId, broker: BrokerId) -> bool {
        let config = self.state().topic_config(id.topic, broker, &self.fixed);
        config.write_caching && !config.internal && config.flush_messages != Some(1)
    }

    /// Adds partitions, each with the first offset that may be lost.
    pub(super) fn list_losses(&mut self, losses: Vec<(PartitionId, i64)>) {
        let (state, owner) = (self.state(), ConfigOwner::Cluster);
        let old = state.overrides(owner).get(LOST_RECORDS).map_or("", String::as_str);
        let mut lost = LostRecords::parse(old).unwrap_or_default();
        for (id, offset) in losses.into_iter().filter(|(id, _)| state.partition(*id).is_some()) {
            lost.add(state.partition_name(id), offset);
        }
        let new = lost.to_string();
        if new != old && state.format_level() >= 2 {
            self.draft.write(MetadataRecord::Config {
                owner,
                name: LOST_RECORDS.into(),
                value: Some(new),
            });
        }
    }
}
