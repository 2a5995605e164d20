use std::collections::BTreeMap;

use evenkeel_crds::KafkaCluster;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{config_map::CONFIG_FILE, *};
use crate::{
    cluster::{
        names::CONTAINER,
        pod_state::{broker_args, protection_of},
        security::{LoginStep, Protection, Security, TlsStep},
    },
    context::Defaults,
    owned,
};

fn with_template<T>(spec: &str, check: impl FnOnce(PodTemplate) -> T) -> T {
    let cluster = KafkaCluster::new("demo", evenkeel_crds::yaml::from_str(spec).unwrap());
    let defaults = Defaults {
        image: "e:1".into(),
        image_pull_policy: None,
        cluster_domain: "k8s".into(),
        identity_namespaces: Default::default(),
    };
    check(PodTemplate {
        cluster: &cluster,
        defaults: &defaults,
        image: "e:1".into(),
        dynamic_keys: [].into(),
        peers: vec![0, 1],
        cluster_id: None,
        ipv6: false,
        protection: Security::protection(&cluster.spec, None),
        store: cluster.spec.tiered_storage.as_ref().zip(Some(Default::default())),
        endpoints: BTreeMap::new(),
        has_external_certificate: false,
        authorities: Default::default(),
        stable: [0, 1].into(),
        pools: [(2, "large".into())].into(),
        recovery: None,
        leaving: Default::default(),
        nodes: BTreeMap::new(),
        lost_nodes: Default::default(),
    })
}

fn pod(spec: &str) -> Pod {
    with_template(spec, |template| manifest(&template, 1, 7).unwrap())
}

#[test]
fn with_containers_in_the_template_the_broker_is_their_sidecar() {
    let spec =
        pod("podTemplate: {spec: {containers: [{name: app}], initContainers: [{name: setup}]}}")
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
    let spec =
        pod("podTemplate: {spec: {containers: [{name: broker, env: [{name: A}]}]}}").spec.unwrap();
    assert_eq!((spec.containers.len(), spec.init_containers), (1, None));
    assert!(spec.containers[0].env.is_some() && spec.containers[0].command.is_some());
}

#[test]
fn a_pod_tells_how_far_tls_and_logins_are_on_in_it() {
    let found = |spec| protection_of(&pod(spec));
    assert_eq!(found("{auth: None, tls: {enabled: false, secretName: x}}"), Protection::default());
    assert_eq!(
        found("{tls: {enabled: true, allowPlaintext: true}, auth: SCRAM}"),
        Protection { tls: TlsStep::Dial, login: LoginStep::Require }
    );
}

#[test]
fn a_template_cannot_take_a_pod_out_of_its_cluster() {
    let pod =
        pod("podTemplate: {metadata: {name: x, labels: {evenkeel.dev/cluster: other, team: a}}}");
    assert_eq!(
        [&pod.name_any(), &pod.labels()[owned::CLUSTER_LABEL], &pod.labels()["team"]],
        ["demo-1", "demo", "a"]
    );
}

#[test]
fn learning_the_cluster_id_or_scaling_is_no_new_revision() {
    with_template("{}", |first| {
        let pod = manifest(&first, 0, 0).unwrap();
        let drift = |template: &PodTemplate| {
            let drift = template.drift(0, &pod);
            (drift.bootstrap, drift.spec)
        };
        assert_eq!(drift(&first), (false, false));
        let scaled = PodTemplate { peers: vec![0, 1, 2], ..first };
        assert_eq!(drift(&scaled), (true, false));
        assert_eq!(drift(&PodTemplate { cluster_id: Some("id".into()), ..scaled }), (false, false));
    });
}

#[test]
fn a_pod_avoids_the_nodes_of_the_other_brokers_and_that_is_no_new_revision() {
    with_template("{}", |first| {
        let revision = first.revision(0);
        let nodes = [(0, "a"), (1, "b"), (2, "a")].map(|(id, node)| (id, node.into())).into();
        let later = PodTemplate { nodes, ..first };
        let affinity =
            json!(manifest(&later, 1, 0).unwrap().spec.unwrap().affinity)["nodeAffinity"].take();
        assert_eq!(
            affinity["preferredDuringSchedulingIgnoredDuringExecution"][0]["preference"],
            json!({"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["a"]}]})
        );
        assert_eq!(later.revision(0), revision);
    });
}

#[test]
fn the_revision_of_a_spec_never_changes_since_that_would_restart_every_broker() {
    let spec = "{resources: {requests: {memory: 1Gi, cpu: 1}}, podTemplate: {spec: {b: 1, a: 2}}}";
    assert_eq!(with_template(spec, |template| template.revision(0)), "YbHUqLZPadI---mH");
}

#[test]
fn a_value_cannot_add_a_line_to_the_brokers_file() {
    let pod = pod(r#"config: {compression.type: "a\nnode.id=7"}"#);
    let map =
        config_map(&KafkaCluster::new("demo", Default::default()), &pod, "x".into(), "zone-a");
    let settings =
        evenkeel_protocol::properties::parse(map.data.unwrap()[CONFIG_FILE].as_bytes()).unwrap();
    let settings: Vec<_> =
        settings.iter().map(|setting| (&*setting.key, &*setting.value)).collect();
    let ours = [("broker.rack", "zone-a"), ("auto.leader.rebalance.enable", "false")];
    assert_eq!(settings, [("compression.type", "a\nnode.id=7"), ours[0], ours[1]]);
}

#[test]
fn a_stores_url_cannot_name_a_variable() {
    let pod = pod("tieredStorage: {url: 's3://bucket/$(AWS_SECRET_ACCESS_KEY)'}");
    assert!(
        broker_args(&pod).contains(&"--remote-url=s3://bucket/$$(AWS_SECRET_ACCESS_KEY)".into())
    );
}

#[test]
fn a_source_to_restore_from_matters_only_until_the_cluster_has_formed() {
    let spec = |source| format!("tieredStorage: {{url: 's3://bucket', restoreFrom: '{source}'}}");
    let restoring = pod(&spec("misspelt"));
    assert!(broker_args(&restoring).contains(&"--restore-from=misspelt".into()));
    with_template(&spec("right"), |template| {
        assert!(template.drift(1, &restoring).bootstrap);
        let formed = PodTemplate { cluster_id: Some("id".into()), ..template };
        let drift = formed.drift(1, &restoring);
        assert!(!drift.bootstrap && !drift.spec);
        assert!(formed.join_args().iter().all(|arg| !arg.contains("restore")));
    });
}

#[test]
fn a_pools_shape_restarts_only_its_own_brokers() {
    let revisions = |pool: &str| {
        let spec = format!("pools: [{{name: large, brokers: 1, {pool}}}]");
        with_template(&spec, |template| [0, 2].map(|id| template.revision(id)))
    };
    let plain = revisions("");
    assert_eq!(revisions("storage: {size: 1Ti}"), plain);
    for edit in ["resources: {limits: {cpu: 1}}", "podTemplate: {metadata: {labels: {a: b}}}"] {
        assert!(revisions(edit)[0] == plain[0] && revisions(edit)[1] != plain[1]);
    }
}

#[test]
fn a_broker_restarts_to_give_up_its_services_name_but_not_to_get_it() {
    with_template("{}", |stable| {
        let by_service = manifest(&stable, 0, 0).unwrap();
        let formed = PodTemplate { cluster_id: Some("id".into()), ..stable };
        let uncovered = PodTemplate { stable: [].into(), ..formed };
        assert!(uncovered.drift(0, &by_service).protection);
        let by_pod = manifest(&uncovered, 0, 0).unwrap();
        let drift = PodTemplate { stable: [0].into(), ..uncovered }.drift(0, &by_pod);
        assert!(!drift.protection && !drift.spec && !drift.bootstrap);
    });
}

#[test]
fn a_template_with_its_own_spread_constraints_keeps_them() {
    let own = "podTemplate: {spec: {topologySpreadConstraints: [{topologyKey: a, maxSkew: 2, whenUnsatisfiable: ScheduleAnyway}]}}";
    for (spec, insists) in [("{}", true), (own, false)] {
        with_template(spec, |template| {
            let mut pod = manifest(&template, 0, 0).unwrap();
            insist_on_spreading(&mut pod, &template, Some("zone"));
            assert_eq!(json!(pod).to_string().contains("DoNotSchedule"), insists);
        });
    }
}
