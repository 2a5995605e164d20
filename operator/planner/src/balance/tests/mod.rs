mod examples;
mod leader_policy;
mod leader_traffic;
mod nodes;
mod properties;
mod synthetic;
mod topics;

use super::*;
use crate::snapshot::{Broker, Partition};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

const ROTATED: &[&[BrokerId]] = &[&[0, 1, 2], &[1, 2, 0], &[2, 0, 1]];

fn cluster(racks: &str, topics: impl IntoIterator<Item = Vec<Partition>>) -> Snapshot {
    Snapshot { brokers: brokers(racks), partitions: topics.into_iter().flatten().collect() }
}

fn plan(snapshot: &Snapshot) -> Proposal {
    balance(snapshot, &Constraints::everything(snapshot))
}

/// Brokers numbered from 0, one for each letter; `-` has no rack.
fn brokers(racks: &str) -> Vec<Broker> {
    let rack = |letter: char| (letter != '-').then(|| letter.to_string());
    let broker = |(id, letter)| Broker { id, rack: rack(letter), ..Broker::default() };
    (0..).zip(racks.chars()).map(broker).collect()
}

/// `count` partitions that take turns at the replica lists.
fn topic(name: &str, count: i32, lists: &[&[BrokerId]], size_bytes: u64) -> Vec<Partition> {
    let partition = |(partition, replicas): (i32, &&[BrokerId])| Partition {
        topic: name.into(),
        partition,
        replicas: replicas.to_vec(),
        size_bytes,
        ..Partition::default()
    };
    (0..count).zip(lists.iter().cycle()).map(partition).collect()
}

/// Has each partition written and read at these rates.
fn busy(mut partitions: Vec<Partition>, bytes_in: u64, bytes_out: u64) -> Vec<Partition> {
    for partition in &mut partitions {
        (partition.bytes_in_per_second, partition.bytes_out_per_second) = (bytes_in, bytes_out);
    }
    partitions
}

/// Gives every partition this rule.
fn all<'a>(snapshot: &Snapshot, rule: fn(Shape<'a>) -> Rule<'a>) -> Constraints<'a> {
    let rules = vec![rule(Shape::default()); snapshot.partitions.len()];
    Constraints { rules, ..Constraints::everything(snapshot) }
}

fn loads(assessment: &Assessment, measure: Measure) -> Vec<u64> {
    assessment.brokers.iter().map(|broker| broker.load(measure).actual).collect()
}

fn draining<'a>(snapshot: &Snapshot, ids: impl IntoIterator<Item = BrokerId>) -> Constraints<'a> {
    Constraints { drain: ids.into_iter().collect(), ..Constraints::everything(snapshot) }
}

fn applied(snapshot: &Snapshot, changes: &[Change]) -> Snapshot {
    let mut after = snapshot.clone();
    for change in changes {
        after.partitions[change.index].replicas.clone_from(&change.replicas);
    }
    after
}

/// How many replicas the changes create.
fn copies(snapshot: &Snapshot, changes: &[Change]) -> usize {
    let new = |change: &Change| {
        let old = &snapshot.partitions[change.index].replicas;
        change.replicas.iter().filter(|id| !old.contains(id)).count()
    };
    changes.iter().map(new).sum()
}

fn held_by(snapshot: &Snapshot, id: BrokerId) -> impl Iterator<Item = &Partition> {
    snapshot.partitions.iter().filter(move |partition| partition.replicas.contains(&id))
}

fn racks_spanned(snapshot: &Snapshot, partition: &Partition) -> usize {
    let racks = partition.replicas.iter().map(|&id| &snapshot.brokers[id as usize].rack);
    racks.collect::<BTreeSet<_>>().len()
}
