//! One build of a template, as its caller and the audit log see it.
//!
//! ```text
//!   waiting ──given its steps──▶ building (queued, then running) ──▶ ready
//!                                    └──▶ error: it failed, ran out of time, or was superseded or deleted
//! ```

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use flashpan_types::OwnerId;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::build_log::{BuildLog, LogLevel};
use super::format::uuid;
use super::limits::{StepConstraints, TemplateResources};
use super::name::TemplateName;

/// A `BuildStatus` is a build's place in the diagram above.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

/// A `FailureReason` tells the client why a build failed, and where.
#[derive(Debug, Clone, Serialize)]
pub struct FailureReason {
    pub message: String,
    /// This is `base`, a step's number from 1, or `finalize`. By it a client finds the line that asked for the step.
    pub step: String,
}

/// A `TemplateBuild` is one build of a template, from when it is opened until it is forgotten.
#[derive(Debug)]
pub struct TemplateBuild {
    /// This is the id of the build's audit record.
    pub(super) audit_id: String,
    /// This is the audit record's id, written as a UUID.
    pub id: String,
    pub(super) owner: OwnerId,
    /// These are one or more tags of a single template.
    pub names: Vec<TemplateName>,
    /// These are the resources that the caller asked for.
    pub resources: TemplateResources,
    pub(super) constraints: StepConstraints,
    pub created: SystemTime,
    cancellation: Notify,
    state: Mutex<BuildState>,
}

/// A `BuildState` is the part of a build that changes.
#[derive(Debug)]
pub struct BuildState {
    pub status: BuildStatus,
    pub reason: Option<FailureReason>,
    /// This is the log that the client polls.
    pub log: BuildLog,
    pub finished: Option<SystemTime>,
    step: String,
}

impl TemplateBuild {
    /// Returns a build that waits for its steps.
    pub(super) fn new(
        owner: &OwnerId,
        names: Vec<TemplateName>,
        resources: TemplateResources,
        constraints: StepConstraints,
    ) -> TemplateBuild {
        let audit_id = flashpan_audit::new_id();
        let state = BuildState {
            status: BuildStatus::Waiting,
            reason: None,
            log: BuildLog::default(),
            finished: None,
            step: "base".into(),
        };
        TemplateBuild {
            id: uuid(&audit_id),
            audit_id,
            owner: owner.clone(),
            names,
            resources,
            constraints,
            created: SystemTime::now(),
            cancellation: Notify::new(),
            state: Mutex::new(state),
        }
    }

    /// Locks the build's state.
    pub fn state(&self) -> MutexGuard<'_, BuildState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether the build is queued or running.
    pub(super) fn is_building(&self) -> bool {
        self.state().status == BuildStatus::Building
    }

    /// Asks the build's task to stop.
    pub(super) fn cancel(&self) {
        self.cancellation.notify_one();
    }

    /// Waits until the build is cancelled.
    pub(super) async fn cancelled(&self) {
        self.cancellation.notified().await;
    }

    /// Notes which step a failure would belong to, and logs `text` as the step's heading.
    pub(super) fn begin_step(&self, step: impl ToString, text: &str) {
        let mut state = self.state();
        state.step = step.to_string();
        state.log.begin_step(text);
    }

    /// Marks the build as ready, or as failed with the message `failure` and the last lines of the step's output.
    pub(super) fn finish(&self, failure: Option<String>) {
        let mut state = self.state();
        state.finished = Some(SystemTime::now());
        let Some(cause) = failure else {
            state.log.write_message(LogLevel::Info, &format!("built {}", self.names[0]));
            state.status = BuildStatus::Ready;
            return;
        };
        let lines = state.log.last_lines();
        state.log.write_message(LogLevel::Error, &cause);
        let message = [cause].into_iter().chain(lines).collect::<Vec<_>>().join("\n");
        state.status = BuildStatus::Error;
        state.reason = Some(FailureReason { message, step: state.step.clone() });
    }

    /// Returns the fields of the audit record that are known from the start. No command or file is among them.
    pub(super) fn audit_fields(&self) -> Value {
        let limits = &self.constraints.limits;
        json!({
            "id": self.audit_id, "key": self.owner, "names": self.names.iter().map(TemplateName::to_string).collect::<Vec<_>>(),
            "network": self.constraints.network,
            "limits": {
                "timeout_ms": limits.timeout.as_millis(),
                "cpu_ms_per_second": std::time::Duration::from_secs_f64(limits.cpus).as_millis(),
                "memory_mib": limits.memory_mib, "disk_mib": limits.disk_mib, "processes": limits.processes,
            },
        })
    }
}
