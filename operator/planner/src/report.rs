//! What a pass has to say about each plan.

use std::time::Duration;

use derive_more::Display;
use serde::Serialize;

use crate::{BrokerId, Holding, PartitionKey, Safety};

/// How far the cluster is from one plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanReport {
    /// The verdict.
    pub state: State,
    /// What is happening, or what is wrong, where, and what to do.
    pub message: String,
    /// Its partitions, by state.
    pub partitions: Counts,
    /// Bytes still to copy, for running and waiting moves.
    pub bytes_remaining: u64,
    /// The time left, where it can be estimated.
    pub time_remaining: Option<Duration>,
    /// The rate that its running moves are held to.
    pub throttle: Option<u64>,
    /// Under `auto`, the broker with that rate, and why it is no higher. `None` while it rises.
    pub limiter: Option<(BrokerId, RateLimiter)>,
    /// At most a hundred moves in flight, stuck ones first; in a dry run, the first to start.
    pub moves: Vec<MoveReport>,
    /// Names the partitions that their first replica doesn't lead, if there are any.
    pub without_preferred_leader: Option<String>,
    /// Of the partitions that it covers.
    pub safety: Safety,
    /// Every check that fails, up to a hundred, where `message` has only the first few.
    pub problems: Vec<(Reason, String)>,
    /// Where the partitions that it has yet to move, or is moving, were.
    pub origins: Vec<(PartitionKey, Vec<BrokerId>)>,
    /// In a dry run, each broker. A partition's first replica counts as its leader.
    pub brokers: Vec<BrokerChange>,
}

/// What keeps a broker's rate from rising. Displays as what follows the broker's name.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum RateLimiter {
    #[display("takes longer to answer, or to commit writes, at a higher rate")]
    Latency,
    #[display("had a follower fall out of sync at a higher rate")]
    IsrShrank,
    #[display("is at maxThrottle")]
    MaxThrottle,
}

/// What a plan would do to one broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct BrokerChange {
    pub id: BrokerId,
    pub before: Holding,
    pub after: Holding,
}

impl PlanReport {
    /// The state's name in a condition.
    pub fn reason(&self) -> String {
        match self.state {
            State::Ready if self.safety.available.holds == Some(false) => "WritesRefused".into(),
            State::Ready => "InPlace".into(),
            State::Progressing(reason) | State::Held(reason) | State::Stalled(reason) => {
                reason.to_string()
            }
        }
    }
}

/// The verdict on a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The brokers agree with the plan.
    Ready,
    /// It is being worked on, or waits for a transient problem to clear.
    Progressing(Reason),
    /// There is work left, which its owner has asked not to be done.
    Held(Reason),
    /// It will not get there until a person acts or a fault clears.
    Stalled(Reason),
}

/// Why a plan is not ready. Of several, the one listed first is reported. Displays as its name.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    /// The plan's cluster doesn't exist.
    ClusterNotFound,
    /// The login lacks a permission.
    NotAuthorized,
    /// Another plan or tool wants something else.
    Conflict,
    /// The plan names a broker that the cluster doesn't have.
    UnknownBroker,
    /// The plan names a topic that doesn't exist, and doesn't create it.
    UnknownTopic,
    /// The plan names a partition beyond a topic's last.
    UnknownPartition,
    /// A topic's size or settings can't be had.
    InvalidConfig,
    /// A replication factor needs more brokers than may hold it.
    NotEnoughBrokers,
    /// A change would stop `acks=all` writes.
    BelowMinIsr,
    /// A broker has no room for a replica.
    NotEnoughDisk,
    /// The disk of a broker that is needed is full or has failed.
    DiskFailed,
    /// The cluster can't do what the plan asks.
    Unsupported,
    /// The cluster refused a move or an election.
    Refused,
    /// A broker that is needed doesn't run.
    BrokerDown,
    /// Brokers don't answer, or don't agree.
    ClusterUnreachable,
    /// A move doesn't gain on the producers at the allowed rate.
    ThrottleTooLow,
    /// A move doesn't gain, for no cause that can be seen.
    NoProgress,
    /// A dry run waits to hear whether the cluster would take its changes.
    Validating,
    /// Topics are being created or adjusted.
    UpdatingTopics,
    /// Replicas are being moved, or leaders elected.
    Moving,
    /// Running moves are being taken back.
    Cancelling,
    /// The mode is `Cancel`.
    Cancelled,
    /// The mode is `Pause`.
    Paused,
    /// The mode is `DryRun`.
    DryRun,
    /// The cluster is suspended.
    Suspended,
}

/// A plan's partitions, by state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// On the wanted brokers.
    pub in_place: usize,
    /// Being moved now.
    pub moving: usize,
    /// Not yet created, or their move has not started.
    pub waiting: usize,
}

impl Counts {
    /// All that the plan covers.
    pub fn total(&self) -> usize {
        self.in_place + self.moving + self.waiting
    }
}

/// One partition's move.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoveReport {
    /// Which partition.
    pub partition: PartitionKey,
    /// Its replicas before.
    pub from: Vec<BrokerId>,
    /// Its replicas after.
    pub to: Vec<BrokerId>,
    /// Where a move between a broker's disks goes, as `ID:PATH`.
    pub log_dir: Option<String>,
    /// The bytes that the whole move copies.
    pub bytes_total: u64,
    /// The bytes still to copy.
    pub bytes_remaining: u64,
    /// How long ago it last gained. `None` if it has not started.
    pub since_progress: Option<Duration>,
    /// Why it is stuck, or that it is another tool's.
    pub reason: Option<String>,
    /// It gains nothing on the producers, so its copy may grow without end.
    pub is_outrun: bool,
}

/// Something that happened in a pass, and is reported once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The id of the plan that it concerns, or `None` for the cluster.
    pub plan: Option<String>,
    /// Whether someone should look.
    pub warning: bool,
    /// One word in camel case.
    pub reason: &'static str,
    /// The details.
    pub message: String,
}
