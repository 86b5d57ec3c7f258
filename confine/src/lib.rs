//! The kernel's means of confinement behind safe functions. No other crate in Flashpan uses `unsafe`.

#![allow(unsafe_code)]

pub mod cgroup;
pub mod entropy;
pub mod heap;
pub mod idmap;
pub mod landlock;
pub mod mount;
pub mod namespace;
pub mod net;
pub mod process;
pub mod seccomp;
pub mod tube;

/// Turns the C convention of -1 and `errno` into a result.
fn check<T: Into<i64> + Copy>(returned: T) -> std::io::Result<T> {
    if returned.into() == -1 { Err(std::io::Error::last_os_error()) } else { Ok(returned) }
}
