//! A leader takes transactions' writes and markers, as the server does.

use std::collections::BTreeMap;

use evenkeel_coordinator::transactions::Protocol;
use evenkeel_log::{AppendError, BatchBuilder, Compression};
use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_replication::{Pass, Ticket, WriteError};
use rand::Rng;

use super::{Ask, Call, Talk, home};
use crate::message::Envelope;
use crate::process::{Process, Step};

#[derive(Default)]
pub(super) struct Leader {
    /// By question: the writes that wait for the coordinator.
    unconfirmed: BTreeMap<u64, (Call, Pass)>,
    /// What to say once a batch is committed.
    uncommitted: Vec<(PartitionId, Ticket, Envelope)>,
}

impl Process {
    pub(super) fn hear_as_leader(&mut self, from: BrokerId, talk: Talk, step: &mut Step<'_>) {
        match talk {
            Talk::Call(call) => self.write(call, None, step),
            Talk::Enrolled { question, coordinator_epoch } => {
                let Some((call, pass)) = self.duties.leader.unconfirmed.remove(&question) else {
                    return;
                };
                match coordinator_epoch.map(|epoch| pass.confirm(epoch)) {
                    Some(Ok(pass)) => self.write(call, Some(pass), step),
                    Some(Err(_deposed)) => {}
                    None => step.outbox.push(self.reply(call, None)),
                }
            }
            Talk::Mark(id, marker, dispatch) => {
                let done = self.say(from, Talk::Marked(id, marker, dispatch));
                let Some(held) = self.replicas.get_mut(&id) else { return };
                match held.replica.write_marker(marker, Some(dispatch), step.now) {
                    Ok(ticket) => self.duties.leader.uncommitted.push((id, ticket, done)),
                    Err(WriteError::Log(AppendError::StaleProducerEpoch { .. })) => {
                        step.outbox.push(done)
                    }
                    Err(_) => {}
                }
            }
            _ => {}
        }
    }

    fn write(&mut self, call: Call, pass: Option<Pass>, step: &mut Step<'_>) {
        if let Err(WriteError::Log(_)) = self.try_write(call, pass, step) {
            step.outbox.push(self.reply(call, None));
        }
    }

    fn try_write(
        &mut self,
        call: Call,
        pass: Option<Pass>,
        step: &mut Step<'_>,
    ) -> Result<(), WriteError> {
        let (Ask::Write { partition, sequence, record }, Some(producer)) =
            (call.ask, call.producer)
        else {
            return Ok(());
        };
        let replica = &mut self.replicas.get_mut(&partition).ok_or(WriteError::NotLeader)?.replica;
        let pass = pass.map_or_else(|| replica.pass(producer.id, producer.epoch), Ok)?;
        if !pass.is_confirmed() {
            replica
                .expect_sequence(&pass, if call.protocol == Protocol::V2 { 0 } else { sequence });
            let question = step.rng.random();
            self.duties.leader.unconfirmed.insert(question, (call, pass));
            let coordinator = home(&self.cluster).and_then(|id| self.cluster.partition(id)?.leader);
            let talk = Talk::Enrol { question, call, partition };
            step.outbox.extend(coordinator.map(|to| self.say(to, talk)));
            return Ok(());
        }
        let mut batch = BatchBuilder::new(Compression::None)
            .producer(producer.id, producer.epoch, sequence)
            .transactional();
        batch.push(step.now.unix_ms, Some(&record.0.to_be_bytes()), Some(&record.1.to_be_bytes()));
        let ticket = replica.write_in_transaction(&batch.finish(), &pass, step.now)?;
        let done = self.reply(call, Some(producer));
        self.duties.leader.uncommitted.push((partition, ticket, done));
        Ok(())
    }

    pub(super) fn settle_as_leader(&mut self, step: &mut Step<'_>) {
        self.duties.leader.uncommitted.retain(|(id, ticket, done)| {
            let Some(held) = self.replicas.get(id) else { return false };
            let outcome = held.replica.outcome(ticket);
            if outcome == Some(Ok(())) {
                step.outbox.push(done.clone());
            }
            outcome.is_none()
        });
    }
}
