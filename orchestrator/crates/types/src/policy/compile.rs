//! The compiler's limits, as a caller asks for them, and their defaults.

use serde::{Deserialize, Serialize};

use super::error::InvalidRequest;
use super::limits::{MEMORY_RANGE_MIB, TIMEOUT_RANGE, check_range};

/// By default a compiler gets the image's memory, but at least this much.
pub(super) const MIN_DEFAULT_MEMORY_MIB: u32 = 1024;
/// A compiler gets this long by default.
pub(super) const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;
/// A compiler may have this many processes and threads, unless a ceiling is lower.
pub(super) const PROCESSES: u32 = 256;

/// These are the limits for the compiler, which count apart from the program's.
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
    /// Says whether the caller named neither limit.
    pub fn is_empty(&self) -> bool {
        self.timeout.is_none() && self.memory_mib.is_none()
    }

    /// Refuses a value that no server accepts.
    pub(super) fn check_ranges(&self) -> Result<(), InvalidRequest> {
        check_range("compile.timeout", self.timeout, TIMEOUT_RANGE)?;
        check_range("compile.memory_mib", self.memory_mib, MEMORY_RANGE_MIB)?;
        Ok(())
    }
}
