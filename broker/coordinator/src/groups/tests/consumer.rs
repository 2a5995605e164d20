use evenkeel_metadata::MetadataRecord;
use evenkeel_metadata::access::{
    AccessRecord, Acl, Operation, Pattern, Permission, ResourceKind, Rule,
};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use proptest::prelude::*;
use uuid::Uuid;

use super::*;
use crate::groups::subscription::{encode_assignment, plain_assignment};

type Owned = BTreeSet<(Uuid, i32)>;

/// A client that acts on an answer at once, and sends all its fields each time.
struct Consumer {
    request: ConsumerGroupHeartbeatRequest,
    owned: Owned,
    principal: Option<&'static str>,
}

impl Consumer {
    fn new(id: &str, topics: &[&str]) -> Self {
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GroupId(GROUP.into()))
            .with_member_id(text(id))
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_subscribed_topic_names(Some(
                topics.iter().map(|it| TopicName(text(it))).collect(),
            ));
        Self { request, owned: Owned::new(), principal: None }
    }

    fn send(&mut self, rig: &mut Rig) -> ConsumerGroupHeartbeatResponse {
        let owned = self.owned.iter().map(|&(id, index)| {
            TopicPartitions::default().with_topic_id(id).with_partitions(vec![index])
        });
        self.request.topic_partitions = Some(owned.collect());
        let caller = Caller { principal: self.principal, ..caller(1) };
        rig.call(|groups, cx| groups.consumer_heartbeat(cx, caller, &self.request))
    }

    /// Gives the error code.
    fn beat(&mut self, rig: &mut Rig) -> i16 {
        let response = self.send(rig);
        self.request.member_epoch = response.member_epoch.max(0);
        let topics = response.assignment.into_iter().flat_map(|it| it.topic_partitions);
        self.owned = topics
            .flat_map(|it| it.partitions.into_iter().map(move |index| (it.topic_id, index)))
            .collect();
        response.error_code
    }

    fn commit(&self, rig: &mut Rig, epoch: i32) -> i16 {
        let request = committing("orders").with_member_id(self.request.member_id.clone());
        rig.commit(&request.with_generation_id_or_member_epoch(epoch))
    }
}

/// Gives how many partitions each ends up with.
fn converge(rig: &mut Rig, members: &mut [Consumer]) -> Vec<usize> {
    for _ in 0..5 {
        for member in &mut *members {
            member.beat(rig);
        }
    }
    members.iter().map(|member| member.owned.len()).collect()
}

#[test]
fn a_partition_moves_only_once_its_owner_has_let_go() {
    let mut rig = Rig::new();
    let (mut a, mut b) = (Consumer::new("a", &["orders"]), Consumer::new("b", &["orders"]));
    a.beat(&mut rig);
    b.beat(&mut rig);
    a.send(&mut rig);
    rig.fail_over();
    b.beat(&mut rig);
    assert_eq!(
        (a.owned.len(), b.owned.len(), rig.state().unwrap().as_str()),
        (6, 0, "Reconciling")
    );
    assert_eq!(converge(&mut rig, &mut [a, b]), [3, 3]);
    assert_eq!(rig.state().unwrap(), "Stable");
}

#[test]
fn a_member_that_does_not_let_go_in_time_is_dropped() {
    let mut rig = Rig::new();
    let (mut a, mut b) = (Consumer::new("a", &["orders"]), Consumer::new("b", &["orders"]));
    a.beat(&mut rig);
    for _ in 0..REBALANCE_MS / 5000 {
        assert_eq!((b.beat(&mut rig), a.send(&mut rig).error_code, b.owned.len()), (0, 0, 0));
        rig.pass(5000);
    }
    assert_eq!((a.beat(&mut rig), b.beat(&mut rig), b.owned.len()), (25, 0, 6));
}

#[test]
fn an_old_epoch_may_commit_until_its_member_loses_a_partition() {
    let mut rig = Rig::new();
    let mut members = vec![Consumer::new("a", &["orders"]), Consumer::new("b", &["stock"])];
    members[0].beat(&mut rig);
    let first = members[0].request.member_epoch;
    converge(&mut rig, &mut members);
    assert!(members[0].request.member_epoch > first);
    assert_eq!(members[0].commit(&mut rig, first), 0);
    members.push(Consumer::new("c", &["orders"]));
    converge(&mut rig, &mut members);
    assert_eq!(members[0].commit(&mut rig, first), 113);
}

#[test]
fn a_regular_expression_follows_the_topics_whose_whole_name_it_matches() {
    let mut rig = Rig::new();
    let mut members = [Consumer::new("a", &[])];
    members[0].request.subscribed_topic_regex = Some(r"stock|orders-\d+".into());
    assert_eq!(converge(&mut rig, &mut members), [2]);
    rig.create_topic("orders-1", 3);
    rig.create_topic("stocks", 1);
    assert_eq!(converge(&mut rig, &mut members), [5]);
    rig.create_topic("s.ock", 1);
    for (quoted, count) in [(r"\Qs.ock\E|\Qorders-\E\d", 4), (r"s\Q.ock", 1), (r"\\Q|stock", 2)] {
        members[0].request.subscribed_topic_regex = Some(quoted.into());
        assert_eq!(converge(&mut rig, &mut members), [count], "{quoted}");
    }
    members[0].request.subscribed_topic_regex = Some("a)|(b".into());
    assert_eq!(members[0].beat(&mut rig), 128);
}

fn describing(user: &str, topic: &str, permission: Permission) -> Acl {
    Acl {
        kind: ResourceKind::Topic,
        pattern: Pattern::Literal,
        name: topic.to_owned(),
        principal: format!("User:{user}"),
        rule: Rule { host: "*".to_owned(), operation: Operation::Describe, permission },
    }
}

#[test]
fn a_regular_expression_matches_only_what_its_member_may_describe() {
    let mut rig = Rig::new();
    let acls = [
        describing("*", "*", Permission::Allow),
        describing("ann", "orders", Permission::Deny),
        describing("*", "secret", Permission::Deny),
    ];
    let records = acls.map(|acl| MetadataRecord::Access(Box::new(AccessRecord::Acl(acl))));
    testing::apply(&mut rig.cluster, records);
    let mut members = ["User:ann", "User:bob"].map(|name| {
        let mut member = Consumer::new(name, &[]);
        member.request.subscribed_topic_regex = Some(".*".into());
        Consumer { principal: Some(name), ..member }
    });
    assert_eq!(converge(&mut rig, &mut members), [2, 6]);
    let epoch = members[0].request.member_epoch;
    rig.create_topic("secret", 9);
    rig.fail_over();
    assert_eq!(converge(&mut rig, &mut members), [2, 6]);
    assert_eq!(members[0].request.member_epoch, epoch, "not even an epoch tells of it");

    // The group reads the same topics as before.
    let lifted = AccessRecord::AclRemoved(describing("ann", "orders", Permission::Deny));
    testing::apply(&mut rig.cluster, [MetadataRecord::Access(Box::new(lifted))]);
    assert_eq!(converge(&mut rig, &mut members), [4, 4]);
}

#[test]
fn a_static_member_hands_its_partitions_to_its_next_process() {
    let mut rig = Rig::new();
    let [mut old, mut new, other] =
        ["old", "new", "other"].map(|id| Consumer::new(id, &["orders"]));
    (old.request.instance_id, new.request.instance_id) = (Some("pod".into()), Some("pod".into()));
    let mut members = [old, other];
    converge(&mut rig, &mut members);
    let [mut old, other] = members;
    assert_eq!(new.beat(&mut rig), 111);
    old.request.member_epoch = -2;
    old.send(&mut rig);
    rig.fail_over();
    assert_eq!((new.beat(&mut rig), &new.owned), (0, &old.owned));
    assert_eq!(new.request.member_epoch, other.request.member_epoch, "nobody else notices");
    assert_eq!(old.send(&mut rig).error_code, 82);
}

#[test]
fn range_lines_up_the_partitions_of_topics_of_one_size() {
    let mut rig = Rig::new();
    rig.create_topic("stock", 6);
    let mut members = ["a", "b", "c", "d"].map(|id| Consumer::new(id, &["orders", "stock"]));
    members[0].request.server_assignor = Some("range".into());
    assert_eq!(converge(&mut rig, &mut members), [4, 4, 2, 2]);
    let indexes = |it: &Consumer| it.owned.iter().map(|(_, index)| *index).collect::<Vec<_>>();
    assert_eq!(
        members.each_ref().map(indexes),
        [vec![0, 1, 0, 1], vec![2, 3, 2, 3], vec![4, 4], vec![5, 5]]
    );
}

#[test]
fn a_classic_group_is_upgraded_while_its_member_reads_on() {
    let mut rig = Rig::new();
    let old = rig.join_now(&joining("orders"));
    rig.sync(&old, &encode_assignment(&vec![("orders".into(), (0..6).collect())]));
    let mut new = [Consumer::new("new", &["orders"])];
    assert_eq!(converge(&mut rig, &mut new), [0]);
    rig.fail_over();

    assert_eq!(rig.heartbeat(&old), 27);
    let old = rig.join_now(&rejoining(&old));
    let sync = rig.sync(&old, b"");
    let assignment = rig.synced(sync).unwrap().assignment;
    assert_eq!(plain_assignment("any", &assignment).unwrap()[0].1.len(), 3);
    assert_eq!((converge(&mut rig, &mut new), rig.heartbeat(&old)), (vec![3], 0));

    rig.pass(SESSION_MS);
    assert_eq!(rig.settle(&joining("orders")).generation_id, 1, "an empty group is classic again");
    rig.fail_over();
    assert_eq!(rig.groups.describe(GROUP).unwrap().members.len(), 1);
}

/// A group of one classic member, and one that the broker assigns to.
fn mixed(rig: &mut Rig) -> (JoinGroupResponse, Consumer) {
    let mut new = [Consumer::new("new", &["orders"])];
    converge(rig, &mut new);
    let old = rig.settle(&joining("orders"));
    assert_eq!(converge(rig, &mut new), [3]);
    let old = rig.settle(&rejoining(&old));
    assert_eq!((rig.heartbeat(&old), old.leader.as_str()), (0, ""));
    let [new] = new;
    (old, new)
}

#[test]
fn a_group_that_is_left_with_classic_members_lets_them_assign() {
    for (expires, fails_over) in [(false, false), (false, true), (true, false)] {
        let mut rig = Rig::new();
        let (old, mut new) = mixed(&mut rig);
        if expires {
            rig.pass(SESSION_MS - 1);
            rig.heartbeat(&old);
            rig.pass(1);
        } else {
            new.request.member_epoch = -1;
            new.send(&mut rig);
        }
        if fails_over {
            rig.fail_over();
        }
        assert_eq!(rig.heartbeat(&old), 27);
        let commit = committing("orders").with_member_id(old.member_id.clone());
        assert_eq!(rig.commit(&commit.with_generation_id_or_member_epoch(old.generation_id)), 0);
        let leader = rig.join_now(&rejoining(&old));
        assert_eq!((&leader.leader, leader.generation_id), (&old.member_id, old.generation_id + 1));
        rig.sync(&leader, b"my own way");
        rig.fail_over();
        assert_eq!(rig.heartbeat(&leader), 0);
        let group = rig.groups.describe(GROUP).unwrap();
        assert_eq!(group.members[0].member_assignment, b"my own way"[..]);
        assert_eq!(rig.log.iter().filter(|it| it.value.is_some()).count(), 2, "group and offset");
    }
}

#[test]
fn classic_members_in_different_epochs_are_brought_into_one_before_the_downgrade() {
    let mut rig = Rig::new();
    let (old, mut new) = mixed(&mut rig);
    let late = rig.settle(&joining("orders"));
    new.request.member_epoch = -1;
    new.send(&mut rig);
    assert_ne!(old.generation_id, late.generation_id);
    let members = [old, late].map(|member| {
        assert_eq!(rig.heartbeat(&member), 27);
        rig.settle(&rejoining(&member))
    });
    let waiters = members.map(|member| {
        assert_eq!(rig.heartbeat(&member), 27);
        rig.join(&rejoining(&member))
    });
    let listed = waiters.map(|waiter| rig.joined(waiter).unwrap().members.len());
    assert_eq!(listed.iter().sum::<usize>(), 2, "one of them leads");
}

#[test]
fn a_member_may_rejoin_with_partitions_and_gains_none_by_it() {
    let mut rig = Rig::new();
    let (mut a, mut b) = (Consumer::new("a", &["orders"]), Consumer::new("b", &["orders"]));
    a.beat(&mut rig);
    b.beat(&mut rig);
    a.request.member_epoch = 0;
    assert_eq!(a.send(&mut rig).error_code, 0);
    assert_eq!((b.beat(&mut rig), b.owned.len()), (0, 0), "what it lists is not let go");

    a.request.member_epoch = -1;
    a.send(&mut rig);
    b.beat(&mut rig);
    a.request.member_epoch = 0;
    assert_eq!((a.owned.len(), b.owned.len()), (6, 6));
    assert_eq!((a.beat(&mut rig), a.owned.len()), (0, 0));
    assert_eq!(converge(&mut rig, &mut [a, b]), [3, 3]);
}

#[test]
fn a_join_that_leaves_fields_out_is_fenced_so_that_its_client_sends_them_all() {
    let mut rig = Rig::new();
    let mut a = Consumer::new("a", &["orders"]);
    let partial = a.request.clone().with_rebalance_timeout_ms(-1).with_topic_partitions(None);
    let answer = rig.call(|groups, cx| groups.consumer_heartbeat(cx, caller(1), &partial));
    assert_eq!((answer.error_code, rig.state()), (110, None));
    assert_eq!((a.beat(&mut rig), a.owned.len()), (0, 6));
}

#[test]
fn a_groups_own_timeouts_win_over_the_brokers() {
    let mut rig = Rig::new();
    let configs =
        [("consumer.session.timeout.ms", "20000"), ("consumer.heartbeat.interval.ms", "7")];
    let configs = configs.map(|(name, value)| (name.into(), value.into())).into();
    testing::apply(
        &mut rig.cluster,
        [MetadataRecord::GroupConfigs { group: GROUP.into(), configs }],
    );
    assert_eq!(Consumer::new("a", &["orders"]).send(&mut rig).heartbeat_interval_ms, 7);
    rig.pass(19_999);
    assert_eq!(rig.state().unwrap(), "Stable");
    rig.pass(1);
    assert_eq!(rig.state().unwrap(), "Empty");
}

#[test]
fn data_in_an_assignment_keeps_a_group_classic_unless_the_assignor_is_sticky() {
    for (assignor, codes) in
        [("stream", (69, 0)), ("range", (69, 0)), ("cooperative-sticky", (0, 27))]
    {
        let mut rig = Rig::new();
        let mut request = joining("orders");
        request.protocols[0].name = assignor.into();
        let old = rig.join_now(&request);
        assert_eq!(Consumer::new("early", &["orders"]).beat(&mut rig), 14);
        let mut assignment = encode_assignment(&vec![("orders".into(), (0..6).collect())]);
        assignment.splice(assignment.len() - 4.., *b"\0\0\0\x01x");
        rig.sync(&old, &assignment);
        rig.fail_over();
        let mut new = Consumer::new("new", &["orders"]);
        assert_eq!((new.beat(&mut rig), rig.heartbeat(&old)), codes, "{assignor}");
        assert!(new.owned.is_empty(), "the old member has yet to let go");
    }
}

#[test]
fn a_member_that_joined_before_the_upgrade_syncs_in_the_protocol_that_it_was_told() {
    let mut rig = Rig::new();
    let mut request = joining("orders");
    request.protocols.push(request.protocols[0].clone().with_name("sticky".into()));
    let old = rig.join_now(&request);
    rig.sync(&old, &encode_assignment(&Vec::new()));
    let old = rig.join_now(&request.with_member_id(old.member_id));
    assert_eq!(Consumer::new("new", &["orders"]).beat(&mut rig), 0);
    let sync = SyncGroupRequest::default()
        .with_group_id(GroupId(GROUP.into()))
        .with_member_id(old.member_id)
        .with_generation_id(old.generation_id)
        .with_protocol_name(Some("sticky".into()));
    let waiter = rig.waiter();
    rig.call(|groups, cx| groups.sync(cx, &sync, waiter));
    let answer = rig.synced(waiter).unwrap();
    assert_eq!(answer.protocol_name.as_deref(), Some("sticky"));
    assert!(answer.assignment.ends_with(&[0xff; 4]), "its user data is null");
}

#[test]
fn a_join_that_waits_through_the_upgrade_is_told_to_try_again() {
    let mut rig = Rig::new();
    let slow = rig.join_now(&joining("orders"));
    rig.sync(&slow, &encode_assignment(&Vec::new()));
    let waiter = rig.join(&joining("orders"));
    assert_eq!(Consumer::new("new", &["orders"]).beat(&mut rig), 0);
    let answer = rig.joined(waiter).unwrap();
    assert_eq!((answer.error_code, rig.join_now(&rejoining(&answer)).error_code), (14, 0));
}

proptest! {
    #[test]
    fn uniform_is_even_and_a_newcomer_takes_only_its_share(orders in 1..30, stock in 1..30, size in 1..8usize) {
        let mut rig = Rig::new();
        rig.create_topic("orders", orders);
        rig.create_topic("stock", stock);
        let mut members = Vec::new();
        for count in 1..=size {
            let before: Vec<_> = members.iter().map(|it: &Consumer| it.owned.clone()).collect();
            members.push(Consumer::new(&count.to_string(), &["orders", "stock"]));
            let (sizes, share) = (converge(&mut rig, &mut members), (orders + stock) as usize / count);
            prop_assert!(sizes.iter().all(|size| (share..=share + 1).contains(size)), "{sizes:?}");
            prop_assert_eq!(sizes[count - 1], share);
            prop_assert!(members.iter().zip(before).all(|(it, before)| it.owned.is_subset(&before)));
        }
    }

    #[test]
    fn no_partition_has_two_owners_and_each_ends_with_one(
        steps in prop::collection::vec((0..12u8, 0..4usize, 1..8i32), 0..80),
    ) {
        let mut rig = Rig::new();
        let subscriptions = [&["orders", "stock"][..], &["orders"], &["stock"]];
        let fresh = |who: usize, topics: usize| Consumer::new(&who.to_string(), subscriptions[topics % 3]);
        let mut members: Vec<_> = (0..4).map(|who| fresh(who, who)).collect();
        for (action, who, number) in steps {
            let member = &mut members[who];
            match action {
                0 => drop(member.send(&mut rig)),
                1 => rig.fail_over(),
                2 => rig.create_topic("stock", number),
                3 => member.request.subscribed_topic_names = fresh(who, number as usize).request.subscribed_topic_names,
                4 => member.request.server_assignor = Some(["range", "uniform"][number as usize % 2].into()),
                5 => {
                    member.request.member_epoch = -1;
                    member.beat(&mut rig);
                }
                _ => drop(member.beat(&mut rig)),
            }
            let all: Vec<_> = members.iter().flat_map(|it| &it.owned).collect();
            prop_assert_eq!(all.iter().collect::<BTreeSet<_>>().len(), all.len());
        }
        let owned: usize = converge(&mut rig, &mut members).iter().sum();
        let names = members.iter().flat_map(|it| it.request.subscribed_topic_names.iter().flatten());
        let read = names.collect::<BTreeSet<_>>().into_iter().map(|it| rig.cluster.topic_named(it).unwrap().partition_count());
        prop_assert_eq!((owned, rig.state().unwrap()), (read.sum(), "Stable".into()));

        let describe = |rig: &mut Rig| rig.call(|groups, cx| groups.describe_consumers(cx, GROUP));
        let before = describe(&mut rig);
        rig.fail_over();
        prop_assert_eq!(describe(&mut rig), before);
        rig.pass(RETENTION_MS);
        rig.fail_over();
        prop_assert!(rig.log.iter().all(|record| record.value.is_none()));
    }
}
