//! The Raft log and vote: held in memory, and journalled to one file by a thread of its own, so
//! that Raft's thread never waits for the disk.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use evenkeel_disk::Volume;
use evenkeel_log::disk::{self, Advice, Disk, File};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::committed::{Committed, CommittedStore};
use super::file::{self, Magic, RaftFileError};
use super::types::{LogId, RaftEntry, Types, Vote};

const MAGIC: Magic = b"EKRAFTLG";
/// Claimed ahead of the file's end, so that a topic can be deleted from a disk that is quite full.
const CLAIMED_BYTES: u64 = 256 << 10;

/// One change to the log. A frame of the file holds all those that one fsync covered.
#[derive(Clone, Serialize, Deserialize)]
enum Edit {
    Vote(Vote),
    Append(RaftEntry),
    /// Drops the entries from this index on.
    Truncate(u64),
    /// Drops the entries up to this one, which a snapshot holds.
    Purge(LogId),
}

/// What the edits add up to.
#[derive(Default)]
pub struct RaftLog {
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub entries: VecDeque<RaftEntry>,
}

impl RaftLog {
    /// Reads the file without changing it; also says how many of its bytes are intact.
    pub fn read(volume: &Volume, path: &Path) -> Result<Option<(Self, u64)>, RaftFileError> {
        let Some(contents) = file::read::<Vec<Edit>>(volume, path, MAGIC)? else { return Ok(None) };
        let mut log = Self::default();
        contents.frames.into_iter().flatten().for_each(|edit| log.apply(edit));
        Ok(Some((log, contents.intact_bytes)))
    }

    /// The bytes of a file that holds this log.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        file::whole(MAGIC, &self.edits())
    }

    /// The newest entry, even if it has been purged.
    pub fn last(&self) -> Option<LogId> {
        self.entries.back().map(|entry| entry.position).or(self.purged)
    }

    /// The entry at `index`, unless it has been purged.
    pub fn position_at(&self, index: u64) -> Option<LogId> {
        let position = self.entries.get(self.count_before(index))?.position;
        (position.index == index).then_some(position)
    }

    fn edits(&self) -> Vec<Edit> {
        let head = self.vote.map(Edit::Vote).into_iter().chain(self.purged.map(Edit::Purge));
        head.chain(self.entries.iter().cloned().map(Edit::Append)).collect()
    }

    fn count_before(&self, index: u64) -> usize {
        self.entries.partition_point(|entry| entry.position.index < index)
    }

    fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::Vote(vote) => self.vote = Some(vote),
            Edit::Append(entry) => {
                self.entries.truncate(self.count_before(entry.position.index));
                self.entries.push_back(entry);
            }
            Edit::Truncate(index) => self.entries.truncate(self.count_before(index)),
            Edit::Purge(position) => {
                self.entries.drain(..self.count_before(position.index + 1));
                self.purged = self.purged.max(Some(position));
            }
        }
    }
}

/// Edits for the journal's thread, and whom to tell once they are durable.
struct JournalWrite {
    edits: Vec<Edit>,
    /// The edits are the whole log, and replace the file.
    whole: bool,
    done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

struct Journal {
    volume: Arc<Volume>,
    path: PathBuf,
    file: Arc<dyn File>,
    length: u64,
    stuck: Arc<AtomicBool>,
}

impl Journal {
    async fn run(mut self, mut jobs: mpsc::UnboundedReceiver<JournalWrite>) {
        // What a failed write left on the disk is unknown, so nothing is written after one.
        let mut failure: Option<String> = None;
        while let Some(first) = jobs.recv().await {
            let (mut edits, mut whole, mut waiting) = (Vec::new(), false, Vec::new());
            for job in std::iter::once(first).chain(std::iter::from_fn(|| jobs.try_recv().ok())) {
                if job.whole {
                    edits.clear();
                    whole = true;
                }
                edits.extend(job.edits);
                waiting.push(job.done);
            }
            if failure.is_none()
                && let Err(error) = self.write(&edits, whole).await
            {
                failure = Some(format!("cannot write {}: {error}", self.path.display()));
            }
            for done in waiting {
                done(failure.clone().map_or(Ok(()), |message| Err(io::Error::other(message))));
            }
        }
    }

    async fn write(&mut self, edits: &[Edit], whole: bool) -> io::Result<()> {
        let Self { volume, path, file, length, stuck } = &*self;
        if whole {
            let bytes = file::whole(MAGIC, &edits)?;
            let replace =
                || disk::replace(&**volume, path, &bytes).and_then(|()| volume.open(path));
            self.file = file::once_the_disk_works(stuck, || volume.sync_here(replace)).await?;
            self.length = bytes.len() as u64;
            self.file.advise(Advice::WillWrite, self.length, CLAIMED_BYTES);
            return Ok(());
        }
        let frame = file::frame(*length, &edits)?;
        let end = length + frame.len() as u64;
        let append = || {
            file.write_at(&mut [IoSlice::new(&frame)], *length)?;
            file.advise(Advice::WillWrite, end, CLAIMED_BYTES);
            file.sync()
        };
        file::once_the_disk_works(stuck, || volume.sync_here(append)).await?;
        self.length = end;
        Ok(())
    }
}

/// The log, as openraft uses it. Clones share it.
#[derive(Clone)]
pub struct LogStore {
    log: Arc<Mutex<RaftLog>>,
    journal: mpsc::UnboundedSender<JournalWrite>,
    pub stuck: Arc<AtomicBool>,
    pub committed: Arc<CommittedStore>,
}

impl LogStore {
    /// Continues the file from which `log` was read, cutting off a torn tail.
    pub fn resume(
        volume: Arc<Volume>,
        path: PathBuf,
        log: RaftLog,
        intact_bytes: u64,
        committed: CommittedStore,
    ) -> io::Result<Self> {
        let file = volume.open(&path)?;
        let torn_bytes = file.size()?.saturating_sub(intact_bytes);
        if torn_bytes > 0 {
            tracing::warn!(torn_bytes, "cutting an unfinished write off the metadata log");
            file.truncate(intact_bytes)?;
        }
        // A killed process may have left its last frame in the page cache alone.
        file::rewrite_last_frame(&*file, intact_bytes)?;
        file.sync()?;
        let stuck = Arc::<AtomicBool>::default();
        let journal = Journal { volume, path, file, length: intact_bytes, stuck: stuck.clone() };
        let (sender, jobs) = mpsc::unbounded_channel();
        evenkeel_host::spawn_thread("raft-disk", async move || journal.run(jobs).await)?;
        Ok(Self {
            log: Arc::new(Mutex::new(log)),
            journal: sender,
            stuck,
            committed: Arc::new(committed),
        })
    }

    /// The newest entry, durable or not.
    pub fn last(&self) -> Option<LogId> {
        self.log.lock().last()
    }

    pub fn entries(&self) -> VecDeque<RaftEntry> {
        self.log.lock().entries.clone()
    }

    /// The newest vote, durable or not.
    pub fn vote(&self) -> Option<Vote> {
        self.log.lock().vote
    }

    /// Whether no log can hold both `other` and what is committed of this one.
    pub fn is_contradicted_by(&self, other: LogId) -> bool {
        self.committed.get().is_contradicted_by(other, &self.log.lock())
    }

    fn edit(
        &self,
        mut edits: Vec<Edit>,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let mut log = self.log.lock();
        edits.iter().cloned().for_each(|edit| log.apply(edit));
        let whole = matches!(edits[..], [Edit::Purge(_)]);
        if whole {
            edits = log.edits();
        }
        self.journal
            .send(JournalWrite { edits, whole, done: Box::new(done) })
            .map_err(|_| journal_ended())
    }
}

fn journal_ended() -> io::Error {
    io::Error::other("the thread that writes the metadata log has ended")
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let log = self.log.lock();
        let wanted = log.entries.iter().filter(|entry| range.contains(&entry.position.index));
        Ok(wanted.cloned().map(Into::into).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.vote().map(Into::into))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = self.log.lock();
        Ok(LogState {
            last_purged_log_id: log.purged.map(Into::into),
            last_log_id: log.last().map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let (done, durable) = oneshot::channel();
        self.edit(vec![Edit::Vote((*vote).into())], |result| drop(done.send(result)))?;
        durable.await.map_err(|_| journal_ended())?
    }

    // It is not read back for Raft: the entry itself may not have reached the disk.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.committed.note(Committed { own: committed.map(Into::into), heard: None });
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        let edits = entries.into_iter().map(|entry| Edit::Append(entry.into())).collect();
        self.edit(edits, |result| flushed.io_completed(result))
    }

    // Neither this nor a purge is waited for. The journal keeps their order, so each is durable
    // before any later append is reported, and that append also reports their failure.
    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.edit(vec![Edit::Truncate(last.map_or(0, |id| id.index + 1))], drop)
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.edit(vec![Edit::Purge(last.into())], drop)
    }
}
