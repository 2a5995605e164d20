//! Apache Kafka's controller or ZooKeeper, and the command lines of its brokers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use uuid::Uuid;

use super::{ADMIN_PASSWORD, Broker, ClusterBuilder, KafkaRelease};
use crate::java::QUICK_JVM;
use crate::port::Port;
use crate::process::{Process, run};

const CONTROLLER_ID: i32 = 1000;

/// What `kafka-server-start.sh` passes.
const STOCK_JVM: &[&str] = &[
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    // Not stock. A compiler's thread that ended would take its count of CPU time along.
    "-XX:-UseDynamicNumberOfCompilerThreads",
];

type Properties = BTreeMap<String, String>;

/// The running controller or ZooKeeper, and what its brokers must know of it.
#[derive(Debug)]
pub(super) struct Controller {
    pub(super) process: Process,
    _port: Port,
    pub(super) log_file: PathBuf,
    pub(super) release: KafkaRelease,
    cluster_id: String,
    common: Properties,
    jvm: &'static [&'static str],
}

impl Controller {
    pub(super) async fn start(spec: &ClusterBuilder, root: &Path) -> Result<Self> {
        let (release, port, cluster_id) = (KafkaRelease::chosen()?, Port::reserve()?, kafka_uuid());
        let address = format!("127.0.0.1:{}", port.number());
        let jvm = if spec.full_speed { STOCK_JVM } else { QUICK_JVM };
        let (config, data) = (root.join("controller.properties"), root.join("controller"));
        let mut common = common_properties(spec);
        let class = if release.uses_zookeeper {
            common.extend(zookeeper_properties(spec, &address));
            let lines = [
                ("clientPortAddress", "127.0.0.1"),
                ("clientPort", &port.number().to_string()),
                ("dataDir", &data.to_string_lossy()),
                ("admin.enableServer", "false"),
                ("forceSync", "no"),
            ];
            write_properties(&config, &to_properties(lines))?;
            "org.apache.zookeeper.server.ZooKeeperServerMain"
        } else {
            common.extend(kraft_properties(spec, &address));
            let mut properties = common.clone();
            properties.extend(to_properties([
                ("process.roles", "controller"),
                ("node.id", &CONTROLLER_ID.to_string()),
                ("listeners", &format!("CONTROLLER://{address}")),
                ("log.dirs", &data.to_string_lossy()),
            ]));
            properties.extend(spec.settings.clone());
            write_properties(&config, &properties)?;
            let mut format = release.command(QUICK_JVM, "kafka.tools.StorageTool")?;
            format.args(["format", "--cluster-id", &cluster_id, "--config"]).arg(&config);
            if spec.logins {
                let admin = format!("SCRAM-SHA-256=[name=admin,password={ADMIN_PASSWORD}]");
                format.args(["--add-scram", &admin]);
            }
            run(format).await?;
            "kafka.Kafka"
        };
        let (mut server, log_file) = (release.command(jvm, class)?, root.join("controller.log"));
        server.arg(config);
        let process = Process::start_logging_to(server, &log_file)?;
        if release.uses_zookeeper && spec.logins {
            let admin = format!("SCRAM-SHA-256=[password={ADMIN_PASSWORD}]");
            let mut add = release.command(QUICK_JVM, "kafka.admin.ConfigCommand")?;
            add.args(["--zookeeper", &address, "--alter", "--add-config", &admin]);
            add.args(["--entity-type", "users", "--entity-name", "admin"]);
            run(add).await?;
        }
        Ok(Self { process, _port: port, log_file, release, cluster_id, common, jvm })
    }

    pub(super) fn broker_command(&self, broker: &Broker) -> Result<Command> {
        let id = broker.id.to_string();
        let mut properties = self.common.clone();
        properties.extend(to_properties([
            ("broker.id", &*id),
            (
                "listeners",
                &format!(
                    "PLAINTEXT://{},INTERNAL://{}",
                    broker.address(),
                    broker.internal_address()
                ),
            ),
            ("inter.broker.listener.name", "INTERNAL"),
            ("log.dirs", &broker.data_dir.to_string_lossy()),
        ]));
        properties.extend(broker.rack.clone().map(|rack| ("broker.rack".into(), rack)));
        if broker.tls_mode.is_some() {
            properties.extend(tls_properties(&broker.tls_dir())?);
        }
        if broker.login_mode.is_some() {
            ask_for_logins(&mut properties);
        }
        properties.extend(broker.settings.clone());
        if !self.release.uses_zookeeper {
            properties.extend(to_properties([("process.roles", "broker"), ("node.id", &id)]));
            for dir in properties["log.dirs"].split(',').map(Path::new).chain([&*broker.data_dir]) {
                self.format(dir, &id)?;
            }
        }
        let config = broker.log_file.with_extension("properties");
        write_properties(&config, &properties)?;
        let mut command = self.release.command(self.jvm, "kafka.Kafka")?;
        command.arg(config);
        Ok(command)
    }

    /// A directory's whole format is one file; writing it saves starting a JVM.
    fn format(&self, dir: &Path, id: &str) -> Result<()> {
        let identity = dir.join("meta.properties");
        if identity.exists() {
            return Ok(());
        }
        fs::create_dir_all(dir)?;
        let lines = [
            ("version", "1"),
            ("cluster.id", &self.cluster_id),
            ("node.id", id),
            ("directory.id", &kafka_uuid()),
        ];
        write_properties(&identity, &to_properties(lines))
    }
}

fn common_properties(spec: &ClusterBuilder) -> Properties {
    let replicas = spec.brokers.clamp(1, 3).to_string();
    let mut properties = to_properties([
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
        ),
        ("offsets.topic.replication.factor", &replicas),
        ("transaction.state.log.replication.factor", &replicas),
        ("transaction.state.log.min.isr", "1"),
    ]);
    if spec.logins {
        // Its brokers and its controller don't log in to each other.
        properties.insert("super.users".into(), "User:admin;User:ANONYMOUS".into());
    }
    if !spec.full_speed {
        properties.extend(to_properties([
            ("offsets.topic.num.partitions", "3"),
            ("transaction.state.log.num.partitions", "3"),
            ("group.initial.rebalance.delay.ms", "0"),
            ("broker.heartbeat.interval.ms", "500"),
            ("broker.session.timeout.ms", "6000"),
            ("zookeeper.session.timeout.ms", "6000"),
            ("log.cleaner.dedupe.buffer.size", "4194304"),
        ]));
    }
    properties
}

fn kraft_properties(spec: &ClusterBuilder, controller: &str) -> Properties {
    let mut properties = to_properties([
        ("controller.quorum.voters", &format!("{CONTROLLER_ID}@{controller}")),
        ("controller.listener.names", "CONTROLLER"),
    ]);
    let authorizer = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
    properties.extend(spec.logins.then(|| ("authorizer.class.name".into(), authorizer.into())));
    properties
}

fn zookeeper_properties(spec: &ClusterBuilder, zookeeper: &str) -> Properties {
    let mut properties = to_properties([
        ("zookeeper.connect", zookeeper),
        ("zookeeper.connection.timeout.ms", "60000"),
    ]);
    let authorizer = "kafka.security.authorizer.AclAuthorizer";
    properties.extend(spec.logins.then(|| ("authorizer.class.name".into(), authorizer.into())));
    properties
}

fn tls_properties(dir: &Path) -> Result<Properties> {
    let read = |name| fs::read_to_string(dir.join(name));
    let store = dir.join("keystore.pem");
    fs::write(&store, read("tls.key")? + &read("tls.crt")?)?;
    Ok(to_properties([
        ("listener.security.protocol.map", "PLAINTEXT:SSL,INTERNAL:SSL,CONTROLLER:PLAINTEXT"),
        ("ssl.keystore.type", "PEM"),
        ("ssl.keystore.location", &store.to_string_lossy()),
        ("ssl.truststore.type", "PEM"),
        ("ssl.truststore.location", &dir.join("ca.crt").to_string_lossy()),
    ]))
}

/// On the listener for clients, which is named PLAINTEXT whatever it speaks.
fn ask_for_logins(properties: &mut Properties) {
    let protocols = properties.entry("listener.security.protocol.map".into()).or_default();
    *protocols = protocols.replacen("PLAINTEXT:", "PLAINTEXT:SASL_", 1);
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule required;";
    properties.extend(to_properties([
        ("listener.name.plaintext.sasl.enabled.mechanisms", "SCRAM-SHA-256,SCRAM-SHA-512"),
        ("listener.name.plaintext.scram-sha-256.sasl.jaas.config", module),
        ("listener.name.plaintext.scram-sha-512.sasl.jaas.config", module),
    ]));
}

/// Kafka's form of a UUID. One that began with a dash would be taken for a flag.
fn kafka_uuid() -> String {
    let mut bytes = Uuid::new_v4().into_bytes();
    bytes[0] &= 0x7f;
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn to_properties<const N: usize>(pairs: [(&str, &str); N]) -> Properties {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

fn write_properties(path: &Path, properties: &Properties) -> Result<()> {
    let lines =
        properties.iter().map(|(key, value)| format!("{key}={}\n", value.replace('\\', "\\\\")));
    Ok(fs::write(path, lines.collect::<String>())?)
}
