//! The stock client that makes the load, `e2e/clients/go/load`, and its reports.

use std::path::PathBuf;
use std::process::{ChildStdin, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_e2e::{Cluster, PATIENCE, Process, tool};
use serde_json::Value;

use crate::usage::{Meter, Usage};

/// Only a client that hangs takes this long.
const LIMIT: Duration = PATIENCE.saturating_mul(5);

/// A way to write to a topic, with `acks=all` and idempotence.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    pub partitions: i32,
    pub record_bytes: u32,
    /// The largest batch, if not the client's default.
    pub batch_bytes: Option<u32>,
    pub pace: Pace,
    pub zstd: bool,
    /// Consumers that read along. They, not the acknowledgements, are then timed.
    pub readers: u32,
}

#[derive(Debug, Clone, Copy)]
pub enum Pace {
    FlatOut,
    OneAtATime,
    PerSecond(u32),
}

#[derive(Debug, Clone, Copy)]
pub enum Length {
    Seconds(f64),
    Bytes(f64),
}

/// How a write or a read went.
#[derive(Debug)]
pub struct Report {
    pub records: f64,
    pub bytes: f64,
    pub seconds: f64,
    pub p99_ms: f64,
    pub worst_ms: f64,
    pub client_cpu_seconds: f64,
    /// Which values were acknowledged at which offsets.
    written: String,
}

/// A write that goes on until it is stopped.
pub struct Writing {
    load: Load,
    client: Process,
    input: ChildStdin,
}

impl Load {
    /// Records of 1 KiB to six partitions.
    pub const fn new(pace: Pace) -> Self {
        Self { partitions: 6, record_bytes: 1024, batch_bytes: None, pace, zstd: false, readers: 0 }
    }

    pub async fn write(
        self,
        cluster: &Cluster,
        topic: &str,
        length: Length,
    ) -> Result<(Report, Usage)> {
        let mut command = self.writer(cluster, topic)?;
        command.arg(match length {
            Length::Seconds(seconds) => format!("-seconds={seconds}"),
            Length::Bytes(bytes) => {
                format!("-records={}", (bytes / f64::from(self.record_bytes)).ceil())
            }
        });
        command.arg("write");
        self.measure(cluster, command).await
    }

    /// Returns once every partition has taken a write.
    pub async fn start(self, cluster: &Cluster, topic: &str) -> Result<Writing> {
        let mut command = self.writer(cluster, topic)?;
        command.arg("write");
        let (mut client, input) = Process::start_with_pipe(command)?;
        client.wait_for_output("it writes", |output| output.find("writing")).await?;
        Ok(Writing { load: self, client, input })
    }

    /// Reads back what `write` wrote, and fails unless each record stands where it was acknowledged.
    pub async fn verify(
        self,
        cluster: &Cluster,
        topic: &str,
        write: &Report,
    ) -> Result<(Report, Usage)> {
        let mut command = client(cluster, topic)?;
        command.args(["-written", &write.written, "read"]);
        self.measure(cluster, command).await
    }

    fn writer(self, cluster: &Cluster, topic: &str) -> Result<Command> {
        let mut command = client(cluster, topic)?;
        command.args([
            format!("-partitions={}", self.partitions),
            format!("-size={}", self.record_bytes),
            format!("-zstd={}", self.zstd),
            format!("-readers={}", self.readers),
        ]);
        command.args(self.batch_bytes.map(|bytes| format!("-batch={bytes}")));
        command.args(match self.pace {
            Pace::FlatOut => None,
            Pace::OneAtATime => Some("-single".into()),
            Pace::PerSecond(rate) => Some(format!("-rate={rate}")),
        });
        Ok(command)
    }

    async fn measure(self, cluster: &Cluster, command: Command) -> Result<(Report, Usage)> {
        let meter = Meter::start(cluster)?;
        let report = self.report(Process::start(command)?).await?;
        Ok((report, meter.read()?))
    }

    async fn report(self, client: Process) -> Result<Report> {
        let output = client.finish_within(LIMIT).await?.success()?;
        let report: Value = serde_json::from_str(output.lines().last().unwrap_or_default())?;
        let number =
            |key: &str| report[key].as_f64().with_context(|| format!("no {key}: {report}"));
        Ok(Report {
            records: number("records")?,
            bytes: number("records")? * f64::from(self.record_bytes),
            seconds: number("seconds")?,
            p99_ms: number("p99_ms")?,
            worst_ms: number("worst_ms")?,
            client_cpu_seconds: number("cpu_seconds")?,
            written: report["written"].to_string(),
        })
    }
}

impl Writing {
    /// Waits for the last acknowledgement.
    pub async fn stop(self) -> Result<Report> {
        drop(self.input);
        self.load.report(self.client).await
    }
}

/// Builds the client if need be.
pub fn program() -> Result<PathBuf> {
    Ok(tool("go")?.join("bin/load"))
}

fn client(cluster: &Cluster, topic: &str) -> Result<Command> {
    let mut command = Command::new(program()?);
    command.args(["-brokers", &cluster.bootstrap(), "-topic", topic]);
    if cluster.client_config().tls.is_some() {
        command.arg("-ca").arg(cluster.ca_file());
    }
    Ok(command)
}
