//! Samples each partition's offsets now and then, for its write rate.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use evenkeel_planner::{BrokerId, Observed, Partition, PartitionKey, Snapshot, WriteRates};
use futures::future::join_all;
use itertools::Itertools;
use kafka_protocol::messages::{
    self, ListOffsetsRequest,
    list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic},
};
use tokio::time::Instant;

use crate::{Admin, Error, configs::topic_name};

/// The second sample comes early, so that a first rate is soon known.
const FIRST_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(15);

pub(crate) const LATEST: i64 = -1;
const EARLIEST: i64 = -2;

#[derive(Debug, Default)]
pub(crate) struct Sampler {
    rates: WriteRates,
    due_at: Option<Instant>,
}

impl Sampler {
    pub fn make_due(&mut self) {
        self.due_at = Some(Instant::now());
    }

    fn take_turn(&mut self, now: Instant) -> bool {
        let interval = match self.due_at {
            None => FIRST_INTERVAL,
            Some(at) if at <= now => INTERVAL,
            Some(_) => return false,
        };
        self.due_at = Some(now + interval);
        true
    }
}

/// The partitions that each broker leads.
pub(crate) fn by_leader(snapshot: &Snapshot) -> BTreeMap<BrokerId, Vec<&Partition>> {
    let led = snapshot.partitions.iter().filter_map(|it| Some((it.leader?, it)));
    led.into_group_map().into_iter().collect()
}

impl Admin {
    /// A leader that doesn't answer leaves its partitions' rates as they were.
    pub(crate) async fn add_write_rates(&self, observed: &mut Observed) {
        let now = Instant::now();
        if self.sampler.lock().take_turn(now) {
            let mut led = by_leader(&observed.snapshot);
            led.retain(|id, _| observed.rates.contains_key(id));
            let asking: Vec<_> = led.iter().map(|(&id, led)| self.offsets(id, led)).collect();
            let offsets = join_all(asking).await.into_iter().flatten().flatten();
            self.sampler.lock().rates.sample(&observed.snapshot, offsets, now.into_std());
        }
        self.sampler.lock().rates.fill(&mut observed.snapshot);
    }

    async fn offsets(
        &self,
        leader: BrokerId,
        partitions: &[&Partition],
    ) -> Result<Vec<(PartitionKey, Range<i64>)>, Error> {
        let starts = self.offsets_at(EARLIEST, leader, partitions).await?;
        let ends = self.offsets_at(LATEST, leader, partitions).await?;
        let held = |(key, end)| starts.get(&key).map(|&start| (key, start..end));
        Ok(ends.into_iter().filter_map(held).collect())
    }

    pub(crate) async fn offsets_at(
        &self,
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
            .with_replica_id(messages::BrokerId(-1))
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
