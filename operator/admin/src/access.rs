//! Users' passwords, and what they may do.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_protocol::scram::{Algorithm, MIN_ITERATIONS};
use kafka_protocol::{
    messages::{
        AlterUserScramCredentialsRequest, CreateAclsRequest, DeleteAclsRequest,
        DescribeAclsRequest, DescribeUserScramCredentialsRequest,
        alter_user_scram_credentials_request::{ScramCredentialDeletion, ScramCredentialUpsertion},
        create_acls_request::AclCreation,
        delete_acls_request::DeleteAclsFilter,
    },
    protocol::StrBytes,
};

use crate::{Admin, Error, error::check};

/// Each of SCRAM's algorithms, with its code in the protocol.
const MECHANISMS: [(Algorithm, i8); 2] = [(Algorithm::Sha256, 1), (Algorithm::Sha512, 2)];

const ANY: i8 = 1;
const ALLOW: i8 = 3;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;
const USER_PREFIX: &str = "User:";
const SALT_BYTES: usize = 32;

/// Well below what a controller takes in one request.
const MAX_ACLS_AT_ONCE: usize = 500;

/// What an ACL can be about, by its code in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Topic = 2,
    Group = 3,
    TransactionalId = 5,
}

/// What an ACL can allow, by its code in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read = 3,
    Write = 4,
    Create = 5,
    Describe = 8,
}

/// An ACL that allows a user something. It keeps codes, so that any other tool's can be deleted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grant {
    /// The user's name, without `User:`.
    pub user: String,
    resource: i8,
    name: String,
    pattern: i8,
    host: String,
    operation: i8,
}

impl Grant {
    /// From any host. A trailing `*` makes `name` a prefix, and `*` alone is every name.
    pub fn new(user: &str, operation: Operation, resource: Resource, name: &str) -> Self {
        let prefix = name.strip_suffix('*').filter(|prefix| !prefix.is_empty());
        Self {
            user: user.to_owned(),
            resource: resource as i8,
            name: prefix.unwrap_or(name).to_owned(),
            pattern: if prefix.is_some() { PREFIXED } else { LITERAL },
            host: "*".to_owned(),
            operation: operation as i8,
        }
    }

    fn principal(&self) -> StrBytes {
        format!("{USER_PREFIX}{}", self.user).into()
    }
}

impl Admin {
    /// Every ACL that allows a user something.
    pub async fn grants(&self) -> Result<BTreeSet<Grant>, Error> {
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(ANY)
            .with_resource_name_filter(None)
            .with_pattern_type_filter(ANY)
            .with_principal_filter(None)
            .with_host_filter(None)
            .with_operation(ANY)
            .with_permission_type(ALLOW);
        let response = self.pool.ask_controller(&request).await?;
        check(response.error_code, response.error_message.as_ref())?;
        let grants = response.resources.iter().flat_map(|resource| {
            resource.acls.iter().filter_map(|acl| {
                Some(Grant {
                    user: acl.principal.strip_prefix(USER_PREFIX)?.to_owned(),
                    resource: resource.resource_type,
                    name: resource.resource_name.to_string(),
                    pattern: resource.pattern_type,
                    host: acl.host.to_string(),
                    operation: acl.operation,
                })
            })
        });
        Ok(grants.collect())
    }

    /// Creates these ACLs, in order.
    pub async fn grant(&self, grants: &[Grant]) -> Result<(), Error> {
        let creation = |grant: &Grant| {
            AclCreation::default()
                .with_resource_type(grant.resource)
                .with_resource_name(grant.name.clone().into())
                .with_resource_pattern_type(grant.pattern)
                .with_principal(grant.principal())
                .with_host(grant.host.clone().into())
                .with_operation(grant.operation)
                .with_permission_type(ALLOW)
        };
        for some in grants.chunks(MAX_ACLS_AT_ONCE) {
            let request =
                CreateAclsRequest::default().with_creations(some.iter().map(creation).collect());
            for result in self.pool.ask_controller(&request).await?.results {
                check(result.error_code, result.error_message.as_ref())?;
            }
        }
        Ok(())
    }

    /// Deletes exactly these ACLs. One that is gone already is no error.
    pub async fn revoke(&self, grants: &[Grant]) -> Result<(), Error> {
        let filter = |grant: &Grant| {
            DeleteAclsFilter::default()
                .with_resource_type_filter(grant.resource)
                .with_resource_name_filter(Some(grant.name.clone().into()))
                .with_pattern_type_filter(grant.pattern)
                .with_principal_filter(Some(grant.principal()))
                .with_host_filter(Some(grant.host.clone().into()))
                .with_operation(grant.operation)
                .with_permission_type(ALLOW)
        };
        for some in grants.chunks(MAX_ACLS_AT_ONCE) {
            let request =
                DeleteAclsRequest::default().with_filters(some.iter().map(filter).collect());
            for result in self.pool.ask_controller(&request).await?.filter_results {
                check(result.error_code, result.error_message.as_ref())?;
                for acl in result.matching_acls {
                    check(acl.error_code, acl.error_message.as_ref())?;
                }
            }
        }
        Ok(())
    }

    /// Each user that has a password, and for which algorithms.
    pub async fn passwords(&self) -> Result<BTreeMap<String, BTreeSet<Algorithm>>, Error> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        let response = self.pool.ask_controller(&request).await?;
        check(response.error_code, response.error_message.as_ref())?;
        let users = response.results.iter().map(|result| {
            let has = |code| result.credential_infos.iter().any(|info| info.mechanism == code);
            let found = MECHANISMS.into_iter().filter(|(_, code)| has(*code));
            (result.user.to_string(), found.map(|(algorithm, _)| algorithm).collect())
        });
        Ok(users.collect())
    }

    /// Sets a user's password for every algorithm. With the same seed, setting it again changes nothing.
    pub async fn set_password(&self, user: &str, password: &str, seed: &[u8]) -> Result<(), Error> {
        // Kafka refuses a request that names one user twice.
        for (algorithm, code) in MECHANISMS {
            let salt = salt_from(seed, algorithm);
            let salted = algorithm.salt_password(password, &salt, MIN_ITERATIONS);
            let upsertion = ScramCredentialUpsertion::default()
                .with_name(user.to_owned().into())
                .with_mechanism(code)
                .with_iterations(MIN_ITERATIONS as i32)
                .with_salt(salt.into())
                .with_salted_password(salted.into());
            let request = AlterUserScramCredentialsRequest::default();
            self.alter_passwords(request.with_upsertions(vec![upsertion])).await?;
        }
        Ok(())
    }

    /// Deletes a user's password for these algorithms, as [`Self::passwords`] listed them.
    pub async fn delete_password(
        &self,
        user: &str,
        algorithms: &BTreeSet<Algorithm>,
    ) -> Result<(), Error> {
        for (_, code) in MECHANISMS.iter().filter(|(algorithm, _)| algorithms.contains(algorithm)) {
            let deletion = ScramCredentialDeletion::default()
                .with_name(user.to_owned().into())
                .with_mechanism(*code);
            let request = AlterUserScramCredentialsRequest::default();
            self.alter_passwords(request.with_deletions(vec![deletion])).await?;
        }
        Ok(())
    }

    async fn alter_passwords(
        &self,
        request: AlterUserScramCredentialsRequest,
    ) -> Result<(), Error> {
        let response = self.pool.ask_controller(&request).await?;
        let result = response.results.first().ok_or(Error::Incomplete)?;
        check(result.error_code, result.error_message.as_ref())
    }
}

/// Anyone can ask a broker for a user's salts, so they must look like those it makes up for an
/// unknown user: random, of one length, and another for each algorithm.
fn salt_from(seed: &[u8], algorithm: Algorithm) -> Vec<u8> {
    let mut salt = algorithm.salt_password("salt", seed, 1);
    salt.truncate(SALT_BYTES);
    salt
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_salts_are_steady_and_look_like_a_decoys() {
        let seed = b"3f0c1b9e-6a51-4d0e-9d0a-7c2b8e5f4a11";
        let salts = || MECHANISMS.map(|(algorithm, _)| salt_from(seed, algorithm));
        let [first, second] = salts();
        assert!(first != second && first.len() == second.len() && !first.is_ascii());
        assert_eq!(salts(), [first, second]);
    }

    #[test]
    fn a_trailing_star_is_a_prefix_and_a_lone_one_is_kafkas_wildcard() {
        let parsed = ["orders", "stock-*", "*"].map(|name| {
            let grant = Grant::new("shop", Operation::Read, Resource::Topic, name);
            (grant.name, grant.pattern)
        });
        let expected = [("orders", LITERAL), ("stock-", PREFIXED), ("*", LITERAL)];
        assert_eq!(parsed, expected.map(|(name, pattern)| (name.to_owned(), pattern)));
    }
}
