//! Turns the resources into what the planner takes.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use evenkeel_crds::{
    KafkaCluster, PartitionPlan, PlanMode,
    condition::{self, READY},
};
use evenkeel_planner::{Desired, LeaderRebalance, Plan};
use kube::ResourceExt;

use super::{
    own::{self, Goal},
    pass::PlanInput,
};

pub(super) fn desired(input: &PlanInput, goal: &Goal) -> Desired {
    let spec = &input.cluster.spec;
    Desired {
        plans: input.plans.iter().map(|resource| plan(input.cluster, resource, goal)).collect(),
        leader_rebalance: spec.rebalances_leaders().then(|| LeaderRebalance {
            imbalance_percent: spec.leader_rebalance.imbalance_percent.unsigned_abs(),
            interval: Duration::from_secs(
                count(spec.leader_rebalance.check_interval_seconds) as u64
            ),
        }),
        leader_policy: goal.leader_policy.clone(),
        suspend: spec.suspend,
        expected: input.expected.clone(),
        is_provisioning: input.is_provisioning,
        leaving: input.leaving.clone(),
        stopping: input.stopping.clone(),
        ..spec.moves.into()
    }
}

fn plan(cluster: &KafkaCluster, resource: &PartitionPlan, goal: &Goal) -> Plan {
    let mut plan = Plan {
        id: id(resource),
        name: resource.name_any(),
        revision: revision(resource),
        ready: is_ready(resource),
        ..Plan::from(&resource.spec)
    };
    if let Some(balance) = plan.balance.as_mut().filter(|_| own::is_own(cluster, resource)) {
        (balance.yields, balance.upkeep) = (true, goal.upkeep);
        balance.tolerance_percent.take_if(|_| !goal.balances());
    }
    plan
}

/// The schema keeps these at one or more.
fn count(number: i32) -> usize {
    usize::try_from(number).unwrap_or(0).max(1)
}

pub(super) fn id(plan: &PartitionPlan) -> String {
    plan.uid().unwrap_or_default()
}

fn revision(plan: &PartitionPlan) -> u64 {
    plan.metadata.generation.unwrap_or_default().unsigned_abs()
}

pub(super) fn revisions(plans: &[Arc<PartitionPlan>]) -> BTreeSet<(String, u64)> {
    plans.iter().map(|plan| (id(plan), revision(plan))).collect()
}

/// Whether its status says that this generation is ready.
pub(super) fn is_ready(plan: &PartitionPlan) -> bool {
    let conditions = plan.status.as_ref().map_or(&[][..], |status| &status.conditions);
    condition::holding(conditions, READY, plan.metadata.generation).is_some()
}

/// Replicas don't move while brokers are away, so what was in place still is. That says nothing of
/// a cluster that was replaced, and has yet to be seen.
pub(super) fn stays_ready(cluster: &KafkaCluster, plan: &PartitionPlan) -> bool {
    is_ready(plan) && cluster.status.as_ref().is_some_and(|status| status.cluster_id.is_some())
}

/// Whether it has done its work, so that it neither changes the cluster nor updates its status.
pub(super) fn is_finished(plan: &PartitionPlan) -> bool {
    plan.spec.mode == PlanMode::Once && is_ready(plan)
}

pub(super) fn config_names(plans: &[Arc<PartitionPlan>]) -> BTreeSet<String> {
    let topics = plans.iter().flat_map(|plan| &plan.spec.topics);
    topics.flat_map(|topic| topic.config.keys().cloned()).collect()
}

/// Sorts plans oldest first, and brings `seniority` up to date. Within one second, a plan that was
/// seen before is the older.
pub(super) fn sort_by_age(plans: &mut [Arc<PartitionPlan>], seniority: &mut Vec<String>) {
    let ranks: HashMap<_, _> = seniority.iter().cloned().zip(0..).collect();
    plans.sort_by_cached_key(|plan| {
        let version = plan.resource_version().and_then(|version| version.parse::<u128>().ok());
        let rank = ranks.get(&id(plan)).copied().unwrap_or(usize::MAX);
        (plan.creation_timestamp(), rank, version)
    });
    *seniority = plans.iter().map(|plan| id(plan)).collect();
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::conditions::{Cause, Conditions, ReadyState};

    fn plan(uid: &str, version: u32) -> Arc<PartitionPlan> {
        let mut plan = PartitionPlan::new(uid, Default::default());
        plan.metadata.uid = Some(uid.to_owned());
        plan.metadata.resource_version = Some(version.to_string());
        Arc::new(plan)
    }

    #[test]
    fn a_plan_does_not_stay_ready_for_a_cluster_that_was_never_seen() {
        let mut plan = PartitionPlan::new("orders", Default::default());
        plan.metadata.generation = Some(1);
        let ready = ReadyState::Ready(Cause::new("InPlace", ""));
        plan.status.get_or_insert_default().conditions =
            Conditions::new(&[], Some(1), Timestamp::UNIX_EPOCH).progress(&ready).build();
        let mut cluster = KafkaCluster::new("demo", Default::default());
        assert!(!stays_ready(&cluster, &plan));
        cluster.status.get_or_insert_default().cluster_id = Some("id".to_owned());
        assert!(stays_ready(&cluster, &plan));
    }

    #[test]
    fn plans_of_one_second_keep_the_order_in_which_they_came() {
        let mut seniority = Vec::new();
        sort_by_age(&mut [plan("b", 10), plan("z", 9)], &mut seniority);
        assert_eq!(seniority, ["z", "b"]);
        sort_by_age(&mut [plan("a", 11), plan("b", 12), plan("z", 13)], &mut seniority);
        assert_eq!(seniority, ["z", "b", "a"]);
    }
}
