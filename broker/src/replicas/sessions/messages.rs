//! The replication protocol between two brokers.
//!
//! The follower dials, sends an [`OpenSession`], and then [`FollowerReport`]s of the positions that changed. The
//! leader sends as many frames as the last [`Pull`] allows: each is a list of [`Part`]s, and then
//! their records in order.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_log::Slice;
use evenkeel_metadata::{BrokerEpoch, BrokerId, PartitionId};
use evenkeel_replication::{LeaderResponse, Position};
use serde::{Deserialize, Serialize};

use crate::outgoing::Outgoing;
use crate::replicas::throttle::Allowance;

/// A leader answers a pull by then even if it has nothing, which shows that it lives.
pub const LONGEST_PULL: Duration = Duration::from_secs(1);
/// Either side gives a connection up after this much silence.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// Peers have proved themselves, and one batch may be as large as its topic allows.
pub const MAX_FRAME_BYTES: usize = i32::MAX as usize;

#[derive(Debug, Serialize, Deserialize)]
pub struct OpenSession {
    pub follower: BrokerId,
    pub broker_epoch: BrokerEpoch,
    /// Whom the follower means to reach. An address can pass to another broker.
    pub leader: BrokerId,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FollowerReport {
    pub wanted: Vec<Wanted>,
    /// Partitions that this connection no longer carries.
    pub dropped: Vec<PartitionId>,
    /// Present once a frame has been dealt with, and its positions are in this report.
    pub pull: Option<Pull>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub id: PartitionId,
    pub position: Position,
    /// Whether the follower's throttle covers it.
    pub throttled: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pull {
    /// How many of this connection's frames the follower has dealt with.
    pub frames_done: u64,
    /// How many more may be on their way.
    pub window: u64,
    /// What the follower's throttle allows, if it has a rate.
    pub allowance: Option<Allowance>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Part {
    pub id: PartitionId,
    pub answer: LeaderResponse,
    pub records_bytes: usize,
    /// Whether the records count against the follower's throttle.
    pub throttled: bool,
}

/// The leader's frame. `records` has a slice for each part that claims bytes.
pub fn encode_parts(parts: &[Part], records: Vec<Slice>) -> io::Result<Outgoing> {
    let mut frame = Outgoing::begin_frame();
    postcard::to_io(parts, bytes::BufMut::writer(frame.bytes())).map_err(io::Error::other)?;
    records.into_iter().for_each(|slice| frame.push_records(slice));
    Ok(frame.end_frame())
}

/// The parts of a leader's frame, each with its records.
pub fn decode_parts(frame: &Bytes) -> io::Result<Vec<(Part, &[u8])>> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let (parts, mut rest): (Vec<Part>, _) =
        postcard::take_from_bytes(frame).map_err(|error| invalid(error.to_string()))?;
    let with_records = |part: Part| match rest.split_off(..part.records_bytes) {
        Some(records) => Ok((part, records)),
        None => Err(invalid("a replication frame is shorter than it claims".into())),
    };
    parts.into_iter().map(with_records).collect()
}
