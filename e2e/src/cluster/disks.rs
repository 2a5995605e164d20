//! Brokers on disks of their own.

use anyhow::{Context, Result};

use super::{BrokerId, Cluster};
use crate::disk::Disk;

impl Cluster {
    /// A broker's disk, in a cluster that was built with [`super::ClusterBuilder::disks`].
    pub fn disk(&self, id: BrokerId) -> &Disk {
        self.broker(id).disk.as_ref().expect("the cluster was built with disks")
    }

    /// Gives a broker of Apache Kafka's that has yet to start `count` disks, with a log directory on
    /// each, and returns those. Its metadata stays elsewhere, so any of them may fail.
    pub async fn give_log_disks(
        &mut self,
        id: BrokerId,
        count: usize,
        mebibytes: u64,
    ) -> Result<Vec<String>> {
        let mut disks = Vec::new();
        for number in 0..count {
            let mount_point = self.dir().join(format!("disk-{id}-{number}"));
            disks.push(Disk::create_beside(disks.last(), &mount_point, mebibytes).await?);
        }
        let log_dir = |disk: &Disk| disk.path().join("data").display().to_string();
        let paths = Vec::from_iter(disks.iter().map(log_dir));
        let enter = disks.last().context("a broker needs a disk")?.enter();
        let words = [enter.get_program()].into_iter().chain(enter.get_args());
        let broker = self.broker_mut(id);
        broker.wrapper = words.map(|word| word.to_string_lossy().into()).collect();
        broker.settings.insert("log.dirs".into(), paths.join(","));
        broker.settings.insert("metadata.log.dir".into(), broker.data_dir.display().to_string());
        self.log_disks.insert(id, disks);
        Ok(paths)
    }

    /// The disks of [`Self::give_log_disks`].
    pub fn log_disks(&self, id: BrokerId) -> &[Disk] {
        &self.log_disks[&id]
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
