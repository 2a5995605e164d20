//! Who may log in, what they may do, and how fast.

mod acl;
mod filter;
mod grants;
mod quota;
#[cfg(test)]
mod tests;
mod user;

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use self::acl::{
    Acl, CLUSTER_NAME, Operation, Pattern, Permission, Resource, ResourceKind, Rule,
};
pub use self::filter::{AclFilter, NameFilter};
use self::grants::Grants;
pub use self::grants::Subject;
pub use self::quota::{Party, Quota, QuotaChange, QuotaEntity, Traffic};
pub use self::user::{Credential, CredentialChange, DecoyKey, Mechanism};

/// The cluster's credentials, ACLs and quotas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    credentials: OrdMap<(String, Mechanism), Credential>,
    decoy_key: Option<DecoyKey>,
    /// By principal.
    grants: OrdMap<String, Arc<Grants>>,
    acl_count: usize,
    /// In bytes a second.
    quotas: OrdMap<(QuotaEntity, Traffic), u64>,
}

/// One change to [`Access`]. Variants are stored by position: add new ones at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessRecord {
    Credential(CredentialChange),
    DecoyKey(DecoyKey),
    Acl(Acl),
    AclRemoved(Acl),
    /// With no rate, the quota is removed.
    Quota(QuotaEntity, Traffic, Option<u64>),
}

impl Access {
    pub(crate) fn replay(&mut self, record: AccessRecord) {
        match record {
            AccessRecord::Credential(CredentialChange { user, mechanism, credential }) => {
                set(&mut self.credentials, (user, mechanism), credential);
            }
            AccessRecord::DecoyKey(key) => self.decoy_key = Some(key),
            AccessRecord::Acl(acl) => self.add_acl(acl),
            AccessRecord::AclRemoved(acl) => self.remove_acl(&acl),
            AccessRecord::Quota(entity, traffic, rate) => {
                set(&mut self.quotas, (entity, traffic), rate);
            }
        }
    }
}

/// Inserts a value, or with none, removes the key.
pub(crate) fn set<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}
