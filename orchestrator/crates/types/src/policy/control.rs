//! The controls that a policy can ask a backend to enforce.

use flashpan_protocol::ShareAccess;

use super::request::Syscalls;
use super::resolved::Policy;

/// A `Control` is one feature of a policy that a backend must either enforce or refuse.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Control {
    /// Network traffic goes through the egress proxy.
    EgressProxy,
    ReadOnlyShares,
    BlockedPaths,
    ReadOnlyRoot,
    CommandAllowlist,
    NoSpawn,
    StrictSyscalls,
    Trace,
}

impl Control {
    /// Returns the control's name in a result's `enforced` list, and then the policy field that asks for it.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Control::EgressProxy => ("egress_proxy", "network.allow"),
            Control::ReadOnlyShares => ("read_only_shares", "filesystem.read_only"),
            Control::BlockedPaths => ("blocked_paths", "filesystem.blocked"),
            Control::ReadOnlyRoot => ("read_only_root", "filesystem.read_only_root"),
            Control::CommandAllowlist => ("command_allowlist", "commands.allow"),
            Control::NoSpawn => ("no_spawn", "spawn: false"),
            Control::StrictSyscalls => ("seccomp_strict", "syscalls: strict"),
            Control::Trace => ("trace", "trace"),
        }
    }
}

impl Policy {
    /// Returns the controls that this policy needs.
    pub fn controls(&self) -> impl Iterator<Item = Control> + use<> {
        [
            (Control::EgressProxy, self.has_network()),
            (Control::ReadOnlyShares, self.shares.iter().any(|share| share.access == ShareAccess::ReadOnly)),
            (Control::BlockedPaths, !self.blocked.is_empty()),
            (Control::ReadOnlyRoot, self.read_only_root),
            (Control::CommandAllowlist, self.commands.is_some()),
            (Control::NoSpawn, !self.spawn),
            (Control::StrictSyscalls, self.syscalls == Syscalls::Strict),
            (Control::Trace, self.trace),
        ]
        .into_iter()
        .filter_map(|(control, is_requested)| is_requested.then_some(control))
    }
}
