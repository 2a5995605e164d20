//! The layout that Raft's files share: a header, then checksummed frames.
//!
//! ```text
//! header: magic (8 bytes) | format version (u32)
//! frame:  length (u32) | CRC of the body (u32) | CRC of those and the frame's offset (u32) | body
//! ```
//!
//! Each frame is synced before the next is written, so a crash can tear only the last one.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use evenkeel_disk::Volume;
use evenkeel_log::disk;
use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT_VERSION: u32 = 1;
const HEADER_BYTES: usize = 12;
const FRAME_HEADER_BYTES: usize = 12;

const WRITE_RETRY: Duration = Duration::from_millis(250);

/// The first bytes of a file, which say what it is.
pub type Magic = &'static [u8; 8];

/// Why a file of the metadata store cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RaftFileError {
    #[error(
        "it has format version {0}, and this broker reads up to {FORMAT_VERSION}; run the newer \
         release that wrote it"
    )]
    Newer(u32),
    #[error("it is damaged at byte {0}")]
    Damaged(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The intact frames of a file.
pub struct Contents<T> {
    pub frames: Vec<T>,
    /// Where they end. Anything beyond is a torn write.
    pub intact_bytes: u64,
}

/// Encodes the frame that will sit at `offset`.
pub fn frame(offset: u64, body: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame =
        postcard::to_extend(body, vec![0; FRAME_HEADER_BYTES]).map_err(io::Error::other)?;
    let (header, body) = frame.split_at_mut(FRAME_HEADER_BYTES);
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    header[..4].copy_from_slice(&length.to_be_bytes());
    header[4..8].copy_from_slice(&crc_fast::crc32_iscsi(body).to_be_bytes());
    let seal = seal(offset, header);
    header[8..].copy_from_slice(&seal.to_be_bytes());
    Ok(frame)
}

/// Covering the offset keeps bytes that merely look like a frame from passing for one.
fn seal(offset: u64, header: &[u8]) -> u32 {
    let mut sealed = [0; 16];
    sealed[..8].copy_from_slice(&offset.to_be_bytes());
    sealed[8..].copy_from_slice(&header[..8]);
    crc_fast::crc32_iscsi(&sealed)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The length of the body, if an intact frame header sits at `offset`.
fn body_length(file: &[u8], offset: usize) -> Option<usize> {
    let header = file.get(offset..offset + FRAME_HEADER_BYTES)?;
    let length = word(header, 0).filter(|length| *length > 0)?;
    (word(header, 8)? == seal(offset as u64, header)).then_some(length as usize)
}

fn body(file: &[u8], offset: usize) -> Option<&[u8]> {
    let length = body_length(file, offset)?;
    let body = file[offset + FRAME_HEADER_BYTES..].get(..length)?;
    (word(file, offset + 4)? == crc_fast::crc32_iscsi(body)).then_some(body)
}

/// The bytes of a file of one frame.
pub fn whole(magic: Magic, only: &impl Serialize) -> io::Result<Vec<u8>> {
    let frame = frame(HEADER_BYTES as u64, only)?;
    Ok([magic.as_slice(), &FORMAT_VERSION.to_be_bytes(), &frame].concat())
}

/// Makes the next sync cover the last frame. If an earlier process failed to sync it, Linux takes
/// its pages for written, and later frames would follow a hole.
pub fn rewrite_last_frame(file: &dyn disk::File, intact_bytes: u64) -> io::Result<()> {
    let mut bytes = vec![0; intact_bytes as usize];
    file.read_at(&mut bytes, 0)?;
    let next = |&at: &usize| Some(at + FRAME_HEADER_BYTES + body_length(&bytes, at)?);
    let starts = std::iter::successors(Some(HEADER_BYTES), next).filter(|&at| at < bytes.len());
    let Some(last) = starts.last() else { return Ok(()) };
    match file.write_at(&mut [io::IoSlice::new(&bytes[last..])], last as u64) {
        // A file system that copies on write needs room for this, and a full one must still open.
        Err(error) if disk::is_full(&error) => Ok(()),
        outcome => outcome,
    }
}

/// Repeats `write` for as long as the disk is full or failing, with `stuck` set. A broker that waits
/// can still serve reads. A failed sync may have dropped its pages, so `write` must write them anew.
pub async fn once_the_disk_works<T, F: Future<Output = io::Result<T>>>(
    stuck: &AtomicBool,
    mut write: impl FnMut() -> F,
) -> io::Result<T> {
    loop {
        match write().await {
            Err(error) if disk::is_full(&error) || disk::is_fault(&error) => {
                if !stuck.swap(true, Ordering::Relaxed) {
                    tracing::error!(%error, "metadata changes wait until the disk takes them");
                }
                tokio::time::sleep(WRITE_RETRY).await;
            }
            outcome => {
                stuck.store(false, Ordering::Relaxed);
                return outcome;
            }
        }
    }
}

/// Atomically replaces a file, on another thread, [`once_the_disk_works`].
pub async fn replace(volume: &Arc<Volume>, path: &Path, bytes: Vec<u8>) -> io::Result<()> {
    let shared = Arc::new((volume.clone(), path.to_owned(), bytes));
    let write = || {
        let shared = shared.clone();
        volume.sync_elsewhere(move || disk::replace(&*shared.0, &shared.1, &shared.2))
    };
    once_the_disk_works(&AtomicBool::default(), write).await
}

/// Reads a file, without changing it. `None` if it doesn't exist.
pub fn read<T: DeserializeOwned>(
    volume: &Volume,
    path: &Path,
    magic: Magic,
) -> Result<Option<Contents<T>>, RaftFileError> {
    disk::read_all(volume, path)?.map(|file| parse(&file, magic)).transpose()
}

fn parse<T: DeserializeOwned>(file: &[u8], magic: Magic) -> Result<Contents<T>, RaftFileError> {
    match word(file, magic.len()).filter(|_| file.starts_with(magic)) {
        Some(FORMAT_VERSION) => {}
        Some(version) if version > FORMAT_VERSION => return Err(RaftFileError::Newer(version)),
        _ => return Err(RaftFileError::Damaged(0)),
    }
    let mut frames = Vec::new();
    let mut offset = HEADER_BYTES;
    while let Some(body) = body(file, offset) {
        frames.push(postcard::from_bytes(body).map_err(|_| RaftFileError::Damaged(offset))?);
        offset += FRAME_HEADER_BYTES + body.len();
    }
    // The first frame is put in place whole, and one that has a successor was synced.
    let followed = (offset + 1..file.len()).any(|later| body_length(file, later).is_some());
    if frames.is_empty() || followed {
        return Err(RaftFileError::Damaged(offset));
    }
    Ok(Contents { frames, intact_bytes: offset as u64 })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAGIC: Magic = b"TESTFILE";

    /// A file of three frames, and where the last one starts.
    fn sample() -> (Vec<u8>, usize) {
        let mut file = [MAGIC.as_slice(), &FORMAT_VERSION.to_be_bytes()].concat();
        let mut last = 0;
        for text in ["first", "second", "third"] {
            last = file.len();
            file.extend(frame(last as u64, &text).unwrap());
        }
        (file, last)
    }

    #[test]
    fn a_tail_that_is_cut_or_zeroed_anywhere_loses_only_the_last_frame() {
        let (file, last) = sample();
        for cut in last..file.len() {
            let mut zeroed = file.clone();
            zeroed[cut..].fill(0);
            for torn in [&file[..cut], &zeroed] {
                let contents = parse::<String>(torn, MAGIC).unwrap();
                assert_eq!(contents.frames, ["first", "second"]);
                assert_eq!(contents.intact_bytes, last as u64);
            }
        }
    }

    #[test]
    fn a_flipped_bit_anywhere_before_the_last_frame_is_refused() {
        let (file, last) = sample();
        for bit in 0..last * 8 {
            let mut damaged = file.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(parse::<String>(&damaged, MAGIC).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_newer_format_is_told_apart_from_damage() {
        let (mut file, _) = sample();
        file[HEADER_BYTES - 1] = 2;
        assert!(matches!(parse::<String>(&file, MAGIC), Err(RaftFileError::Newer(2))));
    }
}
