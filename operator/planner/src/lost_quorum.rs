//! Tells a metadata quorum that is down from one that can never return.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::BrokerId;

/// What one broker says of its copy of the metadata, with or without a controller.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    /// The id of its disk.
    pub disk: String,
    /// The term and the index of its last entry. `None` on a new disk.
    pub last: Option<(i64, i64)>,
    /// One set of voters with their disks, or two during a change, when each needs a majority.
    pub quorums: Vec<Vec<(BrokerId, String)>>,
    /// The disk that each broker is registered with.
    pub registered: Vec<(BrokerId, String)>,
    /// Whether a controller answers it.
    pub has_controller: bool,
    /// The partitions that only the brokers which it was asked about could lead.
    pub stranded: Vec<String>,
}

/// What became of a cluster's quorum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It works, or enough disks may be left.
    NotLost,
    /// It seems lost, but these brokers may have newer metadata, and don't answer.
    Awaits(BTreeSet<BrokerId>),
    /// It is lost, and `survivor` has the newest metadata.
    Lost { survivor: BrokerId, voters: BTreeSet<BrokerId>, gone: BTreeSet<BrokerId> },
}

/// `silent` are the brokers that don't answer and may have a disk. Any other that is not among
/// `answers` has none.
pub fn assess(answers: &BTreeMap<BrokerId, Standing>, silent: &BTreeSet<BrokerId>) -> Finding {
    let holders = answers.iter().filter(|(_, it)| it.last.is_some());
    let Some((&survivor, newest)) = holders.max_by_key(|(_, it)| it.last) else {
        return Finding::NotLost;
    };
    let is_gone = |(id, disk): &&(BrokerId, String)| {
        !silent.contains(id) && answers.get(id).is_none_or(|answer| answer.disk != *disk)
    };
    let is_lost = |voters: &Vec<_>| 2 * voters.iter().filter(is_gone).count() >= voters.len();
    if answers.values().any(|it| it.has_controller) || !newest.quorums.iter().any(is_lost) {
        return Finding::NotLost;
    }
    if !silent.is_empty() {
        return Finding::Awaits(silent.clone());
    }
    let voters = || newest.quorums.iter().flatten();
    Finding::Lost {
        survivor,
        voters: voters().map(|(id, _)| *id).collect(),
        gone: voters().chain(&newest.registered).filter(is_gone).map(|(id, _)| *id).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Brokers 0 to 2 vote. A digit is the index that a broker has reached, `n` a new disk, `?` a
    /// broker that is silent, and `-` one without a claim.
    fn finding(brokers: &str) -> Finding {
        let disks = |count| Vec::from_iter((0..count).map(|id| (id, "old".to_owned())));
        let standing = |state: char| Standing {
            disk: if state == 'n' { "new" } else { "old" }.into(),
            last: state.to_digit(10).map(|index| (1, index.into())),
            quorums: vec![disks(3)],
            registered: disks(brokers.len() as BrokerId),
            ..Standing::default()
        };
        let all = || (0..).zip(brokers.chars());
        let answers = all().filter(|it| it.1.is_alphanumeric()).map(|(id, it)| (id, standing(it)));
        assess(&answers.collect(), &all().filter(|it| it.1 == '?').map(|it| it.0).collect())
    }

    #[test]
    fn only_disks_that_are_known_to_be_gone_count() {
        for brokers in ["555", "n55", "n?5", "??5", "-?5", "nnn", "n55nn"] {
            assert_eq!(finding(brokers), Finding::NotLost, "{brokers}");
        }
    }

    #[test]
    fn the_newest_survivor_is_chosen_voter_or_not_and_only_once_all_have_answered() {
        let lost = Finding::Lost { survivor: 3, voters: [0, 1, 2].into(), gone: [0, 1, 4].into() };
        assert_eq!(finding("n-56n"), lost);
        assert_eq!(finding("n-5?n"), Finding::Awaits([3].into()));
    }
}
