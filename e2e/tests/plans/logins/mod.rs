//! Logging in to Apache Kafka from a `client.properties`, which the plugin and `attach` read alike.

mod keys;
mod msk;
mod tokens;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_admin::{Surroundings, read_client_properties};
use evenkeel_e2e::{
    Cluster, MockIssuer, Output, Port, Process, binary, eventually, kafka_tool, repo_path, run,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

/// Its one backslash is escaped for JAAS, and again for the properties file.
const PASSWORD: &str = "p=a,s s\\\\\\\\w;rd";
const SCRAM_MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";
const PLAIN_MODULE: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";

const TRUST_PEM: &str = "ssl.truststore.type=PEM\nssl.truststore.location=root.pem";
const TRUST_JKS: &str = "ssl.truststore.location=trust.jks\nssl.truststore.password=store-pass";
const TRUST_P12: &str = "ssl.truststore.location=trust.p12\nssl.truststore.password=store-pass";

#[derive(Clone, Copy, Debug)]
enum Listener {
    /// TLS, with a client certificate.
    Mutual,
    /// The same in TLS 1.2.
    Older,
    /// A login inside TLS.
    Login,
    /// A login in the clear.
    Bare,
    /// A login by token, inside TLS.
    Bearer,
}

const LISTENERS: [(Listener, &str); 5] = [
    (Listener::Mutual, "SSL"),
    (Listener::Older, "SSL"),
    (Listener::Login, "SASL_SSL"),
    (Listener::Bare, "SASL_PLAINTEXT"),
    (Listener::Bearer, "SASL_SSL"),
];

/// One broker of Apache Kafka with each kind of listener.
struct Kafka {
    cluster: Cluster,
    ports: Vec<Port>,
    issuer: MockIssuer,
    cases: Vec<keys::Case>,
}

impl Kafka {
    async fn start() -> Result<Self> {
        let cluster = Cluster::apache_kafka(1).prepare().await?;
        let mut make_stores = Command::new(repo_path("e2e/scripts/make-stores"));
        make_stores.current_dir(cluster.dir());
        run(make_stores).await?;
        let ports = LISTENERS.iter().map(|_| Port::reserve()).collect::<Result<_>>()?;
        let (issuer, cases) =
            (MockIssuer::start(None).await?, keys::make_cases(cluster.dir()).await?);
        let mut kafka = Self { cluster, ports, issuer, cases };
        let settings = [kafka.settings(), tokens::broker_settings(&kafka.issuer)].concat();
        let broker = kafka.cluster.broker_mut(0);
        broker.settings.extend(settings);
        keys::add_listeners(&kafka.cases, &mut broker.settings);
        broker.variables.insert("JAVA_TOOL_OPTIONS".into(), kafka.issuer.java_options());
        kafka.cluster.start_all().await?;

        let credentials = "SCRAM-SHA-256=[password=secret-256],SCRAM-SHA-512=[password=secret-512]";
        let bootstrap = kafka.cluster.bootstrap();
        // Kafka takes one credential of a user in a request.
        for credential in credentials.split(',') {
            let args = [
                "--bootstrap-server",
                &bootstrap,
                "--alter",
                "--user",
                "ann",
                "--add-config",
                credential,
            ];
            kafka_tool("ConfigCommand", &args).await?;
        }
        kafka.cluster.client().create_topic("orders", 1, 1, &[]).await?;
        Ok(kafka)
    }

    fn settings(&self) -> Vec<(String, String)> {
        let broker = self.cluster.broker(0);
        let mut listeners =
            format!("PLAINTEXT://{},INTERNAL://{}", broker.address(), broker.internal_address());
        let mut protocols =
            "PLAINTEXT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT".to_owned();
        for (listener, protocol) in LISTENERS {
            listeners += &format!(",{listener:?}://{}", self.address(listener)).to_uppercase();
            protocols += &format!(",{listener:?}:{protocol}").to_uppercase();
        }
        let path = |name| self.cluster.dir().join(name).display().to_string();
        let scram = format!("{SCRAM_MODULE};");
        let settings = [
            ("listeners", listeners),
            ("listener.security.protocol.map", protocols),
            ("ssl.keystore.type", "PEM".into()),
            ("ssl.keystore.location", path("server-store.pem")),
            ("ssl.truststore.type", "PEM".into()),
            ("ssl.truststore.location", path("server-trust.pem")),
            ("ssl.client.auth", "required".into()),
            ("listener.name.older.ssl.enabled.protocols", "TLSv1.2".into()),
            ("sasl.enabled.mechanisms", "SCRAM-SHA-512".into()),
            (
                "listener.name.login.sasl.enabled.mechanisms",
                "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN".into(),
            ),
            ("listener.name.login.scram-sha-256.sasl.jaas.config", scram.clone()),
            ("listener.name.login.scram-sha-512.sasl.jaas.config", scram.clone()),
            ("listener.name.bare.scram-sha-512.sasl.jaas.config", scram),
            (
                "listener.name.login.plain.sasl.jaas.config",
                format!(r#"{PLAIN_MODULE} user_bob="p=a,s s\\w;rd";"#),
            ),
        ];
        settings.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }

    fn address(&self, listener: Listener) -> String {
        format!("127.0.0.1:{}", self.ports[listener as usize].number())
    }

    async fn snapshot(&self, listener: Listener, settings: &str) -> Result<Output> {
        let (_, protocol) = LISTENERS[listener as usize];
        let settings = format!("security.protocol={protocol}\n{settings}\n");
        Process::start(snapshot(self.cluster.dir(), &self.address(listener), &settings)?)?
            .finish()
            .await
    }

    async fn admits(&self, listener: Listener, settings: &str) -> Result<()> {
        let output = self.snapshot(listener, settings).await?.success();
        let snapshot: Value =
            output.with_context(|| format!("{listener:?} with\n{settings}"))?.parse()?;
        ensure!(snapshot["partitions"][0]["topic"] == "orders", "{snapshot}");
        Ok(())
    }

    async fn refuses(&self, listener: Listener, settings: &str, cause: &str) -> Result<()> {
        let Output { status, stderr, .. } = self.snapshot(listener, settings).await?;
        ensure!(
            status.code() == Some(1) && stderr.contains(cause),
            "{settings}\n{status}: {stderr}"
        );
        let secrets = ["store-pass", "key-pass", "secret-", "hunter2"];
        ensure!(!secrets.iter().any(|secret| stderr.contains(secret)), "{stderr}");
        ensure!(!MockIssuer::has_token(&stderr), "{stderr}");
        Ok(())
    }
}

/// The plugin, with `settings` as a `client.properties` in `dir`, which is also its home.
fn snapshot(dir: &Path, address: &str, settings: &str) -> Result<Command> {
    let file = tempfile::NamedTempFile::new_in(dir)?.keep()?.1;
    fs::write(&file, settings)?;
    let mut command = Command::new(binary("kubectl-evenkeel")?);
    command.args(["snapshot", "--rate-window", "0", "--bootstrap-server", address]);
    command.arg("--command-config").arg(file).env_clear().env("HOME", dir);
    Ok(command)
}

fn key_store(name: &str) -> String {
    format!("ssl.keystore.location={name}\nssl.keystore.password=store-pass")
}

fn login(mechanism: &str, user: &str, password: &str) -> String {
    let module = if mechanism == "PLAIN" { PLAIN_MODULE } else { SCRAM_MODULE };
    format!(
        "sasl.mechanism={mechanism}\nsasl.jaas.config={module} \\\n  username=\"{user}\" \\\n  password=\"{password}\";"
    )
}

#[tokio::test]
async fn the_plugin_logs_in_to_apache_kafka_in_each_way_that_it_supports() -> Result<()> {
    let kafka = Kafka::start().await?;
    let others = async {
        client_certificates(&kafka).await?;
        passwords(&kafka).await?;
        tokens::each_clients_settings_work(&kafka).await?;
        refusals(&kafka).await
    };
    tokio::try_join!(tokens::tokens_are_renewed_before_they_expire(&kafka), others)?;
    keys::where_java_connects_the_plugin_does_or_says_why_not(&kafka).await?;
    keys::java_logs_in_to_evenkeel_with_them(&kafka).await?;
    damaged_stores(kafka.cluster.dir())
}

async fn client_certificates(kafka: &Kafka) -> Result<()> {
    let inline = |name| -> Result<String> {
        Ok(fs::read_to_string(kafka.cluster.dir().join(name))?.trim().replace('\n', " \\\n"))
    };
    let (root, chain, key) = (inline("root.pem")?, inline("chain.pem")?, inline("client.key")?);
    let librdkafka =
        "ssl.ca.location=root.pem\nssl.certificate.location=chain.pem\nssl.key.password=key-pass";
    for settings in [
        format!(
            "{TRUST_PEM}\nssl.keystore.type=PEM\nssl.keystore.location=client-store.pem\nssl.key.password=key-pass"
        ),
        format!(
            "ssl.truststore.certificates={root}\nssl.keystore.certificate.chain={chain}\nssl.keystore.key={key}"
        ),
        format!("{librdkafka}\nssl.key.location=locked.key"),
        format!("{librdkafka}\nssl.key.location=locked-3des.key"),
        format!("{TRUST_P12}\n{}", key_store("client.p12")),
        format!("{TRUST_P12}\n{}", key_store("java8.p12")),
        format!("{TRUST_JKS}\n{}\nssl.key.password=key-pass", key_store("client.jks")),
        format!("ssl.truststore.location=trust.jks\n{}", key_store("curve.p12")),
        format!("{}\n{}", TRUST_P12.replace("trust.p12", "both.p12"), key_store("both.p12")),
        format!(
            "{}\n{}\nssl.key.password=key-pass",
            TRUST_P12.replace("trust.p12", "two-passwords.p12"),
            key_store("two-passwords.p12")
        ),
        format!("{TRUST_PEM}\n{}🔑", key_store("emoji.p12")),
        format!("{TRUST_PEM}\nssl.keystore.location=no-password.p12"),
        format!(
            "{}\nssl.keystore.location=plain.p12",
            TRUST_P12.replace("trust.p12", "trust-openssl.p12")
        ),
    ] {
        kafka.admits(Listener::Mutual, &settings).await?;
        kafka.admits(Listener::Older, &settings).await?;
        for password in ["store-pass", "key-pass"].into_iter().filter(|it| settings.contains(it)) {
            let mistyped = settings.replace(password, "hunter2");
            kafka.refuses(Listener::Mutual, &mistyped, "password is wrong").await?;
        }
    }
    Ok(())
}

async fn passwords(kafka: &Kafka) -> Result<()> {
    let scram = login("SCRAM-SHA-512", "ann", "secret-512");
    eventually("the broker knows the user", async || kafka.admits(Listener::Bare, &scram).await)
        .await?;
    for settings in [
        format!("{TRUST_JKS}\n{scram}"),
        format!("{TRUST_P12}\n{}", login("SCRAM-SHA-256", "ann", "secret-256")),
        format!("{TRUST_PEM}\n{}", login("PLAIN", "bob", PASSWORD)),
        "ssl.ca.location=root.pem\nsasl.mechanisms=SCRAM-SHA-256\nsasl.username=ann\nsasl.password=secret-256".into(),
    ] {
        kafka.admits(Listener::Login, &settings).await?;
    }
    Ok(())
}

async fn refusals(kafka: &Kafka) -> Result<()> {
    let kerberos = "sasl.kerberos.service.name=kafka\n\
                    sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true;";
    let scram = login("SCRAM-SHA-512", "ann", "secret-512");
    let trusted = |login: &str| format!("{TRUST_PEM}\n{login}");
    for (listener, settings, cause) in [
        (Listener::Login, trusted(kerberos), "Kerberos"),
        (
            Listener::Login,
            trusted(&login("SCRAM-SHA-256", "ann", "hunter2")),
            "invalid credentials",
        ),
        (
            Listener::Login,
            trusted(&login("PLAIN", "bob", "hunter2")),
            "Invalid username or password",
        ),
        (Listener::Bare, login("SCRAM-SHA-256", "ann", "secret-256"), "it offers [SCRAM-SHA-512]"),
        (Listener::Login, trusted("security.protocol=SSL"), "does it need a login?"),
        (Listener::Login, format!("{scram}\nsecurity.protocol=SASL_PLAINTEXT"), "speaks TLS"),
        (
            Listener::Login,
            format!("{scram}\nssl.ca.location=stranger.pem"),
            "none of the CAs has signed",
        ),
        // The root is in there, but only as part of a key's chain.
        (
            Listener::Login,
            format!("{scram}\n{}", TRUST_P12.replace("trust.p12", "client.p12")),
            "none of the CAs has signed",
        ),
        (Listener::Mutual, trusted(&key_store("slow.p12")), "over 2000000 rounds"),
        (Listener::Mutual, TRUST_PEM.into(), "check --bootstrap-server"),
    ] {
        kafka.refuses(listener, &settings, cause).await?;
    }
    Ok(())
}

/// With a password, a checksum would stop the damage before the parser met it.
fn damaged_stores(dir: &Path) -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let settings = "security.protocol=SSL\nssl.ca.location=root\nssl.keystore.location=store\nssl.key.password=key-pass";
    let root = fs::read(dir.join("root.pem"))?;
    let load = |store: &[u8]| {
        let files = [("root".into(), root.clone()), ("store".into(), store.to_vec())];
        read_client_properties(settings, &Surroundings::of_secret(files.into()))
    };
    let (jks, pkcs12) = (fs::read(dir.join("client.jks"))?, fs::read(dir.join("client.p12"))?);
    let plain = fs::read(dir.join("plain.p12"))?;
    load(&jks)?;
    load(&plain)?;
    for whole in [&jks, &pkcs12] {
        ensure!(
            (0..whole.len()).all(|len| load(&whole[..len]).is_err()),
            "a part of a store was read"
        );
    }
    for whole in [&jks, &plain].repeat(300) {
        let mut damaged = whole.clone();
        let at = random.random_range(0..damaged.len());
        damaged[at] = random.random();
        // Some bytes, such as a date's, don't matter. None may cause a panic.
        let _ = load(&damaged);
    }
    Ok(())
}
