//! Follows the moves between one broker's disks to their end, or takes them back.

use super::{
    Engine, Evaluation,
    disk_moves::{failed_to_start, report},
    problem::Problem,
};
use crate::{BrokerId, Mode, Partition, Reason, Step, record::DiskMove};

impl Engine<'_> {
    /// Keeps the recorded moves that still run, and cancels those that are no longer wanted.
    pub(super) fn follow_disk_moves(&mut self, evaluation: &mut Evaluation) {
        for entry in &self.record.disk_moves {
            let Some(at) = self.snapshot.position(&entry.key.topic, entry.key.partition) else {
                continue;
            };
            let (partition, id) = (&self.snapshot.partitions[at], entry.broker);
            let (from, plan) = (partition.log_dirs.get(&id), self.plan_with_id(&entry.plan));
            let future = partition.future_replicas.get(&id).filter(|it| it.path == entry.to);
            // A broker that comes back goes on with the move.
            let is_unseen =
                !self.observed.rates.contains_key(&id) || !self.observed.is_fresh(&entry.key.topic);
            let may_yet_show = from != Some(&entry.to)
                && self.memory.may_not_show_yet(&place(entry, &entry.to), self.now);
            let suits_plan = plan.is_some_and(|plan| self.still_wants(plan, partition, entry));
            if !partition.replicas.contains(&id) || !(future.is_some() || is_unseen || may_yet_show)
            {
                if from == Some(&entry.to) && !suits_plan {
                    let DiskMove { key, to, .. } = entry;
                    let message =
                        format!("The move of {key} was not taken back, and ended in {to}");
                    self.emit(plan, true, "CancelWithheld", message);
                }
                continue;
            }
            self.keep_disk_move(entry.clone());
            let left = partition.size_bytes.saturating_sub(future.map_or(0, |it| it.size_bytes));
            let overflows = future.is_some() && self.warn_of_overflow(at, id, plan);
            let is_wanted = suits_plan && !overflows;
            let stuck = Problem::with_broker(id, self.snapshot, &self.desired.expected)
                .or_else(|| self.why_stuck_between_disks(partition, id))
                .or_else(|| {
                    let failure = self.memory.failure_of(&place(entry, &entry.to));
                    failure.filter(|_| future.is_none()).map(failed_to_start)
                });
            let back = from.filter(|_| !is_wanted && !is_unseen);
            let (problem, conflict) = match (back, back.and_then(|it| self.why_trapped(id, it))) {
                (None, _) => (stuck, None),
                (Some(from), None) => (self.send_to(entry, from, "cancel the move"), None),
                (_, Some(why)) if overflows => (self.divert(entry, partition, &why, plan), None),
                // Such a move is not held up, so `apply` stays to watch its disk.
                (_, Some(why)) => {
                    let is_outrun = stuck.as_ref().is_some_and(|it| it.is_outrun);
                    (stuck, Some(self.run_on(entry, &why, is_outrun)))
                }
            };
            let Some(tally) = plan.map(|plan| &mut evaluation.tallies[plan]) else { continue };
            tally.tracked += 1;
            tally.between_disks.insert(at, true);
            tally.moves.push(report(partition, (id, &entry.to), left, problem.as_ref()));
            problem.into_iter().chain(conflict).for_each(|it| tally.add_problem(&entry.key, it));
            match is_wanted {
                true => *tally.inbound.entry(id).or_default() += left,
                false => tally.cancelling.add(&entry.key),
            }
        }
    }

    fn keep_disk_move(&mut self, entry: DiskMove) {
        if !self.disk_moves.contains(&entry) {
            self.disk_moves.push(entry);
        }
    }

    /// Kafka cancels such a move when it is asked for the old directory, unless that is cordoned.
    fn why_trapped(&self, id: BrokerId, from: &str) -> Option<String> {
        let is_cordoned = self.snapshot.broker(id)?.disk(from)?.cordoned;
        is_cordoned.then(|| {
            format!("the move can't be taken back while {from} of broker {id} is cordoned")
        })
    }

    /// Chooses the rate of a move that can't be taken back, and says why it runs on.
    fn run_on(&mut self, entry: &DiskMove, is_trapped: &str, is_outrun: bool) -> Problem {
        let text = if is_outrun {
            self.slow_disk_moves_to_a_crawl(entry.broker);
            format!(
                "{is_trapped}, and would never end, so it is slowed to a crawl; lift the cordon"
            )
        } else {
            self.keep_disk_rate(entry.broker);
            format!("{is_trapped}; lift the cordon, or let it finish in {}", entry.to)
        };
        Problem::persistent(Reason::Conflict, text)
    }

    /// Keeps a move that can't be taken back from filling its disk: by another disk, or by a crawl.
    fn divert(
        &mut self,
        entry: &DiskMove,
        partition: &Partition,
        is_trapped: &str,
        plan: Option<usize>,
    ) -> Option<Problem> {
        let (id, to) = (entry.broker, &entry.to);
        let mut refusal = None;
        if let Some(other) = self.disk_space().roomiest(id, partition.size_bytes) {
            self.keep_disk_move(DiskMove { to: other.to_owned(), ..entry.clone() });
            if self.memory.is_new(("diverted", &entry.key, id, other), self.now) {
                let message = format!("Sending {} to {other}, since {is_trapped}", entry.key);
                self.emit(plan, true, "DiskWouldFill", message);
            }
            refusal = Some(self.send_to(entry, other, "send the move to a disk with room")?);
        }
        self.slow_disk_moves_to_a_crawl(id);
        let text = format!(
            "{is_trapped}, and it would fill {to}, so it is slowed to a crawl; lift the cordon or \
             free space there now"
        );
        refusal.or(Some(Problem::persistent(Reason::NotEnoughDisk, text)))
    }

    fn send_to(&mut self, entry: &DiskMove, path: &str, doing: &str) -> Option<Problem> {
        let step = place(entry, path);
        let retry = self.memory.retry_state(&step, 0, self.now);
        self.steps.extend(retry.due.then_some(step));
        retry.failure.map(|it| Problem::failed(doing, &it, Reason::Refused))
    }

    fn still_wants(&self, index: usize, partition: &Partition, entry: &DiskMove) -> bool {
        let plan = &self.desired.plans[index];
        let suits = match self.named_dirs(index, partition).and_then(|it| it.get(&entry.broker)) {
            Some(path) => *path == entry.to,
            None => plan.balance.as_ref().is_some_and(|it| {
                it.covers(&partition.topic)
                    && !it.exclude_log_dirs.contains(&(entry.broker, entry.to.clone()))
            }),
        };
        suits && matches!(plan.mode, Mode::Keep | Mode::Once | Mode::Pause)
    }
}

fn place(entry: &DiskMove, path: &str) -> Step {
    Step::PlaceReplica {
        partition: entry.key.clone(),
        broker: entry.broker,
        log_dir: path.to_owned(),
    }
}
