//! Decides what `auth` and `tls` mean where the spec leaves them out.
//!
//! A new cluster is closed, and one that exists keeps what it has. A default in the CRD would apply
//! to stored objects too, so the claims carry a record instead.

use std::collections::BTreeMap;

use evenkeel_crds::{Auth, KafkaCluster, KafkaClusterSpec};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::steps::{LoginStep, Protection, TlsStep};
use crate::{cluster::names, conditions::ReadyState};

/// Whether a cluster has logins and TLS, however far they are on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Security {
    pub scram: bool,
    pub tls: bool,
}

impl Security {
    /// What a cluster has: whatever one of its claims or pods has. `None` for a new cluster.
    pub fn existing<'a>(
        cluster: &KafkaCluster,
        claims: impl Iterator<Item = &'a PersistentVolumeClaim>,
        running: &[Protection],
    ) -> Option<Self> {
        let of_pod = |pod: &Protection| Self {
            scram: pod.login != LoginStep::Off,
            tls: pod.tls != TlsStep::Off,
        };
        let either = |a: Self, b: Self| Self { scram: a.scram || b.scram, tls: a.tls || b.tls };
        let found = claims.filter_map(Self::on_claim).chain(running.iter().map(of_pod));
        // The status outlasts the loss of every claim.
        found.reduce(either).or_else(|| {
            let status = cluster.status.as_ref()?;
            (status.auth.is_some() || status.cluster_id.is_some()).then(|| Self {
                scram: status.auth == Some(Auth::Scram),
                tls: status.tls == Some(true),
            })
        })
    }

    /// A used claim with no record is from 0.1, whose default was open. One with no mark at all,
    /// such as a restored snapshot, says nothing.
    fn on_claim(claim: &PersistentVolumeClaim) -> Option<Self> {
        let get = |key| claim.annotations().get(key).map(String::as_str);
        get(names::AUTH).or(get(names::RACK))?;
        Some(Self {
            scram: get(names::AUTH).is_some_and(|auth| auth != "None"),
            tls: get(names::TLS).is_some_and(|tls| tls != "false"),
        })
    }

    /// What the spec writes, and for the rest what the cluster has.
    pub fn in_effect(spec: &KafkaClusterSpec, existing: Option<Self>) -> Self {
        let default = existing.unwrap_or(Self { scram: true, tls: spec.auth != Some(Auth::None) });
        Self {
            scram: spec.auth.map_or(default.scram, |auth| auth == Auth::Scram),
            tls: spec.tls.as_ref().map_or(default.tls, |tls| tls.enabled),
        }
    }

    /// Where the spec wants every broker of a cluster that has `existing`.
    pub fn protection(spec: &KafkaClusterSpec, existing: Option<Self>) -> Protection {
        let security = Self::in_effect(spec, existing);
        let tls = match security.tls {
            false => TlsStep::Off,
            true if spec.tls.as_ref().is_some_and(|tls| tls.allow_plaintext) => TlsStep::Dial,
            true => TlsStep::Require,
        };
        let login = match security.scram {
            false => LoginStep::Off,
            true if spec.allow_anonymous => LoginStep::Optional,
            true => LoginStep::Require,
        };
        Protection { tls, login }
    }

    /// What the claims should say. Beside open pods, a switch counts only once a pod has begun it,
    /// so that undoing an edit that never took effect locks no client out.
    pub fn to_record(spec: &KafkaClusterSpec, existing: Option<Self>, has_pods: bool) -> Self {
        let wanted = Self::in_effect(spec, existing);
        let begun = existing.filter(|_| has_pods).unwrap_or(wanted);
        Self { scram: wanted.scram && begun.scram, tls: wanted.tls && begun.tls }
    }

    /// The record on a claim.
    pub fn annotations(self) -> BTreeMap<String, String> {
        let auth = if self.scram { "SCRAM" } else { "None" };
        [(names::AUTH.to_owned(), auth.to_owned()), (names::TLS.to_owned(), self.tls.to_string())]
            .into()
    }

    /// As the spec would write it.
    pub fn auth(self) -> Auth {
        if self.scram { Auth::Scram } else { Auth::None }
    }

    /// Refuses a spec that counts on logins which the cluster doesn't have. The CRD can't, when a
    /// KafkaCluster is made on the claims of an open one.
    pub fn refusal(spec: &KafkaClusterSpec, existing: Option<Self>) -> Option<ReadyState> {
        let needs_logins = spec.expose.is_some() || !spec.users.is_empty() || spec.allow_anonymous;
        let message = "This cluster has no logins, which spec.users, allowAnonymous and expose \
                       count on. Write auth: SCRAM; or, to expose it to everyone, auth: None.";
        (needs_logins && spec.auth.is_none() && !Self::in_effect(spec, existing).scram)
            .then(|| ReadyState::stalled("InvalidConfig", message))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::api::typed;

    const OPEN: Security = Security { scram: false, tls: false };
    const CLOSED: Security = Security { scram: true, tls: true };
    const CLOSED_POD: Protection = Protection { tls: TlsStep::Require, login: LoginStep::Require };

    fn spec(text: &str) -> KafkaClusterSpec {
        evenkeel_crds::yaml::from_str(text).unwrap()
    }

    fn existing(claims: &[Value], pods: &[Protection], status: Value) -> Option<Security> {
        let cluster = KafkaCluster { status: typed(status), ..KafkaCluster::new("a", spec("{}")) };
        let claim = |marks| typed(json!({"metadata": {"annotations": marks}}));
        Security::existing(&cluster, Vec::from_iter(claims.iter().map(claim)).iter(), pods)
    }

    #[test]
    fn a_new_cluster_is_closed_unless_the_spec_says_otherwise() {
        let new = |text| Security::in_effect(&spec(text), existing(&[], &[], json!({})));
        assert_eq!([new("{}"), new("auth: SCRAM"), new("tls: {enabled: true}")], [CLOSED; 3]);
        assert_eq!(new("auth: None"), OPEN);
        assert_eq!(new("tls: {enabled: false}"), Security { tls: false, ..CLOSED });
        assert_eq!(new("{auth: None, tls: {enabled: true}}"), Security { tls: true, ..OPEN });
    }

    #[test]
    fn a_cluster_keeps_what_it_has_where_the_spec_is_silent() {
        for (scram, tls) in [(false, false), (false, true), (true, false), (true, true)] {
            let has = Security { scram, tls };
            let found = existing(&[json!(has.annotations())], &[], Value::Null);
            assert_eq!(Security::in_effect(&spec("{}"), found), has);
            assert_eq!(Security::in_effect(&spec("auth: None"), found).tls, tls);
            assert_eq!(Security::in_effect(&spec("auth: SCRAM"), found).tls, tls);
        }
    }

    #[test]
    fn a_cluster_from_before_the_record_has_what_its_pods_run() {
        let used = [json!({names::RACK: "a"})];
        assert_eq!(existing(&used, &[], Value::Null), Some(OPEN));
        assert_eq!(existing(&[json!({})], &[Protection::default()], Value::Null), Some(OPEN));
        assert_eq!(existing(&used, &[CLOSED_POD], Value::Null), Some(CLOSED));
    }

    #[test]
    fn no_doubt_opens_a_cluster() {
        let [open, closed] = [OPEN, CLOSED].map(|it| json!(it.annotations()));
        assert_eq!(existing(&[open.clone(), closed], &[], Value::Null), Some(CLOSED));
        assert_eq!(existing(&[open], &[CLOSED_POD], Value::Null), Some(CLOSED));
        let garbled = json!({names::AUTH: "scram", names::TLS: "yes"});
        assert_eq!(existing(&[garbled], &[], Value::Null), Some(CLOSED));
        let restored = existing(&[json!({})], &[], Value::Null);
        assert_eq!(Security::in_effect(&spec("{}"), restored), CLOSED);
    }

    #[test]
    fn a_cluster_that_lost_every_claim_starts_again_as_it_was() {
        assert_eq!(existing(&[], &[], json!({"auth": "SCRAM", "tls": true})), Some(CLOSED));
        assert_eq!(existing(&[], &[], json!({"auth": "None", "tls": false})), Some(OPEN));
    }

    #[test]
    fn an_edit_that_no_pod_has_taken_up_can_be_undone() {
        let closing = spec("{auth: SCRAM, tls: {enabled: true, secretName: absent}}");
        assert_eq!(Security::to_record(&closing, Some(OPEN), true), OPEN);
        assert_eq!(Security::to_record(&closing, Some(OPEN), false), CLOSED);
        assert_eq!(Security::to_record(&closing, Some(CLOSED), true), CLOSED);
        let opening = spec("{auth: None, tls: {enabled: false}}");
        assert_eq!(Security::to_record(&opening, Some(CLOSED), true), OPEN);
    }

    #[test]
    fn an_open_cluster_is_exposed_only_if_the_spec_says_that_it_is_open() {
        let is_refused = |text, has| Security::refusal(&spec(text), has).is_some();
        assert!(
            is_refused("expose: {}", Some(OPEN)) && is_refused("users: [{name: a}]", Some(OPEN))
        );
        assert!(!is_refused("{expose: {}, auth: None}", Some(OPEN)));
        assert!(!is_refused("expose: {}", Some(CLOSED)) && !is_refused("expose: {}", None));
    }
}
