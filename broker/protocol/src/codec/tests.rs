use kafka_protocol::messages::*;
use kafka_protocol::protocol::VersionRange;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::layout::{Field, WireType};
use super::{RequestHeader, *};
use crate::testing::allocated_by;

type Recoded = (usize, Result<BytesMut, String>);

/// The unguarded codec of one request or response.
struct Codec {
    name: String,
    key: i16,
    fields: &'static [Field],
    versions: VersionRange,
    flexible: fn(i16) -> bool,
    /// Decodes, and returns the bytes allocated for that and the message encoded again.
    recode: fn(&mut Bytes, i16) -> Recoded,
}

fn recode<M: Decodable + Encodable>(body: &mut Bytes, version: i16) -> Recoded {
    let (message, allocated) = allocated_by(|| M::decode(body, version));
    let mut again = BytesMut::new();
    let encoded = message.and_then(|message| message.encode(&mut again, version));
    (allocated, encoded.map(|()| again).map_err(|error| error.to_string()))
}

fn codecs_of<R: Request>(name: &str) -> [Codec; 2] {
    let layout = layout_of(R::KEY).unwrap();
    let codec = |name, fields, recode| Codec {
        name,
        key: R::KEY,
        fields,
        versions: R::VERSIONS,
        flexible: is_flexible::<R>,
        recode,
    };
    [
        codec(name.to_owned(), layout.request, recode::<R>),
        codec(name.replace("Request", "Response"), layout.response, recode::<R::Response>),
    ]
}

macro_rules! codecs {
    ($($request:ident)*) => {
        fn codecs() -> Vec<Codec> {
            [$(codecs_of::<$request>(stringify!($request))),*].into_iter().flatten().collect()
        }
    };
}

include!("tests/every_request.rs");
with_every_request!(codecs);

/// Writes a random message from a layout alone.
struct Writer<'a> {
    random: &'a mut StdRng,
    version: i16,
    flexible: bool,
    out: Vec<u8>,
}

fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

impl Writer<'_> {
    fn structure(&mut self, fields: &[Field]) {
        let version = self.version;
        for field in fields.iter().filter(|field| field.tag.is_none() && field.is_in(version)) {
            self.value(field.wire_type);
        }
        if !self.flexible {
            return;
        }
        // Tags that the layout lacks are written too: if the decoder knows one, it misreads it.
        let kind_of = |tag| match fields.iter().find(|field| field.tag == Some(tag)) {
            Some(field) => field.is_in(version).then_some((tag, field.wire_type)),
            None => Some((tag, WireType::Fixed(3))),
        };
        let tags: Vec<_> =
            (0..6).filter_map(kind_of).filter(|_| self.random.random_bool(0.3)).collect();
        put_varint(&mut self.out, tags.len());
        for (tag, wire_type) in tags {
            let outer = std::mem::take(&mut self.out);
            self.value(wire_type);
            let value = std::mem::replace(&mut self.out, outer);
            put_varint(&mut self.out, tag as usize);
            put_varint(&mut self.out, value.len());
            self.out.extend(value);
        }
    }

    fn value(&mut self, wire_type: WireType) {
        match wire_type {
            WireType::Fixed(size) => {
                (0..size).for_each(|_| self.out.push(self.random.random_range(b'a'..=b'z')))
            }
            WireType::String => self.repeated(2, WireType::Fixed(1)),
            WireType::Bytes => self.repeated(4, WireType::Fixed(1)),
            WireType::FixedList(size) => self.repeated(4, WireType::Fixed(size)),
            WireType::StringList => self.repeated(4, WireType::String),
            WireType::List { fields, .. } => self.repeated(4, WireType::Nested(fields)),
            WireType::Nested(fields) => self.structure(fields),
            WireType::Optional(_) if self.random.random() => self.out.push(0xff),
            WireType::Optional(fields) => {
                self.out.push(1);
                self.structure(fields);
            }
        }
    }

    fn repeated(&mut self, prefix_bytes: usize, element: WireType) {
        let count: u32 = self.random.random_range(0..=2);
        if self.flexible {
            put_varint(&mut self.out, count as usize + 1);
        } else {
            self.out.extend(&count.to_be_bytes()[4 - prefix_bytes..]);
        }
        (0..count).for_each(|_| self.value(element));
    }
}

fn for_random_messages(each_version: usize, mut test: impl FnMut(&Codec, i16, Vec<u8>)) {
    let mut random = StdRng::seed_from_u64(1);
    for codec in codecs() {
        for version in codec.versions.min..=codec.versions.max {
            for _ in 0..each_version {
                let flexible = (codec.flexible)(version);
                let mut writer = Writer { random: &mut random, version, flexible, out: Vec::new() };
                writer.structure(codec.fields);
                test(&codec, version, writer.out);
            }
        }
    }
}

impl Codec {
    fn check(&self, body: &[u8], version: i16, allowance: usize) -> Result<(), CodecError> {
        layout::check(self.fields, body, version, (self.flexible)(version), allowance).map(drop)
    }
}

/// Already shared, as a frame is once its header is parsed, so that slicing allocates nothing.
fn shared(body: Vec<u8>) -> Bytes {
    Bytes::from(body).clone()
}

#[test]
fn every_layout_is_under_test() {
    let tested: Vec<_> = codecs().iter().map(|codec| codec.key).collect();
    for key in (0..200).filter(|key| layout_of(*key).is_ok()) {
        assert!(tested.contains(&key), "API {key}");
    }
}

#[test]
fn layouts_agree_with_the_decoder_and_the_encoder_at_every_version() {
    for_random_messages(40, |codec, version, body| {
        let name = &codec.name;
        let (checked, allocated) = allocated_by(|| codec.check(&body, version, usize::MAX));
        assert_eq!((checked, allocated), (Ok(()), 0), "{name} v{version}");
        let mut rest = shared(body);
        let again = (codec.recode)(&mut rest, version)
            .1
            .unwrap_or_else(|e| panic!("{name} v{version}: {e}"));
        assert!(rest.is_empty(), "{name} v{version}: the decoder stopped early");
        assert_eq!(codec.check(&again, version, usize::MAX), Ok(()), "{name} v{version}");
        if let Some((_, shorter)) = again.split_last() {
            assert_eq!(
                codec.check(shorter, version, usize::MAX),
                Err(CodecError::Truncated),
                "{name} v{version}"
            );
        }
    });
}

#[test]
fn the_allowance_is_charged_about_what_the_decoder_allocates() {
    for_random_messages(10, |codec, version, body| {
        let (allocated, _) = (codec.recode)(&mut shared(body.clone()), version);
        if allocated > 0 {
            let checked = codec.check(&body, version, allocated * 3 / 4);
            assert_eq!(checked, Err(CodecError::TooManyElements), "{} v{version}", codec.name);
        }
    });
}

#[test]
fn a_damaged_message_that_passes_the_check_decodes_within_the_allowance() {
    const ALLOWANCE: usize = 64 << 10;
    let damage: [&[u8]; 6] = [
        &[0x7f, 0xff, 0xff, 0xff],
        &[0xff, 0xff, 0xff, 0xff, 0x07],
        &[0xff, 0xff, 0xff, 0xff],
        &[0],
        &[1],
        &[9],
    ];
    let mut random = StdRng::seed_from_u64(2);
    let (mut passed, mut refused) = (0, 0);
    for_random_messages(60, |codec, version, mut body| {
        let at = random.random_range(0..=body.len());
        let bytes = damage[random.random_range(0..damage.len())];
        body.splice(at..body.len().min(at + bytes.len()), bytes.iter().copied());
        if codec.check(&body, version, ALLOWANCE).is_err() {
            refused += 1;
            return;
        }
        passed += 1;
        let (allocated, _) = (codec.recode)(&mut shared(body), version);
        assert!(allocated < 2 * ALLOWANCE, "{} v{version} allocated {allocated}", codec.name);
    });
    assert!(passed > 1000 && refused > 1000, "{passed} passed, {refused} were refused");
}

#[test]
fn a_claim_of_two_billion_topics_allocates_nothing() {
    let claim = Bytes::from_static(&[0x7f, 0xff, 0xff, 0xff]);
    let outcome = allocated_by(|| decode_request::<MetadataRequest>(claim, 1));
    assert_eq!(outcome, (Err(CodecError::Truncated), 0));

    let claim = Bytes::from_static(&[0, 0, 0, 7, 0x7f, 0xff, 0xff, 0xff]);
    let outcome = allocated_by(|| decode_response::<MetadataRequest>(claim, 1));
    assert_eq!(outcome, (Err(CodecError::Truncated), 0));
}

#[test]
fn millions_of_tiny_elements_are_refused() {
    let mut names = 3_000_000_i32.to_be_bytes().to_vec();
    names.resize(4 + 2 * 3_000_000, 0);
    assert_eq!(
        decode_request::<MetadataRequest>(names.into(), 1),
        Err(CodecError::TooManyElements)
    );

    let mut tags = vec![1, 1];
    put_varint(&mut tags, 1_000_000);
    for tag in 0..1_000_000 {
        put_varint(&mut tags, tag);
        tags.push(0);
    }
    assert_eq!(
        decode_request::<ApiVersionsRequest>(tags.into(), 3),
        Err(CodecError::TooManyElements)
    );
}

#[test]
fn a_fetch_of_a_hundred_thousand_partitions_is_accepted() {
    let topic =
        fetch_request::FetchTopic::default().with_partitions(vec![Default::default(); 100_000]);
    let request = FetchRequest::default().with_topics(vec![topic]);
    let (_, body) = parse_request(encode_request(1, "", 4, &request).unwrap().slice(4..)).unwrap();
    assert!(decode_request::<FetchRequest>(body, 4).unwrap() == request);
}

#[test]
fn a_known_tag_cannot_hide_a_claim_behind_a_wrong_size() {
    // Tag 0 of an ApiVersions response is an array; here it says that it takes no bytes.
    let frame = [0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0xff, 0xff, 0xff, 0xff, 0x07];
    let outcome = decode_response::<ApiVersionsRequest>(Bytes::copy_from_slice(&frame), 3);
    assert_eq!(outcome, Err(CodecError::Truncated));
}

#[test]
fn an_api_without_a_layout_is_never_decoded() {
    assert_eq!(decode_request::<VoteRequest>(Bytes::new(), 0), Err(CodecError::UnknownApi(52)));
}

#[test]
fn a_flexible_header_keeps_its_plain_client_id_and_skips_unknown_tags() {
    let frame = b"\x00\x03\x00\x0c\x00\x00\x00\x07\x00\x02me\x01\x05\x02xybody";
    let (header, body) = parse_request(Bytes::from_static(frame)).unwrap();
    let client_id = "me".into();
    assert_eq!(
        header,
        RequestHeader { api_key: ApiKey::Metadata, version: 12, correlation_id: 7, client_id }
    );
    assert_eq!(body, "body");
    for len in 0..frame.len() - body.len() {
        assert_eq!(parse_request(Bytes::from_static(&frame[..len])), Err(CodecError::Truncated));
    }
}

#[test]
fn an_api_versions_from_the_future_with_no_client_id_has_a_header() {
    let (header, _) =
        parse_request(Bytes::from_static(&[0, 18, 0, 99, 0, 0, 0, 7, 0xff, 0xff])).unwrap();
    assert_eq!((header.version, header.correlation_id, &*header.client_id), (99, 7, ""));
}

#[test]
fn only_api_versions_answers_without_header_tags_at_a_flexible_version() {
    let frame = encode_response(7, 3, &ApiVersionsResponse::default().with_error_code(35)).unwrap();
    assert_eq!(frame[4..10], [0, 0, 0, 7, 0, 35]);
    let frame =
        encode_response(7, 2, &SaslAuthenticateResponse::default().with_error_code(35)).unwrap();
    assert_eq!(frame[4..11], [0, 0, 0, 7, 0, 0, 35]);
    assert_eq!(frame[..4], (frame.len() as u32 - 4).to_be_bytes());
}
