//! All that the host knows of a long-lived sandbox. It is stored as it is defined here, so a new field needs a default.

use std::collections::BTreeMap;

use flashpan_backend::Keep;
use flashpan_host::random;
use flashpan_protocol::Restrictions;
use flashpan_types::OwnerId;
use serde::{Deserialize, Serialize};

use super::clock::now_millis;
use super::interpreter_context::InterpreterContext;
use super::plan::{InstanceSpec, RequestedSandbox};
use crate::shares;

/// The name of E2B's template for its code interpreter, which stands for the image `datascience`.
pub const CODE_INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

/// A `SandboxRecord` is a long-lived sandbox's identity, settings and times. Times are milliseconds since the epoch.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub id: String,
    pub owner: OwnerId,
    /// The name of the image or snapshot that it was created from.
    pub template: String,
    #[serde(rename = "plan")]
    pub requested: RequestedSandbox,
    pub metadata: BTreeMap<String, String>,
    pub lifecycle: Lifecycle,
    /// The token for commands and files.
    pub access_token: String,
    /// The token for interpreter contexts and ports.
    pub traffic_token: String,
    /// The token for ports alone, which is sent as part of a host name.
    pub host_token: String,
    /// Whether its ports are open to all, or need a token in a header. With `None`, the host name is enough.
    pub is_public: Option<bool>,
    /// The `Host` header that its ports are sent in place of the caller's.
    pub masked_host: Option<String>,
    /// The digest of the idempotency key that it was created with.
    pub request_key: Option<String>,
    pub started_at: u64,
    /// When it times out, or when it was paused.
    pub end_at: u64,
    pub paused_at: Option<u64>,
    /// If it has ever been paused, whether its memory was to be kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_before: Option<bool>,
    /// If it has lost its instance and gone back to a stored copy, when that copy was stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_to: Option<u64>,
    /// When it last did so, which tells one return to the same copy from the next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_at: Option<u64>,
    /// When it last started from its stored files alone, and so lost its processes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rebooted_at: Option<u64>,
    #[serde(rename = "facts")]
    pub granted: Granted,
    /// Its interpreter contexts, besides the default ones.
    pub contexts: Vec<InterpreterContext>,
}

/// A `Lifecycle` says what happens to a sandbox when nobody asks for anything.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Lifecycle {
    /// If present, the sandbox is paused at its timeout, and the value says whether its memory is kept.
    pub pause: Option<bool>,
    /// Whether traffic resumes it.
    pub auto_resume: bool,
    /// The seconds for which it is kept once paused. `None` keeps it for ever.
    pub retention: Option<u32>,
}

/// `Granted` is what a sandbox's instance was given when it last started.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Granted {
    pub cpus: f64,
    pub memory_mib: u32,
    pub disk_mib: u32,
    /// The names of the controls that hold for it.
    pub enforced: Vec<String>,
    /// What its agent restricts its processes to. A stored record may lack this.
    #[serde(default)]
    pub restrictions: Option<Restrictions>,
    /// It is false once the sandbox has started on its files alone, or can only do so.
    pub memory_kept: bool,
}

impl Granted {
    /// Returns whether `spec` would grant all this again. Saved processes keep what they were given, so they may run on
    /// only if it would. Processes whose restrictions are not known never may.
    pub(super) fn are_within(&self, spec: &InstanceSpec) -> bool {
        self.cpus <= spec.limits.cpus
            && spec.limits.memory_mib.is_none_or(|limit| self.memory_mib <= limit)
            && self.restrictions == Some(shares::policy_restrictions(&spec.policy))
    }
}

impl SandboxRecord {
    /// Returns the record of a sandbox that has yet to start, with a new id and new tokens.
    pub fn new(owner: OwnerId, template: String, requested: RequestedSandbox) -> SandboxRecord {
        let new_token = || hex::encode(random::<16>());
        SandboxRecord {
            id: flashpan_audit::new_id(),
            owner,
            template,
            requested,
            metadata: BTreeMap::new(),
            lifecycle: Lifecycle::default(),
            access_token: new_token(),
            traffic_token: new_token(),
            host_token: new_token(),
            is_public: None,
            masked_host: None,
            request_key: None,
            started_at: now_millis(),
            end_at: now_millis(),
            paused_at: None,
            paused_before: None,
            rolled_back_to: None,
            rolled_back_at: None,
            rebooted_at: None,
            granted: Granted::default(),
            contexts: Vec::new(),
        }
    }

    /// Returns the record of a fork, which has this sandbox's settings but its own id, tokens and times.
    pub(super) fn fork(&self) -> SandboxRecord {
        SandboxRecord {
            metadata: self.metadata.clone(),
            lifecycle: self.lifecycle,
            is_public: self.is_public,
            masked_host: self.masked_host.clone(),
            granted: self.granted.clone(),
            contexts: self.contexts.clone(),
            ..SandboxRecord::new(self.owner.clone(), self.template.clone(), self.requested.clone())
        }
    }

    /// Returns what is kept when the sandbox times out, or `None` if it then ends. An owner who has paused a sandbox
    /// has shown that it holds work to keep, so it is paused again.
    pub fn pause_at_timeout(&self) -> Option<Keep> {
        let is_paused = self.paused_at.map(|_| true);
        self.lifecycle.pause.or(self.paused_before).or(is_paused).map(Keep::with_memory)
    }

    /// Makes this the record of a sandbox that was paused just now.
    pub(super) fn mark_paused(&mut self, keep: Keep) {
        self.end_at = now_millis();
        self.paused_at = Some(self.end_at);
        self.paused_before = Some(keep.has_memory());
    }

    /// Returns when a paused sandbox is deleted, if it has a retention.
    pub fn expires_at(&self) -> Option<u64> {
        Some(self.paused_at? + u64::from(self.lifecycle.retention?) * 1000)
    }
}

/// It shows only the id, since the record holds tokens and secrets.
impl std::fmt::Debug for SandboxRecord {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Record").field("id", &self.id).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec() -> InstanceSpec {
        InstanceSpec { limits: Default::default(), policy: Default::default() }
    }

    fn granted_under(spec: &InstanceSpec) -> Granted {
        let restrictions = Some(shares::policy_restrictions(&spec.policy));
        Granted { cpus: spec.limits.cpus, memory_mib: 256, restrictions, ..Granted::default() }
    }

    #[test]
    fn processes_run_on_under_the_same_spec() {
        assert!(granted_under(&spec()).are_within(&spec()));
    }

    #[test]
    fn processes_do_not_run_on_under_a_stricter_policy() {
        let mut stricter = spec();
        stricter.policy.spawn = false;
        assert!(!granted_under(&spec()).are_within(&stricter));
    }

    #[test]
    fn processes_whose_restrictions_are_unknown_do_not_run_on() {
        assert!(!Granted { restrictions: None, ..granted_under(&spec()) }.are_within(&spec()));
    }
}
