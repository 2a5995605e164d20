//! The room on each disk, less what moves will take.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{BrokerId, Disk, Partition, Snapshot, disks};

/// The disk that each new replica goes to, on the brokers that have several.
pub(super) type Chosen<'a> = Vec<(BrokerId, &'a str)>;

pub(super) struct DiskSpace<'a> {
    /// A broker that reports no disks has one room for all.
    rooms: BTreeMap<BrokerId, Vec<Room<'a>>>,
}

struct Room<'a> {
    /// `None` unless the broker has several.
    disk: Option<&'a Disk>,
    is_excluded: bool,
    replicas: usize,
    bytes: u64,
    /// What is left if the disks that look like it turn out to be the same volume.
    certain: u64,
    /// What the moves that leave it will free.
    freeing: u64,
}

/// Where a replica fits.
#[derive(Clone, Copy)]
struct Choice<'a> {
    /// `None` unless the broker has several disks.
    path: Option<&'a str>,
    is_certain: bool,
}

/// Why a replica can't be given room now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shortage {
    Lacking(BrokerId),
    /// The moves ahead of it will show whether there is room.
    Uncertain,
}

impl<'a> DiskSpace<'a> {
    /// No replica goes to an `excluded` disk, unless its plan names that.
    pub fn new(snapshot: &'a Snapshot, excluded: &BTreeSet<&(BrokerId, String)>) -> Self {
        let contents = disks::contents(snapshot);
        let rooms = snapshot.brokers.iter().map(|broker| {
            let room = |disk: Option<&'a Disk>, bytes: Option<u64>| {
                let held = disk.and_then(|it| contents.get(&(broker.id, &*it.path)).copied());
                let disks::Contents { replicas, bytes: held } = held.unwrap_or_default();
                let is_excluded =
                    disk.is_some_and(|it| excluded.contains(&(broker.id, it.path.clone())));
                // Disks of unknown size count as vast and equal.
                let bytes = bytes.unwrap_or(u64::MAX - held);
                Room { disk, is_excluded, replicas, bytes, certain: bytes, freeing: 0 }
            };
            let open = broker.disks.iter().filter(|disk| disk.is_open());
            let rooms = match broker.has_several_disks() {
                true => open.map(|it| room(Some(it), it.room())).collect(),
                false => vec![room(None, disks::room(broker.capacity_bytes, broker.free_bytes))],
            };
            (broker.id, rooms)
        });
        let mut space = Self { rooms: rooms.collect() };
        for partition in &snapshot.partitions {
            partition.copies().for_each(|(id, path, missing)| space.consume(id, path, missing));
            let left = partition.removing.iter().chain(partition.future_replicas.keys());
            left.for_each(|&id| space.free(id, partition));
        }
        space
    }

    /// Sets room aside for a move, in the directories that its plan names, or else the roomiest.
    pub fn reserve(
        &mut self,
        partition: &Partition,
        wanted: &[BrokerId],
        named: Option<&BTreeMap<BrokerId, String>>,
    ) -> Result<Chosen<'a>, Shortage> {
        let size = partition.copy_bytes();
        let adding = wanted.iter().copied().filter(|id| !partition.replicas.contains(id));
        let choose = |id| {
            Ok((id, self.choose(id, named.and_then(|it| it.get(&id)).map(String::as_str), size)?))
        };
        let chosen: Vec<_> = adding.map(choose).collect::<Result<_, Shortage>>()?;
        for &(id, Choice { path, .. }) in &chosen {
            self.consume(id, path, size);
            let rooms = self.rooms.get_mut(&id).into_iter().flatten();
            rooms.filter(|it| it.may_be(path)).for_each(|it| it.replicas += 1);
        }
        let dropped = partition.replicas.iter().filter(|id| !wanted.contains(id));
        dropped.for_each(|&id| self.free(id, partition));
        // A move that waits keeps its room, so that those which can never fit are known at once.
        if chosen.iter().any(|(_, it)| !it.is_certain) {
            return Err(Shortage::Uncertain);
        }
        Ok(chosen.into_iter().filter_map(|(id, it)| Some((id, it.path?))).collect())
    }

    /// The same for a move between a broker's own disks.
    pub fn reserve_within(
        &mut self,
        partition: &Partition,
        id: BrokerId,
        to: &str,
    ) -> Result<(), Shortage> {
        let choice = self.choose(id, Some(to), partition.size_bytes)?;
        self.consume(id, Some(to), partition.size_bytes);
        self.free(id, partition);
        if choice.is_certain { Ok(()) } else { Err(Shortage::Uncertain) }
    }

    /// The one of a broker's several disks with the most room, if it surely has this much.
    pub fn roomiest(&self, id: BrokerId, bytes: u64) -> Option<&'a str> {
        self.choose(id, None, bytes).ok().filter(|it| it.is_certain)?.path
    }

    /// Whether the moves that leave a broker's disks make room for this much more on one of them.
    pub fn will_have_room(&mut self, id: BrokerId, named: Option<&str>, bytes: u64) -> bool {
        let mut rooms = self.rooms.get_mut(&id).into_iter().flatten().filter(|it| it.may_be(named));
        let Some(room) = rooms.find(|it| it.bytes.saturating_add(it.freeing) >= bytes) else {
            return false;
        };
        room.freeing -= bytes.saturating_sub(room.bytes);
        (room.bytes, room.certain) =
            (room.bytes.saturating_sub(bytes), room.certain.saturating_sub(bytes));
        true
    }

    fn choose(
        &self,
        id: BrokerId,
        named: Option<&str>,
        bytes: u64,
    ) -> Result<Choice<'a>, Shortage> {
        let rooms = self.rooms.get(&id).into_iter().flatten().filter(|it| it.may_be(named));
        let fitting = rooms.filter(|it| it.bytes >= bytes);
        // Empty replicas take no room yet, so they would all go to one disk, and fill it later.
        let crowd = |it: &Room| (bytes == 0).then_some((it.bytes > 0, Reverse(it.replicas)));
        let room = fitting.rev().max_by_key(|it| (it.certain >= bytes, crowd(it), it.bytes));
        let room = room.ok_or(Shortage::Lacking(id))?;
        Ok(Choice { path: room.disk.map(|it| &*it.path), is_certain: room.certain >= bytes })
    }

    /// With no `path`, the bytes may go to any of the broker's disks.
    fn consume(&mut self, id: BrokerId, path: Option<&str>, bytes: u64) {
        let Some(rooms) = self.rooms.get_mut(&id) else { return };
        let target = rooms.iter().find_map(|room| room.disk.filter(|it| Some(&*it.path) == path));
        for room in rooms {
            let (is_same, may_be_same) = match (room.disk, target) {
                (None, _) => (true, true),
                (Some(_), None) => (false, path.is_none()),
                (Some(disk), Some(it)) => (disk.volume() == it.volume(), disk.looks_like(it)),
            };
            room.bytes = room.bytes.saturating_sub(if is_same { bytes } else { 0 });
            room.certain =
                room.certain.saturating_sub(if is_same || may_be_same { bytes } else { 0 });
        }
    }

    fn free(&mut self, id: BrokerId, partition: &Partition) {
        let holds = |room: &&mut Room| {
            room.disk.is_none_or(|it| partition.log_dirs.get(&id) == Some(&it.path))
        };
        if let Some(room) = self.rooms.get_mut(&id).into_iter().flatten().find(holds) {
            room.freeing += partition.size_bytes;
        }
    }
}

impl Room<'_> {
    fn may_be(&self, named: Option<&str>) -> bool {
        match self.disk.zip(named) {
            Some((disk, path)) => disk.path == path,
            None => !self.is_excluded,
        }
    }
}
