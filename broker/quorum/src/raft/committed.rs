//! What this member knows to be committed, and the two rules that follow from it.
//!
//! Raft assumes that no disk goes back, and a restored one does. So a member backs no candidate
//! that lacks a committed entry, itself included, and takes no entry that contradicts one. Unless
//! a disk has gone back, neither rule ever changes an outcome.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_disk::Volume;
use evenkeel_log::disk::{Disk, if_present};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::file::{self, Magic};
use super::log::RaftLog;
use super::types::LogId;

const FILE: &str = "committed";
const MAGIC: Magic = b"EKRAFTCM";
/// Nothing waits for the file, and an older one is still true.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// The newest entries that are known to be committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// In this member's own log.
    pub own: Option<LogId>,
    /// In a leader's, which this member may lack.
    pub heard: Option<LogId>,
}

impl Committed {
    /// Whether a log that ends at `last` may hold every committed entry.
    pub fn is_reached_by(&self, last: Option<LogId>) -> bool {
        let reached = |it: LogId| last.is_some_and(|last| last >= it && last.index >= it.index);
        self.own.is_none_or(reached) && self.heard.is_none_or(reached)
    }

    /// Whether no log can hold both `other` and the committed part of `log`.
    pub fn is_contradicted_by(&self, other: LogId, log: &RaftLog) -> bool {
        let Some(own) = self.own.max(log.purged) else { return false };
        // After a power cut the log may lack `own`, and still have what that replaced.
        let is_certain = other.index <= own.index && log.position_at(own.index) == Some(own);
        match log.position_at(other.index) {
            Some(ours) if is_certain => ours != other,
            // Terms never fall along a log.
            _ => other.cmp(&own) != other.index.cmp(&own.index),
        }
    }
}

/// [`Committed`], with a thread that keeps it in a file.
pub struct CommittedStore(watch::Sender<Committed>);

impl CommittedStore {
    /// A file that is missing or torn knows of nothing.
    pub fn open(volume: Arc<Volume>, folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE);
        let saved =
            file::read(&volume, &path, MAGIC).ok().flatten().and_then(|mut it| it.frames.pop());
        let (newest, changes) = watch::channel(saved.unwrap_or_default());
        evenkeel_host::spawn_thread("raft-commits", async move || {
            save(&volume, path, changes).await
        })?;
        Ok(Self(newest))
    }

    pub fn get(&self) -> Committed {
        *self.0.borrow()
    }

    /// Adds to what is known.
    pub fn note(&self, news: Committed) {
        self.0.send_if_modified(|known| {
            let both =
                Committed { own: known.own.max(news.own), heard: known.heard.max(news.heard) };
            std::mem::replace(known, both) != both
        });
    }
}

async fn save(volume: &Volume, path: PathBuf, mut changes: watch::Receiver<Committed>) {
    let (mut file, mut sync_at, mut was_failing) = (None, None::<Instant>, false);
    loop {
        let change = match sync_at {
            Some(at) => timeout_at(at, changes.changed()).await.ok(),
            None => Some(changes.changed().await),
        };
        let newest = *changes.borrow_and_update();
        let saved = async {
            let file = match &file {
                Some(file) => file,
                None => file.insert(
                    if_present(volume.open(&path))?.map_or_else(|| volume.create(&path), Ok)?,
                ),
            };
            // In place, which takes one sector and no room.
            file.write_at(&mut [IoSlice::new(&file::whole(MAGIC, &newest)?)], 0)?;
            if change.is_none() { volume.sync_here(|| file.sync()).await } else { Ok(()) }
        };
        let saved = saved.await;
        sync_at = match change {
            Some(Ok(())) => sync_at.or(Some(Instant::now() + SYNC_INTERVAL)),
            Some(Err(_closed)) => return,
            None => None,
        };
        if let Some(error) = saved.as_ref().err().filter(|_| !was_failing) {
            tracing::warn!(%error, "cannot note what is committed");
        }
        was_failing = saved.is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::peer;
    use super::super::types::{Content, RaftEntry};
    use super::*;

    fn at(term: u64, index: u64) -> LogId {
        LogId { term, leader: peer(0), index }
    }

    fn log_of(terms: &[u64]) -> RaftLog {
        let entry =
            |(index, &term)| RaftEntry { position: at(term, index), content: Content::Blank };
        RaftLog { entries: (0..).zip(terms).map(entry).collect(), ..RaftLog::default() }
    }

    #[test]
    fn a_member_that_has_heard_of_more_than_it_holds_backs_only_those_who_hold_it() {
        let known = Committed { own: Some(at(1, 3)), heard: Some(at(2, 9)) };
        let backed = [None, Some(at(1, 3)), Some(at(7, 8)), Some(at(2, 9)), Some(at(7, 10))];
        assert_eq!(backed.map(|last| known.is_reached_by(last)), [false, false, false, true, true]);
    }

    #[test]
    fn another_entry_contradicts_a_committed_one_but_not_one_that_may_be_replaced() {
        let log = log_of(&[1, 1, 5, 5]);
        let known = Committed { own: Some(at(5, 2)), heard: None };
        for (other, contradicts) in
            [(at(9, 2), true), (at(3, 1), true), (at(3, 8), true), (at(9, 3), false)]
        {
            assert_eq!(known.is_contradicted_by(other, &log), contradicts, "{other:?}");
        }
    }

    /// The member's log is a beginning of the true one, and then a tail that was never committed.
    #[test]
    fn the_true_log_contradicts_nothing_whatever_a_power_cut_has_left() {
        let terms = [1, 1, 2, 4, 4, 6];
        let truth = log_of(&terms);
        let pairs = |a: usize, b: usize| (0..a).flat_map(move |a| (0..b).map(move |b| (a, b)));
        for (own, shared) in pairs(terms.len(), terms.len() + 1) {
            for (purged, tail) in pairs(own.min(shared) + 1, 4) {
                let mut log = log_of(&[&terms[..shared], &vec![5; tail]].concat());
                log.purged = log.entries.drain(..purged).next_back().map(|it| it.position);
                let known = Committed { own: truth.position_at(own as u64), heard: None };
                assert!(known.is_reached_by(truth.last()));
                for entry in &truth.entries {
                    assert!(!known.is_contradicted_by(entry.position, &log));
                }
            }
        }
    }
}
