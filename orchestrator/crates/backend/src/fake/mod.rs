//! A backend for tests, whose sandboxes are tasks in this process.
//!
//! Its agent speaks the real protocol over an in-memory stream, and it uses no threads and no real sleeps, so tests can
//! run under tokio's paused time. A test scripts it through a [`FakeBackend`], which it passes to
//! [`BackendFactory::fake`](crate::BackendFactory::fake).

mod agent;
mod backend;
mod guest;

pub use self::backend::{Behavior, FakeBackend, Operation};
pub(crate) use self::backend::{FakeIsolation, image_source};
pub use self::guest::{FakeExit, FakeGuest, FakeRun};
