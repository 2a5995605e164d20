//! How Evenkeel's costs grow with partitions, topics, connections and logs.

mod connections;
mod partitions;
mod recovery;
mod topics;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use evenkeel_e2e::{BrokerId, Cluster};
use tokio::time::sleep;

use crate::figures::{print_failure, print_heading};
use crate::usage::{bytes_stored, describe_machine, settle_disk};

/// A log that has changed gets its checkpoint within this time, unless very many have.
const CHECKPOINT_TURN: Duration = Duration::from_secs(31);
/// More than the probes of their disks have idle brokers write in three seconds.
const IDLE_BYTES: f64 = 500_000.0;

#[derive(clap::Args)]
pub struct Growth {
    /// Run only these.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Dimension>,
    /// Numbers of partitions, with three replicas each.
    #[arg(long, value_delimiter = ',', default_value = "1000,10000", value_parser = value_parser!(u32).range(1..))]
    partitions: Vec<u32>,
    /// Numbers of topics, with one partition each.
    #[arg(long, value_delimiter = ',', default_value = "1000,10000", value_parser = value_parser!(u32).range(1..))]
    topics: Vec<u32>,
    /// Numbers of connections, spread over three brokers.
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = value_parser!(u32).range(1..))]
    connections: Vec<u32>,
    /// Sizes of one broker's logs.
    #[arg(long, value_delimiter = ',', default_value = "1024,10240", value_parser = value_parser!(u32).range(1..))]
    log_mib: Vec<u32>,
    /// How long idle CPU is measured, and how long connections write.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Dimension {
    /// Creating, failing over, restarting, idling, and rebalancing onto a new broker.
    Partitions,
    /// Creating and deleting.
    Topics,
    /// Each writes one record at a time.
    Connections,
    /// A restart after kill -9.
    Logs,
}

impl Growth {
    pub async fn run(self) -> Result<()> {
        println!("{} Each broker may open 1,024 files.", describe_machine()?);
        let mut failed = Vec::new();
        let wanted = |dimension: &&Dimension| self.only.is_empty() || self.only.contains(dimension);
        for &dimension in Dimension::value_variants().iter().filter(wanted) {
            let (columns, sizes) = match dimension {
                Dimension::Partitions => (partitions::COLUMNS, &self.partitions),
                Dimension::Topics => (topics::COLUMNS, &self.topics),
                Dimension::Connections => (connections::COLUMNS, &self.connections),
                Dimension::Logs => (recovery::COLUMNS, &self.log_mib),
            };
            print_heading(columns);
            for &size in sizes {
                settle_disk().await?;
                let outcome = match dimension {
                    Dimension::Partitions => partitions::measure(size, self.seconds).await,
                    Dimension::Topics => topics::measure(size).await,
                    Dimension::Connections => connections::measure(size, self.seconds).await,
                    Dimension::Logs => recovery::measure(size).await,
                };
                if let Err(error) = outcome {
                    print_failure(&size.to_string(), &error);
                    failed.push((dimension, size));
                }
            }
        }
        ensure!(failed.is_empty(), "these failed: {failed:?}");
        Ok(())
    }
}

async fn start_cluster(brokers: BrokerId) -> Result<Cluster> {
    // A broker is not idle during the day's scrub, which takes an eighth of a second for each log.
    let builder = Cluster::evenkeel(brokers).set("log.scrub.bytes.per.second", 0);
    let mut cluster = builder.prepare().await?;
    cluster.ids().into_iter().for_each(|id| limit_files(&mut cluster, id));
    cluster.start_all().await?;
    Ok(cluster)
}

fn limit_files(cluster: &mut Cluster, id: BrokerId) {
    cluster.broker_mut(id).wrapper = vec!["prlimit".into(), "--nofile=1024".into()];
}

/// Until every log has its checkpoint, a broker is not idle.
async fn wait_until_saved(cluster: &Cluster) -> Result<()> {
    sleep(CHECKPOINT_TURN).await;
    loop {
        let before = bytes_stored(cluster)?;
        sleep(Duration::from_secs(3)).await;
        if bytes_stored(cluster)? - before < IDLE_BYTES {
            return Ok(());
        }
    }
}
