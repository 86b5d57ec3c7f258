//! Long-lived sandboxes, which keep their files and processes between calls and can be paused, saved and forked.
//!
//! One task, the state driver, owns each sandbox. It alone changes the sandbox's state, and it alone writes what is
//! stored about the sandbox. Callers hold a [`LongLivedSandbox`], through which they send the driver requests and read
//! what it publishes. Commands and files do not pass through the driver: they go straight to the agent over the
//! published connection.
//!
//! A pause reads top to bottom in these files:
//!
//! | File | Its part |
//! |---|---|
//! | `handle` | Sends the request to the driver |
//! | `state` | Decides what to do. It starts with the state diagram |
//! | `driver` | Takes requests and timers one at a time, and performs what `state` decided |
//! | `resources` | Checkpoints the instance, and keeps or drops it |
//! | `storage` | Makes the checkpoint durable in the home |

mod audit;
mod checkpoint;
mod clock;
mod commands;
mod connection;
mod context;
mod driver;
#[cfg(test)]
mod golden_tests;
mod handle;
mod idempotency;
mod instance;
pub mod interpreter;
mod interpreter_context;
mod launcher;
mod plan;
mod proxy_link;
mod record;
mod registry;
mod resources;
mod restart;
mod sandboxes;
mod settings;
mod snapshot_index;
mod snapshots;
mod state;
mod storage;
mod store;
mod template;
#[cfg(test)]
mod tests;
mod usage;

pub use self::clock::now_millis;
pub use self::connection::{SandboxConnection, next_message};
pub use self::handle::LongLivedSandbox;
pub use self::plan::{EgressRules, RequestedSandbox};
pub use self::record::{Granted, Lifecycle, SandboxRecord};
pub use self::restart::StopMode;
pub use self::sandboxes::LongLivedSandboxes;
pub use self::settings::LongLivedSettings;
pub use self::snapshot_index::Snapshot;
pub use self::state::ReportedState;
pub use self::usage::UsageSample;
