//! Host paths in a sandbox. They are copied in before the program starts, and their changes are written back after it.

mod commit;
mod copy_in;
mod opened;
mod pending;
mod version;
mod write_back;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use flashpan_backend::Capabilities;
use flashpan_backend::agent::AgentHandle;
use flashpan_host::scaled_timeout;
use flashpan_protocol::{GuestPath, Restrictions, ShareAccess};
use flashpan_types::policy::{Denial, InvalidRequest, Limits, Policy, Syscalls, quote};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use self::opened::OpenedShare;
pub use self::pending::PendingWriteBack;
use self::version::EntryVersion;
use crate::error::RuntimeError;

/// `Shares` holds the opened shares of one run or long-lived sandbox.
#[derive(Debug, Default)]
pub struct Shares {
    copied: Vec<OpenedShare>,
    /// The shares that a program on the host uses where they lie.
    in_place: Vec<OpenedShare>,
}

/// `ShareBaselines` is what was copied into a sandbox's writable shares. A stored sandbox keeps it, to tell its own
/// changes from the host's when it ends.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShareBaselines(BTreeMap<GuestPath, BTreeMap<GuestPath, EntryVersion>>);

impl ShareBaselines {
    /// Returns whether the sandbox has no writable share.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Returns the paths and reasons of a write-back's `denials`, as the audit log records them.
pub fn audit_entries<'a>(denials: impl IntoIterator<Item = &'a Denial>) -> Vec<Value> {
    let of_shares = denials.into_iter().filter(|denial| denial.kind == "share");
    of_shares.map(|denial| json!({"target": denial.target, "reason": denial.reason})).collect()
}

/// Returns the error for a long-lived sandbox whose write-back had these `denials`, if it had any. A change that was
/// lost outranks a conflict, in which both versions are kept.
pub fn ending_error(denials: &[Denial]) -> Option<RuntimeError> {
    let first = denials.iter().min_by_key(|denial| denial.reason == commit::CONFLICT)?;
    let (code, problem) = match &*first.reason {
        commit::CONFLICT => ("share_conflict", "is in conflict"),
        _ => ("share_refused", "did not come back"),
    };
    let mut message = format!("it has ended, but {} {problem}: {}", quote(&first.target), first.message);
    if denials.len() > 1 {
        message += &format!(". `GET /receipts/ID/write-back` lists {} more", denials.len() - 1);
    }
    Some(RuntimeError::Conflict(code, message))
}

/// Returns how long copying shares in, or writing them back, may take.
pub fn copy_timeout(limits: &Limits) -> Duration {
    scaled_timeout(60 + limits.disk_mib / 8)
}

/// Returns `policy`, apart from its shares, in the terms that the agent enforces it in.
pub fn policy_restrictions(policy: &Policy) -> Restrictions {
    Restrictions {
        copied_shares: Vec::new(),
        in_place_shares: Vec::new(),
        blocked: policy.blocked.clone(),
        read_only_root: policy.read_only_root,
        commands: policy.commands.clone(),
        no_spawn: !policy.spawn,
        strict_filter: policy.syscalls == Syscalls::Strict,
        trace: policy.trace,
        untrusted_paths: Vec::new(),
    }
}

impl Shares {
    /// Opens the policy's shares for a sandbox of this backend. No share may expose one of the `guarded` paths.
    ///
    /// Where a share contains a host path that the operator has blocked, its place in the sandbox is added to the
    /// policy's blocked paths.
    pub fn open(
        policy: &mut Policy,
        backend: Capabilities,
        guarded: &[PathBuf],
    ) -> Result<Shares, InvalidRequest> {
        let visible = policy.shares.iter().filter(|share| !policy.blocks(&share.guest));
        let opened = visible.map(|share| OpenedShare::open(share, guarded)).collect::<Result<Vec<_>, _>>()?;
        for blocked in &policy.blocked_on_host {
            let blocked = fs::canonicalize(blocked).unwrap_or_else(|_| blocked.as_str().into());
            for OpenedShare { share, real_path, .. } in &opened {
                if real_path.starts_with(&blocked) {
                    let name = quote(&share.host.to_string_lossy());
                    let message = format!(
                        "the share {name} exceeds the ceiling `ceilings.policy.filesystem.blocked`; share another path"
                    );
                    return Err(InvalidRequest::new(InvalidRequest::CEILING_EXCEEDED, message));
                }
                if let Ok(relative) = blocked.strip_prefix(real_path)
                    && let Some(relative) = relative.to_str()
                    && let Ok(in_sandbox) = share.guest.join(relative)
                    && !policy.blocked.contains(&in_sandbox)
                {
                    policy.blocked.push(in_sandbox);
                }
            }
        }
        let (in_place, copied) = opened.into_iter().partition(|opened| backend.uses_in_place(&opened.share));
        Ok(Shares { copied, in_place })
    }

    /// Returns `policy` and these shares in the terms that this backend's agent enforces them in.
    pub fn restrictions(&self, policy: &Policy, backend: Capabilities) -> Restrictions {
        let mut restrictions = policy_restrictions(policy);
        for OpenedShare { share, .. } in &self.copied {
            restrictions.copied_shares.push((share.guest.clone(), share.access));
        }
        for OpenedShare { share, real_path, .. } in &self.in_place {
            restrictions.in_place_shares.push((real_path.clone(), share.guest.clone(), share.access));
        }
        if backend.uses_host_files {
            // On the host nothing can be hidden in a copy, so there it is enough that the path was left out of it.
            restrictions.blocked.retain(|path| {
                path.relative_to(&GuestPath::workspace()).is_none()
                    || self.in_place.iter().any(|opened| path.relative_to(&opened.share.guest).is_some())
            });
        }
        restrictions
    }

    fn writable(&self) -> impl Iterator<Item = &OpenedShare> {
        self.copied.iter().filter(|opened| opened.share.access == ShareAccess::ReadWrite)
    }

    /// Returns what a stored copy of the sandbox must keep for [`Shares::restore`].
    pub fn baselines(&self) -> ShareBaselines {
        ShareBaselines(
            self.writable().map(|opened| (opened.share.guest.clone(), opened.copied_in.clone())).collect(),
        )
    }

    /// Makes these the shares of a restored sandbox, which has their files already. Nothing is copied in again, and
    /// the write-back includes what earlier instances changed.
    pub fn restore(&mut self, mut baselines: ShareBaselines) {
        for opened in &mut self.copied {
            opened.copied_in = baselines.0.remove(&opened.share.guest).unwrap_or_default();
            opened.is_restored = true;
        }
    }

    /// Copies the shares into the sandbox, leaving out what `policy` blocks.
    pub async fn copy_in(&mut self, agent: AgentHandle, policy: &Policy) -> Result<()> {
        if self.copied.is_empty() {
            return Ok(());
        }
        let mut copied = std::mem::take(&mut self.copied);
        let policy = policy.clone();
        let copying =
            spawn_blocking(move || copy_in::send_all(&mut copied, &agent, &policy).map(|()| copied));
        self.copied = copying.await??;
        Ok(())
    }

    /// Writes the changes to writable shares back to the host, and returns the conflicts and the changes that
    /// could not be written.
    ///
    /// `request_files` are the files that the request put in the sandbox, over any file of a share at the same path.
    pub async fn write_back(
        self,
        agent: AgentHandle,
        limits: &Limits,
        policy: &Policy,
        request_files: impl Iterator<Item = GuestPath> + Clone,
    ) -> Result<Vec<Denial>> {
        let mut denials = Vec::new();
        for opened in self.copied {
            if opened.share.access != ShareAccess::ReadWrite {
                continue;
            }
            let agent = agent.clone();
            let policy = policy.clone();
            let max_bytes = limits.disk_bytes();
            let request_files: BTreeSet<_> = request_files.clone().collect();
            let writing = move || write_back::receive(&opened, &agent, &policy, &request_files, max_bytes);
            denials.extend(spawn_blocking(writing).await??);
        }
        Ok(denials)
    }
}
