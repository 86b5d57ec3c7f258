//! The types that every other crate shares: policy, limits, languages and errors. This crate does no I/O.

#![forbid(unsafe_code)]

pub mod language;
pub mod policy;
