//! What `sandbox exec` and `sandbox shell` share: starting a command, and connecting it to this process.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result};
use flashpan_client::{
    ApiClient, RemoteExit, RemoteProcess, RemoteProcessControl, RemoteProcessEvent, RemoteProcessSpec,
    RemoteSandbox,
};
use flashpan_host::scaled_timeout;
use tokio::sync::mpsc;

use crate::console::printer::BoundedPrinter;
use crate::exit_code::TIMED_OUT;
use crate::flags::name_value::parse_name_value;
use crate::interrupts::Interrupts;

/// An interrupted command waits this long to put the terminal's colours and modes back.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// `ProcessFlags` say where a command runs, and as whom.
#[derive(Debug, clap::Args)]
pub struct ProcessFlags {
    /// The sandbox
    id: String,
    /// Run as this user, such as root
    #[arg(short, long)]
    user: Option<String>,
    /// Start in this directory (default: the user's home, or the image's WORKDIR)
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    env: Vec<(String, String)>,
}

impl ProcessFlags {
    /// Returns the sandbox that the flags name, acting as their user.
    pub fn sandbox(&self, client: &ApiClient) -> Result<RemoteSandbox> {
        Ok(client.sandbox(&self.id)?.with_user(self.user.clone()))
    }

    /// Describes `argv` with the flags' directory and variables.
    pub fn into_spec(self, argv: Vec<String>) -> RemoteProcessSpec {
        RemoteProcessSpec { argv, env: self.env.into_iter().collect(), cwd: self.cwd, ..Default::default() }
    }
}

/// Starts a command, or breaks with the exit code of an interrupt that comes first. The command may have started
/// by then, and is killed if so.
pub async fn spawn_unless_interrupted(
    sandbox: &RemoteSandbox,
    spec: RemoteProcessSpec,
    interrupts: &mut Interrupts,
) -> Result<ControlFlow<u8, RemoteProcess>> {
    let mut starting = std::pin::pin!(sandbox.spawn(spec));
    let code = tokio::select! {
        process = &mut starting => return Ok(ControlFlow::Continue(process?)),
        code = interrupts.next() => code,
    };
    if let Ok(Ok(process)) = tokio::time::timeout(scaled_timeout(5), starting).await {
        process.kill().await;
    }
    Ok(ControlFlow::Break(code))
}

/// Prints the command's output through `filter` until the command ends. It reads no faster than the printer writes.
pub async fn forward_output(
    process: &mut RemoteProcess,
    printer: &BoundedPrinter,
    mut filter: impl FnMut(Vec<u8>) -> Vec<u8>,
) -> Result<RemoteExit> {
    loop {
        match process.next().await? {
            RemoteProcessEvent::Output(stream, bytes) => printer.print(stream, filter(bytes)).await,
            RemoteProcessEvent::Exited(exit) => return Ok(exit),
        }
    }
}

/// Sends `input` to the command until the input ends, or the command takes no more.
pub async fn forward_input(control: &RemoteProcessControl, mut input: mpsc::Receiver<Vec<u8>>) -> Result<()> {
    let mut chunks = Vec::new();
    // What gathers during one request goes in the next.
    while input.recv_many(&mut chunks, 4).await > 0 {
        if !control.write(&chunks.concat()).await.context("passing the input on")? {
            break;
        }
        chunks.clear();
    }
    Ok(())
}

/// Returns the exit code for a command's end, and says so if it met its time limit.
pub fn report_exit(exit: RemoteExit) -> u8 {
    match exit {
        RemoteExit::Code(code) => code,
        RemoteExit::TimedOut => {
            eprintln!("flashpan: the command met its time limit; --timeout raises it");
            TIMED_OUT
        }
    }
}
