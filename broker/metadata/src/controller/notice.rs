//! What the controller did that someone on call should be able to find out.

use std::fmt;

use crate::{BrokerId, DiskFault, FORMAT_FEATURE, FormatLevel, Wait};

/// A committed decision that is worth a line in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A broker came back without a clean shutdown.
    UncleanRestart(BrokerId),
    /// A broker came back on another disk.
    Wiped(BrokerId),
    /// A broker was fenced without having asked for it.
    Fenced {
        broker: BrokerId,
        cause: &'static str,
    },
    Unfenced(BrokerId),
    /// A broker's disk went bad, or with no fault, works again.
    Disk {
        broker: BrokerId,
        fault: Option<DiskFault>,
    },
    Unregistered(BrokerId),
    /// These many partitions, such as `example`, have no leader for the same reason.
    Waiting {
        partitions: usize,
        example: String,
        wait: Wait,
    },
    /// Records from `log_end` on are lost, if the brokers that were `passed_over` had any.
    UncleanElection {
        partition: String,
        leader: BrokerId,
        log_end: i64,
        passed_over: Vec<BrokerId>,
    },
    /// Every replica that held all records stopped uncleanly, and may not have synced them.
    CachedWritesMayBeLost {
        partition: String,
        leader: BrokerId,
        log_end: i64,
    },
    /// Every replica that held all records was restored from an older copy.
    RestoredLeader {
        partition: String,
        leader: BrokerId,
        log_end: i64,
    },
    /// The format level was raised.
    Finalized(FormatLevel),
    /// Leadership of these many partitions is being given back to their preferred replicas.
    Rebalancing(usize),
    /// One of Kafka's configs was set that does nothing here.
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

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UncleanRestart(broker) => {
                write!(f, "broker {broker} did not shut down cleanly, and must catch up again")
            }
            Self::Wiped(broker) => write!(f, "broker {broker} has a new disk, and will refill"),
            Self::Fenced { broker, cause } => write!(f, "fenced broker {broker}: {cause}"),
            Self::Unfenced(broker) => write!(f, "broker {broker} is up"),
            Self::Disk { broker, fault: None } => {
                write!(f, "the disk of broker {broker} works again")
            }
            Self::Disk { broker, fault: Some(fault) } => write!(
                f,
                "the disk of broker {broker} is {}, so it leaves each ISR that has a healthy replica",
                if *fault == DiskFault::Full { "full" } else { "unusable" }
            ),
            Self::Unregistered(broker) => write!(f, "removed broker {broker} from the cluster"),
            Self::Waiting { partitions: 1, example, wait } => write!(f, "{example} {wait}"),
            Self::Waiting { partitions, example, wait } => {
                write!(f, "{example}, like {} other partition(s), {wait}", partitions - 1)
            }
            Self::UncleanElection { partition, leader, log_end, passed_over } => write!(
                f,
                "unclean election: broker {leader} leads {partition}, and any records from offset \
                 {log_end} on that brokers {passed_over:?} held are lost"
            ),
            Self::CachedWritesMayBeLost { partition, leader, log_end } => write!(
                f,
                "broker {leader} leads {partition}, and committed records from offset {log_end} on \
                 may be lost: it has write.caching, and every in-sync replica stopped uncleanly"
            ),
            Self::RestoredLeader { partition, leader, log_end } => write!(
                f,
                "broker {leader} leads {partition}, and committed records from offset {log_end} on \
                 may be lost: every in-sync replica was restored from an older copy"
            ),
            Self::Finalized(level) => write!(f, "{FORMAT_FEATURE} is finalized at {level}"),
            Self::Rebalancing(partitions) => {
                write!(f, "giving {partitions} partition(s) back to their preferred leaders")
            }
            Self::ConfigWithoutEffect(name) => write!(f, "{name} has no effect in Evenkeel"),
        }
    }
}
