//! `localPartitions`: partition N is led by broker N.

use super::{Engine, claims::TopicClaims, problem::Problem, tally::Tally};
use crate::{BrokerId, Partition, Reason, Snapshot, words};

/// Some clusters number their brokers from 1001, or by their addresses.
const HIGHEST_ID: BrokerId = 9_999;

/// How many partitions the topic needs.
pub(super) fn partitions(topic: &str, snapshot: &Snapshot) -> Result<usize, Problem> {
    let highest = snapshot.brokers.last().map_or(0, |broker| broker.id);
    if highest > HIGHEST_ID {
        let text = format!(
            "localPartitions needs a partition for each id up to {highest}, and takes ids up to \
             {HIGHEST_ID}; place the partitions yourself"
        );
        return Err(Problem::persistent(Reason::InvalidConfig, text));
    }
    Ok(snapshot.topic_range(topic).len().max(highest.unsigned_abs() as usize + 1))
}

impl Engine<'_> {
    /// The broker that must lead a partition with these replicas. One that is down keeps its place,
    /// and gets none.
    pub(super) fn local_broker(
        &self,
        claims: &TopicClaims,
        partition: i32,
        held: &[BrokerId],
    ) -> Option<BrokerId> {
        let (id, broker) = (partition, claims.local.and(self.snapshot.broker(partition))?);
        let is_fit = (held.contains(&id) || self.snapshot.takes_writes(id))
            && !broker.cordoned
            && !self.desired.leader_policy.demoted.contains(&id)
            && claims.only.is_none_or(|only| only.value.contains(&id))
            && !self.barred(claims).contains(&id);
        is_fit.then_some(id)
    }

    /// The plan whose `localPartitions` these replicas break.
    pub(super) fn misled(
        &self,
        claims: &TopicClaims,
        partition: i32,
        replicas: &[BrokerId],
    ) -> Option<usize> {
        let local = self.local_broker(claims, partition, replicas)?;
        claims.local.filter(|_| replicas.first() != Some(&local))
    }

    /// An application writes across the network until its broker leads again, so this doesn't wait
    /// for `leaderRebalance`.
    pub(super) fn elect_local(&mut self, topic: &str, plan: usize, tally: &mut Tally) {
        let snapshot = self.snapshot;
        let is_local = |it: &Partition| it.replicas.first() == Some(&it.partition);
        for at in snapshot.topic_range(topic) {
            let partition = &snapshot.partitions[at];
            if !is_local(partition)
                || !self.is_electable(partition)
                || self.tracked.contains_key(&at)
            {
                continue;
            }
            if !self.milestones[plan].reached {
                tally.settling.add(words::name(partition));
            }
            if self.desired.plans[plan].mode.acts() && !self.desired.suspend {
                self.elect_unasked(partition);
            }
        }
    }
}
