//! Topics that a plan deletes, and that others delete.

use super::*;

fn absent(name: &str) -> Topic {
    Topic { is_absent: true, ..topic(name) }
}

fn exists(world: &World) -> bool {
    !world.kafka.snapshot.topic_range("orders").is_empty()
}

#[test]
fn a_topic_is_deleted_only_by_a_plan_that_acts_and_is_shown_first() {
    let mut world = World::with_orders(3, &[[0, 1], [1, 2]]);
    world.edit("p").topics = vec![absent("orders")];
    for (mode, suspend, reason) in [
        (Mode::DryRun, false, Reason::DryRun),
        (Mode::Pause, false, Reason::Paused),
        (Mode::Cancel, false, Reason::Cancelled),
        (Mode::Keep, true, Reason::Suspended),
    ] {
        (world.edit("p").mode, world.desired.suspend) = (mode, suspend);
        world.run_for(10);
        let mentions = ["orders (2 partitions, 200", "would be deleted"];
        world.assert_state("p", State::Held(reason), &mentions);
        assert!(exists(&world));
    }
    world.desired.suspend = false;
    world.run_until_ready();
    assert!(!exists(&world));
}

#[test]
fn a_topic_that_any_plan_still_needs_is_kept_whichever_is_older() {
    let needs: [fn(&mut World); 4] = [
        |world| world.edit("older").topics = vec![topic("orders")],
        |world| world.edit("younger").topics = vec![topic("orders")],
        |world| world.place(0, &[0, 1]),
        |world| world.edit("p").topics.push(topic("orders")),
    ];
    for need in needs {
        let mut world = World::with_orders(3, &[[0, 1]]);
        world.edit("older");
        world.edit("p").topics = vec![absent("orders")];
        need(&mut world);
        world.run_for(10);
        world.assert_state("p", State::Stalled(Reason::Conflict), &["is not deleted while plan"]);
        assert!(exists(&world));
    }
}

#[test]
fn a_plan_keeps_its_topic_in_every_mode() {
    for mode in [Mode::Keep, Mode::Once, Mode::DryRun, Mode::Pause, Mode::Cancel] {
        let mut world = World::with_orders(3, &[[0, 1]]);
        let keeper = world.edit("keeper");
        (keeper.mode, keeper.topics) = (mode, vec![topic("orders")]);
        world.run_for(10);
        world.edit("p").topics = vec![absent("orders")];
        world.run_for(10);
        world.assert_state("p", State::Stalled(Reason::Conflict), &["while plan keeper"]);
        assert!(exists(&world), "{mode:?}");
    }
}

#[test]
fn the_brokers_own_topics_are_kept() {
    let mut world = World::new(3);
    world.kafka.add("__consumer_offsets", [vec![0]], 0);
    world.edit("p").topics = vec![absent("__consumer_offsets")];
    world.run_for(10);
    world.assert_state("p", State::Stalled(Reason::InvalidConfig), &["the brokers' own"]);
    assert_eq!(world.steps, []);
}

#[test]
fn a_topic_that_is_deleted_in_the_middle_of_a_move_leaves_no_throttle() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    world.run_for(3);
    let plan = world.edit("p");
    (plan.topics, plan.placements) = (vec![absent("orders")], Vec::new());
    world.run_until_ready();
    assert!(!exists(&world));
    world.assert_no_throttles();
}

#[test]
fn a_deleted_topic_is_made_again_with_a_warning_that_lasts_until_the_next_edit() {
    for restarts in [false, true] {
        let mut world = World::new(3);
        world.edit("p").topics = vec![Topic { partitions: Some(2), ..topic("orders") }];
        world.run_until_ready();
        assert!(world.events.iter().all(|event| !event.warning));

        world.kafka.delete("orders");
        match restarts {
            true => world.restart_operator(),
            false => drop(world.edit("p")),
        }
        world.run_for(10);
        let warnings = world.events.iter().filter(|event| event.warning);
        assert_eq!(Vec::from_iter(warnings.map(|event| event.reason)), ["TopicRecreated"]);
        world.restart_operator();
        world.pass();
        world.assert_state("p", State::Ready, &["without the old records: orders"]);
        world.edit("p");
        world.run_until_ready();
        assert_eq!(world.report("p").message, "2 partitions in place");
    }
}

#[test]
fn what_is_listed_twice_is_named() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.edit("p").placements = vec![(key(0), vec![0, 1]), (key(0), vec![1, 2])];
    world.pass();
    world.assert_state("p", State::Stalled(Reason::InvalidConfig), &["orders-0", "twice"]);
}
