//! The audit log: one chain of signed records, in rotating files. docs/audit.md has the format.

#![forbid(unsafe_code)]

mod archive;
mod chain;
mod fair_trim;
#[cfg(test)]
mod golden_tests;
mod id;
mod journal;
mod log;
#[cfg(test)]
mod log_tests;
mod record;
mod segments;
mod settings;
mod traces;
pub mod verify;
mod writer;

pub use self::id::{is_id, new_id, node_id_of, set_node_id, time_of};
pub use self::log::{AuditLog, InProgress, PUBLIC_KEY_FILE, RefusalRecord};
pub use self::record::{PublicKey, sha256_hex};
pub use self::settings::AuditSettings;
