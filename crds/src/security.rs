//! Who may reach a KafkaCluster, how, and from where.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{bytes::Rate, schema};

/// TLS on every listener.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tls {
    /// Whether it is on. It has no default, so that naming a Secret never leaves it off unnoticed.
    pub enabled: bool,

    /// A Secret in this namespace with tls.crt, tls.key and ca.crt, as cert-manager writes it. Empty
    /// means a certificate from a CA of the operator's. Either is renewed with no restart.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253), regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub secret_name: String,

    /// Serve plaintext clients too, on the same ports, while they move to TLS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_plaintext: bool,
}

/// How clients log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Auth {
    None,
    #[serde(rename = "SCRAM")]
    Scram,
}

/// Logins by client certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientCertificates {
    /// A Secret in this namespace with ca.crt. A certificate from one of those CAs logs in as its
    /// common name. The CAs can change with no restart. Empty turns this off.
    #[schemars(length(max = 253), regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub ca_secret_name: String,
}

/// Logins by an OpenID Connect issuer's tokens, through OAUTHBEARER.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Oidc {
    /// The tokens' iss, under which the brokers find the issuer's keys.
    #[schemars(length(max = 2048), extend("x-kubernetes-validations" = [{
        "rule": "isURL(self) && !self.matches('[?# ]|/[.]well-known/') && (self.startsWith('https://') || self.matches('^http://(localhost|127[.]0[.]0[.]1)(:[0-9]+)?(/|$)'))",
        "message": "issuer must be the tokens' iss: a URL with https://, and with no query and no /.well-known",
    }]))]
    pub issuer: String,

    /// What a token must have in aud.
    #[schemars(length(min = 1, max = 2048))]
    pub audience: String,

    /// The claim that names the user; sub unless set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255))]
    pub user_claim: Option<String>,

    /// A Secret with the ca.crt of the issuer's own certificate. Empty means the public CAs.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253), regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub ca_secret_name: String,
}

/// A login, and all that it may do. A trailing * makes a name a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct User {
    /// The user's name. Its password and client.properties are in Secret CLUSTER-user-NAME.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self != 'admin' && self != 'evenkeel-cluster'",
        "message": "admin and evenkeel-cluster are built in; choose another name",
    }]))]
    pub name: String,

    /// The common name of its certificate, or the user's claim in its token. It then has no password
    /// and no Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 255), extend("x-kubernetes-validations" = [{
        "rule": "!(self in ['admin', 'evenkeel-cluster', '*'])",
        "message": "no certificate or token can log in as admin or evenkeel-cluster, and * would be everyone",
    }]))]
    pub principal: Option<String>,

    /// Topics that it may write to, and create.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::topic_patterns")]
    pub write: Vec<String>,

    /// Topics that it may read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::topic_patterns")]
    pub read: Vec<String>,

    /// Consumer groups that it may join, and commit offsets in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::id_patterns")]
    pub groups: Vec<String>,

    /// The values of transactional.id that it may use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::id_patterns")]
    pub transactional_ids: Vec<String>,

    /// Limits on its traffic. Left out, the operator leaves its quotas to others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quotas: Option<Quotas>,
}

impl User {
    /// The name that the brokers know it by.
    pub fn login_name(&self) -> &str {
        self.principal.as_deref().unwrap_or(&self.name)
    }
}

/// Bytes a second on each broker, for all of a user's clients together: 10Mi, 10MB/s or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Quotas {
    /// What it may write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub produce: Option<Rate>,

    /// What it may read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consume: Option<Rate>,
}

/// A way in from outside the pod network.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.loadBalancerClass) || self.type == 'LoadBalancer'",
    "message": "loadBalancerClass needs type: LoadBalancer",
}]))]
pub struct Expose {
    /// The type of the Services: one for each broker, and one to bootstrap from.
    #[serde(rename = "type")]
    pub service_type: ServiceType,

    /// Annotations for those Services, such as a cloud's load balancer settings.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,

    /// More annotations for each broker's Service. {id} in a value becomes the broker's id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub broker_annotations: BTreeMap<String, String>,

    /// More annotations for the Service to bootstrap from.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub bootstrap_annotations: BTreeMap<String, String>,

    /// The name that each broker tells clients, such as kafka-{id}.example.com, instead of the
    /// address of its load balancer or node. You make it resolve.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(max = 240),
        regex(
            pattern = r"^([a-z0-9][-a-z0-9.]*)?\{id\}[-a-z0-9]*(\.[a-z0-9][-a-z0-9]*)*\.[a-z][-a-z0-9]*$"
        )
    )]
    pub broker_host: Option<String>,

    /// The same for the Service to bootstrap from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = r"^([a-z0-9][-a-z0-9]*\.)+[a-z][-a-z0-9]*$"))]
    pub bootstrap_host: Option<String>,

    /// The controller that makes the load balancers. Kubernetes can't change it for one that has an
    /// address.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub load_balancer_class: Option<String>,

    /// A Secret with tls.crt and tls.key that only clients outside are shown, as from a public CA.
    /// It must cover the names that they dial.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub tls_secret_name: Option<String>,
}

/// The kinds of Service that reach outside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    NodePort,
    LoadBalancer,
}
