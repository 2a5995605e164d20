//! Which brokers should lead, and which should not.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Broker, BrokerId, Partition, Snapshot};

/// Orders replica lists. Kafka elects the first replica that is in sync, so the order holds through
/// restarts, and it decides nothing about where replicas are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LeaderPolicy {
    /// These lead nothing that another replica can.
    pub demoted: BTreeSet<BrokerId>,
    /// Brokers in these racks come before the others.
    pub preferred_racks: BTreeSet<String>,
}

impl LeaderPolicy {
    /// Whether every broker ranks the same.
    pub fn is_empty(&self) -> bool {
        self.demoted.is_empty() && self.preferred_racks.is_empty()
    }

    /// A replica list is in order when its brokers' ranks never fall.
    pub fn rank(&self, broker: &Broker) -> (bool, bool) {
        let is_preferred = broker.rack.as_ref().is_some_and(|it| self.preferred_racks.contains(it));
        (self.demoted.contains(&broker.id), !is_preferred)
    }

    /// Whether broker `id` could lead the partition, and ranks before its leader.
    pub(crate) fn prefers(&self, id: BrokerId, partition: &Partition, snapshot: &Snapshot) -> bool {
        let rank = |id| snapshot.broker(id).map(|broker| self.rank(broker));
        partition.is_in_sync(id)
            && snapshot.takes_writes(id)
            && rank(id) < partition.leader.and_then(rank)
    }
}
