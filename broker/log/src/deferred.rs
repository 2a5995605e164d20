//! Appends that wait in memory for their segment, while the journal makes them durable.
//!
//! So a segment gets a few large writes, and a new log needs no files yet. Whoever asks for the
//! segment's own file has them written first. Readers look through [`Folder::view`] instead.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::disk::{Advice, File};
use crate::folder::{Folder, Handle, Name};

/// What a piece takes besides its bytes.
const PIECE_OVERHEAD_BYTES: u64 = 64;
/// A larger write saves no more.
const MOST_SHARE_BYTES: u64 = 128 << 10;

/// The memory that the deferred appends of one disk share.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    pub most_bytes: AtomicU64,
    pub bytes: AtomicU64,
    logs: AtomicU64,
}

impl Budget {
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.bytes.load(Relaxed) + bytes <= self.most_bytes.load(Relaxed)
    }

    /// Half of the memory is left for what arrives while those that are over their share are written.
    fn share_bytes(&self) -> u64 {
        (self.most_bytes.load(Relaxed) / 2 / self.logs.load(Relaxed).max(1)).min(MOST_SHARE_BYTES)
    }
}

/// One log's deferred appends, which are all for its last segment.
#[derive(Debug, Default)]
pub(crate) struct Deferred {
    /// Held while they are written. It keeps the file that took the last ones.
    writer: Mutex<Option<Handle>>,
    /// Never held across a call to the disk.
    queue: Mutex<Queue>,
}

#[derive(Debug, Default)]
struct Queue {
    /// `None` while there are no pieces.
    segment: Option<Name>,
    pieces: VecDeque<Piece>,
    cost_bytes: u64,
}

#[derive(Clone, Debug)]
struct Piece {
    position: u64,
    bytes: Arc<Vec<u8>>,
    /// What the disk keeps free for it.
    room_bytes: u64,
}

impl Piece {
    fn end(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }

    fn cost_bytes(&self) -> u64 {
        self.bytes.len() as u64 + PIECE_OVERHEAD_BYTES
    }
}

impl Folder {
    /// Adds `parts` to the end of `segment`, which is at `position`, in memory only.
    pub fn defer(&self, segment: Name, position: u64, parts: &[IoSlice<'_>], room_bytes: u64) {
        self.disk.promise(room_bytes as i64);
        let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        let (piece, mut queue) =
            (Piece { position, bytes: bytes.into(), room_bytes }, self.deferred.queue.lock());
        let earlier = queue.segment.replace(segment);
        assert!(earlier.is_none_or(|it| it == segment), "a roll writes what was deferred");
        assert!(queue.pieces.back().is_none_or(|last| last.end() == position), "so does a cut");
        if let Some(journal) = self.journal.get() {
            journal.budget.bytes.fetch_add(piece.cost_bytes(), Relaxed);
            journal.budget.logs.fetch_add(earlier.is_none().into(), Relaxed);
        }
        queue.cost_bytes += piece.cost_bytes();
        queue.pieces.push_back(piece);
    }

    pub fn has_deferred(&self, segment: Name) -> bool {
        self.deferred.queue.lock().segment == Some(segment)
    }

    /// Whether it has deferred more than its share of the memory.
    pub fn is_over_share(&self) -> bool {
        let cost_bytes = self.deferred.queue.lock().cost_bytes;
        self.journal.get().is_some_and(|journal| cost_bytes > journal.budget.share_bytes())
    }

    /// Puts the deferred appends into the page cache. After an error they all still wait. It blocks.
    pub fn write_deferred(&self) -> io::Result<()> {
        if self.deferred.queue.lock().segment.is_none() {
            return Ok(());
        }
        let mut writer = self.lock(&self.deferred.writer);
        let queue = self.deferred.queue.lock();
        let Some(segment) = queue.segment else { return Ok(()) };
        let pieces = Vec::from(queue.pieces.clone());
        drop(queue);
        writer.take_if(|handle| handle.name != segment);
        let (handle, position) = (writer.get_or_insert(Handle::new(segment)), pieces[0].position);
        let file = if position == 0 { handle.create(self)? } else { handle.open(self)? };
        let mut parts = Vec::from_iter(pieces.iter().map(|piece| IoSlice::new(&piece.bytes)));
        file.write_at(&mut parts, position)?;
        self.release(pieces.len());
        Ok(())
    }

    /// Drops the deferred appends, for a log that is emptied or cut.
    pub fn forget_deferred(&self) {
        let mut writer = self.lock(&self.deferred.writer);
        // Its name may come to stand for another file.
        *writer = None;
        self.release(usize::MAX);
    }

    fn release(&self, most_pieces: usize) {
        let mut queue = self.deferred.queue.lock();
        let count = most_pieces.min(queue.pieces.len());
        let (mut cost_bytes, mut room_bytes) = (0, 0);
        for piece in queue.pieces.drain(..count) {
            cost_bytes += piece.cost_bytes();
            room_bytes += piece.room_bytes as i64;
        }
        self.disk.promise(-room_bytes);
        queue.cost_bytes -= cost_bytes;
        let is_emptied = count > 0 && queue.pieces.is_empty();
        if is_emptied {
            *queue = Queue::default();
        }
        if let Some(journal) = self.journal.get() {
            journal.budget.bytes.fetch_sub(cost_bytes, Relaxed);
            journal.budget.logs.fetch_sub(is_emptied.into(), Relaxed);
        }
    }

    /// A file that has `range` of a segment, deferred or not, for reading; and how many bytes of
    /// memory it keeps from being freed.
    pub fn view(
        &self,
        segment: &mut Handle,
        range: Range<u64>,
    ) -> io::Result<(Arc<dyn File>, u64)> {
        let queue = self.deferred.queue.lock();
        let first = queue.pieces.partition_point(|piece| piece.end() <= range.start);
        let wanted =
            |piece: &&Piece| queue.segment == Some(segment.name) && piece.position < range.end;
        let pieces = Vec::from_iter(queue.pieces.range(first..).take_while(wanted).cloned());
        drop(queue);
        let Some((first, last)) = pieces.first().zip(pieces.last()) else {
            return Ok((segment.open(self)?, 0));
        };
        let held = first.position..last.end();
        let written = (range.start < held.start).then(|| segment.open(self)).transpose()?;
        let bytes = held.end - held.start;
        Ok((Arc::new(View { written, held, pieces }), bytes))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.release(usize::MAX);
    }
}

/// A segment's deferred end, and the file that has what lies before it.
#[derive(Debug)]
struct View {
    written: Option<Arc<dyn File>>,
    held: Range<u64>,
    pieces: Vec<Piece>,
}

impl File for View {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if position + buffer.len() as u64 > self.held.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let in_file = self.held.start.saturating_sub(position).min(buffer.len() as u64);
        let (head, mut rest) = buffer.split_at_mut(in_file as usize);
        if !head.is_empty() {
            self.written.as_ref().ok_or(io::ErrorKind::InvalidInput)?.read_at(head, position)?;
        }
        let first = self.pieces.partition_point(|piece| piece.end() <= position);
        for piece in &self.pieces[first..] {
            let bytes = &piece.bytes[position.saturating_sub(piece.position) as usize..];
            let (part, later) = rest.split_at_mut(bytes.len().min(rest.len()));
            part.copy_from_slice(&bytes[..part.len()]);
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.held.end)
    }

    fn advise(&self, advice: Advice, position: u64, len: u64) {
        self.written.iter().for_each(|file| file.advise(advice, position, len));
    }

    fn is_cached(&self, position: u64) -> bool {
        position >= self.held.start || self.written.iter().all(|file| file.is_cached(position))
    }

    fn write_at(&self, _parts: &mut [IoSlice<'_>], _position: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn truncate(&self, _size: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn sync(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
