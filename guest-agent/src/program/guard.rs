//! Closes what Landlock leaves open to a program on the host: other processes, and files' attributes. It
//! also stands in for a private `/dev/shm`.
//!
//! A call proceeds only on the strength of its plain numbers. Where a path decides, the agent makes the call
//! itself, so nothing can change between the check and the act.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use flashpan_confine::landlock::{self, Grant};
use flashpan_confine::seccomp::{Answer, Call, Notice, PathArgument};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use crate::offspring;
use crate::wall::process::Host;

const SET_ID: u32 = 0o6000;

/// The first version that guards truncation.
const LANDLOCK_TRUNCATE: i64 = 3;

#[derive(Debug)]
pub struct Guard {
    writable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    shared_memory: PathBuf,
    user: Option<u32>,
}

impl Guard {
    pub fn new(host: &Host, grants: Vec<(PathBuf, Grant)>, hidden: Vec<PathBuf>) -> Guard {
        let is_writable =
            |(path, grant): &(PathBuf, Grant)| *grant == Grant::Write && !path.starts_with("/dev");
        let writable = grants.into_iter().filter(is_writable).map(|(path, _)| path).collect();
        Guard { writable, hidden, shared_memory: host.shared_memory(), user: host.user }
    }

    pub fn decide(&self, notice: &Notice, caller: &Caller) -> Result<Answer> {
        match notice.call {
            Call::Aimed(target) => aim(target),
            Call::Chown => Err(Errno::PERM),
            Call::Chmod { path, mode } => {
                let (_file, name) = self.open_own(caller, path, true)?;
                rustix::fs::chmod(name, Mode::from_raw_mode(mode & 0o1777)).map(|()| Answer::Done)
            }
            Call::Touch { path, times, follow } => {
                let (_file, name) = self.open_own(caller, path, follow)?;
                rustix::fs::utimensat(CWD, name, &read_times(caller, times)?, AtFlags::empty())
                    .map(|()| Answer::Done)
            }
            Call::Open { path, flags, mode } => {
                self.open(caller, path, OFlags::from_bits_retain(flags), mode)
            }
            Call::Change { mode, .. } if mode & SET_ID != 0 => Err(Errno::PERM),
            Call::Change { .. } if notice.name == "truncate" && landlock::version() < LANDLOCK_TRUNCATE => {
                Err(Errno::PERM)
            }
            Call::Change { ref paths, .. } => {
                let moved: Option<Vec<_>> =
                    paths.iter().map(|path| self.in_shared_memory(caller, *path)).collect();
                match (notice.name.trim_end_matches("at"), moved.as_deref()) {
                    ("unlink", Some([file])) => rustix::fs::unlink(file).map(|()| Answer::Done),
                    ("link", Some([from, to])) => rustix::fs::link(from, to).map(|()| Answer::Done),
                    _ => Ok(Answer::Proceed),
                }
            }
            Call::Exec { .. } => Ok(Answer::Proceed),
            _ => Err(Errno::PERM),
        }
    }

    fn open(&self, caller: &Caller, path: PathArgument, flags: OFlags, mode: u32) -> Result<Answer> {
        let creates = flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE);
        // Older versions of Landlock take truncating for reading.
        if (creates && mode & SET_ID != 0) || flags & (OFlags::ACCMODE | OFlags::TRUNC) == OFlags::TRUNC {
            return Err(Errno::PERM);
        }
        let Some(file) = self.in_shared_memory(caller, path) else { return Ok(Answer::Proceed) };
        let flags = flags & (OFlags::ACCMODE | OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC);
        rustix::fs::open(file, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::from_raw_mode(0o600))
            .map(Answer::Opened)
    }

    fn in_shared_memory(&self, caller: &Caller, path: PathArgument) -> Option<PathBuf> {
        let path = caller.path(path).filter(|path| path.parent() == Some(Path::new("/dev/shm")))?;
        Some(self.shared_memory.join(path.file_name()?))
    }

    /// A file that the program may change, and a name that leads to that very file.
    fn open_own(&self, caller: &Caller, path: PathArgument, follow: bool) -> Result<(OwnedFd, String)> {
        let flags = OFlags::PATH | OFlags::CLOEXEC | if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        let file = rustix::fs::open(caller.way_to(path).ok_or(Errno::PERM)?, flags, Mode::empty())?;
        let name = format!("/proc/self/fd/{}", file.as_raw_fd());
        let real = fs::read_link(&name).map_err(|_| Errno::PERM)?;
        let is_in = |places: &[PathBuf]| places.iter().any(|place| real.starts_with(place));
        let owner = rustix::fs::fstat(&file)?.st_uid;
        let is_own =
            is_in(&self.writable) && !is_in(&self.hidden) && self.user.is_none_or(|user| user == owner);
        if is_own { Ok((file, name)) } else { Err(Errno::PERM) }
    }
}

fn aim(target: i32) -> Result<Answer> {
    let is_member = |pid: u32| {
        offspring::group_of(pid).is_some_and(|group| Some(group.as_raw_pid()) == target.checked_neg())
    };
    let is_own = match target {
        0 => true,
        -1 => return Err(Errno::PERM),
        ..0 => offspring::descendants().into_iter().any(is_member),
        _ => offspring::is_descendant(target.unsigned_abs()),
    };
    // As in a container, a process that is not the program's does not exist.
    if is_own { Ok(Answer::Proceed) } else { Err(Errno::SRCH) }
}

fn read_times(caller: &Caller, address: u64) -> Result<Timestamps> {
    let mut words = [0, UTIME_NOW, 0, UTIME_NOW];
    if address != 0 {
        let bytes = caller.bytes(address, 32).ok_or(Errno::FAULT)?;
        words = <[_; 4]>::try_from(bytes.as_chunks().0).map_err(|_| Errno::FAULT)?.map(i64::from_ne_bytes);
    }
    let time = |at: usize| Timespec { tv_sec: words[at], tv_nsec: words[at + 1] };
    Ok(Timestamps { last_access: time(0), last_modification: time(2) })
}
