//! Transactions' writes and markers, on the leader.
//!
//! A write that opened a transaction after its marker would hold the stable offset for good. So a
//! first write takes a [`VerificationGuard`], has the coordinator verify it, and is appended only
//! if no marker has come since the guard was taken (KIP-890).

use std::collections::BTreeMap;

use evenkeel_log::{AppendError, Appended, CheckedBatch, Log, Marker};
use kafka_protocol::ResponseError;

use super::{Acks, Now, PendingWrite, Replica, Role, WriteError};

/// Any client can name any producer id, so `first_sequences` is bounded.
const MAX_FIRST_SEQUENCES: usize = 1024;

/// What a leader knew of a producer before it asked the coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerificationGuard {
    producer_id: i64,
    producer_epoch: i16,
    first_epoch: i32,
    last_marker_offset: Option<i64>,
    last_coordinator_epoch: i32,
    confirmed: bool,
}

impl VerificationGuard {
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
pub struct MarkerOrigin {
    /// The partition's leader epoch, as the coordinator knew it.
    pub leader_epoch: i32,
    /// Rises from each of a coordinator's transactions to the next.
    pub serial: u64,
}

/// What a leader knows of producers beyond its log, for one leadership.
#[derive(Debug, Default)]
pub(crate) struct ProducerCache {
    /// Each producer's last marker: its coordinator epoch, its serial, and where it is.
    markers: BTreeMap<i64, (i32, u64, Appended)>,
    markers_after_pruning: usize,
    /// For producers whose sequence the log doesn't know: the epoch and the lowest sequence seen.
    first_sequences: BTreeMap<i64, (i16, i32)>,
}

impl ProducerCache {
    fn note_marker(&mut self, marker: Marker, serial: u64, appended: Appended, log: &Log) {
        self.markers.insert(marker.producer_id, (marker.coordinator_epoch, serial, appended));
        if self.markers.len() > 2 * self.markers_after_pruning {
            self.markers.retain(|&id, _| log.producer(id).is_some());
            self.markers_after_pruning = self.markers.len();
        }
    }
}

impl Replica {
    /// A guard for a producer's next write.
    pub fn verification_guard(
        &self,
        producer_id: i64,
        producer_epoch: i16,
    ) -> Result<VerificationGuard, WriteError> {
        let first_epoch = self.first_leader_epoch().ok_or(WriteError::NotLeader)?;
        let known = self.log.producer(producer_id);
        if let Some(current) = known.map(|it| it.epoch).filter(|&epoch| producer_epoch < epoch) {
            return Err(AppendError::StaleProducerEpoch { current, got: producer_epoch }.into());
        }
        Ok(VerificationGuard {
            producer_id,
            producer_epoch,
            first_epoch,
            last_marker_offset: known.and_then(|it| it.last_marker_offset),
            last_coordinator_epoch: known.map_or(-1, |it| it.coordinator_epoch),
            confirmed: known
                .is_some_and(|it| it.epoch == producer_epoch && it.transaction_start.is_some()),
        })
    }

    /// Checks that the transaction which a guard was confirmed for has not ended here.
    pub fn check_guard(&self, guard: &VerificationGuard) -> Result<(), WriteError> {
        let fresh = self.verification_guard(guard.producer_id, guard.producer_epoch)?;
        if fresh.first_epoch != guard.first_epoch {
            return Err(WriteError::NotLeader);
        }
        if !guard.confirmed || fresh.last_marker_offset != guard.last_marker_offset {
            return Err(WriteError::NotInTransaction);
        }
        Ok(())
    }

    /// Notes that a producer has sent this sequence number. If that batch must be sent again, the
    /// log would otherwise take the next one for the producer's first, and refuse the retry.
    pub fn expect_sequence(&mut self, guard: &VerificationGuard, sequence: i32) {
        let Role::Leader(leader) = &mut self.role else { return };
        let known = self.log.producer(guard.producer_id);
        if known.is_some_and(|it| it.epoch < guard.producer_epoch || it.last_sequence >= 0) {
            return;
        }
        let firsts = &mut leader.transactions.first_sequences;
        if firsts.len() >= MAX_FIRST_SEQUENCES {
            firsts.pop_first();
        }
        let seen = (guard.producer_epoch, sequence);
        let first = firsts.entry(guard.producer_id).or_insert(seen);
        *first = if first.0 == seen.0 { seen.min(*first) } else { seen.max(*first) };
    }

    /// Appends a batch of the producer that `guard` is for. It is answered only once it is committed,
    /// whatever the producer's `acks`: a failover that lost it would tear the transaction.
    pub fn write_in_transaction(
        &mut self,
        batch: &CheckedBatch<'_>,
        guard: &VerificationGuard,
        now: Now,
    ) -> Result<PendingWrite, WriteError> {
        self.check_guard(guard)?;
        let got = batch.header().base_sequence();
        if let Some(&(epoch, expected)) =
            self.producer_cache()?.first_sequences.get(&guard.producer_id)
            && epoch == guard.producer_epoch
            && got > expected
        {
            return Err(AppendError::OutOfOrderSequence { expected, got }.into());
        }
        let pending = self.write(batch, Acks::All, now)?;
        self.producer_cache()?.first_sequences.remove(&guard.producer_id);
        Ok(pending)
    }

    /// Ends a producer's transaction. An administrator's marker has no `origin`.
    ///
    /// A coordinator sends a marker again when it gets no answer. The first copy may still come,
    /// and must not end the next transaction: it then gets the result of the marker in the log.
    pub fn write_marker(
        &mut self,
        marker: Marker,
        origin: Option<MarkerOrigin>,
        now: Now,
    ) -> Result<PendingWrite, WriteError> {
        let first_epoch = self.first_leader_epoch().ok_or(WriteError::NotLeader)?;
        if let Some(origin) = origin {
            // What was written in other leaderships is not remembered.
            if !(first_epoch..=self.leader_epoch).contains(&origin.leader_epoch) {
                return Err(WriteError::NotLeader);
            }
            if let Some(&(epoch, serial, last)) =
                self.producer_cache()?.markers.get(&marker.producer_id)
                && epoch == marker.coordinator_epoch
                && origin.serial <= serial
            {
                let appended = Appended { duplicate: true, ..last };
                return Ok(PendingWrite { appended, acks: Acks::All, first_epoch });
            }
        }
        let pending = self.write(&CheckedBatch::marker(marker, now.unix_ms), Acks::All, now)?;
        if let Role::Leader(leader) = &mut self.role {
            let producer_cache = &mut leader.transactions;
            producer_cache.first_sequences.remove(&marker.producer_id);
            if let Some(origin) = origin {
                producer_cache.note_marker(marker, origin.serial, pending.appended, &self.log);
            }
        }
        Ok(pending)
    }

    fn producer_cache(&mut self) -> Result<&mut ProducerCache, WriteError> {
        match &mut self.role {
            Role::Leader(leader) => Ok(&mut leader.transactions),
            _ => Err(WriteError::NotLeader),
        }
    }
}
