use std::io::{ErrorKind, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use evenkeel_protocol::Stream;
use evenkeel_protocol::tls::{ClientTls, ServerTls};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{Pki, shake_hands, socket_pair};

async fn stream_pair(tls: bool) -> (Stream, Stream) {
    let (dialled, accepted) = socket_pair().await;
    if !tls {
        return (Stream::plain(dialled).unwrap(), Stream::plain(accepted).unwrap());
    }
    let pki = Pki::new();
    let (client, server) = (pki.client(), pki.server());
    tokio::try_join!(client.connect("localhost:1", dialled), server.accept(accepted)).unwrap()
}

#[tokio::test]
async fn headers_and_file_ranges_larger_than_the_socket_buffer_arrive_in_order() {
    let contents = (0..251).collect::<Vec<u8>>().repeat(40_000);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&contents).unwrap();
    for tls in [false, true] {
        let (mut client, server) = stream_pair(tls).await;
        assert!(server.is_tls() == tls && server.socket().tcp().unwrap().nodelay().unwrap());
        let (_read, mut write) = server.into_split();
        let sending = async {
            write.write_more(b"head").await?;
            let is_sent = write.send_file(file.as_fd(), 7, contents.len() - 10).await?;
            assert_eq!(is_sent, !tls);
            if tls {
                write.write_all(&contents[7..contents.len() - 3]).await?;
            }
            write.write_all(&[&contents[..], b"tail"].concat()).await?;
            write.shutdown().await
        };
        let mut received = Vec::new();
        tokio::try_join!(sending, client.read_to_end(&mut received)).unwrap();
        assert!(
            received == [b"head", &contents[7..contents.len() - 3], &contents, b"tail"].concat()
        );
    }
}

#[tokio::test]
async fn a_file_that_was_truncated_fails_the_send() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"short").unwrap();
    let (_client, server) = stream_pair(false).await;
    let error = server.into_split().1.send_file(file.as_fd(), 0, 100).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
}

#[tokio::test]
async fn renewed_files_are_used_on_both_sides_without_a_restart() {
    let pki = Pki::new();
    let (client, server) = (pki.client(), pki.server());
    let stale = ClientTls::from_ca_pem(pki.text("ca.pem").as_bytes()).unwrap();
    assert!(shake_hands(&stale, &server, "localhost").await);
    pki.issue("server", &["renewed"]);
    let renewed = async {
        while !shake_hands(&client, &server, "renewed").await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), renewed).await.unwrap();
    assert!(!shake_hands(&stale, &server, "renewed").await);
}

#[tokio::test]
async fn the_common_name_counts_only_without_dns_names() {
    let pki = Pki::new();
    pki.issue("localhost", &["other"]);
    assert!(!shake_hands(&pki.client(), &pki.server(), "localhost").await);
    pki.issue("*.kafka.test", &[]);
    assert!(shake_hands(&pki.client(), &pki.server(), "b0.kafka.test").await);
    assert!(!shake_hands(&pki.client(), &pki.server(), "a.b0.kafka.test").await);
}

#[tokio::test]
async fn a_self_signed_authority_serves_as_its_own_certificate_until_it_expires() {
    for (last_year, accepted) in [(4000, true), (2001, false)] {
        let (pki, key) = (Pki::new(), rcgen::KeyPair::generate().unwrap());
        let mut params = rcgen::CertificateParams::new(["::1".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        pki.write("cert.pem", params.self_signed(&key).unwrap().pem());
        pki.write("key.pem", key.serialize_pem());
        assert!(!shake_hands(&pki.client(), &pki.server(), "[::1]").await);
        pki.write("ca.pem", pki.text("cert.pem"));
        assert_eq!(shake_hands(&pki.client(), &pki.server(), "[::1]").await, accepted);
        assert!(!shake_hands(&pki.client(), &pki.server(), "localhost").await);
    }
}

#[test]
fn a_key_of_another_certificate_is_refused_with_the_file_names() {
    let (one, other) = (Pki::new(), Pki::new());
    let error = ServerTls::from_files(
        &one.0.path().join("cert.pem"),
        &other.0.path().join("key.pem"),
        |_| Ok(()),
    );
    let error = error.unwrap_err().to_string();
    assert!(error.contains("key.pem: the private key doesn't belong"), "{error}");
}
