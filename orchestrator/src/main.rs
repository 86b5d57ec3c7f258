//! The command line. Results go to standard output; progress and notices to standard error.

#![forbid(unsafe_code)]

mod audit;
mod client;
mod config;
mod doctor;
mod embedded_agent;
mod eval;
mod image;
mod image_build;
mod key;
mod log;
mod mcp;
mod nodes;
mod policy_flags;
mod printer;
mod production;
mod remote;
mod report;
mod run;
mod sandbox;
mod serve;
mod server_table;
mod setup;
mod setup_host;
mod terminal;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use flashpan_host::progress::{IS_STRUCTURED, notice};
use flashpan_host::{detached, with_cure};
use flashpan_runtime::{Choice, Tiers};
use flashpan_types::OwnerId;
use flashpan_types::policy::Tier;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Flashpan itself failed, as opposed to the program.
const FAILED: u8 = 125;

/// Runs untrusted code in Firecracker microVMs, or in containers where there is no KVM.
#[derive(Debug, Parser)]
#[command(name = "flashpan", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run one program in a fresh sandbox, passing its input, output and exit code through
    Run(Box<run::Options>),
    /// Grade a file of samples against a benchmark's problems
    Eval(Box<eval::Options>),
    /// Serve the HTTP API
    Serve(Box<serve::Options>),
    /// Create and use long-lived sandboxes on a server
    Sandbox(Box<sandbox::Options>),
    /// Give an agent a sandbox, as an MCP server on standard input and output
    Mcp(Box<mcp::Options>),
    /// Say which tiers work here, and how to fix those that do not
    Doctor(doctor::Options),
    /// Build and cache the image and the kernel, and fetch Firecracker
    Setup(setup::Options),
    /// Pull, import, build, list or remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Check the audit log or a receipt, or export a checkpoint
    #[command(subcommand)]
    Audit(audit::Command),
    /// Create, list, limit or revoke the API keys of a server on this machine
    #[command(subcommand)]
    Key(key::Command),
    /// List a cluster's nodes with their load, or drain one
    Nodes(Box<nodes::Options>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    embedded_agent::AGENT.register();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // There is nowhere to report a failure to print.
            let _ = error.print();
            // Clap's own code, 2, could be taken for the program's.
            return ExitCode::from(if error.use_stderr() { FAILED } else { 0 });
        }
    };
    let format =
        if let Command::Serve(options) = &cli.command { options.log_format } else { Default::default() };
    ExitCode::from(log::start(format).and_then(|()| dispatch(cli.command)).unwrap_or_else(|error| {
        match IS_STRUCTURED.load(Ordering::Relaxed) {
            true => tracing::error!("{}", with_cure(&error)),
            false => notice(&with_cure(&error)),
        }
        FAILED
    }))
}

/// Dropping the runtime drops every sandbox and half-made build, and each clears up after itself.
fn dispatch(command: Command) -> Result<u8> {
    // Each sandbox takes a few descriptors.
    let hard = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?;
    flashpan_confine::heap::limit_arenas(flashpan_host::cpus());
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut interrupts = Interrupts::new()?;
        match command {
            Command::Run(options) => interrupts.unless(run::run(*options)).await,
            Command::Eval(options) => interrupts.unless(eval::eval(*options)).await,
            Command::Serve(options) => serve::serve(*options, &mut interrupts).await,
            Command::Sandbox(options) => sandbox::sandbox(*options, &mut interrupts).await,
            Command::Mcp(options) => mcp::mcp(*options, &mut interrupts).await,
            Command::Doctor(options) => interrupts.unless(doctor::doctor(options)).await,
            Command::Setup(options) => interrupts.unless(setup::setup(options)).await,
            Command::Image(command) => interrupts.unless(image::image(command)).await,
            Command::Audit(command) => interrupts.unless(detached(|| audit::audit(command))).await,
            Command::Key(command) => interrupts.unless(detached(|| key::key(command))).await,
            Command::Nodes(options) => interrupts.unless(nodes::nodes(*options)).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "flashpan", &mut script);
                Ok(run::printing_failed(std::io::stdout().write_all(&script))?.unwrap_or(0))
            }
        }
    })
}

#[derive(Debug)]
struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
    /// Absent under `nohup`.
    hangup: Option<Signal>,
}

impl Interrupts {
    fn new() -> Result<Interrupts> {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        Ok(Interrupts {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (ignored.unwrap_or(0) & 1 == 0).then(|| signal(SignalKind::hangup())).transpose()?,
        })
    }

    /// The exit code that a shell would report for the next one.
    async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.interrupt.recv() => 130,
            _ = self.terminate.recv() => 143,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => 129,
        }
    }

    async fn unless(&mut self, work: impl Future<Output = Result<u8>>) -> Result<u8> {
        tokio::select! {
            code = work => code,
            code = self.next() => Ok(code),
        }
    }
}

/// What receipts call the user of this command.
fn local_key() -> OwnerId {
    OwnerId::of_local_user(rustix::process::getuid().as_raw())
}

/// Says which tier was taken, why, and what it lacks here.
fn announce(tiers: &Tiers, choice: &Choice) {
    match (choice.tier, &choice.passed_over) {
        (Tier::Vm, _) => notice("tier vm: a jailed Firecracker microVM, restored from a snapshot"),
        (tier, Some(why)) => notice(&format!("tier {tier}, because vm does not work here: {why:#}")),
        (Tier::None, _) => notice("tier none: there is no wall, and programs can do whatever you can"),
        (tier, None) => notice(&format!("tier {tier}")),
    }
    warn_of_shortfall(tiers, choice);
}

fn warn_of_shortfall(tiers: &Tiers, choice: &Choice) {
    if let Some(obstacle) = tiers.shortfall(choice.tier).filter(|_| choice.tier != Tier::None) {
        notice(&format!("limits are weaker than they could be: {obstacle}"));
    }
}
