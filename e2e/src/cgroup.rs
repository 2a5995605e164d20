//! A control group of the test's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cleanup::Cleanup;

const ROOT: &str = "/sys/fs/cgroup";

/// A cgroup with one controller. It is removed when this is dropped or the test dies, and it waits
/// for its processes to end first: so declare it before the cluster that runs in it.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    _cleanup: Cleanup,
}

impl Cgroup {
    /// Whether this machine has cgroup v2, whose controllers and files have other names.
    pub fn is_v2() -> bool {
        Path::new(ROOT).join("cgroup.controllers").exists()
    }

    /// Fails without root, or if the machine lacks this controller.
    pub fn new(controller: &str) -> Result<Self> {
        let parent = if Self::is_v2() {
            // In v2 the test's own cgroup can't hand a controller down, since it has processes.
            let offered = fs::read_to_string(Path::new(ROOT).join("cgroup.subtree_control"))?;
            offered.split_whitespace().any(|it| it == controller).then(|| PathBuf::from(ROOT))
        } else {
            fs::read_to_string("/proc/self/cgroup")?.lines().find_map(|line| {
                let (_, own) = line.split_once(&format!(":{controller}:/"))?;
                Some(Path::new(ROOT).join(controller).join(own))
            })
        };
        let parent = parent.with_context(|| format!("there is no {controller} controller"))?;
        let path = parent.join(format!("evenkeel-test-{}", uuid::Uuid::new_v4()));
        let remove = r#"for _ in $(seq 100); do
            [ -d "$0" ] && ! rmdir "$0" 2>/dev/null || exit 0; sleep 0.1; done; rmdir "$0""#;
        let cleanup = Cleanup::start(Command::new("sh"), remove, &path)?;
        fs::create_dir(&path).with_context(|| format!("creating {}", path.display()))?;
        Ok(Self { path, _cleanup: cleanup })
    }

    /// Writes one of its files, such as `memory.max`.
    pub fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        fs::write(self.path.join(file), value.to_string())
            .with_context(|| format!("setting {file} in {}", self.path.display()))
    }

    /// Reads one of its files.
    pub fn get(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.path.join(file))
            .with_context(|| format!("reading {file} in {}", self.path.display()))
    }

    /// A [`crate::Broker::wrapper`] that starts the broker in it.
    pub fn wrapper(&self) -> Vec<String> {
        let enter = r#"echo $$ >"$0/cgroup.procs" && exec "$@""#;
        ["sh", "-c", enter, &self.path.to_string_lossy()].map(String::from).into()
    }
}
