use std::collections::VecDeque;

use openraft::StorageError;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::machine::Applied;
use super::types::{Content, Entry, Position, Term, Vote};
use super::*;

/// The suite names its members by number.
impl From<u64> for Member {
    fn from(node: u64) -> Self {
        Self { node: node as i32, ..Self::default() }
    }
}

impl From<u64> for Term {
    fn from(term: u64) -> Self {
        Self(term)
    }
}

struct OnDisk;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for OnDisk {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let folder = tempfile::tempdir().unwrap();
        let (log, snapshots) = Stored::read(folder.path()).unwrap().resume().unwrap();
        Ok((folder, log, Machine::new(snapshots, Box::new(|_, _| ())).unwrap()))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_storage_suite() {
    Suite::test_all(OnDisk).await.unwrap();
}

fn entry(term: u64, index: u64) -> Entry {
    let position = Position { term, leader: Member::default(), index };
    Entry { position, content: Content::Records(Proposal(vec![index as u8; 20].into())) }
}

async fn append(log: &mut LogStore, term: u64, indexes: std::ops::Range<u64>) {
    let entries: Vec<_> = indexes.map(|index| entry(term, index).into()).collect();
    log.blocking_append(entries).await.unwrap();
}

#[tokio::test]
async fn votes_truncations_and_purges_survive_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let (mut log, snapshots) = Stored::read(folder.path()).unwrap().resume().unwrap();
    let vote = Vote { term: 2, candidate: 1.into(), won: true };
    log.save_vote(&vote.into()).await.unwrap();
    append(&mut log, 1, 0..100).await;
    let mut applied = Applied::default();
    applied.progress.last = Some(entry(1, 96).position);
    snapshots.save(&applied.to_snapshot()).unwrap();
    log.purge(entry(1, 96).position.into()).await.unwrap();
    log.truncate_after(Some(entry(1, 97).position.into())).await.unwrap();
    append(&mut log, 2, 98..99).await;

    let stored = Stored::read(folder.path()).unwrap();
    assert_eq!((stored.log.vote, stored.log.purged), (Some(vote), applied.progress.last));
    assert_eq!(stored.log.entries, VecDeque::from([entry(1, 97), entry(2, 98)]));
    assert_eq!(stored.snapshot, Some(applied.to_snapshot()));
    assert!(folder.path().join("log").metadata().unwrap().len() < 500, "the purge compacts it");

    std::fs::remove_file(folder.path().join("snapshot")).unwrap();
    let error = Stored::read(folder.path()).err().unwrap().to_string();
    assert!(error.contains("lacks the snapshot"), "{error}");
}

#[tokio::test]
async fn the_log_goes_on_after_a_torn_write() {
    let folder = tempfile::tempdir().unwrap();
    let (mut log, _) = Stored::read(folder.path()).unwrap().resume().unwrap();
    append(&mut log, 1, 0..1).await;
    append(&mut log, 1, 1..9).await;
    let file = std::fs::File::options().write(true).open(folder.path().join("log")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();

    let (mut log, _) = Stored::read(folder.path()).unwrap().resume().unwrap();
    append(&mut log, 2, 1..2).await;
    let entries = Stored::read(folder.path()).unwrap().log.entries;
    assert_eq!(entries, VecDeque::from([entry(1, 0), entry(2, 1)]));
}
