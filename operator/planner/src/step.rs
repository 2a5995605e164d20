//! The changes that can be asked of a cluster.

use std::collections::BTreeMap;

use crate::{BrokerId, PartitionKey, Throttle};

/// One request. Each may be repeated without harm.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Create a topic.
    CreateTopic { topic: String, layout: TopicLayout, config: BTreeMap<String, String> },
    /// Delete a topic, with its records.
    DeleteTopic { topic: String },
    /// Grow a topic to `total` partitions, the new ones on `replicas` if given.
    AddPartitions { topic: String, total: usize, replicas: Option<Vec<Vec<BrokerId>>> },
    /// Set some of a topic's settings.
    ConfigureTopic { topic: String, config: BTreeMap<String, String> },
    /// Replace a topic's lists of throttled replicas.
    ThrottleTopic { topic: String, lists: Throttle },
    /// Replace a broker's throttle rates.
    ThrottleBroker { broker: BrokerId, rates: Throttle },
    /// Replace the rate at which a broker copies between its log directories.
    ThrottleDisks { broker: BrokerId, rate: Option<String> },
    /// Have a broker keep its replica in this log directory, whether it has that replica yet or not.
    PlaceReplica { partition: PartitionKey, broker: BrokerId, log_dir: String },
    /// Move or reorder a partition's replicas.
    Reassign { partition: PartitionKey, replicas: Vec<BrokerId> },
    /// Cancel a partition's running move.
    Cancel { partition: PartitionKey },
    /// Make a partition's first replica its leader.
    Elect { partition: PartitionKey },
    /// Ask whether a step would be taken. For a move, that is only whether this login may ask.
    Validate(Box<Step>),
}

impl Step {
    /// Whether this sets a throttle or a disk that `other`, a move, must not start without.
    ///
    /// A move doesn't name the brokers that it copies from, so a broker's rates may cover any.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::ThrottleTopic { topic, .. }, Self::Reassign { partition, .. }) => {
                *topic == partition.topic
            }
            (Self::ThrottleBroker { rates, .. }, Self::Reassign { .. }) => {
                *rates != Throttle::default()
            }
            (Self::PlaceReplica { partition: placed, .. }, Self::Reassign { partition, .. }) => {
                placed == partition
            }
            (Self::ThrottleDisks { broker, rate }, Self::PlaceReplica { broker: holder, .. }) => {
                rate.is_some() && broker == holder
            }
            _ => false,
        }
    }
}

/// Where a new topic's replicas go.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicLayout {
    /// Where the controller puts them. Without a factor, it takes its default.
    Counted { partitions: usize, replication_factor: Option<usize> },
    /// On these brokers, by partition.
    Exact(Vec<Vec<BrokerId>>),
}

/// Why a step failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Whether trying again is likely to help.
    pub kind: FailureKind,
    /// What the cluster, or the network, said.
    pub message: String,
}

/// The sorts of failure that call for different reactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// It may or may not have happened, and may well work next time.
    Transient,
    /// The cluster judged the request and said no.
    Refused,
    /// This login may not do it.
    Denied,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttle_covers_only_the_moves_that_may_need_it() {
        let key = |topic: &str| PartitionKey::new(topic, 0);
        let moving = |topic: &str| Step::Reassign { partition: key(topic), replicas: vec![1] };
        let set = Throttle { leader: Some("1".into()), follower: None };
        let lists = Step::ThrottleTopic { topic: "orders".into(), lists: set.clone() };
        assert!(lists.covers(&moving("orders")));
        assert!(!lists.covers(&moving("stock")));
        assert!(!lists.covers(&Step::Cancel { partition: key("orders") }));
        let rates = |rates| Step::ThrottleBroker { broker: 0, rates };
        assert!(rates(set).covers(&moving("stock")));
        assert!(!rates(Throttle::default()).covers(&moving("stock")));
    }
}
