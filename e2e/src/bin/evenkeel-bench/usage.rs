//! What processes and the machine have used, from `/proc`.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenkeel_e2e::{Cluster, run};

use crate::figures::{GIBIBYTE, KIBIBYTE};

/// Linux's `USER_HZ`, in which `/proc` counts time.
const TICKS_PER_SECOND: f64 = 100.0;

/// Counts from its start what a cluster's processes use, Apache Kafka's controller among them.
pub struct Meter {
    pids: Vec<u32>,
    began: Instant,
    cpu_seconds: f64,
    compiling_seconds: f64,
    idle_seconds: f64,
}

/// What was used while a [`Meter`] ran.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    pub seconds: f64,
    /// Without the time that JVMs spend compiling, which a long-lived one no longer does.
    pub cpu_seconds: f64,
    pub compiling_seconds: f64,
    /// Of all the machine's cores, waiting for the disk included.
    pub idle_seconds: f64,
}

impl Meter {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let pids = cluster.pids();
        Ok(Self {
            began: Instant::now(),
            cpu_seconds: cpu_seconds(&pids)?,
            compiling_seconds: compiling_seconds(&pids)?,
            idle_seconds: idle_seconds()?,
            pids,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn read(&self) -> Result<Usage> {
        let compiling_seconds = compiling_seconds(&self.pids)? - self.compiling_seconds;
        Ok(Usage {
            seconds: self.began.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds(&self.pids)? - self.cpu_seconds - compiling_seconds,
            compiling_seconds,
            idle_seconds: idle_seconds()? - self.idle_seconds,
        })
    }
}

pub fn cpu_seconds(pids: &[u32]) -> Result<f64> {
    pids.iter().map(|pid| seconds_in(&fs::read_to_string(format!("/proc/{pid}/stat"))?)).sum()
}

fn compiling_seconds(pids: &[u32]) -> Result<f64> {
    let mut seconds = 0.0;
    for pid in pids {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))?.flatten() {
            let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
            // `C1 CompilerThread0` and the like, cut to 15 bytes.
            if stat.contains(" CompilerThre)") {
                seconds += seconds_in(&stat)?;
            }
        }
    }
    Ok(seconds)
}

/// The user and system time in a `stat` file.
fn seconds_in(stat: &str) -> Result<f64> {
    // The program's name comes before, and may hold spaces.
    let (_, fields) = stat.rsplit_once(')').context("a process's stat has no name")?;
    sum_of_ticks(fields.split_whitespace().skip(11).take(2))
}

fn idle_seconds() -> Result<f64> {
    sum_of_ticks(fs::read_to_string("/proc/stat")?.split_whitespace().skip(4).take(2))
}

fn sum_of_ticks<'a>(fields: impl Iterator<Item = &'a str>) -> Result<f64> {
    fields.map(|ticks| Ok(ticks.parse::<f64>()? / TICKS_PER_SECOND)).sum()
}

/// The resident bytes of a cluster's running brokers, on average.
pub fn resident_bytes(cluster: &Cluster) -> Result<f64> {
    Ok(average(cluster, "status", "VmRSS")? * KIBIBYTE)
}

/// Likewise the most since [`forget_peaks`].
pub fn peak_resident_bytes(cluster: &Cluster) -> Result<f64> {
    Ok(average(cluster, "status", "VmHWM")? * KIBIBYTE)
}

pub fn forget_peaks(cluster: &Cluster) -> Result<()> {
    broker_pids(cluster).try_for_each(|pid| Ok(fs::write(format!("/proc/{pid}/clear_refs"), "5")?))
}

/// What a broker has read from files since it started, cached or not, on average.
pub fn bytes_read(cluster: &Cluster) -> Result<f64> {
    average(cluster, "io", "rchar")
}

/// What a broker has written for the disk since it started, on average.
pub fn bytes_stored(cluster: &Cluster) -> Result<f64> {
    average(cluster, "io", "write_bytes")
}

fn broker_pids(cluster: &Cluster) -> impl Iterator<Item = u32> {
    cluster.running().into_iter().filter_map(|id| cluster.broker(id).pid())
}

fn average(cluster: &Cluster, file: &str, key: &str) -> Result<f64> {
    let each = broker_pids(cluster).map(|pid| number(&format!("/proc/{pid}/{file}"), key));
    Ok(each.sum::<Result<f64>>()? / cluster.running().len() as f64)
}

/// A field of a file such as `/proc/1/status`.
pub fn number(path: &str, key: &str) -> Result<f64> {
    Ok(field(path, key)?.trim_end_matches(" kB").parse()?)
}

fn field(path: &str, key: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("reading {path}"))?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields
        .find(|(name, _)| name.trim() == key)
        .with_context(|| format!("{path} has no {key}"))?;
    Ok(value.trim().into())
}

pub fn cores() -> Result<f64> {
    Ok(std::thread::available_parallelism()?.get() as f64)
}

/// A sentence on this machine and this build.
pub fn describe_machine() -> Result<String> {
    let processor = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let memory = number("/proc/meminfo", "MemTotal")? * KIBIBYTE / GIBIBYTE;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let build = if cfg!(debug_assertions) { "**debug**" } else { "release" };
    Ok(format!(
        "{} cores of {processor}, {memory:.0} GiB, Linux {}; a {build} build.",
        cores()?,
        kernel.trim()
    ))
}

/// Waits until the disk has everything, so that the next measurement pays for none of it.
pub async fn settle_disk() -> Result<()> {
    let mut sync = Command::new("sync");
    sync.arg("--file-system").arg(std::env::temp_dir());
    run(sync).await.map(drop)
}
