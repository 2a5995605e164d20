//! Ways in which tiered storage loses records, shows two histories, or leaks objects.

use std::time::Duration;

use evenkeel_peer::Channel;
use evenkeel_sim_disk::MemoryDisk;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{FetchRequest, OffsetForLeaderEpochRequest};

use super::stage::*;
use super::tiered_stage::{LAST_UPLOADED, LOCAL_START, START};
use super::upkeep::write_keys;
use super::{Scenario, scenarios};
use crate::client::{batch, topic};
use crate::history::{Cleanup, damage_a_batch};
use crate::network::traffic;
use crate::store::StoreFault;
use crate::topics::{TOMBSTONE_MS, Topic};
use crate::trace;
use crate::workloads::transactions::{Protocol, Transactor};
use crate::workloads::writers::{Producer, delete_below};
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    an_open_transaction_is_not_uploaded_and_stays_hidden_once_it_is_aborted,
    with_the_store_down_records_stay_on_the_disks_and_a_full_one_makes_room_when_it_is_back,
    an_abandoned_history_is_never_served_is_kept_while_it_can_return_and_goes_in_the_end,
    a_leader_that_lost_its_disk_goes_on_from_the_store,
    a_deposed_leaders_upload_is_never_read_and_does_not_leak,
    failed_uploads_and_a_new_leader_cost_retention_bytes_nothing,
    a_start_that_was_moved_into_the_store_survives_restarts_and_a_move,
    a_leader_without_the_catalog_uploads_deletes_and_claims_nothing,
    a_topic_that_is_deleted_while_all_is_down_leaves_no_objects_and_its_namesake_has_its_own,
    a_new_replica_copies_only_the_tail_and_still_knows_producers_and_epochs,
    a_key_that_is_deleted_once_its_topic_is_compacted_does_not_return_from_the_store,
    a_log_with_holes_reads_through_from_the_store,
    turning_uploads_off_and_on_leaves_no_gap,
    an_idle_partition_is_uploaded_then_costs_no_requests_and_expires,
    a_garbled_block_is_never_served_and_is_fetched_again,
    a_move_away_answers_a_fetch_that_waits_for_the_store,
    damage_that_the_other_replicas_have_offloaded_loses_nothing,
];

const KEPT_LOCALLY: &[(&str, &str)] = &[("log.local.retention.ms", "-1")];
/// So that the checker lets the start move, and expects no retention by time.
const DELETABLE: Cleanup = Cleanup::Delete { retention_ms: 0x7fff_ffff_ffff, segment_ms: 1000 };

fn orders() -> Topic {
    Topic::on("orders", &[A, B, C])
}

/// With this many records, all in the store alone.
fn offloaded(topic: &Topic, records: i64) -> Stage {
    let mut stage = Stage::tiered(topic, &[]);
    stage.commit(records as usize);
    stage.until_offloaded(&topic.replicas[0], records);
    stage
}

fn an_open_transaction_is_not_uploaded_and_stays_hidden_once_it_is_aborted() -> World {
    let mut stage = offloaded(&orders(), 5);
    let mut transactor = stage.ask("a transaction is open", async |client| {
        let mut transactor = Transactor::new(client, "shop", Protocol::V2).await;
        transactor.begin();
        transactor.write(ORDERS).await.map(|()| transactor).expect("it is written")
    });
    // Its marker will be several objects later.
    stage.commit(130);
    stage.run_for(1500);
    assert_eq!(stage.offset(A, LAST_UPLOADED), 4);
    stage.ask("it is aborted", async move |_| transactor.end(false).await.expect("it is open"));
    stage.until_offloaded(&[A], 137);
    assert_eq!(stage.values(A).len(), 135);
    stage.end_without_leaks(137)
}

fn with_the_store_down_records_stay_on_the_disks_and_a_full_one_makes_room_when_it_is_back() -> World
{
    let mut stage = Stage::tiered(&orders(), KEPT_LOCALLY);
    stage.break_store(StoreFault::Refuses);
    stage.commit(150);
    for broker in [A, B, C] {
        stage.machine(broker).disk.fill(Some(0));
    }
    stage.run_for(3000);
    let attempt = stage.attempt(A);
    assert!(!stage.join("a write is refused", attempt));
    assert_eq!([A, B, C].map(|broker| stage.offset(broker, LOCAL_START)), [0; 3]);
    let trouble =
        stage.ask("A is asked", async |mut client| client.remote_status(A, "error").await);
    assert!(trouble.is_some_and(|it| it.contains("Refuses")));
    stage.repair_store();
    stage.until_offloaded(&[A], 100);
    stage.end_without_leaks(150)
}

fn an_abandoned_history_is_never_served_is_kept_while_it_can_return_and_goes_in_the_end() -> World {
    let mut stage =
        offloaded(&Topic { is_unclean: true, min_isr: 1, ..Topic::on("orders", &[A, B]) }, 5);
    stage.stop(B);
    stage.commit(20);
    stage.until_offloaded(&[A], 25);
    let (first_history, its_objects) = (stage.values(A), stage.segments());

    // B takes a write before it hears that the store has more.
    stage.kill(A);
    stage.network().block(traffic().from(B).on(Channel::Tiering));
    stage.start(B);
    stage.until_led_by(B);
    stage.commit(3);
    stage.heal();
    stage.until_offloaded(&[B], 8);
    let second_history = stage.values(B);
    assert_eq!((second_history.len(), &second_history[..5]), (8, &first_history[..5]));
    assert!(!first_history.contains(&second_history[5]));
    stage.ask("the loss is accepted", async |client| {
        let lost = client.admin().lost_records().await.expect("all is well");
        client.admin().clear_lost_records(&lost).await.expect("all is well");
    });
    stage.run_for(35_000);
    assert!(its_objects.iter().all(|key| stage.segments().contains(key)));

    stage.kill(B);
    stage.start(A);
    stage.until_led_by(A);
    assert_eq!(stage.values(A), first_history);
    let world = stage.end_without_leaks(25);
    assert_eq!(world.segments(), its_objects);
    world
}

fn a_leader_that_lost_its_disk_goes_on_from_the_store() -> World {
    let mut stage = offloaded(&Topic { is_unclean: true, ..Topic::on("orders", &[A]) }, 20);
    let before = stage.values(A);
    stage.machine(A).replace_disk(&MemoryDisk::new());
    stage.network().block(traffic().from(A).on(Channel::Tiering));
    stage.start(A);
    stage.run_for(5000);
    stage.until_led_by(A);
    let attempt = stage.attempt(A);
    stage.run_for(8000);
    assert!(!attempt.is_finished(), "the write would have taken offset 0");
    stage.heal();
    assert!(stage.join("the write is answered", attempt));
    assert_eq!(stage.values(A)[..20], before);
    stage.end_without_leaks(21)
}

fn a_deposed_leaders_upload_is_never_read_and_does_not_leak() -> World {
    let mut stage = offloaded(&orders(), 5);
    stage.bucket.set_fault(A, StoreFault::Hangs);
    stage.commit(10);
    stage.run_for(1000);
    stage.machine(A).set_paused(true);
    stage.until_led_by(B);
    stage.commit(10);
    stage.until_offloaded(&[B, C], 25);
    // It still believes that it leads, and can still reach the catalog.
    for channel in [Channel::Raft, Channel::Control] {
        stage.network().block(traffic().to(A).on(channel));
    }
    let before = stage.segments().len();
    stage.repair(A);
    stage.run_until("A's upload arrives", |world| world.segments().len() > before);
    stage.run_for(1000);
    stage.end_without_leaks(25)
}

fn failed_uploads_and_a_new_leader_cost_retention_bytes_nothing() -> World {
    let cleanup = Cleanup::Delete { retention_ms: 0, segment_ms: 0x7fff_ffff };
    let mut stage = Stage::tiered(&Topic { cleanup, ..orders() }, KEPT_LOCALLY);
    stage.set_config("retention.ms", "-1");
    // A record takes 72 or 73 bytes.
    stage.set_config("retention.bytes", "4400");
    for round in 1..=6 {
        stage.break_store(StoreFault::LosesAnswers);
        stage.commit(10);
        stage.run_for(2000);
        stage.repair_store();
        stage.until_offset(A, LAST_UPLOADED, move |last| last == 10 * round - 1);
    }
    stage.kill(A);
    stage.until_led_by(B);
    stage.run_for(1500);
    assert_eq!(stage.offset(B, START), 0);
    stage.commit(30);
    let start = stage.until_offset(B, START, |start| start > 0);
    assert!(start <= 30, "it starts at {start}");
    stage.end_without_leaks(90)
}

fn a_start_that_was_moved_into_the_store_survives_restarts_and_a_move() -> World {
    let mut stage = offloaded(&Topic { cleanup: DELETABLE, ..Topic::on("orders", &[A]) }, 20);
    stage.commit(20);
    stage.until_offloaded(&[A], 40);
    for (start, restart) in [(0, true), (27, true), (33, false)] {
        assert!(stage.ask("records are deleted", async move |mut it| {
            delete_below(&mut it, A, ORDERS, start).await
        }));
        if restart {
            stage.machine(A).cut_power();
            stage.start(A);
            assert_eq!(stage.offset(A, START), start);
            assert_eq!(stage.values(A).len() as i64, 40 - start);
        }
    }
    stage.move_to(ORDERS, &[D]);
    assert_eq!((stage.offset(D, START), stage.values(D).len()), (33, 7));
    stage.end_without_leaks(40)
}

fn a_leader_without_the_catalog_uploads_deletes_and_claims_nothing() -> World {
    let mut stage = offloaded(&orders(), 20);
    let objects = stage.segments();
    stage.network().block(traffic().from(B).on(Channel::Tiering));
    stage.kill(A);
    stage.until_led_by(B);
    stage.commit(100);
    stage.run_for(3000);
    assert_eq!((stage.segments(), stage.offset(B, LOCAL_START)), (objects, 20));
    assert_eq!(stage.try_offset(B, START), None);
    let read = stage.ask("B is read", async |mut client| client.fetch(B, ORDERS, 0, false).await);
    assert!(
        read.is_some_and(|read| read.records.is_empty()),
        "a consumer waits, and skips nothing"
    );
    stage.end_without_leaks(120)
}

fn a_topic_that_is_deleted_while_all_is_down_leaves_no_objects_and_its_namesake_has_its_own()
-> World {
    let mut stage = offloaded(&Topic::on("orders", &[A]), 20);
    let old_objects = stage.segments();
    stage.kill(A);
    stage.break_store(StoreFault::Refuses);
    stage.ask("the topic is deleted", async |mut client| client.delete_topic("orders").await);
    stage.create(&Topic::on("orders", &[B]));
    stage.commit(3);
    stage.run_for(2000);
    stage.repair_store();
    stage.until_offloaded(&[B], 3);
    stage.run_until("the old objects are gone", |world| {
        !world.bucket.keys().iter().any(|key| old_objects.contains(key))
    });
    assert_eq!(stage.values(B).len(), 3);
    stage.end_without_leaks(3)
}

fn a_new_replica_copies_only_the_tail_and_still_knows_producers_and_epochs() -> World {
    let config = [KEPT_LOCALLY[0], ("remote.upload.interval.ms", "3600000")];
    let mut stage = Stage::tiered(&Topic::on("orders", &[A, B]), &config);
    stage.commit(30);
    stage.move_to(ORDERS, &[B, A]);
    let epoch = stage.placement().leader_epoch;
    let (id, records) = stage.ask("a batch is written", async |client| {
        let mut producer = Producer::new(client, ORDERS).await;
        let records = producer.new_records(2);
        producer.write(&records).await;
        (producer.id, records)
    });
    stage.commit(100);
    stage.move_to(ORDERS, &[C, D]);
    assert_eq!([C, D].map(|broker| stage.offset(broker, LOCAL_START)), [132; 2]);

    let (retry, epoch_end) = stage.ask("the new leader is asked", async move |mut client| {
        let retry = client
            .produce((C, 11), ORDERS, &batch(&records, Some((id, 0, 0)), false), -1, None)
            .await;
        let asked = OffsetForLeaderPartition::default().with_leader_epoch(epoch - 1);
        let asked = OffsetForLeaderTopic::default()
            .with_topic(topic("orders"))
            .with_partitions(vec![asked]);
        let response = client
            .send(C, 4, &OffsetForLeaderEpochRequest::default().with_topics(vec![asked]))
            .await;
        (retry, response.map(|it| it.topics[0].partitions[0].end_offset))
    });
    assert_eq!((retry, epoch_end), (Some(Ok(30)), Some(30)));
    stage.end_with(132)
}

fn a_key_that_is_deleted_once_its_topic_is_compacted_does_not_return_from_the_store() -> World {
    let mut stage = Stage::tiered(&Topic { cleanup: Cleanup::Compact, ..orders() }, &[]);
    stage.set_config("cleanup.policy", "delete");
    write_keys(&mut stage, "old", false);
    stage.until_offloaded(&[A, B, C], 10);
    stage.set_config("cleanup.policy", "compact");
    write_keys(&mut stage, "old", true);
    for _ in 0..4 {
        write_keys(&mut stage, "new", false);
        stage.run_for(3 * TOMBSTONE_MS);
    }
    assert_eq!(
        stage.values(A).len(),
        30,
        "the old values, their tombstones, and the last new ones"
    );
    let mut world = stage.end_without_leaks(60);
    world.restore_from(world.bucket.copy(), |_| ()).expect("there is a backup");
    world
}

fn a_log_with_holes_reads_through_from_the_store() -> World {
    let mut stage = Stage::tiered(&Topic { cleanup: Cleanup::Compact, ..orders() }, &[]);
    for round in 0..40 {
        write_keys(
            &mut stage,
            if round % 8 == 0 { ["a", "b", "c", "d", "e"][round / 8] } else { "f" },
            false,
        );
    }
    stage.run_for(3000);
    let compacted = stage.values(A);
    assert_eq!((compacted.len(), stage.segments().len()), (60, 0));
    stage.set_config("cleanup.policy", "delete");
    stage.until_offloaded(&[A], 400);
    assert_eq!(stage.values(A), compacted);
    for offset in (0..400).step_by(7) {
        let read = stage.ask("it is read", async move |mut client| {
            client.read_from(A, ORDERS, offset, false).await
        });
        assert!(read.is_some(), "a consumer is stuck after offset {offset}");
    }
    stage.world
}

fn turning_uploads_off_and_on_leaves_no_gap() -> World {
    let mut stage = offloaded(&orders(), 10);
    stage.set_config("remote.storage.enable", "false");
    stage.commit(100);
    stage.move_to(ORDERS, &[D, B, C]);
    stage.run_for(2000);
    assert_eq!([LAST_UPLOADED, LOCAL_START].map(|query| stage.offset(D, query)), [9, 10]);
    assert_eq!(stage.values(D).len(), 110);
    stage.set_config("remote.storage.enable", "true");
    stage.until_offloaded(&[D], 110);
    stage.end_without_leaks(110)
}

fn an_idle_partition_is_uploaded_then_costs_no_requests_and_expires() -> World {
    let cleanup = Cleanup::Delete { retention_ms: 20_000, segment_ms: 100_000 };
    let mut stage = Stage::tiered(&Topic { cleanup, ..orders() }, KEPT_LOCALLY);
    stage.commit(1);
    stage.run_for(550);
    assert_eq!(stage.offset(A, LAST_UPLOADED), 0, "it waits no longer than the interval");
    stage.run_for(2000);
    let requests = stage.bucket.requests();
    stage.run_for(15_000);
    assert_eq!(stage.bucket.requests(), requests);
    stage.until_offset(A, START, |start| start == 1);
    stage.run_for(2000);
    assert_eq!(stage.segments(), [""; 0]);
    stage.end_without_leaks(1)
}

fn a_garbled_block_is_never_served_and_is_fetched_again() -> World {
    let mut stage = offloaded(&orders(), 20);
    stage.bucket.set_fault(A, StoreFault::Garbles);
    for _ in 0..10 {
        let read =
            stage.ask("A is read", async |mut client| client.fetch(A, ORDERS, 0, false).await);
        assert!(read.is_none());
        stage.run_for(600);
    }
    let trouble =
        stage.ask("A is asked", async |mut client| client.remote_status(A, "error").await);
    assert!(trouble.is_some_and(|it| it.contains("checksum")));
    stage.end_without_leaks(20)
}

fn a_move_away_answers_a_fetch_that_waits_for_the_store() -> World {
    let mut stage = offloaded(&orders(), 20);
    stage.bucket.set_fault(A, StoreFault::Hangs);
    let mut client = stage.client();
    client.timeout = Duration::from_secs(60);
    let fetch = stage.spawn(async move {
        let wanted = FetchPartition::default().with_partition_max_bytes(1 << 20);
        let wanted =
            FetchTopic::default().with_topic(topic("orders")).with_partitions(vec![wanted]);
        let request = FetchRequest::default()
            .with_max_wait_ms(50_000)
            .with_min_bytes(1)
            .with_topics(vec![wanted]);
        client.send(A, 12, &request).await.map(|it| it.responses[0].partitions[0].error_code)
    });
    stage.commit(5);
    assert!(!fetch.is_finished());
    stage.move_to(ORDERS, &[B, C, D]);
    assert!(fetch.is_finished());
    assert_eq!(
        stage.join("it is answered", fetch),
        Some(ResponseError::NotLeaderOrFollower.code())
    );
    stage.end_without_leaks(25)
}

fn damage_that_the_other_replicas_have_offloaded_loses_nothing() -> World {
    let config = [KEPT_LOCALLY[0], ("log.scrub.interval.ms", "1000")];
    let mut stage = Stage::tiered(&Topic::on("orders", &[A]), &config);
    stage.commit(100);
    stage.move_to(ORDERS, &[A, B, C]);
    assert_eq!([A, B].map(|broker| stage.offset(broker, LOCAL_START)), [0, 100]);
    assert!(damage_a_batch(&stage.machine(A).disk, ORDERS));
    stage.until_offloaded(&[A], 1);
    assert_eq!(trace::count("consumers will skip"), 0);
    stage.end_without_leaks(100)
}
