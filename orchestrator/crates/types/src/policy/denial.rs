//! What a policy kept a program from doing.

use serde::{Deserialize, Serialize};

const MAX_DENIALS: usize = 200;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Denial {
    /// `dns`, `connect`, `request`, `udp`, `exec`, `spawn` or `share`
    pub kind: String,
    /// The name, address or path
    pub target: String,
    #[schema(example = "not_allowed")]
    pub reason: String,
    /// The cause, and the cure
    pub message: String,
}

impl Denial {
    pub fn new(kind: &str, target: impl Into<String>, reason: &str, message: impl Into<String>) -> Denial {
        Denial { kind: kind.into(), target: target.into(), reason: reason.into(), message: message.into() }
    }

    /// Adds it to a run's denials, unless it is there already or they are too many.
    pub fn add_to(self, denials: &mut Vec<Denial>) {
        if denials.len() < MAX_DENIALS && !denials.contains(&self) {
            denials.push(self);
        }
    }
}
