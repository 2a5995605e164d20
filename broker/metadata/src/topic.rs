//! Topics and their names.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::Overrides;
use crate::error::refuse;
use crate::{ApiError, Partition, PartitionId, TopicId};

/// Where groups keep their offsets.
pub const CONSUMER_OFFSETS_TOPIC: &str = "__consumer_offsets";

/// Where transaction coordinators keep their state.
pub const TRANSACTION_STATE_TOPIC: &str = "__transaction_state";

/// The catalog of what is in the object store. The cluster is tiered from when it exists.
pub const REMOTE_SEGMENTS_TOPIC: &str = "__remote_segments";

/// With a dash and five digits, this fills the 255 bytes of a folder's name.
const MAX_NAME_LENGTH: usize = 249;

/// A topic, with its partitions and the configs set on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub(crate) partitions: imbl::Vector<Arc<Partition>>,
    pub(crate) overrides: Arc<Overrides>,
}

impl Topic {
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?).map(Arc::as_ref)
    }

    /// Its partitions, by index.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        let id = |index| PartitionId { topic: self.id, index };
        (0..).zip(&self.partitions).map(move |(index, partition)| (id(index), &**partition))
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    /// The configs set on the topic itself.
    pub fn overrides(&self) -> &Overrides {
        &self.overrides
    }

    pub fn is_internal(&self) -> bool {
        is_internal_topic(&self.name)
    }
}

/// Whether the brokers keep their own state in a topic of this name.
pub fn is_internal_topic(name: &str) -> bool {
    [CONSUMER_OFFSETS_TOPIC, TRANSACTION_STATE_TOPIC, REMOTE_SEGMENTS_TOPIC].contains(&name)
}

/// Kafka's rules for a topic's name, which also make it a safe name for a folder.
pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if name.is_empty() || name == "." || name == ".." {
        refuse!(InvalidTopicException, "A topic cannot be named {name:?}.");
    }
    if name.len() > MAX_NAME_LENGTH {
        refuse!(InvalidTopicException, "A topic's name has at most {MAX_NAME_LENGTH} characters.");
    }
    if !name.bytes().all(legal) {
        refuse!(
            InvalidTopicException,
            "Topic name {name:?} may contain only ASCII letters, digits, '.', '_' and '-'."
        );
    }
    Ok(())
}
