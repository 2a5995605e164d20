//! One pass of a Fetch over its partitions.

use std::sync::Arc;

use evenkeel_log::{AbortedTransaction, ReadError, Slice};
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_metadata::{BrokerId, ClusterState, PartitionId, Topic};
use evenkeel_replication::{Consumed, Isolation, Replica, ReplicaRole};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use crate::call::Call;
use crate::fetch_sessions::{Key, LogOffsets, Session, TopicKey, Want};
use crate::replicas::Partition;
use crate::tiering::{RemoteRead, Tiering};

const FIRST_FOLLOWER_VERSION: i16 = 11;

/// What one partition had.
pub(super) struct Fetched {
    /// `None` for an unknown topic.
    pub id: Option<PartitionId>,
    pub result: Result<Read, ResponseError>,
}

#[derive(Default)]
pub(super) struct Read {
    pub marks: LogOffsets,
    pub records: Option<Slice>,
    /// Present for `read_committed`.
    pub aborted: Option<Vec<AbortedTransaction>>,
    /// A follower in the consumer's rack.
    pub read_from: Option<BrokerId>,
    /// The epoch, and its end, at which the consumer's history left this log's.
    pub diverging: Option<(i32, i64)>,
    /// Whether there is more than was read, so that waiting would add nothing.
    cut_short: bool,
    /// Whether the offset is before this replica's log, in the object store if anywhere.
    is_remote: bool,
}

impl Fetched {
    pub fn bytes(&self) -> usize {
        self.result
            .as_ref()
            .ok()
            .and_then(|read| read.records.as_ref())
            .map_or(0, |slice| slice.len)
    }

    pub fn is_remote(&self) -> bool {
        self.result.as_ref().is_ok_and(|read| read.is_remote)
    }

    /// Leaves the records for the consumer's next request.
    pub fn withhold_records(&mut self) {
        if let Ok(read) = &mut self.result {
            read.records = None;
            read.aborted.iter_mut().for_each(Vec::clear);
        }
    }

    /// Whether the consumer should hear of this without waiting for `min_bytes`.
    pub fn is_urgent(&self) -> bool {
        self.result.as_ref().map_or(true, |read| {
            read.cut_short || read.read_from.is_some() || read.diverging.is_some()
        })
    }
}

/// Picks what the consumer hasn't heard yet from `found`, which has an entry for each want.
/// Partitions that had records go to the back, so that a size limit starves none.
pub(super) fn take_news(session: &mut Session, found: Vec<Fetched>) -> Vec<(Key, Fetched)> {
    let (mut news, mut served) = (Vec::new(), Vec::new());
    let mut found = found.into_iter();
    session.wants.retain(|key, want| {
        let Some(found) = found.next() else { return true };
        let marks = found.result.as_ref().ok().map(|read| read.marks);
        let has_records = found.bytes() > 0;
        let is_news = has_records || found.is_urgent() || marks != want.told;
        want.told = marks;
        news.extend(is_news.then(|| (key.clone(), found)));
        served.extend(has_records.then(|| (key.clone(), *want)));
        !has_records
    });
    session.wants.extend(served);
    news
}

struct Source {
    id: Option<PartitionId>,
    partition: Result<Arc<Partition>, ResponseError>,
    want: Want,
}

/// A request's partitions, found once for all its passes.
pub(super) struct FetchReader {
    cluster: Arc<ClusterState>,
    pub tiering: Arc<Tiering>,
    sources: Vec<Source>,
    isolation: Isolation,
    max_bytes: usize,
    reads_from_followers: bool,
    /// The consumer's rack, if it should be sent to a follower there.
    other_rack: Option<String>,
    /// The broker that it runs beside, and would rather read from than any other.
    beside: Option<BrokerId>,
}

impl FetchReader {
    pub async fn new(call: &Call, request: &FetchRequest, session: &Session) -> Self {
        let broker = &call.broker;
        let cluster = broker.control.state();
        // It is served as a consumer all the same, but Kafka refuses this too.
        let as_follower = match (*request.replica_id).max(*request.replica_state.replica_id) {
            ..0 => Ok(()),
            _ => (call.require(Operation::ClusterAction, Resource::Cluster))
                .map_err(|_| ResponseError::TopicAuthorizationFailed),
        };
        let mut sources = Vec::with_capacity(session.wants.len());
        for ((topic, index), &want) in &session.wants {
            let topic = as_follower.and_then(|()| readable(call, &cluster, topic));
            let id = topic.map(|topic| PartitionId { topic: topic.id, index: *index });
            let partition = match id {
                Ok(id) => broker.replicas.find(&cluster, id).await,
                Err(error) => Err(error),
            };
            sources.push(Source { id: id.ok(), partition, want });
        }
        let config = broker.config();
        let quota_bytes = call.meter.as_ref().map_or(usize::MAX, |meter| meter.burst_bytes());
        let (rack, beside) = place_of(request.rack_id.as_str());
        let is_elsewhere = !rack.is_empty() && broker.settings.rack.as_deref() != Some(rack);
        // Naming a broker asks for followers by itself: no client does it for Kafka.
        let is_nearer_wanted = config.fetch_from_followers || beside.is_some();
        Self {
            cluster,
            tiering: broker.tiering.clone(),
            sources,
            isolation: super::isolation(request.isolation_level),
            max_bytes: config
                .fetch_max_bytes
                .min(request.max_bytes.max(0) as usize)
                .min(quota_bytes),
            reads_from_followers: call.version >= FIRST_FOLLOWER_VERSION,
            other_rack: (is_nearer_wanted && is_elsewhere).then(|| rack.to_owned()),
            beside,
        }
    }

    /// The replicas that are being read, each with its offset.
    pub fn partitions(&self) -> impl Iterator<Item = (&Arc<Partition>, i64)> {
        self.sources
            .iter()
            .filter_map(|source| Some((source.partition.as_ref().ok()?, source.want.offset)))
    }

    pub fn read(&self) -> Vec<Fetched> {
        let mut taken = 0;
        let read_source = |source: &Source| {
            let partition = source.partition.as_ref().map_err(|error| *error);
            let result = partition.and_then(|it| self.read_partition(it, source.want, taken));
            let found = Fetched { id: source.id, result };
            taken += found.bytes();
            found
        };
        self.sources.iter().map(read_source).collect()
    }

    fn read_partition(
        &self,
        partition: &Arc<Partition>,
        want: Want,
        taken: usize,
    ) -> Result<Read, ResponseError> {
        let local = |want| {
            partition.with(|replica| self.read_replica(partition.id, replica, want, taken))?
        };
        let read = local(want)?;
        if !read.is_remote {
            return Ok(read);
        }
        match self.tiering.read(partition.id, want.offset, self.room(want, taken), taken == 0)? {
            RemoteRead::Pending => Ok(read),
            RemoteRead::Empty(offset) => local(Want { offset, ..want }),
            RemoteRead::Done(Consumed { records, aborted }) => {
                let aborted = read.aborted.map(|_| aborted);
                Ok(Read { cut_short: records.is_some(), records, aborted, ..read })
            }
        }
    }

    fn room(&self, want: Want, taken: usize) -> usize {
        want.max_bytes.min(self.max_bytes.saturating_sub(taken))
    }

    fn read_replica(
        &self,
        id: PartitionId,
        replica: &mut Replica,
        want: Want,
        taken: usize,
    ) -> Result<Read, ResponseError> {
        match replica.role() {
            ReplicaRole::Follower { in_sync: true, .. } if self.reads_from_followers => {
                replica.check_epoch(want.leader_epoch)?
            }
            _ => replica.check_leader(want.leader_epoch)?,
        }
        let marks = LogOffsets {
            high_watermark: replica.high_watermark(),
            last_stable: replica.readable_end(Isolation::Committed),
            log_start: replica.start_offset().unwrap_or(-1),
        };
        let read_from = self.follower_nearby(id, replica, want.offset);
        let diverging = divergence(replica, want);
        if read_from.is_some() || diverging.is_some() {
            return Ok(Read { marks, read_from, diverging, ..Read::default() });
        }

        if (marks.log_start.max(0)..replica.log().start_offset()).contains(&want.offset) {
            // Only the leader reads the store. Told that it is out of range, a consumer might skip.
            replica.check_leader(want.leader_epoch)?;
            let aborted = (self.isolation == Isolation::Committed).then(Vec::new);
            return Ok(Read { marks, aborted, is_remote: true, ..Read::default() });
        }

        // The first batch of an answer comes whole, or a large one would stop its consumer for good.
        let max_bytes = self.room(want, taken);
        let consumed = replica
            .consume(want.offset, self.isolation, max_bytes, taken == 0)
            .map_err(|error| match error {
                ReadError::OutOfRange => ResponseError::OffsetOutOfRange,
                ReadError::Damaged { .. } | ReadError::Storage(_) => {
                    ResponseError::KafkaStorageError
                }
            })?;
        let end = replica.readable_end(self.isolation);
        Ok(Read {
            marks,
            cut_short: consumed.records.as_ref().is_some_and(|slice| slice.next_offset < end),
            records: consumed.records,
            aborted: (self.isolation == Isolation::Committed).then_some(consumed.aborted),
            ..Read::default()
        })
    }

    /// Among the in-sync followers that hold `offset`: the one beside the consumer, or else the most
    /// advanced in its rack.
    fn follower_nearby(&self, id: PartitionId, replica: &Replica, offset: i64) -> Option<BrokerId> {
        if self.other_rack.is_none() && self.beside.is_none() {
            return None;
        }
        let is_near = |id: &&BrokerId| {
            let rack = self.cluster.broker(**id).and_then(|broker| broker.rack());
            self.beside == Some(**id) || (rack.is_some() && rack == self.other_rack.as_deref())
        };
        let partition = self.cluster.partition(id).filter(|it| it.leader != self.beside)?;
        (partition.isr.iter().filter(is_near))
            .filter_map(|&follower| Some((follower, replica.position_of(follower)?)))
            .filter(|(_, position)| (position.log_start..=position.log_end).contains(&offset))
            .max_by_key(|(follower, position)| (self.beside == Some(*follower), position.log_end))
            .map(|(follower, _)| follower)
    }
}

/// A `client.rack` may end in `@ID`, to name the broker that the consumer runs beside.
fn place_of(client_rack: &str) -> (&str, Option<BrokerId>) {
    let split = client_rack.rsplit_once('@').and_then(|(rack, id)| Some((rack, id.parse().ok()?)));
    split.map_or((client_rack, None), |(rack, id)| (rack, Some(id)))
}

fn readable<'a>(
    call: &Call,
    cluster: &'a ClusterState,
    key: &TopicKey,
) -> Result<&'a Topic, ResponseError> {
    match key {
        TopicKey::Name(name) => {
            call.require(Operation::Read, Resource::Topic(name))?;
            cluster.topic_named(name).ok_or(ResponseError::UnknownTopicOrPartition)
        }
        TopicKey::Id(id) => {
            let topic = cluster.topic(*id).ok_or(ResponseError::UnknownTopicId)?;
            call.require(Operation::Read, Resource::Topic(&topic.name)).map(|()| topic)
        }
    }
}

fn divergence(replica: &Replica, want: Want) -> Option<(i32, i64)> {
    if want.last_fetched_epoch < 0
        || replica.start_offset().is_none_or(|start| want.offset < start)
        || !replica.is_leader()
    {
        return None;
    }
    let (epoch, end) = replica.log().end_of_epoch(want.last_fetched_epoch);
    (epoch < want.last_fetched_epoch || end < want.offset).then_some((epoch, end))
}
