//! This module tunes the C library's allocator.

/// Limits how many arenas the allocator makes. Call this before any thread starts.
///
/// By default glibc makes eight arenas for each CPU and keeps each at its own peak, so a server's memory would creep
/// up for as long as threads move among them.
pub fn limit_arenas(limit: usize) {
    // SAFETY: `mallopt` takes only integers. A refusal leaves the default.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, limit.try_into().unwrap_or(libc::c_int::MAX)) };
}

/// Gives free pages back to the host. By itself glibc returns only those past the last block in use.
pub fn trim() {
    // SAFETY: `malloc_trim` takes only an integer, and locks each arena as it goes.
    unsafe { libc::malloc_trim(0) };
}
