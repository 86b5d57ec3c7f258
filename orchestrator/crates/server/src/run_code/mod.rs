//! SandboxFusion's `POST /run_code`, for verl and the `sandbox-fusion` client.
//!
//! Those clients score any refusal but a 504 as a wrong answer. So nobody is turned away for load: a request
//! waits, and gets a 504 shortly before its client would give up.

mod request;
mod response;
pub mod route;
mod time_slices;

pub use self::route::routes;
