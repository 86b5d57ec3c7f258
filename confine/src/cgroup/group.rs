//! This module creates, limits and removes a control group.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};

use super::counters::CgroupCounters;

const CPU_PERIOD: Duration = Duration::from_millis(100);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A `ControlGroup` is the location of one cgroup, which need not exist yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlGroup {
    /// On v1 each controller has a directory. `cpu` is `None` where the kernel has no CPU quotas.
    V1 { memory: PathBuf, pids: PathBuf, cpuacct: PathBuf, cpu: Option<PathBuf> },
    /// On v2 the group is one directory. `cpu` says whether the CPU controller is available.
    V2 { dir: PathBuf, cpu: bool },
}

impl ControlGroup {
    /// Returns the location of a group below this one, without creating it.
    pub fn child(&self, name: &str) -> ControlGroup {
        match self {
            ControlGroup::V1 { memory, pids, cpuacct, cpu } => ControlGroup::V1 {
                memory: memory.join(name),
                pids: pids.join(name),
                cpuacct: cpuacct.join(name),
                cpu: cpu.as_ref().map(|cpu| cpu.join(name)),
            },
            ControlGroup::V2 { dir, cpu } => ControlGroup::V2 { dir: dir.join(name), cpu: *cpu },
        }
    }

    /// Returns whether the group can have a CPU quota.
    pub fn limits_cpu(&self) -> bool {
        matches!(self, ControlGroup::V1 { cpu: Some(_), .. } | ControlGroup::V2 { cpu: true, .. })
    }

    fn dirs(&self) -> Vec<&Path> {
        let mut dirs: Vec<&Path> = match self {
            ControlGroup::V1 { memory, pids, cpuacct, cpu } => {
                [memory, pids, cpuacct].into_iter().chain(cpu).map(PathBuf::as_path).collect()
            }
            ControlGroup::V2 { dir, .. } => vec![dir],
        };
        // Controllers may share a mount, as `cpu,cpuacct` usually do.
        dirs.sort_unstable();
        dirs.dedup();
        dirs
    }

    /// Creates the group with swap turned off, so that its memory limit cannot be exceeded by swapping.
    pub fn create(&self) -> Result<()> {
        for dir in self.dirs() {
            fs::create_dir(dir).with_context(|| format!("making the cgroup {}", dir.display()))?;
        }
        match self {
            ControlGroup::V1 { memory, .. } => write(memory, "memory.swappiness", "0"),
            // The file is absent where the kernel cannot swap.
            ControlGroup::V2 { dir, .. } if dir.join("memory.swap.max").exists() => {
                write(dir, "memory.swap.max", "0")
            }
            ControlGroup::V2 { .. } => Ok(()),
        }
    }

    /// Lets the groups below this one have limits. On v2 this group must then hold no process.
    pub fn delegate(&self) -> Result<()> {
        self.switch_controllers('+')
    }

    /// Has the groups below this one share the disks evenly, where v2 has the `io` controller to give. The kernel does
    /// that only on disks that use BFQ or `io.cost`.
    pub fn delegate_io(&self) {
        self.switch_io('+');
    }

    fn switch_io(&self, sign: char) {
        if let ControlGroup::V2 { dir, .. } = self {
            // The kernel may lack the controller, and systemd does not usually delegate it to a user.
            let _ = write(dir, "cgroup.subtree_control", &format!("{sign}io"));
        }
    }

    /// Undoes [`ControlGroup::delegate`] and [`ControlGroup::delegate_io`], so that the group can hold processes again.
    pub fn undelegate(&self) -> Result<()> {
        self.switch_io('-');
        self.switch_controllers('-')
    }

    fn switch_controllers(&self, sign: char) -> Result<()> {
        let ControlGroup::V2 { dir, cpu } = self else { return Ok(()) };
        let cpu = if *cpu { format!("{sign}cpu") } else { String::new() };
        write(dir, "cgroup.subtree_control", &format!("{sign}memory {sign}pids {cpu}"))
    }

    /// Moves the calling process, with all its threads, into the group.
    pub fn join(&self) -> Result<()> {
        for dir in self.dirs() {
            write(dir, "cgroup.procs", "0")?;
        }
        Ok(())
    }

    /// Sets the memory limit. On v1, lowering the limit below what cannot be reclaimed fails with `EBUSY`.
    pub fn set_memory(&self, bytes: u64) -> Result<()> {
        match self {
            ControlGroup::V1 { memory, .. } => write(memory, "memory.limit_in_bytes", &bytes.to_string()),
            ControlGroup::V2 { dir, .. } => write(dir, "memory.max", &bytes.to_string()),
        }
    }

    /// Limits the number of processes and threads.
    pub fn set_processes(&self, count: u32) -> Result<()> {
        let (ControlGroup::V1 { pids: dir, .. } | ControlGroup::V2 { dir, .. }) = self;
        write(dir, "pids.max", &count.to_string())
    }

    /// Sets the CPU quota, in CPUs. It does nothing unless [`ControlGroup::limits_cpu`].
    pub fn set_cpus(&self, cpus: f64) -> Result<()> {
        let quota = CPU_PERIOD.mul_f64(cpus).as_micros().to_string();
        match self {
            ControlGroup::V1 { cpu: Some(dir), .. } => write(dir, "cpu.cfs_quota_us", &quota),
            ControlGroup::V2 { dir, cpu: true } => write(dir, "cpu.max", &quota),
            _ => Ok(()),
        }
    }

    /// Removes the limits on memory, processes and CPU.
    pub fn lift_limits(&self) -> Result<()> {
        match self {
            ControlGroup::V1 { memory, pids, cpu, .. } => {
                write(memory, "memory.limit_in_bytes", "-1")?;
                write(pids, "pids.max", "max")?;
                cpu.as_ref().map_or(Ok(()), |dir| write(dir, "cpu.cfs_quota_us", "-1"))
            }
            ControlGroup::V2 { dir, cpu } => {
                write(dir, "memory.max", "max")?;
                write(dir, "pids.max", "max")?;
                if *cpu { write(dir, "cpu.max", "max") } else { Ok(()) }
            }
        }
    }

    /// Entitles the group to `multiple` times the CPU of an ordinary sibling, while both want more than there is. It
    /// does nothing unless [`ControlGroup::limits_cpu`].
    pub fn set_cpu_weight(&self, multiple: u32) -> Result<()> {
        match self {
            ControlGroup::V1 { cpu: Some(dir), .. } => {
                write(dir, "cpu.shares", &(1024 * multiple).to_string())
            }
            ControlGroup::V2 { dir, cpu: true } => write(dir, "cpu.weight", &(100 * multiple).to_string()),
            _ => Ok(()),
        }
    }

    /// Opens the files through which a single-threaded process joins the group, by writing `0` to each.
    ///
    /// Unlike a descriptor of the directory, these give their holder no path to the host's files.
    pub fn open_join_files(&self) -> Result<Vec<OwnedFd>> {
        // `tasks` spares v1 the system-wide lock that moving a whole process takes.
        let name = if matches!(self, ControlGroup::V1 { .. }) { "tasks" } else { "cgroup.procs" };
        self.dirs().into_iter().map(|dir| Ok(open_for_writing(dir, name)?.into())).collect()
    }

    /// Lets whoever is handed the join files open them again, and returns whether they have to.
    ///
    /// On v1 a join file works only for the uid that opened it, unless that was root.
    pub fn allow_reopening_join_files(&self) -> Result<bool> {
        if matches!(self, ControlGroup::V2 { .. }) || rustix::process::geteuid().is_root() {
            return Ok(false);
        }
        for dir in self.dirs() {
            // With the directory closed, a descriptor is the only way to the file.
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            fs::set_permissions(dir.join("tasks"), Permissions::from_mode(0o622))?;
        }
        Ok(true)
    }

    /// Opens the files that hold the group's counters.
    pub fn open_counters(&self) -> Result<CgroupCounters> {
        let files: [(&Path, _); 4] = match self {
            ControlGroup::V1 { memory, pids, cpuacct, .. } => [
                (cpuacct, "cpuacct.usage"),
                (memory, "memory.stat"),
                (memory, "memory.oom_control"),
                (pids, "pids.events"),
            ],
            ControlGroup::V2 { dir, .. } => {
                [(dir, "cpu.stat"), (dir, "memory.stat"), (dir, "memory.events"), (dir, "pids.events")]
            }
        };
        let files = files.iter().map(|(dir, name)| Ok(open_for_reading(dir, name)?.into()));
        CgroupCounters::from_descriptors(&mut files.collect::<Result<Vec<OwnedFd>>>()?.into_iter())
    }

    /// Returns the number of processes and threads, including those that have ended but are not yet reaped.
    pub fn processes(&self) -> Result<u32> {
        let (ControlGroup::V1 { pids: dir, .. } | ControlGroup::V2 { dir, .. }) = self;
        Ok(io::read_to_string(open_for_reading(dir, "pids.current")?)?.trim().parse()?)
    }

    /// Returns all the memory that counts towards the group's limit, including the kernel's caches.
    pub fn charged_bytes(&self) -> Result<u64> {
        let file = match self {
            ControlGroup::V1 { memory, .. } => open_for_reading(memory, "memory.usage_in_bytes")?,
            ControlGroup::V2 { dir, .. } => open_for_reading(dir, "memory.current")?,
        };
        Ok(io::read_to_string(file)?.trim().parse()?)
    }

    /// Kills every member at once, which only v2 can do.
    pub fn kill(&self) -> Result<()> {
        let ControlGroup::V2 { dir, .. } = self else { bail!("cgroup v1 cannot kill a group at once") };
        write(dir, "cgroup.kill", "1")
    }

    /// Returns whether [`ControlGroup::set_frozen`] works, which it does only on v2.
    pub fn can_freeze(&self) -> bool {
        matches!(self, ControlGroup::V2 { .. })
    }

    /// Freezes or thaws every member.
    pub fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let ControlGroup::V2 { dir, .. } = self else { bail!("this cgroup has no freezer") };
        write(dir, "cgroup.freeze", if is_frozen { "1" } else { "0" })
    }

    /// Removes the group and those below it, killing whatever is still in them.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        for dir in self.dirs() {
            remove_dir(dir, deadline)?;
        }
        Ok(())
    }
}

fn remove_dir(dir: &Path, deadline: Instant) -> Result<()> {
    loop {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                bail!("removing the cgroup {}: {error}", dir.display())
            }
            _ => return Ok(()),
        }
        kill_members(dir);
        for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
            remove_dir(&entry.path(), deadline)?;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn kill_members(dir: &Path) {
    let members = || -> Vec<Pid> {
        let list = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
        list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
    };
    let open = |pid| Some((pid, rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?));
    let opened: Vec<_> = members().into_iter().filter_map(open).collect();
    // Listing again proves that no pid was reused by another process before it was opened.
    let still_members = members();
    for (_, process) in opened.iter().filter(|(pid, _)| still_members.contains(pid)) {
        // The process may have ended by itself.
        let _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
    }
}

fn open_for_reading(dir: &Path, name: &str) -> Result<File> {
    let path = dir.join(name);
    File::open(&path).with_context(|| format!("opening {}", path.display()))
}

fn open_for_writing(dir: &Path, name: &str) -> Result<File> {
    let path = dir.join(name);
    File::options().write(true).open(&path).with_context(|| format!("opening {}", path.display()))
}

fn write(dir: &Path, name: &str, value: &str) -> Result<()> {
    open_for_writing(dir, name)?
        .write_all(value.as_bytes())
        .with_context(|| format!("writing {value} to {}", dir.join(name).display()))
}
