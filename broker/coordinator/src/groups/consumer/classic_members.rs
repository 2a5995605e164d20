//! Members that speak the classic protocol in a group that has been upgraded.
//!
//! Each has a rebalance of its own: a heartbeat tells it to join, the join is its step towards its
//! target, and the sync hands it the result. Its generation is its epoch, and it never leads.

use bytes::Bytes;
use evenkeel_metadata::ClusterState;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse, SyncGroupResponse};

use super::member::{ClassicProfile, ConsumerMember, Profile};
use super::{ConsumerGroup, Partitions, by_topic};
use crate::groups::classic::{self, FIRST_ID_REQUIRED_VERSION, refuse_join};
use crate::groups::group::Claim;
use crate::groups::subscription::{self, CONSUMER, Named, Subscription};
use crate::groups::{Caller, Scope, text};

impl ConsumerGroup {
    pub fn classic_join(
        &mut self,
        scope: &mut Scope<'_>,
        caller: Caller<'_>,
        request: &JoinGroupRequest,
    ) -> Result<JoinGroupResponse, ResponseError> {
        let joiner = classic::ClassicMember::new(caller, request);
        let (profile, owned) = profile_of(&joiner, scope.cx.topics)
            .filter(|_| request.protocol_type.as_str() == CONSUMER)
            .ok_or(ResponseError::InconsistentGroupProtocol)?;
        let instance_id = request.group_instance_id.as_deref();
        let (id, predecessor) = if request.member_id.is_empty() {
            let id = classic::new_id(scope, &joiner)?;
            if instance_id.is_none() && caller.version >= FIRST_ID_REQUIRED_VERSION {
                return Ok(refuse_join(&id, ResponseError::MemberIdRequired));
            }
            (id, instance_id.and_then(|it| self.id_of_instance(it)).cloned())
        } else {
            if instance_id.is_some() {
                self.find(&request.member_id, instance_id)?;
            }
            (request.member_id.to_string(), None)
        };
        self.upsert_member(scope, &id, predecessor.as_deref(), profile)?;
        let member = self.reconcile(scope, &id, Some(&owned));
        member.act_by_ms = Some(scope.after(joiner.rebalance_timeout_ms));
        Ok(JoinGroupResponse::default()
            .with_member_id(text(&id))
            .with_generation_id(member.epoch)
            .with_protocol_type(Some(CONSUMER.into()))
            .with_protocol_name(joiner.protocols.keys().next().map(|name| text(name))))
    }

    pub fn classic_sync(
        &mut self,
        scope: &Scope<'_>,
        claim: Claim<'_>,
        protocol: Option<&str>,
    ) -> Result<SyncGroupResponse, ResponseError> {
        let member = self.classic_member(claim)?;
        member.renew_session(scope);
        member.act_by_ms = None;
        // A member that joined just before the upgrade expects its group's choice, not its own first.
        let mut offered = member.profile.classic.iter().flat_map(|it| it.protocols.keys());
        let protocol = offered.find(|name| protocol.is_none_or(|it| it == *name));
        Ok(SyncGroupResponse::default()
            .with_protocol_type(Some(CONSUMER.into()))
            .with_protocol_name(protocol.map(|name| text(name)))
            .with_assignment(assignment_bytes(&member.assigned, scope.cx.topics)))
    }

    pub fn classic_heartbeat(
        &mut self,
        scope: &Scope<'_>,
        claim: Claim<'_>,
    ) -> Result<(), ResponseError> {
        self.classic_member(claim)?.renew_session(scope);
        self.refresh_topics(scope, false);
        let member = self.members.get_mut(claim.member_id).expect("it was just found");
        let can_take_more = member.target.iter().any(|partition| !self.held.contains(partition));
        if member.epoch == self.epoch && member.revoking.is_empty() && !can_take_more {
            return Ok(());
        }
        member.must_act(scope);
        Err(ResponseError::RebalanceInProgress)
    }

    /// Also how an administrator removes a member of either protocol.
    pub fn classic_leave(
        &mut self,
        scope: &Scope<'_>,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<(), ResponseError> {
        let id = match instance_id.filter(|_| member_id.is_empty()) {
            Some(instance_id) => self.id_of_instance(instance_id).cloned().unwrap_or_default(),
            None => member_id.to_owned(),
        };
        self.find(&id, instance_id)?;
        self.remove(scope, &[id]);
        Ok(())
    }

    fn classic_member(&mut self, claim: Claim<'_>) -> Result<&mut ConsumerMember, ResponseError> {
        match self.find(claim.member_id, claim.instance_id)? {
            member if member.profile.classic.is_none() => Err(ResponseError::UnknownMemberId),
            member if member.epoch != claim.generation => Err(ResponseError::IllegalGeneration),
            member => Ok(member),
        }
    }
}

/// A classic member's profile, and the partitions that it said it owns. `None` if it is no consumer.
pub(super) fn profile_of(
    member: &classic::ClassicMember,
    topics: &ClusterState,
) -> Option<(Profile, Partitions)> {
    let subscription = Subscription::decode(member.protocols.values().next()?).ok()?;
    let profile = Profile {
        instance_id: member.instance_id.clone(),
        rack: subscription.rack,
        client_id: member.client_id.clone(),
        host: member.host.clone(),
        principal: None,
        topics: subscription.topics,
        regex: None,
        rebalance_timeout_ms: member.rebalance_timeout_ms,
        assignor: None,
        classic: Some(ClassicProfile {
            session_timeout_ms: member.session_timeout_ms,
            protocols: member.protocols.clone(),
        }),
    };
    Some((profile, with_ids(&subscription.owned, topics)))
}

/// Partitions as a classic leader would have assigned them.
pub(super) fn assignment_bytes(partitions: &Partitions, topics: &ClusterState) -> Bytes {
    let named = (by_topic(partitions).into_iter())
        .filter_map(|(id, indexes)| Some((topics.topic(id)?.name.to_string(), indexes)));
    subscription::encode_assignment(&named.collect()).into()
}

/// Leaves out partitions that don't exist.
pub(super) fn with_ids(named: &Named, topics: &ClusterState) -> Partitions {
    let known =
        named.iter().filter_map(|(name, indexes)| Some((topics.topic_named(name)?, indexes)));
    known
        .flat_map(|(topic, indexes)| {
            indexes
                .iter()
                .filter(move |&&it| topic.partition(it).is_some())
                .map(move |&it| (topic.id, it))
        })
        .collect()
}
