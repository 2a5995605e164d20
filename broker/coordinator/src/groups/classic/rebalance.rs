//! The barrier at which members wait for each other, and the generation that follows it.

use std::cmp::Reverse;

use kafka_protocol::ResponseError;

use super::{Classic, Phase};
use crate::groups::Scope;

impl Classic {
    /// Calls for a new generation, unless that is under way.
    pub fn rebalance(&mut self, scope: &mut Scope<'_>) {
        match self.phase {
            Phase::Empty => {
                let until_ms = scope.cx.monotonic_ms + scope.config.initial_rebalance_delay_ms;
                let limit_ms = self.rebalance_deadline_ms(scope);
                self.phase = Phase::InitialDelay { until_ms, limit_ms, grew: false };
            }
            Phase::Assigning | Phase::Stable => {
                self.phase = Phase::Joining { until_ms: self.rebalance_deadline_ms(scope) };
                for (id, member) in &mut self.members {
                    member.sync_by_ms = None;
                    if member.syncing.is_some() {
                        member.fail_requests(scope, id, ResponseError::RebalanceInProgress);
                    }
                }
            }
            Phase::InitialDelay { .. } | Phase::Joining { .. } => {}
        }
        self.end_joining_if_due(scope);
    }

    fn rebalance_deadline_ms(&self, scope: &Scope<'_>) -> u64 {
        scope.after(self.members.values().map(|it| it.rebalance_timeout_ms).max().unwrap_or(0))
    }

    pub(super) fn end_joining_if_due(&mut self, scope: &mut Scope<'_>) {
        let now_ms = scope.cx.monotonic_ms;
        let all_are_back =
            || self.pending_ids.is_empty() && self.members.values().all(|it| it.joining.is_some());
        match self.phase {
            Phase::InitialDelay { until_ms, .. }
                if now_ms < until_ms && !self.members.is_empty() => {}
            Phase::InitialDelay { limit_ms, grew: true, .. }
                if now_ms < limit_ms && !self.members.is_empty() =>
            {
                let until_ms = limit_ms.min(now_ms + scope.config.initial_rebalance_delay_ms);
                self.phase = Phase::InitialDelay { until_ms, limit_ms, grew: false };
            }
            Phase::Joining { until_ms } if now_ms < until_ms && !all_are_back() => {}
            Phase::InitialDelay { .. } | Phase::Joining { .. } => self.end_joining(scope),
            Phase::Empty | Phase::Assigning | Phase::Stable => {}
        }
    }

    fn end_joining(&mut self, scope: &mut Scope<'_>) {
        // A static member keeps its place until its session ends.
        self.members.retain(|_, it| it.joining.is_some() || it.instance_id.is_some());
        let present = self.members.iter().filter(|(_, it)| it.joining.is_some()).map(|(id, _)| id);
        let leader = present.min_by_key(|id| !self.is_leader(id)).cloned();
        if leader.is_none() && !self.members.is_empty() {
            // Nobody is here to assign. Wait on, at least until a session ends.
            let sessions = self.members.values().map(|member| member.session_ends_ms);
            let until_ms = self.rebalance_deadline_ms(scope).max(sessions.min().unwrap_or(0));
            self.phase = Phase::Joining { until_ms };
            return;
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        (self.leader, self.protocol) = (leader, self.vote());
        if self.members.is_empty() {
            self.phase = Phase::Empty;
            return self.store(scope);
        }
        self.phase = Phase::Assigning;
        let sync_by_ms = self.rebalance_deadline_ms(scope);
        for index in 0..self.members.len() {
            let (id, member) = self.members.get_index(index).expect("it is within the length");
            if member.joining.is_some() {
                let response = self.joined(id);
                self.members[index].sync_by_ms = Some(sync_by_ms);
                self.answer_join(scope, index, response);
            }
        }
    }

    /// Each member votes for its favourite among the protocols that all offer. The oldest breaks a tie.
    pub(super) fn vote(&self) -> Option<String> {
        let (_, oldest) = self.members.first()?;
        let is_shared =
            |name: &&String| self.members.values().all(|it| it.protocols.contains_key(*name));
        let mut votes: indexmap::IndexMap<_, usize> =
            oldest.protocols.keys().filter(is_shared).map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let favourite = member.protocols.keys().find_map(|name| votes.get_index_of(name))?;
            votes[favourite] += 1;
        }
        votes.into_iter().min_by_key(|(_, count)| Reverse(*count)).map(|(name, _)| name.clone())
    }
}
