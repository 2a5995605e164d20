//! A connection's bytes: cut into frames, and each decoded as a request and as an answer.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use evenkeel_protocol::{
    FrameReader, decode_request, decode_response, encode_request, parse_request,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use tokio::io::{AsyncRead, ReadBuf};

const MAX_FRAME_BYTES: usize = 100 << 20;

pub fn check(input: &[u8]) -> bool {
    check_framing(input);
    // Whatever its size says, since most mutations leave that wrong.
    let frame = Bytes::copy_from_slice(input.get(4..).unwrap_or_default());
    parse_request(frame).is_ok_and(|(header, body)| decode(header.api_key, header.version, body))
}

/// However the bytes arrive, the reader gives the frames that their sizes describe, and no others.
fn check_framing(input: &[u8]) {
    let chunk = 1 << (input.last().unwrap_or(&0) % 16);
    let mut reader = FrameReader::new(Chunks { rest: input, chunk }, MAX_FRAME_BYTES);
    let mut rest = input;
    loop {
        let read = pin!(reader.next()).poll(&mut Context::from_waker(Waker::noop()));
        let expected = rest
            .split_first_chunk()
            .and_then(|(size, body)| body.split_at_checked(u32::from_be_bytes(*size) as usize));
        match (read, expected) {
            (Poll::Ready(Ok(Some(frame))), Some((expected, after))) if frame == expected => {
                rest = after;
            }
            (Poll::Ready(Ok(None)), None) if rest.is_empty() => return,
            (Poll::Ready(Err(_)), None) if !rest.is_empty() => return,
            (read, _) => panic!("read {read:?} from {rest:?}"),
        }
    }
}

struct Chunks<'a> {
    rest: &'a [u8],
    chunk: usize,
}

impl AsyncRead for Chunks<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (now, later) =
            self.rest.split_at(self.chunk.min(self.rest.len()).min(buffer.remaining()));
        buffer.put_slice(now);
        self.rest = later;
        Poll::Ready(Ok(()))
    }
}

/// What decodes is written and read again, and must then be written the same.
fn decode_as<R: Request>(version: i16, body: Bytes) -> bool {
    if !(R::VERSIONS.min..=R::VERSIONS.max).contains(&version) {
        return false;
    }
    let _ = decode_response::<R>(body.clone(), version);
    let Ok(request) = decode_request::<R>(body, version) else { return false };
    let frame = encode(version, &request).expect("what was read can be written");
    let (_, body) = parse_request(frame.slice(4..)).expect("our own header parses");
    let again = decode_request::<R>(body, version).expect("our own request decodes");
    assert_eq!(encode(version, &again), Some(frame));
    true
}

fn encode<R: Request>(version: i16, request: &R) -> Option<Bytes> {
    encode_request(7, "fuzz", version, request).ok()
}

fn at_each_version<R: Request>(request: R) -> Vec<Vec<u8>> {
    let versions = R::VERSIONS.min..=R::VERSIONS.max;
    versions.filter_map(|version| encode(version, &request)).map(Vec::from).collect()
}

macro_rules! requests {
    ($($request:ident)*) => {
        fn decode(api: ApiKey, version: i16, body: Bytes) -> bool {
            $(if api as i16 == $request::KEY {
                return decode_as::<$request>(version, body);
            })*
            false
        }

        fn empty_requests() -> Vec<Vec<u8>> {
            [$(at_each_version($request::default())),*].concat()
        }
    };
}

include!("../../../broker/protocol/src/codec/tests/every_request.rs");
with_every_request!(requests);

/// Every request at every version, and the most nested ones with something in their lists.
pub fn seeds() -> Vec<Vec<u8>> {
    let (mut produce, mut fetch) = (ProduceRequest::default(), FetchRequest::default());
    produce.topic_data.push(Default::default());
    produce.topic_data[0].partition_data.push(Default::default());
    produce.topic_data[0].partition_data[0].records = Some(Bytes::from_static(b"records"));
    fetch.topics.push(Default::default());
    fetch.topics[0].partitions.push(Default::default());
    let mut create = CreateTopicsRequest::default();
    create.topics.push(Default::default());
    create.topics[0].assignments.push(Default::default());
    create.topics[0].configs.push(Default::default());
    [empty_requests(), at_each_version(produce), at_each_version(fetch), at_each_version(create)]
        .concat()
}
