//! Brokers of the last release beside this one's, before and after the format level rises.

mod stored;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use evenkeel_e2e::client::{check, text};
use evenkeel_e2e::{BrokerId, Client, Cluster, eventually, last_release, values};
use evenkeel_metadata::config::{SETTINGS, Scope, Setting};
use evenkeel_protocol::client::Connection;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use crate::restores::outrun_the_log;

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
/// Enough changes to the metadata for a snapshot, and for the log's first entries to be dropped.
const CHANGES_FOR_A_SNAPSHOT: u32 = 520;

fn old_broker() -> Result<Option<PathBuf>> {
    Ok(last_release()?.map(|release| release.join("debug/evenkeel-broker")))
}

/// Three founders, of which those in `behind` run `old`.
async fn founded(old: &Path, behind: &[BrokerId]) -> Result<Cluster> {
    let mut cluster = Cluster::evenkeel(3).secret("hush").tls().prepare().await?;
    behind.iter().for_each(|&id| cluster.broker_mut(id).program = Some(old.into()));
    cluster.start_all().await?;
    Ok(cluster)
}

fn client_of(cluster: &Cluster, id: BrokerId) -> Client {
    Client::new(&cluster.broker(id).address()).with_config(cluster.client_config())
}

async fn write_a_snapshot(client: &Client, topic: &str) -> Result<()> {
    let mut broker = client.connect().await?;
    let resource = AlterConfigsResource::default()
        .with_resource_type(TOPIC_RESOURCE)
        .with_resource_name(text(topic));
    for change in 0..CHANGES_FOR_A_SNAPSHOT {
        let config = AlterableConfig::default()
            .with_name(text("segment.jitter.ms"))
            .with_value(Some(text(&change.to_string())));
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource.clone().with_configs(vec![config])]);
        check(broker.send(&request).await?.responses[0].error_code, None)?;
    }
    Ok(())
}

/// Fails if a config can be set at level 1 that this broker of the last release would not take.
async fn ensure_level_1_configs_are_known_to(
    cluster: &Cluster,
    id: BrokerId,
    topic: &str,
) -> Result<()> {
    let mut broker = client_of(cluster, id).connect().await?;
    for (kind, owner) in [(TOPIC_RESOURCE, topic), (BROKER_RESOURCE, &id.to_string())] {
        let known = configs_of(&mut broker, kind, owner).await?;
        let dynamic_name = |setting: &Setting| match kind {
            TOPIC_RESOURCE => setting.topic_name,
            _ => setting.broker_name.filter(|_| setting.scope != Scope::Static),
        };
        let is_taken =
            |it: &&Setting| it.since == 1 || kind == TOPIC_RESOURCE && it.was_kept_on_topics;
        for name in SETTINGS.iter().filter(is_taken).filter_map(dynamic_name) {
            let is_known = known.iter().any(|config| &*config.name == name && !config.read_only);
            ensure!(is_known, "{name} needs `.since(2)` in the table of configs");
        }
    }
    Ok(())
}

async fn configs_of(
    broker: &mut Connection,
    kind: i8,
    owner: &str,
) -> Result<Vec<DescribeConfigsResourceResult>> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(owner))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let result = broker.send(&request).await?.results.remove(0);
    check(result.error_code, result.error_message.as_ref()).map(|()| result.configs)
}

async fn wait_for_mark(cluster: &Cluster, id: BrokerId) -> Result<()> {
    eventually("the directory is marked as newer", async || {
        let identity = fs::read_to_string(cluster.broker(id).data_dir.join("evenkeel.json"))?;
        ensure!(identity.contains(r#""formatVersion": 2"#), "{identity}");
        Ok(())
    })
    .await
}

async fn assert_refused(cluster: &mut Cluster, id: BrokerId, old: &Path, why: &str) -> Result<()> {
    cluster.broker_mut(id).program = Some(old.into());
    cluster.spawn(id)?;
    assert_eq!(cluster.wait_for_exit(id).await?.code(), Some(1));
    let log = cluster.broker(id).log();
    assert!(log.lines().last().is_some_and(|line| line.contains(why)), "{log}");
    cluster.broker_mut(id).program = None;
    Ok(())
}

fn refusal(outcome: Result<()>) -> String {
    outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
}

#[tokio::test]
async fn mixed_founders_stay_at_level_1_until_none_is_behind() -> Result<()> {
    let Some(old) = old_broker()? else { return Ok(()) };
    // The first founder is the first controller, so each release has a turn as that.
    for behind in [0, 2] {
        let mut cluster = founded(&old, &[behind]).await?;
        let client = client_of(&cluster, 1);
        client.create_topic("orders", 1, 3, &[]).await?;
        client.produce("orders", 0, &["kept"]).await?;
        assert_eq!(client.format_level().await?, Some(1));

        let names_it = format!("Broker(s) [{behind}] do not support metadata.version 2");
        assert!(refusal(client.finalize(2, false).await).contains(&names_it));
        cluster.stop(behind).await?;
        assert!(refusal(client.finalize(2, false).await).contains(&names_it), "fenced or not");
        let node = [("broker.node", "a")];
        let too_new = refusal(client.set_broker_configs(Some(1), &node).await);
        assert!(too_new.contains("broker.node needs metadata.version 2"), "{too_new}");

        cluster.broker_mut(behind).program = None;
        cluster.start(behind).await?;
        client.finalize(2, true).await?;
        assert_eq!(client.format_level().await?, Some(1));
        client.finalize(2, false).await?;
        assert_eq!(client.format_level().await?, Some(2));
        client.set_broker_configs(Some(1), &node).await?;
        assert!(refusal(client.finalize(1, false).await).contains("can't be lowered"));
        assert_eq!(values(&client.read_all("orders", 0).await?), ["kept"]);
    }
    Ok(())
}

#[tokio::test]
async fn until_finalization_the_last_release_reads_all_that_this_one_stores_and_sends() -> Result<()>
{
    let Some(old) = old_broker()? else { return Ok(()) };
    let mut cluster = founded(&old, &[2]).await?;
    let client = client_of(&cluster, 0);
    let kept = [
        ("compression.gzip.level", "1"),
        ("compression.zstd.level", "1"),
        ("local.retention.bytes", "1"),
        ("local.retention.ms", "1"),
        ("remote.storage.enable", "false"),
        ("segment.jitter.ms", "1"),
    ];
    client.create_topic("orders", 1, 3, &kept).await?;
    ensure_level_1_configs_are_known_to(&cluster, 2, "orders").await?;
    client.create_topic("doomed", 1, 3, &[]).await?;
    client.delete_topic("doomed").await?;
    client.produce("orders", 0, &["kept"]).await?;
    outrun_the_log(&cluster, &client, "orders").await?;

    // A blank broker of either release is sent this one's snapshot.
    for program in [Some(old.clone()), None] {
        let id = cluster.prepare_broker()?;
        cluster.broker_mut(id).program = program;
        cluster.start(id).await?;
        cluster.wait_for_log(id, "installed a snapshot").await?;
    }
    cluster.stop(0).await?;
    cluster.kill_all()?;
    cluster.ids().into_iter().for_each(|id| cluster.broker_mut(id).program = Some(old.clone()));
    cluster.start_all().await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["kept"]);
    Ok(())
}

#[tokio::test]
async fn after_finalization_the_last_release_is_refused_and_this_one_catches_up() -> Result<()> {
    let Some(old) = old_broker()? else { return Ok(()) };
    let mut cluster = founded(&old, &[2]).await?;
    cluster.broker_mut(2).program = None;
    cluster.restart(2).await?;
    let client = client_of(&cluster, 0);
    client.create_topic("orders", 1, 3, &[]).await?;
    client.produce("orders", 0, &["kept"]).await?;
    cluster.stop(2).await?;
    client.finalize(2, false).await?;

    // Broker 2 was away, so only the controller can tell it.
    let by_controller = "metadata.version is finalized at 2";
    assert_refused(&mut cluster, 2, &old, by_controller).await?;
    cluster.start(2).await?;
    wait_for_mark(&cluster, 2).await?;
    cluster.stop(2).await?;
    assert_refused(&mut cluster, 2, &old, "it has format version 2").await?;
    cluster.start(2).await?;

    let blank = cluster.prepare_broker()?;
    assert_refused(&mut cluster, blank, &old, by_controller).await?;
    cluster.start(blank).await?;
    wait_for_mark(&cluster, blank).await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(values(&client.read_all("orders", 0).await?), ["kept"]);
    Ok(())
}
