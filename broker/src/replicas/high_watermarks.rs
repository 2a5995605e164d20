//! The high watermarks, saved now and then.
//!
//! They are only a head start: after a restart, a leader whose ISR is too small to commit anything
//! can still show consumers what was committed before. A missing or torn file is as good as zeros.

use std::io;

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use evenkeel_disk::Volume;
use evenkeel_host::overlap;
use evenkeel_log::disk;
use evenkeel_metadata::{PartitionId, TopicId};
use rustc_hash::FxHashMap;

const FILE: &str = "high-watermarks";
const FORMAT_VERSION: u8 = 1;

pub type HighWatermarks = FxHashMap<PartitionId, i64>;

pub fn load(volume: &Volume) -> HighWatermarks {
    disk::read_all(volume, &volume.dir().join(FILE))
        .ok()
        .flatten()
        .and_then(|bytes| decode(&bytes))
        .unwrap_or_default()
}

pub fn save(volume: &Volume, marks: &HighWatermarks) -> io::Result<()> {
    let mut bytes = postcard::to_extend(marks, vec![FORMAT_VERSION]).map_err(io::Error::other)?;
    bytes.extend(checksum(&bytes));
    disk::replace(volume, &volume.dir().join(FILE), &bytes)
}

/// Whether a log that had committed records at the last save has since lost its folder.
pub fn a_log_is_missing(volume: &Volume) -> io::Result<bool> {
    let mut marks = load(volume);
    let logs = evenkeel_log::list_logs(volume, volume.dir())?;
    for (topic, index) in overlap(logs, |log| (log.read_topic_id(volume), log.partition)) {
        if let Some(topic) = topic?.map(TopicId::from_bytes) {
            marks.remove(&PartitionId { topic, index });
        }
    }
    Ok(marks.values().any(|&high_watermark| high_watermark > 0))
}

fn decode(bytes: &[u8]) -> Option<HighWatermarks> {
    let (content, stored) = bytes.split_last_chunk()?;
    let marks = content.strip_prefix(&[FORMAT_VERSION]).filter(|_| checksum(content) == *stored)?;
    postcard::from_bytes(marks).ok()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    (crc_fast::checksum(Crc32Iscsi, bytes) as u32).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_come_back_whole_or_not_at_all() {
        let dir = tempfile::tempdir().unwrap();
        let marks = HighWatermarks::from_iter([(
            PartitionId { topic: uuid::Uuid::from_u128(7), index: 2 },
            90,
        )]);
        let volume = Volume::new(std::sync::Arc::new(evenkeel_log::OsDisk), dir.path(), 1).unwrap();
        save(&volume, &marks).unwrap();
        assert_eq!(load(&volume), marks);

        let stored = std::fs::read(dir.path().join(FILE)).unwrap();
        for index in 0..stored.len() {
            let mut damaged = stored.clone();
            damaged[index] ^= 1;
            assert_eq!(decode(&damaged), None);
            assert_eq!(decode(&stored[..index]), None);
        }
    }
}
