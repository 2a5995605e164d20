//! What the admin requests promise beyond Apache Kafka's answers.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use evenkeel_e2e::client::topic_name;
use evenkeel_e2e::{Client, Cluster, Partition, kafka_error};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    CreateTopicsRequest, ListPartitionReassignmentsRequest, MetadataRequest,
};

fn create(name: &str) -> CreateTopicsRequest {
    let topic = CreatableTopic::default().with_name(topic_name(name));
    CreateTopicsRequest::default()
        .with_topics(vec![topic.with_num_partitions(1).with_replication_factor(1)])
}

#[tokio::test]
async fn five_partitions_on_five_empty_brokers_go_round() -> Result<()> {
    let cluster = Cluster::evenkeel(5).start().await?;
    cluster.client().create_topic("orders", 5, 3, &[]).await?;
    let placed = cluster.client().partitions("orders").await?.into_iter().map(|it| it.replicas);
    assert_eq!(Vec::from_iter(placed), [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 1]]);
    Ok(())
}

#[tokio::test]
async fn every_broker_takes_changes_and_gives_the_addresses_of_the_listener_that_was_asked()
-> Result<()> {
    let cluster = Cluster::evenkeel(3).start().await?;
    let (mut public, mut internal) = (BTreeMap::new(), BTreeMap::new());
    for id in cluster.ids() {
        public.insert(id, cluster.broker(id).address());
        internal.insert(id, cluster.broker(id).internal_address());
    }
    for id in cluster.ids() {
        let client = Client::new(&public[&id]);
        client.create_topic(&format!("through-{id}"), 1, 3, &[]).await?;
        assert_eq!(client.brokers().await?, public);
        assert_eq!(Client::new(&internal[&id]).brokers().await?, internal);
    }
    Ok(())
}

#[tokio::test]
async fn a_new_partition_is_led_by_another_replica_while_the_first_cannot_open_its_log()
-> Result<()> {
    let cluster = Cluster::evenkeel(3).start().await?;
    let client = cluster.client();
    let obstacle = cluster.broker(0).data_dir.join("orders-0");
    fs::write(&obstacle, "a file where the folder should be")?;
    let topic = create("orders").topics.remove(0).with_replication_factor(3);
    client.connect().await?.send(&create("orders").with_topics(vec![topic])).await?;
    let led = |it: &Partition| it.replicas[0] == 0 && it.isr == [1, 2] && it.leader.is_some();
    client.wait_for("orders", 0, "the others go on", led).await?;
    client.wait_until_agreed("orders").await?;
    client.produce("orders", 0, &["one"]).await?;
    fs::remove_file(&obstacle)?;
    client.wait_until_in_sync("orders").await?;
    Ok(())
}

#[tokio::test]
async fn no_topic_is_created_on_first_use_where_that_is_turned_off() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("auto.create.topics.enable", false).start().await?;
    let topic = MetadataRequestTopic::default().with_name(Some(topic_name("orders")));
    let request = MetadataRequest::default().with_topics(Some(vec![topic]));
    cluster.client().connect().await?.send(&request.with_allow_auto_topic_creation(true)).await?;
    let described = cluster.client().partitions("orders").await;
    assert_eq!(kafka_error(&described), Some(ResponseError::UnknownTopicOrPartition));
    Ok(())
}

#[tokio::test]
async fn without_a_majority_changes_time_out_and_descriptions_go_on() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).start().await?;
    let client = Client::new(&cluster.broker(0).address());
    client.create_topic_on("orders", &[&[0]], &[]).await?;
    cluster.kill(1)?;
    cluster.kill(2)?;
    let mut connection = client.connect().await?;
    let timed_out = ResponseError::RequestTimedOut.code();
    let created = connection.send(&create("later").with_timeout_ms(300)).await?;
    assert_eq!(created.topics[0].error_code, timed_out);
    // An empty list would say that every move is done.
    let list = ListPartitionReassignmentsRequest::default().with_timeout_ms(300);
    assert_eq!(connection.send(&list).await?.error_code, timed_out);
    assert_eq!(client.leader("orders", 0).await?, 0);
    Ok(())
}
