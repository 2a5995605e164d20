//! Ways in which a backup tears a transaction, brings a key back, or loses its objects.

use evenkeel_peer::Channel;

use super::stage::*;
use super::tiered_stage::START;
use super::upkeep::write_keys;
use super::{Scenario, scenarios};
use crate::client::TopicPartition;
use crate::history::Cleanup;
use crate::network::traffic;
use crate::store::StoreFault;
use crate::topics::{TOMBSTONE_MS, Topic};
use crate::workloads::groups::commit;
use crate::workloads::transactions::{Protocol, Transactor};
use crate::workloads::writers::delete_below;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_transaction_that_was_open_at_the_backup_is_aborted_though_it_committed_later,
    a_transaction_that_lacks_one_marker_holds_the_backup_up,
    no_restored_offset_points_past_the_end,
    a_key_whose_tombstone_expired_between_two_backups_is_not_restored,
    a_value_that_is_replaced_while_its_backup_is_uploaded_is_restored,
    deleted_records_stay_in_the_store_until_a_newer_backup_is_complete,
];

const PAYMENTS: TopicPartition = TopicPartition("payments", 0);

fn newest_manifest(world: &World) -> Option<String> {
    world.bucket.keys().into_iter().rfind(|key| key.contains("/manifests/"))
}

/// With an open transaction of a record on A, one on B, and an offset. D coordinates it.
fn open_transaction() -> (Stage, Transactor) {
    let mut stage = Stage::tiered(&Topic::on("orders", &[A]), &[]);
    stage.create(&Topic::on("payments", &[B]));
    stage.commit(5);
    let mut transactor = stage.ask("a producer has its id", async |client| {
        Transactor::new(client, "shop", Protocol::V2).await
    });
    stage.move_to(TopicPartition("__transaction_state", 0), &[D, C, CONTROLLER]);
    let transactor = stage.ask("a transaction is open", async move |_| {
        transactor.begin();
        transactor.write(ORDERS).await?;
        transactor.write(PAYMENTS).await?;
        transactor.send_offset().await.map(|()| transactor)
    });
    (stage, transactor.expect("nothing is in its way"))
}

fn a_transaction_that_was_open_at_the_backup_is_aborted_though_it_committed_later() -> World {
    let (mut stage, mut transactor) = open_transaction();
    stage.run_for(2000);
    let before = newest_manifest(&stage);
    stage.ask("it commits", async move |_| transactor.end(true).await.expect("it is open"));
    stage.run_until("the backup that waited is complete", |world| newest_manifest(world) > before);
    let bucket = stage.bucket.copy();
    assert_eq!(stage.restore_from(bucket, |_| ()), Some(vec![0]));
    stage.world
}

fn a_transaction_that_lacks_one_marker_holds_the_backup_up() -> World {
    let (mut stage, mut transactor) = open_transaction();
    // The backup that waits for the transaction gives way to one that begins while it is committing.
    stage.run_for(1000);
    stage.network().block(traffic().from(D).to(B).on(Channel::Transactions));
    stage.ask("it commits", async move |_| transactor.end(true).await.expect("it is open"));
    stage.move_to(
        TopicPartition("__remote_segments", 0),
        &[CONTROLLER + 1, CONTROLLER, CONTROLLER + 2],
    );
    stage.run_for(3000);
    let before = newest_manifest(&stage);
    stage.heal();
    stage.run_until("a backup is complete", |world| newest_manifest(world) > before);
    let bucket = stage.bucket.copy();
    assert_eq!(stage.restore_from(bucket, |_| ()), Some(vec![2]));
    stage.world
}

fn no_restored_offset_points_past_the_end() -> World {
    let mut stage = Stage::tiered(&Topic::on("orders", &[A]), &[]);
    stage.commit(2);
    stage.ask("offsets are committed", async |mut client| {
        let mut committed = 0;
        while committed < 5 {
            committed += usize::from(commit(&mut client, "readers", &(<_>::default(), -1)).await);
        }
    });
    stage.wait_for_backup();
    let bucket = stage.bucket.copy();
    stage.restore_from(bucket, |_| ()).expect("there is a backup");
    stage.world
}

fn table() -> Topic {
    Topic { cleanup: Cleanup::Compact, ..Topic::on("orders", &[A]) }
}

fn a_key_whose_tombstone_expired_between_two_backups_is_not_restored() -> World {
    let mut stage = Stage::tiered(&table(), &[]);
    write_keys(&mut stage, "old", false);
    stage.wait_for_backup();
    stage.break_store(StoreFault::Refuses);
    write_keys(&mut stage, "old", true);
    for _ in 0..10 {
        write_keys(&mut stage, "new", false);
        stage.run_for(3 * TOMBSTONE_MS);
    }
    assert_eq!(stage.values(A).len(), 10, "the tombstones are gone");
    stage.repair_store();
    stage.wait_for_backup();
    let bucket = stage.bucket.copy();
    stage.restore_from(bucket, |_| ()).expect("there is a backup");
    stage.world
}

fn a_value_that_is_replaced_while_its_backup_is_uploaded_is_restored() -> World {
    let mut stage = Stage::tiered(&table(), &[]);
    stage.wait_for_backup();
    stage.bucket.set_fault(A, StoreFault::Hangs);
    write_keys(&mut stage, "key", false);
    stage.run_for(1000);
    for _ in 0..3 {
        write_keys(&mut stage, "key", false);
        stage.run_for(1000);
    }
    assert_eq!(stage.values(A).len(), 40, "compaction waits");
    let before = newest_manifest(&stage);
    stage.repair_store();
    stage.run_until("the backup is complete", |world| newest_manifest(world) > before);
    let bucket = stage.bucket.copy();
    stage.restore_from(bucket, |_| ()).expect("there is a backup");
    stage.world
}

fn deleted_records_stay_in_the_store_until_a_newer_backup_is_complete() -> World {
    let cleanup = Cleanup::Delete { retention_ms: 1_000_000, segment_ms: 1000 };
    let mut stage = Stage::tiered(&Topic { cleanup, ..Topic::on("orders", &[A]) }, &[]);
    stage.commit(10);
    stage.wait_for_backup();
    let objects = stage.segments();
    stage.create(&Topic::on("payments", &[B]));
    stage.kill(B);
    stage.run_for(MOMENT_MS);
    assert!(
        stage.ask("records are deleted", async |mut it| delete_below(&mut it, A, ORDERS, 10).await)
    );
    stage.run_for(35_000);
    assert_eq!((stage.segments(), stage.offset(A, START)), (objects, 10));
    let reason = stage.ask("the coordinator is asked", async |mut it| {
        it.remote_status(CONTROLLER, "backup.error").await
    });
    assert_eq!(reason.as_deref(), Some("payments-0 has no leader"));
    let world = stage.end_without_leaks(10);
    assert_eq!(world.segments(), [""; 0]);
    world
}
