//! One transactional id's state, and its record.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;

use super::Protocol;
use crate::codec::{FieldReader, FieldWriter, NEVER_FLEXIBLE};
use crate::{Malformed, Producer};

/// No client is given this epoch, so that there is always one left to fence it with.
pub(super) const FENCING_EPOCH: i16 = i16::MAX;

const KEY_VERSION: i16 = 0;
const FLEXIBLE_VERSION: i16 = 1;
const PREVIOUS_ID_TAG: usize = 0;
const NEXT_ID_TAG: usize = 1;
const PROTOCOL_TAG: usize = 2;
const PREVIOUS_EPOCH_TAG: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Empty,
    Ongoing,
    /// Decided, but some partitions may lack the marker.
    Prepared {
        commit: bool,
    },
    Complete {
        commit: bool,
    },
}

/// In the order of Kafka's numbers for them.
pub(super) const STATES: [(State, &str); 6] = [
    (State::Empty, "Empty"),
    (State::Ongoing, "Ongoing"),
    (State::Prepared { commit: true }, "PrepareCommit"),
    (State::Prepared { commit: false }, "PrepareAbort"),
    (State::Complete { commit: true }, "CompleteCommit"),
    (State::Complete { commit: false }, "CompleteAbort"),
];

impl State {
    fn number(self) -> usize {
        STATES.iter().position(|(state, _)| *state == self).expect("every state is listed")
    }

    /// The transitions of KIP-98, and KIP-890's abort with nothing open. A decision is final.
    pub fn may_become(self, next: Self) -> bool {
        match (self, next) {
            (Self::Prepared { commit }, _) => next == Self::Complete { commit },
            (Self::Ongoing, _) => matches!(next, Self::Ongoing | Self::Prepared { .. }),
            (_, Self::Complete { .. }) => next == self,
            _ => next != Self::Prepared { commit: true },
        }
    }

    pub fn name(self) -> &'static str {
        STATES[self.number()].1
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Transaction {
    /// What markers carry.
    pub producer: Producer,
    /// The identity that the client may still hold, if it missed the answer that replaced it.
    pub previous: Option<Producer>,
    /// The producer id that takes over when this transaction has ended, its epochs being spent.
    pub next_id: Option<i64>,
    pub timeout_ms: i32,
    pub state: State,
    pub topics: BTreeMap<String, BTreeSet<i32>>,
    /// Of the request that last changed it. An abort by the coordinator counts as `V1`.
    pub protocol: Protocol,
    pub updated_at_ms: i64,
    /// -1 before an epoch's first transaction.
    pub started_at_ms: i64,
    /// While it is ongoing, by the monotonic clock. Not stored.
    pub deadline_ms: Option<u64>,
    /// While it is prepared: the serial of its markers. Not stored.
    pub markers_serial: Option<u64>,
}

impl Transaction {
    pub fn new(producer: Producer, previous: Option<Producer>, timeout_ms: i32) -> Self {
        Self {
            producer,
            previous,
            next_id: None,
            timeout_ms,
            state: State::Empty,
            topics: BTreeMap::new(),
            protocol: Protocol::V1,
            updated_at_ms: -1,
            started_at_ms: -1,
            deadline_ms: None,
            markers_serial: None,
        }
    }

    /// The identity for the next transaction.
    pub fn current(&self) -> Producer {
        self.next_id.map_or(self.producer, |id| Producer { id, epoch: 0 })
    }

    /// Checks that a request comes from the newest holder of the transactional id.
    pub fn check(&self, claimed: Producer) -> Result<(), ResponseError> {
        let is_known = |known: Producer| known.id == claimed.id;
        if claimed == self.current() && claimed.epoch != FENCING_EPOCH {
            Ok(())
        } else if [self.producer, self.current()].into_iter().chain(self.previous).any(is_known) {
            Err(ResponseError::ProducerFenced)
        } else {
            Err(ResponseError::InvalidProducerIdMapping)
        }
    }

    /// Whether a client can't be given a higher epoch of this producer id.
    pub fn is_spent(&self) -> bool {
        self.producer.epoch >= FENCING_EPOCH - 1
    }

    pub fn has(&self, topic: &str, index: i32) -> bool {
        self.topics.get(topic).is_some_and(|indexes| indexes.contains(&index))
    }

    pub fn partitions(&self) -> impl Iterator<Item = (&str, i32)> {
        let topics = self.topics.iter();
        topics.flat_map(|(topic, indexes)| indexes.iter().map(|&index| (topic.as_str(), index)))
    }

    /// Never more than the timeout, whatever the clock of the coordinator that saw it begin.
    pub fn time_left_ms(&self, unix_ms: i64) -> u64 {
        let age_ms = unix_ms.saturating_sub(self.started_at_ms).max(0);
        i64::from(self.timeout_ms).saturating_sub(age_ms).max(0) as u64
    }

    /// Decides, with markers that shut out every late request of the transaction.
    pub fn prepare_in_new_epoch(&mut self, commit: bool, previous: Option<Producer>) {
        debug_assert!(self.producer.epoch < FENCING_EPOCH, "no client holds the last epoch");
        self.producer.epoch = self.producer.epoch.saturating_add(1);
        (self.state, self.previous) = (State::Prepared { commit }, previous);
    }

    /// Aborts without the producer having asked.
    pub fn abort_and_fence(&mut self, previous: Option<Producer>) {
        self.protocol = Protocol::V1;
        self.prepare_in_new_epoch(false, previous);
    }

    pub fn complete(&mut self) {
        let State::Prepared { commit } = self.state else { unreachable!("nothing is decided") };
        (self.state, self.producer) = (State::Complete { commit }, self.current());
        (self.next_id, self.markers_serial) = (None, None);
        self.topics.clear();
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut value = FieldWriter::versioned(FLEXIBLE_VERSION, FLEXIBLE_VERSION);
        value.i64(self.producer.id).i16(self.producer.epoch);
        value.i32(self.timeout_ms).i8(self.state.number() as i8);
        value.array(&self.topics, |value, (topic, indexes)| {
            value.string(topic).array(indexes, |value, &index| value.i32(index)).end()
        });
        value.i64(self.updated_at_ms).i64(self.started_at_ms);
        let long = |number| FieldWriter::field().i64(number).finish();
        let short = |number| FieldWriter::field().i16(number).finish();
        let fields = [
            self.previous.map(|it| (PREVIOUS_ID_TAG, long(it.id))),
            self.next_id.map(|id| (NEXT_ID_TAG, long(id))),
            (self.protocol == Protocol::V2).then(|| (PROTOCOL_TAG, short(2))),
            self.previous.map(|it| (PREVIOUS_EPOCH_TAG, short(it.epoch))),
        ];
        value.all_tagged(&Vec::from_iter(fields.into_iter().flatten())).finish()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (FLEXIBLE_VERSION, mut value) = FieldReader::versioned(bytes, FLEXIBLE_VERSION)? else {
            return Err(Malformed("a transaction has an unknown version"));
        };
        let producer = Producer { id: value.i64()?, epoch: value.i16()? };
        let mut this = Self::new(producer, None, value.i32()?);
        let state = STATES.get(usize::from(value.i8()? as u8));
        this.state = state.ok_or(Malformed("a transaction has an unknown state"))?.0;
        this.topics = value.array(|value| {
            let topic: (String, BTreeSet<i32>) = (value.string()?, value.array(FieldReader::i32)?);
            value.end().map(|()| topic)
        })?;
        (this.updated_at_ms, this.started_at_ms) = (value.i64()?, value.i64()?);
        let (mut previous_id, mut previous_epoch) = (None, None);
        value.each_tagged(|tag, mut field| {
            match tag {
                PREVIOUS_ID_TAG => previous_id = Some(field.i64()?),
                PREVIOUS_EPOCH_TAG => previous_epoch = Some(field.i16()?),
                NEXT_ID_TAG => this.next_id = Some(field.i64()?),
                PROTOCOL_TAG if field.i16()? >= 2 => this.protocol = Protocol::V2,
                _ => {}
            }
            Ok(())
        })?;
        this.previous = previous_id.zip(previous_epoch).map(|(id, epoch)| Producer { id, epoch });
        Ok(this)
    }
}

pub(super) fn key(id: &str) -> Vec<u8> {
    FieldWriter::versioned(KEY_VERSION, NEVER_FLEXIBLE).string(id).finish()
}

/// The transactional id. A type from a later release gives `None`, as in Kafka.
pub(super) fn decode_key(bytes: &[u8]) -> Result<Option<String>, Malformed> {
    let (version, mut key) = FieldReader::versioned(bytes, NEVER_FLEXIBLE)?;
    (version == KEY_VERSION).then(|| key.string()).transpose()
}
