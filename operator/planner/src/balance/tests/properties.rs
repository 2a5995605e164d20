//! What must hold for any cluster, checked on seeded ones.

use itertools::Itertools;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::synthetic::Scenario;
use super::*;

const SEEDS: std::ops::Range<u64> = 0..4;

/// Fair shares worked out without the balancer, for three replicas on one rack or on three.
fn fair_fraction(snapshot: &Snapshot, drain: &BTreeSet<BrokerId>, broker: &Broker) -> f64 {
    let staying = snapshot.brokers.iter().filter(|other| !drain.contains(&other.id));
    let copies_in_rack = if broker.rack.is_some() { 1.0 } else { 3.0 };
    copies_in_rack / staying.filter(|other| other.rack == broker.rack).count() as f64
}

fn assert_meets_the_targets(scenario: Scenario) {
    let measures: [fn(&Partition) -> u64; 3] = [|p| p.size_bytes, |_| 1, |p| p.bytes_in_per_second];
    for seed in SEEDS {
        let (before, drain) = scenario.build(seed);
        let constraints = draining(&before, drain.clone());
        let proposal = balance(&before, &constraints);
        let after = applied(&before, &proposal.changes);

        let staying: Vec<_> = after.brokers.iter().filter(|b| !drain.contains(&b.id)).collect();
        let mut lacking = 0.0;
        for broker in &staying {
            let id = broker.id;
            let fair = |measure: fn(&Partition) -> u64| {
                let total: u64 = after.partitions.iter().map(measure).sum();
                total as f64 * fair_fraction(&after, &drain, broker)
            };
            for measure in measures {
                let ratio = held_by(&after, id).map(measure).sum::<u64>() as f64 / fair(measure);
                assert!((0.95..=1.05).contains(&ratio), "seed {seed}, broker {id}: {ratio}");
            }
            let led = after.partitions.iter().filter(|p| p.replicas[0] == id).count();
            let ratio = (led * staying.len()) as f64 / after.partitions.len() as f64;
            assert!((0.95..=1.05).contains(&ratio), "seed {seed}, broker {id} leads {ratio}");
            let held: u64 = held_by(&before, id).map(measures[0]).sum();
            lacking += (fair(measures[0]) - held as f64).max(0.0);
        }
        let ratio = proposal.bytes_to_copy() as f64 / lacking;
        assert!(ratio <= 1.02, "seed {seed} copies {ratio} times the lower bound");
        assert!(drain.iter().all(|&id| held_by(&after, id).next().is_none()));
        assert!(proposal.after.is_balanced() && proposal.blocked.is_empty());
        assert_eq!(balance(&after, &constraints).changes, [], "seed {seed}");
    }
}

#[test]
fn a_cluster_that_grows_meets_the_targets() {
    assert_meets_the_targets(Scenario::of(&[2, 2, 2], 600).joined_by(&[1, 1, 1]));
    assert_meets_the_targets(Scenario::of(&[5], 600).joined_by(&[1]));
}

#[test]
fn a_cluster_that_drains_meets_the_targets() {
    assert_meets_the_targets(Scenario::of(&[3, 3, 3], 900).left_by(&[1, 1, 1]));
}

#[test]
fn a_cluster_with_uneven_racks_meets_the_targets() {
    assert_meets_the_targets(Scenario::of(&[3, 2, 1], 900).joined_by(&[1, 1]));
}

#[test]
fn skewed_reads_and_crowded_topics_are_evened_out_with_few_copies() {
    let traffic: [fn(&Partition) -> u64; 3] =
        [|_| 1, |p| p.bytes_in_per_second, |p| p.bytes_out_per_second];
    let scenario = Scenario { tail: 1.0, ..Scenario::of(&[2, 2, 2], 900) };
    for seed in SEEDS {
        let (before, _) = scenario.joined_by(&[1, 1, 1]).skewed().build(seed);
        let proposal = plan(&before);
        let after = applied(&before, &proposal.changes);
        for (measure, id) in traffic.into_iter().cartesian_product(0..9) {
            let led = after.partitions.iter().filter(|p| p.replicas[0] == id).map(measure);
            let total: u64 = after.partitions.iter().map(measure).sum();
            let ratio = (9 * led.sum::<u64>()) as f64 / total as f64;
            assert!((0.95..=1.05).contains(&ratio), "seed {seed}, broker {id}: {ratio}");
        }
        assert!(!proposal.before.crowded_topics.is_empty(), "seed {seed}");
        assert!(assess(&after, 5, &LeaderPolicy::default()).is_balanced(), "seed {seed}");
        let ratio = proposal.bytes_to_copy() as f64 / proposal.before.bytes_lacking();
        assert!(ratio <= 1.05, "seed {seed} copies {ratio} times the lower bound");
        assert_eq!(plan(&after).changes, [], "seed {seed}");
    }
}

#[test]
fn a_second_plan_is_empty_where_single_partitions_are_too_hot() {
    let scenario = Scenario { replication_factors: &[1, 2, 3], ..Scenario::of(&[2, 2, 1], 40) };
    for seed in 0..6 {
        let (before, _) = scenario.joined_by(&[1]).skewed().build(seed);
        assert_eq!(plan(&applied(&before, &plan(&before).changes)).changes, [], "seed {seed}");
    }
}

#[test]
fn draining_a_balanced_cluster_copies_the_drained_replicas_and_no_others() {
    for seed in SEEDS {
        let (uneven, drain) =
            Scenario { tail: 1.0, ..Scenario::of(&[8], 800).left_by(&[1]) }.build(seed);
        let strict = Constraints { tolerance_percent: 6, ..Constraints::everything(&uneven) };
        let even = applied(&uneven, &balance(&uneven, &strict).changes);
        let proposal = balance(&even, &draining(&even, drain));
        assert_eq!(copies(&even, &proposal.changes), held_by(&even, 0).count(), "seed {seed}");
        assert_eq!(proposal.notes, [""; 0], "seed {seed}");
    }
}

#[test]
fn the_order_of_the_snapshot_makes_no_difference() {
    let (snapshot, _) = Scenario::of(&[2, 2, 2], 300).joined_by(&[1]).build(0);
    let mut shuffled = snapshot.clone();
    shuffled.brokers.reverse();
    shuffled.partitions.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let [first, second] = [snapshot, shuffled].map(|snapshot| {
        let proposal = balance(&snapshot, &Constraints::everything(&snapshot));
        let mut after = applied(&snapshot, &proposal.changes);
        after.sort();
        after
    });
    assert_eq!(first, second);
}

#[test]
fn planning_again_midway_leaves_running_moves_alone_and_copies_no_more_in_all() {
    for seed in SEEDS {
        let (before, _) = Scenario::of(&[2, 2, 2], 600).joined_by(&[1, 1, 1]).build(seed);
        let constraints = Constraints::everything(&before);
        let first = balance(&before, &constraints);
        let (started, _) = first.changes.split_at(first.changes.len() / 2);
        let mut midway = applied(&before, started);
        for change in &started[started.len() - 10..] {
            let old = &before.partitions[change.index].replicas;
            let running = &mut midway.partitions[change.index];
            running.adding = change.replicas.iter().copied().filter(|b| !old.contains(b)).collect();
            running.removing =
                old.iter().copied().filter(|b| !change.replicas.contains(b)).collect();
            running.replicas.extend(running.removing.clone());
        }

        let second = balance(&midway, &constraints);
        assert!(second.changes.iter().all(|change| !midway.partitions[change.index].is_moving()));
        let copied = started.iter().map(|c| c.bytes_to_copy).sum::<u64>() + second.bytes_to_copy();
        let ratio = copied as f64 / first.before.bytes_lacking();
        assert!(ratio <= 1.02 && second.after.is_balanced(), "seed {seed}: {ratio}");
    }
}

#[test]
fn a_new_broker_takes_its_part_of_each_heavy_topic() {
    for seed in SEEDS {
        let (before, _) =
            Scenario { tail: 1.0, ..Scenario::of(&[5], 600).joined_by(&[1]) }.build(seed);
        let after = applied(&before, &balance(&before, &Constraints::everything(&before)).changes);
        // Fewest bytes comes before spread, so light topics make up the replica count.
        let mean =
            |all: &[Partition]| all.iter().map(|p| p.size_bytes).sum::<u64>() / all.len() as u64;
        let is_heavy = |t: &&[Partition]| t.len() == 50 && mean(t) > mean(&after.partitions) / 2;
        for topic in after.partitions.chunk_by(|a, b| a.topic == b.topic).filter(is_heavy) {
            let taken = topic.iter().filter(|partition| partition.replicas.contains(&5)).count();
            assert!((17..=33).contains(&taken), "seed {seed}: {taken} of 150, where 25 is even");
        }
    }
}

/// A small cluster with everything wrong at once.
pub(super) fn awkward_cluster(random: &mut ChaCha8Rng) -> Snapshot {
    let racks: String =
        (0..random.random_range(1..8)).map(|_| *b"aabc-".choose(random).unwrap() as char).collect();
    let mut brokers = brokers(&racks);
    for broker in &mut brokers {
        broker.down = random.random_ratio(1, 10);
        broker.cordoned = random.random_ratio(1, 10);
        broker.capacity_bytes = random.random_ratio(1, 4).then(|| random.random_range(1..60) * GIB);
    }
    let ids: Vec<BrokerId> = brokers.iter().map(|broker| broker.id).collect();
    let partitions = (0..random.random_range(0..20)).map(|partition| {
        let factor = random.random_range(1..=4);
        Partition {
            topic: format!("t{}", partition % 3),
            partition,
            replicas: ids.choose_multiple(random, factor).copied().collect(),
            size_bytes: *[0, 7, GIB, 2 * GIB, 30 * GIB].choose(random).unwrap(),
            bytes_in_per_second: *[0, 0, 1 << 20].choose(random).unwrap(),
            ..Partition::default()
        }
    });
    Snapshot { partitions: partitions.collect(), brokers }
}

#[test]
fn hard_rules_hold_and_a_second_plan_is_empty_even_where_balance_is_impossible() {
    for seed in 0..400 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut before = awkward_cluster(&mut random);
        for broker in before.brokers.iter_mut().filter(|_| seed >= 300) {
            broker.node = Some(random.random_range(0..2).to_string());
        }
        let shape = Shape {
            leader: None,
            replication_factor: *[None, None, Some(1), Some(3)].choose(&mut random).unwrap(),
            only_brokers: [&[][..], &[], &[0, 2, 3, 5]].choose(&mut random).unwrap(),
        };
        let any = Rule::Balance(Shape::default());
        let rules = [any, any, any, Rule::Balance(shape), Rule::Repair(shape), Rule::Leave];
        let constraints = Constraints {
            rules: before.partitions.iter().map(|_| *rules.choose(&mut random).unwrap()).collect(),
            ..draining(&before, random.random_ratio(1, 3).then_some(0))
        };
        let proposal = balance(&before, &constraints);
        let after = applied(&before, &proposal.changes);

        for change in &proposal.changes {
            let old = &before.partitions[change.index].replicas;
            let (Rule::Balance(shape) | Rule::Repair(shape)) = constraints.rules[change.index]
            else {
                panic!("seed {seed} changed a partition that it was to leave");
            };
            let distinct: BTreeSet<_> = change.replicas.iter().collect();
            assert_eq!(
                distinct.len(),
                shape.replication_factor.unwrap_or(old.len()),
                "seed {seed}"
            );
            assert_eq!(distinct.len(), change.replicas.len(), "seed {seed}");
            for id in &change.replicas {
                let broker = &before.brokers[*id as usize];
                assert!(!constraints.drain.contains(id), "seed {seed}");
                assert!(shape.only_brokers.is_empty() || shape.only_brokers.contains(id));
                assert!(old.contains(id) || !(broker.down || broker.cordoned), "seed {seed}");
            }
        }
        for broker in &before.brokers {
            let [was, is] =
                [&before, &after].map(|s| held_by(s, broker.id).map(|p| p.size_bytes).sum::<u64>());
            let limit = broker.capacity_bytes.map_or(u64::MAX, |bytes| bytes / 5 * 4 + 4);
            assert!(is <= was.max(limit), "seed {seed} overfills broker {}", broker.id);
        }
        assert_eq!(balance(&after, &constraints).changes, [], "seed {seed}");
    }
}
