//! Whether clients log in.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use clap::builder::NonEmptyStringValueParser;
use evenkeel_oauth::jwt::Expected;
use evenkeel_oauth::{Http, Issuer};
use evenkeel_protocol::Secret;
use evenkeel_protocol::tls::ClientTls;

use super::read_secret;

const LOGINS: &str = "Logins";
const PASSWORD_FLAG: &str = "--admin-password-file";

/// The flags for logins, as typed.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct LoginFlags {
    /// Clients log in; `admin`, with the password in this file, may do all, and others what ACLs
    /// grant
    #[arg(long, value_name = "FILE", help_heading = LOGINS)]
    pub admin_password_file: Option<PathBuf>,

    /// What becomes of a client that does not log in [default: require]
    #[arg(long, value_name = "MODE", requires = "admin_password_file", help_heading = LOGINS)]
    pub login_mode: Option<LoginMode>,

    /// A token from this OpenID Connect issuer is a login too, by OAUTHBEARER
    #[arg(long, value_name = "URL", help_heading = LOGINS)]
    #[arg(requires_all = ["admin_password_file", "oidc_audience"])]
    oidc_issuer: Option<String>,

    /// What such a token must have in `aud`
    #[arg(long, value_name = "NAME", requires = "oidc_issuer", help_heading = LOGINS)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oidc_audience: Option<String>,

    /// The claim that names its user [default: sub]
    #[arg(long, value_name = "CLAIM", requires = "oidc_issuer", help_heading = LOGINS)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    oidc_user_claim: Option<String>,

    /// The authorities of the issuer's own certificate, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "oidc_issuer", help_heading = LOGINS)]
    oidc_ca: Option<PathBuf>,
}

/// What becomes of a client that does not log in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LoginMode {
    /// It may do everything: for the time in which applications switch over
    Optional,
    /// Its connection is closed
    Require,
}

/// How clients log in.
#[derive(Clone, Debug)]
pub struct Logins {
    pub mode: LoginMode,
    /// As it was at the start.
    pub admin_password: Secret,
    pub issuer: Option<Arc<Issuer>>,
    password_file: PathBuf,
}

impl LoginFlags {
    pub(super) fn load(self) -> anyhow::Result<Option<Logins>> {
        let issuer = self.issuer()?.map(Arc::new);
        let Some(password_file) = self.admin_password_file else { return Ok(None) };
        Ok(Some(Logins {
            mode: self.login_mode.unwrap_or(LoginMode::Require),
            admin_password: read_secret(PASSWORD_FLAG, &password_file)?,
            issuer,
            password_file,
        }))
    }

    fn issuer(&self) -> anyhow::Result<Option<Issuer>> {
        let Some((issuer, audience)) = self.oidc_issuer.clone().zip(self.oidc_audience.clone())
        else {
            return Ok(None);
        };
        let trust = self.oidc_ca.as_deref().map(ClientTls::from_ca_file).transpose();
        let http = Http { trust: trust.context("cannot use --oidc-ca")? };
        let user_claim = self.oidc_user_claim.clone().unwrap_or_else(|| "sub".into());
        let issuer =
            Issuer::new(Expected { issuer: issuer.trim().into(), audience, user_claim }, http);
        issuer.map(Some).map_err(|why| anyhow!("cannot use --oidc-issuer: {why}"))
    }

    /// Whether only clients that log in will be served.
    pub(super) fn are_required(&self) -> bool {
        self.admin_password_file.is_some() && self.login_mode != Some(LoginMode::Optional)
    }
}

impl Logins {
    /// The admin's password as its file has it now.
    pub fn read_password(&self) -> anyhow::Result<Secret> {
        read_secret(PASSWORD_FLAG, &self.password_file)
    }
}
