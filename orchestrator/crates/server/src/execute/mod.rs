//! `POST /execute`: one program in a fresh sandbox.
//!
//! To follow a run, read `route.rs`, then `request.rs`, then the runtime crate's `run.rs`.

pub mod file;
pub mod request;
pub mod response;
pub mod route;
mod stream;

pub use self::route::routes;
