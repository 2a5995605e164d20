//! Turning a classic group into a consumer group while its members go on reading.

use kafka_protocol::ResponseError;

use super::ConsumerGroup;
use super::classic_members::{profile_of, with_ids};
use super::heartbeat::Refusal;
use super::member::ConsumerMember;
use crate::groups::classic::Classic;
use crate::groups::{Scope, subscription};

impl ConsumerGroup {
    /// Takes a classic group's members over, each with its partitions, and leaves that blank.
    pub(super) fn replacing(classic: &mut Classic, scope: &mut Scope<'_>) -> Result<Self, Refusal> {
        // Only an assignment shows whether its assignor passes data.
        if classic.awaits_first_assignment() {
            return Err(ResponseError::CoordinatorLoadInProgress.into());
        }
        let mut group = match classic.has_members() {
            true => Self::with_members_of(classic, scope).ok_or_else(|| refusal(classic))?,
            false => Self::new(scope),
        };
        group.records.extend(std::mem::take(classic).dissolve(scope));
        Ok(group)
    }

    fn with_members_of(classic: &Classic, scope: &Scope<'_>) -> Option<Self> {
        classic.is_of_consumers().then_some(())?;
        let (epoch, topics) = (classic.generation(), scope.cx.topics);
        let mut group = Self { epoch, target_epoch: epoch, ..Self::default() };
        let mut claims = Vec::new();
        for (id, old) in classic.members() {
            let (profile, claimed) = profile_of(old, topics)?;
            let named = subscription::plain_assignment(classic.protocol(), &old.assignment)?;
            let mut assigned = with_ids(&named, topics);
            assigned.retain(|&partition| group.held.insert(partition));
            let target = assigned.clone();
            let mut member = ConsumerMember {
                profile,
                epoch,
                owns_all_since: epoch,
                target,
                assigned,
                ..ConsumerMember::default()
            };
            member.renew_session(scope);
            group.members.insert(id.clone(), member);
            claims.push((id, claimed));
        }
        // A cooperative member may still be reading what its last assignment took away.
        for (id, mut claimed) in claims {
            let member = group.members.get_mut(id)?;
            claimed.retain(|&partition| group.held.insert(partition));
            member.revoking = claimed;
            group.records.extend(member.records(scope.group_id, id));
        }
        group.refresh_topics(scope, true);
        group.retarget(scope);
        Some(group)
    }
}

fn refusal(classic: &Classic) -> Refusal {
    let why = match classic.is_of_consumers() {
        true => format!("its members' assignor {:.100} passes data of its own", classic.protocol()),
        false => "its members are no consumers".to_owned(),
    };
    let message = format!("The group can't be upgraded while it runs: {why}. Stop them all first.");
    Refusal(ResponseError::GroupIdNotFound, message)
}
