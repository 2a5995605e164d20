//! Kafka's frames, bounded decoding, client connections, SCRAM and TLS.
//!
//! Every length that comes from the network is checked against the bytes that arrived before
//! memory is reserved for it.

pub mod admission;
pub mod client;
mod codec;
mod frame;
pub mod properties;
pub mod sasl;
pub mod scram;
mod secret;
mod stream;
#[cfg(test)]
mod testing;
pub mod tls;

pub use codec::{
    CodecError, RequestHeader, decode_request, decode_response, decoded_size, encode_request,
    encode_response, parse_request,
};
pub use frame::FrameReader;
pub use secret::Secret;
pub use stream::{ReadHalf, Stream, WriteHalf};
