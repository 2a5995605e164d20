//! Makes what a cluster lacks: its Secrets, Services, claims, pods and their ConfigMaps.
//!
//! Nothing here needs a broker to answer, or deletes a pod or a claim that one has used.

use std::collections::BTreeSet;

use anyhow::Context as _;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use evenkeel_crds::KafkaCluster;
use evenkeel_planner::{
    BrokerId,
    pods::{self, ProvisionAction},
};
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::{
    addresses, admission,
    api::{ClusterApi, describe, typed},
    broker_pods::BrokerPods,
    claims,
    expose::{self, ExternalEndpoint},
    names::{self, CLIENT_PORT, HTTP_PORT, INTERNAL_PORT},
    nodes,
    objects::Objects,
    pod::{self, PodTemplate},
    pod_state::{node_of, protection_of},
    provisioner::Provisioner,
    security::{Hosts, Security, TlsStep, store_login},
    spread, volumes,
};
use crate::owned::{self, Ownership, ownership};

/// Makes what [`BrokerPods::read`] has just found missing.
pub async fn run(api: ClusterApi<'_>, pods: &mut BrokerPods) -> anyhow::Result<()> {
    let claims = &pods.objects.claims_as_owners();
    let mut provisioner = Provisioner { api, claims, obstacles: Vec::new() };
    if shared(&mut provisioner, pods).await? {
        // Lost pods return even while a Service, a Secret or another claim can't be written.
        let addressed = addresses::provide(&provisioner, pods).await;
        let secured = for_clients(&mut provisioner, pods).await;
        let logged_in = for_store(&mut provisioner, pods).await;
        let template = pods.template(api);
        let has_secrets = pods.credentials.suffice_for(template.protection)
            && !pods.lacks_store_login(api.cluster);
        if has_secrets || !pods.objects.pods.is_empty() {
            let claimed = claims::provide(&mut provisioner, pods).await;
            let claimed = claimed.and(volumes::discard_unbound(api, &mut pods.objects).await);
            pods.refresh(api.cluster);
            brokers(&mut provisioner, pods, &template).await?;
            claimed?;
        }
        addressed.and(secured).and(logged_in)?;
    }
    pods.provisioned(api.cluster, provisioner.obstacles);
    Ok(())
}

/// Makes the Secret and the Services that all brokers share, and returns whether pods can be made.
async fn shared(provisioner: &mut Provisioner<'_>, pods: &mut BrokerPods) -> anyhow::Result<bool> {
    let (api, cluster, objects) = (provisioner.api, provisioner.api.cluster, &mut pods.objects);
    let mut needed = (objects.claims.values().map(Resource::meta))
        .chain(objects.services.iter().map(Resource::meta))
        .chain(objects.secret.iter().map(Resource::meta));
    if let Some(old) = needed.find(|meta| ownership(cluster, meta) == Ownership::Predecessor) {
        provisioner.wait_for_predecessor(old.name.as_deref().unwrap_or_default());
        return Ok(false);
    }
    if let Some(secret) = &mut objects.secret {
        provisioner.keep_with_claims(secret).await?;
    } else {
        // A Secret that was deleted is put back as it was, since running brokers still use that.
        let random = || BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        let secret: Secret = typed(json!({
            "metadata": provisioner.secret_metadata(names::secret(cluster)),
            "immutable": true,
            "stringData": {names::SECRET_KEY: pods.secret.clone().unwrap_or_else(random)},
        }));
        objects.secret = provisioner.create(&secret).await?;
    }
    for wanted in services(cluster) {
        let name = wanted.name_any();
        let Some(found) = objects.services.iter_mut().find(|it| it.name_any() == name) else {
            objects.services.extend(provisioner.create(&wanted).await?);
            continue;
        };
        provisioner.adopt(found).await?;
        let (spec, selector) =
            (found.spec.get_or_insert_default(), Some(owned::labels(&cluster.name_any())));
        if spec.selector != selector {
            spec.selector = selector;
            let replaced = api.of().replace(&name, &Default::default(), found).await;
            *found = replaced.with_context(|| format!("repairing {}", describe(&wanted)))?;
        }
    }
    let headless = names::headless_service(cluster);
    let are_made =
        objects.secret.is_some() && objects.services.iter().any(|it| it.name_any() == headless);
    if are_made {
        pods.secret = objects.secret_text();
    }
    Ok(are_made)
}

/// Makes the Services and Secrets that `expose`, `tls` and `auth` call for.
async fn for_clients(
    provisioner: &mut Provisioner<'_>,
    pods: &mut BrokerPods,
) -> anyhow::Result<()> {
    let (api, cluster) = (provisioner.api, provisioner.api.cluster);
    let ids = &pods.membership.staying | &pods.membership.leaving;
    let refusal = Security::refusal(&cluster.spec, pods.security);
    let exposure = cluster.spec.expose.as_ref().filter(|_| refusal.is_none());
    provisioner.obstacles.extend(refusal);
    expose::provide(provisioner, &mut pods.objects.services, &ids, exposure).await?;

    let bootstrap = names::bootstrap_address(cluster, api.domain());
    let outside = expose::bootstrap_addresses(cluster, &pods.objects);
    let dialled = expose::advertised(&pods.objects).chain(&outside);
    let outside: BTreeSet<_> = dialled.map(|at| expose::host_of(at).to_owned()).collect();
    let stable_host = |id: &BrokerId| names::stable_host(cluster, api.domain(), *id);
    let by_service = pods.objects.pods.iter().filter(|(id, pod)| {
        protection_of(pod).tls != TlsStep::Off && addresses::is_advertised(cluster, **id, pod)
    });
    let hosts = Hosts {
        brokers: ids.iter().map(|id| names::broker_host(cluster, api.domain(), *id)).collect(),
        stable: ids.iter().map(stable_host).collect(),
        stable_in_use: by_service.map(|(id, _)| stable_host(id)).collect(),
        bootstrap: expose::host_of(&bootstrap).to_owned(),
        outside: outside.into_iter().collect(),
        aliases: names::aliases(cluster, api.domain()),
    };
    pods.credentials.provide(provisioner, &pods.protections, pods.security, hosts).await?;

    // A kubelet refreshes a pod's Secrets when the pod changes, and otherwise within minutes.
    let version = Some(pods.credentials.mounted_version.as_str()).filter(|it| !it.is_empty());
    for pod in pods.objects.pods.values_mut().filter(|it| it.meta().deletion_timestamp.is_none()) {
        api.annotate(pod, names::SECRETS_VERSION, version).await?;
    }
    Ok(())
}

async fn for_store(provisioner: &mut Provisioner<'_>, pods: &mut BrokerPods) -> anyhow::Result<()> {
    pods.store_login = match &provisioner.api.cluster.spec.tiered_storage {
        Some(spec) => store_login::provide(provisioner, spec).await?,
        None => None,
    };
    Ok(())
}

/// Carries out [`pods::provision`].
async fn brokers(
    provisioner: &mut Provisioner<'_>,
    BrokerPods { objects, brokers, membership, .. }: &mut BrokerPods,
    template: &PodTemplate<'_>,
) -> anyhow::Result<()> {
    // A budget that can't be written fails the pass, but must not keep a lost pod from returning.
    let (api, mut raised) = (provisioner.api, Ok(()));
    let awaits_older = template.recovery.iter().any(|it| it.older_pods(objects).next().is_some());
    for action in pods::provision(brokers, objects.min_available()) {
        match action {
            ProvisionAction::RaiseBudget(least) => {
                let Some(budget) = &mut objects.budget else { continue };
                raised = api.patch(budget, json!({"spec": {"minAvailable": least}})).await;
            }
            ProvisionAction::UpdateClaim(id) => {
                let Some(claim) = objects.claims.get_mut(&id) else { continue };
                claims::follow_delete_claims(provisioner, claim).await?;
                if membership.staying.contains(&id) {
                    volumes::follow_size(provisioner, claim).await?;
                }
            }
            ProvisionAction::CreatePod(_) if api.cluster.spec.stopped || awaits_older => {}
            ProvisionAction::CreatePod(id) => {
                // The executor reports an invalid template.
                let Ok(mut pod) = pod::manifest(template, id, rand::random()) else { continue };
                if let Some(claim) = objects.claims.get(&id) {
                    spread::insist(api, &mut pod, claim, template).await;
                }
                // Creating it meets the same refusal, and reports that.
                let _ = admission::admit(api, &mut pod).await;
                let Some(pod) = provisioner.create(&pod).await? else { continue };
                api.event("PodCreated", &format!("Created pod {}.", pod.name_any()));
                objects.pods.insert(id, pod);
            }
            ProvisionAction::ConfigurePod(id) => configure_pod(provisioner, objects, id).await?,
        }
    }
    raised.context("updating the disruption budget")
}

/// A pod's rack and external address depend on its node, so its ConfigMap waits until it has one.
async fn configure_pod(
    provisioner: &mut Provisioner<'_>,
    Objects { pods, claims, config_maps, .. }: &mut Objects,
    id: BrokerId,
) -> anyhow::Result<()> {
    let (api, spec) = (provisioner.api, &provisioner.api.cluster.spec);
    let Some((pod, claim)) = pods.get_mut(&id).zip(claims.get_mut(&id)) else { return Ok(()) };
    provisioner.adopt(pod).await?;
    let missing = pod.annotations().get(names::CONFIG_MAP).filter(|it| !config_maps.contains(*it));
    let Some((name, node)) = missing.cloned().zip(node_of(pod)) else { return Ok(()) };
    let found = nodes::get(&api.context.client, node).await?;
    let label = spec.effective_rack_label();
    let rack = label.and_then(|label| found.as_ref()?.labels().get(label)).map_or("", |rack| rack);
    if let Some(label) = label.filter(|_| rack.is_empty() && spec.rack_label.is_some()) {
        api.warn(
            "NoRack",
            &format!("Node {node} has no label {label}, so its brokers have no rack."),
        );
    }
    if let Some(endpoint) = ExternalEndpoint::of_pod(pod) {
        let address = endpoint.address(found.as_ref().and_then(expose::node_host).unwrap_or(node));
        api.annotate(pod, names::EXTERNAL_ADDRESS, Some(&address)).await?;
    }
    // Before the broker can start, so that a claim without this annotation is known to be empty.
    api.annotate(claim, names::RACK, Some(rack)).await?;
    let config_map = pod::config_map(api.cluster, pod, name, rack);
    config_maps.extend(provisioner.create(&config_map).await?.map(|made| made.name_any()));
    Ok(())
}

fn services(cluster: &KafkaCluster) -> [Service; 2] {
    let selector = owned::labels(&cluster.name_any());
    let client_port = json!({"name": "kafka", "port": CLIENT_PORT});
    let bootstrap = json!({
        "metadata": owned::metadata(cluster, cluster.name_any()),
        "spec": {"selector": selector, "ports": [client_port]},
    });
    // Brokers must find each other to become ready.
    let headless = json!({
        "metadata": owned::metadata(cluster, names::headless_service(cluster)),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": true,
            "selector": selector,
            "ports": [
                client_port,
                {"name": "kafka-internal", "port": INTERNAL_PORT},
                {"name": "broker-http", "port": HTTP_PORT},
            ],
        },
    });
    [bootstrap, headless].map(typed)
}
