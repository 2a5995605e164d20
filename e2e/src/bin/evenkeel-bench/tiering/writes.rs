//! Writes at full speed, with no store, with a directory in memory, and with MinIO on the same machine.

use anyhow::Result;
use evenkeel_e2e::{Cluster, ClusterBuilder, Minio};

use super::with_directory;
use crate::figures::{MEBIBYTE, Spread, print_heading};
use crate::load::{Length, Load, Pace};
use crate::usage::settle_disk;

const SECONDS: f64 = 8.0;

pub async fn measure(rounds: u16) -> Result<()> {
    let mut turns = [const { Vec::new() }; 3];
    for _ in 0..rounds {
        turns[0].push(write(Cluster::evenkeel(3)).await?);
        let store = tempfile::tempdir_in("/dev/shm")?;
        turns[1].push(write(with_directory(Cluster::evenkeel(3), &store)).await?);
        drop(store);
        let minio = Minio::start().await?;
        turns[2].push(write(Cluster::evenkeel(3).store(&minio)).await?);
    }
    print_heading(&["Store", "Writes", "Against none", "Uploaded when they end"]);
    for (name, own) in ["None", "A directory in memory", "MinIO"].into_iter().zip(&turns) {
        let speed = Spread::of(own.iter().map(|it| it.0)).show("MiB/s");
        let ratio = Spread::of(own.iter().zip(&turns[0]).map(|(own, plain)| own.0 / plain.0));
        let uploaded = Spread::of(own.iter().map(|it| it.1)).show("%");
        println!("| {name} | {speed} | {} | {uploaded} |", ratio.show(""));
    }
    Ok(())
}

/// The speed, and the percentage of records that are uploaded right after the last write.
async fn write(builder: ClusterBuilder) -> Result<(f64, f64)> {
    let (cluster, load) = (builder.start().await?, Load::new(Pace::FlatOut));
    let client = cluster.client();
    client.create_topic("written", load.partitions, 3, &[]).await?;
    client.wait_until_in_sync("written").await?;
    settle_disk().await?;
    let (report, _) = load.write(&cluster, "written", Length::Seconds(SECONDS)).await?;
    let mut uploaded = 0;
    for partition in 0..load.partitions {
        uploaded += client.last_uploaded_offset("written", partition).await? + 1;
    }
    load.verify(&cluster, "written", &report).await?;
    Ok((report.bytes / MEBIBYTE / report.seconds, 100.0 * uploaded as f64 / report.records))
}
