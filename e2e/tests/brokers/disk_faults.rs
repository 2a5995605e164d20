//! Full disks, damaged segments, and syncs.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{check, encode_batch, fetch_from, record, topic_name};
use evenkeel_e2e::{BrokerId, Client, Cluster, Disk, eventually, kafka_error, skip, tool, values};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use crate::storage::{delete_records, files};

const VALUES: [&str; 3] = ["first", "second", "third"];

async fn write_values(client: &Client, replicas: &[BrokerId]) -> Result<()> {
    client.create_topic_on("t", &[replicas], &[]).await?;
    for value in VALUES {
        client.produce("t", 0, &[value]).await?;
    }
    Ok(())
}

/// Changes one byte of the second value in place, and returns the segment as it was.
fn rot(cluster: &Cluster, broker: BrokerId) -> Result<Vec<u8>> {
    use std::os::unix::fs::FileExt;
    let path = &files(cluster, broker, "t", ".log")?[0];
    let bytes = std::fs::read(path)?;
    let position =
        bytes.windows(6).position(|window| window == b"second").context("no such value")?;
    std::fs::File::options().write(true).open(path)?.write_all_at(b"S", position as u64)?;
    Ok(bytes)
}

#[tokio::test]
async fn the_scrub_finds_rot_on_a_leader_or_a_follower_and_a_replica_mends_it() -> Result<()> {
    let cluster =
        Cluster::evenkeel(2).secret("a secret").set("log.scrub.interval.ms", 50).start().await?;
    let client = cluster.client();
    write_values(&client, &[0, 1]).await?;
    for broker in [0, 1] {
        let sound = rot(&cluster, broker)?;
        cluster.wait_for_log(broker, "repaired a damaged segment").await?;
        assert_eq!(std::fs::read(&files(&cluster, broker, "t", ".log")?[0])?, sound);
    }
    assert_eq!(client.produce("t", 0, &["fourth"]).await?, 3);
    assert_eq!(values(&client.read_all("t", 0).await?)[..3], VALUES);
    Ok(())
}

#[tokio::test]
async fn a_lone_copy_that_rotted_while_stopped_is_set_aside_and_never_served() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    write_values(&client, &[0]).await?;
    cluster.stop(0).await?;
    let size = rot(&cluster, 0)?.len() as u64;
    cluster.start(0).await?;

    assert_eq!(values(&client.read_all("t", 0).await?), ["first", "third"]);
    assert_eq!(files(&cluster, 0, "t", ".damaged")?[0].metadata()?.len(), size);
    assert_eq!(client.produce("t", 0, &["fourth"]).await?, 3);
    cluster.wait_for_log(0, "no replica has these damaged records").await?;
    assert_eq!(cluster.metric(0, "evenkeel_lost_records_total").await?, 1.0);
    eventually("the gap is listed", async || {
        ensure!(client.lost_records().await?.as_deref() == Some("t-0:1"));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn no_damaged_record_is_given_up_while_a_replica_is_away() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).set("log.scrub.interval.ms", 50).start().await?;
    let client = cluster.client();
    write_values(&client, &[0, 1]).await?;
    cluster.stop(1).await?;
    rot(&cluster, 0)?;
    cluster.wait_for_log(0, "waits for these brokers").await?;
    let fetched = fetch_from(&mut client.connect_to(0).await?, "t", 0, 1).await;
    let fetched = fetched.and_then(|data| check(data.error_code, None));
    assert_eq!(kafka_error(&fetched), Some(ResponseError::KafkaStorageError));
    assert!(
        cluster.broker(0).http_get("/metrics").await?.1.contains("evenkeel_damaged_replicas 1")
    );

    cluster.start(1).await?;
    assert_eq!(values(&client.read_all("t", 0).await?), VALUES);
    Ok(())
}

#[tokio::test]
async fn the_reserve_can_be_changed_while_the_broker_runs() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    let client = cluster.client();
    write_values(&client, &[0]).await?;
    client.set_broker_configs(None, &[("disk.reserve.bytes", &i64::MAX.to_string())]).await?;
    cluster.wait_for_log(0, "writes are refused").await?;
    let refused = client.produce("t", 0, &["refused"]).await;
    assert_eq!(kafka_error(&refused), Some(ResponseError::KafkaStorageError));
    client.set_broker_configs(None, &[("disk.reserve.bytes", "0")]).await?;
    cluster.wait_for_log(0, "the disk has room again").await?;
    assert_eq!(client.produce("t", 0, &["fourth"]).await?, 3);
    Ok(())
}

/// Starts the one broker under a command, or says that this machine can't run that.
pub async fn start_under(cluster: &mut Cluster, wrapper: &[&str]) -> Result<bool> {
    let trial = Command::new(wrapper[0]).args(&wrapper[1..]).arg("true").status();
    if !trial.is_ok_and(|status| status.success()) {
        return skip(&format!("`{}` does not work here", wrapper[0])).map(|()| false);
    }
    cluster.broker_mut(0).wrapper = wrapper.iter().map(ToString::to_string).collect();
    cluster.start_all().await.map(|()| true)
}

#[tokio::test]
async fn flush_ms_syncs_records_without_waiting_for_a_checkpoint() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).prepare().await?;
    let trace = cluster.dir().join("trace").display().to_string();
    let strace = tool("strace")?.join("bin/strace").display().to_string();
    let wrapper =
        [&strace, "-D", "-f", "-y", "--seccomp-bpf", "-e", "trace=fdatasync", "-o", &trace];
    if !start_under(&mut cluster, &wrapper).await? {
        return Ok(());
    }
    let syncs_of =
        |file: &str| std::fs::read_to_string(&trace).map(|text| text.matches(file).count());
    let client = cluster.client();
    client.create_topic("t", 1, 1, &[("flush.ms", "20")]).await?;
    for count in 1..=5 {
        client.produce("t", 0, &["value"]).await?;
        eventually("the segment is synced", async || {
            ensure!(syncs_of("t-0/00000000000000000000.log")? >= count);
            Ok(())
        })
        .await?;
    }
    assert!(syncs_of("t-0/checkpoint")? < 4);
    Ok(())
}

/// Writes until the broker refuses, and returns how many records it took.
async fn fill(client: &Client, topic: &str) -> Result<usize> {
    for count in 0..100 {
        let result = client.produce(topic, 0, &[vec![b'x'; 500_000]]).await;
        if result.is_err() {
            assert_eq!(kafka_error(&result), Some(ResponseError::KafkaStorageError));
            return Ok(count);
        }
    }
    anyhow::bail!("the disk never filled")
}

/// `None` if this machine cannot make one.
async fn broker_on_a_small_disk() -> Result<Option<Cluster>> {
    let mut cluster = Cluster::evenkeel(1).prepare().await?;
    let data_dir = cluster.broker(0).data_dir.clone();
    std::fs::create_dir_all(&data_dir)?;
    // A file system of 16 MiB that only this broker sees, and that goes when it does.
    let mount = r#"mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@""#;
    let wrapper =
        ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, &data_dir.to_string_lossy()];
    Ok(start_under(&mut cluster, &wrapper).await?.then_some(cluster))
}

#[tokio::test]
async fn a_disk_that_another_program_filled_to_the_last_byte_still_deletes_a_topic() -> Result<()> {
    let Some(cluster) = broker_on_a_small_disk().await? else { return Ok(()) };
    let client = cluster.client();
    write_values(&client, &[0]).await?;
    client.create_topic("other", 1, 1, &[]).await?;
    let broker = cluster.broker(0);
    let pid = broker.pid().context("it runs")?;
    let filler = format!("/proc/{pid}/root{}/filler", broker.data_dir.display());
    let error = std::fs::write(filler, vec![0; 16 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);

    // More than the rest of the metadata log's last page could hold.
    for change in 1..100 {
        client.set_topic_configs("t", &[("retention.bytes", &format!("{change}000000"))]).await?;
    }
    client.delete_topic("other").await?;
    assert_eq!(values(&client.read_all("t", 0).await?), VALUES);
    Ok(())
}

#[tokio::test]
async fn a_full_disk_refuses_writes_serves_reads_and_deletions_and_recovers() -> Result<()> {
    let Some(cluster) = broker_on_a_small_disk().await? else { return Ok(()) };
    let client = cluster.client();
    for topic in ["one", "two"] {
        client.create_topic(topic, 1, 1, &[]).await?;
    }
    let has_room = async || {
        eventually("there is room", async || client.produce("two", 0, &[vec![b'x'; 900_000]]).await)
            .await
    };

    let written = fill(&client, "one").await?;
    assert!(written > 20);
    assert_eq!(client.read_all("one", 0).await?.len(), written);
    client.delete_topic("one").await?;
    assert_eq!(has_room().await?, 0);

    let end = 1 + fill(&client, "two").await? as i64;
    assert_eq!(delete_records(&client, "two", -1).await?, end);
    assert_eq!(has_room().await?, end);
    Ok(())
}

#[tokio::test]
async fn a_broker_starts_though_the_disk_has_no_room_for_what_its_journal_holds() -> Result<()> {
    const PARTITIONS: i32 = 100;
    if !Disk::available()? {
        return Ok(());
    }
    let mut cluster = Cluster::evenkeel(1).disks(64).start().await?;
    let client = cluster.client();
    client.create_topic("large", 1, 1, &[]).await?;
    for _ in 0..100 {
        client.produce("large", 0, &[&"x".repeat(100_000)]).await?;
    }
    client.create_topic("t", PARTITIONS, 1, &[]).await?;
    let write = async |partition| client.produce("t", partition, &["value"]).await;
    futures::future::try_join_all((0..PARTITIONS).map(write)).await?;
    cluster.kill(0)?;
    cluster.disk(0).fill()?;
    cluster.spawn(0)?;
    cluster.wait_for_log(0, "can't open a log").await?;

    eventually("the topic is deleted", async || client.delete_topic("large").await).await?;
    for partition in 0..PARTITIONS {
        let read = eventually("it is restored", async || client.read_all("t", partition).await);
        assert_eq!(values(&read.await?), ["value"]);
    }
    Ok(())
}

#[tokio::test]
async fn first_writes_are_refused_before_their_folders_would_fill_the_disk() -> Result<()> {
    const PARTITIONS: i32 = 3000;
    let Some(cluster) = broker_on_a_small_disk().await? else { return Ok(()) };
    let client = cluster.client();
    client.create_topic("t", PARTITIONS, 1, &[]).await?;
    let data = PartitionProduceData::default().with_records(Some(encode_batch([record("v")])));
    let topic = TopicProduceData::default()
        .with_name(topic_name("t"))
        .with_partition_data((0..PARTITIONS).map(|it| data.clone().with_index(it)).collect());
    let request = ProduceRequest::default()
        .with_acks(-1)
        .with_timeout_ms(30_000)
        .with_topic_data(vec![topic]);
    let answer = client.connect().await?.send_at(9, &request).await?;
    let answers = &answer.responses[0].partition_responses;
    let count = |code: i16| answers.iter().filter(|it| it.error_code == code).count();
    assert_eq!(count(0) + count(ResponseError::KafkaStorageError.code()), answers.len());
    // Each takes two pages, and three with its checkpoint.
    assert!((500..(16 << 20) / 8192).contains(&count(0)), "{} were taken", count(0));
    cluster.wait_for_metric(0, "evenkeel_deferred_bytes", 0.0).await
}
