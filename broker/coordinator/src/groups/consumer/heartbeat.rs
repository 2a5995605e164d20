//! ConsumerGroupHeartbeat, with which a member joins, stays, learns its partitions and leaves.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::assignors::Assignor;
use super::member::{AWAY, Profile};
use super::target::compile;
use super::{ConsumerGroup, Partitions, by_topic};
use crate::Context;
use crate::groups::{Caller, Groups, Scope, text};

type Request = ConsumerGroupHeartbeatRequest;
type Response = ConsumerGroupHeartbeatResponse;

const JOINING: i32 = 0;
const FIRST_OWN_ID_VERSION: i16 = 1;
/// For a member that awaits partitions: nobody reads a freed one until its next heartbeat.
const WAITING_INTERVAL_MS: i32 = 500;

/// An error and its message.
pub(in crate::groups) struct Refusal(pub ResponseError, pub String);

impl From<ResponseError> for Refusal {
    fn from(error: ResponseError) -> Self {
        let why = match error {
            ResponseError::UnknownMemberId => "The group has no such member.",
            ResponseError::FencedInstanceId => "Another member has taken this instance id.",
            ResponseError::FencedMemberEpoch => "The member is in another epoch, and must rejoin.",
            ResponseError::UnreleasedInstanceId => {
                "A member that has not left has this instance id."
            }
            ResponseError::GroupIdNotFound => "There is no consumer group with this id.",
            ResponseError::GroupMaxSizeReached => "The group is full.",
            ResponseError::PolicyViolation => "max.groups.per.partition is reached.",
            _ => return Self(error, error.to_string()),
        };
        Self(error, why.to_owned())
    }
}

pub fn refuse_heartbeat(error: ResponseError) -> Response {
    Refusal::from(error).response()
}

impl Refusal {
    fn response(self) -> Response {
        Response::default().with_error_code(self.0.code()).with_error_message(Some(self.1.into()))
    }
}

impl Groups {
    pub fn consumer_heartbeat(
        &mut self,
        cx: Context<'_>,
        caller: Caller<'_>,
        request: &Request,
    ) -> Response {
        let mut attempt = || -> Result<Response, Refusal> {
            check(caller.version, request)?;
            if request.member_epoch == JOINING {
                self.admit(cx, &request.group_id)?;
            }
            let answer = self.update(cx, &request.group_id, |group, scope| {
                if request.member_epoch == JOINING && group.consumer.is_none() {
                    group.consumer = Some(ConsumerGroup::replacing(&mut group.classic, scope)?);
                }
                let group = group.consumer.as_mut().ok_or(ResponseError::GroupIdNotFound)?;
                Ok(group.heartbeat(scope, caller, request)?)
            });
            answer.unwrap_or_else(|| Err(ResponseError::GroupIdNotFound.into()))
        };
        attempt().unwrap_or_else(Refusal::response)
    }
}

fn check(version: i16, request: &Request) -> Result<(), Refusal> {
    let (epoch, joins) = (request.member_epoch, request.member_epoch == JOINING);
    // librdkafka sends this if it unsubscribed while a revocation waited: it leaves out what it has
    // told us before, its assignor and instance id too. INVALID_REQUEST would kill it, whereas a
    // fenced member joins again with all its fields.
    if joins && request.rebalance_timeout_ms < 0 {
        let why = "A joining member needs a rebalance timeout, and all its other fields.";
        return Err(Refusal(ResponseError::FencedMemberEpoch, why.to_owned()));
    }
    let needs_id = version >= FIRST_OWN_ID_VERSION || !joins;
    let subscribes =
        request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
    // Kafka also wants the list empty. It need not be: a list gives a member nothing, and only
    // keeps it from being taken to have let go.
    let lists_owned = request.topic_partitions.is_some();
    let faults = [
        (needs_id && request.member_id.trim().is_empty(), "The member id is empty."),
        (request.group_id.trim().is_empty(), "The group id is empty."),
        (
            request.instance_id.as_ref().is_some_and(|it| it.trim().is_empty()),
            "The instance id is empty.",
        ),
        (request.rack_id.as_ref().is_some_and(|it| it.trim().is_empty()), "The rack is empty."),
        (joins && !lists_owned, "A joining member needs a list of its partitions."),
        (joins && !subscribes, "A joining member needs topics or a regular expression."),
        (epoch == AWAY && request.instance_id.is_none(), "Only a static member can come back."),
        (epoch < AWAY, "The member epoch is invalid."),
    ];
    if let Some((_, why)) = faults.into_iter().find(|(applies, _)| *applies) {
        return Err(Refusal(ResponseError::InvalidRequest, why.to_owned()));
    }
    let names = Assignor::ALL.map(Assignor::name);
    if request.server_assignor.as_deref().is_some_and(|name| !names.contains(&name)) {
        let why = format!("The assignors are {}.", names.join(" and "));
        return Err(Refusal(ResponseError::UnsupportedAssignor, why));
    }
    if let Some(Err(error)) = request.subscribed_topic_regex.as_deref().map(compile) {
        let why = format!("{:.1000}", error.to_string());
        return Err(Refusal(ResponseError::InvalidRegularExpression, why));
    }
    Ok(())
}

impl ConsumerGroup {
    fn heartbeat(
        &mut self,
        scope: &mut Scope<'_>,
        caller: Caller<'_>,
        request: &Request,
    ) -> Result<Response, ResponseError> {
        let id = match request.member_id.as_str() {
            "" => scope.member_ids.next().to_string(),
            id => id.to_owned(),
        };
        let response = Response::default().with_member_id(Some(text(&id)));
        let owned: Option<Partitions> = request.topic_partitions.as_ref().map(|topics| {
            topics
                .iter()
                .flat_map(|it| it.partitions.iter().map(|&index| (it.topic_id, index)))
                .collect()
        });
        match request.member_epoch {
            ..JOINING => return Ok(response.with_member_epoch(self.leave(scope, id, request)?)),
            JOINING => self.join(scope, &id, caller, request)?,
            _ => self.stay(scope, &id, caller, request, owned.as_ref())?,
        }
        let records = self.records.len();
        let interval_ms = scope.consumer_heartbeat_interval_ms();
        self.reconcile(scope, &id, owned.as_ref());
        let member = &self.members[&id];
        // A client that lost an answer sends all its fields again.
        let is_full = request.rebalance_timeout_ms != -1 && owned.is_some();
        let is_news =
            is_full || records < self.records.len() || request.member_epoch != member.epoch;
        Ok(response
            .with_member_epoch(member.epoch)
            .with_assignment(is_news.then(|| assignment(&member.assigned)))
            .with_heartbeat_interval_ms(match member.awaits_partitions() {
                true => interval_ms.min(WAITING_INTERVAL_MS),
                false => interval_ms,
            }))
    }

    fn join(
        &mut self,
        scope: &Scope<'_>,
        id: &str,
        caller: Caller<'_>,
        request: &Request,
    ) -> Result<(), ResponseError> {
        let holder = request.instance_id.as_deref().and_then(|it| self.id_of_instance(it));
        let predecessor = holder.filter(|holder| *holder != id).cloned();
        if let Some(old) = predecessor.as_ref().map(|it| &self.members[it])
            && (old.epoch != AWAY && old.profile.classic.is_none() || self.members.contains_key(id))
        {
            return Err(ResponseError::UnreleasedInstanceId);
        }
        let profile = updated(Profile::default(), caller, request);
        self.upsert_member(scope, id, predecessor.as_deref(), profile)
    }

    fn stay(
        &mut self,
        scope: &Scope<'_>,
        id: &str,
        caller: Caller<'_>,
        request: &Request,
        owned: Option<&Partitions>,
    ) -> Result<(), ResponseError> {
        let member = self.find(id, request.instance_id.as_deref())?;
        let lost_an_answer = request.member_epoch == member.previous_epoch
            && owned.is_some_and(|owned| owned.is_subset(&member.assigned));
        if request.member_epoch != member.epoch && !lost_an_answer || member.epoch == AWAY {
            return Err(ResponseError::FencedMemberEpoch);
        }
        let says_more = request.subscribed_topic_names.is_some()
            || request.subscribed_topic_regex.is_some()
            || request.server_assignor.is_some()
            || request.rack_id.is_some()
            || request.rebalance_timeout_ms >= 0
            || caller.principal != member.profile.principal.as_deref();
        match says_more.then(|| updated(member.profile.clone(), caller, request)) {
            Some(profile) if profile != member.profile => {
                self.upsert_member(scope, id, None, profile)
            }
            _ => Ok(()),
        }
    }

    /// A static member may keep its partitions for its next process, until its session ends.
    fn leave(
        &mut self,
        scope: &Scope<'_>,
        id: String,
        request: &Request,
    ) -> Result<i32, ResponseError> {
        self.find(&id, request.instance_id.as_deref())?;
        match self.members.get_mut(&id) {
            Some(member) if request.member_epoch == AWAY => {
                member.finish_revoking(&mut self.held);
                (member.epoch, member.owns_all_since) = (AWAY, 0);
                self.records.push(member.assignment_record(scope.group_id, &id));
            }
            _ => self.remove(scope, &[id]),
        }
        Ok(request.member_epoch)
    }
}

/// A request leaves out what has not changed.
fn updated(mut profile: Profile, caller: Caller<'_>, request: &Request) -> Profile {
    (profile.client_id, profile.host) = (caller.client_id.to_owned(), caller.host.to_owned());
    profile.principal = caller.principal.map(str::to_owned);
    profile.instance_id = request.instance_id.as_deref().map(str::to_owned).or(profile.instance_id);
    profile.rack = request.rack_id.as_deref().map(str::to_owned).or(profile.rack);
    profile.assignor = request.server_assignor.as_deref().map(str::to_owned).or(profile.assignor);
    if request.rebalance_timeout_ms >= 0 {
        profile.rebalance_timeout_ms = request.rebalance_timeout_ms;
    }
    if let Some(names) = &request.subscribed_topic_names {
        profile.topics = names.iter().map(|name| name.to_string()).collect();
    }
    if let Some(regex) = &request.subscribed_topic_regex {
        profile.regex = Some(regex.to_string()).filter(|regex| !regex.is_empty());
    }
    profile
}

fn assignment(partitions: &Partitions) -> Assignment {
    let topics = by_topic(partitions)
        .into_iter()
        .map(|(id, indexes)| TopicPartitions::default().with_topic_id(id).with_partitions(indexes));
    Assignment::default().with_topic_partitions(topics.collect())
}
