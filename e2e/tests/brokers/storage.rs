//! Retention, compaction, DeleteRecords, and what brokers say of their logs.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytes::Bytes;
use evenkeel_e2e::client::{check, encode_batch, produce_to, record, topic_name};
use evenkeel_e2e::{
    BrokerId, Client, Cluster, eventually, kafka_error, kafka_tool, kafka_tool_command, values,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{
    DeleteRecordsRequest, DescribeLogDirsRequest, DescribeProducersRequest,
};
use kafka_protocol::records::Record;

use crate::restores::{back_up, outrun_the_log, restore};

/// The files of partition 0 on one broker whose names end in `suffix`, by name.
pub fn files(
    cluster: &Cluster,
    broker: BrokerId,
    topic: &str,
    suffix: &str,
) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(cluster.broker(broker).data_dir.join(format!("{topic}-0")))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(suffix));
    paths.sort();
    Ok(paths)
}

pub async fn delete_records(client: &Client, topic: &str, offset: i64) -> Result<i64> {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topics = vec![
        DeleteRecordsTopic::default().with_name(topic_name(topic)).with_partitions(partitions),
    ];
    let request = DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(25_000);
    let response = client.leader_connection(topic, 0).await?.send(&request).await?;
    let result = &response.topics[0].partitions[0];
    check(result.error_code, None).map(|()| result.low_watermark)
}

async fn send(client: &Client, topic: &str, record: Record) -> Result<i64> {
    produce_to(&mut client.leader_connection(topic, 0).await?, topic, 0, -1, encode_batch([record]))
        .await
}

async fn put(client: &Client, key: &'static str, value: Option<&'static str>) -> Result<i64> {
    let keyed = Record { key: Some(key.into()), value: value.map(Bytes::from), ..record("") };
    send(client, "table", keyed).await
}

async fn wait_for_offsets(client: &Client, expected: &[i64]) -> Result<()> {
    eventually("compaction leaves these offsets", async || {
        let offsets: Vec<_> = client.read_all("table", 0).await?.iter().map(|r| r.offset).collect();
        ensure!(offsets == expected, "the log has {offsets:?}, not {expected:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn retention_frees_every_replicas_files_and_offsets_go_on_after_a_crash() -> Result<()> {
    let mut cluster =
        Cluster::evenkeel(2).set("log.retention.check.interval.ms", 50).start().await?;
    let client = cluster.client();
    client.create_topic_on("t", &[&[0, 1]], &[("segment.bytes", "1048576")]).await?;
    for _ in 0..5 {
        client.produce("t", 0, &["x".repeat(600_000)]).await?;
    }
    for (config, start) in [(("retention.bytes", "1000000"), 3), (("retention.ms", "1"), 5)] {
        client.set_topic_configs("t", &[config]).await?;
        eventually("the old segments are gone", async || {
            for broker in [0, 1] {
                ensure!(
                    files(&cluster, broker, "t", ".log")?[0].ends_with(format!("{start:020}.log"))
                );
            }
            Ok(())
        })
        .await?;
        assert_eq!(client.start_offset("t", 0).await?, start);
    }
    cluster.kill_all()?;
    cluster.start_all().await?;
    client.wait_until_in_sync("t").await?;
    assert_eq!(client.produce("t", 0, &["next"]).await?, 5);
    Ok(())
}

#[tokio::test]
async fn deleted_records_stay_deleted_after_a_crash_and_on_a_new_replica() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("t", &[&[0, 1]], &[]).await?;
    client.create_topic("table", 1, 1, &[("cleanup.policy", "compact")]).await?;
    client.produce("t", 0, &["a", "b", "c"]).await?;
    for (topic, offset, error) in [
        ("t", 4, ResponseError::OffsetOutOfRange),
        ("t", -2, ResponseError::OffsetOutOfRange),
        ("table", 0, ResponseError::PolicyViolation),
    ] {
        assert_eq!(kafka_error(&delete_records(&client, topic, offset).await), Some(error));
    }
    assert_eq!(delete_records(&client, "t", 2).await?, 2);
    cluster.kill_all()?;
    cluster.start_all().await?;
    for leader in [1, 2] {
        client.wait_until_in_sync("t").await?;
        client.reassign("t", 0, &[leader]).await?;
        client.wait_for("t", 0, "the move ends", |p| p.replicas == [leader]).await?;
        assert_eq!(values(&client.read_all("t", 0).await?), ["c"]);
    }
    client.wait_until_agreed("t").await?;
    assert_eq!(delete_records(&client, "t", -1).await?, 3);
    Ok(())
}

/// Three brokers hold a value of the key `gone`, in a table that drops tombstones as soon as it may.
async fn table_with_a_value() -> Result<(Cluster, Client)> {
    let cluster = Cluster::evenkeel(3).set("log.cleaner.backoff.ms", 20).start().await?;
    let client = cluster.client();
    let configs = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "20"),
        ("delete.retention.ms", "0"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    client.create_topic_on("table", &[&[0, 1, 2]], &configs).await?;
    put(&client, "gone", Some("old")).await?;
    Ok((cluster, client))
}

#[tokio::test]
async fn a_tombstone_waits_for_the_replica_that_was_away() -> Result<()> {
    let (mut cluster, client) = table_with_a_value().await?;
    cluster.stop(2).await?;
    put(&client, "gone", None).await?;
    // Each of these shows that another pass has run, and left the tombstone.
    put(&client, "kept", Some("1")).await?;
    for _ in 0..3 {
        let offset = put(&client, "kept", Some("2")).await?;
        wait_for_offsets(&client, &[1, offset]).await?;
    }

    cluster.start(2).await?;
    wait_for_offsets(&client, &[5]).await?;
    client.reassign("table", 0, &[2]).await?;
    client.wait_for("table", 0, "the move ends", |p| p.replicas == [2]).await?;
    let records = client.read_all("table", 0).await?;
    assert!(records.iter().all(|record| record.offset != 0), "the deleted value came back");
    wait_for_offsets(&client, &[5]).await
}

/// Deletes the key `gone`, waits until its tombstone has gone too, and returns the one offset left.
async fn delete_for_good(client: &Client) -> Result<i64> {
    put(client, "gone", None).await?;
    let kept = put(client, "kept", Some("1")).await?;
    wait_for_offsets(client, &[kept]).await.map(|()| kept)
}

async fn assert_broker_2_serves_only(client: &Client, kept: i64) -> Result<()> {
    client.wait_for("table", 0, "broker 2 is in sync", |p| p.isr == [0, 1, 2]).await?;
    client.reassign("table", 0, &[2]).await?;
    client.wait_for("table", 0, "the move ends", |p| p.replicas == [2]).await?;
    let records = client.read_all("table", 0).await?;
    assert!(records.iter().all(|record| record.offset != 0), "the deleted value came back");
    wait_for_offsets(client, &[kept]).await
}

#[tokio::test]
async fn a_replica_moved_away_and_back_while_down_brings_no_deleted_value() -> Result<()> {
    let (mut cluster, client) = table_with_a_value().await?;
    cluster.stop(2).await?;
    client.reassign("table", 0, &[0, 1]).await?;
    client.wait_until_in_sync("table").await?;
    let kept = delete_for_good(&client).await?;
    client.reassign("table", 0, &[0, 1, 2]).await?;
    cluster.start(2).await?;
    assert_broker_2_serves_only(&client, kept).await
}

#[tokio::test]
async fn a_replica_moved_away_and_back_while_paused_brings_no_deleted_value() -> Result<()> {
    let (mut cluster, _) = table_with_a_value().await?;
    let client = Client::new(&cluster.broker(0).address());
    cluster.pause(2)?;
    client.wait_for("table", 0, "broker 2 is fenced", |p| p.isr == [0, 1]).await?;
    client.reassign("table", 0, &[0, 1]).await?;
    let kept = delete_for_good(&client).await?;
    client.reassign("table", 0, &[2, 0, 1]).await?;
    // So that it is sure to see both moves as one change.
    outrun_the_log(&cluster, &client, "table").await?;
    cluster.resume(2)?;
    assert_broker_2_serves_only(&client, kept).await
}

#[tokio::test]
async fn a_replica_restored_from_an_old_copy_brings_no_deleted_value() -> Result<()> {
    let (mut cluster, client) = table_with_a_value().await?;
    let copy = back_up(&mut cluster, 2).await?;
    let kept = delete_for_good(&client).await?;
    cluster.stop(2).await?;
    restore(&mut cluster, 2, &copy)?;
    cluster.start(2).await?;
    assert_broker_2_serves_only(&client, kept).await
}

#[tokio::test]
async fn a_move_copies_a_log_with_gaps_and_retention_applies_beside_compaction() -> Result<()> {
    let cluster = Cluster::evenkeel(2).set("log.cleaner.backoff.ms", 20).start().await?;
    let client = cluster.client();
    let configs = [
        ("cleanup.policy", "compact,delete"),
        ("segment.ms", "20"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    client.create_topic_on("table", &[&[0]], &configs).await?;
    for key in ["a", "b", "a", "c", "c"] {
        put(&client, key, Some("v")).await?;
    }
    wait_for_offsets(&client, &[1, 2, 4]).await?;

    client.reassign("table", 0, &[1]).await?;
    client.wait_for("table", 0, "the move ends", |p| p.replicas == [1]).await?;
    wait_for_offsets(&client, &[1, 2, 4]).await?;

    client.set_topic_configs("table", &[("retention.ms", "1")]).await?;
    eventually("retention drops the last value of each key too", async || {
        let start = client.start_offset("table", 0).await?;
        ensure!(start == 5, "the log starts at {start}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn every_replica_describes_its_size_its_disk_and_its_producers() -> Result<()> {
    let cluster = Cluster::evenkeel(2).start().await?;
    let client = cluster.client();
    client.create_topic_on("t", &[&[0, 1], &[1, 0]], &[("min.insync.replicas", "2")]).await?;
    send(&client, "t", Record { producer_id: 77, producer_epoch: 3, sequence: 0, ..record("v") })
        .await?;
    for broker in [0, 1] {
        let mut connection = client.connect_to(broker).await?;
        let all = connection.send(&DescribeLogDirsRequest::default().with_topics(None)).await?;
        let dir = &all.results[0];
        assert_eq!(dir.log_dir.as_str(), cluster.broker(broker).data_dir.to_string_lossy());
        assert!((1..dir.total_bytes).contains(&dir.usable_bytes));
        let sizes: Vec<_> =
            dir.topics[0].partitions.iter().map(|p| p.partition_size as u64).collect();
        assert_eq!(sizes, [files(&cluster, broker, "t", ".log")?[0].metadata()?.len(), 0]);

        let one = DescribableLogDirTopic::default()
            .with_topic(topic_name("t"))
            .with_partitions(vec![1, 9]);
        let some = connection
            .send(&DescribeLogDirsRequest::default().with_topics(Some(vec![one])))
            .await?;
        assert_eq!(some.results[0].topics[0].partitions, dir.topics[0].partitions[1..]);

        let topic =
            TopicRequest::default().with_name(topic_name("t")).with_partition_indexes(vec![0, 9]);
        let answer =
            connection.send(&DescribeProducersRequest::default().with_topics(vec![topic])).await?;
        let partitions = &answer.topics[0].partitions;
        let producer = &partitions[0].active_producers[0];
        assert_eq!(
            (*producer.producer_id, producer.producer_epoch, producer.last_sequence),
            (77, 3, 0)
        );
        assert_eq!(partitions[1].error_code, ResponseError::UnknownTopicOrPartition.code());
    }
    Ok(())
}

#[tokio::test]
async fn kafkas_dump_tool_finds_no_fault_in_compacted_segments_or_their_indexes() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).set("log.cleaner.backoff.ms", 20).start().await?;
    let client = cluster.client();
    client
        .create_topic(
            "table",
            1,
            1,
            &[("cleanup.policy", "compact"), ("index.interval.bytes", "0")],
        )
        .await?;
    for (key, value) in
        [("a", Some("1")), ("b", Some("2")), ("c", Some("3")), ("a", None), ("d", Some("4"))]
    {
        put(&client, key, value).await?;
    }
    client.set_topic_configs("table", &[("segment.ms", "1")]).await?;
    wait_for_offsets(&client, &[1, 2, 3, 4]).await?;
    cluster.stop(0).await?;

    let first = |suffix| {
        Ok::<_, anyhow::Error>(files(&cluster, 0, "table", suffix)?[0].display().to_string())
    };
    let paths = [first(".log")?, first(".index")?, first(".timeindex")?].join(",");
    let dump = kafka_tool("DumpLogSegments", &["--print-data-log", "--files", &paths]).await?;
    assert_eq!(dump.matches("isvalid: true").count(), 5, "{dump}");
    for expected in ["key: b payload: 2", "offset: 4 position: ", "timestamp: "] {
        assert!(dump.contains(expected), "{expected} is not in {dump}");
    }
    // The tool reports a wrong index on standard error, and still succeeds.
    let complaints = || -> Result<String> {
        let args = ["--verify-index-only", "--files", &paths];
        Ok(String::from_utf8(kafka_tool_command("DumpLogSegments", &args)?.output()?.stderr)?)
    };
    let found = complaints()?;
    assert!(!found.contains("table-0"), "{found}");
    let mut index = std::fs::read(first(".index")?)?;
    index[3] += 1;
    std::fs::write(first(".index")?, index)?;
    assert!(complaints()?.contains("table-0"), "the tool notices an index that is wrong");
    Ok(())
}
