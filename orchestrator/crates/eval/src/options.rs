//! The options that apply to every sample of a job.

use flashpan_types::policy::{RequestedCompile, RequestedLimits, RequestedPolicy, Tier, null_as_default};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::suite::RequestedJudge;

/// These options apply to every sample of a job.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct JobOptions {
    /// The problems' format (default: told from their fields)
    #[arg(long)]
    pub format: Option<Format>,
    /// The language of samples whose rows and problems name none (default python)
    #[arg(short, long)]
    pub language: Option<String>,
    /// Take each sample's code out of its Markdown fences
    #[arg(long)]
    #[serde(deserialize_with = "null_as_default")]
    pub extract: bool,
    /// Seconds for each sample, or for each case (default: the benchmark's own)
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<f64>,
    /// By default the server's; here, vm if it works, else container
    #[arg(long)]
    pub tier: Option<Tier>,
    /// A name or a digest (default: the language's)
    #[arg(long)]
    pub image: Option<String>,
    /// How samples are kept apart (default rewind)
    #[arg(long, value_name = "HOW")]
    pub isolate: Option<Isolate>,
    #[command(flatten, next_help_heading = "Judging")]
    #[serde(deserialize_with = "null_as_default")]
    pub judge: RequestedJudge,
    #[command(flatten, next_help_heading = "Limits (memory is 1024 MiB by default)")]
    #[serde(deserialize_with = "null_as_default")]
    pub limits: RequestedLimits,
    #[command(flatten)]
    #[serde(deserialize_with = "null_as_default")]
    pub compile: RequestedCompile,
    #[arg(skip)]
    #[serde(deserialize_with = "null_as_default")]
    pub policy: RequestedPolicy,
    /// The first release stored this job, so its problems are read as they were then. No caller can set this.
    #[arg(skip)]
    #[serde(skip)]
    pub is_from_first_release: bool,
}

/// A format names the benchmark whose fields a problem has, and whose harness is imitated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    HumanEval,
    Mbpp,
    HumanevalX,
    MultiplE,
    Livecodebench,
    Verl,
    Plain,
    Evalplus,
    #[serde(alias = "taco")]
    #[value(alias = "taco")]
    Apps,
    CodeContests,
    Bigcodebench,
}

/// This says how the samples of a job are kept apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Isolate {
    /// A process that is rewound for each case, or a fresh cell for a case that could tell the difference
    Rewind,
    /// A fresh cell for each case, in a sandbox that serves this job alone
    Cell,
    /// A fresh sandbox
    Sandbox,
}
