//! The limits on places, stored copies and waiting requests.

use std::time::SystemTime;

use super::*;

impl TestServer {
    async fn create_paused(&self) -> Arc<LongLivedSandbox> {
        let sandbox = self.create(Lifecycle::default()).await;
        write_note(&sandbox, "kept").await;
        sandbox.pause(true).await.unwrap();
        sleep(SECOND).await;
        sandbox
    }
}

#[tokio::test(start_paused = true)]
async fn the_sandbox_that_was_frozen_first_gives_up_its_place_and_keeps_its_files() {
    let server = TestServer::keeping_files().await;
    let mut paused = Vec::new();
    for _ in 0..5 {
        paused.push(server.create_paused().await);
    }
    let kept: Vec<_> = paused.iter().map(|sandbox| sandbox.record().granted.memory_kept).collect();
    assert_eq!(kept, [false, true, true, true, true]);
    paused[0].connect(MINUTE, true).await.unwrap();
    assert_eq!(
        (read_note(&paused[0]).await.as_str(), paused[0].record().granted.memory_kept),
        ("kept", false)
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_store_counts_a_kept_copy_and_takes_its_replacement_and_a_stop() {
    let server = TestServer::new().await;
    let resumed = server.create_paused().await;
    resumed.connect(MINUTE, true).await.unwrap();
    for _ in 0..5 {
        server.create_paused().await;
    }
    let seventh = server.create(Lifecycle::default()).await;
    assert_eq!(seventh.pause(true).await.unwrap_err().code(), "overloaded");
    assert!(resumed.pause(true).await.unwrap());
    assert_eq!((server.sandboxes.stop(StopMode::Suspend).await.len(), server.stored_count()), (0, 7));
}

#[tokio::test(start_paused = true)]
async fn requests_whose_callers_hang_up_do_not_pile_up_and_leave_room_for_a_kill() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    server.backend.script(Operation::Checkpoint, Behavior::SucceedAfter(30 * SECOND));
    for _ in 0..handle::MAX_QUEUED {
        timeout(Duration::from_millis(1), sandbox.pause(true)).await.unwrap_err();
    }
    assert_eq!(sandbox.pause(true).await.unwrap_err().code(), "overloaded");
    sandbox.kill().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_on_a_hung_agent_do_not_keep_its_sandbox_alive() {
    let server = TestServer::keeping_files().await;
    let sandbox = server.create(Lifecycle::default()).await;
    sandbox.set_timeout(MAX_LIFETIME).await.unwrap();
    server.backend.guests()[0].hang();
    for _ in 0..100 {
        let _ = timeout(SECOND, server.sandboxes.fork(Arc::clone(&sandbox), 1, MINUTE, None)).await;
        sleep(SECOND / 10).await;
    }
    assert_eq!(sandbox.state(), ReportedState::Gone);
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_found_without_reading_the_store_again_until_that_changes() {
    let server = TestServer::new().await;
    let sandbox = server.create(Lifecycle::default()).await;
    let owner = &sandbox.record().owner;
    let snapshot = server.sandboxes.snapshot(Arc::clone(&sandbox), Some("mine".into()), None).await.unwrap();
    let store = server.home.path().join("snapshots");
    std::fs::File::open(&store).unwrap().set_modified(SystemTime::now() - MINUTE).unwrap();
    assert_eq!(server.sandboxes.snapshot_id("mine", owner).as_ref(), Some(&snapshot.id));

    std::fs::write(store.join(&snapshot.id).join("sandbox.json"), "unreadable").unwrap();
    assert_eq!(server.sandboxes.snapshot_id("mine", owner).as_ref(), Some(&snapshot.id));
    assert_eq!(server.sandboxes.snapshot_id(&snapshot.id, &"another".into()), None);

    std::fs::remove_dir_all(store.join(&snapshot.id)).unwrap();
    assert_eq!(server.sandboxes.snapshot_id("mine", owner), None);
}
