//! The state that every broker holds a copy of.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::access::{Access, set};
use crate::config::Overrides;
use crate::deletions::{Deletion, Deletions};
use crate::error::refuse;
use crate::{
    ApiError, BrokerEpoch, BrokerId, BrokerInfo, Changes, ConfigOwner, DiskFault, Entry,
    FormatLevel, MetadataRecord, OLDEST_FORMAT_LEVEL, Partition, PartitionId,
    REMOTE_SEGMENTS_TOPIC, Restore, Topic, TopicId, Wait,
};

const REMEMBERED_TERMS: usize = 1000;
static NONE: Overrides = Overrides::new();

/// Brokers, topics, placement and configs. A clone shares its memory with the original.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterState {
    format_level: FormatLevel,
    stored: Stored,
    index: Index,
}

impl Default for ClusterState {
    fn default() -> Self {
        Self::from_stored(OLDEST_FORMAT_LEVEL, Stored::default(), Level2::default())
    }
}

/// What a snapshot holds. Its layout is that of format level 1, and must stay so.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stored {
    version: u64,
    cluster_id: Option<Arc<str>>,
    awaited_voters: BTreeSet<BrokerId>,
    brokers: OrdMap<BrokerId, Arc<BrokerInfo>>,
    last_broker_epoch: BrokerEpoch,
    topics: OrdMap<TopicId, Arc<Topic>>,
    cluster_overrides: Arc<Overrides>,
    broker_overrides: OrdMap<BrokerId, Arc<Overrides>>,
    next_producer_id: i64,
    access: Arc<Access>,
    #[serde(skip)]
    pub level_2: Level2,
}

/// What follows [`Stored`] in a snapshot from format level 2 on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Level2 {
    static_nodes: OrdMap<BrokerId, Arc<str>>,
    /// At level 1, only those since the snapshot that this state was read from.
    pub deletions: Deletions,
    /// Raft's latest terms, by the index of their first entries. Level 1 doesn't store them either.
    terms: OrdMap<u64, u64>,
    disk_faults: OrdMap<BrokerId, DiskFault>,
    restore: Option<Restore>,
    pub group_overrides: OrdMap<String, Arc<Overrides>>,
}

/// What follows from [`Stored`], kept so that nobody need scan every partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Index {
    names: OrdMap<Arc<str>, TopicId>,
    leaderless: OrdSet<PartitionId>,
    moving: OrdSet<PartitionId>,
    holdings: OrdMap<BrokerId, Holding>,
    partitions: usize,
}

/// One broker's replicas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Holding {
    partitions: OrdSet<PartitionId>,
    /// How many of them come first.
    preferred: usize,
}

/// How many replicas a broker holds, and how many of them come first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub replicas: usize,
    pub preferred: usize,
}

/// An entry was decided on another version of the state, and changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the entry was decided on another version of the metadata")]
pub struct Stale;

impl ClusterState {
    /// How many entries have been applied.
    pub fn version(&self) -> u64 {
        self.stored.version
    }

    /// The finalized format level. Nothing newer may be stored or sent.
    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// The cluster's id, once it is bootstrapped.
    pub fn cluster_id(&self) -> Option<&str> {
        self.stored.cluster_id.as_deref()
    }

    /// The initial voters that have not come up yet.
    pub fn awaited_voters(&self) -> &BTreeSet<BrokerId> {
        &self.stored.awaited_voters
    }

    /// Whether topics can be created: the cluster has an id, and each initial voter has been up.
    pub fn is_formed(&self) -> bool {
        self.stored.cluster_id.is_some() && self.stored.awaited_voters.is_empty()
    }

    /// Says whom the cluster waits for, unless it is formed.
    pub fn check_formed(&self) -> Result<(), ApiError> {
        if !self.is_formed() {
            let awaited = Vec::from_iter(self.awaited_voters());
            refuse!(
                BrokerNotAvailable,
                "The cluster is forming, and waits for brokers {awaited:?}."
            );
        }
        Ok(())
    }

    /// Whether partitions may have records that only the object store holds. It never turns false.
    pub fn is_tiered(&self) -> bool {
        self.index.names.contains_key(REMOTE_SEGMENTS_TOPIC)
    }

    /// The restore that is under way, if any.
    pub fn restore(&self) -> Option<&Restore> {
        self.stored.level_2.restore.as_ref()
    }

    pub fn broker(&self, id: BrokerId) -> Option<&BrokerInfo> {
        self.stored.brokers.get(&id).map(Arc::as_ref)
    }

    /// Every registered broker, fenced ones too, by id.
    pub fn brokers(&self) -> impl Iterator<Item = &BrokerInfo> {
        self.stored.brokers.values().map(Arc::as_ref)
    }

    /// Whether a broker is registered, and neither fenced nor stopping.
    pub fn is_active(&self, id: BrokerId) -> bool {
        self.broker(id).is_some_and(BrokerInfo::is_active)
    }

    /// The `broker.node` that a broker was started with, once it has told the controller.
    pub fn static_node(&self, id: BrokerId) -> Option<&str> {
        self.stored.level_2.static_nodes.get(&id).map(Arc::as_ref)
    }

    /// A broker's `broker.node`. None means that it shares its node with no other broker.
    pub fn node_of(&self, id: BrokerId) -> Option<&str> {
        let dynamic = self.overrides(ConfigOwner::Broker(id)).get("broker.node");
        let node = dynamic.map(String::as_str).or_else(|| self.static_node(id));
        node.map(str::trim).filter(|node| !node.is_empty())
    }

    /// What a broker last said was wrong with its disk.
    pub fn disk_fault(&self, id: BrokerId) -> Option<DiskFault> {
        self.stored.level_2.disk_faults.get(&id).copied()
    }

    /// Whether a broker's disk takes this topic's records, as far as is known.
    pub fn can_store(&self, id: BrokerId, topic: TopicId) -> bool {
        match self.disk_fault(id) {
            None => true,
            Some(DiskFault::Full) => self.topic(topic).is_some_and(Topic::is_internal),
            Some(DiskFault::Unusable) => false,
        }
    }

    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.stored.topics.get(&id).map(Arc::as_ref)
    }

    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topic(*self.index.names.get(name)?)
    }

    /// Every topic, by name.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.index.names.values().filter_map(|&id| self.topic(id))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topic(id.topic)?.partition(id.index)
    }

    /// The partition that a client means by a name and an index.
    pub fn partition_named(&self, topic: &str, index: i32) -> Option<(PartitionId, &Partition)> {
        let topic = self.topic_named(topic)?;
        Some((PartitionId { topic: topic.id, index }, topic.partition(index)?))
    }

    /// A partition as people write it: `orders-0`.
    pub fn partition_name(&self, id: PartitionId) -> String {
        match self.topic(id.topic) {
            Some(topic) => format!("{}-{}", topic.name, id.index),
            None => format!("{}-{}", id.topic, id.index),
        }
    }

    /// Every partition, by id.
    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.stored.topics.values().flat_map(|topic| topic.partitions())
    }

    pub fn partition_count(&self) -> usize {
        self.index.partitions
    }

    /// The partitions of which a broker holds a replica, by id.
    pub fn partitions_on(&self, id: BrokerId) -> impl Iterator<Item = (PartitionId, &Partition)> {
        let held = self.index.holdings.get(&id).into_iter().flat_map(|it| &it.partitions);
        held.filter_map(|&id| Some((id, self.partition(id)?)))
    }

    pub fn leaderless(&self) -> impl Iterator<Item = PartitionId> {
        self.index.leaderless.iter().copied()
    }

    /// The partitions that are being reassigned.
    pub fn moving(&self) -> impl Iterator<Item = PartitionId> {
        self.index.moving.iter().copied()
    }

    /// Whether a broker still leads a partition that another could take over. A stopping broker
    /// waits for this to turn false.
    pub fn has_leadership_to_hand_over(&self, id: BrokerId) -> bool {
        self.partitions_on(id).any(|(_, p)| p.leader == Some(id) && p.isr.len() > 1)
    }

    /// Why a partition has no leader, if it exists and has none.
    pub fn wait(&self, id: PartitionId) -> Option<Wait> {
        let partition = self.partition(id).filter(|partition| partition.leader.is_none())?;
        let split = |ids: &[BrokerId]| -> (Vec<_>, Vec<_>) {
            ids.iter().partition(|&&id| self.is_active(id))
        };
        let (in_sync, _) = split(&partition.isr);
        let (eligible, eligible_down) = split(&partition.eligible);
        let (last_known, last_known_down) = split(&partition.last_known_eligible);
        Some(if !in_sync.is_empty() {
            Wait::Election(in_sync)
        } else if !eligible.is_empty() {
            Wait::Election(eligible)
        } else if !eligible_down.is_empty() {
            Wait::AnyOf(eligible_down)
        } else if !last_known_down.is_empty() {
            Wait::AllOf(last_known_down)
        } else if !last_known.is_empty() {
            Wait::Election(last_known)
        } else {
            Wait::UncleanElection
        })
    }

    pub fn overrides(&self, owner: ConfigOwner) -> &Overrides {
        match owner {
            ConfigOwner::Cluster => &self.stored.cluster_overrides,
            ConfigOwner::Broker(id) => self.stored.broker_overrides.get(&id).map_or(&NONE, |o| o),
            ConfigOwner::Topic(id) => self.topic(id).map_or(&NONE, Topic::overrides),
        }
    }

    /// A group's own configs. They are set by name, whether or not the group exists.
    pub fn group_overrides(&self, group: &str) -> &Overrides {
        self.stored.level_2.group_overrides.get(group).map_or(&NONE, |own| own)
    }

    /// The groups that have configs of their own.
    pub fn configured_groups(&self) -> impl ExactSizeIterator<Item = &String> {
        self.stored.level_2.group_overrides.keys()
    }

    /// Users, ACLs and quotas. States in which they are unchanged share the pointer.
    pub fn access(&self) -> &Arc<Access> {
        &self.stored.access
    }

    /// Applies an entry, unless it was decided on another version.
    pub fn apply(&mut self, entry: &Entry) -> Result<Changes, Stale> {
        if entry.base_version != self.stored.version {
            return Err(Stale);
        }
        let mut changes = Changes::default();
        for record in &entry.records {
            self.note(record, &mut changes);
            self.replay(record);
        }
        self.stored.version += 1;
        Ok(changes)
    }

    fn note(&self, record: &MetadataRecord, changes: &mut Changes) {
        // It changes the configs of every other topic.
        changes.broker_configs |=
            matches!(record, MetadataRecord::Topic { name, .. } if name == REMOTE_SEGMENTS_TOPIC);
        match record {
            MetadataRecord::Bootstrapped { .. }
            | MetadataRecord::NextProducerId(_)
            | MetadataRecord::GroupConfigs { .. }
            | MetadataRecord::Access(_) => {}
            MetadataRecord::FormatLevel(_) | MetadataRecord::StaticNode { .. } => {}
            MetadataRecord::Restore(_) | MetadataRecord::RestoredAccess(_) => {}
            MetadataRecord::Broker(broker) => changes.brokers.extend([broker.id()]),
            MetadataRecord::DiskFault { broker, .. } => changes.brokers.extend([*broker]),
            MetadataRecord::BrokerRemoved(id) => {
                changes.brokers.insert(*id);
                changes.broker_configs |= self.stored.broker_overrides.contains_key(id);
            }
            MetadataRecord::Topic { id, .. } | MetadataRecord::TopicRemoved(id) => {
                changes.topics.insert(*id);
                let partitions = self.topic(*id).into_iter().flat_map(Topic::partitions);
                changes.partitions.extend(partitions.map(|(id, _)| id));
            }
            MetadataRecord::Partition(id, _) => changes.partitions.extend([*id]),
            MetadataRecord::Config { owner: ConfigOwner::Topic(id), .. } => {
                changes.topic_configs.insert(*id);
            }
            MetadataRecord::Config { .. } => changes.broker_configs = true,
        }
    }

    /// Applies one record, and leaves the version alone.
    pub(crate) fn replay(&mut self, record: &MetadataRecord) {
        let Self { format_level, stored, index } = self;
        match record {
            MetadataRecord::FormatLevel(level) => *format_level = *level,
            MetadataRecord::StaticNode { broker, node } => {
                set(&mut stored.level_2.static_nodes, *broker, node.as_deref().map(Arc::from));
            }
            MetadataRecord::DiskFault { broker, fault } => {
                set(&mut stored.level_2.disk_faults, *broker, *fault);
            }
            MetadataRecord::Bootstrapped { cluster_id, initial_voters } => {
                stored.cluster_id = Some(cluster_id.as_str().into());
                stored.awaited_voters = initial_voters.iter().copied().collect();
            }
            MetadataRecord::Broker(broker) => {
                if !broker.fenced {
                    stored.awaited_voters.remove(&broker.id());
                }
                let disk = stored.brokers.get(&broker.id()).map(|old| old.registration.disk);
                if disk != Some(broker.registration.disk) {
                    stored.level_2.deletions.forget_replicas(|id| id == broker.id());
                }
                stored.last_broker_epoch = stored.last_broker_epoch.max(broker.epoch);
                stored.brokers.insert(broker.id(), Arc::new((**broker).clone()));
            }
            MetadataRecord::BrokerRemoved(id) => {
                stored.awaited_voters.remove(id);
                stored.brokers.remove(id);
                stored.broker_overrides.remove(id);
                stored.level_2.static_nodes.remove(id);
                stored.level_2.disk_faults.remove(id);
            }
            MetadataRecord::Topic { id, name } => {
                let (id, name) = (*id, Arc::<str>::from(name.as_str()));
                let topic =
                    Topic { id, name, partitions: <_>::default(), overrides: <_>::default() };
                index.names.insert(topic.name.clone(), id);
                stored.topics.insert(id, Arc::new(topic));
            }
            MetadataRecord::TopicRemoved(id) => {
                stored.level_2.deletions.insert(Deletion::Topic(*id));
                let Some(topic) = stored.topics.remove(id) else { return };
                index.names.remove(&topic.name);
                topic.partitions().for_each(|(id, old)| index.replace(id, Some(old), None));
            }
            MetadataRecord::Partition(id, new) => {
                let Some(topic) = stored.topics.get_mut(&id.topic) else { return };
                let old = topic.partition(id.index);
                if let Some(old) = old {
                    stored.level_2.deletions.note_replicas(*id, &old.replicas, &new.replicas);
                }
                index.replace(*id, old, Some(new));
                let partitions = &mut Arc::make_mut(topic).partitions;
                match partitions.get_mut(id.index as usize) {
                    Some(old) => *old = Arc::new(new.clone()),
                    None => partitions.push_back(Arc::new(new.clone())),
                }
            }
            MetadataRecord::Config { owner, name, value } => {
                let Some(overrides) = stored.overrides_mut(*owner) else { return };
                match value {
                    Some(value) => overrides.insert(name.clone(), value.clone()),
                    None => overrides.remove(name),
                };
            }
            MetadataRecord::GroupConfigs { group, configs } => {
                let own = (!configs.is_empty()).then(|| Arc::new(configs.clone()));
                set(&mut stored.level_2.group_overrides, group.clone(), own);
            }
            MetadataRecord::Restore(restore) => stored.level_2.restore.clone_from(restore),
            MetadataRecord::RestoredAccess(access) => stored.access = access.clone(),
            MetadataRecord::NextProducerId(next) => stored.next_producer_id = *next,
            MetadataRecord::Access(record) => {
                Arc::make_mut(&mut stored.access).replay((**record).clone())
            }
        }
    }

    /// Notes that a Raft term begins with the entry at `index`.
    pub fn begin_term(&mut self, term: u64, index: u64) {
        let terms = &mut self.stored.level_2.terms;
        terms.insert(index, term);
        if terms.len() > REMEMBERED_TERMS {
            *terms = terms.without_min().1;
        }
    }

    /// The term of an applied Raft entry, unless that is too long ago.
    pub fn term_at(&self, index: u64) -> Option<u64> {
        self.stored.level_2.terms.get_prev(&index).map(|(_, term)| *term)
    }

    /// Prepares this copy to replace all others, which may be up to `changes` versions ahead. It
    /// takes a later version, and forgets its Raft terms and its removed replicas, since the
    /// entries that it lacks may contradict both.
    pub fn supersede(&mut self, changes: u64) {
        self.stored.version += changes;
        self.stored.level_2.terms.clear();
        self.stored.level_2.deletions.forget_replicas(|_| true);
    }

    pub(crate) fn topic_names(&self) -> impl Iterator<Item = &str> {
        self.index.names.keys().map(Arc::as_ref)
    }

    pub(crate) fn load(&self, id: BrokerId) -> Load {
        let load = |it: &Holding| Load { replicas: it.partitions.len(), preferred: it.preferred };
        self.index.holdings.get(&id).map(load).unwrap_or_default()
    }

    pub(crate) fn last_broker_epoch(&self) -> BrokerEpoch {
        self.stored.last_broker_epoch
    }

    pub(crate) fn next_producer_id(&self) -> i64 {
        self.stored.next_producer_id
    }

    pub(crate) fn stored(&self) -> &Stored {
        &self.stored
    }

    pub(crate) fn from_stored(format_level: FormatLevel, stored: Stored, level_2: Level2) -> Self {
        let mut index = Index::default();
        for topic in stored.topics.values() {
            index.names.insert(topic.name.clone(), topic.id);
            topic.partitions().for_each(|(id, new)| index.replace(id, None, Some(new)));
        }
        Self { format_level, stored: Stored { level_2, ..stored }, index }
    }
}

impl Stored {
    fn overrides_mut(&mut self, owner: ConfigOwner) -> Option<&mut Overrides> {
        Some(Arc::make_mut(match owner {
            ConfigOwner::Cluster => &mut self.cluster_overrides,
            ConfigOwner::Broker(id) => self.broker_overrides.entry(id).or_default(),
            ConfigOwner::Topic(id) => &mut Arc::make_mut(self.topics.get_mut(&id)?).overrides,
        }))
    }
}

impl Index {
    fn replace(&mut self, id: PartitionId, old: Option<&Partition>, new: Option<&Partition>) {
        let track = |set: &mut OrdSet<PartitionId>, test: fn(&Partition) -> bool| {
            match (old.is_some_and(test), new.is_some_and(test)) {
                (false, true) => set.insert(id),
                (true, false) => set.remove(&id),
                _ => None,
            };
        };
        track(&mut self.leaderless, |partition| partition.leader.is_none());
        track(&mut self.moving, Partition::is_moving);
        self.partitions = self.partitions + usize::from(new.is_some()) - usize::from(old.is_some());

        let [old, new] = [old, new].map(|p| p.map_or(&[][..], |p| &p.replicas));
        if old == new {
            return;
        }
        for (position, &broker) in new.iter().enumerate() {
            let holding = self.holdings.entry(broker).or_default();
            holding.partitions.insert(id);
            holding.preferred += usize::from(position == 0);
        }
        for (position, &broker) in old.iter().enumerate() {
            let holding = self.holdings.entry(broker).or_default();
            holding.preferred -= usize::from(position == 0);
            if !new.contains(&broker) {
                holding.partitions.remove(&id);
            }
            if holding.partitions.is_empty() {
                self.holdings.remove(&broker);
            }
        }
    }
}
