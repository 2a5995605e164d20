//! How long writes stop when a leader is lost, and whether load alone ever makes one seem lost.

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use evenkeel_e2e::{
    Client, Cluster, ClusterBuilder, Flavor, PATIENCE, Process, StockClient, Writer,
};
use tokio::time::{sleep, timeout};

use crate::probe::write_to_all;

/// With its default settings, librdkafka waits a minute for a leader that is merely silent.
const LIBRDKAFKA_LIMIT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Failover {
    /// How often each failure is timed.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Run only these.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How long `saturated` keeps every core busy.
    #[arg(long, default_value_t = 60)]
    saturated_seconds: u64,
    /// Measure Apache Kafka instead. Its controller is a process apart, and is never killed.
    #[arg(long)]
    apache_kafka: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Scenario {
    /// kill -9 of a leader.
    Leader,
    /// kill -9 of a leader that is also the controller.
    Controller,
    /// kill -9 of the leader of 1,000 partitions, until each of them has taken a write.
    Thousand,
    /// SIGSTOP of a leader.
    Silent,
    /// No failure, but no idle core either.
    Saturated,
}

impl Failover {
    pub async fn run(self) -> Result<()> {
        let flavor = if self.apache_kafka { Flavor::ApacheKafka } else { Flavor::Evenkeel };
        let wanted = Scenario::value_variants().iter().filter(|scenario| {
            (self.only.is_empty() || self.only.contains(scenario))
                && !(self.apache_kafka && **scenario == Scenario::Controller)
        });
        println!("{flavor:?}, three brokers: from the failure to the next acknowledged write");
        for &scenario in wanted {
            let mut cluster = ClusterBuilder::new(flavor, 3).full_speed().start().await?;
            if scenario == Scenario::Saturated {
                saturate(&cluster, Duration::from_secs(self.saturated_seconds)).await?;
                continue;
            }
            let (mut raw, mut librdkafka) = (Vec::new(), Vec::new());
            for round in 0..self.rounds {
                let times = fail_once(&mut cluster, scenario, round).await?;
                raw.push(Some(times.0));
                librdkafka.push(times.1);
            }
            let name = format!("{scenario:?}").to_lowercase();
            println!("{name:<11} {:<38} librdkafka: {}", summary(raw), summary(librdkafka));
        }
        Ok(())
    }
}

/// `None` stands for a time beyond [`LIBRDKAFKA_LIMIT`].
fn summary(mut times: Vec<Option<Duration>>) -> String {
    times.sort_by_key(|time| time.unwrap_or(Duration::MAX));
    let show = |at: usize| match times[at] {
        Some(time) => format!("{} ms", time.as_millis()),
        None => format!("over {LIBRDKAFKA_LIMIT:?}"),
    };
    format!("median {}, worst {}", show(times.len() / 2), show(times.len() - 1))
}

/// Times one failure with both clients, each on a topic of its own, and repairs the cluster.
async fn fail_once(
    cluster: &mut Cluster,
    scenario: Scenario,
    round: u16,
) -> Result<(Duration, Option<Duration>)> {
    let client = cluster.client();
    let controller = client.quorum().await?.leader;
    let victim = (controller + i32::from(scenario != Scenario::Controller)) % 3;
    let replicas = [victim, (victim + 1) % 3, (victim + 2) % 3];
    let survivor = Client::new(&cluster.broker(replicas[1]).address());
    let partitions = if scenario == Scenario::Thousand { 1000 } else { 1 };
    let (raw, stock) = (format!("raw-{round}"), format!("stock-{round}"));
    client.create_topic_on(&raw, &vec![&replicas[..]; partitions], &[]).await?;
    client.create_topic_on(&stock, &[&replicas], &[]).await?;
    write_to_all(&survivor, &raw, partitions, None).await?;
    let producer = StockClient::Confluent.produce(&cluster.bootstrap(), &stock, "none")?;
    let (producer, mut input) = Process::start_with_pipe(producer)?;
    writeln!(input, "before")?;
    timeout(PATIENCE, acknowledged(&producer, "before"))
        .await
        .context("librdkafka's first write")?;
    client.wait_until_in_sync(&raw).await?;

    let failed = Instant::now();
    if scenario == Scenario::Silent {
        cluster.pause(victim)?
    } else {
        cluster.kill(victim)?
    }
    writeln!(input, "after")?;
    let (raw_time, stock_time) = tokio::join!(
        async {
            write_to_all(&survivor, &raw, partitions, Some(victim)).await.map(|()| failed.elapsed())
        },
        timeout(LIBRDKAFKA_LIMIT, async {
            acknowledged(&producer, "after").await;
            failed.elapsed()
        }),
    );

    if scenario == Scenario::Silent {
        cluster.resume(victim)?
    } else {
        cluster.spawn(victim)?
    }
    cluster.wait_until_formed().await?;
    client.wait_until_in_sync(&raw).await?;
    client.delete_topic(&raw).await?;
    Ok((raw_time?, stock_time.ok()))
}

async fn acknowledged(producer: &Process, value: &str) {
    while !producer.stdout().contains(value) {
        sleep(Duration::from_millis(5)).await;
    }
}

/// Writes while two spinning threads for each core compete with the brokers.
async fn saturate(cluster: &Cluster, duration: Duration) -> Result<()> {
    let client = cluster.client();
    client.create_topic("load", 6, 3, &[]).await?;
    let elections = async || {
        let partitions = client.partitions("load").await?;
        let epochs = partitions.iter().map(|partition| partition.leader_epoch).sum::<i32>();
        anyhow::Ok((epochs, client.quorum().await?.term))
    };
    let before = elections().await?;
    let producer = StockClient::Confluent.produce(&cluster.bootstrap(), "load", "none")?;
    let writer = Writer::start(producer, "load", 1000, 1000)?;
    let running = Arc::new(());
    for _ in 0..2 * thread::available_parallelism()?.get() {
        let running = Arc::downgrade(&running);
        thread::spawn(move || while running.strong_count() > 0 {});
    }
    sleep(duration).await;
    drop(running);
    let written = writer.finish().await?.len();
    let after = elections().await?;
    let (leaders, controllers) = (after.0 - before.0, after.1 - before.1);
    println!(
        "saturated   {duration:?}, {written} writes: {leaders} changes of leader, {controllers} \
         elections of a controller"
    );
    ensure!(leaders == 0, "load alone caused a failover");
    Ok(())
}
