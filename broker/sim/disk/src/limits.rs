//! What makes an operation fail.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use evenkeel_log::disk::Space;
use parking_lot::Mutex;

const EIO: i32 = 5;

#[derive(Debug, Default)]
pub struct Limits {
    pub faults: Mutex<Faults>,
    pub used_bytes: AtomicU64,
    pub read_bytes: AtomicU64,
    pub is_detached: AtomicBool,
}

#[derive(Debug, Default)]
pub struct Faults {
    pub operations: u64,
    pub failing: std::ops::Range<u64>,
    pub is_device_fault: bool,
    pub fails_syncs: bool,
    pub capacity_bytes: Option<u64>,
    pub foreign_bytes: u64,
    pub reserve_bytes: Option<u64>,
}

impl Limits {
    pub fn operate(&self) -> io::Result<()> {
        let mut faults = self.faults.lock();
        faults.operations += 1;
        match faults.failing.contains(&(faults.operations - 1)) {
            _ if self.is_detached.load(Relaxed) => Err(ErrorKind::NotConnected.into()),
            true if faults.is_device_fault => Err(io::Error::from_raw_os_error(EIO)),
            true => Err(io::Error::other("injected disk failure")),
            false => Ok(()),
        }
    }

    pub fn reach_device(&self) -> io::Result<()> {
        if self.faults.lock().fails_syncs { Err(io::Error::from_raw_os_error(EIO)) } else { Ok(()) }
    }

    pub fn space(&self) -> Space {
        let faults = self.faults.lock();
        let total_bytes = faults.capacity_bytes.unwrap_or(1 << 50);
        let used = self.used_bytes.load(Relaxed) + faults.foreign_bytes;
        Space { total_bytes, usable_bytes: total_bytes.saturating_sub(used) }
    }
}
