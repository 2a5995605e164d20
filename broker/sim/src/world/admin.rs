//! What users ask of the cluster.

use evenkeel_metadata::{
    BrokerId, Election, NewTopic, Partition, PartitionId, Reassignment, Request, TopicId,
};
use rand::Rng;

use super::{Violation, World};
use crate::message::{CLIENT, Envelope, Message};

impl World {
    /// Creates a topic with these replicas for each partition, and waits until it exists.
    pub fn create_topic(
        &mut self,
        name: &str,
        replicas: &[Vec<BrokerId>],
        min_isr: Option<usize>,
    ) -> Result<TopicId, Violation> {
        let id = self.begin_to_create_topic(name, replicas, min_isr);
        self.run_until("the topic exists", |world| world.metadata().topic(id).is_some())?;
        Ok(id)
    }

    pub(crate) fn begin_to_create_topic(
        &mut self,
        name: &str,
        replicas: &[Vec<BrokerId>],
        min_isr: Option<usize>,
    ) -> TopicId {
        let id = TopicId::from_u128(self.rng.random());
        let topic = NewTopic {
            assignments: (0..).zip(replicas.iter().cloned()).collect(),
            configs: min_isr
                .map(|n| ("min.insync.replicas".into(), Some(n.to_string())))
                .into_iter()
                .collect(),
            ..NewTopic::with_defaults(id, name)
        };
        self.request(Request::CreateTopics { topics: vec![topic], validate_only: false });
        id
    }

    /// Asks for a topic to be deleted.
    pub fn delete_topic(&mut self, id: TopicId) {
        self.request(Request::DeleteTopics(vec![id]));
    }

    /// Asks for a move, or with `None` for its cancellation.
    pub fn reassign(&mut self, id: PartitionId, target: Option<Vec<BrokerId>>) {
        let Some(topic) = self.metadata().topic(id.topic) else { return };
        let wanted = Reassignment { topic: topic.name.to_string(), index: id.index, target };
        self.request(Request::Reassign {
            moves: vec![wanted],
            allow_replication_factor_change: true,
        });
    }

    /// Asks for an election. An unclean one excuses whatever that partition loses.
    pub fn elect(&mut self, id: PartitionId, election: Election) {
        if election == Election::Unclean {
            self.checker.excuse(id);
        }
        self.request(Request::ElectLeaders { election, partitions: vec![id] });
    }

    /// DeleteRecords: the leader drops what lies below `offset`, if that is committed.
    pub fn delete_records(&mut self, id: PartitionId, offset: i64) {
        let Some(leader) = self.believed_leader(id) else { return };
        let Some(replica) = self.replica(leader, id).filter(|replica| replica.is_leader()) else {
            return;
        };
        let offset = offset.min(replica.high_watermark());
        self.checker
            .ledgers
            .entry(id)
            .and_modify(|ledger| ledger.deleted_below = ledger.deleted_below.max(offset));
        self.trace(format_args!("DELETE RECORDS of {id:?} below {offset}"));
        self.drive(leader, |process, _| {
            process
                .replicas
                .entry(id)
                .and_modify(|held| held.replica.tend_log(|log| log.advance_start(offset)));
            Ok(())
        });
    }

    /// A partition as the committed metadata has it; an empty one if it doesn't exist.
    pub fn partition(&self, id: PartitionId) -> Partition {
        self.metadata().partition(id).cloned().unwrap_or_default()
    }

    /// Sends a request straight to the controller, if there is one.
    pub(crate) fn request(&mut self, request: Request) {
        self.trace(format_args!("ASK {request:?}"));
        if let Some(to) = self.quorum.leader() {
            self.tell_controller(Envelope { from: CLIENT, to, message: Message::Request(request) });
        }
    }
}
