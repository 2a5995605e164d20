//! Whether clients log in.

use std::path::PathBuf;

use evenkeel_protocol::Secret;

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
    password_file: PathBuf,
}

impl LoginFlags {
    pub(super) fn load(self) -> anyhow::Result<Option<Logins>> {
        let Some(password_file) = self.admin_password_file else { return Ok(None) };
        Ok(Some(Logins {
            mode: self.login_mode.unwrap_or(LoginMode::Require),
            admin_password: read_secret(PASSWORD_FLAG, &password_file)?,
            password_file,
        }))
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
