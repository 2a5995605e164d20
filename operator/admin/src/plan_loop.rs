//! The loop that carries out plans: observe, decide, store the record, act.
//!
//! The record lists every move and throttle before the cluster is asked for it. So a process may
//! die at any point of a pass, and the next one can finish or undo what it began.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use evenkeel_planner::{Decision, Desired, Memory, Observed, Record, decide};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::Instant;

use crate::{Admin, Error, observe::Observer};

/// Keeps one cluster's record between passes. A plain [`Record`] is a store in memory.
pub trait RecordStore {
    /// Why the record was not stored.
    type Error;

    /// The record as it was last stored.
    fn record(&self) -> &Record;

    /// Stores `decision.record`, which may be unchanged. If this fails, no step is taken.
    fn save(
        &mut self,
        decision: &Decision,
        observed: &Observed,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

impl RecordStore for Record {
    type Error = Infallible;

    fn record(&self) -> &Record {
        self
    }

    async fn save(&mut self, decision: &Decision, _: &Observed) -> Result<(), Infallible> {
        self.clone_from(&decision.record);
        Ok(())
    }
}

/// Why a pass took no step.
#[derive(Debug, thiserror::Error)]
pub enum PassError<E> {
    /// The cluster could not be observed.
    #[error(transparent)]
    Observe(Error),
    /// The record could not be stored.
    #[error(transparent)]
    Store(E),
}

/// One cluster's plan loop. Replacing it is as safe as restarting the process.
#[derive(Debug, Default)]
pub struct PlanLoop {
    memory: Memory,
    observer: Observer,
    /// The topics that the last decision needs read, if not all.
    focus: Option<BTreeSet<String>>,
    /// The id and revision of each plan at the last look.
    revisions: BTreeSet<(String, u64)>,
}

impl PlanLoop {
    /// Takes the cluster one step toward `desired`, without waiting for any move. Returns the
    /// cluster as it was before the step, and the decision, which says when to call again.
    pub async fn pass<S: RecordStore>(
        &mut self,
        admin: &Admin,
        desired: &Desired,
        store: &mut S,
    ) -> Result<(Arc<Observed>, Decision), PassError<S::Error>> {
        let revisions = desired.plans.iter().map(|plan| (plan.id.clone(), plan.revision)).collect();
        let observed = self.observe(admin, &desired.config_names(), revisions).await;
        let observed = observed.map_err(PassError::Observe)?;
        let decision = self.advance(admin, desired, &observed, store).await;
        Ok((observed, decision.map_err(PassError::Store)?))
    }

    /// The first half of a pass. A plan that is new or edited is judged on a look at everything.
    pub async fn observe(
        &mut self,
        admin: &Admin,
        config_names: &BTreeSet<String>,
        revisions: BTreeSet<(String, u64)>,
    ) -> Result<Arc<Observed>, Error> {
        let focus = self.focus.take().filter(|_| self.revisions == revisions);
        self.revisions = revisions;
        self.observer.look(admin, config_names, focus).await
    }

    /// The rest of a pass, for a caller that needs the observation to work out `desired`.
    pub async fn advance<S: RecordStore>(
        &mut self,
        admin: &Admin,
        desired: &Desired,
        observed: &Observed,
        store: &mut S,
    ) -> Result<Decision, S::Error> {
        let now = || Instant::now().into_std();
        if self.memory.wants_delays(desired, now()) {
            let began = now();
            self.memory.learn_delays(admin.delays(observed).await, began);
        }
        let mut plan = || decide(desired, observed, store.record(), &mut self.memory, now());
        // Balancing a large cluster takes a second or so, which other clusters must not wait for.
        let decision = match Handle::current().runtime_flavor() {
            RuntimeFlavor::MultiThread => tokio::task::block_in_place(plan),
            _ => plan(),
        };
        store.save(&decision, observed).await?;
        let results = admin.apply(&decision.steps).await;
        for (step, result) in decision.steps.iter().zip(&results) {
            tracing::debug!(cluster_id = observed.cluster_id, ?step, ?result, "took a step");
        }
        self.memory.learn(&decision.steps, &results, now());
        self.focus.clone_from(&decision.focus);
        Ok(decision)
    }

    /// Makes the next pass elect every preferred leader that it can, whatever the imbalance.
    pub fn return_leaders(&mut self) {
        self.memory.return_leaders();
    }
}
