//! `flashpan mcp` is a Model Context Protocol server on standard input and output, with one sandbox behind it.
//!
//! A call goes from [`transport`], through [`open_requests`] and `rmcp`, to [`handler`] and then [`tools`].

mod handler;
mod open_requests;
mod private_server;
mod session_sandbox;
mod tool_output;
mod tools;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::value_parser;
use flashpan_host::env_var;

use self::handler::McpHandler;
use self::session_sandbox::{ServerChoice, SessionSandbox};
use self::tools::{MAX_TIMEOUT_SECONDS, Tools};
use crate::flags::sandbox::SandboxFlags;
use crate::interrupts::Interrupts;

/// These are the arguments of `flashpan mcp`.
#[derive(Debug, clap::Args)]
pub struct McpArgs {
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
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..=i64::from(MAX_TIMEOUT_SECONDS)))]
    timeout: u32,
    /// Bytes of text in a tool's result; the middle of longer output is left out
    #[arg(long, value_name = "N", default_value_t = 32768, value_parser = value_parser!(u32).range(256..=16 << 20))]
    max_output: u32,
    /// How long a server keeps the sandbox if this command is killed
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(5..))]
    linger: u32,
    #[command(flatten)]
    flags: SandboxFlags,
}

/// Runs `flashpan mcp`, and returns its exit code.
pub async fn main(args: McpArgs, interrupts: &mut Interrupts) -> Result<u8> {
    let server = match args.url.or_else(|| env_var("FLASHPAN_URL")) {
        Some(url) => {
            ensure!(args.config.is_none(), "a named server has its own configuration; leave --config out");
            ServerChoice::Url(url)
        }
        None => ServerChoice::Private { tier: args.flags.tier, config: args.config },
    };
    let create_request = args.flags.into_request(&args.image, args.linger)?;
    let sandbox = Arc::new(SessionSandbox::new(server, create_request, args.linger));
    let tools = Tools {
        sandbox: Arc::clone(&sandbox),
        default_timeout_seconds: args.timeout,
        max_text_bytes: args.max_output.try_into()?,
    };
    let serving = async { transport::serve_stdio(McpHandler { tools }).await.map(|()| 0) };
    let served = interrupts.cancel_on_signal(serving).await;
    // A client that tires of waiting sends SIGTERM. The server still finishes what it was asked to do.
    let closed = interrupts.cancel_on_signal(async { sandbox.close().await.map(|()| 0) }).await;
    let code = served?;
    closed?;
    Ok(code)
}
