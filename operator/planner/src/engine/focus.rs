//! Chooses the topics that the next look must read, so that a move costs the same in any cluster.

use std::collections::BTreeSet;

use super::{Engine, Evaluation};
use crate::{Record, Step};

impl Engine<'_> {
    /// The topics in motion, or `None` for all. `next` has the throttles that stay.
    pub(super) fn focus(
        &mut self,
        evaluation: &mut Evaluation,
        active: &[usize],
        next: &Record,
    ) -> Option<BTreeSet<String>> {
        let mut needs_all = self.tracked.is_empty() && self.upcoming.is_empty();
        for &index in active {
            let (plan, tally) = (&self.desired.plans[index], &mut evaluation.tallies[index]);
            // A plan is first ready only on a look at all that it covers.
            tally.is_confirming =
                self.observed.focus.is_some() && !self.milestones[index].reached && tally.is_done();
            self.awaits_look |= tally.is_confirming;
            let changes_topics = !tally.updating.is_empty() || !tally.deleting.is_empty();
            needs_all |= tally.is_confirming || (plan.mode.acts() && changes_topics);
        }
        if needs_all {
            return None;
        }
        let elected = self.steps.iter().filter_map(|step| match step {
            Step::Elect { partition } => Some(&partition.topic),
            _ => None,
        });
        let moving = self.tracked.values().map(|tracked| &tracked.entry.key.topic);
        let moving = moving.chain(self.disk_moves.iter().map(|entry| &entry.key.topic));
        let topics = moving.chain(elected).chain(next.throttled_topics.keys()).map(String::as_str);
        let topics: BTreeSet<_> = topics.chain(self.upcoming.iter().copied()).collect();
        Some(topics.into_iter().map(str::to_owned).collect())
    }
}
