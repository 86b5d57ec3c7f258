//! The credentials that `docker login` leaves: in its configuration file, or with a helper that the file names.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use flashpan_host::{env_var, last_lines, read_text};
use serde::Deserialize;

use crate::name::DOCKER_HUB;

/// Docker files the Hub's credentials under this address.
const HUB_ADDRESS: &str = "https://index.docker.io/v1/";

/// A `Credentials` logs in to one registry. It has no `Debug`, so that it cannot reach a log.
pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// This refresh token is exchanged for an access token.
    Refresh(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, AuthEntry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Credentials {
    /// Returns the user's Docker credentials for `registry`, if there are any.
    pub fn find(registry: &str) -> Result<Option<Credentials>> {
        let dir = env_var("DOCKER_CONFIG")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".docker")));
        let Some(path) = dir.map(|dir| dir.join("config.json")).filter(|path| path.exists()) else {
            return Ok(None);
        };
        Credentials::from_config(&path, registry)
            .with_context(|| format!("reading the credentials in {}", path.display()))
    }

    fn from_config(path: &Path, registry: &str) -> Result<Option<Credentials>> {
        // The parser's own report could quote a password.
        let config: DockerConfig = serde_json::from_str(&read_text(path, 4)?).map_err(|error| {
            anyhow!("line {} is not what Docker writes; run `docker login` again", error.line())
        })?;
        if let Some(auth) = entry_for(config.auths, registry)
            && let Some(credentials) = auth.into_credentials()?
        {
            return Ok(Some(credentials));
        }
        match entry_for(config.cred_helpers, registry).or(config.creds_store) {
            Some(helper) if !helper.is_empty() => {
                ask_helper(&helper, if registry == DOCKER_HUB { HUB_ADDRESS } else { registry })
            }
            _ => Ok(None),
        }
    }

    /// Returns the `Authorization` value for HTTP Basic, unless this is a refresh token.
    pub fn basic(&self) -> Option<String> {
        let Credentials::Password { user, password } = self else { return None };
        Some(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))
    }
}

impl AuthEntry {
    fn into_credentials(self) -> Result<Option<Credentials>> {
        if !self.identitytoken.is_empty() {
            return Ok(Some(Credentials::Refresh(self.identitytoken)));
        } else if self.auth.is_empty() {
            return Ok((!self.username.is_empty())
                .then_some(Credentials::Password { user: self.username, password: self.password }));
        }
        let pair = STANDARD_PAD_INDIFFERENT
            .decode(self.auth.trim())
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok());
        let (user, password) = pair
            .as_deref()
            .and_then(|pair| pair.split_once(':'))
            .context("`auth` is not USER:PASSWORD in base64")?;
        Ok(Some(Credentials::Password { user: user.into(), password: password.into() }))
    }
}

/// Returns a registry's entry in one of the configuration's tables.
fn entry_for<T>(table: Option<BTreeMap<String, T>>, registry: &str) -> Option<T> {
    table?.into_iter().find(|(key, _)| host_of(key) == registry).map(|(_, entry)| entry)
}

/// Returns the registry that a table's key names. A key may be a whole URL.
fn host_of(key: &str) -> String {
    let host =
        key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(key).to_ascii_lowercase();
    if ["index.docker.io", "registry-1.docker.io"].contains(&host.as_str()) {
        DOCKER_HUB.into()
    } else {
        host
    }
}

/// Runs `docker-credential-NAME get` for the registry at `address`.
fn ask_helper(name: &str, address: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct HelperAnswer {
        username: String,
        secret: String,
    }
    ensure!(!name.contains('/'), "{name:?} is no helper's name");
    let program = format!("docker-credential-{name}");
    let started = Command::new(&program)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let Ok(mut helper) = started else {
        // A file copied from a desktop names a helper, and public images need none.
        eprintln!("flashpan: {program:?} cannot be run, so the registry gets no credentials");
        return Ok(None);
    };
    if let Some(mut stdin) = helper.stdin.take() {
        // A helper that has ended already says why in its output.
        let _ = stdin.write_all(address.as_bytes());
    }
    let output = helper.wait_with_output()?;
    let complaint = last_lines(&[&output.stdout[..], &output.stderr].concat(), 3);
    match serde_json::from_slice(&output.stdout) {
        Ok(HelperAnswer { secret, .. }) if secret.is_empty() => Ok(None),
        Ok(HelperAnswer { username, secret }) if username == "<token>" => {
            Ok(Some(Credentials::Refresh(secret)))
        }
        Ok(HelperAnswer { username, secret }) => {
            Ok(Some(Credentials::Password { user: username, password: secret }))
        }
        Err(_) if output.status.success() => bail!("{program} did not answer with a user and a secret"),
        // The helpers' protocol has no other way to say this.
        Err(_) if complaint.contains("credentials not found") => Ok(None),
        Err(_) => bail!("{program} failed: {complaint}"),
    }
}
