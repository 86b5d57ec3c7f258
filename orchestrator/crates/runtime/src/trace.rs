//! What the agent saw a program do, as callers get it.

use flashpan_protocol::{Observation, ObservationKind};
use flashpan_types::policy::Denial;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What the program did, in order.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Trace {
    /// Of this format
    pub version: u32,
    pub events: Vec<TraceEvent>,
    /// How many came after the limit of 10,000
    pub dropped: u64,
}

// A `TraceEvent` is one thing that the program did. A doc comment here would change the OpenAPI document.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TraceEvent {
    /// Microseconds from the program's start
    pub at_us: u64,
    #[schema(value_type = String, example = "exec")]
    pub kind: ObservationKind,
    /// The system call
    pub call: String,
    /// The command line, path or address
    pub target: String,
    /// The syscall filter or `commands.allow` refused it. Otherwise it was tried, and may have failed
    pub refused: bool,
}

impl Trace {
    /// Returns the trace of `observations`, after which the agent `dropped` some more.
    pub fn new(observations: Vec<Observation>, dropped: u64) -> Trace {
        let event = |Observation { at, kind, call, target, refused }| TraceEvent {
            at_us: at.as_micros().try_into().unwrap_or(u64::MAX),
            kind,
            call,
            target,
            refused,
        };
        Trace { version: 1, events: observations.into_iter().map(event).collect(), dropped }
    }
}

/// Returns the denial to report for `observation`, if the policy refused it in a way that the caller can change.
pub(crate) fn denial(observation: &Observation) -> Option<Denial> {
    let (kind, target, message) = match observation.kind {
        _ if !observation.refused => return None,
        ObservationKind::Exec => (
            "exec",
            observation.target.split(' ').next()?,
            "the policy does not list it; add it to `commands.allow`",
        ),
        ObservationKind::Spawn => {
            ("spawn", &*observation.call, "the policy forbids new processes; set `spawn` to true")
        }
        ObservationKind::Connect => {
            ("connect", &*observation.call, "tier process has no sockets; use tier container or vm")
        }
        ObservationKind::Write | ObservationKind::Syscall => return None,
    };
    Some(Denial::new(kind, target, "not_allowed", message))
}
