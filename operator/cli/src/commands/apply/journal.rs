//! What `apply` keeps on disk, so that it may die at any moment and be run again.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use evenkeel_admin::RecordStore;
use evenkeel_planner::{Decision, Observed, Record};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

const FORMAT: u32 = 1;
/// The digest of no file, so that applying the last file again starts afresh.
const FINISHED: u64 = 0;

/// One cluster's unfinished `apply`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JournalEntry {
    format: u32,
    /// A hash of what the file asks for, so that it is recognised under any name.
    pub digest: u64,
    /// What messages call the file.
    pub file: String,
    /// Where the placement from before was saved, if any was to change.
    #[serde(rename = "wayBack")]
    pub rollback: Option<PathBuf>,
    /// The moves and throttles that may have to be undone.
    pub record: Record,
}

impl JournalEntry {
    pub fn new(digest: u64, file: String, rollback: Option<PathBuf>, record: Record) -> Self {
        Self { format: FORMAT, digest, file, rollback, record }
    }

    /// What is kept of a finished `apply` while a broker that has its rate is down.
    pub fn finished(self) -> Self {
        Self::new(FINISHED, self.file, None, self.record.only_rates())
    }

    pub fn is_finished(&self) -> bool {
        self.digest == FINISHED
    }
}

/// The file with one cluster's entry, locked so that one process uses it at a time.
pub struct Journal {
    path: PathBuf,
    _lock: File,
}

impl Journal {
    pub fn open(cluster_id: &str) -> Result<Self> {
        let state_home =
            std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let state_home = state_home.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let directory = state_home
            .context("set XDG_STATE_HOME to a directory to keep progress in")?
            .join("evenkeel");
        let name = cluster_id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let lock = fs::create_dir_all(&directory)
            .and_then(|()| File::create(directory.join(format!("{name}.lock"))))
            .with_context(|| {
                format!(
                    "can't keep progress in {} (XDG_STATE_HOME chooses another place)",
                    directory.display()
                )
            })?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another `apply` is running against this cluster; let it finish, or stop it")
            }
            outcome => {
                outcome.with_context(|| format!("can't lock a file in {}", directory.display()))?
            }
        }
        Ok(Self { path: directory.join(format!("{name}.json")), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Option<JournalEntry>> {
        let unreadable = || {
            format!(
                "can't read {}, which lists the throttles of an unfinished `apply`",
                self.path.display()
            )
        };
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.with_context(unreadable)?,
        };
        let entry: JournalEntry = serde_json::from_slice(&bytes).with_context(unreadable)?;
        ensure!(entry.format == FORMAT, "{} needs a newer kubectl-evenkeel", self.path.display());
        Ok(Some(entry))
    }

    pub fn write(&self, entry: &JournalEntry) -> Result<()> {
        let bytes = serde_json::to_vec(entry)?;
        let replace = || {
            let draft = NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new(".")))?;
            write_and_sync(draft.as_file(), &bytes)?;
            draft.persist(&self.path)?;
            sync_directory_of(&self.path)
        };
        replace().with_context(|| format!("can't write {}", self.path.display()))
    }

    pub fn remove(self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("can't remove {}", self.path.display())),
        }
    }
}

/// The running `apply`'s entry, as the plan loop's store.
pub struct JournalStore {
    pub journal: Journal,
    pub entry: JournalEntry,
}

impl RecordStore for JournalStore {
    type Error = anyhow::Error;

    fn record(&self) -> &Record {
        &self.entry.record
    }

    async fn save(&mut self, decision: &Decision, _: &Observed) -> Result<()> {
        if decision.record == self.entry.record {
            return Ok(());
        }
        self.entry.record.clone_from(&decision.record);
        self.journal.write(&self.entry)
    }
}

/// Writes `STEM.rollback.json`, or else `STEM.rollback-2.json` and so on: an earlier rollback
/// file is never overwritten.
pub fn save_rollback(stem: &Path, json: &str) -> io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let suffix = if number == 1 { String::new() } else { format!("-{number}") };
        let path =
            std::path::absolute(stem.with_added_extension(format!("rollback{suffix}.json")))?;
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            file => {
                write_and_sync(&file?, format!("{json}\n").as_bytes())?;
                return sync_directory_of(&path).map(|()| path);
            }
        }
    }
}

fn write_and_sync(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)?;
    file.sync_all()
}

fn sync_directory_of(path: &Path) -> io::Result<()> {
    // Windows can't open a directory as a file.
    let directory = path.parent().filter(|_| cfg!(unix));
    directory.map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_rollback_file_is_never_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let stem = directory.path().join("move.v2");
        let [first, second] = ["1", "2"].map(|json| save_rollback(&stem, json).unwrap());
        assert_eq!(second, directory.path().join("move.v2.rollback-2.json"));
        assert_eq!(fs::read_to_string(first).unwrap(), "1\n");
    }
}
