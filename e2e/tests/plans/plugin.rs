//! `kubectl-evenkeel` against running brokers, without Kubernetes.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use evenkeel_admin::Admin;
use evenkeel_e2e::client::{check, text};
use evenkeel_e2e::{
    Client, Cluster, ClusterBuilder, Disk, Flavor, Output, PATIENCE, Process, Signal, StockClient,
    Writer, binary, eventually, values,
};
use evenkeel_metadata::access::{Operation, Pattern, Permission, Resource};
use evenkeel_planner::GRACE;
use kafka_protocol::messages::CreateAclsRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::admin_of;

/// The program, run in a directory of its own that also takes its journal.
pub struct Plugin {
    bootstrap: String,
    pub home: TempDir,
}

impl Plugin {
    pub fn new(cluster: &Cluster) -> Result<Self> {
        Self::at(cluster.bootstrap())
    }

    pub fn at(bootstrap: String) -> Result<Self> {
        Ok(Self { bootstrap, home: tempfile::tempdir()? })
    }

    fn start(&self, args: &str, input: &str) -> Result<Process> {
        let mut command = Command::new(binary("kubectl-evenkeel")?);
        command.args(args.split(' ')).args(["--bootstrap-server", &self.bootstrap]);
        command.current_dir(&self.home).env("XDG_STATE_HOME", self.home.path());
        Process::start_with_input(command, input)
    }

    pub async fn run(&self, args: &str, input: &str) -> Result<Output> {
        self.start(args, input)?.finish().await
    }

    pub async fn succeed(&self, args: &str) -> Result<String> {
        self.run(args, "").await?.success()
    }

    pub async fn fail(&self, args: &str, input: &str, message: &str) -> Result<()> {
        let Output { status, stderr, .. } = self.run(args, input).await?;
        ensure!(status.code() == Some(1) && stderr.contains(message), "{status}: {stderr}");
        Ok(())
    }

    pub async fn wait_for_status(&self, text: &str) -> Result<String> {
        eventually("status shows it", async || {
            let status = self.succeed("status --rate-window 0").await?;
            ensure!(status.contains(text), "no {text:?} in\n{status}");
            Ok(status)
        })
        .await
    }

    /// Starts a move of `heavy-0` to broker 1 that is too slow to end.
    async fn start_crawling(&self) -> Result<Process> {
        fs::write(self.home.path().join("move.json"), placing("heavy", 1))?;
        let mut apply = self.start("apply move.json --throttle 1Ki", "")?;
        eventually("the move runs", async || {
            let status = self.succeed("status --rate-window 0").await?;
            ensure!(apply.exit_status().is_none(), "{}", apply.stderr());
            ensure!(status.contains("heavy-0 on broker 1: a move is copying it"), "{status}");
            Ok(())
        })
        .await?;
        Ok(apply)
    }
}

pub fn placing(topic: &str, broker: i32) -> String {
    json!({"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": [broker]}]})
        .to_string()
}

async fn start(brokers: i32) -> Result<(Cluster, Client, Plugin)> {
    let cluster = ClusterBuilder::new(Flavor::under_test(), brokers).start().await?;
    let (client, plugin) = (cluster.client(), Plugin::new(&cluster)?);
    Ok((cluster, client, plugin))
}

async fn create_heavy_topic(client: &Client) -> Result<()> {
    client.create_topic_on("heavy", &[&[0]], &[]).await?;
    for _ in 0..24 {
        client.produce("heavy", 0, &[vec![7; 512 << 10]]).await?;
    }
    Ok(())
}

async fn assert_no_throttles(cluster: &Cluster) -> Result<()> {
    let observed = admin_of(cluster).observe(&Default::default()).await?;
    ensure!(
        observed.rates.values().all(|rates| *rates == Default::default()),
        "{:?}",
        observed.rates
    );
    let overrides = observed.topics.values().flat_map(|topic| &topic.overrides);
    ensure!(
        !overrides.into_iter().any(|(name, _)| name.contains("throttled")),
        "{:?}",
        observed.topics
    );
    Ok(())
}

#[tokio::test]
async fn a_printed_plan_fills_a_broker_and_its_rollback_undoes_it() -> Result<()> {
    let (_cluster, client, plugin) = start(3).await?;
    let before: [&[i32]; 6] = [&[0, 1], &[1, 0], &[0, 1], &[1, 0], &[0, 1], &[1, 0]];
    client.create_topic_on("orders", &before, &[]).await?;
    client.produce("orders", 0, &["one", "two"]).await?;
    client.wait_until_in_sync("orders").await?;
    let replicas = async || -> Result<Vec<_>> {
        Ok(client
            .partitions("orders")
            .await?
            .into_iter()
            .map(|partition| partition.replicas)
            .collect())
    };

    let plan = plugin.succeed("plan --rate-window 0").await?;
    let dry_run = plugin.run("apply - --dry-run", &plan).await?.success()?;
    assert!(dry_run.contains("DryRun") && replicas().await? == before, "{dry_run}");
    plugin.run("apply -", &plan).await?.success()?;
    let snapshot: Value = plugin.succeed("snapshot --rate-window 0").await?.parse()?;
    assert_eq!(snapshot["partitions"][0]["leader"], snapshot["partitions"][0]["replicas"][0]);
    assert_eq!(replicas().await?.iter().filter(|replicas| replicas.contains(&2)).count(), 4);
    assert_eq!(plugin.succeed("plan --rate-window 0").await?, "");

    plugin.succeed("apply evenkeel.rollback.json").await?;
    assert_eq!(replicas().await?, before);
    assert_eq!(values(&client.read_all("orders", 0).await?), ["one", "two"]);
    plugin.fail("apply -", &placing("orders", 9), "there is no broker 9").await?;
    plugin.fail("apply -", &placing("ordres", 0), "there is no topic ordres").await
}

#[tokio::test]
async fn a_plans_topics_and_balance_are_carried_out() -> Result<()> {
    let (cluster, _client, plugin) = start(3).await?;
    let admin = admin_of(&cluster);
    let names = BTreeSet::from(["retention.ms".to_owned()]);
    let plan = |spec: Value| json!({"kind": "PartitionPlan", "spec": spec}).to_string();

    let config = json!({"retention.ms": 86_400_000});
    let topic = json!({"name": "orders", "partitions": 6, "replicationFactor": 2, "onlyBrokers": [0, 1], "config": config});
    let create = plan(json!({"cluster": "demo", "topics": [topic]}));
    plugin.run("apply -", &create).await?.success()?;
    let observed = admin.observe(&names).await?;
    assert_eq!([0, 1, 2].map(|id| observed.snapshot.replicas_on(id)), [6, 6, 0]);
    assert_eq!(observed.topics["orders"].overrides["retention.ms"], "86400000");

    let fill = plan(json!({"cluster": "demo", "balance": {}}));
    plugin.run("apply -", &fill).await?.success()?;
    assert_eq!(admin.observe(&names).await?.snapshot.replicas_on(2), 4);

    let drain = plan(json!({"cluster": "demo", "balance": {"excludeBrokers": [0]}}));
    plugin.run("apply -", &drain).await?.success()?;
    let observed = admin.observe(&names).await?;
    assert_eq!([0, 1, 2].map(|id| observed.snapshot.replicas_on(id)), [0, 6, 6]);
    assert_no_throttles(&cluster).await
}

#[tokio::test]
async fn a_command_config_logs_in_or_says_what_is_wrong() -> Result<()> {
    let secret = "a-secret-that-only-this-test-knows";
    let cluster = Cluster::evenkeel(1).secret(secret).start().await?;
    cluster.client().create_topic_on("orders", &[&[0]], &[]).await?;
    let plugin = Plugin::at(cluster.broker(0).internal_address())?;
    let login = |password: &str| {
        format!(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n\
             sasl.username=evenkeel-cluster\nsasl.password={password}\n"
        )
    };
    fs::write(plugin.home.path().join("client.properties"), login(secret))?;
    eventually("the login shows the topic", async || {
        let snapshot =
            plugin.succeed("snapshot --rate-window 0 --command-config client.properties").await?;
        ensure!(snapshot.contains("orders"), "{snapshot}");
        Ok(())
    })
    .await?;

    let piped = "snapshot --rate-window 0 --command-config -";
    plugin.fail(piped, &login("wrong"), "invalid user name or password").await?;
    plugin.fail(piped, "security.protocol=TLS", "line 1: security.protocol").await?;
    plugin.fail("snapshot --command-config missing", "", "can't read missing").await
}

#[tokio::test]
async fn a_killed_apply_resumes_with_its_first_rollback_and_lifts_its_throttles() -> Result<()> {
    let (cluster, client, plugin) = start(2).await?;
    create_heavy_topic(&client).await?;
    let mut first = plugin.start_crawling().await?;
    plugin.fail("apply move.json", "", "another `apply` is running").await?;
    first.signal(Signal::KILL)?;
    first.wait().await?;

    let second = plugin.run("apply move.json --throttle 50MB/s -o json", "").await?;
    assert!(second.stderr.contains("resuming"), "{}", second.stderr);
    let last: Value = second.success()?.lines().last().unwrap_or_default().parse()?;
    assert_eq!((&last["reason"], &last["inPlace"]), (&json!("InPlace"), &json!(1)));
    assert_eq!(client.partition("heavy", 0).await?.replicas, [1]);
    let rollback = fs::read_to_string(plugin.home.path().join("move.rollback.json"))?;
    assert_eq!(rollback.parse::<Value>()?, placing("heavy", 0).parse::<Value>()?);
    assert_no_throttles(&cluster).await
}

#[tokio::test]
async fn an_interrupted_apply_can_be_cancelled() -> Result<()> {
    let (cluster, client, plugin) = start(2).await?;
    create_heavy_topic(&client).await?;
    let mut apply = plugin.start_crawling().await?;
    apply.signal(Signal::INT)?;
    assert_eq!(apply.wait().await?.code(), Some(130));

    plugin.succeed("apply --cancel").await?;
    assert_eq!(client.partition("heavy", 0).await?.replicas, [0]);
    assert_no_throttles(&cluster).await
}

#[tokio::test]
async fn elect_returns_leadership_and_asks_before_an_unclean_election() -> Result<()> {
    let (mut cluster, client, plugin) = start(5).await?;
    client.create_topic_on("orders", &[&[3, 4]], &[]).await?;
    client.wait_until_in_sync("orders").await?;
    cluster.stop(3).await?;
    eventually("elect says why it can't", async || {
        plugin.fail("elect", "", "broker 3 is down").await
    })
    .await?;
    cluster.start(3).await?;
    client.wait_until_in_sync("orders").await?;
    assert_eq!(
        plugin.succeed("elect --topic orders").await?,
        "orders-0: broker 3 leads, where broker 4 did\n"
    );

    cluster.stop(4).await?;
    client
        .wait_for("orders", 0, "one replica is in sync", |partition| partition.isr == [3])
        .await?;
    client.produce("orders", 0, &["lost"]).await?;
    cluster.stop(3).await?;
    cluster.start(4).await?;
    eventually("elect asks", async || {
        plugin.fail("elect --unclean", "no\n", "nothing was elected").await
    })
    .await?;
    assert_eq!(client.partition("orders", 0).await?.leader, None);
    plugin.run("elect --unclean --topic orders --partition 0", "yes\n").await?.success()?;
    assert_eq!(client.leader("orders", 0).await?, 4);
    Ok(())
}

#[tokio::test]
async fn status_shows_a_groups_idle_consumer_and_its_lag() -> Result<()> {
    let (cluster, client, plugin) = start(1).await?;
    client.create_topic_on("orders", &[&[0]], &[]).await?;
    client.produce("orders", 0, &["one"]).await?;
    let consumer =
        || Process::start(StockClient::Kcat.consume(&cluster.bootstrap(), "orders", "shop")?);
    let consumers = [consumer()?, consumer()?];
    let shows = async |wanted: &[&str]| {
        let attempt = async || {
            let status = plugin.succeed("status --rate-window 0").await?;
            ensure!(wanted.iter().all(|text| status.contains(text)), "{status}");
            Ok(())
        };
        eventually("status shows the group", attempt).await
    };
    shows(&["Group shop: Stable, 2 consumers, lag 0", "of group shop is idle"]).await?;
    eventually("the record is committed", async || {
        ensure!(client.committed_offsets("shop", "orders").await? == [1]);
        Ok(())
    })
    .await?;

    for mut consumer in consumers {
        consumer.signal(Signal::TERM)?;
        consumer.wait().await?;
    }
    client.produce("orders", 0, &["two", "three"]).await?;
    shows(&["Group shop: Empty, 0 consumers, lag 2"]).await
}

#[tokio::test]
async fn a_rate_on_a_broker_that_is_down_is_named_and_lifted_once_it_is_back() -> Result<()> {
    let (mut cluster, client, plugin) = start(3).await?;
    create_heavy_topic(&client).await?;
    let mut apply = plugin.start_crawling().await?;
    apply.signal(Signal::KILL)?;
    apply.wait().await?;
    cluster.stop(1).await?;

    let other = plugin.run("apply -", &placing("heavy", 2)).await?;
    let named =
        other.stderr.contains("broker 1 is down") && other.stderr.contains("apply --cancel");
    ensure!(named, "{}", other.stderr);
    other.success()?;
    cluster.start(1).await?;
    plugin.wait_for_status("--entity-type brokers --entity-name 1 --delete-config").await?;
    plugin.succeed("apply --cancel").await?;
    assert_eq!(client.partition("heavy", 0).await?.replicas, [2]);
    assert_no_throttles(&cluster).await
}

#[tokio::test]
async fn an_apply_that_producers_outrun_leaves_no_copy_growing() -> Result<()> {
    let (cluster, client, plugin) = start(2).await?;
    create_heavy_topic(&client).await?;
    let producer = StockClient::FranzGo.produce(&cluster.bootstrap(), "heavy", "none")?;
    let mut writer = Writer::start(producer, "w", 20, 10_000)?;
    writer.wait_for_progress(1).await?;
    let apply = plugin.start("apply - --throttle 1Ki", &placing("heavy", 1))?;
    let Output { status, stderr, .. } = apply.finish_within(GRACE + PATIENCE).await?;
    let says_so = stderr.contains("ThrottleTooLow") && stderr.contains("were taken back");
    ensure!(status.code() == Some(1) && says_so, "{status}: {stderr}");
    assert_eq!(client.partition("heavy", 0).await?.replicas, [0]);
    assert_no_throttles(&cluster).await?;
    plugin.run("apply - --throttle unlimited", &placing("heavy", 1)).await?.success()?;
    writer.finish().await.map(drop)
}

#[tokio::test]
async fn two_applies_from_two_machines_leave_no_throttle() -> Result<()> {
    let (cluster, client, here) = start(2).await?;
    let there = Plugin::new(&cluster)?;
    create_heavy_topic(&client).await?;
    client.create_topic_on("other", &[&[0]], &[]).await?;
    for _ in 0..24 {
        client.produce("other", 0, &[vec![7; 512 << 10]]).await?;
    }
    let mut first = here.start_crawling().await?;
    let second = there.start("apply - --throttle 2Ki", &placing("other", 1))?;
    client.wait_for("other", 0, "the second move runs", |it| it.replicas.len() == 2).await?;

    // The first ends first, so the second has seen a rate that is not the brokers' own.
    for (plugin, apply) in [(&here, &mut first), (&there, &mut { second })] {
        apply.signal(Signal::KILL)?;
        apply.wait().await?;
        plugin.succeed("apply --cancel").await?;
    }
    assert_no_throttles(&cluster).await
}

#[tokio::test]
async fn a_drain_by_a_login_that_sees_only_some_topics_stalls_with_what_is_left() -> Result<()> {
    let mut cluster = ClusterBuilder::new(Flavor::under_test(), 3).logins().start().await?;
    let (client, plugin) = (cluster.client(), Plugin::new(&cluster)?);
    client.create_topic_on("orders", &[&[2]], &[]).await?;
    client.create_topic_on("audit", &[&[2], &[2]], &[]).await?;
    let allow = async |resource: Resource<'_>| {
        let (kind, name) = resource.kind_and_name();
        let acl = AclCreation::default()
            .with_resource_type(kind as i8)
            .with_resource_name(text(name))
            .with_resource_pattern_type(Pattern::Literal as i8)
            .with_principal(text("User:mover"))
            .with_host(text("*"))
            .with_operation(Operation::All as i8)
            .with_permission_type(Permission::Allow as i8);
        let request = CreateAclsRequest::default().with_creations(vec![acl]);
        check(client.connect().await?.send(&request).await?.results[0].error_code, None)
    };
    allow(Resource::Cluster).await?;
    allow(Resource::Topic("orders")).await?;
    let admin = Admin::new(vec![cluster.broker(0).address()], Arc::new(cluster.client_config()));
    admin.set_password("mover", "moves", b"salt").await?;
    let login = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-512\n\
                 sasl.username=mover\nsasl.password=moves\n";
    fs::write(plugin.home.path().join("mover"), login)?;
    eventually("every broker takes the login", async || {
        let seen = plugin.run("status --rate-window 0 --command-config mover", "").await?;
        ensure!(!seen.stderr.contains("did not answer"), "{}", seen.stderr);
        seen.success()
    })
    .await?;

    let spec = json!({"cluster": "demo", "balance": {"excludeBrokers": [2]}});
    let drain = json!({"kind": "PartitionPlan", "spec": spec}).to_string();
    let left = "(NotAuthorized): broker 2 still holds 2 replicas that this login may not describe";
    plugin.fail("apply - --command-config mover", &drain, left).await?;
    assert_ne!(client.partition("orders", 0).await?.replicas, [2]);
    let plan = "plan --remove-brokers 2 --rate-window 0 --command-config mover";
    plugin.fail(plan, "", "broker 2 still holds 2 replicas").await?;

    // Now no broker that answers has any of the hidden topic.
    cluster.stop(2).await?;
    let is_listed = cluster.kafka_release().is_none_or(|release| release.version >= (4, 0));
    let why = if is_listed { "broker 2 can't say what it holds" } else { "there is no broker 2" };
    plugin.fail(plan, "", why).await
}

#[tokio::test]
async fn shared_nodes_lost_records_and_a_lower_minimum_isr_are_told_of() -> Result<()> {
    let cluster = Cluster::evenkeel(4).start().await?;
    let (client, plugin, admin) = (cluster.client(), Plugin::new(&cluster)?, admin_of(&cluster));
    for (id, node) in (0..).zip(["a", "b", "c", "b"]) {
        let change = [("broker.node".to_owned(), Some(node.to_owned()))].into();
        admin.alter_broker_configs(Some(id), &change).await?;
    }
    client.create_topic_on("orders", &[&[3, 1, 2]], &[]).await?;
    plugin
        .wait_for_status("FaultTolerant     NO   orders-0: losing node b, with brokers 1, 3")
        .await?;
    plugin.run("apply -", &plugin.succeed("plan --rate-window 0").await?).await?.success()?;
    plugin.wait_for_status("FaultTolerant     yes").await?;
    let loss = [("lost.records".to_owned(), Some("orders-0:5".to_owned()))].into();
    admin.alter_broker_configs(None, &loss).await?;
    plugin.wait_for_status("(lost.records):\n  orders-0:5").await?;

    let warning = "lowers the minimum ISR of orders from 2 to 1";
    let dry_run = plugin.run("apply - --dry-run", &placing("orders", 2)).await?.success()?;
    ensure!(dry_run.contains(warning), "{dry_run}");
    let Output { stderr, .. } = plugin.run("apply -", &placing("orders", 2)).await?;
    ensure!(stderr.contains(warning), "{stderr}");
    Ok(())
}

#[tokio::test]
async fn status_names_a_bad_disk_and_its_broker_can_be_drained() -> Result<()> {
    if !Disk::available()? {
        return Ok(());
    }
    let cluster = Cluster::evenkeel(3).disks(64).start().await?;
    let (client, plugin) = (cluster.client(), Plugin::new(&cluster)?);
    let bad = (client.controller().await? + 1) % 3;
    let good = (bad + 1) % 3;
    client.create_topic_on("lone", &[&[bad]], &[]).await?;
    client.create_topic_on("pair", &[&[bad, good]], &[]).await?;
    client.wait_until_in_sync("pair").await?;
    let disk = format!("The disk of broker {bad} at {}", cluster.broker(bad).data_dir.display());
    let refusal = "Available         NO   lone-0: the leader's disk";

    cluster.disk(bad).fill()?;
    let status = plugin.wait_for_status(refusal).await?;
    ensure!(status.contains(&format!("{disk} is full")), "{status}");
    cluster.disk(bad).free()?;
    plugin.wait_for_status("Replicated        yes").await?;

    cluster.disk(bad).freeze()?;
    let status = plugin.wait_for_status(refusal).await?;
    ensure!(status.contains(&format!("{disk} fails")), "{status}");
    let balance = json!({"topics": ["pair"], "excludeBrokers": [bad]});
    let drain = json!({"kind": "PartitionPlan", "spec": {"cluster": "demo", "balance": balance}});
    let drained = plugin.run("apply -", &drain.to_string()).await;
    cluster.disk(bad).thaw()?;
    drained?.success()?;
    client.wait_for("pair", 0, "it has left", |it| !it.replicas.contains(&bad)).await.map(drop)
}
