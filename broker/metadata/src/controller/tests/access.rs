use super::*;
use crate::access::*;

fn reading(topic: &str) -> Acl {
    let rule = Rule { host: "*".into(), operation: Operation::Read, permission: Permission::Allow };
    let (name, principal) = (topic.into(), "User:ann".into());
    Acl { kind: ResourceKind::Topic, pattern: Pattern::Literal, name, principal, rule }
}

fn password(salt: Option<u8>, decoy: u8) -> Request {
    let credential = salt.map(|salt| Credential {
        salt: vec![salt],
        iterations: 4096,
        stored_key: vec![201],
        server_key: vec![202],
    });
    let change = CredentialChange { user: "ann".into(), mechanism: Mechanism::Sha256, credential };
    Request::AlterCredentials { changes: vec![change], decoy_key: DecoyKey([decoy; 32]) }
}

#[test]
fn saying_the_same_again_writes_nothing_and_a_snapshot_keeps_it_all() {
    let mut cluster = Cluster::new(1);
    let entity = QuotaEntity { user: Party::Default, ..<_>::default() };
    let changes = vec![QuotaChange { entity, rates: vec![(Traffic::Fetch, Some(5))] }];
    for request in [
        password(Some(1), 1),
        Request::CreateAcls(vec![reading("a")]),
        Request::AlterQuotas { changes, validate_only: false },
    ] {
        let before = cluster.state.version();
        assert!(request.is_safe_to_retry());
        cluster.ask_one(request.clone()).unwrap();
        cluster.ask_one(request).unwrap();
        assert_eq!(cluster.state.version(), before + 1);
    }
    assert_eq!(ClusterState::decode(&cluster.state.encode()).unwrap(), cluster.state);
}

#[test]
fn the_first_decoy_key_stays_and_no_key_is_printed() {
    let mut cluster = Cluster::new(1);
    cluster.ask_one(password(Some(1), 203)).unwrap();
    let printed = format!("{:?} {:?}", cluster.state.access(), password(Some(1), 203));
    assert!(["201", "202", "203"].iter().all(|key| !printed.contains(key)), "{printed}");
    cluster.ask_one(password(None, 2)).unwrap();
    assert_eq!(cluster.ask_one(password(None, 3)), Err(ResponseError::ResourceNotFound));
    assert_eq!(cluster.state.access().decoy_key(), Some(&DecoyKey([203; 32])));
}

#[test]
fn a_deletion_that_would_hold_up_the_controller_deletes_nothing() {
    let mut cluster = Cluster::new(1);
    cluster.ask(Request::CreateAcls((0..1001).map(|n| reading(&n.to_string())).collect()));
    let everything = vec![AclFilter::default(); 1000];
    assert_eq!(
        cluster.ask_one(Request::DeleteAcls(everything)),
        Err(ResponseError::PolicyViolation)
    );
    let one = AclFilter { name: Some("7".into()), ..<_>::default() };
    let deleted = cluster.ask(Request::DeleteAcls(vec![one.clone(), one]));
    assert_eq!(deleted, Reply::DeletedAcls(vec![vec![reading("7")]; 2]));
    assert_eq!(cluster.state.access().acls(&AclFilter::default()).len(), 1000);
}
