//! A thin client of the raw protocol. A call is one attempt, so that a test sees every error.
//!
//! Only `create_topic*`, `wait_*` and `read_all` wait. For a request that has no helper here, use
//! [`Client::connect`] or [`Client::leader_connection`].

mod admin;
mod evenkeel;
mod groups;
mod producer;
mod quorum;
mod records;

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_protocol::client::{ClientConfig, Connection};
use futures::future::select_ok;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{self, MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

pub use self::producer::{Generation, Producer};
pub use self::quorum::Quorum;
pub use self::records::{decode_batches, encode_batch, fetch_from, produce_to, record, values};
use crate::cluster::BrokerId;
use crate::wait::eventually;

/// Talks to a cluster, over a new connection for each call.
#[derive(Debug, Clone)]
pub struct Client {
    bootstrap: Vec<String>,
    config: ClientConfig,
}

/// What Metadata says of a partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partition {
    /// Its leader, if it has one.
    pub leader: Option<BrokerId>,
    /// Its leader epoch.
    pub leader_epoch: i32,
    /// Its replicas, in their order.
    pub replicas: Vec<BrokerId>,
    /// Its in-sync replicas, sorted.
    pub isr: Vec<BrokerId>,
}

impl Client {
    /// A client of the brokers at `HOST:PORT,...`. Given one address, it shows that broker's view.
    pub fn new(bootstrap: &str) -> Self {
        Self {
            bootstrap: bootstrap.split(',').map(Into::into).collect(),
            config: ClientConfig::default(),
        }
    }

    /// The same with TLS, a login or another timeout.
    pub fn with_config(self, config: ClientConfig) -> Self {
        Self { config, ..self }
    }

    /// Connects to whichever bootstrap broker answers first, so that a paused one delays nothing.
    pub async fn connect(&self) -> Result<Connection> {
        let attempts = self
            .bootstrap
            .iter()
            .map(|address| Box::pin(Connection::connect(address, &self.config)));
        Ok(select_ok(attempts).await?.0)
    }

    /// Connects to a broker that Metadata lists.
    pub async fn connect_to(&self, broker: BrokerId) -> Result<Connection> {
        let address = self
            .brokers()
            .await?
            .remove(&broker)
            .with_context(|| format!("broker {broker} is not listed"))?;
        Ok(Connection::connect(&address, &self.config).await?)
    }

    /// Connects to a partition's leader.
    pub async fn leader_connection(&self, topic: &str, partition: i32) -> Result<Connection> {
        self.connect_to(self.leader(topic, partition).await?).await
    }

    /// Metadata of these topics, or of all for `None`. It creates none.
    pub async fn metadata(&self, topics: Option<&[&str]>) -> Result<MetadataResponse> {
        let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(named).collect()))
            .with_allow_auto_topic_creation(false);
        Ok(self.connect().await?.send(&request).await?)
    }

    /// The address of each live broker.
    pub async fn brokers(&self) -> Result<BTreeMap<BrokerId, String>> {
        let brokers = self.metadata(Some(&[])).await?.brokers;
        Ok(brokers
            .iter()
            .map(|broker| (broker.node_id.0, format!("{}:{}", broker.host, broker.port)))
            .collect())
    }

    /// The broker that Metadata names as the controller.
    pub async fn controller(&self) -> Result<BrokerId> {
        Ok(self.metadata(Some(&[])).await?.controller_id.0)
    }

    /// A topic's partitions, by index.
    pub async fn partitions(&self, topic: &str) -> Result<Vec<Partition>> {
        let mut described =
            self.metadata(Some(&[topic])).await?.topics.pop().context("no topic in the answer")?;
        check(described.error_code, None).with_context(|| format!("describing {topic}"))?;
        described.partitions.sort_by_key(|partition| partition.partition_index);
        let ids =
            |brokers: &[messages::BrokerId]| brokers.iter().map(|id| id.0).collect::<Vec<_>>();
        let partitions = described.partitions.iter().map(|partition| {
            let mut isr = ids(&partition.isr_nodes);
            isr.sort_unstable();
            let leader = Some(partition.leader_id.0).filter(|&id| id >= 0);
            Partition {
                leader,
                leader_epoch: partition.leader_epoch,
                replicas: ids(&partition.replica_nodes),
                isr,
            }
        });
        Ok(partitions.collect())
    }

    /// One partition.
    pub async fn partition(&self, topic: &str, partition: i32) -> Result<Partition> {
        let partitions = self.partitions(topic).await?;
        partitions
            .get(partition as usize)
            .cloned()
            .with_context(|| format!("{topic} has no partition {partition}"))
    }

    /// A partition's leader; an error if it has none.
    pub async fn leader(&self, topic: &str, partition: i32) -> Result<BrokerId> {
        self.partition(topic, partition)
            .await?
            .leader
            .with_context(|| format!("{topic}-{partition} has no leader"))
    }

    /// Waits until a partition is as `accept` wants it.
    pub async fn wait_for(
        &self,
        topic: &str,
        partition: i32,
        what: &str,
        accept: impl Fn(&Partition) -> bool,
    ) -> Result<Partition> {
        eventually(what, async || {
            let found = self.partition(topic, partition).await?;
            ensure!(accept(&found), "{topic}-{partition} is {found:?}");
            Ok(found)
        })
        .await
    }

    /// Waits until every live broker says that each partition has a leader and all its replicas in sync.
    pub async fn wait_until_in_sync(&self, topic: &str) -> Result<Vec<Partition>> {
        eventually(&format!("all of {topic} is in sync"), async || {
            let partitions = self.partitions(topic).await?;
            for (index, partition) in partitions.iter().enumerate() {
                let in_sync =
                    partition.leader.is_some() && partition.isr.len() == partition.replicas.len();
                ensure!(in_sync, "partition {index} is {partition:?}");
            }
            self.ensure_all_see(topic, &partitions).await?;
            Ok(partitions)
        })
        .await
    }

    /// Waits until every live broker says the same of a topic. After [`Self::wait_for`] alone, the
    /// next call may ask a broker that is behind.
    pub async fn wait_until_agreed(&self, topic: &str) -> Result<()> {
        eventually(&format!("the brokers agree on {topic}"), async || {
            self.ensure_all_see(topic, &self.partitions(topic).await?).await
        })
        .await
    }

    async fn ensure_all_see(&self, topic: &str, partitions: &[Partition]) -> Result<()> {
        for (id, address) in self.brokers().await? {
            let view =
                Self::new(&address).with_config(self.config.clone()).partitions(topic).await?;
            ensure!(view == partitions, "broker {id} sees {view:?}, not {partitions:?}");
        }
        Ok(())
    }
}

/// A topic's name as requests hold it.
pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

/// A string as requests hold it.
pub fn text(value: &str) -> StrBytes {
    StrBytes::from_string(value.into())
}

/// Turns an answer's error code into an error that [`kafka_error`] recognises.
pub fn check(code: i16, message: Option<&StrBytes>) -> Result<()> {
    match (ResponseError::try_from_code(code), message) {
        (None, _) => Ok(()),
        (Some(error), None) => Err(anyhow!(error)),
        (Some(error), Some(message)) => Err(anyhow!(error).context(message.to_string())),
    }
}

/// The error that a broker answered with, if that is why a call failed.
pub fn kafka_error<T>(result: &Result<T>) -> Option<ResponseError> {
    result.as_ref().err()?.downcast_ref().copied()
}
