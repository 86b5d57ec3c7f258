//! `flashpan sandbox exec` runs a command, and passes its input, output and exit code through.

use std::convert::Infallible;
use std::future::pending;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_client::{ApiClient, RemoteProcessControl};
use tokio::sync::mpsc;

use super::attach::{
    FLUSH_TIMEOUT, ProcessFlags, forward_input, forward_output, report_exit, spawn_unless_interrupted,
};
use crate::console::printer::{BoundedPrinter, Neutralise, exit_code_of_write};
use crate::console::stdin;
use crate::interrupts::Interrupts;

/// These are the arguments of `flashpan sandbox exec`.
#[derive(Debug, clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    process: ProcessFlags,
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

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give seconds from 0.001 to 1000000")
}

/// Runs the command, and returns its exit code. However this ends, the command does not outlive it.
pub async fn exec(client: &ApiClient, args: ExecArgs, interrupts: &mut Interrupts) -> Result<u8> {
    let sandbox = args.process.sandbox(client)?;
    let input = stdin::stream_chunks();
    let mut spec = args.process.into_spec(args.command);
    spec.timeout = args.timeout;
    spec.has_stdin = input.is_some();
    let mut process = match spawn_unless_interrupted(&sandbox, spec, interrupts).await? {
        ControlFlow::Continue(process) => process,
        ControlFlow::Break(code) => return Ok(code),
    };

    let control = process.control();
    let (printer, mut printer_done) = BoundedPrinter::start(args.neutralise);
    let exit = tokio::select! {
        exit = forward_output(&mut process, &printer, |bytes| bytes) => exit,
        Err(error) = forward_and_close_input(&control, input) => Err(error),
        failed_write = &mut printer_done => {
            process.kill().await;
            return exit_code_of_write(failed_write?);
        }
        code = interrupts.next() => {
            process.kill().await;
            drop(printer);
            let _ = tokio::time::timeout(FLUSH_TIMEOUT, printer_done).await;
            return Ok(code);
        }
    };
    process.kill().await;
    drop(printer);
    let flush = async {
        match exit_code_of_write(printer_done.await?)? {
            0 => exit.map(report_exit),
            broken_pipe => Ok(broken_pipe),
        }
    };
    interrupts.cancel_on_signal(flush).await
}

/// Returns only on a failure, which the command must not take for the end of its input.
async fn forward_and_close_input(
    control: &RemoteProcessControl,
    input: Option<mpsc::Receiver<Vec<u8>>>,
) -> Result<Infallible> {
    if let Some(input) = input {
        forward_input(control, input).await?;
        control.close_stdin().await.context("ending the command's input")?;
    }
    pending().await
}
