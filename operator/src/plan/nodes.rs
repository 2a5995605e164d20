//! Sets each broker's `broker.node`, so that the controller keeps new replicas and voters apart.

use std::time::{Duration, Instant};

use evenkeel_admin::{Admin, Error};
use evenkeel_planner::{BROKER_NODE, FailureKind, Observed};

/// Brokers refuse the setting until an upgrade is finalized.
const RETRY_REFUSED: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct NodeSettings {
    refused_at: Option<Instant>,
}

impl NodeSettings {
    /// Sets `broker.node` wherever it differs from the node of the broker's pod.
    pub async fn apply(&mut self, admin: &Admin, observed: &Observed) -> Result<(), Error> {
        if self.refused_at.is_some_and(|at| at.elapsed() < RETRY_REFUSED) {
            return Ok(());
        }
        for broker in &observed.snapshot.brokers {
            if observed.node_settings.get(&broker.id).is_none_or(|told| *told == broker.node) {
                continue;
            }
            let change = [(BROKER_NODE.to_owned(), broker.node.clone())].into();
            match admin.alter_broker_configs(Some(broker.id), &change).await {
                Err(error) if error.kind() == FailureKind::Refused => {
                    tracing::debug!(broker = broker.id, %error, "a broker refuses its node");
                    self.refused_at = Some(Instant::now());
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
