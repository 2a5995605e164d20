use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;

use super::*;

#[test]
fn offsets_without_members_expire_each_by_its_own_age() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders"));
    rig.pass(RETENTION_MS - 1);
    rig.commit(&committing("stock"));
    assert_eq!(rig.committed(), ["orders", "stock"]);
    rig.pass(CHECK_MS);
    rig.fail_over();
    assert_eq!(rig.committed(), ["stock"]);
    rig.pass(RETENTION_MS);
    assert_eq!((rig.state(), rig.groups.next_timeout_ms()), (None, None));
}

#[test]
fn a_group_keeps_what_it_reads_until_it_has_been_empty_for_the_retention_time() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders"));
    rig.commit(&committing("stock"));
    rig.settle(&joining("orders").with_session_timeout_ms(3 * RETENTION_MS as i32));
    rig.pass(3 * RETENTION_MS);
    assert_eq!((rig.state().unwrap().as_str(), rig.committed()), ("Empty", vec!["orders".into()]));
    rig.fail_over();
    rig.pass(RETENTION_MS - 1);
    assert_eq!(rig.committed(), ["orders"]);
    rig.pass(CHECK_MS);
    assert_eq!(rig.state(), None);
}

#[test]
fn offsets_and_their_group_expire_although_no_coordinator_lasts_until_a_check() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders"));
    for _ in 0..2 * RETENTION_MS / CHECK_MS {
        assert_eq!(rig.committed(), ["orders"]);
        rig.pass(CHECK_MS / 2);
        rig.fail_over();
    }
    assert_eq!(rig.state(), None);
}

#[test]
fn an_old_client_chooses_its_own_retention() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders").with_retention_time_ms(5));
    rig.commit(&committing("stock").with_retention_time_ms(i64::MAX));
    rig.fail_over();
    rig.pass(CHECK_MS);
    assert_eq!(rig.committed(), ["stock"]);
    rig.pass(2 * RETENTION_MS);
    assert_eq!(rig.committed(), ["stock"]);
}

#[test]
fn a_topic_created_again_has_no_offsets_even_if_no_coordinator_saw_it_go() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders"));
    testing::create_topic(&mut rig.cluster, "orders", 6);
    rig.fail_over();
    assert_eq!(rig.state(), None);
    assert_eq!(rig.log.last().unwrap().value, None);
}

#[test]
fn a_commit_that_would_swell_in_the_log_is_refused_whole() {
    let mut rig = Rig::new();
    let mut request = committing("orders").with_group_id(GroupId(text(&"g".repeat(30_000))));
    request.topics[0].partitions = vec![OffsetCommitRequestPartition::default(); 1000];
    assert_eq!((rig.commit(&request), rig.log.len()), (28, 0));
}

#[test]
fn an_offset_that_is_asked_for_many_times_is_given_once() {
    let mut rig = Rig::new();
    rig.commit(&committing("orders"));
    let wanted = OffsetFetchRequestTopics::default()
        .with_name(TopicName(text("orders")))
        .with_partition_indexes(vec![0, 1, 0, 0]);
    let request = OffsetFetchRequestGroup::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_topics(Some(vec![wanted; 2]));
    let topics = rig.call(|groups, cx| groups.fetch(cx, &request, false)).unwrap();
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let given: Vec<_> = partitions.map(|it| (it.partition_index, it.committed_offset)).collect();
    assert_eq!(given, [(0, 0), (1, -1)]);
}
