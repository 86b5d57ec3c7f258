//! The C library's allocator.

/// Call it before any thread starts. glibc would make eight arenas for each CPU and keep each at its own peak, so a
/// server's memory would creep up for as long as threads move among them.
pub fn limit_arenas(most: usize) {
    // SAFETY: it takes only integers. A refusal leaves the default.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, most.try_into().unwrap_or(libc::c_int::MAX)) };
}

/// Gives free pages back to the host. By itself glibc returns only those past the last block in use.
pub fn trim() {
    // SAFETY: it takes only an integer, and locks each arena as it goes.
    unsafe { libc::malloc_trim(0) };
}
