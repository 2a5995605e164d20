//! Clusters of real broker processes, Evenkeel's or Apache Kafka's, and what can befall them.

mod apache;
mod broker;
mod builder;
mod disks;
mod logins;
mod release;
mod tiering;
mod tls;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow, ensure};
use evenkeel_protocol::client::ClientConfig;
use rustix::process::Signal;
use tempfile::TempDir;

pub use self::broker::Broker;
pub use self::builder::{ClusterBuilder, Flavor};
pub use self::logins::ADMIN_PASSWORD;
pub use self::release::KafkaRelease;
use crate::authority::Authority;
use crate::client::Client;
use crate::disk::Disk;
use crate::process::{Process, read_text, tail};
use crate::wait::eventually;

/// A broker's `node.id`.
pub type BrokerId = i32;

/// Brokers on loopback, with their data in a temporary directory. Dropping it kills them and removes the data.
///
/// It then prints the end of each log, which the test runner shows only if the test failed. With
/// `EVENKEEL_KEEP=1` in the environment, the data and the whole logs stay.
#[derive(Debug)]
pub struct Cluster {
    brokers: BTreeMap<BrokerId, Broker>,
    log_disks: BTreeMap<BrokerId, Vec<Disk>>,
    apache: Option<apache::Controller>,
    authority: Authority,
    spec: ClusterBuilder,
    root: TempDir,
}

impl Cluster {
    /// Describes a cluster of Evenkeel's brokers.
    pub fn evenkeel(brokers: BrokerId) -> ClusterBuilder {
        ClusterBuilder::new(Flavor::Evenkeel, brokers)
    }

    /// Describes a cluster of Apache Kafka's brokers.
    pub fn apache_kafka(brokers: BrokerId) -> ClusterBuilder {
        ClusterBuilder::new(Flavor::ApacheKafka, brokers)
    }

    async fn prepare(spec: ClusterBuilder) -> Result<Self> {
        let keep = std::env::var_os("EVENKEEL_KEEP").is_some();
        let root =
            tempfile::Builder::new().prefix("evenkeel-cluster-").disable_cleanup(keep).tempdir()?;
        let apache = match spec.flavor {
            Flavor::Evenkeel => None,
            Flavor::ApacheKafka => Some(apache::Controller::start(&spec, root.path()).await?),
        };
        let authority = Authority::new()?;
        let (brokers, log_disks) = Default::default();
        let mut cluster = Self { brokers, log_disks, apache, authority, spec, root };
        fs::write(cluster.ca_file(), cluster.authority.pem())?;
        for _ in 0..cluster.spec.brokers {
            let id = cluster.prepare_broker()?;
            cluster.attach_disk(id).await?;
        }
        Ok(cluster)
    }

    /// Whose brokers these are.
    pub fn flavor(&self) -> Flavor {
        self.spec.flavor
    }

    /// Which Apache Kafka runs, if one does.
    pub fn kafka_release(&self) -> Option<KafkaRelease> {
        self.apache.as_ref().map(|controller| controller.release)
    }

    /// Its brokers then forward nothing to the controller, which is one of them.
    fn uses_zookeeper(&self) -> bool {
        self.kafka_release().is_some_and(|release| release.uses_zookeeper)
    }

    /// A directory for the test's own files, removed with the cluster.
    pub fn dir(&self) -> &Path {
        self.root.path()
    }

    /// Leaves the data and the logs in [`Self::dir`] when the cluster is dropped.
    pub fn keep_files(&mut self) {
        self.root.disable_cleanup(true);
    }

    /// The ids of all brokers, running or not.
    pub fn ids(&self) -> Vec<BrokerId> {
        self.brokers.keys().copied().collect()
    }

    /// The ids of the brokers that were started, and neither stopped nor paused since.
    pub fn running(&self) -> Vec<BrokerId> {
        let brokers = self.brokers.values();
        brokers
            .filter(|broker| broker.process.is_some() && !broker.paused)
            .map(|broker| broker.id)
            .collect()
    }

    /// The process ids of the brokers that have one, and of Apache Kafka's controller.
    pub fn pids(&self) -> Vec<u32> {
        let controller = self.apache.iter().map(|controller| controller.process.id());
        self.brokers.values().filter_map(Broker::pid).chain(controller).collect()
    }

    /// A broker's addresses, files and log.
    pub fn broker(&self, id: BrokerId) -> &Broker {
        self.brokers.get(&id).expect("tests name brokers of their cluster")
    }

    /// A broker, to change how it next starts.
    pub fn broker_mut(&mut self, id: BrokerId) -> &mut Broker {
        self.brokers.get_mut(&id).expect("tests name brokers of their cluster")
    }

    /// The `bootstrap.servers` of this cluster: every broker, running or not.
    pub fn bootstrap(&self) -> String {
        self.brokers.values().map(Broker::address).collect::<Vec<_>>().join(",")
    }

    /// A client that speaks the raw protocol to this cluster.
    pub fn client(&self) -> Client {
        let first = self.uses_zookeeper().then(|| self.broker(0).address());
        Client::new(&first.unwrap_or_else(|| self.bootstrap())).with_config(self.client_config())
    }

    /// How [`Self::client`] connects: with TLS and as `admin`, if every broker takes that.
    pub fn client_config(&self) -> ClientConfig {
        let has_tls = self.brokers.values().all(|broker| broker.tls_mode.is_some());
        let tls = has_tls.then(|| self.authority.client_tls().expect("its own certificate parses"));
        let has_logins = self.brokers.values().all(|broker| broker.login_mode.is_some());
        let sasl = has_logins.then(|| logins::scram("admin", ADMIN_PASSWORD));
        ClientConfig { tls, sasl, ..ClientConfig::default() }
    }

    /// Starts a broker's process, and waits for nothing.
    pub fn spawn(&mut self, id: BrokerId) -> Result<()> {
        let broker = self.broker(id);
        ensure!(broker.process.is_none(), "broker {id} is already running");
        self.certify(broker)?;
        let command = match &self.apache {
            Some(controller) => controller.broker_command(broker)?,
            None => {
                let founders: Vec<_> =
                    (0..self.spec.brokers).map(|id| self.broker(id).internal_address()).collect();
                broker.evenkeel_command(&founders.join(","), self.spec.secret.as_deref())?
            }
        };
        let process = Process::start_logging_to(broker.complete(command), &broker.log_file)?;
        self.broker_mut(id).process = Some(process);
        Ok(())
    }

    /// Starts a broker, and waits until it and all running brokers list each other. That takes a majority:
    /// to start a broker without one, use [`Self::spawn`].
    pub async fn start(&mut self, id: BrokerId) -> Result<()> {
        // ZooKeeper refuses a broker for as long as the session of its killed process lasts.
        if let Some(&other) = self.running().first().filter(|_| self.uses_zookeeper()) {
            let client =
                Client::new(&self.broker(other).address()).with_config(self.client_config());
            eventually("the broker's old session has ended", async || {
                ensure!(!client.brokers().await?.contains_key(&id), "it is still listed");
                Ok(())
            })
            .await?;
        }
        self.spawn(id)?;
        self.wait_until_formed().await
    }

    /// Starts every stopped broker at once, and waits until they all list each other.
    pub async fn start_all(&mut self) -> Result<()> {
        // The first becomes the controller, which is the one that `client` asks.
        if self.uses_zookeeper() && self.broker(0).process.is_none() {
            self.start(0).await?;
        }
        for id in self.ids() {
            if self.broker(id).process.is_none() {
                self.spawn(id)?;
            }
        }
        self.wait_until_formed().await
    }

    /// Waits until every running broker lists every running broker. Fails at once if one of them has ended.
    pub async fn wait_until_formed(&mut self) -> Result<()> {
        let running = self.running();
        eventually("the running brokers list each other", async || {
            if let Err(ended) = self.ensure_none_ended() {
                return Ok(Err(ended));
            }
            for &id in &running {
                let client =
                    Client::new(&self.broker(id).address()).with_config(self.client_config());
                let listed = client.brokers().await?;
                ensure!(
                    running.iter().all(|id| listed.contains_key(id)),
                    "broker {id} lists {listed:?}"
                );
            }
            Ok(Ok(()))
        })
        .await?
    }

    /// Waits until a broker has logged `text`, in this run or an earlier one.
    pub async fn wait_for_log(&self, id: BrokerId, text: &str) -> Result<()> {
        eventually(&format!("broker {id} logs {text:?}"), async || {
            ensure!(self.broker(id).log().contains(text), "it has not");
            Ok(())
        })
        .await
    }

    /// Fails if a broker has ended without being told to.
    pub fn ensure_none_ended(&mut self) -> Result<()> {
        for broker in self.brokers.values_mut() {
            if let Some(status) = broker.process.as_mut().and_then(Process::exit_status) {
                return Err(anyhow!(
                    "broker {} ended ({status}):\n{}",
                    broker.id,
                    tail(&broker.log(), 20)
                ));
            }
        }
        Ok(())
    }

    /// Makes a broker with the next id, but doesn't start it.
    pub fn prepare_broker(&mut self) -> Result<BrokerId> {
        let id = self.brokers.len() as BrokerId;
        self.brokers.insert(id, Broker::new(id, &self.spec, self.root.path())?);
        Ok(id)
    }

    /// Starts a new broker with the next id, and waits until it has joined.
    pub async fn add_broker(&mut self) -> Result<BrokerId> {
        let id = self.prepare_broker()?;
        self.attach_disk(id).await?;
        self.start(id).await?;
        Ok(id)
    }

    /// `kill -9`. The process is gone when this returns. Fails if it had ended by itself.
    pub fn kill(&mut self, id: BrokerId) -> Result<()> {
        self.signal(id, Signal::KILL)?;
        self.forget_process(id);
        Ok(())
    }

    /// `kill -9` of every broker, all before any is waited for.
    pub fn kill_all(&mut self) -> Result<()> {
        let mut alive = self.ids();
        alive.retain(|&id| self.broker(id).process.is_some());
        alive.iter().try_for_each(|&id| self.signal(id, Signal::KILL))?;
        alive.into_iter().for_each(|id| self.forget_process(id));
        Ok(())
    }

    /// SIGTERM, then waits for the end. Fails unless the broker ends cleanly.
    pub async fn stop(&mut self, id: BrokerId) -> Result<()> {
        self.signal(id, Signal::TERM)?;
        let status = self.wait_for_exit(id).await?;
        // A JVM reports the signal even after an orderly shutdown.
        let clean = if self.apache.is_some() { 128 + Signal::TERM.as_raw() } else { 0 };
        ensure!(status.code() == Some(clean), "broker {id} answered SIGTERM with {status}");
        Ok(())
    }

    /// [`Self::stop`], then [`Self::start`].
    pub async fn restart(&mut self, id: BrokerId) -> Result<()> {
        self.stop(id).await?;
        self.start(id).await
    }

    /// SIGSTOP: the broker falls silent, and its connections stay open.
    pub fn pause(&mut self, id: BrokerId) -> Result<()> {
        self.signal(id, Signal::STOP)?;
        self.broker_mut(id).paused = true;
        Ok(())
    }

    /// SIGCONT.
    pub fn resume(&mut self, id: BrokerId) -> Result<()> {
        self.signal(id, Signal::CONT)?;
        self.broker_mut(id).paused = false;
        Ok(())
    }

    /// Sends a signal, and does not wait for the broker to end.
    pub fn signal(&mut self, id: BrokerId, signal: Signal) -> Result<()> {
        self.process(id)?.signal(signal)
    }

    /// Waits for a broker to end, as one does that refuses to start.
    pub async fn wait_for_exit(&mut self, id: BrokerId) -> Result<ExitStatus> {
        let status = self.process(id)?.wait().await?;
        self.forget_process(id);
        Ok(status)
    }

    /// Gives a stopped broker an empty disk.
    pub fn wipe(&mut self, id: BrokerId) -> Result<()> {
        let broker = self.broker(id);
        ensure!(broker.process.is_none(), "stop broker {id} before wiping it");
        fs::remove_dir_all(&broker.data_dir).with_context(|| format!("wiping broker {id}"))
    }

    fn process(&mut self, id: BrokerId) -> Result<&mut Process> {
        self.broker_mut(id).process.as_mut().with_context(|| format!("broker {id} is not running"))
    }

    fn forget_process(&mut self, id: BrokerId) {
        let broker = self.broker_mut(id);
        (broker.process, broker.paused) = (None, false);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Only a test's runner hides this when all went well, and it names each test's thread after the test.
        if std::thread::current().name() == Some("main") {
            return;
        }
        let controller = self.apache.iter().map(|controller| &controller.log_file);
        for file in self.brokers.values().map(|broker| &broker.log_file).chain(controller) {
            eprintln!("---- the end of {} ----\n{}", file.display(), tail(&read_text(file), 40));
        }
    }
}
