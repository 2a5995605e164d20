//! Creating and deleting many topics of one partition, on three brokers.

use anyhow::Result;
use evenkeel_e2e::client::{check, topic_name};
use evenkeel_e2e::{Cluster, eventually};
use futures::{StreamExt, TryStreamExt, stream};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::{CreateTopicsRequest, DeleteTopicsRequest, TopicName};

use super::{start_cluster, wait_until_saved};
use crate::figures::digits;
use crate::probe::write_to_all;
use crate::usage::Meter;

pub const COLUMNS: &[&str] = &["Topics", "Work", "Time", "Brokers' CPU"];

const TOPICS_PER_REQUEST: usize = 100;
const WRITES_AT_ONCE: usize = 8;

pub async fn measure(topics: u32) -> Result<()> {
    let cluster = start_cluster(3).await?;
    let names = Vec::from_iter((0..topics).map(|number| topic_name(&format!("topic{number}"))));
    let mut broker = cluster.client().connect().await?;
    let print = |work: &str, meter: Meter| {
        let usage = meter.read()?;
        println!(
            "| {topics} | {work} | {} s | {} s |",
            digits(usage.seconds),
            digits(usage.cpu_seconds)
        );
        anyhow::Ok(())
    };

    let meter = Meter::start(&cluster)?;
    for names in names.chunks(TOPICS_PER_REQUEST) {
        let one = CreatableTopic::default().with_num_partitions(1).with_replication_factor(3);
        let all = names.iter().map(|name| one.clone().with_name(name.clone())).collect();
        let answer = broker.send(&CreateTopicsRequest::default().with_topics(all)).await?;
        answer.topics.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))?;
    }
    print("Create", meter)?;
    // An empty replica has no folder to delete.
    let client = cluster.client();
    let write = async |name: &TopicName| write_to_all(&client, name, 1, None).await;
    stream::iter(&names).map(Ok).try_for_each_concurrent(WRITES_AT_ONCE, write).await?;
    wait_until_saved(&cluster).await?;
    wait_for_folders(&cluster, names.len()).await?;

    let meter = Meter::start(&cluster)?;
    for names in names.chunks(TOPICS_PER_REQUEST) {
        let request = DeleteTopicsRequest::default().with_topic_names(names.to_vec());
        let answer = broker.send_at(5, &request.with_timeout_ms(30_000)).await?;
        answer
            .responses
            .iter()
            .try_for_each(|it| check(it.error_code, it.error_message.as_ref()))?;
    }
    wait_for_folders(&cluster, 0).await?;
    print("Delete, until their folders are gone", meter)
}

async fn wait_for_folders(cluster: &Cluster, count: usize) -> Result<()> {
    eventually("each broker has a folder for each topic", async || {
        for id in cluster.ids() {
            let entries = std::fs::read_dir(&cluster.broker(id).data_dir)?.flatten();
            let found =
                entries.filter(|it| it.file_name().to_string_lossy().contains("topic")).count();
            anyhow::ensure!(found == count, "broker {id} has {found}");
        }
        Ok(())
    })
    .await
}
