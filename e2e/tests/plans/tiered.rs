//! What the planner expects a move of a tiered partition to copy, against what Apache Kafka does copy.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use evenkeel_admin::Admin;
use evenkeel_e2e::{Cluster, eventually, tool};

/// Each has a segment of its own.
const RECORD_BYTES: u64 = 1_000_000;
const RECORDS: i64 = 6;

#[tokio::test]
async fn apache_kafka_copies_what_the_planner_expects_of_a_tiered_partition() -> Result<()> {
    let store = tempfile::tempdir()?;
    let plug_in = "org.apache.kafka.server.log.remote.storage.LocalTieredStorage";
    let cluster = Cluster::apache_kafka(2)
        .set("remote.log.storage.system.enable", true)
        .set("remote.log.storage.manager.class.name", plug_in)
        .set("remote.log.storage.manager.class.path", tool("plug-in")?.join("libs/*").display())
        .set("rsm.config.dir", store.path().display())
        .set("remote.log.metadata.manager.listener.name", "PLAINTEXT")
        .set("rlmm.config.remote.log.metadata.topic.replication.factor", 1)
        .set("rlmm.config.remote.log.metadata.topic.min.isr", 1)
        .set("rlmm.config.remote.log.metadata.topic.num.partitions", 1)
        .set("remote.log.manager.task.interval.ms", 500)
        .set("log.retention.check.interval.ms", 500)
        .set("log.initial.task.delay.ms", 0);
    let cluster = cluster.start().await?;
    let client = cluster.client();

    for (topic, starts_at_tail, local_bytes) in
        [("plain", "false", "3500000"), ("tail", "true", "3500000"), ("all-local", "true", "-2")]
    {
        let setting = [("follower.fetch.last.tiered.offset.enable", starts_at_tail)];
        client.set_broker_configs(None, &setting).await?;
        let configs = [
            ("remote.storage.enable", "true"),
            ("segment.bytes", "1048576"),
            ("local.retention.bytes", local_bytes),
        ];
        client.create_topic_on(topic, &[&[0]], &configs).await?;
        for _ in 0..RECORDS {
            client.produce(topic, 0, &[vec![b'x'; RECORD_BYTES as usize]]).await?;
        }
        eventually(
            "all closed segments are uploaded, and local retention is applied",
            async || {
                ensure!(client.last_uploaded_offset(topic, 0).await? == RECORDS - 2);
                ensure!(client.local_start_offset(topic, 0).await? == 2 || local_bytes == "-2");
                Ok(())
            },
        )
        .await?;

        let admin =
            Admin::new(vec![cluster.broker(0).address()], Arc::new(cluster.client_config()));
        let snapshot = admin.observe(&BTreeSet::new()).await?.snapshot;
        let expected = snapshot.partition(topic, 0).and_then(|it| it.local_bytes).context(topic)?;
        client.reassign(topic, 0, &[0, 1]).await?;
        client.wait_for(topic, 0, "it is copied", |it| it.isr.len() == 2).await?;
        assert_eq!(expected / RECORD_BYTES, copied_records(&cluster, topic)?, "{topic}");
    }
    Ok(())
}

fn copied_records(cluster: &Cluster, topic: &str) -> Result<u64> {
    let mut records = 0;
    for entry in fs::read_dir(cluster.broker(1).data_dir.join(format!("{topic}-0")))? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "log") {
            records += path.metadata()?.len() / RECORD_BYTES;
        }
    }
    Ok(records)
}
