//! Turning TLS, logins and `expose` on in a running cluster, and what its users can then do.

use std::fs;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{
    Authority, Client, Entry, History, Kube, StockClient, Writer, eventually, kafka_error,
    kafka_tool, repo_path,
};
use evenkeel_protocol::client::{ClientConfig, Error};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeClientQuotasRequest;
use serde_json::{Value, json};

use crate::demo::{CLUSTER, Demo, PARTITIONS, items, text};
use crate::plugin::plugin;
use crate::secrets::{login, read_secret, write_secret};

#[tokio::test]
async fn a_running_cluster_is_secured_and_exposed_without_losing_a_write() -> Result<()> {
    let demo = Demo::start("security", &["log.level=debug"]).await?;
    let kube = &demo.kube;
    let mut plain = demo.start_writer().await?;
    a_missing_certificate_restarts_nothing(&demo).await?;

    let users = json!([
        {"name": "shop", "write": ["orders"], "read": ["orders", "stock-*"], "groups": ["shop-*"]},
        {"name": "till", "principal": "till-1.example.com", "read": ["stock-*"]},
        {"name": "guest", "write": ["*"], "quotas": {"produce": "10Mi", "consume": 5000}},
    ]);
    let tls = json!({"enabled": true, "secretName": null, "allowPlaintext": true});
    let clients_ca = Authority::new()?;
    write_secret(kube, "clients-ca", json!({"ca.crt": clients_ca.pem()})).await?;
    demo.edit(json!({
        "tls": tls, "auth": "SCRAM", "allowAnonymous": true, "users": users,
        "clientCertificates": {"caSecretName": "clients-ca"},
    }))
    .await?;
    demo.wait_until_ready().await?;
    plain.wait_for_progress(PARTITIONS).await?;
    let mut acknowledged = plain.finish().await?;

    let mut secured = start_java_writer(kube, "demo-user-shop").await?;
    let tls = json!({"allowPlaintext": null});
    demo.edit(json!({"tls": tls, "allowAnonymous": null, "expose": {"type": "NodePort"}})).await?;
    demo.wait_until_ready().await?;

    plaintext_and_anonymous_clients_are_refused(kube).await?;
    a_user_may_do_only_what_it_is_granted(kube).await?;
    a_certificate_logs_in_as_the_user_with_its_principal(kube, &clients_ca).await?;
    removing_a_user_ends_its_access(&demo).await?;
    the_plugin_and_kafkas_tools_log_in(kube).await?;
    a_new_operator_restarts_nothing_and_a_deleted_secret_is_a_new_password(&demo).await?;
    no_secret_is_shown(kube).await?;

    secured.wait_for_progress(PARTITIONS).await?;
    acknowledged.extend(secured.finish().await?);
    let log = read_from_outside(kube).await?;
    History { acknowledged, log, ..History::default() }.check()
}

async fn a_missing_certificate_restarts_nothing(demo: &Demo) -> Result<()> {
    let before = demo.uids("pods").await?;
    demo.edit(json!({"tls": {"enabled": true, "secretName": "absent"}})).await?;
    let message = demo.wait_until_stalled("InvalidConfig").await?;
    ensure!(message.contains("Secret absent") && message.contains("does not exist"), "{message}");
    ensure!(demo.restarted_since(&before).await?.is_empty());
    Ok(())
}

async fn start_java_writer(kube: &Kube, secret: &str) -> Result<Writer> {
    let file = read_secret(kube, secret, "client.properties").await?;
    let mut producer = StockClient::Java.produce(&kube.bootstrap("demo"), "orders", "none")?;
    producer.args(file.lines().map(|line| line.replace("\\n", "\n")));
    let mut writer = Writer::start(producer, "secured", 100, 100)?;
    writer.wait_for_progress(PARTITIONS).await?;
    Ok(writer)
}

async fn client_of(kube: &Kube, secret: &str) -> Result<Client> {
    Ok(Client::new(&kube.bootstrap("demo")).with_config(login(kube, secret).await?))
}

async fn plaintext_and_anonymous_clients_are_refused(kube: &Kube) -> Result<()> {
    let good = login(kube, "demo-user-shop").await?;
    let with = |config| Client::new(&kube.bootstrap("demo")).with_config(config);
    ensure!(with(good.clone()).brokers().await?.len() == 3);
    ensure!(with(ClientConfig { tls: None, ..good.clone() }).brokers().await.is_err());
    ensure!(with(ClientConfig { sasl: None, ..good }).brokers().await.is_err());
    Ok(())
}

async fn a_user_may_do_only_what_it_is_granted(kube: &Kube) -> Result<()> {
    let admin = client_of(kube, "demo-admin").await?;
    for topic in ["stock-eu", "salaries"] {
        admin.create_topic(topic, 1, 3, &[]).await?;
    }
    admin.produce("stock-eu", 0, &["apples"]).await?;
    let shop = client_of(kube, "demo-user-shop").await?;
    ensure!(shop.read_all("stock-eu", 0).await?.len() == 1);
    let refused = [
        kafka_error(&shop.produce("stock-eu", 0, &["pears"]).await),
        kafka_error(&shop.partitions("salaries").await),
        kafka_error(&shop.delete_topic("orders").await),
    ];
    ensure!(refused == [Some(ResponseError::TopicAuthorizationFailed); 3], "{refused:?}");
    Ok(())
}

async fn a_certificate_logs_in_as_the_user_with_its_principal(
    kube: &Kube,
    clients_ca: &Authority,
) -> Result<()> {
    let brokers_ca = read_secret(kube, "demo-admin", "ca.crt").await?;
    let client_as = |name| {
        let tls = Some(clients_ca.issue(name)?.client_tls(&brokers_ca)?);
        let config = ClientConfig { tls, ..ClientConfig::default() };
        anyhow::Ok(Client::new(&kube.bootstrap("demo")).with_config(config))
    };
    let till = client_as("till-1.example.com")?;
    ensure!(till.read_all("stock-eu", 0).await?.len() == 1);
    let refused = [
        kafka_error(&till.produce("stock-eu", 0, &["pears"]).await),
        kafka_error(&client_as("till")?.partitions("stock-eu").await),
    ];
    ensure!(refused == [Some(ResponseError::TopicAuthorizationFailed); 2], "{refused:?}");
    ensure!(kube.get("secret/demo-user-till").await.is_err(), "it has a password too");
    Ok(())
}

async fn removing_a_user_ends_its_access(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    let guest = client_of(kube, "demo-user-guest").await?;
    guest.produce("salaries", 0, &["mine"]).await?;
    assert_eq!(quotas(kube).await?, ["consumer_byte_rate=5000", "producer_byte_rate=10485760"]);
    let shop = kube.get(CLUSTER).await?["spec"]["users"][0].take();
    demo.edit(json!({"users": [shop]})).await?;
    demo.wait_until_ready().await?;
    ensure!(kube.get("secret/demo-user-guest").await.is_err(), "its Secret is still there");
    wait_until_refused(&guest).await?;
    eventually("its quotas are gone", async || {
        ensure!(quotas(kube).await?.is_empty());
        Ok(())
    })
    .await
}

async fn quotas(kube: &Kube) -> Result<Vec<String>> {
    let mut admin = client_of(kube, "demo-admin").await?.connect().await?;
    let entries = admin.send(&DescribeClientQuotasRequest::default()).await?.entries;
    let values = entries.into_iter().flatten().flat_map(|entry| entry.values);
    let mut all = Vec::from_iter(values.map(|it| format!("{}={}", &*it.key, it.value)));
    all.sort();
    Ok(all)
}

async fn wait_until_refused(client: &Client) -> Result<()> {
    eventually("the password is refused", async || {
        let refusal = client.connect().await.err().context("it logs in")?;
        ensure!(matches!(refusal.downcast_ref(), Some(Error::Login { .. })), "{refusal:#}");
        Ok(())
    })
    .await
}

async fn the_plugin_and_kafkas_tools_log_in(kube: &Kube) -> Result<()> {
    let status: Value =
        plugin(kube, "status --cluster demo -o json", "").await?.success()?.parse()?;
    ensure!(items(&status["brokers"]).len() == 3, "{status}");

    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, read_secret(kube, "demo-admin", "client.properties").await?)?;
    let (servers, path) = (kube.bootstrap("demo"), file.path().to_string_lossy());
    let list = ["--bootstrap-server", &servers, "--command-config", &path, "--list"];
    let acls = kafka_tool("AclCommand", &list).await?;
    ensure!(acls.contains("User:shop") && !acls.contains("User:guest"), "{acls}");
    Ok(())
}

async fn a_new_operator_restarts_nothing_and_a_deleted_secret_is_a_new_password(
    demo: &Demo,
) -> Result<()> {
    let kube = &demo.kube;
    let (pods, old) = (demo.uids("pods").await?, client_of(kube, "demo-admin").await?);
    let mut connection = client_of(kube, "demo-user-shop").await?.connect().await?;
    no_secret_is_shown(kube).await?;
    let operator = "--selector=app.kubernetes.io/name=evenkeel-operator";
    kube.kubectl(&["delete", "pods", operator]).await?;
    kube.kubectl(&["delete", "secret/demo-admin"]).await?;
    eventually("the new password works", async || {
        client_of(kube, "demo-admin").await?.brokers().await
    })
    .await?;
    wait_until_refused(&old).await?;
    demo.edit(json!({"moves": {"maxPerBroker": 4}})).await?;
    demo.wait_until_ready().await?;
    let request = kafka_protocol::messages::MetadataRequest::default();
    connection.send(&request).await.context("another user's connection was closed")?;
    ensure!(demo.restarted_since(&pods).await?.is_empty());
    Ok(())
}

async fn no_secret_is_shown(kube: &Kube) -> Result<()> {
    let shown = [
        kube.kubectl(&["get", "ekc,pp,pods,configmaps,events", "--output=json"]).await?,
        kube.kubectl(&["logs", "--selector=app.kubernetes.io/name", "--tail=-1"]).await?,
    ]
    .concat();
    ensure!(shown.contains("--admin-password-file") && shown.contains("PodCreated"));
    for (secret, key) in [
        ("demo-admin", "password"),
        ("demo-user-shop", "password"),
        ("demo-cluster-secret", "secret"),
        ("demo-broker-certs", "tls.key"),
        ("demo-cluster-ca", "tls.key"),
    ] {
        let value = read_secret(kube, secret, key).await?;
        let line = value.lines().rfind(|line| !line.starts_with("-----") && line.len() > 30);
        ensure!(!shown.contains(line.context("it is short")?), "{key} of {secret} is shown");
    }
    Ok(())
}

/// librdkafka, in a group, dialling nothing but the nodes.
async fn read_from_outside(kube: &Kube) -> Result<Vec<Entry>> {
    let status = kube.get(CLUSTER).await?["status"].take();
    let bootstrap = text(&status["externalBootstrapServers"]);
    let config = login(kube, "demo-user-shop").await?;
    for (id, address) in Client::new(bootstrap).with_config(config).brokers().await? {
        let pod = kube.get(&format!("pod/demo-{id}")).await?;
        let service = kube.get(&format!("service/demo-{id}-external")).await?;
        let port = &service["spec"]["ports"][0]["nodePort"];
        ensure!(address == format!("{}:{port}", text(&pod["status"]["hostIP"])), "{address}");
    }
    let ca = tempfile::NamedTempFile::new()?;
    fs::write(&ca, text(&status["caCertificate"]))?;
    let password = read_secret(kube, "demo-user-shop", "password").await?;
    let mut reader = crate::demo::kcat()?;
    reader.args(["-b", bootstrap, "-e", "-f", "%p %o %s\\n", "-Xauto.offset.reset=earliest"]);
    reader.args(["-Xsecurity.protocol=sasl_ssl", "-Xsasl.mechanism=SCRAM-SHA-256"]);
    reader.args(["-Xsasl.username=shop", &format!("-Xsasl.password={password}")]);
    reader.arg(format!("-Xssl.ca.location={}", ca.path().display()));
    reader.args(["-G", "shop-audit", "orders"]);
    Entry::parse_all(&evenkeel_e2e::run(reader).await?)
}

#[tokio::test]
async fn the_example_starts_secured_and_a_user_left_out_on_reapplying_is_removed() -> Result<()> {
    let kube = &Kube::new("secure").await?;
    kube.install_operator(&[]).await?;
    let example = fs::read_to_string(repo_path("examples/secure.yaml"))?;
    let example = example.replace("brokers: 3", "brokers: 1");
    let from_outside = async |secret| {
        kube.wait_for_condition("ekc/secure", "Ready").await?;
        let status = kube.get("ekc/secure").await?["status"].take();
        let client = Client::new(text(&status["externalBootstrapServers"]));
        let client = client.with_config(login(kube, secret).await?);
        // The node's proxy learns of a ready pod a moment after the operator does.
        eventually("the node port answers", async || client.brokers().await).await?;
        anyhow::Ok(client)
    };
    kube.apply(&example).await?;
    let shop = from_outside("secure-user-shop").await?;
    shop.create_topic("orders", 1, 1, &[]).await?;
    shop.produce("orders", 0, &["kept"]).await?;
    let events = kube.kubectl(&["get", "events", "--field-selector=reason=PodDeleted"]).await?;
    ensure!(events.is_empty(), "a new cluster was restarted: {events}");

    let old = login(kube, "secure-user-shop").await?;
    kube.kubectl(&["delete", "ekc/secure"]).await?;
    kube.apply(&example.replace("name: shop", "name: till")).await?;
    ensure!(from_outside("secure-user-till").await?.read_all("orders", 0).await?.len() == 1);
    wait_until_refused(&Client::new(&kube.bootstrap("secure")).with_config(old)).await?;
    kube.kubectl(&["wait", "--for=delete", "secret/secure-user-shop", "--timeout=60s"])
        .await
        .map(drop)
}
