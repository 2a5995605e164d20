//! How long writes stop when a leader is lost, and whether load alone ever makes one seem lost.

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use evenkeel_admin::{JAVA_FAILOVER_SETTING, LIBRDKAFKA_FAILOVER_SETTING};
use evenkeel_e2e::{
    Client, Cluster, ClusterBuilder, Flavor, PATIENCE, Process, StockClient, Writer,
};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::probe::write_to_all;

/// With its default settings, librdkafka waits a minute for a leader that is merely silent.
const STOCK_LIMIT: Duration = Duration::from_secs(70);
const STOCK_CLIENTS: [(&str, StockClient, Option<&str>); 4] = [
    ("librdkafka", StockClient::Confluent, None),
    ("librdkafka, as in the Secret", StockClient::Confluent, Some(LIBRDKAFKA_FAILOVER_SETTING)),
    ("Java", StockClient::Java, None),
    ("Java, as in the Secret", StockClient::Java, Some(JAVA_FAILOVER_SETTING)),
];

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
            let mut rounds = Vec::new();
            for round in 0..self.rounds {
                rounds.push(fail_once(&mut cluster, scenario, round).await?);
            }
            let clients = ["no pauses"].into_iter().chain(STOCK_CLIENTS.map(|(name, ..)| name));
            for (index, client) in clients.enumerate() {
                let name = format!("{scenario:?}").to_lowercase();
                let times = summary(rounds.iter().map(|times| times[index]).collect());
                println!("{name:<11} {client:<29} {times}");
            }
        }
        Ok(())
    }
}

/// `None` stands for a time beyond [`STOCK_LIMIT`].
fn summary(mut times: Vec<Option<Duration>>) -> String {
    times.sort_by_key(|time| time.unwrap_or(Duration::MAX));
    let show = |at: usize| match times[at] {
        Some(time) => format!("{} ms", time.as_millis()),
        None => format!("over {STOCK_LIMIT:?}"),
    };
    format!("median {}, worst {}", show(times.len() / 2), show(times.len() - 1))
}

/// Times one failure with the probe and each stock client, on a topic of its own, and repairs the cluster.
async fn fail_once(
    cluster: &mut Cluster,
    scenario: Scenario,
    round: u16,
) -> Result<Vec<Option<Duration>>> {
    let client = cluster.client();
    let controller = client.quorum().await?.leader;
    let victim = (controller + i32::from(scenario != Scenario::Controller)) % 3;
    let replicas = [victim, (victim + 1) % 3, (victim + 2) % 3];
    let survivor = Client::new(&cluster.broker(replicas[1]).address());
    let partitions = if scenario == Scenario::Thousand { 1000 } else { 1 };
    let raw = format!("raw-{round}");
    client.create_topic_on(&raw, &vec![&replicas[..]; partitions], &[]).await?;
    write_to_all(&survivor, &raw, partitions, None).await?;
    let mut producers = Vec::new();
    for (index, (name, stock, setting)) in STOCK_CLIENTS.into_iter().enumerate() {
        let topic = format!("stock-{round}-{index}");
        client.create_topic_on(&topic, &[&replicas], &[]).await?;
        let mut command = stock.produce(&cluster.bootstrap(), &topic, "none")?;
        command.args(setting);
        let (producer, mut input) = Process::start_with_pipe(command)?;
        writeln!(input, "before")?;
        timeout(PATIENCE, acknowledged(&producer, "before")).await.context(name)?;
        producers.push((producer, input));
    }
    client.wait_until_in_sync(&raw).await?;

    let failed = Instant::now();
    if scenario == Scenario::Silent {
        cluster.pause(victim)?
    } else {
        cluster.kill(victim)?
    }
    producers.iter_mut().try_for_each(|(_, input)| writeln!(input, "after"))?;
    let (raw_time, stock_times) = tokio::join!(
        async {
            write_to_all(&survivor, &raw, partitions, Some(victim)).await.map(|()| failed.elapsed())
        },
        join_all(producers.iter().map(async |(producer, _)| {
            let resumed = timeout(STOCK_LIMIT, acknowledged(producer, "after")).await;
            resumed.ok().map(|()| failed.elapsed())
        })),
    );

    if scenario == Scenario::Silent {
        cluster.resume(victim)?
    } else {
        cluster.spawn(victim)?
    }
    cluster.wait_until_formed().await?;
    client.wait_until_in_sync(&raw).await?;
    client.delete_topic(&raw).await?;
    Ok([Some(raw_time?)].into_iter().chain(stock_times).collect())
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
