//! What one broker carries, in the six measures that are evened out.

use serde::Serialize;

use crate::Partition;

/// The sums over a broker's replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holding {
    pub replicas: u64,
    pub leaders: u64,
    /// The size of its replicas.
    pub bytes: u64,
    /// What is written to its replicas.
    pub bytes_in_per_second: u64,
    /// What producers send it.
    pub leader_bytes_in_per_second: u64,
    /// What consumer groups read from it.
    pub leader_bytes_out_per_second: u64,
}

impl Holding {
    pub(crate) fn add(&mut self, partition: &Partition, leads: bool) {
        self.replicas += 1;
        self.bytes = self.bytes.saturating_add(partition.size_bytes);
        self.bytes_in_per_second =
            self.bytes_in_per_second.saturating_add(partition.bytes_in_per_second);
        if leads {
            self.leaders += 1;
            self.leader_bytes_in_per_second =
                self.leader_bytes_in_per_second.saturating_add(partition.bytes_in_per_second);
            self.leader_bytes_out_per_second =
                self.leader_bytes_out_per_second.saturating_add(partition.bytes_out_per_second);
        }
    }
}
