//! Running a job's samples, on as many workers as the scheduler gives it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use super::formats::Problem;
use super::grader::wait_for_room;
use super::intake::Problems;
use super::store::Sample;
use super::{Batch, Grader, GradingContext, Row, State, Store, Verdict};

/// Results are written together, this often. A crash loses no more, and those samples run again.
const FLUSH: Duration = Duration::from_millis(100);
const UNWRITTEN: usize = 4096;

/// So many in a row say that the host is at fault, and that the rest would fail too.
pub const MAX_FAILURES_IN_A_ROW: usize = 50;

/// The samples that have no result yet, in input order.
struct Feed {
    store: Store,
    ahead: VecDeque<Sample>,
    next: u64,
    problems: Problems,
}

impl Feed {
    fn take(&mut self, batch: &Batch) -> Result<Option<(Sample, Arc<Problem>)>> {
        if self.ahead.is_empty() {
            self.ahead = self.store.pending(self.next)?.into();
        }
        let Some(sample) = self.ahead.pop_front() else { return Ok(None) };
        self.next = sample.index + 1;
        let problem = self.problems.get(sample.problem, &self.store, &batch.order.options)?;
        Ok(Some((sample, problem)))
    }

    fn is_quick(&self) -> bool {
        self.ahead.front().is_some_and(|sample| self.problems.cached(sample.problem).is_some())
    }
}

/// Returns once the job has ended or been suspended. Dropped, it leaves the job to be resumed.
pub async fn run(batch: &Arc<Batch>, context: &GradingContext) -> Result<()> {
    let mut record = batch.watch();
    let graded = tokio::select! {
        graded = grade(batch, context) => graded,
        _ = record.wait_for(|record| record.is_idle) => return Ok(()),
    };
    block_in_place(|| match &graded {
        Ok(()) => batch.end(State::Done, None),
        Err(error) => batch.end(State::Failed, Some(format!("{error:#}"))),
    })?;
    graded
}

async fn grade(batch: &Arc<Batch>, context: &GradingContext) -> Result<()> {
    let feed = Feed {
        store: block_in_place(|| batch.store())?,
        ahead: VecDeque::new(),
        next: 0,
        problems: Problems::default(),
    };
    let (feed, (sender, mut results), mut workers) =
        (Arc::new(Mutex::new(feed)), mpsc::channel(UNWRITTEN), JoinSet::new());
    for _ in 0..context.runner.scheduler.capacity().workers {
        workers.spawn(work(Arc::clone(batch), context.clone(), Arc::clone(&feed), sender.clone()));
    }
    drop(sender);
    let (mut fresh, mut failures) = (Vec::<(u64, Row)>::new(), 0);
    loop {
        let is_last = tokio::select! {
            ended = workers.join_next() => ended.transpose()?.transpose()?.is_none(),
            () = sleep(FLUSH) => false,
        };
        fresh.extend(std::iter::from_fn(|| results.try_recv().ok()));
        if !fresh.is_empty() {
            while let Err(error) = block_in_place(|| batch.add(&fresh)) {
                wait_for_room(&context.disk).await.then_some(()).ok_or(error)?;
            }
        }
        for (_, row) in fresh.drain(..) {
            failures = if row.get("verdict")? == Some(Verdict::InternalError) { failures + 1 } else { 0 };
            ensure!(
                failures < MAX_FAILURES_IN_A_ROW,
                "gave up after {failures} samples in a row were {}",
                row.text("result")?
            );
        }
        if is_last {
            return Ok(());
        }
    }
}

async fn work(
    batch: Arc<Batch>,
    context: GradingContext,
    feed: Arc<Mutex<Feed>>,
    results: mpsc::Sender<(u64, Row)>,
) -> Result<()> {
    let order = &batch.order;
    let mut grader =
        Grader::new(&context, context.runner.scheduler.resolve_tier(order.options.tier)?, &order.key);
    let take = || {
        let quick = feed.try_lock().ok().filter(|feed| feed.is_quick()).map(|mut feed| feed.take(&batch));
        quick.unwrap_or_else(|| {
            block_in_place(|| feed.lock().unwrap_or_else(PoisonError::into_inner).take(&batch))
        })
    };
    while let Some((sample, problem)) = take()? {
        let graded = grader.grade(&problem, &sample.row, &order.options).await;
        let row = graded.unwrap_or_else(|error| Verdict::InternalError.row(&error.to_string()));
        results.send((sample.index, row)).await?;
    }
    Ok(())
}
