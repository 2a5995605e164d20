//! Replication sessions and their throttles.

use evenkeel_peer::Channel;

use super::stage::*;
use super::{Scenario, scenarios};
use crate::client::Record;
use crate::network::traffic;
use crate::workloads::operator::Operator;
use crate::workloads::writers::Producer;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_move_keeps_to_its_throttle_and_writes_do_not_wait_for_it,
    a_follower_that_reconnects_asks_for_all_its_partitions_again,
    a_leader_serves_followers_that_knew_of_its_leadership_before_it_did,
    a_follower_gives_up_a_connection_that_has_gone_silent,
];

fn a_move_keeps_to_its_throttle_and_writes_do_not_wait_for_it() -> World {
    const BYTES_PER_SECOND: u64 = 10_000;
    let mut stage = Stage::new();
    stage.ask("50 kB are written", async |client| {
        let mut producer = Producer::new(client, ORDERS).await;
        for number in 0..50 {
            producer.write(&[Record::of(format!("{number:1000}"))]).await;
        }
    });
    let mut operator = Operator::new(stage.client());
    operator.throttle = Some(BYTES_PER_SECOND);
    operator.place(ORDERS, vec![A, B, D]);
    let (began_ms, moving) = (stage.now_ms, stage.spawn(async move { operator.finish().await }));
    stage.run_for(1000);
    stage.commit(10);
    assert!(stage.now_ms - began_ms < 1400, "writes waited for the throttle");
    stage.join("the plan is ready", moving);
    let took_ms = stage.now_ms - began_ms;
    assert!((5000..7000).contains(&took_ms), "the move took {took_ms} ms");
    stage.end_with(60)
}

fn a_follower_that_reconnects_asks_for_all_its_partitions_again() -> World {
    let mut stage = Stage::new();
    stage.commit(1);
    stage.run_for(3000);
    stage.network().reset(traffic().on(Channel::Replication));
    stage.run_for(1500);
    let attempt = stage.attempt(A);
    assert!(attempt.is_finished() && stage.join("A answers", attempt));
    stage.end_with(2)
}

fn a_leader_serves_followers_that_knew_of_its_leadership_before_it_did() -> World {
    let mut stage = Stage::new();
    stage.commit(1);
    stage.network().block(traffic().to(A).on(Channel::Raft));
    stage.create(&crate::topics::Topic::on("other", &[A, B, C]));
    stage.run_for(MOMENT_MS);
    stage.heal();
    let began_ms = stage.now_ms;
    stage.ask("a write is acknowledged", async |client| {
        let mut producer = Producer::new(client, crate::client::TopicPartition("other", 0)).await;
        producer.write(&producer.new_records(1)).await;
    });
    assert!(stage.now_ms - began_ms < 1500, "the write waited for a timeout");
    stage.end_with(1)
}

fn a_follower_gives_up_a_connection_that_has_gone_silent() -> World {
    let mut stage = Stage::new();
    stage.commit(1);
    stage.network().detain(traffic().to(C).on(Channel::Replication));
    stage.commit(1);
    stage.until_isr(&[A, B, C]);
    stage.network().detain(traffic().to(B).on(Channel::Replication));
    stage.run_for(17_000);
    let attempt = stage.attempt(A);
    assert!(attempt.is_finished() && stage.join("A answers", attempt));
    stage.end_with(3)
}
