//! A broker of Apache Kafka's with three small disks, beside one with a single large one.

use std::fs;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Cluster, Disk, eventually, kafka_tool, values};
use evenkeel_planner::{DISK_MOVE_RATE, Mode, PartitionKey, Reason, State, disks};
use serde_json::json;

use crate::moves::balance_all;
use crate::plugin::{Plugin, placing};
use crate::rig::{BRISK, CRAWL, Rig, scenarios};

/// About 40 of them are free.
const MEBIBYTES: u64 = 48;

#[tokio::test]
async fn several_disks_are_told_apart_on_apache_kafka() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    // Kafka would keep a replica that has left a disk for a minute more.
    let builder = Cluster::apache_kafka(2)
        .set("log.segment.delete.delay.ms", 100)
        .set("log.initial.task.delay.ms", 100)
        .set("replica.fetch.backoff.ms", 50)
        // Its controller learns late which disk has a replica, so a failed one may just lag.
        .set("replica.lag.time.max.ms", 3000);
    let mut cluster = builder.prepare().await?;
    cluster.give_log_disks(1, 3, MEBIBYTES).await?;
    cluster.start_all().await?;
    let mut rig = Rig::new(cluster);
    scenarios![
        rig:
        a_replica_goes_to_a_disk_with_room_or_stays,
        a_drain_fills_equal_disks_and_one_is_emptied_and_filled_again,
        a_move_between_disks_is_throttled_and_can_be_cancelled,
        a_move_that_would_fill_its_disk_ends_elsewhere_if_it_cannot_go_back,
        files_name_directories_and_kafkas_rollback_goes_back,
        // Last, since the disk stays down.
        a_failed_disk_is_named_and_done_without,
    ];
    Ok(())
}

/// Broker 1's, in the order of its disks.
fn paths(rig: &Rig) -> Vec<String> {
    rig.cluster.broker(1).settings["log.dirs"].split(',').map(String::from).collect()
}

fn place_in(rig: &mut Rig, topic: &str, partition: i32, replicas: &[i32], path: &str) {
    rig.place(topic, partition, replicas);
    rig.edit().log_dirs.insert(PartitionKey::new(topic, partition), [(1, path.into())].into());
}

/// The disk of broker 1 that has the replica's files.
fn disk_of(rig: &Rig, replica: &str) -> Option<usize> {
    paths(rig).iter().position(|path| fs::exists(format!("{path}/{replica}")).unwrap_or(false))
}

fn replicas_by_disk(rig: &Rig) -> Vec<usize> {
    let contents = disks::contents(&rig.observed.snapshot);
    paths(rig).iter().map(|path| contents.get(&(1, &**path)).map_or(0, |it| it.replicas)).collect()
}

/// Waits until Kafka has removed the files of replicas that have left.
async fn wait_for_deletions(rig: &Rig) -> Result<()> {
    eventually("the old replicas are deleted", async || {
        for path in paths(rig) {
            for entry in fs::read_dir(path)? {
                let name = entry?.file_name();
                ensure!(!name.to_string_lossy().ends_with("-delete"), "{name:?} is left");
            }
        }
        rig.cluster.log_disks(1).iter().try_for_each(Disk::sync)
    })
    .await
}

async fn a_replica_goes_to_a_disk_with_room_or_stays(rig: &mut Rig) -> Result<()> {
    if !rig.is_at_least((3, 3)) {
        return Ok(());
    }
    let paths = paths(rig);
    rig.topic("huge", &[&[0]], &[]).await?;
    rig.fill("huge", 0, 55 << 20).await?;
    rig.place("huge", 0, &[1]);
    rig.run_until_state(State::Stalled(Reason::NotEnoughDisk), "huge-0: broker 1").await?;
    rig.edit().placements.clear();
    rig.edit().balance = balance_all(&[0], None);
    rig.run_until_state(State::Stalled(Reason::NotEnoughDisk), "huge-0").await?;
    assert_eq!(rig.steps, []);

    // Kafka itself would choose a disk with fewer partitions than this one.
    rig.edit().balance = None;
    rig.topic("bystander", &[&[1]], &[]).await?;
    place_in(rig, "bystander", 0, &[1], &paths[2]);
    rig.run_until_ready().await?;
    let fillers = [0, 1].map(|disk| rig.cluster.log_disks(1)[disk].path().join("other"));
    fillers.iter().try_for_each(|file| fs::write(file, vec![1; 32 << 20]))?;
    rig.heavy_topic("heavy", &[&[0]]).await?;
    place_in(rig, "heavy", 0, &[1], &paths[0]);
    rig.run_until_state(State::Stalled(Reason::NotEnoughDisk), &paths[0]).await?;
    place_in(rig, "heavy", 0, &[1], "/no/such");
    rig.run_until_state(State::Stalled(Reason::InvalidConfig), "no log directory /no/such").await?;
    rig.edit().log_dirs.remove(&PartitionKey::new("heavy", 0));
    rig.run_until_ready().await?;
    assert_eq!((disk_of(rig, "heavy-0"), disk_of(rig, "bystander-0")), (Some(2), Some(2)));
    Ok(fillers.iter().try_for_each(fs::remove_file)?)
}

async fn a_drain_fills_equal_disks_and_one_is_emptied_and_filled_again(
    rig: &mut Rig,
) -> Result<()> {
    wait_for_deletions(rig).await?;
    let paths = paths(rig);
    rig.topic("small", &[&[0][..]; 12], &[]).await?;
    for partition in 0..12 {
        rig.fill("small", partition, 4 << 20).await?;
    }
    rig.edit().balance = balance_all(&[0], Some(10));
    rig.run_until_ready().await?;
    assert_eq!(replicas_by_disk(rig), [4, 4, 4]);

    let exclude = |rig: &mut Rig, disks: &[usize]| {
        let dirs = disks.iter().map(|&disk| (1, paths[disk].clone()));
        rig.edit().balance.as_mut().expect("it balances").exclude_log_dirs = dirs.collect();
    };
    exclude(rig, &[0]);
    rig.run_until_ready().await?;
    assert_eq!(replicas_by_disk(rig), [0, 6, 6]);
    if !rig.is_at_least((3, 3)) {
        return Ok(());
    }
    wait_for_deletions(rig).await?;
    exclude(rig, &[]);
    rig.run_until_ready().await?;
    assert_eq!(replicas_by_disk(rig), [4, 4, 4]);
    wait_for_deletions(rig).await?;

    if rig.is_at_least((4, 3)) {
        rig.client.set_broker_configs(Some(1), &[("cordoned.log.dirs", &paths[2])]).await?;
        let is_cordoned = |rig: &Rig| {
            let broker = &rig.observed.snapshot.brokers[1];
            broker.disk(&paths[2]).is_some_and(|disk| disk.cordoned) && !broker.cordoned
        };
        rig.run_until("one disk is cordoned", is_cordoned).await?;
        exclude(rig, &[0]);
        rig.run_until_ready().await?;
        assert_eq!(replicas_by_disk(rig), [0, 8, 4]);
        let outside = (0..12).find(|index| disk_of(rig, &format!("small-{index}")) == Some(1));
        place_in(rig, "small", outside.context("disk 1 has some")?, &[1], &paths[2]);
        rig.run_until_state(State::Stalled(Reason::Conflict), "is cordoned").await?;
        rig.admin.cordon(1, false).await?;
        rig.edit().log_dirs.clear();
        rig.edit().placements.clear();
    }
    // All twelve fit on no one disk.
    exclude(rig, &[0, 2]);
    rig.run_until_state(State::Stalled(Reason::NotEnoughDisk), "no other disk of broker 1").await?;
    rig.run_until_idle().await?;
    ensure!(rig.observed.snapshot.brokers[1].disks.iter().all(|disk| !disk.failed));
    Ok(())
}

async fn a_move_between_disks_is_throttled_and_can_be_cancelled(rig: &mut Rig) -> Result<()> {
    wait_for_deletions(rig).await?;
    rig.heavy_topic("slow", &[&[1]]).await?;
    let from = disk_of(rig, "slow-0").context("it is on a disk")?;
    let to = (from + 1) % 3;
    let is_copying = |rig: &Rig| {
        rig.observed.snapshot.partition("slow", 0).is_some_and(|it| !it.future_replicas.is_empty())
    };
    rig.desired.throttle = CRAWL;
    place_in(rig, "slow", 0, &[1], &paths(rig)[to]);
    rig.run_until("it is being copied", is_copying).await?;
    assert_eq!(rig.throttles().await?, [(format!("1 {DISK_MOVE_RATE}"), "1024".into())].into());

    rig.restart_operator();
    rig.edit().mode = Mode::Cancel;
    rig.run_until_state(State::Held(Reason::Cancelled), "").await?;
    rig.run_until_idle().await?;
    assert_eq!((is_copying(rig), disk_of(rig, "slow-0")), (false, Some(from)));
    assert_eq!(rig.throttles().await?.len(), 0);

    rig.edit().mode = Mode::Keep;
    rig.run_until("it is being copied again", is_copying).await?;
    rig.desired.throttle = BRISK;
    rig.run_until_ready().await?;
    assert_eq!(
        (disk_of(rig, "slow-0"), rig.client.read_all("slow", 0).await?.len()),
        (Some(to), 48)
    );
    Ok(())
}

async fn a_move_that_would_fill_its_disk_ends_elsewhere_if_it_cannot_go_back(
    rig: &mut Rig,
) -> Result<()> {
    if !rig.is_at_least((4, 3)) {
        return Ok(());
    }
    wait_for_deletions(rig).await?;
    rig.heavy_topic("trapped", &[&[1]]).await?;
    let (paths, from) = (paths(rig), disk_of(rig, "trapped-0").context("it is on a disk")?);
    let (to, other) = ((from + 1) % 3, (from + 2) % 3);
    let is_headed_for = |rig: &Rig, disk: usize| {
        let future =
            rig.observed.snapshot.partition("trapped", 0).and_then(|it| it.future_replicas.get(&1));
        future.is_some_and(|it| it.path == paths[disk])
    };
    rig.client.set_broker_configs(Some(1), &[("cordoned.log.dirs", &paths[from])]).await?;
    let is_cordoned =
        |rig: &Rig| rig.observed.snapshot.brokers[1].disks.iter().any(|it| it.cordoned);
    rig.run_until("the disk is cordoned", is_cordoned).await?;
    rig.desired.throttle = CRAWL;
    place_in(rig, "trapped", 0, &[1], &paths[to]);
    rig.run_until("it is being copied", |rig| is_headed_for(rig, to)).await?;
    let emptying = format!("plan --rate-window 0 --remove-log-dirs 1:{}", paths[from]);
    Plugin::new(&rig.cluster)?.fail(&emptying, "", "trapped-0 is moving").await?;

    let filler = rig.cluster.log_disks(1)[to].path().join("other");
    fs::write(&filler, vec![1; 32 << 20])?;
    rig.run_until("it goes to the third disk", |rig| is_headed_for(rig, other)).await?;
    rig.run_until_state(State::Stalled(Reason::Conflict), "lift the cordon").await?;
    rig.admin.cordon(1, false).await?;
    rig.run_until_state(State::Stalled(Reason::NotEnoughDisk), &paths[to]).await?;
    rig.run_until_idle().await?;
    assert_eq!(disk_of(rig, "trapped-0"), Some(from));
    ensure!(rig.observed.snapshot.brokers[1].disks.iter().all(|disk| !disk.failed));
    Ok(fs::remove_file(filler)?)
}

async fn files_name_directories_and_kafkas_rollback_goes_back(rig: &mut Rig) -> Result<()> {
    let (paths, plugin) = (paths(rig), Plugin::new(&rig.cluster)?);
    rig.topic("filed", &[&[0]], &[]).await?;
    rig.write("filed", 0, b"kept").await?;
    let file = |disk: usize| {
        let entry = json!({"topic": "filed", "partition": 0, "replicas": [0, 1], "log_dirs": ["any", paths[disk]]});
        json!({"version": 1, "partitions": [entry]}).to_string()
    };
    plugin.run("apply -", &file(1)).await?.success()?;
    assert_eq!(disk_of(rig, "filed-0"), Some(1));
    let status = plugin.succeed("status --rate-window 0").await?;
    ensure!(paths.iter().all(|path| status.contains(path)), "{status}");

    let (bootstrap, moves) =
        (rig.cluster.broker(0).address(), rig.cluster.dir().join("moves.json"));
    fs::write(&moves, file(2))?;
    let moves = moves.to_string_lossy();
    let execute =
        ["--bootstrap-server", &bootstrap, "--reassignment-json-file", &moves, "--execute"];
    let printed = kafka_tool("reassign.ReassignPartitionsCommand", &execute).await?;
    ensure!(printed.contains(&paths[1]), "{printed}");
    eventually("Kafka's tool has moved it", async || {
        ensure!(disk_of(rig, "filed-0") == Some(2));
        Ok(())
    })
    .await?;
    plugin.run("apply - --rollback", &printed).await?.success()?;
    assert_eq!(disk_of(rig, "filed-0"), Some(1));

    let emptying = format!("plan --rate-window 0 --remove-log-dirs 1:{}", paths[1]);
    let emptying = plugin.succeed(&emptying).await?;
    fs::write(plugin.home.path().join("empty.yaml"), &emptying)?;
    plugin.succeed("apply empty.yaml").await?;
    ensure!(matches!(disk_of(rig, "filed-0"), Some(0 | 2)), "{emptying}");
    plugin.succeed("apply empty.rollback.json").await?;
    assert_eq!(disk_of(rig, "filed-0"), Some(1));
    assert_eq!(values(&rig.client.read_all("filed", 0).await?), ["kept"]);
    Ok(())
}

async fn a_failed_disk_is_named_and_done_without(rig: &mut Rig) -> Result<()> {
    let (paths, plugin) = (paths(rig), Plugin::new(&rig.cluster)?);
    rig.topic("frail", &[&[0, 1], &[0, 1]], &[]).await?;
    rig.topic("later", &[&[0]], &[]).await?;
    place_in(rig, "frail", 0, &[0, 1], &paths[0]);
    place_in(rig, "frail", 1, &[0, 1], &paths[1]);
    rig.run_until_ready().await?;
    rig.cluster.log_disks(1)[0].shut_down()?;
    rig.write("frail", 0, b"after").await?;
    let named = format!("frail-0: log directory {} of broker 1 has failed", paths[0]);
    rig.edit().log_dirs.clear();
    rig.run_until_state(State::Progressing(Reason::DiskFailed), &named).await?;
    let status = plugin.wait_for_status("frail-0 on broker 1").await?;
    let line = status.lines().find(|line| line.contains("frail-0 on broker 1"));
    ensure!(line.is_some_and(|line| line.contains(&paths[0])), "{status}");

    // The broker's other disks go on serving, and take new replicas.
    plugin.run("apply -", &placing("frail", 0)).await?.success()?;
    rig.place("frail", 0, &[0]);
    rig.place("frail", 1, &[1, 0]);
    rig.place("later", 0, &[1]);
    rig.run_until_ready().await?;

    place_in(rig, "frail", 1, &[1, 0], &paths[2]);
    rig.run_until_state(State::Stalled(Reason::DiskFailed), &paths[0]).await
}
