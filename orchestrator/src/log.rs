//! The log on standard error.

use std::sync::atomic::Ordering;

use anyhow::{Result, anyhow};
use flashpan_host::progress::IS_STRUCTURED;
use flashpan_host::setting;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// An object on each line
    Json,
}

pub fn start(format: Format) -> Result<()> {
    let level = setting("FLASHPAN_LOG").map_or(Ok(Level::INFO), |text| text.parse());
    let level = level.map_err(|_| anyhow!("FLASHPAN_LOG must be error, warn, info or debug"))?;
    // The libraries' own detail is of no use to an operator.
    let wanted = Targets::new().with_target("flashpan", level).with_default(level.min(Level::INFO));
    let wanted = wanted.with_target("async_nats", level.min(Level::WARN));
    // It would report a failure to write by writing, and panic.
    let log = tracing_subscriber::fmt().log_internal_errors(false);
    let log = log.with_max_level(level).with_writer(std::io::stderr).with_target(false);
    match format {
        Format::Text => log.finish().with(wanted).init(),
        Format::Json => log.json().flatten_event(true).with_span_list(false).finish().with(wanted).init(),
    }
    IS_STRUCTURED.store(format == Format::Json, Ordering::Relaxed);
    Ok(())
}
