//! Finds the running copies that would fill a disk. Kafka takes a full one offline, with every replica on it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::Engine;
use crate::{BrokerId, Snapshot, disks, words};

impl Engine<'_> {
    /// Room goes first to other tools' copies, which we never cancel, then to those nearest their end.
    pub(super) fn find_overflows(&self) -> BTreeSet<(usize, BrokerId)> {
        let between_disks = self.record.disk_moves.iter().map(|it| &it.key);
        let ours: HashSet<_> =
            self.record.moves.iter().map(|it| &it.key).chain(between_disks).collect();
        let mut copies = Vec::new();
        for (at, partition) in self.snapshot.partitions.iter().enumerate() {
            for (id, path, missing) in partition.copies() {
                copies.push((ours.contains(&partition.key()), missing, at, id, path));
            }
        }
        copies.sort_unstable();

        let (mut spare, mut overflows) = (BTreeMap::new(), BTreeSet::new());
        for (is_ours, missing, at, id, path) in copies {
            let Some((volume, bytes)) = spare_bytes(self.snapshot, id, path) else { continue };
            let spare = spare.entry((id, volume)).or_insert(bytes);
            if is_ours && missing > *spare {
                overflows.insert((at, id));
            } else {
                *spare = spare.saturating_sub(missing);
            }
        }
        overflows
    }

    /// Warns once if a copy of the partition would fill this broker's disk, and says whether it would.
    pub(super) fn warn_of_overflow(
        &mut self,
        at: usize,
        id: BrokerId,
        plan: Option<usize>,
    ) -> bool {
        let overflows = self.overflows.contains(&(at, id));
        let partition = &self.snapshot.partitions[at];
        if overflows && self.memory.is_new(("overflow", &partition.key(), id), self.now) {
            let name = words::name(partition);
            let message =
                format!("The move of {name} can't go on: it would fill a disk of broker {id}");
            self.emit(plan, true, "DiskWouldFill", message);
        }
        overflows
    }
}

/// A directory's volume, and what copies may still take of it. They may use half of the headroom
/// that starting them left, so that a few writes cancel nothing.
fn spare_bytes<'a>(
    snapshot: &'a Snapshot,
    id: BrokerId,
    path: Option<&str>,
) -> Option<(&'a str, u64)> {
    let broker = snapshot.broker(id)?;
    let (volume, capacity, free) = match broker.has_several_disks() {
        true => broker.disk(path?).map(|it| (it.volume(), it.capacity_bytes, it.free_bytes))?,
        // Only Evenkeel's brokers report a full disk, and they copy nothing onto it.
        false => ("", broker.capacity_bytes, broker.free_bytes.filter(|&bytes| bytes > 0)),
    };
    Some((volume, free?.saturating_sub(disks::headroom(capacity) / 2)))
}
