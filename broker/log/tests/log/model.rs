//! Random histories, with crashes, against a list of batches.

use evenkeel_log::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::*;

/// The same cases on every run, unless `PROPTEST_CASES` asks for more.
pub fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |text| text.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

#[derive(Clone, Debug)]
enum Step {
    Append {
        producer: i64,
        records: usize,
        timestamp: i64,
    },
    FailedAppend,
    NewEpoch,
    Flush,
    Journal,
    /// Makes a job for the journal that runs only at the next step of this kind.
    SlowJournal,
    TrimJournal,
    /// A flush, by the journal or not, during which the disk fails after so many operations.
    FailedFlush(bool, u64),
    Checkpoint,
    /// Makes a checkpoint job that runs only at the next step of this kind.
    SlowCheckpoint,
    /// A checkpoint or a flush by syncs of the whole disk, with another step before one of those.
    Together(bool, u8, Box<Step>),
    /// Starts or stops deferring appends.
    Defer(bool),
    WriteDeferred,
    /// Deletes the log, and opens another of its name.
    Replace,
    Truncate(u8),
    AdvanceStart(u8),
    RestartAt(u8),
    Kill,
    Stop,
    PowerCut(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let together = (any::<bool>(), 0..3u8, simple_step())
        .prop_map(|(saves, turn, step)| Step::Together(saves, turn, step.into()));
    prop_oneof![12 => simple_step(), 1 => together]
}

fn simple_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => prop::bool::weighted(0.8).prop_map(Step::Defer),
        1 => Just(Step::WriteDeferred),
        1 => Just(Step::Replace),
        30 => (0..3i64, 1..4usize, 0..100i64)
            .prop_map(|(producer, records, timestamp)| Step::Append { producer, records, timestamp }),
        1 => Just(Step::FailedAppend),
        3 => Just(Step::NewEpoch),
        2 => Just(Step::Flush),
        20 => Just(Step::Journal),
        4 => Just(Step::SlowJournal),
        3 => Just(Step::TrimJournal),
        2 => (any::<bool>(), 0..5u64).prop_map(|(journal, skip)| Step::FailedFlush(journal, skip)),
        2 => Just(Step::Checkpoint),
        3 => Just(Step::SlowCheckpoint),
        3 => any::<u8>().prop_map(Step::Truncate),
        1 => any::<u8>().prop_map(Step::AdvanceStart),
        1 => any::<u8>().prop_map(Step::RestartAt),
        1 => Just(Step::Kill),
        1 => Just(Step::Stop),
        3 => any::<u64>().prop_map(Step::PowerCut),
    ]
}

#[derive(Debug)]
struct Written {
    offsets: std::ops::Range<i64>,
    value: String,
    epoch: i32,
    timestamp: i64,
    producer: i64,
    last_sequence: i32,
}

struct History {
    rig: Rig,
    /// Every batch since the log last started over, hidden or not.
    batches: Vec<Written>,
    origin: i64,
    slow_job: Option<FlushJob>,
    slow_journal_job: Option<JournalJob>,
}

impl History {
    fn last_sequence(&self, producer: i64) -> Option<i32> {
        self.batches
            .iter()
            .rfind(|batch| batch.producer == producer)
            .map(|batch| batch.last_sequence)
    }

    fn append(&mut self, producer: i64, records: usize, timestamp: i64, value: String) {
        let sequence = self.last_sequence(producer).map_or(0, |last| last + 1);
        let batch = batch_of(
            plain().producer(producer, 0, sequence),
            timestamp,
            &vec![("k", Some(&*value)); records],
        );
        let appended = self.rig.append(&batch).unwrap();
        let (offsets, epoch) = (appended.base_offset..appended.end_offset, self.rig.epoch);
        let last_sequence = sequence + records as i32 - 1;
        self.batches.push(Written { offsets, value, epoch, timestamp, producer, last_sequence });
    }

    fn take(&mut self, number: usize, step: Step) {
        let rig = &mut self.rig;
        let (start, end) = (rig.start_offset(), rig.end_offset());
        let within = |share: u8| start + (end - start) * i64::from(share) / 255;
        match step {
            Step::Append { producer, records, timestamp } => {
                self.append(producer, records, timestamp, format!("{number:03}"));
            }
            Step::FailedAppend => {
                rig.disk.fail_from(0);
                let (batch, epoch) = (batch_of(plain(), 0, &[("lost", None)]), rig.epoch);
                assert!(rig.append_as_leader(&batch, epoch, 1000).is_err());
                rig.disk.heal();
            }
            Step::NewEpoch => rig.epoch += 1,
            Step::Flush => rig.flush().unwrap(),
            Step::Journal => {
                rig.flush_by_journal().unwrap();
                assert_eq!(rig.flushed_offset(), end);
            }
            Step::SlowJournal => match self.slow_journal_job.take() {
                Some(job) => rig.run_journal_job(job).unwrap(),
                None => self.slow_journal_job = rig.journal_job(),
            },
            Step::TrimJournal => rig.journal.trim().unwrap(),
            Step::FailedFlush(by_journal, skip) => {
                rig.disk.fail_once(skip);
                let _ = if by_journal { rig.flush_by_journal() } else { rig.flush() };
                rig.disk.heal();
            }
            Step::Checkpoint => rig.checkpoint().unwrap(),
            Step::SlowCheckpoint => match self.slow_job.take() {
                Some(job) => rig.finish_flush(job.run()).unwrap(),
                None => self.slow_job = rig.checkpoint_job(),
            },
            Step::Together(saves, turn, step) => self.together(number, saves, turn, *step),
            Step::Defer(defers) => rig.defers = defers,
            Step::WriteDeferred => {
                rig.journal.set_memory(0);
                rig.write_job().into_iter().for_each(WriteJob::run);
                rig.journal.set_memory(1 << 20);
            }
            Step::Replace => {
                rig.delete().unwrap().run().unwrap();
                rig.reopen(false);
                (self.batches, self.origin) = (Vec::new(), 0);
                // Until it has made something durable, a crash may bring the other back.
                self.append(0, 1, 0, format!("{number:03}"));
                self.take(
                    number,
                    if number.is_multiple_of(2) { Step::Journal } else { Step::Flush },
                );
            }
            Step::Truncate(share) => {
                rig.truncate_to(within(share)).unwrap();
                self.batches.retain(|batch| batch.offsets.end <= within(share));
            }
            Step::AdvanceStart(share) => rig.advance_start(within(share)),
            Step::RestartAt(offset) => {
                rig.restart_at(offset.into()).unwrap();
                (self.batches, self.origin) = (Vec::new(), offset.into());
            }
            Step::Kill | Step::Stop | Step::PowerCut(_) => self.crash(step),
        }
    }

    fn together(&mut self, number: usize, saves: bool, turn: u8, step: Step) {
        let job = if saves { self.rig.checkpoint_job() } else { self.rig.flush_job() };
        let dies = matches!(step, Step::Kill | Step::Stop | Step::PowerCut(_));
        let mut turns = 0..;
        let results = FlushJob::run_together(Vec::from_iter(job), || {
            let has_turn = turns.next() == Some(turn);
            if has_turn {
                self.take(number, step.clone());
            }
            !(has_turn && dies) && self.rig.journal.sync_disk()
        });
        results.into_iter().flatten().for_each(|flushed| self.rig.finish_flush(flushed).unwrap());
    }

    fn crash(&mut self, how: Step) {
        let rig = &mut self.rig;
        let (starts, flushed) =
            (rig.durable_start_offset()..=rig.start_offset(), rig.flushed_offset());
        (self.slow_job, self.slow_journal_job) = (None, None);
        let has_deferred = rig.journal.deferred_bytes() > 0;
        match how {
            Step::Stop => rig.restart_cleanly(),
            Step::PowerCut(seed) => rig.power_cut(seed),
            _ => rig.restart(),
        }
        assert!(rig.end_offset() >= flushed);
        if matches!(how, Step::PowerCut(_)) || has_deferred && matches!(how, Step::Kill) {
            self.batches.retain(|batch| batch.offsets.end <= rig.end_offset());
        }
        assert!(starts.contains(&rig.start_offset()));
    }

    fn check(&mut self, probe: i64) {
        let (start, end) = (self.rig.start_offset(), self.rig.end_offset());
        assert_eq!(end, self.batches.last().map_or(self.origin, |batch| batch.offsets.end));
        for producer in 0..3 {
            assert_eq!(
                self.rig.producer(producer).map(|p| p.last_sequence),
                self.last_sequence(producer)
            );
        }
        let rig = &mut self.rig;
        let records = || self.batches.iter().flat_map(|b| b.offsets.clone().map(move |o| (o, b)));
        let records = || records().filter(|(offset, _)| *offset >= start);
        let rows: Vec<Row> =
            records().map(|(offset, b)| row(offset, "k", Some(&b.value))).collect();
        assert_eq!((rig.damage(), rig.rows()), (None, rows));
        assert!(records().all(|(offset, batch)| rig.epoch_at(offset) == Some(batch.epoch)));

        let below = end - probe % 3;
        let visible = || records().filter(|(offset, _)| *offset < below);
        let first_at =
            |time| visible().find(|(_, batch)| batch.timestamp >= time).map(|(offset, _)| offset);
        assert_eq!(
            rig.offset_for_time(probe, below).unwrap().map(|found| found.offset),
            first_at(probe)
        );
        let latest = visible().map(|(_, batch)| batch.timestamp).max().and_then(first_at);
        assert_eq!(rig.offset_of_max_time(below).unwrap().map(|found| found.offset), latest);
    }
}

proptest! {
    #![proptest_config(seeded(200))]
    #[test]
    fn a_log_agrees_with_a_list_of_its_batches(
        steps in prop::collection::vec(step(), 1..120),
        segment_bytes in prop::sample::select(&[400, 4000][..]),
    ) {
        let rig = Rig::new(LogConfig { segment_bytes, ..small() });
        let mut history = History { rig, batches: Vec::new(), origin: 0, slow_job: None, slow_journal_job: None };
        for (number, step) in steps.into_iter().enumerate() {
            history.take(number, step);
            history.check(number as i64 * 37 % 101);
        }
    }
}
