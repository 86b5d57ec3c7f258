//! The `[audit]` table of the configuration.

use serde::Deserialize;

/// An `AuditSettings` says whether a log is kept, and how its files rotate.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "struct Settings")]
pub struct AuditSettings {
    pub enabled: bool,
    /// A new file is started once the present one has this size.
    pub rotate_kib: u64,
    /// The oldest files beyond this number are removed. 0 keeps every file.
    pub keep_files: usize,
}

impl Default for AuditSettings {
    fn default() -> AuditSettings {
        AuditSettings { enabled: true, rotate_kib: 64 << 10, keep_files: 64 }
    }
}
