//! A log's folder: the names of its files, and what jobs share with the log.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use parking_lot::{Mutex, MutexGuard};

use crate::deferred::Deferred;
use crate::disk::{self, Disk, File};
use crate::journal::{Journal, Voucher};
use crate::segment::Mark;

pub(crate) const TOPIC_ID_FILE: &str = "partition.metadata";
const COPY_BYTES: usize = 64 << 10;

/// The files of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKind {
    Log,
    OffsetIndex,
    TimeIndex,
    /// The producers' state where the segment starts.
    Producers,
}

impl FileKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::OffsetIndex => "index",
            Self::TimeIndex => "timeindex",
            Self::Producers => "producers",
        }
    }
}

/// What a file's name says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Segment(i64, FileKind),
    /// A segment's replacement while it is being written, and the generation that it was begun in.
    Draft(i64, u64, FileKind),
    /// Says that a segment may have been replaced since the checkpoint described it.
    Swap(i64, u64),
}

impl Name {
    pub fn parse(name: &str) -> Option<Self> {
        let kind = |extension: &str| {
            [FileKind::Log, FileKind::OffsetIndex, FileKind::TimeIndex, FileKind::Producers]
                .into_iter()
                .find(|kind| kind.extension() == extension)
        };
        let (base, rest) = name.split_once('.').filter(|(base, _)| base.len() == 20)?;
        let base = base.parse().ok()?;
        Some(match rest.split('.').collect::<Vec<_>>()[..] {
            [extension] => Self::Segment(base, kind(extension)?),
            [generation, "swap"] => Self::Swap(base, generation.parse().ok()?),
            [generation, extension, "draft"] => {
                Self::Draft(base, generation.parse().ok()?, kind(extension)?)
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Segment(base, kind) => write!(f, "{base:020}.{}", kind.extension()),
            Self::Draft(base, n, kind) => write!(f, "{base:020}.{n}.{}.draft", kind.extension()),
            Self::Swap(base, n) => write!(f, "{base:020}.{n}.swap"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Folder {
    pub disk: Arc<dyn Disk>,
    pub dir: PathBuf,
    pub topic_id: [u8; 16],
    /// Held while the folder is made, which is when its first file is.
    pub presence: Mutex<Presence>,
    pub journal: OnceLock<Arc<Journal>>,
    pub deferred: Deferred,
    pub gate: Mutex<Gate>,
    /// Held while a segment is synced. Of two syncs at once, only one would be told of a failure.
    /// It counts the syncs whose writes were lost.
    pub syncing: Mutex<u64>,
    /// Damage that a reader found without holding the log's lock.
    pub reported: Mutex<Option<Report>>,
}

/// Whether a folder is there, with the topic's id in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Unmade,
    Made,
    /// Its name is another log's to take.
    Gone,
}

/// Held by a job while it creates, renames or removes files, so that it can't touch those of a log
/// that has since been truncated, or deleted and made again.
#[derive(Debug, Default)]
pub(crate) struct Gate {
    /// Rises whenever stored bytes are taken back or replaced, which voids all running jobs.
    pub generation: u64,
    /// The version of the log that the newest checkpoint describes.
    pub version: u64,
    /// No checkpoint that a restart could find reaches past this.
    pub checkpoint_end: i64,
    /// How often the checkpoint's draft has been written.
    pub drafts: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Report {
    pub generation: u64,
    pub base_offset: i64,
    pub at: Mark,
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>, dir: &Path, topic_id: [u8; 16]) -> Self {
        let (journal, deferred, gate, syncing, reported) = Default::default();
        let (dir, presence) = (dir.to_owned(), Presence::Unmade.into());
        Self { disk, dir, topic_id, presence, journal, deferred, gate, syncing, reported }
    }

    /// Takes a lock that another thread may hold across a call to the disk.
    pub fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
        mutex.try_lock().unwrap_or_else(|| {
            let mut guard = None;
            self.disk.wait(&mut || guard = Some(mutex.lock()));
            guard.expect("the disk has run it")
        })
    }

    pub fn path(&self, name: Name) -> PathBuf {
        self.dir.join(name.to_string())
    }

    /// The gate, unless `generation` is over.
    pub fn enter(&self, generation: u64) -> Option<MutexGuard<'_, Gate>> {
        Some(self.gate.lock()).filter(|gate| gate.generation == generation)
    }

    /// Removes the files that `doomed` picks, the last segment's first.
    pub fn remove_where(&self, doomed: impl Fn(Name) -> bool) -> io::Result<()> {
        for entry in self.disk.list(&self.dir)?.iter().rev() {
            if Name::parse(&entry.name).is_some_and(&doomed) {
                disk::if_present(self.disk.remove(&self.dir.join(&entry.name)))?;
            }
        }
        Ok(())
    }

    /// Copies a segment's file from `position` on to a name that nothing removes, with zeros for what
    /// can't be read. The name follows from the contents, so doing it again takes no more room.
    pub fn keep_copy(
        &self,
        base_offset: i64,
        source: &dyn File,
        position: u64,
        extension: &str,
    ) -> io::Result<Arc<dyn File>> {
        let (size, draft) = (source.size()?, self.dir.join(format!("{extension}.draft")));
        self.disk.admit(size.saturating_sub(position), disk::Reserve::Whole)?;
        let copy = self.disk.create(&draft)?;
        let mut crc = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        let mut buffer = vec![0; COPY_BYTES];
        for from in (position..size).step_by(COPY_BYTES) {
            let chunk = &mut buffer[..COPY_BYTES.min((size - from) as usize)];
            if source.read_at(chunk, from).is_err() {
                chunk.fill(0);
            }
            crc.update(chunk);
            copy.write_at(&mut [io::IoSlice::new(chunk)], from - position)?;
        }
        copy.sync()?;
        let path = self.dir.join(format!("{base_offset:020}.{:08x}.{extension}", crc.finalize()));
        self.disk.rename(&draft, &path)?;
        tracing::warn!(copy = %path.display(), "set {extension} bytes aside; remove the file when done with it");
        Ok(copy)
    }

    /// Makes the folder, unless it is there. Nothing is synced.
    pub fn make(&self) -> io::Result<()> {
        let mut presence = self.lock(&self.presence);
        match *presence {
            Presence::Made => return Ok(()),
            Presence::Gone => return Err(deleted()),
            Presence::Unmade => {}
        }
        // Or the entries of an earlier log of this name could be replayed into it.
        self.sync_revocations()?;
        write_topic_id(&*self.disk, &self.dir, self.topic_id)?;
        *presence = Presence::Made;
        Ok(())
    }

    /// Takes these vouchers' entries back, as of the next [`Self::sync_revocations`].
    pub fn revoke(&self, vouchers: &[Arc<Voucher>]) {
        if let Some(journal) = self.journal.get() {
            vouchers.iter().for_each(|voucher| journal.revoke(voucher));
        }
    }

    /// Makes durable all that the disk's logs have revoked, and what an earlier process did.
    pub fn sync_revocations(&self) -> io::Result<()> {
        self.journal.get().map_or(Ok(()), |journal| journal.sync_revocations())
    }

    /// Drops what is deferred, and keeps jobs from making the folder or its files again.
    pub fn end(&self) {
        self.forget_deferred();
        *self.lock(&self.presence) = Presence::Gone;
    }
}

pub(crate) fn deleted() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the log was deleted")
}

/// Makes a folder that names its topic's id, in Kafka's format. Nothing is synced.
pub(crate) fn write_topic_id(disk: &dyn Disk, dir: &Path, topic_id: [u8; 16]) -> io::Result<()> {
    disk.create_dir(dir)?;
    let text = format!("version: 0\ntopic_id: {}", URL_SAFE_NO_PAD.encode(topic_id));
    disk::write_new(disk, &dir.join(TOPIC_ID_FILE), text.as_bytes()).map(drop)
}

pub(crate) fn read_topic_id(disk: &dyn Disk, dir: &Path) -> io::Result<Option<[u8; 16]>> {
    let text = disk::read_all(disk, &dir.join(TOPIC_ID_FILE))?.unwrap_or_default();
    let id = text.strip_prefix(b"version: 0\ntopic_id: ").unwrap_or_default();
    Ok(URL_SAFE_NO_PAD.decode(id.trim_ascii()).ok().and_then(|id| id.try_into().ok()))
}

/// A file that is opened on demand, and closed when the disk needs its descriptor for another.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub name: Name,
    file: Option<Weak<dyn File>>,
}

impl Handle {
    pub fn new(name: Name) -> Self {
        Self { name, file: None }
    }

    /// The file, with all that was appended to it.
    pub fn get(&mut self, folder: &Folder) -> io::Result<Arc<dyn File>> {
        if folder.has_deferred(self.name) {
            folder.write_deferred()?;
        }
        self.open(folder)
    }

    /// The file, without the appends that are deferred.
    pub fn open(&mut self, folder: &Folder) -> io::Result<Arc<dyn File>> {
        match self.file.as_ref().and_then(Weak::upgrade) {
            Some(file) => Ok(file),
            None => Ok(self.hold(folder.disk.open(&folder.path(self.name))?)),
        }
    }

    /// Creates the file, or empties it.
    pub fn create(&mut self, folder: &Folder) -> io::Result<Arc<dyn File>> {
        folder.make()?;
        Ok(self.hold(folder.disk.create(&folder.path(self.name))?))
    }

    fn hold(&mut self, file: Arc<dyn File>) -> Arc<dyn File> {
        self.file = Some(Arc::downgrade(&file));
        file
    }
}
