//! Takes each outage to its next phase.

use std::{collections::BTreeSet, time::Duration};

use itertools::Itertools;

use super::{Healing, Outage, Phase, obstacle};
use crate::{
    BrokerId, Event, Observed,
    pods::{Instances, Membership, PodState},
};

/// How long a zone, or an attached cluster's broker, is expected back.
const AWAIT_RETURN: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a broker has to start in a new pod.
const AWAIT_START: Duration = Duration::from_secs(600);
/// How long a new pod may have no node before that is taken to last.
const AWAIT_NODE: Duration = Duration::from_secs(10);

/// All that healing depends on, besides what the brokers say.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    /// The grace period. `None` turns healing off.
    pub after: Option<Duration>,
    pub suspended: bool,
    /// The brokers that a person has retired.
    pub retired: &'a [BrokerId],
    /// `None` for an attached cluster.
    pub pods: Option<Pods<'a>>,
    /// In seconds of Unix time.
    pub now: i64,
}

/// Kubernetes' side of a cluster that the operator runs.
#[derive(Clone, Copy, Debug)]
pub struct Pods<'a> {
    pub instances: &'a Instances,
    pub membership: &'a Membership,
    /// The replaced brokers whose zone, or else whose node, could take a broker again.
    pub has_room_again: &'a BTreeSet<BrokerId>,
}

impl Circumstances<'_> {
    pub(super) fn has_lasted(&self, since: i64, time: Duration) -> bool {
        u64::try_from(self.now - since).is_ok_and(|seconds| seconds >= time.as_secs())
    }
}

impl Healing {
    /// Takes in one look at the cluster, which is `None` if it could not be seen.
    pub fn review(&mut self, observed: Option<&Observed>, now: &Circumstances) -> Vec<Event> {
        let before = self.outages.clone();
        match observed {
            Some(observed) => self.advance(observed, now),
            None => {
                for outage in self.outages.values_mut() {
                    if outage.phase == Phase::Waiting && is_due(outage, now) {
                        (outage.phase, outage.since) = (Phase::Withheld, now.now);
                    }
                }
            }
        }
        let ids = before.keys().merge(self.outages.keys()).dedup();
        let phase = |outage: Option<&Outage>| outage.map(|it| it.phase);
        ids.filter_map(|id| event(*id, phase(before.get(id)), phase(self.outages.get(id))))
            .collect()
    }

    fn advance(&mut self, observed: &Observed, now: &Circumstances) {
        let may_act = !now.suspended && obstacle(observed).is_none();
        let mut look = Look { observed, now, may_act, may_spread: false };
        for broker in observed.snapshot.brokers.iter().filter(|it| look.is_to_be_watched(it.id)) {
            let phase = self.outages.get(&broker.id).map(|outage| outage.phase);
            if !observed.snapshot.is_sound(broker.id)
                && matches!(phase, None | Some(Phase::Replaced | Phase::Slow))
            {
                let (rack, node) = (broker.rack.clone(), broker.node.clone());
                let pool = now.pods.and_then(|pods| pods.instances.get(&broker.id)?.pool.clone());
                let outage = Outage { phase: Phase::Waiting, since: now.now, rack, node, pool };
                self.outages.insert(broker.id, outage);
            }
        }
        // A broker whose node died before it first started is known only to Kubernetes.
        for (&id, instance) in now.pods.iter().flat_map(|pods| pods.instances) {
            let is_stuck =
                matches!(instance.pod, PodState::Terminating(overdue) if overdue >= AWAIT_NODE);
            if is_stuck && observed.snapshot.broker(id).is_none() && look.is_to_be_watched(id) {
                let (rack, node) =
                    (instance.rack.clone().filter(|it| !it.is_empty()), instance.node.clone());
                let pool = instance.pool.clone();
                let outage = Outage { phase: Phase::Waiting, since: now.now, rack, node, pool };
                self.outages.entry(id).or_insert(outage);
            }
        }
        let is_settled = |outage: &Outage| matches!(outage.phase, Phase::Replaced | Phase::Slow);
        look.may_spread = may_act && self.outages.values().all(is_settled);
        self.outages.retain(|&id, outage| {
            let Some(next) = look.next(id, outage) else { return false };
            look.may_spread &= next != Phase::Spreading;
            if next != outage.phase {
                (outage.phase, outage.since) = (next, now.now);
            }
            true
        });
        self.watch_speed(observed, now, may_act);
    }
}

fn is_due(outage: &Outage, now: &Circumstances) -> bool {
    now.after.is_some_and(|after| now.has_lasted(outage.since, after))
}

struct Look<'a> {
    observed: &'a Observed,
    now: &'a Circumstances<'a>,
    may_act: bool,
    /// One extra broker at a time, and only while nothing else is wrong.
    may_spread: bool,
}

impl Look<'_> {
    /// The phase from now on. `None` ends the outage.
    fn next(&self, id: BrokerId, outage: &Outage) -> Option<Phase> {
        let (snapshot, now) = (&self.observed.snapshot, self.now);
        let (is_on, is_sound) = (now.after.is_some(), snapshot.is_sound(id));
        let instance = now.pods.and_then(|pods| pods.instances.get(&id));
        let is_stopping = instance.is_some_and(|it| it.is_stopping());
        let is_overdue = now.has_lasted(outage.since, AWAIT_RETURN);
        Some(match (outage.phase, now.pods) {
            (Phase::Waiting | Phase::Withheld, _) => {
                if !self.is_to_be_watched(id) || self.is_back(id) {
                    return None;
                }
                match (outage.phase, self.may_act) {
                    (Phase::Withheld, false) => Phase::Withheld,
                    (Phase::Withheld, true) => Phase::Waiting,
                    _ if is_sound || !is_due(outage, now) || self.is_starting(id, outage) => {
                        Phase::Waiting
                    }
                    (_, false) => Phase::Withheld,
                    (_, true) => Phase::Rebuilding,
                }
            }
            (Phase::Rebuilding, _) if is_stopping || self.is_empty(id) => Phase::Rebuilt,
            (Phase::Rebuilding, _) if is_on && !self.is_back(id) => Phase::Rebuilding,
            (Phase::Rebuilding, Some(_)) => Phase::Returned,
            (Phase::Returned, _) if instance.is_some_and(|it| it.leaving.is_some()) => {
                Phase::Returned
            }
            (Phase::Rebuilt, _) if !is_stopping && snapshot.replicas_on(id) > 0 => {
                Phase::Rebuilding
            }
            (Phase::Rebuilt, Some(_)) if instance.is_none() && snapshot.broker(id).is_none() => {
                Phase::Replaced
            }
            (Phase::Rebuilt, Some(_)) => Phase::Rebuilt,
            (Phase::Rebuilt, None)
                if is_on && !is_sound && !is_overdue && !now.retired.contains(&id) =>
            {
                Phase::Rebuilt
            }
            (Phase::Replaced, Some(pods)) if is_on && !is_overdue => {
                if !self.have_all_joined(pods) || !pods.membership.leaving.is_empty() {
                    Phase::Replaced
                } else if !is_crowded(pods, outage) {
                    return None;
                } else if self.may_spread && pods.has_room_again.contains(&id) {
                    Phase::Spreading
                } else {
                    Phase::Replaced
                }
            }
            // Afterwards there is a broker too many, and scaling down takes one that is crowded.
            (Phase::Spreading, Some(pods))
                if !self.have_all_joined(pods) && !now.has_lasted(outage.since, AWAIT_START) =>
            {
                Phase::Spreading
            }
            (Phase::Slow, _) if is_on && is_sound => Phase::Slow,
            _ => return None,
        })
    }

    /// Whether its loss would call for healing. One that leaves anyway is a person's business.
    fn is_to_be_watched(&self, id: BrokerId) -> bool {
        self.now.after.is_some()
            && match self.now.pods {
                Some(pods) => pods.membership.staying.contains(&id),
                None => {
                    !self.now.retired.contains(&id)
                        && self
                            .observed
                            .snapshot
                            .partitions
                            .iter()
                            .any(|p| p.replicas.contains(&id))
                }
            }
    }

    /// Whether its pod is being made anew, as in a rolling restart, and may yet come up. A short grace
    /// period would otherwise replace every broker that is restarted.
    fn is_starting(&self, id: BrokerId, outage: &Outage) -> bool {
        let Some(instance) = self.now.pods.and_then(|pods| pods.instances.get(&id)) else {
            return false;
        };
        let longest = self.now.after.unwrap_or_default().saturating_add(AWAIT_START);
        let is_new = |age: Duration| {
            self.now.has_lasted(outage.since, age) || self.observed.snapshot.replicas_on(id) == 0
        };
        !self.now.has_lasted(outage.since, longest)
            && match instance.pod {
                PodState::Missing => true,
                PodState::Terminating(overdue) => overdue < AWAIT_NODE,
                PodState::Unscheduled { age, .. } => age < AWAIT_NODE,
                PodState::Unready { age, .. } => age < AWAIT_START && is_new(age),
                PodState::Finished(_) | PodState::Failing { .. } | PodState::Ready => false,
            }
    }

    /// Being live is not enough, or a broker that keeps crashing would never be given up.
    fn is_back(&self, id: BrokerId) -> bool {
        let snapshot = &self.observed.snapshot;
        snapshot.is_sound(id)
            && !snapshot.partitions.iter().any(|partition| {
                partition.leader.is_some()
                    && partition.out_of_sync.contains(&id)
                    && !partition.adding.contains(&id)
            })
    }

    fn is_empty(&self, id: BrokerId) -> bool {
        // An attached cluster's voters are not ours to change.
        let may_vote = self.now.pods.is_some()
            && self
                .observed
                .quorum
                .as_ref()
                .is_none_or(|it| it.voters.iter().any(|it| it.id == id));
        self.observed.snapshot.replicas_on(id) == 0 && !may_vote && self.observed.is_agreed()
    }

    fn have_all_joined(&self, pods: Pods) -> bool {
        pods.membership.staying.iter().all(|&id| self.observed.snapshot.is_sound(id))
    }
}

/// Whether a broker where the lost one ran would spread the brokers better.
fn is_crowded(pods: Pods, outage: &Outage) -> bool {
    let staying = || pods.membership.staying.iter().filter_map(|id| pods.instances.get(id));
    let racks = staying().counts_by(|broker| &broker.rack);
    let in_lost_rack = racks.get(&outage.rack).copied().unwrap_or(0);
    !staying().filter_map(|broker| broker.node.as_ref()).all_unique()
        || (outage.rack.is_some() && racks.values().any(|&count| count >= in_lost_rack + 2))
}

fn event(id: BrokerId, before: Option<Phase>, after: Option<Phase>) -> Option<Event> {
    let (warning, reason, text) = match (before, after) {
        _ if before == after => return None,
        (_, Some(Phase::Rebuilding)) => {
            (true, "BrokerLost", "has not come back, so its replicas are rebuilt on other brokers")
        }
        (_, Some(Phase::Rebuilt)) => (false, "BrokerRebuilt", "has had all its replicas rebuilt"),
        (Some(Phase::Rebuilding), _) => (
            false,
            "HealingCancelled",
            "stays, and the copies that would replace it are cancelled once it runs",
        ),
        (_, Some(Phase::Spreading)) => {
            (false, "ZoneReturned", "ran where there is room again, so a new broker starts there")
        }
        (_, Some(Phase::Slow)) => {
            (true, "BrokerSlow", "answers far more slowly than the others, so it is demoted")
        }
        (Some(Phase::Slow), None) => (false, "BrokerRecovered", "is no longer demoted"),
        _ => return None,
    };
    Some(Event { plan: None, warning, reason, message: format!("Broker {id} {text}.") })
}
