//! What a broker was started with: its flags and `server.properties`, merged and checked.

mod address;
mod described;
mod flags;
mod listener;
mod logins;
mod properties;
#[cfg(test)]
mod tests;
mod tls;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use evenkeel_metadata::{Address, BrokerId, FormatLevel, NEWEST_FORMAT_LEVEL, StaticConfig};
use evenkeel_peer::PeerSecurity;
use evenkeel_protocol::Secret;
use evenkeel_tier::Location;

pub use flags::Flags;
pub use listener::Listener;
pub use logins::{LoginMode, Logins};
pub use tls::Tls;

const MAX_NAME_BYTES: usize = 255;

/// Everything that is fixed for the life of the process.
#[derive(Clone, Debug)]
pub struct Settings {
    pub node_id: BrokerId,
    pub rack: Option<String>,
    pub data_dir: PathBuf,
    /// The listener for clients.
    pub listen: Address,
    /// Where clients are told to find it.
    pub advertise: Address,
    /// The listener for clients in another network.
    pub external_listen: Option<Address>,
    /// Where they are told to find it. Present exactly when `external_listen` is.
    pub external_advertise: Option<Address>,
    /// The listener for other brokers and the operator.
    pub internal_listen: Option<Address>,
    /// Where they find it. Present exactly when `internal_listen` is.
    pub internal_advertise: Option<Address>,
    /// The internal addresses of the first brokers.
    pub peers: Vec<Address>,
    /// The cluster to join. With it, the broker never bootstraps one.
    pub cluster_id: Option<String>,
    /// The term at which the quorum was lost, if this broker is to recover it.
    pub recover_quorum_at: Option<u64>,
    pub http_listen: Option<Address>,
    pub tls: Option<Tls>,
    pub logins: Option<Logins>,
    pub remote: Option<Location>,
    pub restores_what_is_left: bool,
    pub config: StaticConfig,
    /// Without surrounding whitespace.
    pub cluster_secret: Option<Secret>,
    /// The newest that this broker offers its cluster. A simulation lowers it, to play an upgrade.
    pub format_level: FormatLevel,
}

impl Settings {
    /// Reads the files that `flags` name, fills in defaults, and checks the whole.
    pub fn new(mut flags: Flags) -> anyhow::Result<Self> {
        let mut config = properties::load(&mut flags)?;

        let listen = flags.listen.unwrap_or(Address { host: "127.0.0.1".into(), port: 9092 });
        let advertise = advertised(flags.advertise, &listen, host_name)?;
        let internal_advertise = match (&flags.internal_listen, flags.internal_advertise) {
            (Some(listen), given) => {
                Some(advertised(given, listen, || Ok(advertise.host.clone()))?)
            }
            (None, given) => {
                ensure!(given.is_none(), "--internal-advertise needs --internal-listen");
                None
            }
        };
        let external_advertise = flags.external_listen.as_ref().map(|listen| {
            advertised(flags.external_advertise, listen, || {
                anyhow::bail!("--external-advertise must give a host that outside clients can dial")
            })
        });
        let remote = flags.remote_url.map(|url| {
            let text = |(name, value): (OsString, OsString)| {
                name.into_string().ok().zip(value.into_string().ok())
            };
            Location::open(
                url.trim(),
                flags.remote_workload_identity,
                std::env::vars_os().filter_map(text),
            )
        });
        config.has_store = remote.is_some();
        config.restore_from =
            flags.restore_from.map(|id| id.trim().trim_end_matches('/').to_owned());
        let settings = Self {
            node_id: flags.node_id.unwrap_or(0),
            rack: flags.rack.filter(|rack| !rack.is_empty()),
            data_dir: flags.data_dir.unwrap_or_else(|| "./evenkeel-data".into()),
            listen,
            advertise,
            external_listen: flags.external_listen,
            external_advertise: external_advertise.transpose()?,
            tls: flags.tls.load(internal_advertise.as_ref())?,
            logins: flags.logins.load()?,
            internal_listen: flags.internal_listen,
            internal_advertise,
            peers: flags.peers,
            recover_quorum_at: flags.recover_quorum_at,
            cluster_id: flags.cluster_id,
            http_listen: flags.http_listen,
            remote: remote.transpose().context("cannot use --remote-url")?,
            restores_what_is_left: flags.restore_what_is_left,
            config,
            cluster_secret: (flags.cluster_secret_file.as_deref())
                .map(|path| read_secret("--cluster-secret-file", path))
                .transpose()?,
            format_level: NEWEST_FORMAT_LEVEL,
        };
        settings.check()?;
        Ok(settings)
    }

    /// How this broker and the others prove themselves to each other.
    pub fn peer_security(&self) -> PeerSecurity {
        let tls = self.tls.as_ref().and_then(Tls::between_brokers);
        PeerSecurity { secret: self.cluster_secret.clone(), tls }
    }

    /// What is allowed, and probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let advertised = [
            ("--advertise", Some(&self.advertise)),
            ("--external-advertise", self.external_advertise.as_ref()),
        ];
        let uncovered = advertised
            .into_iter()
            .filter_map(|(flag, address)| self.tls.as_ref()?.name_warning(flag, address?));
        let is_open = self.logins.as_ref().is_some_and(|it| it.mode == LoginMode::Optional);
        let open = "with --login-mode optional, a client that does not log in may do everything";
        let warnings = self.config.warnings().iter().cloned().chain(uncovered);
        warnings.chain(is_open.then(|| open.into())).collect()
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.peers.is_empty() || self.internal_listen.is_some(),
            "--peers needs --internal-listen, where the other brokers will connect"
        );
        if let Some(peer) = self.peers.iter().find(|peer| address::is_wildcard(peer)) {
            anyhow::bail!("{peer} in --peers cannot be dialled; give that broker's own address");
        }
        if let Some(internal) = &self.internal_listen {
            ensure!(
                self.cluster_secret.is_some() || address::is_loopback(internal),
                "other machines can reach --internal-listen {internal}, so it needs \
                 --cluster-secret-file; make one with `openssl rand -base64 32`, and give every \
                 broker the same"
            );
            ensure!(
                self.cluster_secret.is_some() || self.logins.is_none(),
                "--admin-password-file needs --cluster-secret-file, or --internal-listen \
                 {internal} would serve anyone without a login"
            );
        }
        let mut for_clients = [&self.listen].into_iter().chain(&self.external_listen);
        ensure!(
            self.logins.as_ref().is_none_or(|logins| logins.issuer.is_none())
                || self.tls.is_some()
                || for_clients.all(address::is_loopback),
            "--oidc-issuer needs --tls-cert, or anyone on the network could take a token and use it"
        );
        for (flag, name) in [
            ("--rack", &self.rack),
            ("--cluster-id", &self.cluster_id),
            ("--restore-from", &self.config.restore_from),
        ] {
            ensure!(
                name.as_ref().is_none_or(|name| (1..=MAX_NAME_BYTES).contains(&name.len())),
                "{flag} must be 1 to {MAX_NAME_BYTES} bytes long"
            );
        }
        Ok(())
    }
}

/// The address to give out for `listen`. A wildcard cannot be dialled, so `host` stands in for it.
fn advertised(
    given: Option<Address>,
    listen: &Address,
    host: impl FnOnce() -> anyhow::Result<String>,
) -> anyhow::Result<Address> {
    let address = given.unwrap_or_else(|| listen.clone());
    Ok(if address::is_wildcard(&address) { Address { host: host()?, ..address } } else { address })
}

fn host_name() -> anyhow::Result<String> {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname");
    Ok(name.context("cannot tell this machine's name; give --advertise")?.trim().into())
}

fn read_secret(flag: &str, path: &Path) -> anyhow::Result<Secret> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {flag} {}", path.display()))?;
    ensure!(!text.trim().is_empty(), "{flag} {} is empty", path.display());
    Ok(text.trim().into())
}
