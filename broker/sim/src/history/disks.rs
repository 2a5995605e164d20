//! Looking at the segments on a disk, behind its broker's back.

use std::path::{Path, PathBuf};

use bytes::Buf;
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
    let Some((name, mut bytes)) =
        segment.and_then(|name| Some((name, disk.read_durable(&folder.join(name))?)))
    else {
        return false;
    };
    let holds =
        |bytes: &[u8]| bytes.windows(value.len()).rev().any(|window| window == value.as_bytes());
    holds(&bytes) || {
        let voucher = |it: &String| {
            it.strip_prefix(name.strip_suffix("log")?)?.strip_suffix(".voucher")?.parse().ok()
        };
        replay(disk, &Vec::from_iter(names.iter().filter_map(voucher)), &mut bytes);
        holds(&bytes)
    }
}

/// Adds to a segment the journal's synced entries that name one of its vouchers, and leave no hole.
fn replay(disk: &MemoryDisk, vouchers: &[u64], segment: &mut Vec<u8>) {
    let folder = Path::new(DATA_DIR).join(".journal");
    for file in disk.list_durable(&folder).iter().flat_map(|it| disk.read_durable(&folder.join(it)))
    {
        let mut rest = &file[..];
        while let Some(prefix) = rest.split_off(..8)
            && let Some(mut entry) = rest.split_off(..(&prefix[4..]).get_u32() as usize)
            && entry.len() > 24
        {
            let [voucher, _, position] = [(); 3].map(|()| entry.get_u64());
            let bytes = entry.get(1 + usize::from(entry[0])..).unwrap_or_default();
            if vouchers.contains(&voucher) && position as usize <= segment.len() {
                let range = position as usize..position as usize + bytes.len();
                segment.resize(segment.len().max(range.end), 0);
                segment[range].copy_from_slice(bytes);
            }
        }
    }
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
