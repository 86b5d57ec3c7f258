//! The cgroup that holds one process's sandboxes. It is always below the process's own.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_confine::cgroup::Group;
use flashpan_protocol::GuestLimits;

use super::{HostError, is_root};

#[derive(Debug)]
pub struct Cgroups {
    pub top: Group,
    /// The group that this process had to leave, and must return to.
    vacated: Option<Group>,
}

/// A sandbox's group. Dropping it kills what is in it, and removes it.
#[derive(Debug)]
pub struct Lease(pub Group);

impl Cgroups {
    pub fn claim(name: &str) -> Result<Cgroups, HostError> {
        let claim = || Cgroups::claim_below(Group::own()?, name);
        claim().or_else(|error| if enter_scope(name) { claim() } else { Err(error) }).map_err(|error| {
            let cure =
                "run Flashpan alone in a cgroup that it may write to (`Delegate=yes` in its systemd unit)";
            HostError::new(format!("no cgroup can be made here ({error:#})"), cure)
        })
    }

    fn claim_below(own: Group, name: &str) -> Result<Cgroups> {
        let top = own.child(name);
        let mut cgroups = Cgroups { top: top.clone(), vacated: None };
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
        Ok(cgroups)
    }

    pub fn lease(&self, name: &str) -> Result<Lease> {
        let lease = Lease(self.top.child(name));
        lease.0.create()?;
        Ok(lease)
    }

    fn release(&self) -> Result<()> {
        if let Some(own) = &self.vacated {
            self.top.undelegate()?;
            own.undelegate()?;
            own.join()?;
        }
        self.top.remove()
    }
}

impl Lease {
    pub fn limit(&self, limits: &GuestLimits) -> Result<()> {
        limits.memory_bytes.map(|bytes| self.0.set_memory(bytes)).transpose()?;
        self.0.set_processes(limits.processes)?;
        self.0.set_cpus(limits.cpus)
    }

    /// The names in `enforced` for a program that has this group, or has none.
    pub fn controls(lease: Option<&Lease>) -> &'static [&'static str] {
        match lease {
            Some(lease) if lease.0.limits_cpu() => &["cgroup", "cpu_quota"],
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

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.0.remove() {
            tracing::warn!("{error:#}");
        }
    }
}

/// Asks systemd for a delegated scope beside the current one. Only a scope without limits, such as a
/// login's or a terminal's, is left for it: leaving any other unit would escape the operator's limits.
fn enter_scope(name: &str) -> bool {
    let membership = || std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let current = membership();
    let Some((parent, own)) = current.trim_end().strip_prefix("0::").and_then(|path| path.rsplit_once('/'))
    else {
        return false;
    };
    let is_limited = ["memory.max", "memory.high", "cpu.max"].iter().any(|file| {
        std::fs::read_to_string(format!("/sys/fs/cgroup{parent}/{own}/{file}"))
            .is_ok_and(|limit| !limit.starts_with("max"))
    });
    if is_limited || !own.ends_with(".scope") {
        return false;
    }
    // A user's manager has slices of its own, all within the user's limits.
    let slice = parent
        .rsplit('/')
        .next()
        .filter(|slice| is_root() && slice.ends_with(".slice") && !parent.contains(".service"));
    let slice = slice.unwrap_or(if is_root() { "system.slice" } else { "app.slice" });
    let unit = format!("{name}.scope");
    let granted = Command::new("busctl")
        .args([
            if is_root() { "--system" } else { "--user" },
            "--timeout=5",
            "call",
            "org.freedesktop.systemd1",
        ])
        .args(["/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager", "StartTransientUnit"])
        .args(["ssa(sv)a(sa(sv))", &unit, "fail", "4", "PIDs", "au", "1", &std::process::id().to_string()])
        .args(["Delegate", "b", "true", "Slice", "s", slice, "CollectMode", "s", "inactive-or-failed", "0"])
        .output()
        .is_ok_and(|output| output.status.success());
    // systemd answers before it moves the process.
    granted
        && (0..400).any(|_| {
            std::thread::sleep(Duration::from_millis(5));
            membership().contains(&unit)
        })
}
