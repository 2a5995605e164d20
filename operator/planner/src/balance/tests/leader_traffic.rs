//! The bytes that leaders take from producers and send to consumers.

use super::*;

/// One-partition topics, so that only traffic tells them from the idle ones.
fn singles(count: i32, lists: &[&[BrokerId]], bytes_in: u64, bytes_out: u64) -> Vec<Partition> {
    let mut partitions = busy(topic("", count, lists, GIB), bytes_in, bytes_out);
    for partition in &mut partitions {
        (partition.topic, partition.partition) = (format!("hot-{}", partition.partition), 0);
    }
    partitions
}

fn led_by_the_first(bytes_in: u64, bytes_out: u64) -> Snapshot {
    let hot = singles(12, &ROTATED[..1], bytes_in, bytes_out);
    cluster("abc", [hot, topic("idle", 24, &ROTATED[1..], GIB)])
}

#[test]
fn a_broker_that_leads_every_busy_partition_is_relieved_without_copying() {
    for (bytes_in, bytes_out, measure, clause) in [
        (MIB, 0, Measure::LeaderBytesIn, "takes 12MiB/s from producers"),
        (0, MIB, Measure::LeaderBytesOut, "sends 12MiB/s to consumers"),
    ] {
        let snapshot = led_by_the_first(bytes_in, bytes_out);
        for rule in [Rule::Reorder, Rule::Spread, Rule::Balance] {
            let proposal = balance(&snapshot, &all(&snapshot, rule));
            assert_eq!(
                proposal.before.outliers[0].to_string(),
                format!("broker 0 {clause}, 200% over its fair share of 4MiB/s")
            );
            assert_eq!(loads(&proposal.after, measure), [4 * MIB; 3]);
            assert_eq!(loads(&proposal.after, Measure::Leaders), [12; 3]);
            assert_eq!((proposal.changes.len(), proposal.bytes_to_copy()), (16, 0));
        }
        assert_eq!(balance(&snapshot, &all(&snapshot, Rule::Repair)).changes, []);
    }
}

#[test]
fn negligible_traffic_stays_still() {
    let proposal = plan(&led_by_the_first(90, 90));
    assert!(proposal.changes.is_empty() && proposal.before.is_balanced());
}

#[test]
fn uneven_leaders_do_not_move_replicas_that_are_within_the_tolerance() {
    let pairs = [topic("a", 100, &[&[0, 1], &[2, 3]], GIB), topic("b", 8, &[&[0, 1]], GIB)];
    let proposal = plan(&cluster("----", pairs));
    assert_eq!(proposal.bytes_to_copy(), 0);
    assert!(proposal.after.is_balanced() && proposal.notes.is_empty(), "{:?}", proposal.notes);
}

#[test]
fn reads_that_no_order_evens_out_are_moved_by_copies() {
    let snapshot = cluster("--", [singles(10, &[&[0]], 0, MIB), topic("idle", 10, &[&[1]], GIB)]);
    let proposal = plan(&snapshot);
    assert_eq!(loads(&proposal.after, Measure::LeaderBytesOut), [5 * MIB; 2]);
    assert_eq!(proposal.bytes_to_copy(), 10 * GIB);
    assert_eq!(balance(&snapshot, &all(&snapshot, Rule::Spread)).changes, []);
}

#[test]
fn partitions_hotter_than_a_share_get_a_leader_each_and_are_named() {
    let mut before = led_by_the_first(0, MIB);
    before.partitions[..2].iter_mut().for_each(|hot| hot.bytes_out_per_second = 100 * MIB);
    let proposal = plan(&before);
    let after = applied(&before, &proposal.changes);
    assert_ne!(after.partitions[0].replicas[0], after.partitions[1].replicas[0]);
    assert!(proposal.notes[0].contains("alone is 100MiB/s"), "{:?}", proposal.notes);
    assert_eq!(plan(&after).changes, []);
}
