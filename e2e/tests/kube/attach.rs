//! An Apache Kafka outside Kubernetes, which the operator logs in to.

use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;

use anyhow::{Result, ensure};
use evenkeel_admin::Admin;
use evenkeel_e2e::{Client, Cluster, Kube, Port, eventually};
use serde_json::{Value, json};

use crate::demo::{items, resource, text, wait_for_reason};
use crate::secrets::write_secret;

const MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";
const PASSWORD: &str = "the-right-one";

#[tokio::test]
async fn apache_kafka_is_managed_through_a_login_until_its_namespace_is_deleted() -> Result<()> {
    let home = Kube::new("attach-operator").await?;
    let kube = home.neighbour("attach").await?;
    let ports = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
    let watched = format!("watchNamespaces={{{}}}", kube.namespace());
    let host = address_that_pods_reach(&kube).await?;
    let values = [watched.as_str()];
    let (mut kafka, ()) =
        tokio::try_join!(start_kafka(host, &ports), home.install_operator(&values))?;
    let client = kafka.client();

    let servers = format!("{host}:{}", ports[0].number());
    let attach = json!({"bootstrapServers": servers, "secretName": "login"});
    let log_in_with = async |password: &str| {
        let file = format!(
            "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n\
             sasl.jaas.config={MODULE} username=\"operator\" password=\"{password}\";\n\
             ssl.truststore.type=PEM\nssl.truststore.location=/home/me/kafka/ca.pem\n"
        );
        let keys = json!({"client.properties": file, "ca.pem": kafka.authority().pem()});
        write_secret(&kube, "login", keys).await
    };
    // The operator's own role is lent only to the namespaces that the chart names.
    let iam = "security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM\n\
               sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;\n";
    write_secret(&kube, "login", json!({"client.properties": iam})).await?;
    kube.apply(&resource("KafkaCluster", "kafka", json!({"attach": attach}))).await?;
    let message = wait_for_reason(&kube, "ekc/kafka", "InvalidConfig").await?;
    ensure!(message.contains("workloadIdentity.namespaces"), "{message}");

    log_in_with("a-wrong-one").await?;
    let topics = json!([{"name": "orders", "partitions": 1, "replicationFactor": 1}]);
    let on = |id| json!([{"topic": "orders", "partition": 0, "replicas": [id]}]);
    let plan = json!({"cluster": "kafka", "topics": topics, "partitions": on(0)});
    kube.apply(&resource("PartitionPlan", "orders", plan)).await?;
    let message = wait_for_reason(&kube, "pp/orders", "NotAuthorized").await?;
    ensure!(!message.contains("a-wrong-one"), "{message}");

    log_in_with(PASSWORD).await?;
    kube.patch("ekc/kafka", json!({"spec": {"moves": {"maxPerBroker": 4}}})).await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    kube.patch("pp/orders", json!({"spec": {"partitions": on(1)}})).await?;
    kube.wait_for_condition("pp/orders", "Ready").await?;
    wait_for_replicas(&client, &[1]).await?;
    ensure!(items(&kube.get("ekc/kafka").await?["status"]["brokers"]).len() == 3);
    a_lost_broker_is_healed_once_that_is_asked_for(&kube, &mut kafka).await?;

    for _ in 0..20 {
        client.produce("orders", 0, &["x".repeat(500_000)]).await?;
    }
    kube.patch("ekc/kafka", json!({"spec": {"moves": {"throttle": 1024}}})).await?;
    kube.wait_for_condition("ekc/kafka", "Ready").await?;
    kube.patch("pp/orders", json!({"spec": {"partitions": on(0)}})).await?;
    wait_for_replicas(&client, &[0, 1]).await?;

    // Deleted while no operator runs, the cluster leaves only its record.
    home.kubectl(&["scale", "deployment/evenkeel", "--replicas=0"]).await?;
    let operator = "--selector=app.kubernetes.io/name=evenkeel-operator";
    home.kubectl(&["wait", "--for=delete", "pods", operator, "--timeout=90s"]).await?;
    kube.kubectl(&["delete", "ekc/kafka"]).await?;
    home.kubectl(&["scale", "deployment/evenkeel", "--replicas=1"]).await?;
    wait_until_taken_back(&kafka).await?;
    kube.kubectl(&["wait", "--for=delete", "configmap/kafka-moves", "--timeout=60s"]).await?;

    // The namespace takes the Secret, the record and the operator's RoleBinding with it.
    let spec = json!({"attach": attach, "moves": {"throttle": 1024}});
    kube.apply(&resource("KafkaCluster", "kafka", spec)).await?;
    wait_for_replicas(&client, &[0, 1]).await?;
    kube.kubectl(&["delete", "namespace", kube.namespace(), "--timeout=80s"]).await?;
    wait_until_taken_back(&kafka).await
}

async fn a_lost_broker_is_healed_once_that_is_asked_for(
    kube: &Kube,
    kafka: &mut Cluster,
) -> Result<()> {
    let client = kafka.client();
    client.create_topic_on("frail", &[&[0, 2]], &[]).await?;
    client.produce("frail", 0, &["kept"]).await?;
    kafka.stop(2).await?;
    let healing = json!({"spec": {"healing": {"enabled": true, "afterSeconds": 10}}});
    kube.patch("ekc/kafka", healing).await?;
    let is_rebuilt = |it: &Value| it["status"]["healing"][0]["phase"] == "Rebuilt";
    kube.wait_for("ekc/kafka", "broker 2 is rebuilt", is_rebuilt).await?;
    client.wait_for("frail", 0, "broker 1 has the copy", |it| it.isr.contains(&1)).await.map(drop)
}

async fn wait_until_taken_back(kafka: &Cluster) -> Result<()> {
    wait_for_replicas(&kafka.client(), &[1]).await?;
    let admin = admin_of(kafka);
    eventually("the throttles are lifted", async || {
        for id in kafka.running() {
            let configs = admin.broker_configs(Some(id)).await?;
            let rate = configs.get("leader.replication.throttled.rate");
            ensure!(rate.is_none_or(|rate| rate.value.as_deref() != Some("1024")), "on {id}");
        }
        Ok(())
    })
    .await
}

/// This test's own address in the nodes' network. Connecting a UDP socket sends nothing.
async fn address_that_pods_reach(kube: &Kube) -> Result<IpAddr> {
    let nodes = kube.get("nodes").await?;
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.connect((text(&nodes["items"][0]["status"]["addresses"][0]["address"]), 1))?;
    Ok(socket.local_addr()?.ip())
}

/// Three brokers that take TLS, and on `ports` ask for a login too.
async fn start_kafka(host: IpAddr, ports: &[Port]) -> Result<Cluster> {
    let mut kafka = Cluster::apache_kafka(3).tls().prepare().await?;
    for (id, port) in (0..).zip(ports) {
        let broker = kafka.broker_mut(id);
        broker.host = host;
        let (plain, internal, port) = (broker.address(), broker.internal_address(), port.number());
        let listeners = format!("PLAINTEXT://{plain},INTERNAL://{internal},LOGIN://{host}:{port}");
        let protocols = "PLAINTEXT:SSL,INTERNAL:SSL,LOGIN:SASL_SSL,CONTROLLER:PLAINTEXT";
        let settings = [
            ("listeners", listeners),
            ("listener.security.protocol.map", protocols.into()),
            ("sasl.enabled.mechanisms", "SCRAM-SHA-512".into()),
            ("listener.name.login.scram-sha-512.sasl.jaas.config", format!("{MODULE};")),
        ];
        broker.settings.extend(settings.map(|(key, value)| (key.to_owned(), value)));
    }
    kafka.start_all().await?;
    admin_of(&kafka).set_password("operator", PASSWORD, b"salt").await?;
    Ok(kafka)
}

fn admin_of(kafka: &Cluster) -> Admin {
    Admin::new(vec![kafka.broker(0).address()], Arc::new(kafka.client_config()))
}

async fn wait_for_replicas(client: &Client, wanted: &[i32]) -> Result<()> {
    eventually("the replicas are as planned", async || {
        let replicas = client.partition("orders", 0).await?.replicas;
        ensure!(replicas == wanted, "they are {replicas:?}, not {wanted:?}");
        Ok(())
    })
    .await
}
