//! One build, as its caller and the audit log see it.
//!
//! ```text
//!   waiting ──given its steps──▶ building (queued, then running) ──▶ ready
//!                                    └──▶ error: it failed, ran out of time, or was superseded or deleted
//! ```

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use flashpan_types::OwnerId;
use flashpan_types::policy::{Limits, Network};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::journal::{Journal, Level};
use super::name::Name;
use super::terms::Size;
use super::uuid;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Debug, Clone, Serialize)]
pub struct Reason {
    pub message: String,
    /// `base`, a number from 1, or `finalize`, by which a client finds the line that asked for it.
    pub step: String,
}

#[derive(Debug)]
pub struct Job {
    /// Its audit record's.
    pub(super) record: String,
    /// The same, written as a UUID.
    pub id: String,
    pub(super) owner: OwnerId,
    /// Tags of one template, and at least one.
    pub names: Vec<Name>,
    pub size: Size,
    pub(super) limits: Limits,
    pub(super) network: Network,
    pub created: SystemTime,
    pub(super) cancelled: Notify,
    state: Mutex<State>,
}

#[derive(Debug)]
pub struct State {
    pub status: Status,
    pub reason: Option<Reason>,
    pub journal: Journal,
    pub finished: Option<SystemTime>,
    step: String,
}

impl Job {
    pub(super) fn new(
        owner: &OwnerId,
        names: Vec<Name>,
        size: Size,
        limits: Limits,
        network: Network,
    ) -> Job {
        let record = flashpan_audit::new_id();
        let state = State {
            status: Status::Waiting,
            reason: None,
            journal: Journal::default(),
            finished: None,
            step: "base".into(),
        };
        Job {
            id: uuid(&record),
            record,
            owner: owner.clone(),
            names,
            size,
            limits,
            network,
            created: SystemTime::now(),
            cancelled: Notify::new(),
            state: Mutex::new(state),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_building(&self) -> bool {
        self.state().status == Status::Building
    }

    pub(super) fn begin_step(&self, step: impl ToString, text: &str) {
        let mut state = self.state();
        state.step = step.to_string();
        state.journal.begin_step(text);
    }

    pub(super) fn end(&self, failure: Option<String>) {
        let mut state = self.state();
        state.finished = Some(SystemTime::now());
        let Some(cause) = failure else {
            state.journal.say(Level::Info, &format!("built {}", self.names[0]));
            state.status = Status::Ready;
            return;
        };
        let lines = state.journal.last_lines();
        state.journal.say(Level::Error, &cause);
        let message = [cause].into_iter().chain(lines).collect::<Vec<_>>().join("\n");
        (state.status, state.reason) = (Status::Error, Some(Reason { message, step: state.step.clone() }));
    }

    /// The fields of its audit record that are known from the start. No command or file is among them.
    pub(super) fn describe(&self) -> Value {
        let limits = &self.limits;
        json!({
            "id": self.record, "key": self.owner, "names": self.names.iter().map(Name::to_string).collect::<Vec<_>>(),
            "network": self.network,
            "limits": {
                "timeout_ms": limits.timeout.as_millis(),
                "cpu_ms_per_second": std::time::Duration::from_secs_f64(limits.cpus).as_millis(),
                "memory_mib": limits.memory_mib, "disk_mib": limits.disk_mib, "processes": limits.processes,
            },
        })
    }
}
