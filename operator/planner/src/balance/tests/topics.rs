//! Busy topics are spread, even where every broker's totals are even.

use itertools::Itertools;

use super::synthetic::Scenario;
use super::*;

fn most_led(topic: &[Partition]) -> usize {
    topic.iter().counts_by(|partition| partition.replicas[0]).into_values().max().unwrap()
}

fn clauses(assessment: &Assessment) -> Vec<String> {
    assessment.crowded_topics.iter().map(CrowdedTopic::to_string).collect()
}

/// Each broker leads the whole of one topic.
fn one_topic_each(rate: u64) -> Snapshot {
    let topics = ["orders", "stock", "users"].into_iter().zip(ROTATED);
    cluster("abc", topics.map(|(name, &list)| busy(topic(name, 12, &[list], GIB), rate, 0)))
}

#[test]
fn a_busy_topics_leaders_are_spread_without_copying() {
    let before = one_topic_each(MIB);
    let proposal = plan(&before);
    assert!(proposal.before.outliers.is_empty() && !proposal.before.is_balanced());
    assert_eq!(clauses(&proposal.before)[0], "broker 0 leads 12 of the 12 partitions of orders");
    let after = applied(&before, &proposal.changes);
    assert!(after.partitions.chunks(12).all(|topic| most_led(topic) <= 5));
    assert!(proposal.after.is_balanced() && proposal.bytes_to_copy() == 0);
}

#[test]
fn a_topic_that_is_quiet_or_small_beside_the_others_may_crowd() {
    let proposal = plan(&one_topic_each(1000));
    assert!(proposal.changes.is_empty() && proposal.before.is_balanced());

    let large = busy(topic("large", 30, ROTATED, GIB), 10 * MIB, 0);
    let small = |rate| busy(topic("small", 3, &ROTATED[..1], GIB), rate, 0);
    let crowded = |rate| plan(&cluster("abc", [large.clone(), small(rate)])).before.crowded_topics;
    assert_eq!((crowded(3 * MIB).len(), crowded(4 * MIB).len()), (0, 1));
}

#[test]
fn a_busy_topics_replicas_leave_the_few_brokers_that_they_crowd() {
    let others: &[&[BrokerId]] = &[&[3, 4, 5], &[4, 5, 3], &[5, 3, 4]];
    let topics = [topic("orders", 24, ROTATED, GIB), topic("stock", 24, others, GIB)];
    let before = cluster("abcabc", topics.map(|topic| busy(topic, MIB, MIB)));
    let proposal = plan(&before);
    let after = applied(&before, &proposal.changes);
    for (topic, id) in after.partitions.chunks(24).cartesian_product(0..6) {
        assert!(topic.iter().filter(|partition| partition.replicas.contains(&id)).count() <= 18);
        assert!(most_led(topic) <= 5);
    }
    assert_eq!(copies(&before, &proposal.changes), 36);
    assert!(proposal.after.is_balanced());
}

#[test]
fn a_topic_with_one_replica_is_copied_to_spread_its_leaders() {
    let topics =
        [topic("a", 12, &[&[0], &[0], &[1]], GIB), topic("b", 12, &[&[1], &[1], &[0]], GIB)];
    let before = cluster("--", topics.map(|topic| busy(topic, MIB, 0)));
    let proposal = plan(&before);
    assert_eq!((copies(&before, &proposal.changes), proposal.after.is_balanced()), (2, true));
}

#[test]
fn the_worst_topic_comes_first_and_one_that_may_not_change_is_named() {
    let topics =
        [topic("a", 12, &[ROTATED[0], ROTATED[1]], GIB), topic("b", 12, &ROTATED[2..], GIB)];
    let snapshot = cluster("abc", topics.map(|topic| busy(topic, MIB, 0)));
    let mut constraints = Constraints::everything(&snapshot);
    constraints.rules[12..].fill(Rule::Leave);
    let proposal = balance(&snapshot, &constraints);
    assert_eq!(proposal.before.crowded_topics.iter().map(|it| &it.topic).collect_vec(), ["b", "a"]);
    assert!(
        proposal.notes.last().unwrap().starts_with("broker 2 leads 12 of the 12 partitions of b")
    );
}

#[test]
fn no_broker_leads_more_than_one_above_an_even_share_of_any_busy_topic() {
    for seed in 0..3 {
        let (before, _) = Scenario::of(&[2, 2, 2], 300).joined_by(&[1]).skewed().build(seed);
        let after = applied(&before, &plan(&before).changes);
        let read = |all: &[Partition]| all.iter().map(|p| p.bytes_out_per_second).sum::<u64>();
        for topic in after.partitions.chunk_by(|a, b| a.topic == b.topic) {
            if read(topic) * 70 > read(&after.partitions) && read(topic) > 1024 * topic.len() as u64
            {
                assert!(most_led(topic) <= topic.len() / 7 + 1, "seed {seed}: {}", topic[0].topic);
            }
        }
    }
}
