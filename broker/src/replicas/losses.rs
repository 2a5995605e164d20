//! Committed records that a replica here found to be lost. The log and a metric say so at once,
//! and `lost.records` as soon as the controller can be told.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use evenkeel_metadata::{BrokerId, PartitionId, Reply, Request};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Partition;
use crate::counts::COUNTS;
use evenkeel_quorum::Control;

const ASK_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Losses {
    /// The first lost offset of each partition of which the controller has yet to hear.
    untold: Mutex<BTreeMap<PartitionId, i64>>,
    added: Notify,
}

impl Losses {
    pub fn report(&self, partition: &Partition, offsets: Range<i64>, cause: &str) {
        let (count, first, last) = (offsets.end - offsets.start, offsets.start, offsets.end - 1);
        COUNTS.lost_records.inc_by(count as u64);
        tracing::error!(
            "lost {count} committed record(s) of {}-{}, at offsets {first} to {last}: {cause}",
            partition.topic,
            partition.id.index
        );
        self.add(partition.id, first);
    }

    fn add(&self, id: PartitionId, offset: i64) {
        self.untold
            .lock()
            .entry(id)
            .and_modify(|first| *first = offset.min(*first))
            .or_insert(offset);
        self.added.notify_one();
    }

    /// Tells the controller of each loss, until the future is dropped.
    pub async fn tell_forever(&self, control: &Control, broker: BrokerId) {
        control.watch().wait_for(|state| state.format_level() >= 2).await.ok();
        loop {
            self.added.notified().await;
            let broker_epoch = control.registered().await;
            let losses = Vec::from_iter(std::mem::take(&mut *self.untold.lock()));
            let request = Request::RecordsLost { broker, broker_epoch, losses: losses.clone() };
            if control.ask(request, ASK_TIMEOUT).await != Ok(Reply::Done) {
                losses.into_iter().for_each(|(id, offset)| self.add(id, offset));
                sleep(RETRY).await;
            }
        }
    }
}
