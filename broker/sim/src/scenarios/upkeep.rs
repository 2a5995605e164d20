//! Retention, compaction and repair, while replicas move.

use super::stage::*;
use super::{Scenario, scenarios};
use crate::client::Record;
use crate::history::{Cleanup, damage_a_batch};
use crate::topics::{TOMBSTONE_MS, Topic};
use crate::trace;
use crate::workloads::Shift;
use crate::workloads::writers::{Producer, write_carelessly};
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_replica_that_was_away_while_tombstones_expired_brings_no_key_back,
    a_tombstone_stays_until_a_replica_that_is_down_has_it,
    a_move_resets_no_clock_of_retention,
    a_damaged_batch_is_found_and_repaired,
];

/// Sets or deletes ten keys.
pub fn write_keys(stage: &mut Stage, prefix: &'static str, deletes: bool) {
    stage.ask("keys are written", async move |client| {
        let mut producer = Producer::new(client, ORDERS).await;
        let keyed = |(number, record): (usize, Record)| Record {
            key: Some(format!("{prefix} {number}")),
            value: record.value.filter(|_| !deletes),
        };
        let records = Vec::from_iter(producer.new_records(10).into_iter().enumerate().map(keyed));
        producer.write(&records).await;
    });
}

fn a_replica_that_was_away_while_tombstones_expired_brings_no_key_back() -> World {
    let mut stage =
        Stage::with(&Topic { cleanup: Cleanup::Compact, ..Topic::on("orders", &[A, B, D]) }, &[]);
    write_keys(&mut stage, "old", false);
    stage.run_for(MOMENT_MS);
    stage.kill(D);
    assert!(stage.reassign(Some(&[A, B, C])));
    stage.until("D is removed", |it| it.replicas == [A, B, C]);
    write_keys(&mut stage, "old", true);
    for _ in 0..3 {
        write_keys(&mut stage, "new", false);
        stage.run_for(3 * TOMBSTONE_MS);
    }
    let log =
        stage.ask("the log is read", async |mut client| client.read_all(A, ORDERS, false).await);
    assert_eq!(log.map(|log| log.records.len()), Some(10), "the tombstones are gone");
    assert!(stage.reassign(Some(&[D, A, B])));
    stage.end_with(50)
}

fn a_tombstone_stays_until_a_replica_that_is_down_has_it() -> World {
    let mut stage =
        Stage::with(&Topic { cleanup: Cleanup::Compact, ..Topic::on("orders", &[A, B, C]) }, &[]);
    write_keys(&mut stage, "old", false);
    stage.run_for(MOMENT_MS);
    stage.isolate(C);
    write_keys(&mut stage, "old", true);
    for _ in 0..3 {
        write_keys(&mut stage, "new", false);
        stage.run_for(3 * TOMBSTONE_MS);
    }
    let log =
        stage.ask("the log is read", async |mut client| client.read_all(A, ORDERS, false).await);
    assert_eq!(log.map(|log| log.records.len()), Some(20), "the tombstones are there");
    stage.end_with(50)
}

fn a_move_resets_no_clock_of_retention() -> World {
    let cleanup = Cleanup::Delete { retention_ms: 4000, segment_ms: 4000 };
    let mut stage = Stage::with(&Topic { cleanup, ..Topic::on("orders", &[A]) }, &[]);
    let shift = Shift::default();
    let writing = stage.spawn(write_carelessly(stage.client(), ORDERS, -1, shift.clone()));
    for leader in [B, C, D, A, B, C] {
        stage.run_for(2000);
        stage.move_to(ORDERS, &[leader]);
        stage.ask("the log's start is read", async move |mut client| {
            let start = client.list_offset(leader, ORDERS, -2, -1).await.expect("it leads");
            client.history.borrow_mut().note_log_start(leader, ORDERS, start);
            client.history.borrow_mut().ledger(ORDERS).check_not_late(start, 1000);
        });
    }
    shift.end();
    stage.join("the writer ends", writing);
    stage.audit();
    stage.world
}

fn a_damaged_batch_is_found_and_repaired() -> World {
    let mut stage =
        Stage::with(&Topic::on("orders", &[A, B, C]), &[("log.scrub.interval.ms", "1000")]);
    stage.commit(100);
    stage.history.borrow_mut().lost_disks = 1;
    assert!(damage_a_batch(&stage.machine(B).disk, ORDERS));
    stage.run_until("it is repaired", |_| trace::count("repaired a damaged segment") == 1);
    stage.end_with(100)
}
