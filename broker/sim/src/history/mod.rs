//! What clients were told, and the promises that follow from it. A broken one is a panic.
//!
//! The checker knows only what a client could, and what is on the disks. It never looks into a broker.

mod disks;
mod groups;
mod ledger;
mod transactions;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use evenkeel_sim_disk::MemoryDisk;

pub use disks::{damage_a_batch, log_end};
pub use groups::Commits;
pub use ledger::{Cleanup, Ledger, Promise};
pub use transactions::{Fate, Transactions};

use crate::client::{Fetched, Record, TopicPartition};
use crate::network::HostId;
use crate::store::Bucket;

pub type SharedHistory = Rc<RefCell<History>>;

pub struct History {
    disks: Vec<MemoryDisk>,
    /// The object store, if the brokers have one.
    pub bucket: Option<Bucket>,
    /// Whether all disks were wiped, and the cluster has only what a backup had.
    pub is_restored: bool,
    pub ledgers: BTreeMap<TopicPartition, Ledger>,
    /// By group.
    pub commits: BTreeMap<String, Commits>,
    pub transactions: Transactions,
    /// How many disks have lost synced records since the cluster was last whole.
    pub lost_disks: usize,
    /// The furthest that any broker's clock has been from the true time.
    pub most_skew_ms: i64,
    values_made: u64,
}

impl History {
    pub fn new(disks: Vec<MemoryDisk>) -> Self {
        let (ledgers, commits, transactions, lost_disks, most_skew_ms, values_made) =
            Default::default();
        Self {
            disks,
            bucket: None,
            is_restored: false,
            ledgers,
            commits,
            transactions,
            lost_disks,
            most_skew_ms,
            values_made,
        }
    }

    /// A value that is no part of any other.
    pub fn new_value(&mut self) -> String {
        self.values_made += 1;
        format!("<{}>", self.values_made)
    }

    pub fn ledger(&mut self, partition: TopicPartition) -> &mut Ledger {
        self.ledgers.get_mut(&partition).expect("a partition has a ledger from when it is created")
    }

    /// A producer was told that `records`, stamped `timestamp_ms`, are committed from `offset` on.
    pub fn note_acknowledged(
        &mut self,
        partition: TopicPartition,
        offset: i64,
        records: &[Record],
        timestamp_ms: i64,
    ) {
        self.ledger(partition).acknowledge(offset, records, timestamp_ms);
        self.check_copies(&self.ledgers[&partition]);
    }

    pub fn note_fetch(&mut self, broker: HostId, partition: TopicPartition, fetched: &Fetched) {
        assert!(
            fetched.next_offset <= fetched.high_watermark || fetched.records.is_empty(),
            "broker {broker} served {partition} past its high watermark"
        );
        self.note_log_start(broker, partition, fetched.log_start.max(0));
        let ledger = self.ledger(partition);
        fetched.records.iter().for_each(|(offset, record)| ledger.commit(*offset, record));
    }

    pub fn note_log_start(&mut self, broker: HostId, partition: TopicPartition, start: i64) {
        let most_skew_ms = self.most_skew_ms;
        self.ledger(partition).check_not_early(broker, start, most_skew_ms);
    }

    /// Checks that a power cut of every broker, now, would lose no acknowledged record.
    pub fn check_disks(&self) {
        self.ledgers.values().for_each(|ledger| self.check_copies(ledger));
    }

    /// A log is a prefix of its leader's, so the last record stands for all.
    fn check_copies(&self, ledger: &Ledger) {
        let Some((offset, value)) = ledger.last_durable().filter(|_| !self.is_restored) else {
            return;
        };
        let partition = ledger.partition;
        let holds = |disk: &&MemoryDisk| disks::holds_durably(disk, partition, offset, value);
        let (found, due) = (
            self.disks.iter().filter(holds).count(),
            ledger.promise.durable_copies - self.lost_disks,
        );
        let is_uploaded = |bucket: &Bucket| {
            let has = |key: &String| {
                bucket.read(key).windows(value.len()).any(|it| it == value.as_bytes())
            };
            bucket.keys().iter().rev().any(has)
        };
        assert!(
            found >= due || self.bucket.as_ref().is_some_and(is_uploaded),
            "offset {offset} of {partition} was acknowledged, and {found} disks have it synced, not {due}"
        );
    }
}
