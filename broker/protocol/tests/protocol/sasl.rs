use evenkeel_protocol::sasl::{Mechanism, ServerSession};
use evenkeel_protocol::scram::{Algorithm, Client, Credential, LoginError};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use proptest::prelude::*;

fn nobody(_: &str, _: Algorithm) -> Option<Credential> {
    None
}

fn handshake(session: &mut ServerSession, mechanism: &'static str, version: i16) -> i16 {
    session
        .handshake(&SaslHandshakeRequest::default().with_mechanism(mechanism.into()), version)
        .error_code
}

fn scram_session(version: i16) -> ServerSession {
    let mut session = ServerSession::new(Mechanism::SCRAM, "decoy-key".into());
    assert_eq!(handshake(&mut session, "SCRAM-SHA-256", version), 0);
    session
}

#[test]
fn handshake_version_0_is_followed_by_raw_tokens_until_the_login_ends() {
    assert!(!scram_session(1).expects_raw_token());
    let credential = Credential::new(Algorithm::Sha256, "pencil");
    let lookup = |user: &str, _| (user == "a,b=2C").then(|| credential.clone());
    let mut session = scram_session(0);
    let (client, first) = Client::start(Algorithm::Sha256, "a,b=2C", &"pencil".into());
    let (client, proof) = client.answer(&session.step(&first, &lookup).unwrap()).unwrap();
    assert!(session.expects_raw_token() && session.user().is_none());
    client.finish(&session.step(&proof, &lookup).unwrap()).unwrap();
    assert!(!session.expects_raw_token());
    assert_eq!(session.user(), Some("a,b=2C"));

    let mut replay = scram_session(0);
    replay.step(&first, &lookup).unwrap();
    assert!(replay.step(&proof, &lookup).is_err() && replay.has_failed());
}

#[test]
fn an_unknown_user_gets_a_steady_salt_and_fails_like_a_wrong_password() {
    let salt_for = |user| {
        let mut session = scram_session(1);
        let (client, first) = Client::start(Algorithm::Sha256, user, &"pencil".into());
        let challenge = session.step(&first, &nobody).unwrap();
        let (_, proof) = client.answer(&challenge).unwrap();
        assert_eq!(session.step(&proof, &nobody), Err(LoginError::InvalidCredentials));
        String::from_utf8(challenge).unwrap().split_once(",s=").unwrap().1.to_owned()
    };
    assert_eq!(salt_for("ann"), salt_for("ann"));
    assert_ne!(salt_for("ann"), salt_for("bob"));
}

#[test]
fn requests_out_of_order_and_mechanisms_not_offered_end_the_session() {
    let mut early = ServerSession::new(Mechanism::SCRAM, "decoy-key".into());
    assert_eq!(early.authenticate(&SaslAuthenticateRequest::default(), &nobody).error_code, 34);
    let mut plain = ServerSession::new(Mechanism::SCRAM, "decoy-key".into());
    assert_eq!(handshake(&mut plain, "PLAIN", 1), 33);
    let mut twice = scram_session(1);
    assert_eq!(handshake(&mut twice, "SCRAM-SHA-512", 1), 34);
    assert!(early.has_failed() && plain.has_failed() && twice.has_failed());
}

#[test]
fn nobody_may_act_as_another_user() {
    let lookup = |_: &str, algorithm| Some(Credential::new(algorithm, "pencil"));
    assert!(scram_session(1).step(b"n,a=admin,n=ann,r=abc", &lookup).is_err());
    for (token, user) in [("admin\0ann\0pencil", None), ("ann\0ann\0pencil", Some("ann"))] {
        let mut session = ServerSession::new(Mechanism::PASSWORDS, "decoy-key".into());
        handshake(&mut session, "PLAIN", 1);
        assert_eq!(session.step(token.as_bytes(), &lookup).is_ok(), user.is_some());
        assert_eq!(session.user(), user);
    }
}

#[test]
fn debug_output_holds_no_secret() {
    let (client, _) = Client::start(Algorithm::Sha256, "ann", &"pencil".into());
    let shown = format!(
        "{client:?} {:?} {:?}",
        scram_session(1),
        Credential::new(Algorithm::Sha256, "pencil")
    );
    assert!(
        !["pencil", "decoy-key", "stored_key", "server_key"]
            .iter()
            .any(|word| shown.contains(word)),
        "{shown}"
    );
}

proptest! {
    #[test]
    fn junk_never_logs_in(last in "(c=biws|c=)?(,r=[a-z]{0,3})?(,p=[A-Za-z=]{0,44})?\\PC{0,2}") {
        let mut session = scram_session(1);
        session.step(b"n,,n=ann,r=abc", &nobody).unwrap();
        prop_assert!(session.step(last.as_bytes(), &nobody).is_err() && session.has_failed());
    }
}
