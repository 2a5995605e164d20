//! Known ways to lose or fork acknowledged data, each played step by step.
//!
//! The checker watches every step, as in a random run. A scenario's own assertions show that it
//! reached the dangerous moment, and what came of it.

use evenkeel_metadata::{BrokerId, Election, PartitionChange, PartitionId, Request, Wait};
use evenkeel_sim::{Envelope, Message, Setup, Violation, World, run_seed};

type Played = Result<(), Violation>;

const A: BrokerId = 0;
const B: BrokerId = 1;
const C: BrokerId = 2;
const D: BrokerId = 3;
/// The only voter. It holds no replica, so the others can all fail at once.
const CONTROLLER: BrokerId = 4;
/// Long enough for every message that can arrive to do so, and too short for any timeout.
const MOMENT_MS: u64 = 200;
const CACHING: (&str, &str) = ("write.caching", "true");

/// One partition on A, B and C, with a minimum ISR of 2, which A leads.
struct Play {
    world: World,
    id: PartitionId,
}

impl Play {
    fn new() -> Result<Self, Violation> {
        Self::with(&[A, B, C], 2, &[])
    }

    fn with(
        replicas: &[BrokerId],
        min_isr: usize,
        config: &[(&str, &str)],
    ) -> Result<Self, Violation> {
        let config = config.iter().chain(&[("replica.lag.time.max.ms", "5000")]);
        let config = config.map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let mut world = World::new(Setup {
            seed: 1,
            brokers: 5,
            voters: vec![CONTROLLER],
            config,
            trace: true,
        })?;
        let topic = world.create_topic("orders", &[replicas.to_vec()], Some(min_isr))?;
        world.run_for(1000)?;
        Ok(Self { world, id: PartitionId { topic, index: 0 } })
    }

    /// Writes records one by one with acks=all, and waits for each answer.
    fn commit(&mut self, records: u64) -> Played {
        for _ in 0..records {
            let before = self.acknowledged();
            self.world.produce(self.id, 0, 1);
            self.world
                .run_until("a write is acknowledged", |world| world.acknowledged().0 > before)?;
        }
        Ok(())
    }

    /// Sends one record with acks=all from another producer, which goes on retrying.
    fn attempt(&mut self) -> Played {
        self.world.produce(self.id, 1, 1);
        self.world.run_for(MOMENT_MS)
    }

    fn scribble(&mut self, on: BrokerId, records: u8) -> Played {
        (0..records).for_each(|_| self.world.produce_carelessly(self.id, on, 1));
        self.world.run_for(MOMENT_MS)
    }

    fn acknowledged(&self) -> u64 {
        self.world.acknowledged().0
    }

    /// A replica's log end and high watermark.
    fn ends(&self, broker: BrokerId) -> Option<(i64, i64)> {
        self.world
            .replica(broker, self.id)
            .map(|replica| (replica.log().end_offset(), replica.high_watermark()))
    }

    fn log_end(&self, broker: BrokerId) -> Option<i64> {
        self.ends(broker).map(|(log_end, _)| log_end)
    }

    fn leader(&self) -> Option<BrokerId> {
        self.world.partition(self.id).leader
    }

    fn until_led_by(&mut self, leader: BrokerId) -> Played {
        let id = self.id;
        self.world.run_until("the expected broker leads", |world| {
            world.partition(id).leader == Some(leader)
                && world.replica(leader, id).is_some_and(|r| r.is_leader())
        })
    }

    fn until_isr(&mut self, isr: &[BrokerId]) -> Played {
        let id = self.id;
        self.world.run_until("the ISR is as expected", |world| {
            let actual = world.partition(id).isr;
            actual.len() == isr.len() && isr.iter().all(|member| actual.contains(member))
        })?;
        self.world.run_for(MOMENT_MS)
    }

    /// Stops all copying to these brokers, until a release.
    fn starve(&mut self, brokers: &'static [BrokerId]) {
        self.world
            .hold(|sent| brokers.contains(&sent.to) && matches!(sent.message, Message::Answer(..)));
    }

    /// Commits records that B and C hold, but whose high watermark they never hear of.
    fn commit_unannounced(&mut self, records: u8) -> Played {
        let end = self.log_end(A).unwrap_or(0);
        self.world.hold(move |sent| matches!(&sent.message, Message::Answer(_, answer, _) if answer.log_end > end));
        let before = self.acknowledged();
        self.world.produce(self.id, 0, records);
        self.world
            .run_until("the write is acknowledged", |world| world.acknowledged().0 > before)?;
        self.world.run_for(MOMENT_MS)?;
        self.world.stop_holding();
        Ok(())
    }

    /// Heals the cluster, and expects this many records on it, with no loss excused.
    fn end_with(mut self, records: i64) -> Played {
        self.world.heal()?;
        assert_eq!(self.world.excused(), 0);
        let written_by_healing = 1;
        assert_eq!(
            self.leader().and_then(|leader| self.log_end(leader)),
            Some(records + written_by_healing)
        );
        Ok(())
    }
}

fn asks_for_an_isr(sent: &Envelope) -> bool {
    let Message::Request(Request::AlterPartitions { changes, .. }) = &sent.message else {
        return false;
    };
    changes.iter().any(|asked| matches!(asked.change, PartitionChange::Isr(_)))
}

#[test]
fn r01_a_restarted_follower_keeps_what_lies_above_its_high_watermark() -> Played {
    let mut play = Play::new()?;
    play.commit_unannounced(1)?;
    assert_eq!(play.ends(B), Some((1, 0)));
    play.starve(&[B, C]);
    play.world.kill(C);
    play.until_isr(&[A, B])?;
    play.world.stop(B);
    play.until_isr(&[A])?;
    play.world.kill(A);
    play.world.start(B);
    play.until_led_by(B)?;
    assert_eq!(play.log_end(B), Some(1));
    play.end_with(1)
}

#[test]
fn r02_logs_of_one_length_with_different_records_become_one() -> Played {
    let mut play = Play::new()?;
    play.commit(1)?;
    play.starve(&[B, C]);
    play.scribble(A, 1)?;
    play.world.kill(A);
    play.until_led_by(B)?;
    play.scribble(B, 1)?;
    assert_eq!(play.log_end(B), Some(2));
    play.end_with(2)
}

#[test]
fn r03_a_follower_cuts_an_epoch_that_its_leader_never_saw() -> Played {
    let mut play = Play::new()?;
    play.commit(10)?;
    play.starve(&[A, B, C]);
    play.scribble(A, 10)?;
    play.world.kill(C);
    play.until_isr(&[A, B])?;
    play.world.pause(A);
    play.until_led_by(B)?;
    play.scribble(B, 5)?;
    play.world.pause(B);
    play.world.resume(A);
    play.until_led_by(A)?;
    assert_eq!((play.log_end(A), play.log_end(B)), (Some(20), Some(15)));
    play.end_with(20)
}

#[test]
fn r04_a_leader_that_has_written_nothing_still_gives_a_point_to_cut_at() -> Played {
    let mut play = Play::new()?;
    play.commit(3)?;
    play.starve(&[A, B, C]);
    play.world.kill(A);
    play.until_led_by(B)?;
    play.scribble(B, 2)?;
    play.world.kill(B);
    play.until_led_by(C)?;
    play.world.release();
    play.world.start(B);
    play.until_isr(&[B, C])?;
    assert_eq!(play.log_end(B), Some(3));
    play.end_with(3)
}

#[test]
fn r05_a_forked_tail_counts_for_nothing_and_a_stale_answer_is_dropped() -> Played {
    let mut play = Play::new()?;
    play.starve(&[A, B, C]);
    play.scribble(A, 5)?;
    play.world.pause(A);
    play.until_led_by(B)?;
    play.attempt()?;
    play.world.resume(A);
    play.world.run_for(1000)?;
    assert_eq!((play.log_end(A), play.ends(B)), (Some(5), Some((1, 0))));
    assert!(!play.world.partition(play.id).isr.contains(&A));
    assert!(play.world.held() > 0, "A's answers from its own epoch are still to arrive");
    play.end_with(1)
}

#[test]
fn r06_a_leader_that_is_cut_off_acknowledges_nothing() -> Played {
    let mut play = Play::with(&[A, B, C], 1, &[])?;
    play.world.isolate(A);
    play.world.hold(|sent| sent.to != A && matches!(sent.message, Message::Produce(_)));
    play.attempt()?;
    play.world.run_for(20_000)?;
    assert!(play.world.replica(A, play.id).is_some_and(|replica| replica.is_leader()));
    assert_eq!((play.leader(), play.ends(A), play.acknowledged()), (Some(B), Some((1, 0)), 0));
    play.end_with(1)
}

#[test]
fn r07_a_leader_waits_for_a_member_that_it_may_have_added() -> Played {
    let mut play = Play::new()?;
    play.world.kill(C);
    play.until_isr(&[A, B])?;
    play.world.hold(asks_for_an_isr);
    play.world.start(C);
    play.world.run_until("A asks to add C", |world| world.held() > 0)?;
    play.world.release();
    play.world.cut_link(CONTROLLER, A);
    play.starve(&[C]);
    play.until_isr(&[A, B, C])?;
    play.attempt()?;
    assert_eq!((play.log_end(B), play.log_end(C), play.acknowledged()), (Some(1), Some(0), 0));
    play.end_with(1)
}

#[test]
fn r08_reaching_a_new_leaders_high_watermark_is_not_enough_to_join() -> Played {
    let mut play = Play::new()?;
    play.commit(5)?;
    play.world.run_for(MOMENT_MS)?;
    play.world.kill(C);
    play.until_isr(&[A, B])?;
    play.commit_unannounced(5)?;
    play.world.kill(A);
    play.until_led_by(B)?;
    play.starve(&[C]);
    play.world.start(C);
    play.world.run_for(3000)?;
    assert_eq!((play.ends(B), play.log_end(C)), (Some((10, 5)), Some(5)));
    assert_eq!(play.world.partition(play.id).isr, [B]);
    play.end_with(10)
}

#[test]
fn r09_a_late_request_cannot_add_a_broker_that_has_since_been_wiped() -> Played {
    let mut play = Play::new()?;
    play.commit(3)?;
    play.world.kill(B);
    play.until_isr(&[A, C])?;
    play.world.hold(asks_for_an_isr);
    play.world.start(B);
    play.world.run_until("A asks to add B", |world| world.held() > 0)?;
    play.world.wipe(B);
    play.world.cut_link(A, B);
    play.world.start(B);
    let id = play.id;
    play.world.run_until("B is back", |world| {
        world.replica(B, id).is_some() && world.metadata().is_active(B)
    })?;
    play.world.release();
    play.world.run_for(MOMENT_MS)?;
    assert_eq!((play.world.partition(id).isr, play.log_end(B)), (vec![A, C], Some(0)));
    play.end_with(3)
}

#[test]
fn r10_the_last_replica_standing_does_not_lead_again_after_losing_power() -> Played {
    let mut play = Play::with(&[A, B, C], 2, &[CACHING])?;
    play.commit(20)?;
    play.world.pause(C);
    play.until_isr(&[A, B])?;
    play.commit(5)?;
    play.world.pause(B);
    play.until_isr(&[A])?;
    play.world.cut_power(A);
    play.world.start(A);
    play.world.resume(C);
    play.world.run_for(10_000)?;
    assert_eq!(play.world.metadata().wait(play.id), Some(Wait::AnyOf(vec![B])));
    play.world.resume(B);
    play.until_led_by(B)?;
    play.end_with(25)
}

#[test]
fn r11_a_new_leader_shows_no_end_offset_that_could_go_back() -> Played {
    let mut play = Play::new()?;
    play.commit_unannounced(10)?;
    play.world.hold(|sent| matches!(sent.message, Message::Position(..) | Message::Answer(..)));
    play.world.kill(A);
    play.until_led_by(B)?;
    assert_eq!(play.ends(B), Some((10, 0)));
    assert!(play.world.replica(B, play.id).is_some_and(|replica| !replica.knows_all_commits()));
    play.end_with(10)
}

#[test]
fn r12_a_deposed_leader_does_not_acknowledge_a_write_whose_offset_another_took() -> Played {
    let mut play = Play::new()?;
    play.world.isolate(A);
    play.attempt()?;
    play.world.hold(|sent| sent.to != A && matches!(sent.message, Message::Produce(_)));
    play.until_led_by(B)?;
    play.world.stop_holding();
    play.scribble(B, 1)?;
    play.world.hold(|sent| matches!(sent.message, Message::Produce(_)));
    let before = play.acknowledged();
    play.world.mend_links();
    play.until_isr(&[A, B, C])?;
    assert_eq!(play.ends(A), play.ends(B));
    assert_eq!(play.acknowledged(), before);
    play.end_with(2)
}

#[test]
fn r13_neither_a_waiting_write_nor_its_retry_is_acknowledged_with_one_copy() -> Played {
    let mut play = Play::new()?;
    play.starve(&[B, C]);
    play.attempt()?;
    play.until_isr(&[A])?;
    play.world.run_for(2000)?;
    assert_eq!((play.ends(A), play.acknowledged()), (Some((1, 0)), 0));
    play.end_with(1)
}

#[test]
fn r14_a_batch_that_was_cut_off_is_no_duplicate_when_it_comes_again() -> Played {
    let mut play = Play::new()?;
    play.world.isolate(A);
    play.attempt()?;
    assert_eq!(play.log_end(A), Some(1));
    play.world.hold(|sent| matches!(sent.message, Message::Produce(_)));
    play.until_led_by(B)?;
    play.world.mend_links();
    play.until_isr(&[A, B, C])?;
    play.world.elect(play.id, Election::Preferred);
    play.until_led_by(A)?;
    assert_eq!(play.log_end(A), Some(0));
    play.end_with(1)
}

#[test]
fn r15_a_clean_stop_vouches_for_nothing_that_happens_after_the_next_start() -> Played {
    let mut play = Play::new()?;
    play.commit(40)?;
    play.starve(&[B, C]);
    play.scribble(A, 40)?;
    play.world.stop(A);
    play.until_led_by(B)?;
    play.world.release();
    play.commit(10)?;
    play.world.start(A);
    play.until_isr(&[A, B, C])?;
    play.world.cut_power(A);
    play.end_with(50)
}

#[test]
fn r16_a_move_keeps_the_old_replicas_until_the_new_are_in_sync() -> Played {
    let mut play = Play::with(&[A, B], 2, &[])?;
    play.commit(5)?;
    play.starve(&[D]);
    play.world.reassign(play.id, Some(vec![C, D]));
    play.world.run_for(10_000)?;
    assert_eq!((play.log_end(A), play.log_end(B)), (Some(5), Some(5)));

    // B hears that it was removed only after it has been added again.
    play.world.release();
    play.world.hold(|sent| sent.to == B && matches!(sent.message, Message::Metadata { .. }));
    play.until_led_by(C)?;
    play.world.reassign(play.id, Some(vec![C, D, B]));
    play.commit(5)?;
    play.end_with(10)
}

#[test]
fn r17_a_broker_that_missed_a_topics_deletion_serves_none_of_its_records() -> Played {
    let mut play = Play::new()?;
    play.commit(5)?;
    play.world.kill(B);
    play.world.delete_topic(play.id.topic);
    play.id.topic = play.world.create_topic("orders", &[vec![A, B, C]], Some(2))?;
    play.commit(2)?;
    play.end_with(2)
}

#[test]
fn when_the_leader_dies_the_longest_log_leads_and_ties_go_by_replica_order() -> Played {
    for (short, winner) in [(&[B][..], C), (&[C], B), (&[], B)] {
        let mut play = Play::new()?;
        play.commit(95)?;
        play.world.run_for(MOMENT_MS)?;
        play.starve(short);
        play.scribble(A, 5)?;
        play.world.kill(A);
        play.until_led_by(winner)?;
        assert_eq!(play.log_end(winner), Some(100));
        play.end_with(100)?;
    }
    Ok(())
}

#[test]
fn a_cancel_does_not_drop_the_second_copy_of_acknowledged_records() -> Played {
    let mut play = Play::with(&[A, B], 2, &[])?;
    play.world.kill(B);
    play.world.kill(D);
    play.world.reassign(play.id, Some(vec![C, D]));
    play.until_isr(&[A, C])?;
    play.commit(5)?;
    play.world.reassign(play.id, None);
    play.world.run_for(MOMENT_MS)?;
    assert_eq!(play.log_end(C), Some(5));
    play.world.wipe(A);
    play.end_with(5)
}

#[test]
fn a_planned_stop_loses_nothing_even_at_acks_1() -> Played {
    let mut play = Play::new()?;
    play.starve(&[B, C]);
    play.scribble(A, 10)?;
    play.world.stop(A);
    play.world.run_for(2000)?;
    assert_eq!(play.leader(), Some(A), "its successor still lacks those");
    play.world.release();
    play.until_led_by(B)?;
    play.end_with(10)
}

#[test]
fn every_broker_can_lose_power_at_once() -> Played {
    for config in [&[][..], &[CACHING, ("log.flush.interval.messages", "1")]] {
        let mut play = Play::with(&[A, B, C], 2, config)?;
        play.commit(20)?;
        play.world.stall_disk(C);
        play.attempt()?;
        assert_eq!((play.log_end(C), play.acknowledged()), (Some(21), 20));
        play.world.brokers().for_each(|id| play.world.cut_power(id));
        play.end_with(21)?;
    }
    Ok(())
}

#[test]
fn synced_records_survive_a_move_and_a_power_cut_with_write_caching() -> Played {
    let mut play = Play::with(&[A], 1, &[CACHING])?;
    play.commit(20)?;
    let id = play.id;
    play.world.run_until("the records are synced", |world| {
        world.replica(A, id).is_some_and(|replica| replica.log().flushed_offset() == 20)
    })?;
    play.world.stall_disk(B);
    play.world.reassign(id, Some(vec![B]));
    play.world.run_for(10_000)?;
    assert_eq!((play.leader(), play.log_end(B)), (Some(A), Some(20)));
    play.world.resume(B);
    play.until_led_by(B)?;
    play.world.cut_power(B);
    play.world.heal()?;
    assert_eq!(play.log_end(B), Some(21));
    Ok(())
}

#[test]
fn a_seed_replays_the_same_run() -> Played {
    assert_eq!(run_seed(7, false)?, run_seed(7, false)?);
    assert_ne!(run_seed(7, false)?, run_seed(8, false)?);
    Ok(())
}
