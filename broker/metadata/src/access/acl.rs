//! What an ACL is made of.

use std::net::IpAddr;

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::ApiError;
use crate::error::refuse;

/// The name of the one resource of [`ResourceKind::Cluster`].
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As a literal name or a host, it stands for all.
pub(super) const WILDCARD: &str = "*";
const MAX_TEXT_BYTES: usize = 1024;

/// An enum with Kafka's numbers. Variants are stored by position: add new ones at the end.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($variant = $code),*
        }

        impl $name {
            pub fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use numbered;

numbered! {
    /// What a request does to a resource.
    Operation {
        All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8,
        ClusterAction = 9, DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12,
        CreateTokens = 13, DescribeTokens = 14, TwoPhaseCommit = 15,
    }
}

numbered! {
    /// No request touches the last two. Their ACLs are kept so that a copy of Kafka's is whole.
    ResourceKind {
        Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7,
    }
}

numbered! {
    /// How an ACL's name is compared with a resource's (KIP-290).
    Pattern { Literal = 3, Prefixed = 4 }
}

numbered! {
    /// One denial outweighs any number of permits.
    Permission { Deny = 2, Allow = 3 }
}

/// What a request touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Cluster,
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
}

impl<'a> Resource<'a> {
    /// As an ACL names it.
    pub fn kind_and_name(self) -> (ResourceKind, &'a str) {
        match self {
            Self::Cluster => (ResourceKind::Cluster, CLUSTER_NAME),
            Self::Topic(name) => (ResourceKind::Topic, name),
            Self::Group(id) => (ResourceKind::Group, id),
            Self::TransactionalId(id) => (ResourceKind::TransactionalId, id),
        }
    }

    /// What a client is told that may not touch it.
    pub fn denial(self) -> ResponseError {
        match self {
            Self::Cluster => ResponseError::ClusterAuthorizationFailed,
            Self::Topic(_) => ResponseError::TopicAuthorizationFailed,
            Self::Group(_) => ResponseError::GroupAuthorizationFailed,
            Self::TransactionalId(_) => ResponseError::TransactionalIdAuthorizationFailed,
        }
    }

    /// The operations that Kafka reports on for such a resource.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::Topic(_) => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::TransactionalId(_) => &[Write, Describe, TwoPhaseCommit],
        }
    }
}

/// Allows or denies one principal one operation on some resources.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub kind: ResourceKind,
    pub pattern: Pattern,
    pub name: String,
    /// `User:NAME`, or `User:*` for all.
    pub principal: String,
    pub rule: Rule,
}

/// The part of an [`Acl`] that names neither whom nor what it is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    /// An IP address, a range such as `10.0.0.0/8`, or `*`. As in Kafka, a name matches nobody.
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

impl Acl {
    pub(crate) fn check(&self) -> Result<(), ApiError> {
        let Self { kind, name, principal, rule: Rule { host, .. }, .. } = self;
        if [name, principal, host].iter().any(|text| text.len() > MAX_TEXT_BYTES) {
            refuse!(
                InvalidRequest,
                "An ACL's resource name, principal and host have at most {MAX_TEXT_BYTES} bytes."
            );
        } else if *kind == ResourceKind::Cluster && name != CLUSTER_NAME {
            refuse!(InvalidRequest, "The cluster resource is named {CLUSTER_NAME}, not {name:?}.");
        } else if name.is_empty() {
            refuse!(InvalidRequest, "The resource name is empty; * stands for all.");
        } else if !principal.contains(':') {
            refuse!(InvalidRequest, "A principal is written User:NAME, not {principal:?}.");
        } else if host.contains('/') && range(host).is_none() {
            refuse!(InvalidRequest, "{host:?} is not a range of addresses, such as 10.0.0.0/8.");
        }
        Ok(())
    }
}

impl Rule {
    /// Whether it speaks of this operation from this address.
    pub(super) fn covers(&self, wanted: Operation, address: IpAddr) -> bool {
        use Operation::*;
        let implied = matches!(
            (self.operation, wanted),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        let named = self.operation == wanted || self.operation == All;
        (named || implied && self.permission == Permission::Allow) && self.covers_address(address)
    }

    fn covers_address(&self, address: IpAddr) -> bool {
        self.host == WILDCARD
            || range(&self.host).is_some_and(|(network, free_bits)| {
                let differing = match (network, address.to_canonical()) {
                    (IpAddr::V4(a), IpAddr::V4(b)) => u128::from(a.to_bits() ^ b.to_bits()),
                    (IpAddr::V6(a), IpAddr::V6(b)) => a.to_bits() ^ b.to_bits(),
                    _ => return false,
                };
                differing.checked_shr(free_bits).unwrap_or(0) == 0
            })
    }
}

/// An address, and how many of its last bits may differ.
fn range(host: &str) -> Option<(IpAddr, u32)> {
    let Some((address, fixed_bits)) = host.split_once('/') else {
        return Some((host.parse::<IpAddr>().ok()?.to_canonical(), 0));
    };
    let address = address.parse().ok().filter(|it: &IpAddr| it.to_canonical() == *it)?;
    let all_bits: u32 = if address.is_ipv4() { 32 } else { 128 };
    Some((address, all_bits.checked_sub(fixed_bits.parse().ok()?)?))
}
