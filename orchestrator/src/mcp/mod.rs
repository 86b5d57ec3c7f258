//! `flashpan mcp`: a Model Context Protocol server on standard input and output, with one sandbox behind it.

mod keeper;
mod private;
mod reply;
mod rpc;
mod tools;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::value_parser;
use flashpan_host::setting;

use self::keeper::{Keeper, Source};
use self::tools::Tools;
use super::Interrupts;
use super::sandbox::flags::SandboxFlags;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The server (default: FLASHPAN_URL, else a private one that lasts as long as this command)
    #[arg(long)]
    url: Option<String>,
    /// A configuration file for the private server, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// An image or a snapshot; the default has IPython, pandas and matplotlib
    #[arg(long, default_value = "datascience")]
    image: String,
    /// Seconds for a tool call that names no timeout
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..=i64::from(tools::MAX_SECONDS)))]
    timeout: u32,
    /// Bytes of text in a tool's result; the middle of longer output is left out
    #[arg(long, value_name = "N", default_value_t = 32768, value_parser = value_parser!(u32).range(256..=16 << 20))]
    max_output: u32,
    /// How long a server keeps the sandbox if this command dies without a word
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(5..))]
    linger: u32,
    #[command(flatten)]
    flags: SandboxFlags,
}

pub async fn mcp(options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    let source = match options.url.or_else(|| setting("FLASHPAN_URL")) {
        Some(url) => {
            ensure!(options.config.is_none(), "a named server has its own configuration; leave --config out");
            Source::Url(url)
        }
        None => Source::Private { tier: options.flags.tier, config: options.config },
    };
    let wanted = options.flags.into_request(&options.image, options.linger)?;
    let keeper = Arc::new(Keeper::new(source, wanted, options.linger));
    let tools = Tools {
        keeper: Arc::clone(&keeper),
        seconds: options.timeout,
        max_output: options.max_output.try_into()?,
    };
    let outcome = interrupts.unless(async { rpc::serve(Arc::new(tools)).await.map(|()| 0) }).await;
    // A client that tires of waiting sends SIGTERM; the server finishes what it was asked.
    let closed = interrupts.unless(async { keeper.close().await.map(|()| 0) }).await;
    outcome.and_then(|code| closed.map(|_| code))
}
