//! Ways to tear a transaction, or leave it hanging. A leads the partition, and D coordinates.

use std::time::Duration;

use evenkeel_peer::Channel;
use tokio::time::timeout;

use super::stage::*;
use super::{Scenario, scenarios};
use crate::client::TopicPartition;
use crate::network::{CLIENTS, Route, traffic};
use crate::topics::Topic;
use crate::workloads::transactions::{Protocol, Transactor};
use crate::world::World;

pub const ALL: &[Scenario] = scenarios![
    a_write_that_arrives_after_its_abort_is_refused,
    so_is_one_of_the_second_protocol,
    a_write_to_a_partition_that_was_not_added_is_refused,
    a_write_that_was_verified_before_its_abort_is_refused_after_it,
    a_late_end_does_not_end_the_next_transaction,
    a_late_marker_does_not_end_the_next_transaction,
    nor_does_it_when_another_broker_has_led_since,
    a_new_coordinator_finishes_a_commit_and_the_old_ones_markers_are_fenced,
    a_partition_counts_as_added_only_once_that_is_replicated,
    a_sequence_that_is_used_again_after_an_abort_is_no_duplicate,
    a_transaction_whose_producer_and_coordinator_are_gone_times_out,
    with_write_caching_a_power_cut_neither_loses_a_commit_nor_completes_an_open_transaction,
];

struct Play {
    stage: Stage,
    transactor: Option<Transactor>,
}

impl Play {
    /// One transaction is committed already, so that every connection is open.
    fn new(protocol: Protocol) -> Self {
        Self::on(Stage::new(), protocol)
    }

    fn on(mut stage: Stage, protocol: Protocol) -> Self {
        let transactor = stage.ask("a producer has its id", async move |client| {
            Transactor::new(client, "shop", protocol).await
        });
        stage.move_to(TopicPartition("__transaction_state", 0), &[D, C, B]);
        let mut play = Self { stage, transactor: Some(transactor) };
        play.write();
        play.end(true);
        play
    }

    fn act<T: 'static>(
        &mut self,
        what: &str,
        act: impl AsyncFnOnce(&mut Transactor) -> T + 'static,
    ) -> T {
        let mut transactor = self.transactor.take().expect("one act ends before the next");
        let (result, transactor) =
            self.stage.ask(what, async move |_| (act(&mut transactor).await, transactor));
        self.transactor = Some(transactor);
        self.stage.run_for(MOMENT_MS / 2);
        result
    }

    fn begin(&mut self) {
        let added = self.act("a partition is added", async |it| {
            it.begin();
            it.add(ORDERS).await
        });
        assert!(added.is_some());
    }

    /// Begins a transaction with one record.
    fn write(&mut self) {
        self.begin();
        assert!(self.act("a record is written", async |it| it.write(ORDERS).await).is_some());
    }

    /// Sends a record, and hangs up before it is answered.
    fn write_impatiently(&mut self) {
        let wait = Duration::from_millis(MOMENT_MS);
        assert!(
            self.act("the producer gives up", async move |it| timeout(wait, it.write(ORDERS))
                .await)
                .is_err()
        );
    }

    fn end(&mut self, commit: bool) {
        assert!(self.act("a transaction ends", async move |it| it.end(commit).await).is_some());
    }

    fn detain(&self, route: Route) {
        self.stage.network().detain(route);
    }

    /// Commits a transaction whose first marker stays on its way until [`Self::release`].
    fn commit_with_a_late_marker(&mut self) {
        self.write();
        self.detain(traffic().from(D).to(A).on(Channel::Transactions).requests());
        self.end(true);
    }

    /// Lets all that is late arrive, and expects it to append nothing.
    fn release(&mut self) {
        let before = self.stage.log_end(A);
        self.stage.heal();
        self.stage.run_for(2 * MOMENT_MS);
        assert_eq!(self.stage.log_end(A), before, "the end of the log, after late requests");
    }

    /// Expects this many records to be readable of each transaction after the first.
    fn end_with(mut self, read: &[usize]) -> World {
        self.stage.end_faults();
        assert_eq!(self.stage.audit()[1..], *read);
        self.stage.world
    }
}

fn a_write_arrives_after_its_abort(protocol: Protocol) -> World {
    let mut play = Play::new(protocol);
    play.write();
    play.detain(traffic().from(CLIENTS).to(A));
    play.write_impatiently();
    play.end(false);
    play.release();
    play.end_with(&[0])
}

fn a_write_that_arrives_after_its_abort_is_refused() -> World {
    a_write_arrives_after_its_abort(Protocol::V1)
}

fn so_is_one_of_the_second_protocol() -> World {
    a_write_arrives_after_its_abort(Protocol::V2)
}

fn a_write_to_a_partition_that_was_not_added_is_refused() -> World {
    let mut play = Play::new(Protocol::V1);
    play.stage.create(&Topic::on("other", &[B, C]));
    let written = play.act("a write is answered", async |it| {
        it.begin();
        it.add(TopicPartition("other", 0)).await?;
        it.write(ORDERS).await
    });
    assert!(written.is_none());
    play.end(false);
    play.end_with(&[0])
}

fn a_write_that_was_verified_before_its_abort_is_refused_after_it() -> World {
    let mut play = Play::new(Protocol::V1);
    play.begin();
    play.detain(traffic().from(D).to(A).on(Channel::Transactions).responses());
    play.write_impatiently();
    play.end(false);
    play.release();
    play.end_with(&[0])
}

fn a_late_end_does_not_end_the_next_transaction() -> World {
    let mut play = Play::new(Protocol::V2);
    play.write();
    play.detain(traffic().from(CLIENTS).to(D));
    play.end(true);
    play.write();
    play.release();
    play.end(false);
    play.end_with(&[1, 0])
}

fn a_late_marker_does_not_end_the_next_transaction() -> World {
    let mut play = Play::new(Protocol::V1);
    play.commit_with_a_late_marker();
    play.write();
    play.release();
    play.end(false);
    play.end_with(&[1, 0])
}

fn nor_does_it_when_another_broker_has_led_since() -> World {
    let mut play = Play::new(Protocol::V1);
    play.commit_with_a_late_marker();
    play.begin();
    play.stage.move_to(ORDERS, &[B, A, C]);
    play.stage.move_to(ORDERS, &[A, B, C]);
    assert!(play.act("a record is written", async |it| it.write(ORDERS).await).is_some());
    play.release();
    play.end(false);
    play.end_with(&[1, 0])
}

fn a_new_coordinator_finishes_a_commit_and_the_old_ones_markers_are_fenced() -> World {
    let mut play = Play::new(Protocol::V1);
    play.commit_with_a_late_marker();
    play.stage.kill(D);
    play.write();
    play.release();
    play.end(false);
    play.end_with(&[1, 0])
}

fn a_partition_counts_as_added_only_once_that_is_replicated() -> World {
    let mut play = Play::new(Protocol::V2);
    let before = play.stage.log_end(A);
    play.stage.network().block(traffic().from(D).on(Channel::Replication));
    play.begin();
    play.write_impatiently();
    assert_eq!(play.stage.log_end(A), before);
    play.stage.kill(D);
    play.end_with(&[0])
}

fn a_sequence_that_is_used_again_after_an_abort_is_no_duplicate() -> World {
    let mut play = Play::new(Protocol::V1);
    play.write();
    play.end(false);
    play.begin();
    let written = play.act("a write is answered", async |it| {
        it.sequences.entry(ORDERS).and_modify(|sequence| *sequence -= 1);
        it.write(ORDERS).await
    });
    assert!(written.is_none());
    play.end(false);
    play.end_with(&[0, 0])
}

fn a_transaction_whose_producer_and_coordinator_are_gone_times_out() -> World {
    let mut play = Play::new(Protocol::V2);
    play.write();
    play.stage.kill(D);
    play.end_with(&[0])
}

fn with_write_caching_a_power_cut_neither_loses_a_commit_nor_completes_an_open_transaction() -> World
{
    let stage = Stage::with(&Topic::on("orders", &[A, B, C]), &[("write.caching", "true")]);
    let mut play = Play::on(stage, Protocol::V1);
    play.write();
    assert!(play.act("an offset is sent", async |it| it.send_offset().await).is_some());
    play.end(true);
    play.write();
    play.stage.brokers().for_each(|broker| play.stage.machine(broker).cut_power());
    play.stage.end_faults();
    play.act("the producer returns", async |it| it.init().await);
    play.write();
    play.end(true);
    play.end_with(&[1, 0, 1])
}
