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
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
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
    conditions::describe_failure,
    context::Context,
    metrics::Statuses,
    plan,
};

/// Bounds the calls to the API server, which alone have no deadline of their own.
const PASS_TIMEOUT: Duration = Duration::from_secs(120);
/// Lets a burst of changes, such as one `kubectl apply`, share a pass.
const SETTLE: Duration = Duration::from_millis(10);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(LAST_RETRY)
    .without_max_times();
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
}

/// Whether the cluster exists, or a plan names it.
pub fn has_work(context: &Context, key: &Key) -> bool {
    context.caches.clusters.get(key).is_some() || !plans_of(context, key).is_empty()
}

/// A cluster as last seen, and what is remembered of it.
type Tracked = Option<(Arc<KafkaCluster>, Reconciler)>;

/// An attached cluster's brokers outlive its deletion, so its moves are then taken back from memory.
/// A finalizer would hang whenever the operator, or its rights, went first.
fn with_moves_left(tracked: &mut Tracked) -> Option<&mut Arc<KafkaCluster>> {
    let (cluster, reconciler) = tracked.as_mut()?;
    (cluster.spec.attach.is_some() && reconciler.plans.is_moving()).then_some(cluster)
}

/// Runs until there is no work, and returns its key.
pub async fn run(context: Arc<Context>, key: Key, wakeup: Arc<Wakeup>) -> Key {
    let mut reconciler: Tracked = None;
    if context.caches.clusters.get(&key).is_none() {
        let deleted = plan::deleted_cluster(&context.client, &key).await;
        reconciler = deleted.map(|cluster| (Arc::new(cluster), Reconciler::winding_down()));
    }
    let mut backoff = BACKOFF.build();
    while has_work(&context, &key) || with_moves_left(&mut reconciler).is_some() {
        let started = Instant::now();
        let running =
            AssertUnwindSafe(pass(&context, &key, &mut reconciler, &wakeup)).catch_unwind();
        // A bug that one cluster runs into must not stop the others, nor leave its state half updated.
        let result = match timeout(PASS_TIMEOUT, running).await {
            Ok(Ok(result)) => result,
            cut_short => {
                reconciler = None;
                let why =
                    cut_short.map_or(format!("took over {PASS_TIMEOUT:?}"), |_| "panicked".into());
                Err(anyhow!("it {why}"))
            }
        };
        let took = started.elapsed();
        context.metrics.record_pass(&key, took, result.is_err(), statuses(&context, &key));
        if result.is_ok() {
            backoff = BACKOFF.build();
        }
        let is_moving =
            reconciler.as_ref().is_some_and(|(_, reconciler)| reconciler.plans.is_moving());
        let pause = result.unwrap_or_else(|error| {
            let pause = retry_after(&mut backoff, is_moving, took);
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
    let cluster = context.caches.clusters.get(key).or_else(|| {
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
    reconciler.pass(context, &cluster, plans, &wakeup.objects_changed).await
}

fn plans_of(context: &Context, key: &Key) -> Vec<Arc<PartitionPlan>> {
    context.caches.plans.select(|plan| plan.spec.cluster == key.name && plan.cluster() == *key)
}

fn statuses(context: &Context, key: &Key) -> Statuses {
    let status = |plan: &Arc<PartitionPlan>| Some((plan.name_any(), plan.status.clone()?));
    Statuses {
        cluster: context.caches.clusters.get(key).and_then(|cluster| cluster.status.clone()),
        plans: plans_of(context, key).iter().filter_map(status).collect(),
    }
}

/// During a move, a slow pass still gets a pause as long as itself, to spare a large cluster.
fn retry_after(backoff: &mut ExponentialBackoff, is_moving: bool, took: Duration) -> Duration {
    let pause = backoff.next().unwrap_or(LAST_RETRY);
    if is_moving { pause.min(took.max(LAST_RETRY_WHILE_MOVING)) } else { pause }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses after the first, second, third and hundredth failure, in milliseconds.
    fn pauses(is_moving: bool, took: Duration) -> [u128; 4] {
        let mut backoff = BACKOFF.build();
        let all = [(); 100].map(|()| retry_after(&mut backoff, is_moving, took).as_millis());
        [all[0], all[1], all[2], all[99]]
    }

    #[test]
    fn retries_stay_frequent_while_something_moves() {
        assert_eq!(pauses(true, Duration::from_millis(10)), [200, 400, 800, 1_000]);
        assert_eq!(pauses(true, Duration::from_secs(4)), [200, 400, 800, 4_000]);
    }

    #[test]
    fn retries_back_off_up_to_a_limit() {
        assert_eq!(pauses(false, Duration::ZERO), [200, 400, 800, 30_000]);
    }
}
