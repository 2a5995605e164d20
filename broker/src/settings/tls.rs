//! The TLS flags, and the checks that find a bad certificate before another broker does.

use std::path::PathBuf;

use anyhow::{Context, bail};
use evenkeel_metadata::Address;
use evenkeel_peer::{PeerTls, TlsStage};
use evenkeel_protocol::tls::{Chain, ClientTls, ServerTls};

use super::Listener;

const TLS: &str = "TLS";

/// The flags about TLS, as typed.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct TlsFlags {
    /// This broker's certificate chain, in PEM; it turns TLS on, and is reloaded when it changes
    #[arg(long, value_name = "FILE", help_heading = TLS, requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM and not encrypted
    #[arg(long, value_name = "FILE", help_heading = TLS, requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The authorities that sign brokers' certificates, in PEM; required with --internal-listen
    #[arg(long, value_name = "FILE", help_heading = TLS, requires = "tls_cert")]
    tls_ca: Option<PathBuf>,

    /// A client's certificate from one of these authorities is a login, as its common name; in PEM,
    /// and reloaded too
    #[arg(long, value_name = "FILE", help_heading = TLS)]
    #[arg(requires_all = ["tls_cert", "admin_password_file"])]
    tls_client_ca: Option<PathBuf>,

    /// Another chain for --external-listen alone, as from a public CA; it is reloaded too
    #[arg(long, value_name = "FILE", help_heading = TLS)]
    #[arg(requires_all = ["tls_cert", "external_listen", "external_tls_key"])]
    external_tls_cert: Option<PathBuf>,

    /// That certificate's private key
    #[arg(long, value_name = "FILE", help_heading = TLS, requires = "external_tls_cert")]
    external_tls_key: Option<PathBuf>,

    /// A running cluster turns TLS on by restarting into each in turn [default: require]
    #[arg(long, value_name = "MODE", help_heading = TLS, requires = "tls_cert")]
    tls_mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    /// Listeners take TLS and plaintext; other brokers are dialled in plaintext
    Accept,
    /// Listeners take TLS and plaintext; other brokers are dialled with TLS
    Dial,
    /// TLS only
    Require,
}

/// A broker's TLS.
#[derive(Clone, Debug)]
pub struct Tls {
    /// For the internal listener, which takes no client's certificate.
    server: ServerTls,
    for_clients: ServerTls,
    external: Option<ServerTls>,
    pub stage: TlsStage,
    /// Present whenever there is an internal listener.
    client: Option<ClientTls>,
}

impl TlsFlags {
    /// Whether no listener will take plaintext.
    pub(super) fn refuse_plaintext(&self) -> bool {
        self.tls_cert.is_some() && self.stage() == TlsStage::Require
    }

    /// Reads the files. `internal` is the address that other brokers dial.
    pub(super) fn load(&self, internal: Option<&Address>) -> anyhow::Result<Option<Tls>> {
        let (Some(certificate), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            return Ok(None);
        };
        let host = internal.map(|address| address.host.clone());
        // Not the issuer: the authorities' file may be renewed a moment after the certificate.
        let check = move |chain: &Chain| {
            chain.check_expiry()?;
            host.as_deref().map_or(Ok(()), |host| chain.check_name(host))
        };
        let server = ServerTls::from_files(certificate, key, check.clone())
            .context("cannot use --tls-cert and --tls-key")?;
        let for_clients = match &self.tls_client_ca {
            Some(authorities) => ServerTls::asking_clients(certificate, key, authorities, check)
                .context("cannot use --tls-client-ca")?,
            None => server.clone(),
        };
        let client = match &self.tls_ca {
            Some(path) => {
                let client = ClientTls::from_ca_file(path).context("cannot use --tls-ca")?;
                server.chain().check_issuer(path).with_context(|| {
                    format!(
                        "--tls-ca {} doesn't vouch for --tls-cert {}",
                        path.display(),
                        certificate.display()
                    )
                })?;
                Some(client)
            }
            None if internal.is_some() => {
                bail!("--tls-cert with --internal-listen needs --tls-ca, to check other brokers by")
            }
            None => None,
        };
        // Not its expiry, which must not keep a broker from serving everyone else.
        let external = self.external_tls_cert.as_ref().zip(self.external_tls_key.as_ref());
        let external = external
            .map(|(certificate, key)| match &self.tls_client_ca {
                Some(cas) => ServerTls::asking_clients(certificate, key, cas, |_| Ok(())),
                None => ServerTls::from_files(certificate, key, |_| Ok(())),
            })
            .transpose()
            .context("cannot use --external-tls-cert and --external-tls-key")?;
        Ok(Some(Tls { server, for_clients, external, stage: self.stage(), client }))
    }

    fn stage(&self) -> TlsStage {
        match self.tls_mode {
            Some(Mode::Accept) => TlsStage::Accept,
            Some(Mode::Dial) => TlsStage::Dial,
            Some(Mode::Require) | None => TlsStage::Require,
        }
    }
}

impl Tls {
    pub fn server(&self, listener: Listener) -> &ServerTls {
        match (listener, &self.external) {
            (Listener::Internal, _) => &self.server,
            (Listener::External, Some(external)) => external,
            _ => &self.for_clients,
        }
    }

    /// When the first of the certificates expires, in Unix time.
    pub fn expiry_seconds(&self) -> u64 {
        let of = |listener| self.server(listener).chain().expiry_seconds();
        of(Listener::Client).min(of(Listener::External))
    }

    pub(super) fn between_brokers(&self) -> Option<PeerTls> {
        Some(PeerTls {
            server: self.server.clone(),
            client: self.client.clone()?,
            stage: self.stage,
        })
    }

    /// No error, since clients may be told not to check names, or come through a proxy.
    pub(super) fn name_warning(&self, flag: &str, address: &Address) -> Option<String> {
        let (server, certificate) = match &self.external {
            Some(external) if flag.starts_with("--external") => (external, "--external-tls-cert"),
            _ => (&self.server, "--tls-cert"),
        };
        let error = server.chain().check_name(&address.host).err()?;
        Some(format!("clients that check names will refuse {certificate} at {flag}: {error}"))
    }
}
