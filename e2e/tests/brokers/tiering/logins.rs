//! How a broker logs in to its store. The platform is a mock on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use evenkeel_e2e::{Cluster, Minio, values};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::wait_for_error;

#[tokio::test]
async fn a_wrong_key_or_bucket_is_reported_before_anything_is_written() -> Result<()> {
    let minio = Minio::start().await?;
    let builder = Cluster::evenkeel(1).store(&minio).offloading_at_once();
    let mut cluster = builder.variable("AWS_SECRET_ACCESS_KEY", "a-wrong-key").start().await?;
    wait_for_error(&cluster, 0, "SignatureDoesNotMatch").await?;
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    cluster.client().produce("orders", 0, &["kept"]).await?;

    cluster.broker_mut(0).variables = minio.login();
    let flags = std::mem::replace(
        &mut cluster.broker_mut(0).flags,
        vec!["--remote-url=s3://absent".into()],
    );
    cluster.restart(0).await?;
    wait_for_error(&cluster, 0, "NoSuchBucket").await?;

    cluster.broker_mut(0).flags = flags;
    cluster.restart(0).await?;
    cluster.wait_until_offloaded("orders").await?;
    assert_eq!(values(&cluster.client().read_all("orders", 0).await?), ["kept"]);
    let log = cluster.broker(0).log();
    assert!(!log.contains("a-wrong-key") && !log.contains(Minio::KEY), "{log}");
    Ok(())
}

/// Answers as the agent of EKS Pod Identity does, and counts its requests.
async fn hand_out_keys(listener: TcpListener, asked: Arc<AtomicUsize>) -> Result<()> {
    let keys = json!({
        "AccessKeyId": Minio::KEY_ID,
        "SecretAccessKey": Minio::KEY,
        "Token": "",
        "Expiration": "2999-01-01T00:00:00Z",
    });
    loop {
        let (mut socket, _) = listener.accept().await?;
        asked.fetch_add(1, Ordering::Relaxed);
        let mut request = [0; 4096];
        let count = socket.read(&mut request).await?;
        if String::from_utf8_lossy(&request[..count]).contains("the-pods-token") {
            let answer = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{keys}");
            socket.write_all(answer.as_bytes()).await?;
        }
    }
}

#[tokio::test]
async fn the_platform_is_asked_for_keys_only_when_the_flag_says_so() -> Result<()> {
    let (minio, listener) = (Minio::start().await?, TcpListener::bind("127.0.0.1:0").await?);
    let (platform, asked) =
        (format!("http://{}", listener.local_addr()?), Arc::<AtomicUsize>::default());
    tokio::spawn(hand_out_keys(listener, asked.clone()));
    let token = tempfile::NamedTempFile::new()?;
    std::fs::write(&token, "the-pods-token")?;
    let builder = Cluster::evenkeel(1)
        .offloading_at_once()
        .flags(&["--remote-url", Minio::URL])
        .variable("AWS_ENDPOINT", minio.endpoint())
        .variable("AWS_METADATA_ENDPOINT", &platform)
        .variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", &platform)
        .variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token.path().to_string_lossy());
    let mut cluster = builder.prepare().await?;
    cluster.spawn(0)?;
    assert_eq!(cluster.wait_for_exit(0).await?.code(), Some(2));
    assert!(cluster.broker(0).log().contains("set AWS_ACCESS_KEY_ID"));
    assert_eq!(asked.load(Ordering::Relaxed), 0);

    cluster.broker_mut(0).flags.push("--remote-workload-identity".into());
    cluster.start_all().await?;
    cluster.wait_for_backup().await?;
    assert_eq!(asked.load(Ordering::Relaxed), 1);
    Ok(())
}
