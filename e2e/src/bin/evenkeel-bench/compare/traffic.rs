//! Turns at writing and reading.

use anyhow::Result;
use evenkeel_e2e::Flavor;

use super::machine::Machine;
use super::side::{Exchange, Side};
use super::table::Target::{AtLeast, AtMost, Over, Under};
use super::table::Turn;
use crate::figures::{GIBIBYTE, MEBIBYTE};
use crate::load::{Load, Pace, Report};
use crate::usage::{Usage, forget_peaks, peak_resident_bytes, resident_bytes, settle_disk};

const TAIL_READERS: u32 = 3;

pub fn idle(side: &Side) -> Result<Turn> {
    let resident = resident_bytes(&side.cluster)? / MEBIBYTE;
    Ok(Turn::default().figure("Memory of an idle broker", resident, "MiB", Under(25.0)))
}

pub async fn bulk(
    side: &mut Side,
    seconds: f64,
    kibibytes: u32,
    machine: &Machine,
) -> Result<Turn> {
    let load = Load { record_bytes: kibibytes << 10, ..Load::new(Pace::FlatOut) };
    forget_peaks(&side.cluster)?;
    let Exchange { write, read } = side.exchange(load, seconds, &[]).await?;
    let peak = peak_resident_bytes(&side.cluster)? / MEBIBYTE;
    let writing = format!("Write, {kibibytes} KiB");
    let reading = format!("Read from the start, {kibibytes} KiB");
    let share = 100.0 * 3.0 * speed(&write) / machine.ceiling();
    Ok(Turn::default()
        .figure(&writing, speed(&write), "MiB/s", AtLeast(1.3))
        .figure(&format!("{writing}: three copies, of the disk's ceiling"), share, "%", Over(85.0))
        .figure(&format!("{writing}: CPU"), cost(&write), "s/GiB", AtMost(0.6))
        .figure(&format!("{writing}: peak memory"), peak, "MiB", AtMost(0.1))
        .figure(&reading, speed(&read), "MiB/s", AtLeast(1.0))
        .figure(&format!("{reading}: CPU"), cost(&read), "s/GiB", AtMost(0.6))
        .shares(&writing, &write)
        .shares(&reading, &read))
}

pub async fn single(side: &mut Side, seconds: f64) -> Result<Turn> {
    let write = side.exchange(Load::new(Pace::OneAtATime), seconds, &[]).await?.write;
    Ok(Turn::default()
        .figure("One record at a time: p99", write.0.p99_ms, "ms", AtMost(0.5))
        .figure("One record at a time: CPU", record_cost(&write), "s/100,000", AtMost(0.6))
        .shares("One record at a time", &write))
}

pub async fn steady(side: &mut Side, seconds: f64, rate: u32) -> Result<Turn> {
    let write = side.exchange(Load::new(Pace::PerSecond(rate)), seconds, &[]).await?.write;
    let name = format!("{rate} records a second");
    Ok(Turn::default()
        .figure(&format!("{name}: p99"), write.0.p99_ms, "ms", AtMost(0.5))
        .shares(&name, &write))
}

pub async fn tail(side: &mut Side, seconds: f64, rate: u32) -> Result<Turn> {
    let load = Load { readers: TAIL_READERS, ..Load::new(Pace::PerSecond(rate)) };
    let write = side.exchange(load, seconds, &[]).await?.write;
    Ok(Turn::default()
        .figure("Read at the tail: p99 from the write", write.0.p99_ms, "ms", AtMost(1.0))
        .figure("Read at the tail: CPU", record_cost(&write), "s/100,000", AtMost(0.6))
        .shares("Read at the tail", &write))
}

pub async fn zstd(side: &mut Side, seconds: f64) -> Result<Turn> {
    let load = Load { zstd: true, ..Load::new(Pace::FlatOut) };
    Ok(no_slower("Write, zstd", &side.exchange(load, seconds, &[]).await?.write))
}

pub async fn caching(side: &mut Side, seconds: f64) -> Result<Turn> {
    let is_ours = side.cluster.flavor() == Flavor::Evenkeel;
    let configs = Vec::from_iter(is_ours.then_some(("write.caching", "true")));
    let bulk = side.exchange(Load::new(Pace::FlatOut), seconds, &configs).await?.write;
    let single = side.exchange(Load::new(Pace::OneAtATime), seconds, &configs).await?.write;
    let name = "Write, write.caching";
    Ok(Turn::default()
        .figure(name, speed(&bulk), "MiB/s", AtLeast(1.75))
        .figure(&format!("{name}: CPU"), cost(&bulk), "s/GiB", AtMost(0.45))
        .figure("One at a time, write.caching: p99", single.0.p99_ms, "ms", AtMost(0.5))
        .shares(name, &bulk))
}

/// Evenkeel keeps its default, which syncs too.
pub async fn flush(side: &mut Side, seconds: f64, partitions: i32, target: f64) -> Result<Turn> {
    let is_kafka = side.cluster.flavor() == Flavor::ApacheKafka;
    let configs = Vec::from_iter(is_kafka.then_some(("flush.messages", "1")));
    let load = Load { partitions, ..Load::new(Pace::FlatOut) };
    let write = side.exchange(load, seconds, &configs).await?.write;
    let name = format!("Write to {partitions} partitions, both syncing");
    Ok(Turn::default().figure(&name, speed(&write), "MiB/s", AtLeast(target)).shares(&name, &write))
}

pub async fn keyed(side: &mut Side, seconds: f64, partitions: i32, rate: u32) -> Result<Turn> {
    let load = |pace: Pace| Load { partitions, ..Load::new(pace) };
    let bulk = side.exchange(load(Pace::FlatOut), seconds, &[]).await?.write;
    settle_disk().await?;
    let steady = side.exchange(load(Pace::PerSecond(rate)), seconds, &[]).await?.write;
    let name = format!("Write to {partitions} partitions");
    Ok(no_slower(&name, &bulk)
        .figure(&format!("{name}: CPU"), cost(&bulk), "s/GiB", AtMost(0.6))
        .figure(
            &format!("{name}, {rate} records a second: p99"),
            steady.0.p99_ms,
            "ms",
            AtMost(0.5),
        ))
}

pub async fn keyed_caching(side: &mut Side, seconds: f64, partitions: i32) -> Result<Turn> {
    let load = Load { partitions, ..Load::new(Pace::FlatOut) };
    let synced = side.exchange(load, seconds, &[]).await?.write;
    settle_disk().await?;
    let cached = side.exchange(load, seconds, &[("write.caching", "true")]).await?.write;
    let name = format!("Write to {partitions} partitions, against write.caching");
    Ok(Turn::default().figure(&name, speed(&synced) / speed(&cached), "times", Over(0.7)))
}

pub async fn tls(side: &mut Side, seconds: f64) -> Result<Turn> {
    let Exchange { write, read } = side.exchange(Load::new(Pace::FlatOut), seconds, &[]).await?;
    let reading = "Read from the start, TLS";
    Ok(no_slower("Write, TLS", &write)
        .figure(reading, speed(&read), "MiB/s", AtLeast(1.0))
        .shares(reading, &read))
}

fn no_slower(name: &str, write: &(Report, Usage)) -> Turn {
    Turn::default().figure(name, speed(write), "MiB/s", AtLeast(1.0)).shares(name, write)
}

fn speed((report, _): &(Report, Usage)) -> f64 {
    report.bytes / MEBIBYTE / report.seconds
}

fn cost((report, usage): &(Report, Usage)) -> f64 {
    usage.cpu_seconds / (report.bytes / GIBIBYTE)
}

fn record_cost((report, usage): &(Report, Usage)) -> f64 {
    usage.cpu_seconds / (report.records / 100_000.0)
}
