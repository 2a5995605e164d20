//! May this broker stop now?

use crate::{
    BrokerId, Observed, Partition,
    words::{self, Few},
};

/// The brokers that vote on metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quorum {
    /// The voter that is the controller.
    pub leader: Option<BrokerId>,
    /// Every voter, dead or alive.
    pub voters: Vec<Voter>,
}

/// One member of the quorum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Voter {
    /// Its node id.
    pub id: BrokerId,
    /// It holds nearly all of the controller's log, so a majority can count on it.
    pub caught_up: bool,
}

/// The answer of [`may_stop`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gate {
    /// It may.
    Open {
        /// What will be unavailable meanwhile, because it could survive no restart at all.
        unprotected: Option<String>,
    },
    /// Not now, and why.
    Closed(String),
}

/// Whether a broker can stop with no partition falling below its minimum ISR, and the quorum
/// keeping its majority. One that is already down always can. `None` is an unknown quorum.
pub fn may_stop(observed: &Observed, quorum: Option<&Quorum>, broker: BrokerId) -> Gate {
    let snapshot = &observed.snapshot;
    if !snapshot.is_up(broker) {
        return Gate::Open { unprotected: None };
    }
    // The broker may stop even if it doesn't answer itself: a restart may fix that.
    if let Some((id, error)) = observed.silent.iter().find(|(id, _)| **id != broker) {
        return Gate::Closed(format!("broker {id} counts as live but doesn't answer ({error})"));
    }
    let (mut disputed, mut at_risk, mut fragile) = (Few::default(), Few::default(), Few::default());
    for partition in snapshot.partitions.iter().filter(|p| p.replicas.contains(&broker)) {
        let others = partition.isr().filter(|&id| id != broker && snapshot.is_sound(id)).count();
        let (needed, unprotected) = demands(partition);
        let name = words::name(partition);
        if observed.disputed.contains(&partition.key()) || partition.min_isr.is_none() {
            disputed.add(name);
        } else if partition.is_in_sync(broker) && others < needed {
            at_risk.add(name);
        } else if unprotected {
            fragile.add(name);
        }
    }
    if let Some(partitions) = at_risk.if_any() {
        return Gate::Closed(format!("{partitions} would fall below the minimum ISR"));
    }
    if let Some(partitions) = disputed.if_any() {
        return Gate::Closed(format!("the brokers don't yet agree about {partitions}"));
    }
    let Some(quorum) = quorum else {
        return Gate::Closed("the state of the metadata quorum is unknown".to_owned());
    };
    let mut unprotected = Vec::from_iter(fragile.if_any().map(|partitions| {
        format!(
            "{partitions} will refuse acks=all writes, having no more replicas than the minimum ISR"
        )
    }));
    if quorum.voters.iter().any(|voter| voter.id == broker) {
        let majority = quorum.voters.len() / 2 + 1;
        let others = quorum.voters.iter().filter(|voter| voter.id != broker);
        let (fit, unfit): (Vec<&Voter>, Vec<_>) =
            others.partition(|voter| voter.caught_up && snapshot.is_sound(voter.id));
        if quorum.voters.len() <= majority {
            unprotected.push("metadata can't change, since the quorum has no vote to spare".into());
        } else if fit.len() < majority {
            let unfit = words::brokers(unfit.iter().map(|voter| voter.id));
            return Gate::Closed(format!(
                "the metadata quorum would lose its majority without {unfit}"
            ));
        }
    }
    Gate::Open { unprotected: (!unprotected.is_empty()).then(|| unprotected.join("; ")) }
}

/// How many other replicas must be in sync, and whether even all of them are too few.
fn demands(partition: &Partition) -> (usize, bool) {
    let replicas = partition.replicas.len() - partition.adding.len();
    let min_isr = partition.min_isr.unwrap_or(1);
    (min_isr.min(replicas.saturating_sub(1)), replicas <= min_isr)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Broker, Disk, Snapshot};

    fn cluster(replicas: &[BrokerId], out_of_sync: &[BrokerId], min_isr: usize) -> Observed {
        let partition = Partition {
            topic: "orders".into(),
            replicas: replicas.to_vec(),
            out_of_sync: out_of_sync.to_vec(),
            min_isr: Some(min_isr),
            ..Partition::default()
        };
        let brokers = (0..4).map(|id| Broker { id, ..Broker::default() }).collect();
        Observed {
            snapshot: Snapshot { brokers, partitions: vec![partition] },
            ..Observed::default()
        }
    }

    fn quorum(caught_up: &[bool]) -> Quorum {
        let voters = (0..).zip(caught_up).map(|(id, &caught_up)| Voter { id, caught_up });
        Quorum { leader: Some(0), voters: voters.collect() }
    }

    fn ask(observed: &Observed, broker: BrokerId) -> Gate {
        may_stop(observed, Some(&quorum(&[true; 3])), broker)
    }

    const OPEN: Gate = Gate::Open { unprotected: None };

    #[test]
    fn a_broker_stays_while_a_partition_needs_it_for_its_minimum_isr() {
        assert_eq!(ask(&cluster(&[0, 1, 2], &[], 2), 0), OPEN);
        let lagging = cluster(&[0, 1, 2], &[2], 2);
        assert_eq!(
            ask(&lagging, 0),
            Gate::Closed("orders-0 would fall below the minimum ISR".into())
        );
        assert_eq!(ask(&lagging, 2), OPEN);
        assert_eq!(ask(&lagging, 3), OPEN);
    }

    #[test]
    fn a_dead_broker_that_is_still_listed_in_the_isr_is_not_counted() {
        let mut observed = cluster(&[0, 1, 3], &[], 2);
        observed.snapshot.brokers[3].down = true;
        assert!(matches!(ask(&observed, 0), Gate::Closed(_)));
        assert_eq!(may_stop(&observed, None, 3), OPEN);
    }

    #[test]
    fn a_failed_disk_or_an_unread_minimum_isr_closes_the_gate() {
        let mut observed = cluster(&[0, 1, 3], &[], 2);
        observed.snapshot.brokers[3].disks = vec![Disk { failed: true, ..Disk::default() }];
        assert!(matches!(ask(&observed, 0), Gate::Closed(_)));
        assert_eq!(ask(&observed, 3), OPEN);
        observed.snapshot.partitions[0].min_isr = None;
        assert!(matches!(ask(&observed, 3), Gate::Closed(_)));
    }

    #[test]
    fn what_could_survive_no_restart_is_named_and_does_not_block() {
        for (replicas, min_isr) in [(&[0][..], 2), (&[0], 1), (&[0, 1], 2)] {
            let Gate::Open { unprotected: Some(text) } = ask(&cluster(replicas, &[], min_isr), 0)
            else {
                panic!("{replicas:?} with a minimum of {min_isr} was not named");
            };
            assert!(text.starts_with("orders-0 "), "{text}");
        }
        let sole_voter = may_stop(&cluster(&[1], &[], 1), Some(&quorum(&[true])), 0);
        assert!(matches!(sole_voter, Gate::Open { unprotected: Some(_) }));
    }

    #[test]
    fn the_last_complete_copy_stays_even_if_the_partition_is_unprotected() {
        assert!(matches!(ask(&cluster(&[0, 1], &[1], 2), 0), Gate::Closed(_)));
    }

    #[test]
    fn a_voter_stays_while_the_majority_needs_it() {
        let (observed, quorum) = (cluster(&[0, 1, 2], &[], 2), quorum(&[true, true, false]));
        assert!(
            matches!(may_stop(&observed, Some(&quorum), 0), Gate::Closed(why) if why.ends_with("broker 2"))
        );
        assert_eq!(may_stop(&observed, Some(&quorum), 2), OPEN);
        assert_eq!(may_stop(&observed, Some(&quorum), 3), OPEN);
        assert!(matches!(may_stop(&observed, None, 3), Gate::Closed(_)));
    }

    #[test]
    fn doubtful_metadata_closes_the_gate() {
        let mut observed = cluster(&[0, 1, 2], &[], 2);
        observed.silent.insert(1, "timed out".into());
        assert!(matches!(ask(&observed, 0), Gate::Closed(_)));
        assert_eq!(ask(&observed, 1), OPEN);
        observed.disputed.insert(observed.snapshot.partitions[0].key());
        assert!(matches!(ask(&observed, 1), Gate::Closed(_)));
    }
}
