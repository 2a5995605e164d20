//! The snapshot and the constraints, restated in dense indexes for the inner loops.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Constraints, Rule, Shape, topics};
use crate::snapshot::{Broker, BrokerId, Partition, Snapshot};

/// No move fills a disk beyond this fraction.
pub(crate) const DISK_LIMIT: f64 = 0.8;

/// Bytes, replicas and write rate: what a replica brings to its broker.
pub(super) type Weight = [f64; 3];
pub(super) const BYTES: usize = 0;
pub(super) const REPLICAS: usize = 1;
pub(super) const RATE: usize = 2;

/// The same places in what a partition brings to its leader.
pub(super) const BYTES_OUT: usize = 0;
pub(super) const LEADERS: usize = 1;
pub(super) const BYTES_IN: usize = 2;

pub(super) fn add(load: &mut Weight, weight: Weight, times: f64) {
    load.iter_mut().zip(weight).for_each(|(load, weight)| *load += times * weight);
}

/// Marks a place in a replica list that holds no broker.
pub(super) const VACANT: usize = usize::MAX;

pub(super) struct Model<'a> {
    /// In order of id. Everywhere else a broker is an index into this.
    pub nodes: Vec<BrokerModel<'a>>,
    /// In order of name.
    pub parts: Vec<PartitionModel<'a>>,
    /// The brokers of each rack. Those without a rack share one, as in Kafka.
    pub racks: Vec<Vec<usize>>,
    /// How many machines the brokers run on. One that names none has a machine of its own.
    pub hosts: usize,
    /// Each distinct set of brokers that some partition is confined to.
    pub domains: Vec<Domain>,
    pub topic_count: usize,
    /// The partitions of each topic that must be spread.
    pub busy_topics: Vec<Range<usize>>,
    /// The replica lists once running moves have ended.
    pub observed: Lists,
    /// The same, but with pinned partitions where they are pinned.
    pub start: Lists,
    /// As a fraction.
    pub tolerance: f64,
}

pub(super) struct BrokerModel<'a> {
    pub id: BrokerId,
    pub rack: usize,
    pub rack_name: Option<&'a str>,
    /// Its machine, which lies within its rack.
    pub host: usize,
    pub down: bool,
    /// It is down, and surely holds nothing.
    pub gone: bool,
    /// Every disk of its has failed.
    pub failed: bool,
    /// It can give replicas up, but can't take even an empty one.
    pub full: bool,
    pub cordoned: bool,
    pub draining: bool,
    /// It may be given new replicas.
    pub open: bool,
    /// By the leader policy. The lowest leads.
    pub rank: (bool, bool),
    /// The bytes of replicas that fill its disk to [`DISK_LIMIT`]; infinite where unknown.
    pub disk_limit: f64,
    /// The most that one of its several disks can take at once; else infinite.
    pub largest_room: f64,
    /// Its share over the lightest broker's, where no rule decides.
    pub size: f64,
}

pub(super) struct PartitionModel<'a> {
    pub source: &'a Partition,
    /// Its place in the snapshot.
    pub index: usize,
    pub topic: usize,
    /// Its topic's place in [`Model::busy_topics`].
    pub busy_topic: Option<usize>,
    pub weight: Weight,
    pub leader_weight: Weight,
    pub replication_factor: usize,
    pub domain: usize,
    /// The broker that must come first.
    pub anchor: Option<usize>,
    pub pinned: bool,
    pub may_repair: bool,
    pub may_reorder: bool,
    pub may_spread: bool,
    pub may_balance: bool,
    /// A running move should end undisturbed, and without an in-sync replica nothing can be copied.
    pub unsettled: bool,
    /// Where its replica list begins in [`Lists`], and how long it may become.
    offset: usize,
    room: usize,
}

pub(super) struct Domain {
    /// By broker: a replica that is there may stay.
    pub keeps: Vec<bool>,
    /// By broker: a replica may be added there.
    pub takes: Vec<bool>,
    pub takers: usize,
    /// The best rank among the brokers that keep replicas.
    pub best_rank: (bool, bool),
    /// By level: how many racks, or hosts, have a broker that takes replicas.
    pub reach: [usize; 2],
    /// By level, and then by rack or host: whether it is one of those.
    pub reaches: [Vec<bool>; 2],
}

/// What a partition's replicas are spread over.
#[derive(Clone, Copy)]
pub(super) enum Level {
    Rack,
    Host,
}

impl BrokerModel<'_> {
    /// Its rack, or its host.
    pub fn place(&self, level: Level) -> usize {
        match level {
            Level::Rack => self.rack,
            Level::Host => self.host,
        }
    }
}

/// Every partition's replica list, end to end. Unused places are [`VACANT`].
#[derive(Clone, PartialEq)]
pub(super) struct Lists(Vec<usize>);

impl Lists {
    pub fn places(&self, part: &PartitionModel) -> &[usize] {
        &self.0[part.offset..part.offset + part.room]
    }

    pub fn places_mut(&mut self, part: &PartitionModel) -> &mut [usize] {
        &mut self.0[part.offset..part.offset + part.room]
    }

    pub fn brokers(&self, part: &PartitionModel) -> impl Iterator<Item = usize> + Clone + use<'_> {
        self.places(part).iter().copied().filter(|&broker| broker != VACANT)
    }

    pub fn leader(&self, part: &PartitionModel) -> Option<usize> {
        self.brokers(part).next()
    }

    /// Puts one of the partition's replicas first, and keeps the order of the others.
    pub fn set_leader(&mut self, part: &PartitionModel, leader: usize) {
        let places = self.places_mut(part);
        let at = places.iter().position(|&broker| broker == leader);
        places[..=at.expect("only a replica leads")].rotate_right(1);
    }

    pub fn holds(&self, part: &PartitionModel, broker: usize) -> bool {
        self.places(part).contains(&broker)
    }
}

impl<'a> Model<'a> {
    pub fn new(snapshot: &'a Snapshot, constraints: &Constraints) -> Self {
        let (nodes, racks) = nodes_and_racks(snapshot, constraints);
        let mut model = Self {
            hosts: nodes.iter().map(|node| node.host + 1).max().unwrap_or(0),
            nodes,
            racks,
            parts: Vec::with_capacity(snapshot.partitions.len()),
            domains: Vec::new(),
            topic_count: 0,
            busy_topics: Vec::new(),
            observed: Lists(Vec::new()),
            start: Lists(Vec::new()),
            tolerance: f64::from(constraints.tolerance_percent) / 100.0,
        };
        let mut by_name: Vec<_> = snapshot.partitions.iter().enumerate().collect();
        by_name.sort_by_key(|(_, partition)| (&partition.topic, partition.partition));
        let mut domains = BTreeMap::new();
        for (index, source) in by_name {
            let rule = constraints.rules.get(index).copied().unwrap_or(Rule::Leave);
            let only = shape(rule).only_brokers;
            let domain = *domains.entry(only).or_insert_with(|| model.add_domain(only));
            model.add_part(source, index, rule, domain);
        }
        model.set_disk_limits(snapshot);
        model.busy_topics = topics::busy(&model);
        for (topic, range) in model.busy_topics.iter().enumerate() {
            model.parts[range.clone()].iter_mut().for_each(|part| part.busy_topic = Some(topic));
        }
        model
    }

    /// How many racks, or hosts, the brokers are in.
    pub fn span(&self, level: Level, brokers: impl Iterator<Item = usize> + Clone) -> usize {
        let places = brokers.map(|broker| self.nodes[broker].place(level));
        let is_first = |&(at, place): &(usize, usize)| !places.clone().take(at).any(|p| p == place);
        places.clone().enumerate().filter(is_first).count()
    }

    /// The partitions of the busy topics, each with its topic's place among those.
    pub fn busy_parts(&self) -> impl Iterator<Item = (usize, &PartitionModel<'a>)> {
        let topics = self.busy_topics.iter().enumerate();
        topics.flat_map(|(at, range)| self.parts[range.clone()].iter().map(move |part| (at, part)))
    }

    /// Whether any two brokers run on one machine.
    pub fn shares_hosts(&self) -> bool {
        self.hosts < self.nodes.len()
    }

    fn node(&self, id: BrokerId) -> usize {
        self.nodes.binary_search_by_key(&id, |node| node.id).expect("every id named has a node")
    }

    fn add_domain(&mut self, only: &[BrokerId]) -> usize {
        let allowed =
            |node: &BrokerModel| !node.draining && (only.is_empty() || only.contains(&node.id));
        let keeps = self.nodes.iter().map(allowed).collect();
        let takes: Vec<bool> = self.nodes.iter().map(|node| node.open && allowed(node)).collect();
        let takers = || self.nodes.iter().filter(|node| node.open && allowed(node));
        let reaches = [Level::Rack, Level::Host].map(|level| {
            let mut reaches = vec![false; self.nodes.len()];
            takers().for_each(|node| reaches[node.place(level)] = true);
            reaches
        });
        let reach = reaches.each_ref().map(|places| places.iter().filter(|&&it| it).count());
        let takers = takers().count();
        let ranks = self.nodes.iter().filter(|node| allowed(node)).map(|node| node.rank);
        let best_rank = ranks.min().unwrap_or_default();
        self.domains.push(Domain { keeps, takes, takers, best_rank, reach, reaches });
        self.domains.len() - 1
    }

    fn add_part(&mut self, source: &'a Partition, index: usize, rule: Rule, domain: usize) {
        if self.parts.last().is_none_or(|last| last.source.topic != source.topic) {
            self.topic_count += 1;
        }
        let observed = self.distinct_nodes(&source.target());
        let start = match rule {
            Rule::Pinned(ids) => self.distinct_nodes(ids),
            _ => observed.clone(),
        };
        let replication_factor = shape(rule).replication_factor.map_or(start.len(), |n| n.max(1));
        let room = replication_factor.min(self.nodes.len()).max(observed.len()).max(start.len());
        let find = |id| self.nodes.binary_search_by_key(&id, |node| node.id).ok();
        let anchor = shape(rule).leader.and_then(find);
        // It joins the list before another gives way.
        let room = room + usize::from(anchor.is_some());
        let offset = self.start.0.len();
        for (lists, list) in [(&mut self.observed, observed), (&mut self.start, start)] {
            lists.0.extend(list);
            lists.0.resize(offset + room, VACANT);
        }
        self.parts.push(PartitionModel {
            source,
            index,
            topic: self.topic_count - 1,
            weight: [source.size_bytes as f64, 1.0, source.bytes_in_per_second as f64],
            leader_weight: [
                source.bytes_out_per_second as f64,
                1.0,
                source.bytes_in_per_second as f64,
            ],
            busy_topic: None,
            replication_factor,
            domain,
            anchor,
            pinned: matches!(rule, Rule::Pinned(_)),
            may_repair: !matches!(rule, Rule::Leave | Rule::Pinned(_)),
            may_reorder: matches!(rule, Rule::Reorder(_) | Rule::Spread(_) | Rule::Balance(_)),
            may_spread: matches!(rule, Rule::Spread(_) | Rule::Balance(_)),
            may_balance: matches!(rule, Rule::Balance(_)),
            unsettled: source.is_moving()
                || (!source.replicas.is_empty() && source.isr().next().is_none()),
            offset,
            room,
        });
    }

    fn distinct_nodes(&self, ids: &[BrokerId]) -> Vec<usize> {
        let firsts = ids.iter().enumerate().filter(|&(at, id)| !ids[..at].contains(id));
        firsts.map(|(_, &id)| self.node(id)).collect()
    }

    /// A disk that is shared with other files counts as that much smaller.
    fn set_disk_limits(&mut self, snapshot: &Snapshot) {
        let mut held = vec![0.0; self.nodes.len()];
        for partition in &snapshot.partitions {
            for &id in &partition.replicas {
                held[self.node(id)] += partition.bytes_held_on(id) as f64;
            }
        }
        for broker in &snapshot.brokers {
            let Some(capacity) = broker.capacity_bytes.filter(|&bytes| bytes > 0) else { continue };
            let node = self.node(broker.id);
            let used = broker.free_bytes.map_or(0, |free| capacity.saturating_sub(free));
            let other_files = (used as f64 - held[node]).max(0.0);
            let limit = DISK_LIMIT * (capacity as f64 - other_files);
            // A cordon takes room from new replicas, and is no reason to move old ones.
            let open = limit - DISK_LIMIT * broker.cordoned_free_bytes() as f64;
            self.nodes[node].disk_limit = open.max(held[node]).min(limit);
        }
    }
}

fn shape(rule: Rule) -> Shape {
    match rule {
        Rule::Repair(shape) | Rule::Reorder(shape) | Rule::Spread(shape) | Rule::Balance(shape) => {
            shape
        }
        Rule::Leave | Rule::Pinned(_) => Shape::default(),
    }
}

/// A broker that only a replica list names is taken to be down.
fn nodes_and_racks<'a>(
    snapshot: &'a Snapshot,
    constraints: &Constraints,
) -> (Vec<BrokerModel<'a>>, Vec<Vec<usize>>) {
    let listed: BTreeMap<BrokerId, &Broker> = snapshot.brokers.iter().map(|b| (b.id, b)).collect();
    let mut ids: BTreeSet<BrokerId> = listed.keys().copied().collect();
    ids.extend(snapshot.partitions.iter().flat_map(|partition| &partition.replicas));
    for rule in &constraints.rules {
        if let Rule::Pinned(pinned) = rule {
            ids.extend(*pinned);
        }
    }

    let mut rack_indexes = BTreeMap::new();
    let mut hosts = BTreeMap::new();
    let mut racks: Vec<Vec<usize>> = Vec::new();
    let mut nodes = Vec::new();
    let weight = |broker: &Broker| broker.weight.filter(|&weight| weight > 0);
    let lightest = snapshot.brokers.iter().filter_map(weight).min().unwrap_or(1);
    for id in ids {
        let broker = listed.get(&id);
        let rack_name = broker.and_then(|b| b.rack.as_deref()).filter(|name| !name.is_empty());
        let rack = *rack_indexes.entry(rack_name).or_insert_with(|| {
            racks.push(Vec::new());
            racks.len() - 1
        });
        racks[rack].push(nodes.len());
        let host_name = broker.and_then(|b| b.node.as_deref()).filter(|name| !name.is_empty());
        let next_host = hosts.len();
        let host = *hosts.entry((rack, host_name.ok_or(id))).or_insert(next_host);
        let down = broker.is_none_or(|broker| broker.down);
        let failed = broker.is_some_and(|broker| broker.has_failed());
        let draining = constraints.drain.contains(&id);
        let cordoned = broker.is_some_and(|broker| broker.cordoned);
        let open = !(down || failed || cordoned || draining);
        nodes.push(BrokerModel {
            id,
            rack,
            rack_name,
            host,
            down,
            gone: down && snapshot.is_gone(id),
            failed,
            full: broker.is_some_and(|broker| broker.is_full()),
            cordoned,
            draining,
            open,
            rank: constraints
                .leader_policy
                .rank(broker.unwrap_or(&&Broker { id, ..Broker::default() })),
            disk_limit: f64::INFINITY,
            largest_room: broker
                .and_then(|it| it.largest_room())
                .map_or(f64::INFINITY, |it| it as f64),
            size: broker.and_then(|it| weight(it)).unwrap_or(lightest) as f64 / lightest as f64,
        });
    }
    (nodes, racks)
}
