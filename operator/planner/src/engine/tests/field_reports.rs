//! Moves that went wrong in other tools, as their users reported them.

use super::*;

fn rates(rate: &str) -> Throttle {
    Throttle { leader: Some(rate.into()), follower: Some(rate.into()) }
}

#[test]
fn a_dead_destination_is_named_and_holds_up_no_other_move() {
    let mut world = World::with_orders(4, &[[0, 1], [0, 1]]);
    world.desired.max_per_broker = 1;
    world.place(0, &[0, 2]);
    world.place(1, &[0, 3]);
    world.run_for(2);
    world.kafka.kill(2);
    world.run_for(30);
    assert_eq!(world.replicas(1), [0, 3]);
    world.assert_state("p", State::Progressing(Reason::BrokerDown), &["orders-0", "broker 2"]);
    world.run_for(35);
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["orders-0", "broker 2"]);
    assert!(world.report("p").moves[0].reason.as_ref().unwrap().contains("broker 2"));
    world.kafka.revive(2);
    world.run_until_ready();
    world.assert_no_throttles();
}

#[test]
fn a_foreign_move_is_listed_is_never_cancelled_and_blocks_only_its_partition() {
    let mut world = World::with_orders(4, &[[0, 1], [0, 1]]);
    world.kafka.kill(3);
    world.kafka.reassign(&key(0), &[0, 3]).unwrap();
    world.place(0, &[2, 1]);
    world.place(1, &[2, 1]);
    world.run_for(70);
    assert_eq!((world.replicas(0), world.replicas(1)), (&[0, 3, 1][..], &[2, 1][..]));
    world.assert_state("p", State::Stalled(Reason::Conflict), &["orders-0", "another tool"]);
    assert!(world.report("p").moves[0].reason.as_ref().unwrap().starts_with("foreign"));
    world.kafka.revive(3);
    world.run_until_ready();
    assert_eq!(world.replicas(0), [2, 1]);
    assert!(!world.steps.iter().any(|step| matches!(step, Step::Cancel { .. })));
}

#[test]
fn a_topic_deleted_mid_plan_is_reported_and_the_rest_converges() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.kafka.add("stock", [vec![0, 1]], 100 * MIB);
    world.place(0, &[0, 2]);
    world.place_in("p", "stock", 0, &[0, 2]);
    world.run_for(2);
    world.kafka.delete("stock");
    world.run_for(30);
    world.assert_state("p", State::Stalled(Reason::UnknownTopic), &["stock-0"]);
    assert_eq!(world.replicas(0), [0, 2]);
    world.assert_no_throttles();
    assert!(!world.record().has_work_to_undo(&world.kafka.snapshot));
}

#[test]
fn a_cancel_at_any_step_leaves_the_old_replicas_in_their_order_or_the_new() {
    let (old, new) = ([3, 2, 1], [0, 1, 2]);
    let mut outcomes = std::collections::BTreeSet::new();
    for passes in 0..40 {
        let mut world = World::with_orders(4, &[old]);
        world.place(0, &new);
        (0..passes).for_each(|_| world.pass());
        world.edit("p").mode = Mode::Cancel;
        world.run_for(20);
        outcomes.insert(world.replicas(0).to_vec());
        world.assert_no_throttles();
    }
    assert_eq!(Vec::from_iter(outcomes), [new, old]);
}

#[test]
fn a_cancel_that_would_leave_no_replica_in_sync_is_withheld() {
    let mut world = World::with_orders(3, &[[0]]);
    world.place(0, &[1, 2]);
    world.pass();
    world.kafka.kill(2);
    world.run_for(15);
    world.kafka.kill(0);
    world.edit("p").mode = Mode::Cancel;
    world.run_for(65);
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["not cancelled", "broker 0"]);
    assert_eq!(world.events.iter().filter(|event| event.reason == "CancelWithheld").count(), 1);
    world.kafka.revive(0);
    world.run_for(10);
    assert_eq!(world.replicas(0), [0]);
}

/// A move from [0, 1] to [2, 3] with a minimum ISR of 2, in which broker 3 and then broker 1 die.
fn trapped_move(brokers: BrokerId) -> World {
    let mut world = World::with_orders(brokers, &[[0, 1]]);
    world.kafka.configs.insert("orders".into(), [(MIN_INSYNC_REPLICAS.into(), "2".into())].into());
    world.place(0, &[2, 3]);
    world.pass();
    world.kafka.kill(3);
    world.run_for(15);
    world.kafka.kill(1);
    world
}

#[test]
fn a_cancel_that_would_fall_below_the_minimum_isr_is_withheld() {
    let mut world = trapped_move(4);
    world.edit("p").mode = Mode::Cancel;
    world.run_for(65);
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["not cancelled", "broker 1"]);
    assert!(!world.steps.iter().any(|step| matches!(step, Step::Cancel { .. })));
    world.kafka.revive(1);
    world.run_for(10);
    assert_eq!(world.replicas(0), [0, 1]);
}

#[test]
fn a_move_that_can_neither_finish_nor_go_back_names_the_brokers_to_bring_back() {
    let mut world = trapped_move(4);
    let advice =
        ["neither finish nor go back", "broker 3 to let it finish", "broker 1 to let it go"];
    for mode in [Mode::Keep, Mode::Cancel] {
        world.edit("p").mode = mode;
        world.run_for(65);
        world.assert_state("p", State::Stalled(Reason::BrokerDown), &advice);
    }
}

#[test]
fn a_move_that_can_neither_finish_nor_go_back_follows_an_edit_to_brokers_that_run() {
    let mut world = trapped_move(5);
    world.place(0, &[2, 1]);
    world.run_for(65);
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["brokers that run"]);
    world.place(0, &[4, 2]);
    world.pass();
    world.restart_operator();
    world.run_for(65);
    assert_eq!(world.replicas(0), [4, 2]);
    assert_eq!(world.kafka.get("orders", 0).leader, Some(4));
    assert!(!world.steps.iter().any(|step| matches!(step, Step::Cancel { .. })));
}

#[test]
fn a_cancel_that_the_cluster_refuses_is_waited_for_and_asked_again() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[0, 2]);
    world.pass();
    world.kafka.kill(2);
    world.edit("p").mode = Mode::Cancel;
    let observed = world.kafka.observe();
    let decision = world.decide(&observed);
    assert_eq!(decision.steps, [Step::Cancel { partition: key(0) }]);
    let refusal = Failure { kind: FailureKind::Refused, message: "Too few are in sync.".into() };
    world.carry_out(&decision.steps, |_, _| Err(refusal.clone()));
    world.pass();
    world.assert_state("p", State::Progressing(Reason::BrokerDown), &["not cancelled", "Too few"]);
    world.run_for(15);
    assert_eq!(world.replicas(0), [0, 1]);
}

#[test]
fn throttles_that_someone_removes_are_back_after_one_pass() {
    let mut world = World::with_orders(5, &[[1, 2, 3]]);
    world.place(0, &[2, 3, 4]);
    world.pass();
    let set = (world.kafka.configs.clone(), world.kafka.rates.clone());
    assert_eq!(set.0["orders"][LEADER_THROTTLED_REPLICAS], "0:1,0:2,0:3");
    assert_eq!(set.0["orders"][FOLLOWER_THROTTLED_REPLICAS], "0:4");
    assert_eq!(
        (&set.1[&0], &set.1[&1], &set.1[&4]),
        (&Throttle::default(), &rates("10485760"), &rates("10485760"))
    );
    world.kafka.configs.insert("orders".into(), Default::default());
    world.kafka.rates.values_mut().for_each(|rates| *rates = Throttle::default());
    world.pass();
    assert_eq!((world.kafka.configs, world.kafka.rates), set);
}

#[test]
fn a_shared_brokers_rate_stays_until_its_last_move_ends_also_across_a_restart() {
    let mut world = World::with_orders(4, &[[0, 1]]);
    world.kafka.add("stock", [vec![0, 1]], 300 * MIB);
    world.place(0, &[0, 2]);
    world.place_in("q", "stock", 0, &[0, 3]);
    world.run_until(|world| world.report("p").state == State::Ready);
    assert_eq!(
        (&world.kafka.rates[&0], &world.kafka.rates[&2]),
        (&rates("10485760"), &Throttle::default())
    );
    world.restart_operator();
    world.run_until_ready();
    world.assert_no_throttles();
    assert_eq!(world.kafka.bytes_copied_unthrottled, 0);
}

#[test]
fn earlier_rates_and_lists_are_in_force_afterwards() {
    let mut world = World::with_orders(3, &[[0, 1], [0, 1]]);
    world.kafka.rates.insert(0, Throttle { leader: Some("777".into()), follower: None });
    let lists = [(LEADER_THROTTLED_REPLICAS, "0:0,1:0"), (FOLLOWER_THROTTLED_REPLICAS, "*")];
    world
        .kafka
        .configs
        .insert("orders".into(), lists.map(|(name, list)| (name.into(), list.into())).into());
    let before = (world.kafka.configs.clone(), world.kafka.rates.clone());
    world.place(0, &[0, 2]);
    world.pass();
    assert_eq!(world.kafka.configs["orders"][LEADER_THROTTLED_REPLICAS], "0:0,0:1,1:0");
    world.restart_operator();
    world.run_until_ready();
    assert_eq!((world.kafka.configs, world.kafka.rates), before);
}

#[test]
fn a_dead_broker_is_evacuated_under_a_throttle_without_being_called() {
    let mut world = World::with_orders(4, &[[0, 1], [1, 2], [2, 0]]);
    world.kafka.kill(0);
    world.edit("p").balance = balance_all(&[0]);
    world.run_until_ready();
    assert_eq!(world.kafka.snapshot.replicas_on(0), 0);
    assert_eq!(world.kafka.bytes_copied_unthrottled, 0);
}

#[test]
fn the_rate_of_a_broker_that_dies_mid_move_is_lifted_when_it_returns() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[0, 2]);
    world.pass();
    world.kafka.kill(1);
    world.run_until_ready();
    world.restart_operator();
    world.kafka.revive(1);
    world.run_for(5);
    world.assert_no_throttles();
}

#[test]
fn a_tiny_rate_is_echoed_warned_of_once_and_then_named_as_the_cause() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.desired.throttle = Some(10);
    world.kafka.get_mut("orders", 0).bytes_in_per_second = 1000;
    world.place(0, &[0, 2]);
    world.run_for(70);
    assert_eq!(world.report("p").throttle, Some(10));
    assert_eq!(world.events.iter().filter(|event| event.reason == "TinyThrottle").count(), 1);
    world.assert_state(
        "p",
        State::Stalled(Reason::ThrottleTooLow),
        &["orders-0", "moves.throttle"],
    );
    world.desired.throttle = Some(10 * MIB);
    world.run_until_ready();
}

#[test]
fn a_drain_is_never_called_done_while_a_replica_remains_however_long_it_takes() {
    let mut world = World::with_orders(3, &[[0, 2]]);
    world.desired.throttle = Some(MIB / 8);
    world.desired.leaving.insert(2);
    world.edit("p").balance = balance_all(&[]);
    world.run_until(|world| world.report("p").state != State::Progressing(Reason::Moving));
    world.assert_state("p", State::Ready, &[]);
    assert_eq!(world.kafka.snapshot.replicas_on(2), 0);
}

#[test]
fn an_operator_killed_at_any_pass_repeats_no_move() {
    for passes in 0..40 {
        let mut world = World::with_orders(4, &[[0, 1], [1, 2]]);
        world.place(0, &[3, 1]);
        world.place(1, &[2, 1, 0]);
        (0..passes).for_each(|_| world.pass());
        world.restart_operator();
        world.run_until_ready();
        assert_eq!((world.kafka.replicas_added, world.kafka.bytes_copied), (2, 200 * MIB));
        assert_eq!((world.leader(0), world.leader(1)), (Some(3), Some(2)));
    }
}

#[test]
fn a_replication_factor_is_not_fooled_by_another_plans_running_move() {
    let mut world = World::with_orders(4, &[[0, 1, 2]]);
    world.edit("factor").topics = vec![Topic { replication_factor: Some(3), ..topic("orders") }];
    world.pass();
    world.place(0, &[3, 1, 2]);
    world.run_until(|world| {
        world.assert_state("factor", State::Ready, &[]);
        world.report("p").state == State::Ready
    });
    assert_eq!(world.kafka.replicas_added, 1);
}

#[test]
fn two_owners_of_a_partition_give_a_conflict_and_no_fight() {
    let mut world = World::with_orders(4, &[[0, 1], [0, 1]]);
    world.place(0, &[2, 1]);
    world.place_in("younger", "orders", 0, &[3, 1]);
    world.place_in("younger", "orders", 1, &[3, 1]);
    world.run_for(60);
    world.assert_state("p", State::Ready, &[]);
    world.assert_state("younger", State::Stalled(Reason::Conflict), &["orders-0", "plan p"]);
    assert_eq!(
        (world.replicas(0), world.replicas(1), world.kafka.replicas_added),
        (&[2, 1][..], &[3, 1][..], 2)
    );
    world.desired.plans.remove(0);
    world.run_until_ready();
    assert_eq!(world.replicas(0), [3, 1]);
}

#[test]
fn a_drain_copies_what_the_broker_held_a_new_broker_its_share_and_a_balanced_cluster_nothing() {
    let mut world = World::new(4);
    world.kafka.add("orders", striped(60, 2, 4), MIB);
    world.edit("p").balance = balance_all(&[]);
    world.run_until_ready();
    assert_eq!(world.steps, []);

    world.kafka.add_broker(4);
    world.run_until_ready();
    let share = world.kafka.snapshot.replicas_on(4);
    assert!((23..=25).contains(&share), "{share}");
    assert_eq!(world.kafka.replicas_added, share);

    world.edit("p").balance = balance_all(&[4]);
    world.run_until_ready();
    assert_eq!(world.kafka.replicas_added, 2 * share);
}

#[test]
fn a_higher_replication_factor_spans_the_racks() {
    let mut world = World::new(6);
    world.kafka.snapshot.brokers.iter_mut().for_each(|b| b.rack = Some(format!("r{}", b.id / 2)));
    world.kafka.add("orders", striped(12, 1, 6), MIB);
    world.edit("p").topics = vec![Topic { replication_factor: Some(3), ..topic("orders") }];
    world.run_until_ready();
    for partition in &world.kafka.snapshot.partitions {
        let racks: std::collections::BTreeSet<_> =
            partition.replicas.iter().map(|id| id / 2).collect();
        assert_eq!((partition.replicas.len(), racks.len()), (3, 3));
    }
}

#[test]
fn a_new_order_copies_nothing_and_is_done_only_when_the_first_replica_leads() {
    let mut world = World::with_orders(3, &[[0, 1, 2]]);
    world.kafka.kill(2);
    world.place(0, &[2, 1, 0]);
    world.run_for(65);
    assert_eq!((world.replicas(0), world.leader(0)), (&[2, 1, 0][..], Some(0)));
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["orders-0", "broker 2"]);
    world.kafka.revive(2);
    world.run_until_ready();
    assert_eq!((world.leader(0), world.kafka.bytes_copied), (Some(2), 0));
    assert_eq!(world.steps.len(), 2, "{:?}", world.steps);
}

#[test]
fn a_stopped_broker_that_surely_holds_nothing_has_no_fair_share() {
    let mut world = World::with_orders(3, &[[0], [1], [0], [1], [0], [1]]);
    world.kafka.kill(2);
    let rules = vec![balance::Rule::Balance(balance::Shape::default()); 6];
    let (drain, leader_policy) = Default::default();
    let constraints = balance::Constraints { rules, drain, tolerance_percent: 10, leader_policy };
    assert!(balance::balance(&world.kafka.snapshot, &constraints).before.is_balanced());
    world.kafka.snapshot.brokers[2].may_hide_replicas = true;
    assert!(!balance::balance(&world.kafka.snapshot, &constraints).before.is_balanced());
}
