//! This crate wraps the kernel's means of confinement in safe functions. No other crate in Flashpan uses `unsafe`.

#![allow(unsafe_code)]

pub mod cgroup;
pub mod clock;
pub mod entropy;
mod errno;
pub mod heap;
pub mod idmap;
pub mod ipc;
pub mod landlock;
pub mod mount;
pub mod namespace;
pub mod net;
pub mod process;
pub mod seccomp;
pub mod trace;
