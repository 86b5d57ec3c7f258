//! The fake backend, and the script that a test gives it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use flashpan_host::lock;
use flashpan_image::name::Digest;
use flashpan_image::{BASE, ResolvedImage};
use flashpan_protocol::WINDOW_BYTES;

use super::agent;
use super::guest::{FakeExit, FakeGuest, FakeProgram, FakeRun};
use crate::agent::AgentClient;
use crate::capabilities::{Capabilities, CheckpointSupport};
use crate::checkpoint::{CheckpointInfo, Keep};

const CHECKPOINT_FILE: &str = "files.json";

/// An `Operation` is something that a [`FakeBackend`] does, and that a test can script.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Starting a new sandbox.
    Create,
    /// Writing a checkpoint.
    Checkpoint,
    /// Letting a sandbox run on after its checkpoint.
    Resume,
    /// Starting a sandbox from a checkpoint.
    Restore,
}

/// A `Behavior` is how a scripted [`Operation`] goes.
#[derive(Debug, Clone, Copy, Default)]
pub enum Behavior {
    #[default]
    Succeed,
    SucceedAfter(Duration),
    Fail,
    Hang,
}

/// A `FakeBackend` starts fake sandboxes as a test has scripted it to. Its clones share one script.
///
/// By default every operation succeeds at once, checkpoints keep memory, and every program echoes its input.
#[derive(Clone)]
pub struct FakeBackend(Arc<Mutex<FakeScript>>);

struct FakeScript {
    checkpoints: CheckpointSupport,
    program: FakeProgram,
    behaviors: HashMap<Operation, Behavior>,
    attempts: HashMap<Operation, usize>,
    guests: Vec<Arc<FakeGuest>>,
}

/// A `FakeIsolation` is a fake sandbox's end of the backend. Dropping it destroys the sandbox.
#[derive(Debug)]
pub(crate) struct FakeIsolation {
    backend: FakeBackend,
    guest: Arc<FakeGuest>,
}

/// Returns the name and digest of the image that every fake sandbox claims to run on.
pub(crate) fn image_source() -> ResolvedImage {
    ResolvedImage { name: BASE.into(), digest: Digest::of(b"fake"), is_trusted: true }
}

impl Default for FakeBackend {
    fn default() -> FakeBackend {
        FakeBackend(Arc::new(Mutex::new(FakeScript {
            checkpoints: CheckpointSupport::FilesAndMemory,
            program: Arc::new(|run| FakeExit { stdout: run.stdin, ..FakeExit::default() }),
            behaviors: HashMap::new(),
            attempts: HashMap::new(),
            guests: Vec::new(),
        })))
    }
}

impl std::fmt::Debug for FakeBackend {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("FakeBackend").finish_non_exhaustive()
    }
}

impl FakeBackend {
    /// Sets what checkpoints can keep. Call it before the backend is opened.
    pub fn with_checkpoints(self, checkpoints: CheckpointSupport) -> FakeBackend {
        lock(&self.0).checkpoints = checkpoints;
        self
    }

    /// Sets what every program does. Call it before the backend is opened.
    pub fn with_program(self, program: impl Fn(FakeRun) -> FakeExit + Send + Sync + 'static) -> FakeBackend {
        lock(&self.0).program = Arc::new(program);
        self
    }

    /// Sets how `operation` goes from now on.
    pub fn script(&self, operation: Operation, behavior: Behavior) {
        lock(&self.0).behaviors.insert(operation, behavior);
    }

    /// Returns how often `operation` has been attempted.
    pub fn attempts(&self, operation: Operation) -> usize {
        lock(&self.0).attempts.get(&operation).copied().unwrap_or(0)
    }

    /// Returns the sandboxes that have not been destroyed, oldest first.
    pub fn guests(&self) -> Vec<Arc<FakeGuest>> {
        lock(&self.0).guests.clone()
    }

    /// Returns the capabilities of a container that needs no image, with the scripted checkpoints.
    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities { uses_images: false, checkpoints: lock(&self.0).checkpoints, ..Capabilities::CONTAINER }
    }

    /// Starts a sandbox with no files.
    pub(crate) async fn create(&self) -> Result<(AgentClient, FakeIsolation)> {
        self.attempt(Operation::Create).await?;
        Ok(self.start(FakeGuest::default()))
    }

    /// Starts a sandbox with the files of the checkpoint in `dir`.
    pub(crate) async fn restore(&self, dir: &Path) -> Result<(AgentClient, FakeIsolation)> {
        self.attempt(Operation::Restore).await?;
        let files = serde_json::from_slice(&std::fs::read(dir.join(CHECKPOINT_FILE))?)?;
        Ok(self.start(FakeGuest { files: Mutex::new(files), ..FakeGuest::default() }))
    }

    fn start(&self, guest: FakeGuest) -> (AgentClient, FakeIsolation) {
        let guest = Arc::new(guest);
        let (host_end, guest_end) = tokio::io::duplex(WINDOW_BYTES);
        let mut script = lock(&self.0);
        script.guests.push(Arc::clone(&guest));
        tokio::spawn(agent::serve(guest_end, Arc::clone(&guest), Arc::clone(&script.program)));
        let (reader, writer) = tokio::io::split(host_end);
        (AgentClient::over(reader, writer), FakeIsolation { backend: self.clone(), guest })
    }

    async fn attempt(&self, operation: Operation) -> Result<()> {
        let behavior = {
            let mut script = lock(&self.0);
            *script.attempts.entry(operation).or_default() += 1;
            script.behaviors.get(&operation).copied().unwrap_or_default()
        };
        match behavior {
            Behavior::Succeed => {}
            Behavior::SucceedAfter(delay) => tokio::time::sleep(delay).await,
            Behavior::Fail => bail!("the fake backend was scripted to fail at {operation:?}"),
            Behavior::Hang => std::future::pending().await,
        }
        Ok(())
    }
}

impl FakeIsolation {
    /// Returns the isolation of a sandbox whose agent is not the fake one.
    pub(crate) fn unattached() -> FakeIsolation {
        FakeIsolation { backend: FakeBackend::default(), guest: Arc::default() }
    }

    /// Suspends the sandbox, and writes its files to `dir`.
    pub(crate) async fn checkpoint(&self, dir: &Path, keep: Keep) -> Result<CheckpointInfo> {
        self.guest.is_suspended.send_replace(true);
        self.backend.attempt(Operation::Checkpoint).await?;
        std::fs::write(dir.join(CHECKPOINT_FILE), serde_json::to_vec(&*lock(&self.guest.files))?)?;
        let can_keep_memory = self.backend.capabilities().checkpoints == CheckpointSupport::FilesAndMemory;
        let compatibility_key = (can_keep_memory && keep.has_memory()).then(|| "fake".into());
        Ok(CheckpointInfo { machine: None, compatibility_key })
    }

    /// Lets the sandbox run on after its checkpoint.
    pub(crate) async fn resume(&self) -> Result<()> {
        self.backend.attempt(Operation::Resume).await?;
        self.guest.is_suspended.send_replace(false);
        Ok(())
    }
}

impl Drop for FakeIsolation {
    fn drop(&mut self) {
        self.guest.die();
        lock(&self.backend.0).guests.retain(|guest| !Arc::ptr_eq(guest, &self.guest));
    }
}
