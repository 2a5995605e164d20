use evenkeel_log::batch::{Batch, HEADER_BYTES};
use evenkeel_log::*;
use proptest::prelude::*;

use crate::support::*;

const NOW_MS: i64 = 5000;

fn check<'a>(bytes: &'a [u8], config: &LogConfig) -> Result<CheckedBatch<'a>, BatchError> {
    CheckedBatch::check(bytes, &Rules { config, now_ms: NOW_MS, allow_zstd: true })
}

fn code(bytes: &[u8], config: LogConfig) -> i16 {
    check(bytes, &config).map_or_else(|error| error.code(), |_| 0)
}

fn sample(codec: Compression) -> Vec<u8> {
    let mut builder = BatchBuilder::new(codec);
    builder.push(30, None, Some(b"")).push(40, Some(b""), None).push(
        20,
        Some(b"k"),
        Some(&[9; 100_000]),
    );
    builder.into_bytes()
}

/// Sets the length and the checksum, as a client that meant these bytes would.
fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    let (length, crc) = (bytes.len() as u32 - 12, crc_fast::crc32_iscsi(&bytes[21..]));
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    bytes
}

fn patched(bytes: &[u8], at: usize, new: &[u8]) -> Vec<u8> {
    sealed([&bytes[..at], new, &bytes[at + new.len()..]].concat())
}

fn stored(bytes: &[u8], config: LogConfig) -> Vec<u8> {
    let mut rig = Rig::new(config);
    rig.append(&check(bytes, &config).unwrap()).unwrap();
    rig.bytes_from(0)
}

fn assert_holds_sample(bytes: &[u8], timestamps: [i64; 3]) {
    let batch = Batch::parse(bytes).unwrap();
    batch.verify().unwrap();
    let mut records = batch.records().unwrap();
    let fields =
        [(None, Some(&b""[..])), (Some(&b""[..]), None), (Some(b"k"), Some(&[9; 100_000]))];
    for (fields, timestamp) in fields.into_iter().zip(timestamps) {
        let record = records.next_record().unwrap().unwrap();
        assert_eq!(((record.key, record.value), record.timestamp), (fields, timestamp));
    }
    assert_eq!(records.next_record(), Ok(None));
}

#[test]
fn every_codec_is_stored_as_sent_with_null_and_empty_kept_apart() {
    for codec in Compression::ALL {
        let sent = sample(codec);
        let bytes = stored(&sent, LogConfig::default());
        assert_eq!(bytes[16..], sent[16..]);
        assert_holds_sample(&bytes, [30, 40, 20]);
    }
}

#[test]
fn a_topic_with_its_own_codec_recompresses() {
    for (sent, wanted) in
        Compression::ALL.into_iter().zip(Compression::ALL.into_iter().cycle().skip(1))
    {
        let bytes =
            stored(&sample(sent), LogConfig { compression: Some(wanted), ..LogConfig::default() });
        assert_eq!(Batch::parse(&bytes).unwrap().header.compression(), Ok(wanted));
        assert_holds_sample(&bytes, [30, 40, 20]);
    }
}

#[test]
fn a_higher_level_stores_fewer_bytes() {
    let text: String = (0..20_000).map(|n| format!("order {} ", n * n % 977)).collect();
    let mut builder = BatchBuilder::new(Compression::None);
    builder.push(0, None, Some(text.as_bytes()));
    let sent = builder.into_bytes();
    for (codec, levels) in [(Compression::Gzip, [1, 9]), (Compression::Zstd, [-100, 9])] {
        let config = LogConfig { compression: Some(codec), ..LogConfig::default() };
        let [fast, small] = levels
            .map(|level| stored(&sent, LogConfig { compression_level: Some(level), ..config }));
        assert!(small.len() < fast.len(), "{codec:?}");
    }
}

#[test]
fn only_a_compressed_record_is_held_to_the_decompressed_limit() {
    let within = |bytes| LogConfig { max_decompressed_record_bytes: bytes, ..Default::default() };
    assert_eq!(code(&sample(Compression::Lz4), within(100_000)), 87);
    assert_eq!(code(&sample(Compression::Lz4), within(100_020)), 0);
    assert_eq!(code(&sample(Compression::None), within(1)), 0);
}

#[test]
fn bad_records_are_listed_up_to_a_limit_and_any_bad_timestamp_decides_the_code() {
    let mut builder = BatchBuilder::new(Compression::Zstd);
    builder.push(0, Some(b"k"), None);
    for _ in 0..=BadRecords::MOST_LISTED {
        builder.push(0, None, None);
    }
    let config = LogConfig { compact: true, ..LogConfig::default() };
    assert_eq!(code(&builder.clone().into_bytes(), config), 87);
    builder.push(i64::MAX, Some(b"k"), None);
    let error = check(&builder.into_bytes(), &config).unwrap_err();
    assert_eq!(error.code(), 32);
    let BatchError::Records(bad) = error else { panic!("{error}") };
    assert!(bad.listed.into_iter().eq((1..=10_000).map(|index| (index, RecordFault::NoKey))));
}

#[test]
fn snappy_is_read_without_its_framing_too() {
    let plain = sample(Compression::None);
    let body = snap::raw::Encoder::new().compress_vec(&plain[HEADER_BYTES..]).unwrap();
    let raw = patched(&[&plain[..HEADER_BYTES], &body].concat(), 22, &[2]);
    assert_holds_sample(&stored(&raw, LogConfig::default()), [30, 40, 20]);
}

#[test]
fn a_false_max_timestamp_is_put_right() {
    let bytes = stored(&patched(&sample(Compression::Gzip), 35, &[0xff; 8]), LogConfig::default());
    assert_eq!(Batch::parse(&bytes).unwrap().header.max_timestamp(), 40);
    assert_holds_sample(&bytes, [30, 40, 20]);
}

#[test]
fn log_append_time_replaces_every_timestamp_and_is_reported() {
    let config = LogConfig { log_append_time: true, ..LogConfig::default() };
    let sent = sample(Compression::Lz4);
    assert_holds_sample(&stored(&sent, config), [NOW_MS; 3]);
    let appended = Rig::new(config).append(&check(&sent, &config).unwrap()).unwrap();
    assert_eq!(appended.log_append_time, Some(NOW_MS));
}

#[test]
fn each_fault_gets_kafkas_code() {
    let (good, default) = (sample(Compression::None), LogConfig::default());
    let mut flipped = good.clone();
    flipped[500] ^= 1;
    assert_eq!(code(&flipped, default), 2, "checksum");
    assert_eq!(code(&good[..500], default), 2, "cut off");
    assert_eq!(code(&[], default), 87, "no batch");
    assert_eq!(code(&good.repeat(2), default), 87, "two batches");
    assert_eq!(code(&patched(&good, 16, &[1]), default), 87, "old format");
    assert_eq!(code(&patched(&good, 22, &[0x20]), default), 87, "control batch");
    assert_eq!(code(&patched(&good, 22, &[0x10]), default), 87, "a transaction with no producer");
    assert_eq!(code(&patched(&good, 22, &[5]), default), 87, "unknown codec");
    assert_eq!(code(&patched(&good, 26, &[7]), default), 87, "last offset");
    assert_eq!(code(&patched(&patched(&good, 26, &[1]), 60, &[2]), default), 87, "extra record");
    assert_eq!(code(&patched(&patched(&good, 26, &[3]), 60, &[4]), default), 87, "missing record");
    assert_eq!(code(&patched(&good, HEADER_BYTES + 3, &[2]), default), 87, "offset delta");
    assert_eq!(code(&good, LogConfig { compact: true, ..default }), 87, "null key");
    assert_eq!(code(&good, LogConfig { max_message_bytes: 1000, ..default }), 10);
    assert_eq!(code(&good, LogConfig { segment_bytes: 1000, ..default }), 18);
    assert_eq!(code(&good, LogConfig { timestamp_before_max_ms: 10, ..default }), 32);
    let rules = Rules { config: &default, now_ms: NOW_MS, allow_zstd: false };
    assert_eq!(CheckedBatch::check(&sample(Compression::Zstd), &rules).unwrap_err().code(), 76);
}

#[test]
fn a_compressed_stream_that_is_cut_short_is_refused_and_spoils_no_later_one() {
    for codec in Compression::ALL {
        let good = sample(codec);
        assert_eq!(
            code(&sealed(good[..good.len() - 4].to_vec()), LogConfig::default()),
            87,
            "{codec:?}"
        );
        assert_eq!(code(&good, LogConfig::default()), 0);
    }
}

#[test]
fn a_record_that_claims_a_gigabyte_is_refused_before_it_is_inflated() {
    let body = zstd::bulk::compress(&[&[0x80, 0x80, 0x80, 0x80, 0x08][..], &[0; 100]].concat(), 1)
        .unwrap();
    let bytes = sealed([&sample(Compression::Zstd)[..HEADER_BYTES], &body].concat());
    assert_eq!(code(&bytes, LogConfig::default()), 10);
}

proptest! {
    #![proptest_config(crate::model::seeded(500))]
    #[test]
    fn whatever_passes_the_check_can_be_read_back(codec in 0..5usize, edits: [(u8, u8); 2]) {
        let mut builder = BatchBuilder::new(Compression::ALL[codec]);
        builder.push(1, Some(b"key"), Some(b"value")).push(2, None, None);
        let mut bytes = builder.into_bytes();
        for (at, value) in edits {
            let at = usize::from(at) % bytes.len();
            bytes[at] = value;
        }
        let bytes = sealed(bytes);
        if check(&bytes, &LogConfig::default()).is_ok() {
            let stored = stored(&bytes, LogConfig::default());
            let mut records = Batch::parse(&stored).unwrap().records().unwrap();
            for offset in [Some(0), Some(1), None] {
                prop_assert_eq!(records.next_record().unwrap().map(|record| record.offset), offset);
            }
        }
    }
}
