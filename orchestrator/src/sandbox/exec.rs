//! `flashpan sandbox exec`, and what `shell` shares with it.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_host::scaled_timeout;
use tokio::sync::mpsc;

use crate::Interrupts;
use crate::client::process::{Control, Ending, Event, Launch, Process};
use crate::client::{Client, Sandbox};
use crate::printer::{self, BoundedPrinter, Neutralise};
use crate::report::TIMED_OUT;
use crate::run::{BROKEN_PIPE, parse_variable, printing_failed, stdin_chunks};

/// How long an interrupted command waits to put the terminal's colours and modes back.
pub const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// Kill the command after this long (default: never)
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// When to defuse terminal escapes in the output, other than colours
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    neutralise: Neutralise,
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// Where a command runs, and as whom.
#[derive(Debug, clap::Args)]
pub struct Place {
    /// The sandbox
    id: String,
    /// Run as this user, such as root
    #[arg(short, long)]
    user: Option<String>,
    /// Start in this directory (default: the user's home, or the image's WORKDIR)
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
}

impl Place {
    pub fn into_launch(self, client: &Client, argv: Vec<String>) -> Result<(Sandbox, Launch)> {
        let mut sandbox = client.sandbox(&self.id)?;
        sandbox.user = self.user;
        let env = self.env.into_iter().collect();
        Ok((sandbox, Launch { argv, env, cwd: self.cwd, ..Launch::default() }))
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds from 0.001 to 1000000")
}

pub async fn exec(client: &Client, options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    let (sandbox, launch) = options.place.into_launch(client, options.command)?;
    let input = stdin_chunks();
    let launch = Launch { timeout: options.timeout, has_stdin: input.is_some(), ..launch };
    let mut process = match start(&sandbox, launch, interrupts).await? {
        Ok(process) => process,
        Err(code) => return Ok(code),
    };
    let control = process.control.clone();
    let (printer, mut printed) = printer::start_bounded(options.neutralise);
    let outcome = tokio::select! {
        ending = follow(&mut process, &printer, |bytes| bytes) => ending,
        Err(error) = feed(&control, input) => Err(error),
        failure = &mut printed => {
            process.kill().await;
            return printing_failed(failure?).map(|code| code.unwrap_or(BROKEN_PIPE));
        }
        code = interrupts.next() => {
            process.kill().await;
            drop(printer);
            let _ = tokio::time::timeout(LAST_WORDS, printed).await;
            return Ok(code);
        }
    };
    process.kill().await;
    drop(printer);
    let conclude = async { printing_failed(printed.await?)?.map_or_else(|| outcome.map(exit_code), Ok) };
    interrupts.unless(conclude).await
}

/// `Err` has an interrupt's exit code. The command may have started by then, and is killed if so.
pub async fn start(
    sandbox: &Sandbox,
    launch: Launch,
    interrupts: &mut Interrupts,
) -> Result<Result<Process, u8>> {
    let mut starting = std::pin::pin!(sandbox.start(launch));
    let code = tokio::select! {
        process = &mut starting => return process.map(Ok),
        code = interrupts.next() => code,
    };
    if let Ok(Ok(process)) = tokio::time::timeout(scaled_timeout(5), starting).await {
        process.kill().await;
    }
    Ok(Err(code))
}

/// Reads no faster than the printer writes.
pub async fn follow(
    process: &mut Process,
    printer: &BoundedPrinter,
    mut filter: impl FnMut(Vec<u8>) -> Vec<u8>,
) -> Result<Ending> {
    loop {
        match process.next().await? {
            // A printer that has stopped says why itself.
            Event::Output(stream, bytes) => drop(printer.send((stream, filter(bytes))).await),
            Event::Ended(ending) => return Ok(ending),
        }
    }
}

/// Returns only on a failure, which must not pass for the end of the input.
async fn feed(control: &Control, input: Option<mpsc::Receiver<Vec<u8>>>) -> Result<Infallible> {
    if let Some(input) = input {
        pass_input(control, input).await?;
        control.close_stdin().await.context("ending the command's input")?;
    }
    pending().await
}

/// Until the input ends, or the process takes no more.
pub async fn pass_input(control: &Control, mut input: mpsc::Receiver<Vec<u8>>) -> Result<()> {
    let mut chunks = Vec::new();
    // What gathers during one request goes in the next.
    while input.recv_many(&mut chunks, 4).await > 0
        && control.write(&std::mem::take(&mut chunks).concat()).await.context("passing the input on")?
    {}
    Ok(())
}

pub fn exit_code(ending: Ending) -> u8 {
    match ending {
        Ending::Code(code) => code,
        Ending::TimedOut => {
            eprintln!("flashpan: the command met its time limit; --timeout raises it");
            TIMED_OUT
        }
    }
}
