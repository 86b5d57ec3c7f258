//! Starting a server's parts, each before those that use it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashpan_builder::templates::TemplateService;
use flashpan_cluster::Cluster;
use flashpan_cluster::nodes::Node;
use flashpan_eval::{GradingContext, LocalJobs};
use flashpan_host::progress::notice;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::disk_reserve::DiskReserve;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys;
use flashpan_image::{BASE, ImageCatalog};
use flashpan_runtime::long_lived::LongLivedSandboxes;
use flashpan_runtime::{Capacity, HostResources, Principals, Runner, Scheduler, Tiers};
use flashpan_server::{ConnectionTable, HttpListener, OperatorKey, Relay, Tunnels};
use flashpan_types::policy::Tier;
use tokio::net::{TcpListener, TcpSocket};

use super::greeting::{KeyLocation, greet};
use crate::config::server_table::ServerTable;
use crate::config::{Callers, Config};
use crate::tier_notice::announce_tier;

const LISTEN_BACKLOG: u32 = 4096;
const DEFAULT_MAX_QUEUED: u16 = 256;

/// An `Audience` says whom a server serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Whoever has one of its keys.
    KeyHolders,
    /// Only the program that started it, as the operator. This is `--private`.
    Parent,
}

/// A `StartedServer` is listening, and has all that serving and stopping need.
pub struct StartedServer {
    pub socket: TcpListener,
    pub listener: HttpListener,
    pub jobs: Arc<LocalJobs>,
    pub sandboxes: Arc<LongLivedSandboxes>,
    /// This and `tunnels` exist only on a node of a cluster.
    pub relay: Option<Arc<Relay>>,
    pub tunnels: Option<Tunnels>,
    /// Runs in progress get this long to finish after a signal.
    pub drain_timeout: Duration,
}

/// Starts everything that `config` describes, and says where the server listens.
pub async fn start(config: Config, audience: Audience) -> Result<StartedServer> {
    let mut home = Home::open()?;
    let cache = Cache::open()?;
    let (server, callers) = match audience {
        Audience::KeyHolders => (config.server.clone(), config.remote_callers()),
        Audience::Parent => (config.server.clone().into_private(), Callers::Local),
    };
    let resources = HostResources {
        disk: DiskReserve {
            home: home.dir().into(),
            cache: cache.dir().into(),
            spare_mib: server.spare_disk_mib(),
        },
        memory: Arc::new(config.memory_monitor()?),
    };
    let rules = config.rules(&home, &cache, callers)?;
    let proxy = config.proxy(&home, callers)?;
    let tls = server.tls_acceptor()?;
    let job_retention = config.jobs.retention()?;
    let key = OperatorSecret::find(&mut home)?;
    // The socket is bound first, so that a port in use is found before any build. Listening comes last.
    let socket = bind(server.address())
        .await
        .with_context(|| format!("cannot listen on {}; change --listen", server.address()))?;
    let node = match audience {
        Audience::KeyHolders => join_cluster(&config, &key.secret, &home).await?,
        Audience::Parent => None,
    };

    let images = ImageCatalog::new(&home, cache);
    let tiers = Tiers::new(Arc::clone(&images), config.backend_settings(&home)?)?;
    let key_copy_path = tiers.scratch_dir().join("api-key");
    let scheduler = start_scheduler(&config, &server, audience, &tiers, &mut home, &resources).await?;
    let runner = Runner::new(scheduler, proxy);
    let mut operator_key = OperatorKey::new(key.secret.as_bytes());
    let principals = Principals::for_server(&home, operator_key.id().clone(), rules)?;
    runner.scheduler.prepare_for_keys(Arc::clone(&principals));
    let grading = GradingContext {
        runner: runner.clone(),
        principals: Arc::clone(&principals),
        disk: resources.disk.clone(),
    };
    // A step of a template's build may run as root, so templates follow that setting by default.
    let templates = if config.images.templates.unwrap_or(config.sandboxes.root) {
        Some(TemplateService::start(tiers, &runner, Arc::clone(&principals), resources.clone()))
    } else {
        None
    };
    let jobs = LocalJobs::start(
        home.dir().join("jobs"),
        grading.clone(),
        job_retention,
        audience == Audience::Parent,
    );
    let sandboxes =
        LongLivedSandboxes::start(runner.clone(), Arc::clone(&principals), home.dir(), config.sandboxes);

    // A private server takes a new key, since whoever has the usual one is held to ceilings that it lacks.
    let private_secret = (audience == Audience::Parent).then(keys::new_secret);
    if let Some(secret) = &private_secret {
        operator_key = operator_key.replaced_by(secret.as_bytes());
    }
    let mut relay = None;
    let mut tunnels = None;
    if let Some(node) = node {
        notice(&format!("this is the node {} of its cluster", node.id));
        tunnels = Some(node.listen().await?);
        relay = Some(Relay::start(node, grading.clone(), Home::open()?, images, job_retention).await?);
    }
    let connections = ConnectionTable::new(server.max_connections());
    let router = flashpan_server::router(flashpan_server::ServerParts {
        runner,
        principals,
        resources,
        jobs: Arc::clone(&jobs),
        sandboxes: Arc::clone(&sandboxes),
        templates,
        relay: relay.clone(),
        operator_key,
        connections: Arc::clone(&connections),
        logs_requests: server.log_requests,
    })
    .await?;

    let socket = socket.listen(LISTEN_BACKLOG)?;
    let address = socket.local_addr()?;
    if let Some(secret) = private_secret {
        println!("{}", serde_json::json!({"url": format!("http://{address}"), "key": secret}));
    } else {
        let stored_path = home.key_path();
        let location = if key.is_stored {
            KeyLocation::Stored(&stored_path)
        } else {
            KeyLocation::WriteTo(&key_copy_path)
        };
        greet(if tls.is_some() { "https" } else { "http" }, address, &key.secret, location)?;
    }
    let listener = HttpListener { router, connections, tls, idle_timeout: server.idle_timeout() };
    Ok(StartedServer {
        socket,
        listener,
        jobs,
        sandboxes,
        relay,
        tunnels,
        drain_timeout: server.drain_timeout(),
    })
}

/// An `OperatorSecret` is the secret of the server's own API key, and where it came from.
struct OperatorSecret {
    secret: String,
    /// The key is in `FLASHPAN_HOME`, rather than in `FLASHPAN_API_KEY`.
    is_stored: bool,
}

impl OperatorSecret {
    /// Takes the environment's key, or else the stored one, which is made if there is none.
    fn find(home: &mut Home) -> Result<OperatorSecret> {
        let key = match std::env::var("FLASHPAN_API_KEY") {
            Ok(secret) => OperatorSecret { secret, is_stored: false },
            Err(_) => OperatorSecret { secret: home.key_or_create()?, is_stored: true },
        };
        ensure!(
            !key.secret.is_empty() && key.secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "the API key must be printable ASCII without spaces, and not empty; correct FLASHPAN_API_KEY or unset it"
        );
        Ok(key)
    }
}

async fn bind(address: &str) -> Result<TcpSocket> {
    let address = tokio::net::lookup_host(address).await?.next().context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Joins the cluster that `config` names. With none, the home forgets any cluster that it was in.
async fn join_cluster(config: &Config, key: &str, home: &Home) -> Result<Option<Arc<Node>>> {
    if config.cluster.nats.is_none() {
        flashpan_cluster::Replicator::remove_sync_state(home);
        return Ok(None);
    }
    let cluster = Cluster::connect(&config.cluster, Some(key.into())).await?;
    Ok(Some(Node::join(cluster, home).await?))
}

/// Chooses and announces the default tier, and starts the scheduler with its pools.
async fn start_scheduler(
    config: &Config,
    server: &ServerTable,
    audience: Audience,
    tiers: &Tiers,
    home: &mut Home,
    resources: &HostResources,
) -> Result<Arc<Scheduler>> {
    let choice = tiers.choose(server.tier, home.strongest_tier(), BASE).await?;
    let mut other_tiers = server.allow_tier.clone();
    if audience == Audience::Parent && choice.tier == Tier::Vm {
        other_tiers.push(Tier::Container);
    }
    let weakest = other_tiers.iter().copied().fold(choice.tier, Tier::min);
    if server.require_cgroup
        && let Some(problem) = tiers.missing_enforcement(weakest)
    {
        return Err(problem).context("--require-cgroup is set");
    }
    announce_tier(tiers, &choice);
    home.record_tier(choice.tier)?;

    let running = server.max_running.map_or((2 * flashpan_host::cpus()).max(4), usize::from);
    let default_workers = choice.default_workers().min(running - running / 4);
    let capacity = Capacity {
        pool: server.pool.map_or(running, usize::from),
        running,
        queued: server.max_queued.unwrap_or(DEFAULT_MAX_QUEUED).into(),
        workers: server.job_workers.map_or(default_workers, usize::from).min(running),
        builds_missing: config.images.build_missing.unwrap_or(true),
    };
    Scheduler::start(tiers.clone(), choice, &other_tiers, capacity, resources.clone()).await
}
