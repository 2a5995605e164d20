//! Where a login finds its credential: two users come from files, and the rest from the metadata.

use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use evenkeel_metadata::access::{self, Access, Mechanism};
use evenkeel_protocol::Secret;
use evenkeel_protocol::scram::{Algorithm, Credential};

use crate::settings::Listener;
use crate::settings::Settings;

/// The user that the operator logs in as, with the cluster secret as its password.
const CLUSTER_USER: &str = "evenkeel-cluster";
const ADMIN: &str = "admin";

/// Whether this user may do everything, and has its password in a file.
pub fn is_built_in(user: &str) -> bool {
    user == CLUSTER_USER || user == ADMIN
}

/// Checks the name in a token or a certificate, which someone outside the cluster chose.
pub(super) fn check_outsider(user: &str) -> Result<(), &'static str> {
    if is_built_in(user) {
        return Err("admin and evenkeel-cluster log in only with their passwords");
    }
    let is_name = (1..=255).contains(&user.len()) && !user.contains(char::is_control);
    is_name.then_some(()).ok_or("a user's name is one line of 1 to 255 bytes")
}

/// The hash function of a stored credential.
pub fn algorithm_of(mechanism: Mechanism) -> Algorithm {
    match mechanism {
        Mechanism::Sha256 => Algorithm::Sha256,
        Mechanism::Sha512 => Algorithm::Sha512,
    }
}

pub(super) struct Accounts {
    cluster: Option<Account>,
    admin: ArcSwapOption<Account>,
}

struct Account {
    password: Secret,
    /// Salting takes milliseconds, so it waits for the first login.
    sha256: OnceLock<Credential>,
    sha512: OnceLock<Credential>,
}

impl Accounts {
    pub fn new(settings: &Settings) -> Self {
        let admin = settings.logins.as_ref().map(|it| Account::new(it.admin_password.clone()));
        Self {
            cluster: settings.cluster_secret.clone().map(Account::new),
            admin: ArcSwapOption::from_pointee(admin),
        }
    }

    /// Returns whether it differs from the one before.
    pub fn set_admin_password(&self, password: Secret) -> bool {
        let is_new = self.admin.load().as_ref().is_none_or(|admin| admin.password != password);
        if is_new {
            self.admin.store(Some(Arc::new(Account::new(password))));
        }
        is_new
    }

    /// The internal listener knows the cluster's user alone, and no other listener knows it.
    pub fn find(
        &self,
        listener: Listener,
        access: &Access,
        user: &str,
        algorithm: Algorithm,
    ) -> Option<Credential> {
        match (listener == Listener::Internal, user) {
            (true, CLUSTER_USER) => Some(self.cluster.as_ref()?.credential(algorithm)),
            (true, _) | (false, CLUSTER_USER) => None,
            (false, ADMIN) => Some(self.admin.load_full()?.credential(algorithm)),
            (false, _) => {
                let mechanism =
                    Mechanism::ALL.into_iter().find(|it| algorithm_of(*it) == algorithm);
                access.credential(user, mechanism?).map(for_scram)
            }
        }
    }
}

impl Account {
    fn new(password: Secret) -> Self {
        Self { password, sha256: OnceLock::new(), sha512: OnceLock::new() }
    }

    fn credential(&self, algorithm: Algorithm) -> Credential {
        let salted = match algorithm {
            Algorithm::Sha256 => &self.sha256,
            Algorithm::Sha512 => &self.sha512,
        };
        salted.get_or_init(|| Credential::new(algorithm, self.password.expose())).clone()
    }
}

/// What an unknown user is challenged with. Each tool makes salts in its own way, so it is modelled
/// on a real one. With no users there is none to hide.
pub(super) fn decoy(access: &Access, user: &str, algorithm: Algorithm) -> Option<Credential> {
    let (_, _, model) = access.credentials().next()?;
    Some(for_scram(model).look_alike(algorithm, &access.decoy_key()?.0, user))
}

fn for_scram(stored: &access::Credential) -> Credential {
    let access::Credential { salt, iterations, stored_key, server_key } = stored.clone();
    Credential { salt, iterations, stored_key, server_key }
}
