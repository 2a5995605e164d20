//! Drives the transaction coordinator on its log, as the server does.

use std::collections::VecDeque;
use std::mem;

use evenkeel_coordinator::transactions::{Config, Ending, Protocol, Setback, Transactions};
use evenkeel_coordinator::{Context, Machine, Producer};
use evenkeel_log::batch::batches;
use evenkeel_log::{BatchBuilder, Compression, Log, Marker};
use evenkeel_metadata::{BrokerId, ClusterState, PartitionId};
use evenkeel_replication::{Acks, Dispatch, Now};
use kafka_protocol::ResponseError;
use rand::Rng;

use super::{Ask, Call, Talk, home};
use crate::message::Envelope;
use crate::process::{Fallible, Process, Step};

const TRANSACTION_TIMEOUT_MS: i32 = 8000;
const RESEND_MARKERS_MS: u64 = 300;
const RELOAD_PAUSE_MS: u64 = 200;

#[derive(Default)]
pub(super) struct Coordinator {
    loaded: Option<Loaded>,
    load_after_ms: u64,
}

struct Loaded {
    machine: Transactions,
    reign: i32,
    /// Each with the high watermark that it waits for.
    replies: VecDeque<(i64, Envelope)>,
    deliveries: Vec<Delivery>,
}

struct Delivery {
    ending: Ending,
    /// The high watermark at which the decision is committed.
    needed: i64,
    unmarked: Vec<PartitionId>,
    send_at_ms: u64,
}

impl Process {
    pub(super) fn hear_as_coordinator(&mut self, from: BrokerId, talk: Talk, step: &mut Step<'_>) {
        let cluster = self.cluster.clone();
        let Some(loaded) = &mut self.duties.coordinator.loaded else { return };
        let (cx, fresh_id) = (context(&cluster, step.now), step.rng.random_range(1 << 20..1 << 40));
        let reply = match talk {
            Talk::Call(call) => {
                let outcome = serve(&mut loaded.machine, cx, call, fresh_id);
                unless_retriable(outcome).map(|outcome| self.reply(call, outcome))
            }
            Talk::Enrol { question, call, partition } => {
                let outcome = enrol(&mut loaded.machine, cx, call, partition);
                let epoch = loaded.reign;
                unless_retriable(outcome).map(|outcome| {
                    let coordinator_epoch = outcome.map(|()| epoch);
                    self.say(from, Talk::Enrolled { question, coordinator_epoch })
                })
            }
            Talk::Marked(id, marker, dispatch) if marker.coordinator_epoch == loaded.reign => {
                let deliveries = loaded.deliveries.iter_mut();
                for delivery in deliveries.filter(|it| it.ending.serial == dispatch.serial) {
                    delivery.unmarked.retain(|&unmarked| unmarked != id);
                }
                None
            }
            _ => None,
        };
        self.write_outbox(reply, step.now);
    }

    pub(super) fn settle_as_coordinator(&mut self, step: &mut Step<'_>) -> Fallible {
        let Some(id) = home(&self.cluster) else { return Ok(()) };
        let (cluster, now_ms) = (self.cluster.clone(), step.now.monotonic_ms);
        let cx = context(&cluster, step.now);
        let coordinator = &mut self.duties.coordinator;
        let replica = self.replicas.get_mut(&id).map(|held| &mut held.replica);
        let reign = replica.as_ref().and_then(|replica| replica.reign());
        coordinator.loaded.take_if(|loaded| Some(loaded.reign) != reign);
        let (Some(replica), Some(reign)) = (replica, reign) else { return Ok(()) };
        let committed = replica.high_watermark();
        if coordinator.loaded.is_none()
            && coordinator.load_after_ms <= now_ms
            && committed == replica.log().end_offset()
        {
            let mut machine = replica.tend_log(replay)?;
            machine.start(cx);
            let (replies, deliveries) = Default::default();
            coordinator.loaded = Some(Loaded { machine, reign, replies, deliveries });
        }
        let Some(loaded) = &mut coordinator.loaded else { return Ok(()) };
        let due = loaded.replies.partition_point(|(needed, _)| *needed <= committed);
        step.outbox.extend(loaded.replies.drain(..due).map(|(_, reply)| reply));
        if loaded.machine.next_timeout_ms().is_some_and(|due_ms| due_ms <= now_ms) {
            loaded.machine.handle_timeouts(cx);
        }
        let mut markers = Vec::new();
        loaded.deliveries.retain_mut(|delivery| {
            if delivery.needed > committed {
                return true;
            } else if delivery.unmarked.is_empty() {
                loaded.machine.ended(cx, &delivery.ending);
                return false;
            } else if delivery.send_at_ms <= now_ms {
                delivery.send_at_ms = now_ms + RESEND_MARKERS_MS;
                markers.extend(delivery.markers(&cluster, reign));
            }
            true
        });
        step.outbox.extend(markers.into_iter().map(|(to, talk)| self.say(to, talk)));
        self.write_outbox(None, step.now);
        Ok(())
    }

    /// Appends the machine's records, and holds `reply` and its errands behind them.
    fn write_outbox(&mut self, reply: Option<Envelope>, now: Now) {
        let coordinator = &mut self.duties.coordinator;
        let held = home(&self.cluster).and_then(|id| self.replicas.get_mut(&id));
        let (Some(loaded), Some(held)) = (&mut coordinator.loaded, held) else { return };
        let outbox = mem::take(loaded.machine.outbox());
        for records in outbox.batches {
            let mut batch = BatchBuilder::new(Compression::None);
            for record in records.records {
                batch.push(now.unix_ms, Some(&record.key), record.value.as_deref());
            }
            if held.replica.write(&batch.finish(), Acks::All, now).is_err() {
                let load_after_ms = now.monotonic_ms + RELOAD_PAUSE_MS;
                *coordinator = Coordinator { loaded: None, load_after_ms };
                return;
            }
        }
        let needed = held.replica.log().end_offset();
        loaded.replies.extend(reply.map(|reply| (needed, reply)));
        for ending in outbox.errands {
            let find = |(topic, index): &(String, i32)| self.cluster.partition_named(topic, *index);
            let unmarked = ending.partitions.iter().filter_map(find).map(|(id, _)| id).collect();
            loaded.deliveries.push(Delivery { ending, needed, unmarked, send_at_ms: 0 });
        }
    }
}

impl Delivery {
    fn markers(&self, cluster: &ClusterState, coordinator_epoch: i32) -> Vec<(BrokerId, Talk)> {
        let Ending { producer, commit, serial, .. } = self.ending;
        let (producer_id, producer_epoch) = (producer.id, producer.epoch);
        let marker = Marker { producer_id, producer_epoch, coordinator_epoch, commit };
        let to_leader = |&id: &PartitionId| {
            let placement = cluster.partition(id)?;
            let dispatch = Dispatch { leader_epoch: placement.leader_epoch, serial };
            Some((placement.leader?, Talk::Mark(id, marker, dispatch)))
        };
        self.unmarked.iter().filter_map(to_leader).collect()
    }
}

fn serve(
    machine: &mut Transactions,
    cx: Context<'_>,
    call: Call,
    fresh_id: i64,
) -> Result<Producer, Setback> {
    let (id, fresh_id) = (call.transactional_id, Some(fresh_id));
    match (call.ask, call.producer) {
        (Ask::Init, held) => machine.init(cx, id, TRANSACTION_TIMEOUT_MS, held, fresh_id),
        (Ask::Add(partition), Some(producer)) => {
            machine.add(cx, id, producer, call.protocol, &named(cx, partition)?).map(|()| producer)
        }
        (Ask::End { commit }, Some(producer)) => {
            machine.end(cx, id, producer, call.protocol, commit, fresh_id)
        }
        _ => Err(ResponseError::InvalidRequest.into()),
    }
}

fn enrol(
    machine: &mut Transactions,
    cx: Context<'_>,
    call: Call,
    partition: PartitionId,
) -> Result<(), Setback> {
    let (id, partitions) = (call.transactional_id, named(cx, partition)?);
    let producer = call.producer.ok_or(ResponseError::InvalidRequest)?;
    if call.protocol == Protocol::V2 {
        machine.add(cx, id, producer, call.protocol, &partitions)?;
    }
    match machine.verify(id, producer, &partitions)?[..] {
        [true] => Ok(()),
        _ => Err(ResponseError::TransactionAbortable.into()),
    }
}

fn named(cx: Context<'_>, id: PartitionId) -> Result<[(&str, i32); 1], ResponseError> {
    let topic = cx.topics.with_id(id.topic).ok_or(ResponseError::UnknownTopicOrPartition)?;
    Ok([(topic.name, id.index)])
}

fn unless_retriable<T>(outcome: Result<T, Setback>) -> Option<Option<T>> {
    match outcome {
        Err(Setback::Ending | Setback::Refused(ResponseError::ConcurrentTransactions)) => None,
        outcome => Some(outcome.ok()),
    }
}

fn replay(log: &mut Log) -> Fallible<Transactions> {
    let mut machine = Transactions::new(Config {
        max_timeout_ms: TRANSACTION_TIMEOUT_MS,
        max_ids: usize::MAX,
        id_expiration_ms: 600_000,
        expiry_check_interval_ms: 60_000,
    });
    let (mut offset, end) = (log.start_offset(), log.end_offset());
    while offset < end {
        let slice = log.read(offset, end, usize::MAX, true)?.ok_or("a log has a hole")?;
        for batch in batches(&slice.to_vec()?) {
            let mut records = batch?.records()?;
            while let Some(record) = records.next_record()? {
                // Healing writes a record without a key to every partition.
                if let Some(key) = record.key {
                    machine.replay(key, record.value)?;
                }
            }
        }
        offset = slice.next_offset;
    }
    Ok(machine)
}

fn context(cluster: &ClusterState, now: Now) -> Context<'_> {
    Context { monotonic_ms: now.monotonic_ms, unix_ms: now.unix_ms, topics: cluster }
}
