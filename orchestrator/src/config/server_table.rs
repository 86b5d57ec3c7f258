//! How a server runs: `[server]` in the configuration, and the flags of `serve`, which outrank it.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use flashpan_host::memory::MemoryMeter;
use flashpan_types::policy::{InvalidRequest, Tier, check_range};
use rustix::process::Resource;
use serde::Deserialize;

/// A `ServerTable` holds a server's settings. Those that clap skips can be given only in the file.
#[derive(Debug, Clone, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct ServerTable {
    /// By default 127.0.0.1:8787
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// By default vm if it works here, else container
    #[arg(long)]
    pub tier: Option<Tier>,
    /// Also admit requests for this weaker tier
    #[arg(long, value_name = "TIER")]
    pub allow_tier: Vec<Tier>,
    /// Let requests allow public hosts
    #[arg(long)]
    pub allow_internet: bool,
    /// Clean sandboxes kept ready, for each tier and image in use (default: as --max-running)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=4096))]
    pub pool: Option<u16>,
    /// Programs running at once (default: twice the CPUs, and at least 4)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub max_running: Option<u16>,
    /// Requests that may wait for their turn; more get 429 (default 256)
    #[arg(long, value_name = "N")]
    pub max_queued: Option<u16>,
    /// How many of those running may be jobs' samples (default: as for eval, but at most three quarters)
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=4096))]
    pub job_workers: Option<u16>,
    /// Refuse to start unless limits are enforced by cgroups
    #[arg(long)]
    pub require_cgroup: bool,
    /// Serve HTTPS with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Log a line for each request
    #[arg(long)]
    pub log_requests: bool,
    #[arg(skip)]
    max_connections: Option<u32>,
    #[arg(skip)]
    idle_seconds: Option<u32>,
    #[arg(skip)]
    drain_seconds: Option<u32>,
    #[arg(skip)]
    pub spare_memory_mib: Option<u32>,
    #[arg(skip)]
    memory_overcommit: Option<u32>,
    #[arg(skip)]
    spare_disk_mib: Option<u32>,
}

impl ServerTable {
    /// Returns these flags, with the file's settings wherever no flag was given.
    pub fn over(self, file: ServerTable) -> ServerTable {
        ServerTable {
            listen: self.listen.or(file.listen),
            tier: self.tier.or(file.tier),
            allow_tier: [self.allow_tier, file.allow_tier].concat(),
            allow_internet: self.allow_internet || file.allow_internet,
            pool: self.pool.or(file.pool),
            max_running: self.max_running.or(file.max_running),
            max_queued: self.max_queued.or(file.max_queued),
            job_workers: self.job_workers.or(file.job_workers),
            require_cgroup: self.require_cgroup || file.require_cgroup,
            tls_cert: self.tls_cert.or(file.tls_cert),
            tls_key: self.tls_key.or(file.tls_key),
            log_requests: self.log_requests || file.log_requests,
            ..file
        }
    }

    /// Returns the settings of a private server: plain HTTP on a free port of loopback, and a small pool.
    pub fn into_private(self) -> ServerTable {
        ServerTable {
            listen: Some("127.0.0.1:0".into()),
            pool: self.pool.or(Some(1)),
            tls_cert: None,
            tls_key: None,
            ..self
        }
    }

    /// Checks that the file's numbers are in range, as clap does for the flags.
    pub fn check(&self) -> Result<(), InvalidRequest> {
        check_range("server.pool", self.pool, 0..=4096)?;
        check_range("server.max_running", self.max_running, 1..=4096)?;
        check_range("server.job_workers", self.job_workers, 1..=4096)?;
        check_range("server.max_connections", self.max_connections, 8..=1_000_000)?;
        check_range("server.idle_seconds", self.idle_seconds, 1..=86_400)?;
        check_range("server.drain_seconds", self.drain_seconds, 0..=86_400)?;
        check_range("server.memory_overcommit", self.memory_overcommit, 1..=64)?;
        Ok(())
    }

    /// Returns the host and the port to listen on.
    pub fn address(&self) -> &str {
        self.listen.as_deref().unwrap_or("127.0.0.1:8787")
    }

    /// Loads the certificate and its key, or returns `None` if the server speaks plain HTTP.
    pub fn tls_acceptor(&self) -> anyhow::Result<Option<tokio_rustls::TlsAcceptor>> {
        match (self.tls_cert.clone(), self.tls_key.clone()) {
            (Some(chain), Some(key)) => flashpan_server::tls::acceptor([chain, key]).map(Some),
            (None, None) => Ok(None),
            _ => anyhow::bail!("TLS needs both `--tls-cert` and `--tls-key`; give the other, or neither"),
        }
    }

    /// Returns the limit on connections. By default it is low enough to leave sandboxes most of the descriptors, and
    /// most of the memory: a connection's own buffers can take a quarter of a MiB.
    pub fn max_connections(&self) -> usize {
        let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let memory_mib = MemoryMeter::of_this_process().read().map_or(u64::MAX, |memory| memory.total_mib);
        let default =
            u32::try_from((descriptors / 4).min(memory_mib.max(1024)).min(8192)).unwrap_or(u32::MAX);
        self.max_connections.unwrap_or(default) as usize
    }

    /// Returns how long a connection may be idle. By default that is longer than the five minutes for which E2B's
    /// clients keep one, so that they close first.
    pub fn idle_timeout(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.unwrap_or(600).into())
    }

    /// Returns how long runs in progress get to finish after a signal.
    pub fn drain_timeout(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.unwrap_or(30).into())
    }

    /// Returns the number that a run's memory limit is divided by when it is reserved.
    pub fn memory_overcommit(&self) -> u32 {
        self.memory_overcommit.unwrap_or(1)
    }

    /// Returns how much disk space is kept free.
    pub fn spare_disk_mib(&self) -> u64 {
        self.spare_disk_mib.unwrap_or(256).into()
    }
}
