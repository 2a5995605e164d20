//! Reaches a KafkaCluster's brokers through the Kubernetes API.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use evenkeel_admin::{Admin, Dial};
use evenkeel_crds::{Attach, KafkaCluster, KafkaClusterStatus};
use evenkeel_planner::BrokerId;
use evenkeel_protocol::client::{self, ClientConfig, Connection, Login};
use evenkeel_protocol::tls::ClientTls;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use tokio::net::{TcpListener, TcpStream};

use crate::args::{self, Global};
use crate::output;

const INTERNAL_PORT: u16 = 9093;

/// A client whose default namespace is the one to use.
pub async fn client(global: &Global) -> Result<Client> {
    let options = KubeConfigOptions { context: global.context.clone(), ..Default::default() };
    let config = async {
        anyhow::Ok(match (&global.kubeconfig, &global.context) {
            (Some(path), _) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await?,
        })
    };
    let mut config = config.await.context("found no usable kubeconfig (pass --kubeconfig, or --bootstrap-server to go without Kubernetes)")?;
    if let Some(namespace) = &global.namespace {
        config.default_namespace.clone_from(namespace);
    }
    Client::try_from(config).context("can't make a Kubernetes client")
}

/// Gets an object, or says which of its kind there are.
pub async fn get<K>(client: &Client, name: &str) -> Result<K>
where
    K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
    K: Clone + std::fmt::Debug + serde::de::DeserializeOwned,
{
    let (api, kind) = (Api::<K>::default_namespaced(client.clone()), K::kind(&()));
    if let Some(object) = api
        .get_opt(name)
        .await
        .map_err(plain)
        .with_context(|| format!("can't read {kind} {name}"))?
    {
        return Ok(object);
    }
    let namespace = client.default_namespace();
    let others = api.list_metadata(&kube::api::ListParams::default().limit(10)).await;
    let others: Vec<String> =
        others.into_iter().flatten().filter_map(|other| other.metadata.name).collect();
    if others.is_empty() {
        bail!("namespace {namespace} has no {kind} {name}; pass --namespace if it is in another");
    }
    bail!("namespace {namespace} has no {kind} {name}, but it has {}", output::list(others))
}

/// An API error's own message, without the dump of its fields.
pub fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        other => other.into(),
    }
}

/// Logs in as the operator does, with the cluster secret on the brokers' internal listeners.
pub async fn admin(client: &Client, cluster: KafkaCluster) -> Result<Admin> {
    let name = &cluster.name_any();
    if let Some(attach) = &cluster.spec.attach {
        return attached(client, attach).await;
    }
    if cluster.spec.stopped {
        bail!("KafkaCluster {name} is stopped; set spec.stopped to false first");
    }
    let status = cluster.status.clone().unwrap_or_default();
    let weights = cluster.weights(status.brokers.iter().map(|row| (row.id, row.pool.as_deref())));
    let bootstrap: Vec<String> =
        status.brokers.iter().map(|broker| internal_address(name, &status, broker.id)).collect();
    if bootstrap.is_empty() {
        bail!(
            "KafkaCluster {name} has no brokers yet; `kubectl describe kafkacluster {name}` says why"
        );
    }
    let secret_name = format!("{name}-cluster-secret");
    let password = file(&get(client, &secret_name).await?, "secret").context(secret_name)?;
    let login = Login::with_cluster_secret(String::from_utf8(password)?.trim());
    let tls = status.ca_certificate.map(|pem| ClientTls::from_ca_pem(pem.as_bytes())).transpose();
    let tls = tls.with_context(|| format!("status.caCertificate of KafkaCluster {name}"))?;
    let forwards = PortForwards {
        pods: Api::default_namespaced(client.clone()),
        config: ClientConfig { tls, sasl: Some(login), ..ClientConfig::default() },
    };
    let admin = Admin::new(bootstrap, Arc::new(forwards));
    admin.weigh(weights);
    admin.locate(status.brokers.into_iter().filter_map(|row| Some((row.id, row.node?))).collect());
    Ok(admin)
}

/// A port-forward needs only the pod, but the broker's certificate is checked against the whole name.
fn internal_address(name: &str, status: &KafkaClusterStatus, id: BrokerId) -> String {
    let service = status.bootstrap_servers.as_deref().and_then(|address| address.rsplit_once(':'));
    let domain = service.and_then(|(host, _)| host.strip_prefix(name)).unwrap_or_default();
    format!("{name}-{id}.{name}-brokers{domain}:{INTERNAL_PORT}")
}

/// An attached cluster has no pods to forward to, so its brokers are dialled directly.
async fn attached(client: &Client, attach: &Attach) -> Result<Admin> {
    let bootstrap = attach.bootstrap_servers.split(',').map(args::address);
    let bootstrap = bootstrap
        .collect::<Result<_, _>>()
        .map_err(|cause| anyhow!("spec.attach.bootstrapServers: {cause}"))?;
    let mut config = ClientConfig::default();
    if !attach.secret_name.is_empty() {
        let secret: Secret = get(client, &attach.secret_name).await?;
        let in_secret = || format!("Secret {}", attach.secret_name);
        let properties = file(&secret, "client.properties").with_context(in_secret)?;
        let keys = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0));
        let surroundings = evenkeel_admin::Surroundings::of_secret(keys.collect());
        config = evenkeel_admin::read_client_properties(properties, &surroundings)
            .with_context(in_secret)?;
    }
    Ok(Admin::new(bootstrap, Arc::new(config)))
}

fn file(secret: &Secret, key: &str) -> io::Result<Vec<u8>> {
    let value = secret.data.as_ref().and_then(|data| data.get(key));
    value
        .map(|bytes| bytes.0.clone())
        .ok_or_else(|| io::Error::other(format!("the Secret has no key {key}")))
}

struct PortForwards {
    pods: Api<Pod>,
    config: ClientConfig,
}

impl PortForwards {
    /// A socket whose other end is the pod's internal listener.
    async fn open(&self, pod: &str) -> Result<TcpStream> {
        let forward = self.pods.portforward(pod, &[INTERNAL_PORT]).await.map_err(plain);
        let mut forward =
            forward.context("can't forward a port, which needs the right to pods/portforward")?;
        let mut remote =
            forward.take_stream(INTERNAL_PORT).context("the port was not forwarded")?;

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let ours = TcpStream::connect(listener.local_addr()?).await?;
        // Another local user could connect first, and must not be given the tunnel.
        let mut local = loop {
            let (socket, peer) = listener.accept().await?;
            if peer == ours.local_addr()? {
                break socket;
            }
        };
        local.set_nodelay(true)?;
        tokio::spawn(async move {
            // The connection at the other end reports a failure, as a closed socket.
            let _ = tokio::io::copy_bidirectional(&mut local, &mut remote).await;
            forward.abort();
        });
        Ok(ours)
    }
}

impl Dial for PortForwards {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Connection, client::Error>> {
        Box::pin(async move {
            // A broker's host name begins with its pod's, or with its Service's.
            let pod = address.split(['.', ':']).next().unwrap_or(address);
            let pod = pod.strip_suffix("-broker").unwrap_or(pod);
            let socket = self.open(pod).await.map_err(|error| client::Error::Connect {
                address: format!("pod {pod}"),
                cause: io::Error::other(output::describe(&error)),
            })?;
            Connection::connect_over(socket, address, &self.config).await
        })
    }
}
