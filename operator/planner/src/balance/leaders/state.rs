//! The leaders being chosen, with the totals that the steps keep asking for.

use std::collections::BTreeSet;
use std::ops::Range;

use super::super::layout::Layout;
use super::super::model::{LEADERS, Model, Weight, add};
use super::super::topics::TopicTable;
use super::policy::candidates;
use super::shares::LeaderShares;

/// A partition that has more than one possible leader.
pub(super) struct Choice {
    pub part: usize,
    pub busy_topic: Option<usize>,
    pub weight: Weight,
    pub leader: usize,
    /// Its list changes anyway, so a new leader is no extra disturbance.
    pub is_changing: bool,
    candidates: Range<usize>,
}

pub(super) struct Leadership<'a> {
    pub model: &'a Model<'a>,
    pub goal: &'a LeaderShares,
    /// In order of partition.
    pub choices: Vec<Choice>,
    /// By broker.
    pub loads: Vec<Weight>,
    /// How many more partitions of each busy topic each broker may lead.
    pub headroom: TopicTable,
    /// Every choice's candidates, end to end.
    candidates: Vec<usize>,
    /// How many partitions of each topic each broker leads.
    by_topic: Vec<i32>,
}

impl<'a> Leadership<'a> {
    pub fn new(layout: &Layout<'a>, goal: &'a LeaderShares, forced: &BTreeSet<usize>) -> Self {
        let model = layout.model;
        let mut by_topic = vec![0; model.topic_count * model.nodes.len()];
        let (mut choices, mut all) = (Vec::new(), Vec::new());
        for (index, part) in model.parts.iter().enumerate() {
            let Some(leader) = layout.lists.leader(part) else { continue };
            by_topic[part.topic * model.nodes.len() + leader] += 1;
            let start = all.len();
            all.extend(candidates(layout, index, forced).into_iter().flatten());
            if all.len() > start + 1 {
                choices.push(Choice {
                    part: index,
                    busy_topic: part.busy_topic,
                    weight: goal.weight(part),
                    leader,
                    is_changing: layout.lists.places(part) != layout.origin.places(part),
                    candidates: start..all.len(),
                });
            }
        }
        let (loads, headroom) =
            (layout.leader_loads(|part| goal.weight(part)), goal.headroom(layout));
        Self { model, goal, choices, loads, headroom, candidates: all, by_topic }
    }

    /// The choice's possible leaders, its present one included.
    pub fn candidates(&self, choice: usize) -> &[usize] {
        &self.candidates[self.choices[choice].candidates.clone()]
    }

    pub fn successors(&self, choice: usize) -> impl Iterator<Item = usize> + Clone {
        let leader = self.choices[choice].leader;
        self.candidates(choice).iter().copied().filter(move |&broker| broker != leader)
    }

    /// How many partitions the broker leads beyond its share.
    pub fn surplus(&self, broker: usize) -> f64 {
        self.loads[broker][LEADERS] - self.goal.loads[broker][LEADERS]
    }

    /// How many partitions of the choice's topic the broker leads.
    pub fn siblings(&self, choice: usize, broker: usize) -> i32 {
        self.by_topic[self.topic_slot(choice, broker)]
    }

    /// Whether the broker can lead the choice without crowding its topic.
    pub fn has_headroom(&self, choice: usize, broker: usize) -> bool {
        self.choices[choice].busy_topic.is_none_or(|topic| self.headroom[(topic, broker)] > 0)
    }

    pub fn transfer(&mut self, choice: usize, to: usize) {
        let Choice { leader, weight, busy_topic, .. } = self.choices[choice];
        for (broker, change) in [(leader, -1), (to, 1)] {
            let slot = self.topic_slot(choice, broker);
            self.by_topic[slot] += change;
            add(&mut self.loads[broker], weight, f64::from(change));
            if let Some(topic) = busy_topic {
                self.headroom[(topic, broker)] -= change;
            }
        }
        self.choices[choice].leader = to;
    }

    fn topic_slot(&self, choice: usize, broker: usize) -> usize {
        self.model.parts[self.choices[choice].part].topic * self.loads.len() + broker
    }
}
