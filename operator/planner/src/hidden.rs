//! What can't be concluded while the login may describe only some topics.

use std::collections::BTreeSet;

use crate::{
    BrokerId, Snapshot,
    words::{self, Few},
};

const ADVICE: &str = "grant it Describe on every topic";

/// Names the topics that the snapshot is known to lack, and says what to do.
pub fn hidden_topics(snapshot: &Snapshot) -> Option<String> {
    let topics = snapshot.brokers.iter().flat_map(|broker| broker.hidden_replicas.keys());
    let topics: Few = BTreeSet::from_iter(topics).into_iter().collect();
    topics.if_any().map(|topics| format!("this login may not describe {topics}; {ADVICE}"))
}

/// Why moving every replica in the snapshot off a broker may not empty it of the `covered` topics.
pub fn hidden_from_drain(
    snapshot: &Snapshot,
    id: BrokerId,
    covered: impl Fn(&str) -> bool,
) -> Option<String> {
    let broker = snapshot.broker(id);
    let hidden = broker.iter().flat_map(|broker| &broker.hidden_replicas);
    let (topics, counts): (Vec<_>, Vec<&usize>) = hidden.filter(|(name, _)| covered(name)).unzip();
    if !topics.is_empty() {
        let left = counts.into_iter().fold(0, |sum: usize, count| sum.saturating_add(*count));
        return Some(format!(
            "broker {id} still holds {} that this login may not describe, of {}; {ADVICE}",
            words::count(left, "replica"),
            Few::from_iter(topics),
        ));
    }
    // Before 4.0, Kafka lists a dead broker only in the replica lists of its topics.
    let may_hide =
        broker.map_or_else(|| hidden_topics(snapshot).is_some(), |b| b.may_hide_replicas);
    may_hide.then(|| {
        format!(
            "broker {id} can't say what it holds, and this login may not describe every topic, so \
             replicas may be left there; {ADVICE}"
        )
    })
}
