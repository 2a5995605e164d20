//! Keeps glibc's allocator from multiplying what the budgets allow, and from undoing its own work.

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
