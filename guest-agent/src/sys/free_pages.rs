//! A microVM's kernel reports blocks of free pages to the host, which takes their memory back.
//!
//! The kernel boots reporting only its largest blocks, since a page that was given back costs a trap to the host when
//! it is next used. That suits a run. A long-lived sandbox mostly sleeps, so it gives back all that it can.

use std::fs;

const REPORTING_ORDER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";
const PER_CPU_FRACTION: &str = "/proc/sys/vm/percpu_pagelist_high_fraction";

/// Each block that is given back can become a mapping of its own in Firecracker, and by default Linux allows a process
/// 65,530 of those.
const MAX_BLOCKS: u64 = 64_000;

/// Has the kernel report the smallest blocks that it safely can. An operator's kernel may be unable to report any.
pub fn report_small_blocks() {
    let system = rustix::system::sysinfo();
    let pages = system.totalram * u64::from(system.mem_unit) / rustix::param::page_size() as u64;
    let order = smallest_order(pages);
    if fs::write(REPORTING_ORDER, order.to_string()).is_ok() {
        // Freed pages wait unreported in a list for each CPU. This makes those lists as short as the kernel allows.
        let _ = fs::write(PER_CPU_FRACTION, i32::MAX.to_string());
    }
}

/// Returns the base-2 logarithm of the fewest pages that a block can have in a memory of this many `pages`.
fn smallest_order(pages: u64) -> u32 {
    pages.div_ceil(MAX_BLOCKS).next_power_of_two().ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_grow_with_the_memory_so_that_they_stay_few() {
        assert_eq!([59_000, 64_000, 64_001, 256_000, 4 << 20].map(smallest_order), [0, 0, 1, 2, 7]);
    }
}
