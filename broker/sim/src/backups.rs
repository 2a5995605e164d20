//! Checks the object store: that nothing leaks, and that a cluster comes back from what it holds.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_host::unix_ms;
use evenkeel_sim_disk::MemoryDisk;
use evenkeel_tier::{Copier, Location, Manifest, Store};

use crate::client::{Client, Fetched, TopicPartition, rest};
use crate::network::CLIENTS;
use crate::store::Bucket;
use crate::trace;
use crate::workloads::groups::{CONSUMED, committed_offset};
use crate::world::World;

/// The cluster into which the checker copies a backup, to see which objects that needs.
const SCRATCH: &str = "scratch";

fn store(bucket: &Bucket, cluster_id: &str) -> Store {
    Store::new(Location::of(bucket.seen_by(CLIENTS)), cluster_id)
}

/// The names of a cluster's segments and copies, without its id.
fn segments(bucket: &Bucket, cluster_id: &str) -> BTreeSet<String> {
    let own =
        bucket.keys().into_iter().filter_map(|it| Some(it.strip_prefix(cluster_id)?.to_owned()));
    own.filter(|key| key.starts_with("/segments/") || key.starts_with("/copies/")).collect()
}

impl World {
    pub fn cluster_id(&mut self) -> String {
        self.ask("the cluster's id is read", async |client| client.cluster_id().await)
    }

    /// Runs until the newest manifest has all that is committed now, or was when it last changed.
    pub fn wait_for_backup(&mut self) {
        self.ask("a backup is complete", async |client| {
            let since_ms = unix_ms() + client.history.borrow().most_skew_ms;
            while client.backup_ms().await <= Some(since_ms) {
                rest(100..200).await;
            }
        });
    }

    /// Accepts any loss, and runs until the store has one manifest and only the objects that it needs.
    pub fn check_for_leaks(&mut self) {
        let (bucket, id) = (self.bucket.clone(), self.cluster_id());
        self.wait_for_backup();
        self.ask("no object is left over", async move |client| {
            loop {
                if let Ok(lost) = client.admin().lost_records().await.as_deref()
                    && !lost.is_empty()
                {
                    client.admin().clear_lost_records(lost).await.ok();
                }
                let copy = bucket.copy();
                let copied =
                    Copier::new(store(&copy, SCRATCH), <_>::default()).copy(&id, "0", false).await;
                copied.expect("the newest backup has all its objects");
                let (present, needed) = (segments(&copy, &id), segments(&copy, SCRATCH));
                let manifests = copy
                    .keys()
                    .iter()
                    .filter(|it| it.starts_with(&format!("{id}/manifests/")))
                    .count();
                if present == needed && manifests == 1 {
                    return;
                }
                tracing::debug!(manifests, "left over: {:?}", present.difference(&needed));
                rest(1000..1001).await;
            }
        });
    }

    /// Wipes every disk, and has a new cluster restored from `bucket`. `meanwhile` may strike it. Returns
    /// how many records of each transaction can be read, or `None` if there is no backup.
    pub fn restore_from(
        &mut self,
        bucket: Bucket,
        meanwhile: impl FnOnce(&mut Self),
    ) -> Option<Vec<usize>> {
        let id = self.cluster_id();
        let source = store(&bucket, &id);
        let newest =
            self.ask("the manifest is read", async move |_| Manifest::newest(&source).await);
        let (_, Manifest { taken_ms, backup }) = newest.expect("it is whole")?;
        trace::note("every disk is lost");
        let objects = |bucket: &Bucket| {
            let own = bucket.keys().into_iter().filter(|key| key.starts_with(&id));
            BTreeMap::from_iter(own.map(|key| (key.clone(), bucket.read(&key))))
        };
        let before = objects(&bucket);
        self.history.borrow_mut().is_restored = true;
        self.use_bucket(bucket);
        for broker in self.brokers() {
            self.machine(broker).replace_disk(&MemoryDisk::new());
            self.machine(broker).settings.config.restore_from = Some(id.clone());
        }
        self.brokers().for_each(|broker| self.start(broker));
        meanwhile(self);
        self.end_faults();
        self.settle();

        let mut partitions = Vec::from_iter(self.history.borrow().ledgers.keys().copied());
        partitions.retain(|it| backup.topics.iter().any(|topic| topic.name == it.0));
        let counts = self.ask("all that is restored is read", async move |client| {
            let due_ms = taken_ms - client.history.borrow().most_skew_ms;
            audit_restored(client, &partitions, due_ms).await
        });
        self.check_for_leaks();
        assert!(
            objects(&self.bucket) == before,
            "a restored cluster has changed its source's objects"
        );
        Some(counts)
    }
}

/// All that was acknowledged before `due_ms` must be there.
async fn audit_restored(
    client: &mut Client,
    partitions: &[TopicPartition],
    due_ms: i64,
) -> Vec<usize> {
    let (mut readable, mut ends) = (BTreeSet::new(), BTreeMap::new());
    for &partition in partitions {
        let (all, committed) = loop {
            client.forget();
            match read_leader(client, partition).await {
                Some(read) => break read,
                None => rest(100..200).await,
            }
        };
        assert_eq!(all.last_stable, all.high_watermark, "{partition} has an open transaction");
        client.history.borrow_mut().ledger(partition).check_restored(&all, due_ms);
        ends.insert(partition, all.high_watermark);
        readable.extend(committed.records.into_iter().filter_map(|(_, record)| record.value));
    }
    let (groups, mut offsets) = (client.history.borrow().transactions.groups(), BTreeMap::new());
    for group in groups.into_iter().filter(|_| ends.contains_key(&CONSUMED)) {
        offsets.insert(group.clone(), committed_offset(client, &group).await);
    }
    let end = ends.get(&CONSUMED).copied().unwrap_or(0);
    let plain = Vec::from_iter(client.history.borrow().commits.keys().cloned());
    for group in plain.iter().filter(|_| ends.contains_key(&CONSUMED)) {
        let found = committed_offset(client, group).await;
        client.history.borrow().commits[group].check_restored(group, found, due_ms, end);
    }
    client.history.borrow().transactions.check_until(&readable, &offsets, due_ms, end)
}

async fn read_leader(client: &mut Client, partition: TopicPartition) -> Option<(Fetched, Fetched)> {
    let (leader, placement) = client.placement(partition).await;
    client.list_offset(leader, partition, -1, placement.leader_epoch).await?;
    let all = client.read_all(leader, partition, false).await?;
    // Compaction may have run meanwhile.
    (client.read_all(leader, partition, false).await?.records == all.records).then_some(())?;
    Some((all, client.read_all(leader, partition, true).await?))
}
