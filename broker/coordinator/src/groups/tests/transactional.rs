use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use proptest::prelude::*;

use super::*;
use crate::Producer;

fn at(offset: i64) -> OffsetCommitRequest {
    let mut request = committing("orders");
    request.topics[0].partitions[0].committed_offset = offset;
    request
}

fn commit_in(rig: &mut Rig, id: i64, request: &OffsetCommitRequest) -> i16 {
    let producer = Producer { id, epoch: 0 };
    let response = rig.call(|groups, cx| groups.commit_in_transaction(cx, producer, request));
    response.topics[0].partitions[0].error_code
}

/// The offset and the error code.
fn fetch(rig: &mut Rig, require_stable: bool) -> (i64, i16) {
    let wanted = OffsetFetchRequestTopics::default()
        .with_name(TopicName(text("orders")))
        .with_partition_indexes(vec![0]);
    let request = OffsetFetchRequestGroup::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_topics(Some(vec![wanted]));
    let topics = rig.call(|groups, cx| groups.fetch(cx, &request, require_stable)).unwrap();
    (topics[0].partitions[0].committed_offset, topics[0].partitions[0].error_code)
}

#[test]
fn an_offset_counts_only_once_its_transaction_commits() {
    let mut rig = Rig::new();
    commit_in(&mut rig, 1, &at(5));
    assert_eq!((fetch(&mut rig, false), fetch(&mut rig, true)), ((-1, 0), (-1, 88)));
    rig.groups.handle_marker(1, false);
    assert_eq!((fetch(&mut rig, true), rig.state()), ((-1, 0), None));
    commit_in(&mut rig, 1, &at(6));
    rig.pass(3 * RETENTION_MS);
    rig.groups.handle_marker(1, true);
    assert_eq!(fetch(&mut rig, true), (6, 0));
}

#[test]
fn a_producer_that_names_a_member_is_fenced_with_it() {
    let mut rig = Rig::new();
    let member = rig.settle(&joining("orders"));
    let of = |generation| {
        at(1)
            .with_member_id(member.member_id.clone())
            .with_generation_id_or_member_epoch(generation)
    };
    assert_eq!(commit_in(&mut rig, 1, &of(member.generation_id - 1)), 22);
    assert_eq!(commit_in(&mut rig, 1, &of(member.generation_id).with_member_id(text("?"))), 25);
    assert_eq!(fetch(&mut rig, true), (-1, 0));
    assert_eq!(commit_in(&mut rig, 1, &of(member.generation_id)), 0);
    assert_eq!(commit_in(&mut rig, 1, &at(1)), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// That is what compaction leaves, so no reload can change it.
    #[test]
    fn the_last_record_that_is_not_open_or_aborted_wins(
        steps in prop::collection::vec((0..8u8, 0..3i64), 0..40),
    ) {
        let (mut live, mut reloaded) = (Rig::new(), Rig::new());
        // Each record's offset, or -1 for a tombstone, with its producer while that is open.
        let mut history: Vec<(i64, Option<i64>)> = Vec::new();
        for (offset, (step, id)) in (0..).zip(steps) {
            match step {
                0..3 => {
                    commit_in(&mut live, id, &at(offset));
                    history.push((offset, Some(id)));
                }
                3 => {
                    live.commit(&at(offset));
                    history.push((offset, None));
                }
                4 => if live.call(|groups, cx| groups.delete(cx, GROUP)).is_ok() {
                    history.push((-1, None));
                },
                _ => {
                    let commit = step > 5;
                    live.groups.handle_marker(id, commit);
                    reloaded.groups.handle_marker(id, commit);
                    history.retain(|(_, open)| commit || *open != Some(id));
                    history.iter_mut().for_each(|(_, open)| *open = open.filter(|&it| it != id));
                }
            }
            for KeyValue { key, value } in live.log.drain(..) {
                match step {
                    0..3 => reloaded.groups.replay_in_transaction(id, &key, value.as_deref()),
                    _ => reloaded.groups.replay(&key, value.as_deref()),
                }
                .unwrap();
            }
            let settled = history.iter().rfind(|(_, open)| open.is_none()).map_or(-1, |it| it.0);
            let is_open = history.last().is_some_and(|(_, open)| open.is_some());
            for rig in [&mut live, &mut reloaded] {
                prop_assert_eq!(fetch(rig, false), (settled, 0));
                prop_assert_eq!(fetch(rig, true), if is_open { (-1, 88) } else { (settled, 0) });
            }
        }
    }
}
