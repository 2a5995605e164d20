//! Polls each leader when it has asked to be, and takes what it wants to the controller.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use evenkeel_metadata::{AlterPartition, PartitionId, Request};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::Replicas;
use crate::clock;
use evenkeel_quorum::Control;

/// A leader repeats a change that hasn't landed, so nothing is gained by waiting longer.
const ASK_TIMEOUT: Duration = Duration::from_secs(1);

/// The times at which partitions want to be polled. An idle one has none.
#[derive(Default)]
pub(super) struct Polls {
    booked: Mutex<BTreeSet<(u64, PartitionId)>>,
    notify: Notify,
}

impl Polls {
    /// Books a poll, in place of the partition's `earlier` booking.
    pub fn book(&self, id: PartitionId, earlier: Option<u64>, at_ms: u64) {
        let mut booked = self.booked.lock();
        if let Some(earlier) = earlier {
            booked.remove(&(earlier, id));
        }
        if booked.first().is_none_or(|&(soonest, _)| at_ms < soonest) {
            self.notify.notify_one();
        }
        booked.insert((at_ms, id));
    }

    async fn next_due(&self) -> Vec<PartitionId> {
        loop {
            let now_ms = clock::now().monotonic_ms;
            let (due, soonest) = {
                let mut booked = self.booked.lock();
                let mut due = Vec::new();
                while booked.first().is_some_and(|&(at_ms, _)| at_ms <= now_ms) {
                    due.extend(booked.pop_first().map(|(_, id)| id));
                }
                (due, booked.first().map(|&(at_ms, _)| at_ms))
            };
            match soonest {
                _ if !due.is_empty() => return due,
                Some(at_ms) => {
                    drop(timeout_at(clock::instant_at(at_ms), self.notify.notified()).await)
                }
                None => self.notify.notified().await,
            }
        }
    }
}

pub(super) async fn poll_forever(replicas: Arc<Replicas>, control: Control) {
    loop {
        let due = replicas.shared.polls.next_due().await;
        let poll = |id| {
            let partition = replicas.get(id)?;
            partition.poll_came_due();
            // Read under the lock, the metadata is as new as whatever asked for this poll.
            partition.with(|replica| replica.poll(id, &replicas.state(), clock::now())).ok()?
        };
        let changes: Vec<_> = due.into_iter().filter_map(poll).collect();
        if !changes.is_empty() {
            tokio::spawn(ask(replicas.clone(), control.clone(), changes));
        }
    }
}

/// The answer is not needed: the outcome arrives as metadata.
async fn ask(replicas: Arc<Replicas>, control: Control, changes: Vec<AlterPartition>) {
    let Some(broker_epoch) = control.broker_epoch() else { return };
    let request = Request::AlterPartitions { broker: replicas.me, broker_epoch, changes };
    if let Err(error) = control.ask(request, ASK_TIMEOUT).await {
        tracing::debug!(%error, "a change of partitions got no answer");
    }
}
