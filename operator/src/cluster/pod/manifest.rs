//! Builds a broker's pod.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_planner::BrokerId;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{Container, Pod, PodSpec},
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    config_map::{CONFIG_FILE, EXTERNAL_ADDRESS},
    overrides::Overrides,
    sidecar,
    template::{PodTemplate, literal},
};
use crate::{
    cluster::{
        api::typed,
        expose::PORT_NAME,
        names::{self, CLIENT_PORT, CONTAINER, EXTERNAL_PORT, HTTP_PORT, INTERNAL_PORT},
        security::{LoginStep, Protection, StagedFlag, TlsStep},
    },
    owned,
};

const USER: i64 = 65532;
const DATA_DIR: &str = "/var/lib/evenkeel";
const CONFIG_DIR: &str = "/etc/evenkeel/config";
const SECRET_DIR: &str = "/etc/evenkeel/secret";
const TLS_DIR: &str = "/etc/evenkeel/tls";
const STORE_DIR: &str = "/etc/evenkeel/store";
const ADMIN_DIR: &str = "/etc/evenkeel/admin";

/// The pod of broker `id`. `nonce` sets its ConfigMap apart from those of its predecessors.
pub fn manifest(template: &PodTemplate, id: BrokerId, nonce: u32) -> Result<Pod, String> {
    let overrides = Overrides::parse(&template.cluster.spec)?;
    let name = names::broker(template.cluster, id);
    let config_map = format!("{name}-config-{nonce:08x}");
    let mut spec = base_spec(template, id, &name, &config_map);
    let mut users_spec = overrides.pod.spec.unwrap_or_default();
    sidecar::connect(&mut users_spec, template.cluster, id, &config_map);
    let is_sidecar = !users_spec.containers.is_empty();
    let mut broker = container(template, id, is_sidecar);
    protect(template, &mut spec, &mut broker);
    let endpoint = template.endpoints.get(&id);
    if endpoint.is_some() {
        expose(template, &mut broker, &config_map);
    }
    connect_store(template, &mut spec, &mut broker);

    spec.merge_from(users_spec);
    broker.merge_from(overrides.broker);
    if is_sidecar {
        broker.restart_policy = Some("Always".to_owned());
        spec.init_containers.get_or_insert_default().push(broker);
    } else {
        spec.containers.push(broker);
    }

    let users = overrides.pod.metadata.unwrap_or_default();
    let mut labels = BTreeMap::from([("app.kubernetes.io/name".into(), "evenkeel-broker".into())]);
    labels.extend(
        users.labels.into_iter().flatten().chain(names::broker_labels(template.cluster, id)),
    );
    let mut annotations = users.annotations.unwrap_or_default();
    annotations.retain(|key, _| key != names::ENDPOINT && key != names::EXTERNAL_ADDRESS);
    annotations.extend(endpoint.map(|endpoint| (names::ENDPOINT.into(), endpoint.0.clone())));
    annotations.extend([
        (names::REVISION.to_owned(), template.revision()),
        (names::CONFIG.to_owned(), json!(template.file()).to_string()),
        (names::CONFIG_MAP.to_owned(), config_map),
    ]);
    let mut metadata = owned::metadata(template.cluster, name);
    (metadata.labels, metadata.annotations) = (Some(labels), Some(annotations));
    Ok(Pod { metadata, spec: Some(spec), status: None })
}

/// Adds the flags of TLS and logins, and mounts their Secrets.
fn protect(template: &PodTemplate, spec: &mut PodSpec, broker: &mut Container) {
    let mut add = |volume: &str, path: &str, secret: String, args: &[String]| {
        mount_secret(spec, broker, volume, path, secret);
        broker.args.get_or_insert_default().extend_from_slice(args);
    };
    let Protection { tls, login } = template.protection;
    if tls != TlsStep::Off {
        let args = [
            tls.arg(),
            format!("--tls-cert={TLS_DIR}/{}", names::CERTIFICATE_KEY),
            format!("--tls-key={TLS_DIR}/{}", names::PRIVATE_KEY),
            format!("--tls-ca={TLS_DIR}/{}", names::CA_KEY),
        ];
        add("evenkeel-tls", TLS_DIR, names::certificates(template.cluster), &args);
    }
    if login != LoginStep::Off {
        let file = format!("--admin-password-file={ADMIN_DIR}/{}", names::PASSWORD_KEY);
        add("evenkeel-admin", ADMIN_DIR, names::admin(template.cluster), &[login.arg(), file]);
    }
}

/// Adds the flags of tiered storage, and its login.
fn connect_store(template: &PodTemplate, spec: &mut PodSpec, broker: &mut Container) {
    let Some((store, login)) = &template.store else { return };
    let args = broker.args.get_or_insert_default();
    args.push(format!("--remote-url={}", literal(&store.url)));
    args.extend(store.workload_identity.then(|| "--remote-workload-identity".to_owned()));
    // Optional, so that a container still starts again after a key has left the Secret.
    let (secret, env) = (names::store_login(template.cluster), broker.env.get_or_insert_default());
    for key in &login.variables {
        let source = json!({"secretKeyRef": {"name": secret, "key": key, "optional": true}});
        env.push(typed(json!({"name": key, "valueFrom": source})));
    }
    if login.has_ca {
        let path = format!("{STORE_DIR}/{}", names::CA_KEY);
        env.push(typed(json!({"name": "AWS_CA_BUNDLE", "value": path})));
        mount_secret(spec, broker, "evenkeel-store", STORE_DIR, secret);
    }
}

fn mount_secret(
    spec: &mut PodSpec,
    broker: &mut Container,
    volume: &str,
    path: &str,
    secret: String,
) {
    let source = json!({"name": volume, "secret": {"secretName": secret, "defaultMode": 0o440}});
    let mount = json!({"name": volume, "mountPath": path, "readOnly": true});
    spec.volumes.get_or_insert_default().push(typed(source));
    broker.volume_mounts.get_or_insert_default().push(typed(mount));
}

/// Adds the listener for clients outside.
fn expose(template: &PodTemplate, broker: &mut Container, config_map: &str) {
    broker.args.get_or_insert_default().extend([
        format!("--external-listen={}:{EXTERNAL_PORT}", template.any_address()),
        format!("--external-advertise=$({EXTERNAL_ADDRESS})"),
    ]);
    let port = json!({"name": PORT_NAME, "containerPort": EXTERNAL_PORT});
    broker.ports.get_or_insert_default().push(typed(port));
    let source = json!({"configMapKeyRef": {"name": config_map, "key": EXTERNAL_ADDRESS}});
    broker.env = typed(json!([{"name": EXTERNAL_ADDRESS, "valueFrom": source}]));
}

fn container(template: &PodTemplate, id: BrokerId, is_sidecar: bool) -> Container {
    let any = template.any_address();
    let mut args = vec![
        format!("--node-id={id}"),
        format!("--data-dir={DATA_DIR}"),
        format!("--config={CONFIG_DIR}/{CONFIG_FILE}"),
        format!("--cluster-secret-file={SECRET_DIR}/{}", names::SECRET_KEY),
        format!("--listen={any}:{CLIENT_PORT}"),
        format!("--advertise={}", template.address(id, CLIENT_PORT)),
        format!("--internal-listen={any}:{INTERNAL_PORT}"),
        format!("--internal-advertise={}", template.address(id, INTERNAL_PORT)),
        format!("--http-listen={any}:{HTTP_PORT}"),
    ];
    args.extend(template.join_args());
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
    let pull_policy = template
        .defaults
        .image_pull_policy
        .as_ref()
        .filter(|_| template.cluster.spec.image.is_empty());
    typed(json!({
        "name": CONTAINER,
        "image": template.image,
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

/// A preference against the other brokers' nodes. Pod anti-affinity alone can be outscored by an
/// idle node in a smaller zone. A lost broker's node counts twice, as it may still pass for ready.
fn away_from_others(template: &PodTemplate, id: BrokerId) -> Option<Value> {
    let others = template.nodes.iter().filter(|(other, _)| **other != id).map(|(_, node)| node);
    // A field's requirement takes one value only.
    let not_on = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let term = |nodes: BTreeSet<_>| json!({"weight": 100, "preference": {"matchFields": Vec::from_iter(nodes.into_iter().map(not_on))}});
    let avoided = [BTreeSet::from_iter(others), BTreeSet::from_iter(&template.lost_nodes)];
    let terms: Vec<_> = avoided.into_iter().filter(|nodes| !nodes.is_empty()).map(term).collect();
    (!terms.is_empty()).then(|| json!({"preferredDuringSchedulingIgnoredDuringExecution": terms}))
}

fn base_spec(template: &PodTemplate, id: BrokerId, name: &str, config_map: &str) -> PodSpec {
    let siblings = json!({"matchLabels": owned::labels(&template.cluster.name_any())});
    let over_racks = template.cluster.spec.effective_rack_label().map(|label| {
        json!([{"topologyKey": label, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": siblings}])
    });
    typed(json!({
        "hostname": name,
        "subdomain": names::headless_service(template.cluster),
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
            "nodeAffinity": away_from_others(template, id),
        },
        "volumes": [
            {"name": "evenkeel-data", "persistentVolumeClaim": {"claimName": name}},
            {"name": "evenkeel-config", "configMap": {"name": config_map}},
            {"name": "evenkeel-secret", "secret": {"secretName": names::secret(template.cluster), "defaultMode": 0o440}},
        ],
    }))
}
