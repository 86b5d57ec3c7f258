//! `flashpan serve` serves the HTTP API until it is told to stop.

mod greeting;
mod startup;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use flashpan_host::progress::notice;
use flashpan_host::spawn_detached;
use flashpan_host::store::home::Home;
use flashpan_runtime::long_lived::StopMode;
use tokio::sync::oneshot;

use self::startup::{Audience, StartedServer};
use crate::config::Config;
use crate::config::server_table::ServerTable;
use crate::exit_code::INTERRUPTED;
use crate::interrupts::Interrupts;
use crate::log::LogFormat;

const HEAP_TRIM_INTERVAL: Duration = Duration::from_secs(2);

/// These are the arguments of `flashpan serve`.
#[derive(Debug, clap::Args)]
pub struct ServeArgs {
    /// Defaults, ceilings, secrets and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only check the configuration, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    server: ServerTable,
    #[command(flatten)]
    cluster: flashpan_cluster::ClusterSettings,
    /// The format of the log on standard error
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// Serve only the program that started this, as its operator: print a free port's URL and a new key, and stop when standard input ends
    #[arg(long, conflicts_with_all = ["listen", "allow_internet", "tls_cert", "tls_key"])]
    private: bool,
}

/// Runs `flashpan serve`, and returns its exit code.
pub async fn main(args: ServeArgs, interrupts: &mut Interrupts) -> Result<u8> {
    let mut config = Config::load(args.config.as_deref())?;
    config.server = args.server.over(config.server);
    config.cluster = args.cluster.with_fallback(config.cluster);
    if args.check {
        config.check(&Home::open()?)?;
        notice("the configuration is valid");
        return Ok(0);
    }

    let audience = if args.private { Audience::Parent } else { Audience::KeyHolders };
    let mut parent_gone = std::pin::pin!(wait_until_parent_is_gone(audience));
    let StartedServer { socket, listener, jobs, sandboxes, relay, tunnels, drain_timeout } = tokio::select! {
        started = startup::start(config, audience) => started?,
        () = &mut parent_gone => return Ok(0),
        code = interrupts.next() => return Ok(code),
    };
    let (keep_accepting, stop_accepting) = oneshot::channel::<()>();
    let serving = tokio::spawn(listener.serve(
        socket,
        tunnels,
        Box::pin(async {
            let _ = stop_accepting.await;
        }),
    ));
    tokio::spawn(return_free_memory());
    if audience == Audience::KeyHolders {
        sandboxes.wake_suspended();
    }

    tokio::select! {
        () = wait_for_stop_signal(interrupts, audience) => {}
        () = parent_gone => {}
    }

    drop(keep_accepting);
    jobs.suspend();
    if audience == Audience::KeyHolders {
        let seconds = drain_timeout.as_secs();
        notice(&format!("stopping; runs in progress have {seconds} s, or until a second signal"));
    }
    let leave_cluster = async {
        if let Some(relay) = relay {
            relay.jobs.stop().await;
            relay.node.leave().await;
        }
    };
    let drain = tokio::time::timeout(drain_timeout, serving);
    let mode = if audience == Audience::Parent { StopMode::End } else { StopMode::Suspend };
    // A task of its own goes on storing through a second signal, which only ends the wait for requests.
    let storing = tokio::spawn({
        let sandboxes = Arc::clone(&sandboxes);
        async move { sandboxes.stop(mode).await }
    });
    let is_hurried = tokio::select! {
        _ = async { tokio::join!(leave_cluster, drain) } => false,
        _ = interrupts.next() => true,
    };
    let abandoned = async {
        if !is_hurried {
            interrupts.next().await;
        }
        notice("sandboxes are still being stored; another signal gives up their work");
        interrupts.next().await;
    };
    let unstored = tokio::select! {
        biased;
        unstored = storing => unstored?,
        () = abandoned => sandboxes.unstored(),
    };
    ensure!(unstored.is_empty(), "these sandboxes could not be stored whole: {}", unstored.join(", "));
    Ok(0)
}

/// Completes when a private server's input ends. For any other server it never completes.
async fn wait_until_parent_is_gone(audience: Audience) {
    match audience {
        Audience::Parent => {
            let _ = spawn_detached(|| Ok(io::copy(&mut io::stdin(), &mut io::sink())?)).await;
        }
        Audience::KeyHolders => std::future::pending().await,
    }
}

async fn wait_for_stop_signal(interrupts: &mut Interrupts, audience: Audience) {
    // Ctrl-C at a terminal is meant for the program that started a private server.
    while interrupts.next().await == INTERRUPTED && audience == Audience::Parent {}
}

/// Gives freed memory back to the host. Otherwise a server would keep for good what its busiest moment took.
async fn return_free_memory() {
    loop {
        tokio::time::sleep(HEAP_TRIM_INTERVAL).await;
        let _ = tokio::task::spawn_blocking(flashpan_confine::heap::trim).await;
    }
}
