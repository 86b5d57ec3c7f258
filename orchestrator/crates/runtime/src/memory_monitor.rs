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
use flashpan_backend::agent::Opener;
use flashpan_confine::cgroup::Group;
use flashpan_host::memory::{self, Memory, Meter};
use flashpan_host::metrics::{METRICS, labels};
use flashpan_host::{cpus, lock};

use super::admission::Admission;

/// Giving up a smaller one would not help, and the shortage is then another process's doing.
const LEAST_WORTH_MIB: u64 = 32;
/// About what one core can fill.
const MIB_PER_MILLISECOND: u64 = 3;

const EVICTED: &str = "the host ran short of memory, and this sandbox held the most, counting its files on tier \
                       container; use less, or retry when the host is less busy";

/// The default counts nothing.
#[derive(Debug, Default)]
pub struct MemoryMonitor {
    rules: Option<Rules>,
    watched: Mutex<Vec<Weak<Watched>>>,
    pub available_mib: AtomicU64,
}

#[derive(Debug)]
struct Rules {
    meter: Meter,
    total_mib: u64,
    spare_mib: u64,
    overcommit: u32,
    cpus: u64,
}

/// It lives until its sandbox has gone.
#[derive(Debug)]
struct Watched {
    owner: String,
    group: Group,
    agent: Opener,
}

impl Watched {
    fn mib(&self) -> Option<u64> {
        let gauges = self.group.gauges().ok()?;
        Some((gauges.anonymous_bytes().ok()? + gauges.shared_bytes().ok()?) >> 20)
    }
}

impl MemoryMonitor {
    pub fn new(spare_mib: Option<u32>, overcommit: u32) -> anyhow::Result<MemoryMonitor> {
        let meter = Meter::of_this_process();
        let Memory { total_mib, available_mib } = meter.read()?;
        let spare_mib = spare_mib.map_or((total_mib / 20).max(256).min(total_mib / 4), u64::from);
        anyhow::ensure!(
            spare_mib < total_mib,
            "`server.spare_memory_mib` must be below the {total_mib} MiB that there is"
        );
        let rules = Some(Rules { meter, total_mib, spare_mib, overcommit, cpus: cpus() as u64 });
        Ok(MemoryMonitor { rules, watched: Mutex::default(), available_mib: available_mib.into() })
    }

    /// What is set aside for a limit. One run never takes more than half, so it cannot keep all others out.
    pub(super) fn weigh(&self, limit_mib: u32) -> u64 {
        let weigh = |rules: &Rules| {
            u64::from(limit_mib.div_ceil(rules.overcommit)).min((rules.total_mib - rules.spare_mib) / 2)
        };
        self.rules.as_ref().map_or(0, weigh)
    }

    /// Without a cgroup there is no telling what it holds.
    pub(super) fn watch(&self, sandbox: &mut Sandbox, owner: &str) {
        let Some(group) = sandbox.account().filter(|_| self.rules.is_some()).cloned() else { return };
        let (watched, mut all) = (
            Arc::new(Watched { owner: owner.into(), group, agent: sandbox.agent.opener() }),
            lock(&self.watched),
        );
        if all.len() == all.capacity() {
            all.retain(|watched| watched.strong_count() > 0);
        }
        all.push(Arc::downgrade(&watched));
        sandbox.hold_until_destroyed(watched);
    }

    /// On a thread of its own, which a busy runtime cannot delay.
    pub(super) fn start(self: &Arc<Self>, admission: Admission) {
        if self.look(&admission).is_some() {
            let memory_monitor = Arc::downgrade(self);
            std::thread::spawn(move || {
                while let Some(pause) =
                    memory_monitor.upgrade().and_then(|memory_monitor| memory_monitor.look(&admission))
                {
                    std::thread::sleep(pause);
                }
            });
        }
    }

    /// Returns how long the memory that is left would last.
    fn look(&self, admission: &Admission) -> Option<Duration> {
        let Rules { meter, spare_mib, cpus, .. } = self.rules.as_ref()?;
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

    /// Until the largest has gone it stays the largest, so no second is taken for the same shortage.
    fn evict(&self) {
        let all: Vec<_> = lock(&self.watched).iter().filter_map(Weak::upgrade).collect();
        let sizes: Vec<_> = all.iter().filter_map(|watched| Some((watched.mib()?, watched))).collect();
        let mut totals = HashMap::<&str, u64>::new();
        sizes.iter().for_each(|(mib, watched)| *totals.entry(&watched.owner).or_default() += mib);
        let worthwhile = sizes.iter().filter(|(mib, _)| *mib >= LEAST_WORTH_MIB);
        let largest = worthwhile.max_by_key(|(mib, watched)| (totals[&*watched.owner], *mib));
        if let Some((mib, watched)) = largest.filter(|(_, watched)| watched.agent.is_connected()) {
            watched.agent.sever(EVICTED);
            METRICS.losses.get_or_create(&labels([("cause", &"host_memory")])).inc();
            tracing::warn!("the host is short of memory, so a sandbox that held {mib} MiB was given up");
        }
    }
}
