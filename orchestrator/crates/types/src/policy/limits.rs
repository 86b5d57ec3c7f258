//! The limits of one run, with their defaults and ranges.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::time::Duration;

use flashpan_protocol::GuestLimits;
use serde::{Deserialize, Serialize};

use super::error::InvalidRequest;

/// A program gets this much memory if neither its request nor its image says otherwise.
pub const DEFAULT_MEMORY_MIB: u32 = 256;
/// A program gets a stack of this size by default.
pub const DEFAULT_STACK_MIB: u32 = 64;

const MAX_CPUS: f64 = 32.0;
const MAX_TIMEOUT_SECONDS: f64 = 3600.0;
/// These are the timeouts, in seconds, that any server accepts.
pub(super) const TIMEOUT_RANGE: RangeInclusive<f64> = 0.001..=MAX_TIMEOUT_SECONDS;
/// These are the memory limits, in MiB, that any server accepts.
pub const MEMORY_RANGE_MIB: RangeInclusive<u32> = 16..=16384;

/// These are the limits that a caller asks for. Each may be left out.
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

/// `Limits` holds the resource limits of one program or compiler, each within its range.
#[derive(Debug, Clone, PartialEq)]
pub struct Limits {
    /// This is the limit on wall-clock time.
    pub timeout: Duration,
    pub cpu_time: Duration,
    /// Up to this much time spent waiting for a CPU does not count towards the timeout.
    pub cpu_wait_allowance: Duration,
    pub cpus: f64,
    /// The caller named `cpus`, so a backend that cannot enforce it must refuse the run.
    pub cpus_requested: bool,
    /// If this is `None`, the image's default applies.
    pub memory_mib: Option<u32>,
    /// If `memory_mib` is left to the image, the image's default is lowered to this many MiB.
    pub memory_ceiling_mib: Option<u32>,
    pub disk_mib: u32,
    pub processes: u32,
    pub stack_mib: u32,
    pub output_bytes: usize,
}

impl Limits {
    /// Checks each value against its range, and fills in the built-in defaults. The operator's ceilings are not
    /// applied.
    pub fn new(timeout: Option<f64>, requested: &RequestedLimits) -> Result<Limits, InvalidRequest> {
        let timeout = check_range("timeout", timeout, TIMEOUT_RANGE)?.unwrap_or(30.0);
        let cpus = check_range("limits.cpus", requested.cpus, 0.05..=MAX_CPUS)?.unwrap_or(1.0);
        let cpu_time =
            check_range("limits.cpu_time", requested.cpu_time, 0.001..=MAX_TIMEOUT_SECONDS * MAX_CPUS)?;
        Ok(Limits {
            timeout: Duration::from_secs_f64(timeout),
            cpu_time: Duration::from_secs_f64(cpu_time.unwrap_or(timeout * cpus)),
            cpu_wait_allowance: Duration::ZERO,
            cpus,
            cpus_requested: requested.cpus.is_some(),
            memory_mib: check_range("limits.memory_mib", requested.memory_mib, MEMORY_RANGE_MIB)?,
            memory_ceiling_mib: None,
            disk_mib: check_range("limits.disk_mib", requested.disk_mib, 1..=16384)?.unwrap_or(1024),
            processes: check_range("limits.processes", requested.processes, 1..=4096)?.unwrap_or(128),
            stack_mib: check_range("limits.stack_mib", requested.stack_mib, 1..=4096)?
                .unwrap_or(DEFAULT_STACK_MIB),
            output_bytes: check_range("limits.output_bytes", requested.output_bytes, 0..=64 << 20)?
                .unwrap_or(16 << 20),
        })
    }

    /// Lowers the default memory limit, which is the image's, to the ceiling if it exceeds that.
    pub fn cap_default_memory(&mut self, image_mib: u32) {
        self.memory_mib = self.memory_mib.or(self.memory_ceiling_mib.filter(|ceiling| *ceiling < image_mib));
    }

    /// Stops time spent waiting for a CPU from counting towards the timeout, up to a bound, so that a verdict does not
    /// depend on what else the host is doing.
    pub fn allow_cpu_wait(&mut self) {
        self.cpu_wait_allowance = (self.timeout * 8).min(Duration::from_secs(300));
    }

    /// Returns the disk limit in bytes.
    pub fn disk_bytes(&self) -> u64 {
        u64::from(self.disk_mib) << 20
    }

    /// Returns the limits in the form that the agent takes. `default_memory_mib` applies if there is no memory limit
    /// yet.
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

/// Returns `value` unchanged if it is absent or in `range`, and otherwise an error that names the field and the range.
pub fn check_range<T>(
    name: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, InvalidRequest>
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
