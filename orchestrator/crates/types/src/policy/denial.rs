//! The record of something that a policy kept a program from doing.

use serde::{Deserialize, Serialize};

const MAX_DENIALS: usize = 200;

/// A denial is one thing that the policy kept the program from doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Denial {
    /// `dns`, `connect`, `request`, `udp`, `exec`, `spawn` or `share`
    pub kind: String,
    /// The name, address or path
    pub target: String,
    #[schema(example = "not_allowed")]
    pub reason: String,
    /// The cause, and what to do about it
    pub message: String,
}

impl Denial {
    /// Returns a denial with the given fields.
    pub fn new(kind: &str, target: impl Into<String>, reason: &str, message: impl Into<String>) -> Denial {
        Denial { kind: kind.into(), target: target.into(), reason: reason.into(), message: message.into() }
    }

    /// Adds this denial to a run's list, unless the list already has it or is full.
    pub fn add_to(self, denials: &mut Vec<Denial>) {
        if denials.len() < MAX_DENIALS && !denials.contains(&self) {
            denials.push(self);
        }
    }
}
