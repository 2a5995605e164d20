//! Brokers on old copies of their disks, and what is deleted by one that was away.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use evenkeel_e2e::{BrokerId, Client, Cluster, eventually, run, values};

use crate::quorum::recover_quorum;

const STRAYS: &str = "evenkeel_stray_replicas";
/// Each has one record, which is its name.
const TOPICS: [&str; 4] = ["moved", "new", "shared", "taken"];

/// Copies the directory of a broker, which is stopped for that, and returns the copy.
pub async fn back_up(cluster: &mut Cluster, id: BrokerId) -> Result<PathBuf> {
    cluster.stop(id).await?;
    let (copy, mut copying) = (cluster.dir().join(format!("copy-{id}")), Command::new("cp"));
    copying.arg("-r").arg(&cluster.broker(id).data_dir).arg(&copy);
    run(copying).await?;
    cluster.start(id).await?;
    Ok(copy)
}

pub fn restore(cluster: &mut Cluster, id: BrokerId, copy: &Path) -> Result<()> {
    cluster.wipe(id)?;
    Ok(fs::rename(copy, &cluster.broker(id).data_dir)?)
}

/// Changes the metadata so often that a broker that is away can only catch up by a snapshot.
pub async fn outrun_the_log(cluster: &Cluster, client: &Client, topic: &str) -> Result<()> {
    let log = cluster.broker(client.quorum().await?.leader).data_dir.join(".metadata/log");
    let mut longest = 0;
    // The log is cut some time after the snapshot is written, so no number of changes would do.
    for change in 1..=2000 {
        client.set_topic_configs(topic, &[("retention.bytes", &format!("{change}000000"))]).await?;
        let length = fs::metadata(&log)?.len();
        if length < longest {
            return Ok(());
        }
        longest = length;
    }
    anyhow::bail!("the controller has not cut its log")
}

fn through(cluster: &Cluster, id: BrokerId) -> Client {
    Client::new(&cluster.broker(id).address())
}

/// The folders in a broker's directory, but for `.metadata`.
fn folders(cluster: &Cluster, id: BrokerId) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(&cluster.broker(id).data_dir)? {
        let entry = entry?;
        if entry.path().is_dir() && entry.file_name() != ".metadata" {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    }
    names.sort();
    Ok(names)
}

/// Only brokers 0 and 2 know that `new` and `taken` were created on 0, that `moved` went back there,
/// and of the leader epoch of `shared`. All three are stopped. Returns a copy of broker 2 from before.
async fn changes_that_broker_1_missed() -> Result<(Cluster, PathBuf)> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = through(&cluster, 0);
    client.create_topic_on("moved", &[&[0]], &[]).await?;
    client.reassign("moved", 0, &[2]).await?;
    client.wait_for("moved", 0, "the move ends", |p| p.replicas == [2]).await?;
    client.create_topic_on("shared", &[&[0, 2]], &[]).await?;
    let copy = back_up(&mut cluster, 2).await?;
    cluster.stop(1).await?;
    client.wait_until_in_sync("shared").await?;
    // Each removal raises the leader epoch.
    for replicas in [&[0, 2, 1][..], &[0, 2]].repeat(10) {
        client.reassign("shared", 0, replicas).await?;
    }
    for topic in ["new", "taken"] {
        client.create_topic_on(topic, &[&[0]], &[]).await?;
    }
    client.reassign("moved", 0, &[0]).await?;
    client.wait_for("moved", 0, "the move ends", |p| p.replicas == [0]).await?;
    for topic in TOPICS {
        client.produce(topic, 0, &[topic]).await?;
    }
    cluster.stop(0).await?;
    cluster.kill(2)?;
    Ok((cluster, copy))
}

/// Brokers 1 and 2 run, and have forgotten those changes. Broker 0 has met them, and stopped.
async fn a_majority_that_forgot(is_far_ahead: bool) -> Result<Cluster> {
    let (mut cluster, copy) = changes_that_broker_1_missed().await?;
    restore(&mut cluster, 2, &copy)?;
    cluster.spawn(1)?;
    cluster.start(2).await?;
    if is_far_ahead {
        outrun_the_log(&cluster, &through(&cluster, 1), "moved").await?;
    }
    cluster.spawn(0)?;
    eventually("broker 0 stops", async || {
        let kept = folders(&cluster, 0)?;
        assert_eq!(kept, TOPICS.map(|topic| format!("{topic}-0")));
        ensure!(cluster.ensure_none_ended().is_err(), "it runs");
        Ok(())
    })
    .await?;
    assert_eq!(cluster.wait_for_exit(0).await?.code(), Some(1));
    let log = cluster.broker(0).log();
    let last_line = log.lines().last().unwrap_or_default();
    assert!(last_line.contains("contradicts") && last_line.contains("recover-quorum"), "{log}");
    Ok(cluster)
}

#[tokio::test]
async fn a_broker_that_a_restored_majority_contradicts_stops_and_can_revive_the_cluster()
-> Result<()> {
    let mut cluster = a_majority_that_forgot(true).await?;
    cluster.kill_all()?;
    recover_quorum(&cluster, 0, &["--confirm"]).await?;
    for id in [0, 1, 2] {
        cluster.start(id).await?;
    }
    // The restored broker was the last in the ISR of `shared`, but broker 0 has more.
    cluster.client().wait_until_in_sync("shared").await?;
    for topic in TOPICS {
        assert_eq!(values(&cluster.client().read_all(topic, 0).await?), [topic]);
    }
    cluster.client().wait_for_quorum("all vote again", |it| it.voters == [0, 1, 2]).await?;
    Ok(())
}

#[tokio::test]
async fn replicas_that_the_metadata_has_forgotten_are_set_aside_and_can_be_read_again() -> Result<()>
{
    let mut cluster = a_majority_that_forgot(false).await?;
    let (client, dir) = (through(&cluster, 1), cluster.broker(0).data_dir.clone());
    client.create_topic_on("taken", &[&[1, 0]], &[]).await?;
    fs::remove_dir_all(dir.join(".metadata"))?;
    cluster.start(0).await?;
    cluster.wait_for_metric(0, STRAYS, 4.0).await?;
    let strays = TOPICS.map(|topic| format!("stray.{topic}-0.0~"));
    // The replicas that took their names have no folder until they have records.
    let mut found = folders(&cluster, 0)?;
    found.retain(|name| name != "shared-0");
    assert_eq!(found, strays);
    assert_eq!(cluster.broker(0).log().matches("ERROR set a replica aside").count(), 4);

    // As docs/storage.md says.
    client.create_topic_on("rescued", &[&[0][..]; 4], &[]).await?;
    client.wait_until_in_sync("rescued").await?;
    cluster.stop(0).await?;
    for (index, stray) in strays.iter().enumerate() {
        let segment = "00000000000000000000.log";
        fs::create_dir(dir.join(format!("rescued-{index}")))?;
        fs::copy(dir.join(stray).join(segment), dir.join(format!("rescued-{index}/{segment}")))?;
    }
    cluster.start(0).await?;
    for (index, topic) in (0..).zip(TOPICS) {
        assert_eq!(values(&client.read_all("rescued", index).await?), [topic]);
    }
    strays.iter().try_for_each(|stray| fs::remove_dir_all(dir.join(stray)))?;
    cluster.wait_for_metric(0, STRAYS, 0.0).await
}

#[tokio::test]
async fn a_voter_that_knows_that_its_log_has_gone_back_elects_nobody_who_lacks_the_rest()
-> Result<()> {
    let (mut cluster, copy) = changes_that_broker_1_missed().await?;
    // This is how a restored voter stands once it has heard from a controller that then dies.
    let committed = ".metadata/committed";
    fs::copy(cluster.broker(2).data_dir.join(committed), copy.join(committed))?;
    restore(&mut cluster, 2, &copy)?;
    cluster.spawn(1)?;
    cluster.spawn(2)?;
    // It says so after three seconds without a controller, in which they would have elected one.
    cluster.wait_for_log(2, "waiting: ").await?;

    cluster.start(0).await?;
    assert_eq!(values(&through(&cluster, 1).read_all("new", 0).await?), ["new"]);
    Ok(())
}

#[tokio::test]
async fn a_restored_voter_is_noticed_and_refilled_and_then_votes_again() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let copy = back_up(&mut cluster, 2).await?;
    let controller = cluster.client().quorum().await?.leader;
    let client = through(&cluster, controller);
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    cluster.kill(2)?;
    restore(&mut cluster, 2, &copy)?;
    cluster.start(2).await?;
    client.wait_until_in_sync("orders").await?;
    let warning = "the metadata of broker 2 has gone back";
    assert!([0, 1].iter().any(|&id| cluster.broker(id).log().contains(warning)));

    cluster.kill(controller)?;
    let client = through(&cluster, 2);
    client.wait_for_quorum("the others elect", |it| it.leader != controller).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    Ok(())
}

#[tokio::test]
async fn deletions_and_moves_that_a_broker_missed_free_its_disk_even_after_a_snapshot() -> Result<()>
{
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let away = cluster.add_broker().await?;
    let client = through(&cluster, 0);
    for topic in ["deleted", "kept", "moved", "renewed"] {
        client.create_topic_on(topic, &[&[0, away]], &[]).await?;
        client.produce(topic, 0, &["old"]).await?;
    }
    cluster.stop(away).await?;
    client.delete_topic("deleted").await?;
    client.reassign("moved", 0, &[0]).await?;
    client.delete_topic("renewed").await?;
    client.create_topic_on("renewed", &[&[0, away]], &[]).await?;
    outrun_the_log(&cluster, &client, "kept").await?;

    cluster.start(away).await?;
    assert!(cluster.broker(away).log().contains("installed a snapshot"));
    eventually("their folders are gone", async || {
        let left = folders(&cluster, away)?;
        ensure!(left == ["kept-0"], "{left:?} are left");
        Ok(())
    })
    .await
}
