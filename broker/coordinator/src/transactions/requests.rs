//! What producers ask for, and what partitions' leaders ask on their behalf.

use kafka_protocol::ResponseError;

use super::transaction::{FENCING_EPOCH, State, Transaction};
use super::{Protocol, Transactions, TxnError, count_of};
use crate::{Context, Producer};

impl Transactions {
    /// InitProducerId: fences whoever held the id, and aborts what they left open.
    ///
    /// A client that `held` an identity is recovering from an error, and fences only itself
    /// (KIP-360).
    pub fn init(
        &mut self,
        cx: Context<'_>,
        id: &str,
        timeout_ms: i32,
        held: Option<Producer>,
        fresh_id: Option<i64>,
    ) -> Result<Producer, TxnError> {
        if !(1..=self.config.max_timeout_ms).contains(&timeout_ms) {
            return Err(ResponseError::InvalidTransactionTimeout.into());
        }
        let fresh = fresh_id.map(|id| Producer { id, epoch: 0 }).ok_or(TxnError::NeedsProducerId);
        let Some(known) = self.by_id.get(id) else {
            if self.counted_ids + count_of(id) > self.config.max_ids {
                return Err(ResponseError::PolicyViolation.into());
            }
            self.by_id.insert(id.to_owned(), Transaction::new(fresh?, held, timeout_ms));
            self.counted_ids += count_of(id);
            return Ok(self.change(cx, id, |_| ()));
        };
        let is_behind = held.is_some() && held == known.previous;
        if !is_behind && held.is_some_and(|held| known.check(held).is_err()) {
            return Err(ResponseError::ProducerFenced.into());
        }
        let producer = match known.state {
            State::Prepared { .. } => return Err(TxnError::MarkersPending),
            State::Ongoing => {
                self.change(cx, id, |it| it.abort_and_fence(held));
                return Err(ResponseError::ConcurrentTransactions.into());
            }
            _ if is_behind && known.producer.epoch != FENCING_EPOCH => known.producer,
            _ if known.is_spent() => fresh?,
            _ => Producer { epoch: known.producer.epoch + 1, ..known.producer },
        };
        Ok(self.change(cx, id, |it| *it = Transaction::new(producer, held, timeout_ms)))
    }

    /// Adds partitions to the producer's transaction, which begins with the first.
    pub fn add(
        &mut self,
        cx: Context<'_>,
        id: &str,
        producer: Producer,
        protocol: Protocol,
        partitions: &[(&str, i32)],
    ) -> Result<(), TxnError> {
        let known = self.unless_ending(id, producer)?;
        let exists = |&(topic, index): &(&str, i32)| {
            cx.topics.topic_named(topic).is_some_and(|topic| topic.partition(index).is_some())
        };
        // Markers skip a partition that this broker doesn't know, taking it for deleted.
        if !partitions.iter().all(exists) {
            return Err(ResponseError::UnknownTopicOrPartition.into());
        }
        let is_open = known.state == State::Ongoing;
        if is_open && partitions.iter().all(|&(topic, index)| known.has(topic, index)) {
            return Ok(());
        }
        self.change(cx, id, |it| {
            if !is_open {
                (it.state, it.started_at_ms, it.previous) = (State::Ongoing, cx.unix_ms, None);
            }
            it.protocol = protocol;
            for &(topic, index) in partitions {
                it.topics.entry(topic.to_owned()).or_default().insert(index);
            }
        });
        Ok(())
    }

    /// Whether each partition is in the producer's open transaction, and will get a marker (KIP-890).
    pub fn verify(
        &self,
        id: &str,
        producer: Producer,
        partitions: &[(&str, i32)],
    ) -> Result<Vec<bool>, TxnError> {
        let known = self.unless_ending(id, producer)?;
        Ok(partitions.iter().map(|&(topic, index)| known.has(topic, index)).collect())
    }

    /// EndTxn. Gives the identity for the next transaction.
    pub fn end(
        &mut self,
        cx: Context<'_>,
        id: &str,
        producer: Producer,
        protocol: Protocol,
        commit: bool,
        fresh_id: Option<i64>,
    ) -> Result<Producer, TxnError> {
        let known = self.by_id.get(id).ok_or(ResponseError::InvalidProducerIdMapping)?;
        if protocol == Protocol::V2 && known.previous == Some(producer) {
            return self.end_again(cx, id, commit, fresh_id);
        }
        known.check(producer)?;
        match (protocol, known.state) {
            (Protocol::V1, State::Ongoing) => {
                Ok(self.change(cx, id, |it| it.state = State::Prepared { commit }))
            }
            (Protocol::V1, state) if state == (State::Complete { commit }) => Ok(producer),
            (Protocol::V1, state) if state == (State::Prepared { commit }) => {
                Err(TxnError::MarkersPending)
            }
            (Protocol::V2, State::Prepared { .. }) => Err(TxnError::MarkersPending),
            // A client may abort without knowing whether any of its writes began a transaction.
            (Protocol::V2, state) if state == State::Ongoing || !commit => {
                let next_id = known.is_spent().then_some(fresh_id.ok_or(TxnError::NeedsProducerId));
                let next_id = next_id.transpose()?;
                Ok(self.change(cx, id, |it| {
                    if state != State::Ongoing {
                        it.started_at_ms = cx.unix_ms;
                    }
                    (it.protocol, it.next_id) = (protocol, next_id);
                    it.prepare_in_new_epoch(commit, Some(producer));
                }))
            }
            _ => Err(ResponseError::InvalidTxnState.into()),
        }
    }

    /// EndTxn in the epoch before this one: a retry, or the end of one that timed out.
    fn end_again(
        &mut self,
        cx: Context<'_>,
        id: &str,
        commit: bool,
        fresh_id: Option<i64>,
    ) -> Result<Producer, TxnError> {
        let known = &self.by_id[id];
        match known.state {
            State::Prepared { commit: decided } if decided == commit => {
                Err(TxnError::MarkersPending)
            }
            State::Complete { commit: decided } if decided == commit => {
                if known.producer.epoch != FENCING_EPOCH {
                    return Ok(known.producer);
                }
                let fresh = Producer { id: fresh_id.ok_or(TxnError::NeedsProducerId)?, epoch: 0 };
                Ok(self.change(cx, id, |it| it.producer = fresh))
            }
            // The producer contradicts itself.
            State::Prepared { .. } | State::Complete { .. } if known.protocol == Protocol::V2 => {
                Err(ResponseError::InvalidTxnState.into())
            }
            _ => Err(ResponseError::ProducerFenced.into()),
        }
    }

    fn unless_ending(&self, id: &str, producer: Producer) -> Result<&Transaction, TxnError> {
        let known = self.by_id.get(id).ok_or(ResponseError::InvalidProducerIdMapping)?;
        known.check(producer)?;
        match known.state {
            State::Prepared { .. } => Err(TxnError::MarkersPending),
            _ => Ok(known),
        }
    }
}
