//! The cgroup that holds one process's sandboxes. It is always below the process's own.
//!
//! ```text
//!   flashpan-ID ─┬─ orchestrator               this process, on v2
//!                └─ tenants ── tenant-ID ─┬─ helpers    launchers, zygotes and agents
//!                                         └─ KIND-ID    one sandbox
//! ```
//!
//! The kernel divides the CPUs evenly among busy siblings. So they go first to this process and to all tenants together,
//! then to each tenant, and only then to each sandbox. Where the kernel weighs disk I/O, that goes likewise to each tenant.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_protocol::GuestLimits;

use crate::environment::is_root;
use crate::error::HostError;
use crate::random::random;

/// A tenant's helpers weigh as much as this many of its sandboxes. They start those sandboxes and enforce their time
/// limits, however busy the sandboxes are.
const HELPERS_WEIGHT: u32 = 16;

/// A `Cgroups` owns the subtree that holds this process's sandboxes. Dropping it removes the subtree.
#[derive(Debug)]
pub struct Cgroups {
    /// This is the root of the subtree.
    pub top: ControlGroup,
    /// This is the parent of every tenant's cgroup.
    tenants: ControlGroup,
    /// This is the cgroup that this process had to leave, and must return to.
    vacated: Option<ControlGroup>,
}

/// A `TenantCgroup` holds all the processes that work for one tenant. Dropping it kills them, and removes it.
#[derive(Debug)]
pub struct TenantCgroup {
    pub group: ControlGroup,
    /// This is the cgroup of the tenant's processes that belong in no sandbox's.
    pub helpers: ControlGroup,
}

/// A `SandboxCgroup` is one sandbox's cgroup. Dropping it kills the processes in the cgroup, and removes it.
#[derive(Debug)]
pub struct SandboxCgroup(pub ControlGroup);

impl Cgroups {
    /// Creates the subtree `name` below this process's cgroup, moving to a delegated systemd scope if that is needed.
    pub fn claim(name: &str) -> Result<Cgroups, HostError> {
        let claim = || Cgroups::claim_below(ControlGroup::current()?, name);
        let mut claimed = claim();
        if claimed.is_err() && enter_delegated_scope(name) {
            claimed = claim();
        }
        claimed.map_err(|error| {
            let cure =
                "run Flashpan alone in a cgroup that it may write to (`Delegate=yes` in its systemd unit)";
            HostError::new(format!("no cgroup can be made here ({error:#})"), cure).caused_by(error.as_ref())
        })
    }

    fn claim_below(own: ControlGroup, name: &str) -> Result<Cgroups> {
        let top = own.child(name);
        let mut cgroups = Cgroups { top: top.clone(), tenants: top.child("tenants"), vacated: None };
        top.create()?;
        if own.delegate().is_err() {
            // On v2 a group that holds a process cannot pass controllers down.
            let leaf = top.child("orchestrator");
            leaf.create()?;
            leaf.join()?;
            cgroups.vacated = Some(own.clone());
            own.delegate().context("other processes share Flashpan's cgroup")?;
        }
        top.delegate()?;
        cgroups.tenants.create()?;
        cgroups.tenants.delegate()?;
        for group in [&own, &top, &cgroups.tenants] {
            group.delegate_io();
        }
        Ok(cgroups)
    }

    /// Creates the cgroup of one tenant.
    pub fn create_tenant(&self) -> Result<TenantCgroup> {
        let group = self.tenants.child(&unique_name("tenant"));
        let cgroup = TenantCgroup { helpers: group.child("helpers"), group };
        cgroup.group.create()?;
        cgroup.group.delegate()?;
        cgroup.helpers.create()?;
        cgroup.helpers.set_cpu_weight(HELPERS_WEIGHT)?;
        Ok(cgroup)
    }

    fn release(&self) -> Result<()> {
        self.tenants.remove()?;
        if let Some(own) = &self.vacated {
            self.top.undelegate()?;
            own.undelegate()?;
            own.join()?;
        }
        self.top.remove()
    }
}

impl TenantCgroup {
    /// Creates the cgroup of one sandbox, whose name starts with `kind`.
    pub fn create_child(&self, kind: &str) -> Result<SandboxCgroup> {
        let cgroup = SandboxCgroup(self.group.child(&unique_name(kind)));
        cgroup.0.create()?;
        Ok(cgroup)
    }
}

fn unique_name(kind: &str) -> String {
    format!("{kind}-{}", hex::encode(random::<6>()))
}

impl SandboxCgroup {
    /// Sets the limits on memory, processes and CPU.
    pub fn set_limits(&self, limits: &GuestLimits) -> Result<()> {
        if let Some(bytes) = limits.memory_bytes {
            self.0.set_memory(bytes)?;
        }
        self.0.set_processes(limits.processes)?;
        self.0.set_cpus(limits.cpus)
    }

    /// Returns the names that a result lists in `enforced` for a program that has this cgroup, or has none.
    pub fn enforced_controls(cgroup: Option<&SandboxCgroup>) -> &'static [&'static str] {
        match cgroup {
            Some(cgroup) if cgroup.0.limits_cpu() => &["cgroup", "cpu_quota"],
            Some(_) => &["cgroup"],
            None => &["rlimits", "memory_watchdog"],
        }
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            tracing::warn!("{error:#}");
        }
    }
}

impl Drop for TenantCgroup {
    fn drop(&mut self) {
        if let Err(error) = self.group.remove() {
            tracing::warn!("{error:#}");
        }
    }
}

impl Drop for SandboxCgroup {
    fn drop(&mut self) {
        if let Err(error) = self.0.remove() {
            tracing::warn!("{error:#}");
        }
    }
}

/// Moves this process into a delegated systemd scope beside its current one, and returns whether that worked.
///
/// Only a scope without limits, such as a login's or a terminal's, is left: leaving any other unit would escape the
/// operator's limits.
fn enter_delegated_scope(name: &str) -> bool {
    let membership = || std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let current = membership();
    let Some((parent, own)) = current.trim_end().strip_prefix("0::").and_then(|path| path.rsplit_once('/'))
    else {
        return false;
    };
    if has_limits(&format!("{parent}/{own}")) || !own.ends_with(".scope") {
        return false;
    }
    let unit = format!("{name}.scope");
    if !start_scope(&unit, slice_beside(parent)) {
        return false;
    }
    // systemd answers before it moves the process.
    for _ in 0..400 {
        std::thread::sleep(Duration::from_millis(5));
        if membership().contains(&unit) {
            return true;
        }
    }
    false
}

/// Returns whether the cgroup at `path`, in the unified hierarchy, limits memory or CPU.
fn has_limits(path: &str) -> bool {
    ["memory.max", "memory.high", "cpu.max"].iter().any(|file| {
        std::fs::read_to_string(format!("/sys/fs/cgroup{path}/{file}"))
            .is_ok_and(|limit| !limit.starts_with("max"))
    })
}

/// Returns the slice for a new scope, given the path of the cgroup that holds the current scope.
fn slice_beside(parent: &str) -> &str {
    if !is_root() {
        // A user's manager has slices of its own, all within the user's limits.
        return "app.slice";
    }
    let slice = parent.rsplit('/').next().unwrap_or_default();
    if slice.ends_with(".slice") && !parent.contains(".service") { slice } else { "system.slice" }
}

/// Asks systemd to start a delegated scope that holds this process, and returns whether it agreed.
fn start_scope(unit: &str, slice: &str) -> bool {
    let bus = if is_root() { "--system" } else { "--user" };
    Command::new("busctl")
        .args([bus, "--timeout=5", "call", "org.freedesktop.systemd1"])
        .args(["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"])
        .args(["ssa(sv)a(sa(sv))", unit, "fail", "4", "PIDs", "au", "1", &std::process::id().to_string()])
        .args(["Delegate", "b", "true", "Slice", "s", slice, "CollectMode", "s", "inactive-or-failed", "0"])
        .output()
        .is_ok_and(|output| output.status.success())
}
