//! Data directories that a release wrote open whole.
//!
//! `e2e/releases/` has three brokers' directories for each release, and what that release itself
//! read from them. `cargo test --test brokers store_the_last_release -- --ignored` adds a pair.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::client::{
    Generation, Producer, check, encode_batch, produce_to, record, text, topic_name,
};
use evenkeel_e2e::{Client, Cluster, eventually, last_release, repo_path, run, values};
use evenkeel_metadata::access::{Operation, Permission, Resource};
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::*;
use kafka_protocol::records::Record;

use super::{BROKER_RESOURCE, TOPIC_RESOURCE, configs_of, old_broker, write_a_snapshot};
use crate::security::{acl, credential};

const PASSWORD: &str = "the-shops-own-words";
const TOPICS: [&str; 4] = ["orders", "prices", "ledger", "empty"];

/// Nothing expires, however old the directories become.
async fn three_brokers(program: Option<&Path>) -> Result<Cluster> {
    let builder = Cluster::evenkeel(3)
        .logins()
        .set("log.cleaner.backoff.ms", 20)
        .set("log.retention.ms", -1)
        .set("offsets.retention.minutes", i32::MAX)
        .set("offsets.topic.num.partitions", 2)
        .set("transaction.state.log.num.partitions", 2);
    let mut cluster = builder.prepare().await?;
    (0..3).for_each(|id| cluster.broker_mut(id).program = program.map(Into::into));
    Ok(cluster)
}

async fn fill_topics(client: &Client) -> Result<()> {
    client.create_topic("empty", 1, 3, &[]).await?;
    client.create_topic("deleted", 1, 3, &[]).await?;
    client.delete_topic("deleted").await?;
    client.create_topic("orders", 3, 3, &[("segment.bytes", "1024")]).await?;
    write_a_snapshot(client, "orders").await?;
    for number in 0..90 {
        client.produce("orders", number % 3, &[format!("order-{number}")]).await?;
    }
    let first_five = delete_records_request::DeleteRecordsPartition::default().with_offset(5);
    let topic = delete_records_request::DeleteRecordsTopic::default()
        .with_name(topic_name("orders"))
        .with_partitions(vec![first_five]);
    let request = DeleteRecordsRequest::default().with_timeout_ms(30_000).with_topics(vec![topic]);
    let answer = client.leader_connection("orders", 0).await?.send(&request).await?;
    check(answer.topics[0].partitions[0].error_code, None)?;

    let eager =
        [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0"), ("segment.ms", "1")];
    client.create_topic_on("prices", &[&[2, 0, 1]], &eager).await?;
    let mut leader = client.leader_connection("prices", 0).await?;
    for number in 0..12 {
        let key = Some(format!("item-{}", number % 4).into());
        let batch = encode_batch([Record { key, ..record(format!("price-{number}")) }]);
        produce_to(&mut leader, "prices", 0, -1, batch).await?;
    }
    eventually("one price of each item is left", async || {
        ensure!(client.read_all("prices", 0).await?.len() == 4);
        Ok(())
    })
    .await
}

/// An offset, and three transactions with offsets of their own: committed, aborted and open.
async fn fill_groups(client: &Client) -> Result<()> {
    eventually("the group commits", async || client.commit_offset("shop", "orders", 7).await)
        .await?;
    client.create_topic_on("ledger", &[&[2, 1, 0]], &[]).await?;
    for (name, end) in [("committed", Some(true)), ("aborted", Some(false)), ("open", None)] {
        let mut producer = Producer::start(client, name, Generation::Second).await?;
        producer.write("ledger", 0).await?;
        check(producer.send_offsets(&producer.offset_request(name, "orders", 9)).await?, None)?;
        if let Some(commit) = end {
            check(producer.end(commit).await?, None)?;
            producer.state().await?;
        }
    }
    Ok(())
}

async fn fill_access(client: &Client) -> Result<()> {
    let mut broker = client.connect().await?;
    let user = vec![credential("shop", PASSWORD)];
    let user = AlterUserScramCredentialsRequest::default().with_upsertions(user);
    check(broker.send(&user).await?.results[0].error_code, None)?;
    let read = acl("shop", Permission::Allow, (Operation::Read, Resource::Topic("orders")));
    let read = CreateAclsRequest::default().with_creations(vec![read]);
    check(broker.send(&read).await?.results[0].error_code, None)?;
    let shop = EntityData::default().with_entity_type(text("user"));
    let rate = OpData::default().with_key(text("consumer_byte_rate")).with_value(1e7);
    let quota = EntryData::default()
        .with_entity(vec![shop.with_entity_name(Some(text("shop")))])
        .with_ops(vec![rate]);
    let quota = AlterClientQuotasRequest::default().with_entries(vec![quota]);
    check(broker.send(&quota).await?.entries[0].error_code, None)?;
    client.set_broker_configs(None, &[("message.max.bytes", "2000000")]).await?;
    client.set_broker_configs(Some(1), &[("max.connections", "900")]).await
}

/// Starts the brokers on a release's directories, and says all that they hold.
async fn open(cluster: &mut Cluster, archive: &Path) -> Result<String> {
    let mut unpack = Command::new("tar");
    unpack.args(["--no-same-owner", "-xzf"]).arg(archive).arg("-C").arg(cluster.dir());
    run(unpack).await?;
    cluster.start_all().await?;
    // The open transaction times out one day. Its producer's return has the same effect now.
    Producer::start(&cluster.client(), "open", Generation::Second).await?;
    Ok(describe_records(cluster).await? + &describe_settings(cluster).await?)
}

async fn describe_records(cluster: &Cluster) -> Result<String> {
    let (client, mut text) = (cluster.client(), String::new());
    let metadata = client.metadata(None).await?;
    writeln!(text, "cluster {}", metadata.cluster_id.context("no cluster id")?)?;
    for topic in metadata.topics {
        writeln!(text, "topic {} {}", topic.name.context("no name")?.0, topic.topic_id)?;
    }
    for topic in TOPICS {
        for (index, partition) in (0..).zip(client.wait_until_in_sync(topic).await?) {
            let records = client.read_all(topic, index).await?;
            writeln!(text, "{topic}-{index} on {:?}", partition.replicas)?;
            for (record, value) in records.iter().zip(values(&records)) {
                writeln!(
                    text,
                    "  {} {} {:?} {value}",
                    record.offset, record.timestamp, record.key
                )?;
            }
        }
    }
    client.wait_until_stable("ledger").await?;
    let committed_only = crate::security::fetch("ledger", 0).with_isolation_level(1);
    let answer = client.leader_connection("ledger", 0).await?.send_at(12, &committed_only).await?;
    for aborted in answer.responses[0].partitions[0].aborted_transactions.iter().flatten() {
        writeln!(text, "aborted in ledger-0 from {}", aborted.first_offset)?;
    }
    for group in ["shop", "committed", "aborted", "open"] {
        let read = async || client.committed_offsets(group, "orders").await;
        writeln!(text, "group {group} at {:?}", eventually("it is loaded", read).await?)?;
    }
    Ok(text)
}

async fn describe_settings(cluster: &Cluster) -> Result<String> {
    const ANY: i8 = 1;
    const LAST_DYNAMIC_SOURCE: i8 = 3;
    let (mut broker, mut said) = (cluster.client().connect_to(1).await?, String::new());
    let owners = TOPICS.map(|topic| (TOPIC_RESOURCE, topic));
    for (kind, name) in owners.into_iter().chain([(BROKER_RESOURCE, ""), (BROKER_RESOURCE, "1")]) {
        let configs = configs_of(&mut broker, kind, name).await?;
        for config in configs.iter().filter(|it| it.config_source <= LAST_DYNAMIC_SOURCE) {
            let value = config.value.as_deref().unwrap_or_default();
            writeln!(said, "config of {name:?}: {}={value}", config.name)?;
        }
    }
    let acls = DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(ANY)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY);
    for resource in broker.send(&acls).await?.resources {
        for acl in resource.acls {
            let name = &resource.resource_name;
            writeln!(said, "{} has operation {} on {name}", acl.principal, acl.operation)?;
        }
    }
    for quota in
        broker.send(&DescribeClientQuotasRequest::default()).await?.entries.iter().flatten()
    {
        let (user, limit) = (&quota.entity[0].entity_name, &quota.values[0]);
        writeln!(said, "quota of {user:?}: {}={}", limit.key, limit.value)?;
    }
    let read = cluster.client_as("shop", PASSWORD).read_all("orders", 1).await?;
    writeln!(said, "shop logs in and reads {} records", read.len())?;
    Ok(said)
}

#[tokio::test]
async fn what_release_0_1_stored_opens_whole_and_stays_so_through_finalization() -> Result<()> {
    let expected = fs::read_to_string(repo_path("e2e/releases/0.1.0.txt"))?;
    let mut cluster = three_brokers(None).await?;
    assert_eq!(open(&mut cluster, &repo_path("e2e/releases/0.1.0.tar.gz")).await?, expected);
    assert_eq!(cluster.client().format_level().await?, Some(1));

    cluster.client().finalize(2, false).await?;
    cluster.kill_all()?;
    cluster.start_all().await?;
    assert_eq!(describe_records(&cluster).await? + &describe_settings(&cluster).await?, expected);
    cluster.client().produce("orders", 0, &["new"]).await.map(drop)
}

#[tokio::test]
#[ignore = "it writes to e2e/releases/, once for each release"]
async fn store_the_last_release() -> Result<()> {
    let (Some(release), Some(old)) = (last_release()?, old_broker()?) else { return Ok(()) };
    let manifest = fs::read_to_string(release.join("source/Cargo.toml"))?;
    let version = manifest.lines().find_map(|line| line.strip_prefix("version = "));
    let name = format!("e2e/releases/{}", version.context("no version")?.trim_matches('"'));
    let archive = repo_path(&format!("{name}.tar.gz"));

    let mut cluster = three_brokers(Some(&old)).await?;
    cluster.start_all().await?;
    let client = cluster.client();
    fill_topics(&client).await?;
    fill_groups(&client).await?;
    fill_access(&client).await?;
    cluster.kill(2)?;
    cluster.stop(1).await?;
    cluster.stop(0).await?;
    let mut pack = Command::new("tar");
    pack.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-czf"]).arg(&archive);
    pack.arg("-C").arg(cluster.dir()).args(["broker-0", "broker-1", "broker-2"]);
    run(pack).await?;

    let held = open(&mut three_brokers(Some(&old)).await?, &archive).await?;
    Ok(fs::write(repo_path(&format!("{name}.txt")), held)?)
}
