//! How soon a lost controller is replaced, and that a living one is not. The time is simulated, so
//! these limits hold on any machine.

use super::stage::*;
use super::{Scenario, scenarios};
use crate::network::traffic;
use crate::topics::Topic;
use crate::trace;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_controller_that_is_killed_is_replaced_at_once,
    a_silent_controller_is_replaced_within_a_second,
    a_client_that_asks_at_once_is_not_told_of_a_dead_leader,
    an_idle_controller_keeps_its_place,
    a_voter_that_alone_has_lost_the_controller_deposes_nobody,
    a_voter_that_was_paused_does_not_blame_the_controller,
];

const ELECTED: &str = "is the controller";
const CAMPAIGNS: &str = "starting an election";

fn the_controller_is_replaced(limit_ms: u64, fault: impl FnOnce(&mut Stage)) -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[B, C]), &[]);
    let (before, began_ms) = (trace::count(ELECTED), stage.now_ms);
    fault(&mut stage);
    stage.run_until("another controller is elected", |_| trace::count(ELECTED) > before);
    assert!(
        stage.now_ms - began_ms <= limit_ms,
        "the election took {} ms",
        stage.now_ms - began_ms
    );
    stage.end_with(0)
}

fn a_controller_that_is_killed_is_replaced_at_once() -> World {
    the_controller_is_replaced(150, |stage| stage.kill(A))
}

fn a_silent_controller_is_replaced_within_a_second() -> World {
    the_controller_is_replaced(900, |stage| stage.machine(A).cut_power())
}

fn a_client_that_asks_at_once_is_not_told_of_a_dead_leader() -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[A, B, C]), &[]);
    stage.commit(1);
    stage.kill(A);
    stage.run_for(3);
    let view = stage.until_seen_by(B, "B answers", |_| true);
    let leader = view.of(ORDERS).and_then(|placement| placement.leader);
    assert!(leader.is_some_and(|leader| leader != A), "{leader:?} leads");
    stage.end_with(1)
}

fn an_idle_controller_keeps_its_place() -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[B, C]), &[]);
    stage.run_for(20_000);
    assert_eq!(trace::count(CAMPAIGNS), 0);
    stage.end_with(0)
}

fn a_voter_that_alone_has_lost_the_controller_deposes_nobody() -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[A, B]), &[]);
    let before = trace::count(ELECTED);
    stage.network().block(traffic().from(A).to(C));
    stage.run_for(2500);
    stage.heal();
    stage.run_for(2000);
    assert_eq!((trace::count(ELECTED), trace::count(CAMPAIGNS)), (before, 0));
    stage.end_with(0)
}

fn a_voter_that_was_paused_does_not_blame_the_controller() -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[A, B]), &[]);
    let before = trace::count(ELECTED);
    stage.machine(C).set_paused(true);
    stage.run_for(2500);
    stage.machine(C).set_paused(false);
    stage.run_for(2000);
    assert_eq!(trace::count(ELECTED), before);
    stage.end_with(0)
}
