//! Keeps the host from running out of memory.
//!
//! Admission sets aside each run's limit. A container's files and a long-lived sandbox's growth are not set aside, or
//! few would fit. So memory is also measured, and when it is nearly gone the key that holds the most loses its
//! largest sandbox. That is better than the kernel's choice, which may be the server and would read as some program's
//! `memory_limit`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use flashpan_backend::Sandbox;
use flashpan_backend::agent::AgentHandle;
use flashpan_confine::cgroup::ControlGroup;
use flashpan_host::memory::{self, MemoryMeter, MemoryReading};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{cpus, lock};

use crate::admission::Admission;

/// No smaller sandbox is evicted. That would not help, and the shortage is then another process's doing.
const MIN_EVICTED_MIB: u64 = 32;
/// About how much memory one core can fill in a millisecond.
const MIB_PER_MILLISECOND: u64 = 3;

const EVICTION_MESSAGE: &str = "the host ran short of memory, and this sandbox held the most, counting its files on tier \
                       container; use less, or retry when the host is less busy";

/// A `MemoryMonitor` measures the host's memory, tells admission how much is free, and evicts a sandbox when too little
/// is. The default one measures and reserves nothing.
#[derive(Debug, Default)]
pub struct MemoryMonitor {
    budget: Option<MemoryBudget>,
    watched: Mutex<Vec<Weak<WatchedSandbox>>>,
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
    group: ControlGroup,
    agent: AgentHandle,
}

impl WatchedSandbox {
    fn used_mib(&self) -> Option<u64> {
        let counters = self.group.open_counters().ok()?;
        Some((counters.anonymous_bytes().ok()? + counters.shared_bytes().ok()?) >> 20)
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
        Ok(MemoryMonitor { budget, watched: Mutex::default(), available_mib: available_mib.into() })
    }

    /// Returns how many MiB admission reserves for a memory limit. One run never reserves more than half of the budget,
    /// so it cannot keep all others out.
    pub(crate) fn reservation_for(&self, limit_mib: u32) -> u64 {
        let Some(budget) = &self.budget else { return 0 };
        u64::from(limit_mib.div_ceil(budget.overcommit)).min((budget.total_mib - budget.spare_mib) / 2)
    }

    /// Makes `sandbox` a candidate for eviction, and counts its memory as `owner`'s. Without a cgroup there is no
    /// telling what it holds, so it is not watched.
    pub(crate) fn watch(&self, sandbox: &mut Sandbox, owner: &str) {
        let Some(group) = sandbox.cgroup().filter(|_| self.budget.is_some()).cloned() else { return };
        let watched = Arc::new(WatchedSandbox { owner: owner.into(), group, agent: sandbox.agent.handle() });
        let mut all = lock(&self.watched);
        // Destroyed sandboxes are cleared out only when the list would otherwise have to grow.
        if all.len() == all.capacity() {
            all.retain(|watched| watched.strong_count() > 0);
        }
        all.push(Arc::downgrade(&watched));
        sandbox.hold_until_destroyed(watched);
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
        if available < spare_mib / 2 {
            self.evict();
        }
        let left = available.saturating_sub(spare_mib / 2) / (MIB_PER_MILLISECOND * cpus);
        Some(Duration::from_millis(left.clamp(5, 250)))
    }

    /// Gives up the largest sandbox of the owner who holds the most. It stays the largest until it has gone, so no
    /// second sandbox is taken for the same shortage.
    fn evict(&self) {
        let all: Vec<_> = lock(&self.watched).iter().filter_map(Weak::upgrade).collect();
        let sizes: Vec<_> = all.iter().filter_map(|watched| Some((watched.used_mib()?, watched))).collect();
        let mut totals = HashMap::<&str, u64>::new();
        for (used_mib, watched) in &sizes {
            *totals.entry(&watched.owner).or_default() += used_mib;
        }
        let worthwhile = sizes.iter().filter(|(used_mib, _)| *used_mib >= MIN_EVICTED_MIB);
        let largest = worthwhile.max_by_key(|(used_mib, watched)| (totals[&*watched.owner], *used_mib));
        if let Some((used_mib, watched)) = largest.filter(|(_, watched)| watched.agent.is_connected()) {
            watched.agent.disconnect(EVICTION_MESSAGE);
            METRICS.sandboxes_lost.get_or_create(&labels([("cause", &"host_memory")])).inc();
            tracing::warn!("the host is short of memory, so a sandbox that held {used_mib} MiB was given up");
        }
    }
}
