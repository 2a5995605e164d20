//! Leader election on a Lease, by the rules of Kubernetes' own controllers.
//!
//! Clocks are never compared between machines: a Lease has expired once this process has seen it
//! unchanged for its duration. The holder stops working well before that.

use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::{
    api::coordination::v1::{self, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const DURATION_SECONDS: i32 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

/// One candidate's handle on the Lease.
pub struct Lease {
    api: Api<v1::Lease>,
    name: String,
    identity: String,
    /// The last version read, and when it was first read.
    seen: Option<(LeaseSpec, Instant)>,
    /// When the last successful renewal was started.
    renewed: Instant,
}

impl Lease {
    /// A candidate for the Lease `name`, in the client's own namespace.
    pub fn new(client: Client, name: String, identity: String) -> Self {
        Self {
            api: Api::default_namespaced(client),
            name,
            identity,
            seen: None,
            renewed: Instant::now(),
        }
    }

    /// Returns once this process holds the Lease. Calls `answered` whenever the API server has.
    pub async fn acquire(&mut self, answered: impl Fn()) {
        loop {
            match self.try_take().await.inspect(|_| answered()) {
                Ok(true) => return tracing::info!(identity = self.identity, "holding the Lease"),
                Ok(false) => sleep(POLL_EVERY).await,
                Err(error) => {
                    tracing::warn!("can't take the Lease: {error:#}");
                    sleep(RENEW_EVERY).await;
                }
            }
        }
    }

    /// Keeps renewing the Lease, and returns as soon as another process might have it.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.renewed + RENEW_DEADLINE;
            let renewal = async {
                sleep(RENEW_EVERY).await;
                self.try_take().await
            };
            match timeout_at(deadline, renewal).await {
                Ok(Ok(true)) => {}
                Ok(Err(error)) => tracing::warn!("can't renew the Lease: {error:#}"),
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// Lets the next candidate start at once, if this one holds the Lease.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.take_if(|holder| *holder == self.identity).is_some() {
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        if !matches!(timeout(CALL_TIMEOUT, release).await, Ok(Ok(()))) {
            tracing::warn!("the Lease was not released; it expires in {DURATION_SECONDS} s");
        }
    }

    async fn try_take(&mut self) -> anyhow::Result<bool> {
        let started = Instant::now();
        match timeout(CALL_TIMEOUT, self.write_if_free())
            .await
            .context("the API server did not answer")?
        {
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_already_exists() => {
                Ok(false)
            }
            Ok(true) => {
                self.renewed = started;
                Ok(true)
            }
            other => Ok(other?),
        }
    }

    async fn write_if_free(&mut self) -> kube::Result<bool> {
        let existing = self.api.get_opt(&self.name).await?;
        let current = existing.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        self.seen.take_if(|(seen, _)| *seen != current);
        let (_, since) = self.seen.get_or_insert_with(|| (current.clone(), Instant::now()));
        let Some(spec) = take(&current, &self.identity, since.elapsed(), Timestamp::now()) else {
            return Ok(false);
        };
        let (spec, params) = (Some(spec), PostParams::default());
        match existing {
            Some(lease) => {
                self.api.replace(&self.name, &params, &v1::Lease { spec, ..lease }).await?
            }
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                self.api.create(&params, &v1::Lease { metadata, spec }).await?
            }
        };
        Ok(true)
    }
}

/// The Lease as `identity` would hold it, unless another holder's time is still running.
fn take(
    current: &LeaseSpec,
    identity: &str,
    unchanged_for: Duration,
    now: Timestamp,
) -> Option<LeaseSpec> {
    let holder = current.holder_identity.as_deref().unwrap_or_default();
    let duration = current.lease_duration_seconds.unwrap_or(DURATION_SECONDS).unsigned_abs();
    let renewing = holder == identity;
    let free = holder.is_empty() || unchanged_for > Duration::from_secs(duration.into());
    (renewing || free).then(|| LeaseSpec {
        holder_identity: Some(identity.to_owned()),
        lease_duration_seconds: Some(DURATION_SECONDS),
        acquire_time: if renewing { current.acquire_time.clone() } else { Some(MicroTime(now)) },
        renew_time: Some(MicroTime(now)),
        lease_transitions: Some(
            current.lease_transitions.map_or(0, |n| n.saturating_add((!renewing).into())),
        ),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lease_is_taken_only_after_it_stood_still_for_its_duration() {
        let after = |lease: &LeaseSpec, identity, seconds| {
            take(lease, identity, Duration::from_secs(seconds), Timestamp::UNIX_EPOCH)
        };
        let held = after(&LeaseSpec::default(), "a", 0).unwrap();
        assert_eq!(after(&held, "a", 0).unwrap().lease_transitions, Some(0));
        assert_eq!(after(&held, "b", 15), None);
        assert_eq!(after(&held, "b", 16).unwrap().lease_transitions, Some(1));
    }
}
