//! The transactional ids of one partition of `__transaction_state` (KIP-98).
//!
//! A transaction ends in two steps. Its outcome is recorded, which emits
//! [`PendingMarkers`]. Once every partition has its marker, [`Transactions::ended`] lets the next
//! transaction begin.

mod admin;
mod requests;
#[cfg(test)]
mod tests;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use derive_more::From;
use kafka_protocol::ResponseError;

pub use admin::Filter;

use crate::{Context, KeyValue, Machine, Malformed, Outbox, Producer};
use transaction::{State, Transaction};

/// Serials start at the monotonic clock shifted by this, so that they go on rising when a broker
/// loads a partition again.
const SERIAL_BITS_PER_MS: u32 = 20;
/// An id counts once more against [`Config::max_ids`] for each this many of its bytes.
const LONG_ID_BYTES: usize = 256;

/// The broker's settings for transactions.
#[derive(Clone, Debug)]
pub struct Config {
    /// `transaction.max.timeout.ms`.
    pub max_timeout_ms: i32,
    /// `max.transactional.ids.per.partition`.
    pub max_ids: usize,
    /// `transactional.id.expiration.ms`.
    pub id_expiration_ms: i64,
    /// `transaction.remove.expired.transaction.cleanup.interval.ms`.
    pub expiry_check_interval_ms: u64,
}

/// The generation of Kafka's protocol that a request belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The client adds each partition itself, and keeps its epoch from one transaction to the next.
    V1,
    /// KIP-890: a write adds its partition, and every transaction has an epoch of its own.
    V2,
}

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, From)]
pub enum TxnError {
    /// The client is to be told this.
    #[from]
    Refused(ResponseError),
    /// The last transaction's markers are being written. Ask again once it has ended.
    MarkersPending,
    /// Ask again, with a producer id that has never been used.
    NeedsProducerId,
}

/// The markers that a decided transaction needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingMarkers {
    pub transactional_id: String,
    /// Higher than that of any earlier markers from this process, so that a leader can tell a late
    /// copy of a marker from the next one.
    pub serial: u64,
    pub producer: Producer,
    pub commit: bool,
    pub partitions: Vec<(String, i32)>,
}

/// The transactional ids of one partition.
pub struct Transactions {
    config: Config,
    by_id: BTreeMap<String, Transaction>,
    /// What `by_id` counts as against [`Config::max_ids`].
    counted_ids: usize,
    /// Each open transaction's `deadline_ms`.
    deadlines: BTreeSet<(u64, String)>,
    next_expiry_ms: u64,
    last_serial: u64,
    outbox: Outbox<Infallible, PendingMarkers>,
}

impl Transactions {
    pub fn new(config: Config) -> Self {
        let (by_id, deadlines, outbox) = Default::default();
        Self { config, by_id, counted_ids: 0, deadlines, next_expiry_ms: 0, last_serial: 0, outbox }
    }

    /// How many ids it holds, as [`Config::max_ids`] counts them.
    pub fn counted_ids(&self) -> usize {
        self.counted_ids
    }

    /// Whether a transaction has committed, and some partition may yet lack its marker.
    pub fn is_committing(&self) -> bool {
        self.by_id.values().any(|it| it.state == State::Prepared { commit: true })
    }

    /// Whether these markers are still wanted.
    pub fn awaits(&self, markers: &PendingMarkers) -> bool {
        self.by_id
            .get(&markers.transactional_id)
            .is_some_and(|it| it.markers_serial == Some(markers.serial))
    }

    /// Takes note that each of these partitions has committed its marker, or is gone.
    pub fn ended(&mut self, cx: Context<'_>, markers: &PendingMarkers) {
        if self.awaits(markers) {
            self.change(cx, &markers.transactional_id, Transaction::complete);
        }
    }

    /// Changes an id that exists, records it, and gives the identity that its client should use.
    fn change(
        &mut self,
        cx: Context<'_>,
        id: &str,
        work: impl FnOnce(&mut Transaction),
    ) -> Producer {
        let transaction = self.by_id.get_mut(id).expect("the caller has looked it up");
        let before = transaction.state;
        work(transaction);
        assert!(before.may_become(transaction.state), "{before:?} became {:?}", transaction.state);
        transaction.updated_at_ms = cx.unix_ms;
        let current = transaction.current();
        let value = Some(transaction.encode());
        self.outbox.write(vec![KeyValue { key: transaction::key(id), value }]);
        self.schedule(cx, id);
        current
    }

    /// Schedules or cancels an id's timeout, and asks for its markers if they are due.
    fn schedule(&mut self, cx: Context<'_>, id: &str) {
        let Some(transaction) = self.by_id.get_mut(id) else { return };
        if transaction.state != State::Ongoing {
            if let Some(deadline_ms) = transaction.deadline_ms.take() {
                self.deadlines.remove(&(deadline_ms, id.to_owned()));
            }
        } else if transaction.deadline_ms.is_none() {
            let deadline_ms = cx.monotonic_ms + transaction.time_left_ms(cx.unix_ms);
            transaction.deadline_ms = Some(deadline_ms);
            self.deadlines.insert((deadline_ms, id.to_owned()));
        }
        if let State::Prepared { commit } = transaction.state {
            self.last_serial += 1;
            transaction.markers_serial = Some(self.last_serial);
            self.outbox.effects.push(PendingMarkers {
                transactional_id: id.to_owned(),
                serial: self.last_serial,
                producer: transaction.producer,
                commit,
                partitions: transaction.partitions().map(|(t, i)| (t.to_owned(), i)).collect(),
            });
        }
    }

    fn expire_ids(&mut self, cx: Context<'_>) {
        self.next_expiry_ms = cx.monotonic_ms + self.config.expiry_check_interval_ms;
        let oldest_ms = cx.unix_ms.saturating_sub(self.config.id_expiration_ms);
        let expired = self.by_id.extract_if(.., |_, transaction| {
            matches!(transaction.state, State::Empty | State::Complete { .. })
                && transaction.updated_at_ms <= oldest_ms
        });
        for (id, _) in expired {
            self.outbox.write(vec![KeyValue { key: transaction::key(&id), value: None }]);
        }
        self.counted_ids = self.by_id.keys().map(|id| count_of(id)).sum();
    }
}

fn count_of(id: &str) -> usize {
    1 + id.len() / LONG_ID_BYTES
}

impl Machine for Transactions {
    type Reply = Infallible;
    type Effect = PendingMarkers;

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let Some(id) = transaction::decode_key(key)? else { return Ok(()) };
        match value {
            Some(value) => drop(self.by_id.insert(id, Transaction::decode(value)?)),
            None => drop(self.by_id.remove(&id)),
        }
        Ok(())
    }

    fn start(&mut self, cx: Context<'_>) {
        self.last_serial = cx.monotonic_ms << SERIAL_BITS_PER_MS;
        self.expire_ids(cx);
        for id in self.by_id.keys().cloned().collect::<Vec<_>>() {
            self.schedule(cx, &id);
        }
    }

    fn handle_metadata(&mut self, _: Context<'_>) {}

    fn handle_timeouts(&mut self, cx: Context<'_>) {
        let due = self.deadlines.iter().take_while(|(due_ms, _)| *due_ms <= cx.monotonic_ms);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.change(cx, &id, |it| it.abort_and_fence(Some(it.producer)));
        }
        if self.next_expiry_ms <= cx.monotonic_ms {
            self.expire_ids(cx);
        }
    }

    fn next_timeout_ms(&self) -> Option<u64> {
        let first_ms = self.deadlines.first().map_or(u64::MAX, |(due_ms, _)| *due_ms);
        (!self.by_id.is_empty()).then_some(first_ms.min(self.next_expiry_ms))
    }

    fn outbox(&mut self) -> &mut Outbox<Infallible, PendingMarkers> {
        &mut self.outbox
    }
}
