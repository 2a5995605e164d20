//! Builds a broker's pod, and the ConfigMap that it waits for.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::{Config, KafkaCluster};
use evenkeel_planner::BrokerId;
use evenkeel_protocol::properties::escape;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{ConfigMap, Container, Pod, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Resource, ResourceExt};
use ring::digest::SHA256;
use serde_json::{Value, json};

use super::{
    expose::{self, Endpoint},
    names::{self, CLIENT_PORT, CONTAINER, EXTERNAL_PORT, HTTP_PORT, INTERNAL_PORT},
    objects::typed,
    security::{Ladder, LoginStep, Protection, TlsStep},
    sidecar,
    template::Template,
};
use crate::{context::Defaults, owned};

const USER: i64 = 65532;
const DATA_DIR: &str = "/var/lib/evenkeel";
const CONFIG_DIR: &str = "/etc/evenkeel/config";
const SECRET_DIR: &str = "/etc/evenkeel/secret";
const TLS_DIR: &str = "/etc/evenkeel/tls";
const ADMIN_DIR: &str = "/etc/evenkeel/admin";
const CONFIG_FILE: &str = "server.properties";
/// A key of the pod's ConfigMap and a variable of its container, since it may depend on the node.
const EXTERNAL_ADDRESS: &str = "KAFKA_EXTERNAL_ADDRESS";

/// Everything that a cluster's pods are made from.
pub struct Blueprint<'a> {
    pub cluster: &'a KafkaCluster,
    pub defaults: &'a Defaults,
    pub image: String,
    /// The settings for the broker's file.
    pub config: Config,
    pub peers: Vec<BrokerId>,
    pub cluster_id: Option<String>,
    pub ipv6: bool,
    pub protection: Protection,
    /// The brokers that listen for clients outside.
    pub endpoints: BTreeMap<BrokerId, Endpoint>,
    /// Where the brokers run, or last ran.
    pub nodes: BTreeMap<BrokerId, String>,
}

impl Blueprint<'_> {
    /// The pod of broker `id`. `nonce` sets its ConfigMap apart from those of its forerunners.
    pub fn pod(&self, id: BrokerId, nonce: u32) -> Result<Pod, String> {
        let template = Template::parse(&self.cluster.spec)?;
        let name = names::broker(self.cluster, id);
        let config_map = format!("{name}-config-{nonce:08x}");
        let mut spec = self.base_spec(id, &name, &config_map);
        let mut users_spec = template.pod.spec.unwrap_or_default();
        sidecar::connect(&mut users_spec, self.cluster, id, &config_map);
        let is_sidecar = !users_spec.containers.is_empty();
        let mut broker = self.container(id, is_sidecar);
        self.protect(&mut spec, &mut broker);
        let endpoint = self.endpoints.get(&id);
        if endpoint.is_some() {
            self.expose(&mut broker, &config_map);
        }

        spec.merge_from(users_spec);
        broker.merge_from(template.broker);
        if is_sidecar {
            broker.restart_policy = Some("Always".to_owned());
            spec.init_containers.get_or_insert_default().push(broker);
        } else {
            spec.containers.push(broker);
        }

        let users = template.pod.metadata.unwrap_or_default();
        let mut labels =
            BTreeMap::from([("app.kubernetes.io/name".to_owned(), "evenkeel-broker".to_owned())]);
        labels.extend(users.labels.into_iter().flatten().chain(broker_labels(self.cluster, id)));
        let mut annotations = users.annotations.unwrap_or_default();
        annotations.retain(|key, _| key != names::ENDPOINT && key != names::EXTERNAL_ADDRESS);
        annotations.extend(endpoint.map(|endpoint| (names::ENDPOINT.into(), endpoint.0.clone())));
        annotations.extend([
            (names::REVISION.to_owned(), self.revision()),
            (names::CONFIG.to_owned(), json!(self.config).to_string()),
            (names::CONFIG_MAP.to_owned(), config_map),
        ]);
        let metadata = ObjectMeta {
            labels: Some(labels),
            annotations: Some(annotations),
            ..owned::metadata(self.cluster, name)
        };
        Ok(Pod { metadata, spec: Some(spec), status: None })
    }

    /// Digests what the user wrote, not the pod made of it, so that a new operator restarts nothing.
    pub fn revision(&self) -> String {
        let spec = &self.cluster.spec;
        let inputs = [
            json!(self.image),
            json!(spec.effective_rack_label()),
            json!(spec.resources),
            json!(spec.pod_template),
        ];
        // A newer field counts only where it is set, which keeps the revisions of older specs.
        digest(
            &inputs.into_iter().chain(spec.sidecar_user.iter().map(|user| json!(user))).collect(),
        )
    }

    /// Whether `pod` would found or join the cluster as a new pod would.
    pub fn joins_alike(&self, pod: &Pod) -> bool {
        let args = broker_container(pod).and_then(|container| container.args.as_deref());
        let joining =
            |arg: &&String| arg.starts_with("--peers=") || arg.starts_with("--cluster-id=");
        args.unwrap_or_default().iter().filter(joining).eq(&self.join_args())
    }

    fn join_args(&self) -> Vec<String> {
        let peers: Vec<_> = self.peers.iter().map(|&id| self.address(id, INTERNAL_PORT)).collect();
        let cluster_id = self.cluster_id.as_ref().map(|id| format!("--cluster-id={id}"));
        [format!("--peers={}", peers.join(","))].into_iter().chain(cluster_id).collect()
    }

    fn address(&self, id: BrokerId, port: i32) -> String {
        names::broker_address(self.cluster, &self.defaults.cluster_domain, id, port)
    }

    fn any_address(&self) -> &'static str {
        if self.ipv6 { "[::]" } else { "0.0.0.0" }
    }

    /// Adds the flags of TLS and logins, and mounts their Secrets.
    fn protect(&self, spec: &mut PodSpec, broker: &mut Container) {
        let mut add = |volume: &str, path: &str, secret: String, args: &[String]| {
            let secret = json!({"secretName": secret, "defaultMode": 0o440});
            let mount = json!({"name": volume, "mountPath": path, "readOnly": true});
            spec.volumes
                .get_or_insert_default()
                .push(typed(json!({"name": volume, "secret": secret})));
            broker.volume_mounts.get_or_insert_default().push(typed(mount));
            broker.args.get_or_insert_default().extend_from_slice(args);
        };
        let Protection { tls, login } = self.protection;
        if tls != TlsStep::Off {
            let args = [
                tls.arg(),
                format!("--tls-cert={TLS_DIR}/{}", names::CERTIFICATE_KEY),
                format!("--tls-key={TLS_DIR}/{}", names::PRIVATE_KEY),
                format!("--tls-ca={TLS_DIR}/{}", names::CA_KEY),
            ];
            add("evenkeel-tls", TLS_DIR, names::certificates(self.cluster), &args);
        }
        if login != LoginStep::Off {
            let file = format!("--admin-password-file={ADMIN_DIR}/{}", names::PASSWORD_KEY);
            add("evenkeel-admin", ADMIN_DIR, names::admin(self.cluster), &[login.arg(), file]);
        }
    }

    /// Adds the listener for clients outside.
    fn expose(&self, broker: &mut Container, config_map: &str) {
        broker.args.get_or_insert_default().extend([
            format!("--external-listen={}:{EXTERNAL_PORT}", self.any_address()),
            format!("--external-advertise=$({EXTERNAL_ADDRESS})"),
        ]);
        let port = json!({"name": expose::PORT_NAME, "containerPort": EXTERNAL_PORT});
        broker.ports.get_or_insert_default().push(typed(port));
        let source = json!({"configMapKeyRef": {"name": config_map, "key": EXTERNAL_ADDRESS}});
        broker.env = typed(json!([{"name": EXTERNAL_ADDRESS, "valueFrom": source}]));
    }

    fn container(&self, id: BrokerId, is_sidecar: bool) -> Container {
        let any = self.any_address();
        let mut args = vec![
            format!("--node-id={id}"),
            format!("--data-dir={DATA_DIR}"),
            format!("--config={CONFIG_DIR}/{CONFIG_FILE}"),
            format!("--cluster-secret-file={SECRET_DIR}/{}", names::SECRET_KEY),
            format!("--listen={any}:{CLIENT_PORT}"),
            format!("--advertise={}", self.address(id, CLIENT_PORT)),
            format!("--internal-listen={any}:{INTERNAL_PORT}"),
            format!("--internal-advertise={}", self.address(id, INTERNAL_PORT)),
            format!("--http-listen={any}:{HTTP_PORT}"),
        ];
        args.extend(self.join_args());
        let probe = |path: &str, period: i32, failures: i32| -> Value {
            json!({
                "httpGet": {"path": path, "port": HTTP_PORT},
                "periodSeconds": period,
                "timeoutSeconds": 5,
                "failureThreshold": failures,
            })
        };
        // Recovering large logs takes long, and killing the broker would only start it over. The
        // containers of a sidecar's pod are held until this probe passes, so theirs waits for ready.
        let startup = probe(if is_sidecar { "/readyz" } else { "/livez" }, 1, 86_400);
        let pull_policy =
            self.defaults.image_pull_policy.as_ref().filter(|_| self.cluster.spec.image.is_empty());
        typed(json!({
            "name": CONTAINER,
            "image": self.image,
            "imagePullPolicy": pull_policy,
            "command": ["/usr/local/bin/evenkeel-broker"],
            "args": args,
            "ports": [
                {"name": "kafka", "containerPort": CLIENT_PORT},
                {"name": "kafka-internal", "containerPort": INTERNAL_PORT},
                {"name": "broker-http", "containerPort": HTTP_PORT},
            ],
            "startupProbe": startup,
            "readinessProbe": probe("/readyz", 1, 5),
            "livenessProbe": probe("/livez", 10, 6),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "evenkeel-data", "mountPath": DATA_DIR},
                {"name": "evenkeel-config", "mountPath": CONFIG_DIR, "readOnly": true},
                {"name": "evenkeel-secret", "mountPath": SECRET_DIR, "readOnly": true},
            ],
        }))
    }

    /// Anti-affinity alone can be outscored by an idle node in a smaller zone. This weighs as much again.
    fn away_from_others(&self, id: BrokerId) -> Option<Value> {
        let others = self.nodes.iter().filter(|(other, _)| **other != id).map(|(_, node)| node);
        // A field's requirement takes one value only.
        let not_on = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
        let fields: Vec<_> = BTreeSet::from_iter(others).into_iter().map(not_on).collect();
        (!fields.is_empty()).then(|| {
            let term = json!({"weight": 100, "preference": {"matchFields": fields}});
            json!({"preferredDuringSchedulingIgnoredDuringExecution": [term]})
        })
    }

    fn base_spec(&self, id: BrokerId, name: &str, config_map: &str) -> PodSpec {
        let siblings = json!({"matchLabels": owned::labels(&self.cluster.name_any())});
        let over_racks = self.cluster.spec.effective_rack_label().map(|label| {
            json!([{"topologyKey": label, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": siblings}])
        });
        typed(json!({
            "hostname": name,
            "subdomain": names::headless_service(self.cluster),
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 120,
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER,
                "runAsGroup": USER,
                "fsGroup": USER,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": over_racks,
            // Not a second spread constraint: the scheduler scores none on a node without a rack label.
            "affinity": {
                "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{
                    "weight": 100,
                    "podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": siblings},
                }]},
                "nodeAffinity": self.away_from_others(id),
            },
            "volumes": [
                {"name": "evenkeel-data", "persistentVolumeClaim": {"claimName": name}},
                {"name": "evenkeel-config", "configMap": {"name": config_map}},
                {"name": "evenkeel-secret", "secret": {"secretName": names::secret(self.cluster), "defaultMode": 0o440}},
            ],
        }))
    }
}

/// A short text that changes when `value` does.
pub fn digest(value: &Value) -> String {
    let digest = ring::digest::digest(&SHA256, value.to_string().as_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(&digest.as_ref()[..12])
}

/// The labels of a broker's pod and claim.
pub fn broker_labels(cluster: &KafkaCluster, id: BrokerId) -> BTreeMap<String, String> {
    let mut labels = owned::labels(&cluster.name_any());
    labels.insert(names::BROKER_LABEL.to_owned(), id.to_string());
    labels
}

/// The broker's container, sidecar or not.
pub fn broker_container(pod: &Pod) -> Option<&Container> {
    let spec = pod.spec.as_ref()?;
    spec.containers
        .iter()
        .chain(spec.init_containers.iter().flatten())
        .find(|c| c.name == CONTAINER)
}

/// How far TLS and logins are on in a pod.
pub fn protection_of(pod: &Pod) -> Protection {
    let args = broker_container(pod).and_then(|container| container.args.as_deref());
    Protection::in_args(args.unwrap_or_default())
}

/// The settings that a pod was made with.
pub fn config_of(pod: &Pod) -> Config {
    let annotation = pod.annotations().get(names::CONFIG);
    annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// The ConfigMap that lets `pod` start, and that goes when the pod goes.
pub fn config_map(
    cluster: &KafkaCluster,
    pod: &Pod,
    name: String,
    rack: Option<&str>,
) -> ConfigMap {
    let config = config_of(pod);
    let users = config.iter().map(|(key, value)| (key.as_str(), value.0.as_str()));
    let ours = rack
        .map(|rack| ("broker.rack", rack))
        .into_iter()
        .chain([("auto.leader.rebalance.enable", "false")]);
    let file = users
        .chain(ours)
        .map(|(key, value)| format!("{}={}\n", escape(key), escape(value)))
        .collect();
    let address = pod.annotations().get(names::EXTERNAL_ADDRESS);
    let address = address.map(|address| (EXTERNAL_ADDRESS.to_owned(), address.clone()));
    let rack = (sidecar::RACK.to_owned(), rack.unwrap_or_default().to_owned());
    ConfigMap {
        metadata: ObjectMeta {
            owner_references: Some(pod.owner_ref(&()).into_iter().collect()),
            ..owned::metadata(cluster, name)
        },
        immutable: Some(true),
        data: Some([(CONFIG_FILE.to_owned(), file), rack].into_iter().chain(address).collect()),
        binary_data: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_blueprint<T>(spec: &str, check: impl FnOnce(Blueprint) -> T) -> T {
        let cluster = KafkaCluster::new("demo", evenkeel_crds::yaml::from_str(spec).unwrap());
        let defaults =
            Defaults { image: "e:1".into(), image_pull_policy: None, cluster_domain: "k8s".into() };
        let (config, peers) = (cluster.spec.config.clone(), vec![0, 1]);
        check(Blueprint {
            cluster: &cluster,
            defaults: &defaults,
            image: "e:1".into(),
            config,
            peers,
            cluster_id: None,
            ipv6: false,
            protection: Protection::wanted(&cluster.spec, None),
            endpoints: BTreeMap::new(),
            nodes: BTreeMap::new(),
        })
    }

    fn pod(spec: &str) -> Pod {
        with_blueprint(spec, |blueprint| blueprint.pod(1, 7).unwrap())
    }

    #[test]
    fn with_containers_in_the_template_the_broker_is_their_sidecar() {
        let spec = pod(
            "podTemplate: {spec: {containers: [{name: app}], initContainers: [{name: setup}]}}",
        )
        .spec
        .unwrap();
        let init = spec.init_containers.unwrap();
        assert_eq!(
            [&spec.containers[0].name, &init[0].name, &init[1].name],
            ["app", "setup", CONTAINER]
        );
        assert_eq!(init[1].restart_policy.as_deref(), Some("Always"));
    }

    #[test]
    fn a_container_named_broker_adjusts_the_brokers_own() {
        let spec = pod("podTemplate: {spec: {containers: [{name: broker, env: [{name: A}]}]}}")
            .spec
            .unwrap();
        assert_eq!((spec.containers.len(), spec.init_containers), (1, None));
        assert!(spec.containers[0].env.is_some() && spec.containers[0].command.is_some());
    }

    #[test]
    fn a_pod_tells_how_far_tls_and_logins_are_on_in_it() {
        let found = |spec| protection_of(&pod(spec));
        assert_eq!(
            found("{auth: None, tls: {enabled: false, secretName: x}}"),
            Protection::default()
        );
        assert_eq!(
            found("{tls: {enabled: true, allowPlaintext: true}, auth: SCRAM}"),
            Protection { tls: TlsStep::Dial, login: LoginStep::Require }
        );
    }

    #[test]
    fn a_template_cannot_take_a_pod_out_of_its_cluster() {
        let pod = pod(
            "podTemplate: {metadata: {name: x, labels: {evenkeel.dev/cluster: other, team: a}}}",
        );
        assert_eq!(
            [&pod.name_any(), &pod.labels()[owned::CLUSTER_LABEL], &pod.labels()["team"]],
            ["demo-1", "demo", "a"]
        );
    }

    #[test]
    fn learning_the_cluster_id_or_scaling_is_no_new_revision() {
        with_blueprint("{}", |first| {
            let (pod, revision) = (first.pod(0, 0).unwrap(), first.revision());
            assert!(first.joins_alike(&pod));
            let later = Blueprint { cluster_id: Some("id".into()), peers: vec![0, 1, 2], ..first };
            assert!(later.revision() == revision && !later.joins_alike(&pod));
        });
    }

    #[test]
    fn a_pod_avoids_the_nodes_of_the_other_brokers_and_that_is_no_new_revision() {
        with_blueprint("{}", |first| {
            let revision = first.revision();
            let nodes = [(0, "a"), (1, "b"), (2, "a")].map(|(id, node)| (id, node.into())).into();
            let later = Blueprint { nodes, ..first };
            let affinity =
                json!(later.pod(1, 0).unwrap().spec.unwrap().affinity)["nodeAffinity"].take();
            assert_eq!(
                affinity["preferredDuringSchedulingIgnoredDuringExecution"][0]["preference"],
                json!({"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a"]}]})
            );
            assert_eq!(later.revision(), revision);
        });
    }

    #[test]
    fn the_revision_of_a_spec_never_changes_since_that_would_restart_every_broker() {
        let spec =
            "{resources: {requests: {memory: 1Gi, cpu: 1}}, podTemplate: {spec: {b: 1, a: 2}}}";
        assert_eq!(with_blueprint(spec, |blueprint| blueprint.revision()), "YbHUqLZPadI---mH");
    }

    #[test]
    fn a_value_cannot_add_a_line_to_the_brokers_file() {
        let pod = pod(r#"config: {compression.type: "a\nnode.id=7"}"#);
        let map = config_map(
            &KafkaCluster::new("demo", Default::default()),
            &pod,
            "x".into(),
            Some("zone-a"),
        );
        let settings =
            evenkeel_protocol::properties::parse(map.data.unwrap()[CONFIG_FILE].as_bytes())
                .unwrap();
        let settings: Vec<_> =
            settings.iter().map(|setting| (&*setting.key, &*setting.value)).collect();
        let ours = [("broker.rack", "zone-a"), ("auto.leader.rebalance.enable", "false")];
        assert_eq!(settings, [("compression.type", "a\nnode.id=7"), ours[0], ours[1]]);
    }
}
