//! A long-lived sandbox's entries in the audit log.

use std::sync::{Arc, Mutex};

use flashpan_audit::{AuditLog, InProgress};
use flashpan_host::lock;
use flashpan_types::OwnerId;
use serde_json::{Value, json};

use super::record::SandboxRecord;
use crate::error::RuntimeError;

/// From one of these events until one of `STOP_EVENTS`, the sandbox has work that the end of this process would lose.
const START_EVENTS: [&str; 2] = ["create", "resume"];
const STOP_EVENTS: [&str; 10] = [
    "pause",
    "suspend",
    "roll_back",
    "kill",
    "timeout",
    "shutdown",
    "revoke",
    "expire",
    "lost",
    "start_failed",
];

/// A `SandboxAudit` appends one sandbox's events to the audit log, and sees to it that every start has a stop.
#[derive(Debug, Clone)]
pub struct SandboxAudit {
    log: AuditLog,
    sandbox_id: String,
    owner: OwnerId,
    running: Arc<Mutex<Option<InProgress>>>,
}

impl SandboxAudit {
    /// Returns the writer for the sandbox of `record`.
    pub fn new(log: &AuditLog, record: &SandboxRecord) -> SandboxAudit {
        SandboxAudit {
            log: log.clone(),
            sandbox_id: record.id.clone(),
            owner: record.owner.clone(),
            running: Arc::default(),
        }
    }

    fn describe(&self, event: &str, mut fields: Value) -> Value {
        fields["event"] = json!(event);
        fields["sandbox"] = json!(self.sandbox_id);
        fields["key"] = json!(self.owner);
        fields
    }

    /// Records an event that must not go ahead unless it is recorded.
    pub fn record(&self, event: &str, fields: Value) -> Result<(), RuntimeError> {
        let started = START_EVENTS.contains(&event).then(|| {
            self.log.begin(
                "sandbox",
                self.describe("lost", json!({"id": self.sandbox_id, "tier": fields["tier"]})),
            )
        });
        let recorded = self.log.append("sandbox", self.describe(event, fields));
        match started {
            Some(started) if recorded.is_ok() => *lock(&self.running) = Some(started),
            Some(started) => started.withdraw(),
            None => {}
        }
        recorded.map_err(RuntimeError::AuditLogFailed)
    }

    /// Records an event that has happened already, and so cannot be refused. If the log cannot be written now, the
    /// record follows once it can.
    pub fn record_best_effort(&self, event: &str, fields: Value) {
        let fields = self.describe(event, fields);
        let stopped = lock(&self.running).take_if(|_| STOP_EVENTS.contains(&event));
        let recorded = match stopped {
            Some(stopped) => stopped.finish(fields),
            None => self.log.append_or_defer("sandbox", fields),
        };
        if let Err(error) = recorded {
            tracing::error!("{error:#}");
        }
    }
}
