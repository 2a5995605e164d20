//! What is committed, and where a follower cuts its log.

use evenkeel_peer::Channel;
use evenkeel_protocol::client::{ClientConfig, Connection};
use evenkeel_protocol::{decode_response, encode_request};
use kafka_protocol::messages::ProduceRequest;

use super::stage::*;
use super::{Scenario, scenarios};
use crate::client::{Record, batch, produce_request, rest};
use crate::history::log_end;
use crate::network::{CLIENT_PORT, CLIENTS, address, traffic};
use crate::topics::Topic;
use crate::workloads::readers::check_end;
use crate::workloads::writers::Producer;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_restarted_follower_keeps_what_lies_above_its_high_watermark,
    a_follower_cuts_only_where_the_logs_part,
    a_follower_cuts_an_epoch_that_its_leader_never_saw,
    a_leader_that_has_written_nothing_still_gives_a_point_to_cut_at,
    a_leader_that_is_cut_off_acknowledges_nothing,
    a_write_is_not_acknowledged_with_one_copy,
    a_leader_waits_for_a_member_that_it_may_have_added,
    reaching_a_new_leaders_high_watermark_is_not_enough_to_join,
    a_late_request_cannot_add_a_broker_that_has_since_been_wiped,
    a_new_leader_shows_no_end_offset_that_could_go_back,
    a_deposed_leader_does_not_acknowledge_a_write_whose_offset_another_took,
    a_batch_that_was_cut_off_is_no_duplicate_when_it_comes_again,
];

fn a_restarted_follower_keeps_what_lies_above_its_high_watermark() -> World {
    let mut stage = Stage::new();
    stage.commit_unannounced(1, &[B, C]);
    stage.kill(C);
    stage.until_isr(&[A, B]);
    stage.stop(B);
    stage.until_isr(&[A]);
    stage.kill(A);
    stage.start(B);
    stage.until_led_by(B);
    assert_eq!(stage.log_end(B), 1);
    stage.end_with(1)
}

fn a_follower_cuts_only_where_the_logs_part() -> World {
    let mut stage = Stage::new();
    stage.kill(C);
    stage.commit(5);
    stage.starve(&[B]);
    stage.scribble(A, 3);
    stage.kill(A);
    stage.until_led_by(B);
    stage.scribble(B, 3);
    // It has saved no high watermark yet.
    stage.start(A);
    stage.run_until("A cuts its log", |world| log_end(&world.machine(A).disk, ORDERS) < Some(8));
    assert_eq!(stage.log_end(A), 5);
    stage.end_with(8)
}

fn a_follower_cuts_an_epoch_that_its_leader_never_saw() -> World {
    let mut stage = Stage::new();
    stage.commit(10);
    stage.kill(C);
    stage.until_isr(&[A, B]);
    stage.starve(&[A, B]);
    stage.scribble(A, 10);
    stage.machine(A).set_paused(true);
    stage.until_led_by(B);
    stage.scribble(B, 5);
    stage.machine(B).set_paused(true);
    stage.machine(A).set_paused(false);
    stage.until_led_by(A);
    assert_eq!((stage.log_end(A), stage.log_end(B)), (20, 15));
    stage.end_with(20)
}

fn a_leader_that_has_written_nothing_still_gives_a_point_to_cut_at() -> World {
    let mut stage = Stage::new();
    stage.commit(3);
    stage.starve(&[A, B, C]);
    stage.kill(A);
    stage.until_led_by(B);
    stage.scribble(B, 2);
    stage.kill(B);
    stage.until_led_by(C);
    stage.end_with(3)
}

fn a_leader_that_is_cut_off_acknowledges_nothing() -> World {
    let mut stage = Stage::with(&Topic { min_isr: 1, ..Topic::on("orders", &[A, B, C]) }, &[]);
    stage.isolate(A);
    let attempt = stage.attempt(A);
    stage.run_for(12_000);
    assert_eq!((stage.placement().leader, stage.log_end(A)), (Some(B), 1));
    stage.heal();
    assert!(!stage.join("A answers", attempt));
    stage.end_with(0)
}

fn a_write_is_not_acknowledged_with_one_copy() -> World {
    let mut stage = Stage::new();
    stage.starve(&[B, C]);
    let attempt = stage.attempt(A);
    stage.until_isr(&[A]);
    assert!(!stage.join("A answers", attempt));
    stage.end_with(1)
}

fn a_leader_waits_for_a_member_that_it_may_have_added() -> World {
    let mut stage = Stage::new();
    stage.kill(C);
    stage.until_isr(&[A, B]);
    stage.starve(&[C]);
    stage.start(C);
    stage.until_seen_by(A, "C is back", |view| view.live_brokers.contains(&C));
    stage.heal();
    stage.network().block(traffic().to(A).on(Channel::Raft));
    stage.until_isr(&[A, B, C]);
    stage.starve(&[C]);
    let attempt = stage.attempt(A);
    // Longer than a leader waits for a follower that is only about to join.
    stage.run_for(2500);
    assert_eq!((stage.log_end(B), stage.log_end(C), attempt.is_finished()), (1, 0, false));
    stage.end_with(1)
}

fn reaching_a_new_leaders_high_watermark_is_not_enough_to_join() -> World {
    let mut stage = Stage::new();
    stage.commit(5);
    stage.run_for(MOMENT_MS);
    stage.isolate(C);
    stage.until_isr(&[A, B]);
    stage.commit_unannounced(5, &[B]);
    stage.kill(A);
    stage.until_led_by(B);
    stage.heal();
    stage.starve(&[C]);
    stage.until_seen_by(B, "C is back", |view| view.live_brokers.contains(&C));
    stage.run_for(MOMENT_MS);
    // It copies the rest, but holds only the first five until it has synced.
    stage.machine(C).set_sync_ms(None);
    stage.heal();
    stage.run_until("C copies", |world| log_end(&world.machine(C).disk, ORDERS) == Some(10));
    stage.run_for(MOMENT_MS);
    assert_eq!(stage.placement().isr, [B]);
    stage.end_with(10)
}

fn a_late_request_cannot_add_a_broker_that_has_since_been_wiped() -> World {
    let patient = [("broker.session.timeout.ms", "30000")];
    let mut stage = Stage::with(&Topic::on("orders", &[A, B, C]), &patient);
    stage.commit(3);
    stage.kill(B);
    stage.until_isr(&[A, C]);
    stage.starve(&[B]);
    stage.start(B);
    stage.until_seen_by(A, "B is back", |view| view.live_brokers.contains(&B));
    stage.heal();
    stage.network().block(traffic().from(A).on(Channel::Control).requests());
    stage.run_for(1000);
    stage.history.borrow_mut().lost_disks = 1;
    stage.machine(B).replace_disk(&Default::default());
    stage.until_seen_by(CONTROLLER, "B is gone", |view| !view.live_brokers.contains(&B));
    stage.starve(&[B]);
    stage.start(B);
    stage.until_seen_by(CONTROLLER, "B is back", |view| view.live_brokers.contains(&B));
    stage.heal();
    stage.starve(&[B]);
    stage.run_for(1500);
    assert_eq!(stage.placement().isr, [A, C]);
    stage.end_with(3)
}

fn a_new_leader_shows_no_end_offset_that_could_go_back() -> World {
    let mut stage = Stage::new();
    stage.commit_unannounced(10, &[B, C]);
    stage.ask("A shows the end", async |mut client| check_end(&mut client, ORDERS).await);
    stage.kill(A);
    stage.until_led_by(B);
    stage.ask("B is asked for the end", async |mut client| check_end(&mut client, ORDERS).await);
    stage.end_with(10)
}

/// A client that is slow to read its answers has the last of them decided late.
fn a_deposed_leader_does_not_acknowledge_a_write_whose_offset_another_took() -> World {
    let mut stage = Stage::new();
    stage.network().window_bytes = 1;
    stage.isolate(A);
    let client = stage.client();
    let writing = stage.spawn(async move {
        let (to, config) = (address(A, CLIENT_PORT).to_string(), ClientConfig::default());
        let mut connection = Connection::connect_raw(&to, &config).await.ok()?;
        let frames = [1, 1, -1].map(|acks| {
            let records = [Record::of(client.history.borrow_mut().new_value())];
            let request = produce_request(ORDERS, &batch(&records, None, false), acks, None);
            encode_request(0, "", 11, &request).unwrap_or_default()
        });
        for frames in [frames[0].to_vec(), frames[1..].concat()] {
            rest(MOMENT_MS..MOMENT_MS + 1).await;
            connection.send_raw(&frames).await.ok()?;
        }
        let mut code = None;
        for _ in frames {
            let (_, response) =
                decode_response::<ProduceRequest>(connection.receive_raw().await.ok()?, 11).ok()?;
            code = Some(response.responses[0].partition_responses[0].error_code);
        }
        code
    });
    stage.run_for(MOMENT_MS / 2);
    stage.network().detain(traffic().from(A).to(CLIENTS));
    stage.until_led_by(B);
    assert_eq!(stage.log_end(A), 3);
    stage.commit(4);
    stage.network().unblock();
    stage.until_isr(&[A, B, C]);
    stage.heal();
    assert!(stage.join("A answers", writing).is_some_and(|code| code != 0));
    stage.end_with(4)
}

fn a_batch_that_was_cut_off_is_no_duplicate_when_it_comes_again() -> World {
    let mut stage = Stage::new();
    let mut producer =
        stage.ask("a producer has its id", async |client| Producer::new(client, ORDERS).await);
    let records = producer.new_records(1);
    stage.isolate(A);
    let (mut producer, records) = stage.ask("the write times out", async move |_| {
        assert!(!producer.try_write(Some(A), &records).await);
        (producer, records)
    });
    assert_eq!(stage.log_end(A), 1);
    stage.until_led_by(B);
    stage.heal();
    stage.move_to(ORDERS, &[A, B, C]);
    assert_eq!(stage.log_end(A), 0);
    stage.ask("the retry is acknowledged", async move |_| producer.write(&records).await);
    stage.end_with(1)
}
