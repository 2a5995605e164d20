//! Deletes the topics that are to be absent, and notices those that someone else has deleted.

use std::collections::HashSet;

use super::{Engine, claims::TopicClaims, memory::hash, problem::Problem, tally::Tally};
use crate::{Reason, Step, balance::format_bytes, words};

/// How many topics that were made again a plan's record and message name.
const MOST_RECREATED: usize = 10;

impl Engine<'_> {
    pub(super) fn delete_topic(
        &mut self,
        topic: &str,
        claims: &TopicClaims,
        plan: usize,
        tally: &mut Tally,
    ) {
        let partitions = &self.snapshot.partitions[self.snapshot.topic_range(topic)];
        if let Some(problem) = self.why_not_deleted(topic, claims) {
            return tally.add_problem(topic, problem);
        }
        if partitions.is_empty() {
            return;
        }
        let count = words::count(partitions.len(), "partition");
        let size = format_bytes(partitions.iter().map(|it| it.size_bytes).sum());
        tally.deleting.add(format!("{topic} ({count}, {size} on brokers' disks)"));
        if !self.desired.suspend {
            self.change_topic(Step::DeleteTopic { topic: topic.to_owned() }, topic, plan, tally);
        }
    }

    fn why_not_deleted(&self, topic: &str, claims: &TopicClaims) -> Option<Problem> {
        if topic.starts_with("__") {
            let text =
                "a topic whose name begins with __ is the brokers' own, and no plan deletes it";
            return Some(Problem::persistent(Reason::InvalidConfig, text));
        }
        if self.snapshot.is_hidden(topic) {
            return Some(Problem::missing_topic(topic, self.snapshot));
        }
        // Whichever is older: of two wishes, the one that keeps the records wins.
        let other = &self.desired.plans[claims.needed_by?].name;
        let text = format!(
            "it is not deleted while plan {other} declares it or places its partitions; take it \
             out of there, or remove state: Absent"
        );
        Some(Problem::persistent(Reason::Conflict, text))
    }

    /// Warns of each topic that the plan had, and has to make again.
    pub(super) fn notice_deletions(&mut self, index: usize, tally: &mut Tally) {
        let plan = &self.desired.plans[index];
        let before = self.memory.met_topics.remove(&plan.id).unwrap_or_default();
        let mut met = HashSet::new();
        for topic in plan.topics.iter().filter(|topic| !topic.is_absent) {
            let name = &topic.name;
            if !self.snapshot.topic_range(name).is_empty() || self.snapshot.is_hidden(name) {
                met.insert(hash(name));
                continue;
            }
            let existed = self.milestones[index].reached || before.contains(&hash(name));
            let creates =
                (topic.partitions.is_some() || topic.has_local_partitions) && plan.mode.acts();
            if existed && creates && self.memory.is_new(("deleted", &plan.id, name), self.now) {
                let message = format!(
                    "Someone deleted {name}, and its records are gone. It is made again, empty. To \
                     delete it for good, give it state: Absent"
                );
                self.emit(Some(index), true, "TopicRecreated", message);
                let recreated = &mut self.milestones[index].recreated;
                recreated.extend((recreated.len() < MOST_RECREATED).then(|| name.clone()));
            }
        }
        self.memory.met_topics.insert(plan.id.clone(), met);
        let recreated: words::Few = self.milestones[index].recreated.iter().collect();
        if let Some(topics) = recreated.if_any() {
            let note = format!("Made again after a deletion, without the old records: {topics}");
            tally.notes.insert(0, note);
        }
    }
}
