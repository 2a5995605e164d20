//! TLS on the listeners and between brokers, and certificates that are renewed or wrong.

use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::client::fetch_from;
use evenkeel_e2e::{Authority, BrokerId, Client, Cluster, PATIENCE, eventually, values};
use evenkeel_protocol::client::{ClientConfig, Login};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::scram::Algorithm;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

const HOST: &str = "127.0.0.1";

fn trusting(authority: &Authority) -> Result<ClientConfig> {
    Ok(ClientConfig { tls: Some(authority.client_tls()?), ..ClientConfig::default() })
}

async fn refusal(address: &str, config: ClientConfig) -> String {
    let outcome = Client::new(address).with_config(config).brokers().await;
    format!("{:#}", outcome.expect_err("the client is refused"))
}

/// A broker looks at its files only when it needs them, as for a scrape.
async fn wait_for_log(cluster: &Cluster, id: BrokerId, text: &str) -> Result<()> {
    eventually(&format!("broker {id} logs {text:?}"), async || {
        cluster.broker(id).http_get("/metrics").await?;
        ensure!(cluster.broker(id).log().contains(text), "it has not");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn records_are_replicated_and_served_over_tls_alone() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).tls().secret("hush").start().await?;
    // Two of these go through the controller of another broker.
    for id in cluster.ids() {
        let client =
            Client::new(&cluster.broker(id).address()).with_config(cluster.client_config());
        client.create_topic_on(&format!("topic-{id}"), &[&[0, 1, 2]], &[]).await?;
    }
    let client = cluster.client();
    // Without TLS, batches of this size go out by sendfile.
    let written: Vec<_> = (0..6).map(|number| format!("{number}-").repeat(200_000)).collect();
    for value in &written {
        client.produce("topic-0", 0, &[value]).await?;
    }

    let broker = cluster.broker(1);
    for address in [broker.address(), broker.internal_address()] {
        let plaintext = refusal(&address, ClientConfig::default()).await;
        assert!(plaintext.contains("speaks TLS"), "{plaintext}");
        let distrustful = refusal(&address, trusting(&Authority::new()?)?).await;
        assert!(distrustful.contains("none of the CAs has signed"), "{distrustful}");
    }
    wait_for_log(&cluster, 1, "the client spoke plaintext, and TLS is required").await?;
    let mechanism = Mechanism::Scram(Algorithm::Sha256);
    let login = Login::with_password(mechanism, "evenkeel-cluster", "hush");
    let operator = ClientConfig { sasl: Some(login), ..cluster.client_config() };
    let listed = Client::new(&broker.internal_address()).with_config(operator).brokers().await?;
    assert_eq!(listed[&1], broker.internal_address());

    cluster.kill(0)?;
    assert!(values(&client.read_all("topic-0", 0).await?) == written);
    Ok(())
}

#[tokio::test]
async fn certificates_and_their_authority_are_replaced_with_no_restart() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).tls().start().await?;
    let (old_client, new) = (cluster.client(), Authority::new()?);
    old_client.create_topic_on("orders", &[&[0, 1, 2]], &[]).await?;
    let mut lasting = old_client.leader_connection("orders", 0).await?;

    let dir = cluster.broker(0).tls_dir();
    let (good, other) = (new.issue(HOST)?, new.issue(HOST)?);
    let (misnamed, expired) = (new.issue("elsewhere")?, new.issue_until(HOST, 2001)?);
    let garbage = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (certificate, key, cause) in [
        (&good.certificate[..200], &good.key, "cut short"),
        (garbage, &good.key, "the certificate is damaged"),
        (&good.certificate, &other.key, "doesn't belong to the certificate"),
        (&misnamed.certificate, &misnamed.key, "does not cover 127.0.0.1"),
        (&expired.certificate, &expired.key, "the certificate has expired"),
    ] {
        fs::write(dir.join("tls.crt"), certificate)?;
        fs::write(dir.join("tls.key"), key)?;
        wait_for_log(&cluster, 0, cause).await?;
        old_client.produce("orders", 0, &[cause]).await?;
    }

    for id in cluster.ids() {
        let dir = cluster.broker(id).tls_dir();
        fs::write(dir.join("ca.crt"), [cluster.authority().pem(), new.pem()].concat())?;
        new.issue_until(HOST, 3000)?.write_to(&dir)?;
    }
    for id in cluster.ids() {
        eventually("the new certificate is in use", async || {
            let (_, metrics) = cluster.broker(id).http_get("/metrics").await?;
            let expiry = "evenkeel_tls_certificate_expiry_timestamp_seconds 32503680000\n";
            ensure!(metrics.contains(expiry), "broker {id} has another");
            Ok(())
        })
        .await?;
        let stale = refusal(&cluster.broker(id).address(), cluster.client_config()).await;
        assert!(stale.contains("none of the CAs has signed"), "{stale}");
    }
    fetch_from(&mut lasting, "orders", 0, 0).await?;

    // The survivors must dial each other anew, and then the broker that returns.
    let client = cluster.client().with_config(trusting(&new)?);
    cluster.kill(0)?;
    eventually("writes resume", async || client.produce("orders", 0, &["after"]).await).await?;
    cluster.spawn(0)?;
    client.wait_until_in_sync("orders").await?;
    Ok(())
}

#[tokio::test]
async fn a_broker_of_another_authority_stays_out_and_both_sides_say_why() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).tls().start().await?;
    let (id, other) = (cluster.prepare_broker()?, Authority::new()?);
    let dir = cluster.broker(id).tls_dir();
    other.issue(HOST)?.write_to(&dir)?;
    fs::write(dir.join("ca.crt"), other.pem())?;
    cluster.spawn(id)?;
    wait_for_log(&cluster, id, "TLS failed: none of the CAs has signed").await?;
    wait_for_log(&cluster, 0, "refused a broker: TLS failed: the other side doesn't trust").await?;
    let client = Client::new(&cluster.broker(0).address()).with_config(cluster.client_config());
    assert_eq!(client.brokers().await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_certificate_that_cannot_work_stops_the_broker_with_its_cause() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).tls().logins().prepare().await?;
    let (dir, authority) = (cluster.broker(0).tls_dir(), cluster.authority());
    let good = authority.issue(HOST)?;
    let cases = [
        (authority.issue("elsewhere")?, None, "does not cover 127.0.0.1"),
        (authority.issue_until(HOST, 2001)?, None, "the certificate has expired"),
        (Authority::new()?.issue(HOST)?, None, "none of the CAs has signed"),
        (good.clone(), Some(("tls.key", authority.issue(HOST)?.key)), "doesn't belong"),
        (good.clone(), Some(("tls.key", good.certificate.clone())), "found no PEM private key"),
        (good.clone(), Some(("ca.crt", String::new())), "cannot use --tls-ca"),
    ];
    for (certified, spoiled, cause) in cases {
        certified.write_to(&dir)?;
        fs::copy(cluster.ca_file(), dir.join("ca.crt"))?;
        if let Some((name, text)) = spoiled {
            fs::write(dir.join(name), text)?;
        }
        cluster.spawn(0)?;
        assert_eq!(cluster.wait_for_exit(0).await?.code(), Some(2), "{cause}");
        let log = cluster.broker(0).log();
        assert!(log.lines().last().is_some_and(|line| line.contains(cause)), "{cause}: {log}");
    }
    fs::copy(cluster.ca_file(), dir.join("ca.crt"))?;
    let clients = dir.join("clients.crt");
    fs::write(&clients, "")?;
    cluster.broker_mut(0).flags.push(format!("--tls-client-ca={}", clients.display()));
    cluster.spawn(0)?;
    assert_eq!(cluster.wait_for_exit(0).await?.code(), Some(2));
    let log = cluster.broker(0).log();
    let said = format!("cannot use --tls-client-ca: {}: ", clients.display());
    assert!(log.lines().last().is_some_and(|line| line.contains(&said)), "{log}");
    assert!(!cluster.broker(0).data_dir.exists());
    Ok(())
}

#[tokio::test]
async fn a_handshake_that_stalls_is_cut_off_and_delays_nobody() -> Result<()> {
    let cluster = Cluster::evenkeel(1).tls().set("connections.max.idle.ms", 3000).start().await?;
    let mut stalled = Vec::new();
    for address in [cluster.broker(0).address(), cluster.broker(0).internal_address()] {
        let mut socket = TcpStream::connect(address).await?;
        socket.write_all(b"\x16\x03\x01\x01").await?;
        stalled.push(socket);
    }
    stalled.push(TcpStream::connect(cluster.broker(0).address()).await?);
    cluster.client().brokers().await?;
    for mut socket in stalled {
        assert_eq!(timeout(PATIENCE, socket.read(&mut [0])).await??, 0);
    }
    Ok(())
}
