//! The plan through which a cluster fills new brokers, drains leaving ones, orders its replicas by
//! the leader policy and stays balanced.

use std::sync::Arc;

use anyhow::Context as _;
use evenkeel_crds::{
    BalanceMode, KafkaCluster, PartitionPlan, PartitionPlanSpec, PlanBalance, PlanMode,
};
use evenkeel_planner::{BrokerId, LeaderPolicy, Observed, PlanReport, Reason, State, Upkeep};
use kube::{Api, ResourceExt, api::PostParams};

use super::{
    pass::PlanInput,
    store::{BrokerSet, StoredState},
};
use crate::{
    conditions::ReadyState,
    context::Context,
    owned::{self, MANAGER, Ownership},
};

/// What the cluster's own plan is for at present.
pub(super) struct Goal {
    mode: BalanceMode,
    brokers: BrokerSet,
    /// A broker has come, or begun to leave, since scaling's moves were last finished.
    rescaled: bool,
    pub leader_policy: LeaderPolicy,
    pub upkeep: Upkeep,
    /// Racks may yet come back, so the upkeep goes on.
    is_healing: bool,
    /// What keeps the plan from being written, if anything.
    pub obstacle: Option<ReadyState>,
}

impl Goal {
    pub fn new(input: &PlanInput, observed: &Observed, stored: &mut StoredState) -> Self {
        let snapshot = &observed.snapshot;
        let known = snapshot.brokers.iter().map(|it| it.id).filter(|&id| !snapshot.is_gone(id));
        let staying = match input.cluster.spec.attach {
            Some(_) => known.filter(|id| !input.leaving.contains(id)).collect(),
            None => input.expected.clone(),
        };
        let brokers = BrokerSet { staying, leaving: input.leaving.clone() };
        // At first sight, as when a cluster is applied again, only the empty brokers are new.
        let before = stored.scaled_for.get_or_insert_with(|| {
            let is_old =
                |id: &BrokerId| snapshot.partitions.is_empty() || snapshot.replicas_on(*id) > 0;
            BrokerSet {
                staying: brokers.staying.iter().copied().filter(is_old).collect(),
                ..BrokerSet::default()
            }
        });
        let goal = Self::after(before, brokers, input.cluster.spec.balance_mode());

        let leader_policy = LeaderPolicy::from(input.cluster);
        let is_healing = input.healing.has_moved_replicas();
        if is_healing {
            stored.upkeep = Some(Upkeep::Racks);
        }
        if std::mem::replace(&mut stored.leader_policy, leader_policy.clone()) != leader_policy {
            stored.upkeep.get_or_insert(Upkeep::Leaders);
        }
        Self { leader_policy, upkeep: stored.upkeep.unwrap_or_default(), is_healing, ..goal }
    }

    fn after(before: &mut BrokerSet, brokers: BrokerSet, mode: BalanceMode) -> Self {
        // A broker that is drained and then stays after all is as good as new.
        before.staying.retain(|id| brokers.staying.contains(id));
        before.leaving.retain(|id| brokers.leaving.contains(id));
        if mode == BalanceMode::Manual {
            before.clone_from(&brokers);
        }
        let (leader_policy, upkeep, is_healing, obstacle) = Default::default();
        Self {
            mode,
            rescaled: *before != brokers,
            brokers,
            leader_policy,
            upkeep,
            is_healing,
            obstacle,
        }
    }

    /// Whether the plan evens the load out, or only moves what must leave a broker.
    pub fn balances(&self) -> bool {
        self.mode == BalanceMode::Continuous || self.rescaled
    }

    /// Whether it has work that the cluster's `Ready` waits for.
    fn has_an_end(&self) -> bool {
        self.rescaled || !self.brokers.leaving.is_empty() || self.upkeep != Upkeep::None
    }

    /// Once its work is done the plan stays, as a finished `Once` plan, for people to look at.
    fn spec(&self, cluster: &KafkaCluster) -> PartitionPlanSpec {
        let working = self.balances() || self.has_an_end() || !self.leader_policy.is_empty();
        PartitionPlanSpec {
            cluster: cluster.name_any(),
            mode: if working { PlanMode::Keep } else { PlanMode::Once },
            balance: Some(PlanBalance {
                exclude_brokers: self.brokers.leaving.iter().copied().collect(),
                tolerance_percent: cluster.spec.balance.tolerance_percent,
                ..PlanBalance::default()
            }),
            ..PartitionPlanSpec::default()
        }
    }

    /// Creates or updates the plan, and puts it among `plans`. Returns the obstacle, if any.
    pub async fn keep_plan(
        &self,
        context: &Context,
        cluster: &KafkaCluster,
        plans: &mut Vec<Arc<PartitionPlan>>,
    ) -> anyhow::Result<Option<ReadyState>> {
        let (name, spec) = (plan_name(cluster), self.spec(cluster));
        plans.retain(|plan| owned::ownership(cluster, &plan.metadata) != Ownership::Predecessor);
        let cached = plans.iter().find(|plan| is_own(cluster, plan));
        if cached.map_or(spec.mode == PlanMode::Once, |plan| plan.spec == spec) {
            return Ok(None);
        }
        let api = Api::namespaced(context.client.clone(), &cluster.namespace().unwrap_or_default());
        let params = PostParams { field_manager: Some(MANAGER.to_owned()), ..Default::default() };
        let failed = || format!("writing PartitionPlan {name}");
        let found: Option<PartitionPlan> = api.get_opt(&name).await.with_context(failed)?;
        let written = match found.map(|plan| (owned::ownership(cluster, &plan.metadata), plan)) {
            None => {
                let metadata = owned::metadata(cluster, name.clone());
                api.create(&params, &PartitionPlan { metadata, spec, status: None }).await
            }
            Some((Ownership::Ours, plan)) if plan.spec == spec => Ok(plan),
            Some((Ownership::Ours | Ownership::Orphan, mut plan)) => {
                plan.metadata.owner_references = Some(owned::owner_references(cluster));
                api.replace(&name, &params, &PartitionPlan { spec, ..plan }).await
            }
            Some((Ownership::Predecessor, _)) => {
                let message =
                    format!("Waiting for an earlier cluster's PartitionPlan {name} to go");
                return Ok(working(message));
            }
            Some((Ownership::Foreign, _)) => {
                let message = format!(
                    "PartitionPlan {name} is not this cluster's, which needs that name to move \
                     replicas by itself; rename or delete it"
                );
                return Ok(Some(ReadyState::stalled(Reason::Conflict, message)));
            }
        };
        let written = written.with_context(failed)?;
        plans.retain(|plan| plan.name_any() != name);
        plans.push(Arc::new(written));
        Ok(None)
    }

    /// How far scaling is, given the report on the plan. Notes in `stored` when it is done.
    pub fn scaling(
        &self,
        report: Option<&PlanReport>,
        observed: &Observed,
        stored: &mut StoredState,
    ) -> Option<ReadyState> {
        let report = match (&self.obstacle, report) {
            (Some(obstacle), _) => return Some(obstacle.clone()),
            (None, Some(report)) if self.has_an_end() => report,
            _ => return None,
        };
        let message = format!("The cluster's own plan: {}", report.message);
        let absent = self.brokers.staying.iter().find(|&&id| !observed.snapshot.is_up(id));
        match (report.state, absent) {
            (State::Stalled(reason), _) => Some(ReadyState::stalled(reason, message)),
            (State::Progressing(_) | State::Held(_), _) => working(message),
            (State::Ready, Some(id)) if self.rescaled => {
                working(format!("Balancing waits for broker {id}"))
            }
            (State::Ready, _) => {
                stored.scaled_for = Some(self.brokers.clone());
                // The plan leaves the upkeep out while a broker is missing.
                let is_whole = observed.silent.is_empty()
                    && self.brokers.staying.iter().all(|&id| observed.snapshot.is_sound(id));
                stored.upkeep.take_if(|_| is_whole && !self.is_healing);
                None
            }
        }
    }
}

/// Scaling's moves are under way, or wait.
pub(super) fn working(message: String) -> Option<ReadyState> {
    Some(ReadyState::progressing("Scaling", message))
}

pub(super) fn is_own(cluster: &KafkaCluster, plan: &PartitionPlan) -> bool {
    owned::ownership(cluster, &plan.metadata) == Ownership::Ours
        && plan.name_any() == plan_name(cluster)
}

fn plan_name(cluster: &KafkaCluster) -> String {
    format!("{}-balance", cluster.name_any())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn brokers(staying: &[BrokerId], leaving: &[BrokerId]) -> BrokerSet {
        BrokerSet {
            staying: staying.iter().copied().collect(),
            leaving: leaving.iter().copied().collect(),
        }
    }

    /// Whether the plan balances, and whether it runs at all, after each change of the brokers.
    fn goals(mode: BalanceMode, sets: &[BrokerSet]) -> Vec<(bool, PlanMode)> {
        let (mut before, cluster) =
            (brokers(&[0, 1], &[]), KafkaCluster::new("demo", Default::default()));
        let goals = sets.iter().map(|brokers| Goal::after(&mut before, brokers.clone(), mode));
        goals.map(|goal| (goal.balances(), goal.spec(&cluster).mode)).collect()
    }

    #[test]
    fn on_scale_balances_when_a_broker_comes_leaves_or_stays_after_all() {
        let sets = [
            brokers(&[0, 1], &[]),
            brokers(&[0, 1, 2], &[]),
            brokers(&[0], &[1]),
            brokers(&[0, 1], &[]),
        ];
        let (idle, balancing) = ((false, PlanMode::Once), (true, PlanMode::Keep));
        assert_eq!(goals(BalanceMode::OnScale, &sets), [idle, balancing, balancing, balancing]);
    }

    #[test]
    fn manual_only_drains_and_continuous_always_balances() {
        let sets = [brokers(&[0, 1, 2], &[]), brokers(&[0, 1], &[2])];
        assert_eq!(
            goals(BalanceMode::Manual, &sets),
            [(false, PlanMode::Once), (false, PlanMode::Keep)]
        );
        assert_eq!(
            goals(BalanceMode::Continuous, &[brokers(&[0, 1], &[])]),
            [(true, PlanMode::Keep)]
        );
    }
}
