//! Bytes on their way out: some in memory, and some still in segment files.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use evenkeel_log::Slice;
use evenkeel_protocol::WriteHalf;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

/// Up to this size, copying records costs less than the extra system call of a `sendfile`.
const COPY_UP_TO_BYTES: usize = 8 * 1024;
/// Bounds what one answer copies, however many partitions it has.
const MOST_COPIED_BYTES: usize = 256 * 1024;
/// What goes out through memory does so in pieces of this, each of which shows progress.
const PIECE_BYTES: usize = 256 * 1024;
/// While a socket is full, TLS holds up to this much twice: as it was read, and encrypted.
const TLS_BUFFER_BYTES: usize = 64 * 1024;

/// Each read that waits for the disk has a thread, and a buffer if it checks the batches.
static DISK_READS: Semaphore = Semaphore::const_new(32);

/// One or more whole frames.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// Everything that is not in a file.
    bytes: BytesMut,
    /// Each slice goes out before the byte at its index.
    slices: Vec<(usize, Slice)>,
    /// How long the connection waits afterwards, before it reads another request.
    pub pause: Duration,
}

impl From<Bytes> for Outgoing {
    fn from(frame: Bytes) -> Self {
        Self { bytes: frame.into(), ..Self::default() }
    }
}

impl Outgoing {
    /// Begins a frame. [`Self::end_frame`] fills in its size.
    pub fn begin_frame() -> Self {
        let mut bytes = BytesMut::with_capacity(256);
        bytes.extend_from_slice(&[0; 4]);
        Self { bytes, ..Self::default() }
    }

    /// Where the frame's next bytes go.
    pub fn bytes(&mut self) -> &mut BytesMut {
        &mut self.bytes
    }

    /// Adds records from a log.
    pub fn push_records(&mut self, slice: Slice) {
        if is_copied(&slice) && self.bytes.len() + slice.len <= MOST_COPIED_BYTES {
            let start = self.bytes.len();
            self.bytes.resize(start + slice.len, 0);
            if slice.file.read_at(&mut self.bytes[start..], slice.position).is_ok() {
                return;
            }
            // Sending it meets the same error, at a place that can report it.
            self.bytes.truncate(start);
        }
        self.slices.push((self.bytes.len(), slice));
    }

    pub fn end_frame(mut self) -> Self {
        let size = (self.len() - 4) as u32;
        self.bytes[..4].copy_from_slice(&size.to_be_bytes());
        self
    }

    /// Adds later frames, so that they share system calls.
    pub fn append(&mut self, later: Self) {
        self.pause = self.pause.max(later.pause);
        let shift = self.bytes.len();
        self.bytes.extend_from_slice(&later.bytes);
        self.slices.extend(later.slices.into_iter().map(|(index, slice)| (index + shift, slice)));
    }

    /// The memory that it holds while it waits for its socket.
    pub fn held_bytes(&self, writer: &WriteHalf) -> usize {
        let tls_bytes = match writer {
            WriteHalf::Buffered(_) => 2 * self.len().min(TLS_BUFFER_BYTES),
            WriteHalf::Direct(_) => 0,
        };
        let deferred_bytes: usize = self.slices.iter().map(|(_, slice)| slice.held_bytes).sum();
        let gathered_bytes = self.slices.iter().any(|(_, slice)| is_copied(slice)) as usize
            * self.len().min(PIECE_BYTES);
        self.bytes.capacity()
            + self.slices.capacity() * size_of::<(usize, Slice)>()
            + deferred_bytes
            + gathered_bytes
            + tls_bytes
    }

    fn len(&self) -> usize {
        self.bytes.len() + self.slices.iter().map(|(_, slice)| slice.len).sum::<usize>()
    }

    pub async fn send(self, writer: &mut WriteHalf) -> io::Result<()> {
        self.send_noting(writer, || ()).await
    }

    /// Calls `progress` whenever the socket has taken another part.
    pub async fn send_noting(
        self,
        writer: &mut WriteHalf,
        progress: impl Fn() + Copy,
    ) -> io::Result<()> {
        let (mut sent, mut gathered) = (0, Vec::new());
        for (index, slice) in self.slices {
            let before = &self.bytes[std::mem::replace(&mut sent, index)..index];
            let is_gathered = is_copied(&slice) && before.len() + slice.len <= PIECE_BYTES;
            if !gathered.is_empty()
                && (!is_gathered || gathered.len() + before.len() + slice.len > PIECE_BYTES)
            {
                writer.write_more(&gathered).await?;
                gathered.clear();
                progress();
            }
            if is_gathered {
                gathered.extend_from_slice(before);
                let start = gathered.len();
                gathered.resize(start + slice.len, 0);
                slice.file.read_at(&mut gathered[start..], slice.position)?;
                continue;
            }
            let slice = in_page_cache(slice).await?;
            if !before.is_empty() {
                writer.write_more(before).await?;
            }
            match slice.file.fd() {
                Some(file) if writer.send_file(file, slice.position, slice.len).await? => {
                    progress()
                }
                _ => copy(&slice, writer, progress).await?,
            }
        }
        for piece in gathered.chunks(PIECE_BYTES).chain(self.bytes[sent..].chunks(PIECE_BYTES)) {
            writer.write_all(piece).await?;
            progress();
        }
        writer.flush().await
    }
}

/// Whether it is best sent in one write with its neighbours.
fn is_copied(slice: &Slice) -> bool {
    slice.recent && (slice.len <= COPY_UP_TO_BYTES || slice.held_bytes > 0)
}

/// Sends a slice through memory, as TLS needs.
async fn copy(slice: &Slice, writer: &mut WriteHalf, progress: impl Fn() + Copy) -> io::Result<()> {
    if let Some(contents) = slice.file.contents() {
        for piece in contents[slice.position as usize..][..slice.len].chunks(PIECE_BYTES) {
            writer.write_all(piece).await?;
            progress();
        }
        return Ok(());
    }
    let mut buffer = vec![0; slice.len.min(TLS_BUFFER_BYTES)];
    for start in (0..slice.len).step_by(TLS_BUFFER_BYTES) {
        let piece = &mut buffer[..TLS_BUFFER_BYTES.min(slice.len - start)];
        slice.file.read_at(piece, slice.position + start as u64)?;
        writer.write_all(piece).await?;
        progress();
    }
    Ok(())
}

/// Waits for the disk on another thread, where that holds up no other connection.
async fn in_page_cache(slice: Slice) -> io::Result<Slice> {
    if slice.is_ready() {
        return Ok(slice);
    }
    let turn = DISK_READS.acquire().await;
    let read = move || {
        let _turn = turn;
        slice.read_ahead().map(|()| slice)
    };
    evenkeel_host::spawn_blocking(read).await?
}
