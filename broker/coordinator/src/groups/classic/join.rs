//! JoinGroup: new members, members that rejoin, and static members that restart (KIP-345).

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::member::ClassicMember;
use super::{Classic, Phase, refuse_join};
use crate::WaiterId;
use crate::groups::{Caller, Scope, subscription, text};

pub(in crate::groups) const FIRST_ID_REQUIRED_VERSION: i16 = 4;
const FIRST_SKIP_ASSIGNMENT_VERSION: i16 = 9;

/// A group is stored as one record, which has to stay small enough to replicate.
pub(in crate::groups) const MAX_GROUP_BYTES: usize = 16 << 20;
/// A client that never uses the ids that it asks for can make the group hold no more than this.
const MAX_PENDING_IDS: usize = 10_000;
/// With a dash and a UUID, this fills a Kafka string.
const MAX_INSTANCE_ID_BYTES: usize = i16::MAX as usize - 37;
const MAX_CLIENT_PREFIX_BYTES: usize = 255;

impl Classic {
    /// Unless it fails, the answer comes through the outbox.
    pub(super) fn join(
        &mut self,
        scope: &mut Scope<'_>,
        caller: Caller<'_>,
        request: &JoinGroupRequest,
        waiter: WaiterId,
    ) -> Result<(), ResponseError> {
        let (id, instance_id) = (request.member_id.as_str(), request.group_instance_id.as_deref());
        let joiner = ClassicMember { joining: Some(waiter), ..ClassicMember::new(caller, request) };
        let place = match instance_id {
            Some(instance_id) if id.is_empty() => Ok(self.index_of_instance(instance_id)),
            None if id.is_empty() || self.pending_ids.contains_key(id) => Ok(None),
            _ => self.index_of(id, instance_id).map(Some),
        };
        self.check_protocols(&request.protocol_type, &joiner, place.unwrap_or(None))?;
        let place = place?;
        self.check_room(scope, &joiner, place)?;
        match place {
            Some(index) if id.is_empty() => self.replace(scope, caller.version, index, joiner)?,
            Some(index) => self.rejoin(scope, index, joiner),
            None if !id.is_empty() => self.add(scope, request, id.to_owned(), joiner),
            None if instance_id.is_some() || caller.version < FIRST_ID_REQUIRED_VERSION => {
                let id = new_id(scope, &joiner)?;
                self.add(scope, request, id, joiner);
            }
            None if self.pending_ids.len() >= MAX_PENDING_IDS => {
                return Err(ResponseError::CoordinatorLoadInProgress);
            }
            None => {
                let id = new_id(scope, &joiner)?;
                scope.outbox.reply(waiter, refuse_join(&id, ResponseError::MemberIdRequired));
                self.pending_ids.insert(id, scope.after(joiner.session_timeout_ms));
            }
        }
        Ok(())
    }

    /// The members other than the one in `place`.
    fn others(&self, place: Option<usize>) -> impl Iterator<Item = &ClassicMember> {
        let all = self.members.values().enumerate();
        all.filter(move |(index, _)| Some(*index) != place).map(|(_, member)| member)
    }

    /// Keeps it true that some protocol is offered by every member.
    fn check_protocols(
        &self,
        protocol_type: &str,
        joiner: &ClassicMember,
        place: Option<usize>,
    ) -> Result<(), ResponseError> {
        let is_shared = |name| self.others(place).all(|it| it.protocols.contains_key(name));
        let fits = !protocol_type.is_empty()
            && (self.members.is_empty() || protocol_type == self.protocol_type)
            && joiner.protocols.keys().any(is_shared);
        if fits { Ok(()) } else { Err(ResponseError::InconsistentGroupProtocol) }
    }

    fn check_room(
        &mut self,
        scope: &mut Scope<'_>,
        joiner: &ClassicMember,
        place: Option<usize>,
    ) -> Result<(), ResponseError> {
        // During a rebalance only members that have rejoined count, so a lowered limit takes hold.
        let is_full = match self.phase.awaits_joins() {
            true => self.others(place).filter(|it| it.joining.is_some()).count(),
            false if place.is_some() => 0,
            false => self.members.len(),
        } >= scope.config.max_members;
        let bytes = self.others(place).chain([joiner]).map(ClassicMember::size).sum::<usize>();
        if !is_full && bytes <= MAX_GROUP_BYTES {
            return Ok(());
        }
        if let Some((id, mut member)) = place.and_then(|it| self.members.shift_remove_index(it)) {
            member.fail_requests(scope, &id, ResponseError::GroupMaxSizeReached);
            self.rebalance(scope);
        }
        Err(ResponseError::GroupMaxSizeReached)
    }

    fn add(
        &mut self,
        scope: &mut Scope<'_>,
        request: &JoinGroupRequest,
        id: String,
        new: ClassicMember,
    ) {
        self.pending_ids.remove(&id);
        self.protocol_type = request.protocol_type.to_string();
        self.members.insert(id, new);
        if let Phase::InitialDelay { grew, .. } = &mut self.phase {
            *grew = true;
        }
        self.rebalance(scope);
    }

    fn rejoin(&mut self, scope: &mut Scope<'_>, index: usize, mut joiner: ClassicMember) {
        let (id, member) = self.members.get_index_mut(index).expect("it was just found");
        let id = id.clone();
        // Its earlier request may still wait, on a connection that it has given up.
        member.fail_requests(scope, &id, ResponseError::RebalanceInProgress);
        let is_unchanged = member.protocols.iter().eq(&joiner.protocols);
        joiner.instance_id = member.instance_id.take();
        joiner.assignment = std::mem::take(&mut member.assignment);
        joiner.sync_by_ms = member.sync_by_ms;
        *member = joiner;
        // A stable group's leader joins to have the partitions assigned anew.
        let missed_its_answer = match self.phase {
            Phase::Assigning => is_unchanged,
            Phase::Stable => is_unchanged && !self.is_leader(&id),
            _ => false,
        };
        if missed_its_answer {
            let response = self.joined(&id);
            self.answer_join(scope, index, response);
        } else {
            self.rebalance(scope);
        }
    }

    /// Gives a static member's place and assignment to its new process, and fences the old one.
    fn replace(
        &mut self,
        scope: &mut Scope<'_>,
        version: i16,
        index: usize,
        mut joiner: ClassicMember,
    ) -> Result<(), ResponseError> {
        let id = new_id(scope, &joiner)?;
        let (old_id, mut old) = self.members.shift_remove_index(index).expect("it was just found");
        old.fail_requests(scope, &old_id, ResponseError::FencedInstanceId);
        let topics =
            |it: &ClassicMember| subscription::topics(&it.metadata(self.protocol.as_deref()));
        let reads_the_same = !self.is_of_consumers() || topics(&old) == topics(&joiner);
        joiner.assignment = old.assignment;
        self.members.shift_insert(index, id.clone(), joiner);
        let was_leader = self.is_leader(&old_id);
        if was_leader {
            self.leader = Some(id.clone());
        }
        if !matches!(self.phase, Phase::Stable) || !reads_the_same || self.vote() != self.protocol {
            self.rebalance(scope);
            return Ok(());
        }
        self.store(scope);
        let mut response = self.joined(&id);
        if version >= FIRST_SKIP_ASSIGNMENT_VERSION {
            response.skip_assignment = was_leader;
        } else if was_leader {
            // A stable group takes no new assignment, so the client must not think that it leads.
            (response.leader, response.members) = (text(&old_id), Vec::new());
        }
        self.answer_join(scope, index, response);
        Ok(())
    }

    pub(super) fn answer_join(
        &mut self,
        scope: &mut Scope<'_>,
        index: usize,
        response: JoinGroupResponse,
    ) {
        let member = &mut self.members[index];
        if let Some(waiter) = member.joining.take() {
            member.renew_session(scope.cx.monotonic_ms);
            scope.outbox.reply(waiter, response);
        }
    }

    /// The answer that puts a member in this generation. Only the leader's lists the members.
    pub(super) fn joined(&self, id: &str) -> JoinGroupResponse {
        let listed = self.members.iter().take(if self.is_leader(id) { usize::MAX } else { 0 });
        let members = listed.map(|(id, member)| {
            JoinGroupResponseMember::default()
                .with_member_id(text(id))
                .with_group_instance_id(member.instance_id.as_deref().map(text))
                .with_metadata(member.metadata(self.protocol.as_deref()))
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text(&self.protocol_type)))
            .with_protocol_name(self.protocol.as_deref().map(text))
            .with_leader(text(self.leader.as_deref().unwrap_or_default()))
            .with_member_id(text(id))
            .with_members(members.collect())
    }
}

/// Clients rely on a static member's id beginning with its instance id.
pub(in crate::groups) fn new_id(
    scope: &mut Scope<'_>,
    member: &ClassicMember,
) -> Result<String, ResponseError> {
    let prefix = match &member.instance_id {
        Some(id) if id.len() > MAX_INSTANCE_ID_BYTES => return Err(ResponseError::InvalidRequest),
        Some(id) => id,
        None => &member.client_id[..member.client_id.floor_char_boundary(MAX_CLIENT_PREFIX_BYTES)],
    };
    Ok(format!("{prefix}-{}", scope.member_ids.next()))
}
