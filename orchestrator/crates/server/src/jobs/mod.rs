//! `/jobs`: batch evaluation that outlives the request, and the server.

mod handle;
pub mod routes;
mod stream;

pub use self::handle::JobsApi;
pub use self::routes::{JobLine, routes};
