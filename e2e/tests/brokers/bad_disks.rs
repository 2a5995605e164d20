//! Disks that are full, read-only, dead, frozen or slow under running brokers.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{
    BrokerId, Cgroup, Client, Cluster, ClusterBuilder, Disk, Partition, eventually, kafka_error,
    skip,
};
use futures::future::{select_ok, try_join_all};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeLogDirsRequest;
use tokio::time::{Instant, sleep, timeout};

use crate::storage::delete_records;

const OFFSETS: &str = "__consumer_offsets";
/// How long a bad disk may stop writes and commits.
const PROMISED: Duration = Duration::from_secs(10);
/// Well past the silence after which a disk counts as hung.
const LONG: Duration = Duration::from_secs(9);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    Full,
    ReadOnly,
    Dead,
    Frozen,
}

/// What the broker with the bad disk is, to both the topic and the group's offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Role {
    Leader,
    Follower,
    /// And their leader.
    Controller,
}

/// Three brokers, with topic `t` and group `g`.
struct Trio {
    cluster: Cluster,
    client: Client,
    /// The offset of each write that was acknowledged.
    acknowledged: RefCell<Vec<(i64, String)>>,
}

fn three_on_disks() -> ClusterBuilder {
    Cluster::evenkeel(3).disks(64).set("offsets.topic.num.partitions", 1)
}

impl Trio {
    async fn start(mut cluster: Cluster) -> Result<Self> {
        cluster.start_all().await?;
        let client = cluster.client();
        client.create_topic("t", 1, 3, &[]).await?;
        let trio = Self { cluster, client, acknowledged: RefCell::default() };
        eventually("a write and a commit", async || trio.write_and_commit(&trio.client).await)
            .await?;
        Ok(trio)
    }

    async fn write_and_commit(&self, client: &Client) -> Result<()> {
        let value = uuid::Uuid::new_v4().to_string();
        let offset = client.produce("t", 0, &[&value]).await.context("writing")?;
        self.acknowledged.borrow_mut().push((offset, value));
        client.commit_offset("g", "t", offset).await.context("committing")
    }

    /// Arranges the leaders, and returns the broker that has this role.
    async fn broker_in(&self, role: Role) -> Result<BrokerId> {
        let quorum = self.client.wait_for_quorum("three vote", |it| it.voters.len() == 3).await?;
        let other = (quorum.leader + 1) % 3;
        let (victim, leader) = match role {
            Role::Leader => (other, other),
            Role::Follower => (other, (other + 1) % 3),
            Role::Controller => (quorum.leader, quorum.leader),
        };
        for topic in ["t", OFFSETS] {
            self.client.reassign(topic, 0, &[0, 1, 2].map(|next| (leader + next) % 3)).await?;
            eventually("the first replica leads", async || {
                if self.client.leader(topic, 0).await? != leader {
                    self.client.elect_preferred(topic, 0).await?;
                }
                ensure!(self.client.wait_until_in_sync(topic).await?[0].leader == Some(leader));
                Ok(())
            })
            .await?;
        }
        eventually("a write and a commit", async || self.write_and_commit(&self.client).await)
            .await?;
        Ok(victim)
    }

    /// A client that knows only broker `via` writes and commits, with `victim` out of the ISRs.
    async fn goes_on_without(&self, victim: BrokerId, via: BrokerId) -> Result<()> {
        let client = &Client::new(&self.cluster.broker(via).address());
        let attempt = async || {
            self.write_and_commit(client).await?;
            for topic in ["t", OFFSETS] {
                let found = client.partition(topic, 0).await?;
                ensure!(!found.isr.contains(&victim), "{topic} is {found:?}");
            }
            Ok(())
        };
        // Attempts overlap, so that one that hangs on the bad disk costs the others no time.
        let (started, failures) = (Instant::now(), RefCell::new(String::new()));
        let attempts = (0..20).map(|number| {
            let (attempt, failures, delay) = (&attempt, &failures, PROMISED / 20 * number);
            Box::pin(async move {
                sleep(delay).await;
                attempt().await.inspect_err(|error| {
                    let line = format!("\n{delay:.1?} to {:.1?}: {error:#}", started.elapsed());
                    failures.borrow_mut().push_str(&line);
                })
            })
        });
        let outcome = timeout(PROMISED, select_ok(attempts)).await;
        ensure!(
            matches!(outcome, Ok(Ok(_))),
            "no write and commit by way of broker {via}; attempts hang, or failed:{}",
            failures.borrow()
        );
        Ok(())
    }

    /// The log since `logged` bytes, a metric and DescribeLogDirs all tell of the fault.
    async fn names_the_disk(&self, victim: BrokerId, fault: Fault, logged: usize) -> Result<()> {
        let broker = self.cluster.broker(victim);
        let path = broker.data_dir.display().to_string();
        let is_full = fault == Fault::Full;
        let metric = if is_full { "evenkeel_disk_full" } else { "evenkeel_disk_failed" };
        self.cluster.wait_for_metric(victim, metric, 1.0).await?;
        eventually("the log names the disk", async || {
            let log = broker.log();
            let mut alarms =
                log[logged..].lines().filter(|it| it.contains("WARN") || it.contains("ERROR"));
            ensure!(alarms.any(|line| line.contains(&path)), "no warning has {path}");
            Ok(())
        })
        .await?;

        let request = DescribeLogDirsRequest::default().with_topics(None);
        let answer = self.client.connect_to(victim).await?.send(&request).await?;
        let [directory] = &answer.results[..] else { anyhow::bail!("it answers {answer:?}") };
        assert_eq!(directory.log_dir.as_str(), path);
        if is_full {
            assert_eq!((directory.error_code, directory.usable_bytes), (0, 0));
        } else {
            assert_eq!(directory.error_code, ResponseError::KafkaStorageError.code());
        }
        Ok(())
    }

    async fn fails_over(&mut self, fault: Fault, role: Role) -> Result<BrokerId> {
        let victim = self.broker_in(role).await?;
        let (disk, logged) = (self.cluster.disk(victim), self.cluster.broker(victim).log().len());
        match fault {
            Fault::Full => disk.fill()?,
            Fault::ReadOnly => disk.make_read_only()?,
            Fault::Dead => disk.shut_down()?,
            Fault::Frozen => disk.freeze()?,
        }
        let struck = Instant::now();
        // Scrapes that come before a hang is found may hang too, but must not keep later ones out.
        let scrape = async |after| {
            sleep(Duration::from_secs(after)).await;
            timeout(Duration::from_secs(1), self.cluster.broker(victim).http_get("/metrics")).await
        };
        let going_on = try_join_all((0..3).map(|via| self.goes_on_without(victim, via)));
        if fault == Fault::Frozen {
            tokio::join!(going_on, scrape(2), scrape(3)).0?;
        } else {
            going_on.await?;
        }
        println!("{fault:?} under the {role:?}: writes went on after {:.1?}", struck.elapsed());
        self.names_the_disk(victim, fault, logged).await?;
        self.cluster.ensure_none_ended().map(|()| victim)
    }

    async fn returns(&mut self, victim: BrokerId, fault: Fault) -> Result<()> {
        match fault {
            Fault::Full => self.cluster.disk(victim).free()?,
            Fault::Frozen => self.cluster.disk(victim).thaw()?,
            Fault::ReadOnly | Fault::Dead => {
                self.cluster.kill(victim)?;
                self.cluster.spawn(victim)?;
                ensure!(!self.cluster.wait_for_exit(victim).await?.success());
                let log = self.cluster.broker(victim).log();
                let last = log.lines().last().unwrap_or_default();
                ensure!(last.contains("cannot use the data directory"), "it ended with: {last}");
                self.cluster.disk(victim).remount().await?;
                self.cluster.start(victim).await?;
            }
        }
        for topic in ["t", OFFSETS] {
            self.client.wait_until_in_sync(topic).await?;
        }
        for metric in ["evenkeel_disk_full", "evenkeel_disk_failed"] {
            self.cluster.wait_for_metric(victim, metric, 0.0).await?;
        }
        self.has_lost_nothing().await
    }

    async fn has_lost_nothing(&self) -> Result<()> {
        let records = self.client.read_all("t", 0).await?;
        for (offset, value) in self.acknowledged.borrow().iter() {
            let found = records.get(*offset as usize).and_then(|record| record.value.as_deref());
            ensure!(
                found == Some(value.as_bytes()),
                "offset {offset} holds {found:?}, not {value}"
            );
        }
        Ok(())
    }

    /// All that a failover changes, even one that has been undone since.
    async fn leadership(&self) -> Result<(Vec<Partition>, i32, f64)> {
        let (mut partitions, mut shrinks) = (Vec::new(), 0.0);
        for topic in ["t", OFFSETS] {
            partitions.push(self.client.partition(topic, 0).await?);
        }
        for id in self.cluster.ids() {
            shrinks += self.cluster.metric(id, "evenkeel_isr_shrinks_total").await?;
        }
        Ok((partitions, self.client.quorum().await?.term, shrinks))
    }
}

async fn fails_over_in_every_role(fault: Fault) -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let mut trio = Trio::start(three_on_disks().prepare().await?).await?;
    for role in [Role::Leader, Role::Follower, Role::Controller] {
        let played = async {
            let victim = trio.fails_over(fault, role).await?;
            if (fault, role) == (Fault::Dead, Role::Controller) {
                eventually("/livez fails", async || {
                    ensure!(trio.cluster.broker(victim).http_get("/livez").await?.0 != 200);
                    Ok(())
                })
                .await?;
            }
            trio.returns(victim, fault).await
        };
        played.await.with_context(|| format!("{fault:?} under the {role:?}"))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_full_disk_is_a_failover() -> Result<()> {
    fails_over_in_every_role(Fault::Full).await
}

#[tokio::test]
async fn a_read_only_disk_is_a_failover() -> Result<()> {
    fails_over_in_every_role(Fault::ReadOnly).await
}

#[tokio::test]
async fn a_dead_disk_is_a_failover_and_then_fails_the_liveness_probe() -> Result<()> {
    fails_over_in_every_role(Fault::Dead).await
}

#[tokio::test]
async fn a_frozen_disk_is_a_failover() -> Result<()> {
    fails_over_in_every_role(Fault::Frozen).await
}

#[tokio::test]
async fn a_disk_that_is_only_slow_changes_no_leader_and_no_isr() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let cgroup = match Cgroup::new(if Cgroup::is_v2() { "io" } else { "blkio" }) {
        Ok(cgroup) => cgroup,
        Err(error) => return skip(&format!("a slow disk needs a cgroup: {error:#}")),
    };
    let mut cluster = three_on_disks().prepare().await?;
    (0..3).for_each(|id| cluster.broker_mut(id).wrapper = cgroup.wrapper());
    let trio = Trio::start(cluster).await?;
    // It is the controller, leads the group's offsets, and follows the topic.
    let slow = trio.broker_in(Role::Controller).await?;
    trio.client.reassign("t", 0, &[1, 2, 3].map(|next| (slow + next) % 3)).await?;
    eventually("another leads", async || trio.client.elect_preferred("t", 0).await).await?;
    trio.client.wait_for("t", 0, "another leads", |it| it.leader == Some((slow + 1) % 3)).await?;
    trio.client.wait_until_in_sync("t").await?;
    let before = trio.leadership().await?;

    const WRITES_PER_SECOND: u32 = 4;
    trio.cluster.disk(slow).throttle(&cgroup, WRITES_PER_SECOND)?;
    let (started, mut rounds) = (Instant::now(), 0);
    while started.elapsed() < LONG {
        try_join_all((0..4).map(|_| trio.write_and_commit(&trio.client))).await?;
        rounds += 1;
    }
    assert_eq!(trio.leadership().await?, before);
    assert_eq!(trio.cluster.metric(slow, "evenkeel_disk_failed").await?, 0.0);
    // Each round takes two syncs of the slow disk, if the test is worth anything.
    let possible = started.elapsed().as_secs() * u64::from(WRITES_PER_SECOND);
    ensure!(rounds <= possible, "{rounds} rounds did not wait for the slow disk");
    trio.has_lost_nothing().await
}

#[tokio::test]
async fn a_freeze_that_all_disks_share_deposes_nobody() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let trio = Trio::start(three_on_disks().prepare().await?).await?;
    trio.broker_in(Role::Controller).await?;
    let before = trio.leadership().await?;

    (0..3).try_for_each(|id| trio.cluster.disk(id).freeze())?;
    let thaw = async {
        sleep(LONG).await;
        (0..3).try_for_each(|id| trio.cluster.disk(id).thaw())
    };
    // Whether this write waits or is refused, it has the brokers wait for their disks.
    let (_, thawed) = tokio::join!(trio.write_and_commit(&trio.client), thaw);
    thawed?;
    eventually("writes go on", async || trio.write_and_commit(&trio.client).await).await?;
    for id in 0..3 {
        trio.cluster.wait_for_metric(id, "evenkeel_disk_failed", 0.0).await?;
    }
    assert_eq!(trio.leadership().await?, before);
    trio.has_lost_nothing().await
}

#[tokio::test]
async fn with_every_disk_full_reads_and_deletions_work_and_writes_resume() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let Trio { cluster, client, .. } = &Trio::start(three_on_disks().prepare().await?).await?;
    // Deleting either frees more than the reserve, which is a tenth of the disk.
    for topic in ["trimmed", "deleted"] {
        client.create_topic(topic, 1, 3, &[("segment.bytes", "1048576")]).await?;
        for _ in 0..12 {
            client.produce(topic, 0, &[vec![b'x'; 900_000]]).await?;
        }
    }
    for topic in ["trimmed", "deleted"] {
        (0..3).try_for_each(|id| cluster.disk(id).fill())?;
        for id in 0..3 {
            cluster.wait_for_metric(id, "evenkeel_disk_full", 1.0).await?;
        }
        eventually("writes are refused", async || {
            let refused = client.produce("t", 0, &["refused"]).await;
            ensure!(kafka_error(&refused) == Some(ResponseError::KafkaStorageError), "{refused:?}");
            Ok(())
        })
        .await?;
        assert_eq!(client.read_all(topic, 0).await?.len(), 12);
        if topic == "trimmed" {
            let trim = async || delete_records(client, topic, -1).await;
            assert_eq!(eventually("the records are deleted", trim).await?, 12);
        } else {
            client.delete_topic(topic).await?;
        }
        for id in 0..3 {
            cluster.wait_for_metric(id, "evenkeel_disk_full", 0.0).await?;
        }
        eventually("writes resume", async || client.produce("t", 0, &["taken"]).await).await?;
        client.wait_until_in_sync("t").await?;
    }
    Ok(())
}

#[tokio::test]
async fn brokers_that_start_on_full_disks_become_ready_and_a_new_group_commits() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).set("offsets.topic.num.partitions", 1).start().await?;
    let client = cluster.client();
    client.create_topic("t", 1, 3, &[]).await?;
    client.produce("t", 0, &["kept"]).await?;
    // More than is free, and yet half of it is less.
    let request = DescribeLogDirsRequest::default().with_topics(None);
    let free = client.connect_to(0).await?.send(&request).await?.results[0].usable_bytes;
    client.set_broker_configs(None, &[("disk.reserve.bytes", &(free / 2 * 3).to_string())]).await?;
    client.wait_for("t", 0, "only the last replica is left", |it| it.isr.len() == 1).await?;

    cluster.kill_all()?;
    cluster.start_all().await?;
    for id in cluster.ids() {
        eventually("it is ready", async || {
            ensure!(cluster.broker(id).http_get("/readyz").await?.0 == 200);
            Ok(())
        })
        .await?;
    }
    assert_eq!(client.wait_for("t", 0, "one leads", |it| it.leader.is_some()).await?.isr.len(), 1);
    eventually("a commit", async || client.commit_offset("g", "t", 1).await).await?;
    assert_eq!(client.committed_offsets("g", "t").await?, [1]);
    Ok(())
}
