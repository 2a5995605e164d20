//! Five brokers under stock clients, random faults and continuous moves; then the history is checked.

mod faults;
mod load;
mod offsets;
mod table;

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{BrokerId, Client, Cluster, Disk, Transactor, eventually, tool};
use evenkeel_log::{Journal, OsDisk};
use evenkeel_protocol::client::ClientConfig;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::faults::Fault;
use self::load::{Load, PLAIN, PLAIN_PARTITIONS, TRANSACTIONAL};
use self::offsets::Offsets;
use self::table::{TABLE, Table};
use crate::network::{self, Network};

const BROKERS: BrokerId = 5;
const REPLICAS: usize = 3;
const DISK_MEBIBYTES: u64 = 2048;
/// Of `__consumer_offsets` and `__transaction_state`.
const INTERNAL_PARTITIONS: i32 = 3;

/// A topic's name, and a partition's index.
type Partition = (String, i32);

/// How long, and with which faults.
#[derive(clap::Args)]
pub struct Soak {
    /// How long to go on for. Each kind of fault is played at least once, whatever this says.
    #[arg(long, default_value_t = 1800)]
    seconds: u64,
    /// Records a second from each of the three producers.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Picks the faults and the moves. Timing still differs from run to run.
    #[arg(long, default_value_t = rand::random(), hide_default_value = true)]
    seed: u64,
}

impl Soak {
    /// Fails if anything acknowledged was lost, duplicated or reordered, or the cluster didn't heal.
    pub async fn run(self) -> Result<()> {
        // Inside, nothing can be downloaded.
        for name in ["network", "disks", "kcat", "python", "kafka", "java", "go"] {
            tool(name)?;
        }
        network::isolate_this_process()?;
        println!("soak: seed {}", self.seed);
        let store = tempfile::tempdir()?;
        let mut cluster = Cluster::evenkeel(BROKERS)
            .flags(&[&format!("--remote-url=file://{}", store.path().display())])
            .set("remote.upload.interval.ms", 2000)
            .set("log.local.retention.ms", 3000)
            .set("log.retention.check.interval.ms", 1000)
            .racks(&["a", "b", "c"])
            .secret("the secret of the soak")
            .set("log.cleaner.backoff.ms", 500)
            .set("log.journal.min.logs", 2)
            .set("offsets.topic.num.partitions", INTERNAL_PARTITIONS)
            .set("transaction.state.log.num.partitions", INTERNAL_PARTITIONS);
        let mut deck = Fault::BASIC.to_vec();
        if Disk::available()? {
            cluster = cluster.disks(DISK_MEBIBYTES);
            deck.extend(Fault::OF_DISKS);
        }
        let (network, mut cluster) = Network::build(cluster).await?;
        let outcome = self.exercise(&mut cluster, &network, deck).await;
        if outcome.is_err() {
            cluster.keep_files();
        }
        outcome.with_context(|| {
            format!("seed {}; data and logs are in {}", self.seed, cluster.dir().display())
        })
    }

    async fn exercise(
        &self,
        cluster: &mut Cluster,
        network: &Network,
        deck: Vec<Fault>,
    ) -> Result<()> {
        cluster.start_all().await?;
        let client = cluster
            .client()
            .with_config(ClientConfig { timeout: Duration::from_secs(5), ..Default::default() });
        for (topic, count) in [(PLAIN, PLAIN_PARTITIONS), (TRANSACTIONAL, Transactor::PARTITIONS)] {
            let is_tiered = (topic == self.tiered_topic()).to_string();
            let configs = [("segment.bytes", "1048576"), ("remote.storage.enable", &is_tiered)];
            client.create_topic(topic, count, REPLICAS as i16, &configs).await?;
        }
        client.create_topic(TABLE, 1, REPLICAS as i16, &table::CONFIGS).await?;
        let mut load = Load::start(cluster.bootstrap(), self.rate)?;
        load.wait_for_progress().await?;
        let partitions = all_partitions(&client).await?;

        let (moves, table, offsets) = (Cell::new(0), Table::default(), Offsets::default());
        let mut watch =
            Watch { client: &client, partitions: &partitions, load: &mut load, table: &table };
        let faults = tokio::select! {
            played = self.play_faults(cluster, network, deck, &mut watch) => played?,
            Err(error) = table.keep_writing(&client) => return Err(error),
            Err(error) = offsets.keep_committing(&client) => return Err(error),
            () = keep_moving(&client, &partitions, self.seed, &moves) => unreachable!("it never ends"),
        };
        ensure!(moves.get() > 0, "the cluster accepted no move");

        eventually("the last moves end", async || {
            let moving = client.reassignments().await?;
            ensure!(moving.is_empty(), "{moving:?} are moving");
            Ok(())
        })
        .await?;
        let (summary, moves) = (load.finish(&client).await?, moves.get());
        let (keys, offsets) = (table.finish(&client).await?, offsets.finish(&client).await?);
        cluster.wait_for_backup().await?;
        let local_start = client.local_start_offset(self.tiered_topic(), 0).await?;
        ensure!(local_start > 0, "no record was in the store alone");
        replicas_are_identical(cluster, &client, self.tiered_topic()).await?;
        println!(
            "soak: {faults} faults, {moves} moves, {summary}, {offsets}, {keys}: \
             none lost, torn, duplicated, reordered or returned"
        );
        Ok(())
    }

    /// One of the two that stock clients write to. The compacted one is always backed up.
    fn tiered_topic(&self) -> &'static str {
        [PLAIN, TRANSACTIONAL][(self.seed % 2) as usize]
    }

    async fn play_faults(
        &self,
        cluster: &mut Cluster,
        network: &Network,
        mut deck: Vec<Fault>,
        watch: &mut Watch<'_>,
    ) -> Result<usize> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        let started = Instant::now();
        let mut played = 0;
        watch.recover().await?;
        while played < deck.len() || started.elapsed().as_secs() < self.seconds {
            if played % deck.len() == 0 {
                deck.shuffle(&mut random);
            }
            let fault = deck[played % deck.len()];
            let victims = watch.pick_victims(fault, &mut random).await?;
            // On both sides of the time after which a silent broker is fenced.
            let length = Duration::from_millis(random.random_range(500..6000));
            println!(
                "{:>5} s  {fault:?} broker {} for {length:.1?}",
                started.elapsed().as_secs(),
                victims[0]
            );
            fault
                .play(cluster, network, watch.load, victims, length)
                .await
                .with_context(|| format!("playing {fault:?}"))?;
            watch.recover().await.with_context(|| format!("recovering from {fault:?}"))?;
            played += 1;
        }
        Ok(played)
    }
}

/// Those of the internal topics too, which exist once the clients have started.
async fn all_partitions(client: &Client) -> Result<Vec<Partition>> {
    let mut partitions = Vec::new();
    for topic in client.metadata(None).await?.topics {
        let name = topic.name.context("a topic has no name")?.to_string();
        partitions.extend(topic.partitions.iter().map(|it| (name.clone(), it.partition_index)));
    }
    partitions.sort();
    Ok(partitions)
}

/// The cluster as its clients see it between faults.
struct Watch<'a> {
    client: &'a Client,
    partitions: &'a [Partition],
    load: &'a mut Load,
    table: &'a Table,
}

impl Watch<'_> {
    /// The first is the controller or a partition's leader, since that is where faults bite. For
    /// [`Fault::Restore`] it is any voter.
    async fn pick_victims(&self, fault: Fault, random: &mut ChaCha8Rng) -> Result<[BrokerId; 2]> {
        let third = random.random_range(0..3);
        let (topic, partition) = self.partitions.choose(random).context("there is no partition")?;
        let victim = eventually("there is a victim", async || {
            let id = if fault == Fault::Restore {
                *self
                    .client
                    .quorum()
                    .await?
                    .voters
                    .get(third)
                    .context("there are too few voters")?
            } else if third == 0 {
                self.client.controller().await?
            } else {
                self.client.leader(topic, *partition).await?
            };
            ensure!(id >= 0, "there is no controller");
            Ok(id)
        })
        .await?;
        Ok([victim, (victim + random.random_range(1..BROKERS)) % BROKERS])
    }

    /// Writes flow, and every partition has its copies back, so that the next fault may be a wipe.
    async fn recover(&mut self) -> Result<()> {
        self.load.wait_for_progress().await?;
        for (topic, partition) in self.partitions {
            self.client
                .wait_for(topic, *partition, "three replicas are in sync", |found| {
                    found.isr.len() >= REPLICAS
                })
                .await?;
        }
        // Now, since a move may soon delete the replica that has gone wrong.
        self.table.check(self.client).await.map(drop)
    }
}

/// Under faults any of these requests may fail, so it only counts the moves that were accepted.
async fn keep_moving(client: &Client, partitions: &[Partition], seed: u64, accepted: &Cell<u32>) {
    let mut random = ChaCha8Rng::seed_from_u64(!seed);
    let brokers: Vec<_> = (0..BROKERS).collect();
    loop {
        tokio::time::sleep(Duration::from_millis(random.random_range(100..1000))).await;
        let (topic, partition) = partitions[random.random_range(0..partitions.len())].clone();
        let mut replicas: Vec<_> =
            brokers.choose_multiple(&mut random, REPLICAS).copied().collect();
        replicas.shuffle(&mut random);
        if client.reassign(&topic, partition, &replicas).await.is_ok() {
            accepted.set(accepted.get() + 1);
        }
        match random.random_range(0..5) {
            0 => _ = client.cancel_reassignment(&topic, partition).await,
            1 => _ = client.elect_preferred(&topic, partition).await,
            _ => {}
        }
    }
}

/// Those of the `tiered` topic may start at different offsets.
async fn replicas_are_identical(
    cluster: &mut Cluster,
    client: &Client,
    tiered: &str,
) -> Result<()> {
    let mut partitions = Vec::new();
    for topic in [PLAIN, TRANSACTIONAL] {
        let found = client.wait_until_in_sync(topic).await?.into_iter().enumerate();
        partitions.extend(found.map(|(index, partition)| (format!("{topic}-{index}"), partition)));
    }
    cluster.kill_all()?;
    // As their next start would, since the newest records may be in the journals alone.
    for id in cluster.ids() {
        Journal::new(Arc::new(OsDisk), &cluster.broker(id).data_dir, 0).replay(|_| Ok(()))?;
    }
    for (name, partition) in partitions {
        let log_of = |id| read_segments(&cluster.broker(id).data_dir.join(&name));
        let first = log_of(partition.replicas[0])?;
        for &id in &partition.replicas[1..] {
            let other = log_of(id)?;
            let ends_alike = other.ends_with(&first) || first.ends_with(&other);
            ensure!(
                other == first || ends_alike && name.starts_with(tiered),
                "brokers {} and {id} differ on {name}",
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
