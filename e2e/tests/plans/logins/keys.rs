//! Each key, signature and store of `e2e/scripts/make-keys`, beside Java's client.
//!
//! Only a few are tried, unless `EVENKEEL_ALL_KEYS` is set.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use evenkeel_e2e::{Cluster, PATIENCE, Port, Process, java_connects, repo_path};

use super::{Kafka, Listener, snapshot};

const VERSIONS: [&str; 2] = ["TLSv1.3", "TLSv1.2"];
const CONNECTS: &str = "connects";

pub struct Case {
    dir: PathBuf,
    /// Of the listeners that present its certificate, one for each of [`VERSIONS`].
    ports: Vec<Port>,
}

/// Makes the cases in `dir`, and has the listeners that ask for certificates trust their CAs.
pub async fn make_cases(dir: &Path) -> Result<Vec<Case>> {
    let mut make_keys = Command::new(repo_path("e2e/scripts/make-keys"));
    let which = if std::env::var_os("EVENKEEL_ALL_KEYS").is_some() { "all" } else { "few" };
    make_keys.arg(which).current_dir(dir);
    Process::start(make_keys)?.finish_within(5 * PATIENCE).await?.success()?;
    let (mut cases, mut trusted) = (Vec::new(), fs::read(dir.join("server-trust.pem"))?);
    for entry in fs::read_dir(dir.join("keys"))? {
        let mut case = Case { dir: entry?.path(), ports: Vec::new() };
        if let Ok(authority) = fs::read(case.dir.join("ca.pem")) {
            trusted.extend(authority);
            case.ports = vec![Port::reserve()?, Port::reserve()?];
        }
        cases.push(case);
    }
    cases.sort_by(|a, b| a.dir.cmp(&b.dir));
    fs::write(dir.join("server-trust.pem"), trusted)?;
    Ok(cases)
}

/// Adds each case's listeners to a broker's settings.
pub fn add_listeners(cases: &[Case], settings: &mut BTreeMap<String, String>) {
    for case in cases {
        for (port, version) in case.ports.iter().map(Port::number).zip(VERSIONS) {
            let mut append =
                |key: &str, text: &str| *settings.entry(key.into()).or_default() += text;
            let (listener, protocol) =
                (format!(",P{port}://localhost:{port}"), format!(",P{port}:SSL"));
            append("listeners", &listener);
            append("listener.security.protocol.map", &protocol);
            let store = case.dir.join("server.p12");
            let own = [
                ("ssl.enabled.protocols", version),
                ("ssl.client.auth", "none"),
                ("ssl.keystore.type", "PKCS12"),
                ("ssl.keystore.location", &store.to_string_lossy()),
                ("ssl.keystore.password", "store-pass"),
                ("num.network.threads", "1"),
            ];
            settings.extend(
                own.map(|(key, value)| (format!("listener.name.p{port}.{key}"), value.into())),
            );
        }
    }
}

struct Attempt<'a> {
    case: &'a Case,
    role: String,
    address: String,
    settings: String,
}

impl Case {
    fn cause(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.join("cause"))?)
    }

    fn attempt(&self, role: String, address: String, trusted: PathBuf, own: &str) -> Attempt<'_> {
        let settings = format!(
            "bootstrap.servers={address}\nsecurity.protocol=SSL\nssl.truststore.type=PEM\n\
             ssl.truststore.location={}\n{own}",
            trusted.display()
        );
        Attempt { case: self, role, address, settings }
    }

    fn attempts(&self, kafka: &Kafka) -> Result<Vec<Attempt<'_>>> {
        let own = fs::read_to_string(self.dir.join("own.properties"))?;
        let of_broker = self.ports.iter().zip(VERSIONS).map(|(port, version)| {
            let address = format!("localhost:{}", port.number());
            self.attempt(
                format!("the broker's, in {version}"),
                address,
                self.dir.join("ca.pem"),
                "",
            )
        });
        let of_client = [Listener::Mutual, Listener::Older].into_iter().zip(VERSIONS).map(
            |(listener, version)| {
                let root = kafka.cluster.dir().join("root.pem");
                self.attempt(
                    format!("the client's, in {version}"),
                    kafka.address(listener),
                    root,
                    &own,
                )
            },
        );
        Ok(of_broker.chain(of_client).collect())
    }
}

/// For each attempt, `connects` or why Java's client doesn't.
async fn outcomes_in_java(dir: &Path, attempts: &[Attempt<'_>]) -> Result<Vec<String>> {
    let mut files = String::new();
    for (at, attempt) in attempts.iter().enumerate() {
        let file = dir.join(format!("java-{at}.properties"));
        fs::write(&file, &attempt.settings)?;
        files += &format!("{}\n", file.display());
    }
    let java = Process::start_with_input(java_connects()?, files)?;
    let outcomes = java.finish_within(5 * PATIENCE).await?.success()?;
    ensure!(outcomes.lines().count() == attempts.len(), "{outcomes}");
    Ok(outcomes.lines().map(Into::into).collect())
}

pub async fn where_java_connects_the_plugin_does_or_says_why_not(kafka: &Kafka) -> Result<()> {
    let (dir, mut attempts) = (kafka.cluster.dir(), Vec::new());
    for case in &kafka.cases {
        attempts.extend(case.attempts(kafka)?);
    }
    let of_java = outcomes_in_java(dir, &attempts).await?;
    let (mut faults, mut as_expected) = (Vec::new(), Vec::new());
    for (Attempt { case, role, address, settings }, java) in attempts.iter().zip(of_java) {
        let output = Process::start(snapshot(dir, address, settings)?)?.finish().await?;
        let ours = if output.status.success() { CONNECTS } else { output.stderr.trim() };
        let row = format!("{:?} as {role}\n  Java: {java:.150}\n  ours: {ours}", case.dir);
        println!("{row}");
        let cause = case.cause()?;
        let is_explained =
            !cause.is_empty() && ours.contains(&cause) && ours.len() < 450 && !ours.contains('\n');
        if is_explained || cause.is_empty() && ours == CONNECTS {
            as_expected.push(&case.dir);
        }
        let trusts_more = role.starts_with("the broker's") && java != CONNECTS && ours == CONNECTS;
        if trusts_more || java == CONNECTS && ours != CONNECTS && !is_explained {
            faults.push(row);
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    for Case { dir, .. } in &kafka.cases {
        ensure!(as_expected.contains(&dir), "{dir:?} never has the outcome that its cause says");
    }
    Ok(())
}

/// Each certificate from a CA that the plugin takes of a broker.
pub async fn java_logs_in_to_evenkeel_with_them(kafka: &Kafka) -> Result<()> {
    let flag =
        format!("--tls-client-ca={}", kafka.cluster.dir().join("server-trust.pem").display());
    let ours = Cluster::evenkeel(1).tls().logins().flags(&[&flag]).start().await?;
    let mut attempts = Vec::new();
    for case in kafka.cases.iter().filter(|case| case.dir.join("ca.key").exists()) {
        let versions = match &*case.cause()? {
            "" => &VERSIONS[..],
            "P-521 only in TLS 1.3" => &VERSIONS[..1],
            _ => continue,
        };
        let own = fs::read_to_string(case.dir.join("own.properties"))?;
        attempts.extend(versions.iter().map(|&version| {
            let own = format!("{own}ssl.enabled.protocols={version}");
            case.attempt(version.into(), ours.bootstrap(), ours.ca_file(), &own)
        }));
    }
    for (attempt, java) in attempts.iter().zip(outcomes_in_java(ours.dir(), &attempts).await?) {
        ensure!(java == CONNECTS, "{:?} in {}: {java}", attempt.case.dir, attempt.role);
    }
    Ok(())
}
