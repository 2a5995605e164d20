//! What a KafkaCluster asks for.

use std::time::Duration;

use kube::{CustomResource, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    Auth, ClientCertificates, Config, Expose, Healing, KafkaClusterStatus, Oidc, Pool, Throttle,
    TieredStorage, Tls, Upgrade, User, schema, tiered_storage::stays_tiered_rule,
};

/// The brokers that are wanted, and how their load is kept even.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "evenkeel.dev",
    version = "v1alpha1",
    kind = "KafkaCluster",
    shortname = "ekc",
    category = "evenkeel",
    namespaced,
    status = "KafkaClusterStatus",
    derive = "PartialEq",
    doc = "A cluster of Evenkeel brokers that the operator runs, or an Apache Kafka cluster that it attaches to.",
    scale(
        spec_replicas_path = ".spec.brokers",
        status_replicas_path = ".status.brokerCount",
        label_selector_path = ".status.selector"
    ),
    validation = name_rule(),
    validation = no_shrinking_rule(),
    validation = logins_in_effect_rule(),
    validation = stays_tiered_rule(),
    printcolumn(name = "Brokers", type_ = "string", json_path = ".status.readyBrokers"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Reason", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#),
    printcolumn(name = "Available", type_ = "string", json_path = r#".status.conditions[?(@.type=="Available")].status"#),
    printcolumn(name = "Bootstrap", type_ = "string", json_path = ".status.bootstrapServers"),
    printcolumn(name = "Backup", type_ = "date", json_path = ".status.lastBackupTime"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message", "priority": 1}"#
)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "(has(self.brokers) || has(self.pools)) != has(self.attach)",
        "message": "set either brokers or pools, to run a cluster, or attach, to manage one that runs elsewhere",
    },
    {
        "rule": "!(has(self.brokers) || has(self.pools)) || (has(self.brokers) && self.brokers > 0) || (has(self.pools) && self.pools.exists(pool, pool.brokers > 0))",
        "message": "a cluster needs a broker, in brokers or in a pool; to stop them all, set stopped",
    },
    {
        "rule": "has(self.attach) == has(oldSelf.attach)",
        "message": "a cluster can't change between brokers and attach; create another KafkaCluster",
    },
    {
        "rule": "!has(self.attach) || !(has(self.image) || has(self.storage) || has(self.rackLabel) || has(self.config) || has(self.resources) || has(self.podTemplate) || has(self.upgrade))",
        "message": "an attached cluster has no pods: remove image, storage, rackLabel, config, resources, podTemplate and upgrade",
    },
    {
        "rule": "!has(self.attach) || !(has(self.tls) || has(self.auth) || has(self.users) || has(self.expose))",
        "message": "an attached cluster has its own security: remove tls, auth, users and expose, and log in with attach.secretName",
    },
    {
        "rule": "!has(self.attach) || !has(self.stopped) || !self.stopped",
        "message": "an attached cluster can't be stopped from here; suspend holds its moves",
    },
    {
        "rule": "!has(self.attach) || !has(self.tieredStorage)",
        "message": "an attached cluster has its own storage: remove tieredStorage",
    },
    {
        "rule": "!has(self.users) || size(self.users) == 0 || !has(self.auth) || self.auth == 'SCRAM'",
        "message": "users needs auth: SCRAM, without which every client may do everything",
    },
    {
        "rule": "!has(self.allowAnonymous) || !self.allowAnonymous || !has(self.auth) || self.auth == 'SCRAM'",
        "message": "allowAnonymous needs auth: SCRAM",
    },
    {
        "rule": "!has(self.sidecarUser) || (has(self.users) && self.users.exists(user, user.name == self.sidecarUser && !has(user.principal)))",
        "message": "sidecarUser must name one of users, with no principal; it is never admin",
    },
    {
        "rule": "!(has(self.oidc) || has(self.clientCertificates)) || !(has(self.attach) || (has(self.auth) && self.auth != 'SCRAM') || (has(self.tls) && !self.tls.enabled))",
        "message": "oidc and clientCertificates need brokers with auth: SCRAM and TLS",
    },
]))]
pub struct KafkaClusterSpec {
    /// How many brokers to run besides those of pools; `kubectl scale` sets it. A new broker takes the lowest id that is
    /// neither in use nor in retire. A broker is drained before it is removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1000))]
    pub brokers: Option<i32>,

    /// More brokers, each pool with its own volumes, resources or nodes. The brokers of a pool that
    /// is removed are drained.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub pools: Vec<Pool>,

    /// Instead of brokers: manage an Apache Kafka cluster that runs elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attach: Option<Attach>,

    /// Ids of brokers to drain and remove, dead or alive. Others start, if needed, to keep the
    /// count. Brokers of an attached cluster are drained, and left running.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::broker_set")]
    pub retire: Vec<i32>,

    /// The brokers' image. Empty means the operator's image when the cluster was made, and it stays
    /// that when the operator is upgraded.
    #[serde(skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512), regex(pattern = r"^\S*$"))]
    pub image: String,

    /// Each broker's volume; 10Gi of the default class unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Storage>,

    /// An object store for older records and backups. A move then copies only what is not uploaded yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tiered_storage: Option<TieredStorage>,

    /// The Node label whose value becomes broker.rack; topology.kubernetes.io/zone unless set.
    /// Empty means no racks.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(
        pattern = r"^(([a-z0-9][-a-z0-9.]{0,252}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$"
    ))]
    pub rack_label: Option<String>,

    /// Broker settings by Kafka's names, such as log.retention.hours. Numbers and booleans need no
    /// quotes. Dynamic settings apply at once; the others restart the brokers one at a time.
    #[serde(skip_serializing_if = "Config::is_empty")]
    #[schemars(schema_with = "schema::broker_config")]
    pub config: Config,

    /// CPU and memory of the broker's container, as in a Pod. Where it names neither a request nor a
    /// limit, the broker requests 100m and 256Mi.
    #[serde(skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::resources")]
    pub resources: Map<String, Value>,

    /// A pod template (metadata and spec) that is merged into each pod. A container named broker
    /// adjusts the broker's own. With any other container, the broker is its sidecar.
    #[serde(skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub pod_template: Map<String, Value>,

    /// One of users, whose Secret is mounted in podTemplate's containers at $EVENKEEL_LOGIN_DIR.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub sidecar_user: Option<String>,

    /// How an upgrade of the brokers ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Upgrade>,

    /// Limits on the moves of all plans together.
    pub moves: Moves,

    /// When the cluster spreads its replicas evenly by itself.
    pub balance: ClusterBalance,

    /// Rebuilds the replicas of a broker that stays down or loses its disk, and demotes one that is far
    /// slower than the others. With attach, it is off unless written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub healing: Option<Healing>,

    /// Which brokers lead, and when leadership returns to each partition's first replica.
    pub leader_rebalance: LeaderRebalance,

    /// Start no restart, removal, move or election. Lost pods still return.
    pub suspend: bool,

    /// Stop every broker cleanly, and keep the claims. False starts them again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,

    /// TLS on every listener. Left out, it is on for a new cluster unless auth is None, and one that
    /// exists keeps what it has. In a running cluster, turning it on or off takes up to three rolls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,

    /// SCRAM: clients log in, and may do only what users grants; the user admin, in Secret
    /// CLUSTER-admin, may do all. None: every client may do everything. Left out, it is SCRAM for a
    /// new cluster, and one that exists keeps what it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<Auth>,

    /// With auth SCRAM: clients that don't log in may still do everything, while they move to logins.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_anonymous: bool,

    /// Beside SCRAM, and with TLS: a certificate from these CAs is a login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_certificates: Option<ClientCertificates>,

    /// Beside SCRAM, and with TLS: a token from this issuer is a login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oidc: Option<Oidc>,

    /// Logins, and what each may do. Removing one ends its access.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 500))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub users: Vec<User>,

    /// Lets clients in from outside the pod network, at status.externalBootstrapServers. Without
    /// logins, it is refused unless auth: None is written out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose: Option<Expose>,
}

impl KafkaClusterSpec {
    /// `balance.mode`, or its default for this kind of cluster.
    pub fn balance_mode(&self) -> BalanceMode {
        let default =
            if self.attach.is_some() { BalanceMode::Manual } else { BalanceMode::OnScale };
        self.balance.mode.unwrap_or(default)
    }

    /// `leaderRebalance.enabled`, or its default for this kind of cluster.
    pub fn rebalances_leaders(&self) -> bool {
        self.leader_rebalance.enabled.unwrap_or(self.attach.is_none())
    }

    /// The grace period of a lost broker, unless healing is off.
    pub fn heals_after(&self) -> Option<Duration> {
        let healing = self.healing.unwrap_or_default();
        let is_on = healing.enabled.unwrap_or(self.attach.is_none() || self.healing.is_some());
        is_on.then(|| {
            Duration::from_secs(healing.after_seconds.unwrap_or(600).unsigned_abs().into())
        })
    }

    /// The Node label that gives racks, unless racks are off.
    pub fn effective_rack_label(&self) -> Option<&str> {
        let label = self.rack_label.as_deref().unwrap_or("topology.kubernetes.io/zone");
        (!label.is_empty()).then_some(label)
    }
}

/// An Apache Kafka cluster that runs elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attach {
    /// One or more HOST:PORT, separated by commas.
    #[schemars(
        length(max = 4096),
        regex(pattern = r"^ *[^\s,]+:[0-9]{1,5}( *, *[^\s,]+:[0-9]{1,5})* *$")
    )]
    pub bootstrap_servers: String,

    /// A Secret in this namespace with the key client.properties. A file that it names is another
    /// key of the same Secret. Empty means plaintext, with no login.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253), regex(pattern = "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))]
    pub secret_name: String,
}

/// A broker's volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Storage {
    /// Its size, such as 100Gi. It can grow, where the class allows, and never shrinks.
    #[schemars(schema_with = "schema::volume_size")]
    pub size: String,

    /// The StorageClass of new claims. Empty means the default class.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub storage_class_name: String,

    /// Delete the claims, and so the records, with the KafkaCluster. Otherwise they stay, and a
    /// cluster of the same name takes them up again.
    pub delete_claims: bool,
}

impl Default for Storage {
    fn default() -> Self {
        Self { size: "10Gi".to_owned(), storage_class_name: String::new(), delete_claims: false }
    }
}

/// Limits on moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Moves {
    /// Bytes a second that each broker may copy: 50Mi, 50M, 50MB/s, a number, or `unlimited`. With
    /// `auto`, each broker's rate rises while the cluster is well, and halves when it is not.
    pub throttle: Throttle,

    /// The most that `auto` gives a broker; 1Gi unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::max_throttle")]
    pub max_throttle: Option<Throttle>,

    /// How many moves one broker takes part in at a time.
    #[schemars(range(min = 1, max = 1000))]
    pub max_per_broker: i32,
}

impl Moves {
    /// The default of `maxThrottle`.
    pub const MAX_THROTTLE: u64 = 1 << 30;
}

impl Default for Moves {
    fn default() -> Self {
        Self { throttle: Throttle::Auto, max_throttle: None, max_per_broker: 5 }
    }
}

/// When and how evenly a cluster balances itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ClusterBalance {
    /// OnScale: when brokers are added. Continuous: whenever a broker is outside the tolerance.
    /// Manual: only by your own plans. The default is OnScale, or Manual with attach. Leaving
    /// brokers are drained in every mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<BalanceMode>,

    /// How far a broker may be from its fair share before anything moves.
    #[schemars(range(min = 1, max = 100))]
    pub tolerance_percent: i32,
}

impl Default for ClusterBalance {
    fn default() -> Self {
        Self { mode: None, tolerance_percent: 10 }
    }
}

/// What makes a cluster balance itself.
// The variants are described on `mode`, since a schema has no place for one description each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BalanceMode {
    OnScale,
    Continuous,
    Manual,
}

/// Which brokers lead, and when leadership returns to first replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct LeaderRebalance {
    /// Whether it does. The default is true, or false with attach.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,

    /// The leader imbalance that one broker may have before leaders are elected again.
    #[schemars(range(min = 0, max = 100))]
    pub imbalance_percent: i32,

    /// How often the imbalance is checked.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub check_interval_seconds: i32,

    /// Ids of brokers that lead nothing that another replica can. No data moves.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "schema::broker_set")]
    pub demote: Vec<i32>,

    /// Racks whose brokers lead whatever they can. No data moves.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(length(min = 1, max = 253)))]
    pub prefer_racks: Vec<String>,
}

impl Default for LeaderRebalance {
    fn default() -> Self {
        Self {
            enabled: None,
            imbalance_percent: 10,
            check_interval_seconds: 300,
            demote: Vec::new(),
            prefer_racks: Vec::new(),
        }
    }
}

fn name_rule() -> Rule {
    Rule::new(format!("self.metadata.name.matches('{}')", schema::CLUSTER_NAME)).message(
        "the name also names Services: use at most 50 lowercase letters, digits and dashes, starting with a letter",
    )
}

/// Only an edit that brings this about is refused, so that the status can always be written.
fn logins_in_effect_rule() -> Rule {
    let counts_on_logins = |object: &str| {
        let spec = format!("{object}.spec");
        format!(
            "(!has({spec}.auth) && (has({spec}.expose) || (has({spec}.users) && size({spec}.users) > 0) \
             || (has({spec}.allowAnonymous) && {spec}.allowAnonymous)))"
        )
    };
    let (new, old) = (counts_on_logins("self"), counts_on_logins("oldSelf"));
    Rule::new(format!(
        "!{new} || {old} || !has(oldSelf.status) || (has(oldSelf.status.auth) \
         ? oldSelf.status.auth == 'SCRAM' : !has(oldSelf.status.clusterId))"
    ))
    .message(
        "this cluster has no logins, so users and allowAnonymous need auth: SCRAM, and expose needs auth \
         to be written out: SCRAM, or None to let in everyone who can reach it",
    )
}

/// Going back to the size that the volumes still have is allowed: it undoes a growth that failed.
fn no_shrinking_rule() -> Rule {
    let default = Storage::default().size;
    let size = |object: &str| {
        format!("(has({object}.spec.storage) ? {object}.spec.storage.size : '{default}')")
    };
    let (new, old) = (size("self"), size("oldSelf"));
    Rule::new(format!(
        "!isQuantity({new}) || !quantity({new}).isLessThan(quantity({old})) \
         || (has(oldSelf.status) && has(oldSelf.status.storageSize) \
         && !quantity({new}).isLessThan(quantity(oldSelf.status.storageSize)))"
    ))
    .message("spec.storage.size can't shrink; move to a pool of smaller volumes instead")
}
