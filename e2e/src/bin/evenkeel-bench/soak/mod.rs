//! Five brokers under stock clients, random faults and continuous moves; then the history is checked.

mod faults;
mod network;

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{
    BrokerId, Client, Cluster, Entry, History, PATIENCE, Process, StockClient, Writer, eventually,
    read_topic, tool,
};
use evenkeel_wire::client::ClientConfig;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::faults::Fault;
use self::network::Network;

const BROKERS: BrokerId = 5;
const TOPIC: &str = "soak";
const PARTITIONS: i32 = 6;
const REPLICAS: usize = 3;
const WRITERS: [(StockClient, &str, &str); 3] = [
    (StockClient::Confluent, "librdkafka", "lz4"),
    (StockClient::Java, "java", "none"),
    (StockClient::FranzGo, "franz", "zstd"),
];

/// How long, and with which faults.
#[derive(clap::Args)]
pub struct Soak {
    /// How long to go on for. Each kind of fault is played at least once, whatever this says.
    #[arg(long, default_value_t = 1800)]
    seconds: u64,
    /// Records a second from each of the three producers.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Picks the faults and the moves. Timing still differs from run to run.
    #[arg(long, default_value_t = rand::random(), hide_default_value = true)]
    seed: u64,
}

impl Soak {
    /// Fails if anything acknowledged was lost, duplicated or reordered, or the cluster didn't heal.
    pub async fn run(self) -> Result<()> {
        // Inside, nothing can be downloaded.
        for name in ["network", "kcat", "python", "kafka", "java", "go"] {
            tool(name)?;
        }
        network::isolate_this_process()?;
        println!("soak: seed {}", self.seed);
        let cluster =
            Cluster::evenkeel(BROKERS).racks(&["a", "b", "c"]).secret("the secret of the soak");
        let (network, mut cluster) = Network::build(cluster).await?;
        let outcome = self.exercise(&mut cluster, &network).await;
        if outcome.is_err() {
            cluster.keep_files();
        }
        outcome.with_context(|| {
            format!("seed {}; data and logs are in {}", self.seed, cluster.dir().display())
        })
    }

    async fn exercise(&self, cluster: &mut Cluster, network: &Network) -> Result<()> {
        cluster.start_all().await?;
        let client = cluster
            .client()
            .with_config(ClientConfig { timeout: Duration::from_secs(5), ..Default::default() });
        client
            .create_topic(TOPIC, PARTITIONS, REPLICAS as i16, &[("segment.bytes", "1048576")])
            .await?;
        let bootstrap = cluster.bootstrap();
        let follower = Process::start(read_topic(&bootstrap, TOPIC)?)?;
        let mut writers = Vec::new();
        for (stock, name, codec) in WRITERS {
            writers.push(Writer::start(
                stock.produce(&bootstrap, TOPIC, codec)?,
                name,
                self.rate,
                20,
            )?);
        }

        let moves = Cell::new(0);
        let faults = tokio::select! {
            played = self.play_faults(cluster, network, &client, &mut writers) => played?,
            () = keep_moving(&client, self.seed, &moves) => unreachable!("it never ends"),
        };
        ensure!(moves.get() > 0, "the cluster accepted no move");

        let mut history = History::default();
        for writer in writers {
            history.acknowledged.extend(writer.finish().await?);
        }
        eventually("the last moves end", async || {
            let moving = client.reassignments().await?;
            ensure!(moving.is_empty(), "{moving:?} are moving");
            Ok(())
        })
        .await?;
        let mut reader = read_topic(&bootstrap, TOPIC)?;
        reader.arg("-e");
        history.log = Entry::parse_all(
            &Process::start(reader)?.finish_within(3 * PATIENCE).await?.success()?,
        )?;
        history.consumed = Entry::parse_all(&follower.stdout())?;
        history.check()?;
        ensure!(!history.consumed.is_empty(), "the consumer read nothing: {}", follower.stderr());
        replicas_are_identical(cluster, &client).await?;
        let (records, moves) = (history.acknowledged.len(), moves.get());
        println!(
            "soak: {faults} faults, {moves} moves, {records} records: none lost, duplicated or reordered"
        );
        Ok(())
    }

    async fn play_faults(
        &self,
        cluster: &mut Cluster,
        network: &Network,
        client: &Client,
        writers: &mut [Writer],
    ) -> Result<usize> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let started = Instant::now();
        let mut deck = Fault::ALL;
        let mut played = 0;
        recover(client, writers).await?;
        while played < deck.len() || started.elapsed().as_secs() < self.seconds {
            if played % deck.len() == 0 {
                deck.shuffle(&mut random);
            }
            let fault = deck[played % deck.len()];
            let victims = pick_victims(client, &mut random).await?;
            // On both sides of the time after which a silent broker is fenced.
            let length = Duration::from_millis(random.random_range(500..6000));
            println!(
                "{:>5} s  {fault:?} broker {} for {length:.1?}",
                started.elapsed().as_secs(),
                victims[0]
            );
            fault
                .play(cluster, network, victims, length)
                .await
                .with_context(|| format!("playing {fault:?}"))?;
            recover(client, writers).await.with_context(|| format!("recovering from {fault:?}"))?;
            played += 1;
        }
        Ok(played)
    }
}

/// The first is the controller or a partition's leader, since that is where faults bite.
async fn pick_victims(client: &Client, random: &mut ChaCha8Rng) -> Result<[BrokerId; 2]> {
    let (strike_controller, partition) =
        (random.random_ratio(1, 3), random.random_range(0..PARTITIONS));
    let victim = eventually("there is a victim", async || {
        let id = if strike_controller {
            client.controller().await?
        } else {
            client.leader(TOPIC, partition).await?
        };
        ensure!(id >= 0, "there is no controller");
        Ok(id)
    })
    .await?;
    Ok([victim, (victim + random.random_range(1..BROKERS)) % BROKERS])
}

/// Writes flow, and every partition has its copies back, so that the next fault may be a wipe.
async fn recover(client: &Client, writers: &mut [Writer]) -> Result<()> {
    for writer in writers {
        writer.wait_for_progress(PARTITIONS as usize).await?;
    }
    for partition in 0..PARTITIONS {
        client
            .wait_for(TOPIC, partition, "three replicas are in sync", |found| {
                found.isr.len() >= REPLICAS
            })
            .await?;
    }
    Ok(())
}

/// Under faults any of these requests may fail, so it only counts the moves that were accepted.
async fn keep_moving(client: &Client, seed: u64, accepted: &Cell<u32>) {
    let mut random = ChaCha8Rng::seed_from_u64(!seed);
    let brokers: Vec<_> = (0..BROKERS).collect();
    loop {
        tokio::time::sleep(Duration::from_millis(random.random_range(100..1000))).await;
        let partition = random.random_range(0..PARTITIONS);
        let mut replicas: Vec<_> =
            brokers.choose_multiple(&mut random, REPLICAS).copied().collect();
        replicas.shuffle(&mut random);
        if client.reassign(TOPIC, partition, &replicas).await.is_ok() {
            accepted.set(accepted.get() + 1);
        }
        match random.random_range(0..5) {
            0 => _ = client.cancel_reassignment(TOPIC, partition).await,
            1 => _ = client.elect_preferred(TOPIC, partition).await,
            _ => {}
        }
    }
}

async fn replicas_are_identical(cluster: &mut Cluster, client: &Client) -> Result<()> {
    let partitions = client.wait_until_in_sync(TOPIC).await?;
    cluster.kill_all()?;
    for (index, partition) in partitions.iter().enumerate() {
        let log_of =
            |id| read_segments(&cluster.broker(id).data_dir.join(format!("{TOPIC}-{index}")));
        let first = log_of(partition.replicas[0])?;
        for &id in &partition.replicas[1..] {
            ensure!(
                log_of(id)? == first,
                "brokers {} and {id} differ on partition {index}",
                partition.replicas[0]
            );
        }
    }
    Ok(())
}

fn read_segments(directory: &Path) -> Result<Vec<u8>> {
    let mut files =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
    files.sort();
    Ok(files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat())
}
