//! A Kafka client. It sends each request once, so that a workload decides what is retried.

mod admin;
mod records;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use evenkeel_protocol::client::{ClientConfig, Connection};
use kafka_protocol::messages::{FindCoordinatorRequest, MetadataRequest, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};
use tokio::time::sleep;

pub use records::{Fetched, Record, batch, produce_request};

use crate::history::SharedHistory;
use crate::network::{CLIENT_PORT, HostId, address};

/// A partition, by its topic's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicPartition(pub &'static str, pub i32);

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

/// A partition as one broker's metadata shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub leader: Option<HostId>,
    pub leader_epoch: i32,
    pub replicas: Vec<HostId>,
    /// In ascending order.
    pub isr: Vec<HostId>,
}

/// One broker's metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub live_brokers: Vec<HostId>,
    pub partitions: BTreeMap<(String, i32), Placement>,
}

impl View {
    pub fn of(&self, partition: TopicPartition) -> Option<&Placement> {
        self.partitions.get(&(partition.0.to_owned(), partition.1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Coordinator {
    Group = 0,
    Transaction = 1,
}

pub struct Client {
    pub history: SharedHistory,
    /// Whom it asks for metadata.
    pub brokers: Range<HostId>,
    /// For connecting, and for each request. Past it the connection is closed, though the request
    /// may yet arrive.
    pub timeout: Duration,
    connections: BTreeMap<HostId, Connection>,
    view: View,
    /// As stock clients do, it never goes back to the leader of an earlier epoch (KIP-320).
    leader_epochs: BTreeMap<TopicPartition, i32>,
    coordinators: BTreeMap<Coordinator, HostId>,
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn topic(name: &str) -> TopicName {
    TopicName(text(name))
}

/// Sleeps for a random time within `ms`.
pub async fn rest(ms: Range<u64>) {
    sleep(Duration::from_millis(rand::random_range(ms))).await;
}

impl Client {
    pub fn new(brokers: Range<HostId>, history: SharedHistory) -> Self {
        let (connections, view, leader_epochs, coordinators) = Default::default();
        Self {
            history,
            brokers,
            timeout: Duration::from_secs(2),
            connections,
            view,
            leader_epochs,
            coordinators,
        }
    }

    /// `None` if no response came.
    pub async fn send<R: Request>(
        &mut self,
        broker: HostId,
        version: i16,
        request: &R,
    ) -> Option<R::Response> {
        let mut connection = match self.connections.remove(&broker) {
            Some(connection) => connection,
            None => {
                let config = ClientConfig { timeout: self.timeout, ..ClientConfig::default() };
                Connection::connect_raw(&address(broker, CLIENT_PORT).to_string(), &config)
                    .await
                    .ok()?
            }
        };
        let response = connection.send_at(version, request).await.ok()?;
        self.connections.insert(broker, connection);
        Some(response)
    }

    pub fn any_broker(&self) -> HostId {
        rand::random_range(self.brokers.clone())
    }

    pub async fn view_of(&mut self, broker: HostId) -> Option<View> {
        let response = self.send(broker, 12, &MetadataRequest::default().with_topics(None)).await?;
        let mut view = View::default();
        view.live_brokers.extend(response.brokers.iter().map(|broker| broker.node_id.0));
        for topic in response.topics {
            for it in topic.partitions {
                let mut isr = Vec::from_iter(it.isr_nodes.iter().map(|id| id.0));
                isr.sort_unstable();
                let placement = Placement {
                    leader: Some(it.leader_id.0).filter(|&id| id >= 0),
                    leader_epoch: it.leader_epoch,
                    replicas: it.replica_nodes.iter().map(|id| id.0).collect(),
                    isr,
                };
                view.partitions
                    .insert((topic.name.as_deref()?.to_string(), it.partition_index), placement);
            }
        }
        Some(view)
    }

    /// A partition that has a leader, as it was last seen. That may be long out of date.
    pub async fn placement(&mut self, partition: TopicPartition) -> (HostId, Placement) {
        loop {
            let newest = self.leader_epochs.entry(partition).or_default();
            if let Some(placement @ Placement { leader: Some(leader), .. }) =
                self.view.of(partition)
                && placement.leader_epoch >= *newest
            {
                *newest = placement.leader_epoch;
                return (*leader, placement.clone());
            }
            rest(5..50).await;
            self.view = self.view_of(self.any_broker()).await.unwrap_or_default();
        }
    }

    /// Forgets where leaders and coordinators are, after one has refused or not answered.
    pub fn forget(&mut self) {
        self.view = View::default();
        self.coordinators.clear();
    }

    /// Sends to the coordinator of `key`. A client has one key of each kind.
    pub async fn send_to_coordinator<R: Request>(
        &mut self,
        (kind, key): (Coordinator, &str),
        version: i16,
        request: &R,
    ) -> Option<R::Response> {
        while !self.coordinators.contains_key(&kind) {
            rest(5..50).await;
            let find =
                FindCoordinatorRequest::default().with_key(text(key)).with_key_type(kind as i8);
            let found =
                self.send(self.any_broker(), 3, &find).await.filter(|it| it.error_code == 0);
            self.coordinators.extend(found.map(|it| (kind, it.node_id.0)));
        }
        self.send(self.coordinators[&kind], version, request).await
    }
}
