//! What the soak does to brokers. None of it excuses the loss of an acknowledged record.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_e2e::{BrokerId, Cluster};

use super::load::Load;
use crate::network::Network;

/// One kind of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Kill,
    KillTwo,
    KillAll,
    Terminate,
    Pause,
    Wipe,
    /// No packet passes between one broker and the others.
    Isolate,
    /// The same between two brokers and three.
    Split,
    /// One broker's packets arrive, but it gets none.
    Deafen,
    /// One broker's own connections work, but none that others open to it.
    BlockInbound,
    /// The reverse.
    BlockOutbound,
    PowerCut,
    PowerCutTwo,
    PowerCutAll,
    /// Writes must go on while the disk is bad, as for the next two.
    FullDisk,
    FrozenDisk,
    DeadDisk,
    /// A freeze that may end before anyone acts on it.
    BriefFreeze,
    /// A voter's disk is copied, and put back later.
    Restore,
}

impl Fault {
    /// The kinds that need no more than processes and a network.
    pub const BASIC: [Self; 11] = [
        Self::Kill,
        Self::KillTwo,
        Self::KillAll,
        Self::Terminate,
        Self::Pause,
        Self::Wipe,
        Self::Isolate,
        Self::Split,
        Self::Deafen,
        Self::BlockInbound,
        Self::BlockOutbound,
    ];

    /// The kinds that need each broker to have a file system of its own.
    pub const OF_DISKS: [Self; 8] = [
        Self::PowerCut,
        Self::PowerCutTwo,
        Self::PowerCutAll,
        Self::FullDisk,
        Self::FrozenDisk,
        Self::DeadDisk,
        Self::BriefFreeze,
        Self::Restore,
    ];

    /// Strikes `victim`, and `second` if it takes two. After `length`, undoes it all.
    pub async fn play(
        self,
        cluster: &mut Cluster,
        network: &Network,
        load: &mut Load,
        [victim, second]: [BrokerId; 2],
        length: Duration,
    ) -> Result<()> {
        let others = network.all_but(&[victim]);
        let mut snapshot = None;
        match self {
            Self::Kill => cluster.kill(victim)?,
            Self::KillTwo => cluster.kill(victim).and_then(|()| cluster.kill(second))?,
            Self::KillAll => cluster.kill_all()?,
            Self::Terminate => cluster.stop(victim).await?,
            Self::Pause => cluster.pause(victim)?,
            Self::Wipe => cluster.kill(victim).and_then(|()| cluster.wipe(victim))?,
            Self::Isolate => network.cut_off(&[victim]).await?,
            Self::Split => network.cut_off(&[victim, second]).await?,
            Self::Deafen => network.drop_packets(&others, victim, None).await?,
            Self::BlockInbound => {
                network
                    .drop_packets(&others, victim, Some(&internal_port(cluster, victim)?))
                    .await?
            }
            Self::BlockOutbound => {
                for other in others {
                    network
                        .drop_packets(&[victim], other, Some(&internal_port(cluster, other)?))
                        .await?;
                }
            }
            Self::PowerCut => cluster.cut_power(&[victim]).await?,
            Self::PowerCutTwo => cluster.cut_power(&[victim, second]).await?,
            Self::PowerCutAll => cluster.cut_power(&cluster.ids()).await?,
            Self::FullDisk => cluster.disk(victim).fill()?,
            Self::FrozenDisk | Self::BriefFreeze => cluster.disk(victim).freeze()?,
            Self::DeadDisk => cluster.disk(victim).shut_down()?,
            Self::Restore => snapshot = Some(cluster.disk(victim).copy().await?),
        }
        tokio::time::sleep(length).await;
        if matches!(self, Self::FullDisk | Self::FrozenDisk | Self::DeadDisk | Self::Restore) {
            load.wait_for_progress().await?;
        }
        match self {
            Self::Pause => cluster.resume(victim)?,
            Self::FullDisk => cluster.disk(victim).free()?,
            Self::FrozenDisk | Self::BriefFreeze => cluster.disk(victim).thaw()?,
            Self::DeadDisk => {
                cluster.kill(victim)?;
                cluster.disk(victim).remount().await?;
            }
            _ => {}
        }
        if let Some(snapshot) = snapshot {
            cluster.kill(victim)?;
            cluster.disk(victim).restore(&snapshot).await?;
        }
        network.heal().await?;
        cluster.start_all().await
    }
}

fn internal_port(cluster: &Cluster, id: BrokerId) -> Result<String> {
    Ok(cluster
        .broker(id)
        .internal_address()
        .rsplit_once(':')
        .context("an address has a port")?
        .1
        .into())
}
