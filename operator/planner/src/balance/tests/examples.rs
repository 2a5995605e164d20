//! Small clusters whose right answer can be seen.

use super::*;

fn repairing<'a>(snapshot: &Snapshot, shape: Shape<'a>) -> Constraints<'a> {
    let rules = vec![Rule::Repair(shape); snapshot.partitions.len()];
    Constraints { rules, ..Constraints::everything(snapshot) }
}

fn factor(replicas: usize) -> Shape<'static> {
    Shape { replication_factor: Some(replicas), ..Shape::default() }
}

fn replica_counts(assessment: &Assessment) -> Vec<u64> {
    assessment.brokers.iter().map(|broker| broker.replicas.actual).collect()
}

#[test]
fn a_new_broker_gets_its_share_and_nothing_else_moves() {
    let snapshot = cluster("----", [topic("orders", 12, ROTATED, GIB)]);
    let proposal = plan(&snapshot);
    assert_eq!(copies(&snapshot, &proposal.changes), 9);
    assert_eq!(replica_counts(&proposal.after), [9; 4]);
    assert!(proposal.after.brokers.iter().all(|broker| broker.leaders.actual == 3));
    assert_eq!(
        proposal.before.outliers[0].to_string(),
        "broker 3 holds 0B, 100% under its fair share of 9GiB"
    );
}

#[test]
fn a_cluster_within_the_tolerance_gives_no_plan_and_one_outside_is_brought_within_half() {
    let lopsided = |extra: i32| {
        cluster(
            "--",
            [topic("a", 100 + extra, &[&[0]], GIB), topic("b", 100 - extra, &[&[1]], GIB)],
        )
    };
    assert_eq!(plan(&lopsided(9)).changes, []);
    assert!(
        assess(&lopsided(9), 10, &LeaderPolicy::default()).is_balanced()
            && !assess(&lopsided(11), 10, &LeaderPolicy::default()).is_balanced()
    );
    assert_eq!(replica_counts(&plan(&lopsided(11)).after), [104, 96]);
}

#[test]
fn tiny_partitions_are_counted_but_not_weighed() {
    let mut snapshot = cluster("---", [topic("idle", 9, &[&[0], &[1], &[2]], 0)]);
    for partition in snapshot.partitions.iter_mut().step_by(3) {
        (partition.size_bytes, partition.bytes_in_per_second) = (40_000, 90);
    }
    assert_eq!(plan(&snapshot).changes, []);
    assert!(assess(&snapshot, 10, &LeaderPolicy::default()).is_balanced());
}

#[test]
fn counts_that_do_not_divide_evenly_are_balanced_all_the_same() {
    let snapshot = cluster("---", [topic("orders", 4, &[&[0], &[1], &[2]], 0)]);
    assert_eq!(plan(&snapshot).changes, []);
    assert!(assess(&snapshot, 10, &LeaderPolicy::default()).is_balanced());
}

#[test]
fn leaders_are_evened_without_copying() {
    let snapshot = cluster("abc", [topic("orders", 30, &[&[0, 1, 2]], GIB)]);
    let proposal = plan(&snapshot);
    assert_eq!((proposal.changes.len(), proposal.bytes_to_copy()), (20, 0));
    assert!(proposal.after.brokers.iter().all(|broker| broker.leaders.actual == 10));
}

#[test]
fn a_leader_is_passed_along_between_brokers_that_share_no_partition() {
    let ring: &[&[BrokerId]] = &[&[0, 1], &[1, 2], &[3, 2], &[0, 3]];
    let proposal = plan(&cluster("----", [topic("ring", 40, ring, GIB)]));
    assert_eq!(proposal.bytes_to_copy(), 0);
    assert!(proposal.after.brokers.iter().all(|broker| broker.leaders.actual == 10));
}

#[test]
fn a_hot_topic_is_spread_though_bytes_and_counts_are_even() {
    let mut hot = topic("hot", 10, &[&[0]], GIB);
    hot.iter_mut().for_each(|partition| partition.bytes_in_per_second = 1 << 20);
    let proposal = plan(&cluster("--", [hot, topic("cold", 10, &[&[1]], GIB)]));
    assert_eq!(proposal.bytes_to_copy(), 10 * GIB);
    assert!(proposal.after.brokers.iter().all(|broker| broker.write_rate.actual == 5 << 20));
}

#[test]
fn a_lone_broker_in_a_rack_holds_every_partition_and_the_skew_is_explained() {
    let proposal = plan(&cluster("abcaab", [topic("orders", 36, ROTATED, GIB)]));
    assert_eq!(replica_counts(&proposal.after), [12, 18, 36, 12, 12, 18]);
    assert!(proposal.after.is_balanced());
    assert!(proposal.notes[1].starts_with("rack c has 1 broker and rack a has 3"));
}

#[test]
fn replicas_that_share_a_rack_are_parted() {
    let before = cluster("aabb", [topic("orders", 8, &[&[0, 1], &[2, 3], &[1, 0], &[3, 2]], GIB)]);
    let proposal = plan(&before);
    let after = applied(&before, &proposal.changes);
    assert!(after.partitions.iter().all(|partition| racks_spanned(&after, partition) == 2));
    assert_eq!(copies(&before, &proposal.changes), 8);
}

#[test]
fn one_huge_partition_fills_a_broker_and_is_named() {
    let mut topics = vec![topic("huge", 1, &[&[0]], 1000 * GIB)];
    topics.extend([topic("small", 60, &[&[0], &[1]], GIB), topic("empty", 59, &[&[0], &[1]], 0)]);
    let before = cluster("---", topics);
    let proposal = plan(&before);
    let [_, second, third] = [0, 1, 2].map(|id| proposal.after.brokers[id].bytes.actual / GIB);
    assert!((28..=31).contains(&second) && (28..=31).contains(&third), "{second}, {third}");
    assert!(proposal.bytes_to_copy() <= 31 * GIB);
    assert!(proposal.notes[0].contains("huge-0 alone is 1000GiB"), "{:?}", proposal.notes);
    assert_eq!(plan(&applied(&before, &proposal.changes)).changes, []);
}

#[test]
fn replicas_fill_no_more_than_80_percent_of_what_other_files_leave() {
    let mut snapshot = cluster("---", [topic("orders", 90, &[&[0], &[1]], GIB)]);
    snapshot.brokers[2].capacity_bytes = Some(200 * GIB);
    snapshot.brokers[2].free_bytes = Some(19 * GIB);
    assert!((14..=15).contains(&(plan(&snapshot).after.brokers[2].bytes.actual / GIB)));
}

#[test]
fn a_disk_over_80_percent_is_relieved_even_within_the_tolerance() {
    let mut snapshot = cluster("---", [topic("orders", 300, &[&[0], &[1], &[2]], GIB)]);
    snapshot.brokers[0].capacity_bytes = Some(122 * GIB);
    assert!(plan(&snapshot).after.brokers[0].bytes.actual <= 97 * GIB);
}

#[test]
fn a_small_disk_is_relieved_though_counts_are_even() {
    let ring: &[&[BrokerId]] = &[&[0, 1, 2], &[1, 2, 3], &[2, 3, 0], &[3, 0, 1]];
    for rate in [0, MIB] {
        let mut before = cluster("----", [busy(topic("orders", 132, ring, 10 * GIB), rate, rate)]);
        for (broker, capacity) in before.brokers.iter_mut().zip([1000, 4000, 4000, 4000]) {
            broker.capacity_bytes = Some(capacity * GIB);
        }
        let proposal = plan(&before);
        assert!((720..=800).contains(&(proposal.after.brokers[0].bytes.actual / GIB)));
        assert!(proposal.bytes_to_copy() <= 250 * GIB);
        assert!(proposal.after.is_balanced() && proposal.notes.is_empty(), "{:?}", proposal.notes);
        assert_eq!(plan(&applied(&before, &proposal.changes)).changes, []);
    }
}

#[test]
fn a_partition_too_large_for_its_disk_leaves_it() {
    let topics = [topic("huge", 1, &[&[0]], 95 * GIB), topic("small", 29, &[&[1], &[2]], GIB)];
    let mut snapshot = cluster("---", topics);
    snapshot.brokers[0].capacity_bytes = Some(100 * GIB);
    assert!(plan(&snapshot).after.brokers[0].bytes.actual <= 80 * GIB);
}

#[test]
fn spread_parts_replicas_that_share_a_rack_and_moves_none_for_load() {
    let before = cluster("aabbb", [topic("orders", 12, &[&[0, 1], &[0, 2], &[0, 2]], GIB)]);
    let reordered = balance(&before, &all(&before, Rule::Reorder));
    assert_eq!(copies(&before, &reordered.changes), 0);
    let spread = balance(&before, &all(&before, Rule::Spread));
    let after = applied(&before, &spread.changes);
    assert!(after.partitions.iter().all(|partition| racks_spanned(&after, partition) == 2));
    assert_eq!(copies(&before, &spread.changes), 4);
}

#[test]
fn balancing_works_around_pins_and_other_topics() {
    let snapshot =
        cluster("--", [topic("mine", 10, &[&[0]], GIB), topic("other", 6, &[&[0]], GIB)]);
    let mut constraints = Constraints::everything(&snapshot);
    constraints.rules[10..].fill(Rule::Leave);
    constraints.rules[10] = Rule::Pinned(&[1]);
    let proposal = balance(&snapshot, &constraints);
    assert_eq!(replica_counts(&proposal.after), [8, 8]);
    assert!(proposal.changes.len() == 7 && proposal.changes.iter().all(|change| change.index < 10));
}

#[test]
fn a_broker_that_is_down_keeps_its_replicas_until_it_is_drained() {
    let ring: &[&[BrokerId]] = &[&[0, 1], &[1, 2], &[2, 0]];
    let mut snapshot = cluster("---", [topic("orders", 30, ring, GIB)]);
    snapshot.brokers[2].down = true;
    assert_eq!(plan(&snapshot).changes, []);
    assert_eq!(replica_counts(&balance(&snapshot, &draining(&snapshot, [2])).after), [30, 30, 0]);
}

#[test]
fn a_partition_on_a_cordoned_broker_is_not_even_reordered() {
    let mut snapshot = cluster("----", [topic("orders", 12, &[&[0, 1, 2], &[0, 1]], GIB)]);
    snapshot.brokers[2].cordoned = true;
    let changes = plan(&snapshot).changes;
    assert!(!changes.is_empty() && changes.iter().all(|change| change.index % 2 == 1));
}

#[test]
fn a_drain_that_the_rules_forbid_names_each_partition_and_leaves_it_whole() {
    let snapshot = cluster("---", [topic("wide", 1, ROTATED, GIB), topic("one", 2, &[&[2]], GIB)]);
    let mut constraints = draining(&snapshot, [2]);
    constraints.rules[1] = Rule::Pinned(&[2]);
    let proposal = balance(&snapshot, &constraints);
    let causes: Vec<_> = proposal.blocked.iter().map(|b| (b.index, b.cause)).collect();
    assert_eq!(
        causes,
        [
            (0, BlockReason::TooFewBrokers { needed: 3, usable: 2 }),
            (1, BlockReason::Pinned { broker: 2 })
        ]
    );
    assert_eq!(proposal.changes.iter().map(|change| change.index).collect::<Vec<_>>(), [2]);
}

#[test]
fn a_drain_stops_where_disks_are_full() {
    let mut snapshot = cluster("--", [topic("orders", 10, &[&[0]], GIB)]);
    snapshot.brokers[1].capacity_bytes = Some(10 * GIB);
    let proposal = balance(&snapshot, &draining(&snapshot, [0]));
    assert_eq!(replica_counts(&proposal.after), [2, 8]);
    assert!(
        proposal.blocked.iter().map(|blocked| blocked.cause).eq([BlockReason::NotEnoughDisk; 2])
    );
}

#[test]
fn raising_the_replication_factor_adds_the_missing_rack_and_keeps_the_order() {
    let before = cluster("aabbcc", [topic("orders", 12, &[&[0, 2]], GIB)]);
    let proposal = balance(&before, &repairing(&before, factor(3)));
    assert_eq!(replica_counts(&proposal.after), [12, 0, 12, 0, 6, 6]);
    assert!(proposal.changes.iter().all(|change| change.replicas.starts_with(&[0, 2])));
}

#[test]
fn lowering_it_copies_nothing_and_keeps_racks_leaders_and_replicas_in_sync() {
    let mut before = cluster("aabc", [topic("orders", 2, &[&[0, 1, 2], &[0, 2, 3]], GIB)]);
    before.partitions[1].out_of_sync = vec![2];
    let after = applied(&before, &balance(&before, &repairing(&before, factor(2))).changes);
    assert_eq!([&after.partitions[0].replicas, &after.partitions[1].replicas], [&[0, 2], &[0, 3]]);
}

#[test]
fn repair_alone_moves_only_what_is_on_a_forbidden_broker() {
    let before = cluster("-----", [topic("orders", 6, &[&[0, 1], &[1, 2]], GIB)]);
    assert_eq!(balance(&before, &repairing(&before, Shape::default())).changes, []);
    let confined = repairing(&before, Shape { only_brokers: &[1, 2, 3], ..Shape::default() });
    let proposal = balance(&before, &confined);
    assert_eq!(copies(&before, &proposal.changes), 3);
    assert_eq!(replica_counts(&proposal.after), [0, 6, 3, 3, 0]);
}

#[test]
fn new_partitions_are_placed_evenly_with_their_leaders() {
    let before = cluster("----", [topic("new", 6, &[&[]], 0)]);
    let shape = Shape { only_brokers: &[1, 2, 3], ..factor(3) };
    let after = balance(&before, &repairing(&before, shape)).after;
    assert_eq!(replica_counts(&after), [0, 6, 6, 6]);
    assert!(after.brokers[1..].iter().all(|broker| broker.leaders.actual == 2));
}

#[test]
fn with_mixed_replication_factors_a_small_rack_is_spared_what_it_can_be() {
    let topics = [topic("three", 40, ROTATED, 0), topic("two", 30, &[&[0, 1]], 0)];
    let fair: Vec<f64> = assess(&cluster("abcab", topics), 10, &LeaderPolicy::default())
        .brokers
        .iter()
        .map(|b| b.replicas.fair)
        .collect();
    assert_eq!(fair, [35.0, 35.0, 40.0, 35.0, 35.0]);
}

#[test]
fn sizes_are_written_for_people() {
    let written = [0, 1023, 1536, (1 << 20) - 1, 310 << 20, u64::MAX].map(format_bytes);
    assert_eq!(written, ["0B", "1023B", "1.5KiB", "1MiB", "310MiB", "16EiB"]);
}

#[test]
fn of_partitions_that_would_do_as_well_those_with_the_shortest_tails_move() {
    for short in [0..4, 4..8, 8..12] {
        let mut tiered = topic("tiered", 12, &[&[0], &[1]], GIB);
        tiered[short].iter_mut().for_each(|partition| partition.local_bytes = Some(MIB));
        let changes = plan(&cluster("---", [tiered])).changes;
        assert_eq!(Vec::from_iter(changes.iter().map(|it| it.bytes_to_copy)), [MIB; 4]);
    }
}

#[test]
fn brokers_carry_and_lead_in_proportion_to_their_weights() {
    let broker = |id, weight| crate::Broker { id, weight: Some(weight), ..Default::default() };
    let partition = |index| crate::Partition {
        topic: "orders".into(),
        partition: index,
        replicas: vec![index % 2, 1 - index % 2],
        size_bytes: 10 << 20,
        ..Default::default()
    };
    let mut snapshot = Snapshot {
        brokers: vec![broker(0, 10), broker(1, 10), broker(2, 20), broker(3, 40)],
        partitions: (0..80).map(partition).collect(),
    };
    for change in balance(&snapshot, &Constraints::everything(&snapshot)).changes {
        snapshot.partitions[change.index].replicas = change.replicas;
    }
    for (id, share) in [(0, 10), (1, 10), (2, 20), (3, 40)] {
        let leaders = snapshot.partitions.iter().filter(|it| it.replicas[0] == id).count();
        let replicas = snapshot.replicas_on(id);
        assert!(replicas.abs_diff(2 * share) <= share / 10, "broker {id} holds {replicas}");
        assert!(leaders.abs_diff(share) <= share / 20, "broker {id} leads {leaders}");
    }
    assert_eq!(balance(&snapshot, &Constraints::everything(&snapshot)).changes, []);
}
