//! The five codecs, as Kafka's clients frame them.

use std::cell::Cell;
use std::io::{self, Read, Write};

use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use crate::BatchError;

/// The most that one batch may inflate to. It bounds the time and memory that a batch can cost.
pub(super) const MAX_INFLATED_BYTES: usize = 128 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// Buffers and contexts that grew beyond this are freed rather than kept for the next batch.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// The framing of Java's snappy library: a magic number and two versions.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const UNDECODABLE: BatchError = BatchError::Invalid("its records can't be decompressed");

thread_local! {
    static WINDOW: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static ZSTD: Cell<Option<DCtx<'static>>> = const { Cell::new(None) };
}

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    /// Every codec, in the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: i16) -> Result<Self, BatchError> {
        Self::ALL.get(id as usize).copied().ok_or(BatchError::Invalid("its codec is unknown"))
    }

    pub(super) fn compress(self, plain: Vec<u8>, level: Option<i32>) -> Vec<u8> {
        self.try_compress(plain, level).expect("compressing into memory can't fail")
    }

    fn try_compress(self, plain: Vec<u8>, level: Option<i32>) -> io::Result<Vec<u8>> {
        match self {
            Self::None => Ok(plain),
            Self::Gzip => {
                // Kafka writes gzip's default as -1.
                let level = level.and_then(|it| it.try_into().ok()).map(flate2::Compression::new);
                let mut encoder =
                    flate2::write::GzEncoder::new(Vec::new(), level.unwrap_or_default());
                encoder.write_all(&plain)?;
                encoder.finish()
            }
            Self::Snappy => {
                let (mut framed, mut encoder) = (XERIAL_HEADER.to_vec(), snap::raw::Encoder::new());
                for chunk in plain.chunks(32 << 10) {
                    let block = encoder.compress_vec(chunk)?;
                    framed.extend_from_slice(&(block.len() as u32).to_be_bytes());
                    framed.extend_from_slice(&block);
                }
                Ok(framed)
            }
            Self::Lz4 => {
                use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
                encoder.write_all(&plain)?;
                Ok(encoder.finish()?)
            }
            Self::Zstd => {
                zstd::bulk::compress(&plain, level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL))
            }
        }
    }
}

enum Decoder<'a> {
    Stream(Box<dyn Read + 'a>),
    Snappy { input: &'a [u8], framed: bool },
    Zstd { context: Option<DCtx<'static>>, input: InBuffer<'a>, in_frame: bool },
}

/// A sliding window over decompressed records: it holds the current record and little more.
pub(super) struct Inflater<'a> {
    decoder: Decoder<'a>,
    window: Vec<u8>,
    unread: std::ops::Range<usize>,
    inflated_bytes: usize,
    max_bytes: usize,
    finished: bool,
}

impl<'a> Inflater<'a> {
    /// `None` if the records are not compressed.
    pub fn new(compression: Compression, body: &'a [u8], max_bytes: usize) -> Option<Self> {
        let decoder = match compression {
            Compression::None => return None,
            Compression::Gzip => {
                Decoder::Stream(Box::new(flate2::bufread::MultiGzDecoder::new(body)))
            }
            Compression::Lz4 => {
                Decoder::Stream(Box::new(lz4_flex::frame::FrameDecoder::new(Unending(body))))
            }
            Compression::Snappy => match body.split_at_checked(XERIAL_HEADER.len()) {
                Some((header, input)) if header[..8] == XERIAL_HEADER[..8] => {
                    Decoder::Snappy { input, framed: true }
                }
                _ => Decoder::Snappy { input: body, framed: false },
            },
            Compression::Zstd => {
                let context = Some(ZSTD.take().unwrap_or_else(DCtx::create));
                Decoder::Zstd { context, input: InBuffer::around(body), in_frame: false }
            }
        };
        Some(Self {
            decoder,
            window: WINDOW.take(),
            unread: 0..0,
            inflated_bytes: 0,
            max_bytes,
            finished: false,
        })
    }

    /// The unread bytes: at least `wanted`, unless the records end first.
    #[inline]
    pub fn peek(&mut self, wanted: usize) -> Result<&[u8], BatchError> {
        within_cap(wanted, self.max_bytes)?;
        while self.unread.len() < wanted && !self.finished {
            self.inflate_more()?;
        }
        Ok(&self.window[self.unread.clone()])
    }

    /// Consumes `count` bytes that [`Inflater::peek`] has shown.
    #[inline]
    pub fn take(&mut self, count: usize) -> &[u8] {
        self.unread.start += count;
        &self.window[self.unread.start - count..self.unread.start]
    }

    fn inflate_more(&mut self) -> Result<(), BatchError> {
        if self.unread.start > 0 {
            self.window.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        let (window, at) = (&mut self.window, self.unread.end);
        let added = match &mut self.decoder {
            Decoder::Stream(stream) => {
                let added = stream.read(room(window, at, CHUNK_BYTES)).map_err(|_| UNDECODABLE)?;
                self.finished = added == 0;
                added
            }
            Decoder::Snappy { input, framed } => {
                let block = snappy_block(input, *framed).ok_or(UNDECODABLE)?;
                self.finished = input.is_empty();
                let size = snap::raw::decompress_len(block).map_err(|_| UNDECODABLE)?;
                // Three bytes of snappy give at most 64, so a larger claim is false.
                if size / 22 > block.len() {
                    return Err(UNDECODABLE);
                }
                within_cap(self.inflated_bytes + size, self.max_bytes)?;
                let output = room(window, at, size);
                snap::raw::Decoder::new().decompress(block, output).map_err(|_| UNDECODABLE)?
            }
            Decoder::Zstd { context, input, in_frame } => {
                let context = context.as_mut().expect("the context is taken only on drop");
                let mut output = OutBuffer::around(room(window, at, CHUNK_BYTES));
                *in_frame =
                    context.decompress_stream(&mut output, input).map_err(|_| UNDECODABLE)? > 0;
                let drained = input.pos() == input.src.len();
                if drained && *in_frame && output.pos() == 0 {
                    return Err(UNDECODABLE);
                }
                self.finished = drained && !*in_frame;
                output.pos()
            }
        };
        self.unread.end += added;
        self.inflated_bytes += added;
        within_cap(self.inflated_bytes, self.max_bytes)
    }
}

impl Drop for Inflater<'_> {
    fn drop(&mut self) {
        if self.window.capacity() <= MAX_KEPT_BYTES {
            WINDOW.set(std::mem::take(&mut self.window));
        }
        if let Decoder::Zstd { context, .. } = &mut self.decoder
            && let Some(mut context) = context.take()
            && context.sizeof() <= MAX_KEPT_BYTES
            && context.reset(ResetDirective::SessionOnly).is_ok()
        {
            ZSTD.set(Some(context));
        }
    }
}

fn within_cap(bytes: usize, limit: usize) -> Result<(), BatchError> {
    if bytes > limit {
        return Err(BatchError::TooLarge { bytes, limit });
    }
    Ok(())
}

fn room(window: &mut Vec<u8>, at: usize, size: usize) -> &mut [u8] {
    if window.len() < at + size {
        window.resize(at + size, 0);
    }
    &mut window[at..at + size]
}

fn snappy_block<'a>(input: &mut &'a [u8], framed: bool) -> Option<&'a [u8]> {
    if !framed {
        return Some(std::mem::take(input));
    }
    let size = u32::from_be_bytes(*input.split_off(..4)?.first_chunk()?);
    input.split_off(..size as usize)
}

/// Fails when read past its end. The lz4 decoder would accept a frame that lacks its end mark,
/// which consumers then refuse.
struct Unending<'a>(&'a [u8]);

impl Read for Unending<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() && !buffer.is_empty() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.0.read(buffer)
    }
}
