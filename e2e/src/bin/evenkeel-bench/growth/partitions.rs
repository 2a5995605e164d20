//! The life of a cluster of three brokers that each hold every partition.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{check, topic_name};
use evenkeel_e2e::{BrokerId, Client, Cluster, PATIENCE, Partition};
use kafka_protocol::messages::AlterPartitionReassignmentsRequest;
use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use tokio::time::sleep;

use super::{limit_files, start_cluster, wait_until_saved};
use crate::figures::{KIBIBYTE, MEBIBYTE, digits};
use crate::probe::write_to_all;
use crate::usage::{Meter, resident_bytes};

pub const COLUMNS: &[&str] = &["Partitions", "Work", "Measured", "For each partition"];

const PARTITIONS_PER_TOPIC: u32 = 1000;

struct Run {
    cluster: Cluster,
    partitions: u32,
    /// With their numbers of partitions.
    topics: Vec<(String, u32)>,
}

pub async fn measure(partitions: u32, idle_seconds: u32) -> Result<()> {
    let topics = (0..partitions)
        .step_by(PARTITIONS_PER_TOPIC as usize)
        .map(|first| (format!("from-{first}"), PARTITIONS_PER_TOPIC.min(partitions - first)));
    let mut run = Run { cluster: start_cluster(3).await?, partitions, topics: topics.collect() };
    let empty_bytes = resident_bytes(&run.cluster)?;
    run.create().await?;
    run.idle(idle_seconds, empty_bytes).await?;
    run.fail_and_restart().await?;
    run.rebalance().await?;
    run.verify().await
}

impl Run {
    async fn create(&self) -> Result<()> {
        let (client, began) = (self.cluster.client(), Instant::now());
        for (topic, partitions) in &self.topics {
            client.create_topic(topic, *partitions as i32, 3, &[]).await?;
        }
        self.print_time("Create, until all are served", began);
        let began = Instant::now();
        self.write_to_all(&client, None).await?;
        self.print_time("First write to each", began);
        Ok(())
    }

    async fn idle(&self, seconds: u32, empty_bytes: f64) -> Result<()> {
        wait_until_saved(&self.cluster).await?;
        let meter = Meter::start(&self.cluster)?;
        sleep(Duration::from_secs(seconds.into())).await;
        let (usage, partitions) = (meter.read()?, self.partitions);
        let percent = 100.0 * usage.cpu_seconds / usage.seconds / 3.0;
        println!("| {partitions} | CPU of an idle broker | {percent:.1}% of a core | |");
        let bytes = resident_bytes(&self.cluster)?;
        println!(
            "| {partitions} | Memory of an idle broker | {} MiB | {} KiB |",
            digits(bytes / MEBIBYTE),
            digits((bytes - empty_bytes) / KIBIBYTE / f64::from(partitions))
        );
        Ok(())
    }

    async fn fail_and_restart(&mut self) -> Result<()> {
        // The worst one to lose.
        let victim = self.cluster.client().quorum().await?.leader;
        let other = (victim + 1) % 3;
        let survivor = Client::new(&self.cluster.broker(other).address());
        let began = Instant::now();
        self.cluster.kill(victim)?;
        self.write_to_all(&survivor, Some(victim)).await?;
        self.print_time("kill -9 of the controller, until each has taken a write", began);

        let began = Instant::now();
        self.cluster.spawn(victim)?;
        self.wait_for_all(&survivor, |partition| partition.isr.len() == 3).await?;
        self.print_time("Its start, until all are in sync", began);

        let (client, began) = (Client::new(&self.cluster.broker(victim).address()), Instant::now());
        self.cluster.stop(other).await?;
        self.print_time("SIGTERM of another broker, until it has ended", began);
        self.wait_for_all(&client, |partition| !partition.isr.contains(&other)).await?;
        let began = Instant::now();
        self.cluster.spawn(other)?;
        self.wait_for_all(&client, |partition| partition.isr.len() == 3).await?;
        self.print_time("Its start, until all are in sync", began);
        Ok(())
    }

    /// A new broker takes a quarter of the replicas, all at once.
    async fn rebalance(&mut self) -> Result<()> {
        let new = self.cluster.prepare_broker()?;
        limit_files(&mut self.cluster, new);
        self.cluster.start(new).await?;
        let (client, began) = (self.cluster.client(), Instant::now());
        for (topic, _) in &self.topics {
            let partitions = client.partitions(topic).await?;
            let moves = (0..).zip(partitions).filter_map(|(index, mut partition)| {
                *partition.replicas.iter_mut().find(|id| **id == index % 4)? = new;
                let replicas = partition.replicas.into_iter().map(Into::into).collect();
                let moved = ReassignablePartition::default().with_partition_index(index);
                Some(moved.with_replicas(Some(replicas)))
            });
            let topic = ReassignableTopic::default()
                .with_name(topic_name(topic))
                .with_partitions(moves.collect());
            let request = AlterPartitionReassignmentsRequest::default().with_topics(vec![topic]);
            let answer = client.connect().await?.send(&request).await?;
            check(answer.error_code, answer.error_message.as_ref())?;
            for result in answer.responses.iter().flat_map(|topic| &topic.partitions) {
                check(result.error_code, result.error_message.as_ref())?;
            }
        }
        while !client.reassignments().await?.is_empty() {
            pause(began).await?;
        }
        self.print_time("Rebalance onto a fourth broker", began);
        Ok(())
    }

    async fn verify(&self) -> Result<()> {
        let client = self.cluster.client();
        for (topic, _) in &self.topics {
            client.wait_until_in_sync(topic).await?;
            let ends = client.end_offsets(topic).await?;
            ensure!(ends.iter().all(|end| *end >= 2), "{topic} has lost a write: {ends:?}");
        }
        Ok(())
    }

    async fn write_to_all(&self, client: &Client, lost: Option<BrokerId>) -> Result<()> {
        for (topic, partitions) in &self.topics {
            write_to_all(client, topic, *partitions as usize, lost).await?;
        }
        Ok(())
    }

    async fn wait_for_all(
        &self,
        client: &Client,
        accept: impl Fn(&Partition) -> bool,
    ) -> Result<()> {
        let began = Instant::now();
        for (topic, _) in &self.topics {
            while !client.partitions(topic).await?.iter().all(&accept) {
                pause(began).await?;
            }
        }
        Ok(())
    }

    fn print_time(&self, work: &str, began: Instant) {
        let (seconds, partitions) = (began.elapsed().as_secs_f64(), self.partitions);
        let each = 1000.0 * seconds / f64::from(partitions);
        println!("| {partitions} | {work} | {} s | {} ms |", digits(seconds), digits(each));
    }
}

/// Between two looks at a cluster, which cost it time.
async fn pause(began: Instant) -> Result<()> {
    ensure!(began.elapsed() < 5 * PATIENCE, "not done after {:.0?}", began.elapsed());
    sleep(Duration::from_millis(10) + began.elapsed() / 25).await;
    Ok(())
}
