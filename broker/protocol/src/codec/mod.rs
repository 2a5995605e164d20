//! Kafka's request and response headers, around the message codecs of `kafka-protocol`.

use std::fmt::Display;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use cursor::Cursor;

mod cursor;
mod layout;
mod layouts;
#[cfg(test)]
mod tests;

/// What a decoded message may take in memory: a base, and a multiple of its size on the wire.
/// The base alone holds a request that names 100,000 partitions.
const REQUEST_ALLOWANCE: (usize, usize) = (8 << 20, 4);
const RESPONSE_ALLOWANCE: (usize, usize) = (64 << 20, 8);

/// Why a message could not be read or written. Trying again never helps.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    #[error("API key {0} is not supported")]
    UnknownApi(i16),
    #[error("the message claims more than the bytes that arrived")]
    Truncated,
    #[error("the message has too many elements for its size")]
    TooManyElements,
    #[error("malformed message: {0}")]
    Malformed(String),
    #[error("the message can't be written at version {version}: {reason}")]
    Unencodable { version: i16, reason: String },
}

/// What precedes every request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestHeader {
    pub api_key: ApiKey,
    /// As sent: the caller checks that it serves this version.
    pub version: i16,
    pub correlation_id: i32,
    /// Empty if the client sent none. It shares the frame's memory: copy it to keep it.
    pub client_id: StrBytes,
}

/// Splits a frame into its request header and its body.
pub fn parse_request(mut frame: Bytes) -> Result<(RequestHeader, Bytes), CodecError> {
    let mut cursor = Cursor::new(&frame);
    let key = cursor.i16()?;
    let api_key = ApiKey::try_from(key).map_err(|()| CodecError::UnknownApi(key))?;
    let version = cursor.i16()?;
    let correlation_id = cursor.i32()?;
    let client_id_len = cursor.i16()?.max(0) as usize;
    let client_id = cursor.take(client_id_len)?;
    let client_id = StrBytes::from_utf8(frame.slice_ref(client_id))
        .unwrap_or_else(|_| String::from_utf8_lossy(client_id).into_owned().into());
    // An ApiVersions newer than ours must still be answered, and its header's layout is unknown.
    let too_new = api_key == ApiKey::ApiVersions && version > api_key.valid_versions().max;
    if api_key.request_header_version(version) >= 2 && !too_new {
        cursor.skip_tagged_fields()?;
    }
    frame.advance(frame.len() - cursor.remaining());
    Ok((RequestHeader { api_key, version, correlation_id, client_id }, frame))
}

/// Decodes a request's body. Strings and records in the result share `body`'s memory.
///
/// Besides that, the result takes at most about 8 MiB plus four times `body`'s size.
pub fn decode_request<R: Request>(mut body: Bytes, version: i16) -> Result<R, CodecError> {
    check_request(R::KEY, &body, version, is_flexible::<R>(version))?;
    R::decode(&mut body, version).map_err(malformed)
}

/// About how much memory [`decode_request`] would allocate. This allocates none.
pub fn decoded_size(header: &RequestHeader, body: &[u8]) -> Result<usize, CodecError> {
    let (key, version) = (header.api_key, header.version);
    check_request(key as i16, body, version, key.request_header_version(version) >= 2)
}

fn check_request(key: i16, body: &[u8], version: i16, flexible: bool) -> Result<usize, CodecError> {
    let (base, factor) = REQUEST_ALLOWANCE;
    layout::check(layout_of(key)?.request, body, version, flexible, base + factor * body.len())
}

/// Decodes a frame that answers an `R`, into its correlation id and its message.
pub fn decode_response<R: Request>(
    frame: Bytes,
    version: i16,
) -> Result<(i32, R::Response), CodecError> {
    let mut cursor = Cursor::new(&frame);
    let correlation_id = cursor.i32()?;
    if R::Response::header_version(version) >= 1 {
        cursor.skip_tagged_fields()?;
    }
    let mut body = frame.slice(frame.len() - cursor.remaining()..);
    let (base, factor) = RESPONSE_ALLOWANCE;
    let allowance = base + factor * body.len();
    layout::check(
        layout_of(R::KEY)?.response,
        &body,
        version,
        is_flexible::<R>(version),
        allowance,
    )?;
    let response = R::Response::decode(&mut body, version).map_err(malformed)?;
    Ok((correlation_id, response))
}

/// Encodes a whole response frame: size, header and message.
pub fn encode_response<M: Encodable + HeaderVersion>(
    correlation_id: i32,
    version: i16,
    response: &M,
) -> Result<Bytes, CodecError> {
    let [a, b, c, d] = correlation_id.to_be_bytes();
    let header_len = if M::header_version(version) >= 1 { 5 } else { 4 };
    encode_frame(&[a, b, c, d, 0][..header_len], version, response)
}

/// Encodes a whole request frame: size, header and message.
pub fn encode_request<R: Request>(
    correlation_id: i32,
    client_id: &str,
    version: i16,
    request: &R,
) -> Result<Bytes, CodecError> {
    let client_id_len = i16::try_from(client_id.len())
        .map_err(|_| unencodable(version, "the client id is over 32767 bytes"))?;
    let mut header = Vec::with_capacity(11 + client_id.len());
    header.put_i16(R::KEY);
    header.put_i16(version);
    header.put_i32(correlation_id);
    header.put_i16(client_id_len);
    header.put_slice(client_id.as_bytes());
    if is_flexible::<R>(version) {
        header.put_u8(0);
    }
    encode_frame(&header, version, request)
}

fn encode_frame<M: Encodable>(
    header: &[u8],
    version: i16,
    message: &M,
) -> Result<Bytes, CodecError> {
    let size = header.len() + message.compute_size(version).map_err(|e| unencodable(version, e))?;
    let prefix = i32::try_from(size).map_err(|_| unencodable(version, "it is over 2 GiB"))?;
    let mut frame = BytesMut::with_capacity(4 + size);
    frame.put_i32(prefix);
    frame.put_slice(header);
    message.encode(&mut frame, version).map_err(|e| unencodable(version, e))?;
    Ok(frame.freeze())
}

fn layout_of(key: i16) -> Result<&'static layout::Layout, CodecError> {
    layouts::LAYOUTS
        .iter()
        .find(|layout| layout.api as i16 == key)
        .ok_or(CodecError::UnknownApi(key))
}

fn is_flexible<R: Request>(version: i16) -> bool {
    R::header_version(version) >= 2
}

fn malformed(reason: impl Display) -> CodecError {
    CodecError::Malformed(reason.to_string().trim_end().to_owned())
}

fn unencodable(version: i16, reason: impl Display) -> CodecError {
    CodecError::Unencodable { version, reason: reason.to_string() }
}
