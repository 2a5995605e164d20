//! What a login reads: a `client.properties`, its stores, SASL's messages, tokens and key sets.

use std::collections::BTreeMap;

use evenkeel_admin::{Surroundings, read_client_properties};
use evenkeel_oauth::jwt::{self, Expected, Keys};
use evenkeel_protocol::sasl::{self, Mechanism, ServerSession};
use kafka_protocol::messages::SaslHandshakeRequest;

const PASSWORD: &str = "store-pass";
/// An Ed25519 key whose other half nobody has.
const KEY_SET: &str =
    r#"{"keys":[{"kty":"OKP","crv":"Ed25519","x":"ZXZlbmtlZWwgZnV6emVzIHdpdGggdGhpcyBrZXkgISE"}]}"#;
/// `{"alg":"EdDSA"}` and `{"exp":2}`, with no valid signature.
const TOKEN: &str = "eyJhbGciOiJFZERTQSJ9.eyJleHAiOjJ9.AAAA";

pub fn check(input: &[u8]) -> bool {
    check_settings(input, b"") | check_store(input) | check_sasl(input) | check_token(input)
}

/// A refusal is safe to print.
fn check_settings(file: &[u8], store: &[u8]) -> bool {
    let secret = Surroundings::of_secret(BTreeMap::from([("store".to_owned(), store.to_vec())]));
    match read_client_properties(file, &secret) {
        Ok(config) => config.tls.is_some() || config.sasl.is_some(),
        Err(refusal) => {
            assert!(!refusal.to_string().contains('\x1b'), "a terminal would obey {refusal:?}");
            false
        }
    }
}

fn check_store(store: &[u8]) -> bool {
    let opens_as = |kind: &str| {
        let file = format!(
            "security.protocol=SSL\nssl.{kind}.location=store\nssl.{kind}.password={PASSWORD}\nssl.key.password=key-pass"
        );
        check_settings(file.as_bytes(), store)
    };
    // The system's authorities take long to load, so only what looks like a store goes on.
    (store.starts_with(&[0xfe]) || store.starts_with(&[0x30]) || store.starts_with(b"-----"))
        && opens_as("truststore") | opens_as("keystore")
}

/// Each line is a message. With no users, none logs in.
fn check_sasl(input: &[u8]) -> bool {
    let mechanism = Mechanism::from_name("SCRAM-SHA-256").expect("it is one");
    let mut session = ServerSession::new(&[mechanism], PASSWORD.into());
    session.handshake(&SaslHandshakeRequest::default().with_mechanism(mechanism.name().into()), 1);
    let answers =
        input.split(|&byte| byte == b'\n').map_while(|it| session.step(it, &|_, _| None).ok());
    let was_challenged = answers.count() > 0;
    assert_eq!(session.user(), None);
    was_challenged | sasl::bearer_token(input).is_ok()
}

/// Nothing that the fuzzer makes up is signed.
fn check_token(input: &[u8]) -> bool {
    let expected = Expected { issuer: "i".into(), audience: "a".into(), user_claim: "sub".into() };
    let (text, known) = (String::from_utf8_lossy(input), Keys::read(KEY_SET.as_bytes()));
    assert!(known.expect("it is a key set").check(&text, &expected, 0).is_err());
    let keys = Keys::read(input).inspect(|keys| assert!(keys.check(TOKEN, &expected, 0).is_err()));
    keys.is_some() | jwt::unchecked_expiry_ms(&text).is_some()
}

/// `e2e/scripts/fuzz` adds stores, which keytool and OpenSSL make.
pub fn seeds() -> Vec<Vec<u8>> {
    let sasl = |mechanism: &str, jaas: &str| {
        format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism={mechanism}\nsasl.jaas.config={jaas};\n"
        )
    };
    let modules = "org.apache.kafka.common.security";
    let texts = [
        sasl(
            "SCRAM-SHA-512",
            &format!(
                "{modules}.scram.ScramLoginModule required \\\n username=\"a\" password='b\\\\'c'"
            ),
        ),
        sasl(
            "OAUTHBEARER",
            &format!(
                "{modules}.oauthbearer.OAuthBearerLoginModule required clientId=\"a\" clientSecret=\"b\""
            ),
        ) + "sasl.oauthbearer.token.endpoint.url=http://127.0.0.1:1/token",
        "security.protocol=sasl_plaintext\nsasl.mechanisms=PLAIN\nsasl.username=a\nsasl.password=b"
            .into(),
        "n,,n=ann,r=abc\nc=biws,r=abc,p=AAAA".into(),
        format!("n,a=ann,\x01auth=Bearer {TOKEN}\x01\x01"),
        TOKEN.into(),
        KEY_SET.into(),
    ];
    texts.map(String::into_bytes).into()
}
