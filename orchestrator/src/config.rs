//! The operator's TOML file. docs/configuration.md describes it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flashpan_audit::Log;
use flashpan_backend::Runtime;
use flashpan_egress::Tls;
use flashpan_eval::JobsTable;
use flashpan_host::setting;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::KeyFile;
use flashpan_protocol::Label;
use flashpan_runtime::{MemoryMonitor, Proxy, long_lived};
use flashpan_types::RunRules;
use flashpan_types::language::{Language, Languages};
use flashpan_types::policy::{Constraints, RequestedSecret, RunOptions, Secret};
use regex::bytes::Regex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::server_table::ServerTable;

/// How serde repeats a value that has the wrong type.
static VALUES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(string|integer|point) (".*"|`[^`]*`)"#).expect("the pattern is fixed"));

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: ServerTable,
    pub cluster: flashpan_cluster::Settings,
    defaults: RunOptions,
    pub ceilings: RunOptions,
    secrets: Vec<SecretSource>,
    languages: BTreeMap<String, Language>,
    pub images: ImagesTable,
    pub jobs: JobsTable,
    pub sandboxes: long_lived::Settings,
    output: OutputTable,
    proxy: ProxyTable,
    container: ContainerTable,
    confinement: ConfinementTable,
    pub audit: Option<flashpan_audit::Settings>,
    /// The file's own. Relative paths in it start from its directory.
    #[serde(skip)]
    path: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretSource {
    host: String,
    header: String,
    #[serde(default)]
    prefix: String,
    value: Option<String>,
    env: Option<String>,
    file: Option<PathBuf>,
    plain_http: Option<bool>,
}

impl std::fmt::Debug for SecretSource {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("SecretSource").field("host", &self.host).finish_non_exhaustive()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImagesTable {
    pub build_missing: Option<bool>,
    pub templates: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OutputTable {
    redact: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProxyTable {
    ca_file: Option<PathBuf>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ContainerTable {
    runtime: Option<String>,
    runtime_flags: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfinementTable {
    apparmor_profile: Option<String>,
    selinux_label: Option<String>,
}

/// Who the requests come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    /// The operator, at the command line.
    Local,
    Remote {
        allow_internet: bool,
    },
}

fn read_text(path: &Path) -> Result<String> {
    flashpan_host::read_text(path, 1)
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = |text: String| {
        toml::from_str(&text).map_err(|error| {
            // The parser's own report would show the line, and the line may hold a secret.
            let before = &text[..error.span().map_or(0, |span| span.start)];
            let said = VALUES.replace_all(error.message().as_bytes(), b"$1");
            anyhow!("line {}: {}", before.matches('\n').count() + 1, String::from_utf8_lossy(&said))
        })
    };
    read_text(path).and_then(parse).with_context(|| format!("in {}", path.display()))
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Config> {
        let Some(path) = path else { return Ok(Config::default()) };
        let mut config = Config { path: Some(std::path::absolute(path)?), ..read_toml(path)? };
        config.server.check().map_err(|error| config.blame(error.into()))?;
        let files = [&config.server.tls_cert, &config.server.tls_key];
        [config.server.tls_cert, config.server.tls_key] =
            files.map(|file| file.as_deref().map(|file| config.locate(file)));
        let mut cluster = std::mem::take(&mut config.cluster);
        cluster.files().for_each(|(_, file)| *file = config.locate(file));
        Ok(Config { cluster, ..config })
    }

    /// Finds whatever would stop a server, short of starting one.
    pub fn check(&self, home: &Home) -> Result<()> {
        self.walls(home)?;
        self.languages()?;
        self.server.tls()?;
        self.cluster.check()?;
        let terms = self.terms(Callers::Remote { allow_internet: self.server.allow_internet });
        let terms = self
            .tls()
            .and(self.jobs.keep())
            .and(self.memory_monitor())
            .and(terms)
            .map_err(|error| self.blame(error))?;
        for key in KeyFile::of(home).read()?.iter().filter(|key| key.revoked.is_none()) {
            terms.narrowed(&key.ceilings).with_context(|| format!("the ceilings of the key {}", key.name))?;
        }
        self.audit_settings(Callers::Local).map(drop)
    }

    pub fn memory_monitor(&self) -> Result<MemoryMonitor> {
        MemoryMonitor::new(self.server.spare_memory_mib, self.server.memory_overcommit())
    }

    fn locate(&self, file: &Path) -> PathBuf {
        self.path.as_deref().and_then(Path::parent).map_or(file.into(), |dir| dir.join(file))
    }

    fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.path {
            Some(path) => error.context(format!("in {}", path.display())),
            None => error,
        }
    }

    /// The files that hold Flashpan's keys and secrets.
    fn private(&self, home: &Home) -> Vec<PathBuf> {
        let secrets =
            self.secrets.iter().filter_map(|source| source.file.as_deref()).map(|file| self.locate(file));
        let paths = secrets
            .chain(self.path.clone())
            .chain(self.server.tls_key.clone())
            .chain(self.cluster.clone().files().map(|(_, file)| file.clone()).collect::<Vec<_>>())
            .chain([home.dir().to_owned()]);
        paths.map(|path| path.canonicalize().unwrap_or(path)).collect()
    }

    pub fn walls(&self, home: &Home) -> Result<flashpan_backend::Settings> {
        let ContainerTable { runtime, runtime_flags } = &self.container;
        let label = match (&self.confinement.apparmor_profile, &self.confinement.selinux_label) {
            (Some(_), Some(_)) => {
                return Err(
                    self.blame(anyhow!("name either `apparmor_profile` or `selinux_label`, not both"))
                );
            }
            (profile, context) => {
                profile.clone().map(Label::AppArmor).or(context.clone().map(Label::SeLinux))
            }
        };
        if runtime.is_none() && !runtime_flags.is_empty() {
            return Err(self.blame(anyhow!("`runtime_flags` needs `runtime`")));
        }
        let runtime = runtime.clone().map(|program| Runtime { program, flags: runtime_flags.clone() });
        Ok(flashpan_backend::Settings { runtime, label, private: self.private(home) })
    }

    /// Returns the languages, defaults and ceilings that requests are validated against.
    pub fn rules(&self, home: &Home, cache: &Cache, callers: Callers) -> Result<RunRules> {
        let mut constraints = self.terms(callers).map_err(|error| self.blame(error))?;
        if callers != Callers::Local {
            constraints.guarded = self.private(home);
            constraints.guarded.push(cache.dir().canonicalize()?);
        }
        Ok(RunRules { constraints, languages: self.languages()? })
    }

    /// Opens the audit log, and returns the proxy that records its connections there.
    pub fn proxy(&self, home: &Home, callers: Callers) -> Result<Proxy> {
        let tls = Arc::new(self.tls().map_err(|error| self.blame(error))?);
        Ok(Proxy { log: Log::open(home, self.audit_settings(callers)?)?, tls })
    }

    fn audit_settings(&self, callers: Callers) -> Result<flashpan_audit::Settings> {
        // A command without the server's configuration must not prune what that would keep.
        let keep_files =
            if callers == Callers::Local { 0 } else { flashpan_audit::Settings::default().keep_files };
        let settings = self.audit.unwrap_or(flashpan_audit::Settings { keep_files, ..Default::default() });
        ensure!(
            (1..=1 << 30).contains(&settings.rotate_kib),
            self.blame(anyhow!("`audit.rotate_kib` must be from 1 to 1073741824"))
        );
        Ok(settings)
    }

    pub fn languages(&self) -> Result<Languages> {
        Languages::default().with(self.languages.clone()).map_err(|error| self.blame(error))
    }

    fn terms(&self, callers: Callers) -> Result<Constraints> {
        let mut ceilings = self.ceilings.clone();
        if callers == (Callers::Remote { allow_internet: true }) {
            ceilings.policy.network.allow.get_or_insert_default().push("*".into());
        }
        let mut terms = Constraints::new(self.defaults.clone(), ceilings, callers == Callers::Local)?;
        terms.is_online = callers == Callers::Remote { allow_internet: true };
        if let Some(root) = terms.roots().find(|root| !root.exists()) {
            bail!(
                "the root {} in `ceilings.policy.filesystem` does not exist; make it, or correct it",
                root.display()
            );
        }
        terms.secrets = self.secrets.iter().map(|source| self.secret(source)).collect::<Result<_>>()?;
        for text in &self.output.redact {
            let pattern = Regex::new(text).context("in `output.redact`")?;
            ensure!(
                !pattern.is_match(b""),
                "{text:?} in `output.redact` matches an empty line, and so everywhere; use `+` for `*`"
            );
            terms.patterns.push(pattern);
        }
        Ok(terms)
    }

    fn secret(&self, source: &SecretSource) -> Result<Secret> {
        let SecretSource { host, header, prefix, plain_http, .. } = source;
        let value = match (&source.value, &source.env, &source.file) {
            (Some(value), None, None) => value.clone(),
            (None, Some(name), None) => setting(name)
                .with_context(|| format!("the secret for {host} is to come from ${name}; set it"))?,
            (None, None, Some(file)) => read_text(&self.locate(file))
                .with_context(|| format!("reading the secret in {}", file.display()))?,
            _ => bail!("the secret for {host} needs exactly one of `value`, `env` and `file`"),
        };

        Ok(Secret::new(
            &RequestedSecret { host: host.clone(), header: header.clone(), value, plain_http: *plain_http },
            prefix,
        )?)
    }

    fn tls(&self) -> Result<Tls> {
        let Some(file) = &self.proxy.ca_file else { return Ok(Tls::default()) };
        let text = read_text(&self.locate(file))
            .with_context(|| format!("reading `proxy.ca_file`, {}", file.display()))?;
        let roots: Vec<_> =
            CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
        ensure!(!roots.is_empty(), "`proxy.ca_file` must hold certificates in PEM");
        Ok(Tls::new(roots))
    }
}
