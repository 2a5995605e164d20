//! A store that fails, and a disk that fills.

use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::fetch_from;
use evenkeel_e2e::{Cluster, Disk, Minio, StoreProxy, Weather, eventually, kafka_error, values};
use kafka_protocol::ResponseError;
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
