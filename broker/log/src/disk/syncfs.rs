//! `syncfs`, where it is known to make data durable and to report failures.

use std::path::Path;
use std::{fs, io};

use super::Barrier;

/// Earlier kernels drop some of its errors.
const LINUX_SINCE: [u32; 2] = [5, 17];
/// ext4, XFS, Btrfs and tmpfs. Over FUSE, for one, it never reaches the server.
const FILE_SYSTEMS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];

/// An open directory. The kernel keeps track for it of the failures that it has yet to report.
#[derive(Debug)]
struct Syncfs(fs::File);

pub(super) fn open(dir: &Path) -> Option<Box<dyn Barrier>> {
    let dir = fs::File::open(dir).ok()?;
    let kind = rustix::fs::fstatfs(&dir).ok()?.f_type as u32;
    let is_trusted = FILE_SYSTEMS.contains(&kind)
        && reports_errors(rustix::system::uname().release().to_str().ok()?);
    is_trusted.then(|| Box::new(Syncfs(dir)) as _)
}

fn reports_errors(release: &str) -> bool {
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(LINUX_SINCE)
}

impl Barrier for Syncfs {
    fn sync(&self) -> io::Result<()> {
        rustix::fs::syncfs(&self.0)?;
        // It writes some blocks after it has flushed the device's cache.
        self.0.sync_all()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_recent_kernels_are_trusted() {
        let trusted = ["5.17.0", "5.17-rc1", "6.1.0-18-amd64", "10.0.1"];
        let others = ["5.15.0-1051-azure", "4.18.0-553.el8_10.x86_64", "5.4", ""];
        assert_eq!(trusted.map(super::reports_errors), [true; 4]);
        assert_eq!(others.map(super::reports_errors), [false; 4]);
    }
}
