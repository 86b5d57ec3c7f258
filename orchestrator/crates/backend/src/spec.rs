//! What a backend must know to start a sandbox.

use flashpan_types::policy::{Limits, Policy, RunSpec};

/// A `SandboxSpec` holds the choices that cannot change once a sandbox has started. Pools hold sandboxes of the default
/// spec.
#[derive(Debug, Clone, Default)]
pub struct SandboxSpec {
    pub limits: Limits,
    /// The compiler's limits, if a compiler runs before the program.
    pub compile: Option<Limits>,
    /// Whether its traffic can be led to the egress proxy.
    pub network: bool,
    /// Whether its system calls are traced.
    pub trace: bool,
    /// Whether it runs one program after another, each in a cell. The backend must have cells.
    pub cells: bool,
    /// Whether it is the instance of a long-lived sandbox.
    pub long_lived: bool,
    /// Whether a caller is waiting for it, as opposed to a pool.
    pub is_awaited: bool,
}

impl SandboxSpec {
    /// Returns the spec of a sandbox that can enforce `limits` and `policy`.
    pub fn new(limits: &Limits, policy: &Policy) -> SandboxSpec {
        SandboxSpec {
            limits: limits.clone(),
            compile: None,
            network: policy.has_network(),
            trace: policy.trace,
            cells: false,
            long_lived: false,
            is_awaited: false,
        }
    }
}

impl From<&RunSpec> for SandboxSpec {
    fn from(run: &RunSpec) -> SandboxSpec {
        SandboxSpec { compile: run.compile.clone(), ..SandboxSpec::new(&run.limits, &run.policy) }
    }
}
