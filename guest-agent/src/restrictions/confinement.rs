//! This is the confinement that every process of a caller's starts from, in a run or a long-lived sandbox.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use anyhow::Result;
use flashpan_confine::process::Confinement;
use flashpan_protocol::{GuestLimits, SecurityLabel, User};
use rustix::process::Resource;

use crate::guest::{Guest, GuestIsolation, HostGuest};
use crate::spawn::rlimits;
use crate::sys::procfs;

/// Returns a confinement that joins the programs' cgroup, sets the resource limits, takes the operator's
/// security label and becomes `user`. The caller adds the cgroup namespace, the Landlock ruleset and the
/// seccomp filter.
pub fn base(guest: &Guest, limits: &GuestLimits, user: Option<User>) -> Result<Confinement> {
    let mut rlimits = rlimits::defaults(limits.stack_bytes);
    if let Some(count) = process_rlimit(guest, limits) {
        rlimits.push((Resource::Nproc, count, count));
    }
    if let GuestIsolation::Host(_) = guest.isolation {
        rlimits.push(rlimits::fixed(Resource::Fsize, limits.disk_bytes));
    }
    Ok(Confinement {
        cgroup: guest.cgroup_procs().iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?,
        rlimits,
        label: guest.config.label.as_ref().map(label_on_exec),
        user: user.map(|user| (user.uid, user.gid)),
        ..Confinement::default()
    })
}

/// Returns the value for `RLIMIT_NPROC`, or `None` if a cgroup limits the processes.
pub fn process_rlimit(guest: &Guest, limits: &GuestLimits) -> Option<u64> {
    if guest.cgroup.is_some() {
        return None;
    }
    let other_tasks = match &guest.isolation {
        GuestIsolation::Container { shares_uid, .. } => u64::from(*shares_uid),
        // The rlimit counts all of this user's tasks, so here it is only an upper bound. The run's usage
        // meter enforces the exact limit.
        GuestIsolation::Host(HostGuest { uid: None, .. }) => procfs::task_count().unwrap_or(0),
        _ => 0,
    };
    Some((u64::from(limits.processes) + other_tasks).min(rlimits::own_hard_limit(Resource::Nproc)))
}

/// Returns the file that a process writes to, and the text, to have its next `exec` confined by `label`.
fn label_on_exec(label: &SecurityLabel) -> (CString, String) {
    match label {
        SecurityLabel::AppArmor(profile) => {
            (c"/proc/self/attr/apparmor/exec".into(), format!("exec {profile}"))
        }
        SecurityLabel::SeLinux(context) => (c"/proc/self/attr/exec".into(), context.clone()),
    }
}
