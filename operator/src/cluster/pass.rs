//! What the steps of one pass over a cluster share.

use std::sync::atomic::{AtomicBool, Ordering};

use super::api::ClusterApi;
use crate::conditions::ReadyState;

pub struct ClusterPass<'a> {
    pub api: ClusterApi<'a>,
    /// Set by the watches when one of the cluster's pods, claims or Services changes.
    pub objects_changed: &'a AtomicBool,
    /// What keeps the cluster from being ready. The status shows the first of the most severe.
    pub findings: Vec<ReadyState>,
    /// The first error. The rest of the pass still runs, so one failing call blocks nothing else.
    pub failure: Option<anyhow::Error>,
}

impl ClusterPass<'_> {
    /// Keeps an error for the end of the pass.
    pub fn note<T>(&mut self, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.get_or_insert(error)).ok()
    }

    pub fn stall(&mut self, reason: &str, message: String) {
        self.findings.push(ReadyState::stalled(reason, message));
    }

    pub fn take_objects_changed(&self) -> bool {
        self.objects_changed.swap(false, Ordering::Acquire)
    }

    pub fn is_deleted(&self) -> bool {
        self.api.cluster.metadata.deletion_timestamp.is_some()
    }

    /// Whether there are pods to look after.
    pub fn runs_pods(&self) -> bool {
        self.api.cluster.spec.attach.is_none() && !self.is_deleted()
    }
}
