//! A leader's decisions: what is committed, who is in sync, and when to hand over.
//!
//! Only the controller changes the ISR (KIP-497). From the moment a change is proposed until the
//! partition epoch rises, it may or may not land, so the high watermark waits for the old and the
//! new members.

use evenkeel_metadata::{BrokerEpoch, BrokerId, ClusterState, Partition, PartitionChange, TopicId};

use crate::Position;
use crate::progress::FollowerProgress;
use crate::replica::{ProducerCache, TieredLeader};

/// A proposal that has not landed by then is sent again.
const RESEND_MS: u64 = 1000;
/// The pause after a proposal that changed nothing, so that a refusal is no busy loop.
const PAUSE_MS: u64 = 100;
/// How long a handover waits for followers other than the successor, so that writes in flight can
/// still be acknowledged.
const HANDOVER_DRAIN_MS: u64 = 1000;
/// How long a handover may hold writes.
const HANDOVER_LIMIT_MS: u64 = 5000;

/// The leader's own log, as far as its decisions depend on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub log_end: i64,
    pub high_watermark: i64,
}

#[derive(Debug)]
pub(crate) struct Leader {
    me: BrokerId,
    pub placement: Partition,
    /// The epoch in which this replica began to lead without a break. Its log has only grown since.
    pub first_epoch: i32,
    /// The log end when it took over. An earlier leader may have committed anything below.
    pub inherited_end: i64,
    pub transactions: ProducerCache,
    pub tiered: TieredLeader,
    followers: Vec<FollowerProgress>,
    proposal: Option<Proposal>,
    handover: Option<Handover>,
    /// When to see whether a follower outside the ISR may join.
    review_at_ms: Option<u64>,
    paused_until_ms: u64,
}

#[derive(Debug)]
struct Proposal {
    change: PartitionChange,
    resend_at_ms: u64,
}

#[derive(Clone, Copy, Debug)]
enum Handover {
    HoldingWrites { since_ms: u64 },
    GivenUp,
}

impl Leader {
    pub fn new(me: BrokerId, placement: &Partition, log_end: i64, now_ms: u64) -> Self {
        let mut leader = Self {
            me,
            placement: placement.clone(),
            first_epoch: placement.leader_epoch,
            inherited_end: log_end,
            transactions: ProducerCache::default(),
            tiered: TieredLeader::default(),
            followers: Vec::new(),
            proposal: None,
            handover: None,
            review_at_ms: None,
            paused_until_ms: 0,
        };
        leader.update(placement, log_end, now_ms);
        leader
    }

    /// Takes a newer placement in which this replica still leads.
    pub fn update(&mut self, placement: &Partition, log_end: i64, now_ms: u64) {
        if placement.leader_epoch != self.placement.leader_epoch {
            // A replica may have been removed, emptied and added again.
            self.followers.clear();
        }
        if placement.leader_epoch > self.placement.leader_epoch + 1 {
            // Another broker may have led in between.
            self.inherited_end = log_end;
        }
        self.followers.retain(|follower| placement.replicas.contains(&follower.id));
        for &id in placement.replicas.iter().filter(|&&id| id != self.me) {
            if self.follower(id).is_none() {
                self.followers.push(FollowerProgress::new(id, now_ms));
            }
        }
        if self.proposal.take().is_some() && placement.isr == self.placement.isr {
            self.paused_until_ms = now_ms + PAUSE_MS;
        }
        self.handover = placement
            .successor
            .map(|_| self.handover.unwrap_or(Handover::HoldingWrites { since_ms: now_ms }));
        self.placement.clone_from(placement);
        self.review(now_ms);
    }

    /// Forgets where the followers stood, after the log has begun again at `log_end`.
    pub fn restart(&mut self, log_end: i64, now_ms: u64) {
        self.inherited_end = log_end;
        self.followers.iter_mut().for_each(|it| *it = FollowerProgress::new(it.id, now_ms));
    }

    /// Asks the next poll to look for followers that may join.
    pub fn review(&mut self, now_ms: u64) {
        if self.placement.isr.len() < self.placement.replicas.len() {
            self.review_at_ms.get_or_insert(now_ms);
        }
    }

    pub fn follower(&self, id: BrokerId) -> Option<&FollowerProgress> {
        self.followers.iter().find(|follower| follower.id == id)
    }

    pub fn followers(&self) -> impl Iterator<Item = &FollowerProgress> {
        self.followers.iter()
    }

    pub fn holds_writes(&self) -> bool {
        matches!(self.handover, Some(Handover::HoldingWrites { .. }))
    }

    /// Whether the high watermark waits for this follower.
    pub fn waits_for(&self, follower: &FollowerProgress) -> bool {
        self.may_be_in_isr(follower.id) || follower.awaited_until_ms.is_some()
    }

    fn may_be_in_isr(&self, id: BrokerId) -> bool {
        let proposed = match &self.proposal {
            Some(Proposal { change: PartitionChange::Isr(members), .. }) => members.as_slice(),
            _ => &[],
        };
        self.placement.isr.contains(&id) || proposed.iter().any(|(member, _)| *member == id)
    }

    /// How far the high watermark may rise; `None` below the minimum ISR (KIP-966).
    pub fn committable(&self, own_safe_end: i64) -> Option<i64> {
        if self.placement.is_under_min_isr() {
            return None;
        }
        self.followers
            .iter()
            .filter(|follower| self.waits_for(follower))
            .try_fold(own_safe_end, |end, follower| Some(end.min(follower.position()?.safe_end)))
    }

    pub fn before_append(&mut self, log_end: i64, now_ms: u64) {
        for follower in &mut self.followers {
            follower.before_append(log_end, now_ms);
        }
    }

    /// Counts a position whose log agrees with the leader's.
    pub fn record(
        &mut self,
        (id, broker_epoch): (BrokerId, BrokerEpoch),
        position: Position,
        ends: Ends,
        now_ms: u64,
    ) {
        assert!(position.log_end <= ends.log_end, "a prefix of this log is no longer than it");
        let Some(follower) = self.followers.iter_mut().find(|f| f.id == id) else { return };
        follower.record(broker_epoch, position, ends.log_end, now_ms);
        if !self.may_be_in_isr(id) && position.safe_end >= self.join_offset(ends) {
            self.review(now_ms);
        }
    }

    /// Notes that an active follower has been sent the log to its end.
    pub fn sent_everything(&mut self, id: BrokerId, log_end: i64, now_ms: u64) {
        if !self.may_be_in_isr(id)
            && let Some(follower) = self.followers.iter_mut().find(|f| f.id == id)
        {
            follower.await_joining(log_end, now_ms);
        }
    }

    /// What a follower needs to join the ISR. A new leader's high watermark can trail the true one.
    fn join_offset(&self, ends: Ends) -> i64 {
        ends.high_watermark.max(self.inherited_end)
    }

    /// When [`Self::poll`] may next have something to do.
    pub fn next_poll_ms(&self, ends: Ends, max_lag_ms: u64) -> Option<u64> {
        let waits = self.followers.iter().filter_map(|follower| follower.awaited_until_ms);
        let give_up = match self.handover {
            Some(Handover::HoldingWrites { since_ms }) => Some(since_ms + HANDOVER_LIMIT_MS),
            _ => None,
        };
        let propose = match &self.proposal {
            Some(proposal) => Some(proposal.resend_at_ms),
            None => {
                let removals =
                    self.followers.iter().filter_map(|f| self.remove_at_ms(f, ends, max_lag_ms));
                let soonest =
                    removals.chain(self.review_at_ms).chain(self.end_handover_at_ms(ends)).min();
                soonest.map(|at_ms| at_ms.max(self.paused_until_ms))
            }
        };
        waits.chain(give_up).chain(propose).min()
    }

    /// The change to ask of the controller now, if any.
    pub fn poll(
        &mut self,
        topic: TopicId,
        cluster: &ClusterState,
        ends: Ends,
        max_lag_ms: u64,
        now_ms: u64,
    ) -> Option<PartitionChange> {
        for follower in &mut self.followers {
            follower.awaited_until_ms.take_if(|until_ms| *until_ms <= now_ms);
        }
        if matches!(self.handover, Some(Handover::HoldingWrites { since_ms }) if since_ms + HANDOVER_LIMIT_MS <= now_ms)
        {
            self.handover = Some(Handover::GivenUp);
        }
        let change = match &self.proposal {
            Some(proposal) if now_ms < proposal.resend_at_ms => return None,
            Some(Proposal { change: isr @ PartitionChange::Isr(_), .. }) => isr.clone(),
            Some(_) => self.end_of_handover(),
            None if now_ms < self.paused_until_ms => return None,
            None if self.end_handover_at_ms(ends).is_some_and(|at_ms| at_ms <= now_ms) => {
                self.end_of_handover()
            }
            None => self.changed_isr(topic, cluster, ends, max_lag_ms, now_ms)?,
        };
        self.proposal = Some(Proposal { change: change.clone(), resend_at_ms: now_ms + RESEND_MS });
        Some(change)
    }

    fn end_of_handover(&self) -> PartitionChange {
        if self.holds_writes() { PartitionChange::HandOver } else { PartitionChange::Abandon }
    }

    fn end_handover_at_ms(&self, ends: Ends) -> Option<u64> {
        let Handover::HoldingWrites { since_ms } = self.handover? else { return Some(0) };
        if !self.follower(self.placement.successor?)?.has(ends.log_end) {
            return None;
        }
        let drained = ends.high_watermark >= ends.log_end || self.placement.is_under_min_isr();
        Some(if drained { 0 } else { since_ms + HANDOVER_DRAIN_MS })
    }

    /// When an ISR member must leave, if things stay as they are.
    fn remove_at_ms(
        &self,
        follower: &FollowerProgress,
        ends: Ends,
        max_lag_ms: u64,
    ) -> Option<u64> {
        if !self.placement.isr.contains(&follower.id) {
            return None;
        }
        let lost_committed_records =
            follower.position().is_some() && !follower.has(ends.high_watermark);
        if lost_committed_records { Some(0) } else { follower.late_at_ms(ends.log_end, max_lag_ms) }
    }

    fn changed_isr(
        &mut self,
        topic: TopicId,
        cluster: &ClusterState,
        ends: Ends,
        max_lag_ms: u64,
        now_ms: u64,
    ) -> Option<PartitionChange> {
        self.review_at_ms = None;
        let stays = |id: &BrokerId| {
            let remove_at_ms =
                self.follower(*id).and_then(|f| self.remove_at_ms(f, ends, max_lag_ms));
            remove_at_ms.is_none_or(|at_ms| now_ms < at_ms)
        };
        let epoch_of = |id| cluster.broker(id).map_or(-1, |broker| broker.epoch);
        let mut members: Vec<_> =
            self.placement.isr.iter().copied().filter(stays).map(|id| (id, epoch_of(id))).collect();
        let mut changed = members.len() < self.placement.isr.len();

        let join_offset = self.join_offset(ends);
        for follower in &mut self.followers {
            let id = follower.id;
            let level =
                follower.position().is_some_and(|position| position.safe_end >= join_offset);
            // What an earlier process of that broker had may be gone (KIP-903).
            let same_process = follower.broker_epoch() == Some(epoch_of(id));
            let is_fit = cluster.is_active(id) && cluster.can_store(id, topic);
            if level && same_process && is_fit && !self.placement.isr.contains(&id) {
                members.push((id, epoch_of(id)));
                follower.awaited_until_ms = None;
                follower.restart_clock(now_ms);
                changed = true;
            }
        }
        debug_assert!(members.iter().any(|(id, _)| *id == self.me), "the leader stays in its ISR");
        changed.then_some(PartitionChange::Isr(members))
    }
}
