use evenkeel_metadata::{ClusterState, Entry as MetadataEntry, MetadataRecord};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::testing::{PARTITION, chain, id, segment};

fn cx(topics: &ClusterState, unix_ms: i64) -> Context<'_> {
    Context { monotonic_ms: 0, unix_ms, topics }
}

fn add(catalog: &mut Catalog, segment: &Arc<Segment>) -> Result<(), Fenced> {
    let SegmentId { term, serial, .. } = segment.id;
    catalog.change(PARTITION, term, Change { add: vec![segment.clone()], serial, ..<_>::default() })
}

fn unused(catalog: &Catalog, ids: &[SegmentId]) -> Vec<SegmentId> {
    catalog.unused(cx(&ClusterState::default(), 0), PARTITION, ids.to_vec())
}

fn replayed(catalog: &Catalog) -> Catalog {
    let mut copy = Catalog::default();
    for record in catalog.outbox.batches.iter().flat_map(|batch| &batch.records) {
        copy.replay(&record.key, record.value.as_deref()).unwrap();
    }
    copy
}

#[test]
fn a_later_claim_fences_an_earlier_one() {
    let mut catalog = Catalog::default();
    let old = catalog.claim(PARTITION, 1, None).unwrap().term;
    catalog.claim(PARTITION, 2, None).unwrap();
    assert_eq!(add(&mut catalog, &chain(old, None, 0, &[10])[0]), Err(Fenced(2)));
    assert_eq!(catalog.claim(PARTITION, 1, None), Err(Fenced(2)));
    assert_eq!(catalog.claim(PARTITION, 1, Some(3)), Err(Fenced(2)));
    assert!(catalog.claim(PARTITION, 1, Some(2)).unwrap().term > 2 << 32);
}

#[test]
fn recording_an_upload_twice_keeps_it_and_a_failed_attempt_is_garbage() {
    let mut catalog = Catalog::default();
    let term = catalog.claim(PARTITION, 0, None).unwrap().term;
    let [failed, kept, running] = [1, 2, 3].map(|it| segment(id(term, it), None, &[(0, 0)], 10));
    add(&mut catalog, &kept).unwrap();
    add(&mut catalog, &kept).unwrap();
    assert_eq!(unused(&catalog, &[failed.id, kept.id, running.id]), [failed.id]);
    assert!(add(&mut catalog, &failed).is_err());
    assert_eq!(catalog.claim(PARTITION, 0, None).unwrap().segments, [kept]);
}

#[test]
fn only_a_topic_that_is_known_to_be_deleted_loses_its_objects_and_that_is_remembered() {
    let (mut catalog, unaware) = (Catalog::default(), ClusterState::default());
    assert_eq!(unused(&catalog, &[id(1, 1)]), []);
    catalog.claim(PARTITION, 0, None).unwrap();
    add(&mut catalog, &chain(1, None, 0, &[10])[0]).unwrap();
    catalog.handle_timeouts(cx(&unaware, 0));
    assert_eq!(unused(&catalog, &[id(1, 1)]), []);

    let (mut aware, records) =
        (unaware.clone(), vec![MetadataRecord::TopicRemoved(PARTITION.topic)]);
    aware.apply(&MetadataEntry { base_version: 0, records }).unwrap();
    catalog.handle_timeouts(cx(&aware, 0));
    assert_eq!(unused(&replayed(&catalog), &[id(1, 1), id(9, 9)]), [id(1, 1), id(9, 9)]);
    catalog.handle_timeouts(cx(&unaware, DELETION_REMEMBERED_MS + 1));
    assert!(replayed(&catalog).partitions.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    /// Claims, uploads and trims of any term arrive in any order, and more than once.
    #[test]
    fn garbage_stays_garbage_and_the_log_replays_to_the_same(
        steps in prop::collection::vec((0..5_u8, 1..4_u64, 1..6_u64), 0..40),
    ) {
        let all = Vec::from_iter((1..4).flat_map(|term| (1..6).map(move |serial| id(term, serial))));
        let (mut catalog, mut garbage) = (Catalog::default(), Vec::new());
        for (kind, term, serial) in steps {
            let end = 10 * serial as i64;
            let _ = match kind {
                0 => catalog.claim(PARTITION, 0, None).map(drop),
                1 => catalog.change(PARTITION, term, Change { start: Some(end), ..<_>::default() }),
                _ => add(&mut catalog, &segment(id(term, serial), None, &[(0, end - 10)], end)),
            };
            let now = unused(&catalog, &all);
            prop_assert!(garbage.iter().all(|id| now.contains(id)));
            prop_assert_eq!(&unused(&replayed(&catalog), &all), &now);
            garbage = now;
        }
        prop_assert_eq!(replayed(&catalog).claim(PARTITION, 0, None), catalog.claim(PARTITION, 0, None));
    }
}
