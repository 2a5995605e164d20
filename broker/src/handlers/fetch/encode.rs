//! The Fetch response, versions 4 to 17. It is written by hand so that records stay in their files.

use bytes::BufMut;
use integer_encoding::VarInt;
use kafka_protocol::ResponseError;

use super::read::{Fetched, Read};
use crate::call::Call;
use crate::fetch_sessions::{Key, LogOffsets, TopicKey};
use crate::handlers::leader_hint::LeaderHint;
use crate::outgoing::Outgoing;

const FIRST_FLEXIBLE_VERSION: i16 = 12;
const FIRST_HINT_VERSION: i16 = 16;
const DIVERGING_EPOCH_TAG: u8 = 0;
const CURRENT_LEADER_TAG: u8 = 1;
const NODE_ENDPOINTS_TAG: u8 = 0;
/// With these, Kafka's list of aborted transactions is empty. With other errors it is null.
const EARLY_ERRORS: [ResponseError; 3] = [
    ResponseError::UnknownTopicOrPartition,
    ResponseError::UnknownTopicId,
    ResponseError::TopicAuthorizationFailed,
];

/// An answer that refuses the whole request.
pub(super) fn refusal(call: &Call, correlation_id: i32, error: ResponseError) -> Outgoing {
    let mut writer = Writer::begin(call.version, correlation_id, error.code(), 0, 0);
    writer.count(Some(0));
    writer.no_tags();
    writer.out.end_frame()
}

pub(super) fn response(
    call: &Call,
    correlation_id: i32,
    session_id: i32,
    throttle_time_ms: i32,
    news: Vec<(Key, Fetched)>,
) -> Outgoing {
    let cluster = call.broker.control.state();
    let mut writer = Writer::begin(call.version, correlation_id, 0, session_id, throttle_time_ms);
    let mut leaders: Vec<LeaderHint<'_>> = Vec::new();

    let topics: Vec<_> = news
        .chunk_by(|(a, _), (b, _)| a.0 == b.0)
        .map(|run| (run[0].0.0.clone(), run.len()))
        .collect();
    let mut news = news.into_iter();
    writer.count(Some(topics.len()));
    for (topic, partitions) in topics {
        match topic {
            TopicKey::Name(name) => writer.string(Some(&name)),
            TopicKey::Id(id) => writer.out.bytes().put_slice(id.as_bytes()),
        }
        writer.count(Some(partitions));
        for ((_, index), found) in news.by_ref().take(partitions) {
            let code = found.result.as_ref().err().map_or(0, |error| error.code());
            let id = found.id.filter(|_| code != 0 && call.version >= FIRST_HINT_VERSION);
            let leader = id.and_then(|id| LeaderHint::new(&cluster, call.listener, id, code));
            leaders
                .extend(leader.filter(|leader| leaders.iter().all(|known| known.id != leader.id)));
            writer.partition(index, code, found.result.ok(), leader);
        }
        writer.no_tags();
    }
    writer.endpoints(&leaders);
    writer.out.end_frame()
}

struct Writer {
    out: Outgoing,
    version: i16,
}

impl Writer {
    fn begin(
        version: i16,
        correlation_id: i32,
        error_code: i16,
        session_id: i32,
        throttle_time_ms: i32,
    ) -> Self {
        let mut writer = Self { out: Outgoing::begin_frame(), version };
        writer.out.bytes().put_i32(correlation_id);
        writer.no_tags();
        writer.out.bytes().put_i32(throttle_time_ms);
        if version >= 7 {
            writer.out.bytes().put_i16(error_code);
            writer.out.bytes().put_i32(session_id);
        }
        writer
    }

    fn partition(
        &mut self,
        index: i32,
        error_code: i16,
        read: Option<Read>,
        leader: Option<LeaderHint<'_>>,
    ) {
        let unknown = LogOffsets { high_watermark: -1, last_stable: -1, log_start: -1 };
        let marks = read.as_ref().map_or(unknown, |read| read.marks);
        let read = read.unwrap_or_default();
        let bytes = self.out.bytes();
        bytes.put_i32(index);
        bytes.put_i16(error_code);
        bytes.put_i64(marks.high_watermark);
        bytes.put_i64(marks.last_stable);
        if self.version >= 5 {
            bytes.put_i64(marks.log_start);
        }
        let early = EARLY_ERRORS.iter().any(|error| error.code() == error_code);
        self.count(read.aborted.as_ref().map(Vec::len).or(early.then_some(0)));
        for aborted in read.aborted.iter().flatten() {
            self.out.bytes().put_i64(aborted.producer_id);
            self.out.bytes().put_i64(aborted.first_offset);
            self.no_tags();
        }
        if self.version >= 11 {
            self.out.bytes().put_i32(read.read_from.unwrap_or(-1));
        }
        // Never null, which librdkafka can't parse.
        self.count(Some(read.records.as_ref().map_or(0, |slice| slice.len)));
        if let Some(slice) = read.records {
            self.out.push_records(slice);
        }
        if self.is_flexible() {
            self.partition_tags(read.diverging, leader);
        }
    }

    /// Each is its tag, its size, and a structure that has no tags itself.
    fn partition_tags(&mut self, diverging: Option<(i32, i64)>, leader: Option<LeaderHint<'_>>) {
        let bytes = self.out.bytes();
        bytes.put_u8(u8::from(diverging.is_some()) + u8::from(leader.is_some()));
        if let Some((epoch, end)) = diverging {
            bytes.put_slice(&[DIVERGING_EPOCH_TAG, 4 + 8 + 1]);
            bytes.put_i32(epoch);
            bytes.put_i64(end);
            bytes.put_u8(0);
        }
        if let Some(leader) = leader {
            bytes.put_slice(&[CURRENT_LEADER_TAG, 4 + 4 + 1]);
            bytes.put_i32(leader.id);
            bytes.put_i32(leader.epoch);
            bytes.put_u8(0);
        }
    }

    /// The response's own tagged fields.
    fn endpoints(&mut self, leaders: &[LeaderHint<'_>]) {
        if leaders.is_empty() {
            return self.no_tags();
        }
        let mut field = Self { out: Outgoing::default(), version: self.version };
        field.count(Some(leaders.len()));
        for leader in leaders {
            field.out.bytes().put_i32(leader.id);
            field.string(Some(&leader.address.host));
            field.out.bytes().put_i32(leader.address.port.into());
            field.string(leader.rack);
            field.no_tags();
        }
        self.out.bytes().put_slice(&[1, NODE_ENDPOINTS_TAG]);
        self.varint(field.out.bytes().len());
        self.out.append(field.out);
    }

    fn is_flexible(&self) -> bool {
        self.version >= FIRST_FLEXIBLE_VERSION
    }

    /// The length of an array or of bytes; `None` is null.
    fn count(&mut self, count: Option<usize>) {
        if self.is_flexible() {
            self.varint(count.map_or(0, |count| count + 1));
        } else {
            self.out.bytes().put_i32(count.map_or(-1, |count| count as i32));
        }
    }

    fn string(&mut self, text: Option<&str>) {
        if self.is_flexible() {
            self.count(text.map(str::len));
        } else {
            self.out.bytes().put_i16(text.map_or(-1, |text| text.len() as i16));
        }
        self.out.bytes().put_slice(text.unwrap_or_default().as_bytes());
    }

    fn no_tags(&mut self) {
        if self.is_flexible() {
            self.out.bytes().put_u8(0);
        }
    }

    fn varint(&mut self, value: usize) {
        let mut encoded = [0; 10];
        let len = value.encode_var(&mut encoded);
        self.out.bytes().put_slice(&encoded[..len]);
    }
}
