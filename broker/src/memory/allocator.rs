//! Keeps glibc's allocator from multiplying what the budgets allow.

/// glibc gives each thread an arena, up to eight for each of the machine's cores, and what is
/// freed in one serves no other. So each may come to hold a whole budget. Call this before any
/// thread starts.
pub fn limit_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if let Some(arenas) = super::LIMITS.arenas().and_then(|count| count.try_into().ok()) {
        #[allow(unsafe_code)]
        // SAFETY: it takes two integers, and only sets a parameter for later allocations.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, arenas);
        }
    }
}
