//! The compiler's own limits.

use serde::{Deserialize, Serialize};

use super::constraints::cap;
use super::limits::{MEMORY_RANGE, TIMEOUT_RANGE, within};
use super::{DEFAULT_STACK_MIB, InvalidRequest, Limits, RequestedLimits, RunOptions};

pub const MEMORY_MIB: u32 = 1024;
const TIMEOUT: f64 = 60.0;
const PROCESSES: u32 = 256;

/// Limits for the compiler, which count apart from the program's.
#[derive(Debug, Clone, Default, Serialize, Deserialize, clap::Args, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestedCompile {
    /// Seconds for the compiler (default 60)
    #[arg(id = "compile-timeout", long = "compile-timeout", value_name = "SECONDS")]
    #[schema(minimum = 0.001, maximum = 3600)]
    pub timeout: Option<f64>,
    /// Memory for the compiler (default: the image's, and at least 1024)
    #[arg(id = "compile-memory-mib", long = "compile-memory-mib", value_name = "N")]
    #[schema(minimum = 16, maximum = 16384)]
    pub memory_mib: Option<u32>,
}

impl RequestedCompile {
    pub fn is_empty(&self) -> bool {
        self.timeout.is_none() && self.memory_mib.is_none()
    }

    pub(super) fn check(&self) -> Result<(), InvalidRequest> {
        within("compile.timeout", self.timeout, TIMEOUT_RANGE)?;
        within("compile.memory_mib", self.memory_mib, MEMORY_RANGE).map(drop)
    }

    /// A compiler works on a stranger's text, so the program's ceilings hold it unless it has its own.
    pub(super) fn limits(
        &self,
        program: &Limits,
        defaults: &RunOptions,
        ceilings: &RunOptions,
    ) -> Result<Limits, InvalidRequest> {
        self.check()?;
        let (default, most) = (&defaults.compile, &ceilings.limits);
        let (longest, largest) =
            (ceilings.compile.timeout.or(ceilings.timeout), ceilings.compile.memory_mib.or(most.memory_mib));
        let timeout = cap("compile.timeout", self.timeout.or(default.timeout), TIMEOUT, longest)?;
        let asked = RequestedLimits {
            cpus: Some(program.cpus.max(most.cpus.unwrap_or(1.0).min(1.0))),
            memory_mib: cap(
                "compile.memory_mib",
                self.memory_mib.or(default.memory_mib),
                MEMORY_MIB,
                largest,
            )?,
            disk_mib: Some(program.disk_mib),
            processes: Some(PROCESSES.min(most.processes.unwrap_or(PROCESSES))),
            stack_mib: most.stack_mib.filter(|mib| *mib < DEFAULT_STACK_MIB),
            cpu_time: most.cpu_time.filter(|_| ceilings.compile.timeout.is_none()),
            output_bytes: None,
        };
        Ok(Limits { memory_ceiling: largest, ..Limits::new(timeout.or(Some(TIMEOUT)), &asked)? })
    }
}
