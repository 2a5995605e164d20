//! Choosing brokers for new replicas, and checking a user's choice.

use std::collections::BTreeSet;

use evenkeel_placement::{Candidate, Location, extend, place};

use super::Controller;
use crate::error::refuse;
use crate::{ApiError, BrokerId, BrokerInfo, ClusterState};

impl ClusterState {
    pub(super) fn location_of(&self, id: BrokerId) -> Location<'_> {
        Location { rack: self.broker(id).and_then(BrokerInfo::rack), node: self.node_of(id) }
    }
}

impl Controller {
    /// The brokers that may be given new replicas, up or not.
    pub(super) fn uncordoned(&self) -> impl Iterator<Item = &BrokerInfo> {
        self.state().brokers().filter(|broker| !self.state().is_cordoned(broker.id()))
    }

    /// The uncordoned brokers that are active and have a working disk, or the others.
    pub(super) fn candidates(&self, active: bool) -> Vec<Candidate> {
        let candidate = |broker: &BrokerInfo| {
            let load = self.state().load(broker.id());
            let rack = broker.registration.rack.clone();
            let node = self.state().node_of(broker.id()).map(String::from);
            Candidate {
                id: broker.id(),
                rack,
                node,
                preferred: load.preferred,
                replicas: load.replicas,
            }
        };
        let is_sound =
            |it: &BrokerInfo| it.is_active() && self.state().disk_fault(it.id()).is_none();
        // With every disk full, the first group to read still needs its offsets topic.
        let has_choice = self.uncordoned().any(is_sound);
        let is_fit = |it: &BrokerInfo| if has_choice { is_sound(it) } else { it.is_active() };
        self.uncordoned().filter(|broker| is_fit(broker) == active).map(candidate).collect()
    }

    /// Replicas for new partitions. As in Kafka, a broker that is down gets some only when too few
    /// are up.
    pub(super) fn place(
        &self,
        count: usize,
        factor: usize,
    ) -> Result<Vec<Vec<BrokerId>>, ApiError> {
        let (mut up, mut down) = (self.candidates(true), self.candidates(false));
        let usable = up.len() + down.len();
        if factor > usable {
            let cordoned = match self.state().brokers().count() - usable {
                0 => String::new(),
                cordoned => format!(", besides {cordoned} cordoned"),
            };
            refuse!(
                InvalidReplicationFactor,
                "Replication factor {factor} is more than the {usable} registered broker(s){cordoned}."
            );
        }
        let on_live_brokers = factor.min(up.len());
        let Ok(mut partitions) = place(&mut up, count, on_live_brokers) else {
            refuse!(InvalidReplicationFactor, "Every broker is fenced, stopping or cordoned.");
        };
        for replicas in partitions.iter_mut().filter(|replicas| replicas.len() < factor) {
            extend(&mut down, replicas, factor, |id| self.state().location_of(id));
        }
        Ok(partitions)
    }

    /// Checks the replicas that a user gave. Like Kafka, this refuses a cordoned broker even
    /// where it has a replica already.
    pub(super) fn check_replicas(&self, replicas: &[BrokerId]) -> Result<(), ApiError> {
        if replicas.is_empty() {
            refuse!(InvalidReplicaAssignment, "The replica list is empty.");
        }
        let mut seen = BTreeSet::new();
        for &id in replicas {
            if self.state().broker(id).is_none() {
                refuse!(InvalidReplicaAssignment, "Broker {id} is not registered.");
            }
            if self.state().is_cordoned(id) {
                refuse!(InvalidReplicaAssignment, "Broker {id} is cordoned.");
            }
            if !seen.insert(id) {
                refuse!(InvalidReplicaAssignment, "The replica list names broker {id} twice.");
            }
        }
        Ok(())
    }

    /// Checks the replicas that a user gave for new partitions.
    pub(super) fn check_placement(
        &self,
        partitions: &[Vec<BrokerId>],
        factor: usize,
    ) -> Result<(), ApiError> {
        for replicas in partitions {
            self.check_replicas(replicas)?;
            if replicas.len() != factor {
                refuse!(
                    InvalidReplicaAssignment,
                    "{replicas:?} has {} replica(s), but the topic's other partitions have {factor}.",
                    replicas.len()
                );
            }
            if !replicas.iter().any(|&id| self.state().is_active(id)) {
                refuse!(
                    InvalidReplicaAssignment,
                    "Brokers {replicas:?} are all fenced or stopping."
                );
            }
        }
        Ok(())
    }
}
