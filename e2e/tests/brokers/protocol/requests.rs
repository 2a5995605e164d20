//! The stage of a check, and requests with only what a check varies left open.

use anyhow::Result;
use bytes::Bytes;
use evenkeel_e2e::client::topic_name;
use evenkeel_e2e::{BrokerId, Client, Cluster, Flavor, eventually};
use evenkeel_log::{BatchBuilder, Compression};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, ProduceRequest};
use uuid::Uuid;

/// The last versions that name topics by name.
pub const PRODUCE: i16 = 11;
pub const FETCH: i16 = 12;
/// Longer than a client waits, so a fetch that sits it out fails its check.
pub const FOREVER_MS: i32 = 600_000;

/// A topic of two partitions on brokers 0, 1 and 2, and a connection to broker 0, which leads both.
pub struct Scene {
    pub flavor: Flavor,
    pub client: Client,
    pub topic: String,
    pub topic_id: Uuid,
    pub leader: Connection,
    /// Whether [`Self::list_offset`] asks as a `read_committed` consumer.
    pub read_committed: bool,
}

impl Scene {
    pub async fn new(cluster: &Cluster, topic: &str) -> Result<Self> {
        let client = cluster.client();
        let leader = client.connect_to(0).await?;
        let mut scene = Self {
            flavor: cluster.flavor(),
            client,
            topic: String::new(),
            topic_id: Uuid::nil(),
            leader,
            read_committed: false,
        };
        scene.use_new_topic(topic, &[]).await?;
        Ok(scene)
    }

    pub async fn use_new_topic(&mut self, name: &str, configs: &[(&str, &str)]) -> Result<()> {
        self.client.create_topic_on(name, &[&[0, 1, 2], &[0, 1, 2]], configs).await?;
        self.topic = name.into();
        self.topic_id = self.client.metadata(Some(&[name])).await?.topics[0].topic_id;
        Ok(())
    }

    /// Moves the leadership of partition 0, and reconnects to the new leader.
    pub async fn hand_over_to(&mut self, leader: BrokerId) -> Result<()> {
        let replicas = [leader, (leader + 1) % 3, (leader + 2) % 3];
        self.client.reassign(&self.topic, 0, &replicas).await?;
        self.client.elect_preferred(&self.topic, 0).await?;
        eventually("every broker knows the new leader", async || {
            anyhow::ensure!(
                self.client.wait_until_in_sync(&self.topic).await?[0].leader == Some(leader)
            );
            Ok(())
        })
        .await?;
        self.client.read_all(&self.topic, 0).await?;
        self.leader = self.client.connect_to(leader).await?;
        Ok(())
    }

    pub fn produce_request(&self, batches: &[(i32, Bytes)]) -> ProduceRequest {
        let data = |(index, batch): &(i32, Bytes)| {
            PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone()))
        };
        let topic = TopicProduceData::default()
            .with_name(topic_name(&self.topic))
            .with_partition_data(batches.iter().map(data).collect());
        ProduceRequest::default().with_acks(-1).with_timeout_ms(25_000).with_topic_data(vec![topic])
    }

    /// Writes to partition 0.
    pub async fn produce(&mut self, batch: impl Into<Bytes>) -> Result<PartitionProduceResponse> {
        let request = self.produce_request(&[(0, batch.into())]);
        Ok(self
            .leader
            .send_at(PRODUCE, &request)
            .await?
            .responses
            .remove(0)
            .partition_responses
            .remove(0))
    }

    /// A fetch of these partitions from these offsets that doesn't wait.
    pub fn fetch_request(&self, offsets: &[(i32, i64)]) -> FetchRequest {
        let wanted = |&(index, offset)| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(1 << 20)
        };
        let topic = FetchTopic::default()
            .with_topic(topic_name(&self.topic))
            .with_topic_id(self.topic_id)
            .with_partitions(offsets.iter().map(wanted).collect());
        FetchRequest::default().with_topics(vec![topic])
    }

    /// The partitions of the answer.
    pub async fn send_fetch(
        &mut self,
        version: i16,
        request: &FetchRequest,
    ) -> Result<Vec<PartitionData>> {
        let response = self.leader.send_at(version, request).await?;
        anyhow::ensure!(response.error_code == 0, "error {}", response.error_code);
        Ok(response.responses.into_iter().flat_map(|topic| topic.partitions).collect())
    }

    /// Reads partition 0.
    pub async fn fetch(&mut self, offset: i64) -> Result<PartitionData> {
        Ok(self.send_fetch(FETCH, &self.fetch_request(&[(0, offset)])).await?.remove(0))
    }

    /// Looks a time up in partition 0.
    pub async fn list_offset(
        &mut self,
        version: i16,
        timestamp: i64,
        epoch: i32,
    ) -> Result<ListOffsetsPartitionResponse> {
        let wanted = ListOffsetsPartition::default()
            .with_timestamp(timestamp)
            .with_current_leader_epoch(epoch);
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(&self.topic))
            .with_partitions(vec![wanted]);
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(i8::from(self.read_committed))
            .with_topics(vec![topic]);
        Ok(self.leader.send_at(version, &request).await?.topics.remove(0).partitions.remove(0))
    }
}

pub fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}

pub fn fill(mut batch: BatchBuilder, values: &[&str]) -> Vec<u8> {
    for value in values {
        batch.push(now_ms(), None, Some(value.as_bytes()));
    }
    batch.into_bytes()
}

/// An uncompressed batch from no particular producer.
pub fn batch(values: &[&str]) -> Bytes {
    fill(BatchBuilder::new(Compression::None), values).into()
}

/// Overwrites a field of a batch's header, and corrects the checksum.
pub fn patched(batch: &[u8], position: usize, field: &[u8]) -> Vec<u8> {
    let mut batch = batch.to_vec();
    batch[position..][..field.len()].copy_from_slice(field);
    let checksum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &batch[21..]) as u32;
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch
}

/// The records of a fetch answer, which must not be null.
pub fn records(data: &PartitionData) -> Bytes {
    data.records.clone().expect("records are never null")
}
