use std::collections::VecDeque;

use openraft::StorageError;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::machine::Applied;
use super::types::{Content, LogId, RaftEntry, Term, Vote};
use super::*;

pub fn peer(node: i32) -> PeerId {
    PeerId { node, ..PeerId::default() }
}

/// As a process that has just started finds it.
fn stored(folder: &TempDir) -> anyhow::Result<RaftFiles> {
    let volume = evenkeel_disk::Volume::new(Arc::new(evenkeel_log::OsDisk), folder.path(), 0)?;
    // An earlier store's threads may still hold the lock's file open.
    std::fs::remove_file(folder.path().join(".lock")).ok();
    RaftFiles::read(&DataDir::open(volume, 0, None)?)
}

impl From<u64> for Term {
    fn from(term: u64) -> Self {
        Self(term)
    }
}

struct OnDisk;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let folder = tempfile::tempdir().unwrap();
        let (log, snapshots) = stored(&folder).unwrap().resume().await.unwrap();
        Ok((folder, log, StateMachine::new(snapshots, Box::new(|_, _| ())).unwrap()))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_storage_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

fn entry(term: u64, index: u64) -> RaftEntry {
    let position = LogId { term, leader: PeerId::default(), index };
    RaftEntry { position, content: Content::Records(Records(vec![index as u8; 20].into())) }
}

async fn append(log: &mut LogStore, term: u64, indexes: std::ops::Range<u64>) {
    let entries: Vec<_> = indexes.map(|index| entry(term, index).into()).collect();
    log.blocking_append(entries).await.unwrap();
}

#[tokio::test]
async fn votes_truncations_and_purges_survive_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (mut log, snapshots) = stored(&folder).unwrap().resume().await.unwrap();
    let vote = Vote { term: 2, candidate: peer(1), won: true };
    log.save_vote(&vote.into()).await.unwrap();
    append(&mut log, 1, 0..100).await;
    let mut applied = Applied::default();
    applied.meta.last = Some(entry(1, 96).position);
    snapshots.save(&applied.to_snapshot()).await.unwrap();
    log.purge(entry(1, 96).position.into()).await.unwrap();
    log.truncate_after(Some(entry(1, 97).position.into())).await.unwrap();
    append(&mut log, 2, 98..99).await;

    let found = stored(&folder).unwrap();
    assert_eq!((found.log.vote, found.log.purged), (Some(vote), applied.meta.last));
    assert_eq!(found.log.entries, VecDeque::from([entry(1, 97), entry(2, 98)]));
    assert_eq!(found.snapshot, Some(applied.to_snapshot()));
    assert!(
        folder.path().join(".metadata/log").metadata().unwrap().len() < 500,
        "the purge compacts it"
    );

    std::fs::remove_file(folder.path().join(".metadata/snapshot")).unwrap();
    let error = stored(&folder).err().unwrap().to_string();
    assert!(error.contains("lacks the snapshot"), "{error}");
}

#[tokio::test]
async fn the_log_goes_on_after_a_torn_write() {
    let folder = tempfile::tempdir().unwrap();
    let (mut log, _) = stored(&folder).unwrap().resume().await.unwrap();
    append(&mut log, 1, 0..1).await;
    append(&mut log, 1, 1..9).await;
    let file =
        std::fs::File::options().write(true).open(folder.path().join(".metadata/log")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();

    let (mut log, _) = stored(&folder).unwrap().resume().await.unwrap();
    append(&mut log, 2, 1..2).await;
    let entries = stored(&folder).unwrap().log.entries;
    assert_eq!(entries, VecDeque::from([entry(1, 0), entry(2, 1)]));
}
