//! Takes a broker whose disk is bad out of its ISRs, wherever a healthy in-sync replica remains.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Controller, Notice};
use crate::error::refuse;
use crate::{ApiError, BrokerId, DiskFault, DiskReport, MetadataRecord, PartitionId, Reply};

/// A broker repeats any report but `Sound` several times in this long. So a new controller waits as
/// long before it takes silence for health.
const REPORT_COUNTS_FOR: Duration = Duration::from_millis(800);

/// What the controller has heard lately. None of it is stored.
#[derive(Debug)]
pub(super) struct Disks {
    informed_at: Instant,
    doubted_until: BTreeMap<BrokerId, Instant>,
    unusable_since: BTreeMap<BrokerId, Instant>,
}

impl Disks {
    pub fn new(now: Instant) -> Self {
        let (doubted_until, unusable_since) = Default::default();
        Self { informed_at: now + REPORT_COUNTS_FOR, doubted_until, unusable_since }
    }
}

impl Controller {
    pub(super) fn note_disk(
        &mut self,
        broker: BrokerId,
        report: DiskReport,
    ) -> Result<Reply, ApiError> {
        if self.state().format_level() < 2 {
            refuse!(UnsupportedVersion, "Reports of disks need a finalized upgrade.");
        }
        let fault = match report {
            DiskReport::Doubtful => {
                self.disks.doubted_until.insert(broker, self.now + REPORT_COUNTS_FOR);
                return Ok(Reply::Done);
            }
            DiskReport::Sound => None,
            DiskReport::Bad(fault) => Some(fault),
        };
        if fault == Some(DiskFault::Unusable) {
            self.disks.unusable_since.entry(broker).or_insert(self.now);
        } else {
            self.disks.unusable_since.remove(&broker);
        }
        if self.state().disk_fault(broker) != fault {
            self.draft.write(MetadataRecord::DiskFault { broker, fault });
            self.draft.notice(Notice::Disk { broker, fault });
        }
        if fault.is_some() && self.now >= self.disks.informed_at {
            self.remove_from_isrs(broker);
        }
        Ok(Reply::Done)
    }

    /// For how long a broker has been of no use as a voter.
    pub(super) fn disk_unusable_for(&self, broker: BrokerId) -> Option<Duration> {
        let since = self.disks.unusable_since.get(&broker);
        let is_so = self.state().disk_fault(broker) == Some(DiskFault::Unusable);
        since.filter(|_| is_so).map(|since| self.now.duration_since(*since))
    }

    fn remove_from_isrs(&mut self, broker: BrokerId) {
        let state = self.state().clone();
        for (id, partition) in state.partitions_on(broker) {
            if partition.isr.contains(&broker)
                && !state.can_store(broker, id.topic)
                && partition.isr.iter().any(|&other| self.can_take_over(other, id))
            {
                self.change(id, |partition| partition.leave_isr(broker));
            }
        }
    }

    /// A stall that all disks share is noticed by each at a different moment, and must depose nobody.
    fn can_take_over(&self, broker: BrokerId, id: PartitionId) -> bool {
        self.state().is_active(broker)
            && self.state().can_store(broker, id.topic)
            && self.disks.doubted_until.get(&broker).is_none_or(|until| *until <= self.now)
    }
}
