//! The end of every run: all faults stop, and the cluster must become whole by itself.

use evenkeel_metadata::{Election, Partition, PartitionId, Wait};

use super::{PATIENCE_MS, Violation, World};

/// No run has a producer of this number before it heals.
const LAST_PRODUCER: u16 = u16::MAX;

impl World {
    /// Ends every fault. Then each partition must take a write and have it on all its replicas,
    /// which must be equal and hold all that was committed. No transaction may hang or be torn.
    pub fn heal(&mut self) -> Result<(), Violation> {
        self.network.fault_chance = 0.0;
        self.mend_links();
        self.release();
        self.settle()?;
        for id in Vec::from_iter(self.checker.ledgers.keys().copied()) {
            self.produce(id, LAST_PRODUCER, 1);
        }
        self.settle()?;
        if self.excused() == 0
            && let Err(error) = self.atomicity.check_whole()
        {
            self.fail(error);
        }
        self.run_for(0)
    }

    /// How many partitions suffered more than their promise covers.
    pub fn excused(&self) -> usize {
        self.checker.ledgers.values().filter(|ledger| ledger.excused).count()
    }

    fn settle(&mut self) -> Result<(), Violation> {
        let until_ms = self.now_ms + PATIENCE_MS;
        loop {
            for id in self.brokers() {
                self.resume(id);
                self.start(id);
            }
            self.run_for(500)?;
            let cluster = self.metadata().clone();
            let mut troubles = cluster
                .partitions()
                .filter_map(|(id, placement)| Some((id, self.trouble(id, placement)?)));
            let Some((id, trouble)) = troubles.next() else { return Ok(()) };
            if self.now_ms > until_ms {
                self.fail(format_args!(
                    "{} never healed: {trouble}: {:?}",
                    cluster.partition_name(id),
                    self.partition(id)
                ));
            } else if self.checker.ledgers[&id].excused {
                self.clients.give_up(id, LAST_PRODUCER);
                if cluster.wait(id) == Some(Wait::UncleanElection) {
                    self.elect(id, Election::Unclean);
                }
            }
        }
    }

    fn trouble(&self, id: PartitionId, placement: &Partition) -> Option<&'static str> {
        let Some(leader) = placement.leader else { return Some("it has no leader") };
        if placement.is_moving() || placement.isr.len() < placement.replicas.len() {
            return Some("not all its replicas are in sync");
        }
        if self.clients.waits_on(id) {
            return Some("a write is unanswered");
        }
        let copies = &self.checker.ledgers[&id].copies;
        if self.excused() == 0 {
            if !self.producers.are_idle() {
                return Some("a transactional producer is unanswered");
            }
            if !self.atomicity.has_reached(id, copies.get(&leader).map_or(0, |copy| copy.end())) {
                return Some("a transaction hangs");
            }
        }
        let is_level = |broker| {
            let (replica, copy, model) =
                (self.replica(broker, id)?, copies.get(&broker)?, copies.get(&leader)?);
            let shared = copy.start.max(model.start)..model.end();
            let is_equal = copy.end() == model.end()
                && shared.into_iter().all(|at| copy.at(at) == model.at(at));
            Some(
                is_equal
                    && replica.high_watermark() == model.end()
                    && replica.leader_epoch() == placement.leader_epoch,
            )
        };
        (!placement.replicas.iter().all(|&broker| is_level(broker) == Some(true)))
            .then_some("its replicas differ")
    }
}
