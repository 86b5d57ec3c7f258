//! A long-lived sandbox's entries in the audit log.

use flashpan_audit::AuditLog;
use flashpan_types::OwnerId;
use serde_json::{Value, json};

use super::record::SandboxRecord;
use crate::error::RuntimeError;

/// A `SandboxAudit` appends one sandbox's events to the audit log.
#[derive(Debug, Clone)]
pub struct SandboxAudit {
    log: AuditLog,
    sandbox_id: String,
    owner: OwnerId,
}

impl SandboxAudit {
    /// Returns the writer for the sandbox of `record`.
    pub fn new(log: &AuditLog, record: &SandboxRecord) -> SandboxAudit {
        SandboxAudit { log: log.clone(), sandbox_id: record.id.clone(), owner: record.owner.clone() }
    }

    /// Records an event that must not go ahead unless it is recorded.
    pub fn record(&self, event: &str, mut fields: Value) -> Result<(), RuntimeError> {
        fields["event"] = json!(event);
        fields["sandbox"] = json!(self.sandbox_id);
        fields["key"] = json!(self.owner);
        self.log.append("sandbox", fields).map_err(RuntimeError::AuditLogFailed)
    }

    /// Records an event that has happened already, and so cannot be refused.
    pub fn record_best_effort(&self, event: &str, fields: Value) {
        if let Err(error) = self.record(event, fields) {
            tracing::error!("{error}");
        }
    }
}
