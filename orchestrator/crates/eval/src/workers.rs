//! Runs a job: workers take its samples from one queue, and one task stores their results.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use flashpan_host::lock;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use crate::formats::Problem;
use crate::grader::{Grader, GradingContext, RETRY_INTERVAL};
use crate::job::LocalJob;
use crate::job_record::JobState;
use crate::options::JobOptions;
use crate::row::Row;
use crate::sample_queue::SampleQueue;
use crate::store::StoredSample;
use crate::verdict::Verdict;

/// Results are stored together, this often. A crash loses only the unstored ones, and their samples run again.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// Workers wait while this many results have yet to be stored.
const MAX_UNSTORED_RESULTS: usize = 4096;

/// A job fails after this many internal errors in a row, which show that the host is at fault and that the remaining
/// samples would fail too.
pub const MAX_INTERNAL_ERRORS_IN_A_ROW: usize = 50;

/// Grades every sample of `job` that has no result, and then ends the job as done or failed.
///
/// Returns early if the job is cancelled or suspended. Dropping the future leaves the job to be resumed.
pub fn run_job<'a>(job: &'a Arc<LocalJob>, context: &'a GradingContext) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let mut record = job.watch();
        let graded = tokio::select! {
            graded = grade_pending_samples(job, context) => graded,
            _ = record.wait_for(|record| record.is_idle) => return Ok(()),
        };
        block_in_place(|| match &graded {
            Ok(()) => job.end(JobState::Done, None),
            Err(error) => job.end(JobState::Failed, Some(format!("{error:#}"))),
        })?;
        graded
    })
}

/// Starts the workers, and stores their results until the last worker has ended.
async fn grade_pending_samples(job: &Arc<LocalJob>, context: &GradingContext) -> Result<()> {
    let store = with_room(context, || block_in_place(|| job.open_store())).await?;
    let queue = Arc::new(Mutex::new(SampleQueue::new(store)));
    let (sender, mut receiver) = mpsc::channel(MAX_UNSTORED_RESULTS);
    let mut workers = JoinSet::new();
    for worker in 0..context.runner.scheduler.capacity().workers {
        workers.spawn(run_worker(
            worker,
            Arc::clone(job),
            context.clone(),
            Arc::clone(&queue),
            sender.clone(),
        ));
    }
    drop(sender);

    let mut results = Vec::new();
    let mut internal_errors = InternalErrorStreak::default();
    let mut has_workers = true;
    while has_workers {
        tokio::select! {
            ended = workers.join_next() => match ended {
                Some(joined) => joined??,
                None => has_workers = false,
            },
            () = sleep(FLUSH_INTERVAL) => {}
        }
        while let Ok(result) = receiver.try_recv() {
            results.push(result);
        }
        if !results.is_empty() {
            with_room(context, || block_in_place(|| job.add_results(&results))).await?;
        }
        for (_, fields) in results.drain(..) {
            internal_errors.observe(&fields)?;
        }
    }
    Ok(())
}

/// Grades samples from the queue until it is empty, and sends each sample's index with its result's fields.
async fn run_worker(
    worker: usize,
    job: Arc<LocalJob>,
    context: GradingContext,
    queue: Arc<Mutex<SampleQueue>>,
    results: mpsc::Sender<(u64, Row)>,
) -> Result<()> {
    let options = &job.submission.options;
    let tier = context.runner.scheduler.resolve_tier(options.tier)?;
    let mut grader = Grader::new(&context, tier, &job.submission.owner);
    while let Some((sample, problem)) = with_room(&context, || next_sample(&queue, worker, options)).await? {
        let fields = match grader.grade(&problem, &sample.row, options).await {
            Ok(fields) => fields,
            Err(error) => grader.ungraded_fields(&problem, &sample.row, options, &error.to_string()),
        };
        results.send((sample.index, fields)).await?;
    }
    Ok(())
}

/// Tries an operation on the job's database until the disk has room for it. Even opening or reading one can need some.
///
/// So a full disk holds a job up, and neither fails a sample nor loses a result.
async fn with_room<T>(context: &GradingContext, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match operation() {
            Err(error) if context.is_for_lack_of_disk(&error) => {}
            done => return done,
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Takes the next sample, and pays for `block_in_place` only if that could wait for the lock or the database.
fn next_sample(
    queue: &Mutex<SampleQueue>,
    worker: usize,
    options: &JobOptions,
) -> Result<Option<(StoredSample, Arc<Problem>)>> {
    if let Ok(mut queue) = queue.try_lock()
        && let Some(next) = queue.pop_from_memory(worker)
    {
        return Ok(Some(next));
    }
    block_in_place(|| lock(queue).pop(worker, options))
}

/// An `InternalErrorStreak` counts the latest results that were all internal errors.
#[derive(Default)]
struct InternalErrorStreak {
    length: usize,
}

impl InternalErrorStreak {
    /// Counts one more result, and fails if the job should now give up.
    fn observe(&mut self, fields: &Row) -> Result<()> {
        let is_internal_error = fields.get("verdict")? == Some(Verdict::InternalError);
        self.length = if is_internal_error { self.length + 1 } else { 0 };
        ensure!(
            self.length < MAX_INTERNAL_ERRORS_IN_A_ROW,
            "gave up after {} samples in a row were {}",
            self.length,
            fields.text("result")?
        );
        Ok(())
    }
}
