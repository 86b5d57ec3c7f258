//! Reads the body of `POST /jobs` into a staged job.
//!
//! The body is JSON Lines, and may be compressed:
//!
//! ```text
//!   {"options": {…}}    optional, and only as the first line
//!   {"problem": {…}}
//!   {"sample": {…}}     anywhere after its problem
//! ```

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashpan_image::compression::decompress;
use flashpan_runtime::{Cells, Permit, Principal, RuntimeError};
use flashpan_types::policy::{InvalidRequest, Tier};

use crate::error::{InvalidLine, JobError, invalid_field};
use crate::grader::GradingContext;
use crate::intake::{Intake, JOB_TOO_LARGE, StagedJob};
use crate::module_needs::UnmetNeed;
use crate::options::JobOptions;
use crate::row::Row;
use crate::row_reader::RowReader;

/// `UploadOptions` are what a request to submit a job says outside its body.
#[derive(Debug, Clone)]
pub struct UploadOptions {
    pub idempotency_key: Option<String>,
    /// The upload is read until this many lines have been refused.
    pub max_errors: usize,
}

impl Default for UploadOptions {
    fn default() -> UploadOptions {
        UploadOptions { idempotency_key: None, max_errors: 1 }
    }
}

/// Reads and checks a whole upload, staging it below `root`. Returns the staged job and the tier that it will run on.
///
/// This blocks until the caller has sent the last line. The line in hand counts against `row_permit`.
pub fn read_upload(
    body: impl Read,
    root: &Path,
    context: &GradingContext,
    caller: &Principal,
    upload: UploadOptions,
    row_permit: Permit,
) -> Result<(StagedJob, Tier), JobError> {
    let body = decompress(body)
        .map_err(|error| RuntimeError::from(invalid_field(format!("the body cannot be read: {error:#}"))))?;
    let mut reader = RowReader::counted(body, row_permit);
    let mut next = read_line(&mut reader)?;

    let mut options = JobOptions::default();
    if let Some(first) = next.take_if(|line| line.has("options") && line.names().count() == 1) {
        options = first.require("options").map_err(|error| at_line(reader.line, error.into()))?;
        next = read_line(&mut reader)?;
    }
    let tier = context.runner.scheduler.resolve_tier(options.tier)?;
    options.tier = Some(tier);

    let mut intake = Intake::begin(root, options, Some(caller.rules()?), context.disk.clone())?;
    add_lines(&mut intake, next, &mut reader, upload.max_errors)?;
    Ok((intake.finish(caller.id(), upload.idempotency_key)?, tier))
}

/// Refuses the lines of up to `max_errors` problems whose image lacks a module that they need.
///
/// If this host cannot search the image now, the upload is not held up. Each problem is checked again as it is graded.
pub async fn check_modules(
    staged: &StagedJob,
    context: &GradingContext,
    caller: &Arc<Principal>,
    tier: Tier,
    max_errors: usize,
) -> Result<(), JobError> {
    if staged.module_needs.is_empty() {
        return Ok(());
    }
    let search = async {
        let mut cells = Cells::for_request(&context.runner, caller, Some(tier))?;
        staged.module_needs.find_unmet(&mut cells, max_errors).await
    };
    let unmet = match search.await {
        Ok(unmet) => unmet,
        // The search would fail in this way for each problem. But another node may have an image that this one lacks.
        Err(RuntimeError::Invalid(fault)) if fault.code != "unknown_image" => {
            return Err(RuntimeError::Invalid(fault).into());
        }
        Err(error) => {
            tracing::info!("the modules that job {} needs are looked for later, because {error}", staged.id);
            return Ok(());
        }
    };
    let mut refused = Vec::new();
    for UnmetNeed { problem_id, error, .. } in unmet {
        let position = usize::try_from(problem_id - 1).map_err(anyhow::Error::from)?;
        refused.push(InvalidLine { line: staged.problem_lines[position], error });
    }
    if refused.is_empty() { Ok(()) } else { Err(JobError::InvalidLines(refused)) }
}

/// Adds the line in hand and all that follow it. Fails at the end, or at `max_errors`, if any of them was refused.
fn add_lines(
    intake: &mut Intake,
    mut next: Option<Row>,
    reader: &mut RowReader<impl Read>,
    max_errors: usize,
) -> Result<(), JobError> {
    let mut refused = Vec::new();
    while let Some(line) = next {
        match add_line(intake, &line).map_err(|error| at_line(reader.line, error)) {
            Ok(()) => intake.note_problem_line(reader.line),
            Err(JobError::InvalidLines(lines)) => refused.extend(lines),
            Err(other) => return Err(other),
        }
        if refused.len() >= max_errors {
            break;
        }
        next = reader.read().unwrap_or_else(|error| {
            // After a row that cannot be read, there is no telling where the next one starts.
            refused.push(InvalidLine { line: reader.line, error });
            None
        });
    }
    if refused.is_empty() { Ok(()) } else { Err(JobError::InvalidLines(refused)) }
}

fn read_line(reader: &mut RowReader<impl Read>) -> Result<Option<Row>, JobError> {
    reader.read().map_err(|error| at_line(reader.line, error.into()))
}

fn add_line(intake: &mut Intake, line: &Row) -> Result<()> {
    match (line.names().count(), line.object("problem")?, line.object("sample")?) {
        (1, Some(problem), _) => intake.add_problem(&problem),
        (1, _, Some(sample)) => intake.add_samples(sample),
        _ => Err(invalid_field(
            r#"a line must be {"problem": {…}} or {"sample": {…}}; only the first may be {"options": {…}}"#,
        )
        .into()),
    }
}

/// Adds the line's number to an error that is the caller's to correct.
fn at_line(line: u64, error: anyhow::Error) -> JobError {
    match error.downcast::<InvalidRequest>() {
        // The line that takes a job over its limit is no more at fault than the others.
        Ok(error) if error.code == JOB_TOO_LARGE => {
            JobError::Refused(error.prefixed(format!("line {line}")).into())
        }
        Ok(error) => JobError::InvalidLines(vec![InvalidLine { line, error }]),
        Err(other) => other.into(),
    }
}
