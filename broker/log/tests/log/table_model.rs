//! Random transactions, compactions, crashes and moves, against the table that a consumer should see.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_log::batch::batches;
use evenkeel_log::*;
use proptest::prelude::*;

use crate::support::*;

#[derive(Clone, Debug)]
enum Step {
    Put { key: u8, tombstone: bool },
    PutInTransaction { producer: i64, key: u8 },
    End { producer: i64, commit: bool },
    Compact { max_keys: usize },
    CrashInCompaction { step: u64, seed: u64 },
    Move,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..4u8, any::<bool>()).prop_map(|(key, tombstone)| Step::Put { key, tombstone }),
        4 => (0..2i64, 0..4u8).prop_map(|(producer, key)| Step::PutInTransaction { producer, key }),
        4 => (0..2i64, any::<bool>()).prop_map(|(producer, commit)| Step::End { producer, commit }),
        3 => (1..6usize).prop_map(|max_keys| Step::Compact { max_keys }),
        2 => (0..40u64, any::<u64>()).prop_map(|(step, seed)| Step::CrashInCompaction { step, seed }),
        1 => Just(Step::Move),
    ]
}

/// Reads as a `read_committed` client does: a producer's batches are skipped from where the list
/// says that an aborted transaction starts, until an abort marker is met.
fn read_committed(rig: &mut Rig) -> Vec<Row> {
    let (mut offset, mut rows, stable) = (0, Vec::new(), rig.stable_offset(rig.end_offset()));
    while let Some(slice) = rig.read(offset, stable, 1000, true).unwrap() {
        let (mut listed, mut skipping) =
            (rig.aborted_between(offset, slice.next_offset), BTreeSet::new());
        for batch in batches(&slice.to_vec().unwrap()).map(Result::unwrap) {
            let begun = listed.extract_if(.., |a| a.first_offset <= batch.header.last_offset());
            skipping.extend(begun.map(|aborted| aborted.producer_id));
            if let Some(marker) = batch.marker().filter(|marker| !marker.commit) {
                skipping.remove(&marker.producer_id);
            } else if !skipping.contains(&batch.header.producer_id()) {
                rows.extend(rows_in(batch.bytes()));
            }
        }
        offset = slice.next_offset;
    }
    rows
}

/// Each key's last value, with its offset.
fn table(rows: impl IntoIterator<Item = Row>) -> BTreeMap<String, (i64, Option<String>)> {
    let mut table: BTreeMap<_, _> =
        rows.into_iter().map(|(offset, key, value)| (key, (offset, value))).collect();
    table.retain(|_, (_, value)| value.is_some());
    table
}

fn play(steps: Vec<Step>) {
    let mut rig = Rig::new(LogConfig { delete_retention_ms: 2, ..compacted() });
    let (mut committed, mut open) = (BTreeSet::<Row>::new(), BTreeMap::<i64, Vec<Row>>::new());
    for step in steps {
        rig.now_ms += 1;
        match step {
            Step::Put { key, tombstone } => {
                let (key, value) = (key.to_string(), (!tombstone).then_some("plain"));
                committed.insert(row(rig.put(&key, value), &key, value));
            }
            Step::PutInTransaction { producer, key } => {
                let offset = rig.put_in_transaction(producer, &key.to_string(), "txn");
                open.entry(producer).or_default().push(row(offset, &key.to_string(), Some("txn")));
            }
            Step::End { producer, commit } => {
                rig.end_transaction(producer, commit);
                committed.extend(open.remove(&producer).filter(|_| commit).unwrap_or_default());
            }
            Step::Compact { max_keys } => {
                rig.roll().unwrap();
                rig.compact_within(CompactionLimits { max_keys, ..rig.limits() }).unwrap();
            }
            Step::CrashInCompaction { step, seed } => {
                rig.checkpoint().unwrap();
                rig.disk.fail_from(step);
                let _ = rig.compact_within(rig.limits());
                rig.disk.heal();
                rig.power_cut(seed);
            }
            Step::Move => {
                let replica = rig.replica();
                assert!(replica.producers().zip(rig.producers()).all(|(new, old)| {
                    (new.id, new.last_sequence) == (old.id, old.last_sequence)
                }));
                rig = replica;
            }
        }
        let stable = rig.stable_offset(rig.end_offset());
        let first_open = open.values().map(|rows| rows[0].0).min();
        assert_eq!((stable, rig.damage()), (first_open.unwrap_or(rig.end_offset()), None));
        let seen = read_committed(&mut rig);
        assert!(seen.iter().all(|row| committed.contains(row)), "an aborted record was read");
        assert_eq!(table(seen), table(committed.iter().filter(|row| row.0 < stable).cloned()));
    }
}

proptest! {
    #![proptest_config(crate::model::seeded(100))]
    #[test]
    fn compaction_never_changes_what_a_committed_reader_ends_up_with(
        steps in prop::collection::vec(step(), 1..100),
    ) {
        play(steps);
    }
}
