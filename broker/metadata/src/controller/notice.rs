//! What the controller did that someone on call should be able to find out.

use derive_more::Display;

use crate::{BrokerId, DiskFault, FORMAT_FEATURE, FormatLevel, Wait};

/// A committed decision that is worth a line in the log.
#[derive(Clone, Debug, Display, PartialEq, Eq)]
pub enum Notice {
    /// A broker came back without a clean shutdown.
    #[display("broker {_0} did not shut down cleanly, and must catch up again")]
    UncleanRestart(BrokerId),
    /// A broker came back on another disk.
    #[display("broker {_0} has a new disk, and will refill")]
    Wiped(BrokerId),
    /// A broker was fenced without having asked for it.
    #[display("fenced broker {broker}: {cause}")]
    Fenced { broker: BrokerId, cause: &'static str },
    #[display("broker {_0} is up")]
    Unfenced(BrokerId),
    /// A broker's disk went bad, or with no fault, works again.
    #[display("the disk of broker {broker} {}", disk_news(*fault))]
    Disk { broker: BrokerId, fault: Option<DiskFault> },
    #[display("removed broker {_0} from the cluster")]
    Unregistered(BrokerId),
    /// These many partitions, such as `example`, have no leader for the same reason.
    #[display("{example}{} {wait}", and_others(partitions - 1))]
    Waiting { partitions: usize, example: String, wait: Wait },
    /// Records from `log_end` on are lost, if the brokers that were `passed_over` had any.
    #[display(
        "unclean election: broker {leader} leads {partition}, and any records from offset \
         {log_end} on that brokers {passed_over:?} held are lost"
    )]
    UncleanElection {
        partition: String,
        leader: BrokerId,
        log_end: i64,
        passed_over: Vec<BrokerId>,
    },
    /// Every replica that held all records stopped uncleanly, and may not have synced them.
    #[display(
        "broker {leader} leads {partition}, and committed records from offset {log_end} on may be \
         lost: it has write.caching, and every in-sync replica stopped uncleanly"
    )]
    CachedWritesMayBeLost { partition: String, leader: BrokerId, log_end: i64 },
    /// Every replica that held all records was restored from an older copy.
    #[display(
        "broker {leader} leads {partition}, and committed records from offset {log_end} on may be \
         lost: every in-sync replica was restored from an older copy"
    )]
    RestoredLeader { partition: String, leader: BrokerId, log_end: i64 },
    /// The format level was raised.
    #[display("{} is finalized at {_0}", FORMAT_FEATURE)]
    Finalized(FormatLevel),
    /// Leadership of these many partitions is being given back to their preferred replicas.
    #[display("giving {_0} partition(s) back to their preferred leaders")]
    Rebalancing(usize),
    /// One of Kafka's configs was set that does nothing here.
    #[display("{_0} has no effect in Evenkeel")]
    ConfigWithoutEffect(String),
}

impl Notice {
    /// Whether committed records may be lost.
    pub fn is_loss(&self) -> bool {
        matches!(
            self,
            Self::UncleanElection { .. }
                | Self::CachedWritesMayBeLost { .. }
                | Self::RestoredLeader { .. }
        )
    }

    /// Whether something is wrong, or may be.
    pub fn is_warning(&self) -> bool {
        !matches!(
            self,
            Self::Unfenced(_)
                | Self::Disk { fault: None, .. }
                | Self::Unregistered(_)
                | Self::Rebalancing(_)
                | Self::Finalized(_)
        )
    }
}

fn disk_news(fault: Option<DiskFault>) -> String {
    let Some(fault) = fault else { return "works again".to_owned() };
    let state = if fault == DiskFault::Full { "full" } else { "unusable" };
    format!("is {state}, so it leaves each ISR that has a healthy replica")
}

fn and_others(others: usize) -> String {
    if others == 0 { String::new() } else { format!(", like {others} other partition(s),") }
}
