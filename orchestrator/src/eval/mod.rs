//! `flashpan eval`.
//!
//! The files are checked into a job below `FLASHPAN_HOME/evals`, named by their digest. The same command finds
//! it there again, and goes on where it stopped.

mod output;
mod server;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use flashpan_audit::digest;
use flashpan_eval::GradingContext;
use flashpan_eval::{Batch, Intake, JobOptions, Row, Rows, Taken, parse_ks, report};
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::store::remove_tree;
use flashpan_host::{detached, setting};
use flashpan_image::compression::decompress;
use flashpan_image::{BASE, Images};
use flashpan_runtime::{Capacity, HostResources, Principals, Proxy, Runner, Scheduler, Tiers};
use flashpan_server::text::{escape_line, json_line};
use flashpan_types::RunRules;
use flashpan_types::policy::{Level, RunSpec};

use self::output::{Destination, show_progress};
use super::config::{Callers, Config};
use super::{FAILED, announce, local_key, warn_of_shortfall};

const KEEP_UNFINISHED: Duration = Duration::from_secs(7 * 86_400);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The samples: JSON Lines or a JSON array, which may be compressed
    samples: PathBuf,
    /// The problems, likewise
    #[arg(long, value_name = "FILE")]
    problems: PathBuf,
    /// Report pass@k for these
    #[arg(long, value_name = "K,K", default_value = "1,10,100")]
    k: String,
    /// Where the results go (default: SAMPLES_results.jsonl)
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Print the scores as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with charts and the failures
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Run on this server (default: FLASHPAN_URL, else here)
    #[arg(long, value_name = "SERVER")]
    url: Option<String>,
    /// Samples at once, when run here (default: twice the CPUs; the CPUs on vm or an OCI runtime)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    workers: Option<u16>,
    /// Start afresh, even if the same run was interrupted
    #[arg(long)]
    restart: bool,
    /// A policy's preset (default standard)
    #[arg(long)]
    level: Option<Level>,
    /// A configuration file, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    job: JobOptions,
}

pub async fn eval(mut options: Options) -> Result<u8> {
    let (started, ks) = (Instant::now(), parse_ks(&options.k)?);
    let url = options.url.clone().or_else(|| setting("FLASHPAN_URL"));
    ensure!(
        url.is_none() || (options.config.is_none() && options.workers.is_none()),
        "a server has its own configuration and workers; leave out --config and --workers, or --url and FLASHPAN_URL"
    );
    options.job.policy.level = options.level;
    let server = url.as_deref().map(server::Server::new).transpose()?;
    let (home, cache, config) = (Home::open()?, Cache::open()?, Config::load(options.config.as_deref())?);
    let rules = server.is_none().then(|| config.rules(&home, &cache, Callers::Local)).transpose()?;
    let proxy = server.is_none().then(|| config.proxy(&home, Callers::Local)).transpose()?;

    let (root, options) = (home.dir().join("evals"), Arc::new(options));
    let (mut taken, rules, out, page) = detached({
        let (root, options) = (root.clone(), Arc::clone(&options));
        move || {
            flashpan_eval::sweep(&root, KEEP_UNFINISHED);
            let (out, page) = options.destinations()?;
            Ok((take_in(&root, &options, rules.as_ref())?, rules, out, page))
        }
    })
    .await?;
    let needs: Vec<_> = std::mem::take(&mut taken.needs).into_values().collect();
    let grading = match rules.zip(proxy) {
        Some((rules, proxy)) => Some(
            start(
                Tiers::new(Images::new(&home, cache), config.walls(&home)?)?,
                rules,
                proxy,
                needs,
                &options,
            )
            .await?,
        ),
        None => None,
    };
    // Results are kept only for a run that would give the same ones.
    let setup = format!(
        "{} {url:?} {:?} {config:?}",
        env!("CARGO_PKG_VERSION"),
        grading.as_ref().map(|grading| grading.runner.scheduler.default_tier())
    );
    let place = root.join(&digest(format!("{} {setup}", taken.digest))[..32]);
    let batch = Arc::new(resume(taken, &place, options.restart)?);

    let before = batch.record().progress.done;
    let graded = async {
        match (&grading, &server) {
            (Some(grading), _) => flashpan_eval::run(&batch, grading).await,
            (None, server) => server.clone().context("there is no server")?.grade(Arc::clone(&batch)).await,
        }
    };
    tokio::select! {
        graded = graded => graded?,
        () = show_progress(batch.watch()) => {}
    }
    drop(grading);

    detached(move || {
        let (summary, store) = (batch.summary(&ks)?, batch.store()?);
        out.write(|file| {
            store.each_result(|row| Ok(file.write_all(escape_line(&row.to_string()).as_bytes())?))
        })?;
        let title = options.samples.file_name().unwrap_or_default().to_string_lossy();
        page.as_ref()
            .map(|page| {
                page.write(|file| Ok(file.write_all(report::page(&title, &summary, &store)?.as_bytes())?))
            })
            .transpose()?;
        drop(store);
        // What is kept lets the same command try those samples again, and no others.
        if summary.progress.errors == 0 || server.is_some() {
            batch.delete()?;
        }
        output::print(&if options.json { json_line(&summary) } else { output::table(&summary) })?;
        output::remark(
            &summary,
            &ks,
            summary.progress.done - before,
            started.elapsed(),
            [Some(&out), page.as_ref()],
        );
        Ok(if summary.progress.errors == 0 { 0 } else { FAILED })
    })
    .await
}

impl Options {
    fn destinations(&self) -> Result<(Destination, Option<Destination>)> {
        for input in [&self.samples, &self.problems] {
            std::fs::metadata(input).with_context(|| format!("reading {}", input.display()))?;
        }
        let mut beside = self.samples.clone().into_os_string();
        beside.push("_results.jsonl");
        let out = self.out.clone().unwrap_or(beside.into());
        let page = self
            .report
            .as_ref()
            .map(|page| Destination::new(page, "--report", &[&self.samples, &self.problems, &out]));
        Ok((Destination::new(&out, "--out", &[&self.samples, &self.problems])?, page.transpose()?))
    }
}

fn take_in(root: &Path, options: &Options, rules: Option<&RunRules>) -> Result<Taken> {
    let mut intake = Intake::begin(root, options.job.clone(), rules, Default::default())?;
    read_rows(&options.problems, |row| intake.problem(&row))?;
    read_rows(&options.samples, |row| intake.sample(row))?;
    intake.finish(&local_key(), None).with_context(|| options.samples.display().to_string())
}

fn read_rows(path: &Path, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
    let opened = File::open(path).map_err(Into::into).and_then(decompress);
    let (mut rows, mut count) =
        (Rows::new(opened.with_context(|| format!("reading {}", path.display()))?), 0u64);
    let mut read_all = || {
        while let Some(row) = rows.read()? {
            take(row)?;
            count += 1;
        }
        anyhow::Ok(())
    };
    read_all().map_err(|error| anyhow!("{}, line {}: {error:#}", path.display(), rows.line))?;
    ensure!(count > 0, "{} has no rows; give a file that has some", path.display());
    Ok(())
}

async fn start(
    tiers: Tiers,
    rules: RunRules,
    proxy: Proxy,
    needs: Vec<RunSpec>,
    options: &Options,
) -> Result<GradingContext> {
    let (named, image) = (options.job.tier, needs.first().map_or(BASE, RunSpec::image_name));
    if named.is_none_or(|tier| tier.has_image()) {
        needs.iter().try_for_each(|job| tiers.images.find(job.image_name()).map(drop))?;
    }
    let choice = tiers.choose(named, None, image).await?;
    if named.is_none() {
        announce(&tiers, &choice)
    } else {
        warn_of_shortfall(&tiers, &choice)
    }
    let workers = options.workers.map_or(choice.usual_workers(), usize::from);
    let capacity = Capacity { pool: 0, running: workers, queued: 0, workers, builds_missing: true };
    let scheduler = Scheduler::start(tiers, choice, &[], capacity, HostResources::default()).await?;
    let principals = Principals::for_command_line(rules);
    for job in needs {
        scheduler.check(principals.operator(), None, job).await?;
    }
    Ok(GradingContext { runner: Runner::new(scheduler, proxy), principals, disk: Default::default() })
}

fn resume(taken: Taken, place: &Path, restart: bool) -> Result<Batch> {
    if place.exists() {
        let _held = flashpan_eval::lock(place)?;
        restart.then(|| remove_tree(place)).transpose()?;
    }
    if !place.exists() {
        taken.keep(place)?;
    }
    let batch = Batch::revive(place).context("cannot resume; --restart starts afresh")?;
    let progress = batch.record().progress;
    if progress.done > 0 {
        eprintln!(
            "flashpan: resuming with {} of {} samples graded; --restart starts afresh",
            progress.done, progress.samples
        );
    }
    Ok(batch)
}
