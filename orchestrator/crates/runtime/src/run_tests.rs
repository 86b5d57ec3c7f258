//! Whole runs on the fake backend. The clock is paused, so no test waits.

use std::sync::Arc;
use std::time::Duration;

use flashpan_backend::Stdin;
use flashpan_backend::fake::{FakeBackend, FakeExit, Operation};
use flashpan_types::policy::{Limits, Policy, RunSpec};
use flashpan_types::{Status, language};
use tokio::time::{Instant, sleep};

use crate::{Capacity, CellPurpose, Cells, Principal, Queueing, Runner, RuntimeError};

const SECOND: Duration = Duration::from_secs(1);

fn caller(id: &str) -> Arc<Principal> {
    Arc::new(Principal::operator(id.into(), Arc::default()))
}

fn spec() -> RunSpec {
    RunSpec::new(language::python(), b"pass".into(), Limits::default(), Policy::default()).unwrap()
}

fn programs_that_take(duration: Duration) -> FakeBackend {
    FakeBackend::default().with_program(move |_| FakeExit { duration, ..FakeExit::default() })
}

/// Runs one program, and returns its status and its output.
async fn run(runner: &Runner, stdin: &[u8]) -> Result<(Status, Vec<u8>), RuntimeError> {
    let mut admitted = runner.admit(&caller("a"), None, spec(), Queueing::Bounded).await?;
    let mut output = Vec::new();
    let outcome = admitted.execute(Stdin::Bytes(stdin.into()), &mut |_, bytes| output.extend(bytes)).await?;
    Ok((outcome.status, output))
}

#[tokio::test(start_paused = true)]
async fn input_and_output_larger_than_a_window_arrive_whole_and_the_sandbox_is_destroyed() {
    let backend = FakeBackend::default();
    let runner = Runner::fake(&backend, Capacity::ONE).await;
    let stdin = vec![b'x'; 1 << 20];
    assert!(run(&runner, &stdin).await.unwrap() == (Status::Ok, stdin));
    assert!(backend.guests().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_program_that_outlasts_its_limit_times_out() {
    let runner = Runner::fake(&programs_that_take(3600 * SECOND), Capacity::ONE).await;
    assert_eq!(run(&runner, b"").await.unwrap().0, Status::Timeout);
}

#[tokio::test(start_paused = true)]
async fn runs_beyond_the_slots_wait_and_those_beyond_the_queue_are_refused() {
    let runner = Runner::fake(&programs_that_take(SECOND), Capacity { queued: 1, ..Capacity::ONE }).await;
    let started = Instant::now();
    let (first, second, third) = tokio::join!(run(&runner, b""), run(&runner, b""), run(&runner, b""));
    assert!(matches!((first, second, third), (Ok(_), Ok(_), Err(RuntimeError::QueueFull))));
    assert_eq!(started.elapsed().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_job_reuses_its_sandbox_and_yields_its_slot_to_a_waiting_run() {
    let backend = programs_that_take(SECOND / 4);
    let runner = Runner::fake(&backend, Capacity::ONE).await;
    let started = Instant::now();
    let job = async {
        let mut cells = Cells::for_job(&runner, &caller("a"), runner.scheduler.default_tier());
        for _ in 0..40 {
            cells.run(CellPurpose::Program, &spec(), b"").await.unwrap();
        }
    };
    let request = async {
        sleep(SECOND / 8).await;
        run(&runner, b"").await.unwrap();
        started.elapsed()
    };
    let ((), answered_after) = tokio::join!(job, request);
    assert!(answered_after < 2 * SECOND, "{answered_after:?}");
    // The run takes the pool's first sandbox. The job has one sandbox before the run, and one after it.
    assert_eq!(backend.attempts(Operation::Create), 3);
}
