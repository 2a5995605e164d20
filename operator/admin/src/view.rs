//! Merges what the brokers and the controller say into one list of partitions.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use evenkeel_planner::{BrokerId, Partition, PartitionKey, Snapshot};
use itertools::Itertools;
use kafka_protocol::messages::{
    self, ListPartitionReassignmentsResponse, MetadataResponse,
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
                    Some(ListedMove { mut replicas, adding, removing }) => {
                        // Redpanda lists only the target.
                        let unlisted =
                            Vec::from_iter(removing.iter().filter(|id| !replicas.contains(id)));
                        replicas.extend(unlisted);
                        (replicas, adding, removing)
                    }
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

/// The topics that one broker's list of everything describes otherwise than the snapshot does.
pub(crate) fn changed_topics(snapshot: &Snapshot, all: &MetadataResponse) -> BTreeSet<String> {
    let (mut changed, mut listed) = (BTreeSet::new(), HashSet::new());
    for topic in all.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
        let Some(name) = &topic.name else { continue };
        let known = &snapshot.partitions[snapshot.topic_range(name)];
        let is_known = |reported: &MetadataResponsePartition| {
            let at = known.binary_search_by_key(&reported.partition_index, |it| it.partition);
            at.is_ok_and(|at| is_as_reported(&known[at], reported))
        };
        if known.len() != topic.partitions.len() || !topic.partitions.iter().all(is_known) {
            changed.insert(name.to_string());
        }
        listed.insert(name.as_str());
    }
    let known = snapshot.partitions.iter().map(|partition| partition.topic.as_str()).dedup();
    changed.extend(known.filter(|topic| !listed.contains(topic)).map(str::to_owned));
    changed
}

fn is_as_reported(partition: &Partition, reported: &MetadataResponsePartition) -> bool {
    partition.leader.unwrap_or(-1) == reported.leader_id.0
        && partition.replicas.iter().eq(reported.replica_nodes.iter().map(|id| &id.0))
        && partition.isr().count() == reported.isr_nodes.len()
        && reported.isr_nodes.iter().all(|id| partition.is_in_sync(id.0))
}

/// Puts the `fresh` partitions in place of those of `topics`, or of all. They keep their rates.
pub(crate) fn replace_topics(
    snapshot: &mut Snapshot,
    topics: Option<&BTreeSet<String>>,
    mut fresh: Vec<Partition>,
) {
    let Some(topics) = topics else { return snapshot.partitions = fresh };
    let places = Vec::from_iter(topics.iter().flat_map(|topic| snapshot.topic_range(topic)));
    let mut has_same_partitions = places.len() == fresh.len();
    for new in &mut fresh {
        let old = snapshot.partition(&new.topic, new.partition);
        has_same_partitions &= old.is_some();
        (new.bytes_in_per_second, new.bytes_out_per_second) =
            old.map_or((0, 0), |old| (old.bytes_in_per_second, old.bytes_out_per_second));
    }
    if has_same_partitions {
        places.into_iter().zip(fresh).for_each(|(at, new)| snapshot.partitions[at] = new);
    } else {
        snapshot.partitions.retain(|old| !topics.contains(&old.topic));
        snapshot.partitions.extend(fresh);
        snapshot.sort();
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

    fn snapshot(topics: &[(&str, i32)]) -> Snapshot {
        let partition = |topic: &str, partition| Partition {
            topic: topic.into(),
            partition,
            replicas: vec![0, 1],
            leader: Some(0),
            bytes_in_per_second: 7,
            ..Partition::default()
        };
        let all = topics.iter().flat_map(|&(it, count)| (0..count).map(move |n| partition(it, n)));
        Snapshot { partitions: all.collect(), ..Snapshot::default() }
    }

    #[test]
    fn any_difference_in_replicas_leader_isr_or_size_is_a_change_and_so_is_a_deletion() {
        let changed = |known: &[(&str, i32)], edit: fn(&mut MetadataResponsePartition)| {
            let mut all = metadata(&[0, 1], 3);
            edit(&mut all.topics[0].partitions[0]);
            Vec::from_iter(changed_topics(&snapshot(known), &all)).join(" ")
        };
        let same = [("orders", 1)];
        assert_eq!(changed(&same, |it| it.isr_nodes.reverse()), "");
        assert_eq!(changed(&same, |it| it.replica_nodes.reverse()), "orders");
        assert_eq!(changed(&same, |it| it.isr_nodes.truncate(1)), "orders");
        assert_eq!(changed(&same, |it| it.leader_id.0 = -1), "orders");
        assert_eq!(changed(&[("orders", 2)], |_| {}), "orders");
        assert_eq!(changed(&[("gone", 1)], |_| {}), "gone orders");
    }

    #[test]
    fn topics_are_replaced_whether_they_stay_grow_appear_or_go() {
        let asked = BTreeSet::from(["b".to_owned(), "c".to_owned()]);
        for fresh in [&[("b", 2)][..], &[("b", 3)], &[("c", 2)], &[("b", 2), ("c", 1)], &[]] {
            let mut known = snapshot(&[("a", 1), ("b", 2), ("d", 1)]);
            let mut new = snapshot(fresh).partitions;
            new.iter_mut().for_each(|it| (it.leader, it.bytes_in_per_second) = (None, 0));
            replace_topics(&mut known, Some(&asked), new);

            let mut wanted = snapshot(&[&[("a", 1)], fresh, &[("d", 1)]].concat());
            for it in wanted.partitions.iter_mut().filter(|it| asked.contains(&it.topic)) {
                let was_known = it.topic == "b" && it.partition < 2;
                (it.leader, it.bytes_in_per_second) = (None, if was_known { 7 } else { 0 });
            }
            assert_eq!(known, wanted);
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
