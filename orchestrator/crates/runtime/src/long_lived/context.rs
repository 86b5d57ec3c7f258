//! What the state drivers of one server share.

use std::sync::Arc;

use flashpan_audit::AuditLog;

use super::launcher::InstanceLauncher;
use super::registry::SandboxRegistry;
use super::settings::LongLivedSettings;
use super::storage::CheckpointStorage;
use crate::principals::Principals;

/// A `DriverContext` holds the parts of the server that a state driver uses.
#[derive(Debug)]
pub struct DriverContext {
    pub settings: LongLivedSettings,
    pub launcher: InstanceLauncher,
    pub storage: CheckpointStorage,
    pub registry: Arc<SandboxRegistry>,
    pub principals: Arc<Principals>,
    pub log: AuditLog,
}
