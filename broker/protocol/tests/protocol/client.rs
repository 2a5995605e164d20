use std::time::Duration;

use evenkeel_protocol::client::{ClientConfig, Connection, Error, Login};
use evenkeel_protocol::sasl::{Mechanism, ServerSession};
use evenkeel_protocol::scram::{Algorithm, Credential};
use evenkeel_protocol::tls::ServerTls;
use evenkeel_protocol::{FrameReader, Stream, decode_request, encode_response, parse_request};
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::*;
use tokio::io::AsyncWriteExt;

use crate::support::{Pki, listen};

/// Serves one connection as an old broker would. It answers Metadata with the user as the cluster
/// id, Heartbeat with a wrong correlation id, DescribeCluster by hanging up, and the rest never.
async fn broker(tls: Option<ServerTls>) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        let (socket, _) = listener.accept().await?;
        let stream = match tls {
            Some(tls) => tls.accept(socket).await?,
            None => Stream::plain(socket)?,
        };
        let mut frames = FrameReader::new(stream, 1 << 20);
        let mut session = ServerSession::new(Mechanism::PASSWORDS, "decoy".into());
        let lookup =
            |user: &str, algorithm| (user == "ann").then(|| Credential::new(algorithm, "pencil"));
        while let Some(frame) = frames.next().await? {
            let (header, body) = parse_request(frame).unwrap();
            let (id, version) = (header.correlation_id, header.version);
            let answer = match header.api_key {
                ApiKey::ApiVersions if version > 2 => {
                    encode_response(id, 0, &ApiVersionsResponse::default().with_error_code(35))
                }
                ApiKey::ApiVersions => {
                    let apis = [(3, 5), (12, 0), (16, 99), (17, 1), (36, 1)].map(|(key, max)| {
                        ApiVersion::default().with_api_key(key).with_max_version(max)
                    });
                    encode_response(
                        id,
                        version,
                        &ApiVersionsResponse::default().with_api_keys(apis.into()),
                    )
                }
                ApiKey::SaslHandshake => encode_response(
                    id,
                    version,
                    &session.handshake(&decode_request(body, version).unwrap(), version),
                ),
                ApiKey::SaslAuthenticate => encode_response(
                    id,
                    version,
                    &session.authenticate(&decode_request(body, version).unwrap(), &lookup),
                ),
                ApiKey::Metadata => {
                    let user = session.user().map(|user| user.to_owned().into());
                    encode_response(id, version, &MetadataResponse::default().with_cluster_id(user))
                }
                ApiKey::Heartbeat => {
                    encode_response(id + 1, version, &HeartbeatResponse::default())
                }
                ApiKey::DescribeCluster => break,
                _ => continue,
            };
            frames.get_mut().write_all(&answer.unwrap()).await?;
            frames.get_mut().flush().await?;
        }
        std::io::Result::Ok(())
    });
    address
}

async fn connect() -> Connection {
    Connection::connect(&broker(None).await, &ClientConfig::default()).await.unwrap()
}

#[tokio::test]
async fn versions_are_agreed_with_a_broker_that_finds_our_api_versions_too_new() {
    let mut connection = connect().await;
    assert_eq!(connection.version_of::<MetadataRequest>(), Some(5));
    assert_eq!(connection.version_of::<ListGroupsRequest>(), Some(5));
    let error = connection.send(&DescribeQuorumRequest::default()).await.unwrap_err();
    assert!(!error.is_retriable() && error.to_string().contains("DescribeQuorum"), "{error}");
    connection.send(&MetadataRequest::default()).await.unwrap();
}

#[tokio::test]
async fn every_mechanism_logs_in_with_the_right_password_alone() {
    let pki = Pki::new();
    for &mechanism in Mechanism::PASSWORDS {
        for (user, password) in [("ann", "pencil"), ("ann", "pen"), ("bob", "pencil")] {
            let login = Login::with_password(mechanism, user, password);
            let config =
                ClientConfig { tls: Some(pki.client()), sasl: Some(login), ..Default::default() };
            match Connection::connect(&broker(Some(pki.server())).await, &config).await {
                Ok(mut connection) => {
                    assert_eq!((user, password), ("ann", "pencil"));
                    let metadata = connection.send(&MetadataRequest::default()).await.unwrap();
                    assert_eq!(metadata.cluster_id.as_deref(), Some("ann"));
                }
                Err(error) => {
                    assert_ne!((user, password), ("ann", "pencil"), "{error}");
                    assert!(!error.is_retriable());
                    assert!(
                        error.to_string().ends_with("invalid user name or password"),
                        "{error}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn a_call_that_timed_out_or_was_dropped_breaks_the_connection() {
    let unanswered = ListGroupsRequest::default();
    let mut timed_out = connect().await;
    timed_out.set_timeout(Duration::from_millis(1));
    assert!(matches!(timed_out.send(&unanswered).await, Err(Error::TimedOut { .. })));
    let mut dropped = connect().await;
    tokio::time::timeout(Duration::from_millis(1), dropped.send(&unanswered)).await.unwrap_err();
    for mut connection in [timed_out, dropped] {
        assert!(connection.is_broken());
        assert!(connection.send(&MetadataRequest::default()).await.unwrap_err().is_retriable());
    }
}

#[tokio::test]
async fn an_answer_to_another_request_is_refused() {
    let mut connection = connect().await;
    assert!(matches!(
        connection.send(&HeartbeatRequest::default()).await,
        Err(Error::Response { .. })
    ));
    assert!(connection.is_broken());
}

#[tokio::test]
async fn mistakes_about_tls_are_named_and_not_retriable() {
    let pki = Pki::new();
    let login = Login::with_password(Mechanism::Scram(Algorithm::Sha512), "ann", "pencil");
    for (tls, expected) in
        [(None, "speaks TLS"), (Some(Pki::new().client()), "none of the CAs has signed")]
    {
        let config = ClientConfig { tls, sasl: Some(login.clone()), ..Default::default() };
        let error =
            Connection::connect(&broker(Some(pki.server())).await, &config).await.unwrap_err();
        assert!(!error.is_retriable() && error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn hanging_up_on_the_first_request_hints_at_a_missing_login() {
    let (first, mut later) = (connect().await, connect().await);
    later.send(&MetadataRequest::default()).await.unwrap();
    for (mut connection, hinted) in [(first, true), (later, false)] {
        let error = connection.send_at(0, &DescribeClusterRequest::default()).await.unwrap_err();
        assert_eq!(error.to_string().contains("login"), hinted, "{error}");
    }
}
