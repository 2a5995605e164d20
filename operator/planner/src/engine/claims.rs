//! Which plan decides what: a topic's setting or placement belongs to the oldest plan that names it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{local, problem::Problem, tally::Tally};
use crate::{BrokerId, MIN_INSYNC_REPLICAS, Plan, Reason, Snapshot, Topic};

/// A value, and the index of the plan that decides it.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlanClaim<T> {
    pub plan: usize,
    pub value: T,
}

#[derive(Debug, Default)]
pub(super) struct TopicClaims<'a> {
    pub partitions: Option<PlanClaim<usize>>,
    pub factor: Option<PlanClaim<usize>>,
    pub only: Option<PlanClaim<&'a BTreeSet<BrokerId>>>,
    pub config: BTreeMap<&'a str, Option<PlanClaim<&'a str>>>,
    /// By partition index, whether or not the partition exists.
    pub exact: BTreeMap<i32, PlanClaim<&'a [BrokerId]>>,
    pub balancer: Option<usize>,
    /// The plan that has each partition led by the broker of its number.
    pub local: Option<usize>,
    /// The first plan that needs the topic to exist.
    pub needed_by: Option<usize>,
    /// The last plan that has listed it under `topics`.
    listed_by: Option<usize>,
}

/// The claims on each topic that some plan names or balances.
#[derive(Debug, Default)]
pub(super) struct PlanClaims<'a>(BTreeMap<&'a str, TopicClaims<'a>>);

impl<'a> PlanClaims<'a> {
    /// Settles the claims of the plans at `active`, and adds a conflict to those that lose.
    pub fn settle(
        plans: &'a [Plan],
        active: &[usize],
        snapshot: &'a Snapshot,
        tallies: &mut [Tally],
    ) -> Self {
        let mut claims = Self::default();
        for &index in active {
            for topic in &plans[index].topics {
                claims.on(&topic.name).claim_topic(topic, index, plans, &mut tallies[index]);
            }
            for (key, replicas) in &plans[index].placements {
                let claim = PlanClaim { plan: index, value: replicas.as_slice() };
                let problem = match claims.on(&key.topic).claim_exact(key.partition, claim) {
                    Ok(()) => continue,
                    Err((_, owner)) if owner == index => Problem::listed_twice(),
                    Err((what, owner)) => Problem::owned_by(what, &plans[owner].name),
                };
                tallies[index].add_problem(key, problem);
            }
        }
        // A plan that is rehearsed, cancelled or finished still keeps its topics from deletion.
        if active.iter().flat_map(|&at| &plans[at].topics).any(|topic| topic.is_absent) {
            for (index, plan) in plans.iter().enumerate() {
                let declared = plan.topics.iter().filter(|it| !it.is_absent).map(|it| &*it.name);
                for topic in declared.chain(plan.placements.iter().map(|(key, _)| &*key.topic)) {
                    if let Some(claims) = claims.0.get_mut(topic) {
                        claims.needed_by.get_or_insert(index);
                    }
                }
            }
        }
        for (topic, claims) in &mut claims.0 {
            let Some(plan) = claims.local else { continue };
            match local::partitions(topic, snapshot) {
                Ok(least) => {
                    let claim = claims.partitions.get_or_insert(PlanClaim { plan, value: least });
                    claim.value = claim.value.max(least);
                }
                Err(problem) => tallies[plan].add_problem(topic, problem),
            }
        }
        let mut balancers: Vec<_> =
            active.iter().filter_map(|&at| Some((at, plans[at].balance.as_ref()?))).collect();
        balancers.sort_by_key(|(_, balance)| balance.yields);
        for (index, balance) in balancers {
            for (topic, _) in topics(snapshot).filter(|(topic, _)| balance.covers(topic)) {
                let owner = *claims.on(topic).balancer.get_or_insert(index);
                if owner != index && !balance.yields {
                    let text = format!(
                        "the older plan {} balances this too; narrow balance.topics in one of the two",
                        plans[owner].name
                    );
                    tallies[index].add_problem(topic, Problem::persistent(Reason::Conflict, text));
                }
            }
        }
        claims
    }

    pub fn get(&self, topic: &str) -> Option<&TopicClaims<'a>> {
        self.0.get(topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a str, &TopicClaims<'a>)> {
        self.0.iter().map(|(topic, claims)| (*topic, claims))
    }

    /// The `min.insync.replicas` that some plan gives a topic.
    pub fn min_isr(&self, topic: &str) -> Option<PlanClaim<usize>> {
        let PlanClaim { plan, value } = (*self.get(topic)?.config.get(MIN_INSYNC_REPLICAS)?)?;
        Some(PlanClaim { plan, value: value.trim().parse().ok()? })
    }

    fn on(&mut self, topic: &'a str) -> &mut TopicClaims<'a> {
        self.0.entry(topic).or_default()
    }
}

impl<'a> TopicClaims<'a> {
    fn claim_topic(&mut self, topic: &'a Topic, plan: usize, plans: &[Plan], tally: &mut Tally) {
        if self.listed_by.replace(plan) == Some(plan) {
            self.needed_by.get_or_insert(plan);
            return tally.add_problem(&topic.name, Problem::listed_twice());
        }
        if topic.is_absent {
            return;
        }
        self.needed_by.get_or_insert(plan);
        self.local = self.local.or(topic.has_local_partitions.then_some(plan));
        let mut lost = |what: &str, owner: Option<usize>| {
            if let Some(owner) = owner {
                tally.add_problem(&topic.name, Problem::owned_by(what, &plans[owner].name));
            }
        };
        if let Some(count) = topic.partitions {
            lost("another number of partitions", take(&mut self.partitions, plan, count));
        }
        if let Some(factor) = topic.replication_factor {
            lost("another replicationFactor", take(&mut self.factor, plan, factor));
        }
        if !topic.only_brokers.is_empty() {
            lost("other onlyBrokers", take(&mut self.only, plan, &topic.only_brokers));
        }
        for (name, value) in &topic.config {
            let owner = take(self.config.entry(name).or_default(), plan, value.as_str());
            lost(&format!("another {name}"), owner);
        }
        // An older plan's exact placement stands, and so this plan can't have its way.
        let older = self.exact.values().find(|exact| !obeys(exact.value, topic));
        lost("a placement that breaks this topic's rules", older.map(|exact| exact.plan));
    }

    /// An exact placement overrides its own plan's rules, but must obey an older plan's.
    fn claim_exact(
        &mut self,
        partition: i32,
        claim: PlanClaim<&'a [BrokerId]>,
    ) -> Result<(), (&'static str, usize)> {
        self.needed_by.get_or_insert(claim.plan);
        if let Some(owner) = self.exact.get(&partition) {
            return Err(("its replicas", owner.plan));
        }
        if let Some(factor) = self.factor
            && factor.plan != claim.plan
            && factor.value != claim.value.len()
        {
            return Err(("another replicationFactor", factor.plan));
        }
        if let Some(only) = self.only
            && only.plan != claim.plan
            && !claim.value.iter().all(|id| only.value.contains(id))
        {
            return Err(("onlyBrokers that forbid this placement", only.plan));
        }
        self.exact.insert(partition, claim);
        Ok(())
    }

    /// The plan whose rule these replicas break, if any.
    pub fn broken_by(&self, replicas: &[BrokerId]) -> Option<usize> {
        let factor = self.factor.filter(|factor| factor.value != replicas.len());
        let only = self.only.filter(|only| !replicas.iter().all(|id| only.value.contains(id)));
        factor.map(|claim| claim.plan).or(only.map(|claim| claim.plan))
    }

    /// Whether the plan has a rule about where the topic's unplaced partitions go.
    pub fn is_governed_by(&self, plan: usize) -> bool {
        let (factor, only) = (self.factor.map(|it| it.plan), self.only.map(|it| it.plan));
        [factor, only, self.balancer, self.local].contains(&Some(plan))
    }
}

/// Claims a value. Returns the plan that already holds a different one.
fn take<T: PartialEq + Copy>(
    slot: &mut Option<PlanClaim<T>>,
    plan: usize,
    value: T,
) -> Option<usize> {
    let held = slot.get_or_insert(PlanClaim { plan, value });
    (held.value != value).then_some(held.plan)
}

/// Whether replicas satisfy a topic's replication factor and brokers.
pub(super) fn obeys(replicas: &[BrokerId], topic: &Topic) -> bool {
    topic.replication_factor.is_none_or(|factor| factor == replicas.len())
        && (topic.only_brokers.is_empty()
            || replicas.iter().all(|id| topic.only_brokers.contains(id)))
}

/// Each topic, with its partitions' places in the snapshot.
pub(super) fn topics(snapshot: &Snapshot) -> impl Iterator<Item = (&str, Range<usize>)> {
    let mut end = 0;
    snapshot.partitions.chunk_by(|a, b| a.topic == b.topic).map(move |partitions| {
        end += partitions.len();
        (partitions[0].topic.as_str(), end - partitions.len()..end)
    })
}
