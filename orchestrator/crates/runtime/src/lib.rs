//! Sandboxes as callers get them: admitted, taken from a pool, used and destroyed.
//!
//! | Part | Its job |
//! |---|---|
//! | [`Principals`] | Says who a caller is, and which rules and limits bind that caller |
//! | [`Scheduler`] | Decides who runs next, and hands out clean sandboxes from the pools |
//! | [`Runner`] | Runs one program in a fresh sandbox, or many programs in [`Cells`] |
//! | [`long_lived`] | Keeps sandboxes that outlive a request, and pauses, resumes and forks them |
//!
//! `run.rs` has the steps of a run in order, and is the place to start reading.

#![forbid(unsafe_code)]

mod admission;
mod build_step;
mod cell_run;
mod cell_sandbox;
mod cells;
mod compiler;
mod enforced;
mod error;
#[cfg(any(test, feature = "fake"))]
mod fake;
#[cfg(test)]
mod golden_tests;
#[cfg(test)]
mod hostile_agent_tests;
mod link;
pub mod long_lived;
mod memory_monitor;
mod outcome;
mod pool;
mod pool_table;
mod pools;
mod principal;
mod principals;
mod proxy;
mod quota;
mod receipt;
mod rewind_choice;
mod rewinding_cell;
mod run;
#[cfg(test)]
mod run_tests;
mod scheduler;
mod scrub;
mod shared_task;
mod shares;
mod tiers;
mod toolchains;
mod trace;
mod workspace;

pub use flashpan_backend::TenantId;

pub use self::admission::Load;
pub use self::build_step::{BuildSandboxes, BuildStep, LayerTooLarge};
pub use self::cell_run::CellRun;
pub use self::cells::{CellPurpose, Cells};
pub use self::error::RuntimeError;
pub use self::link::{LinkedRuns, PeerRequest};
pub use self::memory_monitor::MemoryMonitor;
pub use self::outcome::{Compilation, Outcome};
pub use self::pools::Capacity;
pub use self::principal::Principal;
pub use self::principals::Principals;
pub use self::proxy::Proxy;
pub use self::quota::{Permit, Quota};
pub use self::receipt::Receipt;
pub use self::rewinding_cell::UpcomingCases;
pub use self::run::{AdmittedRun, Queueing, Runner};
pub use self::scheduler::{HostResources, Scheduler};
pub use self::scrub::Scrubber;
pub use self::tiers::{TierChoice, Tiers};
pub use self::toolchains::{Readiness, Toolchain, Toolchains};
pub use self::trace::Trace;
