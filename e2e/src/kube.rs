//! The local Kubernetes, driven through kubectl and helm as a user would.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::paths::{binary, repo_path};
use crate::process::{Process, run, tail};
use crate::wait::{PATIENCE, eventually};

/// Tests share the nodes and the control plane, unless they break them.
static NODES: RwLock<()> = RwLock::const_new(());

#[derive(Debug)]
enum Access {
    Shared {
        _guard: RwLockReadGuard<'static, ()>,
    },
    Exclusive {
        _guard: RwLockWriteGuard<'static, ()>,
    },
    /// Under another namespace's guard.
    Neighbour,
}

/// A namespace of the test's own, at the `restricted` Pod Security level.
///
/// Dropping it prints what is in it, which the test runner shows only if the test failed, and deletes it
/// unless `EVENKEEL_KEEP` is set.
#[derive(Debug)]
pub struct Kube {
    namespace: String,
    access: Access,
}

impl Kube {
    /// Starts the local Kubernetes if it is down, and makes a namespace whose name begins with `name`.
    pub async fn new(name: &str) -> Result<Self> {
        Self::create(name, Access::Shared { _guard: NODES.read().await }).await
    }

    /// Like [`Self::new`], and no other test of this process runs meanwhile, so this one may stop nodes.
    pub async fn exclusive(name: &str) -> Result<Self> {
        Self::create(name, Access::Exclusive { _guard: NODES.write().await }).await
    }

    /// A second namespace for the same test.
    pub async fn neighbour(&self, name: &str) -> Result<Self> {
        Self::create(name, Access::Neighbour).await
    }

    async fn create(name: &str, access: Access) -> Result<Self> {
        Process::start(local_kube(&["up"]))?.finish_within(10 * PATIENCE).await?.success()?;
        let kube = Self { namespace: format!("{name}-{:04x}", rand::random::<u16>()), access };
        kube.kubectl(&["create", "namespace", &kube.namespace]).await?;
        kube.kubectl(&[
            "label",
            "namespace",
            &kube.namespace,
            "pod-security.kubernetes.io/enforce=restricted",
        ])
        .await?;
        Ok(kube)
    }

    /// The namespace's name.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Loads this checkout's binaries on every node, as `name` or under a tag of this build's own.
    pub async fn load_image(&self, name: Option<&str>) -> Result<String> {
        let mut command = local_kube(&["image"]);
        let operator = binary("evenkeel-operator")?;
        command.args(name).env("EVENKEEL_BINARIES", operator.parent().context("it is a file")?);
        Ok(Process::start(command)?.finish_within(3 * PATIENCE).await?.success()?.trim().into())
    }

    /// Loads an image with a shell and kcat on every node, and returns its name.
    pub async fn load_kcat_image(&self) -> Result<String> {
        let load = Process::start(local_kube(&["kcat-image"]))?;
        Ok(load.finish_within(3 * PATIENCE).await?.success()?.trim().into())
    }

    /// Applies the CRDs, and waits until they are served.
    pub async fn install_crds(&self) -> Result<()> {
        self.install_crds_from(&repo_path("crds")).await
    }

    async fn install_crds_from(&self, folder: &Path) -> Result<()> {
        let files = format!("--filename={}", folder.display());
        self.kubectl(&["apply", "--server-side", "--force-conflicts", &files]).await?;
        // `kubectl wait` fails on a CRD whose conditions are still null.
        let established =
            r#"--output=jsonpath={.items[*].status.conditions[?(@.type=="Established")].status}"#;
        eventually("the CRDs are established", async || {
            let found = self.kubectl(&["get", "--filename=crds/", established]).await?;
            ensure!(found.trim() == "True True", "{found}");
            Ok(())
        })
        .await
    }

    /// Installs the chart's archive as Deployment `evenkeel`, watching only this namespace, with more `key=value` settings.
    pub async fn install_operator(&self, values: &[&str]) -> Result<()> {
        let image = self.load_image(None).await?;
        let (repository, tag) = image.split_once(':').context("an image has a tag")?;
        // Helm leaves CRDs alone where they exist, and these may be an earlier build's.
        self.install_crds().await?;
        let ours = format!(
            "image.repository={repository},image.tag={tag},image.pullPolicy=Never,watchNamespaces={{{}}}",
            self.namespace
        );
        let folder = tempfile::tempdir()?;
        let destination = format!("--destination={}", folder.path().display());
        self.helm(&["package", "charts/evenkeel", &destination]).await?;
        let archive = folder.path().join(concat!("evenkeel-", env!("CARGO_PKG_VERSION"), ".tgz"));
        let archive = archive.to_string_lossy();
        let mut args = vec!["upgrade", "--install", "evenkeel", &archive, "--set", &ours];
        args.extend(values.iter().flat_map(|value| ["--set", value]));
        self.helm(&args).await?;
        self.kubectl(&["rollout", "status", "deployment/evenkeel"]).await?;
        Ok(())
    }

    /// Installs the CRDs, chart and image of [`crate::last_release`], for [`Self::install_operator`] to upgrade.
    pub async fn install_release(&self, release: &Path) -> Result<()> {
        ensure!(matches!(self.access, Access::Exclusive { .. }), "other tests need the new CRDs");
        let mut load = local_kube(&["image", "evenkeel:released"]);
        load.env("EVENKEEL_BINARIES", release.join("debug")).env_remove("EVENKEEL_ARCHIVE");
        Process::start(load)?.finish_within(3 * PATIENCE).await?.success()?;
        self.install_crds_from(&release.join("source/crds")).await?;
        let chart = release.join("source/charts/evenkeel");
        let values = format!(
            "image.tag=released,image.pullPolicy=Never,watchNamespaces={{{}}}",
            self.namespace
        );
        self.helm(&["install", "evenkeel", &chart.to_string_lossy(), "--set", &values])
            .await
            .map(drop)
    }

    /// Runs kubectl in this namespace, from the top of the checkout, and returns what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        run(self.kubectl_command(args)).await
    }

    /// The command behind [`Self::kubectl`], for a call that needs input, runs on, or is meant to fail.
    pub fn kubectl_command(&self, args: &[&str]) -> Command {
        local_kube(&[&["kubectl", "--namespace", &self.namespace], args].concat())
    }

    /// Runs helm in this namespace, from the top of the checkout.
    pub async fn helm(&self, args: &[&str]) -> Result<String> {
        run(local_kube(&[&["helm", "--namespace", &self.namespace], args].concat())).await
    }

    /// `kubectl apply` of YAML or JSON.
    pub async fn apply(&self, manifest: &str) -> Result<()> {
        let command = self.kubectl_command(&["apply", "--filename=-"]);
        Process::start_with_input(command, manifest)?.finish().await?.success()?;
        Ok(())
    }

    /// A merge patch of an object such as `ekc/demo`.
    pub async fn patch(&self, object: &str, patch: Value) -> Result<()> {
        self.kubectl(&["patch", object, "--type=merge", "--patch", &patch.to_string()]).await?;
        Ok(())
    }

    /// An object such as `pod/demo-0`, or a list such as `pods`.
    pub async fn get(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", object, "--output=json"]).await?)?)
    }

    /// `kubectl wait` for a condition such as `Ready` or `Stalled=False`; returns that condition.
    pub async fn wait_for_condition(&self, object: &str, condition: &str) -> Result<Value> {
        let limit = format!("--timeout={}s", 2 * PATIENCE.as_secs());
        let wanted = format!("--for=condition={condition}");
        let wait = self.kubectl_command(&["wait", object, &wanted, &limit, "--output=json"]);
        let found: Value = serde_json::from_str(
            &Process::start(wait)?.finish_within(3 * PATIENCE).await?.success()?,
        )?;
        let mut conditions = found["status"]["conditions"].as_array().into_iter().flatten();
        let kind = condition.split('=').next();
        conditions
            .find(|found| found["type"].as_str() == kind)
            .cloned()
            .context("kubectl printed no such condition")
    }

    /// Waits until an object exists and is as `accept` wants it.
    pub async fn wait_for(
        &self,
        object: &str,
        what: &str,
        accept: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        eventually(what, async || {
            let found = self.get(object).await?;
            ensure!(accept(&found), "the status of {object} is {}", found["status"]);
            Ok(found)
        })
        .await
    }

    /// The `bootstrap.servers` of a KafkaCluster here, for a client that runs [`inside`](Self::inside).
    pub fn bootstrap(&self, cluster: &str) -> String {
        format!("{cluster}.{}.svc.cluster.local:9092", self.namespace)
    }

    /// `command`, run where pods, Services and their names can be reached, with this cluster's kubeconfig.
    pub fn inside(&self, command: &Command) -> Command {
        crate::process::run_under(local_kube(&["exec"]), command)
    }

    /// A verb of `local-kube` that breaks or mends the cluster, such as `["stop-node", "node2"]`.
    pub async fn fault(&self, args: &[&str]) -> Result<()> {
        ensure!(
            matches!(self.access, Access::Exclusive { .. }),
            "only Kube::exclusive may break the cluster"
        );
        Process::start(local_kube(args))?.finish_within(3 * PATIENCE).await?.success()?;
        Ok(())
    }

    /// `kill -9` of the first container of a pod, as [`Self::get`] gave it. Needs no API server.
    pub async fn kill_container(&self, pod: &Value) -> Result<()> {
        let node = pod["spec"]["nodeName"].as_str().context("the pod has no node")?;
        let id = pod["status"]["containerStatuses"][0]["containerID"]
            .as_str()
            .context("the pod has no container")?;
        run(local_kube(&["kill", node, id])).await?;
        Ok(())
    }

    /// What kubectl prints, whether or not it succeeds.
    fn kubectl_blocking(&self, args: &[&str]) -> String {
        let output = self.kubectl_command(&[&["--request-timeout=20s"], args].concat()).output();
        output
            .map(|output| String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
            .unwrap_or_default()
    }

    fn print_contents(&self) {
        eprintln!("---- namespace {} ----", self.namespace);
        eprintln!("{}", self.kubectl_blocking(&["get", "pods,pvc,ekc,pp", "--output=wide"]));
        eprintln!(
            "{}",
            self.kubectl_blocking(&[
                "get",
                "ekc,pp",
                r#"--output=jsonpath={range .items[*]}{.status}{"\n"}{end}"#
            ])
        );
        eprintln!("{}", tail(&self.kubectl_blocking(&["events"]), 30));
        let every_pod = "--selector=!no-such-label";
        eprintln!(
            "{}",
            self.kubectl_blocking(&["logs", every_pod, "--prefix", "--tail=40", "--ignore-errors"])
        );
    }
}

impl Drop for Kube {
    fn drop(&mut self) {
        if matches!(self.access, Access::Exclusive { .. }) {
            // The next test needs a whole cluster, however this one ended.
            let _ = local_kube(&["mend"]).status();
        }
        if thread::current().name() != Some("main") {
            self.print_contents();
        }
        if std::env::var_os("EVENKEEL_KEEP").is_none() {
            self.kubectl_blocking(&["delete", "namespace", &self.namespace, "--wait=false"]);
        }
    }
}

fn local_kube(args: &[&str]) -> Command {
    let mut command = Command::new(repo_path("e2e/kube/local-kube"));
    command.args(args).current_dir(repo_path(""));
    command
}
