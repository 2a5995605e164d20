//! Which logs a broker opens, deletes and sets aside.

use std::path::Path;

use evenkeel_log::Disk;
use evenkeel_peer::Channel;

use super::stage::*;
use super::{Scenario, scenarios};
use crate::network::{HostId, traffic};
use crate::topics::Topic;
use crate::trace;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_broker_that_missed_a_topics_deletion_serves_none_of_its_records,
    a_broker_that_hears_of_its_removal_and_return_at_once_catches_up,
    a_deleted_log_never_meets_the_high_watermark_of_its_successor,
    a_log_that_was_set_aside_does_not_return_after_a_clean_stop,
    a_broker_whose_log_was_removed_while_it_was_stopped_does_not_lead,
    a_replica_that_cannot_be_opened_leaves_the_isr,
    a_log_that_the_metadata_has_forgotten_is_set_aside,
    a_broker_whose_committed_metadata_is_contradicted_stops_and_keeps_its_records,
];

/// The high watermarks have been saved by then.
const SAVED_MS: u64 = 5500;

fn remove(stage: &mut Stage, broker: HostId, path: &str) {
    let (disk, path) = (&stage.machine(broker).disk, Path::new(path));
    let removed = disk.remove(path).and_then(|()| disk.sync_dir(path.parent().unwrap_or(path)));
    removed.expect("the file is there");
}

fn strays(stage: &mut Stage, broker: HostId) -> usize {
    evenkeel_log::count_strays(&stage.machine(broker).disk, Path::new("/")).unwrap_or(0)
}

fn a_broker_that_missed_a_topics_deletion_serves_none_of_its_records() -> World {
    let mut stage = Stage::new();
    stage.commit(5);
    stage.kill(B);
    stage.history.borrow_mut().ledgers.clear();
    stage.ask("the topic is deleted", async |mut client| client.delete_topic("orders").await);
    stage.create(&Topic::on("orders", &[A, B, C]));
    stage.commit(2);
    stage.start(B);
    stage.until_isr(&[A, B, C]);
    assert_eq!(strays(&mut stage, B), 0, "its deletion was committed, so it is not kept");
    stage.end_with(2)
}

fn a_broker_that_hears_of_its_removal_and_return_at_once_catches_up() -> World {
    let mut stage = Stage::with(&Topic::on("orders", &[A, B]), &[]);
    stage.commit(5);
    stage.network().block(traffic().to(B).on(Channel::Raft));
    assert!(stage.reassign(Some(&[C, D])));
    stage.until("B is removed", |it| it.replicas == [C, D]);
    assert!(stage.reassign(Some(&[C, D, B])));
    stage.commit(5);
    stage.end_with(10)
}

/// The old log has a tail that was never committed, below the high watermark of the new one.
fn a_deleted_log_never_meets_the_high_watermark_of_its_successor() -> World {
    let mut stage = Stage::new();
    stage.commit(2);
    stage.isolate(A);
    stage.scribble(A, 8);
    stage.until_led_by(B);
    stage.commit(10);
    assert!(stage.reassign(Some(&[B, C, D])));
    stage.until("A is removed", |it| it.replicas == [B, C, D]);
    stage.heal();
    stage.run_until("A deletes its log", |world| {
        crate::history::log_end(&world.machine(A).disk, ORDERS).is_none()
    });
    stage.move_to(ORDERS, &[B, C, A]);
    stage.run_for(SAVED_MS);
    stage.machine(A).cut_power();
    assert_eq!(stage.log_end(A), 12);
    stage.start(A);
    stage.move_to(ORDERS, &[A, B, C]);
    assert_eq!(trace::count("committed record"), 0, "no loss is reported");
    stage.end_with(12)
}

/// A power cut soon after a folder is made can leave it with records, and with no topic id.
fn a_log_that_was_set_aside_does_not_return_after_a_clean_stop() -> World {
    let mut stage = Stage::new();
    stage.commit(5);
    stage.kill(C);
    remove(&mut stage, C, "/orders-0/partition.metadata");
    stage.start(C);
    stage.until_isr(&[A, B, C]);
    stage.commit(5);
    stage.stop(C);
    stage.machine(C).cut_power();
    assert_eq!((strays(&mut stage, C), stage.log_end(C)), (1, 10));
    stage.end_with(10)
}

fn a_broker_whose_log_was_removed_while_it_was_stopped_does_not_lead() -> World {
    let mut stage = Stage::with(&Topic::on("orders", &[A, B]), &[]);
    stage.commit(5);
    stage.stop(B);
    stage.stop(A);
    stage.history.borrow_mut().lost_disks = 1;
    remove(&mut stage, A, "/orders-0");
    stage.start(A);
    stage.run_for(3000);
    assert_eq!(stage.placement().leader, None);
    stage.end_with(5)
}

fn a_replica_that_cannot_be_opened_leaves_the_isr() -> World {
    let mut stage =
        Stage::with(&Topic::on("first", &[A]), &[("replica.lag.time.max.ms", "600000")]);
    stage.machine(A).disk.create(Path::new("/orders-0")).expect("a file takes the folder's name");
    stage.create(&Topic::on("orders", &[A, B, C]));
    stage.commit(1);
    assert_eq!(stage.placement().isr, [B, C]);
    remove(&mut stage, A, "/orders-0");
    stage.end_with(1)
}

fn a_log_that_the_metadata_has_forgotten_is_set_aside() -> World {
    let mut stage = Stage::of_three(&Topic::on("first", &[A]), &[]);
    let copies = [B, C].map(|broker| stage.machine(broker).disk.copy(0));
    stage.create(&Topic::on("orders", &[A]));
    stage.commit(5);
    stage.kill(A);
    stage.history.borrow_mut().ledgers.remove(&ORDERS);
    [B, C]
        .into_iter()
        .zip(&copies)
        .for_each(|(broker, copy)| stage.machine(broker).replace_disk(copy));
    remove(&mut stage, A, "/.metadata");
    stage.end_faults();
    stage.until_seen_by(A, "A is back", |view| view.live_brokers.contains(&A));
    assert_eq!(strays(&mut stage, A), 1);
    stage.world
}

fn a_broker_whose_committed_metadata_is_contradicted_stops_and_keeps_its_records() -> World {
    let mut stage = Stage::of_three(&Topic::on("first", &[A]), &[]);
    let copy = stage.machine(C).disk.copy(0);
    stage.stop(B);
    stage.create(&Topic::on("orders", &[A]));
    stage.commit(5);
    stage.kill(A);
    stage.machine(C).replace_disk(&copy);
    [B, C].into_iter().for_each(|broker| stage.start(broker));
    stage.until_seen_by(B, "B and C go on", |view| view.live_brokers == [B, C]);
    stage.machine(A).may_fail = true;
    stage.start(A);
    stage.run_until("A stops", |world| !world.machine(A).is_running());
    assert_eq!((trace::count("contradicts what this broker knows"), stage.log_end(A)), (1, 5));
    stage.world
}
