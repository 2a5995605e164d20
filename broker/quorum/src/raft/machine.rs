//! Applies committed entries to the cluster's state, and turns that into snapshots and back.

use std::io;

use bytes::Bytes;
use evenkeel_host::spawn_blocking;
use evenkeel_metadata::{Changes, ClusterState, DecodeError};
use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};

use super::store::SnapshotStore;
use super::types::{Content, LogId, RaftEntry, Snapshot, SnapshotMeta, Types};

/// A larger entry is applied on another thread, or it would hold up heartbeats.
const MAX_INLINE_BYTES: usize = 4096;

/// Is given each new state, in order.
pub type Publish = Box<dyn FnMut(&ClusterState, Changes) + Send + Sync>;

/// The state at one point of the log. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Applied {
    pub meta: SnapshotMeta,
    pub state: ClusterState,
}

impl Applied {
    pub fn from_snapshot(snapshot: &Snapshot) -> Result<Self, DecodeError> {
        let state = ClusterState::decode(&snapshot.state)?;
        Ok(Self { meta: snapshot.meta.clone(), state })
    }

    /// With every entry applied, committed or not.
    pub fn replayed(
        snapshot: Option<&Snapshot>,
        entries: impl IntoIterator<Item = RaftEntry>,
    ) -> Result<Self, DecodeError> {
        let mut applied = snapshot.map(Self::from_snapshot).transpose()?.unwrap_or_default();
        for entry in entries {
            if Some(entry.position) > applied.meta.last {
                applied.apply(entry)?;
            }
        }
        Ok(applied)
    }

    pub fn to_snapshot(&self) -> Snapshot {
        Snapshot { meta: self.meta.clone(), state: self.state.encode().into() }
    }

    /// Returns what changed; `None` for Raft's own entries, and for one decided on an old state.
    pub fn apply(&mut self, entry: RaftEntry) -> Result<Option<Changes>, DecodeError> {
        self.meta.last = Some(entry.position);
        Ok(match entry.content {
            Content::Blank => {
                self.state.begin_term(entry.position.term, entry.position.index);
                None
            }
            Content::Membership(membership) => {
                (self.meta.membership_since, self.meta.membership) =
                    (Some(entry.position), membership);
                None
            }
            Content::Records(proposal) => {
                self.state.apply(&evenkeel_metadata::Entry::decode(&proposal.0)?).ok()
            }
        })
    }
}

/// Whether a snapshot that reaches `entry` is known to have been built from another in its place.
pub async fn has_replaced(snapshot: &Snapshot, entry: LogId) -> anyhow::Result<bool> {
    if snapshot.meta.last.is_none_or(|last| last.index < entry.index) {
        return Ok(false);
    }
    let bytes = snapshot.state.clone();
    let state = spawn_blocking(move || ClusterState::decode(&bytes)).await?;
    // Installing it reports what is wrong with one that can't be read.
    Ok(state.is_ok_and(|it| it.term_at(entry.index).is_some_and(|term| term != entry.term)))
}

/// Lives in memory: a restart begins at the snapshot, and replays what Raft then calls committed.
pub struct StateMachine {
    applied: Applied,
    snapshots: SnapshotStore,
    publish: Publish,
}

impl StateMachine {
    pub fn new(snapshots: SnapshotStore, mut publish: Publish) -> Result<Self, DecodeError> {
        let applied = snapshots.newest().as_ref().map(Applied::from_snapshot).transpose()?;
        let applied = applied.unwrap_or_default();
        publish(&applied.state, Changes::everything());
        Ok(Self { applied, snapshots, publish })
    }

    async fn apply_one(&mut self, entry: RaftEntry) -> io::Result<Option<Changes>> {
        let changes = match &entry.content {
            Content::Records(proposal) if proposal.0.len() > MAX_INLINE_BYTES => {
                let mut applied = self.applied.clone();
                let changes;
                (changes, self.applied) =
                    spawn_blocking(move || (applied.apply(entry), applied)).await?;
                changes
            }
            _ => self.applied.apply(entry),
        };
        changes.map_err(io::Error::other)
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = SnapshotMetaOf::<Types>::from(self.applied.meta.clone());
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let changes = self.apply_one(entry.into()).await?;
            let took_effect = changes.is_some();
            if let Some(changes) = changes {
                (self.publish)(&self.applied.state, changes);
            }
            if let Some(responder) = responder {
                responder.send(took_effect);
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        SnapshotBuilder { applied: self.applied.clone(), snapshots: self.snapshots.clone() }
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        state: Bytes,
    ) -> io::Result<()> {
        let snapshot = Snapshot { meta: meta.into(), state };
        let shared = snapshot.clone();
        let applied = spawn_blocking(move || Applied::from_snapshot(&shared)).await?;
        let applied = applied.map_err(io::Error::other)?;
        self.snapshots.save(&snapshot).await?;
        self.applied = applied;
        let version = self.applied.state.version();
        tracing::info!(version, "installed a snapshot of the metadata");
        (self.publish)(&self.applied.state, Changes::everything());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Bytes>>> {
        Ok(self.snapshots.newest().map(Into::into))
    }
}

/// Writes one snapshot, while entries go on being applied.
pub struct SnapshotBuilder {
    applied: Applied,
    snapshots: SnapshotStore,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Bytes>> {
        let applied = self.applied.clone();
        let snapshot = spawn_blocking(move || applied.to_snapshot()).await?;
        self.snapshots.save(&snapshot).await.map(|()| snapshot.into())
    }
}
