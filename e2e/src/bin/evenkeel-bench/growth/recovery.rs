//! A lone broker that is killed just as a long write at full speed ends.

use std::time::Instant;

use anyhow::Result;

use super::start_cluster;
use crate::figures::{MEBIBYTE, digits};
use crate::load::{Length, Load, Pace};
use crate::probe::write_to_all;
use crate::usage::bytes_read;

pub const COLUMNS: &[&str] = &["Logs at kill -9", "Start, until each has taken a write", "Read"];

const TOPIC: &str = "load";

pub async fn measure(mebibytes: u32) -> Result<()> {
    let mut cluster = start_cluster(1).await?;
    let load = Load { record_bytes: 16 << 10, ..Load::new(Pace::FlatOut) };
    let client = cluster.client();
    client.create_topic(TOPIC, load.partitions, 1, &[]).await?;
    let length = Length::Bytes(f64::from(mebibytes) * MEBIBYTE);
    let (written, _) = load.write(&cluster, TOPIC, length).await?;
    cluster.kill(0)?;

    let began = Instant::now();
    cluster.spawn(0)?;
    write_to_all(&client, TOPIC, load.partitions as usize, None).await?;
    let (seconds, read) = (began.elapsed().as_secs_f64(), bytes_read(&cluster)?);
    load.verify(&cluster, TOPIC, &written).await?;
    println!("| {mebibytes} MiB | {} s | {} MiB |", digits(seconds), digits(read / MEBIBYTE));
    Ok(())
}
