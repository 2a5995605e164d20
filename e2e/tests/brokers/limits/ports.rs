//! Strangers who fill the internal and HTTP ports keep nobody out.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Client, Cluster, PATIENCE, eventually};
use evenkeel_protocol::client::{ClientConfig, Connection};
use evenkeel_protocol::encode_request;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, MetadataRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

const SECRET: &str = "hush";

async fn stranger(address: &str, first_bytes: &[u8]) -> Result<TcpStream> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(first_bytes).await?;
    Ok(socket)
}

/// Reads until the broker closes the connection, and gives what it sent.
async fn until_closed(mut socket: TcpStream) -> Result<Vec<u8>> {
    let mut sent = Vec::new();
    // A reset closes it too.
    let _ = timeout(PATIENCE, socket.read_to_end(&mut sent)).await?;
    Ok(sent)
}

#[tokio::test]
async fn brokers_the_operator_and_probes_get_past_a_crowd_of_strangers() -> Result<()> {
    let mut cluster = Cluster::evenkeel(2).secret(SECRET).logins().prepare().await?;
    cluster.broker_mut(0).wrapper = vec!["prlimit".into(), "--nofile=512".into()];
    cluster.start_all().await?;
    let (internal, http) = (cluster.broker(0).internal_address(), cluster.broker(0).http_address());
    let config = cluster.config_for("evenkeel-cluster", SECRET);
    let mut early = Connection::connect(&internal, &config).await?;

    // Each stops at another step: no byte, half a preamble, each channel's handshake, a login.
    let mut openings = vec![Vec::new(), b"EV".to_vec()];
    openings.extend((1..=6).map(|channel| [&b"EVKL\x02"[..], &[channel]].concat()));
    openings.push(encode_request(0, "stranger", 0, &ApiVersionsRequest::default())?.to_vec());
    let mut crowd = Vec::new();
    for opening in openings.iter().cycle().take(630) {
        crowd.push(stranger(&internal, opening).await?);
        crowd.push(stranger(&http, &b"GET /metrics"[..opening.len().min(12)]).await?);
    }
    assert_eq!(cluster.broker(0).http_get("/livez").await?.0, 200);
    // A thirty-second of the descriptors may stay on each port.
    eventually("all others are evicted", async || {
        let evicted = cluster.metric(0, "evenkeel_evicted_connections_total").await?;
        ensure!(evicted >= 2.0 * (630.0 - 16.0), "only {evicted} are");
        Ok(())
    })
    .await?;

    early.send(&MetadataRequest::default()).await?;
    let newcomer = cluster.add_broker().await?;
    let operator = Client::new(&internal).with_config(config);
    operator.create_topic_on("orders", &[&[0, 1, newcomer]], &[]).await?;
    assert_eq!(cluster.client().produce("orders", 0, &["replicated"]).await?, 0);
    let log = cluster.broker(0).log();
    assert!(!log.contains("Too many open files"), "{log}");
    Ok(())
}

#[tokio::test]
async fn an_http_request_has_a_limit_in_time_and_in_size() -> Result<()> {
    let cluster = Cluster::evenkeel(1).set("connections.max.idle.ms", 2000).start().await?;
    let http = cluster.broker(0).http_address();
    let unfinished = stranger(&http, b"GET /livez HTTP/1.1\r\n").await?;
    let long = format!("GET /livez HTTP/1.0\r\nPadding: {}\r\n\r\n", "x".repeat(40_000));
    for socket in [stranger(&http, long.as_bytes()).await?, unfinished] {
        assert_eq!(until_closed(socket).await?, b"");
    }
    Ok(())
}

#[tokio::test]
async fn without_a_login_the_internal_port_answers_only_what_leads_to_one() -> Result<()> {
    let cluster = Cluster::evenkeel(1).logins().start().await?;
    let internal = cluster.broker(0).internal_address();
    let served = Connection::connect(&internal, &ClientConfig::default()).await?.versions().clone();
    let open = [ApiKey::ApiVersions, ApiKey::SaslHandshake, ApiKey::SaslAuthenticate];
    for (key, versions) in served.iter().filter(|it| !open.map(|key| key as i16).contains(it.0)) {
        // A header is enough: the body is never looked at.
        let header = [&[0, 0, 0, 11][..], &key.to_be_bytes(), &versions.max.to_be_bytes(), &[0; 7]];
        assert_eq!(until_closed(stranger(&internal, &header.concat()).await?).await?, b"");
        let api = ApiKey::try_from(*key).expect("it is advertised");
        cluster.wait_for_log(0, &format!("{api:?} came before a login")).await?;
    }
    Ok(())
}
