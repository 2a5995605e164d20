//! Observes a Kafka cluster into a snapshot, and carries out steps on it.
//!
//! It uses only requests that Apache Kafka 2.4 and later answer, so the same code drives Evenkeel's
//! brokers and an attached cluster. Every call is bounded in time. The only clock is tokio's and no
//! thread is started, so the simulation can run [`PlanLoop`] in virtual time.

mod access;
mod apply;
mod brokers;
mod capabilities;
mod client_properties;
mod configs;
mod delays;
mod error;
mod features;
mod groups;
mod hidden;
mod key_store;
mod log_dirs;
mod losses;
pub mod msk;
mod observe;
mod offsets;
mod plan_loop;
mod pool;
mod quotas;
mod remote;
mod round;
mod topic_settings;
mod view;

use std::{collections::BTreeMap, sync::Arc};

use evenkeel_planner::BrokerId;
use evenkeel_protocol::client::{self, ClientConfig, Connection};
use futures::future::BoxFuture;
use parking_lot::Mutex;

pub use self::{
    access::{Grant, Operation, Resource},
    client_properties::{ClientPropertiesError, Surroundings, read_client_properties},
    configs::{ConfigEntry, ConfigSource},
    error::Error,
    features::FormatLevels,
    groups::{Group, GroupMember},
    plan_loop::{PassError, PlanLoop, RecordStore},
    quotas::UserQuotas,
};
use self::{hidden::Denials, offsets::Sampler, pool::Pool, topic_settings::Rota};

/// Has Java's client give up on a silent broker in 10 s, not 30. By then its partitions have new
/// leaders, also if its disk hangs, so a shorter wait would only repeat slow writes.
pub const JAVA_FAILOVER_SETTING: &str = "request.timeout.ms=10000";
/// The same for librdkafka, which would wait for a minute.
pub const LIBRDKAFKA_FAILOVER_SETTING: &str = "socket.timeout.ms=10000";

/// Opens connections. A [`ClientConfig`] dials addresses as they are; others may map them.
pub trait Dial: Send + Sync {
    /// Connects and logs in to a broker at its advertised address, or to a bootstrap address.
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Connection, client::Error>>;
}

impl Dial for ClientConfig {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Connection, client::Error>> {
        Box::pin(Connection::connect(address, self))
    }
}

/// One cluster's admin client. Keep it: it holds connections, and the history behind write rates.
pub struct Admin {
    pool: Pool,
    sampler: Mutex<Sampler>,
    denials: Mutex<Denials>,
    rota: Mutex<Rota>,
    nodes: Mutex<BTreeMap<BrokerId, String>>,
    weights: Mutex<BTreeMap<BrokerId, u64>>,
}

impl Admin {
    /// Connects only when first used. `bootstrap` holds `host:port` addresses.
    pub fn new(bootstrap: Vec<String>, dial: Arc<dyn Dial>) -> Self {
        let (sampler, denials, rota, nodes, weights) = Default::default();
        Self { pool: Pool::new(bootstrap, dial), sampler, denials, rota, nodes, weights }
    }

    /// Has later observations put brokers on these nodes, whatever their `broker.node` says. A
    /// dead broker can't say, nor can one whose format level lacks that setting.
    pub fn locate(&self, nodes: BTreeMap<BrokerId, String>) {
        *self.nodes.lock() = nodes;
    }

    /// Has later observations give brokers these weights.
    pub fn weigh(&self, weights: BTreeMap<BrokerId, u64>) {
        *self.weights.lock() = weights;
    }
}
