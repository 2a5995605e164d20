//! Who may lead, and when a move may drop a replica.

use super::stage::*;
use super::{Scenario, scenarios};
use crate::network::HostId;
use crate::topics::Topic;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    the_longest_log_leads,
    of_two_equal_logs_the_first_replica_leads,
    the_last_replica_standing_does_not_lead_again_after_losing_power,
    a_clean_stop_vouches_for_nothing_that_happens_after_the_next_start,
    a_planned_stop_loses_nothing_even_at_acks_1,
    a_move_keeps_the_old_replicas_until_the_new_are_in_sync,
    a_cancel_does_not_drop_the_second_copy_of_acknowledged_records,
];

fn the_leader_dies_while(short: &[HostId], winner: HostId) -> World {
    let mut stage = Stage::new();
    stage.commit(5);
    stage.starve(short);
    stage.scribble(A, 5);
    stage.kill(A);
    stage.until_led_by(winner);
    stage.end_with(10)
}

fn the_longest_log_leads() -> World {
    the_leader_dies_while(&[B], C)
}

fn of_two_equal_logs_the_first_replica_leads() -> World {
    the_leader_dies_while(&[], B)
}

fn the_last_replica_standing_does_not_lead_again_after_losing_power() -> World {
    let mut stage =
        Stage::with(&Topic { caching: Some(true), ..Topic::on("orders", &[A, B, C]) }, &[]);
    stage.commit(20);
    stage.machine(C).set_paused(true);
    stage.until_isr(&[A, B]);
    stage.commit(5);
    stage.machine(B).set_paused(true);
    stage.until_isr(&[A]);
    stage.machine(A).cut_power();
    stage.start(A);
    stage.machine(C).set_paused(false);
    stage.run_for(6000);
    assert_eq!(stage.placement().leader, None);
    stage.machine(B).set_paused(false);
    stage.until_led_by(B);
    stage.end_with(25)
}

fn a_clean_stop_vouches_for_nothing_that_happens_after_the_next_start() -> World {
    let mut stage =
        Stage::with(&Topic { caching: Some(true), ..Topic::on("orders", &[A, B]) }, &[]);
    stage.commit(5);
    stage.stop(B);
    stage.start(B);
    stage.until_isr(&[A, B]);
    stage.commit(20);
    stage.machine(B).cut_power();
    stage.machine(A).set_paused(true);
    stage.start(B);
    stage.run_for(6000);
    assert_eq!(stage.placement().leader, None);
    stage.end_with(25)
}

fn a_planned_stop_loses_nothing_even_at_acks_1() -> World {
    let mut stage = Stage::new();
    stage.starve(&[B, C]);
    stage.scribble(A, 10);
    stage.machine(A).stop();
    stage.run_for(2000);
    assert_eq!(stage.placement().leader, Some(A), "its successor still lacks those");
    stage.end_with(10)
}

fn a_move_keeps_the_old_replicas_until_the_new_are_in_sync() -> World {
    let mut stage = Stage::with(&Topic::on("orders", &[A, B]), &[]);
    stage.commit(5);
    stage.starve(&[D]);
    let moving = stage.begin_move(ORDERS, &[C, D]);
    stage.run_for(6000);
    assert_eq!([A, B, C].map(|broker| stage.log_end(broker)), [5; 3]);
    stage.heal();
    stage.join("the plan is ready", moving);
    assert_eq!([A, B].map(|broker| stage.log_end(broker)), [0; 2]);
    assert_eq!(crate::trace::count("set a replica aside"), 0, "their deletion was committed");
    stage.end_with(5)
}

fn a_cancel_does_not_drop_the_second_copy_of_acknowledged_records() -> World {
    let mut stage = Stage::with(&Topic::on("orders", &[A, B]), &[]);
    stage.kill(B);
    stage.starve(&[D]);
    assert!(stage.reassign(Some(&[C, D])));
    stage.until_isr(&[A, C]);
    stage.commit(5);
    stage.reassign(None);
    stage.run_for(MOMENT_MS);
    assert_eq!(stage.log_end(C), 5);
    stage.history.borrow_mut().lost_disks = 1;
    stage.machine(A).replace_disk(&Default::default());
    stage.end_with(5)
}
