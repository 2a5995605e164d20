//! A network namespace for each broker, around a bridge in this program's own. No route leads out of them.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use evenkeel_e2e::{BrokerId, Cluster, ClusterBuilder, Process, run, tool};

/// Names the network namespace that this program was started in.
const OUTSIDE: &str = "EVENKEEL_SOAK_OUTSIDE";

/// Runs this program again in network and mount namespaces of its own, and returns only in there.
/// All that it makes in them ends with it, however it ends.
pub fn isolate_this_process() -> Result<()> {
    let here = OsString::from(fs::read_link("/proc/self/ns/net")?);
    if env::var_os(OUTSIDE).is_some_and(|outside| outside != here) {
        return Ok(());
    }
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        eprintln!("Using a user namespace. If this system forbids those, run this as root.");
        command.arg("--map-root-user");
    }
    command.args(["--net", "--mount"]).arg(env::current_exe()?).args(env::args_os().skip(1));
    Err(command.env(OUTSIDE, here).exec()).context("running unshare")
}

/// The brokers' hosts.
pub struct Network {
    tools: PathBuf,
    brokers: Vec<BrokerId>,
}

impl Network {
    /// Prepares a cluster whose brokers each have a host of their own, but doesn't start it.
    pub async fn build(cluster: ClusterBuilder) -> Result<(Self, Cluster)> {
        let mut network = Self { tools: tool("network")?.join("bin"), brokers: Vec::new() };
        // `ip netns` keeps its names in /run.
        let mut mount = Command::new("mount");
        mount.args(["-t", "tmpfs", "tmpfs", "/run"]);
        run(mount).await?;
        network.ip("link set lo up").await?;
        network.ip("link add name switch up type bridge").await?;
        network.ip("address add 10.212.0.1/24 dev switch").await?;
        let mut cluster = cluster.prepare().await?;
        network.brokers = cluster.ids();
        for id in cluster.ids() {
            let host = format!("broker{id}");
            network.ip(&format!("netns add {host}")).await?;
            network
                .ip(&format!(
                    "link add name {host} master switch up type veth peer name eth0 netns {host}"
                ))
                .await?;
            network.ip(&format!("-netns {host} address add {}/24 dev eth0", address(id))).await?;
            network.ip(&format!("-netns {host} link set eth0 up")).await?;
            network.ip(&format!("-netns {host} link set lo up")).await?;
            let broker = cluster.broker_mut(id);
            broker.host = address(id).into();
            broker.wrapper = vec!["nsenter".into(), enter(id)];
        }
        Ok((network, cluster))
    }

    /// Drops the packets that `from` send to `to`, or only those to one `port`. Clients still get through.
    pub async fn drop_packets(
        &self,
        from: &[BrokerId],
        to: BrokerId,
        port: Option<&str>,
    ) -> Result<()> {
        let senders = from.iter().map(|&id| address(id).to_string()).collect::<Vec<_>>().join(", ");
        let port = port.map(|port| format!("tcp dport {port}")).unwrap_or_default();
        let rule =
            format!("type filter hook input priority 0; ip saddr {{ {senders} }} {port} drop;");
        self.nft(to, &format!("table ip faults {{ chain input {{ {rule} }}; }}\n")).await
    }

    /// Drops every packet between `group` and the other brokers.
    pub async fn cut_off(&self, group: &[BrokerId]) -> Result<()> {
        let rest = self.all_but(group);
        for &id in &self.brokers {
            self.drop_packets(if group.contains(&id) { &rest } else { group }, id, None).await?;
        }
        Ok(())
    }

    /// The brokers that are not in `group`.
    pub fn all_but(&self, group: &[BrokerId]) -> Vec<BrokerId> {
        self.brokers.iter().copied().filter(|id| !group.contains(id)).collect()
    }

    /// Lets every packet through again.
    pub async fn heal(&self) -> Result<()> {
        for &id in &self.brokers {
            self.nft(id, "flush ruleset\n").await?;
        }
        Ok(())
    }

    /// Limits what each broker sends, and what it receives. Packets queue for up to 100 ms.
    pub async fn limit_links(&self, bytes_per_second: u64) -> Result<()> {
        let burst = (bytes_per_second / 500).max(70_000);
        let limit = format!("root tbf rate {bytes_per_second}bps burst {burst} latency 100ms");
        for id in &self.brokers {
            self.tool("tc", &format!("qdisc replace dev broker{id} {limit}")).await?;
            self.tool("tc", &format!("-netns broker{id} qdisc replace dev eth0 {limit}")).await?;
        }
        Ok(())
    }

    async fn ip(&self, words: &str) -> Result<()> {
        self.tool("ip", words).await
    }

    async fn tool(&self, name: &str, words: &str) -> Result<()> {
        let mut command = Command::new(self.tools.join(name));
        command.args(words.split(' '));
        run(command).await.map(drop)
    }

    async fn nft(&self, id: BrokerId, script: &str) -> Result<()> {
        let mut command = Command::new("nsenter");
        command.arg(enter(id)).arg(self.tools.join("nft")).args(["--file", "-"]);
        Process::start_with_input(command, script)?.finish().await?.success().map(drop)
    }
}

fn address(id: BrokerId) -> Ipv4Addr {
    Ipv4Addr::new(10, 212, 0, 10 + id as u8)
}

fn enter(id: BrokerId) -> String {
    format!("--net=/run/netns/broker{id}")
}
