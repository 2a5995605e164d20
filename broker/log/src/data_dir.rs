//! Finding, removing and setting aside the logs of a data directory.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::disk::{self, Disk};
use crate::folder;

const DELETED_PREFIX: &str = ".deleted";
const STRAY_PREFIX: &str = "stray";

/// A partition's folder in a data directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredLog {
    pub path: PathBuf,
    pub topic: String,
    pub partition: i32,
}

impl StoredLog {
    /// `None` if `path` is not named as a partition's folder is.
    pub(crate) fn at(path: PathBuf) -> Option<Self> {
        let (topic, digits) = path.file_name()?.to_str()?.rsplit_once('-')?;
        let partition = digits.parse().ok().filter(|it: &i32| it.to_string() == digits)?;
        Some(Self { topic: topic.to_owned(), partition, path })
    }

    /// `None` if the folder doesn't say, as after a power cut soon after it was made.
    pub fn read_topic_id(&self, disk: &dyn Disk) -> io::Result<Option<[u8; 16]>> {
        folder::read_topic_id(disk, &self.path)
    }
}

/// The partitions' folders in `data_dir`, by name. Anything else there is ignored.
pub fn list_logs(disk: &dyn Disk, data_dir: &Path) -> io::Result<Vec<StoredLog>> {
    let entries = disk::if_present(disk.list(data_dir))?.unwrap_or_default();
    let folders = entries.iter().filter(|entry| entry.size.is_none());
    Ok(folders.filter_map(|entry| StoredLog::at(data_dir.join(&entry.name))).collect())
}

/// The slow half of deleting a log.
#[derive(Debug)]
#[must_use = "the files stay until this is run"]
pub struct Removal {
    disk: Arc<dyn Disk>,
    path: Option<PathBuf>,
}

impl Removal {
    pub(crate) fn nothing(disk: &Arc<dyn Disk>) -> Self {
        Self { disk: disk.clone(), path: None }
    }

    /// Removes the files. Those that hold lost records are set aside instead: they have no other copy.
    pub fn run(self) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        disk::if_present(remove_folder(&*self.disk, path)).map(drop)
    }
}

fn remove_folder(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    let entries = disk.list(dir)?;
    let (lost, others): (Vec<_>, Vec<_>) =
        entries.iter().partition(|it| it.name.ends_with(".lost"));
    if lost.is_empty() {
        return disk.remove(dir);
    }
    others.iter().try_for_each(|entry| disk.remove(&dir.join(&entry.name)))?;
    set_aside(disk, dir, "it is deleted, but has records that its partition lost")
}

/// Frees the name of a log that is not open. For one that is, see [`crate::Log::delete`].
pub fn delete_log(disk: &Arc<dyn Disk>, dir: &Path) -> io::Result<Removal> {
    let path = match disk::if_present(rename_aside(&**disk, dir, DELETED_PREFIX)) {
        // Even a new name can need a block, and a full disk is when deleting matters most.
        Err(error) if disk::is_full(&error) => remove_folder(&**disk, dir).map(|()| None)?,
        renamed => renamed?,
    };
    Ok(Removal { disk: disk.clone(), path })
}

/// The deletions in `data_dir` that were begun and not finished.
pub fn unfinished_removals(disk: &Arc<dyn Disk>, data_dir: &Path) -> io::Result<Vec<Removal>> {
    let entries = disk::if_present(disk.list(data_dir))?.unwrap_or_default();
    let deleted = entries.into_iter().filter(|entry| {
        entry.name.starts_with(DELETED_PREFIX) && entry.name.ends_with(ASIDE_SUFFIX)
    });
    Ok(deleted.map(|e| Removal { disk: disk.clone(), path: Some(data_dir.join(e.name)) }).collect())
}

/// Frees the name of a log that is not open, and keeps its records under one that nothing removes.
/// `why` goes into the broker's log. For one that is open, see [`crate::Log::set_aside`].
pub fn set_aside(disk: &dyn Disk, dir: &Path, why: &str) -> io::Result<()> {
    let Some(entries) = disk::if_present(disk.list(dir))? else { return Ok(()) };
    if entries.iter().all(|entry| entry.name == folder::TOPIC_ID_FILE) {
        return disk.remove(dir);
    }
    let stray = rename_aside(disk, dir, STRAY_PREFIX)?;
    tracing::error!(
        path = %stray.display(),
        "set a replica aside, since {why}. It may hold the only copy of its records, and stays \
         until you remove it"
    );
    Ok(())
}

/// How many logs in `data_dir` have been set aside.
pub fn count_strays(disk: &dyn Disk, data_dir: &Path) -> io::Result<usize> {
    let is_stray = |name: &str| name.ends_with(ASIDE_SUFFIX) && !name.starts_with(DELETED_PREFIX);
    Ok(disk.list(data_dir)?.iter().filter(|it| it.size.is_none() && is_stray(&it.name)).count())
}

/// No topic's folder can end like this.
const ASIDE_SUFFIX: &str = "~";

fn rename_aside(disk: &dyn Disk, dir: &Path, prefix: &str) -> io::Result<PathBuf> {
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    // A topic's name may leave no room for more.
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    let mut attempt = 0;
    loop {
        let aside = dir.with_file_name(format!("{prefix}.{name}.{attempt}{ASIDE_SUFFIX}"));
        if disk::if_present(disk.list(&aside))?.is_none() {
            return disk.rename(dir, &aside).map(|()| aside);
        }
        attempt += 1;
    }
}
