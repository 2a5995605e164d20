//! Chooses the moves that empty some of a broker's disks, and even out the others.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{Broker, BrokerId, Disk, Snapshot};

/// A disk that is off its share by less than this part of its capacity is not worth a copy.
const NEGLIGIBLE: f64 = 0.02;
/// The same where capacities are unknown.
const NEGLIGIBLE_BYTES: f64 = (64 << 20) as f64;

/// What is wanted of the disks.
pub struct Wishes<'a> {
    /// The directories to empty.
    pub excluded: &'a BTreeSet<(BrokerId, String)>,
    /// How far a disk may be from its share of its broker's bytes. `None` moves only what must move.
    pub tolerance_percent: Option<u32>,
    /// Brokers that are gaining or losing replicas, whose disks are evened out afterwards.
    pub busy: &'a BTreeSet<BrokerId>,
    /// Whether the replica on a broker, of the partition at this place in the snapshot, may move.
    pub may_move: &'a dyn Fn(usize, BrokerId) -> bool,
}

/// One replica's new log directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocation<'a> {
    /// The partition's place in the snapshot.
    pub at: usize,
    /// The broker that has the replica, and keeps it.
    pub broker: BrokerId,
    /// The directory's path.
    pub to: &'a str,
}

/// The result of [`arrange`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arrangement<'a> {
    /// No replica moves twice.
    pub moves: Vec<Relocation<'a>>,
    /// The replicas in an excluded directory that no other disk of their broker has room for.
    pub blocked: Vec<(usize, BrokerId)>,
}

/// A disk as it will be.
struct Shelf<'a> {
    disk: &'a Disk,
    is_excluded: bool,
    bytes: u64,
    room: u64,
    /// The size and place of each replica that may move.
    movable: BTreeSet<(u64, usize)>,
}

/// A replica that is already moving between disks counts as having arrived.
pub fn arrange<'a>(snapshot: &'a Snapshot, wishes: &Wishes) -> Arrangement<'a> {
    let shelves_of = |broker: &'a Broker| {
        let shelf = |disk: &'a Disk| Shelf {
            disk,
            is_excluded: wishes.excluded.contains(&(broker.id, disk.path.clone())),
            bytes: 0,
            room: disk.room().unwrap_or(u64::MAX),
            movable: BTreeSet::new(),
        };
        (broker.id, Vec::from_iter(broker.disks.iter().filter(|it| !it.failed).map(shelf)))
    };
    let several = snapshot.brokers.iter().filter(|broker| broker.has_several_disks());
    let mut brokers: BTreeMap<_, _> = several.map(shelves_of).collect();
    for (at, partition) in snapshot.partitions.iter().enumerate() {
        for (&id, path) in &partition.log_dirs {
            let future = partition.future_replicas.get(&id);
            let path = future.map_or(path, |future| &future.path);
            let mut shelves = brokers.get_mut(&id).into_iter().flatten();
            let Some(shelf) = shelves.find(|it| it.disk.path == *path) else { continue };
            let bytes = partition.size_bytes;
            shelf.bytes = shelf.bytes.saturating_add(bytes);
            match future {
                Some(_) => {
                    let missing = partition.bytes_missing_between_disks(id);
                    shelf.room = shelf.room.saturating_sub(missing);
                }
                None if (wishes.may_move)(at, id) => _ = shelf.movable.insert((bytes, at)),
                None => {}
            }
        }
    }
    let mut result = Arrangement::default();
    for (broker, mut shelves) in brokers {
        result.empty(broker, &mut shelves);
        shelves.retain(Shelf::takes_replicas);
        let are_apart = shelves.iter().all(|it| it.disk.same_volume_as.is_none());
        // Kafka moves nothing between the disks of a broker that has a failed one.
        let is_whole = snapshot.broker(broker).is_some_and(|it| it.failed_disks().next().is_none());
        let is_free = are_apart && is_whole && !wishes.busy.contains(&broker);
        if let Some(percent) = wishes.tolerance_percent.filter(|_| is_free) {
            result.even_out(broker, &mut shelves, f64::from(percent) / 100.0);
        }
    }
    result
}

impl<'a> Arrangement<'a> {
    fn empty(&mut self, broker: BrokerId, shelves: &mut [Shelf<'a>]) {
        let excluded = shelves.iter_mut().filter(|it| it.is_excluded);
        let mut leaving = Vec::from_iter(excluded.flat_map(|it| std::mem::take(&mut it.movable)));
        leaving.sort_by_key(|&replica| Reverse(replica));
        for (bytes, at) in leaving {
            let fitting = shelves.iter_mut().filter(|it| it.takes_replicas() && it.room >= bytes);
            match fitting.min_by(|a, b| a.fill_with(bytes).total_cmp(&b.fill_with(bytes))) {
                Some(shelf) => self.put(broker, shelf, (bytes, at)),
                None => self.blocked.push((at, broker)),
            }
        }
    }

    /// Each move goes from a fuller disk to the emptiest, and leaves the two closer than they were.
    fn even_out(&mut self, broker: BrokerId, shelves: &mut [Shelf<'a>], tolerance: f64) {
        let total = |figure: fn(&Shelf) -> f64| shelves.iter().map(figure).sum::<f64>();
        let mean = total(|it| it.bytes as f64) / total(|it| it.weight());
        let is_off = |shelf: &Shelf, tolerance: f64| {
            let floor =
                shelf.disk.capacity_bytes.map_or(NEGLIGIBLE_BYTES, |it| it as f64 * NEGLIGIBLE);
            let share = mean * shelf.weight();
            (shelf.bytes as f64 - share).abs() > floor.max(share * tolerance)
        };
        while shelves.iter().any(|it| is_off(it, tolerance)) {
            shelves.sort_by(|a, b| a.fill_with(0).total_cmp(&b.fill_with(0)));
            let Some((to, fuller)) = shelves.split_first_mut() else { return };
            let helps = |from: &&mut Shelf| is_off(from, tolerance) || is_off(to, tolerance);
            let found = fuller
                .iter_mut()
                .rev()
                .filter(helps)
                .find_map(|from| Some((from.best_for(to)?, from)));
            // Other files may have filled the emptiest, which must not keep the rest uneven.
            let Some((replica, from)) = found else {
                return self.even_out(broker, fuller, tolerance);
            };
            from.movable.remove(&replica);
            from.bytes -= replica.0;
            self.put(broker, to, replica);
        }
    }

    fn put(&mut self, broker: BrokerId, shelf: &mut Shelf<'a>, (bytes, at): (u64, usize)) {
        (shelf.bytes, shelf.room) = (shelf.bytes.saturating_add(bytes), shelf.room - bytes);
        self.moves.push(Relocation { at, broker, to: &shelf.disk.path });
    }
}

impl Shelf<'_> {
    fn takes_replicas(&self) -> bool {
        self.disk.is_open() && !self.is_excluded
    }

    fn weight(&self) -> f64 {
        self.disk.capacity_bytes.unwrap_or(1).max(1) as f64
    }

    fn fill_with(&self, bytes: u64) -> f64 {
        (self.bytes as f64 + bytes as f64) / self.weight()
    }

    /// The replica that comes nearest to levelling the two, if it closes a fair part of the gap.
    fn best_for(&self, to: &Self) -> Option<(u64, usize)> {
        let gap = self.fill_with(0) - to.fill_with(0);
        let level = gap / (1.0 / self.weight() + 1.0 / to.weight());
        let ideal = (level as u64).min(to.room);
        let below = self.movable.range(..=(ideal, usize::MAX)).next_back();
        let above = self.movable.range((ideal, 0)..).next();
        let serves =
            |it: &&(u64, usize)| it.0 > 0 && it.0 <= to.room && (it.0 as f64) < 1.5 * level;
        below.into_iter().chain(above).filter(serves).min_by_key(|it| it.0.abs_diff(ideal)).copied()
    }
}
