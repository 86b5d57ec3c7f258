//! Whole lifecycles on the fake backend. The clock is paused, so no test waits.

mod keeping;
mod limits;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::CheckpointSupport;
use flashpan_backend::agent::ChannelEvent;
use flashpan_backend::fake::{Behavior, FakeBackend, Operation};
use flashpan_protocol::Reply;
use flashpan_protocol::long_lived::{FileOperation, LongLivedRequest};
use futures_util::FutureExt;
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::{Capacity, Principals, Runner};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const AUTO_PAUSE: Lifecycle = Lifecycle { pause: Some(true), auto_resume: false, retention: None };
const MAX_LIFETIME: Duration = Duration::from_secs(600);

/// A `TestServer` is what a server has of long-lived sandboxes.
struct TestServer {
    backend: FakeBackend,
    sandboxes: Arc<LongLivedSandboxes>,
    principals: Arc<Principals>,
    home: Arc<TempDir>,
}

impl TestServer {
    /// Starts a server whose checkpoints keep memory, as a microVM's do.
    async fn new() -> TestServer {
        TestServer::start(FakeBackend::default(), Arc::new(tempfile::tempdir().unwrap())).await
    }

    /// Starts a server whose checkpoints keep only files, as a container's do.
    async fn keeping_files() -> TestServer {
        let backend = FakeBackend::default().with_checkpoints(CheckpointSupport::Files);
        TestServer::start(backend, Arc::new(tempfile::tempdir().unwrap())).await
    }

    /// Starts another server on this one's home.
    async fn sibling(&self) -> TestServer {
        TestServer::start(FakeBackend::default(), Arc::clone(&self.home)).await
    }

    async fn start(backend: FakeBackend, home: Arc<TempDir>) -> TestServer {
        let runner = Runner::fake(&backend, Capacity::ONE).await;
        let principals = Principals::for_command_line(Default::default());
        let settings = LongLivedSettings {
            max_lifetime: 600,
            max_running: 4,
            max_stored: 6,
            ..LongLivedSettings::default()
        };
        let sandboxes = LongLivedSandboxes::start(runner, Arc::clone(&principals), home.path(), settings);
        TestServer { backend, sandboxes, principals, home }
    }

    fn record(&self, template: &str) -> SandboxRecord {
        SandboxRecord::new(
            self.principals.operator().id().clone(),
            template.into(),
            RequestedSandbox::default(),
        )
    }

    /// Creates a sandbox that times out after a minute.
    async fn create(&self, lifecycle: Lifecycle) -> Arc<LongLivedSandbox> {
        self.sandboxes.create(SandboxRecord { lifecycle, ..self.record("base") }, MINUTE).await.unwrap()
    }

    fn stored_dir(&self, sandbox: &LongLivedSandbox) -> PathBuf {
        self.home.path().join("sandboxes").join(&sandbox.id)
    }

    fn stored_count(&self) -> usize {
        std::fs::read_dir(self.home.path().join("sandboxes")).map_or(0, Iterator::count)
    }

    fn edit_stored(&self, sandbox: &LongLivedSandbox, edit: impl FnOnce(&mut Value)) {
        let path = self.stored_dir(sandbox).join("sandbox.json");
        let mut stored = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        edit(&mut stored);
        std::fs::write(path, stored.to_string()).unwrap();
    }
}

async fn write_note(sandbox: &LongLivedSandbox, text: &str) {
    let operation = FileOperation::Write { metadata: Default::default() };
    let mut channel = sandbox.connection().unwrap().open(LongLivedRequest::File {
        user: None,
        path: "note".into(),
        operation,
    });
    channel.send(text.as_bytes()).await.unwrap();
    channel.input().end();
    channel.expect(&Reply::Done).await.unwrap();
}

async fn read_note(sandbox: &LongLivedSandbox) -> String {
    let request = LongLivedRequest::File { user: None, path: "note".into(), operation: FileOperation::Read };
    match sandbox.connection().unwrap().open(request).next().await.unwrap() {
        ChannelEvent::Data(_, bytes) => String::from_utf8(bytes).unwrap(),
        other => panic!("the agent sent {other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_is_destroyed_at_its_timeout() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sleep(MINUTE - SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Running);
    sleep(2 * SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Gone);
    assert!(server.backend.guests().is_empty() && server.sandboxes.find(&sandbox.id).is_none());
    assert_eq!(sandbox.kill().await.unwrap_err().code(), "sandbox_not_found");
}

#[tokio::test(start_paused = true)]
async fn connecting_never_shortens_the_timeout_and_nothing_extends_it_past_the_lifetime() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    let end_at = sandbox.record().end_at;
    assert!(!sandbox.connect(SECOND, true).await.unwrap());
    assert_eq!(sandbox.record().end_at, end_at);
    sleep(MINUTE - SECOND).await;
    sandbox.set_timeout(MAX_LIFETIME).await.unwrap();
    assert_eq!(sandbox.record().end_at, end_at + 540_000);
}

#[tokio::test(start_paused = true)]
async fn auto_pause_stores_a_sandbox_at_its_timeout_and_traffic_resumes_it() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle { auto_resume: true, ..AUTO_PAUSE }).await;
    write_note(&sandbox, "kept").await;
    sleep(MINUTE + SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Paused);
    assert!(server.backend.guests().is_empty() && server.stored_dir(&sandbox).exists());

    let (first, second) =
        tokio::join!(sandbox.connection_with_auto_resume(), sandbox.connection_with_auto_resume());
    assert!(first.unwrap().is_some() && second.unwrap().is_some());
    assert_eq!(server.backend.attempts(Operation::Restore), 1);
    assert_eq!(read_note(&sandbox).await, "kept");
    assert!(sandbox.record().granted.memory_kept && server.stored_dir(&sandbox).exists());
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_finished_though_its_caller_hangs_up() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(10 * SECOND));
    timeout(SECOND, sandbox.pause(true)).await.unwrap_err();
    assert!(sandbox.connection().is_none());
    assert!(!sandbox.pause(true).await.unwrap());
    assert!(server.stored_dir(&sandbox).exists());
}

#[tokio::test(start_paused = true)]
async fn a_kill_during_a_pause_waits_for_it_and_leaves_nothing() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(10 * SECOND));
    let (paused, killed) = tokio::join!(sandbox.pause(true), sleep(SECOND).then(|()| sandbox.kill()));
    assert!(paused.unwrap());
    killed.unwrap();
    assert_eq!(
        (sandbox.state(), server.stored_count(), server.backend.guests().len()),
        (ReportedState::Gone, 0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_failed_checkpoint_leaves_the_sandbox_running_and_nothing_stored() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    assert_eq!(sandbox.pause(true).await.unwrap_err().code(), "sandbox_failed");
    assert_eq!((sandbox.state(), server.stored_count()), (ReportedState::Running, 0));
    assert!(sandbox.connection().is_some() && !server.backend.guests()[0].is_suspended());
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_cannot_run_on_after_a_failed_checkpoint_is_lost() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    server.backend.script(Operation::Resume, Behavior::Fail);
    sandbox.pause(true).await.unwrap_err();
    assert_eq!((sandbox.state(), server.backend.guests().len()), (ReportedState::Gone, 0));
}

#[tokio::test(start_paused = true)]
async fn a_failed_auto_pause_is_tried_again_each_minute() {
    let server = TestServer::new().await;
    let sandbox = server.create(AUTO_PAUSE).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    sleep(3 * MINUTE + SECOND).await;
    assert_eq!(
        (sandbox.state(), server.backend.attempts(Operation::Checkpoint)),
        (ReportedState::Running, 3)
    );
    server.backend.script(Operation::Checkpoint, Behavior::Succeed);
    sleep(MINUTE).await;
    assert_eq!(sandbox.state(), ReportedState::Paused);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_can_never_be_paused_ends_with_its_lifetime() {
    let server = TestServer::new().await;
    let sandbox = server.create(AUTO_PAUSE).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    sleep(MAX_LIFETIME + SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Gone);
}

#[tokio::test(start_paused = true)]
async fn a_failed_resume_keeps_the_stored_copy() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    write_note(&sandbox, "kept").await;
    sandbox.pause(true).await.unwrap();
    server.backend.script(Operation::Restore, Behavior::Fail);
    sandbox.connect(MINUTE, true).await.unwrap_err();
    assert_eq!(sandbox.state(), ReportedState::Paused);
    server.backend.script(Operation::Restore, Behavior::Succeed);
    assert!(sandbox.connect(MINUTE, true).await.unwrap());
    assert_eq!(read_note(&sandbox).await, "kept");
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_keeps_only_files_freezes_the_instance_and_thaws_it() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    assert!(server.backend.guests()[0].is_suspended());
    sandbox.connect(MINUTE, true).await.unwrap();
    assert!(sandbox.record().granted.memory_kept && !server.backend.guests()[0].is_suspended());
    assert_eq!(server.backend.attempts(Operation::Restore), 0);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_instance_is_dropped_after_the_maximum_lifetime_and_its_files_stay() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    write_note(&sandbox, "kept").await;
    sandbox.pause(true).await.unwrap();
    sleep(MAX_LIFETIME + SECOND).await;
    assert!(server.backend.guests().is_empty() && !sandbox.record().granted.memory_kept);
    sandbox.connect(MINUTE, true).await.unwrap();
    assert_eq!(read_note(&sandbox).await, "kept");
}

#[tokio::test(start_paused = true)]
async fn a_record_without_restrictions_resumes_on_its_files_alone() {
    for server in [TestServer::new().await, TestServer::keeping_files().await] {
        let sandbox = server.create(Lifecycle::default()).await;
        write_note(&sandbox, "kept").await;
        sandbox.pause(true).await.unwrap();
        server.edit_stored(&sandbox, |stored| {
            stored["record"]["facts"].as_object_mut().unwrap().remove("restrictions").unwrap();
        });
        sandbox.connect(MINUTE, true).await.unwrap();
        assert!(!sandbox.record().granted.memory_kept);
        assert_eq!(read_note(&sandbox).await, "kept");
    }
}

#[tokio::test(start_paused = true)]
async fn a_paused_sandbox_is_deleted_when_its_retention_ends() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    sandbox.set_retention(Some(30)).await.unwrap();
    sleep(29 * SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Paused);
    sleep(2 * SECOND).await;
    assert_eq!((sandbox.state(), server.stored_count()), (ReportedState::Gone, 0));
}

#[tokio::test(start_paused = true)]
async fn forks_have_the_files_and_their_own_identity_and_the_original_runs_on() {
    let server = TestServer::new().await;
    let original = server.create(Lifecycle::default()).await;
    write_note(&original, "before").await;
    let forks = server.sandboxes.fork(Arc::clone(&original), 2, MINUTE, None).await.unwrap();
    write_note(&original, "after").await;
    for fork in forks {
        let fork = fork.unwrap();
        assert_eq!(read_note(&fork).await, "before");
        assert_ne!(fork.record().access_token, original.record().access_token);
    }
    assert_eq!(server.sandboxes.known().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn forks_beyond_the_running_limit_fail_by_themselves() {
    let server = TestServer::new().await;
    let original = server.create(Lifecycle::default()).await;
    let forks = server.sandboxes.fork(original, 4, MINUTE, None).await.unwrap();
    let refusals: Vec<_> = forks.iter().filter_map(|fork| Some(fork.as_ref().err()?.code())).collect();
    assert_eq!(refusals, ["overloaded"]);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_keeps_only_files_refuses_a_snapshot_of_memory() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    let error = server.sandboxes.snapshot(Arc::clone(&sandbox), None, Some(true)).await.unwrap_err();
    assert_eq!((error.code(), sandbox.state()), ("cannot_keep", ReportedState::Running));
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_a_template() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    write_note(&sandbox, "saved").await;
    server.sandboxes.snapshot(sandbox, Some("mine".into()), None).await.unwrap();
    let copy = server.sandboxes.create(server.record("mine"), MINUTE).await.unwrap();
    assert_eq!(read_note(&copy).await, "saved");
}

#[tokio::test(start_paused = true)]
async fn calls_to_the_agent_do_not_wait_for_a_busy_driver() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::Hang);
    timeout(SECOND, server.sandboxes.snapshot(Arc::clone(&sandbox), None, None)).await.unwrap_err();
    let asked = Instant::now();
    write_note(&sandbox, "prompt").await;
    assert_eq!(asked.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_is_extended_during_a_slow_snapshot_does_not_strike() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(2 * MINUTE));
    let snapshot = server.sandboxes.snapshot(Arc::clone(&sandbox), None, None);
    let (snapshot, extended) =
        tokio::join!(snapshot, sleep(SECOND).then(|()| sandbox.set_timeout(5 * MINUTE)));
    snapshot.unwrap();
    extended.unwrap();
    assert_eq!(sandbox.state(), ReportedState::Running);
}

#[tokio::test(start_paused = true)]
async fn a_new_timeout_does_not_wait_behind_queued_snapshots() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(2 * MINUTE));
    let snapshot = || server.sandboxes.snapshot(Arc::clone(&sandbox), None, None);
    let extend = sleep(3 * MINUTE).then(|()| timeout(SECOND, sandbox.set_timeout(5 * MINUTE)));
    let (first, second, extended) = tokio::join!(snapshot(), snapshot(), extend);
    first.unwrap();
    second.unwrap();
    extended.unwrap().unwrap();
    sleep(SECOND).await;
    assert_eq!(sandbox.state(), ReportedState::Running);
}

#[tokio::test(start_paused = true)]
async fn a_queued_change_is_dropped_if_its_caller_hangs_up() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(10 * SECOND));
    let change = sleep(SECOND).then(|()| timeout(SECOND, sandbox.set_retention(Some(5))));
    let (snapshot, changed) =
        tokio::join!(server.sandboxes.snapshot(Arc::clone(&sandbox), None, None), change);
    snapshot.unwrap();
    changed.unwrap_err();
    sleep(SECOND).await;
    assert_eq!(sandbox.record().lifecycle.retention, None);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_whose_agent_dies_is_gone_at_once() {
    let server = TestServer::new().await;
    let sandbox = server.create(AUTO_PAUSE).await;
    server.backend.guests()[0].die();
    sleep(SECOND).await;
    assert_eq!((sandbox.state(), server.stored_count()), (ReportedState::Gone, 0));
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_whose_agent_hangs_is_given_up_after_more_than_a_minute() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.set_timeout(MAX_LIFETIME).await.unwrap();
    server.backend.guests()[0].hang();
    sleep(MINUTE).await;
    assert_eq!(sandbox.state(), ReportedState::Running);
    sleep(MINUTE).await;
    assert_eq!(sandbox.state(), ReportedState::Gone);
}

#[tokio::test(start_paused = true)]
async fn requests_with_one_idempotency_key_create_one_sandbox() {
    let server = TestServer::new().await;
    let create = || {
        server
            .sandboxes
            .create(SandboxRecord { request_key: Some("key".into()), ..server.record("base") }, MINUTE)
    };
    let (first, second) = tokio::join!(create(), create());
    assert_eq!(first.unwrap().id, second.unwrap().id);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_sandbox_cannot_be_resumed_by_another_server() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    let other = server.sibling().await;
    let error = other.sandboxes.find(&sandbox.id).unwrap().connect(MINUTE, true).await.unwrap_err();
    assert_eq!(error.code(), "in_use");
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_another_server_runs_is_not_started_twice_and_is_gone_once_that_one_kills_it() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    let other = server.sibling().await;
    let there = other.sandboxes.find(&sandbox.id).unwrap();
    there.connect(MINUTE, true).await.unwrap();
    assert_eq!(sandbox.connect(MINUTE, true).await.unwrap_err().code(), "in_use");
    there.kill().await.unwrap();
    assert!(server.sandboxes.find(&sandbox.id).is_none());
    // The driver unregisters the sandbox when it next runs.
    sleep(SECOND).await;
    assert!(server.sandboxes.known().is_empty());
}
