//! The audit log: one chain of signed records, in rotating files. docs/audit.md has the format.

#![forbid(unsafe_code)]

mod chain;
#[cfg(test)]
mod golden_tests;
mod id;
mod log;
mod record;
mod segments;
mod settings;
mod traces;
pub mod verify;

pub use self::id::{is_id, mark_ids, mark_of, new_id, time_of};
pub use self::log::{Log, PUBLIC_KEY, Refusal};
pub use self::record::{PublicKey, digest};
pub use self::settings::Settings;
