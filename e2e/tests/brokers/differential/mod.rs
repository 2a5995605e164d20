//! The same requests, valid and invalid, go to Evenkeel and to Apache Kafka at every version that
//! Evenkeel advertises, and the answers must agree.
//!
//! To cover another API, write a function that sends its requests through [`Run`], and call it
//! from [`script`]. A difference that is meant goes into [`INTENDED`], and into the docs.

mod access;
mod configs;
mod consumers;
mod describe;
mod features;
mod groups;
mod moves;
mod quorum;
mod records;
mod run;
mod topics;
mod transactions;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, ClusterBuilder, repo_path};
use kafka_protocol::messages::ApiKey;

use self::run::Run;

/// The answers that differ on purpose: the words that the docs have for it, the API, and its cases.
#[rustfmt::skip]
const INTENDED: &[(&str, &str, &[&str])] = &[
    ("A move is sent back to its old replicas", "AlterPartitionReassignments", &["back to the old replicas"]),
    ("The last leader of a leaderless partition", "DescribeTopicPartitions", &["a lone replica, one down"]),
    ("A group whose last offset is deleted", "OffsetDelete", &["marks of simple"]),
    ("Quotas other than byte rates", "AlterClientQuotas", &["a share of request time"]),
    ("An ACL with a filter's operation or pattern", "CreateAcls", &["a matching pattern", "any operation"]),
    ("A marker sent to a broker that lacks the partition", "WriteTxnMarkers", &["a partition that is elsewhere"]),
    ("A consumer joins without a rebalance timeout", "ConsumerGroupHeartbeat", &["no rebalance timeout"]),
    ("A consumer joins, and lists partitions", "ConsumerGroupHeartbeat", &["owning something"]),
    ("A batch whose records' offsets are not consecutive", "Produce", &["offsets that skip"]),
    ("An unregistered broker", "DescribeTopicPartitions", &["a lone replica, one gone"]),
    ("`segment.bytes` under 1 MiB", "AlterConfigs", &["a small segment"]),
    ("`segment.bytes` under 1 MiB", "IncrementalAlterConfigs", &["a small segment"]),
    ("Configs of share groups", "AlterConfigs", &["a share group's config"]),
    ("Configs of share groups", "IncrementalAlterConfigs", &["a share group's config"]),
    ("A subscription to client metrics", "DescribeConfigs", &["client metrics", "client metrics, with synonyms"]),
    ("An unknown broker config", "AlterConfigs", &["an unknown broker config"]),
    ("An unknown broker config", "IncrementalAlterConfigs", &["an unknown broker config"]),
    ("something that Evenkeel lacks", "AlterConfigs", &["Kerberos"]),
    ("something that Evenkeel lacks", "IncrementalAlterConfigs", &["Kerberos"]),
    ("Another broker's configs", "AlterConfigs", &["another broker"]),
    ("Another broker's configs", "IncrementalAlterConfigs", &["another broker"]),
    ("Values and synonyms that Kafka leaves out", "DescribeConfigs", &[
        "segment.ms, with synonyms",
        "broker advertised.listeners",
        "broker follower.replication.throttled.rate",
        "broker leader.replication.throttled.rate",
        "broker log.flush.interval.ms",
        "broker log.retention.minutes",
    ]),
    ("Configs and defaults of Evenkeel's own", "DescribeConfigs", &[
        "broker broker.node",
        "broker disk.reserve.bytes",
        "broker leader.imbalance.per.broker.percentage",
        "broker log.journal.min.logs",
        "broker log.local.retention.ms",
        "broker log.scrub.bytes.per.second",
        "broker log.scrub.interval.ms",
        "broker lost.records",
        "broker max.groups.per.partition",
        "broker max.transactional.ids.per.partition",
        "broker max.partitions",
        "broker queued.max.request.bytes",
        "broker remote.upload.interval.ms",
        "broker write.caching",
        "topic local.retention.ms",
        "topic write.caching",
    ]),
];

async fn script(run: &mut Run) -> Result<()> {
    records::all(run).await?;
    topics::create_topics(run).await?;
    topics::create_partitions(run).await?;
    topics::delete_topics(run).await?;
    configs::describe_configs(run).await?;
    configs::incremental_alter_configs(run).await?;
    configs::alter_configs(run).await?;
    configs::list_config_resources(run).await?;
    describe::all(run, "all up").await?;
    describe::auto_creation(run).await?;
    quorum::describe(run).await?;
    features::update(run).await?;
    groups::all(run).await?;
    consumers::all(run).await?;
    transactions::all(run).await?;
    access::all(run).await?;
    moves::with_all_up(run).await?;
    // From here on broker 2 is down, and then gone.
    moves::with_one_down(run).await?;
    describe::all(run, "one down").await?;
    moves::cordon_and_unregister(run).await
}

async fn start(builder: ClusterBuilder) -> Result<Cluster> {
    let builder = builder
        .racks(&["a", "b", "c"])
        .set("default.replication.factor", 2)
        .set("group.initial.rebalance.delay.ms", 0)
        .set("offsets.topic.num.partitions", 1)
        .set("offsets.topic.replication.factor", 1)
        .set("transaction.state.log.num.partitions", 1)
        .set("transaction.state.log.replication.factor", 3)
        .set("transaction.state.log.min.isr", 1)
        .set("min.insync.replicas", 1)
        .set("broker.session.timeout.ms", 9000)
        .set("log.retention.minutes", 600)
        .set("auto.leader.rebalance.enable", false);
    builder.start().await
}

#[tokio::test]
async fn every_advertised_version_answers_as_apache_kafka_does() -> Result<()> {
    let ours = start(Cluster::evenkeel(3)).await?;
    let versions = ours.client().connect().await?.versions().clone();
    let transcript = async |cluster| {
        let mut run = Run::new(cluster, versions.clone()).await?;
        script(&mut run).await.map(|()| run.into_transcript())
    };
    let ours = transcript(ours).await?;
    for key in versions.keys().filter_map(|&key| ApiKey::try_from(key).ok()) {
        let api = format!("{key:?}");
        ensure!(ours.keys().any(|asked| asked.api == api), "the script never sends {api}");
    }
    // Kafka keeps ACLs only with an authorizer.
    let kafka = Cluster::apache_kafka(3)
        .set("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer")
        .set("super.users", "User:ANONYMOUS");
    let kafkas = transcript(start(kafka).await?).await?;

    ensure!(ours.keys().eq(kafkas.keys()), "the script must ask both clusters the same");
    let intended: BTreeSet<_> = INTENDED
        .iter()
        .flat_map(|&(_, api, cases)| cases.iter().map(move |&case| (api, case)))
        .collect();
    let mut differing = BTreeSet::new();
    let mut report = String::new();
    for ((asked, ours), kafkas) in ours.iter().zip(kafkas.values()) {
        let case = (asked.api.as_str(), asked.case.as_str());
        if ours != kafkas && differing.insert(case) && !intended.contains(&case) {
            writeln!(report, "{asked:?}\n  Evenkeel: {ours}\n  Kafka:    {kafkas}")?;
        }
    }
    for (api, case) in intended.difference(&differing) {
        writeln!(report, "{api}, {case}: listed as intended, but no longer differs")?;
    }
    println!("compared {} answers", ours.len());
    ensure!(report.is_empty(), "\n{report}");
    Ok(())
}

#[test]
fn each_intended_difference_is_in_the_docs() -> Result<()> {
    let docs = fs::read_to_string(repo_path("docs/differences.md"))?;
    for (words, ..) in INTENDED {
        ensure!(docs.contains(words), "docs/differences.md does not say {words:?}");
    }
    Ok(())
}
