//! Builds images from Dockerfiles and from E2B's templates.
//!
//! Each `RUN` has a sandbox of its own, and each step's layer is cached. `dockerfile_build` and [`templates`] interpret
//! the two kinds of input, and both make their layers with `step_executor`.

#![forbid(unsafe_code)]

mod copy_sources;
mod dockerfile;
mod dockerfile_build;
#[cfg(feature = "fuzz")]
mod fuzz;
mod lexer;
mod stage;
mod stage_graph;
mod step_executor;
pub mod templates;

pub use self::dockerfile::Dockerfile;
pub use self::dockerfile_build::{DockerfileBuild, package_indexes};
#[cfg(feature = "fuzz")]
pub use self::fuzz::fuzz;
