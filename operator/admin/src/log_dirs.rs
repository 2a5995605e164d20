//! Reads the brokers' log directories into a snapshot: disks, sizes, and which disk has what.

use std::collections::BTreeMap;

use evenkeel_planner::{BrokerId, Disk, FutureReplica, Snapshot, disks};
use kafka_protocol::messages::DescribeLogDirsResponse;

/// What one broker said.
pub(crate) struct LogDirs {
    pub response: DescribeLogDirsResponse,
    /// Its `cordoned.log.dirs`.
    pub cordoned: String,
}

/// Fills in disks, sizes, and the replicas of topics that the snapshot lacks. A partition's size is
/// its leader's, or else its largest replica's. Returns the place of each whose leader answered, with
/// its largest follower's size.
pub(crate) fn add_sizes(
    snapshot: &mut Snapshot,
    answers: &BTreeMap<BrokerId, LogDirs>,
) -> Vec<(usize, u64)> {
    let mut leaders = Vec::new();
    for (&id, answer) in answers {
        add_disks(snapshot, id, answer);
        add_replicas(snapshot, id, &answer.response, &mut leaders);
    }
    for (at, bytes) in &mut leaders {
        std::mem::swap(&mut snapshot.partitions[*at].size_bytes, bytes);
    }
    disks::find_shared_volumes(snapshot);
    for broker in &mut snapshot.brokers {
        [broker.capacity_bytes, broker.free_bytes] = broker.disks_in_sum();
    }
    leaders
}

fn add_disks(snapshot: &mut Snapshot, id: BrokerId, LogDirs { response, cordoned }: &LogDirs) {
    let mut hidden = BTreeMap::new();
    for topic in
        response.results.iter().filter(|dir| dir.error_code == 0).flat_map(|dir| &dir.topics)
    {
        let replicas = topic.partitions.iter().filter(|replica| !replica.is_future_key).count();
        if replicas > 0 && snapshot.topic_range(&topic.name).is_empty() {
            *hidden.entry(topic.name.to_string()).or_default() += replicas;
        }
    }
    let disks = response.results.iter().map(|dir| {
        let capacity_bytes = u64::try_from(dir.total_bytes).ok().filter(|&bytes| bytes > 0);
        Disk {
            path: dir.log_dir.to_string(),
            capacity_bytes,
            free_bytes: u64::try_from(dir.usable_bytes).ok().filter(|_| capacity_bytes.is_some()),
            failed: dir.error_code != 0,
            cordoned: cordoned
                .split(',')
                .any(|it| ["*", &dir.log_dir].contains(&it.trim().trim_end_matches('/'))),
            same_volume_as: None,
        }
    });
    if let Some(broker) = snapshot.brokers.iter_mut().find(|broker| broker.id == id) {
        (broker.disks, broker.hidden_replicas) = (disks.collect(), hidden);
        // Kafka lists them in no fixed order.
        broker.disks.sort_by(|a, b| a.path.cmp(&b.path));
        broker.cordoned |=
            !broker.disks.is_empty() && broker.disks.iter().all(|disk| disk.cordoned);
    }
}

fn add_replicas(
    snapshot: &mut Snapshot,
    id: BrokerId,
    response: &DescribeLogDirsResponse,
    leaders: &mut Vec<(usize, u64)>,
) {
    let working = response.results.iter().filter(|dir| dir.error_code == 0);
    for (path, topic) in working.flat_map(|dir| dir.topics.iter().map(|it| (&dir.log_dir, it))) {
        let range = snapshot.topic_range(&topic.name);
        for replica in &topic.partitions {
            let found = snapshot.partitions[range.clone()]
                .binary_search_by_key(&replica.partition_index, |it| it.partition);
            let Ok(at) = found.map(|at| range.start + at) else { continue };
            let partition = &mut snapshot.partitions[at];
            let size_bytes = u64::try_from(replica.partition_size).unwrap_or(0);
            if !partition.replicas.contains(&id) {
                continue;
            } else if replica.is_future_key {
                partition
                    .future_replicas
                    .insert(id, FutureReplica { path: path.to_string(), size_bytes });
                continue;
            }
            if response.results.len() > 1 {
                partition.log_dirs.insert(id, path.to_string());
            }
            if partition.out_of_sync.contains(&id) {
                partition.copied_bytes.push((id, size_bytes));
            }
            match partition.leader == Some(id) {
                true => leaders.push((at, size_bytes)),
                false => partition.size_bytes = partition.size_bytes.max(size_bytes),
            }
        }
    }
}
