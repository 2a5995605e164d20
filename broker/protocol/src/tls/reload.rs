//! A value built from files, and built again when their contents change.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::Mutex;

use super::TlsError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Build<T> = Box<dyn Fn(&[Vec<u8>]) -> Result<T, TlsError> + Send + Sync>;

/// Compares the files' contents rather than their modification times, because the kubelet renews
/// a Secret by swapping a symbolic link.
pub(super) struct Reloading<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    state: Mutex<Cached<T>>,
}

struct Cached<T> {
    value: Arc<T>,
    /// What the last check found, usable or not, so that each problem is logged once.
    seen: Result<Vec<Vec<u8>>, TlsError>,
    checked: Instant,
}

impl<T> Reloading<T> {
    pub(super) fn open(
        paths: Vec<PathBuf>,
        build: impl Fn(&[Vec<u8>]) -> Result<T, TlsError> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        let contents = read_all(&paths)?;
        let value = Arc::new(build(&contents).map_err(|error| error.about(names(&paths)))?);
        let state = Cached { value, seen: Ok(contents), checked: Instant::now() };
        Ok(Self { paths, build: Box::new(build), state: Mutex::new(state) })
    }

    /// The newest usable value. Files caught halfway through a renewal leave the old one in use.
    pub(super) fn get(&self, now: Instant) -> Arc<T> {
        let mut state = self.state.lock();
        if now.duration_since(state.checked) >= CHECK_INTERVAL {
            state.checked = now;
            let found = read_all(&self.paths);
            if found != state.seen {
                let files = names(&self.paths);
                match found.as_deref().map_err(TlsError::clone).and_then(&self.build) {
                    Ok(value) => {
                        state.value = Arc::new(value);
                        tracing::info!(files, "reloaded TLS files");
                    }
                    Err(error) => tracing::warn!(files, %error, "keeping the previous TLS files"),
                }
                state.seen = found;
            }
        }
        Arc::clone(&state.value)
    }
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<Vec<u8>>, TlsError> {
    paths.iter().map(|path| read(path)).collect()
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    fs::read(path).map_err(|error| TlsError::new(error).about(path.display()))
}

fn names(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display()).join(" and ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_unusable_file_leaves_the_previous_value_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, [1]).unwrap();
        let first_byte =
            |files: &[Vec<u8>]| files[0].first().copied().ok_or(TlsError::new("empty"));
        let value = Reloading::open(vec![path.clone()], first_byte).unwrap();
        let after = |checks| *value.get(Instant::now() + CHECK_INTERVAL * checks);
        fs::write(&path, []).unwrap();
        assert_eq!(after(1), 1);
        fs::remove_file(&path).unwrap();
        assert_eq!(after(2), 1);
        fs::write(&path, [2]).unwrap();
        assert_eq!(after(3), 2);
    }
}
