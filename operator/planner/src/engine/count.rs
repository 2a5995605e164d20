//! Goes through a plan's partitions and notes where each stands.

use std::time::Duration;

use super::{
    Engine, Evaluation, GRACE,
    claims::{obeys, topics},
    problem::Problem,
    tally::Tally,
    track::MovePhase,
};
use crate::{
    Balance, BrokerId, Mode, MoveReport, Partition, Reason, Topic, hidden_from_drain, words,
};

/// Brokers' metadata differs for a moment after every change; that alone is not worth a mention.
const USUAL_DISPUTE: Duration = Duration::from_secs(5);

/// What one plan says of one partition that exists.
#[derive(Clone, Copy)]
struct Covered<'a> {
    at: usize,
    placement: Option<&'a [BrokerId]>,
    topic: Option<&'a Topic>,
    balanced: bool,
}

impl<'a> Engine<'a> {
    pub(super) fn count(&mut self, evaluation: &mut Evaluation<'a>, plan: usize) {
        let mut tally = std::mem::take(&mut evaluation.tallies[plan]);
        self.count_missing(evaluation, plan, &mut tally);
        self.count_hidden(plan, &mut tally);
        tally.lowered = self.lowered_min_isr(evaluation, plan);
        for covered in self.coverage(plan) {
            if !self.count_own_move(covered.at, plan, &mut tally) {
                self.count_partition(evaluation, covered, plan, &mut tally);
            }
        }
        if !self.desired.plans[plan].ready {
            self.observed.silent.keys().for_each(|&id| tally.add_plan_problem(Problem::silent(id)));
        }
        if let Some(failure) = self.memory.throttle_failure.as_ref().filter(|_| tally.tracked > 0) {
            tally.add_plan_problem(Problem::failed("change a throttle", failure, Reason::Refused));
        }
        evaluation.tallies[plan] = tally;
    }

    /// The partitions that a plan is about, of those that exist.
    pub(super) fn partitions_of(&self, plan: usize) -> Vec<&'a Partition> {
        self.coverage(plan).iter().map(|covered| &self.snapshot.partitions[covered.at]).collect()
    }

    /// What a plan can't drain or follow, since the login may not describe it.
    fn count_hidden(&self, index: usize, tally: &mut Tally) {
        let plan = &self.desired.plans[index];
        for entry in self.hidden_moves().filter(|entry| entry.plan == plan.id) {
            tally.add_problem(&entry.key, Problem::missing_topic(&entry.key.topic, self.snapshot));
        }
        // A topic that is named in full is either seen, or reported as missing.
        let has_prefix = |balance: &&Balance| balance.topics.iter().any(|it| it.ends_with('*'));
        let Some(balance) = plan.balance.as_ref().filter(has_prefix) else { return };
        for &id in balance.exclude_brokers.union(&self.desired.leaving) {
            if let Some(text) = hidden_from_drain(self.snapshot, id, |name| balance.covers(name)) {
                tally.add_plan_problem(Problem::persistent(Reason::NotAuthorized, text));
            }
        }
    }

    fn coverage(&self, index: usize) -> Vec<Covered<'a>> {
        let (snapshot, plan) = (self.snapshot, &self.desired.plans[index]);
        let plain = |at| Covered { at, placement: None, topic: None, balanced: false };
        let mut all: Vec<_> = (self.tracked.iter())
            .filter(|(_, tracked)| tracked.plan == Some(index))
            .map(|(&at, _)| plain(at))
            .collect();
        for (key, replicas) in &plan.placements {
            let at = snapshot.position(&key.topic, key.partition);
            all.extend(at.map(|at| Covered { placement: Some(replicas), ..plain(at) }));
        }
        for topic in plan.topics.iter().filter(|topic| !topic.is_absent) {
            let range = snapshot.topic_range(&topic.name);
            all.extend(range.map(|at| Covered { topic: Some(topic), ..plain(at) }));
        }
        if let Some(balance) = &plan.balance {
            let ranges = topics(snapshot).filter(|(topic, _)| balance.covers(topic));
            let places = ranges.flat_map(|(_, range)| range);
            all.extend(places.map(|at| Covered { balanced: true, ..plain(at) }));
        }
        all.sort_by_key(|covered| covered.at);
        all.dedup_by(|later, kept| {
            let same = later.at == kept.at;
            if same {
                kept.placement = kept.placement.or(later.placement);
                kept.topic = kept.topic.or(later.topic);
                kept.balanced |= later.balanced;
            }
            same
        });
        all
    }

    /// Exact placements, and topics named for balancing, that have nothing to apply to.
    fn count_missing(&self, evaluation: &Evaluation, index: usize, tally: &mut Tally) {
        let plan = &self.desired.plans[index];
        for (key, _) in &plan.placements {
            if self.snapshot.position(&key.topic, key.partition).is_some() {
                continue;
            }
            let existing = self.snapshot.topic_range(&key.topic).len();
            let planned = evaluation.claims.get(&key.topic).and_then(|claims| claims.partitions);
            let coming = planned.filter(|claim| claim.value as i64 > i64::from(key.partition));
            tally.counts.waiting += usize::from(coming.is_none_or(|claim| claim.plan != index));
            match existing.max(planned.map_or(0, |claim| claim.value)) {
                _ if coming.is_some() => {}
                0 => tally.add_problem(key, Problem::missing_topic(&key.topic, self.snapshot)),
                count => {
                    let text = format!(
                        "the topic has {}, numbered from 0; correct the number, or raise \
                         partitions under topics",
                        words::count(count, "partition")
                    );
                    tally.add_problem(key, Problem::persistent(Reason::UnknownPartition, text));
                }
            }
        }
        for name in plan.balance.iter().flat_map(|balance| &balance.topics) {
            let planned =
                evaluation.claims.get(name).is_some_and(|claims| claims.partitions.is_some());
            if !name.ends_with('*') && !planned && self.snapshot.topic_range(name).is_empty() {
                tally.add_problem(name, Problem::missing_topic(name, self.snapshot));
            }
        }
    }

    /// Counts the partition if this plan is moving it, and says whether it did.
    fn count_own_move(&mut self, at: usize, plan: usize, tally: &mut Tally) -> bool {
        let Some(tracked) = self.tracked.get(&at).filter(|tracked| tracked.plan == Some(plan))
        else {
            return false;
        };
        let (partition, entry) = (&self.snapshot.partitions[at], &tracked.entry);
        tally.tracked += 1;
        if let Some(problem) = &tracked.problem {
            tally.add_problem(&entry.key, problem.clone());
        }
        let mut report = match tracked.phase {
            MovePhase::Over => return false,
            MovePhase::Settling => {
                tally.counts.in_place += 1;
                tally.settling.add(&entry.key);
                self.await_agreement(partition, tally);
                return true;
            }
            MovePhase::Running => {
                tally.throttled |= entry.copies();
                tally_move(partition, &entry.from, &entry.to, tally)
            }
            MovePhase::Undoing => {
                tally.cancelling.add(&entry.key);
                describe(partition, &entry.from, &entry.to)
            }
        };
        report.since_progress = Some(self.memory.progress.idle(&entry.key, self.now));
        report.reason = tracked.problem.as_ref().map(|problem| problem.text.clone());
        report.is_outrun = tracked.problem.iter().any(|it| it.is_outrun);
        tally.counts.moving += 1;
        tally.moves.push(report);
        true
    }

    fn count_partition(
        &mut self,
        evaluation: &Evaluation,
        covered: Covered,
        plan: usize,
        tally: &mut Tally,
    ) {
        let partition = &self.snapshot.partitions[covered.at];
        let want = evaluation.wants.get(&covered.at).filter(|want| want.plan == plan);
        let goal = covered.placement.or(want.map(|want| want.replicas.as_slice()));
        let barred = self.barred_holder(partition, covered, plan).filter(|_| goal.is_none());
        let tracked = self.tracked.get(&covered.at);
        // While another plan's move may have taken effect, metadata that matches may be too old.
        let in_flux = partition.is_moving()
            || tracked.is_some_and(|t| matches!(t.phase, MovePhase::Running | MovePhase::Undoing));
        let satisfied = match (goal, covered.topic) {
            (Some(goal), _) => partition.replicas == goal && !in_flux,
            (None, Some(topic)) => {
                let running = tracked.filter(|tracked| tracked.phase == MovePhase::Running);
                let headed = running.map_or_else(|| partition.target(), |t| t.entry.to.clone());
                barred.is_none() && obeys(&headed, topic)
            }
            (None, None) => barred.is_none(),
        };
        let foreign = partition.is_moving() && tracked.is_none();
        if foreign {
            self.count_foreign_move(partition, !satisfied, tally);
        }
        if let Some(&is_running) = tally.between_disks.get(&covered.at).filter(|_| satisfied) {
            return *(if is_running {
                &mut tally.counts.moving
            } else {
                &mut tally.counts.waiting
            }) += 1;
        }
        if satisfied {
            tally.counts.in_place += 1;
            return self.check_settled(partition, covered, plan, tally);
        }
        if foreign {
            tally.counts.moving += 1;
            return;
        }
        tally.counts.waiting += 1;
        if let Some(goal) = goal {
            let report = tally_move(partition, &partition.original(), goal, tally);
            tally.moves.extend((self.desired.plans[plan].mode == Mode::DryRun).then_some(report));
        } else if let Some(problem) =
            barred.and_then(|id| self.why_kept(evaluation, covered.at, id))
        {
            tally.add_problem(words::name(partition), problem);
        }
    }

    /// A broker that holds the partition, though this plan is to empty it.
    fn barred_holder(
        &self,
        partition: &Partition,
        covered: Covered,
        plan: usize,
    ) -> Option<BrokerId> {
        let balance = self.desired.plans[plan].balance.as_ref().filter(|_| covered.balanced)?;
        let barred = |id: &BrokerId| {
            balance.exclude_brokers.contains(id) || self.desired.leaving.contains(id)
        };
        partition.replicas.iter().copied().find(barred)
    }

    /// Why another plan, whose partition this is, doesn't take it off a broker.
    fn why_kept(&self, evaluation: &Evaluation, at: usize, broker: BrokerId) -> Option<Problem> {
        let want = evaluation.wants.get(&at)?;
        let other = &self.desired.plans[want.plan];
        let text = if want.replicas.contains(&broker) {
            format!(
                "plan {} places this on broker {broker}, which is to be emptied; change that \
                 placement, or keep the broker",
                other.name
            )
        } else if !other.mode.acts() && !self.tracked.contains_key(&at) {
            format!(
                "this must leave broker {broker}, but its plan {} is in mode {:?}; resume or delete \
                 that plan",
                other.name, other.mode
            )
        } else {
            return None;
        };
        Some(Problem::persistent(Reason::Conflict, text))
    }

    fn count_foreign_move(&self, partition: &Partition, blocks: bool, tally: &mut Tally) {
        let mut report = describe(partition, &partition.original(), &partition.target());
        let idle = self.memory.progress.idle(&report.partition, self.now);
        if blocks && idle >= GRACE {
            tally.add_problem(&report.partition, Problem::foreign_move());
        }
        report.since_progress = Some(idle);
        report.reason = Some(words::FOREIGN.into());
        tally.moves.push(report);
    }

    /// Checks what else a partition that is in place needs before its plan is first ready: the brokers'
    /// agreement, a full ISR and its preferred leader.
    fn check_settled(
        &mut self,
        partition: &Partition,
        covered: Covered,
        plan: usize,
        tally: &mut Tally,
    ) {
        let name = || words::name(partition);
        let asked_for = covered.placement.is_some() || covered.topic.is_some();
        if !self.desired.plans[plan].ready && asked_for && self.await_agreement(partition, tally) {
            return tally.settling.add(name());
        }
        if self.milestones[plan].reached || !asked_for {
            return;
        }
        if partition.leader.is_none() {
            tally.settling.add(name());
            return tally.add_problem(name(), self.why_leaderless(partition, &partition.replicas));
        }
        let Some(replicas) = covered.placement else { return };
        let led_by_first = partition.leader == Some(replicas[0]) || !self.can_elect();
        let is_in_sync = match self.observed.has_observers(&partition.topic) {
            true => partition.isr().count() >= partition.required_isr(),
            false => partition.out_of_sync.is_empty(),
        };
        if !led_by_first || !is_in_sync {
            tally.settling.add(name());
        }
        let down = replicas.iter().find(|&&id| !self.snapshot.is_up(id));
        if let Some(&id) = down {
            tally.add_problem(name(), Problem::broker_down(id));
        } else if let Some(&id) =
            partition.out_of_sync.iter().find(|&&id| !self.snapshot.takes_writes(id))
        {
            tally.add_problem(name(), Problem::disk_failed(id));
        } else if let Some(problem) = self.failed_disk_among(partition, replicas) {
            tally.add_problem(name(), problem);
        }
        if !led_by_first
            && self.desired.plans[plan].mode.acts()
            && let Some(problem) = self.elect(partition, plan)
        {
            tally.add_problem(name(), problem);
        }
    }

    /// Whether the brokers disagree about the partition. Adds a problem if that lasts.
    fn await_agreement(&mut self, partition: &Partition, tally: &mut Tally) -> bool {
        let disputed = self.is_disputed(partition);
        let timer = ("disputed", &partition.topic, partition.partition);
        if disputed && self.memory.age(timer, self.now) >= USUAL_DISPUTE {
            tally.add_problem(words::name(partition), Problem::disputed());
        }
        disputed
    }
}

fn describe(partition: &Partition, from: &[BrokerId], to: &[BrokerId]) -> MoveReport {
    let adding = || to.iter().filter(|id| !from.contains(id));
    MoveReport {
        partition: partition.key(),
        from: from.to_vec(),
        to: to.to_vec(),
        log_dir: None,
        bytes_total: partition.copy_bytes() * adding().count() as u64,
        bytes_remaining: adding().map(|&id| partition.bytes_missing_on(id)).sum(),
        since_progress: None,
        reason: None,
        is_outrun: false,
    }
}

/// Describes a move, and adds what it has yet to copy to the tally.
fn tally_move(
    partition: &Partition,
    from: &[BrokerId],
    to: &[BrokerId],
    tally: &mut Tally,
) -> MoveReport {
    for &id in to.iter().filter(|id| !from.contains(id)) {
        let missing = partition.bytes_missing_on(id);
        *tally.inbound.entry(id).or_default() += missing;
        if let Some(leader) = partition.leader {
            *tally.outbound.entry(leader).or_default() += missing;
        }
    }
    tally.origins.push((partition.key(), from.to_vec()));
    describe(partition, from, to)
}
