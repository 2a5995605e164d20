//! A byte of topic settings, then a producer's batch: checked, stored, copied and read back.

use std::path::Path;
use std::sync::Arc;

use evenkeel_log::batch::{Batch, HEADER_BYTES};
use evenkeel_log::{BatchBuilder, CheckedBatch, Compression, Log, LogConfig, Rules};
use evenkeel_sim_disk::MemoryDisk;

const NOW_MS: i64 = 1_000_000;
const CODEC: u8 = 0x07;
const COMPACT: u8 = 0x08;
const LOG_APPEND_TIME: u8 = 0x10;
const UNSEALED: u8 = 0x20;

pub fn check(input: &[u8]) -> bool {
    let Some((&flags, sent)) = input.split_first() else { return false };
    let config = LogConfig {
        compression: Compression::ALL.get(usize::from(flags & CODEC)).copied(),
        compact: flags & COMPACT != 0,
        log_append_time: flags & LOG_APPEND_TIME != 0,
        ..LogConfig::default()
    };
    let mut sent = sent.to_vec();
    if flags & UNSEALED == 0 {
        seal(&mut sent);
    }
    let rules = Rules { config: &config, now_ms: NOW_MS, allow_zstd: true };
    let Ok(checked) = CheckedBatch::check(&sent, &rules) else { return false };
    let (mut leader, mut follower) = (empty_log(config), empty_log(config));
    if leader.append_as_leader(&checked, 1, NOW_MS).is_err() {
        return false;
    }
    let slice = leader.read(0, i64::MAX, 1, true).ok().flatten().expect("the batch is found");
    let stored = slice.to_vec().expect("the batch can be read");
    assert_eq!(follower.append_as_follower(&stored, 1, NOW_MS).ok(), Some(stored.len()));
    assert_eq!(same_records(&sent, &stored), follower.end_offset());
    assert!(follower.offset_of_max_time(i64::MAX).is_ok());
    true
}

/// Puts a batch's length and checksum right, which no fuzzer would guess.
pub fn seal(batch: &mut [u8]) {
    if batch.len() >= HEADER_BYTES {
        let (length, crc) = (batch.len() as u32 - 12, crc_fast::crc32_iscsi(&batch[21..]));
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&crc.to_be_bytes());
    }
}

fn empty_log(config: LogConfig) -> Log {
    Log::open(Arc::new(MemoryDisk::new()), Path::new("/orders-0"), [7; 16], config, false)
        .expect("an empty log opens")
}

/// Returns how many there are.
fn same_records(sent: &[u8], stored: &[u8]) -> i64 {
    let [mut sent, mut stored] = [sent, stored]
        .map(|bytes| Batch::parse(bytes).and_then(Batch::records).expect("it was accepted"));
    let mut count = 0;
    while let Some(record) = stored.next_record().expect("a stored record is sound") {
        let original = sent.next_record().ok().flatten().expect("no record was added");
        assert_eq!(
            (record.offset, record.key, record.value),
            (count, original.key, original.value)
        );
        count += 1;
    }
    count
}

/// Each codec, kept as it came and compressed anew.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for codec in Compression::ALL {
        for flags in [CODEC, COMPACT | LOG_APPEND_TIME | Compression::Lz4 as u8] {
            let mut batch = BatchBuilder::new(codec).producer(5, 0, 0);
            batch.push(NOW_MS, Some(b"key"), Some(&[b'v'; 40])).push(NOW_MS - 1, Some(b""), None);
            seeds.push([vec![flags], batch.into_bytes()].concat());
        }
    }
    seeds
}
