//! The controls that a policy can ask of a wall.

use flashpan_protocol::Access;

use super::{Policy, Syscalls};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    Proxy,
    ReadOnlyShares,
    Blocked,
    ReadOnlyRoot,
    Commands,
    NoSpawn,
    StrictFilter,
    Trace,
}

impl Control {
    /// Its name in `enforced`, and the field that asks for it.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Control::Proxy => ("egress_proxy", "network.allow"),
            Control::ReadOnlyShares => ("read_only_shares", "filesystem.read_only"),
            Control::Blocked => ("blocked_paths", "filesystem.blocked"),
            Control::ReadOnlyRoot => ("read_only_root", "filesystem.read_only_root"),
            Control::Commands => ("command_allowlist", "commands.allow"),
            Control::NoSpawn => ("no_spawn", "spawn: false"),
            Control::StrictFilter => ("seccomp_strict", "syscalls: strict"),
            Control::Trace => ("trace", "trace"),
        }
    }
}

impl Policy {
    pub fn controls(&self) -> impl Iterator<Item = Control> + use<> {
        [
            (Control::Proxy, self.has_network()),
            (Control::ReadOnlyShares, self.shares.iter().any(|share| share.access == Access::ReadOnly)),
            (Control::Blocked, !self.blocked.is_empty()),
            (Control::ReadOnlyRoot, self.read_only_root),
            (Control::Commands, self.commands.is_some()),
            (Control::NoSpawn, !self.spawn),
            (Control::StrictFilter, self.syscalls == Syscalls::Strict),
            (Control::Trace, self.trace),
        ]
        .into_iter()
        .filter_map(|(control, is_asked)| is_asked.then_some(control))
    }
}
