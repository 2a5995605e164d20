//! Which release of Apache Kafka the tests run.

use std::process::Command;

use anyhow::{Result, bail};

use crate::java::java_of;

/// A release of Apache Kafka, and where it keeps its metadata.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KafkaRelease {
    /// Major and minor.
    pub version: (u8, u8),
    /// Otherwise it uses KRaft.
    pub uses_zookeeper: bool,
    tool: &'static str,
}

impl KafkaRelease {
    /// The newest, or the one that `EVENKEEL_KAFKA` names.
    pub(super) fn chosen() -> Result<Self> {
        let name = std::env::var("EVENKEEL_KAFKA").unwrap_or_default();
        let (version, uses_zookeeper, tool) = match &*name {
            "" => ((4, 4), false, "kafka"),
            "3.9-kraft" => ((3, 9), false, "kafka-3.9"),
            "3.9-zookeeper" => ((3, 9), true, "kafka-3.9"),
            "2.8-zookeeper" => ((2, 8), true, "kafka-2.8"),
            _ => bail!("EVENKEEL_KAFKA is {name}, not 3.9-kraft, 3.9-zookeeper or 2.8-zookeeper"),
        };
        Ok(Self { version, uses_zookeeper, tool })
    }

    /// Runs one of its classes.
    pub(super) fn command(self, jvm: &[&str], class: &str) -> Result<Command> {
        let mut command = java_of(self.tool, jvm, "info")?;
        command.arg(class);
        Ok(command)
    }
}
