//! Exact placements, modes, limits and leaders.

use super::*;

#[test]
fn small_moves_are_ready_in_a_few_quick_passes_and_then_nothing_is_asked() {
    let mut world = World::new(4);
    world.kafka.add("orders", striped(3, 3, 4), 1000);
    world.place(0, &[3, 1, 2]);
    world.place(1, &[3, 2, 1]);
    world.place(2, &[2, 3]);
    let start = world.now;
    world.run_until(|world| world.report("p").state == State::Ready);
    assert!(world.now - start < Duration::from_millis(3200), "the last three seconds are rest");
    assert_eq!([0, 1, 2].map(|index| world.leader(index)), [Some(3), Some(3), Some(2)]);
    world.assert_no_throttles();
    let (steps, stored) = (world.steps.len(), world.stored.clone());
    world.run_for(600);
    assert_eq!((world.steps.len(), world.stored), (steps, stored));
}

#[test]
fn a_running_move_reports_its_bytes_and_time() {
    let mut world = World::with_orders(3, &[[0, 1], [1, 0]]);
    world.place(0, &[2, 1]);
    world.place(1, &[1, 0]);
    world.run_for(5);
    let report = world.report("p");
    assert_eq!(report.partitions, Counts { in_place: 1, moving: 1, waiting: 0 });
    assert!((50 * MIB..62 * MIB).contains(&report.bytes_remaining), "{report:?}");
    assert_eq!(report.time_remaining, Some(Duration::from_secs(6)));
    assert_eq!((&*report.moves[0].from, &*report.moves[0].to), (&[0, 1][..], &[2, 1][..]));
}

#[test]
fn an_unknown_broker_stalls_only_its_partition_and_a_late_one_gets_a_minute() {
    let mut world = World::with_orders(3, &[[0, 1], [0, 1]]);
    world.place(0, &[9, 1]);
    world.place(1, &[2, 1]);
    world.pass();
    world.assert_state(
        "p",
        State::Stalled(Reason::UnknownBroker),
        &["orders-0", "broker 9", "0, 1, 2"],
    );
    world.desired.expected.insert(9);
    world.run_for(30);
    world.assert_state("p", State::Progressing(Reason::BrokerDown), &["broker 9"]);
    assert_eq!((world.replicas(0), world.replicas(1)), (&[0, 1][..], &[2, 1][..]));
    world.kafka.add_broker(9);
    world.run_until_ready();
}

#[test]
fn an_edit_mid_move_starts_again_from_the_original_replicas() {
    let mut world = World::with_orders(6, &[[1, 0], [1, 0]]);
    world.place(0, &[2, 3]);
    world.place(1, &[2, 3]);
    world.run_for(3);
    world.place(0, &[4, 5]);
    world.run_until(|world| world.kafka.get("orders", 0).target() == [4, 5]);
    assert_eq!(world.replicas(0), [4, 5, 0, 1]);
    assert_eq!(world.report("p").moves[0].from, [1, 0]);
    world.run_until_ready();
    assert_eq!(world.kafka.replicas_added, 6, "the move that still fits runs on");
}

#[test]
fn deleting_a_plan_takes_its_moves_back_even_if_the_operator_was_away() {
    let mut world = World::with_orders(4, &[[3, 2, 1]]);
    world.place(0, &[0, 1, 2]);
    world.run_for(3);
    world.restart_operator();
    world.desired.plans.clear();
    world.run_until_ready();
    assert_eq!((world.replicas(0), world.leader(0)), (&[3, 2, 1][..], Some(3)));
    world.assert_no_throttles();
    assert_eq!(world.record(), Record::default());
}

#[test]
fn a_cancel_ends_even_if_the_old_order_is_refused() {
    let mut world = World::with_orders(4, &[[3, 2, 1]]);
    world.place(0, &[0, 1, 2]);
    world.run_for(3);
    world.kafka.snapshot.brokers[3].cordoned = true;
    world.desired.plans.clear();
    world.run_until_ready();
    assert_eq!(world.replicas(0), [1, 2, 3]);
}

#[test]
fn keep_puts_a_change_right_and_once_lets_it_be() {
    for (mode, after) in [(Mode::Keep, [2, 1]), (Mode::Once, [0, 1])] {
        let mut world = World::with_orders(3, &[[0, 1]]);
        world.place(0, &[2, 1]);
        world.edit("p").mode = mode;
        world.run_until_ready();
        world.kafka.reassign(&key(0), &[0, 1]).unwrap();
        world.restart_operator();
        world.run_for(60);
        world.assert_state("p", State::Ready, &[]);
        assert_eq!(world.replicas(0), after);
    }
}

#[test]
fn a_finished_once_plan_releases_its_partitions() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    world.edit("p").mode = Mode::Once;
    world.place_in("next", "orders", 0, &[1, 2]);
    world.run_until_ready();
    assert_eq!((world.replicas(0), world.report("p").partitions.in_place), (&[1, 2][..], 1));
}

#[test]
fn a_dry_run_shows_the_moves_takes_no_step_and_claims_nothing() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    world.edit("p").mode = Mode::DryRun;
    world.edit("p").topics = vec![Topic { partitions: Some(2), ..topic("new") }];
    world.run_for(10);
    world.assert_state("p", State::Held(Reason::DryRun), &["3 partitions", "new"]);
    let report = world.report("p");
    assert_eq!((report.bytes_remaining, &*report.moves[0].to), (100 * MIB, &[2, 1][..]));
    assert_eq!(world.steps, []);
    world.place_in("real", "orders", 0, &[1, 0]);
    world.run_until(|world| world.report("real").state == State::Ready);
}

#[test]
fn pause_and_suspend_let_running_moves_finish_and_start_no_others() {
    for pause in [true, false] {
        let mut world = World::with_orders(3, &[[1, 0], [1, 0]]);
        world.desired.max_per_broker = 1;
        world.place(0, &[2, 1]);
        world.place(1, &[2, 1]);
        world.run_for(2);
        world.edit("p").mode = if pause { Mode::Pause } else { Mode::Keep };
        world.desired.suspend = !pause;
        world.run_for(100);
        world.assert_state(
            "p",
            State::Held(if pause { Reason::Paused } else { Reason::Suspended }),
            &[],
        );
        assert_eq!((world.replicas(0), world.replicas(1)), (&[2, 1][..], &[1, 0][..]));
        assert_eq!(world.leader(0), Some(if pause { 2 } else { 1 }));
        world.assert_no_throttles();
        (world.edit("p").mode, world.desired.suspend) = (Mode::Keep, false);
        world.run_until_ready();
    }
}

#[test]
fn no_broker_takes_part_in_more_moves_than_allowed_and_no_slot_stays_empty() {
    let mut world = World::new(3);
    world.desired.max_per_broker = 2;
    for index in 0..9 {
        world.kafka.add("orders", [vec![0, 1]], (index as u64 + 1) * 7 * MIB);
        world.place(index, &[0, 2]);
    }
    world.run_until(|world| {
        let counts = world.report("p").partitions;
        assert!(counts.moving == 2 || counts.waiting == 0, "{counts:?}");
        assert!(world.kafka.moving().count() <= 2);
        counts.in_place == 9
    });
}

#[test]
fn a_move_that_would_fill_a_disk_never_starts() {
    let mut world = World::with_orders(3, &[[0, 1], [0, 1]]);
    world.kafka.snapshot.brokers[2].capacity_bytes = Some(200 * MIB);
    world.kafka.snapshot.brokers[2].free_bytes = Some(150 * MIB);
    world.place(0, &[0, 2]);
    world.place(1, &[0, 2]);
    world.pass();
    world.assert_state("p", State::Stalled(Reason::NotEnoughDisk), &["orders-1", "broker 2"]);
    assert_eq!(world.kafka.moving().count(), 1);
    world.kafka.snapshot.brokers[2].free_bytes = None;
    world.pass();
    world.assert_state(
        "p",
        State::Progressing(Reason::Moving),
        &["disk space of broker 2 is unknown"],
    );
}

#[test]
fn a_partition_never_shrinks_below_its_minimum_isr_unless_the_plan_lowers_that_too() {
    let mut world = World::with_orders(3, &[[0, 1, 2]]);
    world.kafka.configs.insert("orders".into(), [(MIN_INSYNC_REPLICAS.into(), "2".into())].into());
    world.place(0, &[0]);
    world.run_for(5);
    world.assert_state(
        "p",
        State::Stalled(Reason::BelowMinIsr),
        &["orders-0", "min.insync.replicas"],
    );
    assert_eq!(world.steps, []);
    let config = [(MIN_INSYNC_REPLICAS.into(), "1".into())].into();
    world.edit("p").topics = vec![Topic { config, ..topic("orders") }];
    world.pass();
    assert_eq!(world.replicas(0), [0, 1, 2]);
    world.run_until_ready();
}

#[test]
fn the_replica_in_sync_is_not_dropped_in_favour_of_a_dead_one() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.kafka.kill(1);
    world.place(0, &[1]);
    world.run_for(65);
    world.assert_state("p", State::Stalled(Reason::BelowMinIsr), &["broker 1 is out of sync"]);
    assert_eq!(world.steps, []);
}

#[test]
fn a_tool_that_keeps_undoing_is_given_way_to_for_a_while() {
    let mut world = World::with_orders(2, &[[0, 1]]);
    world.place(0, &[1, 0]);
    for _ in 0..4 {
        world.run_until_ready();
        world.kafka.reassign(&key(0), &[0, 1]).unwrap();
    }
    world.run_for(200);
    world.assert_state("p", State::Stalled(Reason::Conflict), &["orders-0", "keeps undoing"]);
    assert_eq!(world.replicas(0), [0, 1]);
    world.run_until_ready();
}

#[test]
fn edits_back_and_forth_are_not_mistaken_for_a_fight() {
    let mut world = World::with_orders(2, &[[0, 1]]);
    for round in 0..12 {
        world.place(0, &[(round + 1) % 2, round % 2]);
        world.run_for(1);
        world.assert_state("p", State::Ready, &[]);
    }
}

#[test]
fn ready_waits_for_every_live_broker_to_answer_and_agree() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[0, 1]);
    let mut observed = world.kafka.observe();
    observed.disputed.insert(key(0));
    world.pass_seeing(&observed);
    world.assert_state("p", State::Progressing(Reason::Moving), &["orders-0"]);
    observed.disputed.clear();
    observed.silent.insert(2, "timed out".into());
    world.pass_seeing(&observed);
    world.assert_state("p", State::Progressing(Reason::ClusterUnreachable), &["broker 2"]);
    world.pass();
    world.pass_seeing(&observed);
    world.assert_state("p", State::Ready, &[]);
}

#[test]
fn an_edit_back_is_not_called_ready_on_metadata_from_before_the_move() {
    let mut world = World::with_orders(2, &[[0, 1]]);
    let before = world.kafka.clone();
    world.place(0, &[1, 0]);
    world.pass();
    world.place(0, &[0, 1]);
    world.pass_seeing(&world.kafka.observe_lagging(&before));
    assert_ne!(world.report("p").state, State::Ready);
    world.run_until_ready();
    assert_eq!(world.replicas(0), [0, 1]);
}

#[test]
fn a_plan_is_not_called_ready_on_metadata_from_before_another_plans_move() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    let before = world.kafka.clone();
    world.place_in("deleted", "orders", 0, &[1, 0]);
    world.pass();
    world.desired.plans.clear();
    world.place(0, &[0, 1]);
    world.edit("p").mode = Mode::Once;
    let lagging = world.kafka.observe_lagging(&before);
    world.pass_seeing(&lagging);
    assert_ne!(world.report("p").state, State::Ready);
    world.run_until_ready();
    assert_eq!(world.replicas(0), [0, 1]);
}

#[test]
fn a_login_that_may_not_throttle_starts_no_move_and_says_so() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    for _ in 0..30 {
        let decision = world.decide(&world.kafka.observe());
        world.stored = serde_json::to_string(&decision.record).unwrap();
        world.carry_out(&decision.steps, |kafka, step| match step {
            Step::ThrottleBroker { .. } => {
                Err(Failure { kind: FailureKind::Denied, message: "no".into() })
            }
            _ => kafka.apply(step),
        });
        world.publish(decision);
        world.sleep(Duration::from_secs(1));
    }
    world.assert_state("p", State::Stalled(Reason::NotAuthorized), &["orders-0"]);
    assert_eq!(world.kafka.replicas_added, 0);
    world.run_until_ready();
}

fn five_brokers_of_which_the_last_was_away() -> World {
    let mut world = World::new(5);
    world.kafka.add("orders", striped(5, 3, 5), MIB);
    (0..5).for_each(|index| world.place(index, &[index, (index + 1) % 5, (index + 2) % 5]));
    world.desired.leader_rebalance =
        Some(LeaderRebalance { imbalance_percent: 10, interval: Duration::from_secs(300) });
    world.run_until_ready();
    world.kafka.kill(4);
    world.run_for(100);
    assert_eq!(
        health(&world.kafka.observe(), 10, 10, &[].into(), &LeaderPolicy::default()).brokers[0]
            .imbalance_percent,
        33
    );
    world.kafka.revive(4);
    world.run_for(100);
    assert_eq!(world.leader(4), Some(0));
    world.assert_state("p", State::Ready, &[]);
    world
}

#[test]
fn leadership_returns_at_the_next_check() {
    let mut world = five_brokers_of_which_the_last_was_away();
    assert_eq!(world.report("p").without_preferred_leader.as_deref(), Some("orders-4"));
    world.run_for(105);
    assert_eq!(world.steps, [Step::Elect { partition: key(4) }]);
    assert_eq!(
        health(&world.kafka.observe(), 10, 10, &[].into(), &LeaderPolicy::default())
            .leaders_balanced
            .holds,
        Some(true)
    );
}

#[test]
fn leadership_stays_if_the_rebalance_is_off_suspended_or_within_its_limit() {
    let changes: [fn(&mut Desired); 4] = [
        |desired| desired.leader_rebalance = None,
        |desired| desired.suspend = true,
        |desired| desired.stopping = [4].into(),
        |desired| desired.leader_rebalance.as_mut().unwrap().imbalance_percent = 100,
    ];
    for change in changes {
        let mut world = five_brokers_of_which_the_last_was_away();
        change(&mut world.desired);
        world.run_for(1000);
        assert_eq!(world.steps, []);
        let verdict = health(&world.kafka.observe(), 10, 10, &[].into(), &LeaderPolicy::default())
            .leaders_balanced;
        assert!(
            verdict.holds == Some(false) && verdict.message.contains("broker 0 (33%)"),
            "{verdict:?}"
        );
    }
}

#[test]
fn leadership_returns_at_once_when_asked_and_in_small_batches() {
    let mut world = World::new(2);
    world.kafka.add("orders", vec![vec![0, 1]; 250], MIB);
    world.desired.leader_rebalance =
        Some(LeaderRebalance { imbalance_percent: 10, interval: Duration::from_secs(300) });
    world.pass();
    world.kafka.snapshot.partitions.iter_mut().for_each(|partition| partition.leader = Some(1));
    world.memory.return_leaders();
    let totals = [(); 3].map(|()| {
        world.pass();
        world.steps.len()
    });
    assert_eq!(totals, [100, 200, 250]);
}

#[test]
fn leadership_that_cannot_return_when_asked_is_tried_again_soon() {
    let mut world = World::new(2);
    world.kafka.add("orders", vec![vec![0, 1]], MIB);
    world.desired.leader_rebalance =
        Some(LeaderRebalance { imbalance_percent: 10, interval: Duration::from_secs(300) });
    world.pass();
    world.kafka.snapshot.partitions[0].leader = Some(1);
    world.desired.stopping = [0].into();
    world.memory.return_leaders();
    world.pass();
    assert_eq!(world.steps, []);
    world.desired.stopping.clear();
    world.run_for(10);
    assert_eq!(world.kafka.snapshot.partitions[0].leader, Some(0));
}

#[test]
fn ten_thousand_partitions_keep_the_record_and_the_report_small() {
    let mut world = World::new(40);
    world.desired.max_per_broker = 1000;
    let mut placements = Vec::new();
    for index in 0..10_000 {
        let name = format!("{index:0>249}");
        world.kafka.add(&name, [vec![index % 20, (index + 1) % 20, (index + 2) % 20]], 100 * MIB);
        placements
            .push((PartitionKey::new(name, 0), [0, 1, 2].map(|n| 20 + (index + n) % 20).into()));
    }
    world.edit("p").placements = placements;
    world.pass();
    let report = world.report("p");
    assert_eq!((report.partitions.total(), report.moves.len()), (10_000, 100));
    assert!(report.partitions.moving >= 500, "{:?}", report.partitions);
    assert!(world.stored.len() < 600_000, "{}", world.stored.len());
}
