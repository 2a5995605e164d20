//! What must outlive the operator's process: all that it may have to undo.

use std::collections::{BTreeMap, BTreeSet};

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
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AddedEntries {
    pub leader: BTreeSet<String>,
    pub follower: BTreeSet<String>,
}

/// How far one revision of a plan has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Milestones {
    pub revision: u64,
    /// It has been ready: its leaders are no longer its business.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reached: bool,
    /// It has begun to balance, and goes on to half the tolerance even after a restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub balancing: bool,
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
    /// run is not counted: it is put back if that broker ever returns.
    pub fn has_work_to_undo(&self, snapshot: &Snapshot) -> bool {
        !self.moves.is_empty()
            || !self.throttled_topics.is_empty()
            || self.earlier_rates.keys().any(|&id| snapshot.is_up(id))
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

    #[test]
    fn a_record_of_a_newer_format_is_refused() {
        assert_eq!(serde_json::to_string(&Record::default()).unwrap(), r#"{"format":1}"#);
        let error = serde_json::from_str::<Record>(r#"{"format":2}"#).unwrap_err();
        assert!(error.to_string().contains("needs a newer Evenkeel"), "{error}");
    }
}
