//! OAUTHBEARER, with Apache Kafka checking the tokens by the issuer's keys.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evenkeel_admin::{Admin, Surroundings, read_client_properties};
use evenkeel_e2e::{Authority, MockIssuer, eventually};
use evenkeel_protocol::client::{ClientConfig, Connection, Login, TokenError};
use tokio::time::{Instant, advance, pause, resume, sleep_until};

use super::{Kafka, Listener, TRUST_PEM};

const PACKAGE: &str = "org.apache.kafka.common.security.oauthbearer";
const ENDPOINT: &str = "sasl.oauthbearer.token.endpoint.url";
const SECRET: &str = MockIssuer::CLIENT_SECRET;

pub fn broker_settings(issuer: &MockIssuer) -> Vec<(String, String)> {
    let settings = [
        ("sasl.enabled.mechanisms", "OAUTHBEARER".into()),
        ("oauthbearer.sasl.jaas.config", format!("{PACKAGE}.OAuthBearerLoginModule required;")),
        (
            "oauthbearer.sasl.server.callback.handler.class",
            format!("{PACKAGE}.OAuthBearerValidatorCallbackHandler"),
        ),
        // So that a session ends with its token.
        ("oauthbearer.connections.max.reauth.ms", "7200000".into()),
        ("sasl.oauthbearer.jwks.endpoint.url", issuer.keys_url()),
        ("sasl.oauthbearer.expected.issuer", issuer.url()),
        ("sasl.oauthbearer.expected.audience", MockIssuer::AUDIENCE.into()),
    ];
    settings.map(|(key, value)| (format!("listener.name.bearer.{key}"), value)).into()
}

/// Java's settings, with these options in JAAS.
fn java(url: &str, options: &str) -> String {
    format!(
        "{TRUST_PEM}\nsasl.mechanism=OAUTHBEARER\n{ENDPOINT}={url}\n\
         sasl.login.callback.handler.class={PACKAGE}.OAuthBearerLoginCallbackHandler\n\
         sasl.jaas.config={PACKAGE}.OAuthBearerLoginModule required \\\n  {options};"
    )
}

fn credentials(client: &str) -> String {
    format!("clientId='{client}' clientSecret='{SECRET}'")
}

pub async fn each_clients_settings_work(kafka: &Kafka) -> Result<()> {
    let (issuer, url, dir) = (&kafka.issuer, kafka.issuer.token_url(), kafka.cluster.dir());
    let bare = format!("{TRUST_PEM}\nsasl.mechanism=OAUTHBEARER");
    let strimzi = format!(
        "{bare}\nsasl.login.callback.handler.class=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler\n\
         sasl.jaas.config={PACKAGE}.OAuthBearerLoginModule required"
    );
    let of_kafka_4 = "sasl.oauthbearer.client.credentials.client";
    for (client, settings) in [
        (
            "java",
            java(&url, &(credentials("java") + " scope='a b' extension_logicalCluster='lkc-1'")),
        ),
        (
            "java-4",
            format!(
                "{}\n{of_kafka_4}.id=java-4\n{of_kafka_4}.secret={SECRET}\nsasl.oauthbearer.scope=a b",
                java(&url, "")
            ),
        ),
        (
            "librdkafka",
            format!(
                "{bare}\nsasl.oauthbearer.method=oidc\n{ENDPOINT}={url}\nsasl.oauthbearer.scope=a b\n\
                 sasl.oauthbearer.client.id=librdkafka\nsasl.oauthbearer.client.secret={SECRET}\n\
                 sasl.oauthbearer.extensions=logicalCluster=lkc-1,identityPoolId=pool-1"
            ),
        ),
        (
            "strimzi",
            format!(
                "{strimzi} oauth.client.id='strimzi' oauth.client.secret='{SECRET}' \
                 oauth.scope='a b' oauth.token.endpoint.uri='{url}';"
            ),
        ),
    ] {
        kafka.admits(Listener::Bearer, &settings).await?;
        assert_eq!(
            issuer.grants(client),
            ["grant_type=client_credentials&scope=a%20b"],
            "{client}"
        );
    }

    let file = dir.join("my token");
    let from_file = java(&format!("file://{}/my%20token", dir.display()), "");
    fs::write(&file, issuer.token("ann")? + "\r\n")?;
    kafka.admits(Listener::Bearer, &from_file).await?;
    let located = format!("{strimzi} oauth.access.token.location='{}';", file.display());
    kafka.admits(Listener::Bearer, &located).await?;

    let refuses =
        async |settings: &str, cause| kafka.refuses(Listener::Bearer, settings, cause).await;
    let mut claims = issuer.claims("ann", Duration::from_secs(3600))?;
    claims["aud"] = "billing".into();
    fs::write(&file, issuer.sign("RS256", &claims)?)?;
    refuses(&from_file, "it refuses the token").await?;
    fs::write(&file, format!(r#"{{"access_token": "{}"}}"#, issuer.token("ann")?))?;
    refuses(&from_file, "must hold a token, and nothing else").await?;
    let good = java(&url, &credentials("ann"));
    refuses(&good.replace(SECRET, "hunter2"), "401 Unauthorized, with invalid_client").await?;
    refuses(&good.replace("/token", "/tokens"), "404 Not Found").await?;
    kafka.refuses(Listener::Login, &good, "not OAUTHBEARER").await?;

    // Kafka doesn't know this issuer, so its refusal shows that a token came.
    let private = MockIssuer::start(Some(&Authority::new()?)).await?;
    refuses(&java(&private.token_url(), &credentials("ann")), "none of the CAs has signed").await?;
    let trusting =
        format!("{} ssl.truststore.location='{}'", credentials("ann"), private.ca_file());
    refuses(&java(&private.token_url(), &trusting), "it refuses the token").await
}

pub async fn tokens_are_renewed_before_they_expire(kafka: &Kafka) -> Result<()> {
    const LIFETIME: Duration = Duration::from_secs(15);
    let (issuer, address) = (&kafka.issuer, kafka.address(Listener::Bearer));
    let file = kafka.cluster.dir().join("renewed-token");
    let read = |settings: String| -> Result<ClientConfig> {
        let dir = kafka.cluster.dir().to_owned();
        let files = Surroundings::of_files(move |name| fs::read(dir.join(name)));
        Ok(read_client_properties(format!("security.protocol=SASL_SSL\n{settings}"), &files)?)
    };
    // The first login by token, and the first look, load many of the broker's classes.
    let first = read(java(&issuer.token_url(), &credentials("first")))?;
    let first = Admin::new(vec![address.clone()], Arc::new(first));
    eventually("the broker answers", async || Ok(first.observe(&BTreeSet::new()).await?)).await?;

    issuer.shorten_next_token("operator", LIFETIME);
    fs::write(&file, issuer.sign("RS256", &issuer.claims("operator", LIFETIME)?)?)?;
    let granted = read(java(&issuer.token_url(), &credentials("operator")))?;
    let admins = [granted.clone(), read(java(&format!("file:{}", file.display()), ""))?]
        .map(|config| Admin::new(vec![address.clone()], Arc::new(config)));
    let observe = async || {
        for admin in &admins {
            admin.observe(&BTreeSet::new()).await?;
        }
        anyhow::Ok(())
    };
    observe().await?;
    let began = Instant::now();
    fs::write(file.with_extension("new"), issuer.token("operator")?)?;
    fs::rename(file.with_extension("new"), &file)?;

    sleep_until(began + LIFETIME * 4 / 5).await;
    Connection::connect(&address, &granted).await?;
    ensure!(issuer.grants("operator").len() == 2, "no new token with a fifth of its life left");
    sleep_until(began + LIFETIME + Duration::from_secs(1)).await;
    observe().await.context("after the first tokens have expired")?;
    ensure!(issuer.grants("operator").len() == 2, "a token with an hour left was not kept");
    Ok(())
}

#[tokio::test]
async fn a_token_is_kept_while_its_issuer_is_down_and_no_longer_than_it_lasts() -> Result<()> {
    const LIFETIME: Duration = Duration::from_secs(100);
    let issuer = MockIssuer::start(None).await?;
    let settings =
        java(&issuer.token_url(), &credentials("ann")) + "\nsecurity.protocol=SASL_PLAINTEXT";
    let nothing = Surroundings::of_secret(Default::default());
    let Some(Login::Token(login)) = read_client_properties(settings, &nothing)?.sasl else {
        bail!("it is no login by token");
    };
    let message_after = async |time| {
        pause();
        advance(time).await;
        resume();
        login.message("broker").await
    };
    issuer.shorten_next_token("ann", LIFETIME);
    let first = message_after(Duration::ZERO).await?;
    issuer.set_down(true);
    assert_eq!(message_after(LIFETIME * 4 / 5).await?, first);
    assert!(matches!(message_after(LIFETIME / 5).await, Err(TokenError::Unavailable(_))));
    issuer.set_down(false);
    assert_ne!(message_after(Duration::from_secs(1)).await?, first);
    Ok(())
}
