//! Stock clients and Kafka's tools with logins, and logins turned on under them.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use evenkeel_e2e::{
    ADMIN_PASSWORD, Authority, Cluster, ClusterBuilder, Entry, Flavor, History, MockIssuer,
    Process, StockClient, Writer, eventually,
};
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::tools::run;

const TOPIC: &str = "orders";
const PASSWORD: &str = "the-shops-own-words";
const ACLS: &str = "AclCommand";
const CONFIGS: &str = "ConfigCommand";

/// Java's settings for a login.
fn properties(cluster: &Cluster, mechanism: &str, user: &str, password: &str) -> Vec<String> {
    let has_tls = cluster.client_config().tls.is_some();
    let module = if mechanism == "PLAIN" { "plain.Plain" } else { "scram.Scram" };
    let mut lines = if has_tls { cluster.tls_properties() } else { Vec::new() };
    lines.extend([
        format!("security.protocol=SASL_{}", if has_tls { "SSL" } else { "PLAINTEXT" }),
        format!("sasl.mechanism={mechanism}"),
        format!(
            "sasl.jaas.config=org.apache.kafka.common.security.{module}LoginModule required \
             username=\"{user}\" password=\"{password}\";"
        ),
    ]);
    lines
}

fn as_shop(
    mut command: Command,
    stock: StockClient,
    cluster: &Cluster,
    mechanism: &str,
) -> Command {
    if stock == StockClient::Java {
        command.args(properties(cluster, mechanism, "shop", PASSWORD));
        return command;
    }
    let dash = if stock == StockClient::Kcat { "-X" } else { "" };
    let settings = [
        "security.protocol=sasl_ssl".to_owned(),
        format!("ssl.ca.location={}", cluster.ca_file().display()),
        format!("sasl.mechanism={mechanism}"),
        "sasl.username=shop".to_owned(),
        format!("sasl.password={PASSWORD}"),
    ];
    command.args(settings.map(|setting| format!("{dash}{setting}")));
    command
}

/// Runs a tool as the admin, and gives its output with single spaces.
async fn admin(cluster: &Cluster, class: &str, args: &str) -> Result<String> {
    let file = cluster.dir().join("admin.properties");
    fs::write(&file, properties(cluster, "SCRAM-SHA-256", "admin", ADMIN_PASSWORD).join("\n"))?;
    let output =
        run(cluster, class, &format!("--command-config {} {args}", file.display())).await?;
    Ok(output.split_whitespace().collect::<Vec<_>>().join(" "))
}

async fn add_shop(cluster: &Cluster, mechanism: &str) -> Result<()> {
    let change = format!("--alter --user shop --add-config {mechanism}=[password={PASSWORD}]");
    admin(cluster, CONFIGS, &change).await.map(drop)
}

const GRANT: &str = "--allow-principal User:shop --producer --consumer --topic ord --group shop- \
                     --resource-pattern-type prefixed";

#[tokio::test]
async fn kafka_configs_and_kafka_acls_set_up_a_user_for_java_and_librdkafka() -> Result<()> {
    let builder = ClusterBuilder::new(Flavor::under_test(), 1).tls().logins();
    let cluster = builder.set("group.initial.rebalance.delay.ms", 0).start().await?;
    let bootstrap = cluster.bootstrap();
    cluster.client().create_topic(TOPIC, 1, 1, &[]).await?;
    add_shop(&cluster, "SCRAM-SHA-256").await?;
    add_shop(&cluster, "SCRAM-SHA-512").await?;
    admin(&cluster, CONFIGS, "--alter --user shop --add-config producer_byte_rate=20000").await?;
    let shown = admin(&cluster, CONFIGS, "--describe --entity-type users").await?;
    for words in
        ["producer_byte_rate=20000", "SCRAM-SHA-256=iterations=", "SCRAM-SHA-512=iterations="]
    {
        ensure!(shown.contains(words), "{shown}");
    }
    admin(&cluster, ACLS, &format!("--add {GRANT}")).await?;
    let listed =
        admin(&cluster, ACLS, "--list --topic orders --resource-pattern-type match").await?;
    let write = "principal=User:shop, host=*, operation=WRITE, permissionType=ALLOW";
    ensure!(
        listed.contains("name=ord, patternType=PREFIXED") && listed.contains(write),
        "{listed}"
    );

    // Each writes twice what the quota allows in a second.
    let produce = async |stock: StockClient, mechanism: &str| {
        let lines: String =
            (0..20).map(|n| format!("{stock:?}-{n} {}\n", "x".repeat(2000))).collect();
        let command =
            as_shop(stock.produce(&bootstrap, TOPIC, "none")?, stock, &cluster, mechanism);
        Process::start_with_input(command, lines)?.finish().await
    };
    produce(StockClient::Java, "SCRAM-SHA-512").await?.success()?;
    produce(StockClient::Kcat, "SCRAM-SHA-256").await?.success()?;
    let plain = if cluster.flavor() == Flavor::Evenkeel { "PLAIN" } else { "SCRAM-SHA-256" };
    for (stock, mechanism) in
        [(StockClient::Java, plain), (StockClient::Confluent, "SCRAM-SHA-512")]
    {
        let consume = stock.consume(&bootstrap, TOPIC, &format!("shop-{stock:?}"))?;
        let mut consumer = Process::start(as_shop(consume, stock, &cluster, mechanism))?;
        let has_all = |output: &str| Entry::parse_all(output).ok().filter(|all| all.len() == 40);
        consumer.wait_for_output("every record is read", has_all).await?;
    }

    admin(&cluster, ACLS, &format!("--remove --force {GRANT}")).await?;
    let denied = produce(StockClient::Java, "SCRAM-SHA-512").await?;
    ensure!(denied.stderr.contains("AuthorizationException"), "{}", denied.stderr);
    admin(&cluster, CONFIGS, "--alter --user shop --delete-config SCRAM-SHA-512").await?;
    let removed = produce(StockClient::Java, "SCRAM-SHA-512").await?;
    ensure!(removed.stderr.contains("SaslAuthenticationException"), "{}", removed.stderr);
    Ok(())
}

const STOCKS: [StockClient; 3] = [StockClient::Java, StockClient::Confluent, StockClient::FranzGo];

/// `command` with a certificate for `user`.
fn with_certificate(
    mut command: Command,
    stock: StockClient,
    cluster: &Cluster,
    (authority, user): (&Authority, &str),
) -> Result<Command> {
    let (own, dir) = (authority.issue(user)?, tempfile::tempdir_in(cluster.dir())?.keep());
    own.write_to(&dir)?;
    fs::write(dir.join("store.pem"), own.key + &own.certificate)?;
    let dir = dir.display();
    match stock {
        StockClient::Java => command.args(cluster.tls_properties()).args([
            "ssl.keystore.type=PEM".into(),
            format!("ssl.keystore.location={dir}/store.pem"),
        ]),
        _ => command.args([
            "security.protocol=ssl".into(),
            format!("ssl.ca.location={}", cluster.ca_file().display()),
            format!("ssl.certificate.location={dir}/tls.crt"),
            format!("ssl.key.location={dir}/tls.key"),
        ]),
    };
    Ok(command)
}

/// `command` with the client credentials of `user`.
fn with_tokens(
    mut command: Command,
    stock: StockClient,
    cluster: &Cluster,
    (issuer, user): (&MockIssuer, &str),
) -> Command {
    let secret = MockIssuer::CLIENT_SECRET;
    let package = "org.apache.kafka.common.security.oauthbearer";
    match stock {
        StockClient::Java => command.args(cluster.tls_properties()).args([
            format!("sasl.login.callback.handler.class={package}.OAuthBearerLoginCallbackHandler"),
            format!(
                "sasl.jaas.config={package}.OAuthBearerLoginModule required \
                 clientId=\"{user}\" clientSecret=\"{secret}\";"
            ),
            // With a token of seconds, the default leaves it no time to get the next.
            "sasl.login.refresh.window.factor=0.5".into(),
        ]),
        _ => command.args([
            format!("ssl.ca.location={}", cluster.ca_file().display()),
            "sasl.oauthbearer.method=oidc".into(),
            format!("sasl.oauthbearer.client.id={user}"),
            format!("sasl.oauthbearer.client.secret={secret}"),
        ]),
    };
    command.args(["security.protocol=SASL_SSL", "sasl.mechanism=OAUTHBEARER"]);
    command.arg(format!("sasl.oauthbearer.token.endpoint.url={}", issuer.token_url()));
    command.env("JAVA_TOOL_OPTIONS", issuer.java_options()).env("NO_PROXY", "*");
    command
}

#[tokio::test]
async fn stock_clients_log_in_by_tokens_and_certificates_under_the_same_acls() -> Result<()> {
    // librdkafka renews a token at 80% on a tick of a second, and must have it to log in at 90%.
    const LIFETIME: Duration = Duration::from_secs(20);
    let (issuer, authority) = (MockIssuer::start(None).await?, Authority::new()?);
    let builder = Cluster::evenkeel(1).tls().logins().set("group.initial.rebalance.delay.ms", 0);
    let mut cluster = builder.prepare().await?;
    cluster.trust_clients_of(&authority)?;
    cluster.broker_mut(0).flags.extend(issuer.flags());
    cluster.start_all().await?;
    let bootstrap = cluster.bootstrap();
    cluster.client().create_topic(TOPIC, 1, 1, &[]).await?;
    add_shop(&cluster, "SCRAM-SHA-256").await?;
    let others = STOCKS.map(|stock| format!("--allow-principal User:{stock:?}")).join(" ");
    admin(&cluster, ACLS, &format!("--add {others} {GRANT}")).await?;

    // Each writes until its first token has expired.
    let producer = |stock: StockClient| stock.produce(&bootstrap, TOPIC, "none");
    let written = try_join_all(STOCKS.map(async |stock| {
        let user = format!("{stock:?}");
        issuer.shorten_next_token(&user, LIFETIME);
        let command = with_tokens(producer(stock)?, stock, &cluster, (&issuer, &user));
        let mut writer = Writer::start(command, &user, 20, 0)?;
        writer.wait_for_progress(1).await?;
        sleep(LIFETIME + Duration::from_secs(1)).await;
        writer.wait_for_progress(1).await?;
        writer.finish().await
    }));
    let acknowledged = written.await?.concat();
    let log = cluster.broker(0).log();
    ensure!(!log.contains("closed a connection"), "a client did not log in again in time");

    for stock in STOCKS {
        let consume = stock.consume(&bootstrap, TOPIC, &format!("shop-{stock:?}"))?;
        let mut consumer =
            Process::start(with_certificate(consume, stock, &cluster, (&authority, "shop"))?)?;
        let has_all = |output: &str| {
            Entry::parse_all(output).ok().filter(|all| all.len() >= acknowledged.len())
        };
        let log = consumer.wait_for_output("every record is read", has_all).await?;
        History { acknowledged: acknowledged.clone(), consumed: Vec::new(), log }.check()?;
    }
    let write = async |command| Process::start_with_input(command, "one-0 \n")?.finish().await;
    // Java's tools have logged in by SCRAM above.
    for &stock in &STOCKS[1..] {
        write(as_shop(producer(stock)?, stock, &cluster, "SCRAM-SHA-256")).await?.success()?;
    }
    for stock in STOCKS {
        let as_admin = with_tokens(producer(stock)?, stock, &cluster, (&issuer, "admin"));
        let refused = Process::start_with_input(as_admin, "one-0 \n")?;
        eventually("the client shows why its token is refused", async || {
            ensure!(refused.stderr().contains("only with their passwords"), "{}", refused.stderr());
            Ok(())
        })
        .await?;
        drop(refused);
        for command in [
            with_tokens(producer(stock)?, stock, &cluster, (&issuer, "guest")),
            with_certificate(producer(stock)?, stock, &cluster, (&authority, "guest"))?,
        ] {
            let denied = write(command).await?;
            let is_denied = denied.stderr.to_lowercase().contains("authoriz");
            ensure!(!denied.status.success() && is_denied, "{stock:?}: {}", denied.stderr);
        }
    }
    Ok(())
}

async fn roll(cluster: &mut Cluster, mode: &'static str, writer: &mut Writer) -> Result<()> {
    for id in cluster.ids() {
        cluster.broker_mut(id).login_mode = Some(mode);
        cluster.restart(id).await?;
        cluster.client().wait_until_in_sync(TOPIC).await?;
    }
    writer.wait_for_progress(1).await
}

#[tokio::test]
async fn logins_are_turned_on_by_two_rolls_and_no_write_fails() -> Result<()> {
    let mut cluster = Cluster::evenkeel(3).secret("hush").start().await?;
    cluster.client().create_topic(TOPIC, 1, 3, &[]).await?;
    let bootstrap = cluster.bootstrap();
    let java = || StockClient::Java.produce(&bootstrap, TOPIC, "none");

    let mut before = Writer::start(java()?, "before", 50, 100)?;
    before.wait_for_progress(1).await?;
    roll(&mut cluster, "optional", &mut before).await?;
    add_shop(&cluster, "SCRAM-SHA-512").await?;
    admin(&cluster, ACLS, &format!("--add {GRANT}")).await?;
    let logged_in = as_shop(java()?, StockClient::Java, &cluster, "SCRAM-SHA-512");
    let mut after = Writer::start(logged_in, "after", 50, 100)?;
    after.wait_for_progress(1).await?;
    let mut acknowledged = before.finish().await?;
    roll(&mut cluster, "require", &mut after).await?;
    acknowledged.extend(after.finish().await?);
    assert!(cluster.stranger().brokers().await.is_err());

    let mut read_all = evenkeel_e2e::read_topic(&bootstrap, TOPIC)?;
    read_all.args(["-e", "-Xsecurity.protocol=sasl_plaintext", "-Xsasl.mechanism=SCRAM-SHA-512"]);
    read_all.args(["-Xsasl.username=shop", &format!("-Xsasl.password={PASSWORD}")]);
    let log = Entry::parse_all(&evenkeel_e2e::run(read_all).await?)?;
    History { acknowledged, consumed: Vec::new(), log }.check()
}
