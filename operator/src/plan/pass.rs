//! What a pass over a cluster's plans takes, and what it returns.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use evenkeel_admin::Admin;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use evenkeel_planner::{BrokerId, Observed, healing::Healing};

use crate::{conditions::ReadyState, context::Context};

/// What one pass works from.
pub struct PlanInput<'a> {
    /// The API and Events.
    pub context: &'a Context,
    /// The cluster, also while it is being deleted.
    pub cluster: &'a KafkaCluster,
    /// Every plan that names it.
    pub plans: Vec<Arc<PartitionPlan>>,
    /// The way to its brokers, or why there is none.
    pub admin: Result<&'a Admin, String>,
    /// The Kafka cluster that the claims belong to, if they say.
    pub claimed_id: Option<String>,
    /// The brokers that have or will have a pod, and stay. Empty for an attached cluster.
    pub expected: BTreeSet<BrokerId>,
    /// One of them still waits for its node, volume or image, and has time left.
    pub is_provisioning: bool,
    /// The brokers to drain.
    pub leaving: BTreeSet<BrokerId>,
    /// Which of those healing has given up.
    pub healing: Healing,
    /// The brokers about to be restarted.
    pub stopping: BTreeSet<BrokerId>,
}

/// What one pass found.
pub struct PlanOutput {
    /// The cluster before this pass's steps, or why it couldn't be seen.
    pub observed: Result<Arc<Observed>, String>,
    /// How far new brokers are filled and leaving ones drained, unless that is done.
    pub scaling: Option<ReadyState>,
    /// When the next pass is due.
    pub requeue: Duration,
}
