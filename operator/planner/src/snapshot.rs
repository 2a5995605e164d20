//! A cluster's brokers and partitions at one moment. Its serde form is the snapshot file.

use std::collections::BTreeMap;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// A broker's `node.id`.
pub type BrokerId = i32;

/// Where every replica is, and what it weighs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Every broker that is registered or named in a replica list, live or not.
    pub brokers: Vec<Broker>,
    /// Every partition, those of internal topics included.
    pub partitions: Vec<Partition>,
}

/// One broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Broker {
    /// Its `node.id`.
    pub id: BrokerId,
    /// Its `broker.rack`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rack: Option<String>,
    /// The machine that it runs on: its `broker.node`. Without one, it has a node of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The size of its disks. Unknown for a dead broker, and before Kafka 3.3 (KIP-827).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<u64>,
    /// The room left on its disks, which other files may share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    /// Fair shares are in proportion to this. Without one, it counts as the lightest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<u64>,
    /// It is fenced or gone: it keeps its replicas, but can't copy new ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub down: bool,
    /// It is meant to get no new replicas (KIP-1066).
    #[serde(default, skip_serializing_if = "is_default")]
    pub cordoned: bool,
    /// Its log directories, if it reported them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<Disk>,
    /// How many replicas it holds of each topic that the login may not describe.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hidden_replicas: BTreeMap<String, usize>,
    /// The login may not describe every topic, and this broker didn't list all that it holds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub may_hide_replicas: bool,
}

/// One log directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    /// Where it is on its broker.
    pub path: String,
    /// The size of its volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<u64>,
    /// The room left on its volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    /// It returns errors, or doesn't answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed: bool,
    /// It is meant to get no new replicas (KIP-1066).
    #[serde(default, skip_serializing_if = "is_default")]
    pub cordoned: bool,
    /// An earlier directory of the broker's that is on the same volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub same_volume_as: Option<String>,
}

/// A copy of a replica that will take its place, in another log directory of its broker (KIP-113).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FutureReplica {
    /// That directory.
    pub path: String,
    /// How much it holds so far.
    pub size_bytes: u64,
}

/// One partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Partition {
    /// Its topic's name.
    pub topic: String,
    /// Its index in the topic.
    pub partition: i32,
    /// Its replicas, the preferred leader first. Mid-move: the target, then those being removed.
    pub replicas: Vec<BrokerId>,
    /// The size of one complete replica, without what only an object store has.
    pub size_bytes: u64,
    /// If it is tiered: what a new replica would copy from the leader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub local_bytes: Option<u64>,
    /// How fast producers write to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes_in_per_second: u64,
    /// How fast consumer groups read it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes_out_per_second: u64,
    /// `None` if it has no leader, or if a snapshot file leaves it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leader: Option<BrokerId>,
    /// The replicas that are not in the ISR.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub out_of_sync: Vec<BrokerId>,
    /// The replicas that a running move adds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adding: Vec<BrokerId>,
    /// The replicas that a running move drops when it ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removing: Vec<BrokerId>,
    /// Its topic's `min.insync.replicas`, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_isr: Option<usize>,
    /// How much each replica in `out_of_sync` holds so far, where its broker reported it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copied_bytes: Vec<(BrokerId, u64)>,
    /// The log directory of each replica whose broker has several, and has listed it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub log_dirs: BTreeMap<BrokerId, String>,
    /// The replicas that are moving to another log directory.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub future_replicas: BTreeMap<BrokerId, FutureReplica>,
}

/// Names a partition. Displays as Kafka does: `orders-0`.
#[derive(Clone, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[display("{topic}-{partition}")]
pub struct PartitionKey {
    /// The topic's name.
    pub topic: String,
    /// The index in the topic.
    pub partition: i32,
}

impl Snapshot {
    /// Orders brokers by id and partitions by topic and index, which the lookups below rely on.
    pub fn sort(&mut self) {
        self.brokers.sort_by_key(|broker| broker.id);
        self.partitions.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
    }

    /// Finds a broker in a sorted snapshot.
    pub fn broker(&self, id: BrokerId) -> Option<&Broker> {
        self.brokers.binary_search_by_key(&id, |broker| broker.id).ok().map(|at| &self.brokers[at])
    }

    /// Whether a broker is known and live, in a sorted snapshot.
    pub fn is_up(&self, id: BrokerId) -> bool {
        self.broker(id).is_some_and(|broker| !broker.down)
    }

    /// Whether a broker is live and its replicas can be counted on, in a sorted snapshot. An ISR keeps
    /// a failed disk for a moment, and for good if it has no other.
    pub fn is_sound(&self, id: BrokerId) -> bool {
        self.broker(id).is_some_and(|broker| !broker.down && !broker.has_failed())
    }

    /// Whether a broker is live and has a disk that takes records, in a sorted snapshot.
    pub fn takes_writes(&self, id: BrokerId) -> bool {
        self.broker(id).is_some_and(|b| !b.down && !b.has_failed() && !b.is_full())
    }

    /// How many replicas a broker holds: those that moves are adding or removing, and those that
    /// the login may not describe, included.
    pub fn replicas_on(&self, id: BrokerId) -> usize {
        let hidden = self.broker(id).map_or(0, Broker::hidden_replica_count);
        hidden + self.partitions.iter().filter(|p| p.replicas.contains(&id)).count()
    }

    /// Whether a broker is down and surely holds nothing. Kafka keeps such a one registered for good.
    pub fn is_gone(&self, id: BrokerId) -> bool {
        self.broker(id).is_none_or(|it| it.down && !it.may_hide_replicas)
            && self.replicas_on(id) == 0
    }

    /// Whether a topic is known to exist, though the login may not describe it.
    pub fn is_hidden(&self, topic: &str) -> bool {
        self.brokers.iter().any(|broker| broker.hidden_replicas.contains_key(topic))
    }

    /// Finds a partition's place in `partitions`, in a sorted snapshot.
    pub fn position(&self, topic: &str, partition: i32) -> Option<usize> {
        self.partitions
            .binary_search_by(|p| (p.topic.as_str(), p.partition).cmp(&(topic, partition)))
            .ok()
    }

    /// Finds a partition in a sorted snapshot.
    pub fn partition(&self, topic: &str, partition: i32) -> Option<&Partition> {
        self.position(topic, partition).map(|at| &self.partitions[at])
    }

    /// The places of a topic's partitions in `partitions`, in a sorted snapshot.
    pub fn topic_range(&self, topic: &str) -> std::ops::Range<usize> {
        let start = self.partitions.partition_point(|p| p.topic.as_str() < topic);
        start..start + self.partitions[start..].partition_point(|p| p.topic == topic)
    }
}

impl Broker {
    /// Whether every disk of its has failed. Kafka goes on with the others when one of several does.
    pub fn has_failed(&self) -> bool {
        !self.disks.is_empty() && self.disks.iter().all(|disk| disk.failed)
    }

    /// Whether it has no room for another record.
    pub fn is_full(&self) -> bool {
        let working = || self.disks.iter().filter(|disk| !disk.failed);
        self.free_bytes == Some(0)
            || (working().next().is_some() && working().all(|disk| disk.free_bytes == Some(0)))
    }

    /// How many replicas it holds that the login may not describe.
    pub fn hidden_replica_count(&self) -> usize {
        self.hidden_replicas.values().fold(0, |sum, count| sum.saturating_add(*count))
    }
}

impl Partition {
    /// Its name.
    pub fn key(&self) -> PartitionKey {
        PartitionKey::new(&self.topic, self.partition)
    }

    /// Whether a reassignment is running.
    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// The replicas that it has once any running move has ended.
    pub fn target(&self) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(|id| !self.removing.contains(id)).collect()
    }

    /// The replicas that it keeps if any running move is cancelled.
    pub fn original(&self) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(|id| !self.adding.contains(id)).collect()
    }

    /// How many replicas it has, less those that a running move adds.
    pub fn replication_factor(&self) -> usize {
        self.replicas.iter().filter(|id| !self.adding.contains(id)).count()
    }

    /// How many replicas an `acks=all` write needs in sync; by Evenkeel's default if that is unknown.
    pub fn required_isr(&self) -> usize {
        let factor = self.replication_factor();
        self.min_isr.unwrap_or(if factor >= 3 { 2 } else { 1 }).min(factor)
    }

    /// Whether the broker holds a replica that is in the ISR.
    pub fn is_in_sync(&self, id: BrokerId) -> bool {
        self.replicas.contains(&id) && !self.out_of_sync.contains(&id)
    }

    /// The members of the ISR.
    pub fn isr(&self) -> impl Iterator<Item = BrokerId> + '_ {
        self.replicas.iter().copied().filter(|id| !self.out_of_sync.contains(id))
    }

    /// What a new replica copies.
    pub fn copy_bytes(&self) -> u64 {
        self.local_bytes.map_or(self.size_bytes, |bytes| bytes.min(self.size_bytes))
    }

    /// How many bytes the broker must still copy to be in sync.
    pub fn bytes_missing_on(&self, id: BrokerId) -> u64 {
        let held = self.bytes_held_on(id);
        match self.adding.contains(&id) {
            true => self.copy_bytes().saturating_sub(held),
            false => self.copy_bytes().min(self.size_bytes - held),
        }
    }

    /// How many bytes the broker must still copy to have it in another log directory.
    pub fn bytes_missing_between_disks(&self, id: BrokerId) -> u64 {
        self.size_bytes.saturating_sub(self.future_replicas.get(&id).map_or(0, |it| it.size_bytes))
    }

    /// Where the broker's move between disks goes, if that leaves or enters this log directory.
    pub fn disk_move_involving(&self, id: BrokerId, path: &str) -> Option<&str> {
        let to = self.future_replicas.get(&id)?.path.as_str();
        (to == path || self.log_dirs.get(&id).is_some_and(|from| from == path)).then_some(to)
    }

    /// For each copy on its way: the broker, the log directory if it is known, and the bytes to come.
    pub fn copies(&self) -> impl Iterator<Item = (BrokerId, Option<&str>, u64)> {
        let added = (self.adding.iter())
            .map(|&id| (id, self.log_dirs.get(&id).map(String::as_str), self.bytes_missing_on(id)));
        let between_disks = (self.future_replicas.iter())
            .map(|(&id, it)| (id, Some(&*it.path), self.bytes_missing_between_disks(id)));
        added.chain(between_disks)
    }

    /// How much of its size is on the broker.
    pub fn bytes_held_on(&self, id: BrokerId) -> u64 {
        if self.is_in_sync(id) {
            return self.size_bytes;
        }
        let copied = self.copied_bytes.iter().find(|(broker, _)| *broker == id);
        self.size_bytes.min(copied.map_or(0, |(_, bytes)| *bytes))
    }
}

impl PartitionKey {
    /// Names partition `partition` of `topic`.
    pub fn new(topic: impl Into<String>, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_file_needs_only_ids_replicas_and_sizes() {
        let text = r#"{"brokers":[{"id":0}],"partitions":[{"topic":"orders","partition":0,"replicas":[0],"sizeBytes":7}]}"#;
        let snapshot: Snapshot = serde_json::from_str(text).unwrap();
        assert!(snapshot.is_up(0));
        assert!(snapshot.partition("orders", 0).unwrap().is_in_sync(0));
        assert_eq!(serde_json::to_string(&snapshot).unwrap(), text);
    }
}
