//! The transaction coordinators of this broker, and what they and partitions' leaders ask each other.

mod markers;
mod producer_ids;
mod rpc;
mod verification;

use std::sync::Arc;
use std::time::Duration;

use evenkeel_coordinator::transactions::{Config, Transactions, TxnError};
use evenkeel_coordinator::{Context, partition_for};
use evenkeel_metadata::{BrokerConfig, TRANSACTION_STATE_TOPIC};
use evenkeel_peer::Links;
use evenkeel_quorum::Control;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use verification::{TransactionClaim, TransactionalWrite};

use self::producer_ids::ProducerIds;
use crate::groups::GroupShards;
use crate::memory::LIMITS;
use crate::replicas::Replicas;
use crate::shards::{Shard, Shards};

/// Most markers are written sooner, and a client that is told to try again would take longer.
const ENDING_WAIT: Duration = Duration::from_millis(500);
/// Transactional ids share this many notifiers, so that one's end wakes few that wait for another.
const END_NOTIFIERS: usize = 256;

/// This broker's part in transactions (KIP-98): as their coordinator, and as a partition's leader.
pub struct TransactionCoordinator {
    /// One for each partition of `__transaction_state` that is led here.
    pub shards: Arc<Shards<Transactions>>,
    replicas: Arc<Replicas>,
    control: Control,
    /// Markers for `__consumer_offsets` go through these.
    groups: Arc<GroupShards>,
    producer_ids: ProducerIds,
    links: Links<rpc::TransactionRequest>,
    ended: Vec<Notify>,
    /// The backup for which no transaction may commit, and until when.
    hold: Mutex<Option<(u64, Instant)>>,
}

impl TransactionCoordinator {
    pub fn new(replicas: Arc<Replicas>, control: Control, groups: Arc<GroupShards>) -> Arc<Self> {
        let create = |broker: &BrokerConfig| Transactions::new(config(broker));
        Arc::new(Self {
            shards: Shards::new(TRANSACTION_STATE_TOPIC, replicas.clone(), create),
            links: Links::new(replicas.peers.clone()),
            replicas,
            control,
            groups,
            producer_ids: ProducerIds::default(),
            hold: Mutex::default(),
            ended: (0..END_NOTIFIERS).map(|_| Notify::new()).collect(),
        })
    }

    /// Keeps the shards in step with the metadata, and has their markers written.
    pub async fn run(self: Arc<Self>) {
        let deliver = async {
            loop {
                let (shard, ending) = self.shards.next_effect().await;
                tokio::spawn(self.clone().deliver_markers(shard, ending));
            }
        };
        tokio::select! {
            () = self.shards.clone().follow_metadata() => {}
            () = deliver => {}
        }
    }

    /// Has commits wait, as for the markers of an earlier transaction, while a backup notes its ends.
    pub fn hold_commits(&self, backup: u64, at_most: Duration) {
        *self.hold.lock() = Some((backup, Instant::now() + at_most));
    }

    /// Returns whether they were held until now.
    pub fn release_commits(&self, backup: u64) -> bool {
        let hold = self.hold.lock().take_if(|hold| hold.0 == backup);
        self.ended.iter().for_each(Notify::notify_waiters);
        hold.is_some_and(|(_, until)| Instant::now() < until)
    }

    /// Ask under the shard's lock.
    pub fn holds_commits(&self) -> bool {
        self.hold.lock().is_some_and(|(_, until)| Instant::now() < until)
    }

    /// Notified when a transaction of this id has ended.
    fn on_end(&self, id: &str) -> &Notify {
        &self.ended[partition_for(id, END_NOTIFIERS) as usize]
    }

    /// The coordinator of a transactional id, if it is on this broker.
    pub async fn shard_of(&self, id: &str) -> Result<Arc<Shard<Transactions>>, ResponseError> {
        if id.is_empty() {
            return Err(ResponseError::InvalidRequest);
        }
        self.shards.find(&self.control.state(), id).await
    }

    /// Runs a request about a transactional id, again if it needs a new producer id or must wait for
    /// the last transaction's markers. It also gives the coordinator's epoch.
    pub async fn coordinate<R>(
        &self,
        id: &str,
        request: impl Fn(&mut Transactions, Context<'_>, Option<i64>) -> Result<R, TxnError>,
    ) -> Result<(R, i32), ResponseError> {
        let shard = self.shard_of(id).await?;
        let deadline = Instant::now() + ENDING_WAIT;
        let mut fresh_id = None;
        loop {
            let ended = self.on_end(id).notified();
            match shard.write(|machine, cx| request(machine, cx, fresh_id)).await? {
                Ok(answer) => return Ok((answer, shard.epoch())),
                Err(TxnError::Refused(error)) => return Err(error),
                Err(TxnError::MarkersPending) => {
                    let waited = timeout_at(deadline, ended).await;
                    waited.map_err(|_| ResponseError::ConcurrentTransactions)?;
                }
                Err(TxnError::NeedsProducerId) => fresh_id = Some(self.new_producer_id().await?),
            }
        }
    }

    /// A producer id that has never been used.
    pub async fn new_producer_id(&self) -> Result<i64, ResponseError> {
        let id = self.producer_ids.next(self.replicas.me, &self.control).await;
        id.ok_or(ResponseError::CoordinatorLoadInProgress)
    }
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
