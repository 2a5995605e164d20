//! Tiered storage, on MinIO and on a directory.

mod faults;
mod logins;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use evenkeel_admin::Admin;
use evenkeel_e2e::{Cluster, Minio, eventually, values};

fn admin(cluster: &Cluster) -> Admin {
    Admin::new(vec![cluster.broker(0).address()], Arc::new(cluster.client_config()))
}

/// Waits until a broker says that its store fails, in words that hold `cause`.
async fn wait_for_error(cluster: &Cluster, broker: i32, cause: &str) -> Result<()> {
    eventually(&format!("broker {broker} says {cause:?}"), async || {
        let all = admin(cluster).remote_status().await?;
        let error = all.get(&broker).and_then(|it| it.error.as_ref()).context("all is well")?;
        ensure!(error.contains(cause), "{error}");
        Ok(())
    })
    .await?;
    assert_eq!(cluster.metric(broker, "evenkeel_remote_failing").await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn idle_partitions_cost_no_requests() -> Result<()> {
    let minio = Minio::start().await?;
    let cluster = Cluster::evenkeel(1).store(&minio).offloading_at_once().start().await?;
    cluster.client().create_topic("orders", 50, 1, &[]).await?;
    for partition in 0..50 {
        cluster.client().produce("orders", partition, &["v"]).await?;
    }
    cluster.wait_until_offloaded("orders").await?;
    let mut counts = Vec::new();
    for _ in 0..2 {
        cluster.wait_for_backup().await?;
        cluster.wait_for_backup().await?;
        for kind in ["put", "get"] {
            let series = format!(r#"evenkeel_remote_requests_total{{kind="{kind}"}}"#);
            counts.push(cluster.metric(0, &series).await?);
        }
    }
    assert!(counts[0] >= 50.0 && counts[..2] == counts[2..], "{counts:?}");
    Ok(())
}

#[tokio::test]
async fn the_planner_sees_what_a_move_would_copy() -> Result<()> {
    let minio = Minio::start().await?;
    let builder = Cluster::evenkeel(1).store(&minio).set("remote.upload.interval.ms", 500);
    let cluster = builder.start().await?;
    let client = cluster.client();
    for (topic, is_tiered) in [("local", "false"), ("tiered", "true")] {
        client.create_topic(topic, 1, 1, &[("remote.storage.enable", is_tiered)]).await?;
        client.produce(topic, 0, &vec![[b'x'; 1000]; 500]).await?;
    }
    cluster.wait_for_backup().await?;
    let snapshot = admin(&cluster).observe(&BTreeSet::new()).await?.snapshot;
    let [local, tiered] = ["local", "tiered"].map(|topic| snapshot.partition(topic, 0).unwrap());
    assert!(tiered.size_bytes > 500_000 && tiered.size_bytes == local.copy_bytes());
    assert_eq!((local.local_bytes, tiered.local_bytes), (None, Some(0)));
    Ok(())
}

#[tokio::test]
async fn a_directory_is_used_only_once_all_brokers_share_it() -> Result<()> {
    let mut cluster = Cluster::evenkeel(2).offloading_at_once().prepare().await?;
    let [shared, own] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let flag =
        |it: &tempfile::TempDir| vec![format!("--remote-url=file://{}", it.path().display())];
    (cluster.broker_mut(0).flags, cluster.broker_mut(1).flags) = (flag(&shared), flag(&own));
    cluster.start_all().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1]], &[]).await?;
    client.produce("orders", 0, &["a", "b"]).await?;
    wait_for_error(&cluster, client.controller().await?, "is not the cluster's store").await?;
    assert_eq!(client.last_uploaded_offset("orders", 0).await?, -1);

    cluster.broker_mut(1).flags = flag(&shared);
    cluster.restart(1).await?;
    client.wait_until_in_sync("orders").await?;
    cluster.wait_until_offloaded("orders").await?;
    client.reassign("orders", 0, &[1]).await?;
    client.wait_for("orders", 0, "it has moved", |it| it.replicas == [1]).await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["a", "b"]);
    Ok(())
}
