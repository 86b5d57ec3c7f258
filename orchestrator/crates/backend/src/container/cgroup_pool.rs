//! Passes the cgroup of a container that has ended to the next container of the same tenant and image.
//!
//! Making and removing a cgroup is a tenth of a short run. A program cannot see its cgroup's files, so a cgroup could
//! carry only these things over:
//!
//! | What | Why it does not |
//! |---|---|
//! | Processes | A cgroup comes back only once its container's PID namespace has ended |
//! | Limits, and a used-up CPU quota | They are lifted before the next container starts |
//! | CPU time | The agent reports the growth during a run, and takes no peak from the cgroup |
//! | Kills and refused forks | A cgroup that has counted any is removed |
//! | Memory that is still charged, such as cached files | A cgroup with more than [`MAX_LEFTOVER_BYTES`] is removed |

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flashpan_confine::cgroup::{CgroupCounters, ControlGroup};
use flashpan_host::cgroups::SandboxCgroup;
use flashpan_host::{lock, scaled_timeout};
use tokio::runtime::Handle;

/// No cgroup is ever charged nothing: the kernel charges 256 KiB ahead on each CPU, and frees some structures late.
const MAX_LEFTOVER_BYTES: u64 = 1 << 20;

/// The pool holds at most this many cgroups, and none for longer than this.
const MAX_SPARES: usize = 16;
const MAX_WAIT_SECONDS: u32 = 1;

/// `CgroupFiles` are the open files through which a container joins its cgroup and reads its usage.
#[derive(Debug)]
pub struct CgroupFiles {
    counters: CgroupCounters,
    join_files: Vec<OwnedFd>,
    /// The join files work only once the container has opened them again.
    pub must_reopen: bool,
}

impl CgroupFiles {
    /// Opens the files of `group`.
    pub fn open(group: &ControlGroup) -> Result<CgroupFiles> {
        Ok(CgroupFiles {
            counters: group.open_counters()?,
            join_files: group.open_join_files()?,
            must_reopen: group.allow_reopening_join_files()?,
        })
    }

    /// Returns the descriptors, in the order in which the launcher expects them.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.counters.descriptors().into_iter().chain(self.join_files.iter().map(AsFd::as_fd))
    }
}

/// A `CgroupPool` holds empty cgroups, each with its open files. Dropping it removes them.
#[derive(Debug, Default)]
pub struct CgroupPool(Arc<Mutex<Spares>>);

#[derive(Debug, Default)]
struct Spares {
    /// The oldest comes first, since the kernel has had the longest to free what it was charged for.
    cgroups: VecDeque<(SandboxCgroup, CgroupFiles)>,
    is_sweep_due: bool,
}

impl CgroupPool {
    /// Returns a cgroup that is as good as new, if there is one. It removes those that it finds are not.
    pub fn take(&self) -> Option<(SandboxCgroup, CgroupFiles)> {
        loop {
            let (cgroup, files) = lock(&self.0).cgroups.pop_front()?;
            if is_clean(&cgroup.0, &files.counters).unwrap_or(false) && cgroup.0.lift_limits().is_ok() {
                return Some((cgroup, files));
            }
        }
    }

    /// Keeps a cgroup whose processes have all gone, or removes it if the pool is full.
    pub fn put(&self, cgroup: SandboxCgroup, files: CgroupFiles) {
        let Ok(runtime) = Handle::try_current() else { return };
        let mut spares = lock(&self.0);
        if spares.cgroups.len() >= MAX_SPARES {
            return;
        }
        spares.cgroups.push_back((cgroup, files));
        if std::mem::replace(&mut spares.is_sweep_due, true) {
            return;
        }
        let pool = Arc::downgrade(&self.0);
        drop(spares);
        runtime.spawn(async move {
            tokio::time::sleep(scaled_timeout(MAX_WAIT_SECONDS)).await;
            if let Some(pool) = pool.upgrade() {
                let unused = std::mem::take(&mut *lock(&pool));
                tokio::task::spawn_blocking(move || drop(unused));
            }
        });
    }
}

fn is_clean(group: &ControlGroup, counters: &CgroupCounters) -> Result<bool> {
    Ok(counters.memory_kills()? == 0
        && counters.refused_forks()? == 0
        && group.charged_bytes()? <= MAX_LEFTOVER_BYTES)
}
