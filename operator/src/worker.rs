//! Runs the passes over one cluster, one after another.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::anyhow;
use evenkeel_crds::{KafkaCluster, PartitionPlan};
use futures::FutureExt;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    cache::{Key, Managed},
    cluster::Reconciler,
    context::Context,
    metrics::Report,
    plan,
};

/// Every call has its own deadline but those to the API server, which this covers.
const PASS_TIMEOUT: Duration = Duration::from_secs(120);
/// Lets a burst of changes, such as one `kubectl apply`, share a pass.
const SETTLE: Duration = Duration::from_millis(10);
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Waves, elections and throttles wait for the next pass, whichever call it is that keeps failing.
const LAST_RETRY_WHILE_MOVING: Duration = Duration::from_secs(1);

/// How the watches reach a worker. Wakeups during a pass fold into one more pass.
#[derive(Default)]
pub struct Wakeup {
    notify: Notify,
    objects_changed: AtomicBool,
}

impl Wakeup {
    /// The cluster or one of its plans changed.
    pub fn edited(&self) {
        self.notify.notify_one();
    }

    /// One of the cluster's pods, claims or Services changed.
    pub fn objects_changed(&self) {
        self.objects_changed.store(true, Ordering::Release);
        self.notify.notify_one();
    }

    /// Whether one of them has changed since this was last asked.
    pub fn take_objects_changed(&self) -> bool {
        self.objects_changed.swap(false, Ordering::Acquire)
    }
}

/// Whether the cluster exists, or a plan names it.
pub fn has_work(context: &Context, key: &Key) -> bool {
    context.clusters.get(key).is_some() || !plans_of(context, key).is_empty()
}

/// A cluster as last seen, and what is remembered of it.
type Tracked = Option<(Arc<KafkaCluster>, Reconciler)>;

/// An attached cluster's brokers outlive its deletion, so its moves are then taken back from memory.
/// A finalizer would hang whenever the operator, or its rights, went first.
fn with_moves_left(tracked: &mut Tracked) -> Option<&mut Arc<KafkaCluster>> {
    let (cluster, reconciler) = tracked.as_mut()?;
    (cluster.spec.attach.is_some() && reconciler.is_moving()).then_some(cluster)
}

/// Runs until there is no work, and returns its key.
pub async fn run(context: Arc<Context>, key: Key, wakeup: Arc<Wakeup>) -> Key {
    let mut reconciler: Tracked = None;
    if context.clusters.get(&key).is_none() {
        let deleted = plan::deleted_cluster(&context.client, &key).await;
        reconciler = deleted.map(|cluster| (Arc::new(cluster), Reconciler::winding_down()));
    }
    let mut failures = 0;
    while has_work(&context, &key) || with_moves_left(&mut reconciler).is_some() {
        let started = Instant::now();
        let running =
            AssertUnwindSafe(pass(&context, &key, &mut reconciler, &wakeup)).catch_unwind();
        // A bug that one cluster runs into must not stop the others, nor leave it half a memory.
        let result = match timeout(PASS_TIMEOUT, running).await {
            Ok(Ok(result)) => result,
            cut_short => {
                reconciler = None;
                Err(if cut_short.is_ok() {
                    anyhow!("it panicked")
                } else {
                    anyhow!("it took over {PASS_TIMEOUT:?}")
                })
            }
        };
        let took = started.elapsed();
        context.metrics.record_pass(&key, took, result.is_err(), report(&context, &key));
        failures = if result.is_ok() { 0 } else { failures + 1 };
        let is_moving = reconciler.as_ref().is_some_and(|(_, reconciler)| reconciler.is_moving());
        let pause = result.unwrap_or_else(|error| {
            let pause =
                if is_moving { retry_while_moving(failures, took) } else { retry_after(failures) };
            tracing::warn!(cluster = %key, retry_in = ?pause, "a pass failed: {}", describe_failure(&error));
            pause
        });
        if timeout(pause, wakeup.notify.notified()).await.is_ok() {
            sleep(SETTLE).await;
        }
    }
    context.metrics.forget(&key);
    key
}

/// Returns how long to wait for the next pass if nothing changes.
async fn pass(
    context: &Context,
    key: &Key,
    tracked: &mut Tracked,
    wakeup: &Wakeup,
) -> anyhow::Result<Duration> {
    let cluster = context.clusters.get(key).or_else(|| {
        let gone = with_moves_left(tracked)?;
        Arc::make_mut(gone).metadata.deletion_timestamp.get_or_insert(Time(Timestamp::now()));
        Some(gone.clone())
    });
    let plans = plans_of(context, key);
    tracked.take_if(|(last, _)| last.uid() != cluster.as_ref().and_then(|cluster| cluster.uid()));
    let Some(cluster) = cluster else {
        return plan::without_cluster(context, &plans).await;
    };
    let (last, reconciler) =
        tracked.get_or_insert_with(|| (cluster.clone(), Reconciler::default()));
    *last = cluster.clone();
    reconciler.pass(context, &cluster, plans, wakeup).await
}

fn plans_of(context: &Context, key: &Key) -> Vec<Arc<PartitionPlan>> {
    context.plans.select(|plan| plan.spec.cluster == key.name && plan.cluster() == *key)
}

fn report(context: &Context, key: &Key) -> Report {
    let plans = plans_of(context, key);
    Report {
        cluster: context.clusters.get(key).and_then(|cluster| cluster.status.clone()),
        plans: plans
            .iter()
            .filter_map(|plan| Some((plan.name_any(), plan.status.clone()?)))
            .collect(),
    }
}

/// What was being done and what went wrong, without the dump that `kube` adds to an API error.
pub fn describe_failure(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => format!("{error}: {}", status.message),
        _ => format!("{error:#}"),
    }
}

fn retry_after(failures: u32) -> Duration {
    FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(LAST_RETRY)
}

/// A slow pass still gets a pause as long as itself, to spare a large cluster.
fn retry_while_moving(failures: u32, took: Duration) -> Duration {
    retry_after(failures).min(took.max(LAST_RETRY_WHILE_MOVING))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_stay_frequent_while_something_moves() {
        let pause = |failures, took| retry_while_moving(failures, Duration::from_millis(took));
        assert_eq!(
            [pause(1, 10), pause(99, 10), pause(99, 4_000)].map(|pause| pause.as_millis()),
            [200, 1_000, 4_000]
        );
    }

    #[test]
    fn retries_back_off_up_to_a_limit() {
        assert_eq!(
            [1, 2, 3, 9, u32::MAX].map(|n| retry_after(n).as_millis()),
            [200, 400, 800, 30_000, 30_000]
        );
    }
}
