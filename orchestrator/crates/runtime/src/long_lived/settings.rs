//! The operator's configuration of long-lived sandboxes.

use serde::Deserialize;

/// `LongLivedSettings` is the `[sandboxes]` table of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "struct Settings")]
pub struct LongLivedSettings {
    /// The most sandboxes that may be running. Frozen ones give up their places when those are needed.
    pub max_running: u16,
    /// The most sandboxes that may have a stored copy, and also the most snapshots.
    pub max_stored: u32,
    /// The most seconds that a sandbox may run from its creation, or from when it was last resumed.
    pub max_lifetime: u32,
    /// Whether sandboxes may have root.
    pub root: bool,
    /// The domain below which sandboxes' ports are served.
    pub domain: Option<String>,
}

impl Default for LongLivedSettings {
    fn default() -> LongLivedSettings {
        LongLivedSettings {
            max_running: 128,
            max_stored: 1000,
            max_lifetime: 24 * 3600,
            root: true,
            domain: None,
        }
    }
}

impl LongLivedSettings {
    /// Returns `max_lifetime` in milliseconds.
    pub(super) fn max_lifetime_millis(&self) -> u64 {
        u64::from(self.max_lifetime) * 1000
    }
}
