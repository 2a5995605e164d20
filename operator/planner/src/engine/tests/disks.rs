//! Which disk a move goes to. What Kafka then does is tested on its own brokers.

use super::*;

/// Broker 1 has disks of 1000 MiB with this much free.
fn with_disks(free: &[u64], partitions: usize) -> World {
    let mut world = World::with_orders(2, &vec![[0]; partitions]);
    let disk = |(free, number)| Disk {
        path: format!("/{number}"),
        capacity_bytes: Some(1000 * MIB),
        free_bytes: Some(free * MIB),
        ..Disk::default()
    };
    world.kafka.snapshot.brokers[1].disks = free.iter().zip(0..).map(disk).collect();
    (0..partitions as i32).for_each(|partition| world.place(partition, &[1]));
    world
}

fn chosen(world: &mut World) -> Vec<String> {
    let decision = world.decide(&world.kafka.observe());
    let dirs = decision.steps.iter().filter_map(|step| match step {
        Step::PlaceReplica { log_dir, .. } => Some(log_dir.clone()),
        _ => None,
    });
    let dirs = dirs.collect();
    world.publish(decision);
    dirs
}

#[test]
fn each_replica_goes_to_the_roomiest_disk_that_is_neither_cordoned_failed_nor_excluded() {
    let mut world = with_disks(&[400, 450, 900, 910, 920], 3);
    let disks = &mut world.kafka.snapshot.brokers[1].disks;
    (disks[2].cordoned, disks[3].failed) = (true, true);
    let exclude_log_dirs = [(1, "/4".to_owned())].into();
    world.edit("q").balance = balance_all(&[]).map(|it| Balance { exclude_log_dirs, ..it });
    assert_eq!(chosen(&mut world), ["/1", "/0", "/1"]);
}

#[test]
fn disks_that_may_be_one_volume_share_their_room_until_that_shows() {
    let mut world = with_disks(&[300, 300], 4);
    assert_eq!(chosen(&mut world), ["/0", "/1"]);
    world.assert_state("p", State::Progressing(Reason::Moving), &["2 waiting"]);
}

#[test]
fn a_named_directory_must_exist_and_have_room() {
    for (path, reason) in [("/0", Reason::NotEnoughDisk), ("/7", Reason::InvalidConfig)] {
        let mut world = with_disks(&[120, 900], 1);
        world.edit("p").log_dirs.insert(key(0), [(1, path.to_owned())].into());
        assert_eq!(chosen(&mut world), [""; 0]);
        world.assert_state("p", State::Stalled(reason), &[path]);
    }
}

/// One pass in which every step is accepted, and has no effect.
fn look(world: &mut World) -> Vec<Step> {
    let decision = world.decide(&world.kafka.observe());
    world.stored = serde_json::to_string(&decision.record).unwrap();
    world.carry_out(&decision.steps, |_, _| Ok(()));
    let steps = decision.steps.clone();
    world.publish(decision);
    steps
}

#[test]
fn moves_that_no_longer_fit_together_are_taken_back_until_the_rest_do() {
    for disks in [&[900, 0][..], &[900]] {
        let mut world = with_disks(disks, 3);
        world.kafka.get_mut("orders", 1).size_bytes += MIB;
        look(&mut world);
        for partition in 0..3 {
            world.kafka.reassign(&key(partition), &[1]).unwrap();
            world.kafka.get_mut("orders", partition).log_dirs.insert(1, "/0".into());
        }
        let mut cancelled_with = |free: u64| {
            let broker = &mut world.kafka.snapshot.brokers[1];
            broker.disks[0].free_bytes = Some(free * MIB);
            [broker.capacity_bytes, broker.free_bytes] = broker.disks_in_sum();
            let steps = look(&mut world).into_iter();
            Vec::from_iter(steps.filter(|it| matches!(it, Step::Cancel { .. })))
        };
        assert_eq!(cancelled_with(330), []);
        assert_eq!(cancelled_with(320), [Step::Cancel { partition: key(1) }]);
        assert!(world.events.iter().any(|it| it.warning && it.message.contains("orders-1")));
    }
}

/// Partition 0 is in broker 1's `/0`, and the plan wants it in `/1`.
fn ask_for_another_disk(world: &mut World) {
    let partition = world.kafka.get_mut("orders", 0);
    (partition.replicas, partition.leader) = (vec![1], Some(1));
    partition.log_dirs.insert(1, "/0".into());
    world.edit("p").log_dirs.insert(key(0), [(1, "/1".to_owned())].into());
}

/// Partition 0 is on its way from broker 1's `/0` to its `/1`.
fn moving_between_disks(free: &[u64]) -> World {
    let mut world = with_disks(free, 1);
    ask_for_another_disk(&mut world);
    look(&mut world);
    let future = FutureReplica { path: "/1".into(), size_bytes: 0 };
    world.kafka.get_mut("orders", 0).future_replicas.insert(1, future);
    world
}

#[test]
fn a_move_that_a_cordon_keeps_from_going_back_goes_to_a_disk_with_room_or_crawls() {
    for (third, expected) in [
        (700, Step::PlaceReplica { partition: key(0), broker: 1, log_dir: "/2".into() }),
        (100, Step::ThrottleDisks { broker: 1, rate: Some("1".into()) }),
    ] {
        let mut world = moving_between_disks(&[900, 800, third]);
        let disks = &mut world.kafka.snapshot.brokers[1].disks;
        (disks[0].cordoned, disks[1].free_bytes) = (true, Some(110 * MIB));
        let steps = look(&mut world);
        assert!(steps.contains(&expected), "{steps:?}");
        let is_told =
            world.events.iter().any(|it| it.message.starts_with("Sending orders-0 to /2"));
        assert_eq!(is_told, third == 700);
    }
}

#[test]
fn cancelling_such_a_move_names_the_cordon_and_leaves_its_rate() {
    let mut world = moving_between_disks(&[900, 800]);
    world.kafka.snapshot.brokers[1].disks[0].cordoned = true;
    world.edit("p").mode = Mode::Cancel;
    let observed = Observed { disk_rates: [(1, "1024".into())].into(), ..world.kafka.observe() };
    let decision = world.decide(&observed);
    assert_eq!(decision.steps, [Step::ThrottleDisks { broker: 1, rate: Some("1024".into()) }]);
    world.publish(decision);
    world.assert_state("p", State::Stalled(Reason::Conflict), &["/0 of broker 1 is cordoned"]);
    assert_eq!(world.report("p").moves[0].reason, None, "it runs on, and is to be watched");

    let partition = world.kafka.get_mut("orders", 0);
    partition.future_replicas.clear();
    partition.log_dirs.insert(1, "/1".into());
    look(&mut world);
    assert!(world.events.iter().any(|it| it.message.ends_with("not taken back, and ended in /1")));
}

#[test]
fn a_move_between_disks_that_producers_outrun_stalls() {
    for (throttle, reason) in [(Some(MIB), Reason::ThrottleTooLow), (None, Reason::NoProgress)] {
        let mut world = moving_between_disks(&[900, 800]);
        world.desired.throttle = throttle;
        for seconds in (0..=60).step_by(10) {
            world.assert_state("p", State::Progressing(Reason::Moving), &[]);
            let partition = world.kafka.get_mut("orders", 0);
            partition.size_bytes += 2 * MIB;
            partition.future_replicas.get_mut(&1).unwrap().size_bytes = seconds * MIB / 10;
            look(&mut world);
            world.now += Duration::from_secs(10);
        }
        world.assert_state("p", State::Stalled(reason), &["orders-0", "has not gained"]);
        assert!(world.report("p").moves[0].is_outrun);
    }
}

#[test]
fn a_dry_run_finds_what_fits_on_none_of_several_equal_disks() {
    let mut world = with_disks(&[200, 200, 200], 4);
    world.edit("p").mode = Mode::DryRun;
    look(&mut world);
    world.assert_state("p", State::Stalled(Reason::NotEnoughDisk), &["orders-3: broker 1"]);
}

#[test]
fn a_drain_counts_on_no_room_of_a_cordoned_disk() {
    let mut world = with_disks(&[300, 1000], 3);
    let broker = &mut world.kafka.snapshot.brokers[1];
    broker.disks[1].cordoned = true;
    [broker.capacity_bytes, broker.free_bytes] = broker.disks_in_sum();
    let rules = vec![balance::Rule::Repair(balance::Shape::default()); 3];
    let constraints = balance::Constraints {
        rules,
        drain: [0].into(),
        tolerance_percent: 10,
        leader_policy: LeaderPolicy::default(),
    };
    let proposal = balance::balance(&world.kafka.snapshot, &constraints);
    assert_eq!((proposal.changes.len(), proposal.blocked.len()), (2, 1));
}

#[test]
fn a_replica_on_a_failed_disk_counts_for_nothing_though_the_metadata_lists_it() {
    let mut world = with_disks(&[900, 800], 1);
    let partition = world.kafka.get_mut("orders", 0);
    (partition.replicas, partition.leader) = (vec![1], Some(1));
    world.kafka.snapshot.brokers[1].disks[0].failed = true;
    let exclude_log_dirs = [(1, "/0".to_owned())].into();
    world.edit("p").placements.clear();
    world.edit("p").balance = balance_all(&[]).map(|it| Balance { exclude_log_dirs, ..it });
    look(&mut world);
    world.assert_state("p", State::Progressing(Reason::DiskFailed), &["/0 of broker 1"]);
    assert_eq!(world.report("p").safety.available.holds, Some(false));
}

#[test]
fn empty_replicas_are_dealt_out_to_the_disks_that_are_not_full() {
    let mut world = with_disks(&[900, 0, 500], 4);
    world.kafka.snapshot.partitions.iter_mut().for_each(|it| it.size_bytes = 0);
    assert_eq!(chosen(&mut world), ["/0", "/2", "/0", "/2"]);
}

#[test]
fn a_refused_rate_starts_no_move_between_disks_and_is_not_asked_for_without_end() {
    let mut world = with_disks(&[900, 800], 1);
    ask_for_another_disk(&mut world);
    for _ in 0..3 {
        let decision = world.decide(&world.kafka.observe());
        world.stored = serde_json::to_string(&decision.record).unwrap();
        let refusal = Err(Failure { kind: FailureKind::Refused, message: "not here".into() });
        world.memory.learn(&decision.steps, &vec![refusal; decision.steps.len()], world.now);
        world.steps.clear();
        world.publish(decision);
    }
    world.assert_state("p", State::Stalled(Reason::Refused), &["not here"]);
    assert!(world.steps.is_empty() && !world.record().has_work_to_undo(&world.kafka.snapshot));
}

#[test]
fn a_start_that_always_fails_stalls_its_plan_though_it_is_retried() {
    for (is_between_disks, has_failed, reason, text) in [
        (false, false, Reason::ClusterUnreachable, "could not start the move (storage)"),
        (true, false, Reason::ClusterUnreachable, "could not move it between disks (storage)"),
        (false, true, Reason::DiskFailed, "/2 of broker 1 has failed"),
        (true, true, Reason::DiskFailed, "while /2 has failed"),
    ] {
        let mut world = with_disks(&[900, 800, 700], 1);
        world.kafka.snapshot.brokers[1].disks[2].failed = has_failed;
        if is_between_disks {
            ask_for_another_disk(&mut world);
        }
        for pass in 0..280 {
            let decision = world.decide(&world.kafka.observe());
            world.stored = serde_json::to_string(&decision.record).unwrap();
            world.carry_out(&decision.steps, |kafka, step| match step {
                Step::PlaceReplica { .. } | Step::Reassign { .. } => {
                    Err(Failure { kind: FailureKind::Transient, message: "storage".into() })
                }
                Step::ThrottleDisks { .. } => Ok(()),
                _ => kafka.apply(step),
            });
            world.publish(decision);
            world.sleep(Duration::from_millis(250));
            if pass > 250 {
                world.assert_state("p", State::Stalled(reason), &[text]);
            }
        }
    }
}

#[test]
fn another_tools_move_between_disks_is_awaited_and_keeps_its_rate() {
    for is_named in [true, false] {
        let mut world = with_disks(&[900, 800], 2);
        for (partition, path) in world.kafka.snapshot.partitions.iter_mut().zip(["/0", "/1"]) {
            (partition.replicas, partition.leader) = (vec![1], Some(1));
            partition.log_dirs.insert(1, path.into());
        }
        let future = FutureReplica { path: "/1".into(), size_bytes: 0 };
        world.kafka.get_mut("orders", 0).future_replicas.insert(1, future);
        let plan = world.edit("p");
        if is_named {
            plan.log_dirs.extend([0, 1].map(|it| (key(it), [(1, "/0".to_owned())].into())));
        } else {
            let exclude_log_dirs = [(1, "/1".to_owned())].into();
            plan.balance = balance_all(&[]).map(|it| Balance { exclude_log_dirs, ..it });
        }
        let observed =
            Observed { disk_rates: [(1, "1024".into())].into(), ..world.kafka.observe() };
        let decision = world.decide(&observed);
        let ours = Step::PlaceReplica { partition: key(1), broker: 1, log_dir: "/0".into() };
        assert_eq!(decision.steps, [ours], "{is_named}");
        let report = &decision.plans[0];
        assert_eq!((report.partitions.moving, report.partitions.waiting), (1, 1), "{is_named}");
        let foreign = report.moves.iter().find(|it| it.partition == key(0)).unwrap();
        assert!(foreign.reason.as_ref().unwrap().starts_with("foreign"));
    }
}

#[test]
fn a_directory_is_not_empty_while_another_tool_moves_a_replica_out_of_it() {
    let mut world = moving_between_disks(&[900, 800]);
    world.stored = serde_json::to_string(&Record::default()).unwrap();
    let plan = world.edit("p");
    plan.log_dirs.clear();
    let exclude_log_dirs = [(1, "/0".to_owned())].into();
    plan.balance = balance_all(&[]).map(|it| Balance { exclude_log_dirs, ..it });
    assert_eq!(look(&mut world), []);
    assert_eq!(world.report("p").partitions.waiting, 1);
}

#[test]
fn an_outrun_move_that_a_cordon_keeps_from_going_back_crawls() {
    let mut world = moving_between_disks(&[900, 800]);
    world.kafka.snapshot.brokers[1].disks[0].cordoned = true;
    world.edit("p").mode = Mode::Cancel;
    for seconds in (0..=80).step_by(10) {
        let partition = world.kafka.get_mut("orders", 0);
        partition.size_bytes += 2 * MIB;
        partition.future_replicas.get_mut(&1).unwrap().size_bytes = seconds * MIB / 10;
        let crawl = Step::ThrottleDisks { broker: 1, rate: Some("1".into()) };
        assert_eq!(look(&mut world).contains(&crawl), seconds >= 60, "{seconds}");
        world.now += Duration::from_secs(10);
    }
}

#[test]
fn a_rate_that_another_tool_sets_for_its_move_between_disks_after_ours_stays() {
    let mut world = moving_between_disks(&[900, 800]);
    world.kafka.add("other", [vec![1]], MIB);
    let future = FutureReplica { path: "/1".into(), size_bytes: 0 };
    world.kafka.get_mut("other", 0).future_replicas.insert(1, future);
    let observed = Observed { disk_rates: [(1, "1024".into())].into(), ..world.kafka.observe() };
    let decision = world.decide(&observed);
    assert_eq!((decision.steps, decision.record.earlier_disk_rates.len()), (vec![], 0));
}
