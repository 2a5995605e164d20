//! What a cluster is to look like.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{BrokerId, Cluster};
use crate::store::Minio;

/// Whose brokers a cluster runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    /// `evenkeel-broker`, from this checkout's `target/`.
    Evenkeel,
    /// Apache Kafka in KRaft mode. Its controller is a process of its own, so that any broker may be stopped.
    /// `EVENKEEL_KAFKA` chooses an older [`super::KafkaRelease`].
    ApacheKafka,
}

impl Flavor {
    /// Evenkeel, or Apache Kafka if `EVENKEEL_AGAINST_KAFKA` is set: that shows whether a test expects the right thing.
    pub fn under_test() -> Self {
        if std::env::var_os("EVENKEEL_AGAINST_KAFKA").is_some() {
            Self::ApacheKafka
        } else {
            Self::Evenkeel
        }
    }
}

/// Describes a [`Cluster`]. Brokers have the ids 0, 1, 2 and so on.
#[derive(Debug, Clone)]
pub struct ClusterBuilder {
    pub(super) flavor: Flavor,
    pub(super) brokers: BrokerId,
    pub(super) racks: Vec<String>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) flags: Vec<String>,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) secret: Option<String>,
    pub(super) tls: bool,
    pub(super) logins: bool,
    pub(super) full_speed: bool,
    pub(super) disk_mebibytes: Option<u64>,
}

impl ClusterBuilder {
    /// A cluster of `brokers` brokers with default settings.
    pub fn new(flavor: Flavor, brokers: BrokerId) -> Self {
        let (racks, settings, flags, variables) = Default::default();
        Self {
            flavor,
            brokers,
            racks,
            settings,
            flags,
            variables,
            secret: None,
            tls: false,
            logins: false,
            full_speed: false,
            disk_mebibytes: None,
        }
    }

    /// Deals these racks out in turn: with `["a", "b"]`, brokers 0 and 2 are in `a`.
    pub fn racks(mut self, racks: &[&str]) -> Self {
        self.racks = racks.iter().map(|&rack| rack.into()).collect();
        self
    }

    /// Gives every broker a setting of `server.properties`.
    pub fn set(mut self, key: &str, value: impl ToString) -> Self {
        self.settings.insert(key.into(), value.to_string());
        self
    }

    /// Adds to every broker's command line.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.into()));
        self
    }

    /// Sets a variable in every broker's environment.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Turns tiered storage on.
    pub fn store(mut self, minio: &Minio) -> Self {
        self.variables.extend(minio.login());
        self.flags(&["--remote-url", Minio::URL])
    }

    /// Has records uploaded and backed up twice a second, and leave the brokers' disks soon after.
    pub fn offloading_at_once(self) -> Self {
        let eager = self.set("remote.upload.interval.ms", 500).set("log.local.retention.ms", 0);
        eager.set("log.retention.check.interval.ms", 500)
    }

    /// Gives Evenkeel's brokers a cluster secret. Without one, their internal listeners need no login.
    pub fn secret(mut self, secret: &str) -> Self {
        self.secret = Some(secret.into());
        self
    }

    /// Requires TLS of clients and between brokers, under [`Cluster::authority`].
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Requires clients to log in, and holds all but `admin` to the ACLs.
    pub fn logins(mut self) -> Self {
        self.logins = true;
        self.secret.get_or_insert_with(|| "the-clusters-own-words".into());
        self
    }

    /// Gives each broker a [`crate::Disk`] of its own. Ask [`crate::Disk::available`] first.
    pub fn disks(mut self, mebibytes: u64) -> Self {
        self.disk_mebibytes = Some(mebibytes);
        self
    }

    /// Runs Apache Kafka with the JVM flags of its own start script, as a fair benchmark must.
    pub fn full_speed(mut self) -> Self {
        self.full_speed = true;
        self
    }

    /// Starts the brokers, and waits until each of them lists them all.
    pub async fn start(self) -> Result<Cluster> {
        let mut cluster = self.prepare().await?;
        cluster.start_all().await?;
        Ok(cluster)
    }

    /// Picks ports and directories but starts no broker, for tests of how a cluster forms or is secured.
    pub async fn prepare(self) -> Result<Cluster> {
        Cluster::prepare(self).await
    }
}
