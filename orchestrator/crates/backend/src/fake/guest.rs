//! The state of one fake sandbox, which its agent and the test share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

/// A `FakeRun` is a program that a fake agent has been asked to run.
#[derive(Debug, Clone)]
pub struct FakeRun {
    pub argv: Vec<String>,
    /// The sandbox's files by path, the program's code among them.
    pub files: BTreeMap<String, Vec<u8>>,
    pub stdin: Vec<u8>,
}

/// A `FakeExit` is what a program in a fake sandbox does.
#[derive(Debug, Clone, Default)]
pub struct FakeExit {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub code: u8,
    /// How long the program runs after it has written its output. It times out if that exceeds its limit.
    pub duration: Duration,
}

/// A `FakeProgram` stands in for every program that fake sandboxes run.
pub(super) type FakeProgram = Arc<dyn Fn(FakeRun) -> FakeExit + Send + Sync>;

/// `AgentHealth` says whether a fake agent still works.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum AgentHealth {
    #[default]
    Answering,
    Hung,
    Dead,
}

/// A `FakeGuest` is a test's handle on one fake sandbox.
#[derive(Debug, Default)]
pub struct FakeGuest {
    pub(super) files: Mutex<BTreeMap<String, Vec<u8>>>,
    pub(super) health: watch::Sender<AgentHealth>,
    pub(super) is_suspended: watch::Sender<bool>,
}

impl FakeGuest {
    /// Makes the agent hang up, as if the sandbox had crashed.
    pub fn die(&self) {
        self.health.send_replace(AgentHealth::Dead);
    }

    /// Makes the agent stop answering, though it stays connected.
    pub fn hang(&self) {
        self.health.send_replace(AgentHealth::Hung);
    }

    /// Returns whether the sandbox has been suspended for a checkpoint, and not resumed since.
    pub fn is_suspended(&self) -> bool {
        *self.is_suspended.borrow()
    }
}
