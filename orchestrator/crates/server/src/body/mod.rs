//! Reading request bodies within bounds of size, time and the server's memory.

mod budget;
mod json;
mod stream;

pub use self::budget::{BodyBudget, BufferedBody, charged_bytes, json_response};
pub use self::json::{parse, shorten};
pub use self::stream::{BodyReader, BodyStream, discard};
