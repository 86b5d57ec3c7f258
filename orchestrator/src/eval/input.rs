//! Reading the problems and the samples into a job.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flashpan_eval::{Intake, LocalJob, Row, RowReader, StagedJob};
use flashpan_host::store::remove_tree;
use flashpan_image::compression::decompress;
use flashpan_types::RunRules;

use super::args::EvalArgs;
use crate::local_user::local_user_id;

/// Checks both files, and stages them as a job below `jobs_dir`. There are no `rules` if a server will grade it.
pub fn stage_job(jobs_dir: &Path, args: &EvalArgs, rules: Option<&RunRules>) -> Result<StagedJob> {
    let mut intake = Intake::begin(jobs_dir, args.job.clone(), rules, Default::default())?;
    read_rows(&args.problems, |row| intake.add_problem(&row))?;
    read_rows(&args.samples, |row| intake.add_samples(row))?;
    intake.finish(&local_user_id(), None).with_context(|| args.samples.display().to_string())
}

/// Opens the job in `job_dir`. That is the one that an interrupted command left, or else `staged`.
pub fn resume_or_begin(staged: StagedJob, job_dir: &Path, args: &EvalArgs) -> Result<LocalJob> {
    if job_dir.exists() {
        // This fails if another command is grading the job.
        let _lock = flashpan_eval::lock_job_dir(job_dir)?;
        if args.restart {
            remove_tree(job_dir)?;
        }
    }
    if !job_dir.exists() {
        staged.commit(job_dir)?;
    }
    let job = LocalJob::load_for_retry(job_dir).context("cannot resume; --restart starts afresh")?;
    let progress = job.record().progress;
    if progress.done > 0 {
        eprintln!(
            "flashpan: resuming with {} of {} samples graded; --restart starts afresh",
            progress.done, progress.samples
        );
    }
    Ok(job)
}

/// Passes each row of a file to `on_row`. An error names the line, and a file with no rows is one.
fn read_rows(path: &Path, mut on_row: impl FnMut(Row) -> Result<()>) -> Result<()> {
    let opened = File::open(path).map_err(Into::into).and_then(decompress);
    let mut rows = RowReader::new(opened.with_context(|| format!("reading {}", path.display()))?);
    let mut is_empty = true;
    let mut read_all = || {
        while let Some(row) = rows.read()? {
            on_row(row)?;
            is_empty = false;
        }
        anyhow::Ok(())
    };
    read_all().map_err(|error| anyhow!("{}, line {}: {error:#}", path.display(), rows.line))?;
    ensure!(!is_empty, "{} has no rows; give a file that has some", path.display());
    Ok(())
}
