//! The options that commands share. Doc comments here are its help.

use std::path::PathBuf;

use clap::{ValueEnum, ValueHint};

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The KafkaCluster, reached through port-forwards; beside --bootstrap-server or --snapshot,
    /// only the name that plans carry
    #[arg(long, global = true, value_name = "NAME", value_parser = cluster_name)]
    pub cluster: Option<String>,
    /// Its namespace [default: the context's]
    #[arg(long, short, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig file [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub kubeconfig: Option<PathBuf>,
    /// Brokers to connect to directly, separated by commas
    #[arg(long, global = true, value_name = "HOST:PORT", value_delimiter = ',', value_parser = address)]
    pub bootstrap_server: Vec<String>,
    /// A Kafka client's properties, for TLS and logins
    #[arg(long, global = true, value_name = "FILE", requires = "bootstrap_server", value_hint = ValueHint::FilePath)]
    pub command_config: Option<PathBuf>,
    /// Reads the cluster from a file that `snapshot` printed; - is standard input
    #[arg(long, global = true, value_name = "FILE", conflicts_with = "bootstrap_server", value_hint = ValueHint::FilePath)]
    pub snapshot: Option<PathBuf>,
    /// The format of standard output [default: for people, or a PartitionPlan's YAML]
    #[arg(long, short, global = true, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// How long rates are measured for.
#[derive(clap::Args)]
pub struct RateWindow {
    /// Measures write rates for this long, and from 15 on read rates too; 0 leaves them out
    #[arg(long = "rate-window", value_name = "SECONDS", default_value_t = 2)]
    pub seconds: u32,
}

/// A name that Kubernetes accepts for a plan.
pub fn plan_name(name: &str) -> Result<String, String> {
    let is_label = |label: &str| is_dns_label(label, 200);
    (name.len() <= 200 && name.split('.').all(is_label)).then(|| name.to_owned()).ok_or_else(|| {
        "a name has up to 200 lower-case letters, digits, dots and inner dashes".into()
    })
}

/// Takes `partitionplan.evenkeel.dev/NAME` too.
pub fn plan_name_without_kind(text: &str) -> Result<String, String> {
    plan_name(text.rsplit('/').next().unwrap_or(text))
}

fn cluster_name(name: &str) -> Result<String, String> {
    (is_dns_label(name, 50) && name.starts_with(char::is_alphabetic))
        .then(|| name.to_owned())
        .ok_or_else(|| "a cluster's name has up to 50 lower-case letters, digits and inner dashes, and begins with a letter".into())
}

fn is_dns_label(name: &str, longest: usize) -> bool {
    let is_legal = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=longest).contains(&name.len())
        && name.chars().all(is_legal)
        && name.trim_matches('-') == name
}

/// Takes a listener's `PLAINTEXT://` too, as Kafka's clients do.
pub fn address(text: &str) -> Result<String, String> {
    let address = text.split_once("://").map_or(text, |(_, address)| address).trim();
    match address.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(address.to_owned())
        }
        _ => Err("expected HOST:PORT, such as localhost:9092".into()),
    }
}
