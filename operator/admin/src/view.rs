//! Merges what the brokers and the controller say into one list of partitions.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_planner::{BrokerId, Disk, Partition, PartitionKey, Snapshot};
use kafka_protocol::messages::{
    self, DescribeLogDirsResponse, ListPartitionReassignmentsResponse, MetadataResponse,
    metadata_response::MetadataResponsePartition,
};

/// The running moves, by partition.
pub(crate) type Moves = BTreeMap<PartitionKey, Listed>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    replicas: Vec<BrokerId>,
    adding: Vec<BrokerId>,
    removing: Vec<BrokerId>,
}

/// The metadata of the brokers that have answered so far.
#[derive(Debug, Default)]
pub(crate) struct View {
    topics: BTreeMap<String, BTreeMap<i32, Seen>>,
    answers: usize,
}

#[derive(Debug)]
struct Seen {
    told: Told,
    leader_epoch: i32,
    /// How many brokers told the same.
    witnesses: usize,
}

#[derive(Debug, PartialEq, Eq)]
struct Told {
    replicas: Vec<BrokerId>,
    isr: Vec<BrokerId>,
    leader: Option<BrokerId>,
}

impl Seen {
    fn new(partition: &MetadataResponsePartition) -> Self {
        let mut isr = ids(&partition.isr_nodes);
        isr.sort_unstable();
        let leader = Some(partition.leader_id.0).filter(|&id| id >= 0);
        let told = Told { replicas: ids(&partition.replica_nodes), isr, leader };
        Self { told, leader_epoch: partition.leader_epoch, witnesses: 1 }
    }
}

impl View {
    /// Where brokers differ, the newer leader epoch is believed.
    pub fn add(&mut self, answer: &MetadataResponse) {
        self.answers += 1;
        for topic in &answer.topics {
            let Some(name) = topic.name.as_ref().filter(|_| !topic.partitions.is_empty()) else {
                continue;
            };
            let known = self.topics.entry(name.to_string()).or_default();
            for partition in topic.partitions.iter().filter(|p| !p.replica_nodes.is_empty()) {
                let new = Seen::new(partition);
                match known.get_mut(&partition.partition_index) {
                    Some(seen) if seen.told == new.told => seen.witnesses += 1,
                    Some(seen) if seen.leader_epoch >= new.leader_epoch => {}
                    _ => drop(known.insert(partition.partition_index, new)),
                }
            }
        }
    }

    /// The partitions in order, and those in dispute. `before` and `after` bracket the metadata,
    /// so that a move that began or ended meanwhile is not mistaken for a placement.
    pub fn finish(
        self,
        before: &Moves,
        mut after: Moves,
    ) -> (Vec<Partition>, BTreeSet<PartitionKey>) {
        let changed = |key: &&PartitionKey| before.get(key) != after.get(key);
        let mut disputed: BTreeSet<_> =
            before.keys().chain(after.keys()).filter(changed).cloned().collect();
        let mut partitions = Vec::new();
        for (topic, known) in self.topics {
            for (index, Seen { told, witnesses, .. }) in known {
                let key = PartitionKey::new(&topic, index);
                let listed = after.remove(&key);
                if witnesses < self.answers
                    || listed.as_ref().is_some_and(|l| l.replicas != told.replicas)
                {
                    disputed.insert(key.clone());
                }
                let (replicas, adding, removing) = match listed {
                    Some(listed) => (listed.replicas, listed.adding, listed.removing),
                    None => (told.replicas, Vec::new(), Vec::new()),
                };
                partitions.push(Partition {
                    topic: key.topic,
                    partition: index,
                    out_of_sync: replicas
                        .iter()
                        .copied()
                        .filter(|id| !told.isr.contains(id))
                        .collect(),
                    replicas,
                    leader: told.leader,
                    adding,
                    removing,
                    ..Partition::default()
                });
            }
        }
        (partitions, disputed)
    }
}

pub(crate) fn moves(answer: &ListPartitionReassignmentsResponse) -> Moves {
    let mut moves = Moves::new();
    for topic in &answer.topics {
        for partition in &topic.partitions {
            let listed = Listed {
                replicas: ids(&partition.replicas),
                adding: ids(&partition.adding_replicas),
                removing: ids(&partition.removing_replicas),
            };
            moves.insert(PartitionKey::new(topic.name.as_str(), partition.partition_index), listed);
        }
    }
    moves
}

/// Fills in disks, sizes, and the replicas of topics that the snapshot lacks. A partition's size is
/// its leader's, or else its largest replica's.
pub(crate) fn add_sizes(
    snapshot: &mut Snapshot,
    answers: &BTreeMap<BrokerId, DescribeLogDirsResponse>,
) {
    let mut leaders = Vec::new();
    for (&id, answer) in answers {
        add_sizes_on(snapshot, id, answer, &mut leaders);
    }
    for (at, bytes) in leaders {
        snapshot.partitions[at].size_bytes = bytes;
    }
}

fn add_sizes_on(
    snapshot: &mut Snapshot,
    id: BrokerId,
    answer: &DescribeLogDirsResponse,
    leaders: &mut Vec<(usize, u64)>,
) {
    let dirs = || answer.results.iter().filter(|dir| dir.error_code == 0);
    // Directories on one volume each report all of it.
    let volumes: BTreeSet<_> = dirs().map(|dir| (dir.total_bytes, dir.usable_bytes)).collect();
    let sum = |bytes: fn(&(i64, i64)) -> i64| {
        let each = volumes.iter().map(|volume| u64::try_from(bytes(volume)).ok());
        each.sum::<Option<u64>>().filter(|_| !volumes.is_empty())
    };
    let mut hidden = BTreeMap::new();
    for topic in dirs().flat_map(|dir| &dir.topics) {
        let replicas = topic.partitions.iter().filter(|replica| !replica.is_future_key).count();
        if replicas > 0 && snapshot.topic_range(&topic.name).is_empty() {
            *hidden.entry(topic.name.to_string()).or_default() += replicas;
        }
    }
    let disks = answer.results.iter().map(|dir| Disk {
        path: dir.log_dir.to_string(),
        free_bytes: u64::try_from(dir.usable_bytes).ok().filter(|_| dir.total_bytes > 0),
        failed: dir.error_code != 0,
    });
    if let Some(broker) = snapshot.brokers.iter_mut().find(|broker| broker.id == id) {
        (broker.disks, broker.hidden_replicas) = (disks.collect(), hidden);
        broker.capacity_bytes = sum(|volume| volume.0).filter(|&bytes| bytes > 0);
        broker.free_bytes = sum(|volume| volume.1).filter(|_| broker.capacity_bytes.is_some());
    }
    for topic in dirs().flat_map(|dir| &dir.topics) {
        for replica in topic.partitions.iter().filter(|replica| !replica.is_future_key) {
            let Some(at) = snapshot.position(&topic.name, replica.partition_index) else {
                continue;
            };
            let partition = &mut snapshot.partitions[at];
            let bytes = u64::try_from(replica.partition_size).unwrap_or(0);
            if partition.out_of_sync.contains(&id) {
                partition.copied_bytes.push((id, bytes));
            }
            if partition.leader == Some(id) {
                leaders.push((at, bytes));
            } else if partition.replicas.contains(&id) {
                partition.size_bytes = partition.size_bytes.max(bytes);
            }
        }
    }
}

fn ids(ids: &[messages::BrokerId]) -> Vec<BrokerId> {
    ids.iter().map(|id| id.0).collect()
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{TopicName, metadata_response::MetadataResponseTopic};

    use super::*;

    fn metadata(replicas: &[i32], leader_epoch: i32) -> MetadataResponse {
        let nodes: Vec<_> = replicas.iter().map(|&id| messages::BrokerId(id)).collect();
        let partition = MetadataResponsePartition::default()
            .with_leader_id(nodes[0])
            .with_leader_epoch(leader_epoch)
            .with_isr_nodes(nodes.clone())
            .with_replica_nodes(nodes);
        let topic = MetadataResponseTopic::default()
            .with_name(Some(TopicName("orders".into())))
            .with_partitions(vec![partition]);
        MetadataResponse::default().with_topics(vec![topic])
    }

    fn merge(answers: &[MetadataResponse], before: Moves, after: Moves) -> (Partition, bool) {
        let mut view = View::default();
        answers.iter().for_each(|answer| view.add(answer));
        let (mut partitions, disputed) = view.finish(&before, after);
        (partitions.remove(0), !disputed.is_empty())
    }

    fn moving() -> Moves {
        let listed = Listed { replicas: vec![2, 1, 0], adding: vec![2], removing: vec![0] };
        [(PartitionKey::new("orders", 0), listed)].into()
    }

    #[test]
    fn one_broker_that_lags_makes_a_dispute_and_is_not_believed() {
        let (old, new) = (metadata(&[0, 1], 3), metadata(&[2, 1], 4));
        assert!(!merge(&[new.clone(), new.clone()], Moves::new(), Moves::new()).1);
        for answers in
            [[old.clone(), new.clone()], [new.clone(), old], [MetadataResponse::default(), new]]
        {
            let (partition, disputed) = merge(&answers, Moves::new(), Moves::new());
            assert_eq!((partition.replicas, disputed), (vec![2, 1], true));
        }
    }

    #[test]
    fn the_list_of_moves_overrules_metadata_that_lags() {
        let (partition, disputed) = merge(&[metadata(&[0, 1], 3)], moving(), moving());
        assert_eq!(
            (partition.target(), partition.out_of_sync, disputed),
            (vec![2, 1], vec![2], true)
        );
    }

    #[test]
    fn a_move_that_ends_while_the_brokers_are_asked_is_a_dispute() {
        assert!(!merge(&[metadata(&[2, 1, 0], 3)], moving(), moving()).1);
        assert!(merge(&[metadata(&[2, 1, 0], 3)], moving(), Moves::new()).1);
    }
}
