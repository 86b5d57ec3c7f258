//! The types that every other crate shares: policy, limits, languages and errors. This crate does no I/O.

#![forbid(unsafe_code)]

#[cfg(test)]
mod golden_tests;
pub mod language;
mod owner;
pub mod policy;
mod rules;
mod status;

pub use self::owner::OwnerId;
pub use self::rules::RunRules;
pub use self::status::Status;
