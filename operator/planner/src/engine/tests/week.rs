//! A week of changing load under a plan that keeps the cluster balanced.

use std::f64::consts::TAU;

use super::*;

const DAY: u64 = 24 * 60;
const RECORD_BYTES: u64 = 1000;

/// Runs for seven days, and returns how many replicas were copied on each. `load` is a partition's
/// write rate in a minute of the week, in multiples of the usual. Partition N starts on broker N % 4.
fn copies_by_day(load: impl Fn(i32, u64) -> f64) -> (Vec<usize>, World) {
    let mut world = World::new(4);
    world.kafka.add("orders", striped(32, 1, 4), 10 * MIB);
    world.edit("p").balance = balance_all(&[]);
    world.run_until_ready();
    let (mut rates, mut ends, mut copies) = (WriteRates::default(), [1 << 20; 32], Vec::new());
    let held = (10 * MIB / RECORD_BYTES) as i64;
    for minute in 0..7 * DAY {
        for (partition, end) in (0..).zip(&mut ends) {
            *end += (6000.0 * load(partition, minute)) as i64;
        }
        let next_minute = world.now + Duration::from_secs(60);
        let offsets = (0..).zip(ends).map(|(partition, end)| (key(partition), end - held..end));
        rates.sample(&world.kafka.snapshot, offsets, world.now);
        rates.fill(&mut world.kafka.snapshot);
        if minute % 5 == 0 {
            world.pass();
        }
        while world.reports[0].state != State::Ready && world.now < next_minute {
            world.pass();
        }
        world.sleep(next_minute.saturating_duration_since(world.now));
        if minute % DAY == DAY - 1 {
            copies.push(std::mem::take(&mut world.kafka.replicas_added));
        }
    }
    (copies, world)
}

#[test]
fn a_daily_swing_is_followed_once_and_never_again() {
    // Each partition has its busy hour, as if its users lived in a time zone of their own.
    let (copies, _) = copies_by_day(|partition, minute| {
        let phase = f64::from(partition % 4) / 4.0 + f64::from(partition) / 100.0;
        1.0 + 0.8 * (TAU * (minute as f64 / DAY as f64 + phase)).sin()
    });
    assert!(copies[0] <= 16 && copies[1..] == [0; 6], "{copies:?}");
}

#[test]
fn bursts_of_a_minute_copy_nothing() {
    let (copies, _) = copies_by_day(|partition, minute| {
        let bursts = minute % 180 == 90 && partition % 4 == (minute / 180 % 4) as i32;
        if bursts { 20.0 } else { 1.0 }
    });
    assert_eq!(copies, [0; 7]);
}

#[test]
fn a_change_that_lasts_is_followed_at_once_and_the_next_after_a_day() {
    let (copies, world) = copies_by_day(|partition, minute| match minute / DAY {
        1..4 if partition % 4 == 0 => 3.0,
        4.. if partition < 8 => 3.0,
        _ => 1.0,
    });
    let has_copied = Vec::from_iter(copies.iter().map(|&count| count > 0));
    assert_eq!(has_copied, [false, true, false, false, false, true, false], "{copies:?}");
    assert!(balance::assess(&world.kafka.snapshot, 10, &LeaderPolicy::default()).is_balanced());
}
