//! Keeps glibc's allocator from multiplying what the budgets allow, and from undoing its own work.

use std::time::Duration;

const RELEASE_INTERVAL: Duration = Duration::from_secs(30);

/// Call this before any thread starts.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let kept_bytes = super::LIMITS.kept_free_bytes();
        let settings = [
            // What is freed in one arena serves no other, so each may come to hold a whole budget.
            (libc::M_ARENA_MAX, Some(super::LIMITS.arenas())),
            // Or the pages of each large request are given back, and faulted in again for the next.
            (libc::M_TRIM_THRESHOLD, kept_bytes),
            (libc::M_MMAP_THRESHOLD, kept_bytes.map(|bytes| bytes / 2)),
        ];
        for (setting, value) in settings {
            let Some(value) = value.and_then(|value| value.try_into().ok()) else { continue };
            #[allow(unsafe_code)]
            // SAFETY: it takes two integers, and only sets a parameter for later allocations.
            unsafe {
                libc::mallopt(setting, value);
            }
        }
    }
}

/// Gives free memory back now and then, so that an idle broker doesn't keep what a burst needed.
pub async fn release_free_memory_forever() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        #[allow(unsafe_code)]
        // SAFETY: it takes an integer, and touches only free memory, under the allocator's locks.
        evenkeel_host::spawn_blocking(|| unsafe { libc::malloc_trim(0) });
    }
}
