//! A byte of flags, then a partition's files. Whatever they hold, the log opens, serves only sound
//! batches, can be repaired without a replica, and then takes a write that survives a restart.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use evenkeel_log::batch::{Header, batches};
use evenkeel_log::{BatchBuilder, CheckedBatch, Compression, Disk, Log, LogConfig, Marker};
use evenkeel_sim_disk::MemoryDisk;

use super::batches::seal;

const DIR: &str = "/orders-0";
const NOW_MS: i64 = 1000;
const CLEAN_STOP: u8 = 0x01;
const RESEAL: u8 = 0x02;
/// Comes before each file's name, which a line break parts from its contents.
const NEXT_FILE: &[u8] = b"\n>>>";

/// True if nothing was damaged.
pub fn check(input: &[u8]) -> bool {
    let Some((&flags, files)) = input.split_first() else { return false };
    let disk = unpack(files, flags & RESEAL != 0).expect("the files can be written");
    let mut log = match open(&disk, flags & CLEAN_STOP != 0) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return false,
        opened => opened.expect("the log opens"),
    };
    let was_sound = read_all(&mut log).is_ok();
    let _ = log.offset_for_time(NOW_MS, i64::MAX);
    repair(&mut log).expect("the log can be repaired");
    let epoch = log.last_batch_epoch().unwrap_or(0);
    let has_offsets_left = log.end_offset() < i64::MAX - 1;
    let written = log.append_as_leader(&one_record(None), epoch, NOW_MS);
    if !has_offsets_left {
        assert!(written.is_err(), "an offset overflows");
        return false;
    }
    let written = written.expect("it takes a write");
    let before = read_all(&mut log).expect("a repaired log can be read");
    log.close().expect("the log closes");
    let mut log = open(&disk, true).expect("the log opens again");
    assert_eq!(log.end_offset(), written.end_offset);
    assert!(read_all(&mut log).is_ok_and(|after| after == before), "a restart changed the log");
    was_sound
}

fn open(disk: &MemoryDisk, clean: bool) -> io::Result<Log> {
    let config = LogConfig { segment_bytes: 250, index_interval_bytes: 50, ..LogConfig::default() };
    Log::open(Arc::new(disk.clone()), Path::new(DIR), [7; 16], config, clean)
}

fn read_all(log: &mut Log) -> io::Result<Vec<u8>> {
    let (mut offset, mut all) = (log.start_offset(), Vec::new());
    while let Some(slice) = log.read(offset, i64::MAX, 200, true)? {
        all.extend(slice.to_vec()?);
        assert!(slice.next_offset > offset, "a reader is stuck at {offset}");
        offset = slice.next_offset;
    }
    let mut end = i64::MIN;
    for batch in batches(&all) {
        let batch = batch.and_then(|batch| batch.verify().map(|()| batch));
        let header = batch.expect("only sound batches are served").header;
        assert!(header.base_offset() >= end, "offsets go backwards");
        end = header.end_offset();
    }
    Ok(all)
}

fn repair(log: &mut Log) -> io::Result<()> {
    let mut offset = log.start_offset();
    while let Some(mut scrub) = log.scrub_job(offset) {
        while scrub.run(1000)? > 0 {}
        offset = log.finish_scrub(scrub);
    }
    for _ in 0..1000 {
        if let Some(job) = log.checkpoint_job() {
            log.finish_flush(job.run())?;
        }
        if log.damage().is_none() {
            return Ok(());
        }
        if let Some(mut repair) = log.repair_job()? {
            while let Some(missing) = repair.missing()? {
                repair.skip(missing.end);
            }
            log.finish_repair(&mut repair)?;
        }
    }
    panic!("repairs never end");
}

fn one_record(transaction: Option<(i64, i32)>) -> CheckedBatch<'static> {
    let mut batch = BatchBuilder::new(Compression::None);
    if let Some((producer, sequence)) = transaction {
        batch = batch.producer(producer, 0, sequence).transactional();
    }
    batch.push(NOW_MS, Some(b"k"), Some(b"v"));
    batch.finish()
}

fn unpack(mut files: &[u8], reseal: bool) -> io::Result<MemoryDisk> {
    let disk = MemoryDisk::new();
    disk.create_dir(Path::new(DIR))?;
    while let Some(at) = files.windows(NEXT_FILE.len()).rposition(|bytes| bytes == NEXT_FILE) {
        let mut parts = files[at + NEXT_FILE.len()..].splitn(2, |&byte| byte == b'\n');
        files = &files[..at];
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let mut contents = parts.next().unwrap_or_default().to_vec();
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) || name.contains('/') {
            continue;
        }
        let mut rest = &mut contents[..];
        while reseal
            && name.ends_with(".log")
            && let Ok(size) = Header::parse(rest).map(Header::size)
            && let Some(batch) = rest.split_off_mut(..size)
        {
            seal(batch);
        }
        disk.create(&Path::new(DIR).join(&*name))?.write_at(&mut [IoSlice::new(&contents)], 0)?;
    }
    Ok(disk)
}

fn pack(disk: &MemoryDisk, flags: u8) -> io::Result<Vec<u8>> {
    let mut packed = vec![flags];
    for entry in disk.list(Path::new(DIR))? {
        let mut contents = vec![0; entry.size.unwrap_or(0) as usize];
        disk.open(&Path::new(DIR).join(&entry.name))?.read_at(&mut contents, 0)?;
        packed.extend([NEXT_FILE, entry.name.as_bytes(), b"\n", &contents].concat());
    }
    Ok(packed)
}

/// One log with transactions as it grows: killed before and after a checkpoint, and closed.
pub fn seeds() -> Vec<Vec<u8>> {
    let disk = MemoryDisk::new();
    let (mut log, mut seeds) = (open(&disk, false).expect("an empty log opens"), Vec::new());
    for round in 0..2 {
        let commit = round == 1;
        let marker = Marker { producer_id: 5, producer_epoch: 0, coordinator_epoch: 1, commit };
        let ended = CheckedBatch::marker(marker, NOW_MS);
        for batch in [one_record(Some((5, round))), one_record(None), ended, one_record(None)] {
            log.append_as_leader(&batch, round, NOW_MS).expect("the batch is in order");
        }
        seeds.extend([pack(&disk, 0), pack(&disk, RESEAL)]);
        log.close().expect("the log closes");
        seeds.push(pack(&disk, CLEAN_STOP));
        log = open(&disk, true).expect("the log opens again");
    }
    seeds.into_iter().collect::<io::Result<_>>().expect("the files can be read")
}
