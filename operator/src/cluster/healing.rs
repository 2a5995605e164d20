//! Keeps a cluster's outages in its status, and says what healing is doing.
//!
//! [`evenkeel_planner::healing`] decides. What it decides counts only once the status has it, so a
//! new operator goes on where the last one stopped.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use evenkeel_crds::{HealingPhase, HealingStatus, KafkaCluster};
use evenkeel_planner::{
    BrokerId, Event, Observed,
    healing::{Circumstances, Healing, Outage, Phase, Pods, obstacle},
};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};

use super::{api::ClusterApi, broker_pods::BrokerPods, names, nodes, pass::ClusterPass};
use crate::conditions::{Cause, ReadyState};

/// How often the nodes of a lost zone are listed.
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_secs(10);

const PHASES: [(Phase, HealingPhase); 8] = [
    (Phase::Waiting, HealingPhase::Waiting),
    (Phase::Withheld, HealingPhase::Withheld),
    (Phase::Rebuilding, HealingPhase::Rebuilding),
    (Phase::Returned, HealingPhase::Returned),
    (Phase::Rebuilt, HealingPhase::Rebuilt),
    (Phase::Replaced, HealingPhase::Replaced),
    (Phase::Spreading, HealingPhase::Spreading),
    (Phase::Slow, HealingPhase::Slow),
];

/// What is remembered between passes, besides the outages in [`BrokerPods::healing`].
#[derive(Default)]
pub struct Healer {
    has_resumed: bool,
    looked_for_room: Option<Instant>,
}

/// One pass's conclusions, which are yet to be stored.
pub struct Review {
    healing: Healing,
    events: Vec<Event>,
    /// Why nothing is healed now.
    obstacle: Option<String>,
}

impl Healer {
    /// Takes the outages from the status, once. Later the cache may be behind what we wrote.
    pub fn resume(&mut self, cluster: &KafkaCluster, pods: &mut BrokerPods) {
        if std::mem::replace(&mut self.has_resumed, true) {
            return;
        }
        let rows = cluster.status.iter().flat_map(|status| &status.healing);
        let outages = rows.filter_map(|row| {
            let (phase, _) = *PHASES.iter().find(|(_, phase)| *phase == row.phase)?;
            let (rack, node) = (row.rack.clone(), row.node.clone());
            let (since, pool) = (row.since.0.as_second(), row.pool.clone());
            Some((row.broker, Outage { phase, since, rack, node, pool }))
        });
        pods.healing = Healing::resume(outages.collect());
    }

    pub async fn review(
        &mut self,
        pass: &mut ClusterPass<'_>,
        pods: &BrokerPods,
        observed: Option<&Observed>,
    ) -> Review {
        let has_room_again = self.look_for_room(pass, pods).await;
        let (cluster, mut healing) = (pass.api.cluster, pods.healing.clone());
        let known_id = cluster.status.as_ref().and_then(|status| status.cluster_id.as_ref());
        if known_id.zip(observed.and_then(|it| it.cluster_id.as_ref())).is_some_and(|(a, b)| a != b)
        {
            healing = Healing::default();
        }
        let circumstances = Circumstances {
            after: cluster.spec.heals_after(),
            suspended: cluster.spec.suspend,
            retired: &cluster.spec.retire,
            pods: pass.runs_pods().then_some(Pods {
                instances: &pods.brokers,
                membership: &pods.membership,
                has_room_again: &has_room_again,
            }),
            now: Timestamp::now().as_second(),
        };
        let events = healing.review(observed, &circumstances);
        let obstacle = match observed {
            _ if cluster.spec.suspend => Some("spec.suspend is true".into()),
            Some(observed) => obstacle(observed),
            None => Some("the brokers can't be reached".into()),
        };
        Review { healing, events, obstacle }
    }

    async fn look_for_room(
        &mut self,
        pass: &mut ClusterPass<'_>,
        pods: &BrokerPods,
    ) -> BTreeSet<BrokerId> {
        let mut replaced = pods.healing.brokers_in(&[Phase::Replaced]);
        if self.looked_for_room.is_some_and(|at| at.elapsed() < LOOK_FOR_ROOM_EVERY) {
            replaced.clear();
        }
        let mut found = BTreeSet::new();
        for id in replaced {
            self.looked_for_room = Some(Instant::now());
            let has_room = nodes::has_free_node(pass.api, pods, &pods.healing.outages[&id]).await;
            found.extend(pass.note(has_room).unwrap_or(false).then_some(id));
        }
        found
    }
}

impl Review {
    /// The brokers whose dead node or disk needs no person.
    pub fn taken_care_of(&self) -> BTreeSet<BrokerId> {
        match self.obstacle {
            Some(_) => self.healing.brokers_in(&[Phase::Rebuilt]),
            None => self.healing.given_up(),
        }
    }

    /// What healing will do about the lost brokers that it has not taken care of.
    pub fn outlook(&self, cluster: &KafkaCluster) -> Option<String> {
        let after = cluster.spec.heals_after()?;
        if let Some(why) = &self.obstacle {
            return Some(format!("Nothing is healed while {why}."));
        }
        let waiting = self.healing.outages.values().filter(|it| it.phase == Phase::Waiting);
        let due = time(waiting.map(|it| it.since).min()?.saturating_add_unsigned(after.as_secs()));
        Some(format!("Healing begins at {}.", due.0))
    }

    /// The finding while brokers are being healed, or would be.
    pub fn progress(&self, cluster: &KafkaCluster) -> Option<ReadyState> {
        let (healing, list) = (&self.healing, names::list_brokers);
        let lost = healing.brokers_in(&[Phase::Withheld, Phase::Rebuilding]);
        if self.obstacle.is_some() && !lost.is_empty() && !cluster.spec.suspend {
            let message =
                format!("Bring back or retire {}. {}", list(lost), self.outlook(cluster)?);
            return Some(ReadyState::stalled("BrokerDown", message));
        }
        let rebuilding = healing.brokers_in(&[Phase::Rebuilding]);
        let message = if !rebuilding.is_empty() && self.obstacle.is_none() {
            format!("The replicas of {} are being rebuilt on other brokers.", list(rebuilding))
        } else if !healing.brokers_in(&[Phase::Spreading]).is_empty() {
            "A broker starts where a lost one ran, and then one that is crowded leaves.".into()
        } else {
            return None;
        };
        Some(ReadyState::progressing("Healing", message))
    }

    /// What a person should know of a cluster that is ready all the same.
    pub fn remark(&self) -> Option<ReadyState> {
        let remarks = self.healing.outages.iter().filter_map(|(id, outage)| match outage.phase {
            Phase::Rebuilt => Some(format!("Broker {id} is lost, and its replicas were rebuilt.")),
            Phase::Slow => Some(format!("Broker {id} is far slower than the others, and demoted.")),
            _ => None,
        });
        let remarks = Vec::from_iter(remarks);
        (!remarks.is_empty()).then(|| ReadyState::Ready(Cause::new("Running", remarks.join(" "))))
    }

    pub fn status(&self) -> Vec<HealingStatus> {
        let rows = self.healing.outages.iter().filter_map(|(&broker, outage)| {
            let (_, phase) = *PHASES.iter().find(|(phase, _)| *phase == outage.phase)?;
            let (rack, node) = (outage.rack.clone(), outage.node.clone());
            Some(HealingStatus {
                broker,
                phase,
                since: time(outage.since),
                rack,
                node,
                pool: outage.pool.clone(),
            })
        });
        rows.collect()
    }

    /// Makes the next pass act on this, now that the status has it. Returns whether that is news.
    pub fn commit(self, api: ClusterApi, pods: &mut BrokerPods) -> bool {
        for event in &self.events {
            match event.warning {
                true => api.warn(event.reason, &event.message),
                false => api.event(event.reason, &event.message),
            }
        }
        let is_news = pods.healing.outages != self.healing.outages;
        pods.healing = self.healing;
        if is_news {
            pods.invalidate();
        }
        is_news
    }
}

fn time(seconds: i64) -> Time {
    Time(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX))
}
