//! What may be asked of a sandbox, and how a request becomes a validated [`RunSpec`].
//!
//! A type whose name starts with `Requested` holds what a caller wrote, and every field may be absent. The other types
//! hold only valid values. A run is validated in these steps:
//!
//! | File | Step |
//! |---|---|
//! | `constraints.rs` | [`Constraints::apply`] takes the request's [`RunOptions`], and calls the next two |
//! | `limit_ceilings.rs` | The [`Limits`] are filled in from the operator's defaults, and held to the ceilings |
//! | `policy_ceiling.rs` | The same is done for the [`Policy`], which `resolved.rs` parses |
//! | `run_spec.rs` | The code, arguments and files are checked, and joined with those two into a [`RunSpec`] |
//! | `validate.rs` | If the policy asks for it, the input is searched for hidden text and programs |

pub mod address;
#[cfg(test)]
mod ceiling_tests;
mod compile;
mod constraints;
mod control;
mod denial;
mod egress_rule;
mod error;
pub mod flags;
mod key_constraints;
mod limit_ceilings;
mod limits;
mod policy_ceiling;
mod request;
mod resolved;
mod run_options;
mod run_spec;
pub mod secret;
mod share;
mod tier;
mod token_bucket;
pub mod validate;

pub use self::compile::RequestedCompile;
pub use self::constraints::Constraints;
pub use self::control::Control;
pub use self::denial::Denial;
pub use self::egress_rule::{EgressRule, HostPattern, normalize_host_name};
pub use self::error::{InvalidRequest, quote};
pub use self::flags::FileFlag;
pub use self::limits::{
    DEFAULT_MEMORY_MIB, DEFAULT_STACK_MIB, Limits, MEMORY_RANGE_MIB, RequestedLimits, check_range,
};
pub use self::request::{
    Level, RequestedCommands, RequestedFilesystem, RequestedNetwork, RequestedPolicy, RequestedSecret,
    Syscalls, null_as_default,
};
pub use self::resolved::{NetworkPolicy, Policy};
pub use self::run_options::RunOptions;
pub use self::run_spec::{MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, ProgramCommand, RunSpec, check_command};
pub use self::secret::Secret;
pub use self::share::Share;
pub use self::tier::Tier;
pub use self::token_bucket::TokenBucket;
