//! `flashpan serve`.

use std::io::IsTerminal;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use clap::value_parser;
use tokio::net::{TcpListener, TcpSocket};

use super::config::{Callers, Config};
use super::{Interrupts, announce};
use crate::api::{self, Key};
use crate::builder::templates::Templates;
use crate::eval::Jobs;
use crate::host;
use crate::image::{BASE, Images};
use crate::policy::Tier;
use crate::sandbox::resident::Residents;
use crate::sandbox::{Capacity, Engine, Tiers};
use crate::store::cache::Cache;
use crate::store::home::Home;

/// How long runs in progress get to finish after a signal.
const DRAIN: Duration = Duration::from_secs(30);
const BACKLOG: u32 = 1024;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[arg(long, default_value = "127.0.0.1:8787", value_name = "HOST:PORT")]
    listen: String,
    /// By default vm if it works here, else container
    #[arg(long)]
    tier: Option<Tier>,
    /// Also admit requests for this weaker tier
    #[arg(long, value_name = "TIER")]
    allow_tier: Vec<Tier>,
    /// Let requests allow public hosts
    #[arg(long)]
    allow_internet: bool,
    /// Defaults, ceilings, secrets and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Clean sandboxes kept ready, for each tier and image in use (default: as --max-running)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=4096))]
    pool: Option<u16>,
    /// Programs running at once (default: twice the CPUs, and at least 4)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    max_running: Option<u16>,
    /// Requests that may wait for their turn; more get 429
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_queued: u16,
    /// How many of those running may be jobs' samples (default: as for eval, but at most three quarters)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    job_workers: Option<u16>,
    /// Refuse to start unless limits are enforced by cgroups
    #[arg(long)]
    require_cgroup: bool,
    /// Serve only the program that started this, as its operator: print a free port's URL and a new key, and stop when standard input ends
    #[arg(long, conflicts_with_all = ["listen", "allow_internet"])]
    private: bool,
}

struct Started {
    listener: TcpListener,
    router: axum::Router,
    jobs: Arc<Jobs>,
    residents: Arc<Residents>,
    _key_file: Option<tempfile::NamedTempFile>,
}

pub async fn serve(options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    let is_private = options.private;
    let orphaned = async {
        match is_private {
            true => {
                drop(host::detached(|| Ok(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?)).await)
            }
            false => std::future::pending().await,
        }
    };
    let mut orphaned = std::pin::pin!(orphaned);
    let Started { listener, router, jobs, residents, _key_file } = tokio::select! {
        started = start(options) => started?,
        () = &mut orphaned => return Ok(0),
        code = interrupts.next() => return Ok(code),
    };
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    // A failure here costs only latency.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let server = tokio::spawn(
        axum::serve(listener, router).with_graceful_shutdown(async { drop(stopped.await) }).into_future(),
    );

    // Ctrl-C at a terminal is meant for the program that started a private server.
    let told = async { while interrupts.next().await == 130 && is_private {} };
    tokio::select! { () = told => {}, () = orphaned => {} }
    drop(stop);
    jobs.suspend();
    if !is_private {
        eprintln!(
            "flashpan: stopping; runs in progress have {} s, or until a second signal",
            DRAIN.as_secs()
        );
    }
    tokio::select! {
        _ = async { tokio::join!(residents.stop(), tokio::time::timeout(DRAIN, server)) } => {}
        _ = interrupts.next() => {}
    }
    Ok(0)
}

async fn start(mut options: Options) -> Result<Started> {
    let (mut home, cache, config) = (Home::open()?, Cache::open()?, Config::load(options.config.as_deref())?);
    let mut callers = Callers::Remote { allow_internet: options.allow_internet };
    if options.private {
        (callers, options.listen, options.pool) =
            (Callers::Local, "127.0.0.1:0".into(), options.pool.or(Some(1)));
    }
    let services = config.services(&home, &cache, callers)?;
    let keep = config.jobs.keep()?;
    let given = std::env::var("FLASHPAN_API_KEY").ok();
    let key = given.clone().map_or_else(|| home.key_or_create(), Ok)?;
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "the API key must be printable ASCII without spaces, and not empty; correct FLASHPAN_API_KEY or unset it"
    );
    // Bound first, so that a port in use is found before any build; listening comes last.
    let socket = bind(&options.listen)
        .await
        .with_context(|| format!("cannot listen on {}; change --listen", options.listen))?;

    let tiers = Tiers::new(Images::new(&home, cache), config.walls(&home)?)?;
    let choice = tiers.choose(options.tier, home.strongest_tier(), BASE).await?;
    options.allow_tier.extend((options.private && choice.tier == Tier::Vm).then_some(Tier::Container));
    let weakest = options.allow_tier.iter().copied().fold(choice.tier, Tier::min);
    if let (true, Some(obstacle)) = (options.require_cgroup, tiers.shortfall(weakest)) {
        return Err(obstacle).context("--require-cgroup is set");
    }
    announce(&tiers, &choice);
    home.record_tier(choice.tier)?;

    let running = options.max_running.map_or((2 * host::cpus()).max(4), usize::from);
    let workers = choice.usual_workers().min(running - running / 4);
    let capacity = Capacity {
        pool: options.pool.map_or(running, usize::from),
        running,
        queued: options.max_queued.into(),
        workers: options.job_workers.map_or(workers, usize::from).min(running),
        builds_missing: config.images.build_missing.unwrap_or(true),
    };
    let engine = Engine::start(tiers.clone(), choice, &options.allow_tier, capacity, services).await?;
    // A step may run as root.
    let templates = config
        .images
        .templates
        .unwrap_or(config.sandboxes.root)
        .then(|| Templates::start(tiers, Arc::clone(&engine)));

    let jobs = Jobs::start(home.dir().join("jobs"), Arc::clone(&engine), keep);

    let residents = Residents::start(Arc::clone(&engine), home.dir(), config.sandboxes);
    // Whoever has the usual key is held to ceilings that a private server lacks.
    let secret =
        if options.private { format!("e2b_{}", hex::encode(host::random::<20>())) } else { key.clone() };
    let caller = Key::new(key.as_bytes()).replaced_by(secret.as_bytes());
    let router = api::router(engine, Arc::clone(&jobs), Arc::clone(&residents), templates, caller);
    let listener = socket.listen(BACKLOG)?;
    if options.private {
        println!(
            "{}",
            serde_json::json!({"url": format!("http://{}", listener.local_addr()?), "key": secret})
        );
        return Ok(Started { listener, router, jobs, residents, _key_file: None });
    }

    // A log must not hold the key, yet the line must work in any shell of this user's.
    let copy = given.filter(|_| !std::io::stderr().is_terminal()).map(|key| home.stage(&key)).transpose()?;
    let key_word = match &copy {
        _ if std::io::stderr().is_terminal() => shell_word(&key),
        Some(copy) => read_word(copy.path()),
        None => read_word(&home.key_path()),
    };
    eprintln!("{}", greeting(listener.local_addr()?, &key_word));
    Ok(Started { listener, router, jobs, residents, _key_file: copy })
}

async fn bind(address: &str) -> Result<TcpSocket> {
    let address = tokio::net::lookup_host(address).await?.next().context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn greeting(listening: SocketAddr, key_word: &str) -> String {
    let mut local = listening;
    if local.ip().is_unspecified() {
        local.set_ip(if local.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!(
        "flashpan: listening on http://{listening}. Try:\n\n\
         curl -s 'http://{local}/execute' -H X-API-Key:{key_word} -d '{{\"code\": \"print(6*7)\"}}'\n"
    )
}

fn read_word(path: &Path) -> String {
    format!("\"$(cat {})\"", shell_word(&path.to_string_lossy()))
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
