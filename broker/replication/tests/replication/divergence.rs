use evenkeel_replication::Acks;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::group::Group;

#[test]
fn a_follower_cuts_off_what_diverges_and_catches_up() {
    let mut group = Group::new();
    group.write(5, "shared");
    group.catch_up(1);
    group.write(5, "only on 0");
    group.elect(1);
    group.write(5, "only on 1");
    group.catch_up(0);
    assert_eq!(group.bytes(0), group.bytes(1));
}

#[test]
fn a_follower_keeps_records_above_its_high_watermark_that_the_leader_shares() {
    let mut group = Group::new();
    group.write(5, "v");
    group.pull(1, usize::MAX);
    group.pull(2, usize::MAX);
    group.elect(2);
    group.pull(1, 0);
    assert_eq!((group.at(1).high_watermark(), group.at(1).log().end_offset()), (0, 5));
}

#[test]
fn a_diverged_log_does_not_count_toward_the_high_watermark() {
    let mut group = Group::new();
    group.write(3, "old");
    group.elect(1);
    group.write(3, "new");
    group.catch_up(2);
    group.ask(0, usize::MAX);
    assert_eq!(group.leader().high_watermark(), 0);
}

#[test]
fn an_answer_from_an_earlier_epoch_is_dropped() {
    let mut group = Group::new();
    group.write(3, "old");
    let late = group.ask(2, usize::MAX);
    group.elect(1);
    group.deliver(2, &late);
    assert_eq!(group.at(2).log().end_offset(), 0);
}

#[test]
fn a_follower_behind_the_leaders_start_begins_again_there() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    group.write(10, "v");
    group.copy_to(2, 2);
    group.catch_up(1);
    group.leader().with_log(|log| log.advance_start(7));
    group.catch_up(2);
    assert_eq!(group.at(2).log().start_offset(), 7);
    assert_eq!(group.bytes(2), group.bytes(0));
}

/// Brokers 0 and 2 have committed five records, of which broker 1 has two.
fn committed_without_broker_1() -> Group {
    let mut group = Group::new();
    group.write(2, "shared");
    group.catch_up(1);
    group.change(|p| p.isr = vec![0, 2]);
    group.write(3, "committed");
    group.catch_up(2);
    group.write(1, "never committed");
    group
}

#[test]
fn a_follower_reports_the_committed_records_that_it_cuts_off_and_no_others() {
    for (leader, lost) in [(1, Some(2..5)), (2, None)] {
        let mut group = committed_without_broker_1();
        group.elect(leader);
        group.pull(0, 0);
        assert_eq!(group.bytes(0), group.bytes(leader));
        assert_eq!(group.at(0).take_lost(), lost);
        assert_eq!(group.at(0).take_lost(), None);
    }
}

#[test]
fn records_that_were_deleted_anyway_are_not_reported_as_lost() {
    let mut group = committed_without_broker_1();
    group.leader().with_log(|log| log.advance_start(4));
    group.elect(1);
    group.pull(0, 0);
    assert_eq!(group.at(0).take_lost(), Some(4..5));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Any replica may be elected at any time here, as by unclean elections.
    #[test]
    fn logs_converge_after_any_history(steps in prop::collection::vec((0..4, 0..3), 0..40)) {
        let mut group = Group::new();
        for (step, (action, id)) in steps.into_iter().enumerate() {
            match action {
                0 => group.elect(id),
                1 if group.placement.leader != Some(id) => group.pull(id, 1),
                _ => prop_assert!(group.try_write(&step.to_string(), Acks::Leader).is_ok()),
            }
        }
        let leader = group.placement.leader.unwrap();
        for id in (0..3).filter(|&id| id != leader) {
            group.catch_up(id);
            prop_assert_eq!(group.bytes(id), group.bytes(leader));
        }
    }
}
