//! What other platforms put in the way: assigned user ids, a mesh's proxy, an HTTPS proxy.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use evenkeel_e2e::{Kube, Process, binary, eventually};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::demo::{Demo, resource, text};

const ASSIGNED: i64 = 1_000_650_000;

#[tokio::test]
async fn a_platform_that_assigns_user_ids_admits_the_operator_and_the_brokers() -> Result<()> {
    let demo = Demo { kube: Kube::new("assigned-ids").await? };
    let kube = &demo.kube;
    assign_ids(kube).await?;
    kube.install_operator(&[]).await?;
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 1}))).await?;
    demo.wait_until_ready().await?;

    let pods = demo.uids("pods").await?;
    demo.edit(json!({"podTemplate": {"metadata": {"annotations": {"roll": "now"}}}})).await?;
    demo.wait_for_new_pod("demo-0", &pods).await?;
    demo.wait_until_ready().await?;
    let context = kube.get("pod/demo-0").await?["spec"]["securityContext"].take();
    ensure!(context["runAsUser"] == ASSIGNED && context["fsGroup"] == ASSIGNED, "{context}");
    the_plugin_goes_through_a_proxy_unless_told_not_to(kube).await
}

/// As OpenShift's restricted-v2 does: ids that are left out are filled in, and others refused.
async fn assign_ids(kube: &Kube) -> Result<()> {
    let name = kube.namespace();
    let uid = kube.get(&format!("namespace/{name}")).await?["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": name, "uid": uid});
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": name}});
    let pods = json!({"resourceRules": [rule], "namespaceSelector": here});
    let ids = |join| {
        let id = |field| format!("object.spec.securityContext.?{field}.orValue({ASSIGNED})");
        [id("runAsUser"), id("fsGroup")].join(join)
    };
    let fill = format!(
        "Object{{spec: Object.spec{{securityContext: Object.spec.securityContext{{runAsUser: {}}}}}}}",
        ids(", fsGroup: ")
    );
    let mutation =
        json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": fill}});
    let check = json!({"expression": format!("[{}].all(id, id == {ASSIGNED})", ids(", ")), "message": "not in the range"});
    for (kind, version, spec) in [
        (
            "MutatingAdmissionPolicy",
            "v1beta1",
            json!({"matchConstraints": pods, "reinvocationPolicy": "Never", "mutations": [mutation]}),
        ),
        ("MutatingAdmissionPolicyBinding", "v1beta1", json!({"policyName": name})),
        (
            "ValidatingAdmissionPolicy",
            "v1",
            json!({"matchConstraints": pods, "validations": [check]}),
        ),
        (
            "ValidatingAdmissionPolicyBinding",
            "v1",
            json!({"policyName": name, "validationActions": ["Deny"]}),
        ),
    ] {
        let (version, metadata) = (
            format!("admissionregistration.k8s.io/{version}"),
            json!({"name": name, "ownerReferences": [owner]}),
        );
        kube.apply(
            &json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
                .to_string(),
        )
        .await?;
    }
    let admit = async |user: Option<i64>| {
        let context = json!({"runAsUser": user, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
        let spec = json!({"securityContext": context, "containers": [container("app", "busybox:local", "", false)]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec});
        let create =
            kube.kubectl_command(&["create", "--dry-run=server", "--output=json", "--filename=-"]);
        Process::start_with_input(create, pod.to_string())?.finish().await
    };
    eventually("both policies are in force", async || {
        ensure!(admit(Some(65532)).await?.stderr.contains("not in the range"));
        ensure!(admit(None).await?.success()?.contains(&ASSIGNED.to_string()));
        Ok(())
    })
    .await
}

fn container(name: &str, image: &str, script: &str, sets_network: bool) -> Value {
    let context = match sets_network {
        true => {
            json!({"runAsUser": 0, "runAsNonRoot": false, "capabilities": {"add": ["NET_ADMIN"]}})
        }
        false => json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}),
    };
    json!({"name": name, "image": image, "command": ["/bin/sh", "-c", script], "securityContext": context})
}

async fn the_plugin_goes_through_a_proxy_unless_told_not_to(kube: &Kube) -> Result<()> {
    let (listener, tunnels) =
        (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicUsize::new(0)));
    let (proxy, counted) = (format!("http://{}", listener.local_addr()?), tunnels.clone());
    let config: Value = kube.kubectl(&["config", "view", "--output=json"]).await?.parse()?;
    let server = text(&config["clusters"][0]["cluster"]["server"]).replace("https://", "");
    let host = server.split(':').next().context("a server has a host")?.to_owned();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            counted.fetch_add(1, Ordering::Relaxed);
            tokio::spawn(tunnel(socket, server.clone()));
        }
    });
    for (exempt, is_used) in [(host.as_str(), false), ("other.example", true)] {
        let mut status = Command::new(binary("kubectl-evenkeel")?);
        status.args([
            "status",
            "--rate-window=0",
            "--cluster=demo",
            "--namespace",
            kube.namespace(),
        ]);
        let mut status = kube.inside(&status);
        status.env("HTTPS_PROXY", &proxy).env("NO_PROXY", exempt);
        Process::start(status)?.finish().await?.success()?;
        assert_eq!(tunnels.load(Ordering::Relaxed) > 0, is_used, "with NO_PROXY={exempt}");
    }
    Ok(())
}

/// Answers a CONNECT to `server`, and to nothing else.
async fn tunnel(socket: TcpStream, server: String) -> Result<()> {
    let (mut client, mut head) = (BufStream::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        ensure!(client.read_line(&mut head).await? > 0);
    }
    ensure!(head.starts_with(&format!("CONNECT {server} ")));
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    client.flush().await?;
    copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?;
    Ok(())
}

/// An init container cuts port 9093 off until a later container runs, as a classic mesh's does.
#[tokio::test]
async fn brokers_beside_an_application_start_though_their_network_comes_after_them() -> Result<()> {
    let demo = Demo { kube: Kube::new("mesh").await? };
    let kube = &demo.kube;
    let level = "pod-security.kubernetes.io/enforce=privileged";
    kube.kubectl(&["label", "namespace", kube.namespace(), level, "--overwrite"]).await?;
    kube.install_operator(&[]).await?;
    let image = kube.load_kcat_image().await?;
    // The late one is dialled by the other, and so hears of a controller that it can't reach.
    let cut = "[ $HOSTNAME = demo-0 ] || sleep 8; nft 'table inet mesh { chain out { type filter hook output priority 0; tcp dport 9093 reject; }; }'";
    let join = "nft flush ruleset; trap exit TERM; sleep 9999 & wait";
    let (init, proxy) =
        (container("init", &image, cut, true), container("proxy", &image, join, true));
    let template = json!({"spec": {"initContainers": [init], "containers": [proxy]}});
    kube.apply(&resource("KafkaCluster", "demo", json!({"brokers": 2, "podTemplate": template})))
        .await?;
    demo.wait_until_ready().await
}
