//! Byte-rate quotas. These tests state only how long something must at least take.

use std::time::{Duration, Instant};

use anyhow::Result;
use evenkeel_e2e::client::{check, encode_batch, record, text};
use evenkeel_e2e::{Client, Cluster};
use evenkeel_metadata::access::{Operation, Resource};
use evenkeel_protocol::client::{ClientConfig, Connection};
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{AlterClientQuotasRequest, MetadataRequest};

use super::rows::{fetch, produce};
use super::user;

/// Sets a quota, or with a rate of 0 removes it, through broker 0.
pub async fn set_quota(
    cluster: &Cluster,
    entity: (&str, Option<&str>),
    key: &str,
    rate: u32,
) -> Result<()> {
    let entity =
        EntityData::default().with_entity_type(text(entity.0)).with_entity_name(entity.1.map(text));
    let change =
        OpData::default().with_key(text(key)).with_value(rate.into()).with_remove(rate == 0);
    let entry = EntryData::default().with_entity(vec![entity]).with_ops(vec![change]);
    let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
    let answer = &cluster.client().connect_to(0).await?.send(&request).await?.entries[0];
    check(answer.error_code, answer.error_message.as_ref())
}

/// Writes with `acks=all`, and gives the answer's throttle time.
async fn write(connection: &mut Connection, bytes: usize) -> Result<Duration> {
    let mut request = produce("orders");
    request.topic_data[0].partition_data[0].records = Some(encode_batch([record(vec![0; bytes])]));
    let answer = connection.send_at(11, &request).await?;
    check(answer.responses[0].partition_responses[0].error_code, None)?;
    Ok(Duration::from_millis(answer.throttle_time_ms as u64))
}

#[tokio::test]
async fn a_user_over_its_quota_is_told_so_and_muted_while_replicas_and_others_go_on() -> Result<()>
{
    let cluster = Cluster::evenkeel(2).logins().start().await?;
    cluster.client().create_topic_on("orders", &[&[0, 1]], &[("min.insync.replicas", "2")]).await?;
    let grants = [(Operation::Write, Resource::Topic("orders"))];
    let (ann, bob) = (user(&cluster, "ann", &grants).await?, user(&cluster, "bob", &grants).await?);
    // If followers counted as consumers, no write below would be acknowledged.
    for kind in ["user", "client-id"] {
        set_quota(&cluster, (kind, None), "consumer_byte_rate", 1).await?;
    }
    let mut first = ann.connect_to(0).await?;
    assert_eq!(write(&mut first, 500_000).await?, Duration::ZERO);

    set_quota(&cluster, ("user", Some("ann")), "producer_byte_rate", 100_000).await?;
    let began = Instant::now();
    let throttle = write(&mut first, 200_000).await?;
    assert!((1000..1100).contains(&throttle.as_millis()), "{throttle:?}");
    first.send(&MetadataRequest::default()).await?;
    assert!(began.elapsed() >= throttle, "a client that ignores the throttle waits all the same");

    set_quota(&cluster, ("user", Some("ann")), "producer_byte_rate", 100).await?;
    assert!(write(&mut first, 500_000).await? > Duration::from_secs(4000));
    assert!(write(&mut ann.connect_to(0).await?, 1).await? > Duration::from_secs(4000));
    assert_eq!(write(&mut bob.connect_to(0).await?, 500_000).await?, Duration::ZERO);
    set_quota(&cluster, ("user", Some("ann")), "producer_byte_rate", 0).await?;
    assert_eq!(write(&mut first, 500_000).await?, Duration::ZERO);
    Ok(())
}

#[tokio::test]
async fn without_logins_each_client_id_reads_at_its_rate_over_any_connections() -> Result<()> {
    let cluster = Cluster::evenkeel(1).start().await?;
    cluster.client().create_topic("orders", 1, 1, &[]).await?;
    for _ in 0..4 {
        cluster.client().produce("orders", 0, &[vec![0; 100_000]]).await?;
    }
    set_quota(&cluster, ("client-id", None), "consumer_byte_rate", 150_000).await?;
    let named = |id: &str| {
        let config = ClientConfig { client_id: id.into(), ..ClientConfig::default() };
        Client::new(&cluster.bootstrap()).with_config(config)
    };
    let began = Instant::now();
    for offset in 0..4 {
        let answer = named("greedy").connect().await?.send_at(12, &fetch("orders", offset)).await?;
        let records = answer.responses[0].partitions[0].records.as_ref().map_or(0, |it| it.len());
        assert!((100_000..=150_000).contains(&records), "a second's worth, not {records}");
    }
    // The last read waited until the 300 kB before it, less a second's burst, were paid for.
    assert!(began.elapsed() >= Duration::from_secs(1));

    set_quota(&cluster, ("client-id", Some("slow")), "consumer_byte_rate", 100).await?;
    for (id, is_throttled) in [("slow", true), ("other", false)] {
        let answer = named(id).connect().await?.send_at(12, &fetch("orders", 3)).await?;
        assert_eq!(answer.throttle_time_ms > 0, is_throttled, "{id}");
    }
    Ok(())
}
