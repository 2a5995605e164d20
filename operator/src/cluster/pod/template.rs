//! What a cluster's pods are made from, and how a pod that exists differs from that.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{Config, KafkaCluster, TieredStorage};
use evenkeel_planner::{BrokerId, pods::Drift};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    cluster::{
        addresses::{self, Addresses},
        config::needs_restart,
        expose::ExternalEndpoint,
        names::{self, INTERNAL_PORT},
        pod_state::{broker_args, config_of, protection_of},
        quorum::Recovery,
        security::{LoginStep, Protection, TlsStep, authorities, store_login::StoreLogin},
    },
    context::Defaults,
};

pub const AUTHORITIES_DIR: &str = "/etc/evenkeel/login-cas";

pub struct PodTemplate<'a> {
    pub cluster: &'a KafkaCluster,
    pub defaults: &'a Defaults,
    pub image: String,
    /// The keys of `spec.config` that are set as dynamic defaults.
    pub dynamic_keys: BTreeSet<String>,
    pub peers: Vec<BrokerId>,
    pub cluster_id: Option<String>,
    pub ipv6: bool,
    pub protection: Protection,
    pub store: Option<(&'a TieredStorage, StoreLogin)>,
    /// The brokers that listen for clients outside.
    pub endpoints: BTreeMap<BrokerId, ExternalEndpoint>,
    /// Those clients are shown a certificate of their own.
    pub has_external_certificate: bool,
    /// The keys of the Secret with the CAs for logins.
    pub authorities: BTreeSet<String>,
    /// The brokers that go by their Service.
    pub stable: BTreeSet<BrokerId>,
    /// The brokers that are in a pool.
    pub pools: BTreeMap<BrokerId, String>,
    pub recovery: Option<Recovery>,
    pub leaving: BTreeSet<BrokerId>,
    /// Where the brokers run, or last ran.
    pub nodes: BTreeMap<BrokerId, String>,
    /// Where the brokers that are given up ran: by healing, or retired while they are down.
    pub lost_nodes: BTreeSet<String>,
}

impl PodTemplate<'_> {
    pub fn drift(&self, id: BrokerId, pod: &Pod) -> Drift {
        let is_join_arg = |it: &&String| {
            ["--peers=", "--cluster-id=", "--restore-"].iter().any(|flag| it.starts_with(flag))
        };
        let (join_args, file) = (broker_args(pod).iter().filter(is_join_arg), config_of(pod));
        Drift {
            bootstrap: self.cluster_id.is_none() && join_args.ne(&self.join_args()),
            protection: protection_of(pod) != self.protection
                || (self.protection.tls != TlsStep::Off
                    && addresses::is_advertised(self.cluster, id, pod)
                    && !self.stable.contains(&id)),
            spec: pod.annotations().get(names::REVISION) != Some(&self.revision(id))
                || needs_restart(&file, &self.cluster.spec.config, &self.dynamic_keys)
                || ExternalEndpoint::of_pod(pod).as_ref() != self.endpoints.get(&id),
            file: file != self.file(),
        }
    }

    /// The settings for the broker's file. The first pods get all, having no broker to ask.
    pub fn file(&self) -> Config {
        let all = self.cluster.spec.config.clone();
        all.into_iter().filter(|(key, _)| !self.dynamic_keys.contains(key)).collect()
    }

    /// Digests what the user wrote, not the pod made of it, so that a new operator restarts nothing.
    pub fn revision(&self, id: BrokerId) -> String {
        let (spec, label) = (&self.cluster.spec, self.cluster.spec.effective_rack_label());
        let pool = self.cluster.pool(self.pool(id));
        let resources = pool.map(|it| &it.resources).filter(|it| !it.is_empty());
        let resources = json!(resources.unwrap_or(&spec.resources));
        let always = [json!(self.image), json!(label), resources, json!(spec.pod_template)];
        // A newer field counts only where it is set, which keeps the revisions of older specs.
        let newer = spec.sidecar_user.iter().map(|user| json!(user));
        let store = self.store.iter();
        let store = store.map(|(it, login)| json!([it.url, it.workload_identity, login.digest]));
        let of_pool = pool.map(|pool| json!(pool.pod_template));
        let outside = self.shows_external_certificate(id).then(|| json!("external certificate"));
        let logins = self.login_args().into_iter().map(|arg| json!(arg));
        let newer = newer.chain(store).chain(of_pool).chain(outside).chain(logins);
        digest(&always.into_iter().chain(newer).collect())
    }

    /// The flags of logins by certificate and by token, as far as they can work.
    pub fn login_args(&self) -> Vec<String> {
        let (spec, Protection { tls, login }) = (&self.cluster.spec, self.protection);
        if tls == TlsStep::Off || login == LoginStep::Off {
            return Vec::new();
        }
        let is_wanted = |key| authorities::sources(spec).iter().any(|it| it.0 == key);
        let file = |flag, key| {
            (is_wanted(key) && self.authorities.contains(key))
                .then(|| format!("{flag}={AUTHORITIES_DIR}/{key}"))
        };
        let mut args = Vec::from_iter(file("--tls-client-ca", names::CLIENT_CA_KEY));
        let issuers_ca = file("--oidc-ca", names::ISSUER_CA_KEY);
        if let Some(oidc) =
            spec.oidc.as_ref().filter(|it| it.ca_secret_name.is_empty() || issuers_ca.is_some())
        {
            args.push(format!("--oidc-issuer={}", literal(&oidc.issuer)));
            args.push(format!("--oidc-audience={}", literal(&oidc.audience)));
            args.extend(
                oidc.user_claim.iter().map(|it| format!("--oidc-user-claim={}", literal(it))),
            );
            args.extend(issuers_ca);
        }
        args
    }

    pub fn pool(&self, id: BrokerId) -> Option<&str> {
        self.pools.get(&id).map(String::as_str)
    }

    pub fn shows_external_certificate(&self, id: BrokerId) -> bool {
        self.has_external_certificate
            && self.protection.tls != TlsStep::Off
            && self.endpoints.contains_key(&id)
    }

    /// The flags by which a broker bootstraps or joins the cluster.
    pub fn join_args(&self) -> Vec<String> {
        let peers: Vec<_> = self.peers.iter().map(|&id| self.address(id, INTERNAL_PORT)).collect();
        let mut args = vec![format!("--peers={}", peers.join(","))];
        match (&self.cluster_id, &self.store) {
            (Some(id), _) => args.push(format!("--cluster-id={id}")),
            (None, Some((store, _))) if !store.restore_from.is_empty() => {
                args.push(format!("--restore-from={}", literal(&store.restore_from)));
                args.extend(store.restore_what_is_left.then(|| "--restore-what-is-left".into()));
            }
            (None, _) => {}
        }
        args
    }

    pub fn address(&self, id: BrokerId, port: i32) -> String {
        let (cluster, domain) = (self.cluster, &*self.defaults.cluster_domain);
        Addresses { cluster, domain, stable: &self.stable }.of(id, port)
    }

    pub fn any_address(&self) -> &'static str {
        if self.ipv6 { "[::]" } else { "0.0.0.0" }
    }
}

/// Keeps the kubelet from putting a variable, which may be a key, in place of `$(NAME)` in an argument.
pub fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// A short text that changes when `value` does.
pub fn digest(value: &Value) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, value.to_string().as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(&digest.as_ref()[..12])
}
