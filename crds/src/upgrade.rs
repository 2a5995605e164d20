//! When a cluster's format level rises.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How an upgrade of the brokers ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Upgrade {
    /// Auto: raise the format level after an hour of health with every broker supporting it.
    /// Manual: never. Once it has risen, the brokers can't go back to an older release.
    pub finalize: Finalize,
}

/// Who raises the format level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Finalize {
    #[default]
    Auto,
    Manual,
}

/// A format level that the brokers support, and that is not final yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PendingUpgrade {
    /// The level.
    pub format_level: i32,
    /// Since when the cluster has been healthy, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy_since: Option<Time>,
    /// A digest of the pods and their restart counts, which shows a restart that the operator missed.
    pub pods_digest: String,
}
