//! Grades one job's samples for one worker, in sandboxes that are kept from one sample to the next.

use std::sync::Arc;
use std::time::Duration;

use flashpan_host::file_lock::LockHeld;
use flashpan_host::shortage::Shortage;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_runtime::{Cells, Principal, Principals, Runner, RuntimeError};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use crate::empty_sample;
use crate::evidence::Evidence;
use crate::formats::Problem;
use crate::judge::{JudgeSpec, judge};
use crate::options::{Isolate, JobOptions};
use crate::row::Row;
use crate::verdict::{Judgement, Verdict};

/// A job that is held up, for example by a full disk, tries again this often.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A `GradingContext` holds the parts of the runtime that grading a job uses.
#[derive(Debug, Clone)]
pub struct GradingContext {
    pub runner: Runner,
    /// A job's owner is looked up for each sample, so that a change to a key binds its running jobs.
    pub principals: Arc<Principals>,
    pub disk: DiskReserve,
}

impl GradingContext {
    /// Says whether the home's disk has less free space than the server keeps in reserve.
    pub(crate) fn is_disk_full(&self) -> bool {
        self.disk.check_home(0).is_err()
    }

    /// Says whether `error` is a full disk's doing. The disk may have room again by now, as it has once a checkpoint
    /// that filled it has been discarded, so the error's own kind counts too.
    pub(crate) fn is_for_lack_of_disk(&self, error: &anyhow::Error) -> bool {
        let database_error = error.downcast_ref().and_then(rusqlite::Error::sqlite_error);
        let is_database_full = database_error.is_some_and(|error| {
            matches!(error.extended_code, rusqlite::ffi::SQLITE_FULL | rusqlite::ffi::SQLITE_IOERR_SHMSIZE)
        });
        is_database_full || Shortage::of(error.as_ref()) == Some(Shortage::DiskSpace) || self.is_disk_full()
    }
}

/// A `Grader` grades samples one after another, on behalf of one job's owner.
#[derive(Debug)]
pub struct Grader {
    context: GradingContext,
    tier: Tier,
    owner: OwnerId,
    /// These hold the worker's slot and its sandboxes between samples.
    cells: Option<Cells>,
    /// This keeps the last sample's compiled tests alive for the next, which is often of the same problem.
    last_spec: Option<JudgeSpec>,
}

impl Grader {
    /// Returns a grader that holds no slot until its first sample.
    pub fn new(context: &GradingContext, tier: Tier, owner: &OwnerId) -> Grader {
        Grader { context: context.clone(), tier, owner: owner.clone(), cells: None, last_spec: None }
    }

    /// Gives up the slot and destroys the sandboxes. The next sample gets new ones.
    pub fn release_slot(&mut self) {
        self.cells = None;
    }

    /// Grades one sample, and returns the fields that its result row adds to the sample's own.
    ///
    /// This waits as long as it takes for a transient error to clear, for room on the disk, for the audit log's lock, and
    /// for the operator to repair an owner that is unknown or whose ceilings cannot be applied.
    pub fn grade<'a>(
        &'a mut self,
        problem: &'a Problem,
        sample: &'a Row,
        options: &'a JobOptions,
    ) -> BoxFuture<'a, Result<Row, RuntimeError>> {
        Box::pin(async move {
            loop {
                if let Ok(owner) = self.context.principals.resolve(&self.owner)
                    && let Ok(rules) = owner.rules()
                    && !self.context.is_disk_full()
                {
                    if empty_sample::is_empty(sample) {
                        return Ok(empty_sample::result_fields(
                            problem,
                            &problem.judge_spec(sample, options, rules)?,
                        ));
                    }
                    match self.judge_sample(&owner, problem, sample, options).await {
                        Ok(judgement) => {
                            let mut fields = judgement.result_fields(problem.case_count());
                            problem.add_evalplus_statuses(&judgement.cases, &mut fields);
                            return Ok(fields);
                        }
                        Err(error) if !self.is_worth_retrying(&error) => return Err(error),
                        Err(_) => {}
                    }
                }
                // Others may use the slot while an image is built, or room is made.
                self.release_slot();
                sleep(RETRY_INTERVAL).await;
            }
        })
    }

    /// Returns the fields for a sample that could not be graded, with the evidence that its verdict would have had.
    pub fn ungraded_fields(
        &self,
        problem: &Problem,
        sample: &Row,
        options: &JobOptions,
        reason: &str,
    ) -> Row {
        let mut fields = Verdict::InternalError.result_fields(reason);
        let owner = self.context.principals.resolve(&self.owner).ok();
        let spec = owner.and_then(|owner| problem.judge_spec(sample, options, owner.rules().ok()?).ok());
        let evidence = match spec {
            Some(spec) => Some(spec.evidence()),
            None => (!problem.has_test_code()).then_some(Evidence::Outputs),
        };
        if let Some(evidence) = evidence {
            evidence.add_to(&mut fields);
        }
        fields
    }

    async fn judge_sample(
        &mut self,
        owner: &Arc<Principal>,
        problem: &Problem,
        sample: &Row,
        options: &JobOptions,
    ) -> Result<Judgement, RuntimeError> {
        // Cells keep the limits that their caller had when they were opened, so a changed key needs new ones.
        if self.cells.as_ref().is_some_and(|cells| !Arc::ptr_eq(cells.caller(), owner)) {
            self.cells = None;
        }
        let cells = self.cells.get_or_insert_with(|| Cells::for_job(&self.context.runner, owner, self.tier));
        if options.isolate.is_some_and(|isolate| isolate != Isolate::Rewind) {
            cells.disable_rewinding();
        }
        let spec = problem.judge_spec(sample, options, cells.rules()?)?;
        problem.check_modules(cells, options).await?;
        let judged = judge(cells, self.last_spec.insert(spec)).await;
        if options.isolate == Some(Isolate::Sandbox) {
            cells.discard_sandboxes();
        }
        judged
    }

    fn is_worth_retrying(&self, error: &RuntimeError) -> bool {
        let is_log_held_up = matches!(
            error,
            RuntimeError::AuditLogFailed(cause) if cause.is::<LockHeld>() || self.context.is_for_lack_of_disk(cause)
        );
        is_log_held_up
            || error.is_transient()
            || matches!(error, RuntimeError::DiskFull(_))
            || self.context.is_disk_full()
    }
}
