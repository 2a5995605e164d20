//! Giving back the page cache that a log's older records take up.

use std::ops::Range;
use std::sync::Arc;

use super::Log;
use super::read::RECENT_BYTES;
use crate::disk::Advice;
use crate::folder::{Folder, Handle};

/// The kernel keeps a page that a range only cuts, and its pages can be this large.
const OVERLAP_BYTES: u64 = 2 << 20;

/// Stretches of segment files that are on the disk, and far from the log's end.
#[derive(Debug)]
#[must_use]
pub struct Aged {
    folder: Arc<Folder>,
    stretches: Vec<(Handle, Range<u64>)>,
}

impl Log {
    /// What this process has appended and flushed since the last call, except for the newest bytes.
    pub fn take_aged(&mut self) -> Aged {
        let until = (self.durability.flushed.appended_bytes)
            .min(self.appended_bytes.saturating_sub(RECENT_BYTES));
        let mut stretches = Vec::new();
        // After a failed sync, the cache may hold the only good copy.
        if until > self.aged_bytes && !self.has_damage() {
            // `far` and `near` are distances back from the end of the current segment.
            let mut far = self.appended_bytes - self.aged_bytes + OVERLAP_BYTES;
            let mut near = self.appended_bytes - until;
            for segment in self.segments.iter().rev() {
                let size = segment.size();
                if near < size && far > 0 {
                    stretches.push((segment.file.clone(), size.saturating_sub(far)..size - near));
                }
                (far, near) = (far.saturating_sub(size), near.saturating_sub(size));
            }
            self.aged_bytes = until;
        }
        Aged { folder: self.folder.clone(), stretches }
    }
}

impl Aged {
    pub fn is_empty(&self) -> bool {
        self.stretches.is_empty()
    }

    /// Drops them from the page cache. It may take a while, so hold no lock.
    pub fn evict(self) {
        for (mut handle, range) in self.stretches {
            if let Ok(file) = handle.get(&self.folder) {
                file.advise(Advice::WontRead, range.start, range.end - range.start);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BatchBuilder, Compression, LogConfig, OsDisk};

    const MIB: u64 = 1 << 20;

    fn append_mebibytes(log: &mut Log, count: usize) {
        let mut builder = BatchBuilder::new(Compression::None);
        builder.push(0, None, Some(&vec![0; MIB as usize - 80]));
        let batch = builder.finish();
        for _ in 0..count {
            log.append_as_leader(&batch, 1, 0).unwrap();
        }
    }

    fn flush(log: &mut Log) {
        let flushed = log.flush_job().unwrap().run();
        log.finish_flush(flushed).unwrap();
    }

    /// In rounded MiB of each segment, the newest segment first.
    fn take_aged(log: &mut Log) -> Vec<(u64, u64)> {
        let round = |bytes: u64| (bytes + MIB / 2) / MIB;
        log.take_aged().stretches.iter().map(|(_, it)| (round(it.start), round(it.end))).collect()
    }

    #[test]
    fn records_age_once_they_are_flushed_and_far_from_the_end() {
        let config = LogConfig { segment_bytes: 10 << 20, ..LogConfig::default() };
        let (disk, root) = (Arc::new(OsDisk), tempfile::tempdir().unwrap());
        let mut log =
            Log::open(disk, &root.path().join("orders-0"), [7; 16], config, false).unwrap();
        append_mebibytes(&mut log, 5);
        flush(&mut log);
        assert_eq!(take_aged(&mut log), []);

        append_mebibytes(&mut log, 42);
        assert_eq!(take_aged(&mut log), [(0, 5)]);
        assert_eq!(take_aged(&mut log), []);

        flush(&mut log);
        assert_eq!(take_aged(&mut log), [(0, 5), (3, 10)]);
    }
}
