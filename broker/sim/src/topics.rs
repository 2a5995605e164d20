//! Creates topics, each with a ledger of what its configs promise.

use crate::client::TopicPartition;
use crate::history::{Cleanup, Ledger, Promise};
use crate::network::HostId;
use crate::world::World;

/// How long compaction keeps a tombstone.
pub const TOMBSTONE_MS: u64 = 500;

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: &'static str,
    /// For each partition.
    pub replicas: Vec<Vec<HostId>>,
    pub min_isr: usize,
    pub cleanup: Cleanup,
    /// `write.caching`, where it is set on the topic.
    pub caching: Option<bool>,
    /// Whether unclean elections are allowed, so that nothing is promised.
    pub is_unclean: bool,
}

impl Topic {
    /// One partition that keeps its records, and needs two replicas in sync if it has as many.
    pub fn on(name: &'static str, replicas: &[HostId]) -> Self {
        let min_isr = replicas.len().min(2);
        Self {
            name,
            replicas: vec![replicas.to_vec()],
            min_isr,
            cleanup: Cleanup::Never,
            caching: None,
            is_unclean: false,
        }
    }

    pub fn partitions(&self) -> impl Iterator<Item = TopicPartition> + use<> {
        let name = self.name;
        (0..self.replicas.len() as i32).map(move |index| TopicPartition(name, index))
    }

    fn config(&self) -> Vec<(&'static str, String)> {
        let mut config = vec![
            ("min.insync.replicas", self.min_isr.to_string()),
            ("unclean.leader.election.enable", self.is_unclean.to_string()),
        ];
        config.extend(self.caching.map(|caching| ("write.caching", caching.to_string())));
        match self.cleanup {
            Cleanup::Never => {}
            Cleanup::Compact => config.extend([
                ("cleanup.policy", "compact".into()),
                ("delete.retention.ms", TOMBSTONE_MS.to_string()),
                ("min.cleanable.dirty.ratio", "0.01".into()),
                ("segment.ms", "400".into()),
            ]),
            Cleanup::Delete { retention_ms, segment_ms } => config.extend([
                ("retention.ms", retention_ms.to_string()),
                ("segment.ms", segment_ms.to_string()),
                ("segment.bytes", "1000000".into()),
            ]),
        }
        config
    }
}

impl World {
    pub fn create(&mut self, topic: &Topic) {
        let durable_copies = if topic.caching == Some(true) { 0 } else { topic.min_isr };
        for partition in topic.partitions() {
            let mut ledger =
                Ledger::new(partition, Promise { durable_copies, cleanup: topic.cleanup });
            ledger.is_excused = topic.is_unclean;
            self.history.borrow_mut().ledgers.insert(partition, ledger);
        }
        let topic = topic.clone();
        self.ask("a topic is created", async move |client| {
            client.create_topic(topic.name, &topic.replicas, &topic.config()).await;
        });
    }
}
