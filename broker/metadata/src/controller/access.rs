//! Changing users, ACLs and quotas.

use std::collections::BTreeSet;

use super::{Controller, each};
use crate::access::{
    Access, AccessRecord, Acl, AclFilter, CredentialChange, DecoyKey, QuotaChange,
};
use crate::error::refuse;
use crate::{ApiError, MetadataRecord, Reply};

/// The most credentials, ACLs and quotas, each. Every broker holds them all in memory.
const MAX_ENTRIES: usize = 100_000;
/// Bounds how long one request keeps the controller busy, and the size of its answer.
const MAX_ACLS_VISITED: usize = 10 * MAX_ENTRIES;

impl Controller {
    pub(super) fn alter_credentials(
        &mut self,
        changes: Vec<CredentialChange>,
        decoy_key: DecoyKey,
    ) -> Reply {
        if self.access().decoy_key().is_none() {
            self.write_access(AccessRecord::DecoyKey(decoy_key));
        }
        each(changes, |change| self.alter_credential(change))
    }

    fn alter_credential(&mut self, change: CredentialChange) -> Result<(), ApiError> {
        let CredentialChange { user, mechanism, credential } = &change;
        match (self.access().credential(user, *mechanism), credential) {
            (None, None) => refuse!(ResourceNotFound, "{user} has no such credential to delete."),
            (None, Some(_)) => check_room(self.access().credential_count(), "credentials")?,
            (Some(old), Some(new)) if old == new => return Ok(()),
            (Some(_), _) => {}
        }
        self.write_access(AccessRecord::Credential(change));
        Ok(())
    }

    pub(super) fn create_acl(&mut self, acl: Acl) -> Result<(), ApiError> {
        acl.check()?;
        if !self.access().has_acl(&acl) {
            check_room(self.access().acl_count(), "ACLs")?;
            self.write_access(AccessRecord::Acl(acl));
        }
        Ok(())
    }

    /// As in Kafka, an ACL that several filters pick is reported for each.
    pub(super) fn delete_acls(&mut self, filters: Vec<AclFilter>) -> Result<Reply, ApiError> {
        let mut visited = 0;
        for filter in &filters {
            visited += self.access().acls_to_visit(filter);
            if visited > MAX_ACLS_VISITED {
                refuse!(PolicyViolation, "These filters search too many ACLs: send fewer at once.");
            }
        }
        let picked: Vec<_> = filters.iter().map(|filter| self.access().acls(filter)).collect();
        for acl in picked.iter().flatten().collect::<BTreeSet<_>>() {
            self.write_access(AccessRecord::AclRemoved(acl.clone()));
        }
        Ok(Reply::DeletedAcls(picked))
    }

    pub(super) fn alter_quota(
        &mut self,
        QuotaChange { entity, mut rates }: QuotaChange,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let old = |traffic| self.access().rate(entity.clone(), traffic);
        rates.retain(|&(traffic, rate)| old(traffic) != rate);
        if rates.iter().any(|&(traffic, _)| old(traffic).is_none()) {
            check_room(self.access().quota_count(), "quotas")?;
        }
        for (traffic, rate) in rates.into_iter().filter(|_| !validate_only) {
            self.write_access(AccessRecord::Quota(entity.clone(), traffic, rate));
        }
        Ok(())
    }

    fn access(&self) -> &Access {
        self.state().access()
    }

    fn write_access(&mut self, record: AccessRecord) {
        self.draft.write(MetadataRecord::Access(record.into()));
    }
}

fn check_room(count: usize, what: &str) -> Result<(), ApiError> {
    if count >= MAX_ENTRIES {
        refuse!(PolicyViolation, "A cluster holds at most {MAX_ENTRIES} {what}.");
    }
    Ok(())
}
