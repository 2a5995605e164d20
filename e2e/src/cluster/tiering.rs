//! Waiting for a cluster's uploads and backups.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};

use super::Cluster;
use crate::wait::eventually;

impl Cluster {
    /// Kafka's id of the cluster.
    pub async fn id(&self) -> Result<String> {
        let id = self.client().metadata(Some(&[])).await?.cluster_id;
        Ok(id.context("it has no id")?.to_string())
    }

    /// Waits until a backup has all that was acknowledged before this call.
    pub async fn wait_for_backup(&self) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
        eventually("a new backup is complete", async || {
            for id in self.running() {
                if self
                    .metric(id, "evenkeel_backup_timestamp_seconds")
                    .await
                    .is_ok_and(|it| it > now)
                {
                    return Ok(());
                }
            }
            bail!("no broker shows one")
        })
        .await
    }

    /// Waits until no leader has any of the records on its disk that a topic has now.
    pub async fn wait_until_offloaded(&self, topic: &str) -> Result<()> {
        let client = self.client();
        let ends =
            eventually("the topic has ends", async || client.end_offsets(topic).await).await?;
        for (partition, end) in (0..).zip(ends) {
            eventually(&format!("{topic}-{partition} is in the store alone"), async || {
                let start = client.local_start_offset(topic, partition).await?;
                ensure!(start >= end, "the leader has offsets from {start}, and it ends at {end}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}
