//! `localPartitions`, as brokers come and go.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// A plan with the local topic `orders`, and the cluster's own, which balances.
fn world(brokers: BrokerId, factor: usize) -> World {
    let mut world = World::new(brokers);
    let local =
        Topic { has_local_partitions: true, replication_factor: Some(factor), ..topic("orders") };
    world.edit("p").topics = vec![local];
    world.edit("own").balance = balance_all(&[]);
    world.kafka.add("stock", striped(12, 2, 2), MIB);
    world
}

#[track_caller]
fn settle(world: &mut World) {
    world.run_for(5);
    world.run_until_ready();
    world.run_for(5);
    let staying = world.kafka.snapshot.brokers.iter().map(|broker| broker.id);
    for id in staying.filter(|id| !world.desired.leaving.contains(id)) {
        assert_eq!((world.replicas(id)[0], world.leader(id)), (id, Some(id)));
    }
    // The new partition may have tipped the balance, which is looked at again within a minute.
    world.run_for(60);
    let steps = world.steps.len();
    world.run_for(120);
    assert_eq!(world.steps.len(), steps, "it never rests: {:?}", &world.steps[steps..]);
}

#[test]
fn leadership_returns_at_once_though_leader_rebalance_is_off() {
    let mut world = world(3, 3);
    settle(&mut world);
    world.kafka.kill(1);
    world.run_for(10);
    assert_ne!(world.leader(1), Some(1));
    world.kafka.revive(1);
    world.run_for(20);
    assert_eq!(world.leader(1), Some(1));
}

#[test]
fn a_demoted_broker_and_an_exact_placement_have_their_way() {
    let mut world = world(3, 3);
    settle(&mut world);
    world.desired.leader_policy.demoted = [1].into();
    world.place(2, &[0, 2, 1]);
    world.run_for(60);
    assert!(world.leader(1) != Some(1) && world.leader(2) == Some(0));
}

#[test]
fn each_broker_leads_its_partition_through_scaling() {
    for seed in 0..24 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (mut world, racks) = (world(3, random.random_range(1..=3)), random.random_range(1..=3));
        let rack = |id: BrokerId| Some((id % racks).to_string());
        world.kafka.snapshot.brokers.iter_mut().for_each(|broker| broker.rack = rack(broker.id));
        settle(&mut world);
        for _ in 0..4 {
            let known = world.kafka.snapshot.brokers.len();
            if known - world.desired.leaving.len() > 3 && random.random() {
                world.desired.leaving.insert(random.random_range(0..known as BrokerId));
            } else {
                world.kafka.add_broker(known as BrokerId);
                world.kafka.snapshot.brokers[known].rack = rack(known as BrokerId);
            }
            world.edit("own");
            settle(&mut world);
            for &id in &world.desired.leaving {
                assert_eq!(world.kafka.snapshot.replicas_on(id), 0, "seed {seed}");
            }
        }
    }
}
