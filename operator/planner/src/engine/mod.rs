//! Decides which steps come next.
//!
//! The plan loop of `evenkeel-admin` repeats one pass, and may die between any two of its calls:
//!
//! 1. Observe the cluster, or only the last decision's `focus`.
//! 2. If [`Memory::wants_delays`], measure them. Call [`decide`].
//! 3. If the record changed, store it, by compare-and-set. If that fails, start over.
//! 4. Carry out the steps, and tell [`Memory::learn`] what came of them.
//! 5. Show the reports, and wait for a change or for `again_in`.

mod absent;
mod admit;
mod claims;
mod count;
mod disk_moves;
mod disk_space;
mod disk_throttle;
mod disk_track;
mod draft;
mod drift;
mod dry_run;
mod focus;
mod foreign_disk_moves;
mod leaders;
mod local;
mod memory;
mod min_isr;
mod overflow;
mod pace;
mod pacing;
mod problem;
mod progress;
mod tally;
mod targets;
#[cfg(test)]
mod tests;
mod throttle;
mod topics;
mod track;
mod verdict;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use evenkeel_placement::Candidate;

pub use self::memory::Memory;
use self::{claims::PlanClaims, tally::Tally, track::TrackedMove};
use crate::{
    BrokerId, Desired, Event, Mode, Observed, Partition, Plan, PlanReport, Record, Snapshot, State,
    Step,
    record::{DiskMove, Milestones},
};

/// How long a transient problem may last before it stalls a plan.
pub const GRACE: Duration = Duration::from_secs(60);

/// The longest that every live broker's metadata is assumed to lag the controller's.
const LAG: Duration = Duration::from_secs(2);

/// The outcome of one pass.
#[derive(Clone, Debug)]
pub struct Decision {
    /// To be stored before any step is taken.
    pub record: Record,
    /// What to ask of the cluster.
    pub steps: Vec<Step>,
    /// One for each plan, in their order.
    pub plans: Vec<PlanReport>,
    /// What these steps do, for people.
    pub events: Vec<Event>,
    /// When to look again, if something is under way.
    pub again_in: Option<Duration>,
    /// If present, the next look need read only these topics.
    pub focus: Option<BTreeSet<String>>,
}

/// Compares what is wanted with what is, and says what to do. It does no I/O and reads no clock.
pub fn decide(
    desired: &Desired,
    observed: &Observed,
    record: &Record,
    memory: &mut Memory,
    now: Instant,
) -> Decision {
    let desired = &*desired.within(&observed.capabilities);
    let mut engine = Engine::new(desired, observed, record, memory, now);
    let all = 0..desired.plans.len();
    let (dry_runs, active): (Vec<_>, Vec<_>) = all
        .filter(|&plan| !engine.is_finished(plan))
        .partition(|&plan| desired.plans[plan].mode == Mode::DryRun);

    engine.watch_progress();
    let mut evaluation = engine.evaluate(&active, None);
    engine.overflows = engine.find_overflows();
    engine.follow_moves(&evaluation);
    engine.follow_disk_moves(&mut evaluation);
    let mut space = engine.disk_space();
    let admitted = engine.admit(&mut evaluation, None, &mut space);
    engine.start_moves(&mut evaluation, &admitted);
    active.iter().for_each(|&plan| engine.start_disk_moves(&mut evaluation, plan, &mut space));
    engine.pace();
    let mut next = engine.throttle();
    next.earlier_disk_rates = engine.throttle_disks();
    for &plan in &active {
        engine.adjust_topics(&mut evaluation, plan);
        engine.count(&mut evaluation, plan);
    }
    for &plan in &dry_runs {
        evaluation.tallies[plan] = engine.dry_run(&active, plan);
    }
    engine.elect_by_policy();
    engine.rebalance_leaders();
    let focus = engine.focus(&mut evaluation, &active, &next);

    let plans: Vec<_> = evaluation
        .tallies
        .into_iter()
        .enumerate()
        .map(|(at, tally)| engine.verdict(at, tally))
        .collect();
    let again_in = engine.again_in(&plans);
    let hidden = engine.hidden_moves().cloned();
    next.moves = engine.tracked.into_values().map(|tracked| tracked.entry).chain(hidden).collect();
    next.disk_moves = engine.disk_moves;
    next.plans = std::iter::zip(&desired.plans, engine.milestones)
        .filter(|(_, milestones)| {
            milestones.reached || milestones.balancing || !milestones.recreated.is_empty()
        })
        .map(|(plan, milestones)| (plan.id.clone(), milestones))
        .collect();
    let is_dry_run = |id: &String| dry_runs.iter().any(|&plan| desired.plans[plan].id == *id);
    engine.memory.computed.retain(|dry_run, _| dry_run.as_ref().is_none_or(is_dry_run));
    let tags: Vec<_> = desired.plans.iter().map(tag_of).collect();
    engine.memory.lowered.retain(|tag, _| tags.contains(tag));
    engine.memory.copied_for_load.retain(|tag, _| tags.contains(tag));
    engine.memory.met_topics.retain(|id, _| desired.plans.iter().any(|plan| plan.id == *id));
    engine.memory.sweep(now);
    Decision { record: next, steps: engine.steps, plans, events: engine.events, again_in, focus }
}

fn tag_of(plan: &Plan) -> u64 {
    memory::hash((&plan.id, plan.revision))
}

/// One call of [`decide`]. Plans are known by their index, partitions by their place in the snapshot.
struct Engine<'a> {
    desired: &'a Desired,
    observed: &'a Observed,
    snapshot: &'a Snapshot,
    record: &'a Record,
    memory: &'a mut Memory,
    now: Instant,
    milestones: Vec<Milestones>,
    tracked: BTreeMap<usize, TrackedMove>,
    disk_moves: Vec<DiskMove>,
    /// The copies that would fill their disks, by partition and broker.
    overflows: BTreeSet<(usize, BrokerId)>,
    /// The most that a broker may copy between its disks, while a move there can't be taken back.
    disk_rate_limits: BTreeMap<BrokerId, u64>,
    /// What each broker holds, with the new partitions placed so far. Counted when first needed.
    candidates: Option<Vec<Candidate>>,
    /// The topics whose moves are the next to start.
    upcoming: BTreeSet<&'a str>,
    /// A move could have started, had this look read its topic.
    awaits_look: bool,
    steps: Vec<Step>,
    events: Vec<Event>,
}

/// What a set of plans wants, taken together.
struct Evaluation<'a> {
    claims: PlanClaims<'a>,
    wants: BTreeMap<usize, WantedReplicas>,
    /// One for each plan, in the set or not.
    tallies: Vec<Tally>,
}

/// Where one partition should be, and which plan takes it there.
#[derive(Clone, Debug, PartialEq, Eq)]
struct WantedReplicas {
    plan: usize,
    replicas: Vec<BrokerId>,
}

impl<'a> Engine<'a> {
    fn new(
        desired: &'a Desired,
        observed: &'a Observed,
        record: &'a Record,
        memory: &'a mut Memory,
        now: Instant,
    ) -> Self {
        let milestones = desired.plans.iter().map(|plan| {
            let known = record.plans.get(&plan.id).filter(|known| known.revision == plan.revision);
            Milestones {
                revision: plan.revision,
                reached: plan.ready || known.is_some_and(|known| known.reached),
                balancing: known.is_some_and(|known| known.balancing),
                recreated: known.map(|known| known.recreated.clone()).unwrap_or_default(),
            }
        });
        Self {
            desired,
            observed,
            snapshot: &observed.snapshot,
            record,
            memory,
            now,
            milestones: milestones.collect(),
            tracked: BTreeMap::new(),
            disk_moves: Vec::new(),
            overflows: BTreeSet::new(),
            disk_rate_limits: BTreeMap::new(),
            candidates: None,
            upcoming: BTreeSet::new(),
            awaits_look: false,
            steps: Vec::new(),
            events: Vec::new(),
        }
    }

    fn evaluate(&mut self, active: &[usize], dry_run: Option<usize>) -> Evaluation<'a> {
        let plans = &self.desired.plans;
        let mut tallies: Vec<_> = plans.iter().map(|_| Tally::default()).collect();
        let claims = PlanClaims::settle(plans, active, self.snapshot, &mut tallies);
        let mut evaluation = Evaluation { claims, wants: BTreeMap::new(), tallies };
        self.find_targets(&mut evaluation, active, dry_run);
        evaluation
    }

    /// When the next pass is due: soon after a change, since small moves end at once, and then less
    /// and less often.
    fn again_in(&self, plans: &[PlanReport]) -> Option<Duration> {
        const SOONEST: Duration = Duration::from_millis(25);
        const LATEST: Duration = Duration::from_secs(1);
        let busy = !self.steps.is_empty()
            || !self.tracked.is_empty()
            || !self.disk_moves.is_empty()
            || plans.iter().any(|plan| matches!(plan.state, State::Progressing(_)));
        if !busy {
            return self.next_leader_check();
        }
        let failing = self.memory.last_failure > self.memory.last_change;
        let acts = self.steps.iter().any(|step| !self.memory.is_pacing(step));
        if (acts || self.awaits_look) && !failing {
            return Some(SOONEST);
        }
        let quiet = self.memory.last_change.map(|at| self.now.saturating_duration_since(at));
        let latest =
            if self.memory.pacer.is_copying() { pacing::PROBE_WHILE_COPYING / 2 } else { LATEST };
        Some(quiet.map_or(latest, |quiet| (quiet / 4).clamp(SOONEST, latest)))
    }

    fn is_finished(&self, plan: usize) -> bool {
        self.desired.plans[plan].mode == Mode::Once && self.milestones[plan].reached
    }

    fn plan_with_id(&self, id: &str) -> Option<usize> {
        self.desired.plans.iter().position(|plan| plan.id == id)
    }

    /// A hash of the plan's id and revision.
    fn tag(&self, plan: usize) -> u64 {
        tag_of(&self.desired.plans[plan])
    }

    fn is_disputed(&self, partition: &Partition) -> bool {
        !self.observed.disputed.is_empty() && self.observed.disputed.contains(&partition.key())
    }

    /// Whether what is known of the partition may be too old to act on.
    fn is_unsure(&self, partition: &Partition) -> bool {
        self.is_disputed(partition) || !self.observed.is_fresh(&partition.topic)
    }

    fn emit(&mut self, plan: Option<usize>, warning: bool, reason: &'static str, message: String) {
        let plan = plan.map(|plan| self.desired.plans[plan].id.clone());
        self.events.push(Event { plan, warning, reason, message });
    }
}
