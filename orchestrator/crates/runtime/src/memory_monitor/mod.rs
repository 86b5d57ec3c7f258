//! Keeps the host from running out of memory.
//!
//! Admission sets aside each run's limit. A container's files and a long-lived sandbox's growth are not set aside, or
//! few would fit. So memory is also measured. Frozen sandboxes give theirs up whenever it is needed, and when it is nearly
//! gone the key that holds the most gives up its largest sandbox. That is better than the kernel's choice, which may be
//! the server and would read as some program's `memory_limit`.

mod victims;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use flashpan_backend::agent::AgentHandle;
use flashpan_backend::{CheckpointSupport, Sandbox};
use flashpan_confine::cgroup::ControlGroup;
use flashpan_host::memory::{self, MemoryMeter, MemoryReading};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{cpus, lock};
use flashpan_types::policy::DEFAULT_MEMORY_MIB;

pub(crate) use self::victims::Residence;
use self::victims::{Holder, Shortage};
use crate::admission::Admission;

/// About how much memory one core can fill in a millisecond.
const MIB_PER_MILLISECOND: u64 = 3;

const EVICTION_MESSAGE: &str = "the host ran short of memory, and this sandbox's key held the most, counting its files on \
                       tier container; use less, or retry when the host is less busy";

/// An `Evictable` is a long-lived sandbox, which can give its memory up without losing its files. Its methods only ask,
/// and do not wait.
pub(crate) trait Evictable: Send + Sync {
    /// Returns what the sandbox is doing with its memory.
    fn residence(&self) -> Residence;
    /// Has the instance dropped if it is still frozen. Returns false if the sandbox has been asked already.
    fn unload(&self) -> bool;
    /// Has the sandbox stored, or else given up.
    fn evict(&self);
}

/// A `MemoryMonitor` measures the host's memory, tells admission how much is free, and evicts a sandbox when too little
/// is. The default one measures and reserves nothing.
#[derive(Debug, Default)]
pub struct MemoryMonitor {
    budget: Option<MemoryBudget>,
    watched: Mutex<Vec<Weak<WatchedSandbox>>>,
    /// What was available when the last sandbox was evicted.
    available_at_eviction_mib: AtomicU64,
    /// The host's available memory, as it was last measured.
    pub available_mib: AtomicU64,
}

#[derive(Debug)]
struct MemoryBudget {
    meter: MemoryMeter,
    total_mib: u64,
    spare_mib: u64,
    overcommit: u32,
    cpus: u64,
}

/// A `WatchedSandbox` is the monitor's view of one sandbox. It lives until that sandbox has been destroyed.
#[derive(Debug)]
struct WatchedSandbox {
    owner: String,
    group: Option<ControlGroup>,
    files: Option<OwnedFd>,
    agent: AgentHandle,
    has_checkpoints: bool,
    long_lived: OnceLock<Weak<dyn Evictable>>,
}

impl WatchedSandbox {
    fn long_lived(&self) -> Option<Arc<dyn Evictable>> {
        self.long_lived.get()?.upgrade()
    }

    fn residence(&self) -> Residence {
        if !self.agent.is_connected() {
            return Residence::Dying;
        }
        self.long_lived().map_or(Residence::Active, |sandbox| sandbox.residence())
    }

    /// Returns what the cgroup holds, and the files that it is not charged for: uploads, shares and restored files.
    fn held_bytes(&self, group: &ControlGroup) -> u64 {
        // A cgroup that cannot be read is being removed.
        let held = memory::held_by(group).unwrap_or_default();
        let space = self.files.as_ref().and_then(|files| rustix::fs::fstatvfs(files).ok());
        let file_bytes = space.map_or(0, |space| (space.f_blocks - space.f_bfree) * space.f_frsize);
        held.total_bytes + file_bytes.saturating_sub(held.shared_bytes)
    }

    fn measure(&self) -> Holder<'_> {
        let residence = self.residence();
        let held_mib = match &self.group {
            Some(group) => self.held_bytes(group).div_ceil(1 << 20),
            // A guess is good enough for unloading frozen sandboxes one by one, but not for blaming a running one.
            None if residence == Residence::Active => 0,
            None => DEFAULT_MEMORY_MIB.into(),
        };
        Holder { owner: &self.owner, held_mib, residence }
    }
}

impl MemoryMonitor {
    /// Returns a monitor that keeps `spare_mib` free, and lets the limits of running programs add up to `overcommit`
    /// times the rest.
    pub fn new(spare_mib: Option<u32>, overcommit: u32) -> anyhow::Result<MemoryMonitor> {
        let meter = MemoryMeter::of_this_process();
        let MemoryReading { total_mib, available_mib } = meter.read()?;
        let spare_mib = spare_mib.map_or((total_mib / 20).max(256).min(total_mib / 4), u64::from);
        anyhow::ensure!(
            spare_mib < total_mib,
            "`server.spare_memory_mib` must be below the {total_mib} MiB that there is"
        );
        let budget = Some(MemoryBudget { meter, total_mib, spare_mib, overcommit, cpus: cpus() as u64 });
        Ok(MemoryMonitor { budget, available_mib: available_mib.into(), ..MemoryMonitor::default() })
    }

    /// Returns how many MiB admission reserves for a memory limit. One run never reserves more than half of the budget,
    /// so it cannot keep all others out.
    pub(crate) fn reservation_for(&self, limit_mib: u32) -> u64 {
        let Some(budget) = &self.budget else { return 0 };
        u64::from(limit_mib.div_ceil(budget.overcommit)).min((budget.total_mib - budget.spare_mib) / 2)
    }

    /// Makes `sandbox` a candidate for eviction, and counts its memory as `owner`'s. Without a cgroup there is no
    /// telling what it holds, so it is never evicted while it runs.
    pub(crate) fn watch(&self, sandbox: &mut Sandbox, owner: &str) {
        if self.budget.is_none() {
            return;
        }
        let group = sandbox.cgroup().cloned().inspect(memory::count_sockets);
        let files = sandbox.files_in_memory().and_then(|files| files.try_clone_to_owned().ok());
        let agent = sandbox.agent.handle();
        let watched = Arc::new(WatchedSandbox {
            owner: owner.into(),
            group,
            files,
            agent,
            has_checkpoints: sandbox.capabilities().checkpoints != CheckpointSupport::Unsupported,
            long_lived: OnceLock::new(),
        });
        let mut all = lock(&self.watched);
        // Destroyed sandboxes are cleared out only when the list would otherwise have to grow.
        if all.len() == all.capacity() {
            all.retain(|watched| watched.strong_count() > 0);
        }
        all.push(Arc::downgrade(&watched));
        sandbox.hold_until_destroyed(watched);
    }

    /// Makes the monitor ask `sandbox` for the memory of the watched instance that has this agent.
    pub(crate) fn ask_first(&self, agent: &AgentHandle, sandbox: Weak<dyn Evictable>) {
        if let Some(watched) = self.watched().iter().find(|watched| watched.agent.is_same(agent)) {
            watched.long_lived.get_or_init(|| sandbox);
        }
    }

    fn watched(&self) -> Vec<Arc<WatchedSandbox>> {
        lock(&self.watched).iter().filter_map(Weak::upgrade).collect()
    }

    /// Unloads frozen sandboxes until `wanted_mib` will be free beyond the spare, and returns whether it unloaded any.
    /// If all of them together would not be enough, they are left alone.
    pub(crate) fn make_room_for(&self, wanted_mib: u64) -> bool {
        let Some(budget) = &self.budget else { return false };
        // The last figure may not yet show the memory of a sandbox that was unloaded a moment ago.
        let Ok(MemoryReading { available_mib, .. }) = budget.meter.read() else { return false };
        self.unload_frozen((wanted_mib + budget.spare_mib).saturating_sub(available_mib), false)
    }

    /// Has a sandbox of a greedier owner stored if `owner` is entitled to `wanted_mib` that the host lacks, and returns
    /// whether it did. Otherwise one owner's sandboxes could keep every other's from starting.
    pub(crate) fn claim_for(&self, owner: &str, wanted_mib: u64) -> bool {
        let Some(budget) = &self.budget else { return false };
        let Ok(MemoryReading { available_mib, .. }) = budget.meter.read() else { return false };
        let all = self.watched();
        let holders: Vec<_> = all.iter().map(|watched| watched.measure()).collect();
        if available_mib + victims::returning_mib(&holders) >= wanted_mib + budget.spare_mib {
            return false;
        }
        // Other processes on the host have their part of its memory, so only the rest is shared between owners.
        let held_mib: u64 = holders.iter().map(|holder| holder.held_mib).sum();
        let budget_mib = (held_mib + available_mib).saturating_sub(budget.spare_mib);
        let can_be_stored = |index: usize| all[index].has_checkpoints && all[index].long_lived().is_some();
        let chosen = victims::choose_for_claimant(&holders, can_be_stored, owner, wanted_mib, budget_mib);
        let Some(index) = chosen else { return false };
        let Holder { owner: greedier, held_mib, .. } = holders[index];
        tracing::warn!(
            "{owner} needs memory, so a sandbox of {greedier} that held {held_mib} MiB is being stored"
        );
        all[index].long_lived().inspect(|sandbox| sandbox.evict()).is_some()
    }

    fn unload_frozen(&self, missing_mib: u64, does_less_help: bool) -> bool {
        let all = if missing_mib > 0 { self.watched() } else { Vec::new() };
        if !all.iter().any(|watched| matches!(watched.residence(), Residence::Frozen { .. })) {
            return false;
        }
        let holders: Vec<_> = all.iter().map(|watched| watched.measure()).collect();
        let (chosen, is_enough) = victims::choose_frozen(&holders, missing_mib);
        if !is_enough && !does_less_help {
            return false;
        }
        for sandbox in chosen.iter().filter_map(|&index| all[index].long_lived()) {
            sandbox.unload();
        }
        !chosen.is_empty()
    }

    /// Starts measuring, on a thread of its own that a busy async runtime cannot delay.
    pub(crate) fn start(self: &Arc<Self>, admission: Admission) {
        if self.measure(&admission).is_some() {
            let memory_monitor = Arc::downgrade(self);
            std::thread::spawn(move || {
                while let Some(pause) =
                    memory_monitor.upgrade().and_then(|memory_monitor| memory_monitor.measure(&admission))
                {
                    std::thread::sleep(pause);
                }
            });
        }
    }

    /// Measures the memory and acts on the result. Returns when to measure next, which is before the memory that is
    /// left could be filled.
    fn measure(&self, admission: &Admission) -> Option<Duration> {
        let MemoryBudget { meter, spare_mib, cpus, .. } = self.budget.as_ref()?;
        // With no descriptor to read it by, the last figure stands.
        let available =
            meter.read().map_or(self.available_mib.load(Ordering::Relaxed), |memory| memory.available_mib);
        self.available_mib.store(available, Ordering::Relaxed);
        memory::IS_SHORT.store(available < *spare_mib, Ordering::Relaxed);
        admission.set_free(available.saturating_sub(*spare_mib));
        self.unload_frozen(spare_mib.saturating_sub(available), true);
        if let Some(wanted_mib) = admission.memory_wanted_mib() {
            self.make_room_for(wanted_mib);
        }
        if available < spare_mib / 2 {
            self.evict(available, *spare_mib);
        }
        let left = available.saturating_sub(spare_mib / 2) / (MIB_PER_MILLISECOND * cpus);
        Some(Duration::from_millis(left.clamp(5, 250)))
    }

    /// Takes a sandbox from the owner who holds the most, unless enough is on its way back already.
    fn evict(&self, available_mib: u64, spare_mib: u64) {
        let all = self.watched();
        let holders: Vec<_> = all.iter().map(|watched| watched.measure()).collect();
        let available_at_eviction_mib = self.available_at_eviction_mib.load(Ordering::Relaxed);
        let shortage = Shortage { available_mib, spare_mib, available_at_eviction_mib };
        let Some(index) = victims::choose_running(&holders, shortage) else { return };
        self.available_at_eviction_mib.store(available_mib, Ordering::Relaxed);

        let Holder { owner, held_mib, residence } = holders[index];
        let fate = match all[index].long_lived().filter(|_| residence == Residence::Active) {
            Some(sandbox) => {
                sandbox.evict();
                "is being stored"
            }
            None => {
                all[index].agent.disconnect(EVICTION_MESSAGE);
                METRICS.sandboxes_lost.get_or_create(&labels([("cause", &"host_memory")])).inc();
                "was given up"
            }
        };
        tracing::warn!(
            "the host is short of memory, so a sandbox of {owner} that held {held_mib} MiB {fate}"
        );
    }
}
