//! Decides which steps come next.
//!
//! A caller repeats one pass, and may die between any two of its calls:
//!
//! 1. Observe the cluster.
//! 2. Call [`decide`].
//! 3. If the record changed, store it, by compare-and-set. If that fails, start over.
//! 4. Carry out the steps, and tell [`Memory::learn`] what came of them.
//! 5. Show the reports, and wait for a change or for `again_in`.

mod admit;
mod claims;
mod count;
mod draft;
mod leaders;
mod memory;
mod min_isr;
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
    collections::BTreeMap,
    time::{Duration, Instant},
};

use evenkeel_placement::Candidate;

pub use self::memory::Memory;
use self::{claims::Claims, tally::Tally, track::Tracked};
use crate::{
    BrokerId, Desired, Event, Mode, Observed, Partition, Plan, PlanReport, Record, Snapshot, State,
    Step, record::Milestones,
};

/// How long a cause that tends to pass is waited for, before it stalls a plan.
pub const GRACE: Duration = Duration::from_secs(60);

/// How far behind the controller the metadata of all live brokers at once is assumed to be at most.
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
}

/// Compares what is wanted with what is, and says what to do. It does no I/O and reads no clock.
pub fn decide(
    desired: &Desired,
    observed: &Observed,
    record: &Record,
    memory: &mut Memory,
    now: Instant,
) -> Decision {
    let mut pass = Pass::new(desired, observed, record, memory, now);
    let all = 0..desired.plans.len();
    let (dry_runs, members): (Vec<_>, Vec<_>) = all
        .filter(|&plan| !pass.is_finished(plan))
        .partition(|&plan| desired.plans[plan].mode == Mode::DryRun);

    pass.watch_progress();
    let mut survey = pass.survey(&members, None);
    pass.follow_moves(&survey);
    let admitted = pass.admit(&mut survey, None);
    pass.start_moves(&mut survey, &admitted);
    let mut next = pass.throttle();
    for &plan in &members {
        pass.adjust_topics(&mut survey, plan);
        pass.count(&mut survey, plan);
    }
    for &plan in &dry_runs {
        survey.tallies[plan] = pass.rehearse(&members, plan);
    }
    pass.rebalance_leaders();

    let plans: Vec<_> =
        survey.tallies.into_iter().enumerate().map(|(at, tally)| pass.verdict(at, tally)).collect();
    let again_in = pass.again_in(&plans);
    let hidden = pass.hidden_moves().cloned();
    next.moves = pass.tracked.into_values().map(|tracked| tracked.entry).chain(hidden).collect();
    next.plans = std::iter::zip(&desired.plans, pass.milestones)
        .filter(|(_, milestones)| milestones.reached || milestones.balancing)
        .map(|(plan, milestones)| (plan.id.clone(), milestones))
        .collect();
    let is_dry_run = |id: &String| dry_runs.iter().any(|&plan| desired.plans[plan].id == *id);
    pass.memory.computed.retain(|dry_run, _| dry_run.as_ref().is_none_or(is_dry_run));
    let tags: Vec<_> = desired.plans.iter().map(tag_of).collect();
    pass.memory.lowered.retain(|tag, _| tags.contains(tag));
    pass.memory.sweep(now);
    Decision { record: next, steps: pass.steps, plans, events: pass.events, again_in }
}

fn tag_of(plan: &Plan) -> u64 {
    memory::hash((&plan.id, plan.revision))
}

/// One call of [`decide`]. Plans are known by their index, partitions by their place in the snapshot.
struct Pass<'a> {
    desired: &'a Desired,
    observed: &'a Observed,
    snapshot: &'a Snapshot,
    record: &'a Record,
    memory: &'a mut Memory,
    now: Instant,
    milestones: Vec<Milestones>,
    tracked: BTreeMap<usize, Tracked>,
    /// What each broker holds, with the new partitions placed so far. Counted when first needed.
    candidates: Option<Vec<Candidate>>,
    steps: Vec<Step>,
    events: Vec<Event>,
}

/// What a set of plans wants, taken together.
struct Survey<'a> {
    claims: Claims<'a>,
    wants: BTreeMap<usize, Want>,
    /// One for each plan, member of the set or not.
    tallies: Vec<Tally>,
}

/// Where one partition should be, and which plan takes it there.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Want {
    plan: usize,
    replicas: Vec<BrokerId>,
}

impl<'a> Pass<'a> {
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
            candidates: None,
            steps: Vec::new(),
            events: Vec::new(),
        }
    }

    fn survey(&mut self, members: &[usize], dry_run: Option<usize>) -> Survey<'a> {
        let plans = &self.desired.plans;
        let mut tallies: Vec<_> = plans.iter().map(|_| Tally::default()).collect();
        let claims = Claims::settle(plans, members, self.snapshot, &mut tallies);
        let mut survey = Survey { claims, wants: BTreeMap::new(), tallies };
        self.find_targets(&mut survey, members, dry_run);
        survey
    }

    /// What a dry run would meet if it were real, beside the plans that are.
    fn rehearse(&mut self, members: &[usize], plan: usize) -> Tally {
        let mut members = members.to_vec();
        members.insert(members.partition_point(|&member| member < plan), plan);
        let mut survey = self.survey(&members, Some(plan));
        self.admit(&mut survey, Some(plan));
        self.adjust_topics(&mut survey, plan);
        self.count(&mut survey, plan);
        survey.tallies.swap_remove(plan)
    }

    /// Soon after a change, since small moves end at once; then less and less often.
    fn again_in(&self, plans: &[PlanReport]) -> Option<Duration> {
        const SOONEST: Duration = Duration::from_millis(25);
        const LATEST: Duration = Duration::from_secs(1);
        let busy = !self.steps.is_empty()
            || !self.tracked.is_empty()
            || plans.iter().any(|plan| matches!(plan.state, State::Progressing(_)));
        if !busy {
            return self.next_leader_check();
        }
        let failing = self.memory.last_failure > self.memory.last_change;
        if !self.steps.is_empty() && !failing {
            return Some(SOONEST);
        }
        let quiet = self.memory.last_change.map(|at| self.now.saturating_duration_since(at));
        Some(quiet.map_or(LATEST, |quiet| (quiet / 4).clamp(SOONEST, LATEST)))
    }

    fn is_finished(&self, plan: usize) -> bool {
        self.desired.plans[plan].mode == Mode::Once && self.milestones[plan].reached
    }

    fn plan_with_id(&self, id: &str) -> Option<usize> {
        self.desired.plans.iter().position(|plan| plan.id == id)
    }

    /// Stands for this revision of a plan.
    fn tag(&self, plan: usize) -> u64 {
        tag_of(&self.desired.plans[plan])
    }

    fn is_disputed(&self, partition: &Partition) -> bool {
        !self.observed.disputed.is_empty() && self.observed.disputed.contains(&partition.key())
    }

    fn tell(&mut self, plan: Option<usize>, warning: bool, reason: &'static str, message: String) {
        let plan = plan.map(|plan| self.desired.plans[plan].id.clone());
        self.events.push(Event { plan, warning, reason, message });
    }
}
