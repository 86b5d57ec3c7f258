//! The virtual hardware for a set of limits. It comes in size classes, so that few base snapshots serve all limits.

use flashpan_types::policy::Limits;

/// What the guest kernel and the agent keep for themselves, besides a share for tracking the pages.
const OVERHEAD_MIB: u32 = 64;

/// A `MachineConfig` is a microVM's virtual hardware.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct MachineConfig {
    pub vcpus: u32,
    pub memory_mib: u32,
    /// The size class of the scratch disk. The guest cuts the disk down to each run's limit.
    pub disk_mib: u32,
    pub has_network: bool,
}

impl MachineConfig {
    /// Returns the smallest machine that has room for `limits` and at least `default_memory_mib`, with no network.
    pub fn new(limits: &Limits, default_memory_mib: u32) -> MachineConfig {
        let vcpus = (1..32).find(|&count| f64::from(count) >= limits.cpus).unwrap_or(32);
        let needed = limits.memory_mib.map_or(0, |asked| asked + asked / 32 + OVERHEAD_MIB + vcpus);
        // Four classes for each doubling.
        let step = (needed.next_power_of_two() / 8).max(128);
        MachineConfig {
            vcpus,
            memory_mib: needed.next_multiple_of(step).max(default_memory_mib),
            disk_mib: [1024, 4096].into_iter().find(|&class| class >= limits.disk_mib).unwrap_or(16384),
            has_network: false,
        }
    }

    /// Returns the memory that is left for programs.
    pub fn usable_memory_mib(self) -> u32 {
        self.memory_mib - OVERHEAD_MIB
    }

    /// Returns all of the guest's memory.
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_for(memory_mib: Option<u32>) -> u32 {
        MachineConfig::new(&Limits { memory_mib, ..Limits::default() }, 256).memory_mib
    }

    #[test]
    fn the_default_is_one_vcpu_and_256_mib() {
        assert_eq!(
            MachineConfig::new(&Limits::default(), 256),
            MachineConfig { vcpus: 1, memory_mib: 256, disk_mib: 1024, has_network: false }
        );
    }

    #[test]
    fn a_small_limit_fits_the_default_machine() {
        assert_eq!(memory_for(Some(128)), 256);
    }

    #[test]
    fn every_named_limit_gets_a_larger_machine_from_few_classes() {
        assert!((16..=16384).all(|asked| memory_for(Some(asked)) >= asked + OVERHEAD_MIB));
        let classes: std::collections::BTreeSet<_> = (16..=16384).map(Some).map(memory_for).collect();
        assert!(classes.len() <= 24, "{classes:?}");
    }
}
