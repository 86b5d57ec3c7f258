//! The log on standard error.

use std::sync::atomic::Ordering;

use anyhow::{Result, anyhow};
use flashpan_host::progress::{IS_LOG_STRUCTURED, notice};
use flashpan_host::{env_var, with_cure};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A `LogFormat` is how the log's lines are written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// An object on each line
    Json,
}

/// Starts the log, at the level that `FLASHPAN_LOG` names.
pub fn start(format: LogFormat) -> Result<()> {
    let level = env_var("FLASHPAN_LOG").map_or(Ok(Level::INFO), |text| text.parse());
    let level = level.map_err(|_| anyhow!("FLASHPAN_LOG must be error, warn, info or debug"))?;
    // The libraries' own detail is of no use to an operator.
    let targets = Targets::new()
        .with_default(level.min(Level::INFO))
        .with_target("flashpan", level)
        .with_target("async_nats", level.min(Level::WARN))
        .with_target("rmcp", Level::ERROR);
    // The subscriber would report a failure to write by writing, and panic.
    let log = tracing_subscriber::fmt().log_internal_errors(false);
    let log = log.with_max_level(level).with_writer(std::io::stderr).with_target(false);
    match format {
        LogFormat::Text => log.finish().with(targets).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).finish().with(targets).init(),
    }
    IS_LOG_STRUCTURED.store(format == LogFormat::Json, Ordering::Relaxed);
    Ok(())
}

/// Reports the error that ended a command, in the log's format.
pub fn report_fatal(error: &anyhow::Error) {
    if IS_LOG_STRUCTURED.load(Ordering::Relaxed) {
        tracing::error!("{}", with_cure(error));
    } else {
        notice(&with_cure(error));
    }
}
