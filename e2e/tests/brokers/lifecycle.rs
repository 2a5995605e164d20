//! What befalls any cluster. Apache Kafka runs the same story, which shows that the harness asks nothing odd.

use anyhow::Result;
use evenkeel_e2e::{Cluster, ClusterBuilder, kafka_error, values};
use kafka_protocol::ResponseError;

async fn records_outlast_a_move_a_stop_and_a_wipe(two_brokers: ClusterBuilder) -> Result<()> {
    let mut cluster = two_brokers.racks(&["a", "b"]).start().await?;
    let client = cluster.client();
    client.create_topic_on("orders", &[&[0, 1]], &[]).await?;
    assert_eq!(client.produce("orders", 0, &["one", "two"]).await?, 0);
    let again = client.create_topic("orders", 1, 1, &[]).await;
    assert_eq!(kafka_error(&again), Some(ResponseError::TopicAlreadyExists));

    let added = cluster.add_broker().await?;
    client.reassign("orders", 0, &[1, added]).await?;
    client
        .wait_for("orders", 0, "the move ends", |partition| partition.replicas == [1, added])
        .await?;
    assert_eq!(client.wait_until_in_sync("orders").await?[0].leader, Some(1));

    cluster.stop(1).await?;
    client
        .wait_for("orders", 0, "the new broker leads", |partition| partition.leader == Some(added))
        .await?;
    cluster.wipe(1)?;
    cluster.start(1).await?;
    client.wait_until_in_sync("orders").await?;

    cluster.kill(added)?;
    client
        .wait_for("orders", 0, "the refilled broker leads", |partition| partition.leader == Some(1))
        .await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    Ok(())
}

#[tokio::test]
async fn apache_kafkas_records_outlast_a_move_a_stop_and_a_wipe() -> Result<()> {
    records_outlast_a_move_a_stop_and_a_wipe(Cluster::apache_kafka(2)).await
}

#[tokio::test]
async fn evenkeels_records_outlast_a_move_a_stop_and_a_wipe() -> Result<()> {
    records_outlast_a_move_a_stop_and_a_wipe(Cluster::evenkeel(2)).await
}
