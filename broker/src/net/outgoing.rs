//! Bytes on their way out: some in memory, and some still in segment files.

use std::io;

use bytes::{Bytes, BytesMut};
use evenkeel_log::Slice;
use evenkeel_wire::WriteHalf;
use tokio::io::AsyncWriteExt;

/// Up to this size, copying records costs less than the extra system call of a `sendfile`.
const COPY_UP_TO_BYTES: usize = 8 * 1024;
/// Bounds what one answer copies, however many partitions it has.
const MOST_COPIED_BYTES: usize = 256 * 1024;

/// One or more whole frames.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// Everything that is not in a file.
    bytes: BytesMut,
    /// Each slice goes out before the byte at its index.
    slices: Vec<(usize, Slice)>,
}

impl From<Bytes> for Outgoing {
    fn from(frame: Bytes) -> Self {
        Self { bytes: frame.into(), slices: Vec::new() }
    }
}

impl Outgoing {
    /// Begins a frame. [`Self::end_frame`] fills in its size.
    pub fn begin_frame() -> Self {
        let mut bytes = BytesMut::with_capacity(256);
        bytes.extend_from_slice(&[0; 4]);
        Self { bytes, slices: Vec::new() }
    }

    /// Where the frame's next bytes go.
    pub fn bytes(&mut self) -> &mut BytesMut {
        &mut self.bytes
    }

    /// Adds records from a log.
    pub fn push_records(&mut self, slice: Slice) {
        if slice.recent && slice.len <= COPY_UP_TO_BYTES && self.bytes.len() < MOST_COPIED_BYTES {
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
        let in_files: usize = self.slices.iter().map(|(_, slice)| slice.len).sum();
        let size = (self.bytes.len() - 4 + in_files) as u32;
        self.bytes[..4].copy_from_slice(&size.to_be_bytes());
        self
    }

    /// Adds later frames, so that they share system calls.
    pub fn append(&mut self, later: Self) {
        let shift = self.bytes.len();
        self.bytes.extend_from_slice(&later.bytes);
        self.slices.extend(later.slices.into_iter().map(|(index, slice)| (index + shift, slice)));
    }

    pub async fn send(self, writer: &mut WriteHalf) -> io::Result<()> {
        let mut sent = 0;
        for (index, slice) in self.slices {
            let slice = in_page_cache(slice).await?;
            if sent < index {
                writer.write_more(&self.bytes[sent..index]).await?;
                sent = index;
            }
            let file = slice.file.fd().ok_or(io::ErrorKind::Unsupported)?;
            writer.send_file(file, slice.position, slice.len).await?;
        }
        writer.write_all(&self.bytes[sent..]).await?;
        writer.flush().await
    }
}

/// Waits for the disk on another thread, where that holds up no other connection.
async fn in_page_cache(slice: Slice) -> io::Result<Slice> {
    if slice.is_ready() {
        return Ok(slice);
    }
    tokio::task::spawn_blocking(move || slice.read_ahead().map(|()| slice)).await?
}
