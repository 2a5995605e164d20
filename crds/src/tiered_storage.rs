//! The object store of a cluster.

use kube::core::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where older records and backups are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "self.url.matches('^(s3://[A-Za-z0-9._-]{3,255}(/[!->@-~]*)?|file:///[!-~]*)$')",
        "message": "url must be s3://BUCKET/PREFIX or file:///PATH; a server goes in the Secret's AWS_ENDPOINT",
    },
    {
        "rule": "self.url.startsWith('s3://') == ((has(self.secretName) && self.secretName != '') || (has(self.workloadIdentity) && self.workloadIdentity))",
        "message": "s3:// needs secretName or workloadIdentity, and file:// takes neither",
    },
]))]
pub struct TieredStorage {
    /// s3://BUCKET/PREFIX, or file:///PATH of a directory that podTemplate mounts in every broker.
    #[schemars(length(max = 512))]
    pub url: String,

    /// A Secret in this namespace with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and where needed
    /// AWS_REGION, AWS_ENDPOINT and ca.crt. When it changes, the brokers restart one at a time.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253), regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub secret_name: String,

    /// Instead of keys: the identity of the pods' service account, which podTemplate names.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub workload_identity: bool,

    /// The id of a cluster that has a backup in this store. It is read only when the brokers form a
    /// new cluster, which then starts with that backup.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 255), regex(pattern = "^[!-~]*$"))]
    pub restore_from: String,

    /// If that backup has lost objects, start each partition after the last that it lacks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restore_what_is_left: bool,
}

/// Brokers with no store could not read the records that only it has.
pub(crate) fn stays_tiered_rule() -> Rule {
    Rule::new(
        "has(self.spec.tieredStorage) || !has(oldSelf.spec.tieredStorage) || !has(oldSelf.status) \
         || !has(oldSelf.status.tiered) || !oldSelf.status.tiered",
    )
    .message(
        "spec.tieredStorage can't be removed, since records may be in the store alone; \
         remote.storage.enable=false on a topic ends its uploads",
    )
}
