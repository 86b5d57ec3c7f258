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

use anyhow::Result;
use flashpan_image::compression::decompress;
use flashpan_runtime::{Permit, Principal, RuntimeError};
use flashpan_types::policy::{InvalidRequest, Tier};

use crate::error::{JobError, invalid_field};
use crate::grader::GradingContext;
use crate::intake::{Intake, StagedJob};
use crate::options::JobOptions;
use crate::row::Row;
use crate::row_reader::RowReader;

/// Reads and checks a whole upload, staging it below `root`. Returns the staged job and the tier that it will run on.
///
/// This blocks until the caller has sent the last line. The line in hand counts against `row_permit`.
pub fn read_upload(
    body: impl Read,
    root: &Path,
    context: &GradingContext,
    caller: &Principal,
    idempotency_key: Option<String>,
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
    while let Some(line) = next {
        add_line(&mut intake, &line).map_err(|error| at_line(reader.line, error))?;
        next = read_line(&mut reader)?;
    }
    Ok((intake.finish(caller.id(), idempotency_key)?, tier))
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
        Ok(invalid) => JobError::Refused(invalid.prefixed(format!("line {line}")).into()),
        Err(other) => other.into(),
    }
}
