//! The parts of a request that have defaults and ceilings.

use serde::{Deserialize, Serialize};

use super::compile::RequestedCompile;
use super::limits::RequestedLimits;
use super::request::RequestedPolicy;

/// `RunOptions` holds the limits and the policy of a request. The operator's defaults and ceilings have the same form.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunOptions {
    /// This is the limit on wall-clock time, in seconds.
    pub timeout: Option<f64>,
    pub limits: RequestedLimits,
    pub compile: RequestedCompile,
    pub policy: RequestedPolicy,
}
