//! One of the two clusters that take turns: its settings, its warm-up, its topics.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, ClusterBuilder, Flavor, eventually};

use crate::load::{Length, Load, Pace, Report};
use crate::usage::{Meter, Usage};

/// A cluster is warm once its JVMs together compile on no more than this.
const WARM_COMPILING_CORES: f64 = 0.1;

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

impl Setup {
    /// Most of the time goes to small requests, since a JVM compiles what is called often.
    fn warming_loads(self) -> Vec<(Load, f64)> {
        let (bulk, many) = (Load::new(Pace::FlatOut), Load::new(Pace::PerSecond(5000)));
        match self {
            // Only bulk is measured there.
            Self::Tls => vec![(many, 8.0), (bulk, 2.0)],
            Self::Plain | Self::Lone => vec![
                (Load { readers: 1, ..many }, 6.0),
                (bulk, 1.0),
                (Load { zstd: true, ..bulk }, 1.0),
                (Load::new(Pace::OneAtATime), 12.0),
            ],
        }
    }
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

    /// Repeats the loads that will be measured until compiling has all but stopped, or for `limit`.
    pub async fn warm_up(&mut self, limit: Duration) -> Result<()> {
        let began = Instant::now();
        while !self.is_warm {
            let meter = Meter::start(&self.cluster)?;
            for (load, seconds) in self.setup.warming_loads() {
                self.exchange(load, seconds, &[]).await?;
            }
            let usage = meter.read()?;
            let cores = usage.compiling_seconds / usage.seconds;
            self.is_warm = cores <= WARM_COMPILING_CORES || began.elapsed() >= limit;
            let (flavor, took) = (self.cluster.flavor(), began.elapsed());
            eprintln!(
                "({flavor:?} has warmed up for {took:.0?}, and compiles on {cores:.2} cores)"
            );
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
