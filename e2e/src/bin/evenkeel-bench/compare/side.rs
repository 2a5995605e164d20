//! One of the two clusters that take turns: its settings, its warm-up, its topics.

use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, ClusterBuilder, Flavor, eventually};

use crate::load::{Length, Load, Pace, Report};
use crate::usage::Usage;

/// Left to the kernel, as Evenkeel's are, socket buffers grow past the 100 KiB that would hold
/// Kafka back. And a deleted topic must leave the page cache before the other side's turn.
const KAFKA_SETTINGS: [(&str, &str); 5] = [
    ("socket.send.buffer.bytes", "-1"),
    ("socket.receive.buffer.bytes", "-1"),
    ("replica.socket.receive.buffer.bytes", "-1"),
    ("log.segment.delete.delay.ms", "0"),
    ("log.initial.task.delay.ms", "0"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    Plain,
    Tls,
    Lone,
}

pub struct Side {
    pub cluster: Cluster,
    pub setup: Setup,
    /// The topic with the partition that is moved, once it is filled.
    pub filled: Option<String>,
    is_warm: bool,
    topics_made: u32,
}

/// A write, and the read that verified it.
pub struct Exchange {
    pub write: (Report, Usage),
    pub read: (Report, Usage),
}

impl Side {
    pub async fn start(flavor: Flavor, setup: Setup) -> Result<Self> {
        let mut builder = match setup {
            Setup::Plain => ClusterBuilder::new(flavor, 3).set("min.insync.replicas", 2),
            Setup::Tls => ClusterBuilder::new(flavor, 3).set("min.insync.replicas", 2).tls(),
            Setup::Lone => ClusterBuilder::new(flavor, 1),
        };
        if flavor == Flavor::ApacheKafka {
            for (key, value) in KAFKA_SETTINGS {
                builder = builder.set(key, value);
            }
        }
        let cluster = builder.full_speed().start().await?;
        Ok(Self { cluster, setup, filled: None, is_warm: false, topics_made: 0 })
    }

    /// Most of the time goes to small requests, since a JVM compiles what is called often.
    pub async fn warm_up(&mut self, seconds: f64) -> Result<()> {
        if std::mem::replace(&mut self.is_warm, true) {
            return Ok(());
        }
        let seconds = seconds * if self.cluster.flavor() == Flavor::Evenkeel { 0.1 } else { 1.0 };
        let (bulk, many) = (Load::new(Pace::FlatOut), Load::new(Pace::PerSecond(5000)));
        let shares = match self.setup {
            // Only bulk is measured there.
            Setup::Tls => vec![(many, 0.25), (bulk, 0.05), (bulk, 0.05)],
            _ => vec![
                (Load { readers: 1, ..many }, 0.3),
                (bulk, 0.05),
                (Load { zstd: true, ..bulk }, 0.05),
                (Load::new(Pace::OneAtATime), 0.6),
            ],
        };
        for (load, share) in shares {
            self.exchange(load, seconds * share, &[]).await?;
        }
        Ok(())
    }

    /// Writes to a new topic, reads it back, and removes it.
    pub async fn exchange(
        &mut self,
        load: Load,
        seconds: f64,
        configs: &[(&str, &str)],
    ) -> Result<Exchange> {
        let (topic, client) = (self.new_topic_name(), self.cluster.client());
        client.create_topic(&topic, load.partitions, 3, configs).await?;
        client.wait_until_in_sync(&topic).await?;
        let write = load.write(&self.cluster, &topic, Length::Seconds(seconds)).await?;
        // A side that had dropped a follower would have done less work.
        let partitions = client.partitions(&topic).await?;
        ensure!(partitions.iter().all(|it| it.isr.len() == 3), "out of sync: {partitions:?}");
        let read = load.verify(&self.cluster, &topic, &write.0).await?;
        self.delete_topic(&topic).await?;
        Ok(Exchange { write, read })
    }

    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        self.cluster.client().delete_topic(topic).await?;
        self.wait_until_gone(&format!("{topic}-"), &self.cluster.ids()).await
    }

    pub fn new_topic_name(&mut self) -> String {
        self.topics_made += 1;
        format!("load{}", self.topics_made)
    }

    /// Waits until these brokers have no folder whose name holds `part`, as one does that is renamed
    /// before it is removed.
    pub async fn wait_until_gone(&self, part: &str, brokers: &[i32]) -> Result<()> {
        eventually("the deleted logs are gone", async || {
            for &id in brokers {
                for entry in fs::read_dir(&self.cluster.broker(id).data_dir)? {
                    let name = entry?.file_name();
                    ensure!(!name.to_string_lossy().contains(part), "broker {id} has {name:?}");
                }
            }
            Ok(())
        })
        .await
    }
}
