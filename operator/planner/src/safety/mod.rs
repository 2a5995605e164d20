//! Whether partitions take writes, have all their copies, and would outlast a failure.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Broker, BrokerId, Observed, Partition, Snapshot, Verdict,
    words::{self, Few},
};

/// With fewer replicas or racks than this, nobody expects writes to outlast the loss of one.
const REDUNDANT: usize = 3;
const MAX_WEAKNESSES_SHOWN: usize = 3;

/// Three conditions of a set of partitions: a cluster's, or a plan's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Safety {
    /// Every partition has a leader and accepts `acks=all` writes.
    pub available: Verdict,
    /// Every replica is in sync, those that a move is adding aside.
    pub replicated: Verdict,
    /// Any one node, or any one rack of three or more, can fail, and every partition with three
    /// replicas still takes writes, and the quorum keeps its majority.
    pub fault_tolerant: Verdict,
}

impl Safety {
    /// `hidden` names the topics that belong among `partitions`, but can't be seen.
    pub(crate) fn of(observed: &Observed, partitions: &[&Partition], hidden: Option<&str>) -> Self {
        let has_racks = has_racks(&observed.snapshot);
        let hopeful = Check { observed, partitions, has_racks, trusts_silent: true };
        let wary = Check { trusts_silent: false, ..hopeful };
        let judge = |find: fn(&Check) -> Option<Verdict>, good: Verdict| {
            if let Some(fault) = find(&hopeful) {
                return fault;
            }
            if !observed.silent.is_empty() && find(&wary).is_some() {
                let silent = words::brokers(observed.silent.keys().copied());
                let message = format!("That depends on {silent}, from which there is no answer");
                return Verdict::unknown("ClusterUnreachable", message);
            }
            hidden.map_or(good, |why| {
                Verdict::unknown("NotAuthorized", format!("Not all can be seen: {why}"))
            })
        };
        let tolerant = match observed.quorum {
            None => Verdict::unknown("ClusterUnreachable", "The metadata quorum can't be read"),
            Some(_) if has_racks => Verdict::yes("Spread", "Any one node or rack can fail"),
            Some(_) => Verdict::yes("Spread", "Any one node can fail"),
        };
        let writable = Verdict::yes("Writable", "Every partition accepts acks=all writes");
        let in_sync = Verdict::yes("InSync", "Every replica is in sync");
        Self {
            available: judge(|check| check.refused_writes(), writable),
            replicated: judge(|check| check.lagging_replicas(), in_sync),
            fault_tolerant: judge(|check| check.weaknesses(), tolerant),
        }
    }
}

/// Whether there are enough racks for the loss of one to be survived.
pub(crate) fn has_racks(snapshot: &Snapshot) -> bool {
    let racks = snapshot.brokers.iter().filter_map(|broker| broker.rack.as_ref());
    BTreeSet::from_iter(racks).len() >= REDUNDANT
}

#[derive(Clone, Copy)]
struct Check<'a> {
    observed: &'a Observed,
    partitions: &'a [&'a Partition],
    has_racks: bool,
    /// Whether a broker that counts as live but doesn't answer is taken to work.
    trusts_silent: bool,
}

/// Why one failure would be too many for a partition or the quorum. The first is the most urgent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Weakness<'a> {
    OutOfSync,
    SharedNode(&'a str),
    SharedRack(&'a str),
    NoSpare,
}

impl<'a> Check<'a> {
    fn is_trusted(&self, id: BrokerId) -> bool {
        self.trusts_silent || !self.observed.silent.contains_key(&id)
    }

    /// Kafka's metadata may go on listing a replica whose log directory has failed.
    fn works(&self, partition: &Partition, id: BrokerId) -> bool {
        let snapshot = &self.observed.snapshot;
        snapshot.takes_writes(id)
            && self.is_trusted(id)
            && snapshot.failed_disks_under(partition, id).is_none()
    }

    /// The replicas that can acknowledge a write, and the others but for those still being added.
    fn split(&self, partition: &Partition) -> (Vec<BrokerId>, Vec<BrokerId>) {
        let is_fit = |id: &BrokerId| partition.is_in_sync(*id) && self.works(partition, *id);
        let (fit, mut unfit): (Vec<_>, Vec<_>) =
            partition.replicas.iter().copied().partition(is_fit);
        unfit.retain(|id| !partition.adding.contains(id));
        (fit, unfit)
    }

    fn refused_writes(&self) -> Option<Verdict> {
        let mut found = [(); 4].map(|()| (Few::default(), BTreeSet::new()));
        let [offline, stranded, diskless, short] = &mut found;
        for partition in self.partitions {
            let (fit, unfit) = self.split(partition);
            let is_live = |id: &BrokerId| self.observed.snapshot.is_up(*id) && self.is_trusted(*id);
            let is_diskless = |id: &BrokerId| {
                is_live(id) && self.observed.snapshot.failed_disks_under(partition, *id).is_some()
            };
            let ((names, brokers), culprits) = match partition.leader.filter(is_live) {
                None if partition.replicas.iter().all(is_diskless) => {
                    (&mut *stranded, partition.replicas.clone())
                }
                None => {
                    let away = partition.replicas.iter().copied().filter(|id| !is_diskless(id));
                    (&mut *offline, away.collect())
                }
                Some(leader) if !self.works(partition, leader) => (&mut *diskless, vec![leader]),
                Some(_) if fit.len() < partition.required_isr() => (&mut *short, unfit),
                Some(_) => continue,
            };
            names.add(words::name(partition));
            brokers.extend(culprits);
        }
        let causes = [
            ("PartitionsOffline", "no leader; bring back"),
            ("PartitionsOffline", "no leader; repair the failed disk of"),
            ("DiskFailed", "the leader's disk is full or has failed; see to"),
            ("BelowMinIsr", "too few replicas in sync for acks=all; see to"),
        ];
        let faults = causes.into_iter().zip(found).filter(|(_, (names, _))| !names.is_empty());
        sum_up(faults.map(|((reason, cause), (names, brokers))| {
            (reason, format!("{names}: {cause} {}", words::brokers(brokers)))
        }))
    }

    fn lagging_replicas(&self) -> Option<Verdict> {
        let (mut names, mut brokers) = (Few::default(), BTreeSet::new());
        for partition in self.partitions {
            let has_copy = |id| self.observed.snapshot.is_sound(id) && self.is_trusted(id);
            let mut lagging = partition.original();
            lagging.retain(|&id| !(partition.is_in_sync(id) && has_copy(id)));
            if !lagging.is_empty() {
                names.add(words::name(partition));
                brokers.extend(lagging);
            }
        }
        let message = format!("{}: out of sync on {}", names.if_any()?, words::brokers(brokers));
        Some(Verdict::no("UnderReplicated", message))
    }

    fn weaknesses(&self) -> Option<Verdict> {
        let mut found = BTreeMap::<Weakness, (Few, BTreeSet<BrokerId>)>::new();
        for partition in self.partitions.iter().filter(|p| p.replication_factor() >= REDUNDANT) {
            let (fit, unfit) = self.split(partition);
            if let Some((weakness, culprits)) = self.weakness(&fit, unfit, partition.required_isr())
            {
                let (names, brokers) = found.entry(weakness).or_default();
                names.add(words::name(partition));
                brokers.extend(culprits);
            }
        }
        let partitions = found.into_iter().take(MAX_WEAKNESSES_SHOWN).map(|(weakness, found)| {
            let (names, brokers) = (found.0, words::brokers(found.1));
            let text = match weakness {
                Weakness::OutOfSync => {
                    format!("one more failure would stop writes; see to {brokers}")
                }
                Weakness::SharedNode(node) => format!(
                    "losing node {node}, with {brokers}, would stop writes; move a replica to \
                     another node"
                ),
                Weakness::SharedRack(rack) => format!(
                    "losing rack {rack}, with {brokers}, would stop writes; move a replica to \
                     another rack"
                ),
                Weakness::NoSpare => "min.insync.replicas needs every replica; lower it, or add a \
                                      replica"
                    .to_owned(),
            };
            (weakness.reason(), format!("{names}: {text}"))
        });
        sum_up(partitions.chain(self.weak_quorum()))
    }

    fn weak_quorum(&self) -> Option<(&'static str, String)> {
        let voters = &self.observed.quorum.as_ref().filter(|it| !it.voters.is_empty())?.voters;
        let (mut fit, mut unfit) = (Vec::new(), Vec::new());
        for voter in voters {
            // Apache Kafka's voters need not be brokers.
            let snapshot = &self.observed.snapshot;
            let runs = snapshot.broker(voter.id).is_none()
                || (snapshot.is_sound(voter.id) && self.is_trusted(voter.id));
            if voter.caught_up && runs { fit.push(voter.id) } else { unfit.push(voter.id) }
        }
        let (weakness, culprits) = self.weakness(&fit, unfit, voters.len() / 2 + 1)?;
        let brokers = words::brokers(culprits);
        let text = match weakness {
            Weakness::OutOfSync => format!("one more failure; see to {brokers}"),
            Weakness::SharedNode(node) => format!("node {node}, which has {brokers}"),
            Weakness::SharedRack(rack) => format!("rack {rack}, which has {brokers}"),
            Weakness::NoSpare => "any voter, since it has fewer than three".to_owned(),
        };
        Some((
            weakness.reason(),
            format!("The metadata quorum would lose its majority with {text}"),
        ))
    }

    /// The single failure that leaves fewer than `needed` of the `fit`, and the brokers involved.
    fn weakness(
        &self,
        fit: &[BrokerId],
        unfit: Vec<BrokerId>,
        needed: usize,
    ) -> Option<(Weakness<'a>, Vec<BrokerId>)> {
        let spare = fit.len().saturating_sub(needed);
        if spare == 0 {
            return Some((
                if unfit.is_empty() { Weakness::NoSpare } else { Weakness::OutOfSync },
                unfit,
            ));
        }
        let snapshot = &self.observed.snapshot;
        let crowded = |domain_of: fn(&Broker) -> Option<&str>| {
            let domain =
                |id: &BrokerId| domain_of(snapshot.broker(*id)?).filter(|name| !name.is_empty());
            fit.iter().filter_map(domain).find_map(|name| {
                let members = fit.iter().copied().filter(|id| domain(id) == Some(name));
                (members.clone().count() > spare).then(|| (name, members.collect()))
            })
        };
        if let Some((node, members)) = crowded(|broker| broker.node.as_deref()) {
            return Some((Weakness::SharedNode(node), members));
        }
        let (rack, members) =
            crowded(|broker| broker.rack.as_deref()).filter(|_| self.has_racks)?;
        Some((Weakness::SharedRack(rack), members))
    }
}

impl Weakness<'_> {
    fn reason(self) -> &'static str {
        match self {
            Self::OutOfSync => "UnderReplicated",
            Self::SharedNode(_) => "SharedNode",
            Self::SharedRack(_) => "SharedRack",
            Self::NoSpare => "NoSpare",
        }
    }
}

/// A verdict with the first fault's reason, and every fault's message.
fn sum_up(faults: impl Iterator<Item = (&'static str, String)>) -> Option<Verdict> {
    let (reasons, sentences): (Vec<_>, Vec<_>) = faults.unzip();
    Some(Verdict::no(reasons.first()?, sentences.join(". ")))
}
