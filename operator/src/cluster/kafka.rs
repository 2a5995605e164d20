//! Connects to a cluster's brokers, and sums up what they say.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use evenkeel_admin::Admin;
use evenkeel_crds::Attach;
use evenkeel_planner::{Observed, may_stop};
use evenkeel_protocol::{
    client::{ClientConfig, Login},
    sasl::Mechanism,
    scram::Algorithm,
    tls::ClientTls,
};
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{
    facts::{Member, View},
    names::PROPERTIES_KEY,
    objects::Kubernetes,
};
use crate::context::MANAGER;

/// The user whose password is the cluster secret.
const CLUSTER_USER: &str = "evenkeel-cluster";
/// Secrets are not watched, since that would take a right to read them all.
const REREAD_SECRET_AFTER: Duration = Duration::from_secs(10);

type Files = BTreeMap<String, ByteString>;

#[derive(PartialEq)]
enum Credentials {
    None,
    /// The cluster secret, and the CAs if the brokers are dialled by TLS.
    ClusterSecret(String, Option<String>),
    /// A Secret's name, and its `client.properties` with the files that those name.
    Properties(String, Files),
}

/// The way to the brokers that the operator runs.
pub struct Access {
    pub addresses: Vec<String>,
    pub secret: String,
    pub trust: Option<String>,
}

/// An admin client that is kept for as long as its addresses and credentials stay the same.
#[derive(Default)]
pub struct Connector {
    current: Option<(Vec<String>, Credentials, Arc<Admin>)>,
    secret_read: Option<(Instant, Option<i64>)>,
}

impl Connector {
    /// For brokers that the operator runs.
    pub fn with_secret(&mut self, access: Access) -> Result<Arc<Admin>, String> {
        self.connect(access.addresses, Credentials::ClusterSecret(access.secret, access.trust))
    }

    /// For an attached cluster. The inner error says what is wrong with the user's Secret.
    pub async fn attach(
        &mut self,
        kubernetes: Kubernetes<'_>,
        attach: &Attach,
    ) -> anyhow::Result<Result<Arc<Admin>, String>> {
        let addresses =
            attach.bootstrap_servers.split(',').map(|address| address.trim().to_owned()).collect();
        let (name, generation) = (&attach.secret_name, kubernetes.cluster.metadata.generation);
        if name.is_empty() {
            return Ok(self.connect(addresses, Credentials::None));
        }
        // The Secret may go with the cluster, or just before it, and moves are still to be taken back.
        let is_deleted = kubernetes.cluster.metadata.deletion_timestamp.is_some();
        let is_fresh = (self.secret_read).is_some_and(|(at, read_for)| {
            read_for == generation && at.elapsed() < REREAD_SECRET_AFTER
        });
        if let Some((.., admin)) = self.current.as_ref().filter(|_| is_deleted || is_fresh) {
            return Ok(Ok(admin.clone()));
        }
        let secret = kubernetes
            .api::<Secret>()
            .get_opt(name)
            .await
            .with_context(|| format!("reading Secret {name}"))?;
        let Some(secret) = secret else {
            self.secret_read = None;
            return Ok(Err(format!(
                "Secret {name} does not exist; create it, with the key {PROPERTIES_KEY}"
            )));
        };
        self.secret_read = Some((Instant::now(), generation));
        Ok(self.connect(
            addresses,
            Credentials::Properties(name.clone(), secret.data.unwrap_or_default()),
        ))
    }

    fn connect(
        &mut self,
        addresses: Vec<String>,
        credentials: Credentials,
    ) -> Result<Arc<Admin>, String> {
        self.current.take_if(|(old, old_credentials, _)| {
            (&*old, &*old_credentials) != (&addresses, &credentials)
        });
        if let Some((.., admin)) = &self.current {
            return Ok(admin.clone());
        }
        let admin = Arc::new(Admin::new(addresses.clone(), Arc::new(client_config(&credentials)?)));
        self.current = Some((addresses, credentials, admin.clone()));
        Ok(admin)
    }
}

fn client_config(credentials: &Credentials) -> Result<ClientConfig, String> {
    let plain = ClientConfig { client_id: MANAGER.to_owned(), ..Default::default() };
    match credentials {
        Credentials::None => Ok(plain),
        Credentials::ClusterSecret(secret, trust) => {
            let tls = trust.as_ref().map(|pem| ClientTls::from_ca_pem(pem.as_bytes()));
            let (mechanism, user) = (Mechanism::Scram(Algorithm::Sha256), CLUSTER_USER.to_owned());
            Ok(ClientConfig {
                sasl: Some(Login { mechanism, user, password: secret.as_str().into() }),
                tls: tls.transpose().map_err(|error| format!("the brokers' CAs: {error}"))?,
                ..plain
            })
        }
        Credentials::Properties(name, files) => {
            let properties = files
                .get(PROPERTIES_KEY)
                .ok_or(format!("Secret {name} has no key {PROPERTIES_KEY}"))?;
            evenkeel_admin::read_client_properties(&properties.0, |path| file_in(files, path))
                .map_err(|error| format!("{PROPERTIES_KEY} in Secret {name}: {error}"))
        }
    }
}

/// A path means the Secret's key of that file name, and never a file of the operator's.
fn file_in(files: &Files, path: &str) -> io::Result<Vec<u8>> {
    let key = path.rsplit(['/', '\\']).next().unwrap_or(path);
    let missing =
        || io::Error::new(io::ErrorKind::NotFound, format!("the Secret has no key {key}"));
    files.get(key).map(|file| file.0.clone()).ok_or_else(missing)
}

/// Asks the gate about each broker.
pub fn view(observed: &Observed) -> View {
    let quorum = observed.quorum.as_ref();
    let snapshot = &observed.snapshot;
    let members = snapshot.brokers.iter().map(|broker| {
        let gate = may_stop(observed, quorum, broker.id);
        (broker.id, Member { up: !broker.down, replicas: snapshot.replicas_on(broker.id), gate })
    });
    View {
        brokers: members.collect(),
        controller: quorum.and_then(|quorum| quorum.leader).or(observed.controller),
        voters: quorum.map(|quorum| quorum.voters.iter().map(|voter| voter.id).collect()),
        agreed: observed.is_agreed(),
    }
}

/// A view of this moment, for a step that can't be taken back.
pub async fn look_again(admin: &Admin) -> anyhow::Result<View> {
    let observed = admin.observe(&BTreeSet::new()).await.context("looking at the brokers again")?;
    Ok(view(&observed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_in_client_properties_reaches_only_the_secret() {
        let files = Files::from([("ca.pem".to_owned(), ByteString(b"x".into()))]);
        assert_eq!(file_in(&files, "/etc/kafka/ca.pem").unwrap(), b"x");
        let own_file = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        assert_eq!(
            file_in(&files, own_file).unwrap_err().to_string(),
            "the Secret has no key Cargo.toml"
        );
    }
}
