//! A `read_committed` consumer of every partition: a commit is whole, and an abort is never read.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_log::batch::{Record, batches};
use evenkeel_metadata::PartitionId;
use evenkeel_replication::{Consumed, Isolation};

use crate::process::{Fallible, Process};
use crate::world::World;

/// Small, so that reads begin and end inside transactions.
const READ_BYTES: usize = 300;

#[derive(Default)]
pub(crate) struct Atomicity {
    /// By number.
    transactions: Vec<Transaction>,
    positions: BTreeMap<PartitionId, i64>,
}

struct Transaction {
    records: usize,
    fate: Fate,
    read: BTreeSet<u32>,
}

/// What its producer knows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    /// It is open, aborted or abandoned.
    Uncommitted,
    /// Its commit was asked for, and never confirmed.
    Unknown,
    Committed,
}

impl Atomicity {
    pub fn begin(&mut self, records: usize) -> u32 {
        let read = BTreeSet::new();
        self.transactions.push(Transaction { records, fate: Fate::Uncommitted, read });
        self.transactions.len() as u32 - 1
    }

    pub fn note_committing(&mut self, transaction: u32) {
        self.transactions[transaction as usize].fate = Fate::Unknown;
    }

    pub fn note_committed(&mut self, transaction: u32) {
        self.transactions[transaction as usize].fate = Fate::Committed;
    }

    /// Reads on from a broker's replicas, whether they lead or follow.
    pub fn read_from(&mut self, process: &mut Process) -> Fallible {
        if self.transactions.is_empty() {
            return Ok(());
        }
        for (&id, held) in &mut process.replicas {
            let mut position = self.positions.get(&id).copied().unwrap_or(0);
            while position < held.replica.readable_end(Isolation::Committed) {
                let fetched =
                    held.replica.consume(position, Isolation::Committed, READ_BYTES, true);
                position = self.read(fetched?)?;
            }
            self.positions.insert(id, position);
        }
        Ok(())
    }

    /// Filters one fetch as Kafka's clients do, and gives the next offset.
    fn read(&mut self, Consumed { records, aborted }: Consumed) -> Fallible<i64> {
        let slice = records.ok_or("a log has a hole")?;
        let (mut aborted, mut skipped) = (aborted.iter().peekable(), BTreeSet::new());
        for batch in batches(&slice.to_vec()?) {
            let batch = batch?;
            let header = batch.header;
            while let Some(begun) = aborted.next_if(|it| it.first_offset <= header.last_offset()) {
                skipped.insert(begun.producer_id);
            }
            if let Some(marker) = batch.marker() {
                if !marker.commit {
                    skipped.remove(&marker.producer_id);
                }
            } else if header.is_transactional() && !skipped.contains(&header.producer_id()) {
                let mut records = batch.records()?;
                while let Some(record) = records.next_record()? {
                    self.check_read(&record)?;
                }
            }
        }
        Ok(slice.next_offset)
    }

    fn check_read(&mut self, record: &Record<'_>) -> Fallible {
        let number =
            |bytes: Option<&[u8]>| bytes.unwrap_or_default().try_into().map(u32::from_be_bytes);
        let (which, nth) = (number(record.key)?, number(record.value)?);
        let transaction = &mut self.transactions[which as usize];
        if transaction.fate == Fate::Uncommitted {
            return Err(format!("transaction {which} was read, though nobody committed it").into());
        }
        if !transaction.read.insert(nth) {
            return Err(format!("record {nth} of transaction {which} was read twice").into());
        }
        Ok(())
    }

    /// Whether the consumer has got this far, or has nothing to look for.
    pub fn has_reached(&self, id: PartitionId, offset: i64) -> bool {
        self.transactions.is_empty() || self.positions.get(&id).copied().unwrap_or(0) >= offset
    }

    /// Once everything has been read, each transaction must be there whole or not at all.
    pub fn check_whole(&self) -> Fallible {
        for (which, Transaction { records, fate, read }) in self.transactions.iter().enumerate() {
            if read.len() != *records && (*fate == Fate::Committed || !read.is_empty()) {
                let read = read.len();
                return Err(
                    format!("transaction {which} is torn: {read} of {records} were read").into()
                );
            }
        }
        Ok(())
    }
}

impl World {
    /// How many transactions were begun, and how many their producers were told are committed.
    pub fn transactions(&self) -> (u64, u64) {
        let all = &self.atomicity.transactions;
        (all.len() as u64, all.iter().filter(|it| it.fate == Fate::Committed).count() as u64)
    }

    /// How many records of each transaction a `read_committed` consumer has been given.
    pub fn records_read(&self) -> Vec<usize> {
        self.atomicity.transactions.iter().map(|it| it.read.len()).collect()
    }
}
