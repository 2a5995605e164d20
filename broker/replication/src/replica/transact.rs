//! Transactions' writes and markers, on the leader.
//!
//! A write that opened a transaction after its marker would hold the stable offset for good. So a
//! first write takes a [`Pass`], has it confirmed by the coordinator, and is appended only if no
//! marker has come since the pass was taken.

use std::collections::BTreeMap;

use evenkeel_log::{AppendError, Appended, CheckedBatch, Log, Marker};
use kafka_protocol::ResponseError;

use super::{Acks, Now, Replica, Role, Ticket, WriteError};

/// Anyone can name a producer, so this bounds what they make a leader remember.
const MAX_FIRST_SEQUENCES: usize = 1024;

/// What a leader knew of a producer before it asked the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    producer_id: i64,
    producer_epoch: i16,
    reign: i32,
    last_marker_offset: Option<i64>,
    last_coordinator_epoch: i32,
    confirmed: bool,
}

impl Pass {
    /// Whether a marker is certain to follow: the coordinator said so, or the transaction is open here.
    pub fn is_confirmed(&self) -> bool {
        self.confirmed
    }

    /// Takes a coordinator's word that the partition is in the producer's open transaction.
    pub fn confirm(self, coordinator_epoch: i32) -> Result<Self, ResponseError> {
        // A deposed coordinator may not know yet that its successor has ended the transaction.
        if coordinator_epoch < self.last_coordinator_epoch {
            return Err(ResponseError::NotCoordinator);
        }
        Ok(Self { confirmed: true, ..self })
    }
}

/// What tells a coordinator's marker from a late copy of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// The partition's leader epoch, as the coordinator knew it.
    pub leader_epoch: i32,
    /// Rises from each of a coordinator's transactions to the next.
    pub serial: u64,
}

/// What a leader knows of producers beyond its log, for one reign.
#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// Each producer's last marker: its coordinator epoch, its serial, and where it is.
    markers: BTreeMap<i64, (i32, u64, Appended)>,
    markers_after_pruning: usize,
    /// For producers whose sequence the log doesn't know: the epoch and the lowest sequence seen.
    first_sequences: BTreeMap<i64, (i16, i32)>,
}

impl Memory {
    fn note_marker(&mut self, marker: Marker, serial: u64, appended: Appended, log: &Log) {
        self.markers.insert(marker.producer_id, (marker.coordinator_epoch, serial, appended));
        if self.markers.len() > 2 * self.markers_after_pruning {
            self.markers.retain(|&id, _| log.producer(id).is_some());
            self.markers_after_pruning = self.markers.len();
        }
    }
}

impl Replica {
    /// A pass for a producer's next write.
    pub fn pass(&self, producer_id: i64, producer_epoch: i16) -> Result<Pass, WriteError> {
        let reign = self.reign().ok_or(WriteError::NotLeader)?;
        let known = self.log.producer(producer_id);
        if let Some(current) = known.map(|it| it.epoch).filter(|&epoch| producer_epoch < epoch) {
            return Err(AppendError::StaleProducerEpoch { current, got: producer_epoch }.into());
        }
        Ok(Pass {
            producer_id,
            producer_epoch,
            reign,
            last_marker_offset: known.and_then(|it| it.last_marker_offset),
            last_coordinator_epoch: known.map_or(-1, |it| it.coordinator_epoch),
            confirmed: known
                .is_some_and(|it| it.epoch == producer_epoch && it.transaction_start.is_some()),
        })
    }

    /// Checks that the transaction which a pass was confirmed for has not ended here.
    pub fn check_pass(&self, pass: &Pass) -> Result<(), WriteError> {
        let fresh = self.pass(pass.producer_id, pass.producer_epoch)?;
        if fresh.reign != pass.reign {
            return Err(WriteError::NotLeader);
        }
        if !pass.confirmed || fresh.last_marker_offset != pass.last_marker_offset {
            return Err(WriteError::NotInTransaction);
        }
        Ok(())
    }

    /// Notes that a producer has sent this sequence number. If that batch must be sent again, the
    /// log would otherwise take the next one for the producer's first, and refuse the retry.
    pub fn expect_sequence(&mut self, pass: &Pass, sequence: i32) {
        let Role::Leader(leader) = &mut self.role else { return };
        let known = self.log.producer(pass.producer_id);
        if known.is_some_and(|it| it.epoch < pass.producer_epoch || it.last_sequence >= 0) {
            return;
        }
        let firsts = &mut leader.transactions.first_sequences;
        if firsts.len() >= MAX_FIRST_SEQUENCES {
            firsts.pop_first();
        }
        let seen = (pass.producer_epoch, sequence);
        let first = firsts.entry(pass.producer_id).or_insert(seen);
        *first = if first.0 == seen.0 { seen.min(*first) } else { seen.max(*first) };
    }

    /// Appends a batch of the producer that `pass` is for. It is answered only once it is committed,
    /// whatever the producer's `acks`: a failover that lost it would tear the transaction.
    pub fn write_in_transaction(
        &mut self,
        batch: &CheckedBatch<'_>,
        pass: &Pass,
        now: Now,
    ) -> Result<Ticket, WriteError> {
        self.check_pass(pass)?;
        let got = batch.header().base_sequence();
        if let Some(&(epoch, expected)) = self.memory()?.first_sequences.get(&pass.producer_id)
            && epoch == pass.producer_epoch
            && got > expected
        {
            return Err(AppendError::OutOfOrderSequence { expected, got }.into());
        }
        let ticket = self.write(batch, Acks::All, now)?;
        self.memory()?.first_sequences.remove(&pass.producer_id);
        Ok(ticket)
    }

    /// Ends a producer's transaction. An administrator's marker has no `dispatch`.
    ///
    /// A coordinator sends a marker again when it gets no answer. The first copy may still come,
    /// and must not end the next transaction: its ticket is then that of the marker in the log.
    pub fn write_marker(
        &mut self,
        marker: Marker,
        dispatch: Option<Dispatch>,
        now: Now,
    ) -> Result<Ticket, WriteError> {
        let reign = self.reign().ok_or(WriteError::NotLeader)?;
        if let Some(dispatch) = dispatch {
            // What was written in other reigns is not remembered.
            if !(reign..=self.leader_epoch).contains(&dispatch.leader_epoch) {
                return Err(WriteError::NotLeader);
            }
            if let Some(&(epoch, serial, last)) = self.memory()?.markers.get(&marker.producer_id)
                && epoch == marker.coordinator_epoch
                && dispatch.serial <= serial
            {
                let appended = Appended { duplicate: true, ..last };
                return Ok(Ticket { appended, acks: Acks::All, reign });
            }
        }
        let ticket = self.write(&CheckedBatch::marker(marker, now.unix_ms), Acks::All, now)?;
        if let Role::Leader(leader) = &mut self.role {
            let memory = &mut leader.transactions;
            memory.first_sequences.remove(&marker.producer_id);
            if let Some(dispatch) = dispatch {
                memory.note_marker(marker, dispatch.serial, ticket.appended, &self.log);
            }
        }
        Ok(ticket)
    }

    fn memory(&mut self) -> Result<&mut Memory, WriteError> {
        match &mut self.role {
            Role::Leader(leader) => Ok(&mut leader.transactions),
            _ => Err(WriteError::NotLeader),
        }
    }
}
