//! Logging in with an OpenID Connect issuer's tokens.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{check, fetch_from, text};
use evenkeel_e2e::{Authority, Client, Cluster, MockIssuer, eventually};
use evenkeel_metadata::access::{Operation, Permission, Resource};
use evenkeel_protocol::client::{ClientConfig, Connection};
use evenkeel_protocol::sasl::bearer_message;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{
    FetchRequest, MetadataRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::logins::expect_closing;
use super::{acl, create_acls};

const HOUR: Duration = Duration::from_secs(3600);
const UNSIGNED: &str = "none of the issuer's keys has signed";

async fn broker_with(issuer: &MockIssuer, flags: &[&str]) -> Result<Cluster> {
    let mut cluster = Cluster::evenkeel(1).tls().logins().flags(flags).prepare().await?;
    cluster.broker_mut(0).flags.extend(issuer.flags());
    cluster.broker_mut(0).variables.insert("RUST_LOG".into(), "debug".into());
    cluster.start_all().await?;
    Ok(cluster)
}

/// Returns how long the broker says that the session lasts.
async fn present(connection: &mut Connection, token: &str) -> Result<Duration> {
    let handshake = SaslHandshakeRequest::default().with_mechanism(text("OAUTHBEARER"));
    check(connection.send(&handshake).await?.error_code, None)?;
    let message = bearer_message(token, &[("traceId".into(), "7".into())]);
    let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
    let answer = connection.send(&request).await?;
    check(answer.error_code, answer.error_message.as_ref())?;
    Ok(Duration::from_millis(answer.session_lifetime_ms.try_into()?))
}

async fn log_in(cluster: &Cluster, token: &str) -> Result<Connection> {
    let mut connection = cluster.stranger().connect().await?;
    present(&mut connection, token).await?;
    connection.send(&MetadataRequest::default()).await?;
    Ok(connection)
}

async fn expect_refusal(cluster: &Cluster, token: &str, cause: &str) -> Result<()> {
    let mut connection = cluster.stranger().connect().await?;
    let refusal = present(&mut connection, token).await.err().context(format!("no {cause:?}"))?;
    ensure!(refusal.to_string().contains(cause), "{refusal:#} does not say {cause:?}");
    expect_closing(&mut connection).await?;
    cluster.wait_for_log(0, cause).await
}

#[tokio::test]
async fn a_token_is_a_login_only_while_all_of_it_holds() -> Result<()> {
    let issuer = MockIssuer::start(None).await?;
    let cluster = broker_with(&issuer, &[]).await?;
    wrong_tokens_are_refused_with_their_cause(&cluster, &issuer).await?;
    a_session_ends_with_its_token_unless_its_user_logs_in_again(&cluster, &issuer).await?;
    ensure!(issuer.token("ann")?.split('.').take(2).all(MockIssuer::has_token));
    ensure!(!MockIssuer::has_token(&cluster.broker(0).log()), "a token is in the log");
    Ok(())
}

async fn wrong_tokens_are_refused_with_their_cause(
    cluster: &Cluster,
    issuer: &MockIssuer,
) -> Result<()> {
    let good = issuer.claims("ann", HOUR)?;
    for algorithm in "RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES384 EdDSA".split(' ') {
        log_in(cluster, &issuer.sign(algorithm, &good)?).await.context(algorithm)?;
    }
    for algorithm in ["none", "HS256"] {
        expect_refusal(cluster, &issuer.sign(algorithm, &good)?, "the token's algorithm").await?;
    }
    let with = |claim: &str, value: Value| {
        let mut claims = good.clone();
        claims[claim] = value;
        issuer.sign("RS256", &claims)
    };
    log_in(cluster, &with("aud", json!(["account", MockIssuer::AUDIENCE]))?).await?;
    for (claim, value, cause) in [
        ("iss", json!(format!("{}2", issuer.url())), "from another issuer"),
        ("aud", json!("billing"), "for another audience"),
        ("exp", good["iat"].clone(), "has expired"),
        ("exp", Value::Null, "has no expiry"),
        ("nbf", good["exp"].clone(), "not valid yet"),
        ("sub", Value::Null, "lacks the claim"),
        ("sub", json!("ann\nWARN"), "one line"),
        ("sub", json!("admin"), "only with their passwords"),
        ("sub", json!("evenkeel-cluster"), "only with their passwords"),
    ] {
        expect_refusal(cluster, &with(claim, value)?, cause).await?;
    }
    let (anns, bobs) = (issuer.token("ann")?, issuer.token("bob")?);
    let ((bobs_claims, _), (_, anns_signature)) =
        bobs.rsplit_once('.').zip(anns.rsplit_once('.')).context("they are signed")?;
    expect_refusal(cluster, &format!("{bobs_claims}.{anns_signature}"), UNSIGNED).await?;
    expect_refusal(cluster, "an-opaque-token", "no signed JWT").await?;

    let config = ClientConfig { sasl: None, ..cluster.client_config() };
    let mut inside =
        Client::new(&cluster.broker(0).internal_address()).with_config(config).connect().await?;
    ensure!(present(&mut inside, &anns).await.is_err(), "the internal listener takes tokens");
    Ok(())
}

async fn a_session_ends_with_its_token_unless_its_user_logs_in_again(
    cluster: &Cluster,
    issuer: &MockIssuer,
) -> Result<()> {
    const SHORT: Duration = Duration::from_secs(2);
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    let read = acl("ann", Permission::Allow, (Operation::Read, Resource::Topic("orders")));
    create_acls(&cluster.client(), vec![read]).await?;
    let brief_session = async || {
        let mut connection = cluster.stranger().connect().await?;
        let token = issuer.sign("ES256", &issuer.claims("ann", SHORT)?)?;
        let lifetime = present(&mut connection, &token).await?;
        ensure!(!lifetime.is_zero() && lifetime < 2 * SHORT, "it lasts {lifetime:?}");
        anyhow::Ok((connection, Instant::now() + lifetime))
    };
    let (mut renewed, _) = brief_session().await?;
    ensure!(present(&mut renewed, &issuer.token("ann")?).await? > HOUR / 2);
    let (mut usurped, _) = brief_session().await?;
    let refusal = present(&mut usurped, &issuer.token("bob")?).await.err().context("it is bob")?;
    ensure!(refusal.to_string().contains("another user's"), "{refusal:#}");
    expect_closing(&mut usurped).await?;
    cluster.wait_for_log(0, "another user's").await?;

    let ((mut idle, _), (mut busy, end)) = (brief_session().await?, brief_session().await?);
    let (mut parked, _) = brief_session().await?;
    let outlast_the_token = async {
        let wanted = vec![FetchPartition::default().with_partition_max_bytes(1 << 20)];
        let topic = FetchTopic::default().with_topic(text("orders").into()).with_partitions(wanted);
        let fetch = FetchRequest::default()
            .with_min_bytes(1)
            .with_max_wait_ms(9000)
            .with_topics(vec![topic]);
        parked.send_at(12, &fetch).await.context("a request that came in time")?;
        present(&mut parked, &issuer.token("ann")?).await.context("a login behind it")
    };
    let expire = async {
        sleep_until(end).await;
        ensure!(
            busy.send(&MetadataRequest::default()).await.is_err(),
            "an expired token is served"
        );
        expect_closing(&mut idle).await
    };
    tokio::try_join!(outlast_the_token, expire)?;
    fetch_from(&mut renewed, "orders", 0, 0).await.map(drop)
}

#[tokio::test]
async fn keys_change_with_no_restart_and_outlast_the_issuer() -> Result<()> {
    let issuer = MockIssuer::start(Some(&Authority::new()?)).await?;
    let authorities = tempfile::NamedTempFile::new()?;
    std::fs::write(&authorities, Authority::new()?.pem())?;
    let ca_flag = format!("--oidc-ca={}", authorities.path().display());
    let mut cluster = broker_with(&issuer, &[&ca_flag, "--oidc-user-claim=email"]).await?;
    let token = || {
        let mut claims = issuer.claims("admin", HOUR)?;
        claims["email"] = "ann@example.com".into();
        issuer.sign("RS256", &claims)
    };
    let first = token()?;
    expect_refusal(&cluster, &first, "can't get the issuer's keys").await?;
    cluster.wait_for_log(0, "none of the CAs has signed").await?;
    std::fs::copy(issuer.ca_file(), &authorities)?;
    eventually("the right CA is read", async || log_in(&cluster, &first).await).await?;

    issuer.add_keys().await?;
    let second = token()?;
    let mut open = log_in(&cluster, &second).await.context("the first login by a new key")?;
    log_in(&cluster, &first).await?;
    issuer.add_keys().await?;
    issuer.withdraw_old_keys();
    let third = token()?;
    log_in(&cluster, &third).await?;

    let (began, fetches) = (Instant::now(), issuer.key_fetches());
    futures::future::try_join_all((0..20).map(|_| expect_refusal(&cluster, &first, UNSIGNED)))
        .await?;
    let fetches = issuer.key_fetches() - fetches;
    ensure!(fetches as u64 <= began.elapsed().as_secs() + 2, "strangers caused {fetches} fetches");
    open.send(&MetadataRequest::default()).await.context("a session outlasts its key")?;

    issuer.set_down(true);
    expect_refusal(&cluster, &first, UNSIGNED).await?;
    cluster.wait_for_log(0, "answers 503").await?;
    log_in(&cluster, &third).await?;
    cluster.restart(0).await?;
    log_in(&cluster, &third).await.context("after a restart")?;

    issuer.set_down(false);
    issuer.withdraw_all_keys();
    expect_refusal(&cluster, &first, "can't get the issuer's keys").await?;
    expect_refusal(&cluster, &third, "can't get the issuer's keys").await?;
    issuer.add_keys().await?;
    log_in(&cluster, &token()?).await?;

    // The stored keys are not those of another issuer.
    let other = format!("{}2", issuer.url());
    cluster.broker_mut(0).flags =
        vec![format!("--oidc-issuer={other}"), "--oidc-audience=kafka".into()];
    cluster.restart(0).await?;
    let mut claims = issuer.claims("ann", HOUR)?;
    claims["iss"] = other.into();
    expect_refusal(&cluster, &issuer.sign("RS256", &claims)?, "can't get the issuer's keys").await
}
