//! Warns of a plan that lets fewer copies acknowledge a write than before.

use std::collections::{BTreeMap, BTreeSet};

use super::{Engine, Evaluation};
use crate::{Partition, words::Few};

/// Topics, by their minimum ISR before and after.
pub(super) type Lowered = BTreeMap<(usize, usize), BTreeSet<String>>;

impl Engine<'_> {
    /// What the plan has yet to lower, by a topic's config or by leaving it fewer replicas.
    pub(super) fn lowered_min_isr(&self, evaluation: &Evaluation, plan: usize) -> Lowered {
        let configured = (self.desired.plans[plan].topics.iter())
            .filter(|topic| {
                evaluation.claims.min_isr(&topic.name).is_some_and(|it| it.plan == plan)
            })
            .flat_map(|topic| self.snapshot.topic_range(&topic.name));
        let placed =
            evaluation.wants.iter().filter(|(_, want)| want.plan == plan).map(|(at, _)| *at);
        let mut lowered = Lowered::new();
        for at in configured.chain(placed) {
            let partition = &self.snapshot.partitions[at];
            let want = evaluation.wants.get(&at).filter(|want| want.plan == plan);
            let factor = want.map_or(partition.replication_factor(), |want| want.replicas.len());
            let before = partition.required_isr();
            let after = self.min_isr_after(evaluation, partition, factor);
            if partition.min_isr.is_some() && (1..before).contains(&after) {
                lowered.entry((before, after)).or_default().insert(partition.topic.clone());
            }
        }
        lowered
    }

    fn min_isr_after(
        &self,
        evaluation: &Evaluation,
        partition: &Partition,
        factor: usize,
    ) -> usize {
        let planned = evaluation.claims.min_isr(&partition.topic).map(|claim| claim.value);
        let chosen = self.observed.topics.get(&partition.topic).and_then(|it| it.chosen_min_isr);
        match planned.or(chosen) {
            Some(set) if self.shrinks_with_cluster(&partition.topic) => set.min(factor),
            // A change to fewer replicas than this is refused.
            Some(set) => set,
            // Both Kafka's default and Evenkeel's are 1 for fewer than three replicas.
            None if factor < 3 => 1,
            None => partition.required_isr(),
        }
    }

    /// Warns before anything is lowered, and returns the words for the plan's message. They stay for
    /// this revision, since a change of config is over before anyone could read them.
    pub(super) fn warn_of_min_isr(&mut self, plan: usize, mut lowered: Lowered) -> Option<String> {
        if self.desired.plans[plan].mode.acts() {
            let reported = self.memory.lowered.entry(self.tag(plan)).or_default();
            let before = reported.clone();
            for (change, topics) in lowered {
                reported.entry(change).or_default().extend(topics);
            }
            lowered = reported.clone();
            if lowered != before {
                self.emit(Some(plan), true, "LoweringMinIsr", describe(&lowered));
            }
        }
        (!lowered.is_empty()).then(|| describe(&lowered))
    }
}

fn describe(lowered: &Lowered) -> String {
    let changes = lowered.iter().map(|((before, after), topics)| {
        format!("of {} from {before} to {after}", Few::from_iter(topics))
    });
    let changes = Vec::from_iter(changes).join(", and ");
    format!("This plan lowers the minimum ISR {changes}, so fewer copies can acknowledge a write")
}
