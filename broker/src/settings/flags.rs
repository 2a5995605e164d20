//! The command line.

use std::path::PathBuf;

use evenkeel_metadata::{Address, BrokerId};

use super::address;
use super::logins::LoginFlags;
use super::tls::TlsFlags;

const IDENTITY: &str = "Identity and storage";
const LISTENERS: &str = "Listeners";
const CLUSTER: &str = "Cluster";
const TIERING: &str = "Tiered storage";
const CONFIGURATION: &str = "Configuration";

/// The broker's flags, as typed.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// This broker's id, unique in its cluster [default: 0]
    #[arg(long, value_name = "N", help_heading = IDENTITY, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    pub node_id: Option<BrokerId>,

    /// Its rack or zone; replicas and voters are spread over racks
    #[arg(long, value_name = "NAME", help_heading = IDENTITY)]
    pub rack: Option<String>,

    /// Where records and metadata are kept [default: ./evenkeel-data]
    #[arg(long, value_name = "DIR", help_heading = IDENTITY)]
    pub data_dir: Option<PathBuf>,

    /// Where clients connect [default: 127.0.0.1:9092]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub listen: Option<Address>,

    /// The address that clients are told to use [default: --listen; for 0.0.0.0, the host name]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub advertise: Option<Address>,

    /// A second listener for clients, for those that come from another network [default: closed]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub external_listen: Option<Address>,

    /// The address that its clients are told to use [default: --external-listen]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    #[arg(requires = "external_listen")]
    pub external_advertise: Option<Address>,

    /// Where other brokers connect [default: closed]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub internal_listen: Option<Address>,

    /// The address that other brokers dial [default: --internal-listen; for 0.0.0.0, the host of
    /// --advertise]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub internal_advertise: Option<Address>,

    /// Where /metrics, /livez, /readyz and /quorum are served [default: closed]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse, help_heading = LISTENERS)]
    pub http_listen: Option<Address>,

    /// Internal addresses of the first brokers, the same on all; later ones join through them
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', help_heading = CLUSTER)]
    #[arg(value_parser = address::parse)]
    pub peers: Vec<Address>,

    /// Join this cluster, and never bootstrap one
    #[arg(long, value_name = "ID", help_heading = CLUSTER)]
    pub cluster_id: Option<String>,

    /// As `recover-quorum --confirm` before starting, unless that has been done since the metadata
    /// was at this term
    #[arg(long, value_name = "TERM", help_heading = CLUSTER)]
    pub recover_quorum_at: Option<u64>,

    /// A file with the secret that brokers prove to each other; required off loopback
    #[arg(long, value_name = "FILE", help_heading = CLUSTER)]
    pub cluster_secret_file: Option<PathBuf>,

    /// The object store for older records and backups: s3://BUCKET/PREFIX, with a login from the
    /// AWS_* variables, or file:///PATH, which all brokers must share
    #[arg(long, value_name = "URL", help_heading = TIERING)]
    pub remote_url: Option<String>,

    /// Take the store's login from the platform; without this, the platform is never asked
    #[arg(long, requires = "remote_url", help_heading = TIERING)]
    pub remote_workload_identity: bool,

    /// A new cluster starts with the newest backup of the cluster with this id
    #[arg(long, value_name = "CLUSTER_ID", requires = "remote_url", help_heading = TIERING)]
    #[arg(allow_hyphen_values = true)]
    pub restore_from: Option<String>,

    /// If that backup has lost objects, start each partition after the last that it lacks
    #[arg(long, requires = "restore_from", help_heading = TIERING)]
    pub restore_what_is_left: bool,

    /// Settings under Kafka's server.properties names; flags override them
    #[arg(long, value_name = "FILE", help_heading = CONFIGURATION)]
    pub config: Option<PathBuf>,

    /// Overrides one setting of --config; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    #[arg(help_heading = CONFIGURATION)]
    pub set: Vec<(String, String)>,

    #[command(flatten)]
    pub tls: TlsFlags,

    #[command(flatten)]
    pub logins: LoginFlags,
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}
