//! Reading request bodies and holding answers, within bounds of size, time and the server's memory.

mod answers;
mod budget;
mod json;
mod json_answer;
mod parse_cost;
mod stream;

pub use self::answers::Counted;
pub use self::budget::{BodyBudget, BufferedBody, StreamPermit, charged_bytes, reserve, reserve_json};
pub use self::json::{parse, shorten};
pub use self::json_answer::{AnswerPieces, JsonAnswer};
pub use self::parse_cost::ParseCost;
pub use self::stream::{BodyReader, BodyStream, discard};
