//! Builds a broker's pod.

use std::collections::BTreeMap;

use evenkeel_planner::BrokerId;
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{Container, Pod, PodSpec},
};
use serde_json::{Value, json};

use super::{
    config_map::{CONFIG_FILE, EXTERNAL_ADDRESS},
    overrides::Overrides,
    scheduling, sidecar,
    template::{AUTHORITIES_DIR, PodTemplate, literal},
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

pub const USER: i64 = 65532;
const LOOPBACK: &str = "127.0.0.1";
const DATA_DIR: &str = "/var/lib/evenkeel";
const CONFIG_DIR: &str = "/etc/evenkeel/config";
const SECRET_DIR: &str = "/etc/evenkeel/secret";
const TLS_DIR: &str = "/etc/evenkeel/tls";
const EXTERNAL_TLS_DIR: &str = "/etc/evenkeel/external-tls";
const STORE_DIR: &str = "/etc/evenkeel/store";
const ADMIN_DIR: &str = "/etc/evenkeel/admin";

/// The pod of broker `id`. `nonce` sets its ConfigMap apart from those of its predecessors.
pub fn manifest(template: &PodTemplate, id: BrokerId, nonce: u32) -> Result<Pod, String> {
    let overrides = Overrides::parse(template.cluster, template.pool(id))?;
    let name = names::broker(template.cluster, id);
    let config_map = format!("{name}-config-{nonce:08x}");
    let mut spec = base_spec(template, &name, &config_map);
    scheduling::prefer_spreading(&mut spec, template, id);
    let mut users_spec = overrides.pod.spec.unwrap_or_default();
    sidecar::connect(&mut users_spec, template.cluster, id, &config_map);
    let is_sidecar = !users_spec.containers.is_empty();
    let mut broker = container(template, id, is_sidecar);
    protect(template, &mut spec, &mut broker);
    let endpoint = template.endpoints.get(&id);
    if endpoint.is_some() {
        expose(template, &mut broker, &config_map);
    }
    if template.shows_external_certificate(id) {
        let secret = names::external_certificates(template.cluster);
        mount_secret(&mut spec, &mut broker, "evenkeel-external-tls", EXTERNAL_TLS_DIR, secret);
        broker.args.get_or_insert_default().extend([
            format!("--external-tls-cert={EXTERNAL_TLS_DIR}/{}", names::CERTIFICATE_KEY),
            format!("--external-tls-key={EXTERNAL_TLS_DIR}/{}", names::PRIVATE_KEY),
        ]);
    }
    connect_store(template, &mut spec, &mut broker);

    spec.merge_from(users_spec);
    short_cut_own_name(&mut spec, template, id);
    broker.merge_from(overrides.broker);
    if is_sidecar {
        broker.restart_policy = Some("Always".to_owned());
        spec.init_containers.get_or_insert_default().push(broker);
    } else {
        spec.containers.push(broker);
    }

    let users = overrides.pod.metadata.unwrap_or_default();
    let mut labels = BTreeMap::from([("app.kubernetes.io/name".into(), "evenkeel-broker".into())]);
    labels.extend(users.labels.into_iter().flatten().filter(|(key, _)| key != names::POOL_LABEL));
    labels.extend(names::pool_labels(template.cluster, id, template.pool(id)));
    let mut annotations = users.annotations.unwrap_or_default();
    let ours = [names::ENDPOINT, names::EXTERNAL_ADDRESS, names::RECOVERY, names::SPREAD];
    annotations.retain(|key, _| !ours.contains(&key.as_str()));
    for key in sidecar::NATIVE_PROXY.into_iter().filter(|_| is_sidecar) {
        annotations.entry(key.to_owned()).or_insert_with(|| true.to_string());
    }
    annotations
        .extend(template.recovery.iter().map(|it| (names::RECOVERY.into(), it.term.clone())));
    annotations.extend(endpoint.map(|endpoint| (names::ENDPOINT.into(), endpoint.0.clone())));
    annotations.extend([
        (names::REVISION.to_owned(), template.revision(id)),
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
    let args = template.login_args();
    match args.iter().any(|arg| arg.contains(AUTHORITIES_DIR)) {
        true => {
            add("evenkeel-login-cas", AUTHORITIES_DIR, names::authorities(template.cluster), &args)
        }
        false => broker.args.get_or_insert_default().extend(args),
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
    let recovery = template.recovery.iter().filter(|recovery| recovery.survivor == id);
    args.extend(recovery.map(|it| format!("--recover-quorum-at={}", literal(&it.term))));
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
    let startup = probe(if is_sidecar { "/readyz?or=isolated" } else { "/livez" }, 1, 86_400);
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

/// A broker dials itself, and an application its broker. Not every network lets a pod reach its own
/// Service, and loopback is quicker.
fn short_cut_own_name(spec: &mut PodSpec, template: &PodTemplate, id: BrokerId) {
    let host = names::stable_host(template.cluster, &template.defaults.cluster_domain, id);
    let aliases = spec.host_aliases.get_or_insert_default();
    match aliases.iter_mut().find(|alias| alias.ip == LOOPBACK) {
        Some(alias) => alias.hostnames.get_or_insert_default().push(host),
        None => aliases.push(typed(json!({"ip": LOOPBACK, "hostnames": [host]}))),
    }
}

fn base_spec(template: &PodTemplate, name: &str, config_map: &str) -> PodSpec {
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
        "volumes": [
            {"name": "evenkeel-data", "persistentVolumeClaim": {"claimName": name}},
            {"name": "evenkeel-config", "configMap": {"name": config_map}},
            {"name": "evenkeel-secret", "secret": {"secretName": names::secret(template.cluster), "defaultMode": 0o440}},
        ],
    }))
}
