//! Known ways to tear a transaction or leave it hanging, each played step by step.

use evenkeel_metadata::{BrokerId, PartitionId, TRANSACTION_STATE_TOPIC};
use evenkeel_sim::{Ask, Envelope, Message, Protocol, Setup, Talk, Violation, World};

type Played = Result<(), Violation>;

const A: BrokerId = 0;
const B: BrokerId = 1;
const C: BrokerId = 2;
const D: BrokerId = 3;
const CONTROLLER: BrokerId = 4;
/// Long enough for every message that can arrive to do so, and too short for a retry.
const MOMENT_MS: u64 = 200;
const PRODUCER: usize = 0;

/// One producer, two partitions that A and B lead, and a coordinator on D.
struct Play {
    world: World,
    partitions: [PartitionId; 2],
    home: PartitionId,
}

impl Play {
    fn new(protocol: Protocol) -> Result<Self, Violation> {
        let voters = vec![CONTROLLER];
        let mut world =
            World::new(Setup { seed: 1, brokers: 5, voters, config: vec![], trace: true })?;
        let topic = world.create_topic("orders", &[vec![A, B, C], vec![B, C, A]], None)?;
        let state = world.create_topic(TRANSACTION_STATE_TOPIC, &[vec![D, C, B]], None)?;
        world.run_for(1000)?;
        world.add_producer("shop", protocol);
        let partitions = [0, 1].map(|index| PartitionId { topic, index });
        let mut play = Self { world, partitions, home: PartitionId { topic: state, index: 0 } };
        play.until_answered()?;
        Ok(play)
    }

    fn until_answered(&mut self) -> Played {
        self.world.run_until("the producer has its answers", |world| world.is_idle(PRODUCER))?;
        self.world.run_for(MOMENT_MS)
    }

    fn begin(&mut self) {
        assert!(self.world.begin_transaction(PRODUCER, &self.partitions).is_some());
    }

    fn write(&mut self) -> Played {
        self.begin();
        self.until_answered()
    }

    fn commit(&mut self) -> Played {
        self.world.commit_transaction(PRODUCER);
        self.until_answered()
    }

    fn abort(&mut self) -> Played {
        self.world.abort_transaction(PRODUCER, false);
        self.until_answered()
    }

    /// Does `act`, and keeps back what it leads to that `picks` picks. Retries get through.
    fn hold_first(&mut self, picks: fn(&Talk) -> bool, act: impl FnOnce(&mut Self)) -> Played {
        let is_picked = move |sent: &Envelope| matches!(&sent.message, Message::Transaction(talk) if picks(talk));
        self.world.hold(is_picked);
        act(self);
        self.world.run_for(MOMENT_MS)?;
        self.world.stop_holding();
        assert!(self.world.held() > 0);
        Ok(())
    }

    fn release(&mut self) -> Played {
        self.world.release();
        self.world.run_for(MOMENT_MS)
    }

    /// Of the first partition, on its leader.
    fn log_end(&self) -> Option<i64> {
        let leader = self.world.partition(self.partitions[0]).leader?;
        Some(self.world.replica(leader, self.partitions[0])?.log().end_offset())
    }

    /// Heals the cluster, and expects this many records to be read of each transaction.
    fn end_with(mut self, read: &[usize]) -> Played {
        self.world.heal()?;
        assert_eq!((self.world.excused(), &self.world.records_read()[..]), (0, read));
        Ok(())
    }
}

fn is_write(talk: &Talk) -> bool {
    matches!(talk, Talk::Call(call) if matches!(call.ask, Ask::Write { .. }))
}

fn is_end(talk: &Talk) -> bool {
    matches!(talk, Talk::Call(call) if matches!(call.ask, Ask::End { .. }))
}

fn is_marker(talk: &Talk) -> bool {
    matches!(talk, Talk::Mark(..))
}

fn commit(play: &mut Play) {
    play.world.commit_transaction(PRODUCER);
}

#[test]
fn r19_a_write_that_arrives_after_its_abort_is_refused() -> Played {
    for protocol in [Protocol::V1, Protocol::V2] {
        let mut play = Play::new(protocol)?;
        play.hold_first(is_write, Play::begin)?;
        // Before the producer takes a new epoch, which alone would shut the write out.
        play.world.hold(|sent| {
            matches!(sent.message, Message::Transaction(Talk::Call(call)) if call.ask == Ask::Init)
        });
        play.world.abort_transaction(PRODUCER, false);
        play.world.run_for(MOMENT_MS)?;
        let before = play.log_end();
        play.world
            .release_only(|sent| matches!(&sent.message, Message::Transaction(it) if is_write(it)));
        play.world.run_for(MOMENT_MS)?;
        assert_eq!(play.log_end(), before);
        play.end_with(&[0])?;
    }
    Ok(())
}

#[test]
fn r19_a_write_that_was_verified_before_its_abort_is_refused_after_it() -> Played {
    let mut play = Play::new(Protocol::V1)?;
    play.hold_first(|talk| matches!(talk, Talk::Enrolled { .. }), Play::begin)?;
    play.abort()?;
    play.release()?;
    assert_eq!(play.log_end(), Some(1), "only the marker");
    play.end_with(&[0])
}

/// The first copy of an EndTxn arrives in the middle of the next transaction, which is then aborted.
fn play_a_late_end(protocol: Protocol) -> Played {
    let mut play = Play::new(protocol)?;
    play.world.allow_late_ends();
    play.write()?;
    play.hold_first(is_end, commit)?;
    play.until_answered()?;
    play.write()?;
    play.release()?;
    play.abort()?;
    play.end_with(&[2, 0])
}

#[test]
fn r20_a_late_end_does_not_end_the_next_transaction() -> Played {
    play_a_late_end(Protocol::V2)
}

#[test]
fn r20_the_first_generation_stays_exposed_and_the_checker_sees_it() {
    let violation = play_a_late_end(Protocol::V1).err().map(|violation| violation.what);
    assert_eq!(violation.as_deref(), Some("transaction 1 was read, though nobody committed it"));
}

#[test]
fn r20_a_late_marker_does_not_end_the_next_transaction() -> Played {
    let mut play = Play::new(Protocol::V1)?;
    play.write()?;
    play.hold_first(is_marker, commit)?;
    play.write()?;
    play.release()?;
    assert_eq!(play.log_end(), Some(3));
    play.abort()?;
    play.end_with(&[2, 0])
}

#[test]
fn r20_nor_does_it_when_the_leader_has_restarted_since() -> Played {
    let mut play = Play::new(Protocol::V1)?;
    let first = play.partitions[0];
    play.write()?;
    play.hold_first(is_marker, commit)?;
    play.world.run_until("the commit is read", |world| world.records_read() == [2])?;
    play.world.kill(A);
    play.world.start(A);
    play.world.run_for(3000)?;
    play.world.elect(first, evenkeel_metadata::Election::Preferred);
    play.world.run_until("A leads again", |world| world.partition(first).leader == Some(A))?;
    play.write()?;
    play.release()?;
    play.abort()?;
    play.end_with(&[2, 0])
}

#[test]
fn r21_a_partition_counts_as_added_only_once_that_is_replicated() -> Played {
    for protocol in [Protocol::V1, Protocol::V2] {
        let mut play = Play::new(protocol)?;
        let home = play.home;
        play.world.hold(move |sent| matches!(sent.message, Message::Answer(id, ..) if id == home));
        play.begin();
        play.world.run_for(1000)?;
        assert_eq!(play.log_end(), Some(0));
        play.world.kill(D);
        play.world.stop_holding();
        play.commit()?;
        play.end_with(&[2])?;
    }
    Ok(())
}

#[test]
fn r21_a_new_coordinator_finishes_a_commit_and_the_old_ones_markers_are_fenced() -> Played {
    let mut play = Play::new(Protocol::V1)?;
    play.write()?;
    play.hold_first(is_marker, commit)?;
    assert_eq!((play.world.transactions(), play.world.records_read()), ((1, 1), vec![0]));
    play.world.kill(D);
    play.world.run_until("the commit is read", |world| world.records_read() == [2])?;
    play.write()?;
    play.release()?;
    play.abort()?;
    play.end_with(&[2, 0])
}

#[test]
fn r22_a_sequence_that_is_used_again_after_an_abort_is_no_duplicate() -> Played {
    let mut play = Play::new(Protocol::V1)?;
    let answers_a_write =
        |talk: &Talk| matches!(talk, Talk::Reply(call, _) if is_write(&Talk::Call(*call)));
    play.hold_first(answers_a_write, Play::begin)?;
    assert_eq!(play.log_end(), Some(1));
    play.world.abort_transaction(PRODUCER, true);
    play.until_answered()?;
    // The producer is refused, so it aborts and takes a new epoch.
    play.write()?;
    play.commit()?;
    play.write()?;
    play.commit()?;
    play.end_with(&[0, 0, 2])
}

#[test]
fn a_transaction_whose_producer_is_gone_times_out() -> Played {
    let mut play = Play::new(Protocol::V2)?;
    play.write()?;
    play.world.kill(D);
    play.end_with(&[0])
}
