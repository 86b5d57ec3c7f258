//! What was acknowledged outlives resumes, timeouts, stops and crashes.

use std::fs;
use std::path::Path;

use super::*;
use crate::memory_monitor::Evictable;

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_tree(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

impl TestServer {
    /// Returns the home that this server would leave if it were killed now.
    fn home_after_crash(&self) -> Arc<TempDir> {
        let home = tempfile::tempdir().unwrap();
        copy_tree(self.home.path(), home.path());
        Arc::new(home)
    }

    async fn after_crash(&self) -> TestServer {
        TestServer::start(FakeBackend::default(), self.home_after_crash()).await
    }

    /// Stops this server, and starts the next one after `downtime`.
    async fn restart(&self, downtime: Duration) -> TestServer {
        assert_eq!(self.sandboxes.stop(StopMode::Suspend).await, [""; 0]);
        sleep(downtime).await;
        let next = self.sibling().await;
        next.sandboxes.wake_suspended();
        next
    }

    /// Creates a sandbox whose stored copy has the note "old", and which has since been given the note "new".
    async fn create_resumed(&self, lifecycle: Lifecycle) -> Arc<LongLivedSandbox> {
        let sandbox = self.create(lifecycle).await;
        write_note(&sandbox, "old").await;
        sandbox.pause(true).await.unwrap();
        sandbox.connect(MINUTE, true).await.unwrap();
        write_note(&sandbox, "new").await;
        sandbox
    }

    async fn resume_and_read(&self, id: &str) -> String {
        let sandbox = self.sandboxes.find(id).unwrap();
        assert!(sandbox.connect(MINUTE, true).await.unwrap());
        read_note(&sandbox).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_was_paused_before_is_paused_at_its_timeout_but_its_fork_is_not() {
    for server in [TestServer::new().await, TestServer::keeping_files().await] {
        let sandbox = server.create_resumed(Lifecycle::default()).await;
        let forks = server.sandboxes.fork(Arc::clone(&sandbox), 1, MINUTE, Some(false)).await.unwrap();
        sleep(MINUTE + SECOND).await;
        assert_eq!((forks[0].as_ref().unwrap().state(), server.stored_count()), (ReportedState::Gone, 1));
        assert_eq!(server.resume_and_read(&sandbox.id).await, "new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_goes_back_to_the_last_pause_and_says_so() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    let next = server.after_crash().await;
    assert!(next.sandboxes.find(&sandbox.id).unwrap().record().rolled_back_to.is_some());
    assert_eq!(next.resume_and_read(&sandbox.id).await, "old");
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_dies_goes_back_to_the_last_pause() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    server.backend.guests()[0].die();
    sleep(SECOND).await;
    let first = sandbox.record();
    assert!(first.rolled_back_to.is_some());
    assert_eq!(server.resume_and_read(&sandbox.id).await, "old");

    server.backend.guests()[0].die();
    sleep(SECOND).await;
    let second = sandbox.record();
    assert!(second.rolled_back_to == first.rolled_back_to && second.rolled_back_at > first.rolled_back_at);
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_step_of_a_replacement_leaves_one_whole_copy() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    let before = server.home_after_crash();
    sandbox.pause(true).await.unwrap();
    let old = before.path().join("sandboxes").join(&sandbox.id);
    for (old_as, new_as, expected) in
        [("", "partial", "old"), ("old", "partial", "old"), ("old", "", "new"), ("partial", "", "new")]
    {
        let home = Arc::new(tempfile::tempdir().unwrap());
        let entry = home.path().join("sandboxes").join(&sandbox.id);
        copy_tree(&old, &entry.with_extension(old_as));
        copy_tree(&server.stored_dir(&sandbox), &entry.with_extension(new_as));
        let next = TestServer::start(FakeBackend::default(), home).await;
        assert_eq!((next.resume_and_read(&sandbox.id).await.as_str(), next.stored_count()), (expected, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_pause_leaves_the_sandbox_running_and_the_older_copy_whole() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    sandbox.pause(true).await.unwrap_err();
    assert_eq!(read_note(&sandbox).await, "new");
    sleep(MAX_LIFETIME + SECOND).await;
    assert_eq!(server.resume_and_read(&sandbox.id).await, "old");
}

#[tokio::test(start_paused = true)]
async fn a_killed_sandbox_does_not_come_back() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    copy_tree(&server.stored_dir(&sandbox), &server.stored_dir(&sandbox).with_extension("old"));
    sandbox.kill().await.unwrap();
    assert!(server.sandboxes.find(&sandbox.id).is_none());
    assert!(server.after_crash().await.sandboxes.all().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_retention_does_not_count_while_a_sandbox_runs() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle { retention: Some(30), ..Lifecycle::default() }).await;
    sleep(50 * SECOND).await;
    let next = server.after_crash().await;
    sleep(29 * SECOND).await;
    assert!(next.sandboxes.find(&sandbox.id).is_some());
    sleep(2 * SECOND).await;
    assert_eq!(next.stored_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn settings_that_change_after_a_resume_outlive_a_crash() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle { retention: Some(30), ..Lifecycle::default() }).await;
    sandbox.set_retention(None).await.unwrap();
    sandbox.set_network(EgressRules { internet: Some(false), ..EgressRules::default() }).await.unwrap();
    let record = server.after_crash().await.sandboxes.find(&sandbox.id).unwrap().record();
    assert_eq!((record.lifecycle.retention, record.requested.egress.internet), (None, Some(false)));
}

#[tokio::test(start_paused = true)]
async fn a_version_1_record_resumes_and_is_paused_again_at_its_timeout() {
    let server = TestServer::new().await;
    let sandbox = server.create_resumed(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    server.edit_stored(&sandbox, |stored| {
        stored["version"] = 1.into();
        stored.as_object_mut().unwrap().remove("stored_at").unwrap();
        stored["record"].as_object_mut().unwrap().remove("paused_before").unwrap();
    });
    let next = server.after_crash().await;
    assert_eq!(next.resume_and_read(&sandbox.id).await, "new");
    sleep(MINUTE + SECOND).await;
    assert_eq!(next.resume_and_read(&sandbox.id).await, "new");
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_each_sandbox_runs_on_with_its_time_and_its_lifecycle() {
    let server = TestServer::new().await;
    let plain = server.create(Lifecycle::default()).await;
    let pausing = server.create(AUTO_PAUSE).await;
    write_note(&plain, "kept").await;
    sleep(20 * SECOND).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(2 * MINUTE));
    let next = server.restart(60 * MINUTE).await;
    assert!(server.backend.guests().is_empty());
    assert_eq!(plain.wake().await.unwrap_err().code(), "overloaded");

    let [found, pausing] = [&plain, &pausing].map(|sandbox| next.sandboxes.find(&sandbox.id).unwrap());
    assert_eq!(found.state(), ReportedState::Running);
    sleep(39 * SECOND).await;
    assert_eq!((read_note(&found).await.as_str(), next.backend.attempts(Operation::Restore)), ("kept", 2));
    let record = found.record();
    assert!(record.granted.memory_kept && record.rolled_back_to.is_none());
    assert_eq!(record.access_token, plain.record().access_token);
    sleep(2 * SECOND).await;
    assert_eq!((found.state(), pausing.state()), (ReportedState::Gone, ReportedState::Paused));
    assert_eq!(next.stored_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_restart_does_not_renew_the_maximum_lifetime() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sleep(50 * SECOND).await;
    let found = server.restart(MINUTE).await.sandboxes.find(&sandbox.id).unwrap();
    assert!(!found.connect(MAX_LIFETIME, true).await.unwrap());
    assert_eq!(found.record().end_at - now_millis(), 550_000);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_cannot_be_woken_keeps_its_time_until_it_can() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    let next = server.restart(SECOND).await;
    next.backend.script(Operation::Restore, Behavior::Fail);
    sleep(2 * MINUTE).await;
    assert!(next.backend.attempts(Operation::Restore) < 10);
    next.backend.script(Operation::Restore, Behavior::Succeed);
    let found = next.sandboxes.find(&sandbox.id).unwrap();
    assert!(found.wake().await.unwrap().is_some());
    assert_eq!(found.record().end_at - now_millis(), 60_000);
}

#[tokio::test(start_paused = true)]
async fn a_crash_after_a_restart_keeps_what_the_stop_stored_and_a_longer_timeout() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    write_note(&sandbox, "kept").await;
    let next = server.restart(SECOND).await;
    sleep(SECOND).await;
    next.sandboxes.find(&sandbox.id).unwrap().set_timeout(5 * MINUTE).await.unwrap();
    let last = next.after_crash().await;
    let found = last.sandboxes.find(&sandbox.id).unwrap();
    found.wake().await.unwrap();
    assert_eq!((read_note(&found).await.as_str(), found.record().end_at - now_millis()), ("kept", 300_000));
}

#[tokio::test(start_paused = true)]
async fn a_stop_stores_a_sandbox_that_was_being_created() {
    let server = TestServer::new().await;
    let original = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Restore, Behavior::SucceedAfter(10 * SECOND));
    let (forks, next) = tokio::join!(
        server.sandboxes.fork(original, 1, MINUTE, None),
        sleep(SECOND).then(|()| server.restart(SECOND))
    );
    assert!(next.sandboxes.find(&forks.unwrap()[0].as_ref().unwrap().id).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stop_on_a_slow_disk_stores_eight_sandboxes_at_a_time() {
    let backend = FakeBackend::default();
    let runner = Runner::fake(&backend, Capacity::ONE).await;
    let principals = Principals::for_command_line(Default::default());
    let home = Arc::new(tempfile::tempdir().unwrap());
    let settings = LongLivedSettings::default();
    let sandboxes = LongLivedSandboxes::start(runner, Arc::clone(&principals), home.path(), settings);
    let server = TestServer { backend, sandboxes, principals, home };
    for _ in 0..9 {
        server.create(Lifecycle::default()).await;
    }
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(2 * MINUTE));
    let (unstored, begun) = tokio::join!(server.sandboxes.stop(StopMode::Suspend), async {
        sleep(MINUTE).await;
        server.backend.attempts(Operation::Checkpoint)
    });
    assert_eq!((begun, unstored.len(), server.stored_count()), (8, 0, 9));
}

#[tokio::test(start_paused = true)]
async fn a_stop_names_what_it_cannot_store_and_leaves_the_older_copy() {
    let server = TestServer::new().await;
    let resumed = server.create_resumed(Lifecycle::default()).await;
    let fresh = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::Fail);
    let mut ids = [resumed.id.clone(), fresh.id.clone()];
    ids.sort();
    assert_eq!(server.sandboxes.stop(StopMode::Suspend).await, ids);
    let next = server.sibling().await;
    assert!(next.sandboxes.find(&fresh.id).is_none());
    assert_eq!(next.resume_and_read(&resumed.id).await, "old");
}

#[tokio::test(start_paused = true)]
async fn a_private_server_ends_its_own_and_leaves_those_of_others() {
    let server = TestServer::new().await;
    let untouched = server.create(Lifecycle::default()).await;
    let borrowed = server.create(Lifecycle::default()).await;
    server.sandboxes.stop(StopMode::Suspend).await;

    let private = server.sibling().await;
    sleep(2 * MINUTE).await;
    private.sandboxes.find(&borrowed.id).unwrap().wake().await.unwrap();
    let own = private.create(Lifecycle::default()).await;
    let paused_before = private.create_resumed(Lifecycle::default()).await;
    assert_eq!(private.sandboxes.stop(StopMode::End).await, [""; 0]);

    let next = server.sibling().await;
    let states = [untouched, borrowed, own, paused_before]
        .map(|sandbox| next.sandboxes.find(&sandbox.id).map(|found| found.state()));
    let running = Some(ReportedState::Running);
    assert_eq!(states, [running, running, None, Some(ReportedState::Paused)]);
}

#[tokio::test(start_paused = true)]
async fn revoking_a_key_stores_its_sandboxes_until_it_is_purged() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    let owner = &sandbox.record().owner;
    server.sandboxes.revoke(owner, false).await.unwrap();
    sleep(MAX_LIFETIME).await;
    assert_eq!((sandbox.state(), server.backend.guests().len()), (ReportedState::Paused, 0));
    server.sandboxes.revoke(owner, true).await.unwrap();
    assert_eq!(server.stored_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_is_evicted_for_memory_is_woken_by_calls_and_times_out_as_before() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    write_note(&sandbox, "kept").await;
    let connection = sandbox.connection().unwrap();
    sandbox.evict();
    sleep(30 * SECOND).await;
    assert!(server.backend.guests().is_empty() && connection.eviction_cause().is_some());

    let calls = (0..2 * handle::MAX_QUEUED).map(|_| sandbox.connection_with_auto_resume());
    assert!(futures_util::future::join_all(calls).await.into_iter().all(|call| call.unwrap().is_some()));
    assert_eq!(read_note(&sandbox).await, "kept");
    sandbox.evict();
    sleep(31 * SECOND).await;
    assert_eq!((sandbox.state(), server.stored_count()), (ReportedState::Gone, 0));
}

#[tokio::test(start_paused = true)]
async fn a_server_follows_what_another_does_to_a_sandbox_that_it_does_not_hold() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.pause(true).await.unwrap();
    let other = server.sibling().await;
    assert_eq!(other.sandboxes.find(&sandbox.id).unwrap().state(), ReportedState::Paused);

    sandbox.connect(MINUTE, true).await.unwrap();
    write_note(&sandbox, "new").await;
    assert_eq!(server.sandboxes.stop(StopMode::Suspend).await, [""; 0]);
    let found = other.sandboxes.find(&sandbox.id).unwrap();
    assert_eq!(found.state(), ReportedState::Running);
    assert!(found.wake().await.unwrap().is_some());
    assert_eq!(read_note(&found).await, "new");

    assert_eq!(server.sandboxes.find(&sandbox.id).unwrap().state(), ReportedState::Running);
    found.pause(true).await.unwrap();
    assert_eq!(server.sandboxes.find(&sandbox.id).unwrap().state(), ReportedState::Paused);
}

#[tokio::test(start_paused = true)]
async fn a_suspended_sandbox_with_shares_is_paused_by_a_revocation_but_not_by_its_owner() {
    let server = TestServer::new().await;
    let plain = server.create(Lifecycle::default()).await;
    let sharing = server.create(Lifecycle::default()).await;
    server.sandboxes.stop(StopMode::Suspend).await;
    server.edit_stored(&sharing, |stored| stored["kept"]["has_shares"] = true.into());

    let next = server.sibling().await;
    let [plain, sharing] = [&plain, &sharing].map(|sandbox| next.sandboxes.find(&sandbox.id).unwrap());
    assert!(plain.pause(true).await.unwrap());
    assert_eq!(sharing.pause(true).await.unwrap_err().code(), "cannot_keep");
    assert!(sharing.state() == ReportedState::Running && sharing.record().pause_at_timeout().is_none());
    next.sandboxes.revoke(&sharing.record().owner, false).await.unwrap();
    assert_eq!(sharing.state(), ReportedState::Paused);
}
