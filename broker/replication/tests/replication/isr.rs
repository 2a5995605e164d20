use evenkeel_replication::Acks;

use crate::group::{BROKER_EPOCH, Group, MAX_LAG_MS};

#[test]
fn a_follower_that_lags_too_long_leaves_the_isr_and_returns_when_it_has_caught_up() {
    let mut group = Group::new();
    let pending = group.write(5, "v");
    group.catch_up(1);
    group.wait(MAX_LAG_MS - 1);
    assert_eq!(group.proposed_isr(), None);
    group.wait(1);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1]));
    assert_eq!(group.leader().outcome(&pending), None, "only the controller shrinks the ISR");
    group.change(|p| p.isr = vec![0, 1]);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));

    group.copy_to(2, 4);
    assert_eq!(group.proposed_isr(), None);
    group.catch_up(2);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1, 2]));
}

#[test]
fn a_follower_that_copies_but_never_syncs_leaves_the_isr() {
    let mut group = Group::new();
    group.slow_disks = vec![2];
    let pending = group.write(1, "v");
    group.catch_up(1);
    group.wait(MAX_LAG_MS - 1);
    group.catch_up(2);
    assert_eq!(group.proposed_isr(), None);
    group.wait(1);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1]));
    group.change(|p| p.isr = vec![0, 1]);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

#[test]
fn an_idle_partition_needs_no_polls_and_its_followers_clock_starts_with_the_next_write() {
    let mut group = Group::new();
    group.catch_up(1);
    group.catch_up(2);
    assert_eq!(group.leader().next_poll_ms(), None);
    group.wait(10 * MAX_LAG_MS);
    group.write(1, "v");
    assert_eq!(group.leader().next_poll_ms(), Some(11 * MAX_LAG_MS));
}

#[test]
fn a_follower_that_is_always_one_write_behind_stays_in_sync() {
    let mut group = Group::new();
    group.write(1, "v");
    for _ in 0..100 {
        group.write(1, "v");
        group.pull(1, 1);
        group.pull(2, 1);
        group.wait(1000);
        assert_eq!(group.proposed_isr(), None);
    }
}

#[test]
fn the_high_watermark_waits_for_a_proposed_member_until_the_outcome_is_known() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    group.catch_up(2);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1, 2]));
    let pending = group.write(1, "v");
    group.catch_up(1);
    group.wait(2000);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1, 2]), "it is sent again");
    assert_eq!(group.leader().outcome(&pending), None);
    // A higher epoch with the same ISR: the proposal can no longer land.
    group.change(|_| {});
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

#[test]
fn a_follower_joins_only_with_all_that_an_earlier_leader_may_have_committed() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    group.write(10, "v");
    group.pull(1, usize::MAX);
    group.elect(1);
    group.copy_to(2, 5);
    assert_eq!(group.leader().high_watermark(), 0);
    assert_eq!(group.proposed_isr(), None);
    group.copy_to(2, 10);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1, 2]));
}

#[test]
fn what_a_broker_had_before_it_restarted_earns_it_no_place() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    group.catch_up(2);
    group.register(2, BROKER_EPOCH + 1);
    assert_eq!(group.proposed_isr(), None);
}

#[test]
fn a_follower_joins_although_writes_never_pause() {
    let mut group = Group::new();
    group.change(|p| (p.isr, p.min_isr) = (vec![0], 1));
    for _ in 0..2 {
        group.try_write("v", Acks::Leader).unwrap();
        group.pull(1, usize::MAX);
    }
    group.try_write("v", Acks::Leader).unwrap();
    assert_eq!(group.proposed_isr(), Some(vec![0, 1]));
}

#[test]
fn a_returning_follower_that_falls_silent_delays_writes_only_briefly() {
    let mut group = Group::new();
    group.change(|p| (p.isr, p.min_isr) = (vec![0], 1));
    group.write(1, "v");
    group.ask(1, usize::MAX);
    let pending = group.write(1, "v");
    group.wait(250);
    assert_eq!(group.proposed_isr(), None);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

#[test]
fn an_overtaken_position_is_ignored_but_a_real_loss_leaves_the_isr_at_once() {
    let mut group = Group::new();
    let old = group.at(1).position().unwrap();
    group.write(3, "v");
    group.catch_up(1);
    group.catch_up(2);
    group.acknowledge(1, &old);
    assert_eq!(group.proposed_isr(), None);

    group.at(1).with_log(|log| log.truncate_to(1)).unwrap();
    group.pull(1, 0);
    assert_eq!(group.proposed_isr(), Some(vec![0, 2]));
}
