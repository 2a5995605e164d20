//! Where to go instead, in answers that say "not here". It saves clients a Metadata request.

use evenkeel_metadata::{Address, BrokerId, ClusterState, PartitionId};
use kafka_protocol::ResponseError;

use crate::settings::Listener;

/// A partition's leader, and how to reach it.
#[derive(Clone, Copy)]
pub struct LeaderHint<'a> {
    pub id: BrokerId,
    pub epoch: i32,
    pub address: &'a Address,
    pub rack: Option<&'a str>,
}

impl<'a> LeaderHint<'a> {
    /// The hint that goes with `error_code`, if that calls for one and the leader is known.
    pub fn new(
        cluster: &'a ClusterState,
        listener: Listener,
        partition: PartitionId,
        error_code: i16,
    ) -> Option<Self> {
        let misdirected =
            [ResponseError::NotLeaderOrFollower.code(), ResponseError::FencedLeaderEpoch.code()];
        let placement =
            cluster.partition(partition).filter(|_| misdirected.contains(&error_code))?;
        let leader = cluster.broker(placement.leader?)?;
        let address = listener.address_of(leader)?;
        Some(Self { id: leader.id(), epoch: placement.leader_epoch, address, rack: leader.rack() })
    }
}
