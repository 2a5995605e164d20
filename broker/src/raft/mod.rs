//! Consensus on the metadata: openraft, with our files, connections and failure detection.

mod committed;
pub mod connection;
mod disk;
mod file;
mod log;
mod machine;
mod network;
pub mod peers;
mod recovery;
mod reversion;
mod store;
mod succession;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, Config, EmptyNode, Raft, ReadPolicy, SnapshotPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use self::log::LogStore;
use self::machine::Machine;
pub use self::machine::Publish;
use self::network::Network;
use self::peers::{Links, Peers};
pub use self::recovery::recover_quorum;
use self::store::Stored;
use self::succession::Suspicion;
pub use self::types::{Member, Seats};
use self::types::{Position, Proposal, Types};

/// A member that has not answered for this long is not counted on.
const LONG_SILENCE: Duration = Duration::from_secs(1);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
const NEAR_ENTRIES: u64 = 16;
const ENTRIES_BETWEEN_SNAPSHOTS: u64 = 500;

/// One member's time as the leader. A later one compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reign {
    pub term: u64,
    pub member: Member,
}

/// The members, as the leader sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quorum {
    pub leader: Reign,
    /// How many entries are committed.
    pub committed: u64,
    pub members: Vec<Standing>,
}

/// How one member keeps up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub member: Member,
    pub votes: bool,
    /// How many entries it is known to hold.
    pub log_end: Option<u64>,
    /// The time since it last answered.
    pub silence: Option<Duration>,
}

impl Standing {
    fn answers(&self) -> bool {
        self.silence.is_some_and(|silence| silence < LONG_SILENCE)
    }
}

/// This broker's part in Raft.
pub struct Node {
    raft: Arc<Raft<Types, Machine>>,
    log: LogStore,
    peers: Arc<Peers>,
    network: Network,
    suspicion: Mutex<Suspicion>,
    leader_gone: Notify,
    /// A leader, and an entry of its log that differs from one that is committed here.
    contradiction: watch::Sender<Option<(Member, Position)>>,
}

fn config() -> anyhow::Result<Config> {
    let config = Config {
        // These are the last resort: see `succession`. openraft wakes five times a heartbeat, so
        // they also set what an idle broker costs.
        heartbeat_interval: 480,
        election_timeout_min: 1000,
        election_timeout_max: 1500,
        enable_pre_vote: Some(true),
        // The others replace a restarted leader at once, so it must not carry on.
        enable_leader_restore: Some(false),
        backoff: "10ms 20ms ...250ms".into(),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_BETWEEN_SNAPSHOTS),
        max_in_snapshot_log_to_keep: ENTRIES_BETWEEN_SNAPSHOTS / 5,
        max_payload_entries: 64,
        ..Config::default()
    };
    Ok(config.validate()?)
}

impl Node {
    /// Opens the files in `folder`, and starts Raft on the current runtime.
    pub async fn start(folder: &Path, peers: Arc<Peers>, publish: Publish) -> anyhow::Result<Self> {
        let (log, snapshots) = Stored::read(folder)?.resume()?;
        let machine = Machine::new(snapshots, publish)
            .with_context(|| format!("cannot read the snapshot in {}", folder.display()))?;
        let links = || Arc::new(Links::new(peers.clone()));
        let network = Network {
            urgent: links(),
            bulk: links(),
            committed: log.committed.clone(),
            reversions: Arc::default(),
            muted: Arc::default(),
            stalled: Arc::default(),
        };
        let (me, config) = (peers.member(), Arc::new(config()?));
        let raft = Arc::new(Raft::new(me, config, network.clone(), log.clone(), machine).await?);
        network.reversions.raft.get_or_init(|| Arc::downgrade(&raft));
        // The metrics, from which the seats are read, are blank until Raft has taken a first step.
        raft.is_initialized().await?;
        let (suspicion, leader_gone) = (Mutex::default(), Notify::new());
        let node = Self {
            raft,
            log,
            peers,
            network,
            suspicion,
            leader_gone,
            contradiction: watch::Sender::default(),
        };
        if node.seats().voters() == BTreeSet::from([me]) {
            node.stand().await?;
        }
        Ok(node)
    }

    /// Whether this disk has never held an entry.
    pub fn is_blank(&self) -> bool {
        self.log.last().is_none()
    }

    /// Durably writes the first entry of a new cluster.
    pub async fn found(&self, voters: BTreeSet<Member>) -> anyhow::Result<()> {
        Ok(self.raft.initialize(voters).await?)
    }

    /// Stands for election now, without a pre-vote. Nothing happens if this member leads.
    pub async fn stand(&self) -> anyhow::Result<()> {
        Ok(self.raft.trigger().elect(false).await?)
    }

    /// The newest seats, committed or not.
    pub fn seats(&self) -> Seats {
        self.raft.server_metrics().borrow_watched().membership_config.membership().into()
    }

    /// The newest seats that are known to be committed.
    pub fn committed_seats(&self) -> Seats {
        self.raft.server_metrics().borrow_watched().committed_membership_config.membership().into()
    }

    /// This member's reign, if it leads and is not muted.
    pub fn reign(&self) -> Option<Reign> {
        let watch = self.raft.server_metrics();
        let metrics = watch.borrow_watched();
        let reign = Reign { term: metrics.vote.leader_id.term.0, member: metrics.id };
        (metrics.state.is_leader() && !self.is_muted()).then_some(reign)
    }

    /// Tells `on_change` each new term and leader, until Raft stops; then says why it did.
    pub async fn follow(&self, mut on_change: impl FnMut(u64, Option<Reign>)) -> anyhow::Error {
        let mut watch = self.raft.server_metrics();
        loop {
            let vote = types::Vote::from(watch.borrow_and_update().vote);
            let other = Reign { term: vote.term, member: vote.candidate };
            let follows = vote.won && vote.candidate != self.peers.member();
            on_change(vote.term, self.reign().or(follows.then_some(other)));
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
    pub fn take_reversions(&self) -> Vec<Member> {
        std::mem::take(&mut self.network.reversions.seen.lock())
    }

    /// Confirms with a majority that this member leads, and applies all that they committed.
    pub async fn confirm_lead(&self) -> anyhow::Result<()> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await?;
        Ok(())
    }

    /// As [`Node::confirm_lead`], and also waits for this member's own earlier proposals.
    pub async fn settle(&self) -> anyhow::Result<()> {
        self.confirm_lead().await?;
        let last = self.log.last().map(|position| position.index);
        self.raft.wait(Some(SETTLE_TIMEOUT)).applied_index_at_least(last, "settle").await?;
        Ok(())
    }

    /// Whether this member leads, and a majority has answered it lately.
    pub async fn is_backed(&self) -> bool {
        self.raft.get_read_linearizer(ReadPolicy::LeaseRead).await.is_ok()
    }

    /// Commits and applies an encoded entry. After an error it may yet take effect.
    pub async fn propose(&self, entry: Vec<u8>) -> anyhow::Result<()> {
        let took_effect = self.raft.client_write(Proposal(entry.into())).await?.data;
        anyhow::ensure!(took_effect, evenkeel_metadata::Stale);
        Ok(())
    }

    /// Starts sending the log to `members`.
    pub async fn add_learners(&self, members: BTreeSet<Member>) -> anyhow::Result<()> {
        let nodes = members.into_iter().map(|member| (member, EmptyNode {})).collect();
        self.change(ChangeMembers::AddNodes(nodes)).await
    }

    pub async fn remove_learners(&self, members: BTreeSet<Member>) -> anyhow::Result<()> {
        self.change(ChangeMembers::RemoveNodes(members)).await
    }

    /// Goes over to `voters` by joint consensus. The others stay on as learners.
    pub async fn set_voters(&self, voters: BTreeSet<Member>) -> anyhow::Result<()> {
        self.change(ChangeMembers::ReplaceAllVoters(voters)).await
    }

    async fn change(&self, change: ChangeMembers<Member, EmptyNode>) -> anyhow::Result<()> {
        self.raft.change_membership(change, true).await?;
        Ok(())
    }

    /// Sends to a member that has just come back, without waiting out the back-off.
    pub async fn welcome_back(&self, member: Member) {
        self.raft.trigger().reset_backoff([member]).await.ok();
    }

    /// Starts to pass the lead to the live voter that has the most of the log, among those that
    /// are `willing`. Returns whether there is one.
    pub async fn abdicate(&self, willing: impl Fn(Member) -> bool) -> bool {
        let members = self.quorum().map(|quorum| quorum.members).unwrap_or_default();
        let heir = members
            .into_iter()
            .filter(|it| it.votes && it.member != self.peers.member() && willing(it.member))
            .filter(Standing::answers)
            .max_by_key(|it| it.log_end);
        let Some(Standing { member, .. }) = heir else { return false };
        tracing::info!(to = member.node, "handing over the controller's seat");
        self.raft.trigger().transfer_leader(member).await.is_ok()
    }

    /// The members that answer this leader, and lack little or none of its log.
    pub fn keeping_up(&self) -> BTreeSet<Member> {
        let Some(Quorum { committed, members, .. }) = self.quorum() else { return BTreeSet::new() };
        let is_near = |it: &Standing| it.log_end.is_some_and(|end| end + NEAR_ENTRIES >= committed);
        members.iter().filter(|it| it.answers() && is_near(it)).map(|it| it.member).collect()
    }

    /// The members and their progress, if this one leads.
    pub fn quorum(&self) -> Option<Quorum> {
        let leader = self.reign()?;
        let metrics = self.raft.metrics().borrow_watched().clone();
        let (matched, heard) = (metrics.replication?, metrics.heartbeat?);
        let seats = self.committed_seats();
        let voters = seats.voters();
        let standing = |member: Member| Standing {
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
        Some(Quorum {
            leader,
            committed,
            members: seats.members.into_iter().map(standing).collect(),
        })
    }

    pub async fn stop(&self) {
        self.raft.shutdown().await.ok();
    }
}
