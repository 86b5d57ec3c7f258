//! Facts about this process: its environment variables, its user and its processors.

/// Returns the value of an environment variable. An empty variable counts as unset.
pub fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns how many processors this process may use.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Returns whether this process's effective user is root.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
