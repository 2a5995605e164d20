//! Logging in, and being put out.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evenkeel_e2e::client::{check, text};
use evenkeel_e2e::{ADMIN_PASSWORD, Client, Cluster, PATIENCE, eventually, kafka_error};
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_protocol::client::{ClientConfig, Connection, Error, Login};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::scram::{self, Algorithm};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

use super::rows::fetch;
use super::{PASSWORD, credential, remove_user, set_passwords, user};

const SCRAM: Mechanism = Mechanism::Scram(Algorithm::Sha256);
const READ: [super::Grant; 1] = [(Operation::Read, Resource::Topic("orders"))];

async fn log_in(
    cluster: &Cluster,
    how: Mechanism,
    user: &str,
    password: &str,
) -> Result<(), Error> {
    let sasl = Some(Login::with_password(how, user, password));
    let config = ClientConfig { sasl, ..cluster.client_config() };
    Connection::connect(&cluster.broker(0).address(), &config).await.map(drop)
}

async fn choose_scram(cluster: &Cluster, version: i16) -> Result<Connection> {
    let mut connection = Client::new(&cluster.broker(0).address()).connect().await?;
    let handshake = SaslHandshakeRequest::default().with_mechanism(text(SCRAM.name()));
    check(connection.send_at(version, &handshake).await?.error_code, None)?;
    Ok(connection)
}

/// Waits for the broker to hang up.
pub(super) async fn expect_closing(connection: &mut Connection) -> Result<()> {
    connection.set_timeout(PATIENCE);
    let next = connection.receive_raw().await;
    ensure!(matches!(next, Err(Error::Disconnected { .. })), "{next:?}");
    Ok(())
}

#[tokio::test]
async fn each_mechanism_takes_only_the_right_password_and_no_secret_is_logged() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).tls().logins().prepare().await?;
    cluster.broker_mut(0).tls_mode = Some("accept");
    cluster.broker_mut(0).wrapper = vec!["env".into(), "RUST_LOG=debug".into()];
    cluster.start_all().await?;
    user(&cluster, "ann", &[]).await?;
    let mut refusals = BTreeSet::new();
    for &mechanism in Mechanism::PASSWORDS {
        log_in(&cluster, mechanism, "admin", ADMIN_PASSWORD).await?;
        let has_credential = mechanism != Mechanism::Scram(Algorithm::Sha512);
        assert_eq!(log_in(&cluster, mechanism, "ann", PASSWORD).await.is_ok(), has_credential);
        for (user, password) in [("ann", ADMIN_PASSWORD), ("admin", PASSWORD), (PASSWORD, "ann")] {
            let refusal = log_in(&cluster, mechanism, user, password).await.err();
            refusals.insert(refusal.context("a wrong password was taken")?.to_string());
        }
    }
    ensure!(refusals.len() == 1, "unknown users and wrong passwords differ: {refusals:?}");

    cluster.broker_mut(0).tls_mode = None;
    log_in(&cluster, SCRAM, "ann", PASSWORD).await?;
    let in_the_clear =
        log_in(&cluster, Mechanism::Plain, "ann", PASSWORD).await.err().context("it was taken")?;
    assert!(in_the_clear.to_string().contains("not PLAIN"), "{in_the_clear}");

    let broker = cluster.broker(0);
    let command_line = fs::read(format!("/proc/{}/cmdline", broker.pid().context("it runs")?))?;
    let shown = broker.log() + &String::from_utf8_lossy(&command_line);
    assert!(shown.contains(r#"the login of user "ann" failed"#), "{shown}");
    assert!(!shown.contains(PASSWORD) && !shown.contains(ADMIN_PASSWORD));
    Ok(())
}

#[tokio::test]
async fn an_unknown_user_is_challenged_like_a_real_one_by_every_broker() -> Result<()> {
    let cluster = Cluster::evenkeel(2).logins().start().await?;
    user(&cluster, "ann", &[]).await?;
    let challenge = async |id, user: &str| {
        let mut connection = Client::new(&cluster.broker(id).address()).connect().await?;
        connection
            .send(&SaslHandshakeRequest::default().with_mechanism(text(SCRAM.name())))
            .await?;
        let first = format!("n,,n={user},r=nonce");
        let request = SaslAuthenticateRequest::default().with_auth_bytes(first.into());
        let answer = String::from_utf8(connection.send(&request).await?.auth_bytes.to_vec())?;
        let (salt, iterations) = answer
            .split_once(",s=")
            .and_then(|(_, it)| it.split_once(",i="))
            .context("a challenge")?;
        anyhow::Ok((BASE64_STANDARD.decode(salt)?, iterations.to_owned()))
    };
    let (real, decoy) = (challenge(0, "ann").await?, challenge(0, "bob").await?);
    assert_eq!((decoy.0.len(), &decoy.1), (real.0.len(), &real.1));
    assert!(decoy.0.iter().all(u8::is_ascii_alphanumeric) && decoy != real);
    assert_eq!(challenge(1, "bob").await?, decoy);
    assert_ne!(challenge(1, "eve").await?, decoy);
    Ok(())
}

#[tokio::test]
async fn removing_a_user_or_changing_a_password_closes_its_connections() -> Result<()> {
    let cluster = Cluster::evenkeel(2).logins().start().await?;
    let admin = cluster.client();
    admin.create_topic_on("orders", &[&[1]], &[]).await?;
    let (ann, bob) = (user(&cluster, "ann", &READ).await?, user(&cluster, "bob", &READ).await?);
    let (mut parked, mut idle) = (ann.connect_to(1).await?, bob.connect_to(0).await?);
    let waiting = fetch("orders", 0).with_min_bytes(1).with_max_wait_ms(i32::MAX);
    let frame = evenkeel_protocol::encode_request(1, "ann", 12, &waiting)?;
    parked.send_raw(&frame).await?;

    remove_user(&admin, "ann").await?;
    expect_closing(&mut parked).await?;
    // Neither another user's end nor the same password again disturbs it.
    set_passwords(&admin, vec![credential("bob", PASSWORD)]).await?;
    idle.send(&MetadataRequest::default()).await?;
    set_passwords(&admin, vec![credential("bob", "other")]).await?;
    expect_closing(&mut idle).await?;
    assert!(log_in(&cluster, SCRAM, "bob", PASSWORD).await.is_err());
    log_in(&cluster, SCRAM, "bob", "other").await?;

    // A login that began before the removal.
    let mut late = choose_scram(&cluster, 1).await?;
    let token = |bytes: Vec<u8>| SaslAuthenticateRequest::default().with_auth_bytes(bytes.into());
    let (client, first) = scram::Client::start(Algorithm::Sha256, "bob", &"other".into());
    let (_, proof) = client.answer(&late.send(&token(first)).await?.auth_bytes)?;
    let there = Client::new(late.address()).with_config(cluster.client_config());
    remove_user(&there, "bob").await?;
    let _ = late.send(&token(proof)).await;
    assert!(late.send(&MetadataRequest::default()).await.is_err());

    let mut old = admin.connect_to(0).await?;
    fs::write(cluster.broker(0).admin_password_file(), "renewed\n")?;
    expect_closing(&mut old).await?;
    assert!(log_in(&cluster, SCRAM, "admin", ADMIN_PASSWORD).await.is_err());
    Ok(log_in(&cluster, SCRAM, "admin", "renewed").await?)
}

#[tokio::test]
async fn a_stranger_gets_little_room_and_little_time() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).logins().start().await?;
    let mut greedy = cluster.stranger().connect().await?;
    greedy.send_raw(&(65 * 1024_u32).to_be_bytes()).await?;
    // Well before the time for a login is up.
    greedy.set_timeout(std::time::Duration::from_secs(20));
    assert!(matches!(greedy.receive_raw().await, Err(Error::Disconnected { .. })));
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    cluster.client().produce("orders", 0, &[vec![0; 600_000]]).await?;

    cluster.broker_mut(0).settings.insert("connections.max.idle.ms".into(), "2000".into());
    cluster.restart(0).await?;
    let mut chatty = cluster.stranger().connect().await?;
    eventually("it is put out although it is never idle", async || {
        let answer = chatty.send_at(0, &ApiVersionsRequest::default()).await;
        ensure!(answer.is_err(), "it is still served");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn old_clients_log_in_with_bare_tokens() -> Result<()> {
    let cluster = Cluster::evenkeel(1).logins().start().await?;
    for (password, is_right) in [(ADMIN_PASSWORD, true), ("wrong", false)] {
        let mut connection = choose_scram(&cluster, 0).await?;
        let mut exchange = async |token: Vec<u8>| {
            connection
                .send_raw(&[&(token.len() as u32).to_be_bytes()[..], &token].concat())
                .await?;
            connection.receive_raw().await
        };
        let (client, first) = scram::Client::start(Algorithm::Sha256, "admin", &password.into());
        let (_, proof) = client.answer(&exchange(first).await?)?;
        assert_eq!(exchange(proof).await.is_ok(), is_right);
        assert_eq!(connection.send(&MetadataRequest::default()).await.is_ok(), is_right);
    }
    Ok(())
}

#[tokio::test]
async fn each_listener_keeps_to_its_own_users() -> Result<()> {
    let cluster = Cluster::evenkeel(1).secret("hush").logins().start().await?;
    user(&cluster, "ann", &[(Operation::All, Resource::Cluster)]).await?;
    let inside = Client::new(&cluster.broker(0).internal_address());
    let inside_as = |user, password| inside.clone().with_config(cluster.config_for(user, password));
    inside_as("evenkeel-cluster", "hush").create_topic("orders", 1, 1, &[]).await?;
    for client in [inside.clone(), inside_as("ann", PASSWORD), inside_as("admin", ADMIN_PASSWORD)] {
        assert!(client.brokers().await.is_err());
    }
    assert!(log_in(&cluster, SCRAM, "evenkeel-cluster", "hush").await.is_err());
    for name in ["admin", "evenkeel-cluster"] {
        let set = set_passwords(&cluster.client(), vec![credential(name, "mine")]).await;
        assert_eq!(kafka_error(&set), Some(ResponseError::UnacceptableCredential));
    }
    Ok(())
}

#[tokio::test]
async fn while_logins_are_optional_only_those_who_log_in_are_checked() -> Result<()> {
    let mut cluster = Cluster::evenkeel(1).secret("hush").start().await?;
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    set_passwords(&cluster.client(), vec![credential("ann", PASSWORD)]).await?;
    cluster.broker_mut(0).login_mode = Some("optional");
    cluster.restart(0).await?;
    cluster.client().wait_until_in_sync("orders").await?;

    cluster.stranger().produce("orders", 0, &[vec![0; 600_000]]).await?;
    assert!(cluster.broker(0).log().contains("a client has not logged in"));
    let denied = cluster.client_as("ann", PASSWORD).produce("orders", 0, &["x"]).await;
    assert_eq!(kafka_error(&denied), Some(ResponseError::TopicAuthorizationFailed));
    assert!(log_in(&cluster, SCRAM, "ann", "wrong").await.is_err());
    let mut halfway = choose_scram(&cluster, 1).await?;
    assert!(halfway.send(&MetadataRequest::default()).await.is_err());
    Ok(())
}
