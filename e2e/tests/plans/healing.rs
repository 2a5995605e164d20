//! Healing, as on an attached cluster: its decisions, on what real brokers say.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_admin::{Admin, Dial};
use evenkeel_e2e::{BrokerId, ClusterBuilder, Disk, Flavor, PATIENCE, eventually, values};
use evenkeel_planner::healing::{Circumstances, Healing, Phase};
use evenkeel_planner::{Step, Upkeep};
use evenkeel_protocol::client::{self, ClientConfig, Connection};
use futures::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::moves::balance_all;
use crate::rig::{BRISK, CRAWL, Rig};

const GRACE: Duration = Duration::from_secs(2);

struct Healer {
    healing: Healing,
    began: Instant,
    /// The cluster's last.
    broker: BrokerId,
}

impl Healer {
    fn new(rig: &mut Rig) -> Self {
        rig.edit().balance = balance_all(&[], None);
        Self {
            healing: Healing::default(),
            began: Instant::now(),
            broker: rig.cluster.ids().len() as BrokerId - 1,
        }
    }

    /// Passes until its broker is in `phase`, and `done`.
    async fn run_until(
        &mut self,
        rig: &mut Rig,
        phase: Option<Phase>,
        done: impl Fn(&Rig) -> bool,
    ) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let outcome = rig.pass().await;
            let seen = outcome.is_ok().then_some(&*rig.observed);
            let now = self.began.elapsed().as_secs() as i64;
            let circumstances = Circumstances {
                after: Some(GRACE),
                suspended: false,
                retired: &[],
                pods: None,
                now,
            };
            self.healing.review(seen, &circumstances);
            rig.desired.leaving = &self.healing.given_up() - &self.healing.paused(seen, &[]);
            rig.desired.leader_policy.demoted = self.healing.brokers_in(&[Phase::Slow]);
            if self.healing.outages.get(&self.broker).map(|it| it.phase) == phase
                && outcome.is_ok()
                && done(rig)
            {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "waited in vain for {phase:?}: {:?}\n{:?}\n{:?}",
                self.healing,
                rig.report(),
                rig.observed
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

fn is_moving(rig: &Rig) -> bool {
    rig.observed.snapshot.partitions.iter().any(|partition| partition.is_moving())
}

pub async fn a_lost_broker_is_healed_unless_it_returns_or_another_is_missing(
    rig: &mut Rig,
) -> Result<()> {
    rig.heavy_topic("frail", &[&[0, 4], &[0, 3]]).await?;
    let mut healer = Healer::new(rig);
    rig.desired.throttle = CRAWL;
    rig.cluster.stop(3).await?;
    rig.cluster.stop(4).await?;
    healer.run_until(rig, Some(Phase::Withheld), |_| true).await?;
    assert_eq!(rig.steps, []);

    rig.cluster.start(3).await?;
    healer.run_until(rig, Some(Phase::Rebuilding), is_moving).await?;
    rig.cluster.start(4).await?;
    healer.run_until(rig, None, |rig| rig.replicas("frail", 0) == [0, 4]).await?;
    assert!(rig.steps.iter().any(|step| matches!(step, Step::Cancel { .. })));

    rig.desired.throttle = BRISK;
    rig.cluster.stop(4).await?;
    healer.run_until(rig, Some(Phase::Rebuilt), |rig| !is_moving(rig)).await?;
    let partition = rig.client.partition("frail", 0).await?;
    ensure!(partition.isr.len() == 2 && !partition.replicas.contains(&4), "{partition:?}");
    rig.cluster.start(4).await?;
    healer.run_until(rig, None, |rig| rig.observed.rates.contains_key(&4)).await
}

/// Evenkeel's broker stays up and reports the disk. Kafka's stops when its last log directory fails.
async fn a_failed_disk_is_healed(flavor: Flavor) -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let mut rig = Rig::new(ClusterBuilder::new(flavor, 3).disks(256).start().await?);
    let rig = &mut rig;
    rig.topic("frail", &[&[2, 0], &[1, 2]], &[("min.insync.replicas", "1")]).await?;
    let mut healer = Healer::new(rig);
    for partition in [0, 1] {
        rig.write("frail", partition, b"before").await?;
    }
    rig.cluster.disk(2).shut_down()?;
    for partition in [0, 1] {
        rig.write("frail", partition, b"after").await?;
    }
    healer.run_until(rig, Some(Phase::Rebuilt), |rig| !is_moving(rig)).await?;

    for partition in [0, 1] {
        let found = rig.client.partition("frail", partition).await?;
        ensure!(found.isr.len() == 2 && !found.replicas.contains(&2), "{found:?}");
        // Each broker serves its copy, the rebuilt one too.
        for replicas in [[0, 1], [1, 0]] {
            rig.place("frail", partition, &replicas);
            rig.run_until("it leads", |rig| {
                let found = rig.observed.snapshot.partition("frail", partition);
                found.is_some_and(|it| it.leader == Some(replicas[0]))
            })
            .await?;
            let records =
                eventually("it is read", async || rig.client.read_all("frail", partition).await)
                    .await?;
            let mut values = values(&records);
            values.dedup();
            assert_eq!(values, ["before", "after"]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_failed_disk_is_healed_on_evenkeel() -> Result<()> {
    a_failed_disk_is_healed(Flavor::Evenkeel).await
}

#[tokio::test]
async fn a_failed_disk_is_healed_on_apache_kafka() -> Result<()> {
    a_failed_disk_is_healed(Flavor::ApacheKafka).await
}

/// Holds back each request to one broker for so many milliseconds.
struct SlowWay {
    address: String,
    delay_ms: Arc<AtomicU64>,
}

impl SlowWay {
    async fn open(&self, address: &str) -> std::io::Result<TcpStream> {
        let broker = TcpStream::connect(address).await?;
        if address != self.address {
            return Ok(broker);
        }
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let ours = TcpStream::connect(listener.local_addr()?).await?;
        let (mut requests, mut to_client) = listener.accept().await?.0.into_split();
        let ((mut answers, mut to_broker), delay_ms) = (broker.into_split(), self.delay_ms.clone());
        tokio::spawn(async move { tokio::io::copy(&mut answers, &mut to_client).await });
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = requests.read(&mut buffer).await {
                tokio::time::sleep(Duration::from_millis(delay_ms.load(Ordering::Relaxed))).await;
                to_broker.write_all(&buffer[..length]).await?;
            }
            std::io::Result::Ok(())
        });
        Ok(ours)
    }
}

impl Dial for SlowWay {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Connection, client::Error>> {
        Box::pin(async move {
            let socket = self.open(address).await;
            let socket = socket
                .map_err(|cause| client::Error::Connect { address: address.into(), cause })?;
            Connection::connect_over(socket, address, &ClientConfig::default()).await
        })
    }
}

pub async fn a_slow_broker_is_demoted_through_new_topics_and_leads_again_afterwards(
    rig: &mut Rig,
) -> Result<()> {
    let leads =
        |rig: &Rig| rig.observed.snapshot.partitions.iter().filter(|p| p.leader == Some(4)).count();
    rig.topic("ring", &[&[0, 1], &[1, 2], &[2, 3], &[3, 4], &[4, 0]], &[]).await?;
    let (address, delay_ms) = (rig.cluster.broker(4).address(), Arc::new(AtomicU64::new(400)));
    let way = SlowWay { address, delay_ms: delay_ms.clone() };
    rig.admin = Admin::new(vec![rig.cluster.broker(0).address()], Arc::new(way));
    let mut healer = Healer::new(rig);
    healer.run_until(rig, Some(Phase::Slow), |rig| leads(rig) == 0).await?;

    rig.client
        .create_topic_on("later", &[&[4, 1], &[4, 2], &[4, 3], &[4, 0], &[4, 1]], &[])
        .await?;
    let has_all =
        |rig: &Rig| rig.observed.snapshot.partitions.iter().flat_map(|p| p.leader).count() == 10;
    healer.run_until(rig, Some(Phase::Slow), |rig| has_all(rig) && leads(rig) == 0).await?;

    delay_ms.store(0, Ordering::Relaxed);
    rig.edit().balance.iter_mut().for_each(|balance| balance.upkeep = Upkeep::Leaders);
    healer.run_until(rig, None, |rig| leads(rig) == 2).await?;
    ensure!(
        !rig.steps.iter().any(|step| matches!(step, Step::ThrottleTopic { .. })),
        "data was copied"
    );
    Ok(())
}
