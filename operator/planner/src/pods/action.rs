//! What the operator is asked to do.

use std::collections::BTreeSet;

use super::{budget::Budget, facts::Leaving};
use crate::BrokerId;

/// A step toward a running pod for each broker. None deletes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProvisionAction {
    /// Raise the disruption budget's `minAvailable` to this.
    RaiseBudget(i32),
    /// Make the claim's size and owner follow the spec.
    UpdateClaim(BrokerId),
    CreatePod(BrokerId),
    /// Once the pod has a node, make the ConfigMap that lets it start.
    ConfigurePod(BrokerId),
}

/// A step of a restart or a removal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    SetBudget(Budget),
    /// Take these actions only if Kubernetes admits a new pod in a dry run.
    DryRun(Vec<Action>),
    /// Observe the brokers and then the pods again, and take the actions of [`super::confirm`].
    LookAgain(Intent),
    DeletePod(BrokerId, Deletion),
    /// Record on the claim how far its broker has got in leaving, or with `None` that it stays.
    Mark(BrokerId, Option<Leaving>),
    /// Cordon the broker, or with `false` lift its cordon.
    Cordon(BrokerId, bool),
    Unregister(BrokerId),
    DeleteClaim(BrokerId),
    Report(Notice),
}

/// A step that can't be taken back, and so is decided again on fresh facts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Restart,
    Remove(BrokerId),
}

/// Why a pod is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    Finished,
    Outdated,
    Drained,
}

/// What the status or an Event should say. Each set holds the brokers that are still to restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Rolling(BTreeSet<BrokerId>),
    RollSuspended(BTreeSet<BrokerId>),
    /// The broker that is next may not stop, for this reason.
    RollRefused(BTreeSet<BrokerId>, BrokerId, String),
    /// What is unavailable while this broker restarts, because it could survive no restart.
    Unprotected(BrokerId, String),
    /// A broker is leaving, and may be waiting for something.
    Leaving(BrokerId, Option<String>),
    LeavingSuspended(BrokerId),
}
