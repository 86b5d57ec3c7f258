//! The limits of one run, with their defaults and ranges.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use flashpan_protocol::GuestLimits;
use serde::{Deserialize, Serialize};

use super::InvalidRequest;

pub const DEFAULT_MEMORY_MIB: u32 = 256;
pub const DEFAULT_STACK_MIB: u32 = 64;

const MAX_CPUS: f64 = 32.0;
const MAX_TIMEOUT: f64 = 3600.0;
pub(super) const TIMEOUT_RANGE: RangeInclusive<f64> = 0.001..=MAX_TIMEOUT;
pub const MEMORY_RANGE: RangeInclusive<u32> = 16..=16384;

/// Limits as a caller gives them.
#[derive(Debug, Clone, Default, Serialize, Deserialize, clap::Args, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedLimits {
    /// CPUs, which may be fractional (default 1)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 0.05, maximum = 32)]
    pub cpus: Option<f64>,
    /// CPU seconds of all processes together (default: timeout times cpus)
    #[arg(long, value_name = "SECONDS")]
    #[schema(minimum = 0.001, maximum = 115200)]
    pub cpu_time: Option<f64>,
    /// Resident memory of all processes together (default: the image's, which is 256 for `base`)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 16, maximum = 16384)]
    pub memory_mib: Option<u32>,
    /// Space for everything written, the given files included (default 1024)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 1, maximum = 16384)]
    pub disk_mib: Option<u32>,
    /// Processes and threads at one time (default 128)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 1, maximum = 4096)]
    pub processes: Option<u32>,
    /// Stack size (default 64)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 1, maximum = 4096)]
    pub stack_mib: Option<u32>,
    /// Standard output and error together (default 16777216)
    #[arg(long, value_name = "N")]
    #[schema(minimum = 0, maximum = 67108864)]
    pub output_bytes: Option<usize>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    pub timeout: Duration,
    pub cpu_time: Duration,
    /// How much waiting for a CPU does not count towards the timeout.
    pub excused: Duration,
    pub cpus: f64,
    /// The caller named `cpus`, so a wall that cannot hold to it must refuse.
    pub cpus_requested: bool,
    /// `None` leaves it to the image.
    pub memory_mib: Option<u32>,
    /// The most that an image's default may give.
    pub memory_ceiling: Option<u32>,
    pub disk_mib: u32,
    pub processes: u32,
    pub stack_mib: u32,
    pub output_bytes: usize,
}

impl Limits {
    pub fn new(timeout: Option<f64>, asked: &RequestedLimits) -> Result<Limits, InvalidRequest> {
        let timeout = within("timeout", timeout, TIMEOUT_RANGE)?.unwrap_or(30.0);
        let cpus = within("limits.cpus", asked.cpus, 0.05..=MAX_CPUS)?.unwrap_or(1.0);
        let cpu_time = within("limits.cpu_time", asked.cpu_time, 0.001..=MAX_TIMEOUT * MAX_CPUS)?;
        Ok(Limits {
            timeout: Duration::from_secs_f64(timeout),
            cpu_time: Duration::from_secs_f64(cpu_time.unwrap_or(timeout * cpus)),
            excused: Duration::ZERO,
            cpus,
            cpus_requested: asked.cpus.is_some(),
            memory_mib: within("limits.memory_mib", asked.memory_mib, MEMORY_RANGE)?,
            memory_ceiling: None,
            disk_mib: within("limits.disk_mib", asked.disk_mib, 1..=16384)?.unwrap_or(1024),
            processes: within("limits.processes", asked.processes, 1..=4096)?.unwrap_or(128),
            stack_mib: within("limits.stack_mib", asked.stack_mib, 1..=4096)?.unwrap_or(DEFAULT_STACK_MIB),
            output_bytes: within("limits.output_bytes", asked.output_bytes, 0..=64 << 20)?
                .unwrap_or(16 << 20),
        })
    }

    /// Lowers the default memory limit, which is the image's, to the ceiling if it exceeds that.
    pub fn hold_default(&mut self, image_mib: u32) {
        self.memory_mib = self.memory_mib.or(self.memory_ceiling.filter(|most| *most < image_mib));
    }

    /// So that a verdict does not depend on what else the host is doing.
    pub fn excuse_waiting(&mut self) {
        self.excused = (self.timeout * 8).min(Duration::from_secs(300));
    }

    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    /// `default_memory_mib` applies where the caller named no memory.
    pub fn for_guest(&self, default_memory_mib: Option<u32>) -> GuestLimits {
        GuestLimits {
            cpus: self.cpus,
            memory_bytes: self.memory_mib.or(default_memory_mib).map(|mib| u64::from(mib) << 20),
            disk_bytes: self.disk_bytes(),
            processes: self.processes,
            stack_bytes: u64::from(self.stack_mib) << 20,
        }
    }
}

impl Default for Limits {
    fn default() -> Limits {
        Limits::new(None, &RequestedLimits::default()).expect("nothing was asked, so nothing is out of range")
    }
}

pub fn within<T>(name: &str, value: Option<T>, range: RangeInclusive<T>) -> Result<Option<T>, InvalidRequest>
where
    T: PartialOrd + Debug + Display,
{
    match value {
        Some(value) if !range.contains(&value) => Err(InvalidRequest::new(
            "invalid_limit",
            format!("`{name}` is {value:?}; give a value from {} to {}", range.start(), range.end()),
        )),
        value => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_defaults_to_timeout_times_cpus() {
        let limits = Limits::new(Some(4.0), &RequestedLimits { cpus: Some(0.5), ..Default::default() });
        assert_eq!(limits.unwrap().cpu_time, Duration::from_secs(2));
    }

    #[test]
    fn a_timeout_that_is_no_positive_number_is_refused() {
        for timeout in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e300] {
            let error = Limits::new(Some(timeout), &RequestedLimits::default()).unwrap_err();
            assert!(error.message.ends_with("give a value from 0.001 to 3600"), "{error}");
        }
    }
}
