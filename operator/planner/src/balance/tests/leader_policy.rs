//! Demoted brokers and preferred racks.

use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::properties::awkward_cluster;
use super::synthetic::Scenario;
use super::*;

fn policy(demoted: &[BrokerId], racks: &str) -> LeaderPolicy {
    let preferred_racks = racks.chars().map(String::from).collect();
    LeaderPolicy { demoted: demoted.iter().copied().collect(), preferred_racks }
}

fn obeying<'a>(
    snapshot: &Snapshot,
    rule: fn(Shape<'a>) -> Rule<'a>,
    policy: &LeaderPolicy,
) -> Proposal {
    balance(snapshot, &Constraints { leader_policy: policy.clone(), ..all(snapshot, rule) })
}

fn is_in_order(snapshot: &Snapshot, policy: &LeaderPolicy, partition: &Partition) -> bool {
    partition.replicas.is_sorted_by_key(|&id| policy.rank(&snapshot.brokers[id as usize]))
}

#[test]
fn a_demoted_brokers_partitions_are_shared_out_evenly_and_no_other_leader_changes() {
    let before = cluster("abc", [busy(topic("orders", 30, ROTATED, GIB), MIB, MIB)]);
    let demoted = policy(&[0], "");
    let proposal = obeying(&before, Rule::Repair, &demoted);
    assert_eq!(loads(&proposal.after, Measure::Leaders), [0, 15, 15]);
    assert!(!proposal.before.is_balanced() && proposal.after.is_balanced());
    for (old, new) in before.partitions.iter().zip(applied(&before, &proposal.changes).partitions) {
        assert!(new.replicas[2] == 0 && [0, new.replicas[0]].contains(&old.replicas[0]));
    }
}

#[test]
fn a_demoted_brokers_share_is_what_nobody_else_can_lead() {
    let topics = [topic("orders", 12, ROTATED, GIB), topic("lone", 6, &[&[0], &[1], &[2]], GIB)];
    let proposal = obeying(&cluster("---", topics), Rule::Balance, &policy(&[0], ""));
    assert_eq!(
        proposal.after.brokers.iter().map(|b| b.leaders.fair).collect_vec(),
        [2.0, 8.0, 8.0]
    );
    assert!(proposal.after.is_balanced() && proposal.bytes_to_copy() == 0);
}

#[test]
fn a_busy_partition_on_demoted_brokers_alone_is_no_imbalance() {
    let topics = [topic("lone", 1, &[&[0, 1]], 0), topic("orders", 8, &[&[2, 3], &[3, 2]], 0)];
    let snapshot = cluster("----", topics.map(|topic| busy(topic, 0, MIB)));
    let outliers = assess(&snapshot, 10, &policy(&[0, 1], "")).outliers;
    assert!(outliers.iter().all(|outlier| outlier.measure == Measure::Replicas), "{outliers:?}");
}

#[test]
fn lists_are_sorted_stably_and_a_broker_that_is_down_keeps_its_rank() {
    let mut snapshot = cluster("aabbb", [topic("orders", 1, &[&[0, 4, 2, 1, 3]], GIB)]);
    snapshot.brokers[1].down = true;
    let proposal = obeying(&snapshot, Rule::Balance, &policy(&[0], "a"));
    assert_eq!(proposal.changes[0].replicas, [1, 4, 2, 3, 0]);
}

#[test]
fn what_is_left_pinned_moving_or_cordoned_keeps_its_order() {
    let mut snapshot = cluster("---", [topic("orders", 5, &[&[0, 1]], GIB)]);
    let mut constraints =
        Constraints { leader_policy: policy(&[0], ""), ..all(&snapshot, Rule::Repair) };
    constraints.rules[..2].copy_from_slice(&[Rule::Leave, Rule::Pinned(&[0, 1])]);
    snapshot.partitions[2].adding = vec![1];
    snapshot.partitions[3].replicas = vec![0, 2];
    snapshot.brokers[2].cordoned = true;
    let changes = balance(&snapshot, &constraints).changes;
    assert_eq!(changes, [Change { index: 4, replicas: vec![1, 0], bytes_to_copy: 0 }]);
}

#[test]
fn a_demoted_broker_gets_its_share_of_replicas() {
    let before = cluster("----", [topic("orders", 12, ROTATED, GIB)]);
    let proposal = obeying(&before, Rule::Balance, &policy(&[3], ""));
    assert_eq!(loads(&proposal.after, Measure::Replicas), [9; 4]);
    assert_eq!(loads(&proposal.after, Measure::Leaders), [4, 4, 4, 0]);
}

#[test]
fn a_balanced_cluster_obeys_any_policy_without_a_copy_and_is_still_balanced() {
    for seed in 0..3 {
        let (uneven, _) =
            Scenario { tail: 1.0, ..Scenario::of(&[2, 2, 2], 600) }.skewed().build(seed);
        let even = applied(&uneven, &plan(&uneven).changes);
        for policy in [policy(&[0], ""), policy(&[], "a"), policy(&[], "ab"), policy(&[0, 3], "a")]
        {
            let proposal = obeying(&even, Rule::Balance, &policy);
            let after = applied(&even, &proposal.changes);
            assert_eq!(proposal.bytes_to_copy(), 0, "seed {seed}, {policy:?}");
            assert!(
                after.partitions.iter().all(|partition| is_in_order(&after, &policy, partition))
            );
            assert!(assess(&after, 10, &policy).is_balanced(), "seed {seed}, {policy:?}");
        }
    }
}

#[test]
fn under_any_rule_lists_end_in_order_only_the_right_ones_are_copied_and_a_second_plan_is_empty() {
    for seed in 0..150 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut before = awkward_cluster(&mut random);
        for partition in &mut before.partitions {
            partition.bytes_out_per_second = *[0, MIB, 5 * MIB].choose(&mut random).unwrap();
        }
        let any = Shape::default();
        let rules = [
            Rule::Leave,
            Rule::Repair(any),
            Rule::Reorder(any),
            Rule::Spread(any),
            Rule::Balance(any),
        ];
        let demoted = (0..8).filter(|_| random.random_ratio(1, 5)).collect_vec();
        let constraints = Constraints {
            rules: before.partitions.iter().map(|_| *rules.choose(&mut random).unwrap()).collect(),
            leader_policy: policy(&demoted, ["", "", "a", "bc"].choose(&mut random).unwrap()),
            ..Constraints::everything(&before)
        };
        let after = applied(&before, &balance(&before, &constraints).changes);
        for (old, new, rule) in
            itertools::izip!(&before.partitions, &after.partitions, &constraints.rules)
        {
            if *rule == Rule::Leave
                || old.replicas.iter().any(|&id| before.brokers[id as usize].cordoned)
            {
                assert_eq!(old, new, "seed {seed}");
                continue;
            }
            assert!(is_in_order(&after, &constraints.leader_policy, new), "seed {seed}");
            if matches!(rule, Rule::Repair(_) | Rule::Reorder(_)) {
                assert!(new.replicas.iter().all(|id| old.replicas.contains(id)), "seed {seed}");
            }
        }
        assert_eq!(balance(&after, &constraints).changes, [], "seed {seed}");
    }
}
