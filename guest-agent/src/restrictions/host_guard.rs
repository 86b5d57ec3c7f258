//! The guard closes what Landlock leaves open to a program on the host: other processes, and the attributes
//! of files. It also stands in for a private `/dev/shm`.
//!
//! A call is allowed to proceed only on the strength of its integer arguments. Where a path decides, the
//! agent makes the call itself, so that nothing can change between the check and the use.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use flashpan_confine::landlock::{self, Grant};
use flashpan_confine::seccomp::{PathArgument, SeccompNotification, SeccompResponse, Syscall};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::{Errno, Result};

use super::calling_thread::CallingThread;
use super::host_paths::HostPathAccess;
use crate::guest::HostGuest;
use crate::sys::{procfs, signal};

const SETUID_OR_SETGID: u32 = 0o6000;

/// This is the first version of Landlock that guards truncation.
const LANDLOCK_WITH_TRUNCATE: i64 = 3;

/// A `HostSyscallGuard` decides the system calls that the filter of a program on the host passes to the
/// agent.
#[derive(Debug)]
pub struct HostSyscallGuard {
    writable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    shared_memory_dir: PathBuf,
    /// The program's uid, if it differs from the agent's.
    uid: Option<u32>,
}

impl HostSyscallGuard {
    /// Makes a guard that lets a program change the attributes of only the files that it may write.
    pub fn new(host: &HostGuest, access: HostPathAccess) -> HostSyscallGuard {
        let writable = access
            .grants
            .into_iter()
            .filter(|(path, grant)| *grant == Grant::Write && !path.starts_with("/dev"))
            .map(|(path, _)| path)
            .collect();
        HostSyscallGuard {
            writable,
            hidden: access.hidden,
            shared_memory_dir: host.shared_memory_dir(),
            uid: host.uid,
        }
    }

    /// Returns the answer to a call, after making the call for the program if a path decides it. An error is
    /// the errno that the call fails with.
    pub fn decide(
        &self,
        notification: &SeccompNotification,
        caller: &CallingThread,
    ) -> Result<SeccompResponse> {
        match notification.call {
            Syscall::TargetsProcess(target) => check_target_process(target),
            Syscall::Chown => Err(Errno::PERM),
            Syscall::Chmod { path, mode } => {
                let file = self.open_changeable(caller, path, OFlags::empty())?;
                rustix::fs::chmod(descriptor_path(&file), Mode::from_raw_mode(mode & 0o1777))?;
                Ok(SeccompResponse::Done)
            }
            Syscall::Touch { path, times, follow } => {
                let link_flags = if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
                let file = self.open_changeable(caller, path, link_flags)?;
                let times = read_timestamps(caller, times)?;
                rustix::fs::utimensat(CWD, descriptor_path(&file), &times, AtFlags::empty())?;
                Ok(SeccompResponse::Done)
            }
            Syscall::Open { path, flags, mode } => {
                self.decide_open(caller, path, OFlags::from_bits_retain(flags), mode)
            }
            Syscall::Change { mode, .. } if mode & SETUID_OR_SETGID != 0 => Err(Errno::PERM),
            Syscall::Change { .. }
                if notification.name == "truncate" && landlock::version() < LANDLOCK_WITH_TRUNCATE =>
            {
                Err(Errno::PERM)
            }
            Syscall::Change { ref paths, .. } => {
                let redirected: Option<Vec<_>> =
                    paths.iter().map(|path| self.redirect_shared_memory(caller, *path)).collect();
                match (notification.name.trim_end_matches("at"), redirected.as_deref()) {
                    ("unlink", Some([file])) => rustix::fs::unlink(file).map(|()| SeccompResponse::Done),
                    ("link", Some([from, to])) => rustix::fs::link(from, to).map(|()| SeccompResponse::Done),
                    _ => Ok(SeccompResponse::Proceed),
                }
            }
            Syscall::Exec { .. } => Ok(SeccompResponse::Proceed),
            _ => Err(Errno::PERM),
        }
    }

    fn decide_open(
        &self,
        caller: &CallingThread,
        path: PathArgument,
        flags: OFlags,
        mode: u32,
    ) -> Result<SeccompResponse> {
        let creates = flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE);
        // Older versions of Landlock take such a call for a mere read.
        let truncates_read_only = flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC;
        if (creates && mode & SETUID_OR_SETGID != 0) || truncates_read_only {
            return Err(Errno::PERM);
        }
        let Some(file) = self.redirect_shared_memory(caller, path) else {
            return Ok(SeccompResponse::Proceed);
        };
        let flags = flags & (OFlags::ACCMODE | OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC);
        rustix::fs::open(file, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::from_raw_mode(0o600))
            .map(SeccompResponse::Opened)
    }

    /// Returns the private file that stands in for `path`, if `path` is directly in `/dev/shm`.
    fn redirect_shared_memory(&self, caller: &CallingThread, path: PathArgument) -> Option<PathBuf> {
        let path = caller.read_path(path).filter(|path| path.parent() == Some(Path::new("/dev/shm")))?;
        Some(self.shared_memory_dir.join(path.file_name()?))
    }

    /// Opens the file that `path` names, and refuses it unless the program may change it.
    fn open_changeable(
        &self,
        caller: &CallingThread,
        path: PathArgument,
        link_flags: OFlags,
    ) -> Result<OwnedFd> {
        let path = caller.read_openable_path(path).ok_or(Errno::PERM)?;
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC | link_flags, Mode::empty())?;
        let real_path = fs::read_link(descriptor_path(&file)).map_err(|_| Errno::PERM)?;
        let is_below = |dirs: &[PathBuf]| dirs.iter().any(|dir| real_path.starts_with(dir));
        let owner = rustix::fs::fstat(&file)?.st_uid;
        let may_change =
            is_below(&self.writable) && !is_below(&self.hidden) && self.uid.is_none_or(|uid| uid == owner);
        if may_change { Ok(file) } else { Err(Errno::PERM) }
    }
}

/// Returns a path that leads to this very file for as long as it is open.
fn descriptor_path(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Lets a call that acts on another process proceed only if that process is the program's. `target` has the
/// meaning that the first argument of `kill` has.
fn check_target_process(target: i32) -> Result<SeccompResponse> {
    let is_in_target_group = |pid: u32| {
        signal::group_of(pid).is_some_and(|group| Some(group.as_raw_pid()) == target.checked_neg())
    };
    let is_own = match target {
        0 => true,
        -1 => return Err(Errno::PERM),
        ..0 => procfs::descendants().into_iter().any(is_in_target_group),
        _ => procfs::is_descendant(target.unsigned_abs()),
    };
    // As in a container, a process that is not the program's does not exist.
    if is_own { Ok(SeccompResponse::Proceed) } else { Err(Errno::SRCH) }
}

/// Reads the two `timespec`s that `utimensat` takes. A null pointer means the present time for both.
fn read_timestamps(caller: &CallingThread, address: u64) -> Result<Timestamps> {
    let mut words = [0, UTIME_NOW, 0, UTIME_NOW];
    if address != 0 {
        let bytes = caller.read_bytes(address, 32).ok_or(Errno::FAULT)?;
        words = <[_; 4]>::try_from(bytes.as_chunks().0).map_err(|_| Errno::FAULT)?.map(i64::from_ne_bytes);
    }
    Ok(Timestamps {
        last_access: Timespec { tv_sec: words[0], tv_nsec: words[1] },
        last_modification: Timespec { tv_sec: words[2], tv_nsec: words[3] },
    })
}
