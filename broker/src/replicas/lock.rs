//! A mutex that may be held across a call to the disk, and so for as long as that hangs.

use std::time::Duration;

use evenkeel_host::block_in_place;
use parking_lot::MutexGuard;

/// Longer than a holder takes unless it waits for the device.
const PATIENCE: Duration = Duration::from_millis(1);

/// Whoever waits long for it first moves its thread's other tasks to another thread.
#[derive(Default)]
pub struct DiskMutex<T>(parking_lot::Mutex<T>);

impl<T> DiskMutex<T> {
    pub fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    /// Not for the control plane's threads, which must never wait for a replica.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.lock_unless_stuck().unwrap_or_else(|| block_in_place(|| self.0.lock()))
    }

    pub fn lock_unless_stuck(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock_for(PATIENCE)
    }
}
