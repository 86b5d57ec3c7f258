//! This module changes the calling process's user and drops its capabilities.

use std::io;

use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::errno::check;

/// Installing software takes these capabilities. They give power over the sandbox's own files, ids and ports, and
/// none over its mounts, namespaces or agent.
pub(super) const INSTALL_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// Becomes uid and gid `id` for good, with no capability. Call this only in a process with one thread.
pub fn drop_privileges(id: u32) -> io::Result<()> {
    change_user_for_good(id, id, CapabilitySet::empty())
}

/// Becomes this uid and gid for good, and makes the process undumpable, so that the user cannot trace it.
pub fn become_user((uid, gid): (u32, u32), keeps_install_capabilities: bool) -> io::Result<()> {
    change_user_for_good(uid, gid, kept_capabilities(keeps_install_capabilities))?;
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Returns the capabilities that a process keeps: those for installing software, or none.
pub(super) fn kept_capabilities(keeps_install_capabilities: bool) -> CapabilitySet {
    if keeps_install_capabilities { INSTALL_CAPABILITIES } else { CapabilitySet::empty() }
}

/// Becomes this uid and gid with the `kept` capabilities, and with no way to gain another.
pub(super) fn change_user_for_good(uid: u32, gid: u32, kept: CapabilitySet) -> io::Result<()> {
    change_user(uid, gid, kept, kept)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Becomes this uid and gid with the `kept` capabilities. Setuid programs can still gain those in `bounding`.
pub(super) fn change_user(
    uid: u32,
    gid: u32,
    kept: CapabilitySet,
    bounding: CapabilitySet,
) -> io::Result<()> {
    limit_bounding_set(bounding)?;
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

fn limit_bounding_set(bounding: CapabilitySet) -> io::Result<()> {
    for capability in (0..libc::c_ulong::from(u64::BITS)).filter(|number| bounding.bits() >> number & 1 == 0)
    {
        // SAFETY: this `prctl` takes integers only. rustix knows no capability newer than itself.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) }) {
            // The kernel has no capability with this number or a higher one.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => break,
            other => other?,
        };
    }
    Ok(())
}
