//! A coordinator with its log in memory, and a clock that jumps.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_metadata::ClusterState;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::ListTransactionsRequest;
use proptest::prelude::*;

use super::Protocol::{V1, V2};
use super::transaction::{FENCING_EPOCH, Transaction};
use super::{Config, Filter, PendingMarkers, Protocol, Transactions, TxnError};
use crate::{Context, Machine, Producer, testing};

const ID: &str = "shop";
const TIMEOUT_MS: u64 = 10_000;
const EXPIRY_MS: u64 = 1_000_000;
const CHECK_MS: u64 = 100_000;
const LAST_EPOCH: i16 = FENCING_EPOCH - 1;

struct Rig {
    machine: Transactions,
    cluster: ClusterState,
    now_ms: u64,
    /// Compacted.
    log: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    endings: Vec<PendingMarkers>,
    last_id: i64,
}

impl Rig {
    fn new() -> Self {
        let machine = Transactions::new(Config {
            max_timeout_ms: TIMEOUT_MS as i32,
            max_ids: 100,
            id_expiration_ms: EXPIRY_MS as i64,
            expiry_check_interval_ms: CHECK_MS,
        });
        let mut cluster = ClusterState::default();
        testing::create_topic(&mut cluster, "orders", 4);
        let mut rig =
            Self { machine, cluster, now_ms: 0, log: BTreeMap::new(), endings: vec![], last_id: 0 };
        rig.call(Transactions::start);
        rig
    }

    /// With a producer that holds this epoch.
    fn at_epoch(epoch: i16) -> (Self, Producer) {
        let mut rig = Self::new();
        let producer = Producer { epoch, ..rig.init(None).unwrap() };
        rig.call(|machine, cx| machine.change(cx, ID, |it| it.producer = producer));
        (rig, producer)
    }

    fn call<R>(&mut self, work: impl FnOnce(&mut Transactions, Context<'_>) -> R) -> R {
        let cx = Context {
            monotonic_ms: self.now_ms,
            unix_ms: self.now_ms as i64,
            topics: &self.cluster,
        };
        let result = work(&mut self.machine, cx);
        let outbox = std::mem::take(self.machine.outbox());
        let records = outbox.batches.into_iter().flat_map(|batch| batch.records);
        self.log.extend(records.map(|record| (record.key, record.value)));
        self.endings.extend(outbox.effects);
        result
    }

    /// Gives a request a new producer id only if it asks for one.
    fn call_with_id(
        &mut self,
        work: impl Fn(&mut Transactions, Context<'_>, Option<i64>) -> Result<Producer, TxnError>,
    ) -> Result<Producer, TxnError> {
        let outcome = self.call(|machine, cx| work(machine, cx, None));
        if outcome != Err(TxnError::NeedsProducerId) {
            return outcome;
        }
        self.last_id += 1;
        let fresh_id = Some(self.last_id);
        self.call(|machine, cx| work(machine, cx, fresh_id))
    }

    fn init(&mut self, held: Option<Producer>) -> Result<Producer, TxnError> {
        self.call_with_id(|machine, cx, fresh| machine.init(cx, ID, TIMEOUT_MS as i32, held, fresh))
    }

    fn add(&mut self, producer: Producer, protocol: Protocol, index: i32) -> Result<(), TxnError> {
        self.call(|machine, cx| machine.add(cx, ID, producer, protocol, &[("orders", index)]))
    }

    fn end(
        &mut self,
        producer: Producer,
        protocol: Protocol,
        commit: bool,
    ) -> Result<Producer, TxnError> {
        self.call_with_id(|machine, cx, fresh| {
            machine.end(cx, ID, producer, protocol, commit, fresh)
        })
    }

    /// Reports the newest ending's markers as written, and gives what they were.
    fn mark(&mut self) -> (Producer, bool) {
        let ending = self.endings.pop().unwrap();
        self.call(|machine, cx| machine.ended(cx, &ending));
        (ending.producer, ending.commit)
    }

    fn pass(&mut self, ms: u64) {
        self.call(|machine, cx| testing::pass(machine, cx, ms));
        self.now_ms += ms;
    }

    fn fail_over(&mut self) {
        self.now_ms += 1;
        self.machine = Transactions::new(self.machine.config.clone());
        for (key, value) in &self.log {
            self.machine.replay(key, value.as_deref()).unwrap();
        }
        self.call(Transactions::start);
    }

    fn state(&self) -> Option<String> {
        Some(self.machine.describe(ID).ok()?.transaction_state.to_string())
    }
}

fn bumped(producer: Producer) -> Producer {
    Producer { epoch: producer.epoch + 1, ..producer }
}

#[test]
fn a_new_producer_aborts_the_old_ones_transaction_and_fences_it() {
    for protocol in [V1, V2] {
        let (mut rig, old) = Rig::at_epoch(0);
        rig.add(old, protocol, 0).unwrap();
        assert_eq!(rig.init(None), Err(ConcurrentTransactions.into()));
        assert_eq!(rig.init(None), Err(TxnError::MarkersPending));
        assert_eq!(rig.mark(), (bumped(old), false));
        assert_eq!(rig.end(old, protocol, false), Err(ProducerFenced.into()));
        let new = rig.init(None).unwrap();
        rig.add(new, protocol, 0).unwrap();
        assert_eq!(rig.add(old, protocol, 1), Err(ProducerFenced.into()));
        assert_eq!(rig.init(Some(old)), Err(ProducerFenced.into()));
        assert_eq!((new.epoch, rig.state().unwrap().as_str()), (2, "Ongoing"));
    }
}

#[test]
fn a_retried_init_gets_the_same_epoch_even_from_another_coordinator() {
    for epoch in [0, LAST_EPOCH] {
        let (mut rig, held) = Rig::at_epoch(epoch);
        let next = rig.init(Some(held)).unwrap();
        rig.fail_over();
        assert_eq!(rig.init(Some(held)), Ok(next));
        assert_eq!(next, if epoch == 0 { bumped(held) } else { Producer { id: 2, epoch: 0 } });
    }
}

#[test]
fn a_timeout_must_be_positive_and_within_the_limit() {
    let mut rig = Rig::new();
    for timeout_ms in [-1, 0, TIMEOUT_MS as i32 + 1] {
        let outcome = rig.call(|machine, cx| machine.init(cx, ID, timeout_ms, None, Some(1)));
        assert_eq!((outcome, rig.log.len()), (Err(InvalidTransactionTimeout.into()), 0));
    }
}

#[test]
fn an_end_can_be_repeated_but_not_reversed() {
    for (protocol, commit) in [(V1, true), (V1, false), (V2, true), (V2, false)] {
        let (mut rig, producer) = Rig::at_epoch(0);
        assert_eq!(rig.end(producer, protocol, true), Err(InvalidTxnState.into()));
        rig.add(producer, protocol, 0).unwrap();
        let next = rig.end(producer, protocol, commit).unwrap();
        assert_eq!(next, if protocol == V2 { bumped(producer) } else { producer });
        assert_eq!(rig.end(producer, protocol, commit), Err(TxnError::MarkersPending));
        assert_eq!(rig.add(next, protocol, 0), Err(TxnError::MarkersPending));
        assert_eq!(rig.mark(), (next, commit));
        rig.fail_over();
        assert_eq!(rig.end(producer, protocol, commit), Ok(next));
        assert_eq!(rig.end(producer, protocol, !commit), Err(InvalidTxnState.into()));
        assert!(rig.endings.is_empty());
    }
}

#[test]
fn only_partitions_of_the_open_transaction_are_verified() {
    let (mut rig, producer) = Rig::at_epoch(0);
    let verify = |rig: &Rig| rig.machine.verify(ID, producer, &[("orders", 0), ("orders", 1)]);
    assert_eq!(rig.add(producer, V1, 4), Err(UnknownTopicOrPartition.into()));
    assert_eq!(rig.add(Producer { id: 9, epoch: 0 }, V1, 0), Err(InvalidProducerIdMapping.into()));
    rig.add(producer, V1, 1).unwrap();
    assert_eq!(verify(&rig), Ok(vec![false, true]));
    rig.end(producer, V1, false).unwrap();
    assert_eq!(verify(&rig), Err(TxnError::MarkersPending));
    rig.mark();
    assert_eq!(verify(&rig), Ok(vec![false, false]));
}

#[test]
fn a_transaction_times_out_from_its_first_partition_across_a_failover() {
    let (mut rig, producer) = Rig::at_epoch(0);
    rig.pass(5 * TIMEOUT_MS);
    rig.add(producer, V2, 0).unwrap();
    rig.pass(TIMEOUT_MS - 2);
    rig.add(producer, V2, 1).unwrap();
    rig.fail_over();
    assert!(rig.endings.is_empty());
    rig.pass(1);
    assert_eq!(rig.endings[0].partitions, [("orders".into(), 0), ("orders".into(), 1)]);
    assert_eq!(rig.mark(), (bumped(producer), false));
    assert_eq!(rig.end(producer, V2, true), Err(ProducerFenced.into()));
    assert_eq!(rig.end(producer, V2, false), Ok(bumped(producer)), "it may abort, and go on");
}

#[test]
fn a_new_coordinator_asks_for_the_markers_again_and_ignores_the_old_ones() {
    let (mut rig, producer) = Rig::at_epoch(0);
    rig.add(producer, V1, 0).unwrap();
    rig.end(producer, V1, true).unwrap();
    rig.fail_over();
    let (old, new) = (rig.endings[0].clone(), rig.endings[1].clone());
    assert!(old.serial < new.serial);
    assert_eq!(PendingMarkers { serial: new.serial, ..old.clone() }, new);
    rig.call(|machine, cx| machine.ended(cx, &old));
    assert_eq!(rig.state().unwrap(), "PrepareCommit");
    rig.mark();
    assert_eq!(rig.state().unwrap(), "CompleteCommit");
}

#[test]
fn the_last_epoch_ends_under_the_old_id_and_hands_over_to_a_new_one() {
    let (mut rig, old) = Rig::at_epoch(LAST_EPOCH);
    rig.add(old, V2, 0).unwrap();
    let new = rig.end(old, V2, true).unwrap();
    assert_eq!(new, Producer { id: 2, epoch: 0 });
    rig.fail_over();
    assert_eq!(rig.add(new, V2, 0), Err(TxnError::MarkersPending));
    assert_eq!(rig.mark(), (bumped(old), true));
    assert_eq!(rig.end(old, V2, true), Ok(new));
    assert_eq!(rig.add(new, V2, 0), Ok(()));
}

#[test]
fn a_timeout_in_the_last_epoch_leads_to_a_new_id_too() {
    let (mut rig, old) = Rig::at_epoch(LAST_EPOCH);
    rig.add(old, V2, 0).unwrap();
    rig.pass(TIMEOUT_MS);
    rig.mark();
    assert_eq!(rig.add(bumped(old), V2, 0), Err(ProducerFenced.into()));
    assert_eq!(rig.end(old, V2, false), Ok(Producer { id: 2, epoch: 0 }));
}

#[test]
fn an_idle_id_expires_but_not_one_that_waits_for_markers() {
    let (mut rig, producer) = Rig::at_epoch(0);
    rig.add(producer, V1, 0).unwrap();
    rig.pass(3 * EXPIRY_MS);
    rig.mark();
    rig.pass(EXPIRY_MS - 1);
    assert_eq!(rig.state().unwrap(), "CompleteAbort");
    rig.pass(CHECK_MS);
    rig.fail_over();
    assert_eq!((rig.state(), rig.machine.next_timeout_ms()), (None, None));
}

#[test]
fn a_list_is_filtered_by_state_producer_age_and_pattern() {
    let (mut rig, producer) = Rig::at_epoch(0);
    rig.add(producer, V1, 0).unwrap();
    rig.pass(100);
    let mut count = |request: ListTransactionsRequest| {
        Filter::new(&request).map(|filter| rig.call(|machine, cx| machine.list(cx, &filter)).len())
    };
    let all = ListTransactionsRequest::default;
    let state = |name: &'static str| all().with_state_filters(vec![name.into()]);
    let pattern = |text: &'static str| all().with_transactional_id_pattern(Some(text.into()));
    let of = |id: i64| all().with_producer_id_filters(vec![id.into()]);
    for request in [all(), state("Ongoing"), of(1), all().with_duration_filter(99), pattern("s.*")]
    {
        assert_eq!(count(request), Ok(1));
    }
    for request in
        [state("Empty"), state("?"), of(2), all().with_duration_filter(100), pattern("s")]
    {
        assert_eq!(count(request), Ok(0));
    }
    assert_eq!(count(pattern("a)|(b")), Err(InvalidRegularExpression));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_bytes_make_a_replay_panic(version in 0..2u8, rest: Vec<u8>) {
        let value = [&[0, version][..], &rest].concat();
        if let Ok(decoded) = Transaction::decode(&value) {
            prop_assert_eq!(Transaction::decode(&decoded.encode()), Ok(decoded));
        }
    }

    /// Requests come under any identity that was ever given out, as from zombies and late copies.
    #[test]
    fn every_added_partition_gets_the_one_outcome_that_was_asked_for(
        v2: bool,
        epoch in prop_oneof![Just(0), LAST_EPOCH - 4..=LAST_EPOCH],
        steps in prop::collection::vec((0..12u8, 0..8usize, 0..4i32, any::<bool>()), 0..80),
    ) {
        let protocol = if v2 { V2 } else { V1 };
        let (mut rig, first) = Rig::at_epoch(epoch);
        let (mut given, mut added) = (vec![first], BTreeSet::new());
        // The ending whose markers are due, and the identities that have had one.
        let (mut due, mut ended) = (None::<PendingMarkers>, BTreeSet::new());
        for (step, age, index, flag) in steps {
            let newest = given[given.len() - 1];
            let producer = given[given.len().saturating_sub(1 + age.saturating_sub(4))];
            let (mut answer, mut asked_to_commit) = (None, false);
            match step {
                0 => answer = rig.init(flag.then_some(producer)).ok(),
                1..5 => if rig.add(producer, protocol, index).is_ok() {
                    prop_assert_eq!((producer, &due), (newest, &None));
                    added.insert(("orders".to_owned(), index));
                },
                5..8 => {
                    answer = rig.end(producer, protocol, flag).ok();
                    asked_to_commit = flag && answer.is_some() && producer == newest;
                }
                8 => rig.pass(TIMEOUT_MS / 2),
                9 => rig.fail_over(),
                _ => if let Some(ending) = due.take() {
                    rig.call(|machine, cx| machine.ended(cx, &ending));
                },
            }
            if let Some(identity) = answer.filter(|&identity| identity != newest) {
                prop_assert!(identity > newest && identity.epoch < FENCING_EPOCH);
                given.push(identity);
            }
            for ending in rig.endings.drain(..) {
                match due.replace(ending.clone()) {
                    Some(earlier) => prop_assert_eq!(PendingMarkers { serial: ending.serial, ..earlier }, ending),
                    None => {
                        prop_assert_eq!(ending.commit, asked_to_commit);
                        prop_assert!(ended.insert(ending.producer) || !v2);
                        prop_assert_eq!(ending.partitions, Vec::from_iter(std::mem::take(&mut added)));
                    }
                }
            }
        }
        rig.pass(TIMEOUT_MS);
        let last = rig.endings.pop().map(|ending| ending.partitions).unwrap_or_default();
        prop_assert_eq!(last, Vec::from_iter(added));
    }
}
