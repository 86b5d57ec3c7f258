//! `flashpan sandbox` creates and uses long-lived sandboxes on a server.

mod attach;
mod copy;
mod exec;
mod list;
mod shell;

use anyhow::{Result, ensure};
use clap::value_parser;
use flashpan_client::{ApiClient, DEFAULT_URL, ForkContents, RemoteSandbox, Resumed};
use flashpan_host::env_var;
use flashpan_image::BASE;
use flashpan_server::text::json_line;

use crate::console::printer::print_text;
use crate::exit_code::FAILED;
use crate::flags::sandbox::SandboxFlags;
use crate::interrupts::Interrupts;

/// These are the arguments of `flashpan sandbox`.
#[derive(Debug, clap::Args)]
pub struct SandboxArgs {
    /// The server (default: FLASHPAN_URL, else http://127.0.0.1:8787)
    #[arg(long, global = true)]
    url: Option<String>,
    #[command(subcommand)]
    command: SandboxCommand,
}

#[derive(Debug, clap::Subcommand)]
enum SandboxCommand {
    /// Run a command, passing its input, output and exit code through
    Exec(exec::ExecArgs),
    /// Open a shell, or run a command, on a terminal
    Shell(shell::ShellArgs),
    #[command(flatten)]
    Simple(SimpleCommand),
}

/// A `SimpleCommand` has nothing to clear up, so an interrupt can just drop it.
#[derive(Debug, clap::Subcommand)]
enum SimpleCommand {
    /// Start a sandbox, and print its id
    Create {
        /// An image or a snapshot
        #[arg(long, default_value = BASE)]
        image: String,
        #[command(flatten)]
        lifetime: Lifetime,
        /// Print the server's whole answer, the sandbox's tokens included
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        flags: Box<SandboxFlags>,
    },
    /// List the running and paused sandboxes
    List(list::ListArgs),
    /// Copy a file or a directory into or out of a sandbox
    Cp(copy::CopyArgs),
    /// End sandboxes, and discard their files
    Kill {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Stop sandboxes until they are resumed
    Pause {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Wake paused sandboxes, or give running ones longer
    Resume {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Start copies of a sandbox, and print their ids
    Fork {
        id: String,
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=100))]
        count: u8,
        /// Copy its files and not its processes, which only vm can copy
        #[arg(long)]
        files_only: bool,
        #[command(flatten)]
        lifetime: Lifetime,
    },
}

#[derive(Debug, clap::Args)]
struct Lifetime {
    /// Seconds until the sandbox is killed
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

/// Runs `flashpan sandbox`, and returns its exit code.
pub async fn main(args: SandboxArgs, interrupts: &mut Interrupts) -> Result<u8> {
    let url = args.url.or_else(|| env_var("FLASHPAN_URL"));
    let client = tokio::select! {
        client = ApiClient::direct(url.as_deref().unwrap_or(DEFAULT_URL)) => client?,
        code = interrupts.next() => return Ok(code),
    };
    match args.command {
        SandboxCommand::Exec(args) => exec::exec(&client, args, interrupts).await,
        SandboxCommand::Shell(args) => shell::shell(&client, args, interrupts).await,
        SandboxCommand::Simple(command) => interrupts.cancel_on_signal(run_simple(&client, command)).await,
    }
}

async fn run_simple(client: &ApiClient, command: SimpleCommand) -> Result<u8> {
    match command {
        SimpleCommand::Create { image, lifetime, json, flags } => {
            let created = client.create_sandbox(&flags.into_request(&image, lifetime.timeout)?).await?;
            if json { print_text(json_line(&created.description)) } else { print_id(&created.sandbox) }
        }
        SimpleCommand::List(args) => print_text(list::list(client, args).await?),
        SimpleCommand::Cp(args) => copy::copy(client, args).await.map(|()| 0),
        SimpleCommand::Kill { ids } => for_each_sandbox(client, &ids, kill).await,
        SimpleCommand::Pause { ids } => {
            for_each_sandbox(client, &ids, async |sandbox| Ok(sandbox.pause().await?)).await
        }
        SimpleCommand::Resume { ids, lifetime } => {
            for_each_sandbox(client, &ids, async |sandbox| resume(sandbox, lifetime.timeout).await).await
        }
        SimpleCommand::Fork { id, count, files_only, lifetime } => {
            let contents = if files_only { ForkContents::FilesOnly } else { ForkContents::FilesAndProcesses };
            let mut code = 0;
            for fork in client.sandbox(&id)?.fork(count, lifetime.timeout, contents).await? {
                code = code.max(match fork {
                    Ok(fork) => print_id(&fork)?,
                    Err(error) => report_failure(&id, &error.into()),
                });
            }
            Ok(code)
        }
    }
}

async fn kill(sandbox: &RemoteSandbox) -> Result<()> {
    ensure!(sandbox.kill().await?, "there is no such sandbox; `flashpan sandbox list` shows them");
    Ok(())
}

async fn resume(sandbox: &RemoteSandbox, seconds: u32) -> Result<()> {
    if sandbox.resume(seconds).await? == Resumed::FilesOnly {
        eprintln!("flashpan: {}: its files were kept, but not its processes", sandbox.id());
    }
    Ok(())
}

/// Applies `action` to each sandbox, going on after a failure. A malformed id stops it before it starts.
async fn for_each_sandbox(
    client: &ApiClient,
    ids: &[String],
    action: impl AsyncFn(&RemoteSandbox) -> Result<()>,
) -> Result<u8> {
    let sandboxes = ids.iter().map(|id| client.sandbox(id)).collect::<Result<Vec<_>, _>>()?;
    let mut code = 0;
    for sandbox in sandboxes {
        if let Err(error) = action(&sandbox).await {
            code = report_failure(sandbox.id(), &error);
        }
    }
    Ok(code)
}

fn print_id(sandbox: &RemoteSandbox) -> Result<u8> {
    print_text(format!("{}\n", sandbox.id()))
}

/// Prints one sandbox's failure, and returns the exit code for it.
fn report_failure(id: &str, error: &anyhow::Error) -> u8 {
    eprintln!("flashpan: {id}: {error:#}");
    FAILED
}
