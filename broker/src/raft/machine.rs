//! Applies committed entries to the cluster's state, and turns that into snapshots and back.

use std::io;

use bytes::Bytes;
use evenkeel_metadata::{Changes, ClusterState, DecodeError};
use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use tokio::task::spawn_blocking;

use super::store::SnapshotStore;
use super::types::{Content, Entry, Position, Progress, Snapshot, Types};

/// A larger entry is applied on another thread, or it would hold up heartbeats.
const MAX_INLINE_BYTES: usize = 4096;

/// Is given each new state, in order.
pub type Publish = Box<dyn FnMut(&ClusterState, Changes) + Send + Sync>;

/// The state at one point of the log. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Applied {
    pub progress: Progress,
    pub state: ClusterState,
}

impl Applied {
    pub fn from_snapshot(snapshot: &Snapshot) -> Result<Self, DecodeError> {
        let state = ClusterState::decode(&snapshot.state)?;
        Ok(Self { progress: snapshot.progress.clone(), state })
    }

    pub fn to_snapshot(&self) -> Snapshot {
        Snapshot { progress: self.progress.clone(), state: self.state.encode().into() }
    }

    /// Returns what changed; `None` for Raft's own entries, and for one decided on an old state.
    pub fn apply(&mut self, entry: Entry) -> Result<Option<Changes>, DecodeError> {
        self.progress.last = Some(entry.position);
        Ok(match entry.content {
            Content::Blank => {
                self.state.begin_term(entry.position.term, entry.position.index);
                None
            }
            Content::Seats(seats) => {
                (self.progress.seated, self.progress.seats) = (Some(entry.position), seats);
                None
            }
            Content::Records(proposal) => {
                self.state.apply(&evenkeel_metadata::Entry::decode(&proposal.0)?).ok()
            }
        })
    }
}

/// Whether a snapshot that reaches `entry` is known to have been built from another in its place.
pub async fn has_replaced(snapshot: &Snapshot, entry: Position) -> anyhow::Result<bool> {
    if snapshot.progress.last.is_none_or(|last| last.index < entry.index) {
        return Ok(false);
    }
    let bytes = snapshot.state.clone();
    let state = spawn_blocking(move || ClusterState::decode(&bytes)).await?;
    // Installing it reports what is wrong with one that can't be read.
    Ok(state.is_ok_and(|it| it.term_at(entry.index).is_some_and(|term| term != entry.term)))
}

/// Lives in memory: a restart begins at the snapshot, and replays what Raft then calls committed.
pub struct Machine {
    applied: Applied,
    snapshots: SnapshotStore,
    publish: Publish,
}

impl Machine {
    pub fn new(snapshots: SnapshotStore, mut publish: Publish) -> Result<Self, DecodeError> {
        let applied = snapshots.newest().as_ref().map(Applied::from_snapshot).transpose()?;
        let applied = applied.unwrap_or_default();
        publish(&applied.state, Changes::everything());
        Ok(Self { applied, snapshots, publish })
    }

    async fn apply_one(&mut self, entry: Entry) -> io::Result<Option<Changes>> {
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

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = Builder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = SnapshotMetaOf::<Types>::from(self.applied.progress.clone());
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

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { applied: self.applied.clone(), snapshots: self.snapshots.clone() }
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        state: Bytes,
    ) -> io::Result<()> {
        let snapshot = Snapshot { progress: meta.into(), state };
        let snapshots = self.snapshots.clone();
        let install = move || {
            let applied = Applied::from_snapshot(&snapshot).map_err(io::Error::other)?;
            snapshots.save(&snapshot).map(|()| applied)
        };
        self.applied = spawn_blocking(install).await??;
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
pub struct Builder {
    applied: Applied,
    snapshots: SnapshotStore,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Bytes;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Bytes>> {
        let (applied, snapshots) = (self.applied.clone(), self.snapshots.clone());
        let build = move || {
            let snapshot = applied.to_snapshot();
            snapshots.save(&snapshot).map(|()| snapshot.into())
        };
        spawn_blocking(build).await?
    }
}
