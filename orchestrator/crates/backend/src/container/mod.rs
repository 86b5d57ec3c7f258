//! The `container` tier. The host makes a container's cgroup, and a launcher process forks the rest of it.

mod backend;
mod cgroup_pool;
mod launcher;
mod memory_limit;

pub use self::backend::{Container, ContainerBackend};
