//! The arguments of `flashpan eval`.

use std::path::PathBuf;

use flashpan_eval::JobOptions;
use flashpan_types::policy::Level;

/// These are the arguments of `flashpan eval`.
#[derive(Debug, clap::Args)]
pub struct EvalArgs {
    /// The samples: JSON Lines or a JSON array, which may be compressed
    pub(super) samples: PathBuf,
    /// The problems, in the same forms
    #[arg(long, value_name = "FILE")]
    pub(super) problems: PathBuf,
    /// Report pass@k for these
    #[arg(long, value_name = "K,K", default_value = "1,10,100")]
    pub(super) k: String,
    /// Where the results go (default: SAMPLES_results.jsonl)
    #[arg(long, value_name = "FILE")]
    pub(super) out: Option<PathBuf>,
    /// Print the scores as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Also write a page with charts and the failures
    #[arg(long, value_name = "FILE.html")]
    pub(super) report: Option<PathBuf>,
    /// Run on this server (default: FLASHPAN_URL, else here)
    #[arg(long, value_name = "SERVER")]
    pub(super) url: Option<String>,
    /// Samples at once, when run here (default: twice the CPUs; the CPUs on vm or an OCI runtime)
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub(super) workers: Option<u16>,
    /// Start afresh, even if the same run was interrupted
    #[arg(long)]
    pub(super) restart: bool,
    /// A policy's preset (default standard)
    #[arg(long)]
    pub(super) level: Option<Level>,
    /// A configuration file, as for `serve`
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    #[command(flatten)]
    pub(super) job: JobOptions,
}
