//! The controls that hold for a sandbox, as receipts and answers list them.

use flashpan_backend::{Capabilities, Sandbox};
use flashpan_types::policy::{Control, Policy};

/// `Enforced` lists the names of the controls that hold for a sandbox, by who enforces them.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Enforced {
    host: Vec<&'static str>,
    /// A program that took over its guest's kernel could lift these.
    guest: Vec<&'static str>,
}

impl Enforced {
    /// Returns the controls that hold for a run in `sandbox` under `policy`.
    pub fn new(sandbox: &Sandbox, policy: &Policy) -> Enforced {
        let capabilities = sandbox.capabilities();
        let mut enforced = Enforced { host: sandbox.enforced(), guest: Vec::new() };
        if capabilities.isolates && !policy.has_network() {
            enforced.host.push("no_network");
        }
        if capabilities.has_guest_kernel {
            enforced.guest.extend(["seccomp", "no_new_privs"]);
        }
        for control in policy.controls() {
            let name = control.names().0;
            // The proxy runs on the host. A read-only share in a microVM is a copy, which the host never takes back.
            if matches!(control, Control::EgressProxy | Control::ReadOnlyShares) {
                enforced.host.push(name);
            } else {
                enforced.add_kernel_control(name, capabilities);
            }
        }
        enforced
    }

    /// Returns the controls that hold for a long-lived sandbox. One that has root can gain privileges, and one that runs
    /// on the host's kernel has its memory watched by its agent.
    pub fn for_long_lived(sandbox: &Sandbox, policy: &Policy, has_root: bool) -> Enforced {
        let mut enforced = Enforced::new(sandbox, policy);
        if has_root {
            enforced.host.retain(|name| *name != "no_new_privs");
            enforced.guest.retain(|name| *name != "no_new_privs");
        }
        if !sandbox.capabilities().has_guest_kernel && !enforced.host.contains(&"memory_watchdog") {
            enforced.host.push("memory_watchdog");
        }
        enforced
    }

    /// Adds a control that is enforced by whichever kernel the programs run on.
    pub fn add_kernel_control(&mut self, name: &'static str, capabilities: Capabilities) {
        if capabilities.has_guest_kernel {
            self.guest.push(name);
        } else {
            self.host.push(name);
        }
    }

    /// Says that cases ran in a rewound process, which is in a cell and so on the same kernel.
    pub fn add_rewinding(&mut self) {
        let names = if self.guest.contains(&"cell") { &mut self.guest } else { &mut self.host };
        names.push("rewind");
    }

    /// Returns all the names, the host's first.
    pub fn all(&self) -> Vec<&'static str> {
        [&self.host[..], &self.guest].concat()
    }
}
