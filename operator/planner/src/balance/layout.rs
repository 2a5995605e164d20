//! A placement being worked on, with the totals that the steps keep asking for.

use super::model::{BYTES, Level, Lists, Model, PartitionModel, VACANT, Weight, add};

pub(super) struct Layout<'m> {
    pub model: &'m Model<'m>,
    /// Where the data is. A replica anywhere else costs its size.
    pub origin: Lists,
    pub lists: Lists,
    /// By broker.
    pub loads: Vec<Weight>,
    /// How many replicas of each topic each broker holds.
    spread: Vec<u32>,
}

impl<'m> Layout<'m> {
    pub fn new(model: &'m Model, lists: Lists) -> Self {
        let mut layout = Self {
            model,
            origin: lists.clone(),
            loads: vec![[0.0; 3]; model.nodes.len()],
            spread: vec![0; model.topic_count * model.nodes.len()],
            lists: lists.clone(),
        };
        for part in &model.parts {
            for broker in lists.brokers(part) {
                layout.count(part, broker, 1);
            }
        }
        layout
    }

    /// Goes back to earlier lists. The data is still where it was.
    pub fn reset(&mut self, lists: Lists) {
        let fresh = Self::new(self.model, lists);
        (self.lists, self.loads, self.spread) = (fresh.lists, fresh.loads, fresh.spread);
    }

    /// Puts `to` in the place of `from`. Either may be [`VACANT`].
    pub fn replace(&mut self, part: &PartitionModel, from: usize, to: usize) {
        let place = self.lists.places_mut(part).iter_mut().find(|place| **place == from);
        *place.expect("only a replica that exists is replaced") = to;
        self.count(part, from, -1);
        self.count(part, to, 1);
    }

    pub fn topic_replicas(&self, topic: usize, broker: usize) -> u32 {
        self.spread[broker * self.model.topic_count + topic]
    }

    /// Whether the partition's replica on `from` could be on `to` instead, in no fewer racks and on
    /// no fewer hosts.
    pub fn may_move(&self, part: &PartitionModel, from: usize, to: usize) -> bool {
        let keeps_span = |level| {
            let place = |broker: usize| self.model.nodes[broker].place(level);
            let others_at =
                |at| self.lists.brokers(part).any(|b| b != from && place(b) == place(at));
            place(from) == place(to) || !others_at(to) || others_at(from)
        };
        self.model.domains[part.domain].takes[to]
            && part.anchor != Some(from)
            && !self.model.nodes[to].full
            && !self.lists.holds(part, to)
            && keeps_span(Level::Rack)
            && (!self.model.shares_hosts() || keeps_span(Level::Host))
    }

    /// How many of the partition's other replicas are in the broker's rack, or on its host.
    pub fn neighbours(&self, part: &PartitionModel, broker: usize, level: Level) -> usize {
        let place = |broker: usize| self.model.nodes[broker].place(level);
        self.lists.brokers(part).filter(|&b| b != broker && place(b) == place(broker)).count()
    }

    /// Kafka refuses any list that names a cordoned broker, even one that holds the replica already.
    pub fn names_cordoned(&self, part: &PartitionModel) -> bool {
        self.lists.brokers(part).any(|broker| self.model.nodes[broker].cordoned)
    }

    /// Whether the partition can bear a change that nothing forces.
    pub fn is_settled(&self, part: &PartitionModel) -> bool {
        !part.unsettled && !self.names_cordoned(part)
    }

    /// Whether the partition's replicas may move for the sake of balance.
    pub fn is_free(&self, part: &PartitionModel) -> bool {
        part.may_balance && self.is_settled(part)
    }

    /// Whether the broker's disk can take this many more bytes.
    pub fn has_room(&self, broker: usize, bytes: f64) -> bool {
        let node = &self.model.nodes[broker];
        bytes <= 0.0
            || (self.loads[broker][BYTES] + bytes <= node.disk_limit && bytes <= node.largest_room)
    }

    pub fn is_overfull(&self, broker: usize) -> bool {
        self.loads[broker][BYTES] > self.model.nodes[broker].disk_limit
    }

    /// The bytes by which the brokers that can give replicas up exceed their disks' limits.
    pub fn overfill(&self) -> f64 {
        let open = self.model.nodes.iter().zip(&self.loads).filter(|(node, _)| node.open);
        open.map(|(node, load)| (load[BYTES] - node.disk_limit).max(0.0)).sum()
    }

    /// By broker: the weight of the partitions that list it first.
    pub fn leader_loads(&self, weigh: impl Fn(&PartitionModel) -> Weight) -> Vec<Weight> {
        let mut loads = vec![[0.0; 3]; self.model.nodes.len()];
        for part in &self.model.parts {
            if let Some(leader) = self.lists.leader(part) {
                add(&mut loads[leader], weigh(part), 1.0);
            }
        }
        loads
    }

    fn count(&mut self, part: &PartitionModel, broker: usize, sign: i32) {
        if broker == VACANT {
            return;
        }
        add(&mut self.loads[broker], part.weight, f64::from(sign));
        let replicas = &mut self.spread[broker * self.model.topic_count + part.topic];
        *replicas = replicas.wrapping_add_signed(sign);
    }
}
