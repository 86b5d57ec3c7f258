//! `flashpan serve`.

use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_builder::templates::Templates;
use flashpan_cluster::Cluster;
use flashpan_cluster::nodes::Node;
use flashpan_eval::GradingContext;
use flashpan_eval::Jobs;
use flashpan_host::progress::notice;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::{self};
use flashpan_host::store::room::Room;
use flashpan_image::{BASE, Images};
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_runtime::{Capacity, HostResources, Principals, Runner, Scheduler, Tiers};
use flashpan_server::{Key, Links, Listener, Relay, Tunnels};
use flashpan_types::policy::Tier;
use tokio::net::{TcpListener, TcpSocket};

use super::config::{Callers, Config};
use super::server_table::ServerTable;
use super::{Interrupts, announce, log};

const BACKLOG: u32 = 4096;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Defaults, ceilings, secrets and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only check the configuration, and exit
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    server: ServerTable,
    #[command(flatten)]
    cluster: flashpan_cluster::Settings,
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    pub log_format: log::Format,
    /// Serve only the program that started this, as its operator: print a free port's URL and a new key, and stop when standard input ends
    #[arg(long, conflicts_with_all = ["listen", "allow_internet", "tls_cert", "tls_key"])]
    private: bool,
}

struct Started {
    socket: TcpListener,
    listener: Listener,
    jobs: Arc<Jobs>,
    residents: Arc<LongLivedSandboxes>,
    relay: Option<Arc<Relay>>,
    tunnels: Option<Tunnels>,
    /// How long runs in progress get to finish after a signal.
    drain: Duration,
}

pub async fn serve(options: Options, interrupts: &mut Interrupts) -> Result<u8> {
    let (is_private, mut config) = (options.private, Config::load(options.config.as_deref())?);
    config.server = options.server.over(config.server);
    config.cluster = options.cluster.over(config.cluster);
    if options.check {
        config.check(&Home::open()?)?;
        notice("the configuration is valid");
        return Ok(0);
    }
    let orphaned = async {
        match is_private {
            true => drop(
                flashpan_host::detached(|| Ok(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?))
                    .await,
            ),
            false => std::future::pending().await,
        }
    };
    let mut orphaned = std::pin::pin!(orphaned);
    let Started { socket, listener, jobs, residents, relay, tunnels, drain } = tokio::select! {
        started = start(config, is_private) => started?,
        () = &mut orphaned => return Ok(0),
        code = interrupts.next() => return Ok(code),
    };
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = tokio::spawn(listener.serve(socket, tunnels, async { drop(stopped.await) }));
    tokio::spawn(return_free_memory());

    // Ctrl-C at a terminal is meant for the program that started a private server.
    let told = async { while interrupts.next().await == 130 && is_private {} };
    tokio::select! { () = told => {}, () = orphaned => {} }
    drop(stop);
    jobs.suspend();
    if !is_private {
        notice(&format!("stopping; runs in progress have {} s, or until a second signal", drain.as_secs()));
    }
    let leaving = async {
        if let Some(relay) = relay {
            relay.jobs.stop().await;
            relay.node.leave().await;
        }
    };
    tokio::select! {
        _ = async { tokio::join!(leaving, residents.stop(), tokio::time::timeout(drain, server)) } => {}
        _ = interrupts.next() => {}
    }
    Ok(0)
}

async fn start(config: Config, is_private: bool) -> Result<Started> {
    let (mut home, cache, mut options) = (Home::open()?, Cache::open()?, config.server.clone());
    let mut callers = Callers::Remote { allow_internet: options.allow_internet };
    if is_private {
        (callers, options.listen, options.pool) =
            (Callers::Local, Some("127.0.0.1:0".into()), options.pool.or(Some(1)));
        (options.tls_cert, options.tls_key) = (None, None);
    }
    let resources = HostResources {
        disk: Room {
            home: home.dir().into(),
            cache: cache.dir().into(),
            spare_mib: options.spare_disk_mib(),
        },
        memory: Arc::new(config.memory_monitor()?),
    };
    let rules = config.rules(&home, &cache, callers)?;
    let proxy = config.proxy(&home, callers)?;
    let tls = options.tls()?;
    let keep = config.jobs.keep()?;
    let given = std::env::var("FLASHPAN_API_KEY").ok();
    let key = given.clone().map_or_else(|| home.key_or_create(), Ok)?;
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
        "the API key must be printable ASCII without spaces, and not empty; correct FLASHPAN_API_KEY or unset it"
    );
    // Bound first, so that a port in use is found before any build; listening comes last.
    let socket = bind(options.address())
        .await
        .with_context(|| format!("cannot listen on {}; change --listen", options.address()))?;

    let mut node = None;
    if config.cluster.nats.is_some() && !is_private {
        node = Some(Node::join(Cluster::connect(&config.cluster, Some(key.clone())).await?, &home).await?);
    } else if !is_private {
        flashpan_cluster::Mirror::forget(&home);
    }

    let images = Images::new(&home, cache);
    let tiers = Tiers::new(Arc::clone(&images), config.walls(&home)?)?;
    let choice = tiers.choose(options.tier, home.strongest_tier(), BASE).await?;
    options.allow_tier.extend((is_private && choice.tier == Tier::Vm).then_some(Tier::Container));
    let weakest = options.allow_tier.iter().copied().fold(choice.tier, Tier::min);
    if let (true, Some(obstacle)) = (options.require_cgroup, tiers.shortfall(weakest)) {
        return Err(obstacle).context("--require-cgroup is set");
    }
    announce(&tiers, &choice);
    home.record_tier(choice.tier)?;

    let running = options.max_running.map_or((2 * flashpan_host::cpus()).max(4), usize::from);
    let workers = choice.usual_workers().min(running - running / 4);
    let capacity = Capacity {
        pool: options.pool.map_or(running, usize::from),
        running,
        queued: options.max_queued.unwrap_or(256).into(),
        workers: options.job_workers.map_or(workers, usize::from).min(running),
        builds_missing: config.images.build_missing.unwrap_or(true),
    };
    let key_copy = tiers.scratch_dir().join("api-key");
    let scheduler =
        Scheduler::start(tiers.clone(), choice, &options.allow_tier, capacity, resources.clone()).await?;
    let runner = Runner::new(scheduler, proxy);
    let mut own_key = Key::new(key.as_bytes());
    let principals = Principals::for_server(&home, own_key.id().clone(), rules)?;
    let grading = GradingContext {
        runner: runner.clone(),
        principals: Arc::clone(&principals),
        disk: resources.disk.clone(),
    };
    // A step may run as root.
    let templates = config
        .images
        .templates
        .unwrap_or(config.sandboxes.root)
        .then(|| Templates::start(tiers, &runner, Arc::clone(&principals), resources.clone()));

    let jobs = Jobs::start(home.dir().join("jobs"), grading.clone(), keep, is_private);

    let residents =
        LongLivedSandboxes::start(runner.clone(), Arc::clone(&principals), home.dir(), config.sandboxes);
    // Whoever has the usual key is held to ceilings that a private server lacks.
    let secret = is_private.then(keys::new_secret);
    if let Some(secret) = &secret {
        own_key = own_key.replaced_by(secret.as_bytes());
    }
    let (mut relay, mut tunnels) = (None, None);
    if let Some(node) = node {
        notice(&format!("this is the node {} of its cluster", node.id));
        tunnels = Some(node.listen().await?);
        relay = Some(Relay::start(node, grading.clone(), Home::open()?, images, keep).await?);
    }
    let links = Links::new(options.max_connections());
    let router = flashpan_server::router(flashpan_server::Parts {
        runner,
        principals,
        resources,
        jobs: Arc::clone(&jobs),
        residents: Arc::clone(&residents),
        templates,
        relay: relay.clone(),
        own_key,
        links: Arc::clone(&links),
        logs_requests: options.log_requests,
    })
    .await?;
    let (socket, scheme) = (socket.listen(BACKLOG)?, if tls.is_some() { "https" } else { "http" });
    if let Some(secret) = secret {
        println!("{}", serde_json::json!({"url": format!("http://{}", socket.local_addr()?), "key": secret}));
    } else {
        // A log must not hold the key, yet the line must work in any shell of this user's.
        let key_word = match given {
            _ if std::io::stderr().is_terminal() => shell_word(&key),
            Some(key) => write_private(&key_copy, &key).map(|()| read_word(&key_copy))?,
            None => read_word(&home.key_path()),
        };
        notice(&greeting(scheme, socket.local_addr()?, &key_word));
    }
    let listener = Listener { router, links, tls, idle: options.idle() };
    Ok(Started { socket, listener, jobs, residents, relay, tunnels, drain: options.drain() })
}

/// Otherwise a server would keep for good what its busiest moment took.
async fn return_free_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        drop(tokio::task::spawn_blocking(flashpan_confine::heap::trim).await);
    }
}

fn write_private(path: &Path, line: &str) -> Result<()> {
    Ok(writeln!(std::fs::File::options().write(true).create_new(true).mode(0o600).open(path)?, "{line}")?)
}

async fn bind(address: &str) -> Result<TcpSocket> {
    let address = tokio::net::lookup_host(address).await?.next().context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn greeting(scheme: &str, listening: SocketAddr, key_word: &str) -> String {
    let mut local = listening;
    if local.ip().is_unspecified() {
        local.set_ip(if local.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!(
        "listening on {scheme}://{listening}. Try:\n\n\
         curl -s '{scheme}://{local}/execute' -H X-API-Key:{key_word} -d '{{\"code\": \"print(6*7)\"}}'\n"
    )
}

fn read_word(path: &Path) -> String {
    format!("\"$(cat {})\"", shell_word(&path.to_string_lossy()))
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
