//! A model of Kubernetes and of the brokers, which notices when a deletion or an eviction does harm.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::{Rng, SeedableRng, seq::IteratorRandom};
use rand_chacha::ChaCha8Rng;

use crate::{Broker, BrokerId, Observed, Partition, Quorum, Snapshot, Voter, pods::*};

const MIN_ISR: usize = 2;

/// A broken promise.
pub type Checked = Result<(), String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    AwaitingConfig,
    Starting,
    CatchingUp,
    Serving,
    /// The broker is fenced, and its pod still reads as ready.
    Frozen,
    /// The pod is deleted, and its broker is still in sync.
    HandingOver,
    Terminating,
    Finished,
}

pub struct Pod {
    pub phase: Phase,
    pub revision: u32,
}

pub struct World {
    pub random: ChaCha8Rng,
    /// Each is off for some seeds, so that neither hides what the other would show.
    evicts: bool,
    reassigns: bool,
    pub wanted: usize,
    pub retire: Vec<BrokerId>,
    pub revision: u32,
    pub suspended: bool,
    pub pods: BTreeMap<BrokerId, Pod>,
    pub claims: Instances,
    pub budget: Budget,
    pub registered: BTreeSet<BrokerId>,
    pub cordoned: BTreeSet<BrokerId>,
    /// The replicas of each partition, and last the voters.
    groups: Vec<Vec<BrokerId>>,
    /// Brokers that served until the operator, or an eviction that its budget allowed, stopped them.
    taken_down: BTreeSet<BrokerId>,
    /// Brokers that failed, caught up or got a replica during this pass. No order of steps can rule
    /// out such a change between the last look and the deletion.
    pub changed: BTreeSet<BrokerId>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let count = random.random_range(3..=6);
        let ids = 0..count;
        Self {
            evicts: random.random_bool(0.7),
            reassigns: random.random_bool(0.4),
            wanted: count as usize,
            retire: Vec::new(),
            revision: 0,
            suspended: false,
            pods: ids.clone().map(|id| (id, Pod { phase: Phase::Serving, revision: 0 })).collect(),
            claims: ids.clone().map(|id| (id, super::ready())).collect(),
            budget: Budget { min_available: count - 1, evict_unready: true },
            registered: ids.clone().collect(),
            cordoned: BTreeSet::new(),
            groups: (0..3).map(|_| ids.clone().choose_multiple(&mut random, 3)).collect(),
            taken_down: BTreeSet::new(),
            changed: BTreeSet::new(),
            random,
        }
    }

    fn is_in(&self, id: BrokerId, phases: &[Phase]) -> bool {
        self.pods.get(&id).is_some_and(|pod| phases.contains(&pod.phase))
    }

    fn is_in_sync(&self, id: BrokerId) -> bool {
        self.is_in(id, &[Phase::Serving, Phase::HandingOver])
    }

    fn is_up(&self, id: BrokerId) -> bool {
        self.is_in_sync(id) || self.is_in(id, &[Phase::CatchingUp])
    }

    fn is_needed(&self, id: BrokerId) -> bool {
        self.groups.iter().any(|group| group.contains(&id))
    }

    /// The pods and claims, as the operator reads them.
    pub fn instances(&self) -> Instances {
        let unready = |broker_running| PodState::Unready { age: Duration::ZERO, broker_running };
        let mut brokers = self.claims.clone();
        for (id, broker) in &mut brokers {
            broker.pod = self.pods.get(id).map_or(PodState::Missing, |pod| match pod.phase {
                Phase::AwaitingConfig | Phase::Starting => unready(false),
                Phase::CatchingUp => unready(true),
                Phase::Serving | Phase::Frozen => PodState::Ready,
                Phase::HandingOver | Phase::Terminating => PodState::Terminating(Duration::ZERO),
                Phase::Finished => PodState::Finished(Duration::MAX),
            });
        }
        brokers
    }

    /// What the brokers say, unless none runs.
    pub fn view(&self) -> Option<View> {
        let (voters, partitions) = self.groups.split_last().unwrap();
        let partition = |(partition, replicas): (i32, &Vec<BrokerId>)| Partition {
            partition,
            replicas: replicas.clone(),
            out_of_sync: replicas.iter().copied().filter(|id| !self.is_in_sync(*id)).collect(),
            min_isr: Some(MIN_ISR),
            ..Partition::default()
        };
        let broker = |&id| Broker { id, down: !self.is_up(id), ..Broker::default() };
        let quorum = Quorum {
            leader: voters.iter().copied().find(|id| self.is_in_sync(*id)),
            voters: voters.iter().map(|&id| Voter { id, caught_up: self.is_in_sync(id) }).collect(),
        };
        let snapshot = Snapshot {
            brokers: self.registered.iter().map(broker).collect(),
            partitions: (0..).zip(partitions).map(partition).collect(),
        };
        let observed = Observed { snapshot, quorum: Some(quorum), ..Observed::default() };
        self.registered.iter().any(|id| self.is_up(*id)).then(|| View::of(&observed))
    }

    /// The operator deletes a pod.
    pub fn delete_pod(&mut self, id: BrokerId) -> Checked {
        let takes_down = self.is_in(id, &[Phase::Serving]) && !self.changed.contains(&id);
        if takes_down && self.is_needed(id) {
            // A leaving broker that is down holds up no roll, but for the minimum ISR below.
            let stays = |other: &&BrokerId| self.claims[*other].leaving.is_none();
            if let Some(other) = self.taken_down.iter().find(stays) {
                return Err(format!("two down: deleted {id} after {other}"));
            }
            let serves = |it: &&BrokerId| **it != id && self.is_in(**it, &[Phase::Serving]);
            let mut groups = self.groups.iter().filter(|group| group.contains(&id));
            if self.changed.is_empty()
                && groups.any(|it| it.iter().filter(serves).count() < MIN_ISR)
            {
                return Err(format!("too few in sync without {id}"));
            }
            self.taken_down.insert(id);
        }
        self.terminate(id);
        Ok(())
    }

    /// The operator deletes a claim.
    pub fn delete_claim(&mut self, id: BrokerId) -> Checked {
        if self.is_needed(id) || self.pods.contains_key(&id) {
            return Err(format!("data lost: deleted the claim of {id}"));
        }
        self.claims.get_mut(&id).unwrap().claim = ClaimState::Terminating;
        Ok(())
    }

    fn terminate(&mut self, id: BrokerId) {
        let phase = if self.is_in_sync(id) { Phase::HandingOver } else { Phase::Terminating };
        self.pods.entry(id).and_modify(|pod| pod.phase = phase);
    }

    /// Kubernetes' eviction API.
    fn evict(&mut self, id: BrokerId) -> Checked {
        let is_ready = |id: &BrokerId| self.is_in(*id, &[Phase::Serving, Phase::Frozen]);
        let spare =
            self.pods.keys().filter(|id| is_ready(id)).count() as i32 - self.budget.min_available;
        if !(if is_ready(&id) { spare > 0 } else { spare >= 0 || self.budget.evict_unready }) {
            return Ok(());
        }
        if self.is_in(id, &[Phase::Serving]) && self.is_needed(id) {
            if let Some(other) = self.taken_down.first() {
                return Err(format!("two down: evicted {id} after {other}"));
            }
            // The budget no longer waits for a drained broker, though a person gave it a replica since.
            self.taken_down.extend((!self.claims[&id].is_stopping()).then_some(id));
        }
        self.terminate(id);
        Ok(())
    }

    /// Every broker takes a step toward where the operator wants it.
    pub fn advance(&mut self) {
        for id in Vec::from_iter(self.claims.keys().copied()) {
            self.drain(id);
            self.progress(id);
        }
    }

    /// The plans move a replica or a vote off a cordoned broker.
    fn drain(&mut self, id: BrokerId) {
        let taker = self.registered.difference(&self.cordoned).choose(&mut self.random);
        if let Some(&taker) = taker.filter(|_| self.cordoned.contains(&id)) {
            self.reassign(id, taker);
        }
    }

    /// A pod takes its next step, and a deleted claim goes.
    fn progress(&mut self, id: BrokerId) {
        self.claims.retain(|it, claim| *it != id || claim.claim == ClaimState::Present);
        let Some(pod) = self.pods.get_mut(&id) else { return };
        match pod.phase {
            Phase::Starting | Phase::Frozen => {
                pod.phase = Phase::CatchingUp;
                self.registered.insert(id);
            }
            Phase::CatchingUp => {
                pod.phase = Phase::Serving;
                self.taken_down.remove(&id);
                self.changed.insert(id);
            }
            Phase::HandingOver if self.random.random() => pod.phase = Phase::Terminating,
            Phase::HandingOver | Phase::Terminating => drop(self.pods.remove(&id)),
            Phase::AwaitingConfig | Phase::Serving | Phase::Finished => {}
        }
    }

    fn reassign(&mut self, from: BrokerId, to: BrokerId) {
        let can_take = self.is_in_sync(to);
        let mut groups = self.groups.iter_mut().filter(|group| can_take && !group.contains(&to));
        if let Some(replica) = groups.find_map(|group| group.iter_mut().find(|id| **id == from)) {
            *replica = to;
            self.changed.insert(to);
        }
        if !self.is_needed(from) {
            self.taken_down.remove(&from);
        }
    }

    /// Something happens that the operator has no say in.
    pub fn disturb(&mut self) -> Checked {
        let mut any = || self.claims.keys().copied().choose(&mut self.random).unwrap();
        let (id, other) = (any(), any());
        match self.random.random_range(0..100) {
            0..20 if self.evicts => self.evict(id)?,
            20 if self.is_in(id, &[Phase::Serving, Phase::CatchingUp]) => {
                let failures = [Phase::Starting, Phase::Frozen, Phase::Finished].into_iter();
                // Only a ready pod can go on reading as ready.
                let is_serving = self.is_in_sync(id);
                let possible = failures.filter(|phase| is_serving || *phase != Phase::Frozen);
                self.pods.get_mut(&id).unwrap().phase = possible.choose(&mut self.random).unwrap();
                self.changed.insert(id);
            }
            // A person may give a replica to any live broker, even a drained one.
            21..45 if self.reassigns => self.reassign(other, id),
            45..65 => self.drain(id),
            _ => self.progress(id),
        }
        Ok(())
    }

    /// A person edits the spec.
    pub fn edit(&mut self) {
        match self.random.random_range(0..8) {
            0..3 => self.revision += 1,
            3..6 => self.wanted = self.random.random_range(3..=6),
            6 => self.retire = vec![self.random.random_range(0..6)],
            _ => self.suspended = !self.suspended,
        }
    }
}
