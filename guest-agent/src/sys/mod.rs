//! These are small wrappers around Linux that know nothing of the sandbox that they are used in.

pub mod clock;
pub mod files;
pub mod free_pages;
pub mod procfs;
pub mod signal;
pub mod steal;
