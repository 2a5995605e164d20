//! Power cuts, and disks that fill, fail or hang.

use super::stage::*;
use super::{Scenario, scenarios};
use crate::machine::Machine;
use crate::network::HostId;
use crate::topics::Topic;
use crate::workloads::groups;
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    every_broker_can_lose_power_at_once,
    with_write_caching_a_groups_offsets_survive_every_power_cut,
    with_write_caching_a_move_waits_until_the_copy_is_synced,
    writes_go_on_when_the_leaders_disk_is_full,
    writes_go_on_when_the_leaders_disk_fails,
    writes_go_on_when_the_leaders_disk_hangs,
    writes_go_on_when_a_followers_disk_hangs,
    a_stall_that_all_disks_share_deposes_nobody,
];

/// A is the controller, and leads unless it follows B.
fn writes_go_on(replicas: [HostId; 3], fault: impl FnOnce(&mut Machine)) -> World {
    let config = [("replica.lag.time.max.ms", "30000")];
    let mut stage = Stage::of_three(&Topic::on("orders", &replicas), &config);
    stage.commit(5);
    fault(stage.machine(A));
    let began_ms = stage.now_ms;
    stage.commit(5);
    // The other two voters can commit a change that the controller can't store, so this may come second.
    let resignations = || crate::trace::count("no longer acting as the controller");
    stage.run_until("the controller steps down", |_| resignations() > 0);
    assert!(stage.now_ms - began_ms < 10_000, "that took {} ms", stage.now_ms - began_ms);
    assert_eq!(resignations(), 1);
    stage.end_with(10)
}

fn every_broker_can_lose_power_at_once() -> World {
    let mut stage = Stage::new();
    stage.commit(20);
    stage.machine(C).set_sync_ms(None);
    let attempt = stage.attempt(A);
    assert_eq!((stage.log_end(C), attempt.is_finished()), (21, false));
    stage.brokers().for_each(|broker| stage.machine(broker).cut_power());
    stage.end_with(21)
}

fn with_write_caching_a_groups_offsets_survive_every_power_cut() -> World {
    let mut stage = Stage::of_three(&Topic::on("orders", &[A, B, C]), &[("write.caching", "true")]);
    for _ in 0..4 {
        stage.ask("offsets are committed", async |mut client| {
            for _ in 0..10 {
                while !groups::commit(&mut client, "tool", &("".into(), -1)).await {
                    client.forget();
                }
            }
        });
        stage.brokers().for_each(|broker| stage.machine(broker).cut_power());
        stage.end_faults();
        stage.audit();
    }
    stage.world
}

fn with_write_caching_a_move_waits_until_the_copy_is_synced() -> World {
    let mut stage = Stage::with(&Topic { caching: Some(true), ..Topic::on("orders", &[A]) }, &[]);
    stage.commit(20);
    stage.starve(&[B]);
    let moving = stage.begin_move(ORDERS, &[B]);
    stage.until_seen_by(B, "B knows of the move", |view| {
        view.of(ORDERS).is_some_and(|it| it.replicas.len() == 2)
    });
    stage.run_for(MOMENT_MS);
    stage.machine(B).set_sync_ms(None);
    stage.heal();
    stage.run_for(900);
    assert_eq!((stage.placement().isr, stage.log_end(B)), (vec![A], 20));
    stage.machine(B).repair();
    stage.join("the plan is ready", moving);
    stage.machine(B).cut_power();
    stage.end_with(20)
}

fn writes_go_on_when_the_leaders_disk_is_full() -> World {
    writes_go_on([A, B, C], |machine| machine.disk.fill(Some(0)))
}

fn writes_go_on_when_the_leaders_disk_fails() -> World {
    writes_go_on([A, B, C], |machine| machine.disk.fail_device_from(0))
}

fn writes_go_on_when_the_leaders_disk_hangs() -> World {
    writes_go_on([A, B, C], |machine| machine.set_sync_ms(None))
}

fn writes_go_on_when_a_followers_disk_hangs() -> World {
    writes_go_on([B, C, A], |machine| machine.set_sync_ms(None))
}

fn a_stall_that_all_disks_share_deposes_nobody() -> World {
    let mut stage =
        Stage::of_three(&Topic::on("orders", &[B, C, A]), &[("replica.lag.time.max.ms", "30000")]);
    let before = stage.placement();
    stage.brokers().for_each(|broker| stage.machine(broker).set_sync_ms(None));
    stage.run_for(8000);
    stage.end_faults();
    stage.commit(1);
    stage.run_for(3000);
    assert_eq!(stage.placement(), before);
    stage.end_with(1)
}
