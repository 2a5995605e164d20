//! One broker's identity, files and process.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{ADMIN_PASSWORD, BrokerId, ClusterBuilder};
use crate::disk::Disk;
use crate::paths::binary;
use crate::port::Port;
use crate::process::{Process, read_text, run_under};

/// A broker of a [`super::Cluster`], running or not. Changes to its fields apply when it next starts.
#[derive(Debug)]
pub struct Broker {
    /// What it runs instead of this checkout's `evenkeel-broker`.
    pub program: Option<PathBuf>,
    /// Its `--rack`.
    pub rack: Option<String>,
    /// Its settings, by their names in `server.properties`.
    pub settings: BTreeMap<String, String>,
    /// More words for its command line.
    pub flags: Vec<String>,
    /// More variables for its environment. It has no `AWS_*` but these.
    pub variables: BTreeMap<String, String>,
    /// A command that it runs under, such as `prlimit --nofile=64`. It must exec the broker, not fork it.
    pub wrapper: Vec<String>,
    /// The address that it listens on: loopback, unless `wrapper` enters a network namespace.
    pub host: IpAddr,
    /// Its `--tls-mode`, or `None` for plaintext. Apache Kafka takes any as `require`.
    pub tls_mode: Option<&'static str>,
    /// Its `--login-mode`, or `None` for no logins. Apache Kafka takes any as `require`.
    pub login_mode: Option<&'static str>,
    /// Where its data is.
    pub data_dir: PathBuf,
    pub(super) id: BrokerId,
    /// Dropped before `process`, which can't end while its disk is frozen.
    pub(super) disk: Option<Disk>,
    pub(super) process: Option<Process>,
    pub(super) paused: bool,
    pub(super) log_file: PathBuf,
    client_port: Port,
    internal_port: Port,
    http_port: Port,
}

impl Broker {
    pub(super) fn new(id: BrokerId, spec: &ClusterBuilder, root: &Path) -> Result<Self> {
        Ok(Self {
            program: None,
            rack: spec.racks.iter().cycle().nth(id as usize).cloned(),
            settings: spec.settings.clone(),
            flags: spec.flags.clone(),
            variables: spec.variables.clone(),
            wrapper: Vec::new(),
            host: Ipv4Addr::LOCALHOST.into(),
            tls_mode: spec.tls.then_some("require"),
            login_mode: spec.logins.then_some("require"),
            data_dir: root.join(format!("broker-{id}")),
            id,
            disk: None,
            process: None,
            paused: false,
            log_file: root.join(format!("broker-{id}.log")),
            client_port: Port::reserve()?,
            internal_port: Port::reserve()?,
            http_port: Port::reserve()?,
        })
    }

    /// `HOST:PORT` of its listener for clients.
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.client_port.number())
    }

    /// `HOST:PORT` of its listener for other brokers.
    pub fn internal_address(&self) -> String {
        format!("{}:{}", self.host, self.internal_port.number())
    }

    /// `HOST:PORT` of its metrics and probes (Evenkeel only).
    pub fn http_address(&self) -> String {
        format!("{}:{}", self.host, self.http_port.number())
    }

    /// Where its `tls.crt`, `tls.key` and `ca.crt` are, once it has started with TLS.
    pub fn tls_dir(&self) -> PathBuf {
        self.log_file.with_extension("tls")
    }

    /// Its `--admin-password-file`, which is written anew at each start.
    pub fn admin_password_file(&self) -> PathBuf {
        self.log_file.with_extension("password")
    }

    /// The segment with which its replica of a topic's partition 0 began.
    pub fn first_segment(&self, topic: &str) -> PathBuf {
        self.data_dir.join(format!("{topic}-0/00000000000000000000.log"))
    }

    /// Its process id, while it runs.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// All that it has logged, over all its runs.
    pub fn log(&self) -> String {
        read_text(&self.log_file)
    }

    /// The status code and body of `GET path`, such as `/metrics` or `/readyz`.
    pub async fn http_get(&self, path: &str) -> Result<(u16, String)> {
        let mut socket = TcpStream::connect(self.http_address()).await?;
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await?;
        let (head, body) = answer.split_once("\r\n\r\n").context("the answer is not HTTP")?;
        let status = head.split(' ').nth(1).context("the answer has no status")?;
        Ok((status.parse()?, body.into()))
    }

    pub(super) fn evenkeel_command(&self, peers: &str, secret: Option<&str>) -> Result<Command> {
        let program = self.program.clone().map_or_else(|| binary("evenkeel-broker"), Ok)?;
        let mut command = Command::new(program);
        command.args(["--node-id", &self.id.to_string()]).arg("--data-dir").arg(&self.data_dir);
        command.args(["--listen", &self.address(), "--internal-listen", &self.internal_address()]);
        command.args(["--http-listen", &self.http_address(), "--peers", peers]);
        if let Some(rack) = &self.rack {
            command.args(["--rack", rack]);
        }
        if let Some(secret) = secret {
            let file = self.log_file.with_extension("secret");
            fs::write(&file, secret)?;
            command.arg("--cluster-secret-file").arg(file);
        }
        if let Some(mode) = self.login_mode {
            fs::write(self.admin_password_file(), ADMIN_PASSWORD)?;
            command.args(["--login-mode", mode, "--admin-password-file"]);
            command.arg(self.admin_password_file());
        }
        if let Some(mode) = self.tls_mode {
            command.args(["--tls-mode", mode]);
            for (flag, file) in
                [("--tls-cert", "tls.crt"), ("--tls-key", "tls.key"), ("--tls-ca", "ca.crt")]
            {
                command.arg(flag).arg(self.tls_dir().join(file));
            }
        }
        for (key, value) in &self.settings {
            command.args(["--set", &format!("{key}={value}")]);
        }
        Ok(command)
    }

    /// `command` with this broker's flags, under its wrapper.
    pub(super) fn complete(&self, mut command: Command) -> Command {
        for (name, _) in std::env::vars_os().filter(|it| it.0.to_string_lossy().starts_with("AWS_"))
        {
            command.env_remove(name);
        }
        // A store on loopback is never asked through this machine's proxy.
        command.args(&self.flags).env("NO_PROXY", "*").envs(&self.variables);
        if let Some(disk) = &self.disk {
            command = run_under(disk.enter(), &command);
        }
        let Some((program, args)) = self.wrapper.split_first() else { return command };
        let mut wrapper = Command::new(program);
        wrapper.args(args);
        run_under(wrapper, &command)
    }
}
