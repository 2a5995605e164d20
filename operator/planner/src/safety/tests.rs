use rand::{
    Rng, SeedableRng,
    seq::{IndexedRandom, IteratorRandom},
};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{Disk, Quorum, Snapshot, Voter};

/// A broker on each of these nodes, whose first letter is the rack. The first three vote.
fn cluster(nodes: &[&str], replicas: &[BrokerId]) -> Observed {
    let broker = |(id, node): (BrokerId, &&str)| Broker {
        id,
        rack: Some(node[..1].into()),
        node: Some((*node).into()),
        ..Broker::default()
    };
    let partition = Partition {
        topic: "orders".into(),
        replicas: replicas.to_vec(),
        leader: Some(replicas[0]),
        ..Partition::default()
    };
    let brokers: Vec<_> = (0..).zip(nodes).map(broker).collect();
    let voters = brokers.iter().take(3).map(|b| Voter { id: b.id, caught_up: true }).collect();
    Observed {
        snapshot: Snapshot { brokers, partitions: vec![partition] },
        quorum: Some(Quorum { leader: Some(0), voters }),
        ..Observed::default()
    }
}

fn safety(observed: &Observed) -> Safety {
    Safety::of(observed, &Vec::from_iter(&observed.snapshot.partitions), None)
}

fn reasons(observed: &Observed) -> [&'static str; 3] {
    let Safety { available, replicated, fault_tolerant } = safety(observed);
    [available, replicated, fault_tolerant].map(|verdict| verdict.reason)
}

const APART: [&str; 4] = ["a1", "b1", "c1", "b2"];

#[test]
fn two_replicas_or_voters_on_one_node_or_rack_are_named() {
    assert_eq!(reasons(&cluster(&APART, &[0, 1, 2])), ["Writable", "InSync", "Spread"]);
    let message = |nodes, replicas| safety(&cluster(nodes, replicas)).fault_tolerant.message;
    assert_eq!(
        message(&["a1", "b1", "c1", "b1"], &[3, 1, 2]),
        "orders-0: losing node b1, with brokers 1, 3, would stop writes; move a replica to another node"
    );
    assert!(message(&APART, &[3, 1, 2]).contains("rack b, with brokers 1, 3"));
    assert_eq!(message(&["a1", "a2", "b1"], &[0, 1, 2]), "Any one node can fail");
    assert_eq!(
        message(&["a1", "a1", "b1", "c1"], &[1, 2, 3]),
        "The metadata quorum would lose its majority with node a1, which has brokers 0, 1"
    );
}

#[test]
fn a_lagging_replica_counts_unless_a_move_is_adding_it() {
    let mut observed = cluster(&APART, &[0, 1, 2]);
    observed.snapshot.partitions[0].out_of_sync = vec![1];
    assert_eq!(reasons(&observed), ["Writable", "UnderReplicated", "UnderReplicated"]);
    observed.snapshot.partitions[0].out_of_sync = vec![1, 2];
    assert_eq!(reasons(&observed)[0], "BelowMinIsr");

    let moving = &mut observed.snapshot.partitions[0];
    (moving.replicas, moving.removing) = (vec![0, 3, 2, 1], vec![1]);
    (moving.adding, moving.out_of_sync) = (vec![3], vec![3]);
    assert_eq!(reasons(&observed), ["Writable", "InSync", "Spread"]);
}

#[test]
fn a_leader_with_no_working_disk_is_not_available_though_its_isr_is_whole() {
    let disk = |failed| Disk { failed, ..Disk::default() };
    let mut observed = cluster(&APART, &[0, 1, 2]);
    observed.snapshot.brokers[0].disks = vec![disk(true), disk(false)];
    assert_eq!(reasons(&observed)[0], "Writable");
    observed.snapshot.brokers[0].disks = vec![disk(true)];
    assert_eq!(reasons(&observed), ["DiskFailed", "UnderReplicated", "UnderReplicated"]);
    observed.snapshot.brokers[0] = Broker { free_bytes: Some(0), ..Broker::default() };
    assert_eq!(reasons(&observed), ["DiskFailed", "InSync", "UnderReplicated"]);
}

#[test]
fn a_partition_whose_broker_runs_on_without_its_disk_asks_for_the_disk() {
    let mut observed = cluster(&APART, &[0]);
    observed.snapshot.partitions[0].leader = None;
    let disk = |path: &str, failed| Disk { path: path.into(), failed, ..Disk::default() };
    observed.snapshot.brokers[0].disks = vec![disk("/a", true), disk("/b", false)];
    let message = |observed: &Observed| safety(observed).available.message;
    assert_eq!(message(&observed), "orders-0: no leader; repair the failed disk of broker 0");
    observed.snapshot.partitions[0].replicas.push(1);
    observed.snapshot.brokers[1].down = true;
    assert_eq!(message(&observed), "orders-0: no leader; bring back broker 1");
}

#[test]
fn nothing_is_true_that_rests_on_what_was_not_seen() {
    let holds = |it: Safety| [it.available, it.replicated, it.fault_tolerant].map(|v| v.holds);
    let mut observed = cluster(&APART, &[0, 1, 2]);
    assert_eq!(holds(Safety::of(&observed, &[], Some("audit"))), [None; 3]);
    for (id, expected) in [(0, [None; 3]), (1, [Some(true), None, None]), (3, [Some(true); 3])] {
        observed.silent = [(id, "timed out".into())].into();
        assert_eq!(holds(safety(&observed)), expected, "broker {id}");
    }
    observed.quorum = None;
    assert_eq!(holds(safety(&observed)), [Some(true), Some(true), None]);
}

#[test]
fn a_cluster_is_fault_tolerant_exactly_if_it_outlasts_the_loss_of_each_node_and_rack() {
    let mut outcomes = BTreeSet::new();
    for seed in 0..2000 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let all = ["a1", "a2", "b1", "b2", "c1", "c2", "d1"];
        let nodes: Vec<_> = (0..5).map(|_| *all.choose(&mut random).unwrap()).collect();
        let factor = random.random_range(3..=5);
        let replicas = (0..5).choose_multiple(&mut random, factor);
        let mut observed = cluster(&nodes, &replicas);
        let min_isr = random.random_range(1..=3);
        let lagging = replicas[1..].iter().copied().filter(|_| random.random_ratio(1, 8));
        let partition = &mut observed.snapshot.partitions[0];
        (partition.min_isr, partition.out_of_sync) = (Some(min_isr), lagging.collect());

        let racks: BTreeSet<_> = nodes.iter().map(|node| &node[..1]).collect();
        let mut domains = nodes.iter().chain(racks.iter().filter(|_| racks.len() >= 3));
        let outlasts = domains.all(|lost| {
            let lives = |id: &BrokerId| !nodes[*id as usize].starts_with(lost);
            partition.isr().filter(lives).count() >= min_isr && (0..3).filter(lives).count() >= 2
        });
        assert_eq!(safety(&observed).fault_tolerant.holds, Some(outlasts), "seed {seed}");
        outcomes.insert(reasons(&observed)[2]);
    }
    assert_eq!(outcomes.len(), 5, "{outcomes:?}");
}
