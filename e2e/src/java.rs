//! Apache Kafka's classes, run as its own scripts run them.

use std::process::Command;

use anyhow::Result;

use crate::paths::tool;
use crate::process::run;

/// Trades peak speed for a quick start and a small footprint.
pub(crate) const QUICK_JVM: &[&str] = &[
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-Xmx512m",
];

/// Runs one of Kafka's tools to its end and returns its standard output; see [`kafka_tool_command`].
pub async fn kafka_tool(class: &str, args: &[&str]) -> Result<String> {
    run(kafka_tool_command(class, args)?).await
}

/// The command for one of Kafka's tools, for a [`crate::Process`] that needs input or is meant to fail.
///
/// `class` is a full name, or one below `org.apache.kafka.tools` such as `TopicCommand` or
/// `reassign.ReassignPartitionsCommand`.
pub fn kafka_tool_command(class: &str, args: &[&str]) -> Result<Command> {
    let is_full = class.starts_with("org.") || class.starts_with("kafka.");
    let mut command = java(QUICK_JVM, "warn")?;
    command
        .arg(if is_full { class.into() } else { format!("org.apache.kafka.tools.{class}") })
        .args(args);
    Ok(command)
}

/// A JVM with Kafka's jars on its class path; the caller adds the class.
pub(crate) fn java(flags: &[&str], log_level: &str) -> Result<Command> {
    java_of("kafka", flags, log_level)
}

/// The same with the jars of another of `e2e/scripts/tool`'s Kafkas.
pub(crate) fn java_of(kafka: &str, flags: &[&str], log_level: &str) -> Result<Command> {
    let kafka = tool(kafka)?;
    let mut command = Command::new(kafka.join("bin/java"));
    command.env("CLASSPATH", kafka.join("libs/*")).args(flags);
    command.arg(format!("-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}"));
    command.arg("-Dorg.slf4j.simpleLogger.showDateTime=true");
    Ok(command)
}
