//! `demote` and `preferRacks`.

use super::*;

fn with_demoted_broker_0() -> World {
    let mut world = World::new(3);
    world.kafka.add("orders", striped(12, 3, 3), MIB);
    world.desired.leader_policy.demoted = [0].into();
    world.edit("own").balance =
        balance_all(&[]).map(|all| Balance { tolerance_percent: None, ..all });
    world.run_until_ready();
    world
}

fn leaders(world: &World) -> [usize; 3] {
    let partitions = &world.kafka.snapshot.partitions;
    [0, 1, 2].map(|id| partitions.iter().filter(|p| p.leader == Some(id)).count())
}

#[test]
fn demotion_copies_nothing_and_holds_through_new_topics_and_restarts() {
    let mut world = with_demoted_broker_0();
    assert_eq!(leaders(&world), [0, 6, 6]);
    world.kafka.add("stock", striped(6, 2, 3), MIB);
    world.run_for(10);
    assert_eq!(leaders(&world)[0], 0);

    world.kafka.kill(1);
    world.run_for(10);
    // Only those that have no other replica left.
    assert_eq!(leaders(&world)[0], 2);
    world.kafka.revive(1);
    world.run_for(10);
    assert_eq!((leaders(&world)[0], world.kafka.replicas_added), (0, 0));
}

#[test]
fn a_broker_that_is_no_longer_demoted_leads_its_share_again() {
    let mut world = with_demoted_broker_0();
    world.desired.leader_policy = LeaderPolicy::default();
    world.desired.plans[0].balance.as_mut().unwrap().upkeep = Upkeep::Leaders;
    world.run_until_ready();
    assert_eq!((leaders(&world), world.kafka.replicas_added), ([4, 4, 4], 0));
}

#[test]
fn an_exact_placement_and_an_unknown_rack_are_named() {
    let mut world = with_demoted_broker_0();
    world.place(3, &[0, 1, 2]);
    world.run_until_ready();
    let verdict = |world: &World| {
        health(&world.kafka.observe(), 10, 10, &[].into(), &world.desired.leader_policy)
            .leaders_balanced
    };
    assert_eq!(verdict(&world).reason, "AgainstPolicy");
    assert!(verdict(&world).message.starts_with("orders-3: "));
    world.desired.leader_policy.preferred_racks = ["zone-x".into()].into();
    assert_eq!(verdict(&world).reason, "UnknownRack");
}
