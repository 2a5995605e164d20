use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::testing::{chain, id, segment};

fn of(offsets: Range<i64>, epochs: &[(i32, i64)], recorded: &[Arc<Segment>]) -> Lineage {
    Lineage::of(&LocalLog { offsets, epochs }, 0, recorded)
}

/// The term of the segment that each offset is read from.
fn readers_see(lineage: &Lineage) -> Vec<(i64, u64)> {
    let places = lineage.places(0..i64::MAX);
    places.flat_map(|it| it.offsets.map(move |offset| (offset, it.segment.id.term))).collect()
}

fn runs(parts: &[(Range<i64>, u64)]) -> Vec<(i64, u64)> {
    parts.iter().flat_map(|(offsets, term)| offsets.clone().map(|it| (it, *term))).collect()
}

/// Epoch 1 uploaded 0..30, and epoch 2 was elected with only 0..13 of that.
fn two_histories() -> Vec<Arc<Segment>> {
    [chain(1, None, 0, &[10, 20, 30]), chain(2, Some(id(1, 2)), 13, &[25])].concat()
}

#[test]
fn uploads_resume_where_the_leaders_epochs_part_from_the_uploaded_ones() {
    let lineage = of(0..40, &[(1, 0), (2, 13)], &chain(1, None, 0, &[10, 20, 30]));
    assert_eq!((lineage.offsets(), lineage.last_below(13)), (0..13, Some(id(1, 2))));
    assert_eq!(lineage.abandoned(), [id(1, 3)]);
}

#[test]
fn of_overlapping_segments_each_offset_is_read_once_and_from_the_leaders_own_history() {
    let new = of(25..40, &[(1, 0), (2, 13)], &two_histories());
    assert_eq!(readers_see(&new), runs(&[(0..13, 1), (13..25, 2)]));
    assert_eq!(new.epochs(), [(1, 0), (2, 13)]);
    let returned = of(30..35, &[(1, 0)], &two_histories());
    assert_eq!(readers_see(&returned), runs(&[(0..30, 1)]));
    assert_eq!(returned.abandoned(), [id(2, 1)]);
}

#[test]
fn retention_advances_over_an_overlap_and_keeps_what_another_history_needs() {
    let mut lineage = of(25..40, &[(1, 0), (2, 13)], &two_histories());
    let start = lineage.retained_from(Retention { ms: Some(100), bytes: None }, 0, 120);
    assert_eq!(start, 13);
    lineage.advance_start(start);
    lineage.advance_start(2);
    assert_eq!((lineage.offsets(), lineage.abandoned()), (13..25, &[id(1, 3), id(1, 2)][..]));
}

#[test]
fn bytes_count_once_though_both_tiers_have_them_or_a_segment_has_several_epochs() {
    let epochs = [(1, 0), (2, 3), (3, 6)];
    let recorded =
        [vec![segment(id(3, 0), None, &epochs, 10)], chain(3, Some(id(3, 0)), 10, &[20])];
    let lineage = of(0..25, &epochs, &recorded.concat());
    let start = |bytes| lineage.retained_from(Retention { ms: None, bytes: Some(bytes) }, 5, 0);
    assert_eq!([start(25), start(16), start(15), start(6), start(5)], [0, 0, 10, 10, 20]);
}

#[test]
fn a_huge_retention_keeps_everything_at_any_time() {
    let lineage = of(0..10, &[(1, 0)], &chain(1, None, 0, &[10]));
    let retention = Retention { ms: Some(i64::MAX - 1), bytes: Some(u64::MAX) };
    for now_ms in [i64::MIN, 0, i64::MAX] {
        assert_eq!(lineage.retained_from(retention, 0, now_ms), 0);
    }
}

#[test]
fn a_log_that_lost_its_checkpoint_still_goes_on_from_the_store() {
    let recorded = chain(1, None, 0, &[10, 20]);
    for epochs in [&[][..], &[(1, 20)], &[(2, 20)]] {
        assert_eq!(of(20..25, epochs, &recorded).offsets(), 0..20, "{epochs:?}");
    }
}

#[test]
fn a_leader_skips_ahead_only_if_that_costs_none_of_its_records() {
    let ahead = |offsets, epochs| {
        Lineage::ahead_of(&LocalLog { offsets, epochs }, 0, &two_histories()).map(|it| it.end)
    };
    assert_eq!(ahead(0..0, &[]), Some(25));
    assert_eq!(ahead(0..12, &[(1, 0)]), Some(25));
    assert_eq!(ahead(0..17, &[(1, 0), (3, 9)]), None);
    assert_eq!(ahead(0..17, &[(1, 0)]), None);
    assert_eq!(ahead(0..25, &[(1, 0), (2, 13)]), None);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..<_>::default() })]

    /// Each step elects any beginning of any earlier log, which writes and uploads some records.
    #[test]
    fn every_leader_reads_its_own_history_without_a_gap(
        steps in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8, prop::sample::Index)>(), 1..12),
    ) {
        // The epoch of each offset.
        let (mut logs, mut recorded) = (vec![Vec::<i32>::new()], Vec::new());
        let starts = |log: &[i32], from: usize| {
            let mut starts = Vec::from_iter(log.iter().copied().zip(0..).skip(from));
            starts.dedup_by_key(|it: &mut (i32, i64)| it.0);
            starts
        };
        for (epoch, (parent, kept, written, uploaded)) in (1..).zip(steps) {
            let mut log = parent.get(&logs).clone();
            log.truncate(kept.index(log.len() + 1));
            log.extend(vec![epoch; usize::from(written % 12) + 1]);
            let mut lineage = of(0..log.len() as i64, &starts(&log, 0), &recorded);
            let from = lineage.end as usize;
            let end = from + 1 + uploaded.index(log.len() - from);
            let previous = lineage.last_below(lineage.end);
            recorded.push(segment(id(epoch as u64, 1), previous, &starts(&log[..end], from), end as i64));
            lineage.push(recorded.last().unwrap().clone());
            // It comes back to lead after it has offloaded all that it uploaded.
            let returned = of(end as i64..log.len() as i64, &starts(&log, 0), &recorded);
            for lineage in [lineage, returned] {
                let epoch_at = |place: &Place, offset| place.segment.epoch_ranges().find(|it| it.1.contains(&offset)).unwrap().0;
                let read = lineage.places(0..i64::MAX).flat_map(|it| it.offsets.clone().map(move |offset| epoch_at(&it, offset)));
                prop_assert_eq!(&Vec::from_iter(read), &log[..end]);
            }
            logs.push(log);
        }
    }
}
