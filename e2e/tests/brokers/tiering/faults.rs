//! A store that fails, and a disk that fills.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{encode_batch, fetch_from, produce_to, record, topic_name};
use evenkeel_e2e::{
    Cluster, Disk, Minio, StoreProxy, Weather, binary, eventually, kafka_error, run, values,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use object_store::ObjectStoreExt;

use super::wait_for_error;

#[tokio::test]
async fn a_store_in_trouble_stops_no_write_and_no_read_of_the_tail() -> Result<()> {
    let minio = Minio::start().await?;
    let proxy = StoreProxy::start(&minio).await?;
    let builder = Cluster::evenkeel(1).store(&minio).variable("AWS_ENDPOINT", proxy.endpoint());
    let cluster = builder.offloading_at_once().start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    client.produce("orders", 0, &["first"]).await?;
    cluster.wait_until_offloaded("orders").await?;

    for (weather, cause) in [(Weather::Throttling, "503"), (Weather::Down, "")] {
        proxy.set(weather);
        let offset = client.produce("orders", 0, &["before"]).await?;
        wait_for_error(&cluster, 0, cause).await?;
        client.produce("orders", 0, &["during"]).await?;
        let tail = fetch_from(&mut client.connect().await?, "orders", 0, offset).await?;
        assert!(tail.records.is_some_and(|records| !records.is_empty()));
        assert_eq!(client.local_start_offset("orders", 0).await?, offset);
        proxy.set(Weather::Delay(Duration::from_millis(50)));
        cluster.wait_for_metric(0, "evenkeel_remote_failing", 0.0).await?;
        cluster.wait_until_offloaded("orders").await?;
    }
    let all = values(&client.read_all("orders", 0).await?);
    assert_eq!(all, ["first", "before", "during", "before", "during"]);
    Ok(())
}

#[tokio::test]
async fn a_damaged_object_is_named_and_never_served() -> Result<()> {
    let minio = Minio::start().await?;
    let cluster = Cluster::evenkeel(1).store(&minio).offloading_at_once().start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    client.produce("orders", 0, &["x".repeat(1000)]).await?;
    cluster.wait_until_offloaded("orders").await?;

    let (bucket, key) = (minio.bucket()?, minio.objects("/segments/").await?.remove(0).location);
    let whole = bucket.get(&key).await?.bytes().await?;
    let mut damaged = whole.to_vec();
    damaged[500] ^= 1;
    bucket.put(&key, damaged.into()).await?;
    eventually("the fetch fails", async || {
        let fetched = fetch_from(&mut client.connect().await?, "orders", 0, 0).await;
        assert!(fetched.iter().flat_map(|it| &it.records).all(|records| records.is_empty()));
        ensure!(kafka_error(&fetched) == Some(ResponseError::KafkaStorageError), "{fetched:?}");
        Ok(())
    })
    .await?;
    wait_for_error(&cluster, 0, key.filename().unwrap()).await?;

    bucket.put(&key, whole.into()).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["x".repeat(1000)]);
    assert_eq!(cluster.metric(0, "evenkeel_remote_failing").await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn local_retention_gives_way_so_a_disk_takes_twice_its_size() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let minio = Minio::start().await?;
    let builder = Cluster::evenkeel(1).disks(128).store(&minio).set("disk.reserve.bytes", 8 << 20);
    let cluster = builder.start().await?;
    let client = cluster.client();
    client.create_topic("orders", 1, 1, &[]).await?;
    let value = [vec![b'x'; 1_000_000]];
    for _ in 0..260 {
        eventually("there is room", async || client.produce("orders", 0, &value).await).await?;
    }
    assert!(client.local_start_offset("orders", 0).await? > 0);
    assert_eq!(client.read_all("orders", 0).await?.len(), 260);
    Ok(())
}

#[tokio::test]
async fn objects_that_vanish_are_noticed_unread_and_what_is_left_can_be_restored() -> Result<()> {
    let minio = Minio::start().await?;
    let builder = Cluster::evenkeel(1).store(&minio).offloading_at_once();
    let cluster = builder.clone().start().await?;
    let (client, bucket) = (cluster.client(), minio.bucket()?);
    client.create_topic("orders", 1, 1, &[]).await?;
    client.create_topic("table", 1, 1, &[("cleanup.policy", "compact")]).await?;
    let mut keyed = record("value");
    keyed.key = Some("key".into());
    produce_to(&mut client.connect().await?, "table", 0, -1, encode_batch([keyed])).await?;
    for value in ["a", "b", "c"] {
        client.produce("orders", 0, &[value]).await?;
        cluster.wait_until_offloaded("orders").await?;
    }
    cluster.wait_for_backup().await?;

    bucket.delete(&minio.objects("/segments/").await?[1].location).await?;
    bucket.delete(&minio.objects("/copies/").await?[0].location).await?;
    client.produce("orders", 0, &["d"]).await?;
    wait_for_error(&cluster, 0, "delete the records of orders-0 before offset 2").await?;
    cluster.wait_for_backup().await?;
    let mut status = Command::new(binary("kubectl-evenkeel")?);
    status.args(["status", "--bootstrap-server", &cluster.bootstrap()]);
    let status = run(status).await?;
    assert!(
        status.contains("BackedUp          NO   The object store fails on broker 0"),
        "{status}"
    );

    let mut restored = builder.flags(&["--restore-from", &cluster.id().await?]).prepare().await?;
    restored.spawn(0)?;
    restored.wait_for_log(0, "or restore what is left").await?;
    restored.kill(0)?;
    restored.broker_mut(0).flags.push("--restore-what-is-left".into());
    restored.start_all().await?;
    assert_eq!(values(&restored.client().read_all("orders", 0).await?), ["c", "d"]);
    assert_eq!(values(&restored.client().read_all("table", 0).await?), ["value"]);

    let marker =
        minio.objects(&format!("{}/markers/", cluster.id().await?)).await?.remove(0).location;
    bucket.delete(&marker).await?;
    wait_for_error(&cluster, 0, "was emptied").await?;
    bucket.put(&marker, Default::default()).await?;
    let partition = DeleteRecordsPartition::default().with_offset(2);
    let topic = DeleteRecordsTopic::default().with_name(topic_name("orders"));
    let request =
        DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])]);
    client.connect().await?.send(&request.with_timeout_ms(30_000)).await?;
    cluster.wait_for_metric(0, "evenkeel_remote_failing", 0.0).await
}
