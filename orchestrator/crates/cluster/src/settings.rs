//! Reads `[cluster]` in the configuration and the flags that override it, and connects to NATS as they say.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::{Client, ConnectOptions, Event, ServerAddr};
use flashpan_host::{env_var, scaled_timeout};
use flashpan_types::policy::check_range;
use serde::Deserialize;

/// This is set by the first connection, so that only reconnections are logged.
static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

const DEFAULT_JOB_STORAGE_MIB: u32 = 64 << 10;
const CREDENTIALS_SETTING: &str = "nats_creds";

/// `ClusterSettings` say how to reach NATS and how this node behaves in its cluster.
#[derive(Clone, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, expecting = "struct Settings")]
pub struct ClusterSettings {
    /// The cluster's NATS servers, joined by commas. A user and a password, or a token, may stand before an `@`
    #[arg(long, value_name = "URL", env = "FLASHPAN_NATS", hide_env_values = true, global = true)]
    pub nats: Option<String>,
    /// A NATS `.creds` file, or one with an NKey's seed
    #[arg(long, value_name = "FILE", global = true)]
    nats_creds: Option<PathBuf>,
    /// Require TLS, and trust this authority for it, in PEM
    #[arg(long, value_name = "FILE", global = true)]
    nats_ca: Option<PathBuf>,
    /// A client certificate for NATS, in PEM
    #[arg(long, value_name = "FILE", global = true)]
    nats_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE", global = true)]
    nats_key: Option<PathBuf>,
    /// This file holds the cluster's secret.
    #[arg(skip)]
    secret_file: Option<PathBuf>,
    /// The node is listed under this name. The default is the host name.
    #[arg(skip)]
    name: Option<String>,
    /// JetStream keeps this many copies of each stream.
    #[arg(skip)]
    pub(crate) replicas: Option<usize>,
    /// A node that is silent for this many seconds counts as lost.
    #[arg(skip)]
    lost_seconds: Option<u32>,
    /// All jobs together may take this many MiB in NATS.
    #[arg(skip)]
    job_storage_mib: Option<u32>,
}

/// Shows no field, because a URL may hold a password.
impl std::fmt::Debug for ClusterSettings {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("ClusterSettings").finish_non_exhaustive()
    }
}

/// `ConnectionInputs` are what validation has parsed and read, so that connecting need not do so again.
struct ConnectionInputs {
    addresses: Vec<ServerAddr>,
    /// This is the content of the `nats_creds` file.
    credentials: Option<String>,
}

impl ClusterSettings {
    /// Returns these flags, with the configuration `file`'s value for each setting that they leave out.
    pub fn with_fallback(self, file: ClusterSettings) -> ClusterSettings {
        ClusterSettings {
            nats: self.nats.or(file.nats).filter(|urls| !urls.is_empty()),
            nats_creds: self.nats_creds.or(file.nats_creds),
            nats_ca: self.nats_ca.or(file.nats_ca),
            nats_cert: self.nats_cert.or(file.nats_cert),
            nats_key: self.nats_key.or(file.nats_key),
            ..file
        }
    }

    /// Returns every file that the settings name, each with the name of its setting.
    pub fn files(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let all = [
            (CREDENTIALS_SETTING, &mut self.nats_creds),
            ("nats_ca", &mut self.nats_ca),
            ("nats_cert", &mut self.nats_cert),
            ("nats_key", &mut self.nats_key),
            ("secret_file", &mut self.secret_file),
        ];
        all.into_iter().filter_map(|(key, path)| Some((key, path.as_mut()?)))
    }

    /// Checks that every setting is valid and that every file can be read.
    pub fn check(&self) -> Result<()> {
        self.validate_connection()?;
        self.secret()?;
        Ok(())
    }

    fn validate_connection(&self) -> Result<ConnectionInputs> {
        check_range("cluster.replicas", self.replicas, 1..=5)?;
        check_range("cluster.lost_seconds", self.lost_seconds, 3..=600)?;
        check_range("cluster.job_storage_mib", self.job_storage_mib, 1..=u32::MAX)?;
        if let Some(name) = &self.name {
            ensure!(
                (1..=64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic()),
                "`cluster.name` must be 1 to 64 ASCII characters, and no spaces"
            );
        }
        ensure!(
            self.nats_cert.is_some() == self.nats_key.is_some(),
            "a client certificate needs both `--nats-cert` and `--nats-key`; give the other, or neither"
        );
        let mut credentials = None;
        for (key, path) in self.clone().files() {
            let text = read_setting_file(key, path)?;
            if key == CREDENTIALS_SETTING {
                credentials = Some(text);
            }
        }
        Ok(ConnectionInputs { addresses: self.addresses()?, credentials })
    }

    /// Returns how long a node may be silent before its work goes to others.
    pub(crate) fn node_timeout(&self) -> Duration {
        scaled_timeout(self.lost_seconds.unwrap_or(15))
    }

    /// Returns how much all jobs together may take in NATS.
    pub(crate) fn job_storage_bytes(&self) -> u64 {
        u64::from(self.job_storage_mib.unwrap_or(DEFAULT_JOB_STORAGE_MIB)) << 20
    }

    /// Returns the name under which this node is listed.
    pub(crate) fn node_name(&self) -> String {
        self.name.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    }

    /// Returns the cluster's secret, from the environment or else from its file, or `None` if neither gives one.
    pub(crate) fn secret(&self) -> Result<Option<String>> {
        let from_file = match &self.secret_file {
            Some(path) => Some(read_setting_file("secret_file", path)?),
            None => None,
        };
        let secret = env_var("FLASHPAN_CLUSTER_SECRET").or(from_file).map(|text| text.trim().to_owned());
        ensure!(
            secret.as_ref().is_none_or(|secret| secret.len() >= 16),
            "the cluster's secret is shorter than 16 characters; make one with `openssl rand -hex 32`"
        );
        Ok(secret)
    }

    /// Parses the NATS servers' URLs. No error repeats a URL, which may hold a password.
    fn addresses(&self) -> Result<Vec<ServerAddr>> {
        let parse = |url: &str| {
            url.trim().parse().ok().context("`--nats` must be like nats://HOST:4222 or tls://HOST:4222")
        };
        self.nats.iter().flat_map(|urls| urls.split(',')).map(parse).collect()
    }

    /// Connects to NATS. The client reconnects by itself from then on.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let ConnectionInputs { addresses, credentials } = self.validate_connection()?;
        let first =
            addresses.first().context("no NATS server is named; give `--nats URL`, or `--config FILE`")?;
        let mut options = authentication(first, credentials.as_deref())?;
        if let Some(path) = self.nats_ca.clone() {
            options = options.add_root_certificates(path).require_tls(true);
        }
        if let Some((chain, key)) = self.nats_cert.clone().zip(self.nats_key.clone()) {
            options = options.add_client_certificate(chain, key).require_tls(true);
        }
        // This fails only if a provider is installed already.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let options = options
            .name(format!("flashpan {}", self.node_name()))
            .ping_interval(self.node_timeout() / 2)
            .request_timeout(Some(self.node_timeout()))
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(100 * attempts.saturating_sub(1).min(10) as u64)
            })
            .event_callback(log_event);
        let server = format!("{}:{}", first.host(), first.port());
        let advice = "start it, or correct `--nats`, its credentials or `--nats-ca`";
        options
            .connect(addresses)
            .await
            .map_err(|error| anyhow!("cannot use NATS at {server}: {error}; {advice}"))
    }
}

/// Returns options that authenticate with the user or token in `address`, and with a `.creds` file or an NKey's seed.
fn authentication(address: &ServerAddr, credentials: Option<&str>) -> Result<ConnectOptions> {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let options = match (address.username(), address.password()) {
        (Some(user), Some(password)) => {
            ConnectOptions::with_user_and_password(decode(user), decode(password))
        }
        (Some(token), None) => ConnectOptions::with_token(decode(token)),
        _ => ConnectOptions::new(),
    };
    match credentials {
        None => Ok(options),
        Some(seed) if seed.trim().starts_with("SU") => Ok(options.nkey(seed.trim().into())),
        Some(text) => options.credentials(text).context("`--nats-creds` is neither a .creds file nor a seed"),
    }
}

async fn log_event(event: Event) {
    match event {
        Event::Connected if HAS_CONNECTED.swap(true, Ordering::Relaxed) => {
            tracing::info!("NATS: connected again")
        }
        Event::Disconnected | Event::SlowConsumer(_) | Event::ServerError(_) => {
            tracing::warn!("NATS: {event}")
        }
        _ => {}
    }
}

fn read_setting_file(key: &str, path: &Path) -> Result<String> {
    flashpan_host::read_text(path, 1)
        .with_context(|| format!("reading {}, which is `cluster.{key}`", path.display()))
}
