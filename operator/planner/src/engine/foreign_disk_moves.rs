//! The moves between a broker's disks that another tool started. They are left to finish.

use super::{Engine, disk_moves::report, problem::Problem, tally::Tally};
use crate::{BrokerId, MoveReport, Partition, words};

impl Engine<'_> {
    pub(super) fn is_our_disk_move(&self, partition: &Partition, id: BrokerId) -> bool {
        self.disk_moves.iter().any(|it| {
            it.broker == id
                && it.key.partition == partition.partition
                && it.key.topic == partition.topic
        })
    }

    pub(super) fn has_foreign_disk_move(&self, id: BrokerId) -> bool {
        let mut partitions = self.snapshot.partitions.iter();
        partitions.any(|it| it.future_replicas.contains_key(&id) && !self.is_our_disk_move(it, id))
    }

    /// Has the plan wait for the replica's move to the directory `to`.
    pub(super) fn await_foreign_disk_move(
        &self,
        at: usize,
        (id, to): (BrokerId, &str),
        tally: &mut Tally,
    ) {
        let partition = &self.snapshot.partitions[at];
        tally.between_disks.entry(at).or_insert(false);
        let report = report(partition, (id, to), partition.bytes_missing_between_disks(id), None);
        tally.moves.push(MoveReport { reason: Some(words::FOREIGN.into()), ..report });
        if self.why_stuck_between_disks(partition, id).is_some() {
            tally.add_problem(words::name(partition), Problem::foreign_move());
        }
    }
}
