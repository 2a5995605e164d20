//! Secrets, as a user reads and writes them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evenkeel_e2e::Kube;
use evenkeel_protocol::client::ClientConfig;
use serde_json::{Value, json};
use tokio::sync::Mutex;

pub async fn read_secret(kube: &Kube, name: &str, key: &str) -> Result<String> {
    let secret = kube.get(&format!("secret/{name}")).await?;
    let encoded = secret["data"][key].as_str().with_context(|| format!("{name} lacks {key}"))?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(encoded)?)?)
}

pub async fn write_secret(kube: &Kube, name: &str, keys: Value) -> Result<()> {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": keys});
    kube.apply(&secret.to_string()).await
}

/// librdkafka's `KEY=VALUE` settings for a cluster's admin, or none if the cluster is open. They are
/// read once, as a client would, so they last while the control plane is down.
pub async fn librdkafka_settings(kube: &Kube, cluster: &str) -> Result<Vec<String>> {
    static READ: Mutex<BTreeMap<String, Vec<String>>> = Mutex::const_new(BTreeMap::new());
    Ok(match READ.lock().await.entry(kube.bootstrap(cluster)) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => new.insert(read_librdkafka_settings(kube, cluster).await?).clone(),
    })
}

async fn read_librdkafka_settings(kube: &Kube, cluster: &str) -> Result<Vec<String>> {
    let name = format!("{cluster}-admin");
    if kube.kubectl(&["get", "secret", &name, "--ignore-not-found"]).await?.is_empty() {
        return Ok(Vec::new());
    }
    let file = read_secret(kube, &name, "librdkafka.properties").await?;
    let inline = format!("ssl.ca.pem={}", read_secret(kube, &name, "ca.crt").await?);
    Ok(file.lines().map(|line| line.replace("ssl.ca.location=ca.crt", &inline)).collect())
}

/// Those settings, as kcat's arguments.
pub async fn kcat_login(kube: &Kube, cluster: &str) -> Result<Vec<String>> {
    let settings = librdkafka_settings(kube, cluster).await?;
    Ok(settings.iter().map(|setting| format!("-X{setting}")).collect())
}

/// What a Secret's `client.properties` says, with no other file.
pub async fn login(kube: &Kube, secret: &str) -> Result<ClientConfig> {
    let file = read_secret(kube, secret, "client.properties").await?;
    let nothing = evenkeel_admin::Surroundings::of_files(|_| Err(io::ErrorKind::NotFound.into()));
    Ok(evenkeel_admin::read_client_properties(file, &nothing)?)
}
