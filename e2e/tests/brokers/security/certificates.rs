//! Logging in with a client certificate.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Authority, Certified, Client, Cluster, eventually, kafka_error};
use evenkeel_metadata::access::{Operation, Permission, Resource};
use evenkeel_protocol::client::ClientConfig;
use kafka_protocol::ResponseError::TopicAuthorizationFailed;
use kafka_protocol::messages::MetadataRequest;
use tokio::time::{Instant, sleep_until};

use super::{PASSWORD, acl, create_acls, user};

fn config_with(cluster: &Cluster, own: &Certified) -> Result<ClientConfig> {
    Ok(ClientConfig { tls: Some(own.client_tls(cluster.authority().pem())?), ..Default::default() })
}

fn client_with(cluster: &Cluster, own: &Certified) -> Result<Client> {
    Ok(cluster.client().with_config(config_with(cluster, own)?))
}

async fn expect_refusal(cluster: &Cluster, own: &Certified, cause: &str) -> Result<()> {
    ensure!(client_with(cluster, own)?.brokers().await.is_err(), "it is served despite {cause:?}");
    cluster.wait_for_log(0, cause).await
}

#[tokio::test]
async fn a_certificate_is_a_login_while_it_and_its_authority_last() -> Result<()> {
    let (first, second) = (Authority::new()?, Authority::new()?);
    let mut cluster = Cluster::evenkeel(1).tls().logins().prepare().await?;
    let authorities = cluster.trust_clients_of(&first)?;
    cluster.start_all().await?;
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    let write = acl("ann", Permission::Allow, (Operation::Write, Resource::Topic("orders")));
    create_acls(&cluster.client(), vec![write]).await?;
    user(&cluster, "bob", &[]).await?;

    const SHORT: Duration = Duration::from_secs(4);
    let mut brief = client_with(&cluster, &first.issue_for("eve", SHORT)?)?.connect().await?;
    let end = Instant::now() + SHORT;
    brief.send(&MetadataRequest::default()).await?;

    let anns = first.issue("ann")?;
    let ann = client_with(&cluster, &anns)?;
    ann.produce("orders", 0, &[vec![0; 600_000]]).await?;
    let denied = client_with(&cluster, &first.issue("bob")?)?.produce("orders", 0, &["his"]).await;
    assert_eq!(kafka_error(&denied), Some(TopicAuthorizationFailed));
    // A login by SASL takes the certificate's place.
    let sasl = cluster.config_for("bob", PASSWORD).sasl;
    let both = cluster.client().with_config(ClientConfig { sasl, ..config_with(&cluster, &anns)? });
    assert_eq!(
        kafka_error(&both.produce("orders", 0, &["x"]).await),
        Some(TopicAuthorizationFailed)
    );

    ensure!(cluster.stranger().brokers().await.is_err(), "no certificate is a login");
    for name in ["admin", "evenkeel-cluster"] {
        let own = first.issue(name)?;
        expect_refusal(&cluster, &own, "only with their passwords").await?;
        let inside = Client::new(&cluster.broker(0).internal_address());
        ensure!(inside.with_config(config_with(&cluster, &own)?).brokers().await.is_err());
    }
    expect_refusal(&cluster, &first.issue_until("ann", 2020)?, "the certificate has expired")
        .await?;
    // The brokers' own authority is not the clients'.
    let wrong_ca = "none of the CAs has signed";
    expect_refusal(&cluster, &cluster.authority().issue("ann")?, wrong_ca).await?;

    let renewed = client_with(&cluster, &second.issue("ann")?)?;
    let mut open = ann.connect().await?;
    fs::write(&authorities, [first.pem(), second.pem()].concat())?;
    eventually("the new CA counts", async || renewed.produce("orders", 0, &["new"]).await).await?;
    ann.brokers().await?;
    fs::write(&authorities, "half a file")?;
    eventually("the damage is seen", async || {
        renewed.brokers().await?;
        ensure!(cluster.broker(0).log().contains("keeping the previous TLS files"));
        Ok(())
    })
    .await?;
    renewed.brokers().await?;
    fs::write(&authorities, second.pem())?;
    // This client resumes its TLS session where it can.
    eventually("the old CA is refused", async || ann.brokers().await.err().context("it is served"))
        .await?;
    renewed.brokers().await?;
    open.send(&MetadataRequest::default()).await.context("a session outlasts its CA")?;

    sleep_until(end).await;
    ensure!(brief.send(&MetadataRequest::default()).await.is_err(), "it outlasts its certificate");
    Ok(())
}
