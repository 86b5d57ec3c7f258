//! These modules turn the restrictions of a policy into mounts, Landlock rules and seccomp filters.

pub mod allowed_commands;
pub mod calling_thread;
pub mod confinement;
pub mod host_guard;
pub mod host_paths;
pub mod mounts;
pub mod prepared;
