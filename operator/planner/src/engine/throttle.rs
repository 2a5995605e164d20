//! Keeps Kafka's four throttle settings (KIP-73) in step with the moves, and restores earlier values.
//!
//! A throttle leaves the record only once the write that lifts it has been answered, and a read
//! shows it lifted. A read alone could date from before the write that set it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Engine, track::MovePhase};
use crate::{
    BrokerId, FOLLOWER_THROTTLED_REPLICAS, LEADER_THROTTLED_REPLICAS, Record, Step, Throttle,
    UNREADABLE_RATE,
    record::{AddedEntries, Move},
};

/// How long another tool is given to lift its rates once its moves have ended.
const LIFTED_WITHIN: Duration = Duration::from_secs(10);

impl Engine<'_> {
    /// Returns a record with the throttles filled in, and drops the moves that have none left.
    pub(super) fn throttle(&mut self) -> Record {
        let mut lists = BTreeMap::<String, AddedEntries>::new();
        let mut brokers = BTreeSet::new();
        for tracked in self.tracked.values().filter(|_| self.desired.throttle.is_some()) {
            let entry = &tracked.entry;
            if matches!(tracked.phase, MovePhase::Running | MovePhase::Undoing) && entry.copies() {
                let lists = lists.entry(entry.key.topic.clone()).or_default();
                lists.leader.extend(entry.from.iter().map(|&id| list_entry(entry, id)));
                lists.follower.extend(entry.adding().map(|id| list_entry(entry, id)));
                brokers.extend(entry.from.iter().chain(&entry.to));
            }
        }
        for entry in self.hidden_moves().filter(|_| self.desired.throttle.is_some()) {
            brokers.extend(entry.from.iter().chain(&entry.to));
        }
        let mut next = Record::default();
        next.throttled_topics = self.throttle_topics(&lists);
        next.earlier_rates = self.throttle_brokers(&brokers);

        let lingers = |entry: &Move| {
            let involved = || entry.from.iter().chain(&entry.to).copied();
            let listed = next.throttled_topics.get(&entry.key.topic).is_some_and(|added| {
                let mut entries = involved().map(|id| list_entry(entry, id));
                entries.any(|e| added.leader.contains(&e) || added.follower.contains(&e))
            });
            let rated = |id| next.earlier_rates.contains_key(&id) && !brokers.contains(&id);
            listed || involved().any(|id| rated(id) && self.observed.rates.contains_key(&id))
        };
        self.tracked
            .retain(|_, tracked| tracked.phase != MovePhase::Over || lingers(&tracked.entry));
        self.memory.answered_lists.retain(|topic, _| next.throttled_topics.contains_key(topic));
        self.memory.answered_rates.retain(|id, _| next.earlier_rates.contains_key(id));
        next
    }

    fn throttle_topics(
        &mut self,
        wanted: &BTreeMap<String, AddedEntries>,
    ) -> BTreeMap<String, AddedEntries> {
        let mut recorded = self.record.throttled_topics.clone();
        for topic in wanted.keys() {
            recorded.entry(topic.clone()).or_default();
        }
        let none = AddedEntries::default();
        recorded.retain(|topic, added| {
            let settings = self.observed.topics.get(topic);
            let Some(settings) = settings.filter(|_| self.observed.has_fresh_settings(topic))
            else {
                return !self.snapshot.topic_range(topic).is_empty()
                    || self.snapshot.is_hidden(topic);
            };
            let wanted = wanted.get(topic).unwrap_or(&none);
            let answered = self.memory.answered_lists.get(topic);
            let current = |name| settings.overrides.get(name).map(String::as_str);
            let (leader, leader_differs) = merge(
                current(LEADER_THROTTLED_REPLICAS),
                answered.map(|lists| lists.leader.as_deref()),
                &wanted.leader,
                &mut added.leader,
            );
            let (follower, follower_differs) = merge(
                current(FOLLOWER_THROTTLED_REPLICAS),
                answered.map(|lists| lists.follower.as_deref()),
                &wanted.follower,
                &mut added.follower,
            );
            if leader_differs || follower_differs {
                self.memory.answered_lists.remove(topic);
                let lists = Throttle { leader, follower };
                self.steps.push(Step::ThrottleTopic { topic: topic.clone(), lists });
            }
            *added != none
        });
        recorded
    }

    /// A broker that doesn't answer is left for later, since only it takes its own settings.
    fn throttle_brokers(&mut self, wanted: &BTreeSet<BrokerId>) -> BTreeMap<BrokerId, Throttle> {
        let mut earlier = self.record.earlier_rates.clone();
        self.watch_foreign_throttles();
        for (&broker, current) in &self.observed.rates {
            let is_unreadable = [&current.leader, &current.follower]
                .iter()
                .any(|it| it.as_deref() == Some(UNREADABLE_RATE));
            // Someone's rate that could not be put back stays, and holds our moves too.
            if is_unreadable && !earlier.contains_key(&broker) {
                continue;
            }
            let written = self
                .memory
                .answered_rates
                .get(&broker)
                .filter(|it| is_unreadable && is_for_moves(it));
            let current = &written.unwrap_or(current).clone();
            // What we took for a lasting rate was another tool's, which has now lifted it.
            if let Some(before) = earlier.get_mut(&broker).filter(|before| is_for_moves(before))
                && *current == Throttle::default()
            {
                *before = Throttle::default();
            }
            // Another tool's rate must not be recorded as the earlier one: we would restore it after
            // that tool had lifted it.
            let is_foreign =
                self.memory.foreign_throttles.contains_key(&broker) && is_for_moves(current);
            let rates = if is_foreign && !earlier.contains_key(&broker) {
                None
            } else if wanted.contains(&broker) {
                earlier.entry(broker).or_insert_with(|| current.clone());
                let rate = self.rate_of(broker).map(|rate| rate.to_string());
                Some(Throttle { leader: rate.clone(), follower: rate })
                    .filter(|ours| ours != current)
            } else if let Some(before) = earlier.get(&broker).cloned() {
                // Another tool's running move keeps a rate that it has set since ours was lifted.
                let is_theirs = is_foreign
                    && self.memory.foreign_throttles[&broker] == self.now
                    && self.memory.throttle_failure.is_none();
                let restored = (*current == before || is_theirs)
                    && self.memory.answered_rates.get(&broker) == Some(&before);
                if restored {
                    earlier.remove(&broker);
                }
                (!restored).then_some(before)
            } else {
                None
            };
            if let Some(rates) = rates {
                self.memory.answered_rates.remove(&broker);
                self.steps.push(Step::ThrottleBroker { broker, rates });
            }
        }
        earlier
    }

    fn watch_foreign_throttles(&mut self) {
        let now = self.now;
        let seen = &mut self.memory.foreign_throttles;
        seen.retain(|_, at| now.saturating_duration_since(*at) < LIFTED_WITHIN);
        for (at, partition) in self.snapshot.partitions.iter().enumerate() {
            if !partition.is_moving() || self.tracked.contains_key(&at) {
                continue;
            }
            let settings = self.observed.topics.get(&partition.topic);
            if settings.is_some_and(|it| it.overrides.contains_key(FOLLOWER_THROTTLED_REPLICAS)) {
                seen.extend(partition.replicas.iter().map(|&id| (id, now)));
            }
        }
    }
}

/// Whether both sides have one rate, as tools that move replicas set them.
fn is_for_moves(rates: &Throttle) -> bool {
    rates.leader.is_some() && rates.leader == rates.follower
}

fn list_entry(entry: &Move, broker: BrokerId) -> String {
    format!("{}:{broker}", entry.key.partition)
}

/// Works out one list: other people's entries and the `wanted` ones. Brings `added` up to date, and
/// says whether the list must be written.
fn merge(
    current: Option<&str>,
    answered: Option<Option<&str>>,
    wanted: &BTreeSet<String>,
    added: &mut BTreeSet<String>,
) -> (Option<String>, bool) {
    let current = entries(current);
    if current.contains("*") {
        added.clear();
        return (Some("*".to_owned()), false);
    }
    if let Some(written) = answered.map(entries) {
        added.retain(|e| wanted.contains(e) || current.contains(&**e) || written.contains(&**e));
    }
    added.extend(wanted.iter().filter(|entry| !current.contains(entry.as_str())).cloned());
    let theirs = current.iter().copied().filter(|entry| !added.contains(*entry));
    let list: BTreeSet<_> = theirs.chain(wanted.iter().map(String::as_str)).collect();
    let differs = list != current || !added.is_subset(wanted);
    ((!list.is_empty()).then(|| Vec::from_iter(list).join(",")), differs)
}

fn entries(list: Option<&str>) -> BTreeSet<&str> {
    list.unwrap_or("").split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect()
}
