//! The JSON types of `POST /execute` and `GET /health`, for clients such as the command line.

pub use crate::execute::file::{Encoding, File};
pub use crate::execute::request::ExecuteRequest;
pub use crate::execute::response::{Chunk, CompileResult, ExecuteResult, StreamEvent, Usage};
pub use crate::health::Health;
