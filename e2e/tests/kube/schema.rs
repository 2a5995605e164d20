//! What `kubectl apply` takes and refuses, before any operator sees it.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Kube, Output, Process};
use serde_json::{Value, json};

use crate::demo::resource;

async fn with_crds(test: &str) -> Result<Kube> {
    let kube = Kube::new(test).await?;
    kube.install_crds().await?;
    Ok(kube)
}

/// One kubectl for a whole table, which reports on each resource by name.
async fn try_applying(kube: &Kube, resources: impl Iterator<Item = String>) -> Result<Output> {
    let apply = kube.kubectl_command(&["create", "--dry-run=server", "--filename=-"]);
    Process::start_with_input(apply, resources.collect::<Vec<_>>().join("\n"))?.finish().await
}

fn placing(replicas: Value) -> Value {
    json!({"cluster": "demo", "partitions": [{"topic": "t", "partition": 0, "replicas": replicas}]})
}

#[tokio::test]
async fn mistakes_are_refused_with_their_cause() -> Result<()> {
    let kube = with_crds("refused").await?;
    let (cluster, plan) = ("KafkaCluster", "PartitionPlan");
    let attach = json!({"bootstrapServers": "kafka:9092"});
    let with_users = |users| json!({"brokers": 3, "users": users});
    let open_with = |field: &str, value| json!({"brokers": 3, "auth": "None", field: value});
    let oidc = |issuer| json!({"issuer": issuer, "audience": "kafka"});
    let issued_by = |issuer| json!({"brokers": 3, "oidc": oidc(issuer)});
    let (certificates, with_principal) =
        (json!({"caSecretName": "ca"}), |name| json!([{"name": "a", "principal": name}]));
    let mistakes = [
        (plan, placing(json!([1, 2, 1])), "a broker is listed twice"),
        (plan, placing(json!([])), "at least 1 items"),
        (plan, placing(json!([-1])), "greater than or equal to 0"),
        (plan, placing(json!([1u64 << 31])), "less than or equal to"),
        (
            plan,
            json!({"cluster": "demo", "topics": [{"name": "t", "state": "absent"}]}),
            "Unsupported value",
        ),
        (cluster, json!({"brokers": 0}), "needs a broker"),
        (cluster, json!({"pools": [{"name": "a", "brokers": 0}]}), "needs a broker"),
        (cluster, json!({"attach": attach, "pools": []}), "set either brokers"),
        (
            cluster,
            json!({"pools": [{"name": "a", "brokers": 1, "storage": {"size": "2GB"}}]}),
            "with no B",
        ),
        (cluster, open_with("expose", json!({"brokerHost": "kafka.example.com"})), "brokerHost"),
        (
            cluster,
            open_with("expose", json!({"loadBalancerClass": "a"})),
            "needs type: LoadBalancer",
        ),
        (plan, json!({"cluster": "demo", "topics": [{"name": ".."}]}), "spec.topics[0].name"),
        (plan, json!({"cluster": "demo", "mode": "keep"}), "Unsupported value"),
        (cluster, json!({}), "set either brokers"),
        (cluster, json!({"brokers": 3, "attach": attach}), "set either brokers"),
        (cluster, json!({"attach": attach, "storage": {}}), "an attached cluster has no pods"),
        (cluster, json!({"attach": attach, "auth": "None"}), "has its own security"),
        (cluster, json!({"attach": attach, "tls": {"enabled": true}}), "has its own security"),
        (cluster, open_with("users", json!([{"name": "shop"}])), "users needs auth: SCRAM"),
        (cluster, open_with("allowAnonymous", json!(true)), "needs auth: SCRAM"),
        (cluster, json!({"brokers": 3, "sidecarUser": "admin"}), "must name one of users"),
        (cluster, json!({"attach": attach, "upgrade": {}}), "an attached cluster has no pods"),
        (cluster, json!({"brokers": 3, "tls": {"secretName": "x"}}), "tls.enabled: Required"),
        (cluster, issued_by("http://id.example"), "issuer must be"),
        (cluster, issued_by("http://localhost.example"), "issuer must be"),
        (cluster, issued_by("id.example"), "issuer must be"),
        (
            cluster,
            issued_by("https://id.example/.well-known/openid-configuration"),
            "issuer must be",
        ),
        (cluster, json!({"brokers": 3, "oidc": {"issuer": "https://a"}}), "audience: Required"),
        (cluster, open_with("oidc", oidc("https://id.example")), "auth: SCRAM and TLS"),
        (
            cluster,
            json!({"attach": attach, "clientCertificates": certificates}),
            "auth: SCRAM and TLS",
        ),
        (
            cluster,
            json!({"brokers": 3, "tls": {"enabled": false}, "clientCertificates": certificates}),
            "auth: SCRAM and TLS",
        ),
        (cluster, with_users(with_principal("admin")), "no certificate or token"),
        (cluster, with_users(with_principal("*")), "would be everyone"),
        (
            cluster,
            json!({"brokers": 3, "users": with_principal("ann"), "sidecarUser": "a"}),
            "with no principal",
        ),
        (cluster, with_users(json!([{"name": "admin"}])), "are built in"),
        (cluster, with_users(json!([{"name": "a"}, {"name": "a"}])), "Duplicate value"),
        (cluster, with_users(json!([{"name": "a\"b"}])), "spec.users[0].name"),
        (cluster, with_users(json!([{"name": "a", "read": ["*-eu"]}])), "spec.users[0].read[0]"),
        (cluster, json!({"attach": {"bootstrapServers": "kafka"}}), "bootstrapServers"),
        (cluster, json!({"brokers": 3, "config": {"broker.rack": "a"}}), "set by spec.rackLabel"),
        (cluster, json!({"brokers": 3, "config": {"node.id": 1}}), "set by the operator"),
        (cluster, open_with("tieredStorage", json!({"url": "s3://bucket"})), "needs secretName"),
        (
            cluster,
            open_with("tieredStorage", json!({"url": "s3://minio:9000/a", "secretName": "x"})),
            "AWS_ENDPOINT",
        ),
        (
            cluster,
            json!({"attach": attach, "tieredStorage": {"url": "file:///a"}}),
            "its own storage",
        ),
        (cluster, json!({"brokers": 3, "moves": {"throttle": "50m"}}), "spec.moves.throttle"),
        (cluster, json!({"brokers": 3, "moves": {"throttle": 0}}), "spec.moves.throttle"),
    ];
    let resources = mistakes
        .iter()
        .enumerate()
        .map(|(at, (kind, spec, _))| resource(kind, &format!("case-{at}"), spec.clone()));
    let output = try_applying(&kube, resources).await?;
    for (at, (_, spec, cause)) in mistakes.iter().enumerate() {
        let answer = output
            .stderr
            .split("Error from server")
            .find(|part| part.contains(&format!("\"case-{at}\"")));
        ensure!(answer.is_some_and(|answer| answer.contains(cause)), "{spec} gave {answer:?}");
    }

    kube.apply(&resource(cluster, "demo", json!({"brokers": 1, "storage": {"size": "20Gi"}})))
        .await?;
    for smaller in [json!({"size": "20G"}), Value::Null] {
        let shrunk = kube.patch("ekc/demo", json!({"spec": {"storage": smaller}})).await;
        ensure!(format!("{shrunk:?}").contains("can't shrink"), "{shrunk:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_examples_unquoted_values_and_the_largest_plan_are_accepted() -> Result<()> {
    let kube = with_crds("accepted").await?;
    kube.kubectl(&["apply", "--dry-run=server", "--filename=examples/"]).await?;

    let config = json!({"a": 72, "b": 0.5, "c": true, "d": "text"});
    let throttles = [json!("50Mi"), json!("50M"), json!("50MB/s"), json!(1000), json!("unlimited")];
    let clusters = throttles.map(|throttle| {
        let spec = json!({"brokers": 3, "config": config, "moves": {"throttle": throttle}, "resources": {"limits": {"cpu": 0.5}}});
        resource("KafkaCluster", "demo", spec)
    });
    try_applying(&kube, clusters.into_iter()).await?.success()?;

    let logins = ["https://id.example/realms/shop/", "http://127.0.0.1:8080"].map(|issuer| {
        let spec = json!({
            "brokers": 3, "clientCertificates": {"caSecretName": "ca"},
            "oidc": {"issuer": issuer, "audience": "api://kafka", "userClaim": "email", "caSecretName": "ca"},
            "users": [{"name": "ann", "principal": "Ann Lee@example.com"}],
        });
        resource("KafkaCluster", "demo", spec)
    });
    try_applying(&kube, logins.into_iter()).await?.success()?;

    // A dry run never reaches etcd, whose limit this is about.
    for first in [0, 3] {
        let placement =
            |index| json!({"topic": "t".repeat(60), "partition": index, "replicas": [first, 1, 2]});
        let partitions: Vec<_> = (0..10_000).map(placement).collect();
        let plan = resource(
            "PartitionPlan",
            "large",
            json!({"cluster": "demo", "partitions": partitions}),
        );
        let apply = kube.kubectl_command(&["apply", "--server-side", "--filename=-"]);
        Process::start_with_input(apply, plan)?.finish().await?.success()?;
    }
    Ok(())
}
