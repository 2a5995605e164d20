use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Operation::*;
use super::Pattern::{Literal, Prefixed};
use super::Permission::{Allow, Deny};
use super::*;

fn acl(permission: Permission, operation: Operation, pattern: Pattern, name: &str) -> Acl {
    Acl {
        kind: ResourceKind::Topic,
        pattern,
        name: name.into(),
        principal: "User:ann".into(),
        rule: Rule { host: "*".into(), operation, permission },
    }
}

fn with(acls: &[Acl]) -> Access {
    let mut access = Access::default();
    acls.iter().for_each(|acl| access.replay(AccessRecord::Acl(acl.clone())));
    access
}

fn ann_at(address: &str) -> Subject<'static> {
    Subject { principal: "User:ann", address: address.parse().unwrap() }
}

fn allows(acls: &[Acl], operation: Operation, topic: &str) -> bool {
    with(acls).allows(ann_at("10.1.2.3"), operation, Resource::Topic(topic))
}

#[test]
fn a_permit_implies_describing_and_a_denial_implies_nothing() {
    for (given, implied) in [
        (Read, Describe),
        (Write, Describe),
        (Delete, Describe),
        (Alter, Describe),
        (AlterConfigs, DescribeConfigs),
    ] {
        assert!(allows(&[acl(Allow, given, Literal, "t")], implied, "t"));
        assert!(!allows(&[acl(Allow, implied, Literal, "t")], given, "t"));
        let all_but = [acl(Allow, All, Literal, "*"), acl(Deny, given, Literal, "t")];
        assert!(allows(&all_but, implied, "t") && !allows(&all_but, given, "t"));
    }
    assert!(!allows(&[acl(Allow, Create, Literal, "t")], Describe, "t"));
}

#[test]
fn an_acl_binds_its_own_principal_and_kind_of_resource() {
    let permit = acl(Allow, Read, Literal, "t");
    let to = |principal: &str| Acl { principal: principal.into(), ..permit.clone() };
    assert!(allows(&[to("User:*")], Read, "t"));
    assert!(!allows(&[to("User:bob"), to("Group:ann"), to("User:an*")], Read, "t"));
    assert!(!allows(&[Acl { kind: ResourceKind::Group, ..permit.clone() }], Read, "t"));
    let denial = Acl { principal: "User:*".into(), ..acl(Deny, All, Prefixed, "t") };
    assert!(!allows(&[permit, denial], Read, "t"));
}

#[test]
fn hosts_are_compared_as_addresses() {
    for (host, address, covered) in [
        ("10.1.2.3", "10.1.2.3", true),
        ("10.1.2.3", "::ffff:10.1.2.3", true),
        ("10.1.2.3", "10.1.2.2", false),
        ("0:0:0:0:0:0:0:1", "::1", true),
        ("10.1.0.0/16", "10.1.255.3", true),
        ("10.1.0.0/16", "10.0.255.3", false),
        ("0.0.0.0/0", "::1", false),
        ("::/0", "2001:db8::1", true),
        ("localhost", "127.0.0.1", false),
    ] {
        let mut permit = acl(Allow, Read, Literal, "t");
        permit.rule.host = host.into();
        assert_eq!(permit.check(), Ok(()));
        let allowed = with(&[permit]).allows(ann_at(address), Read, Resource::Topic("t"));
        assert_eq!(allowed, covered, "{host} and {address}");
    }
}

#[test]
fn some_topic_is_writable_unless_every_permit_is_denied_whole() {
    for (permit, denial, writable) in [
        ((Literal, "a"), (Literal, "a"), false),
        ((Literal, "a"), (Literal, "b"), true),
        ((Prefixed, "ab"), (Prefixed, "a"), false),
        ((Prefixed, "a"), (Prefixed, "ab"), true),
        ((Prefixed, "a"), (Literal, "a"), true),
        ((Literal, "*"), (Prefixed, "a"), true),
        ((Prefixed, "a"), (Literal, "*"), false),
    ] {
        let acls = [acl(Allow, Write, permit.0, permit.1), acl(Deny, All, denial.0, denial.1)];
        assert_eq!(with(&acls).allows_on_some_topic(ann_at("::1"), Write), writable, "{acls:?}");
    }
}

#[test]
fn quotas_apply_in_kafkas_order() {
    let named = |name: &str| Party::Named(name.into());
    let order = [
        (named("ann"), named("app"), (Some("ann"), Some("app"))),
        (named("ann"), Party::Default, (Some("ann"), Some("app"))),
        (named("ann"), Party::Unstated, (Some("ann"), None)),
        (Party::Default, named("app"), (Some("ann"), Some("app"))),
        (Party::Default, Party::Default, (Some("ann"), Some("app"))),
        (Party::Default, Party::Unstated, (Some("ann"), None)),
        (Party::Unstated, named("app"), (None, Some("app"))),
        (Party::Unstated, Party::Default, (None, Some("app"))),
    ];
    let mut access = Access::default();
    for (rate, (user, client_id, shared_by)) in (1..).zip(order.into_iter().rev()) {
        let entity = QuotaEntity { user, client_id };
        access.replay(AccessRecord::Quota(entity, Traffic::Produce, Some(rate)));
        let quota = access.quota_for("ann", "app", Traffic::Produce).unwrap();
        assert_eq!((quota.bytes_per_second, (quota.user, quota.client_id)), (rate, shared_by));
    }
    assert_eq!(access.quota_for("ann", "app", Traffic::Fetch), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_index_agrees_with_a_scan_of_every_acl(
        drawn in prop::collection::vec((0..5, any::<bool>(), "[aéè*]{1,3}"), 0..24),
        topic in "[aéè*]{0,4}",
    ) {
        let mut acls: Vec<_> = drawn.iter().map(|(roll, prefixed, name)| {
            let permission = if *roll == 0 { Deny } else { Allow };
            acl(permission, Read, if *prefixed { Prefixed } else { Literal }, name)
        }).collect();
        let mut access = with(&acls);
        acls.sort();
        acls.dedup();
        let bearing: Vec<_> = acls.iter().filter(|acl| match acl.pattern {
            Literal => acl.name == topic || acl.name == "*",
            Prefixed => topic.starts_with(&acl.name),
        }).cloned().collect();
        let allowed = !bearing.is_empty() && bearing.iter().all(|it| it.rule.permission == Allow);
        prop_assert_eq!(allows(&acls, Read, &topic), allowed);
        let filter =
            AclFilter { name: Some(topic), name_filter: NameFilter::Match, ..<_>::default() };
        prop_assert_eq!(access.acls(&filter), bearing);

        prop_assert_eq!(access.acl_count(), acls.len());
        acls.into_iter().for_each(|acl| access.replay(AccessRecord::AclRemoved(acl)));
        prop_assert_eq!(access, Access::default());
    }
}
