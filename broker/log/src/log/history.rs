//! What a log knows at an offset, so that another replica can begin there (KIP-1023).

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Log;
use crate::batch::Header;
use crate::checkpoint;
use crate::epochs::Epochs;
use crate::folder::{FileKind, Folder, Name};
use crate::producers::Producers;
use crate::scan::{SEEK_BYTES, ScanError, Scanner};
use crate::segment::Segment;

/// The leader epochs and the producers of all batches below an offset.
#[derive(Debug, Serialize, Deserialize)]
pub struct History {
    pub(super) offset: i64,
    pub(super) epochs: Epochs,
    pub(super) producers: Producers,
}

impl History {
    /// One that knows no producer. `starts` has leader epochs with their first offsets, in order.
    pub fn of_epochs(offset: i64, starts: impl IntoIterator<Item = (i32, i64)>) -> Self {
        let mut epochs = Epochs::default();
        starts.into_iter().for_each(|(epoch, start)| epochs.note_batch(epoch, start));
        Self { offset, epochs, producers: Producers::default() }
    }

    pub fn offset(&self) -> i64 {
        self.offset
    }

    pub fn last_epoch(&self) -> Option<i32> {
        self.epochs.last()
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("plain data always encodes")
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        postcard::from_bytes(bytes).map_err(io::Error::other)
    }
}

/// Works out a [`History`], from the headers of one segment at most unless a file is missing.
#[derive(Debug)]
#[must_use]
pub struct HistoryJob {
    folder: Arc<Folder>,
    generation: u64,
    segments: Vec<Segment>,
    epochs: Epochs,
    offset: i64,
}

impl Log {
    /// `offset` must be within the log, and committed.
    pub fn history_job(&self, offset: i64) -> HistoryJob {
        HistoryJob {
            folder: self.folder.clone(),
            generation: self.durability.generation,
            segments: self.segments[..=self.segment_index(offset)].to_vec(),
            epochs: self.epochs.clone(),
            offset,
        }
    }
}

impl HistoryJob {
    /// It blocks on the disk, and fails if the log is damaged or has been rewritten meanwhile.
    pub fn run(self) -> io::Result<History> {
        let Self { folder, generation, mut segments, mut epochs, offset } = self;
        let (from, mut producers) = last_saved_producers(&folder, &segments)?;
        for segment in segments[from..].iter_mut().filter(|it| it.base_offset() < offset) {
            if let Some(at) = segment.summary.damaged_at.filter(|at| at.offset < offset) {
                return Err(ScanError::Bad(at).into());
            }
            let scanner = segment.scan(&folder, segment.start(), SEEK_BYTES);
            replay(scanner, offset, &epochs, &mut producers, |_| ())?;
        }
        drop(folder.enter(generation).ok_or(io::ErrorKind::Interrupted)?);
        epochs.truncate_to(offset);
        producers.forget_decided(offset);
        Ok(History { offset, epochs, producers })
    }
}

/// The last of these segments whose first state of the producers is stored, and that state.
pub(super) fn last_saved_producers(
    folder: &Folder,
    segments: &[Segment],
) -> io::Result<(usize, Producers)> {
    for (index, segment) in segments.iter().enumerate().rev() {
        let path = folder.path(Name::Segment(segment.base_offset(), FileKind::Producers));
        if let Some(found) = checkpoint::load(&*folder.disk, &path)? {
            return Ok((index, found));
        }
    }
    Ok(Default::default())
}

/// Takes in the batches below `offset`, reading little more than their headers.
pub(super) fn replay(
    scanner: Result<Scanner, ScanError>,
    offset: i64,
    epochs: &Epochs,
    producers: &mut Producers,
    mut visit: impl FnMut(Header<'_>),
) -> Result<(), ScanError> {
    let mut scanner = scanner?;
    while let Some(header) = scanner.header()?.filter(|it| Header(it).end_offset() <= offset) {
        let header = Header(&header);
        let marker = if header.is_control() { scanner.batch(header)?.marker() } else { None };
        producers.apply(header, marker, epochs.start_at(header.base_offset()), None);
        visit(header);
        scanner.skip(header);
    }
    Ok(())
}
