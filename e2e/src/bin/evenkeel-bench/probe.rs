//! A client with no pauses of its own, for timing how soon brokers take writes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{encode_batch, record, topic_name};
use evenkeel_e2e::{BrokerId, Client, PATIENCE};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use tokio::time::sleep;

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);

/// Rereads metadata and writes with `acks=all`, until every partition has acknowledged a record.
/// No write is sent to `lost`, which could never answer it.
pub async fn write_to_all(
    client: &Client,
    topic: &str,
    partitions: usize,
    lost: Option<BrokerId>,
) -> Result<()> {
    let started = Instant::now();
    let mut waiting: BTreeSet<i32> = (0..).take(partitions).collect();
    loop {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (index, partition) in (0..).zip(client.partitions(topic).await.unwrap_or_default()) {
            if let Some(leader) = partition.leader.filter(|id| Some(*id) != lost)
                && waiting.contains(&index)
            {
                by_leader.entry(leader).or_default().push(index);
            }
        }
        for (leader, indexes) in by_leader {
            waiting = &waiting - &write(client, leader, topic, &indexes).await.unwrap_or_default();
        }
        if waiting.is_empty() {
            return Ok(());
        }
        ensure!(started.elapsed() < PATIENCE, "{} partitions take no write", waiting.len());
        // Often enough to be right within a few percent, and no more: asking costs the brokers.
        sleep((started.elapsed() / 25).max(SHORTEST_PAUSE)).await;
    }
}

/// One request with a record for each partition. Returns those that acknowledged it.
async fn write(
    client: &Client,
    leader: BrokerId,
    topic: &str,
    partitions: &[i32],
) -> Result<BTreeSet<i32>> {
    let data = PartitionProduceData::default().with_records(Some(encode_batch([record("record")])));
    let topic = TopicProduceData::default()
        .with_name(topic_name(topic))
        .with_partition_data(partitions.iter().map(|it| data.clone().with_index(*it)).collect());
    let request =
        ProduceRequest::default().with_acks(-1).with_timeout_ms(5000).with_topic_data(vec![topic]);
    let answer = client.connect_to(leader).await?.send_at(9, &request).await?;
    let results = answer.responses.iter().flat_map(|topic| &topic.partition_responses);
    Ok(results.filter(|result| result.error_code == 0).map(|result| result.index).collect())
}
