//! Looking at the segments on a disk, behind its broker's back.

use std::path::{Path, PathBuf};

use evenkeel_log::batch::batches;
use evenkeel_log::disk::{Disk, read_all};
use evenkeel_sim_disk::MemoryDisk;
use rand::seq::IndexedRandom;

use crate::client::TopicPartition;
use crate::machine::DATA_DIR;

/// A batch's checksum covers its bytes from here on.
const CHECKED_FROM: usize = 21;

fn folder(partition: TopicPartition) -> PathBuf {
    Path::new(DATA_DIR).join(partition.to_string())
}

fn base_offset(name: &str) -> Option<i64> {
    name.strip_suffix(".log")?.parse().ok()
}

/// Whether the record with this value, at `offset`, survives any power cut.
pub fn holds_durably(
    disk: &MemoryDisk,
    partition: TopicPartition,
    offset: i64,
    value: &str,
) -> bool {
    let folder = folder(partition);
    let names = disk.list_durable(&folder);
    let segment = names.iter().rfind(|name| base_offset(name).is_some_and(|base| base <= offset));
    let bytes = segment.and_then(|name| disk.read_durable(&folder.join(name))).unwrap_or_default();
    bytes.windows(value.len()).rev().any(|window| window == value.as_bytes())
}

/// Where a replica's log ends, synced or not. `None` if the disk has no folder for it.
pub fn log_end(disk: &MemoryDisk, partition: TopicPartition) -> Option<i64> {
    let folder = folder(partition);
    let entries = disk.list(&folder).ok()?;
    let Some((base, name)) =
        entries.iter().rev().find_map(|it| Some((base_offset(&it.name)?, &it.name)))
    else {
        return Some(0);
    };
    let bytes = read_all(disk, &folder.join(name)).ok()??;
    Some(
        batches(&bytes)
            .map_while(Result::ok)
            .last()
            .map_or(base, |batch| batch.header.end_offset()),
    )
}

/// Inverts a byte of one synced batch, if there is any. Returns whether there was.
pub fn damage_a_batch(disk: &MemoryDisk, partition: TopicPartition) -> bool {
    let (folder, mut candidates) = (folder(partition), Vec::new());
    for name in disk.list_durable(&folder).iter().filter(|name| base_offset(name).is_some()) {
        let (path, mut position) = (folder.join(name), 0);
        for batch in batches(&disk.read_durable(&path).unwrap_or_default()).map_while(Result::ok) {
            let size = batch.header.size();
            candidates.push((path.clone(), position + rand::random_range(CHECKED_FROM..size)));
            position += size;
        }
    }
    let chosen = candidates.choose(&mut rand::rng());
    chosen.inspect(|(path, position)| disk.flip_byte(path, *position)).is_some()
}
