//! `flashpan eval` grades a file of samples against a benchmark's problems, here or on a server.
//!
//! The files are read into a job below `FLASHPAN_HOME/evals`, which is named by their digest. The same command
//! finds the job there again, and goes on where it stopped.

mod args;
mod input;
mod local;
mod output_files;
mod remote;
mod summary;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flashpan_audit::sha256_hex;
use flashpan_client::ApiClient;
use flashpan_eval::{GradingContext, LocalJob, StagedJob, parse_ks};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::{env_var, spawn_detached};
use flashpan_image::ImageCatalog;
use flashpan_runtime::Tiers;
use flashpan_server::text::json_line;
use flashpan_types::RunRules;
use flashpan_types::policy::Tier;

pub use self::args::EvalArgs;
use self::output_files::OutputFiles;
use crate::config::{Callers, Config};
use crate::exit_code::FAILED;

/// An unfinished job is kept this long for the same command to resume.
const KEEP_UNFINISHED: Duration = Duration::from_secs(7 * 86_400);

/// A `GradingPlace` is where the samples run.
enum GradingPlace {
    Here(GradingContext),
    Server(ApiClient),
}

/// `CheckedFiles` are the command's files, known to be readable and writable.
struct CheckedFiles {
    staged_job: StagedJob,
    outputs: OutputFiles,
}

/// Runs `flashpan eval`, and returns its exit code.
pub async fn main(mut args: EvalArgs) -> Result<u8> {
    let started = Instant::now();
    let ks = parse_ks(&args.k)?;
    let url = args.url.clone().or_else(|| env_var("FLASHPAN_URL"));
    ensure!(
        url.is_none() || (args.config.is_none() && args.workers.is_none()),
        "a server has its own configuration and workers; leave out --config and --workers, or --url and FLASHPAN_URL"
    );
    args.job.policy.level = args.level;
    let args = Arc::new(args);
    let client = url.as_deref().map(ApiClient::new).transpose()?;
    let home = Home::open()?;
    let config = Config::load(args.config.as_deref())?;
    let jobs_dir = home.dir().join("evals");

    let (files, place) = match client {
        Some(client) => prepare_for_server(jobs_dir.clone(), &args, client).await?,
        None => prepare_here(jobs_dir.clone(), &args, &home, &config).await?,
    };
    // Earlier results are kept only for a set-up that would give the same ones.
    let setup = format!("{} {url:?} {:?} {config:?}", env!("CARGO_PKG_VERSION"), place.local_tier());
    let job_dir = jobs_dir.join(&sha256_hex(format!("{} {setup}", files.staged_job.digest))[..32]);
    let job = Arc::new(input::resume_or_begin(files.staged_job, &job_dir, &args)?);

    let graded_before = job.record().progress.done;
    tokio::select! {
        graded = place.grade(&job) => graded?,
        never = summary::show_progress(job.watch()) => match never {},
    }

    spawn_detached(move || {
        let summary = job.summary(&ks)?;
        files.outputs.write(&job, &summary, &args.samples)?;
        // A job that is kept lets the same command try its ungraded samples again, and no others.
        if summary.progress.errors == 0 || url.is_some() {
            job.delete()?;
        }
        summary::print_scores(&if args.json { json_line(&summary) } else { summary::table(&summary) })?;
        let graded_now = summary.progress.done - graded_before;
        summary::print_remarks(&summary, &ks, graded_now, started.elapsed(), &files.outputs.names());
        Ok(if summary.progress.errors == 0 { 0 } else { FAILED })
    })
    .await
}

/// Checks the files as far as that can be done without the server's rules.
async fn prepare_for_server(
    jobs_dir: PathBuf,
    args: &Arc<EvalArgs>,
    client: ApiClient,
) -> Result<(CheckedFiles, GradingPlace)> {
    let args = Arc::clone(args);
    let files = spawn_detached(move || check_files(&jobs_dir, &args, None)).await?;
    Ok((files, GradingPlace::Server(client)))
}

/// Checks the files against this machine's rules, and then starts its workers.
async fn prepare_here(
    jobs_dir: PathBuf,
    args: &Arc<EvalArgs>,
    home: &Home,
    config: &Config,
) -> Result<(CheckedFiles, GradingPlace)> {
    let cache = Cache::open()?;
    let rules = config.rules(home, &cache, Callers::Local)?;
    let proxy = config.proxy(home, Callers::Local)?;
    let thread_args = Arc::clone(args);
    let (mut files, rules) =
        spawn_detached(move || Ok((check_files(&jobs_dir, &thread_args, Some(&rules))?, rules))).await?;
    let needed_runs = std::mem::take(&mut files.staged_job.run_per_image).into_values().collect();
    let tiers = Tiers::new(ImageCatalog::new(home, cache), config.backend_settings(home)?)?;
    let grading = local::start_grading(tiers, rules, proxy, needed_runs, args).await?;
    Ok((files, GradingPlace::Here(grading)))
}

/// Removes the jobs that have expired, checks the outputs and reads the inputs. It blocks for as long as that takes.
fn check_files(jobs_dir: &Path, args: &EvalArgs, rules: Option<&RunRules>) -> Result<CheckedFiles> {
    flashpan_eval::remove_stale_job_dirs(jobs_dir, KEEP_UNFINISHED);
    let outputs = OutputFiles::check(args)?;
    Ok(CheckedFiles { staged_job: input::stage_job(jobs_dir, args, rules)?, outputs })
}

impl GradingPlace {
    fn local_tier(&self) -> Option<Tier> {
        match self {
            GradingPlace::Here(grading) => Some(grading.runner.scheduler.default_tier()),
            GradingPlace::Server(_) => None,
        }
    }

    async fn grade(self, job: &Arc<LocalJob>) -> Result<()> {
        match self {
            GradingPlace::Here(grading) => flashpan_eval::run_job(job, &grading).await,
            GradingPlace::Server(client) => remote::grade(&client, job).await,
        }
    }
}
