//! What must outlive the operator's process: all that it may have to undo.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{BrokerId, PartitionKey, Snapshot, Throttle, snapshot::is_default};

/// One cluster's record. It grows with the moves in flight and the plans, not with partitions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    format: Format,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) moves: Vec<Move>,
    /// The entries that we added to each topic's lists.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) throttled_topics: BTreeMap<String, AddedEntries>,
    /// The rates that each broker had before ours.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) earlier_rates: BTreeMap<BrokerId, Throttle>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) disk_moves: Vec<DiskMove>,
    /// The rate for those that each broker had before ours.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) earlier_disk_rates: BTreeMap<BrokerId, Option<String>>,
    /// By plan id.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) plans: BTreeMap<String, Milestones>,
}

/// A move of ours, from before it is asked for until its leader is elected and its throttle gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Move {
    #[serde(flatten)]
    pub key: PartitionKey,
    /// The id of the plan that it serves.
    pub plan: String,
    /// In their old order, which Kafka forgets.
    pub from: Vec<BrokerId>,
    pub to: Vec<BrokerId>,
    /// The lost broker whose replica it rebuilds. It is cancelled if that one stays after all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<BrokerId>,
}

/// A move of ours between two log directories of one broker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskMove {
    #[serde(flatten)]
    pub key: PartitionKey,
    /// The id of the plan that it serves.
    pub plan: String,
    pub broker: BrokerId,
    pub to: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AddedEntries {
    pub leader: BTreeSet<String>,
    pub follower: BTreeSet<String>,
}

/// How far one revision of a plan has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Milestones {
    pub revision: u64,
    /// The revision has been ready, so the plan no longer elects its leaders.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reached: bool,
    /// It has begun to balance, and goes on to half the tolerance even after a restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub balancing: bool,
    /// The first few of its topics that someone deleted, and that it made again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub recreated: BTreeSet<String>,
}

/// The format's version, which refuses to be read as any other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
struct Format;

impl From<Format> for u32 {
    fn from(_: Format) -> Self {
        1
    }
}

impl TryFrom<u32> for Format {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version == u32::from(Self) {
            return Ok(Self);
        }
        Err(format!("the record has format {version}, which needs a newer Evenkeel"))
    }
}

impl Record {
    /// Whether a move or a throttle of ours may still be in force. A rate on a broker that doesn't
    /// run, or has no disk, is not counted: it is put back if that broker ever returns.
    pub fn has_work_to_undo(&self, snapshot: &Snapshot) -> bool {
        !self.moves.is_empty()
            || !self.throttled_topics.is_empty()
            || !self.disk_moves.is_empty()
            || self.throttled_brokers().any(|id| snapshot.is_sound(id))
    }

    /// The brokers that may still have a rate of ours.
    pub fn throttled_brokers(&self) -> impl Iterator<Item = BrokerId> + '_ {
        self.earlier_rates.keys().merge(self.earlier_disk_rates.keys()).dedup().copied()
    }

    /// A record of nothing but the rates to put back.
    pub fn only_rates(&self) -> Self {
        Self {
            earlier_rates: self.earlier_rates.clone(),
            earlier_disk_rates: self.earlier_disk_rates.clone(),
            ..Self::default()
        }
    }

    /// Whether a move of ours has arrived, and its first replica runs but doesn't lead yet.
    pub fn awaits_election(&self, snapshot: &Snapshot) -> bool {
        self.moves.iter().any(|entry| {
            snapshot.partition(&entry.key.topic, entry.key.partition).is_some_and(|partition| {
                let is_due =
                    |&id: &BrokerId| partition.leader != Some(id) && snapshot.takes_writes(id);
                !partition.is_moving()
                    && partition.replicas == entry.to
                    && entry.to.first().is_some_and(is_due)
            })
        })
    }

    /// What a person must undo if the record is given up, if anything.
    pub fn undo_by_hand(&self) -> Option<String> {
        let rates = self.earlier_rates.iter().map(|(id, rates)| {
            let leader = rates.leader.as_deref().unwrap_or("unset");
            let follower = rates.follower.as_deref().unwrap_or("unset");
            format!("{id} (leader {leader}, follower {follower})")
        });
        let lists = self.throttled_topics.iter().map(|(topic, added)| {
            format!("{topic} ({})", added.leader.union(&added.follower).join(","))
        });
        let moves = self.moves.iter().map(|entry| format!("{} (was {:?})", entry.key, entry.from));
        let disk_rates = (self.earlier_disk_rates.iter())
            .map(|(id, rate)| format!("{id} ({})", rate.as_deref().unwrap_or("unset")));
        let tasks: [(&str, Vec<String>); 4] = [
            ("put back the rate of moves between disks of brokers", disk_rates.collect()),
            ("put back the throttled rates of brokers", rates.collect()),
            ("remove these throttled replicas of topics", lists.collect()),
            ("cancel or see through the moves of", moves.collect()),
        ];
        let tasks: Vec<_> = (tasks.iter().filter(|(_, items)| !items.is_empty()))
            .map(|(task, items)| format!("{task} {}", items.join(", ")))
            .collect();
        (!tasks.is_empty()).then(|| tasks.join("; "))
    }
}

impl Move {
    pub fn adding(&self) -> impl Iterator<Item = BrokerId> + '_ {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn removing(&self) -> impl Iterator<Item = BrokerId> + '_ {
        self.from.iter().copied().filter(|id| !self.to.contains(id))
    }

    /// Whether anything is copied.
    pub fn copies(&self) -> bool {
        self.adding().next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moving() -> Record {
        let text = r#"{"format":1,
            "moves":[{"topic":"orders","partition":0,"plan":"p","from":[0],"to":[1]}],
            "throttledTopics":{"orders":{"leader":["0:0"],"follower":["0:1"]}},
            "earlierRates":{"0":{"leader":"7"}}}"#;
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn a_move_awaits_its_election_from_its_arrival_until_its_first_replica_leads() {
        let mut record = moving();
        record.moves[0].to = vec![1, 0];
        let awaits = |replicas: &[BrokerId], leader, down| {
            let partition = crate::Partition {
                topic: "orders".into(),
                replicas: replicas.to_vec(),
                leader: Some(leader),
                ..Default::default()
            };
            let brokers = vec![crate::Broker { id: 1, down, ..Default::default() }];
            record.awaits_election(&Snapshot { brokers, partitions: vec![partition] })
        };
        assert!(awaits(&[1, 0], 0, false));
        assert!(!awaits(&[0], 0, false));
        assert!(!awaits(&[1, 0], 1, false));
        assert!(!awaits(&[1, 0], 0, true));
    }

    #[test]
    fn a_record_says_what_to_undo_by_hand() {
        assert_eq!(Record::default().undo_by_hand(), None);
        assert_eq!(
            moving().undo_by_hand().unwrap(),
            "put back the throttled rates of brokers 0 (leader 7, follower unset); remove these \
             throttled replicas of topics orders (0:0,0:1); cancel or see through the moves of \
             orders-0 (was [0])"
        );
    }

    #[test]
    fn a_record_of_a_newer_format_is_refused() {
        assert_eq!(serde_json::to_string(&Record::default()).unwrap(), r#"{"format":1}"#);
        let error = serde_json::from_str::<Record>(r#"{"format":2}"#).unwrap_err();
        assert!(error.to_string().contains("needs a newer Evenkeel"), "{error}");
    }
}
