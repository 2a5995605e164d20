//! The second listener for clients, whose answers name the brokers' external addresses.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use evenkeel_e2e::client::{encode_batch, record, text, topic_name};
use evenkeel_e2e::{Client, Cluster, Port, eventually, values};
use evenkeel_wire::client::ClientConfig;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{DescribeClusterRequest, FindCoordinatorRequest, ProduceRequest};

#[tokio::test]
async fn outside_clients_are_told_only_external_addresses() -> Result<()> {
    let mut cluster = Cluster::evenkeel(2).tls().prepare().await?;
    let ports = [Port::reserve()?, Port::reserve()?];
    let external: BTreeMap<_, _> =
        (0..).zip(&ports).map(|(id, port)| (id, format!("127.0.0.1:{}", port.number()))).collect();
    for (&id, address) in &external {
        cluster.broker_mut(id).flags = vec![format!("--external-listen={address}")];
    }
    cluster.start_all().await?;
    let outside = Client::new(&external[&0]).with_config(cluster.client_config());
    assert_eq!(outside.brokers().await?, external);
    assert_eq!(cluster.client().brokers().await?[&1], cluster.broker(1).address());
    assert!(outside.clone().with_config(ClientConfig::default()).brokers().await.is_err());

    outside.create_topic_on("orders", &[&[1, 0]], &[]).await?;
    outside.produce("orders", 0, &["one"]).await?;
    assert_eq!(values(&cluster.client().read_all("orders", 0).await?), ["one"]);

    let mut follower = outside.connect().await?;
    let described = follower.send(&DescribeClusterRequest::default()).await?.brokers;
    let described = described.iter().map(|it| (it.broker_id.0, format!("{}:{}", it.host, it.port)));
    assert_eq!(described.collect::<BTreeMap<_, _>>(), external);

    eventually("the group has a coordinator", async || outside.coordinator("group").await).await?;
    let found =
        follower.send_at(3, &FindCoordinatorRequest::default().with_key(text("group"))).await?;
    assert_eq!(format!("{}:{}", found.host, found.port), external[&found.node_id.0]);

    let data = PartitionProduceData::default().with_records(Some(encode_batch([record("two")])));
    let topic =
        TopicProduceData::default().with_name(topic_name("orders")).with_partition_data(vec![data]);
    let misdirected = ProduceRequest::default().with_acks(1).with_topic_data(vec![topic]);
    let hint = follower.send_at(10, &misdirected).await?.node_endpoints.pop().context("no hint")?;
    assert_eq!(format!("{}:{}", hint.host, hint.port), external[&1]);

    // Behind a node port or a load balancer, the address is not the one that is listened on.
    cluster.broker_mut(1).flags.push("--external-advertise=localhost:1".into());
    cluster.restart(1).await?;
    assert_eq!(outside.brokers().await?[&1], "localhost:1");
    assert!(cluster.broker(1).log().contains("will refuse --tls-cert at --external-advertise"));
    Ok(())
}
