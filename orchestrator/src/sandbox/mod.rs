//! `flashpan sandbox`.

mod copy;
mod download;
mod exec;
pub mod flags;
mod list;
mod screen;
mod shell;
mod upload;

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use flashpan_host::setting;
use flashpan_image::BASE;
use flashpan_server::text::json_line;

use self::flags::SandboxFlags;
use super::client::{Client, Sandbox};
use super::{FAILED, Interrupts};

const LOCAL_URL: &str = "http://127.0.0.1:8787";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The server (default: FLASHPAN_URL, else http://127.0.0.1:8787)
    #[arg(long, global = true)]
    url: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Run a command, passing its input, output and exit code through
    Exec(exec::Options),
    /// Open a shell, or run a command, on a terminal
    Shell(shell::Options),
    #[command(flatten)]
    Plain(Plain),
}

/// Those that an interrupt can simply drop.
#[derive(Debug, clap::Subcommand)]
enum Plain {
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
    List(list::Options),
    /// Copy a file or a directory into or out of a sandbox
    Cp(copy::Options),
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

pub async fn sandbox(options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    let url = options.url.or_else(|| setting("FLASHPAN_URL"));
    let client = tokio::select! {
        client = Client::connect(url.as_deref().unwrap_or(LOCAL_URL), None) => client?,
        code = interrupts.next() => return Ok(code),
    };
    match options.command {
        Command::Exec(options) => exec::exec(&client, options, interrupts).await,
        Command::Shell(options) => shell::shell(&client, options, interrupts).await,
        Command::Plain(command) => interrupts.unless(plain(&client, command)).await,
    }
}

async fn plain(client: &Client, command: Plain) -> Result<u8> {
    match command {
        Plain::Create { image, lifetime, json, flags } => {
            let (sandbox, made) = client.create(&flags.into_request(&image, lifetime.timeout)?).await?;
            print(&if json { json_line(&made) } else { sandbox.id + "\n" })
        }
        Plain::List(options) => print(&list::list(client, options).await?),
        Plain::Cp(options) => copy::copy(client, options).await.map(|()| 0),
        Plain::Kill { ids } => {
            each(client, &ids, async |sandbox| {
                ensure!(
                    sandbox.kill().await?,
                    "there is no such sandbox; `flashpan sandbox list` shows them"
                );
                Ok(())
            })
            .await
        }
        Plain::Pause { ids } => each(client, &ids, async |sandbox| sandbox.pause().await).await,
        Plain::Resume { ids, lifetime } => {
            each(client, &ids, async |sandbox| {
                if !sandbox.resume(lifetime.timeout).await? {
                    eprintln!("flashpan: {}: its files were kept, but not its processes", sandbox.id);
                }
                Ok(())
            })
            .await
        }
        Plain::Fork { id, count, files_only, lifetime } => {
            let mut code = 0;
            for fork in client.sandbox(&id)?.fork(count, lifetime.timeout, files_only).await? {
                code = code.max(match fork {
                    Ok(fork) => print(&(fork.id + "\n"))?,
                    Err(error) => complain(&id, &error),
                });
            }
            Ok(code)
        }
    }
}

/// One that fails does not spare the others.
async fn each(client: &Client, ids: &[String], act: impl AsyncFn(&Sandbox) -> Result<()>) -> Result<u8> {
    let mut code = 0;
    for sandbox in ids.iter().map(|id| client.sandbox(id)).collect::<Result<Vec<_>>>()? {
        if let Err(error) = act(&sandbox).await {
            code = complain(&sandbox.id, &error);
        }
    }
    Ok(code)
}

fn complain(id: &str, error: &anyhow::Error) -> u8 {
    eprintln!("flashpan: {id}: {error:#}");
    FAILED
}

fn print(text: &str) -> Result<u8> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(super::run::BROKEN_PIPE),
        written => written.map(|()| 0).context("writing the output"),
    }
}
