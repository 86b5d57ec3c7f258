//! `[cluster]` in the configuration, and the flags that outrank it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::{Client, ConnectOptions, Event, ServerAddr};
use flashpan_host::{scaled_timeout, setting};
use flashpan_types::policy::within;
use serde::Deserialize;

/// The first connection is no news.
static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Default, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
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
    #[arg(skip)]
    secret_file: Option<PathBuf>,
    #[arg(skip)]
    name: Option<String>,
    #[arg(skip)]
    pub(super) replicas: Option<usize>,
    #[arg(skip)]
    lost_seconds: Option<u32>,
}

impl std::fmt::Debug for Settings {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Settings").finish_non_exhaustive()
    }
}

impl Settings {
    pub fn over(self, file: Settings) -> Settings {
        Settings {
            nats: self.nats.or(file.nats).filter(|urls| !urls.is_empty()),
            nats_creds: self.nats_creds.or(file.nats_creds),
            nats_ca: self.nats_ca.or(file.nats_ca),
            nats_cert: self.nats_cert.or(file.nats_cert),
            nats_key: self.nats_key.or(file.nats_key),
            ..file
        }
    }

    /// Each with the name of its setting.
    pub fn files(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let all = [
            ("nats_creds", &mut self.nats_creds),
            ("nats_ca", &mut self.nats_ca),
            ("nats_cert", &mut self.nats_cert),
            ("nats_key", &mut self.nats_key),
            ("secret_file", &mut self.secret_file),
        ];
        all.into_iter().filter_map(|(key, path)| Some((key, path.as_mut()?)))
    }

    pub fn check(&self) -> Result<()> {
        within("cluster.replicas", self.replicas, 1..=5)?;
        within("cluster.lost_seconds", self.lost_seconds, 3..=600)?;
        let is_plain = |name: &String| {
            (1..=64).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic())
        };
        ensure!(
            self.name.iter().all(is_plain),
            "`cluster.name` must be 1 to 64 ASCII characters, and no spaces"
        );
        ensure!(
            self.nats_cert.is_some() == self.nats_key.is_some(),
            "a client certificate needs both `--nats-cert` and `--nats-key`; give the other, or neither"
        );
        self.clone().files().try_for_each(|(key, path)| read(key, path).map(drop))?;
        self.addresses().and(self.own_secret()).map(drop)
    }

    /// How long a node may be silent before its work goes to others.
    pub(super) fn lost(&self) -> Duration {
        scaled_timeout(self.lost_seconds.unwrap_or(15))
    }

    pub(super) fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned())
    }

    /// If there is none, the server's own key stands in.
    pub fn own_secret(&self) -> Result<Option<String>> {
        let stored = self.secret_file.as_deref().map(|path| read("secret_file", path));
        let secret =
            setting("FLASHPAN_CLUSTER_SECRET").or(stored.transpose()?).map(|text| text.trim().to_owned());
        ensure!(
            secret.as_ref().is_none_or(|secret| secret.len() >= 16),
            "the cluster's secret is shorter than 16 characters; make one with `openssl rand -hex 32`"
        );
        Ok(secret)
    }

    /// No message repeats a URL, which may hold a password.
    fn addresses(&self) -> Result<Vec<ServerAddr>> {
        let parse = |url: &str| {
            url.trim().parse().ok().context("`--nats` must be like nats://HOST:4222 or tls://HOST:4222")
        };
        self.nats.iter().flat_map(|urls| urls.split(',')).map(parse).collect()
    }

    pub(super) async fn connect(&self) -> Result<Client> {
        self.check()?;
        let addresses = self.addresses()?;
        let first =
            addresses.first().context("no NATS server is named; give `--nats URL`, or `--config FILE`")?;
        let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut options = match (first.username(), first.password()) {
            (Some(user), Some(password)) => {
                ConnectOptions::with_user_and_password(decode(user), decode(password))
            }
            (Some(token), None) => ConnectOptions::with_token(decode(token)),
            _ => ConnectOptions::new(),
        };
        if let Some(path) = &self.nats_creds {
            let text = read("nats_creds", path)?;
            options = match text.trim() {
                seed if seed.starts_with("SU") => options.nkey(seed.into()),
                _ => options
                    .credentials(&text)
                    .context("`--nats-creds` is neither a .creds file nor a seed")?,
            };
        }
        if let Some(path) = self.nats_ca.clone() {
            options = options.add_root_certificates(path).require_tls(true);
        }
        if let Some((chain, key)) = self.nats_cert.clone().zip(self.nats_key.clone()) {
            options = options.add_client_certificate(chain, key).require_tls(true);
        }
        // It fails only if there is one already.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let options = options
            .name(format!("flashpan {}", self.name()))
            .ping_interval(self.lost() / 2)
            .request_timeout(Some(self.lost()))
            .reconnect_delay_callback(|tries| {
                Duration::from_millis(100 * tries.saturating_sub(1).min(10) as u64)
            })
            .event_callback(async |event| match event {
                Event::Connected if HAS_CONNECTED.swap(true, Ordering::Relaxed) => {
                    tracing::info!("NATS: connected again")
                }
                Event::Disconnected | Event::SlowConsumer(_) | Event::ServerError(_) => {
                    tracing::warn!("NATS: {event}")
                }
                _ => {}
            });
        let place = format!("{}:{}", first.host(), first.port());
        let cure = "start it, or correct `--nats`, its credentials or `--nats-ca`";
        options
            .connect(addresses)
            .await
            .map_err(|error| anyhow::anyhow!("cannot use NATS at {place}: {error}; {cure}"))
    }
}

fn read(key: &str, path: &Path) -> Result<String> {
    flashpan_host::read_text(path, 1)
        .with_context(|| format!("reading {}, which is `cluster.{key}`", path.display()))
}
