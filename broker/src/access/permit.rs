//! One connection's login and rights, kept in step with the cluster's users, ACLs and quotas.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::ClusterState;
use evenkeel_metadata::access::{Access, Traffic};
use evenkeel_protocol::{RequestHeader, Stream};
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::messages::ApiKey;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::AccessControl;
use super::login::Login;
use super::{Meter, Rights, is_built_in};
use crate::settings::Listener;

/// How long a stranger may stay, unless `connections.max.idle.ms` is less.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection has to log in again, after its token's expiry and its last answer.
const EXPIRY_GRACE: Duration = Duration::from_secs(5);
/// Whose quota applies to a client that has not logged in, as in Kafka.
const ANONYMOUS: &str = "ANONYMOUS";

/// Lets a connection in, and takes that back.
pub struct Permit {
    pub login: Login,
    gate: Arc<AccessControl>,
    listener: Listener,
    peer_address: SocketAddr,
    log_in_by: Instant,
    served_at: Instant,
    states: watch::Receiver<Arc<ClusterState>>,
    news: watch::Receiver<()>,
    access: Arc<Access>,
    /// Whom `rights` and `meters` are for: the user, and the client id if that matters.
    assessed: Option<(Option<String>, String)>,
    rights: Rights,
    /// By [`Traffic`].
    meters: [Option<Arc<Meter>>; 2],
}

impl Permit {
    pub fn new(
        gate: Arc<AccessControl>,
        listener: Listener,
        peer: SocketAddr,
        stream: &Stream,
        max_idle: Duration,
    ) -> Self {
        let mut states = gate.control.watch();
        let access = states.borrow_and_update().access().clone();
        Self {
            login: Login::new(gate.clone(), listener, stream, peer),
            log_in_by: Instant::now() + max_idle.min(LOGIN_TIMEOUT),
            served_at: Instant::now(),
            news: gate.news.subscribe(),
            peer_address: peer,
            assessed: None,
            rights: Rights::default(),
            meters: [None, None],
            gate,
            listener,
            states,
            access,
        }
    }

    /// Fails once the connection must end. While nothing changes, it costs a few loads.
    pub fn check(&mut self) -> io::Result<()> {
        let denied = |why: String| Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        if self.deadline().is_some_and(|at| Instant::now() >= at) {
            // A client that is idle has done nothing wrong by not logging in again.
            return Err(io::Error::new(io::ErrorKind::TimedOut, "no login came in time"));
        }
        // A credential may have gone between the two steps of a login.
        let user = self.login.user();
        let is_new =
            user.is_some() && self.assessed.as_ref().is_none_or(|(was, _)| was.as_deref() != user);
        let changes = [self.states.has_changed(), self.news.has_changed()];
        if !is_new && !changes.iter().any(|changed| matches!(changed, Ok(true))) {
            return Ok(());
        }
        self.news.mark_unchanged();
        let access = self.states.borrow_and_update().access().clone();
        if self.login.is_revoked(&access) {
            let user = self.login.user().unwrap_or_default();
            return denied(format!("user {user:?} was removed, or has a new password"));
        }
        if is_new || !Arc::ptr_eq(&access, &self.access) {
            self.access = access;
            if is_new || self.assessed.is_some() {
                let client_id = self.assessed.take().map(|(_, id)| id).unwrap_or_default();
                self.assess(&client_id);
            }
        }
        Ok(())
    }

    /// A new login waits behind a request that came in time, as a JoinGroup may for minutes.
    pub fn note_serving(&mut self) {
        if self.login.expires_at().is_some() {
            self.served_at = Instant::now();
        }
    }

    /// When the connection ends, unless a login comes first.
    fn deadline(&self) -> Option<Instant> {
        match self.login.is_complete() {
            true => self.login.expires_at().map(|at| at.max(self.served_at) + EXPIRY_GRACE),
            false => Some(self.log_in_by),
        }
    }

    /// Whether [`Self::alarm`] could have anything to say.
    pub fn needs_alarm(&self) -> bool {
        !self.login.is_complete()
            || self.login.user().is_some()
            || self.meters.iter().any(Option::is_some)
    }

    /// Ends when [`Self::check`] is due although the connection is idle.
    pub fn alarm(&self) -> BoxFuture<'static, ()> {
        let mut news = self.news.clone();
        let deadline = self.deadline();
        let waiting = async move {
            match deadline {
                Some(deadline) => drop(timeout_at(deadline, news.changed()).await),
                None => drop(news.changed().await),
            }
        };
        waiting.boxed()
    }

    /// What the sender of this request may do, and the quota that it counts against.
    pub fn terms(&mut self, header: &RequestHeader) -> (Rights, Option<Arc<Meter>>) {
        let traffic = match header.api_key {
            ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate => {
                return (self.rights.clone(), None);
            }
            ApiKey::Produce => Some(Traffic::Produce),
            ApiKey::Fetch => Some(Traffic::Fetch),
            _ => None,
        };
        let client_id = header.client_id.as_str();
        if self.assessed.is_none() && self.login.is_skipped() {
            let peer = self.peer_address;
            tracing::info!(%peer, client_id = ?format!("{client_id:.255}"), "a client has not logged in");
        }
        let is_current = |(_, known): &(_, String)| !self.access.has_quotas() || known == client_id;
        if !self.assessed.as_ref().is_some_and(is_current) {
            self.assess(client_id);
        }
        (self.rights.clone(), traffic.and_then(|it| self.meters[it as usize].clone()))
    }

    /// Until when its next request must wait, if it has overdrawn a quota.
    pub fn muted_until(&self) -> Option<Instant> {
        let end = self.meters.iter().flatten().filter_map(|meter| meter.muted_until()).max()?;
        (end > Instant::now()).then_some(end)
    }

    fn assess(&mut self, client_id: &str) {
        let user = self.login.user();
        self.rights = match user.filter(|user| !is_built_in(user)) {
            Some(user) => Rights::granted(self.access.clone(), user, self.peer_address.ip()),
            None => Rights::default(),
        };
        // The operator's listener has no quotas, so that a crowded broker can still be operated.
        let is_metered = self.access.has_quotas() && self.listener != Listener::Internal;
        for traffic in Traffic::ALL {
            let quota = || self.access.quota_for(user.unwrap_or(ANONYMOUS), client_id, traffic);
            let (quota, meter) =
                (is_metered.then(quota).flatten(), &mut self.meters[traffic as usize]);
            *meter = quota.map(|quota| self.gate.buckets.meter(quota, meter.take()));
        }
        // A longer one would stay as long as the connection, and is assessed for each request.
        self.assessed = Some((user.map(str::to_owned), format!("{client_id:.255}")));
    }
}
