//! The transaction coordinators of this broker, and what they and partitions' leaders ask each other.

mod enrolment;
mod markers;
mod peer;

use std::sync::Arc;
use std::time::Duration;

use evenkeel_coordinator::transactions::{Config, Setback, Transactions};
use evenkeel_coordinator::{Context, partition_for};
use evenkeel_metadata::{BrokerConfig, TRANSACTION_STATE_TOPIC};
use kafka_protocol::ResponseError;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use enrolment::{Claim, Write, passes};
pub use markers::write_here;
pub use peer::serve;

use crate::broker::Broker;
use crate::control::Control;
use crate::memory::LIMITS;
use crate::raft::peers::Links;
use crate::replicas::Replicas;
use crate::shards::{Shard, Shards};

/// Most markers are written sooner, and a client that is told to try again would take longer.
const ENDING_WAIT: Duration = Duration::from_millis(500);
/// Transactional ids share these, so that one's end wakes few that wait for another.
const BELLS: usize = 256;

/// One for each partition of `__transaction_state` that is led here.
pub struct Coordinators {
    pub shards: Shards<Transactions>,
    links: Links<peer::Question>,
    ended: Vec<Notify>,
}

impl Coordinators {
    pub fn new(replicas: Arc<Replicas>, control: &Control) -> Self {
        let create = |broker: &BrokerConfig| Transactions::new(config(broker));
        Self {
            shards: Shards::new(TRANSACTION_STATE_TOPIC, replicas, create),
            links: Links::new(control.peers()),
            ended: (0..BELLS).map(|_| Notify::new()).collect(),
        }
    }

    /// Rings when a transaction of this id has ended.
    fn bell(&self, id: &str) -> &Notify {
        &self.ended[partition_for(id, BELLS) as usize]
    }
}

/// Keeps the coordinators in step with the metadata, and has their markers written.
pub async fn run(broker: Arc<Broker>) {
    let shards = &broker.transactions.shards;
    let deliver = async {
        loop {
            let (shard, ending) = shards.next_errand().await;
            tokio::spawn(markers::deliver(broker.clone(), shard, ending));
        }
    };
    tokio::select! {
        () = shards.follow_metadata() => {}
        () = deliver => {}
    }
}

/// The coordinator of a transactional id, if it is on this broker.
pub async fn shard_of(
    broker: &Broker,
    id: &str,
) -> Result<Arc<Shard<Transactions>>, ResponseError> {
    if id.is_empty() {
        return Err(ResponseError::InvalidRequest);
    }
    broker.transactions.shards.find(&broker.control.state(), id).await
}

/// Runs a request about a transactional id, again if it needs a new producer id or must wait for
/// the last transaction's markers. It also gives the coordinator's epoch.
pub async fn coordinate<R>(
    broker: &Broker,
    id: &str,
    request: impl Fn(&mut Transactions, Context<'_>, Option<i64>) -> Result<R, Setback>,
) -> Result<(R, i32), ResponseError> {
    let shard = shard_of(broker, id).await?;
    let deadline = Instant::now() + ENDING_WAIT;
    let mut fresh_id = None;
    loop {
        let ended = broker.transactions.bell(id).notified();
        match shard.write(|machine, cx| request(machine, cx, fresh_id)).await? {
            Ok(answer) => return Ok((answer, shard.reign())),
            Err(Setback::Refused(error)) => return Err(error),
            Err(Setback::Ending) => {
                let waited = timeout_at(deadline, ended).await;
                waited.map_err(|_| ResponseError::ConcurrentTransactions)?;
            }
            Err(Setback::NeedsProducerId) => fresh_id = Some(new_producer_id(broker).await?),
        }
    }
}

/// A producer id that has never been used.
pub async fn new_producer_id(broker: &Broker) -> Result<i64, ResponseError> {
    let id = broker.producer_ids.next(broker.settings.node_id, &broker.control).await;
    id.ok_or(ResponseError::CoordinatorLoadInProgress)
}

/// The most transactional ids in one partition.
pub fn max_ids(broker: &BrokerConfig) -> usize {
    let fitting = LIMITS.transactional_ids() / broker.transaction_topic.partitions;
    broker.max_transactional_ids_per_partition.min(fitting.max(1))
}

fn config(broker: &BrokerConfig) -> Config {
    Config {
        max_timeout_ms: broker.transaction_max_timeout_ms,
        max_ids: max_ids(broker),
        id_expiration_ms: broker.transactional_id_expiration.as_millis() as i64,
        expiry_check_interval_ms: broker.transactional_id_check_interval.as_millis() as u64,
    }
}
