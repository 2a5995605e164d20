//! Turns claims into a wanted replica list for each partition that has one.
//!
//! Computed placements are kept in memory for as long as all goes as they assume. They are not in
//! the record, which they would outgrow: after a restart, planning again picks up the rest.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    time::{Duration, Instant},
};

use super::{
    Engine, Evaluation, GRACE, WantedReplicas,
    claims::{TopicClaims, topics},
    draft,
    memory::hash,
    problem::Problem,
};
use crate::REMOTE_SEGMENTS_TOPIC;
use crate::{BrokerId, Desired, Reason, record::Move, words};

/// How often balance is looked at again while nothing moves for it.
const RECHECK: Duration = Duration::from_secs(15);

/// How long a change of load alone must keep calling for moves before they start.
const LASTING_DRIFT: Duration = Duration::from_secs(30);

/// The placements that plans leave open, as they were computed.
#[derive(Debug)]
pub(super) struct Computed {
    pub at: Instant,
    /// If these change, the placements are computed again.
    pub assumptions: Assumptions,
    pub targets: BTreeMap<usize, Target>,
    /// By plan, with the partition if it is about one.
    pub problems: Vec<(usize, Option<usize>, Problem)>,
    pub notes: Vec<(usize, String)>,
    /// The plans whose balancing waits for a broker.
    pub postponed: Vec<usize>,
    /// A broker didn't answer, so sizes were missing.
    pub lacks_sizes: bool,
    /// Since when every recheck has called for moves that are not yet among `targets`.
    pub drifting_since: Option<Instant>,
    /// The plans at rest whose load calls for copies, and whether those are among `targets`.
    pub drifts: BTreeMap<usize, bool>,
}

/// Hashes of what the placements were computed from.
#[derive(Debug, Default)]
pub(super) struct Assumptions {
    plans_and_brokers: u64,
    /// Where each topic's partitions are headed.
    topics: HashMap<String, u64>,
}

impl Computed {
    /// Whether the plan has computed moves left, or may have once a broker is back.
    fn occupies(&self, plan: usize, balancing: bool) -> bool {
        (balancing && self.postponed.contains(&plan))
            || self.targets.values().any(|target| target.want.plan == plan)
    }
}

#[derive(Debug)]
pub(super) struct Target {
    pub from: Vec<BrokerId>,
    pub want: WantedReplicas,
}

impl<'a> Engine<'a> {
    pub(super) fn find_targets(
        &mut self,
        evaluation: &mut Evaluation<'a>,
        active: &[usize],
        dry_run: Option<usize>,
    ) {
        for (topic, claims) in evaluation.claims.iter().filter(|(_, it)| !it.exact.is_empty()) {
            let range = self.snapshot.topic_range(topic);
            for (&index, claim) in &claims.exact {
                let partitions = &self.snapshot.partitions[range.clone()];
                if let Ok(at) = partitions.binary_search_by_key(&index, |p| p.partition) {
                    let want = WantedReplicas { plan: claim.plan, replicas: claim.value.to_vec() };
                    evaluation.wants.insert(range.start + at, want);
                }
            }
        }
        let key = dry_run.map(|plan| self.desired.plans[plan].id.clone());
        let computed = self.memory.computed.remove(&key);
        let computed = self.refresh(computed, evaluation, active);
        for &plan in active.iter().filter(|_| dry_run.is_none()) {
            let drift = computed.drifts.get(&plan).copied();
            drift.into_iter().for_each(|is_followed| self.note_drift(plan, is_followed));
            let (spec, milestones) = (&self.desired.plans[plan], &mut self.milestones[plan]);
            milestones.balancing = spec.balance.is_some()
                && spec.mode.acts()
                && drift != Some(false)
                && computed.occupies(plan, milestones.balancing);
        }
        evaluation
            .wants
            .extend(computed.targets.iter().map(|(&at, target)| (at, target.want.clone())));
        for (plan, at, problem) in &computed.problems {
            let tally = &mut evaluation.tallies[*plan];
            match at {
                Some(at) => {
                    tally.add_problem(words::name(&self.snapshot.partitions[*at]), problem.clone())
                }
                None => tally.add_plan_problem(problem.clone()),
            }
        }
        for (plan, note) in &computed.notes {
            evaluation.tallies[*plan].notes.push(note.clone());
        }
        self.memory.computed.insert(key, computed);
    }

    fn refresh(
        &mut self,
        old: Option<Computed>,
        evaluation: &Evaluation<'a>,
        active: &[usize],
    ) -> Computed {
        let down =
            self.snapshot.brokers.iter().filter(|broker| broker.down).map(|broker| broker.id);
        let lost: BTreeSet<_> =
            down.filter(|&id| self.memory.age(("down", id), self.now) >= GRACE).collect();
        let moves: BTreeMap<_, _> = (self.record.moves.iter())
            .filter_map(|entry| {
                Some((self.snapshot.position(&entry.key.topic, entry.key.partition)?, entry))
            })
            .collect();
        let plans_and_brokers = self.plans_and_brokers(active, &lost);

        let headed = |range, computed: &Computed| {
            self.destinations(range, &evaluation.wants, &computed.targets, &moves)
        };
        let compute = |engine: &Self| {
            let mut new = draft::compute(engine, evaluation, active, &moves, &lost);
            let topics = topics(engine.snapshot).map(|(topic, range)| {
                let hash = engine.destinations(range, &evaluation.wants, &new.targets, &moves);
                (topic.to_owned(), hash)
            });
            new.assumptions = Assumptions { plans_and_brokers, topics: topics.collect() };
            new
        };
        let holds = |old: &Computed| {
            let is_same = |topic: &str, range: Range<usize>| {
                let now = (!range.is_empty()).then(|| headed(range, old));
                old.assumptions.topics.get(topic) == now.as_ref()
            };
            old.assumptions.plans_and_brokers == plans_and_brokers
                && !(old.lacks_sizes && self.observed.silent.is_empty())
                && match &self.observed.focus {
                    Some(focus) => {
                        focus.iter().all(|it| is_same(it, self.snapshot.topic_range(it)))
                    }
                    None => topics(self.snapshot).all(|(topic, range)| is_same(topic, range)),
                }
        };
        let Some(mut old) = old.filter(holds) else { return compute(self) };
        old.targets.retain(|at, target| {
            moves.contains_key(at) || self.snapshot.partitions[*at].replicas != target.want.replicas
        });
        if !self.is_due_for_recheck(&old, active, &moves) {
            return old;
        }
        for &plan in active {
            let balancing = &mut self.milestones[plan].balancing;
            *balancing &= old.occupies(plan, *balancing);
        }
        let new = compute(self);
        let drifts = old.targets.is_empty() && old.problems.is_empty() && !new.targets.is_empty();
        let since = old.drifting_since.unwrap_or(self.now);
        if drifts && self.now.saturating_duration_since(since) < LASTING_DRIFT {
            let drifts = new.drifts.into_keys().map(|plan| (plan, false)).collect();
            return Computed { at: self.now, drifting_since: Some(since), drifts, ..old };
        }
        new
    }

    /// Sizes and rates change with no change of placement, which `assumptions` doesn't notice.
    fn is_due_for_recheck(
        &self,
        old: &Computed,
        active: &[usize],
        moves: &BTreeMap<usize, &Move>,
    ) -> bool {
        let balances = |&plan: &usize| self.desired.plans[plan].balance.is_some();
        self.now.saturating_duration_since(old.at) >= RECHECK
            && (!old.problems.is_empty() || active.iter().any(balances))
            && !old.targets.keys().any(|at| moves.contains_key(at))
            && self.observed.silent.is_empty()
    }

    fn plans_and_brokers(&self, active: &[usize], lost: &BTreeSet<BrokerId>) -> u64 {
        let plan = |&at: &usize| (at, self.tag(at), &self.desired.plans[at].balance);
        let plans: Vec<_> = active.iter().map(plan).collect();
        let brokers: Vec<_> = (self.snapshot.brokers.iter())
            .map(|b| (b.id, &b.rack, &b.node, b.down, b.cordoned, b.has_failed(), b.is_full()))
            .zip(self.snapshot.brokers.iter().map(|broker| broker.weight))
            .collect();
        let Desired { leaving, expected, leader_policy, .. } = self.desired;
        let partitions = self.snapshot.partitions.len();
        hash((plans, brokers, partitions, lost, leaving, expected, leader_policy))
    }

    /// A hash of where the partitions at these places are headed.
    fn destinations(
        &self,
        range: Range<usize>,
        exact: &BTreeMap<usize, WantedReplicas>,
        targets: &BTreeMap<usize, Target>,
        moves: &BTreeMap<usize, &Move>,
    ) -> u64 {
        let mut hasher = DefaultHasher::new();
        range.hash(&mut hasher);
        for (at, partition) in range.clone().zip(&self.snapshot.partitions[range]) {
            partition.partition.hash(&mut hasher);
            match (targets.get(&at), moves.get(&at)) {
                _ if exact.contains_key(&at) => {}
                (Some(target), entry) if entry.is_some() || partition.replicas == target.from => {
                    target.want.replicas.hash(&mut hasher);
                }
                (None, Some(entry)) if partition.replicas != entry.to => {
                    entry.from.hash(&mut hasher)
                }
                _ if partition.is_moving() => partition.target().hash(&mut hasher),
                _ => partition.replicas.hash(&mut hasher),
            }
        }
        hasher.finish()
    }

    /// Whether this is a topic of the brokers' own, which shrinks with a cluster that we scale.
    pub(super) fn shrinks_with_cluster(&self, topic: &str) -> bool {
        !self.desired.expected.is_empty()
            && matches!(topic, "__consumer_offsets" | "__transaction_state" | REMOTE_SEGMENTS_TOPIC)
    }

    /// The brokers that may not hold a topic whatever its own rules say.
    pub(super) fn barred(&self, claims: &TopicClaims) -> BTreeSet<BrokerId> {
        let balance = claims.balancer.and_then(|plan| self.desired.plans[plan].balance.as_ref());
        let excluded = balance.into_iter().flat_map(|balance| &balance.exclude_brokers);
        excluded.chain(&self.desired.leaving).copied().collect()
    }

    /// Why `factor` replicas can't be placed on `only` (empty: any broker), given those `held`.
    pub(super) fn shortage(
        &self,
        factor: usize,
        only: &[BrokerId],
        barred: &BTreeSet<BrokerId>,
        held: &[BrokerId],
    ) -> Option<Problem> {
        let (snapshot, expected) = (self.snapshot, &self.desired.expected);
        let trouble = |id: BrokerId| Problem::with_broker(id, snapshot, expected);
        if let Some(unknown) = only.iter().filter_map(|&id| trouble(id)).find(|p| !p.transient) {
            return Some(unknown);
        }
        let known = snapshot.brokers.iter().filter(|b| !b.cordoned || held.contains(&b.id));
        let late = expected.iter().copied().filter(|&id| snapshot.broker(id).is_none());
        let allowed: Vec<_> = (known.map(|broker| broker.id).chain(late))
            .filter(|id| !barred.contains(id) && (only.is_empty() || only.contains(id)))
            .collect();
        if allowed.len() < factor {
            let text = format!(
                "the replication factor is {factor}, but there is room on only {}; lower it, or \
                 allow or add more brokers",
                words::brokers(allowed)
            );
            return Some(Problem::persistent(Reason::NotEnoughBrokers, text));
        }
        let absent = || allowed.iter().filter(|id| !held.contains(id) && trouble(**id).is_some());
        let short = allowed.len() - absent().count() < factor;
        absent().next().filter(|_| short).and_then(|&id| trouble(id))
    }
}
