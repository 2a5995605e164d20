//! The promises, checked after every step.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel_metadata::{BrokerEpoch, BrokerId, Changes, ClusterState, PartitionId};
use evenkeel_replication::Replica;

use crate::ledger::Ledger;
use crate::message::Write;
use crate::process::{Fallible, Process};

#[derive(Default)]
pub(crate) struct Checker {
    pub ledgers: BTreeMap<PartitionId, Ledger>,
    /// Brokers that lost bytes, each with the last epoch given out before. Until the metadata has
    /// a later one for it, the controller can't know, and the broker answers no election.
    unknown_losses: BTreeMap<BrokerId, BrokerEpoch>,
    /// Brokers whose logs have not been read back since their disk was changed under them.
    unread: BTreeSet<BrokerId>,
}

impl Checker {
    pub fn note_metadata(&mut self, cluster: &ClusterState, changes: &Changes) {
        self.unknown_losses
            .retain(|&id, before| cluster.broker(id).is_none_or(|broker| broker.epoch <= *before));
        for &id in &changes.partitions {
            let Some(placement) = cluster.partition(id) else {
                self.ledgers.remove(&id);
                continue;
            };
            let ledger = self.ledgers.entry(id).or_default();
            let sound = placement.isr.iter().filter(|id| !self.unknown_losses.contains_key(id));
            if sound.clone().count() >= placement.min_isr {
                // Everything committed has its full number of copies again.
                ledger.promised_copies = placement.min_isr;
                ledger.wounded.retain(|id| {
                    self.unknown_losses.contains_key(id) && placement.replicas.contains(id)
                });
            }
            // The controller may count on a broker whose loss it has yet to hear of.
            ledger
                .wounded
                .extend(placement.isr.iter().filter(|id| self.unknown_losses.contains_key(id)));
            ledger.promised_copies = ledger.promised_copies.min(placement.min_isr);
            ledger.excused |= ledger.wounded.len() >= ledger.promised_copies;
        }
    }

    /// Whether every promise would still hold if `broker` lost bytes now.
    pub fn can_afford_loss(&self, broker: BrokerId, cluster: &ClusterState) -> bool {
        cluster.partitions_on(broker).all(|(id, _)| {
            let ledger = &self.ledgers[&id];
            ledger.wounded.iter().filter(|&&id| id != broker).count() + 1 < ledger.promised_copies
        })
    }

    /// A disk has lost everything.
    pub fn note_wipe(&mut self, broker: BrokerId, cluster: &ClusterState) {
        self.note_loss(broker, cluster);
        self.ledgers.values_mut().for_each(|ledger| ledger.may_lose_synced = true);
    }

    /// A disk has lost records that counted as held.
    pub fn note_loss(&mut self, broker: BrokerId, cluster: &ClusterState) {
        self.unread.insert(broker);
        // A registration that is still on its way speaks for the disk as it was.
        self.unknown_losses.insert(broker, cluster.broker(broker).map_or(0, |broker| broker.epoch));
        for (id, _) in cluster.partitions_on(broker) {
            let ledger = self.ledgers.entry(id).or_default();
            ledger.wounded.insert(broker);
            ledger.excused |= ledger.wounded.len() >= ledger.promised_copies;
        }
    }

    pub fn excuse(&mut self, id: PartitionId) {
        self.ledgers
            .entry(id)
            .and_modify(|ledger| (ledger.excused, ledger.may_lose_synced) = (true, true));
    }

    /// A new process is about to open the logs, so they are read again from their starts.
    pub fn note_start(&mut self, broker: BrokerId) {
        self.unread.insert(broker);
    }

    /// Reads back what a step has changed on one broker, and checks what consumers could see there.
    pub fn inspect(
        &mut self,
        broker: BrokerId,
        process: &mut Process,
        cluster: &ClusterState,
    ) -> Fallible {
        let Some(epoch) = process.epoch else { return Ok(()) };
        let is_new = self.unread.remove(&broker);
        if is_new && self.unknown_losses.get(&broker).is_some_and(|before| *before < epoch) {
            self.unknown_losses.remove(&broker);
        }
        for (&id, ledger) in &mut self.ledgers {
            if is_new || !process.replicas.contains_key(&id) {
                ledger.copies.remove(&broker);
            }
            let Some(held) = process.replicas.get_mut(&id) else { continue };
            let copy = ledger.copies.entry(broker).or_default();
            if (copy.start, copy.end())
                != (held.replica.log().start_offset(), held.replica.log().end_offset())
            {
                held.replica.tend_log(|log| copy.read(log))?;
            }
            copy.synced = held.replica.log().flushed_offset().min(held.replica.high_watermark());
            if !ledger.excused {
                check_visible(
                    ledger,
                    broker,
                    &held.replica,
                    cluster.partition(id).map(|p| p.leader_epoch),
                )
                .map_err(|why| {
                    format!("{} on broker {broker}: {why}", cluster.partition_name(id))
                })?;
            }
        }
        Ok(())
    }

    /// An acknowledged write is committed, at the offsets that its producer was told.
    pub fn check_acknowledged(&self, write: Write, offset: i64) -> Fallible {
        let Some(ledger) = self.ledgers.get(&write.partition).filter(|ledger| !ledger.excused)
        else {
            return Ok(());
        };
        for (offset, value) in (offset..).zip(write.values()) {
            let committed = ledger.committed.get(offset as usize);
            if committed != Some(&value) {
                return Err(format!(
                    "{value:?} was acknowledged at offset {offset}, which holds {committed:?}"
                )
                .into());
            }
        }
        Ok(())
    }

    /// Every replica that the controller may elect holds every committed record.
    pub fn check_electable(&mut self, cluster: &ClusterState) -> Fallible {
        for (&id, ledger) in &mut self.ledgers {
            let Some(placement) = cluster.partition(id) else { continue };
            if !ledger.excused {
                let synced = |broker| ledger.copies.get(broker).map_or(0, |copy| copy.synced);
                let everywhere = placement.replicas.iter().map(synced).min().unwrap_or(0);
                ledger.synced = ledger.synced.max(everywhere);
            }
            let promised_end = ledger.promised_end();
            for broker in placement.isr.iter().chain(&placement.eligible) {
                if self.unread.contains(broker) || self.unknown_losses.contains_key(broker) {
                    continue;
                }
                let copy = ledger.copies.entry(*broker).or_default();
                copy.agree(&ledger.committed, promised_end).map_err(|why| {
                    format!(
                        "{} on broker {broker}, which is electable: {why}",
                        cluster.partition_name(id)
                    )
                })?;
            }
        }
        Ok(())
    }
}

fn check_visible(
    ledger: &mut Ledger,
    broker: BrokerId,
    replica: &Replica,
    current_epoch: Option<i32>,
) -> Result<(), String> {
    let (shown_before, shown) = (ledger.committed.len() as i64, replica.high_watermark());
    if replica.knows_all_commits()
        && current_epoch == Some(replica.leader_epoch())
        && shown < shown_before
    {
        return Err(format!("the end offset went back from {shown_before} to {shown}"));
    }
    ledger.commit_from(broker, shown)
}
