//! These are the resource limits that every process in a sandbox starts with.

use rustix::process::Resource;

const MAX_OPEN_FILES: u64 = 4096;

/// An `RlimitSetting` is a resource with its soft and its hard limit, as a `Confinement` takes them.
pub type RlimitSetting = (Resource, u64, u64);

/// Returns the limits on core dumps, open files and the stack.
pub fn defaults(stack_bytes: u64) -> Vec<RlimitSetting> {
    vec![
        // A limit of exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
        fixed(Resource::Core, 1),
        fixed(Resource::Nofile, MAX_OPEN_FILES),
        // Programs often raise this for themselves, and the memory limit bounds it anyway.
        (Resource::Stack, stack_bytes, own_hard_limit(Resource::Stack)),
    ]
}

/// Returns a limit that the process cannot raise: `wanted`, or the agent's own hard limit if that is lower.
pub fn fixed(resource: Resource, wanted: u64) -> RlimitSetting {
    let limit = wanted.min(own_hard_limit(resource));
    (resource, limit, limit)
}

/// Returns the agent's own hard limit, which no child can exceed.
pub fn own_hard_limit(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)
}
