//! What a follower and its leader tell each other about one partition.

use serde::{Deserialize, Serialize};

/// Where a follower's log stands. It asks for what comes next, and acknowledges what came before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The epoch of the leader that the follower believes in.
    pub leader_epoch: i32,
    /// Rises with each position, so that one overtaken on the network is ignored.
    pub serial: u64,
    /// The first offset that the follower would hold after a crash.
    pub log_start: i64,
    /// The next offset that the follower wants.
    pub log_end: i64,
    /// The leader epoch of the follower's last batch.
    pub last_epoch: Option<i32>,
    /// How far the follower counts toward the high watermark: what it has synced, or with
    /// `write.caching` its log end.
    pub safe_end: i64,
    /// The follower has compacted its log below this offset.
    pub compacted: i64,
}

/// The leader's offsets, which its followers mirror.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderOffsets {
    /// The first offset that the partition has, on either tier.
    pub log_start: i64,
    /// Records below this are committed.
    pub high_watermark: i64,
    /// Every replica has compacted its log below this offset.
    pub compacted_everywhere: i64,
}

/// What the follower must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Instruction {
    /// Append the records that come with this answer, if any, and take over these offsets.
    Append(LeaderOffsets),
    /// The logs diverge (KIP-101, KIP-279).
    Truncate {
        /// The leader's largest epoch that is not above the follower's last.
        epoch: i32,
        /// Where that epoch ends in the leader's log.
        end: i64,
    },
    /// The leader has deleted all that the logs share. Begin again, empty, at this offset.
    RestartAt(i64),
    /// Level 2. Like `Append`, with the offset below which the records are in the object store.
    AppendTiered(LeaderOffsets, i64),
    /// Level 2. Begin again, empty, from the `History` that comes in the place of records.
    RestartFromHistory,
}

impl Instruction {
    /// The leader's offsets, unless the follower must first drop records.
    pub fn offsets(&self) -> Option<LeaderOffsets> {
        match *self {
            Self::Append(offsets) | Self::AppendTiered(offsets, _) => Some(offsets),
            Self::Truncate { .. } | Self::RestartAt(_) | Self::RestartFromHistory => None,
        }
    }
}

/// A leader's answer to a [`Position`], with the epochs and the log end of that position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaderResponse {
    pub leader_epoch: i32,
    pub log_end: i64,
    pub last_epoch: Option<i32>,
    pub instruction: Instruction,
}

impl LeaderResponse {
    pub(crate) fn to(position: &Position, instruction: Instruction) -> Self {
        Self {
            leader_epoch: position.leader_epoch,
            log_end: position.log_end,
            last_epoch: position.last_epoch,
            instruction,
        }
    }
}
