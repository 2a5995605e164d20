//! What a cluster can do. Services that speak Kafka's protocol leave out parts of it.

use std::{borrow::Cow, collections::BTreeSet};

use derive_more::Display;

use crate::Desired;

/// What one cluster is, and what it can't do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// What runs it, if its answers give that away.
    pub service: Option<Service>,
    /// Empty for Evenkeel's brokers, and for Apache Kafka since 3.3.
    pub lacks: BTreeSet<Capability>,
}

/// A service with habits of its own. Displays as its name.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum Service {
    #[display("Amazon MSK")]
    Msk,
    Redpanda,
    Strimzi,
}

/// One thing that plans make use of. Displays as its name.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord)]
pub enum Capability {
    Moves,
    Elections,
    Throttles,
    Sizes,
    DiskSpace,
    Isr,
    TopicConfigs,
}

impl Capabilities {
    /// Whether the cluster can do it.
    pub fn has(&self, capability: Capability) -> bool {
        !self.lacks.contains(&capability)
    }

    /// Redpanda's allocator lists replicas in an order of its own, which means nothing. Both what
    /// is observed and what is wanted are then sorted.
    pub fn keeps_replica_order(&self) -> bool {
        self.service != Some(Service::Redpanda)
    }

    /// Each capability, with what follows if the cluster lacks it.
    pub fn all(&self) -> impl Iterator<Item = (Capability, Option<&'static str>)> {
        use Capability::*;
        let all = [Moves, Elections, Throttles, Sizes, DiskSpace, Isr, TopicConfigs];
        all.into_iter().map(|it| (it, (!self.has(it)).then(|| it.consequence())))
    }
}

impl Desired {
    /// What is left of it on a cluster that can do only so much.
    pub(crate) fn within(&self, capabilities: &Capabilities) -> Cow<'_, Self> {
        let mut desired = Cow::Borrowed(self);
        if self.paces && !capabilities.has(Capability::Throttles) {
            let desired = desired.to_mut();
            (desired.throttle, desired.paces, desired.max_per_broker) = (None, false, 1);
        }
        if !capabilities.keeps_replica_order() {
            let placements = desired.to_mut().plans.iter_mut().flat_map(|it| &mut it.placements);
            placements.for_each(|(_, replicas)| replicas.sort_unstable());
        }
        desired
    }
}

impl Capability {
    /// What follows if a cluster lacks it.
    pub fn consequence(self) -> &'static str {
        match self {
            Self::Moves => {
                "the cluster lets no client move replicas, so plans can only manage topics"
            }
            Self::Elections => "the cluster chooses leaders itself, so plans don't wait for them",
            Self::Throttles => {
                "the cluster takes no throttle for a broker, so auto moves one partition of each \
                 broker at a time, and a fixed rate is refused"
            }
            Self::Sizes => {
                "the cluster describes no log directories, so balancing goes by counts, and disks \
                 are not checked"
            }
            Self::DiskSpace => "the brokers don't report their free space, so it is not checked",
            Self::Isr => {
                "the cluster calls every replica in sync, so a follower that lags is not seen"
            }
            Self::TopicConfigs => {
                "Strimzi's Topic Operator resets the configs of each KafkaTopic every two minutes, \
                 so set those there; throttles that it removes are put back"
            }
        }
    }
}
