//! Brokers on disks of their own.

use anyhow::Result;

use super::{BrokerId, Cluster};
use crate::disk::Disk;

impl Cluster {
    /// A broker's disk, in a cluster that was built with [`super::ClusterBuilder::disks`].
    pub fn disk(&self, id: BrokerId) -> &Disk {
        self.broker(id).disk.as_ref().expect("the cluster was built with disks")
    }

    /// Ends these brokers at one moment, and loses all that they had not synced.
    pub async fn cut_power(&mut self, ids: &[BrokerId]) -> Result<()> {
        // Stopped first, so that none sees its disk fail or another broker go.
        ids.iter().try_for_each(|&id| self.pause(id))?;
        ids.iter().try_for_each(|&id| self.disk(id).shut_down())?;
        ids.iter().try_for_each(|&id| self.kill(id))?;
        for &id in ids {
            self.disk(id).remount().await?;
        }
        Ok(())
    }

    pub(super) async fn attach_disk(&mut self, id: BrokerId) -> Result<()> {
        let Some(mebibytes) = self.spec.disk_mebibytes else { return Ok(()) };
        let disk = Disk::create(&self.dir().join(format!("disk-{id}")), mebibytes).await?;
        let broker = self.broker_mut(id);
        broker.data_dir = disk.path().join("data");
        broker.disk = Some(disk);
        Ok(())
    }
}
