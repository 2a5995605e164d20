//! TLS, logins and users: the Secrets behind them, and how far they can be on.

pub mod authorities;
mod certificates;
mod defaults;
mod external_tls;
mod logins;
mod secrets;
mod steps;
pub mod store_login;
mod tls;
mod users;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use evenkeel_crds::KafkaCluster;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;

pub use self::{
    defaults::Security,
    steps::{LoginStep, Protection, StagedFlag, TlsStep},
    tls::Hosts,
    users::Users,
};
use self::{
    logins::ClientTarget,
    users::{Password, Passwords},
};
use super::{names, provisioner::Provisioner};
use crate::{conditions::ReadyState, owned::Ownership};

/// Secrets are not watched, so this is how long a renewed certificate or a new password may wait.
const REREAD_AFTER: Duration = Duration::from_secs(10);
const REREAD_WHILE_BLOCKED: Duration = Duration::from_secs(2);

/// The cluster's Secrets, as last read or written.
#[derive(Default)]
pub struct Credentials {
    /// The CAs of the brokers' certificate, if there is one to mount.
    pub trust: Option<String>,
    /// The names of the brokers' Services that it covers.
    pub covered: BTreeSet<String>,
    /// Whether there is a certificate to mount for clients outside.
    pub has_external: bool,
    /// The keys of the Secret with the CAs for logins.
    pub authorities: BTreeSet<String>,
    pub passwords: Passwords,
    /// Changes whenever a Secret that pods mount does.
    pub mounted_version: String,
    has_admin: bool,
    /// The users that may have a Secret. `None` until the status has been consulted.
    users: Option<BTreeSet<String>>,
    obstacles: Vec<ReadyState>,
    read: Option<(Instant, SecretInputs)>,
}

/// What the Secrets were written for.
#[derive(PartialEq)]
struct SecretInputs {
    generation: Option<i64>,
    hosts: Hosts,
    claims: Vec<OwnerReference>,
}

impl Credentials {
    /// Whether the Secrets are due to be read again.
    pub fn are_stale(&self) -> bool {
        let lifetime = if self.obstacles.is_empty() { REREAD_AFTER } else { REREAD_WHILE_BLOCKED };
        self.read.as_ref().is_some_and(|(at, ..)| at.elapsed() >= lifetime)
    }

    /// Makes and renews the Secrets that the spec, or a pod among `running`, needs.
    pub async fn provide(
        &mut self,
        provisioner: &mut Provisioner<'_>,
        running: &[Protection],
        existing: Option<Security>,
        hosts: Hosts,
    ) -> anyhow::Result<()> {
        let cluster = provisioner.api.cluster;
        let generation = cluster.metadata.generation;
        let inputs = SecretInputs { generation, hosts, claims: provisioner.claims.to_vec() };
        if self.are_stale() || self.read.as_ref().is_none_or(|(_, then)| *then != inputs) {
            self.read = None;
            let mut round = Provisioner { obstacles: Vec::new(), ..*provisioner };
            let has_secrets = self.write(&mut round, running, existing, &inputs.hosts).await?;
            self.obstacles = round.obstacles;
            self.read = has_secrets.then(|| (Instant::now(), inputs));
        }
        provisioner.obstacles.extend(self.obstacles.iter().cloned());
        Ok(())
    }

    /// Returns whether any Secret is in use.
    async fn write(
        &mut self,
        provisioner: &mut Provisioner<'_>,
        running: &[Protection],
        existing: Option<Security>,
        hosts: &Hosts,
    ) -> anyhow::Result<bool> {
        let cluster = provisioner.api.cluster;
        let wanted = Security::protection(&cluster.spec, existing);
        let runs_tls = running.iter().any(|pod| pod.tls != TlsStep::Off);
        let needs_tls = runs_tls || wanted.tls != TlsStep::Off;
        let needs_admin = running.iter().chain([&wanted]).any(|pod| pod.login != LoginStep::Off);

        // With every pod gone, the last good certificate still brings the brokers back.
        let in_use = runs_tls || (running.is_empty() && existing.is_some_and(|has| has.tls));
        let certificates = match needs_tls {
            true => tls::provide(provisioner, hosts, in_use, wanted.tls != TlsStep::Off).await?,
            false => None,
        };
        let (certificates, covered) = certificates.unzip();
        self.covered = covered.unwrap_or_default();
        let has_tls = wanted.tls != TlsStep::Off;
        let external = external_tls::provide(provisioner, &hosts.outside, has_tls).await?;
        self.has_external = external.is_some();
        self.trust = certificates.as_ref().map(tls::trust_in);
        // A file that said plaintext, for want of a CA, would have clients send records in the clear.
        let trust = self.trust.clone().filter(|_| wanted.tls != TlsStep::Off);
        let bootstrap = &names::bootstrap_address(cluster, provisioner.api.domain());
        let target = (trust.is_some() || wanted.tls == TlsStep::Off)
            .then_some(ClientTarget { bootstrap, trust: trust.as_deref() });
        let admin = match target.filter(|_| needs_admin) {
            Some(target) => {
                logins::provide(provisioner, names::admin(cluster), "admin", target).await?
            }
            None => None,
        };
        self.has_admin = admin.is_some();
        let authorities =
            authorities::provide(provisioner, has_tls && wanted.login != LoginStep::Off).await?;
        self.authorities = authorities
            .iter()
            .flat_map(|it| it.data.iter().flatten())
            .map(|it| it.0.clone())
            .collect();
        let mounted = certificates.iter().chain(&admin).chain(&external).chain(&authorities);
        let mounted = mounted.filter_map(Secret::resource_version);
        self.mounted_version = mounted.collect::<Vec<_>>().join(",");
        self.write_users(provisioner, target).await?;
        Ok(needs_tls || needs_admin)
    }

    async fn write_users(
        &mut self,
        provisioner: &mut Provisioner<'_>,
        target: Option<ClientTarget<'_>>,
    ) -> anyhow::Result<()> {
        let (api, cluster) = (provisioner.api, provisioner.api.cluster);
        let wanted: BTreeSet<_> = (cluster.spec.users.iter())
            .filter(|user| user.principal.is_none())
            .map(|user| user.name.clone())
            .collect();
        self.passwords.retain(|user, _| wanted.contains(user));
        for gone in self.users(cluster).difference(&wanted) {
            let secret: Option<Secret> = api.get(&names::user(cluster, gone)).await?;
            if let Some(secret) = secret.filter(|it| api.ownership(it) != Ownership::Foreign) {
                api.delete(&secret).await?;
            }
        }
        self.users = Some(wanted.clone());
        let Some(target) = target else { return Ok(()) };
        for user in wanted {
            let name = names::user(cluster, &user);
            if let Some(secret) = logins::provide(provisioner, name, &user, target).await? {
                let text = secrets::text(&secret, names::PASSWORD_KEY);
                let salt = secret.uid().unwrap_or_default();
                if cluster.spec.sidecar_user.as_ref() == Some(&user) {
                    self.mounted_version +=
                        &format!(",{}", secret.resource_version().unwrap_or_default());
                }
                self.passwords.insert(user, Password { text, salt });
            }
        }
        Ok(())
    }

    /// Has the next round delete the Secret of a user that the brokers no longer have. The status
    /// doesn't list one that was left out when the KafkaCluster was made again.
    pub fn discard(&mut self, cluster: &KafkaCluster, user: String) {
        // A principal may be any text, and had no Secret.
        if !user.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-') {
            return;
        }
        let mut users = self.users(cluster);
        users.insert(user);
        (self.users, self.read) = (Some(users), None);
    }

    /// The users that may have a Secret.
    pub fn users(&self, cluster: &KafkaCluster) -> BTreeSet<String> {
        let recorded = || cluster.status.iter().flat_map(|status| status.users.clone()).collect();
        self.users.clone().unwrap_or_else(recorded)
    }

    /// Whether the Secrets are there that a pod with `protection` mounts.
    pub fn suffice_for(&self, protection: Protection) -> bool {
        (protection.tls == TlsStep::Off || self.trust.is_some())
            && (protection.login == LoginStep::Off || self.has_admin)
    }
}
