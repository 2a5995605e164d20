//! A restore, rehearsed beside its source, brings back who may do what along with the records.

use anyhow::Result;
use evenkeel_e2e::client::{encode_batch, produce_to, record};
use evenkeel_e2e::{Cluster, Minio, kafka_error, values};
use evenkeel_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeClientQuotasRequest;

use super::quotas::set_quota;
use super::{PASSWORD, user};

#[tokio::test]
async fn a_smaller_cluster_is_restored_with_users_and_settings_and_leaves_its_source_alone()
-> Result<()> {
    let minio = Minio::start().await?;
    let brokers = |count| {
        let builder = Cluster::evenkeel(count).logins().store(&minio).offloading_at_once();
        builder.set("offsets.topic.num.partitions", 1)
    };
    let source = brokers(3).start().await?;
    let client = source.client();
    client.create_topic("orders", 1, 3, &[("max.message.bytes", "2000")]).await?;
    client.create_topic("table", 1, 3, &[("cleanup.policy", "compact")]).await?;
    client.produce("orders", 0, &["a", "b", "c"]).await?;
    let mut keyed = record("value");
    keyed.key = Some("key".into());
    let mut leader = client.leader_connection("table", 0).await?;
    produce_to(&mut leader, "table", 0, -1, encode_batch([keyed])).await?;
    client.commit_offset("billing", "orders", 2).await?;
    client.commit_offset("ahead", "orders", 99).await?;
    user(&source, "ann", &[(Operation::Read, Resource::Topic("orders"))]).await?;
    set_quota(&source, ("user", Some("ann")), "consumer_byte_rate", 1_000_000).await?;
    source.wait_until_offloaded("orders").await?;
    source.wait_for_backup().await?;
    let id = source.id().await?;
    let objects = minio.objects(&format!("{id}/segments/")).await?;

    let mut restored = brokers(1).flags(&["--restore-from", "misspelt"]).prepare().await?;
    restored.spawn(0)?;
    restored.wait_for_log(0, &id).await?;
    assert!(restored.client().connect().await.is_err(), "no client sees a part of the backup");
    restored.kill(0)?;
    *restored.broker_mut(0).flags.last_mut().unwrap() = id.clone();
    restored.start_all().await?;

    let (admin, ann) = (restored.client(), restored.client_as("ann", PASSWORD));
    assert_ne!(restored.id().await?, id);
    assert_eq!(values(&ann.read_all("orders", 0).await?), ["a", "b", "c"]);
    let denied = ann.produce("orders", 0, &["d"]).await;
    assert_eq!(kafka_error(&denied), Some(ResponseError::TopicAuthorizationFailed));
    let too_large = admin.produce("orders", 0, &[[b'x'; 3000]]).await;
    assert_eq!(kafka_error(&too_large), Some(ResponseError::MessageTooLarge));
    assert_eq!(values(&admin.read_all("table", 0).await?), ["value"]);
    assert_eq!(admin.committed_offsets("billing", "orders").await?, [2]);
    assert_eq!(admin.committed_offsets("ahead", "orders").await?, [3]);
    let quotas = admin.connect().await?.send(&DescribeClientQuotasRequest::default()).await?;
    assert_eq!(quotas.entries.unwrap()[0].values[0].value, 1e6);

    assert_eq!(admin.produce("orders", 0, &["rehearsed"]).await?, 3);
    restored.wait_until_offloaded("orders").await?;
    admin.delete_topic("orders").await?;
    minio.wait_until_gone(&format!("{}/segments/", restored.id().await?)).await?;
    assert_eq!(minio.objects(&format!("{id}/segments/")).await?, objects);
    assert_eq!(values(&client.read_all("orders", 0).await?), ["a", "b", "c"]);
    Ok(())
}
