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

#[test]
fn a_move_whose_disk_no_longer_has_room_is_taken_back() {
    let mut world = with_disks(&[900, 800], 1);
    let decision = world.decide(&world.kafka.observe());
    world.stored = serde_json::to_string(&decision.record).unwrap();
    world.kafka.reassign(&key(0), &[1]).unwrap();
    world.kafka.get_mut("orders", 0).log_dirs.insert(1, "/0".into());
    let cancels = |world: &mut World| {
        world.decide(&world.kafka.observe()).steps.contains(&Step::Cancel { partition: key(0) })
    };
    assert!(!cancels(&mut world));
    world.kafka.snapshot.brokers[1].disks[0].free_bytes = Some(99 * MIB);
    assert!(cancels(&mut world));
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
    let partition = world.kafka.get_mut("orders", 0);
    (partition.replicas, partition.leader) = (vec![1], Some(1));
    partition.log_dirs.insert(1, "/0".into());
    world.edit("p").log_dirs.insert(key(0), [(1, "/1".to_owned())].into());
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
