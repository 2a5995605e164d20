use std::io::ErrorKind;

use evenkeel_protocol::peer::{
    self, Channel, PeerError, PeerSecurity, PeerTls, Protocol, TlsStage,
};
use evenkeel_protocol::{Secret, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::support::{Pki, listen, socket_pair};

type Outcome = Result<Stream, PeerError>;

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
        let (mut socket, _) = listener.accept().await.unwrap();
        assert_eq!(peer::classify(&mut socket).await.unwrap(), Protocol::Peer(Channel::Control));
        peer::accept(socket, acceptor).await
    };
    tokio::join!(peer::dial(&address, Channel::Control, level, dialler), accepting)
}

#[tokio::test]
async fn brokers_meet_only_with_the_same_secret() {
    let secrets = [None, Some("one"), Some("two")];
    for (ours, theirs) in secrets.iter().flat_map(|ours| secrets.map(|theirs| (*ours, theirs))) {
        for level in [1, 2] {
            match meet_at(level, &secret(ours), &secret(theirs)).await {
                (Ok(_), Ok(_)) => assert_eq!(ours, theirs),
                (Err(PeerError::WrongSecret), Err(PeerError::WrongSecret)) => {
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
            tokio::join!(peer::dial(&address, Channel::Raft, level, &security), reading);
        assert_eq!(&bytes, opening);
    }
}

#[tokio::test]
async fn a_later_release_is_let_in_if_it_still_speaks_our_version_and_else_told_ours() {
    for (oldest, is_welcome) in [(2_u16, true), (3, false)] {
        let (mut client, server) = socket_pair().await;
        let dialling = async {
            peer::send(&mut client, &([7_u8; 32], oldest, 4_u16, "a later field")).await.unwrap();
            peer::send(&mut client, &None::<Vec<u8>>).await.unwrap();
            peer::receive::<([u8; 32], u16, u16)>(&mut client, 100).await.unwrap()
        };
        let security = secret(None);
        let ((_, first, last), accepted) = tokio::join!(dialling, peer::accept(server, &security));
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
        let (mut socket, _) = listener.accept().await.unwrap();
        peer::classify(&mut socket).await.unwrap();
        let offer: ([u8; 32], u16, u16) = peer::receive(&mut socket, 100).await.unwrap();
        peer::send(&mut socket, &offer).await.unwrap();
        let proof: Option<Vec<u8>> = peer::receive(&mut socket, 100).await.unwrap();
        peer::send(&mut socket, &Some(proof)).await.unwrap();
    };
    let security = secret(Some("one"));
    let (dialled, ()) = tokio::join!(peer::dial(&address, Channel::Raft, 2, &security), echoing);
    assert!(matches!(dialled, Err(PeerError::WrongSecret)), "{dialled:?}");
}

#[tokio::test]
async fn neighbouring_stages_of_turning_tls_on_work_together() {
    let pki = Pki::new();
    let stages = [None, Some(TlsStage::Accept), Some(TlsStage::Dial), Some(TlsStage::Require)].map(
        |stage| PeerSecurity {
            secret: Some("one".into()),
            tls: stage.map(|stage| PeerTls { server: pki.server(), client: pki.client(), stage }),
        },
    );
    for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 1), (2, 3), (3, 2), (3, 3)] {
        let (dialled, accepted) = meet(&stages[from], &stages[to]).await;
        let (mut dialled, mut accepted) = (dialled.unwrap(), accepted.unwrap());
        assert_eq!(dialled.is_tls(), from >= 2);
        peer::send(&mut dialled, "hello").await.unwrap();
        assert_eq!(peer::receive::<String>(&mut accepted, 6).await.unwrap(), "hello");
    }
    let outcome = meet(&stages[1], &stages[3]).await;
    assert!(matches!(outcome, (Err(PeerError::Io(_)), Err(PeerError::TlsRequired))), "{outcome:?}");
}

#[tokio::test]
async fn only_a_port_that_nobody_listens_on_counts_as_refused() {
    let bound = TcpSocket::new_v4().unwrap();
    bound.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (address, security) = (bound.local_addr().unwrap().to_string(), secret(None));
    let dialled = peer::dial(&address, Channel::Raft, 2, &security).await;
    assert!(matches!(dialled, Err(PeerError::Refused)));

    let listener = bound.listen(1).unwrap();
    let hanging_up = async { drop(listener.accept().await) };
    let (dialled, ()) = tokio::join!(peer::dial(&address, Channel::Raft, 2, &security), hanging_up);
    assert!(!matches!(dialled.unwrap_err(), PeerError::Refused));
}

#[tokio::test]
async fn classifying_leaves_a_kafka_request_unread() {
    let (mut client, mut server) = socket_pair().await;
    client.write_u32(42).await.unwrap();
    assert_eq!(peer::classify(&mut server).await.unwrap(), Protocol::Kafka);
    assert_eq!(server.read_u32().await.unwrap(), 42);
}

#[tokio::test]
async fn a_preamble_of_a_newer_format_is_refused_by_its_number() {
    let (mut client, mut server) = socket_pair().await;
    client.write_all(b"EVKL\x09\x01").await.unwrap();
    assert!(peer::classify(&mut server).await.unwrap_err().to_string().contains("format 9"));
}

#[tokio::test]
async fn a_message_over_the_limit_is_refused() {
    let frame = peer::encode("hello").unwrap();
    let error = peer::receive::<String>(&mut &frame[..], 5).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}

#[tokio::test]
async fn a_hang_up_is_told_from_a_mismatch() {
    let pki = Pki::new();
    let tls = PeerTls { server: pki.server(), client: pki.client(), stage: TlsStage::Require };
    let secured = PeerSecurity { secret: None, tls: Some(tls) };
    let refused = meet(&secured, &secret(None)).await.1.unwrap_err();
    assert!(matches!(refused, PeerError::TlsUnavailable), "{refused:?}");
    assert_eq!(std::io::Error::from(refused).kind(), ErrorKind::PermissionDenied);

    let (mut client, server) = socket_pair().await;
    client.write_all(b"\x16\x03").await.unwrap();
    drop(client);
    let cut_off = peer::accept(server, &secured).await.unwrap_err();
    assert_eq!(std::io::Error::from(cut_off).kind(), ErrorKind::UnexpectedEof);
}
