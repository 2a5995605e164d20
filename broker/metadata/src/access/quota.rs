//! Byte-rate quotas, and which of them applies to a client.

use serde::{Deserialize, Serialize};

use super::Access;

/// What a quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Traffic {
    Produce,
    Fetch,
}

impl Traffic {
    pub const ALL: [Self; 2] = [Self::Produce, Self::Fetch];

    /// The quota's name in `kafka-configs`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
        }
    }
}

/// The user, or the client id, that a quota is set for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Party {
    /// The quota does not tell them apart, so they share it.
    #[default]
    Unstated,
    /// Each that has no quota of its own gets this much.
    Default,
    Named(String),
}

/// Whom a quota is set for.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QuotaEntity {
    pub user: Party,
    pub client_id: Party,
}

/// Sets an entity's rates, in bytes a second, or with none, removes them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    pub rates: Vec<(Traffic, Option<u64>)>,
}

/// The quota that applies to a client. Clients with equal ones share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota<'a> {
    pub traffic: Traffic,
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
    pub bytes_per_second: u64,
}

impl Access {
    /// Every quota that is set, by entity.
    pub fn quotas(&self) -> impl Iterator<Item = (&QuotaEntity, Traffic, u64)> {
        self.quotas.iter().map(|((entity, traffic), rate)| (entity, *traffic, *rate))
    }

    pub fn has_quotas(&self) -> bool {
        !self.quotas.is_empty()
    }

    /// The most specific quota wins, and the user counts for more than the client id.
    pub fn quota_for<'a>(
        &self,
        user: &'a str,
        client_id: &'a str,
        traffic: Traffic,
    ) -> Option<Quota<'a>> {
        let choices = |name: &str| [Party::Named(name.to_owned()), Party::Default, Party::Unstated];
        let mut entities = choices(user).into_iter().flat_map(|user| {
            choices(client_id).map(|client_id| QuotaEntity { user: user.clone(), client_id })
        });
        entities.find_map(|entity| {
            Some(Quota {
                traffic,
                user: (entity.user != Party::Unstated).then_some(user),
                client_id: (entity.client_id != Party::Unstated).then_some(client_id),
                bytes_per_second: self.rate(entity, traffic)?,
            })
        })
    }

    pub(crate) fn rate(&self, entity: QuotaEntity, traffic: Traffic) -> Option<u64> {
        self.quotas.get(&(entity, traffic)).copied()
    }

    pub(crate) fn quota_count(&self) -> usize {
        self.quotas.len()
    }
}
