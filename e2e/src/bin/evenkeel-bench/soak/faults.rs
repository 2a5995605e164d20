//! What the soak does to brokers. None of it excuses the loss of an acknowledged record.

use std::time::Duration;

use anyhow::{Context, Result};
use evenkeel_e2e::{BrokerId, Cluster};

use super::network::Network;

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
}

impl Fault {
    /// Every kind.
    pub const ALL: [Self; 11] = [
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

    /// Strikes `victim`, and `second` if it takes two. After `length`, mends everything.
    pub async fn play(
        self,
        cluster: &mut Cluster,
        network: &Network,
        [victim, second]: [BrokerId; 2],
        length: Duration,
    ) -> Result<()> {
        let others = network.all_but(&[victim]);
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
        }
        tokio::time::sleep(length).await;
        if self == Self::Pause {
            cluster.resume(victim)?;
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
