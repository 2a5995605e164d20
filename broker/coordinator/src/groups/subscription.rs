//! The metadata that consumers put in their JoinGroup requests.

use std::collections::BTreeSet;

use crate::codec::{NEVER_FLEXIBLE, Reader};

/// The protocol type of consumers, as opposed to Connect's workers and the like.
pub(super) const CONSUMER: &str = "consumer";

/// The topics of a subscription. Every version begins with them.
pub(super) fn topics(metadata: &[u8]) -> Option<BTreeSet<String>> {
    let (_, mut reader) = Reader::versioned(metadata, NEVER_FLEXIBLE).ok()?;
    reader.array(Reader::string).ok()
}
