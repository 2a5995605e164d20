//! Computes the placements that plans leave open: first what rules force, then balance.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{
    Engine, Evaluation, WantedReplicas,
    claims::{PlanClaims, TopicClaims, topics},
    problem::Problem,
    targets::{Assumptions, Computed, Target},
};
use crate::{
    BrokerId, Mode, Partition, Reason, Snapshot, Upkeep,
    balance::{self, BlockReason, Constraints, Proposal, Rule, Shape},
    record::Move,
};

/// What the placements of one topic must obey.
struct TopicLimits {
    factor: Option<usize>,
    only: Vec<BrokerId>,
    barred: BTreeSet<BrokerId>,
}

/// A computation under way.
struct PlacementDraft<'p, 'a> {
    engine: &'p Engine<'a>,
    claims: &'p PlanClaims<'a>,
    /// The cluster as it will be once all that is decided so far has happened.
    future: Snapshot,
    decided: Vec<bool>,
    result: Computed,
}

/// `moves` are the record's, and `lost` the brokers that have been down for long.
pub(super) fn compute<'a>(
    engine: &Engine<'a>,
    evaluation: &Evaluation<'a>,
    active: &[usize],
    moves: &BTreeMap<usize, &Move>,
    lost: &BTreeSet<BrokerId>,
) -> Computed {
    let mut draft = PlacementDraft::new(engine, evaluation);
    draft.keep_moves_that_fit(moves, lost);
    draft.repair();
    active.iter().for_each(|&plan| draft.balance(plan));
    draft.result
}

impl<'p, 'a> PlacementDraft<'p, 'a> {
    fn new(engine: &'p Engine<'a>, evaluation: &'p Evaluation<'a>) -> Self {
        let mut draft = Self {
            engine,
            claims: &evaluation.claims,
            future: engine.snapshot.clone(),
            decided: vec![false; engine.snapshot.partitions.len()],
            result: Computed {
                at: engine.now,
                assumptions: Assumptions::default(),
                targets: BTreeMap::new(),
                problems: Vec::new(),
                notes: Vec::new(),
                postponed: Vec::new(),
                lacks_sizes: !engine.observed.silent.is_empty(),
                drifting_since: None,
                drifts: BTreeMap::new(),
            },
        };
        for (&at, want) in &evaluation.wants {
            draft.assume(at, &want.replicas);
            draft.decided[at] = true;
        }
        draft
    }

    fn assume(&mut self, at: usize, replicas: &[BrokerId]) {
        let partition = &mut self.future.partitions[at];
        partition.replicas = replicas.to_vec();
        partition.adding.clear();
        partition.removing.clear();
    }

    fn decide(&mut self, at: usize, plan: usize, replicas: Vec<BrokerId>) {
        let from = self.future.partitions[at].target();
        self.assume(at, &replicas);
        self.decided[at] = true;
        self.result.targets.insert(at, Target { from, want: WantedReplicas { plan, replicas } });
    }

    fn give_up(&mut self, at: usize, plan: usize, problem: Problem) {
        self.decided[at] = true;
        self.result.problems.push((plan, Some(at), problem));
    }

    /// A running move stays if it still serves. Otherwise planning starts from where it began.
    fn keep_moves_that_fit(&mut self, moves: &BTreeMap<usize, &Move>, lost: &BTreeSet<BrokerId>) {
        for (&at, entry) in moves {
            if self.decided[at] {
                continue;
            }
            let partition = &self.engine.snapshot.partitions[at];
            let arrived = !partition.is_moving() && partition.replicas == entry.to;
            self.assume(at, if arrived { &entry.to } else { &entry.from });
            let (Some(plan), Some(claims)) =
                (self.engine.plan_with_id(&entry.plan), self.claims.get(&entry.key.topic))
            else {
                continue;
            };
            let barred = self.engine.barred(claims);
            let keeps_factor = claims.factor.is_some()
                || entry.to.len() == entry.from.len()
                || self.engine.shrinks_with_cluster(&entry.key.topic);
            let fits = claims.is_governed_by(plan)
                && self.engine.desired.plans[plan].mode != Mode::Cancel
                && claims.broken_by(&entry.to).is_none()
                && self.engine.misled(claims, entry.key.partition, &entry.to).is_none()
                && keeps_factor
                && !entry.to.iter().any(|id| barred.contains(id))
                && !entry.adding().any(|id| lost.contains(&id))
                // Once it is taken back, a new outage gets a new grace period.
                && entry.replaces.is_none_or(|id| {
                    barred.contains(&id) || (!self.future.is_sound(id) && (arrived || partition.is_moving()))
                });
            if fits {
                self.decide(at, plan, entry.to.clone());
            }
        }
    }

    fn limits(&self, claims: &TopicClaims) -> TopicLimits {
        TopicLimits {
            factor: claims.factor.map(|factor| factor.value),
            only: claims.only.into_iter().flat_map(|only| only.value).copied().collect(),
            barred: self.engine.barred(claims),
        }
    }

    /// Makes the changes that replication factors, `onlyBrokers` and `localPartitions` force, for all plans at once.
    fn repair(&mut self) {
        let mut broken = Vec::new();
        for (topic, range) in topics(self.engine.snapshot) {
            let Some(claims) = self.claims.get(topic) else { continue };
            if claims.factor.is_none() && claims.only.is_none() && claims.local.is_none() {
                continue;
            }
            let limits = self.limits(claims);
            let mut owners = Vec::new();
            for at in range {
                let partition = &self.future.partitions[at];
                let (index, held) = (partition.partition, partition.target());
                let broken = claims.broken_by(&held).or(self.engine.misled(claims, index, &held));
                let Some(plan) = broken.filter(|_| !self.decided[at]) else { continue };
                let factor = limits.factor.unwrap_or(held.len());
                match self.engine.shortage(factor, &limits.only, &limits.barred, &held) {
                    Some(problem) => self.give_up(at, plan, problem),
                    None => owners.push((at, plan, self.engine.local_broker(claims, index, &held))),
                }
            }
            let allowed: Vec<_> = (self.future.brokers.iter().map(|broker| broker.id))
                .filter(|id| limits.only.is_empty() || limits.only.contains(id))
                .filter(|id| !limits.barred.contains(id))
                .collect();
            broken.extend((!owners.is_empty()).then_some((limits.factor, allowed, owners)));
        }
        if broken.is_empty() {
            return;
        }
        let mut rules = vec![Rule::Leave; self.decided.len()];
        let mut owner = BTreeMap::new();
        for (factor, allowed, owners) in &broken {
            for &(at, plan, leader) in owners {
                let shape = Shape { replication_factor: *factor, only_brokers: allowed, leader };
                rules[at] = Rule::Repair(shape);
                owner.insert(at, plan);
            }
        }
        let drain = self.engine.desired.leaving.clone();
        let tolerance_percent = balance::DEFAULT_TOLERANCE_PERCENT;
        let leader_policy = self.engine.desired.leader_policy.clone();
        let constraints = Constraints { rules, drain, tolerance_percent, leader_policy };
        self.adopt(balance::balance(&self.future, &constraints), |at| owner.get(&at).copied());
    }

    /// Drains and evens out the topics that one plan balances.
    fn balance(&mut self, plan: usize) {
        let engine = self.engine;
        let Some(balance) = &engine.desired.plans[plan].balance else { return };
        let drain: BTreeSet<_> =
            balance.exclude_brokers.union(&engine.desired.leaving).copied().collect();
        let absent = balance.tolerance_percent.and_then(|_| self.absent_broker(&drain));
        let tolerance = balance.tolerance_percent.filter(|_| absent.is_none());
        let is_whole = balance.upkeep != Upkeep::None && self.absent_broker(&drain).is_none();
        let upkeep = if is_whole { balance.upkeep } else { Upkeep::None };
        self.result.postponed.extend(absent.is_some().then_some(plan));
        if !engine.milestones[plan].reached || engine.milestones[plan].balancing {
            self.result.problems.extend(absent.map(|problem| (plan, None, problem)));
        }

        let unknown =
            balance.exclude_brokers.iter().filter(|&&id| engine.snapshot.broker(id).is_none());
        let note = |id| (plan, format!("The excluded broker {id} is not in the cluster"));
        self.result.notes.extend(unknown.map(note));

        let claims = self.claims;
        let mine: Vec<_> = topics(engine.snapshot)
            .filter_map(|(topic, range)| Some((claims.get(topic)?, range)))
            .filter(|(claims, _)| claims.balancer == Some(plan))
            .map(|(claims, range)| (claims, self.limits(claims), range))
            .collect();
        let mut rules = vec![Rule::Leave; self.decided.len()];
        for (claims, limits, range) in &mine {
            for at in range.clone() {
                if self.decided[at] {
                    continue;
                }
                match self.shape(&self.future.partitions[at], claims, limits) {
                    Ok(shape)
                        if engine.observed.has_observers(&self.future.partitions[at].topic) =>
                    {
                        rules[at] = Rule::Repair(shape)
                    }
                    Ok(shape) if tolerance.is_some() => rules[at] = Rule::Balance(shape),
                    Ok(shape) => {
                        rules[at] = match upkeep {
                            Upkeep::None => Rule::Repair(shape),
                            Upkeep::Leaders => Rule::Reorder(shape),
                            Upkeep::Racks => Rule::Spread(shape),
                        }
                    }
                    Err(problem) => self.give_up(at, plan, problem),
                }
            }
        }
        let mut tolerance_percent = tolerance.unwrap_or(balance::DEFAULT_TOLERANCE_PERCENT);
        if engine.milestones[plan].balancing {
            tolerance_percent = tolerance_percent.div_ceil(2);
        }
        let leader_policy = self.engine.desired.leader_policy.clone();
        let constraints = Constraints { rules, drain, tolerance_percent, leader_policy };
        let is_at_rest = engine.milestones[plan].reached && !engine.milestones[plan].balancing;
        let proposal = match is_at_rest {
            true => self.propose_at_rest(plan, constraints),
            false => balance::balance(&self.future, &constraints),
        };
        let notes = self.adopt(proposal, |_| Some(plan));
        let is_waiting = self.result.drifts.get(&plan) == Some(&false);
        if tolerance.is_some() && !engine.milestones[plan].balancing && !is_waiting {
            let notes = notes.into_iter().map(|note| (plan, format!("Balance is limited: {note}")));
            self.result.notes.extend(notes);
        }
    }

    /// Copies that only the load calls for wait until it has lasted. Leaders change meanwhile.
    fn propose_at_rest(&mut self, plan: usize, mut constraints: Constraints) -> Proposal {
        let propose = |draft: &Self, constraints: &Constraints| {
            (draft.at_rest_but_for_nodes(constraints))
                .unwrap_or_else(|| balance::balance(&draft.future, constraints))
        };
        let proposal = propose(self, &constraints);
        let balances = constraints.rules.iter().any(|rule| matches!(rule, Rule::Balance(_)));
        let Some(wait) = self.engine.drift_wait(plan, &proposal).filter(|_| balances) else {
            return proposal;
        };
        self.result.drifts.insert(plan, wait.is_over);
        if wait.is_over {
            return proposal;
        }
        let note = format!("The load is uneven, and replicas move if that lasts {}", wait.words);
        self.result.notes.push((plan, note));
        for rule in &mut constraints.rules {
            if let Rule::Balance(shape) = *rule {
                *rule = Rule::Spread(shape);
            }
        }
        propose(self, &constraints)
    }

    /// A proposal of no change, if only shared nodes call for one. Pods change nodes, and an upgrade
    /// makes nodes known, without anyone having asked for data to move.
    fn at_rest_but_for_nodes(&self, constraints: &Constraints) -> Option<Proposal> {
        let shares_a_node = |partition: &Partition| {
            let node = |&id: &BrokerId| self.future.broker(id)?.node.as_ref();
            !partition.replicas.iter().filter_map(node).all_unique()
        };
        if !self.future.partitions.iter().any(shares_a_node) {
            return None;
        }
        let mut apart = self.future.clone();
        apart.brokers.iter_mut().for_each(|broker| broker.node = None);
        Some(balance::balance(&apart, constraints)).filter(|proposal| proposal.changes.is_empty())
    }

    fn shape<'l>(
        &self,
        partition: &Partition,
        claims: &TopicClaims,
        limits: &'l TopicLimits,
    ) -> Result<Shape<'l>, Problem> {
        let leader = self.engine.local_broker(claims, partition.partition, &partition.replicas);
        let mut shape =
            Shape { replication_factor: limits.factor, only_brokers: &limits.only, leader };
        if !partition.replicas.iter().any(|id| limits.barred.contains(id)) {
            return Ok(shape);
        }
        let held = partition.target();
        if limits.factor.is_none() && self.engine.shrinks_with_cluster(&partition.topic) {
            shape.replication_factor = Some(held.len().min(self.engine.desired.expected.len()));
        }
        let factor = shape.replication_factor.unwrap_or(held.len());
        self.engine.shortage(factor, &limits.only, &limits.barred, &held).map_or(Ok(shape), Err)
    }

    /// Balancing around a broker that is about to come would move the same data twice.
    fn absent_broker(&self, drain: &BTreeSet<BrokerId>) -> Option<Problem> {
        let (snapshot, expected) = (&self.future, &self.engine.desired.expected);
        let holds = |id: BrokerId| snapshot.partitions.iter().any(|p| p.replicas.contains(&id));
        let down = snapshot.brokers.iter().filter(|b| b.down && holds(b.id)).map(|b| b.id);
        let late = expected.iter().copied().filter(|&id| !snapshot.is_up(id));
        let Some(id) = down.chain(late).find(|id| !drain.contains(id)) else {
            // The sizes of what it alone holds are unknown.
            let silent = self.engine.observed.silent.keys().next().map(|&id| Problem::silent(id));
            let failed = snapshot.brokers.iter().find(|b| b.has_failed() && !drain.contains(&b.id));
            return silent.or(failed.map(|broker| Problem::disk_failed(broker.id)));
        };
        let text = format!(
            "balancing waits for broker {id}, which is not running; bring it up, or drain it by \
             retire or balance.excludeBrokers"
        );
        let awaits_broker = snapshot.broker(id).is_none();
        Some(Problem { awaits_broker, ..Problem::transient(Reason::BrokerDown, text) })
    }

    fn adopt(&mut self, proposal: Proposal, owner: impl Fn(usize) -> Option<usize>) -> Vec<String> {
        for mut change in proposal.changes {
            if !self.engine.observed.capabilities.keeps_replica_order() {
                change.replicas.sort_unstable();
                if change.replicas == self.future.partitions[change.index].target() {
                    continue;
                }
            }
            if let Some(plan) = owner(change.index) {
                self.decide(change.index, plan, change.replicas);
            }
        }
        for blocked in proposal.blocked {
            let (reason, advice) = match blocked.cause {
                BlockReason::NotEnoughDisk => (Reason::NotEnoughDisk, "add brokers or disk space"),
                _ => (Reason::NotEnoughBrokers, "add brokers, or lower the replication factor"),
            };
            if let Some(plan) = owner(blocked.index) {
                let problem = Problem::persistent(reason, format!("{}; {advice}", blocked.cause));
                self.give_up(blocked.index, plan, problem);
            }
        }
        proposal.notes
    }
}
