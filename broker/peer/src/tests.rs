use std::io::ErrorKind;

use std::sync::Arc;
use std::time::Duration;

use evenkeel_disk::{DataDir, Volume};
use evenkeel_host::Socket;
use evenkeel_protocol::Secret;
use evenkeel_protocol::admission::ConnectionLimit;
use evenkeel_protocol::tls::{ClientTls, ServerTls};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::handshake::{self, Established};
use crate::message::encode;
use crate::*;

type Outcome = Result<Established, HandshakeError>;

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("localhost:{}", listener.local_addr().unwrap().port());
    (listener, address)
}

async fn next(listener: &TcpListener) -> Socket {
    listener.accept().await.unwrap().0.into()
}

async fn socket_pair() -> (TcpStream, Socket) {
    let (listener, _) = listen().await;
    (TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), next(&listener).await)
}

/// With a self-signed certificate for `localhost`.
fn tls(folder: &TempDir, stage: TlsStage) -> PeerTls {
    let (certificate, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
    if !key.exists() {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        std::fs::write(&certificate, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    }
    let server = ServerTls::from_files(&certificate, &key, |_| Ok(())).unwrap();
    PeerTls { server, client: ClientTls::from_ca_file(&certificate).unwrap(), stage }
}

fn secret(text: Option<&str>) -> PeerSecurity {
    PeerSecurity { secret: text.map(Secret::from), tls: None }
}

async fn meet(dialler: &PeerSecurity, acceptor: &PeerSecurity) -> (Outcome, Outcome) {
    meet_at(2, dialler, acceptor).await
}

async fn meet_at(
    level: u16,
    dialler: &PeerSecurity,
    acceptor: &PeerSecurity,
) -> (Outcome, Outcome) {
    let (listener, address) = listen().await;
    let accepting = async {
        let mut socket = next(&listener).await;
        assert_eq!(classify(&mut socket).await.unwrap(), Some(Channel::Control));
        handshake::accept(socket, acceptor).await
    };
    tokio::join!(handshake::dial(&address, Channel::Control, level, dialler), accepting)
}

#[tokio::test]
async fn brokers_meet_only_with_the_same_secret() {
    let secrets = [None, Some("one"), Some("two")];
    for (ours, theirs) in secrets.iter().flat_map(|ours| secrets.map(|theirs| (*ours, theirs))) {
        for level in [1, 2] {
            match meet_at(level, &secret(ours), &secret(theirs)).await {
                (Ok(_), Ok(_)) => assert_eq!(ours, theirs),
                (Err(HandshakeError::WrongSecret), Err(HandshakeError::WrongSecret)) => {
                    assert_ne!(ours, theirs)
                }
                other => panic!("{ours:?} to {theirs:?}: {other:?}"),
            }
        }
    }
}

#[tokio::test]
async fn until_finalization_a_dial_opens_as_release_0_1_does() {
    for (level, opening) in [(1, b"EVKL\x01\x01\0\0\0\x20"), (2, b"EVKL\x02\x01\0\0\0\x22")] {
        let (listener, address) = listen().await;
        let reading = async {
            let mut bytes = [0; 10];
            listener.accept().await.unwrap().0.read_exact(&mut bytes).await.unwrap();
            bytes
        };
        let security = secret(None);
        let (_, bytes) =
            tokio::join!(handshake::dial(&address, Channel::Raft, level, &security), reading);
        assert_eq!(&bytes, opening);
    }
}

#[tokio::test]
async fn a_later_release_is_let_in_if_it_still_speaks_our_version_and_else_told_ours() {
    for (oldest, is_welcome) in [(2_u16, true), (3, false)] {
        let (mut client, server) = socket_pair().await;
        let dialling = async {
            send(&mut client, &([7_u8; 32], oldest, 4_u16, "a later field")).await.unwrap();
            send(&mut client, &None::<Vec<u8>>).await.unwrap();
            receive::<([u8; 32], u16, u16)>(&mut client, 100).await.unwrap()
        };
        let security = secret(None);
        let ((_, first, last), accepted) =
            tokio::join!(dialling, handshake::accept(server, &security));
        assert_eq!((first, last), (2, 2));
        match accepted {
            Ok(_) => assert!(is_welcome),
            Err(error) => assert!(!is_welcome && error.to_string().contains("3..=4"), "{error}"),
        }
    }
}

#[tokio::test]
async fn an_acceptor_that_echoes_the_proof_is_not_believed() {
    let (listener, address) = listen().await;
    let echoing = async {
        let mut socket = next(&listener).await;
        classify(&mut socket).await.unwrap();
        let offer: ([u8; 32], u16, u16) = receive(&mut socket, 100).await.unwrap();
        send(&mut socket, &offer).await.unwrap();
        let proof: Option<Vec<u8>> = receive(&mut socket, 100).await.unwrap();
        send(&mut socket, &Some(proof)).await.unwrap();
    };
    let security = secret(Some("one"));
    let (dialled, ()) =
        tokio::join!(handshake::dial(&address, Channel::Raft, 2, &security), echoing);
    assert!(matches!(dialled, Err(HandshakeError::WrongSecret)), "{dialled:?}");
}

#[tokio::test]
async fn neighbouring_stages_of_turning_tls_on_work_together() {
    let folder = TempDir::new().unwrap();
    let stages = [None, Some(TlsStage::Accept), Some(TlsStage::Dial), Some(TlsStage::Require)].map(
        |stage| PeerSecurity {
            secret: Some("one".into()),
            tls: stage.map(|stage| tls(&folder, stage)),
        },
    );
    for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2), (3, 3)] {
        let (dialled, accepted) = meet(&stages[from], &stages[to]).await;
        let (mut dialled, mut accepted) = (dialled.unwrap().stream, accepted.unwrap().stream);
        assert_eq!(dialled.is_tls(), from >= 2);
        send(&mut dialled, "hello").await.unwrap();
        assert_eq!(receive::<String>(&mut accepted, 6).await.unwrap(), "hello");
    }
    let outcome = meet(&stages[1], &stages[3]).await;
    assert!(
        matches!(outcome, (Err(HandshakeError::Io(_)), Err(HandshakeError::TlsRequired))),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn only_a_port_that_nobody_listens_on_counts_as_refused() {
    let bound = TcpSocket::new_v4().unwrap();
    bound.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (address, security) = (bound.local_addr().unwrap().to_string(), secret(None));
    let dialled = handshake::dial(&address, Channel::Raft, 2, &security).await;
    assert!(matches!(dialled, Err(HandshakeError::Refused)));

    let listener = bound.listen(1).unwrap();
    let hanging_up = async { drop(listener.accept().await) };
    let (dialled, ()) =
        tokio::join!(handshake::dial(&address, Channel::Raft, 2, &security), hanging_up);
    assert!(!matches!(dialled.unwrap_err(), HandshakeError::Refused));
}

#[tokio::test]
async fn classifying_leaves_a_kafka_request_unread() {
    let (mut client, mut server) = socket_pair().await;
    client.write_u32(42).await.unwrap();
    assert_eq!(classify(&mut server).await.unwrap(), None);
    assert_eq!(server.read_u32().await.unwrap(), 42);
}

#[tokio::test]
async fn a_preamble_of_a_newer_format_is_refused_by_its_number() {
    let (mut client, mut server) = socket_pair().await;
    client.write_all(b"EVKL\x09\x01").await.unwrap();
    assert!(classify(&mut server).await.unwrap_err().to_string().contains("format 9"));
}

#[tokio::test]
async fn a_message_over_the_limit_is_refused() {
    let frame = encode("hello").unwrap();
    let error = receive::<String>(&mut &frame[..], 5).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}

#[tokio::test]
async fn a_hang_up_is_told_from_a_mismatch() {
    let folder = TempDir::new().unwrap();
    let tls = tls(&folder, TlsStage::Require);
    let secured = PeerSecurity { secret: None, tls: Some(tls) };
    let refused = meet(&secured, &secret(None)).await.1.unwrap_err();
    assert!(matches!(refused, HandshakeError::TlsUnavailable), "{refused:?}");
    assert_eq!(std::io::Error::from(refused).kind(), ErrorKind::PermissionDenied);

    let (mut client, server) = socket_pair().await;
    client.write_all(b"\x16\x03").await.unwrap();
    drop(client);
    let cut_off = handshake::accept(server, &secured).await.unwrap_err();
    assert_eq!(std::io::Error::from(cut_off).kind(), ErrorKind::UnexpectedEof);
}

#[derive(Serialize, Deserialize)]
struct Double(u8);

impl Rpc for Double {
    type Response = u8;
    const CHANNEL: Channel = Channel::Repair;
    const SILENCE_LIMIT: Duration = Duration::from_secs(30);
}

fn peers(folder: &TempDir, node: i32, level: u16, address: &str) -> Arc<Peers> {
    let path = folder.path().join(node.to_string());
    let volume = Volume::new(Arc::new(evenkeel_log::OsDisk), &path, 8).unwrap();
    let dir = DataDir::open(volume, node, None).unwrap();
    dir.raise_format_level(level).unwrap();
    Peers::new(Arc::new(dir), Some(address.into()), None, PeerSecurity::default())
}

#[tokio::test]
async fn calls_share_a_connection_once_finalized_and_before_that_have_one_each() {
    #[derive(Serialize, Deserialize)]
    struct Meet;
    impl Rpc for Meet {
        type Response = ();
        const CHANNEL: Channel = Channel::Control;
        const SILENCE_LIMIT: Duration = Duration::from_secs(30);
    }
    for (level, connections) in [(1, 3), (2, 1)] {
        let (folder, (listener, address)) = (TempDir::new().unwrap(), listen().await);
        let (caller, callee) = (peers(&folder, 0, level, "-"), peers(&folder, 1, level, &address));
        let (limit, mut accepted) = (ConnectionLimit::new(8), 0);
        let serving = async {
            loop {
                let mut socket = next(&listener).await;
                let channel = classify(&mut socket).await.unwrap().unwrap();
                let admission = limit.admit([127, 0, 0, 1].into()).0;
                let inbound = callee.accept(channel, socket, admission).await.unwrap().unwrap();
                accepted += usize::from(channel == Channel::Repair);
                tokio::spawn(inbound.serve(async |Double(number)| 2 * number));
            }
        };
        let calling = async {
            let (_, hello) = caller.meet::<Meet>(&address).await.unwrap();
            let links = Links::new(caller.clone());
            for number in 1..=3 {
                assert_eq!(links.call(hello.id, Double(number)).await.unwrap(), 2 * number);
            }
        };
        tokio::select! {
            () = calling => assert_eq!(accepted, connections),
            () = serving => {}
        }
    }
}

#[tokio::test]
async fn a_process_is_gone_if_a_proxy_hangs_up_in_its_place_every_time() {
    let (folder, (listener, address)) = (TempDir::new().unwrap(), listen().await);
    let (caller, callee) = (peers(&folder, 0, 2, "-"), peers(&folder, 1, 2, &address));
    let limit = ConnectionLimit::new(8);
    for (hang_ups, is_gone) in [(3, false), (4, true)] {
        let serving = async {
            for _ in 0..hang_ups {
                drop(next(&listener).await);
            }
            let mut socket = next(&listener).await;
            let channel = classify(&mut socket).await.unwrap().unwrap();
            let _open = callee.accept(channel, socket, limit.admit([127, 0, 0, 1].into()).0).await;
            std::future::pending::<()>().await
        };
        tokio::select! {
            found = caller.is_gone(callee.hello().incarnation, &address) => assert_eq!(found, is_gone),
            () = serving => {}
        }
    }
}
