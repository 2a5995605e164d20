//! Stock clients, each behind one small program in `e2e/clients/`. All take the same two commands:
//!
//! - `produce BOOTSTRAP TOPIC CODEC` writes each line of its input with `acks=all`. It ends with the input, and
//!   fails if a write did.
//! - `consume BOOTSTRAP TOPIC GROUP` reads in a group and commits. On SIGTERM it leaves the group and ends.
//!
//! Both print `PARTITION OFFSET VALUE` for each record, the producer once it is acknowledged. Java and
//! librdkafka take `KEY=VALUE` settings after these arguments, and franz-go takes librdkafka's for TLS and logins.
//!
//! Java, librdkafka and franz-go also take `member BOOTSTRAP TOPIC GROUP [KEY=VALUE...]`. It stays in a group
//! until SIGTERM, and on each change prints the time in microseconds and every `TOPIC-PARTITION` that it owns.
//! A topic that starts with `^` is a regular expression. On SIGUSR1, librdkafka's stops polling.
//!
//! Those three and kafkajs take `transact BOOTSTRAP TOPIC ID`. Each line of its input, `commit NAME-N` or
//! `abort NAME-N`, is a transaction that writes `NAME-N` to partitions 0, 1 and 2. All but franz-go's also make N
//! the offset of group ID in partition 0. It prints `committed`, `aborted`, `failed` or (if the commit itself
//! failed) `unknown`, and the value. After a failure it starts a new producer; kafkajs's ends.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::java::{QUICK_JVM, java};
use crate::paths::{repo_path, tool};

const KCAT_FORMAT: &str = "%p %o %s\\n";

/// A Kafka client that others wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StockClient {
    /// Apache Kafka's own.
    Java,
    /// A current librdkafka, through Python's confluent-kafka.
    Confluent,
    /// The distribution's older librdkafka. As a producer it prints no acknowledgements.
    Kcat,
    /// franz-go.
    FranzGo,
    /// sarama.
    Sarama,
    /// kafkajs.
    KafkaJs,
    /// kafka-python.
    KafkaPython,
    /// aiokafka.
    AioKafka,
}

impl StockClient {
    /// The codecs that it has without plug-ins.
    pub fn codecs(self) -> &'static [&'static str] {
        match self {
            Self::KafkaJs => &["none", "gzip"],
            _ => &["none", "gzip", "snappy", "lz4", "zstd"],
        }
    }

    /// Whether its program uses an idempotent producer, so that a retry never writes twice.
    pub fn is_idempotent(self) -> bool {
        !matches!(self, Self::Sarama | Self::KafkaJs)
    }

    /// The command that writes each line of its input.
    pub fn produce(self, bootstrap: &str, topic: &str, codec: &str) -> Result<Command> {
        let mut command = self.program()?;
        if self == Self::Kcat {
            command.args(["-P", "-E", "-b", bootstrap, "-t", topic, "-z", codec]);
            command.args(["-Xenable.idempotence=true", "-Xsticky.partitioning.linger.ms=0"]);
        } else {
            command.args(["produce", bootstrap, topic, codec]);
        }
        Ok(command)
    }

    /// The command that reads in a group until SIGTERM.
    pub fn consume(self, bootstrap: &str, topic: &str, group: &str) -> Result<Command> {
        let mut command = self.program()?;
        if self == Self::Kcat {
            command.args(["-E", "-u", "-b", bootstrap, "-f", KCAT_FORMAT]);
            command.args([
                "-Xauto.offset.reset=earliest",
                "-Xauto.commit.interval.ms=200",
                "-G",
                group,
                topic,
            ]);
        } else {
            command.args(["consume", bootstrap, topic, group]);
        }
        Ok(command)
    }

    /// The command that makes a transaction of each line of its input.
    pub fn transact(self, bootstrap: &str, topic: &str, id: &str) -> Result<Command> {
        let mut command = self.program()?;
        command.args(["transact", bootstrap, topic, id]);
        Ok(command)
    }

    /// The command that stays in a group, and prints what it owns.
    pub fn member(
        self,
        bootstrap: &str,
        topic: &str,
        group: &str,
        settings: &[&str],
    ) -> Result<Command> {
        let mut command = self.program()?;
        command.args(["member", bootstrap, topic, group]).args(settings);
        Ok(command)
    }

    fn program(self) -> Result<Command> {
        let interpreted = |name, interpreter, script| -> Result<Command> {
            let mut command = Command::new(tool(name)?.join("bin").join(interpreter));
            command.arg(repo_path("e2e/clients").join(name).join(script));
            Ok(command)
        };
        match self {
            Self::Java => {
                let class_path = std::env::join_paths([
                    tool("java")?.join("classes"),
                    tool("kafka")?.join("libs/*"),
                ])?;
                let mut command = java(QUICK_JVM, "warn")?;
                command.env("CLASSPATH", class_path).arg("JavaClient");
                Ok(command)
            }
            Self::Kcat => Ok(Command::new(tool("kcat")?.join("bin/kcat"))),
            Self::FranzGo => Ok(Command::new(tool("go")?.join("bin/franz-go"))),
            Self::Sarama => Ok(Command::new(tool("go")?.join("bin/sarama"))),
            Self::KafkaJs => {
                let mut command = interpreted("node", "node", "kafkajs-client.js")?;
                command.env("NODE_PATH", tool("node")?.join("node_modules"));
                Ok(command)
            }
            Self::Confluent => interpreted("python", "python", "confluent_client.py"),
            Self::KafkaPython => interpreted("python", "python", "kafka_python_client.py"),
            Self::AioKafka => interpreted("python", "python", "aiokafka_client.py"),
        }
    }
}

/// An instance of a Kafka Streams application that counts the words of `lines` into `counts`, exactly once.
pub fn word_count(
    bootstrap: &str,
    application: &str,
    instance: &str,
    state: &Path,
) -> Result<Command> {
    let mut command = StockClient::Java.program()?;
    command.args(["count", bootstrap, application, instance]).arg(state);
    Ok(command)
}

/// Java's client, which reads the paths of `client.properties` files and prints for each `connects`, or why not.
pub fn java_connects() -> Result<Command> {
    let mut command = StockClient::Java.program()?;
    command.arg("connect");
    Ok(command)
}

/// librdkafka reading what is committed of a topic from its start, in no group. With `-e` added, it ends at the end.
pub fn read_topic(bootstrap: &str, topic: &str) -> Result<Command> {
    let mut command = StockClient::Kcat.program()?;
    command.args([
        "-C",
        "-E",
        "-u",
        "-b",
        bootstrap,
        "-t",
        topic,
        "-o",
        "beginning",
        "-f",
        KCAT_FORMAT,
    ]);
    command.arg("-Xcheck.crcs=true");
    Ok(command)
}
