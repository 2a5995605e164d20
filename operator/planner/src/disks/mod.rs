//! Brokers with several log directories: what each holds, and which have room.

mod arrange;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::arrange::{Arrangement, Relocation, Wishes, arrange};
use crate::{Broker, BrokerId, Disk, Partition, Snapshot};

/// What one log directory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// How many replicas.
    pub replicas: usize,
    /// Their size, and that of the copies on their way into it.
    pub bytes: u64,
}

/// By broker and path, for the brokers that have several.
pub fn contents(snapshot: &Snapshot) -> BTreeMap<(BrokerId, &str), Contents> {
    let mut all = BTreeMap::<_, Contents>::new();
    for partition in &snapshot.partitions {
        for (&id, path) in &partition.log_dirs {
            let held = all.entry((id, path.as_str())).or_default();
            held.replicas += 1;
            held.bytes = held.bytes.saturating_add(partition.bytes_held_on(id));
        }
        for (&id, future) in &partition.future_replicas {
            let held = all.entry((id, future.path.as_str())).or_default();
            held.bytes = held.bytes.saturating_add(future.size_bytes);
        }
    }
    all
}

/// Marks the directories that share a volume. Kafka doesn't say which do: each reports all of it.
///
/// Equal disks look alike too while they are empty. But directories that look alike though they
/// hold records, and whose used space would cover all those records, are one volume.
pub fn find_shared_volumes(snapshot: &mut Snapshot) {
    if !snapshot.brokers.iter().any(Broker::has_several_disks) {
        return;
    }
    let contents = contents(snapshot);
    let mut shared = Vec::new();
    for (at, broker) in snapshot.brokers.iter().enumerate() {
        let held = |disk: &Disk| contents.get(&(broker.id, &*disk.path)).map_or(0, |it| it.bytes);
        for (place, disk) in broker.disks.iter().enumerate() {
            let alike = || broker.disks.iter().filter(|other| other.looks_like(disk));
            let together = alike().map(held).fold(0, u64::saturating_add);
            let used =
                disk.capacity_bytes.unwrap_or(0).saturating_sub(disk.free_bytes.unwrap_or(0));
            let is_telling = together >= (4 * disk.slack()).max(1 << 20) && used >= together;
            let first = alike().next().filter(|first| is_telling && first.path != disk.path);
            shared.push((at, place, first.map(|first| first.path.clone())));
        }
    }
    for (at, place, first) in shared {
        snapshot.brokers[at].disks[place].same_volume_as = first;
    }
}

impl Broker {
    /// Whether it matters which of its disks a replica is on.
    pub fn has_several_disks(&self) -> bool {
        self.disks.len() > 1
    }

    /// The paths of its log directories that are offline.
    pub(crate) fn failed_disks(&self) -> impl Iterator<Item = &str> {
        self.disks.iter().filter(|disk| disk.failed).map(|disk| disk.path.as_str())
    }

    /// One of its log directories.
    pub fn disk(&self, path: &str) -> Option<&Disk> {
        self.disks.iter().find(|disk| disk.path == path)
    }

    /// The capacity and the free space of its working disks, if they all report them.
    pub fn disks_in_sum(&self) -> [Option<u64>; 2] {
        let volumes = || self.disks.iter().filter(|it| !it.failed && it.same_volume_as.is_none());
        let sum = |bytes: fn(&Disk) -> Option<u64>| {
            volumes().next()?;
            volumes().try_fold(0, |sum: u64, disk| Some(sum.saturating_add(bytes(disk)?)))
        };
        [sum(|disk| disk.capacity_bytes), sum(|disk| disk.free_bytes)]
    }

    /// What is free on the volumes whose directories are all cordoned.
    pub(crate) fn cordoned_free_bytes(&self) -> u64 {
        let is_open = |volume| self.disks.iter().any(|it| it.volume() == volume && it.is_open());
        let closed = self.disks.iter().filter(|it| it.cordoned && it.same_volume_as.is_none());
        let free = closed.filter(|it| !is_open(it.volume())).filter_map(|it| it.free_bytes);
        free.fold(0, u64::saturating_add)
    }

    /// The largest replica that one of its several disks can take.
    pub(crate) fn largest_room(&self) -> Option<u64> {
        let open = self.disks.iter().filter(|disk| disk.is_open());
        let most = open.map(|disk| disk.room().unwrap_or(u64::MAX)).max();
        self.has_several_disks().then(|| most.unwrap_or(0))
    }
}

impl Disk {
    /// Whether it may be given replicas.
    pub fn is_open(&self) -> bool {
        !self.failed && !self.cordoned
    }

    /// What moves may take of it.
    pub(crate) fn room(&self) -> Option<u64> {
        room(self.capacity_bytes, self.free_bytes)
    }

    /// Whether the two may be on one volume.
    pub(crate) fn looks_like(&self, other: &Self) -> bool {
        let apart = self.free_bytes.zip(other.free_bytes).map(|(a, b)| a.abs_diff(b));
        self.capacity_bytes == other.capacity_bytes && apart.is_some_and(|it| it <= self.slack())
    }

    /// Its first directory stands for a volume.
    pub(crate) fn volume(&self) -> &str {
        self.same_volume_as.as_ref().unwrap_or(&self.path)
    }

    /// What producers may write while a broker goes from one directory to the next.
    fn slack(&self) -> u64 {
        self.capacity_bytes.unwrap_or(0) / 100_000
    }
}

impl Snapshot {
    /// The failed disks of a broker whose working ones don't have this replica.
    pub fn failed_disks_under(&self, partition: &Partition, id: BrokerId) -> Option<String> {
        let broker = self.broker(id).filter(|broker| broker.has_several_disks())?;
        let paths = Vec::from_iter(broker.failed_disks()).join(" or ");
        (!paths.is_empty() && !partition.log_dirs.contains_key(&id)).then_some(paths)
    }
}

/// What moves may take of a disk.
pub(crate) fn room(capacity_bytes: Option<u64>, free_bytes: Option<u64>) -> Option<u64> {
    Some(free_bytes?.saturating_sub(headroom(capacity_bytes)))
}

/// What they leave to producers: a twentieth of it, or a gibibyte if that is less.
pub(crate) fn headroom(capacity_bytes: Option<u64>) -> u64 {
    (capacity_bytes.unwrap_or(0) / 20).min(1 << 30)
}
