//! Samples each partition's offsets now and then, and groups' offsets, for rates and tails.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use evenkeel_planner::{
    BrokerId, Observed, Partition, PartitionKey, ReadRates, Snapshot, WriteRates,
};
use futures::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::{
    self, ListOffsetsRequest,
    list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
};
use tokio::time::Instant;

use crate::{Admin, Error, configs::topic_name, remote::StartsAtTail};

/// The second sample comes early, so that a first rate is soon known.
const WRITE_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(15)];
const READ_INTERVALS: [Duration; 2] = [ReadRates::LEAST_SPAN, Duration::from_secs(60)];

pub(crate) const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

/// The replica id of a ListOffsets request.
#[derive(Clone, Copy)]
pub(crate) enum Asker {
    /// For it, the latest offset is the high watermark.
    Consumer = -1,
    /// For it, that is the log's end.
    Debugger = -2,
}

#[derive(Debug, Default)]
pub(crate) struct Sampler {
    writes: WriteRates,
    reads: ReadRates,
    /// The last uploaded offsets, where a new replica would start after them.
    uploaded: BTreeMap<PartitionKey, i64>,
    writes_due_at: Option<Instant>,
    reads_due_at: Option<Instant>,
}

impl Sampler {
    /// The bytes that follow what is uploaded, if a new replica would copy only those.
    pub fn tail_bytes(&self, key: &PartitionKey) -> Option<u64> {
        self.writes.bytes_from(key, self.uploaded.get(key)? + 1)
    }

    pub fn make_due(&mut self) {
        (self.writes_due_at, self.reads_due_at) = (Some(Instant::now()), Some(Instant::now()));
    }
}

fn take_turn(due_at: &mut Option<Instant>, [first, later]: [Duration; 2], now: Instant) -> bool {
    let interval = match *due_at {
        None => first,
        Some(at) if at <= now => later,
        Some(_) => return false,
    };
    *due_at = Some(now + interval);
    true
}

/// The partitions that each broker leads.
pub(crate) fn by_leader(snapshot: &Snapshot) -> BTreeMap<BrokerId, Vec<&Partition>> {
    let led = snapshot.partitions.iter().filter_map(|it| Some((it.leader?, it)));
    led.into_group_map().into_iter().collect()
}

impl Admin {
    /// A leader or a coordinator that doesn't answer leaves its partitions' rates as they were.
    pub(crate) async fn add_rates(&self, observed: &mut Observed, starts_at_tail: StartsAtTail) {
        let now = Instant::now();
        if take_turn(&mut self.sampler.lock().writes_due_at, WRITE_INTERVALS, now) {
            let mut led = by_leader(&observed.snapshot);
            led.retain(|id, _| observed.rates.contains_key(id));
            let is_tiered =
                |it: &&Partition| observed.topics.get(&it.topic).is_some_and(|it| it.is_tiered);
            let (mut held, mut uploaded) = (Vec::new(), Vec::new());
            for (&id, led) in &led {
                let tiered = Vec::from_iter(led.iter().copied().filter(is_tiered));
                held.push(self.held_offsets(id, led, tiered.clone()));
                if starts_at_tail != StartsAtTail::Never && !tiered.is_empty() {
                    uploaded.push(self.last_uploaded(id, tiered));
                }
            }
            // First, so that a tail is never reckoned too short.
            let mut uploaded: BTreeMap<_, _> =
                join_all(uploaded).await.into_iter().flatten().flatten().collect();
            let held = Vec::from_iter(join_all(held).await.into_iter().flatten().flatten());
            if starts_at_tail == StartsAtTail::OnceOffloaded {
                held.iter().filter(|it| it.1.start == 0).for_each(|it| _ = uploaded.remove(&it.0));
            }
            let mut sampler = self.sampler.lock();
            sampler.writes.sample(&observed.snapshot, held, now.into_std());
            sampler.uploaded = uploaded;
        }
        if take_turn(&mut self.sampler.lock().reads_due_at, READ_INTERVALS, now) {
            let mut nodes = self.pool.nodes();
            nodes.retain(|node| node.id.is_some_and(|id| observed.rates.contains_key(&id)));
            let groups = join_all(nodes.iter().map(|node| self.committed_offsets(node))).await;
            let groups = groups.into_iter().flatten().flatten().map(|it| (it.name, it.offsets));
            let Sampler { writes, reads, .. } = &mut *self.sampler.lock();
            reads.sample(groups, writes, now.into_std());
        }
        let sampler = self.sampler.lock();
        sampler.writes.fill(&mut observed.snapshot);
        sampler.reads.fill(&mut observed.snapshot);
    }

    async fn last_uploaded(
        &self,
        leader: BrokerId,
        tiered: Vec<&Partition>,
    ) -> Result<BTreeMap<PartitionKey, i64>, Error> {
        self.offsets_at(Asker::Consumer, LATEST_TIERED, leader, &tiered).await
    }

    /// The offsets on the leader's own disk, which are those that its size is of.
    pub(crate) async fn held_offsets(
        &self,
        leader: BrokerId,
        partitions: &[&Partition],
        tiered: Vec<&Partition>,
    ) -> Result<Vec<(PartitionKey, Range<i64>)>, Error> {
        let mut starts = self.offsets_at(Asker::Consumer, EARLIEST, leader, partitions).await?;
        if !tiered.is_empty() {
            starts.extend(self.offsets_at(Asker::Consumer, EARLIEST_LOCAL, leader, &tiered).await?);
        }
        let ends = self.offsets_at(Asker::Consumer, LATEST, leader, partitions).await?;
        let held = |(key, end)| starts.get(&key).map(|&start| (key, start..end));
        Ok(ends.into_iter().filter_map(held).collect())
    }

    pub(crate) async fn offsets_at(
        &self,
        asker: Asker,
        timestamp: i64,
        leader: BrokerId,
        partitions: &[&Partition],
    ) -> Result<BTreeMap<PartitionKey, i64>, Error> {
        let ask = |p: &&Partition| {
            ListOffsetsPartition::default()
                .with_partition_index(p.partition)
                .with_timestamp(timestamp)
        };
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|partitions| {
            ListOffsetsTopic::default()
                .with_name(topic_name(&partitions[0].topic))
                .with_partitions(partitions.iter().map(ask).collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id(messages::BrokerId(asker as i32))
            .with_topics(topics.collect());
        let response = self.pool.ask(&self.pool.node(leader).await?, &request).await?;
        let mut offsets = BTreeMap::new();
        for topic in &response.topics {
            for p in topic.partitions.iter().filter(|p| p.error_code == 0 && p.offset >= 0) {
                offsets.insert(PartitionKey::new(topic.name.as_str(), p.partition_index), p.offset);
            }
        }
        Ok(offsets)
    }
}
