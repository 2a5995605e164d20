//! Finding a leader for a partition that has none: ask the candidates, elect the most complete log.
//! This is the unclean recovery of KIP-966, used for clean elections too.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::{Duration, Instant};

use super::{Controller, Notice, Output};
use crate::partition::without;
use crate::{BrokerId, LogAnswer, LogQuery, LogReport, PartitionId, Wait};

/// After this, an election goes on without the candidates that have not answered, if it safely
/// can. Otherwise they are asked again.
const ANSWER_DEADLINE: Duration = Duration::from_millis(500);

/// How many deadlines a user's unclean election lets pass for a live replica that is known to be
/// complete, but reports no log.
const DEADLINES_BEFORE_FORCING: u32 = 6;

/// How many deadlines an election among uncleanly stopped replicas waits for the other live ones.
const DEADLINES_FOR_OUTSIDERS: u32 = 6;

#[derive(Debug, Default)]
pub(super) struct Elections {
    /// Leaderless partitions whose candidates may have changed.
    due: BTreeSet<PartitionId>,
    open: BTreeMap<PartitionId, Ballot>,
    /// Partitions for which a user asked for an unclean election.
    forced: BTreeSet<PartitionId>,
    /// The earliest deadline in `open`, so that ticks need not look through it.
    next_deadline: Option<Instant>,
}

/// One election. It is thrown away when the partition or one of its brokers changes.
#[derive(Debug)]
struct Ballot {
    /// Reports count from this version of the state on.
    version: u64,
    deadline: Instant,
    deadlines_passed: u32,
    /// The replicas from which an election loses nothing.
    trusted: Vec<BrokerId>,
    /// All of `trusted` stopped uncleanly, so only the best of them all can be relied on.
    needs_all: bool,
    /// With `needs_all`, the other live replicas. One of them has more if `trusted` were restored.
    outsiders: Vec<BrokerId>,
    /// The live replicas, if an unclean election is allowed.
    fallback: Vec<BrokerId>,
    reports: BTreeMap<BrokerId, LogReport>,
}

impl Elections {
    pub fn reopen(&mut self, id: PartitionId) {
        self.open.remove(&id);
        self.due.insert(id);
    }

    pub fn force(&mut self, id: PartitionId) {
        self.forced.insert(id);
        self.reopen(id);
    }

    /// The queries of the ballots opened in `version` go out only now that it is committed.
    pub fn start_clocks(&mut self, version: u64, now: Instant) {
        for ballot in self.open.values_mut().filter(|ballot| ballot.version == version) {
            ballot.deadline = now + ANSWER_DEADLINE;
        }
    }

    pub fn close(&mut self, id: PartitionId) {
        self.open.remove(&id);
        self.forced.remove(&id);
    }
}

impl Ballot {
    fn unanswered(&self) -> impl Iterator<Item = BrokerId> {
        let asked: [&[BrokerId]; 2] = if self.fallback.is_empty() {
            [&self.trusted, &self.outsiders]
        } else {
            [&self.fallback, &[]]
        };
        asked.into_iter().flatten().copied().filter(|broker| !self.reports.contains_key(broker))
    }

    /// The winner, if there is one yet, and whether electing it may lose records.
    fn winner(&self, replicas: &[BrokerId]) -> Option<(BrokerId, LogReport, bool)> {
        let best = |among: &[BrokerId], needs_all: bool| {
            let complete = among.iter().all(|broker| self.reports.contains_key(broker));
            let may_decide = complete || (!needs_all && self.deadlines_passed > 0);
            let candidates = replicas.iter().filter(|broker| may_decide && among.contains(broker));
            candidates
                .filter_map(|&broker| Some((broker, *self.reports.get(&broker)?)))
                .min_by_key(|&(_, report)| Reverse(report))
        };
        if let Some(trusted) = best(&self.trusted, self.needs_all) {
            let is_awaited = |broker| !self.reports.contains_key(broker);
            if self.deadlines_passed < DEADLINES_FOR_OUTSIDERS
                && self.outsiders.iter().any(is_awaited)
            {
                return None;
            }
            // A log that reaches further holds all that the shorter one had committed.
            let further = best(&self.outsiders, false).filter(|(_, report)| *report > trusted.1);
            let (broker, report) = further.unwrap_or(trusted);
            return Some((broker, report, false));
        }
        let gave_up = self.trusted.is_empty() || self.deadlines_passed >= DEADLINES_BEFORE_FORCING;
        best(&self.fallback, false)
            .filter(|_| gave_up)
            .map(|(broker, report)| (broker, report, true))
    }
}

impl Controller {
    /// A broker has answered an [`Output::QueryLogs`].
    pub fn handle_log_answer(&mut self, broker: BrokerId, answer: LogAnswer, now: Instant) {
        self.now = now;
        // A process that restarted may have lost its tail, and the state must say so first.
        if self.check_epoch(broker, answer.broker_epoch).is_err() {
            return;
        }
        for (id, report) in answer.reports {
            if let Some(ballot) = self.elections.open.get_mut(&id)
                && answer.at_least_version >= ballot.version
            {
                ballot.reports.insert(broker, report);
                self.try_to_elect(id);
            }
        }
    }

    pub(super) fn reopen_elections_on(&mut self, broker: BrokerId) {
        let state = self.draft.state();
        for id in state.leaderless() {
            if state.partition(id).is_some_and(|partition| partition.replicas.contains(&broker)) {
                self.elections.reopen(id);
            }
        }
    }

    pub(super) fn start_elections(&mut self) {
        let mut opened = Vec::new();
        let mut waiting = BTreeMap::<Wait, (usize, PartitionId)>::new();
        for id in mem::take(&mut self.elections.due) {
            let Some(wait) = self.state().wait(id) else { continue };
            if let Some(ballot) = self.ballot(id, &wait) {
                self.elections.open.insert(id, ballot);
                opened.push(id);
            } else {
                self.elections.close(id);
                waiting.entry(wait).or_insert((0, id)).0 += 1;
            }
        }
        self.ask_for_logs(opened);
        for (wait, (partitions, id)) in waiting {
            let example = self.state().partition_name(id);
            self.draft.notice(Notice::Waiting { partitions, example, wait });
        }
    }

    fn ballot(&self, id: PartitionId, wait: &Wait) -> Option<Ballot> {
        let partition = self.state().partition(id)?;
        let trusted = if let Wait::Election(brokers) = wait { brokers.clone() } else { Vec::new() };
        let mut fallback = Vec::new();
        if self.elections.forced.contains(&id)
            || (trusted.is_empty() && self.layers(id.topic).allows_unclean_election())
        {
            fallback.extend(partition.replicas.iter().filter(|&&b| self.state().is_active(b)));
        }
        let needs_all = trusted.iter().any(|broker| partition.last_known_eligible.contains(broker));
        let mut outsiders = without(&partition.replicas, &trusted);
        outsiders.retain(|&broker| needs_all && self.state().is_active(broker));
        (!trusted.is_empty() || !fallback.is_empty()).then(|| Ballot {
            version: self.draft.version(),
            deadline: self.now + ANSWER_DEADLINE,
            deadlines_passed: 0,
            needs_all,
            outsiders,
            trusted,
            fallback,
            reports: BTreeMap::new(),
        })
    }

    /// One query a broker, however many partitions.
    fn ask_for_logs(&mut self, partitions: Vec<PartitionId>) {
        let mut queries = BTreeMap::<BrokerId, Vec<PartitionId>>::new();
        for id in partitions {
            let Some(ballot) = self.elections.open.get(&id) else { continue };
            self.elections.next_deadline.get_or_insert(ballot.deadline);
            ballot.unanswered().for_each(|broker| queries.entry(broker).or_default().push(id));
        }
        for (broker, partitions) in queries {
            let query = LogQuery { at_least_version: self.draft.version(), partitions };
            self.draft.after_commit(Output::QueryLogs { broker, query });
        }
    }

    pub(super) fn expire_elections(&mut self) {
        if self.elections.next_deadline.is_none_or(|deadline| self.now < deadline) {
            return;
        }
        let committed = self.draft.committed_version();
        let mut overdue = Vec::new();
        for (&id, ballot) in &mut self.elections.open {
            if ballot.deadline <= self.now {
                ballot.deadline = self.now + ANSWER_DEADLINE;
                // Nobody has been asked while the entry that opened it is still in Raft.
                if ballot.version <= committed {
                    ballot.deadlines_passed += 1;
                    overdue.push(id);
                }
            }
        }
        overdue.iter().for_each(|&id| self.try_to_elect(id));
        self.elections.next_deadline = self.elections.open.values().map(|b| b.deadline).min();
        self.ask_for_logs(overdue);
    }

    fn try_to_elect(&mut self, id: PartitionId) {
        let Some(partition) = self.state().partition(id) else { return };
        let Some(ballot) = self.elections.open.get(&id) else { return };
        let Some((leader, report, unclean)) = ballot.winner(&partition.replicas) else { return };
        let (name, log_end) = (|| self.state().partition_name(id), report.log_end);
        let loss = if unclean {
            let answered = Vec::from_iter(ballot.reports.keys().copied());
            let passed_over = without(&partition.replicas, &answered);
            Some(Notice::UncleanElection { partition: name(), leader, log_end, passed_over })
        } else if ballot.needs_all && ballot.trusted.iter().all(|&it| self.caches_writes(id, it)) {
            Some(Notice::CachedWritesMayBeLost { partition: name(), leader, log_end })
        } else if ballot.needs_all
            && ballot.trusted.iter().chain([&leader]).all(|it| self.restored.contains(it))
        {
            Some(Notice::RestoredLeader { partition: name(), leader, log_end })
        } else {
            None
        };
        self.elections.close(id);
        self.change(id, |partition| {
            if unclean {
                partition.isr.clear();
                partition.eligible.clear();
                partition.last_known_eligible.clear();
            }
            if !partition.isr.contains(&leader) {
                partition.isr.push(leader);
            }
            partition.leader = Some(leader);
        });
        if let Some(notice) = loss {
            self.list_losses(vec![(id, log_end)]);
            self.draft.notice(notice);
        }
    }
}
