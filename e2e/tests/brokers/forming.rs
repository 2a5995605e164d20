//! How brokers form a cluster, come back to it, and are refused by it.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{BrokerId, Client, Cluster, Port, Process, binary, eventually, run, values};

use crate::quorum::recover_quorum;

async fn cluster_id(client: &Client) -> Result<String> {
    Ok(client.metadata(Some(&[])).await?.cluster_id.context("no cluster id")?.to_string())
}

/// Runs a broker that is no part of the cluster until it fails, and returns what it said.
async fn refusal(id: BrokerId, data_dir: &Path, peers: Option<&str>) -> Result<String> {
    let (client, internal) = (Port::reserve()?, Port::reserve()?);
    let mut command = Command::new(binary("evenkeel-broker")?);
    command.args(["--node-id", &id.to_string()]).arg("--data-dir").arg(data_dir);
    command.args(["--listen", &format!("127.0.0.1:{}", client.number())]);
    command.args(["--internal-listen", &format!("127.0.0.1:{}", internal.number())]);
    command.args(peers.iter().flat_map(|peers| ["--peers", peers]));
    let output = Process::start(command)?.finish().await?;
    ensure!(output.status.code() == Some(1), "it ended with {}", output.status);
    Ok(output.stderr)
}

fn files_in(directory: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_in(&path)?);
        } else {
            files.insert(path.clone(), fs::read(path)?);
        }
    }
    Ok(files)
}

#[tokio::test]
async fn a_cluster_forms_once_all_first_peers_are_up_and_they_become_its_voters() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).secret("hush").prepare().await?;
    cluster.spawn(0)?;
    cluster.spawn(1)?;
    let refused = format!("{}: connection refused", cluster.broker(2).internal_address());
    cluster.wait_for_log(0, &refused).await?;
    assert!(!cluster.broker(0).log().contains("bootstrapped"));

    cluster.start(2).await?;
    assert_eq!(cluster.client().quorum().await?.voters, [0, 1, 2]);
    let id = cluster_id(&Client::new(&cluster.broker(2).address())).await?;
    cluster.wait_for_log(0, &format!("bootstrapped cluster {id}")).await
}

#[tokio::test]
async fn a_broker_with_another_secret_is_told_so() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).secret("hush").start().await?;
    let other = cluster.dir().join("other-secret");
    fs::write(&other, "hiss")?;
    let ports = [Port::reserve()?, Port::reserve()?];
    let [listen, internal] = ports.each_ref().map(|port| format!("127.0.0.1:{}", port.number()));
    let mut command = Command::new(binary("evenkeel-broker")?);
    command.args(["--node-id", "1", "--listen", &listen, "--internal-listen", &internal]);
    command.args(["--peers", &cluster.broker(0).internal_address()]);
    command.arg("--data-dir").arg(cluster.dir().join("other"));
    command.arg("--cluster-secret-file").arg(other);
    let stranger = Process::start(command)?;
    eventually("it says why it waits", async || {
        ensure!(stranger.stderr().contains("the same cluster secret"), "{}", stranger.stderr());
        Ok(())
    })
    .await?;
    assert_eq!(cluster.client().brokers().await?.len(), 1);
    cluster.ensure_none_ended()
}

#[tokio::test]
async fn everything_survives_kill_9_of_every_broker_and_a_change_of_every_address() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let joiner = cluster.add_broker().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[joiner, 1, 2]], &[]).await?;
    client.produce("orders", 0, &["one", "two"]).await?;
    let id = cluster_id(&client).await?;

    cluster.kill_all()?;
    for id in cluster.ids() {
        cluster.broker_mut(id).host = Ipv4Addr::new(127, 0, 0, 2).into();
    }
    cluster.start_all().await?;
    let client = cluster.client();
    assert_eq!(client.wait_until_in_sync("orders").await?[0].replicas, [joiner, 1, 2]);
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    assert_eq!(cluster_id(&client).await?, id);
    Ok(())
}

#[tokio::test]
async fn a_late_joiner_and_a_restarted_founder_both_start_from_a_snapshot() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    let snapshot = cluster.broker(0).data_dir.join(".metadata/snapshot");
    let log = snapshot.with_file_name("log");
    let whole_log = fs::metadata(&log)?.ino();
    for change in 1..2000 {
        client
            .set_topic_configs("orders", &[("retention.bytes", &format!("{change}000000"))])
            .await?;
        if snapshot.exists() {
            break;
        }
    }
    ensure!(snapshot.exists(), "2000 changes led to no snapshot");
    // Until then, a joiner could still be sent every entry.
    eventually("the log is written anew, without its oldest entries", async || {
        ensure!(fs::metadata(&log)?.ino() != whole_log);
        Ok(())
    })
    .await?;

    cluster.kill(0)?;
    cluster.start(0).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    let joiner = cluster.add_broker().await?;
    assert!(cluster.broker(joiner).log().contains("installed a snapshot"));
    let its_view = Client::new(&cluster.broker(joiner).address());
    assert_eq!(its_view.partition("orders", 0).await?.replicas, [0]);
    Ok(())
}

#[tokio::test]
async fn a_wiped_first_peer_founds_nothing_but_regains_its_seat_and_then_refills() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    client.produce("orders", 0, &["one", "two"]).await?;
    let (id, before) = (cluster_id(&client).await?, client.quorum().await?);

    cluster.kill(0)?;
    client.wait_for("orders", 0, "it leaves the ISR", |it| it.isr == [1, 2]).await?;
    cluster.wipe(0)?;
    cluster.spawn(0)?;
    let others = Client::new(&cluster.broker(1).address());
    others.wait_for("orders", 0, "it is back in the ISR", |it| it.isr == [0, 1, 2]).await?;
    let after = others.quorum().await?;
    assert_eq!(after.voters, [0, 1, 2]);
    assert_ne!(after.voter_disks[0], before.voter_disks[0]);

    // Its vote now makes the majority, and its copy is the one that is read.
    cluster.kill(1)?;
    client.wait_for("orders", 0, "it leads", |it| it.leader == Some(0)).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    assert_eq!(cluster_id(&Client::new(&cluster.broker(0).address())).await?, id);
    Ok(())
}

#[tokio::test]
async fn first_peers_that_all_lost_their_disks_found_nothing_while_another_broker_is_left()
-> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let survivor = cluster.add_broker().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[survivor]], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    let id = cluster_id(&client).await?;
    for peer in 0..3 {
        cluster.kill(peer)?;
        cluster.wipe(peer)?;
    }
    (0..3).try_for_each(|peer| cluster.spawn(peer))?;
    eventually("the first peer says why it waits", async || {
        let log = cluster.broker(0).log();
        assert_eq!(log.matches("bootstrapped cluster").count(), 1, "it founded another");
        ensure!(log.contains(&format!("broker {survivor} belongs to cluster {id}")));
        Ok(())
    })
    .await?;

    cluster.stop(survivor).await?;
    recover_quorum(&cluster, survivor, &["--confirm"]).await?;
    cluster.start(survivor).await?;
    assert_eq!(cluster_id(&Client::new(&cluster.broker(0).address())).await?, id);
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    Ok(())
}

#[tokio::test]
async fn a_second_broker_with_a_live_ones_id_is_refused_even_on_a_copy_of_its_disk() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[2, 1, 0]], &[]).await?;
    let (empty, copy) = (cluster.dir().join("empty"), cluster.dir().join("copy"));
    let mut copying = Command::new("cp");
    copying.arg("-r").arg(&cluster.broker(2).data_dir).arg(&copy);
    run(copying).await?;

    let peers = cluster.broker(0).internal_address();
    let refusals =
        tokio::try_join!(refusal(2, &empty, Some(&peers)), refusal(2, &copy, Some(&peers)))?;
    for said in <[String; 2]>::from(refusals) {
        let original = cluster.broker(2).address();
        assert!(said.contains(&format!("id 2 is running at {original}")), "{said}");
    }
    assert_eq!(client.partition("orders", 0).await?.leader_epoch, 0);
    client.produce("orders", 0, &["one"]).await?;
    cluster.ensure_none_ended()
}

#[tokio::test]
async fn a_disk_from_another_cluster_is_refused_and_keeps_its_records() -> Result<()> {
    let (ours, mut theirs) =
        tokio::try_join!(Cluster::evenkeel(1).start(), Cluster::evenkeel(1).start())?;
    theirs.client().create_topic("orders", 1, 1, &[]).await?;
    theirs.client().produce("orders", 0, &["one"]).await?;
    let ids = [cluster_id(&ours.client()).await?, cluster_id(&theirs.client()).await?];
    theirs.stop(0).await?;

    let peers = ours.broker(0).internal_address();
    let said = refusal(0, &theirs.broker(0).data_dir, Some(&peers)).await?;
    assert!(ids.iter().all(|id| said.contains(&format!("belongs to cluster {id}"))), "{said}");
    theirs.start(0).await?;
    assert_eq!(values(&theirs.client().read_all("orders", 0).await?), ["one"]);
    Ok(())
}

#[tokio::test]
async fn a_data_directory_that_is_locked_or_newer_is_refused_and_left_untouched() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    let directory = cluster.broker(0).data_dir.clone();
    let said = refusal(0, &directory, None).await?;
    assert!(said.contains("locked by another broker"), "{said}");

    cluster.stop(0).await?;
    fs::write(directory.join("evenkeel.json"), r#"{"formatVersion": 3, "unheardOf": true}"#)?;
    let before = files_in(&directory)?;
    let said = refusal(0, &directory, None).await?;
    assert!(said.contains("format version 3"), "{said}");
    assert!(files_in(&directory)? == before, "the directory was changed");
    Ok(())
}

#[tokio::test]
async fn damaged_metadata_is_refused_and_is_copied_again_once_moved_away() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[2, 0, 1]], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    cluster.stop(2).await?;
    let metadata = cluster.broker(2).data_dir.join(".metadata");
    let mut log = fs::read(metadata.join("log"))?;
    log[100] ^= 1;
    fs::write(metadata.join("log"), log)?;

    cluster.spawn(2)?;
    assert_eq!(cluster.wait_for_exit(2).await?.code(), Some(1));
    assert!(cluster.broker(2).log().contains("is damaged at byte"));
    fs::rename(metadata, cluster.dir().join("damaged"))?;
    cluster.start(2).await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one"]);
    Ok(())
}
