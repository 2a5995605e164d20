//! Brokers that share a node.

use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::snapshot::Disk;

/// Brokers without a rack, on the node that each digit names.
fn on_nodes(nodes: &str) -> Vec<Broker> {
    let broker =
        |(id, node): (_, char)| Broker { id, node: Some(node.into()), ..Broker::default() };
    (0..).zip(nodes.chars()).map(broker).collect()
}

fn nodes_spanned(snapshot: &Snapshot, ids: &[BrokerId]) -> usize {
    BTreeSet::from_iter(ids.iter().map(|&id| &snapshot.brokers[id as usize].node)).len()
}

#[test]
fn brokers_on_one_node_share_one_replica_of_each_partition() {
    let partitions = topic("orders", 12, &[&[0, 1, 2], &[1, 2, 3], &[2, 3, 0], &[3, 0, 1]], GIB);
    let before = Snapshot { brokers: on_nodes("1232"), partitions };
    let proposal = balance(&before, &Constraints::everything(&before));
    let loads = proposal.after.brokers.iter().map(|b| (b.replicas.actual, b.replicas.fair));
    assert_eq!(Vec::from_iter(loads), [(12, 12.0), (6, 6.0), (12, 12.0), (6, 6.0)]);
    assert_eq!((copies(&before, &proposal.changes), proposal.notes), (6, vec![]));
}

#[test]
fn a_node_is_shared_rather_than_a_drain_blocked_but_nothing_is_copied_in_vain() {
    let mut before =
        Snapshot { brokers: on_nodes("12223"), partitions: topic("orders", 1, &[&[0, 1]], GIB) };
    before.brokers[4].capacity_bytes = Some(GIB);
    let drained = balance(&before, &draining(&before, [0]));
    let after = applied(&before, &drained.changes);
    assert_eq!((copies(&before, &drained.changes), held_by(&after, 4).count()), (1, 0));

    let again = balance(&after, &draining(&after, [0]));
    assert_eq!(again.changes, []);
    assert!(again.notes.iter().any(|note| note.contains("another node")), "{:?}", again.notes);
}

#[test]
fn a_full_or_failed_disk_gets_no_replica_however_small() {
    let mut before =
        Snapshot { brokers: brokers("----"), partitions: topic("orders", 9, &[&[0]], 0) };
    before.brokers[1].free_bytes = Some(0);
    before.brokers[2].disks = vec![Disk { failed: true, ..Disk::default() }];
    let after = applied(&before, &balance(&before, &draining(&before, [0])).changes);
    assert_eq!(held_by(&after, 3).count(), 9);
}

#[test]
fn whatever_is_placed_spans_as_many_racks_and_nodes_as_it_can() {
    for seed in 0..200 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let count = random.random_range(5..9);
        let broker = |id| {
            let node = *["a1", "a2", "a3", "b1", "b2", "c1"].choose(&mut random).unwrap();
            let rack = (seed % 2 == 0).then(|| node[..1].into());
            Broker { id, rack, node: Some(node.into()), ..Broker::default() }
        };
        let brokers = (0..count).map(broker).collect();
        let partition = |partition| Partition {
            partition,
            replicas: (0..count).choose_multiple(&mut random, 3),
            size_bytes: random.random_range(0..GIB),
            ..Partition::default()
        };
        let before = Snapshot { brokers, partitions: (0..16).map(partition).collect() };
        let factor = random.random_range(2..=4);
        let shape = Shape { replication_factor: Some(factor), ..Shape::default() };
        let staying = Vec::from_iter(1..count);
        let all = Partition { replicas: staying.clone(), ..Partition::default() };
        let (nodes, racks) = (nodes_spanned(&before, &staying), racks_spanned(&before, &all));

        let balancing =
            Constraints { rules: vec![Rule::Balance(shape); 16], ..draining(&before, [0]) };
        let after = applied(&before, &balance(&before, &balancing).changes);
        for partition in &after.partitions {
            let spans =
                (nodes_spanned(&after, &partition.replicas), racks_spanned(&after, partition));
            assert_eq!(spans, (nodes.min(factor), racks.min(factor)), "seed {seed}");
        }
        assert_eq!(balance(&after, &balancing).changes, [], "seed {seed}");

        // A repair copies no more than it must, and puts each copy on a node without one.
        let repairing = Constraints { rules: vec![Rule::Repair(shape); 16], ..balancing };
        let after = applied(&before, &balance(&before, &repairing).changes);
        for (old, new) in before.partitions.iter().zip(&after.partitions) {
            let kept = Vec::from_iter(old.replicas.iter().copied().filter(|&id| id != 0));
            let most = nodes_spanned(&before, &kept) + factor.saturating_sub(kept.len());
            assert_eq!(
                nodes_spanned(&after, &new.replicas),
                most.min(nodes).min(factor),
                "seed {seed}"
            );
        }
    }
}
