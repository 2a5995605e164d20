//! Moves that replace the replicas of a lost broker.

use super::*;

fn give_up(world: &mut World, leaving: &[BrokerId]) {
    world.desired.leaving = leaving.iter().copied().collect();
    world.edit("own").balance =
        balance_all(leaving).map(|all| Balance { tolerance_percent: None, yields: true, ..all });
}

fn started(world: &World) -> Vec<String> {
    let moves = world.steps.iter().filter_map(|step| match step {
        Step::Reassign { partition, .. } => Some(partition.topic.clone()),
        _ => None,
    });
    moves.collect()
}

#[test]
fn the_fewest_copies_come_first_then_drains_then_an_older_plans_wishes() {
    let mut world = World::new(6);
    world.desired.max_per_broker = 1;
    world.kafka.add("a-wish", [vec![0]], MIB);
    world.kafka.add("b-drain", [vec![0, 4]], MIB);
    world.kafka.add("c-large", [vec![0, 1, 5]], 9 * MIB);
    world.kafka.add("d-small", [vec![0, 1, 5]], MIB);
    world.kafka.add("e-last-copy", [vec![0, 5]], 9 * MIB);
    world.place_in("old", "a-wish", 0, &[1]);
    world.kafka.kill(5);
    give_up(&mut world, &[4, 5]);
    world.run_until_ready();
    assert_eq!(started(&world), ["e-last-copy", "d-small", "c-large", "b-drain", "a-wish"]);
}

#[test]
fn a_copy_is_cancelled_if_its_broker_stays_and_goes_on_if_healing_only_pauses() {
    for returns in [true, false] {
        let mut world = World::with_orders(3, &[[0, 1]]);
        world.kafka.kill(1);
        give_up(&mut world, &[1]);
        world.run_for(2);
        assert_eq!(world.kafka.get("orders", 0).adding, [2]);
        if returns {
            world.kafka.revive(1);
        }
        give_up(&mut world, &[]);
        world.restart_operator();
        world.run_until(|world| world.record().moves.is_empty());
        assert_eq!(world.replicas(0), if returns { [0, 1] } else { [0, 2] });
    }
}

#[test]
fn a_copy_that_was_just_cancelled_does_not_start_again_when_its_broker_stops_again() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.kafka.kill(1);
    give_up(&mut world, &[1]);
    world.run_for(2);
    world.kafka.revive(1);
    give_up(&mut world, &[]);
    world.run_until(|world| world.replicas(0) == [0, 1]);
    assert_eq!(world.record().moves.len(), 1);
    world.kafka.kill(1);
    world.run_for(30);
    assert_eq!(world.replicas(0), [0, 1]);
}
