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
    let mut bytes = segment.and_then(|name| disk.read_durable(&folder.join(name)));
    let holds = |bytes: &Option<Vec<u8>>| {
        bytes.iter().flat_map(|it| it.windows(value.len()).rev()).any(|it| it == value.as_bytes())
    };
    holds(&bytes) || {
        let base = segment.and_then(|name| base_offset(name)).unwrap_or(0);
        replay(disk, (&partition.to_string(), base), &mut bytes);
        holds(&bytes)
    }
}

/// Adds to a segment the journal's synced entries for it that are not revoked, and leave no hole.
fn replay(disk: &MemoryDisk, (folder, base): (&str, i64), segment: &mut Option<Vec<u8>>) {
    let journal = Path::new(DATA_DIR).join(".journal");
    let names = disk.list_durable(&journal);
    for file in names.iter().flat_map(|it| disk.read_durable(&journal.join(it))) {
        let mut rest = &file[..];
        while let Some(prefix) = rest.split_off(..8)
            && let Some(mut entry) = rest.split_off(..(&prefix[4..]).get_u32() as usize)
            && let Ok(voucher) = entry.try_get_u64()
            && let Ok((at, position)) =
                entry.try_get_i64().and_then(|at| Ok((at, entry.try_get_u64()?)))
            && let Some(name) = text(&mut entry)
            && let Some(topic_id) = text(&mut entry)
        {
            if (name, at) != (folder.as_bytes(), base)
                || names.contains(&format!("{voucher}.revoked"))
            {
                continue;
            }
            if !topic_id.is_empty() {
                segment.get_or_insert_default();
            }
            if let Some(segment) = segment.as_mut().filter(|it| position as usize <= it.len()) {
                let range = position as usize..position as usize + entry.len();
                segment.resize(segment.len().max(range.end), 0);
                segment[range].copy_from_slice(entry);
            }
        }
    }
}

fn text<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = *rest.split_off_first()?;
    rest.split_off(..len.into())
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
