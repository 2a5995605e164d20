//! Where the classic protocol's requests find their group.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};

use crate::groups::consumer::ConsumerGroup;
use crate::groups::group::Claim;
use crate::groups::{Caller, Groups, code, text};
use crate::{Context, WaiterId};

const FIRST_BATCH_LEAVE_VERSION: i16 = 3;
const UNKNOWN_MEMBER: Result<(), ResponseError> = Err(ResponseError::UnknownMemberId);

impl Groups {
    /// JoinGroup. Exactly one `GroupResponse::Join` follows, now or later.
    pub fn join(
        &mut self,
        cx: Context<'_>,
        caller: Caller<'_>,
        request: &JoinGroupRequest,
        waiter: WaiterId,
    ) {
        if let Err(error) = self.try_join(cx, caller, request, waiter) {
            let is_out = error == ResponseError::GroupMaxSizeReached;
            let id = if is_out { "" } else { request.member_id.as_str() };
            self.outbox.reply(waiter, refuse_join(id, error));
        }
    }

    fn try_join(
        &mut self,
        cx: Context<'_>,
        caller: Caller<'_>,
        request: &JoinGroupRequest,
        waiter: WaiterId,
    ) -> Result<(), ResponseError> {
        let allowed = self.config.min_session_timeout_ms..=self.config.max_session_timeout_ms;
        if !u64::try_from(request.session_timeout_ms).is_ok_and(|ms| allowed.contains(&ms)) {
            return Err(ResponseError::InvalidSessionTimeout);
        }
        if request.member_id.is_empty() {
            self.admit(cx, &request.group_id)?;
        }
        let id = &request.group_id;
        self.update(cx, id, |group, scope| {
            // An empty group takes the protocol of whoever comes first.
            if group
                .consumer
                .take_if(|it| !it.has_members() && request.member_id.is_empty())
                .is_some()
            {
                scope.outbox.write(ConsumerGroup::tombstones(id).into());
            }
            match &mut group.consumer {
                Some(group) if group.has_members() => group
                    .classic_join(scope, caller, request)
                    .map(|it| scope.outbox.reply(waiter, it)),
                Some(_) => UNKNOWN_MEMBER,
                None => group.classic.join(scope, caller, request, waiter),
            }
        })
        .unwrap_or(UNKNOWN_MEMBER)
    }

    /// SyncGroup. Exactly one `GroupResponse::Sync` follows, now or later.
    pub fn sync(&mut self, cx: Context<'_>, request: &SyncGroupRequest, waiter: WaiterId) {
        let id = &request.group_id;
        let claim = Claim {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            generation: request.generation_id,
        };
        let outcome = self.update(cx, id, |group, scope| match &mut group.consumer {
            Some(group) => {
                let response = group.classic_sync(scope, claim, request.protocol_name.as_deref());
                response.map(|it| scope.outbox.reply(waiter, it))
            }
            None => group.classic.sync(scope, claim, request, waiter),
        });
        if let Err(error) = outcome.unwrap_or(UNKNOWN_MEMBER) {
            self.outbox.reply(waiter, SyncGroupResponse::default().with_error_code(error.code()));
        }
    }

    /// Heartbeat. Its answer hands out nothing, so it need not wait for any write.
    pub fn heartbeat(
        &mut self,
        cx: Context<'_>,
        request: &HeartbeatRequest,
    ) -> Result<(), ResponseError> {
        let claim = Claim {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            generation: request.generation_id,
        };
        let id = request.group_id.as_str();
        match self.groups.get_mut(id) {
            Some(group) if group.consumer.is_none() => {
                group.classic.heartbeat(cx.monotonic_ms, claim)
            }
            _ => self
                .update(cx, id, |group, scope| {
                    Some(group.consumer.as_mut()?.classic_heartbeat(scope, claim))
                })
                .flatten()
                .unwrap_or(UNKNOWN_MEMBER),
        }
    }

    pub fn leave(
        &mut self,
        cx: Context<'_>,
        version: i16,
        request: &LeaveGroupRequest,
    ) -> LeaveGroupResponse {
        let single = [MemberIdentity::default().with_member_id(request.member_id.clone())];
        let is_batch = version >= FIRST_BATCH_LEAVE_VERSION;
        let leavers = if is_batch { &request.members[..] } else { &single };
        let outcomes = self.update(cx, &request.group_id, |group, scope| {
            if let Some(group) = &mut group.consumer {
                let leave = |it: &MemberIdentity| {
                    group.classic_leave(scope, &it.member_id, it.group_instance_id.as_deref())
                };
                return leavers.iter().map(leave).map(code).collect();
            }
            let classic = &mut group.classic;
            let leave = |it: &MemberIdentity| {
                classic.leave(scope, &it.member_id, it.group_instance_id.as_deref())
            };
            let outcomes: Vec<_> = leavers.iter().map(leave).collect();
            match outcomes.contains(&Ok(true)) {
                true => classic.rebalance(scope),
                false => classic.end_joining_if_due(scope),
            }
            outcomes.into_iter().map(code).collect()
        });
        let codes: Vec<_> = outcomes.unwrap_or_else(|| vec![code(UNKNOWN_MEMBER); leavers.len()]);
        if !is_batch {
            return LeaveGroupResponse::default().with_error_code(codes[0]);
        }
        let members = leavers.iter().zip(codes).map(|(leaver, code)| {
            MemberResponse::default()
                .with_member_id(leaver.member_id.clone())
                .with_group_instance_id(leaver.group_instance_id.clone())
                .with_error_code(code)
        });
        LeaveGroupResponse::default().with_members(members.collect())
    }
}

pub fn refuse_join(member_id: &str, error: ResponseError) -> JoinGroupResponse {
    JoinGroupResponse::default().with_error_code(error.code()).with_member_id(text(member_id))
}
