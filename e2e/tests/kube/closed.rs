//! A new cluster lets no stranger in, and its clients' files last as long as its claims.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Client, Kube, Process, eventually, repo_path, run};
use evenkeel_protocol::client::ClientConfig;
use serde_json::json;

use crate::demo::{CLUSTER, Demo, items, kcat, text};
use crate::secrets::login;

#[tokio::test]
async fn the_first_example_is_closed_and_its_secrets_last_as_long_as_its_claims() -> Result<()> {
    let demo = Demo { kube: Kube::new("closed").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    let example = fs::read_to_string(repo_path("examples/cluster.yaml"))?;
    let example = example.replace("brokers: 4", "brokers: 1");
    kube.apply(&example).await?;
    demo.wait_until_ready().await?;
    let folder = tempfile::tempdir()?;
    run_the_documented_line(kube, folder.path()).await?;
    let client = |args: &[&str]| {
        let mut client = kcat()?;
        client.args(["-F", "librdkafka.properties", "-t", "orders"]).args(args);
        client.current_dir(&folder);
        anyhow::Ok(client)
    };
    eventually("the Service leads to the broker", async || run(client(&["-L"])?).await).await?;
    Process::start_with_input(client(&["-P"])?, "kept\n")?.finish().await?.success()?;
    strangers_are_refused(kube).await?;

    removing_the_fields_opens_nothing(&demo).await?;

    demo.edit(json!({"config": {"message.max.bytes": 1000}})).await?;
    demo.wait_until_ready().await?;
    kube.kubectl(&["delete", CLUSTER]).await?;
    kube.wait_for("pods", "only the operator runs", |list| items(&list["items"]).len() == 1)
        .await?;
    kube.apply(&example).await?;
    demo.wait_until_ready().await?;
    let read = eventually("the old files work", async || run(client(&["-C", "-e"])?).await).await?;
    ensure!(read == "kept\n", "{read:?}");
    let large = Process::start_with_input(client(&["-P"])?, "x".repeat(2000))?.finish().await?;
    large.success().context("a setting outlasted the spec that had it")?;
    strangers_are_refused(kube).await?;

    ensure!(demo.uids("secrets").await?.len() == 4);
    kube.kubectl(&["delete", CLUSTER, "pvc/demo-0"]).await?;
    eventually("the Secrets go with the claims", async || {
        let left = demo.uids("secrets").await?;
        ensure!(left.is_empty(), "{left:?}");
        Ok(())
    })
    .await
}

async fn run_the_documented_line(kube: &Kube, folder: &Path) -> Result<()> {
    let page = fs::read_to_string(repo_path("docs/operations.md"))?;
    let line = page.lines().find(|line| line.contains("get secret demo-admin"));
    let line = line.context("the docs have no line that fetches a client's files")?;
    let mut shell = Command::new("sh");
    let in_namespace = format!("kubectl --namespace {}", kube.namespace());
    shell.args(["-ec", &line.replace("kubectl", &in_namespace)]).current_dir(folder);
    run(shell).await?;
    let for_java = fs::read(folder.join("client.properties"))?;
    let folder = folder.to_owned();
    let files = evenkeel_admin::Surroundings::of_files(move |name| fs::read(folder.join(name)));
    let config = evenkeel_admin::read_client_properties(for_java, &files)?;
    ensure!(config.tls.is_some() && config.sasl.is_some());
    Ok(())
}

async fn strangers_are_refused(kube: &Kube) -> Result<()> {
    let admin = login(kube, "demo-admin").await?;
    let with = |config| Client::new(&kube.bootstrap("demo")).with_config(config);
    ensure!(with(admin.clone()).brokers().await?.len() == 1);
    for stranger in [ClientConfig::default(), ClientConfig { sasl: None, ..admin }] {
        ensure!(with(stranger).brokers().await.is_err(), "a stranger was served");
    }
    Ok(())
}

async fn removing_the_fields_opens_nothing(demo: &Demo) -> Result<()> {
    let pods = demo.uids("pods").await?;
    demo.edit(json!({"auth": "SCRAM", "tls": {"enabled": true}})).await?;
    demo.wait_until_ready().await?;
    demo.edit(json!({"auth": null, "tls": null})).await?;
    demo.wait_until_ready().await?;
    let status = demo.kube.get(CLUSTER).await?["status"].take();
    ensure!(text(&status["auth"]) == "SCRAM" && status["tls"] == true, "{status}");
    ensure!(demo.restarted_since(&pods).await?.is_empty());
    Ok(())
}
