//! Who is on a connection, what they may do, and how fast.

mod accounts;
mod login;
mod permit;
mod rights;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use evenkeel_oauth::Issuer;
use evenkeel_quorum::Control;
use tokio::sync::{Semaphore, watch};
use tokio::time::{MissedTickBehavior, interval};

use self::accounts::Accounts;
pub use self::accounts::{algorithm_of, is_built_in};
pub use self::permit::Permit;
pub use self::rights::Rights;
use self::throttle::Buckets;
pub use self::throttle::Meter;
use crate::settings::Settings;

const PASSWORD_POLL: Duration = Duration::from_secs(1);
const ISSUER_KEYS_FILE: &str = "oidc-keys.json";

/// What all connections of a broker share.
pub struct AccessControl {
    settings: Arc<Settings>,
    control: Control,
    accounts: Accounts,
    buckets: Buckets,
    /// Notified when users, ACLs, quotas or the admin's password have changed.
    news: watch::Sender<()>,
    /// PLAIN passwords are salted one at a time, so that strangers can't take every core.
    salting: Semaphore,
}

impl AccessControl {
    pub fn new(settings: Arc<Settings>, control: Control) -> Arc<Self> {
        Arc::new(Self {
            accounts: Accounts::new(&settings),
            settings,
            control,
            buckets: Buckets::default(),
            news: watch::Sender::new(()),
            salting: Semaphore::new(1),
        })
    }

    fn issuer(&self) -> Option<&Issuer> {
        self.settings.logins.as_ref()?.issuer.as_deref()
    }

    /// Wakes connections that are idle or waiting when their access may have changed.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(follow_metadata(&self), follow_password_file(&self), follow_issuer(&self));
    }
}

async fn follow_issuer(gate: &AccessControl) {
    if let Some(issuer) = gate.issuer() {
        issuer.run(gate.settings.data_dir.join(ISSUER_KEYS_FILE)).await;
    }
}

async fn follow_metadata(gate: &AccessControl) {
    let mut states = gate.control.watch();
    let mut known = Arc::default();
    loop {
        let access = states.borrow_and_update().access().clone();
        if !Arc::ptr_eq(&access, &known) {
            known = access;
            gate.news.send_replace(());
        }
        if states.changed().await.is_err() {
            return;
        }
    }
}

async fn follow_password_file(gate: &AccessControl) {
    let Some(logins) = &gate.settings.logins else { return };
    let mut ticks = interval(PASSWORD_POLL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut was_readable = true;
    loop {
        ticks.tick().await;
        let settings = logins.clone();
        let Ok(read) = evenkeel_host::spawn_blocking(move || settings.read_password()).await else {
            return;
        };
        let is_readable = read.is_ok();
        match read.map(|password| gate.accounts.set_admin_password(password)) {
            Ok(true) => {
                tracing::info!("the admin's password has changed");
                gate.news.send_replace(());
            }
            Err(error) if was_readable => tracing::warn!("the old password stays: {error:#}"),
            _ => {}
        }
        was_readable = is_readable;
    }
}
