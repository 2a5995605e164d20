//! Connects to a cluster's brokers.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel_admin::{Admin, Surroundings};
use evenkeel_crds::Attach;
use evenkeel_protocol::{
    client::{ClientConfig, Login},
    tls::ClientTls,
};
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{
    addresses::{self, Addresses},
    api::ClusterApi,
    broker_pods::BrokerPods,
    names::{INTERNAL_PORT, PROPERTIES_KEY},
    pod_state::broker_status,
    security::{Protection, TlsStep},
};
use crate::owned::MANAGER;

/// Secrets are not watched, since that would take a right to read them all.
const REREAD_SECRET_AFTER: Duration = Duration::from_secs(10);

const NOT_READY: &str = "no broker is ready yet";

type Files = BTreeMap<String, ByteString>;

#[derive(PartialEq)]
enum ClientAuth {
    None,
    /// The cluster secret, and the CAs if the brokers are dialled by TLS.
    ClusterSecret(String, Option<String>),
    /// A Secret's name, and its `client.properties` with the files that those name.
    Properties {
        name: String,
        files: Files,
        lends_identity: bool,
    },
}

/// An admin client that is kept for as long as its addresses and credentials stay the same.
#[derive(Default)]
pub struct Connector {
    current: Option<(Vec<String>, ClientAuth, Arc<Admin>)>,
    secret_read: Option<(Instant, Option<i64>)>,
}

impl Connector {
    /// For the internal listeners of brokers that the operator runs. The error says why none can answer.
    pub fn connect_to_pods(
        &mut self,
        api: ClusterApi,
        pods: &BrokerPods,
    ) -> Result<Arc<Admin>, String> {
        let formed = pods.objects.cluster_id().is_some();
        // Not a ready pod: an application beside the broker may be waiting for its user to be made.
        let may_answer = pods.objects.pods.iter().any(|(id, pod)| {
            pods.brokers.get(id).is_some_and(|broker| broker.pod.runs_broker())
                && (formed || broker_status(pod).is_some_and(|broker| broker.ready))
        });
        let admin = self.connect_to_any(api, pods)?;
        may_answer.then_some(admin).ok_or(NOT_READY.to_owned())
    }

    /// The same, even while no broker is ready.
    pub fn connect_to_any(
        &mut self,
        api: ClusterApi,
        pods: &BrokerPods,
    ) -> Result<Arc<Admin>, String> {
        let trust = match Protection::least(&pods.protections).tls >= TlsStep::Dial {
            true => Some(pods.credentials.trust.clone().ok_or("their CA is not known")?),
            false => None,
        };
        let secret = pods.secret.clone().ok_or(NOT_READY)?;
        let stable = &addresses::stable(api, pods, trust.is_some());
        let all = Addresses { cluster: api.cluster, domain: api.domain(), stable };
        let addresses = pods.peers().into_iter().map(|id| all.of(id, INTERNAL_PORT)).collect();
        self.connect(addresses, ClientAuth::ClusterSecret(secret, trust))
    }

    /// For an attached cluster. The inner error says what is wrong with the user's Secret.
    pub async fn attach(
        &mut self,
        api: ClusterApi<'_>,
        attach: &Attach,
    ) -> anyhow::Result<Result<Arc<Admin>, String>> {
        let addresses =
            attach.bootstrap_servers.split(',').map(|address| address.trim().to_owned()).collect();
        let (name, generation) = (&attach.secret_name, api.cluster.metadata.generation);
        if name.is_empty() {
            return Ok(self.connect(addresses, ClientAuth::None));
        }
        // The Secret may go with the cluster, or just before it, and moves are still to be taken back.
        let is_deleted = api.cluster.metadata.deletion_timestamp.is_some();
        let is_fresh = (self.secret_read).is_some_and(|(at, read_for)| {
            read_for == generation && at.elapsed() < REREAD_SECRET_AFTER
        });
        if let Some((.., admin)) = self.current.as_ref().filter(|_| is_deleted || is_fresh) {
            return Ok(Ok(admin.clone()));
        }
        let Some(secret) = api.get::<Secret>(name).await? else {
            self.secret_read = None;
            return Ok(Err(format!(
                "Secret {name} does not exist; create it, with the key {PROPERTIES_KEY}"
            )));
        };
        self.secret_read = Some((Instant::now(), generation));
        let namespace = api.cluster.metadata.namespace.as_ref();
        let lends_identity =
            namespace.is_some_and(|it| api.context.defaults.identity_namespaces.contains(it));
        let (name, files) = (name.clone(), secret.data.unwrap_or_default());
        Ok(self.connect(addresses, ClientAuth::Properties { name, files, lends_identity }))
    }

    fn connect(&mut self, addresses: Vec<String>, auth: ClientAuth) -> Result<Arc<Admin>, String> {
        self.current.take_if(|old| old.0 != addresses || old.1 != auth);
        if let Some((.., admin)) = &self.current {
            return Ok(admin.clone());
        }
        let admin = Arc::new(Admin::new(addresses.clone(), Arc::new(client_config(&auth)?)));
        self.current = Some((addresses, auth, admin.clone()));
        Ok(admin)
    }
}

fn client_config(auth: &ClientAuth) -> Result<ClientConfig, String> {
    let plain = ClientConfig { client_id: MANAGER.to_owned(), ..Default::default() };
    match auth {
        ClientAuth::None => Ok(plain),
        ClientAuth::ClusterSecret(secret, trust) => {
            let tls = trust.as_ref().map(|pem| ClientTls::from_ca_pem(pem.as_bytes()));
            Ok(ClientConfig {
                sasl: Some(Login::with_cluster_secret(secret)),
                tls: tls.transpose().map_err(|error| format!("the brokers' CAs: {error}"))?,
                ..plain
            })
        }
        ClientAuth::Properties { name, files, lends_identity } => {
            let properties = files
                .get(PROPERTIES_KEY)
                .ok_or(format!("Secret {name} has no key {PROPERTIES_KEY}"))?;
            let secret = Surroundings::of_secret(
                files.iter().map(|(key, it)| (key.clone(), it.0.clone())).collect(),
            );
            let surroundings = if *lends_identity { secret.with_own_identity() } else { secret };
            evenkeel_admin::read_client_properties(&properties.0, &surroundings)
                .map_err(|error| format!("{PROPERTIES_KEY} in Secret {name}: {error}"))
        }
    }
}
