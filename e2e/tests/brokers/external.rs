//! The second listener for clients, whose answers name the brokers' external addresses.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use evenkeel_e2e::client::{encode_batch, record, text, topic_name};
use evenkeel_e2e::{Client, Cluster, Port, eventually, values};
use evenkeel_protocol::client::{ClientConfig, Login};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::scram::Algorithm;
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

#[tokio::test]
async fn outside_clients_log_in_like_any_other() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).tls().secret("hush").prepare().await?;
    let (port, password_file) = (Port::reserve()?, cluster.dir().join("password"));
    let address = format!("127.0.0.1:{}", port.number());
    fs::write(&password_file, "pencil")?;
    cluster.broker_mut(0).flags = vec![
        format!("--external-listen={address}"),
        format!("--admin-password-file={}", password_file.display()),
    ];
    cluster.spawn(0)?;
    let anonymous = Client::new(&address).with_config(cluster.client_config());
    let as_user = |mechanism, user: &str, password: &str| {
        let sasl = Some(Login::with_password(mechanism, user, password));
        anonymous.clone().with_config(ClientConfig { sasl, ..cluster.client_config() })
    };
    let scram = Mechanism::Scram(Algorithm::Sha256);
    for mechanism in [scram, Mechanism::Plain] {
        let admin = as_user(mechanism, "admin", "pencil");
        assert_eq!(eventually("admin logs in", async || admin.brokers().await).await?[&0], address);
    }
    assert!(anonymous.brokers().await.is_err());
    assert!(as_user(scram, "admin", "pen").brokers().await.is_err());
    assert!(as_user(scram, "evenkeel-cluster", "hush").brokers().await.is_err());
    Ok(())
}
