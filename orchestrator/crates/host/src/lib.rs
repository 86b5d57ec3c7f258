//! The machine that Flashpan runs on: its processes, cgroups, memory, files and tools, and the errors that they cause.

#![forbid(unsafe_code)]

pub mod agent_executable;
pub mod cgroups;
pub mod durable;
mod environment;
mod error;
mod error_chain;
pub mod file_lock;
pub mod gateway;
pub mod helper;
pub mod http;
pub mod label;
pub mod memory;
pub mod metrics;
pub mod output_dir;
pub mod process;
pub mod progress;
mod random;
pub mod shortage;
pub mod store;
pub mod tenant;
mod tenant_ids;
mod text;
mod threads;
mod time;
pub mod tools;
pub mod uid;

pub use self::environment::{cpus, env_var, is_root};
pub use self::error::{HostError, setup_host_cure, with_cure};
pub use self::random::random;
pub use self::text::{last_lines, read_text};
pub use self::threads::{block_in_place_if_large, lock, run_blocking, spawn_detached};
pub use self::time::{milliseconds, scaled_timeout, since_epoch};
