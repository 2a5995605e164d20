//! The operator's time and memory, and what it reads, while it watches a large cluster at rest.

mod stand_in;

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, PATIENCE, Process, binary, eventually_within};
use serde_json::json;

use self::stand_in::StandIn;
use crate::figures::{KIBIBYTE, MEBIBYTE, digits, print_heading};
use crate::usage::{cpu_seconds, describe_machine, number};

#[derive(clap::Args)]
pub struct Operator {
    /// Numbers of brokers.
    #[arg(long, value_delimiter = ',', default_value = "10,100")]
    brokers: Vec<i32>,

    /// How many partitions there are, with three replicas each, in topics of 30.
    #[arg(long, default_value_t = 300_000)]
    partitions: i32,

    /// How many passes at rest are measured.
    #[arg(long, default_value_t = 4)]
    passes: u64,
}

impl Operator {
    pub async fn run(self) -> Result<()> {
        println!("{} {} partitions.", describe_machine()?, self.partitions);
        print_heading(&[
            "Brokers",
            "Until Ready",
            "Its CPU",
            "Read in a pass at rest",
            "Its CPU",
            "Of a core",
            "Memory, at most",
        ]);
        for &brokers in &self.brokers {
            self.measure(brokers).await?;
        }
        Ok(())
    }

    async fn measure(&self, brokers: i32) -> Result<()> {
        let kube = Kube::new("large").await?;
        kube.install_crds().await?;
        let stand_in = StandIn::start(brokers, self.partitions).await?;
        let context = kube.kubectl(&["config", "current-context"]).await?;
        let mut command = Command::new(binary("evenkeel-operator")?);
        command.args(["--context", context.trim(), "--namespaces", kube.namespace()]);
        command.args(["--lease-name", kube.namespace(), "--broker-image", "unused"]);
        let operator = Process::start(command)?;
        let cpu = || cpu_seconds(&[operator.id()]);

        let began = Instant::now();
        let cluster = json!({
            "apiVersion": "evenkeel.dev/v1alpha1",
            "kind": "KafkaCluster",
            "metadata": {"name": "large"},
            "spec": {"attach": {"bootstrapServers": stand_in.address()}},
        });
        kube.apply(&cluster.to_string()).await?;
        kube.wait_for_condition("ekc/large", "Ready").await?;
        let (until_ready, first_cpu) = (began.elapsed().as_secs_f64(), cpu()?);

        // From the start of one pass to the start of another.
        let wait_for_pass = async |number| {
            eventually_within(3 * PATIENCE, "the operator has looked again", async || {
                ensure!(stand_in.passes() >= number, "{}", operator.stderr());
                Ok(())
            })
            .await
        };
        let first = stand_in.passes() + 1;
        wait_for_pass(first).await?;
        let (began, cpu_before, read_before) = (Instant::now(), cpu()?, stand_in.bytes_sent());
        wait_for_pass(first + self.passes).await?;
        let (spent, read) = (cpu()? - cpu_before, stand_in.bytes_sent() - read_before);
        let peak = number(&format!("/proc/{}/status", operator.id()), "VmHWM")? * KIBIBYTE;
        println!(
            "| {brokers} | {} s | {} s | {} MiB | {} s | {:.0}% | {} MiB |",
            digits(until_ready),
            digits(first_cpu),
            digits(read as f64 / self.passes as f64 / MEBIBYTE),
            digits(spent / self.passes as f64),
            100.0 * Duration::from_secs_f64(spent).div_duration_f64(began.elapsed()),
            digits(peak / MEBIBYTE),
        );
        Ok(())
    }
}
