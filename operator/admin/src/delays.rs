//! Measures how long a write waits on each broker, without writing.
//!
//! A leader is asked where its logs end, and then for its high watermarks until they are there. That
//! takes as long as its in-sync followers lag, and as it takes itself to answer.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use evenkeel_planner::{BrokerId, Observed, Partition};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Admin, Error,
    offsets::{Asker, LATEST, by_leader},
};

/// Of each leader's, the busiest.
const PARTITIONS: usize = 32;
/// The second shortest of these counts, so that a queue shows only if it stands.
const ROUNDS: usize = 6;
const BETWEEN_ROUNDS: Duration = Duration::from_millis(15);
const LONGEST: Duration = Duration::from_secs(1);

impl Admin {
    /// A leader's delay counts for its in-sync followers too, since any of them may be the cause.
    pub(crate) async fn delays(&self, observed: &Observed) -> BTreeMap<BrokerId, Duration> {
        let mut led = by_leader(&observed.snapshot);
        let probe = |&id: &BrokerId| {
            let mut partitions = led.remove(&id).unwrap_or_default();
            // Below its minimum ISR, a partition's high watermark stands still.
            partitions.retain(|partition| partition.isr().count() >= partition.required_isr());
            partitions.sort_by_key(|partition| Reverse(partition.bytes_in_per_second));
            partitions.truncate(PARTITIONS);
            partitions.sort_by_key(|partition| &partition.topic);
            async move { (id, self.delay(id, &partitions).await, partitions) }
        };
        let probes: Vec<_> = observed.rates.keys().map(probe).collect();
        let found = join_all(probes).await;
        let mut delays =
            BTreeMap::from_iter(found.iter().filter_map(|(id, it, _)| Some((*id, (*it)?))));
        for (delay, partitions) in found.iter().filter_map(|(_, it, led)| Some(((*it)?, led))) {
            for id in partitions.iter().flat_map(|partition| partition.isr()) {
                delays.entry(id).and_modify(|own| *own = delay.max(*own));
            }
        }
        delays
    }

    async fn delay(&self, leader: BrokerId, partitions: &[&Partition]) -> Option<Duration> {
        let mut times = Vec::new();
        let rounds = async {
            for _ in 0..ROUNDS {
                times.push(self.time_to_commit(leader, partitions).await?);
                sleep(BETWEEN_ROUNDS).await;
            }
            Ok::<_, Error>(())
        };
        timeout(LONGEST, rounds).await.unwrap_or(Ok(())).ok()?;
        times.sort_unstable();
        Some(times.get(1).copied().unwrap_or(LONGEST))
    }

    async fn time_to_commit(
        &self,
        leader: BrokerId,
        partitions: &[&Partition],
    ) -> Result<Duration, Error> {
        let began = Instant::now();
        let ends = self.offsets_at(Asker::Debugger, LATEST, leader, partitions).await?;
        loop {
            let committed = self.offsets_at(Asker::Consumer, LATEST, leader, partitions).await?;
            if ends.iter().all(|(key, end)| committed.get(key).is_none_or(|it| it >= end)) {
                return Ok(began.elapsed());
            }
            sleep(began.elapsed() / 8).await;
        }
    }
}
