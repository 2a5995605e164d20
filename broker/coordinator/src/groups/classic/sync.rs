//! SyncGroup: the leader brings the assignment, and each member takes its part.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::join::MAX_GROUP_BYTES;
use super::{Classic, Phase};
use crate::WaiterId;
use crate::groups::group::Claim;
use crate::groups::{Scope, text};

impl Classic {
    /// Unless it fails, the answer comes through the outbox.
    pub(super) fn sync(
        &mut self,
        scope: &mut Scope<'_>,
        claim: Claim<'_>,
        request: &SyncGroupRequest,
        waiter: WaiterId,
    ) -> Result<(), ResponseError> {
        let id = claim.member_id;
        self.current_member(claim)?;
        let (protocol_type, protocol) = (&request.protocol_type, &request.protocol_name);
        if protocol_type.as_deref().is_some_and(|it| it != self.protocol_type)
            || protocol.is_some() && protocol.as_deref() != self.protocol.as_deref()
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        if self.phase.awaits_joins() {
            return Err(ResponseError::RebalanceInProgress);
        }
        if matches!(self.phase, Phase::Assigning) && self.is_leader(id) {
            self.assign(scope, request)?;
        }
        let member = &mut self.members[id];
        member.fail_requests(scope, id, ResponseError::RebalanceInProgress);
        (member.syncing, member.sync_by_ms) = (Some(waiter), None);
        if matches!(self.phase, Phase::Stable) {
            self.answer_syncs(scope);
        }
        Ok(())
    }

    fn assign(
        &mut self,
        scope: &mut Scope<'_>,
        request: &SyncGroupRequest,
    ) -> Result<(), ResponseError> {
        if request.assignments.iter().map(|it| it.assignment.len()).sum::<usize>() > MAX_GROUP_BYTES
        {
            return Err(ResponseError::MessageTooLarge);
        }
        self.members.values_mut().for_each(|member| member.assignment = Bytes::new());
        for part in &request.assignments {
            if let Some(member) = self.members.get_mut(part.member_id.as_str()) {
                member.assignment = Bytes::copy_from_slice(&part.assignment);
            }
        }
        self.phase = Phase::Stable;
        self.store(scope);
        Ok(())
    }

    fn answer_syncs(&mut self, scope: &mut Scope<'_>) {
        for member in self.members.values_mut() {
            let Some(waiter) = member.syncing.take() else { continue };
            member.renew_session(scope.cx.monotonic_ms);
            let response = SyncGroupResponse::default()
                .with_protocol_type(Some(text(&self.protocol_type)))
                .with_protocol_name(self.protocol.as_deref().map(text))
                .with_assignment(member.assignment.clone());
            scope.outbox.reply(waiter, response);
        }
    }
}
