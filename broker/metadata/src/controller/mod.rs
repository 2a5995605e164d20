//! The controller: every decision about the cluster, and no I/O.
//!
//! Its driver must:
//! 1. make a new [`Controller`] each time it becomes the Raft leader, from the state with every
//!    earlier entry applied;
//! 2. call `handle_*` as things happen, and [`Controller::handle_tick`] about every 100 ms;
//! 3. after each call, or several, take [`Controller::poll`] until it gives nothing;
//! 4. drop the controller when leadership is lost, or when a proposal fails or is
//!    [`Stale`](crate::Stale). Requests not yet answered then have an unknown outcome.

mod access;
mod brokers;
mod configs;
mod disks;
mod draft;
mod elections;
mod format;
mod internal_topics;
mod leaders;
mod losses;
mod moves;
mod notice;
mod partitions;
mod placing;
mod sessions;
#[cfg(test)]
mod tests;
mod tiering;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use notice::Notice;

use self::disks::Disks;
use self::draft::DraftState;
use self::elections::Elections;
use self::internal_topics::Review;
use self::sessions::Sessions;
use crate::config::Layers;
use crate::{
    ApiError, BrokerConfig, BrokerEpoch, BrokerId, ClusterState, ConfigOwner, Entry, LogQuery,
    MetadataRecord, PartitionId, Reply, Request, StaticConfig, TopicId, Voter,
};

const PRODUCER_ID_BLOCK: i64 = 1000;

/// The driver's name for a request, which comes back with the reply.
pub type RequestId = u64;

/// What the driver is to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// Put this through Raft, and call [`Controller::handle_committed`] once it has been applied.
    /// Only one is out at a time; what is decided meanwhile goes into the next.
    Propose(Entry),
    /// Answer a request. What it changed is committed, and shows in the state from `version` on.
    Reply { request_id: RequestId, reply: Reply, version: u64 },
    /// Ask a broker, and pass its answer to [`Controller::handle_log_answer`]. If none comes, do
    /// nothing: the controller asks again.
    QueryLogs { broker: BrokerId, query: LogQuery },
    /// Dial a broker, and call [`Controller::handle_refused`] if the connection is refused.
    Probe { broker: BrokerId, broker_epoch: BrokerEpoch },
    /// Log this, and count it.
    Notice(Notice),
}

/// Decides for the cluster while its broker leads Raft. The same calls give the same outputs.
#[derive(Debug)]
pub struct Controller {
    id: BrokerId,
    fixed: StaticConfig,
    /// The configs that all brokers share, with this broker's static ones.
    config: BrokerConfig,
    draft: DraftState,
    /// The time of the latest call.
    now: Instant,
    sessions: Sessions,
    disks: Disks,
    /// Running brokers that were seen to have started on an older copy of their disk.
    restored: BTreeSet<BrokerId>,
    voters: BTreeSet<Voter>,
    elections: Elections,
    /// Handovers that were abandoned: to whom, and when to try again.
    abandoned: BTreeMap<PartitionId, (BrokerId, Instant)>,
    next_rebalance: Instant,
    internal_topics: Review,
}

impl Controller {
    /// Takes over as broker `id`. Every unfenced broker is probed, and gets a new session.
    pub fn new(id: BrokerId, state: ClusterState, fixed: StaticConfig, now: Instant) -> Self {
        let config = Layers::new(&state, None, &fixed).broker_config();
        let mut controller = Self {
            id,
            next_rebalance: leaders::next_check(&config, now),
            fixed,
            config,
            draft: DraftState::new(state),
            now,
            sessions: Sessions::new(now),
            disks: Disks::new(now),
            restored: BTreeSet::new(),
            voters: BTreeSet::new(),
            elections: Elections::default(),
            abandoned: BTreeMap::new(),
            internal_topics: Review::Due,
        };
        controller.restart_sessions();
        controller.review_topics(controller.state().topics().map(|topic| topic.id).collect());
        controller
    }

    /// Decides a request. Its reply comes from [`Controller::poll`], with the same id.
    pub fn handle_request(&mut self, request_id: RequestId, request: Request, now: Instant) {
        self.now = now;
        if let Some((broker, epoch)) = request.sender()
            && let Err(refusal) = self.check_epoch(broker, epoch)
        {
            return self.draft.reply(request_id, Reply::Refused(refusal));
        }
        let result = match request {
            Request::Heartbeat { broker, applied_version, .. } => {
                return self.heartbeat(request_id, broker, applied_version);
            }
            Request::Register(registration) => return self.register(request_id, registration),
            Request::Bootstrap { cluster_id, initial_voters } => {
                Ok(self.bootstrap(cluster_id, initial_voters))
            }
            Request::Stop { broker, .. } => Ok(self.stop(broker)),
            Request::Stopped { broker, .. } => Ok(self.stopped(broker)),
            Request::AlterPartitions { broker, changes, .. } => {
                Ok(each(changes, |change| self.alter_partition(broker, change)))
            }
            Request::ReplicasDamaged { broker, partitions, .. } => {
                Ok(self.replicas_damaged(broker, partitions))
            }
            Request::AllocateProducerIds { .. } => Ok(self.allocate_producer_ids()),
            Request::CreateTopics { topics, validate_only } => {
                self.create_topics(topics, validate_only)
            }
            Request::DeleteTopics(topics) => self.delete_topics(topics),
            Request::CreatePartitions { topics, validate_only } => {
                Ok(each(topics, |topic| self.create_partitions(topic, validate_only)))
            }
            Request::AlterConfigs { resources, validate_only } => {
                Ok(each(resources, |resource| self.alter_config(resource, validate_only)))
            }
            Request::Reassign { moves, allow_replication_factor_change } => {
                Ok(each(moves, |wanted| self.reassign(wanted, allow_replication_factor_change)))
            }
            Request::ElectLeaders { election, partitions } => {
                Ok(each(partitions, |id| self.elect_on_request(id, election)))
            }
            Request::Unregister(broker) => self.unregister(broker),
            Request::AlterCredentials { changes, decoy_key } => {
                Ok(self.alter_credentials(changes, decoy_key))
            }
            Request::CreateAcls(acls) => Ok(each(acls, |acl| self.create_acl(acl))),
            Request::DeleteAcls(filters) => self.delete_acls(filters),
            Request::AlterQuotas { changes, validate_only } => {
                Ok(each(changes, |change| self.alter_quota(change, validate_only)))
            }
            Request::Disk { broker, report, .. } => self.note_disk(broker, report),
            Request::Finalize { level, validate_only } => self.finalize(level, validate_only),
            Request::SetStaticNode { broker, node, .. } => self.set_static_node(broker, node),
            Request::StartTiering(id) => self.start_tiering(id),
            Request::Restore(step) => self.restore(step),
            Request::RecordsLost { losses, .. } => {
                self.list_losses(losses);
                Ok(Reply::Done)
            }
        };
        self.draft.reply(request_id, result.unwrap_or_else(Reply::Refused));
    }

    /// The entry of the last [`Output::Propose`] has been applied.
    pub fn handle_committed(&mut self, now: Instant) {
        self.now = now;
        self.draft.committed();
        self.elections.start_clocks(self.draft.committed_version(), now);
    }

    /// Time has passed. With nothing due, this checks each broker once.
    pub fn handle_tick(&mut self, now: Instant) {
        self.now = now;
        self.expire_sessions();
        self.expire_elections();
        self.retry_handovers();
        self.rebalance_leaders();
        self.review_internal_topics();
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.start_elections();
        self.draft.poll()
    }

    /// The state with everything decided so far, committed or not.
    fn state(&self) -> &ClusterState {
        self.draft.state()
    }

    /// A topic's configs, leaving out what is set for single brokers.
    fn layers(&self, topic: TopicId) -> Layers<'_> {
        let own = self.state().overrides(ConfigOwner::Topic(topic));
        Layers::new(self.state(), None, &self.fixed).with_topic(own)
    }

    fn bootstrap(&mut self, cluster_id: String, mut initial_voters: Vec<BrokerId>) -> Reply {
        if self.state().cluster_id().is_none() {
            initial_voters.retain(|&id| !self.state().is_active(id));
            self.write_and_form(MetadataRecord::Bootstrapped { cluster_id, initial_voters });
        }
        Reply::Done
    }

    fn allocate_producer_ids(&mut self) -> Reply {
        let first = self.state().next_producer_id();
        self.draft.write(MetadataRecord::NextProducerId(first + PRODUCER_ID_BLOCK));
        Reply::ProducerIds(first..first + PRODUCER_ID_BLOCK)
    }
}

fn each<T>(items: Vec<T>, decide: impl FnMut(T) -> Result<(), ApiError>) -> Reply {
    Reply::Each(items.into_iter().map(decide).collect())
}
