//! Flashpan's orchestrator. Each module imports only from those listed after it.

#![forbid(unsafe_code)]

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;

pub mod cli;

pub mod api;

pub mod cluster;

pub mod builder;

pub mod eval;

pub mod sandbox;

pub mod backend;

pub mod egress;

pub mod audit;

pub mod image;

pub mod store;

pub mod metrics;

pub mod host;

pub mod policy;

pub mod language;
