//! Turning a consumer group back into a classic one, so that its members' own assignor counts again.

use indexmap::IndexMap;

use super::classic_members::assignment_bytes;
use super::member::ConsumerMember;
use super::{ConsumerGroup, stored};
use crate::groups::Scope;
use crate::groups::classic::{Classic, ClassicMember};

impl ConsumerGroup {
    /// The group that takes this one's place, once all members are classic and in one epoch. That
    /// becomes its generation, so nobody's commit is refused. It is written, and rebalancing.
    pub fn downgrade(&mut self, scope: &mut Scope<'_>) -> Option<Classic> {
        let generation = self.members.values().next()?.epoch;
        let fits = |it: &ConsumerMember| it.profile.classic.is_some() && it.epoch == generation;
        if !self.members.values().all(fits) || self.members.len() > scope.config.max_members {
            return None;
        }
        let members =
            self.members.iter().map(|(id, it)| Some((id.clone(), as_classic(it, scope)?)));
        let members = members.collect::<Option<IndexMap<_, _>>>()?;
        let mut classic = Classic::of_consumers(generation, members)?;

        // In one batch, or a new coordinator could find both groups, or neither.
        let mut records = std::mem::take(&mut self.records);
        records.extend(
            self.members.keys().flat_map(|id| stored::member_tombstones(scope.group_id, id)),
        );
        records.extend(Self::tombstones(scope.group_id));
        records.push(classic.record(scope));
        scope.outbox.write(records);
        classic.rebalance(scope);
        Some(classic)
    }
}

fn as_classic(member: &ConsumerMember, scope: &Scope<'_>) -> Option<ClassicMember> {
    let (profile, classic) = (&member.profile, member.profile.classic.as_ref()?);
    Some(ClassicMember {
        instance_id: profile.instance_id.clone(),
        client_id: profile.client_id.clone(),
        host: profile.host.clone(),
        session_timeout_ms: classic.session_timeout_ms,
        rebalance_timeout_ms: profile.rebalance_timeout_ms,
        protocols: classic.protocols.clone(),
        // All that it may be reading, in case the group is upgraded again before it has rejoined.
        assignment: assignment_bytes(&(&member.assigned | &member.revoking), scope.cx.topics),
        session_ends_ms: member.session_ends_ms,
        ..ClassicMember::default()
    })
}
