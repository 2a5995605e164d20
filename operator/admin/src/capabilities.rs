//! Finds out what a cluster can do, from what it offers and from the marks that services leave.

use evenkeel_planner::{Capabilities, Capability, Service};
use kafka_protocol::messages::{ApiKey, MetadataResponse};

use crate::{Admin, msk::region_in, round::Settings};

pub(crate) const INTER_BROKER_LISTENER: &str = "inter.broker.listener.name";
const STRIMZIS_LISTENER: &str = "REPLICATION-9091";

/// What MSK's Express brokers need before they take a move.
pub(crate) const MSK_ADVICE: &str = "on Express brokers, pause MSK's intelligent rebalancing first";

impl Admin {
    /// All that is known before any broker has described its log directories.
    pub(crate) fn capabilities(
        &self,
        overview: &MetadataResponse,
        settings: &[&Settings],
    ) -> Capabilities {
        let is_strimzis = |settings: &&Settings| {
            settings
                .get(INTER_BROKER_LISTENER)
                .is_some_and(|it| it.value.as_deref() == Some(STRIMZIS_LISTENER))
        };
        let service = if overview.cluster_id.as_ref().is_some_and(|id| id.starts_with("redpanda."))
        {
            Some(Service::Redpanda)
        } else if settings.iter().any(is_strimzis) {
            Some(Service::Strimzi)
        } else {
            self.is_msk().then_some(Service::Msk)
        };
        let is_redpanda = service == Some(Service::Redpanda);
        let lacks = |key| !self.pool.offers(key);
        let hides_brokers = !settings.is_empty() && settings.iter().all(|it| it.is_empty());
        let lacking = [
            (
                Capability::Moves,
                lacks(ApiKey::AlterPartitionReassignments)
                    || lacks(ApiKey::ListPartitionReassignments),
            ),
            (Capability::Elections, lacks(ApiKey::ElectLeaders)),
            (
                Capability::Throttles,
                is_redpanda || hides_brokers || lacks(ApiKey::IncrementalAlterConfigs),
            ),
            (Capability::Isr, is_redpanda),
            (Capability::TopicConfigs, service == Some(Service::Strimzi)),
        ];
        Capabilities {
            service,
            lacks: lacking.into_iter().filter(|it| it.1).map(|it| it.0).collect(),
        }
    }

    pub(crate) fn is_msk(&self) -> bool {
        self.pool
            .nodes()
            .iter()
            .any(|it| it.address.contains(".amazonaws.com") && region_in(&it.address).is_some())
    }

    /// Every read of a topic's settings is then a read of ZooKeeper's.
    pub(crate) fn is_on_zookeeper(&self) -> bool {
        !self.pool.offers(ApiKey::DescribeQuorum)
    }
}
