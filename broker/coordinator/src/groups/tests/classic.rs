use proptest::prelude::*;

use super::*;

fn as_static(request: JoinGroupRequest, instance: &str) -> JoinGroupRequest {
    request.with_group_instance_id(Some(text(instance)))
}

#[test]
fn an_empty_group_waits_while_members_keep_coming() {
    let mut rig = Rig::new();
    rig.groups.config.initial_rebalance_delay_ms = 3000;
    let first = rig.join(&joining("orders"));
    rig.pass(2000);
    rig.join(&joining("orders"));
    rig.pass(3999);
    assert!(rig.joined(first).is_none());
    rig.pass(1);
    assert_eq!(rig.joined(first).unwrap().members.len(), 2);
}

#[test]
fn a_member_is_dropped_a_session_after_its_last_heartbeat() {
    let mut rig = Rig::new();
    let member = rig.settle(&joining("orders"));
    rig.pass(SESSION_MS - 1);
    assert_eq!(rig.heartbeat(&member), 0);
    rig.pass(SESSION_MS - 1);
    assert_eq!(rig.state().unwrap(), "Stable");
    rig.pass(1);
    assert_eq!((rig.state().unwrap().as_str(), rig.heartbeat(&member)), ("Empty", 25));
}

#[test]
fn a_new_coordinator_knows_the_members_and_starts_their_sessions_anew() {
    let mut rig = Rig::new();
    let member = rig.settle(&as_static(joining("orders"), "pod"));
    let before = rig.groups.describe(GROUP);
    rig.pass(SESSION_MS - 1);
    rig.fail_over();
    rig.pass(SESSION_MS - 1);
    assert_eq!((rig.groups.describe(GROUP), rig.heartbeat(&member)), (before, 0));
    rig.pass(SESSION_MS);
    assert_eq!(rig.state().unwrap(), "Empty");
}

#[test]
fn those_who_wait_for_a_dead_leaders_assignment_are_told_to_rejoin() {
    let mut rig = Rig::new();
    let leader = rig.settle(&joining("orders"));
    let second = rig.join(&joining("orders"));
    rig.join(&rejoining(&leader));
    let sync = rig.sync(&rig.joined(second).unwrap(), b"");
    assert!(rig.synced(sync).is_none());
    rig.pass(SESSION_MS);
    assert_eq!(rig.synced(sync).unwrap().error_code, 27);
}

#[test]
fn a_static_member_that_comes_back_for_other_topics_causes_a_rebalance() {
    let mut rig = Rig::new();
    let old = rig.settle(&as_static(joining("orders"), "pod"));
    let same = rig.join_now(&as_static(joining("orders"), "pod"));
    assert_eq!(
        (same.generation_id, same.leader),
        (1, old.member_id),
        "an old client must not assign"
    );
    assert_eq!(rig.join_now(&as_static(joining("stock"), "pod")).generation_id, 2);
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place() {
    let mut rig = Rig::new();
    rig.settle(&as_static(joining("orders"), "pod").with_session_timeout_ms(1_000_000));
    let newcomer = rig.join(&joining("orders"));
    rig.pass(REBALANCE_MS);
    let joined = rig.joined(newcomer).unwrap();
    assert_eq!((joined.members.len(), joined.leader), (2, joined.member_id));
}

#[test]
fn members_and_groups_are_limited() {
    let mut rig = Rig::new();
    (rig.groups.config.max_members, rig.groups.config.max_groups) = (1, 1);
    let member = rig.settle(&joining("orders"));
    assert_eq!(rig.join_now(&joining("orders")).error_code, 81);
    assert_eq!(rig.heartbeat(&member), 0);
    assert_eq!(
        rig.join_now(&joining("orders").with_group_id(GroupId("other".into()))).error_code,
        44
    );
    assert_eq!(rig.commit(&committing("orders").with_group_id(GroupId("other".into()))), 44);
}

#[test]
fn a_refused_join_leaves_no_group_and_no_timer() {
    let mut rig = Rig::new();
    let mut huge = joining("orders");
    huge.protocols[0].metadata = vec![0; 17 << 20].into();
    assert_eq!(rig.join_now(&huge).error_code, 81);
    assert_eq!(rig.join_now(&joining("orders").with_protocols(Vec::new())).error_code, 23);
    assert_eq!((rig.state(), rig.groups.next_timeout_ms(), rig.log.len()), (None, None, 0));
}

proptest! {
    #[test]
    fn every_request_is_answered_once_and_an_abandoned_group_vanishes(
        steps in prop::collection::vec((0..7u8, 0..8usize), 0..60),
        delay_ms in prop::sample::select(vec![0, 3000]),
    ) {
        let mut rig = Rig::new();
        rig.groups.config.initial_rebalance_delay_ms = delay_ms;
        rig.groups.config.max_members = 4;
        let mut joins = Vec::new();
        for (action, pick) in steps {
            let answers = joins.iter().rev().filter_map(|&it| rig.joined(it));
            match (action, answers.filter(|it| it.error_code == 0).nth(pick / 2)) {
                (0, _) => joins.push(rig.join(&joining("orders"))),
                (1, _) => joins.push(rig.join(&as_static(joining("orders"), &(pick % 2).to_string()))),
                (2, Some(member)) => joins.push(rig.join(&rejoining(&member))),
                (3, Some(member)) => drop(rig.sync(&member, b"mine")),
                (4, Some(member)) => drop(rig.heartbeat(&member)),
                (5, Some(member)) => {
                    let leave = LeaveGroupRequest::default().with_group_id(GroupId(GROUP.into()));
                    rig.call(|groups, cx| groups.leave(cx, 0, &leave.with_member_id(member.member_id)));
                }
                _ => rig.pass(pick as u64 * 2000),
            }
        }
        rig.pass(RETENTION_MS);
        prop_assert_eq!(rig.replies.len() as u64, rig.waiters);
        prop_assert_eq!(rig.groups.next_timeout_ms(), None);
        rig.fail_over();
        prop_assert!(rig.log.iter().all(|record| record.value.is_none()));
    }
}
