//! Consensus on the metadata: openraft, with our files, connections and failure detection.

mod committed;
mod disk;
mod failure_detector;
mod fast_failover;
mod file;
mod log;
mod machine;
mod network;
mod recovery;
mod reversion;
mod store;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use evenkeel_disk::DataDir;
use evenkeel_peer::{Links, PeerId, Peers};
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, Config, EmptyNode, Raft, ReadPolicy, SnapshotPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use self::failure_detector::FailureDetector;
use self::log::LogStore;
pub use self::machine::Publish;
use self::machine::{Applied, StateMachine};
use self::network::Network;
pub use self::recovery::{recover_quorum, recover_quorum_once};
use self::store::{RaftFiles, SnapshotStore};
pub use self::types::Membership;
use self::types::{LogId, Records, Types};

/// A member that has not answered for this long is not counted on.
const LONG_SILENCE: Duration = Duration::from_secs(1);
const ELECTION_TIMEOUT_MAX: Duration = Duration::from_millis(1500);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
const NEAR_ENTRIES: u64 = 16;
const ENTRIES_BETWEEN_SNAPSHOTS: u64 = 500;

/// The leader of a Raft term. A later one compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Leader {
    pub term: u64,
    pub member: PeerId,
}

/// The members, as the leader sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuorumStatus {
    pub leader: Leader,
    /// How many entries are committed.
    pub committed: u64,
    pub members: Vec<MemberStatus>,
}

/// How one member keeps up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub member: PeerId,
    pub votes: bool,
    /// How many entries it is known to hold.
    pub log_end: Option<u64>,
    /// The time since it last answered.
    pub silence: Option<Duration>,
}

impl MemberStatus {
    fn answers(&self) -> bool {
        self.silence.is_some_and(|silence| silence < LONG_SILENCE)
    }
}

/// This broker's part in Raft.
pub struct RaftNode {
    raft: Arc<Raft<Types, StateMachine>>,
    log: LogStore,
    snapshots: SnapshotStore,
    peers: Arc<Peers>,
    network: Network,
    detector: Mutex<FailureDetector>,
    leader_gone: Notify,
    /// A leader, and an entry of its log that differs from one that is committed here.
    contradiction: watch::Sender<Option<(PeerId, LogId)>>,
}

fn config() -> anyhow::Result<Config> {
    let config = Config {
        // These are the last resort: see `fast_failover`. openraft wakes five times a heartbeat, so
        // they also set what an idle broker costs.
        heartbeat_interval: 480,
        election_timeout_min: 1000,
        election_timeout_max: ELECTION_TIMEOUT_MAX.as_millis() as u64,
        enable_pre_vote: Some(true),
        // The others replace a restarted leader at once, so it must not carry on.
        enable_leader_restore: Some(false),
        backoff: Some("10ms 20ms ...250ms".into()),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_BETWEEN_SNAPSHOTS),
        max_in_snapshot_log_to_keep: ENTRIES_BETWEEN_SNAPSHOTS / 5,
        max_payload_entries: 64,
        ..Config::default()
    };
    Ok(config.validate()?)
}

impl RaftNode {
    /// Opens the metadata in `dir`, and starts Raft on the current runtime.
    pub async fn start(dir: &DataDir, peers: Arc<Peers>, publish: Publish) -> anyhow::Result<Self> {
        let (log, snapshots) = RaftFiles::read(dir)?.resume().await?;
        let machine = StateMachine::new(snapshots.clone(), publish).with_context(|| {
            format!("cannot read the snapshot in {}", dir.metadata_path().display())
        })?;
        let links = || Arc::new(Links::new(peers.clone()));
        let network = Network {
            urgent: links(),
            bulk: links(),
            committed: log.committed.clone(),
            reversions: Arc::default(),
            muted: Arc::default(),
            stalled: Arc::default(),
        };
        let (me, config) = (peers.id(), Arc::new(config()?));
        let raft = Arc::new(Raft::new(me, config, network.clone(), log.clone(), machine).await?);
        network.reversions.raft.get_or_init(|| Arc::downgrade(&raft));
        // The metrics, from which the membership is read, are blank until Raft has taken a first step.
        raft.is_initialized().await?;
        let (detector, leader_gone) = (Mutex::default(), Notify::new());
        let node = Self {
            raft,
            snapshots,
            log,
            peers,
            network,
            detector,
            leader_gone,
            contradiction: watch::Sender::default(),
        };
        if node.membership().voters() == BTreeSet::from([me]) {
            node.campaign().await?;
        }
        Ok(node)
    }

    /// Whether this disk has never held an entry.
    pub fn is_blank(&self) -> bool {
        self.log.last().is_none()
    }

    /// The term and the index of the last entry.
    pub fn last_entry(&self) -> Option<(u64, u64)> {
        self.log.last().map(|last| (last.term, last.index))
    }

    /// The state as of the last entry.
    pub async fn replay(&self) -> anyhow::Result<evenkeel_metadata::ClusterState> {
        // In this order, since entries are purged only after a snapshot has them.
        let (entries, snapshot) = (self.log.entries(), self.snapshots.newest());
        let replay = move || Applied::replayed(snapshot.as_ref(), entries);
        Ok(evenkeel_host::spawn_blocking(replay).await??.state)
    }

    /// Durably writes the first entry of a new cluster.
    pub async fn bootstrap(&self, voters: BTreeSet<PeerId>) -> anyhow::Result<()> {
        Ok(self.raft.initialize(voters).await?)
    }

    /// Starts an election now, without a pre-vote. Nothing happens if this member leads.
    pub async fn campaign(&self) -> anyhow::Result<()> {
        Ok(self.raft.trigger().elect(false).await?)
    }

    /// The newest membership, committed or not.
    pub fn membership(&self) -> Membership {
        self.raft.server_metrics().borrow_watched().membership_config.membership().into()
    }

    /// The newest membership that is known to be committed.
    pub fn committed_membership(&self) -> Membership {
        self.raft.server_metrics().borrow_watched().committed_membership_config.membership().into()
    }

    /// This member and its term, if it leads and is not muted.
    pub fn leadership(&self) -> Option<Leader> {
        let watch = self.raft.server_metrics();
        let metrics = watch.borrow_watched();
        let leader = Leader { term: metrics.vote.leader_id.term.0, member: metrics.id };
        (metrics.state.is_leader() && !self.is_muted()).then_some(leader)
    }

    /// Tells `on_change` each new term and leader, until Raft stops; then says why it did.
    pub async fn follow(&self, mut on_change: impl FnMut(u64, Option<Leader>)) -> anyhow::Error {
        let mut watch = self.raft.server_metrics();
        loop {
            let vote = types::Vote::from(watch.borrow_and_update().vote);
            let other = Leader { term: vote.term, member: vote.candidate };
            let follows = vote.won && vote.candidate != self.peers.id();
            on_change(vote.term, self.leadership().or(follows.then_some(other)));
            if watch.changed().await.is_err() {
                break;
            }
        }
        match self.raft.is_initialized().await {
            Err(fatal) => anyhow!("the metadata log has failed: {fatal}"),
            Ok(_) => anyhow!("the metadata log has stopped"),
        }
    }

    /// Waits until a leader contradicts what is committed here, and says what to do about it.
    pub async fn contradicted(&self) -> anyhow::Error {
        let mut watch = self.contradiction.subscribe();
        let found = watch.wait_for(Option::is_some).await.ok().and_then(|found| *found);
        let (leader, entry) = found.expect("this holds the sender, so the wait ends in an entry");
        anyhow!(
            "the cluster's metadata contradicts what this broker knows to be committed: broker {} \
             has another entry {}. Most voters have lost changes, as when volumes are restored \
             from snapshots, so this broker stops before it deletes anything. To go on with its \
             metadata, stop every broker and run `evenkeel-broker recover-quorum --confirm` on \
             its data directory. To go on with the cluster's, keep that directory, and start this \
             broker on an empty one",
            leader.node,
            entry.index
        )
    }

    /// The members whose logs this leader has seen go back, since the last call.
    pub fn take_reversions(&self) -> Vec<PeerId> {
        std::mem::take(&mut self.network.reversions.seen.lock())
    }

    /// Confirms with a majority that this member leads, and applies all that they committed.
    pub async fn confirm_lead(&self) -> anyhow::Result<()> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await?;
        Ok(())
    }

    /// As [`RaftNode::confirm_lead`], and also waits for this member's own earlier proposals.
    pub async fn settle(&self) -> anyhow::Result<()> {
        self.confirm_lead().await?;
        let last = self.log.last().map(|position| position.index);
        self.raft.wait(Some(SETTLE_TIMEOUT)).applied_index_at_least(last, "settle").await?;
        Ok(())
    }

    /// Whether this member leads, and a majority has answered it within an election timeout.
    pub fn has_quorum(&self) -> bool {
        let members = self.quorum().map(|quorum| quorum.members).unwrap_or_default();
        let answers = |it: &&MemberStatus| it.silence.is_some_and(|it| it < ELECTION_TIMEOUT_MAX);
        let answering = members.iter().filter(answers).map(|it| it.member).collect();
        self.committed_membership().is_majority(&answering)
    }

    /// Commits and applies an encoded entry. After an error it may yet take effect.
    pub async fn propose(&self, entry: Vec<u8>) -> anyhow::Result<()> {
        let took_effect = self.raft.client_write(Records(entry.into())).await?.data;
        anyhow::ensure!(took_effect, evenkeel_metadata::Stale);
        Ok(())
    }

    /// Starts sending the log to `members`.
    pub async fn add_learners(&self, members: BTreeSet<PeerId>) -> anyhow::Result<()> {
        let nodes = members.into_iter().map(|member| (member, EmptyNode {})).collect();
        self.change(ChangeMembers::AddNodes(nodes)).await
    }

    pub async fn remove_learners(&self, members: BTreeSet<PeerId>) -> anyhow::Result<()> {
        self.change(ChangeMembers::RemoveNodes(members)).await
    }

    /// Goes over to `voters` by joint consensus. The others stay on as learners.
    pub async fn set_voters(&self, voters: BTreeSet<PeerId>) -> anyhow::Result<()> {
        self.change(ChangeMembers::ReplaceAllVoters(voters)).await
    }

    async fn change(&self, change: ChangeMembers<PeerId, EmptyNode>) -> anyhow::Result<()> {
        self.raft.change_membership(change, true).await?;
        Ok(())
    }

    /// Sends to a member that has just come back, without waiting out the back-off.
    pub async fn reset_backoff(&self, member: PeerId) {
        self.raft.trigger().reset_backoff([member]).await.ok();
    }

    /// Starts a leadership transfer to the live voter that has the most of the log, among those that
    /// are `willing`. Returns whether there is one.
    pub async fn transfer_leadership(&self, willing: impl Fn(PeerId) -> bool) -> bool {
        let members = self.quorum().map(|quorum| quorum.members).unwrap_or_default();
        let transferee = members
            .into_iter()
            .filter(|it| it.votes && it.member != self.peers.id() && willing(it.member))
            .filter(MemberStatus::answers)
            .max_by_key(|it| it.log_end);
        let Some(MemberStatus { member, .. }) = transferee else { return false };
        tracing::info!(to = member.node, "transferring the leadership of the metadata quorum");
        self.raft.trigger().transfer_leader(member).await.is_ok()
    }

    /// The members that answer this leader, and lack little or none of its log.
    pub fn keeping_up(&self) -> BTreeSet<PeerId> {
        let Some(QuorumStatus { committed, members, .. }) = self.quorum() else {
            return BTreeSet::new();
        };
        let is_near =
            |it: &MemberStatus| it.log_end.is_some_and(|end| end + NEAR_ENTRIES >= committed);
        members.iter().filter(|it| it.answers() && is_near(it)).map(|it| it.member).collect()
    }

    /// The members and their progress, if this one leads.
    pub fn quorum(&self) -> Option<QuorumStatus> {
        let leader = self.leadership()?;
        let metrics = self.raft.metrics().borrow_watched().clone();
        let (matched, heard) = (metrics.replication?, metrics.heartbeat?);
        let membership = self.committed_membership();
        let voters = membership.voters();
        let status = |member: PeerId| MemberStatus {
            member,
            votes: voters.contains(&member),
            log_end: matched.get(&member).copied().flatten().map(|id| id.index + 1),
            silence: match heard.get(&member) {
                _ if member == leader.member => Some(Duration::ZERO),
                Some(Some(at)) => Some(openraft::Instant::elapsed(&**at)),
                _ => None,
            },
        };
        let committed = metrics.local_committed.map_or(0, |id| id.index + 1);
        Some(QuorumStatus {
            leader,
            committed,
            members: membership.members.into_iter().map(status).collect(),
        })
    }

    pub async fn stop(&self) {
        self.raft.shutdown().await.ok();
    }
}
