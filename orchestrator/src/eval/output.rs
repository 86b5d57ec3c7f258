//! What `flashpan eval` shows and writes.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flashpan_eval::{Record, Summary};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use tokio::sync::watch;

const LOG_INTERVAL: Duration = Duration::from_secs(20);

/// A file that is replaced whole or not at all.
#[derive(Debug)]
pub struct Destination {
    given: PathBuf,
    /// With links followed.
    path: PathBuf,
}

fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or(path.into())
}

impl Destination {
    /// Fails now, and not after hours of work, if it cannot be written.
    pub fn new(given: &Path, flag: &str, others: &[&PathBuf]) -> Result<Destination> {
        let destination = Destination { given: given.into(), path: resolve(given) };
        let check = || {
            ensure!(
                others.iter().all(|other| resolve(other) != destination.path),
                "it is one of this command's other files"
            );
            ensure!(
                !given.is_dir() && !given.as_os_str().as_encoded_bytes().ends_with(b"/"),
                "it is a directory"
            );
            if destination.is_special() { Ok(()) } else { destination.stage().map(drop) }
        };
        check()
            .with_context(|| format!("cannot write {}; name another file with {flag}", given.display()))?;
        Ok(destination)
    }

    /// Such as a pipe, which cannot be replaced.
    fn is_special(&self) -> bool {
        self.given.starts_with("/dev/stdout") || fs::metadata(&self.given).is_ok_and(|about| !about.is_file())
    }

    fn stage(&self) -> Result<NamedTempFile> {
        let mode =
            fs::metadata(&self.path).map_or(Permissions::from_mode(0o666), |about| about.permissions());
        let dir = self.path.parent().context("it has no directory")?;
        tempfile::Builder::new()
            .prefix(".flashpan-")
            .permissions(mode)
            .tempfile_in(dir)
            .map_err(|error| io::Error::from(error.kind()).into())
    }

    pub fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let pour = |file: &File| {
            let mut buffered = BufWriter::new(file);
            fill(&mut buffered).and_then(|()| Ok(buffered.flush()?))
        };
        let write = || {
            if self.is_special() {
                return pour(&File::options().append(true).open(&self.given)?);
            }
            let staged = self.stage()?;
            pour(staged.as_file())?;
            staged.as_file().sync_all()?;
            Ok(staged.persist(&self.path).map(drop)?)
        };
        write().with_context(|| {
            format!("writing {}; the results are kept for the same command", self.given.display())
        })
    }
}

/// A bar on a terminal, and a line now and then in a log. It never ends by itself.
pub async fn show_progress(record: watch::Receiver<Record>) {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}  {msg}  {eta} left")
        .expect("the template is fixed");
    let first = record.borrow().progress.clone();
    let bar = ProgressBar::new(first.samples)
        .with_style(style)
        .with_position(first.done)
        .with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    let mut logged = Instant::now();
    loop {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let progress = record.borrow().progress.clone();
        bar.set_position(progress.done);
        bar.set_message(format!("{} passed", progress.passed));
        if bar.is_hidden() && logged.elapsed() >= LOG_INTERVAL {
            logged = Instant::now();
            eprintln!(
                "flashpan: {} of {} graded, {} passed",
                progress.done, progress.samples, progress.passed
            );
        }
    }
}

pub fn table(summary: &Summary) -> String {
    let mut text = format!("{:<15}{:>9}   95% interval\n", "", "score");
    for (name, score, [low, high]) in summary.in_order() {
        text += &format!("{name:<15}{:>8.2}%   {:.1}% to {:.1}%\n", 100.0 * score, 100.0 * low, 100.0 * high);
    }
    text += &format!(
        "\n{:<15}{:>9}\n{:<15}{:>9}\n",
        "problems", summary.problems, "samples", summary.progress.samples
    );
    for (verdict, count) in &summary.progress.verdicts {
        text += &format!("  {:<14}{count:>8}\n", verdict.name());
    }
    text
}

pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("printing the scores"),
    }
}

/// Says what the scores leave out, and where the results are.
pub fn remark(
    summary: &Summary,
    ks: &[u64],
    graded: u64,
    time: Duration,
    written: [Option<&Destination>; 2],
) {
    let missing: Vec<_> =
        ks.iter().map(|k| format!("pass@{k}")).filter(|name| !summary.scores.contains_key(name)).collect();
    if !missing.is_empty() {
        eprintln!("flashpan: no {}, since some problem has too few graded samples", missing.join(" or "));
    }
    if summary.problems_without_samples > 0 {
        eprintln!(
            "flashpan: {} of the problems have no sample, and count in no score",
            summary.problems_without_samples
        );
    }
    let files: Vec<_> = written.into_iter().flatten().map(|file| file.given.display().to_string()).collect();
    eprintln!("flashpan: graded {graded} in {:.1} s; wrote {}", time.as_secs_f64(), files.join(" and "));
    if summary.progress.errors > 0 {
        eprintln!(
            "flashpan: {} could not be graded, and count in no score. Their `result` says why; see to that, and run this again",
            summary.progress.errors
        );
    }
}
