//! Merges what the brokers and the controller say into one list of partitions.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_planner::{BrokerId, Disk, Partition, PartitionKey, Snapshot};
use kafka_protocol::messages::{
    self, DescribeLogDirsResponse, ListPartitionReassignmentsResponse, MetadataResponse,
    metadata_response::MetadataResponsePartition,
};

/// The running moves, by partition.
pub(crate) type ListedMoves = BTreeMap<PartitionKey, ListedMove>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ListedMove {
    replicas: Vec<BrokerId>,
    adding: Vec<BrokerId>,
    removing: Vec<BrokerId>,
}

/// The metadata of the brokers that have answered so far.
#[derive(Debug, Default)]
pub(crate) struct MetadataView {
    topics: BTreeMap<String, BTreeMap<i32, Reported>>,
    responses: usize,
}

#[derive(Debug)]
struct Reported {
    state: PartitionState,
    leader_epoch: i32,
    /// How many brokers reported this state.
    agreeing: usize,
}

#[derive(Debug, PartialEq, Eq)]
struct PartitionState {
    replicas: Vec<BrokerId>,
    isr: Vec<BrokerId>,
    leader: Option<BrokerId>,
}

impl Reported {
    fn new(partition: &MetadataResponsePartition) -> Self {
        let mut isr = ids(&partition.isr_nodes);
        isr.sort_unstable();
        let leader = Some(partition.leader_id.0).filter(|&id| id >= 0);
        let state = PartitionState { replicas: ids(&partition.replica_nodes), isr, leader };
        Self { state, leader_epoch: partition.leader_epoch, agreeing: 1 }
    }
}

impl MetadataView {
    /// Where brokers differ, the newer leader epoch is believed.
    pub fn add(&mut self, response: &MetadataResponse) {
        self.responses += 1;
        for topic in &response.topics {
            let Some(name) = topic.name.as_ref().filter(|_| !topic.partitions.is_empty()) else {
                continue;
            };
            let known = self.topics.entry(name.to_string()).or_default();
            for partition in topic.partitions.iter().filter(|p| !p.replica_nodes.is_empty()) {
                let new = Reported::new(partition);
                match known.get_mut(&partition.partition_index) {
                    Some(reported) if reported.state == new.state => reported.agreeing += 1,
                    Some(reported) if reported.leader_epoch >= new.leader_epoch => {}
                    _ => drop(known.insert(partition.partition_index, new)),
                }
            }
        }
    }

    /// The partitions in order, and those in dispute. `before` and `after` bracket the metadata,
    /// so that a move that began or ended meanwhile is not mistaken for a placement.
    pub fn finish(
        self,
        before: &ListedMoves,
        mut after: ListedMoves,
    ) -> (Vec<Partition>, BTreeSet<PartitionKey>) {
        let changed = |key: &&PartitionKey| before.get(key) != after.get(key);
        let mut disputed: BTreeSet<_> =
            before.keys().chain(after.keys()).filter(changed).cloned().collect();
        let mut partitions = Vec::new();
        for (topic, known) in self.topics {
            for (index, Reported { state, agreeing, .. }) in known {
                let key = PartitionKey::new(&topic, index);
                let listed = after.remove(&key);
                if agreeing < self.responses
                    || listed.as_ref().is_some_and(|l| l.replicas != state.replicas)
                {
                    disputed.insert(key.clone());
                }
                let (replicas, adding, removing) = match listed {
                    Some(listed) => (listed.replicas, listed.adding, listed.removing),
                    None => (state.replicas, Vec::new(), Vec::new()),
                };
                partitions.push(Partition {
                    topic: key.topic,
                    partition: index,
                    out_of_sync: replicas
                        .iter()
                        .copied()
                        .filter(|id| !state.isr.contains(id))
                        .collect(),
                    replicas,
                    leader: state.leader,
                    adding,
                    removing,
                    ..Partition::default()
                });
            }
        }
        (partitions, disputed)
    }
}

pub(crate) fn moves(response: &ListPartitionReassignmentsResponse) -> ListedMoves {
    let mut moves = ListedMoves::new();
    for topic in &response.topics {
        for partition in &topic.partitions {
            let listed = ListedMove {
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
    responses: &BTreeMap<BrokerId, DescribeLogDirsResponse>,
) {
    let mut leaders = Vec::new();
    for (&id, response) in responses {
        add_sizes_on(snapshot, id, response, &mut leaders);
    }
    for (at, bytes) in leaders {
        snapshot.partitions[at].size_bytes = bytes;
    }
}

fn add_sizes_on(
    snapshot: &mut Snapshot,
    id: BrokerId,
    response: &DescribeLogDirsResponse,
    leaders: &mut Vec<(usize, u64)>,
) {
    let dirs = || response.results.iter().filter(|dir| dir.error_code == 0);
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
    let disks = response.results.iter().map(|dir| Disk {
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

    fn merge(
        responses: &[MetadataResponse],
        before: ListedMoves,
        after: ListedMoves,
    ) -> (Partition, bool) {
        let mut view = MetadataView::default();
        responses.iter().for_each(|response| view.add(response));
        let (mut partitions, disputed) = view.finish(&before, after);
        (partitions.remove(0), !disputed.is_empty())
    }

    fn moving() -> ListedMoves {
        let listed = ListedMove { replicas: vec![2, 1, 0], adding: vec![2], removing: vec![0] };
        [(PartitionKey::new("orders", 0), listed)].into()
    }

    #[test]
    fn one_broker_that_lags_makes_a_dispute_and_is_not_believed() {
        let (old, new) = (metadata(&[0, 1], 3), metadata(&[2, 1], 4));
        assert!(!merge(&[new.clone(), new.clone()], ListedMoves::new(), ListedMoves::new()).1);
        for responses in
            [[old.clone(), new.clone()], [new.clone(), old], [MetadataResponse::default(), new]]
        {
            let (partition, disputed) = merge(&responses, ListedMoves::new(), ListedMoves::new());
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
        assert!(merge(&[metadata(&[2, 1, 0], 3)], moving(), ListedMoves::new()).1);
    }
}
