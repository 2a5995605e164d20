//! The plan loop's store in the operator: the record, and what shares its ConfigMap.

use std::sync::Arc;

use evenkeel_admin::RecordStore;
use evenkeel_crds::PartitionPlan;
use evenkeel_planner::{Decision, Observed, Record, State};

use super::{
    origin::Origin,
    own::{self, Goal},
    pass::PlanInput,
    store::{ConfigMapStore, StoredState},
    undo::UndoRecords,
};
use crate::conditions::ReadyState;

/// Stores one pass's decision. The last three fields are set even if the write fails.
pub(super) struct Recorder<'a> {
    pub input: &'a PlanInput<'a>,
    pub store: &'a mut ConfigMapStore,
    pub undo: &'a mut UndoRecords,
    pub stored: StoredState,
    pub goal: Goal,
    /// Whether a move or a throttle of ours may be in force.
    pub is_moving: &'a mut bool,
    pub scaling: Option<ReadyState>,
    /// The plans that are not ready.
    pub unmet: Vec<Arc<PartitionPlan>>,
}

impl RecordStore for Recorder<'_> {
    type Error = anyhow::Error;

    fn record(&self) -> &Record {
        &self.stored.record
    }

    async fn save(&mut self, decision: &Decision, observed: &Observed) -> anyhow::Result<()> {
        let (context, cluster) = (self.input.context, self.input.cluster);
        let mut stored = StoredState { record: decision.record.clone(), ..self.stored.clone() };
        let reports = || self.input.plans.iter().zip(&decision.plans);
        let own = reports().find(|(plan, _)| own::is_own(cluster, plan)).map(|(_, report)| report);
        self.scaling = self.goal.scaling(own, observed, &mut stored);
        let unmet = reports().filter(|(_, report)| report.state != State::Ready);
        self.unmet = unmet.map(|(plan, _)| Arc::clone(plan)).collect();
        *self.is_moving = stored.record.has_work_to_undo(&observed.snapshot);

        self.undo.save(self.input, &decision.plans).await;
        let has_leftovers = *self.is_moving || has_rates_left(&stored.record, observed);
        let known = stored.origin.take();
        if has_leftovers {
            stored.origin = Origin::of(&context.client, cluster, known).await?;
        }
        self.store.save(context, cluster, stored, has_leftovers).await
    }
}

/// Whether a broker that may yet return has a throttle rate of ours.
pub(super) fn has_rates_left(record: &Record, observed: &Observed) -> bool {
    record.throttled_brokers().any(|id| observed.snapshot.broker(id).is_some())
}
