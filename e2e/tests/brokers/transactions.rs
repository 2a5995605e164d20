//! Transactions while their coordinators and partitions die, restart, move and are compacted.

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{
    Generation, Producer, check, decode_batches, encode_batch, fetch_from, record, text, topic_name,
};
use evenkeel_e2e::{Client, Cluster, eventually, kafka_tool};
use evenkeel_protocol::{decode_response, encode_request};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DescribeTransactionsRequest, GroupId, OffsetFetchRequest, ProduceRequest,
};
use kafka_protocol::records::Record;

const STATE: &str = "__transaction_state";
const OFFSETS: &str = "__consumer_offsets";
const GROUP: &str = "shop";
const TOPIC: &str = "orders";

async fn state(producer: &Producer) -> Result<String> {
    let ids = vec![producer.name.clone()];
    let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
    eventually("the coordinator answers", async || {
        let answer = producer.coordinator().await?.send(&request).await?;
        check(answer.transaction_states[0].error_code, None)?;
        Ok(answer.transaction_states[0].transaction_state.to_string())
    })
    .await
}

/// The group's offset and its error code, for a consumer that wants it stable.
async fn stable_offset(client: &Client) -> Result<(i64, i16)> {
    let topic = OffsetFetchRequestTopic::default().with_name(topic_name(TOPIC));
    let request = OffsetFetchRequest::default()
        .with_group_id(GroupId(text(GROUP)))
        .with_topics(Some(vec![topic.with_partition_indexes(vec![0])]))
        .with_require_stable(true);
    eventually("the coordinator answers", async || {
        let mut coordinator = client.connect_to(client.coordinator(GROUP).await?).await?;
        let answer = coordinator.send_at(7, &request).await?;
        check(answer.error_code, None)?;
        let partition = &answer.topics[0].partitions[0];
        Ok((partition.committed_offset, partition.error_code))
    })
    .await
}

#[tokio::test]
async fn a_commit_outlives_its_coordinator_and_waits_for_a_partition_that_is_down() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on(STATE, &[&[0]], &[]).await?;
    client.create_topic_on(TOPIC, &[&[2]], &[]).await?;
    client.create_topic_on("doomed", &[&[2]], &[]).await?;
    let mut producer = Producer::start(&client, "p", Generation::Second).await?;
    producer.write(TOPIC, 0).await?;
    producer.write("doomed", 0).await?;

    cluster.kill(2)?;
    let answer = producer.coordinator().await?.send(&producer.end_request(true)).await?;
    assert_eq!(answer.error_code, 0);
    eventually("the coordinator moves", async || client.reassign(STATE, 0, &[1]).await).await?;
    client.wait_for(STATE, 0, "the move ends", |p| p.replicas == [1]).await?;
    client.delete_topic("doomed").await?;
    assert_eq!(state(&producer).await?, "PrepareCommit");

    cluster.start(2).await?;
    assert_eq!(producer.state().await?.transaction_state.as_str(), "CompleteCommit");
    let data = fetch_from(&mut client.leader_connection(TOPIC, 0).await?, TOPIC, 0, 1).await?;
    let marker = decode_batches(data.records.unwrap_or_default())?.remove(0).records.remove(0);
    assert_eq!((marker.control, marker.key.as_deref()), (true, Some(&[0, 0, 0, 1][..])));
    Ok(())
}

#[tokio::test]
async fn writes_behind_a_transactions_first_keep_their_order() -> Result<()> {
    let cluster = Cluster::evenkeel(2).start().await?;
    let client = cluster.client();
    client.create_topic_on(STATE, &[&[0]], &[]).await?;
    client.create_topic_on(TOPIC, &[&[1]], &[]).await?;
    let producer = Producer::start(&client, "p", Generation::Second).await?;
    let (producer_id, producer_epoch) = (producer.id, producer.epoch);
    let mut frames = Vec::new();
    for nth in 0..10 {
        // Every other one is in no transaction, and so needs no word from the coordinator.
        let mut written = record("v");
        if nth % 2 == 0 {
            let sequence = nth / 2;
            written =
                Record { transactional: true, producer_id, producer_epoch, sequence, ..written };
        }
        let mut request = producer.produce_request(TOPIC, 0);
        request.topic_data[0].partition_data[0].records = Some(encode_batch([written]));
        frames.extend(encode_request(nth, "test", 12, &request)?);
    }
    let mut leader = client.leader_connection(TOPIC, 0).await?;
    leader.send_raw(&frames).await?;
    for nth in 0..10 {
        let (_, answer) = decode_response::<ProduceRequest>(leader.receive_raw().await?, 12)?;
        let partition = &answer.responses[0].partition_responses[0];
        assert_eq!((partition.error_code, partition.base_offset), (0, nth));
    }
    Ok(())
}

#[tokio::test]
async fn a_lone_broker_keeps_transactions_and_their_offsets_through_compaction_and_a_kill()
-> Result<()> {
    let builder = Cluster::evenkeel(1).set("log.cleaner.backoff.ms", 20);
    let builder = builder.set("transaction.state.log.num.partitions", 1);
    let mut cluster = builder.set("offsets.topic.num.partitions", 1).start().await?;
    let client = cluster.client();
    client.create_topic(TOPIC, 1, 1, &[]).await?;
    let mut producer = Producer::start(&client, "p", Generation::First).await?;
    producer.enrol_group(GROUP).await?;
    let eager = [("segment.ms", "1"), ("min.cleanable.dirty.ratio", "0")];
    for topic in [STATE, OFFSETS] {
        client.set_topic_configs(topic, &eager).await?;
    }
    for (offset, commit) in [(1, Some(true)), (2, Some(true)), (3, Some(false)), (4, None)] {
        assert_eq!(producer.send_offsets(&producer.offset_request(GROUP, TOPIC, offset)).await?, 0);
        if let Some(commit) = commit {
            assert_eq!(producer.end(commit).await?, 0);
        }
    }
    for (topic, kept) in [(STATE, 1), (OFFSETS, 2)] {
        eventually("only what counts is left", async || {
            let left = client.read_all(topic, 0).await?.len();
            ensure!(left == kept, "{topic} has {left} records");
            Ok(())
        })
        .await?;
    }

    cluster.kill(0)?;
    cluster.start(0).await?;
    assert_eq!(stable_offset(&client).await?, (-1, 88));
    assert_eq!(client.committed_offsets(GROUP, TOPIC).await?, [2]);
    assert_eq!(producer.end(true).await?, 0);
    assert_eq!(stable_offset(&client).await?, (4, 0));
    Ok(())
}

#[tokio::test]
async fn kafkas_decoder_reads_the_records_of_transactions() -> Result<()> {
    let cluster =
        Cluster::evenkeel(1).set("transaction.state.log.num.partitions", 1).start().await?;
    let client = cluster.client();
    client.create_topic(TOPIC, 1, 1, &[]).await?;
    let mut producer = Producer::start(&client, "p", Generation::Second).await?;
    producer.write(TOPIC, 0).await?;
    assert_eq!(producer.end(true).await?, 0);

    let segment = cluster.broker(0).first_segment(STATE).display().to_string();
    let dump =
        kafka_tool("DumpLogSegments", &["--transaction-log-decoder", "--files", &segment]).await?;
    let fields = [
        r#""transactionalId":"p""#,
        r#""topic":"orders","partitionIds":[0]"#,
        r#""transactionStatus":"CompleteCommit""#,
        r#""clientTransactionVersion":2"#,
    ];
    for wanted in fields {
        assert!(dump.contains(wanted), "{wanted} is not in {dump}");
    }
    assert!(!dump.contains("Error"), "{dump}");
    Ok(())
}
