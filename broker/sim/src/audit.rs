//! Ends all faults, waits until the cluster is whole, and checks all that it holds.

use std::collections::{BTreeMap, BTreeSet};

use crate::client::{Client, Fetched, TopicPartition, View, rest};
use crate::history::Cleanup;
use crate::network::HostId;
use crate::trace;
use crate::workloads::groups::committed_offset;
use crate::world::World;

/// The time that a whole cluster has to delete what is overdue.
const RETENTION_GRACE_MS: i64 = 1500;

impl World {
    /// Repairs the network and every machine, and starts every broker.
    pub fn end_faults(&mut self) {
        trace::note("all faults end");
        self.network().heal();
        for broker in self.brokers() {
            self.repair(broker);
        }
        self.run_until("every broker that was told to stop has", |world| {
            world.brokers().for_each(|broker| world.start(broker));
            world.brokers().all(|broker| world.machine(broker).is_serving())
        });
    }

    /// Runs until every broker shows every partition led and in sync, and every voter keeps up.
    pub fn settle(&mut self) -> View {
        let mut client = self.client();
        let whole = self.spawn(async move {
            loop {
                match whole_view(&mut client).await {
                    Some(view) => return view,
                    None => rest(100..200).await,
                }
            }
        });
        // As Kubernetes would, for a broker that ends because its disk had failed it.
        self.run_until("the cluster is whole", |world| {
            world.brokers().for_each(|broker| world.start(broker));
            whole.is_finished()
        });
        self.brokers().for_each(|broker| self.machine(broker).may_fail = false);
        self.join("the cluster is whole", whole)
    }

    /// Checks every replica, transaction and group of a cluster that nobody writes to any more.
    /// Returns how many records of each transaction can be read.
    pub fn audit(&mut self) -> Vec<usize> {
        self.settle();
        let partitions = Vec::from_iter(self.history.borrow().ledgers.keys().copied());
        let mut readable = BTreeSet::new();
        for partition in partitions {
            let what = format!("the replicas of {partition} agree, with no transaction open");
            readable.extend(
                self.ask(&what, async move |client| audit_partition(client, partition).await),
            );
        }
        let counts = self.ask("the groups' offsets are stable", async move |client| {
            let (plain, transactional) = {
                let history = client.history.borrow();
                (Vec::from_iter(history.commits.keys().cloned()), history.transactions.groups())
            };
            for group in plain {
                let found = committed_offset(client, &group).await;
                client.history.borrow().commits[&group].check(&group, found);
            }
            let mut offsets = BTreeMap::new();
            for group in transactional {
                offsets.insert(group.clone(), committed_offset(client, &group).await);
            }
            client.history.borrow().transactions.check_until(
                &readable,
                &offsets,
                i64::MAX,
                i64::MAX,
            )
        });
        self.history.borrow_mut().lost_disks = 0;
        counts
    }
}

async fn whole_view(client: &mut Client) -> Option<View> {
    let view = client.view_of(client.brokers.start).await?;
    let mut partitions = view.partitions.iter();
    let short = partitions.find(|(_, it)| it.leader.is_none() || it.isr.len() < it.replicas.len());
    tracing::debug!(?short, ?view.live_brokers, "waiting for a whole cluster");
    (short.is_none() && view.live_brokers.len() == client.brokers.len()).then_some(())?;
    for broker in client.brokers.clone().skip(1) {
        (client.view_of(broker).await? == view).then_some(())?;
    }
    let voters = client.admin().describe_quorum().await.ok()?.voters;
    let due = [5, 3, 1].into_iter().find(|&count| count <= client.brokers.len())?;
    (voters.len() == due && voters.iter().all(|voter| voter.caught_up)).then_some(view)
}

/// Returns the values that a `read_committed` consumer can read.
async fn audit_partition(client: &mut Client, partition: TopicPartition) -> Vec<String> {
    let cleanup = client.history.borrow_mut().ledger(partition).promise.cleanup;
    if let Cleanup::Delete { .. } = cleanup {
        rest(RETENTION_GRACE_MS as u64..RETENTION_GRACE_MS as u64 + 1).await;
    }
    let (logs, committed) = loop {
        client.forget();
        match read_replicas(client, partition, cleanup).await {
            Some(read) => break read,
            None => rest(100..200).await,
        }
    };
    let mut history = client.history.borrow_mut();
    let grace_ms = RETENTION_GRACE_MS + 2 * history.most_skew_ms;
    let ledger = history.ledger(partition);
    for (broker, log) in &logs {
        ledger.check_replica(*broker, log);
        ledger.check_not_late(log.log_start, grace_ms);
        if cleanup == Cleanup::Never && log.log_start == logs[0].1.log_start {
            assert!(
                log.records == logs[0].1.records,
                "brokers {broker} and {} differ in {partition}",
                logs[0].0
            );
        }
    }
    committed.records.into_iter().filter_map(|(_, record)| record.value).collect()
}

/// Each replica's records, and the leader's committed ones, if all are sound and end alike.
async fn read_replicas(
    client: &mut Client,
    partition: TopicPartition,
    cleanup: Cleanup,
) -> Option<(Vec<(HostId, Fetched)>, Fetched)> {
    let (leader, placement) = client.placement(partition).await;
    let end = client.list_offset(leader, partition, -1, placement.leader_epoch).await?;
    let mut logs = Vec::new();
    for broker in placement.replicas {
        // Only the leader reads the object store.
        let from = if broker == leader {
            0
        } else {
            client.list_offset(broker, partition, -4, -1).await?
        };
        let mut log = client.read_from(broker, partition, from, false).await?;
        if cleanup == Cleanup::Compact {
            // A value and its tombstone may both have gone while the log was being read.
            let again = client.read_from(broker, partition, from, false).await?;
            (again.records == log.records).then_some(())?;
            log = again;
        }
        (log.high_watermark == end && log.last_stable == end).then_some(())?;
        log.log_start = log.log_start.max(from);
        logs.push((broker, log));
    }
    let committed = client.read_all(leader, partition, true).await?;
    (committed.last_stable == end).then_some((logs, committed))
}
