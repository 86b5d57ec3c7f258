//! The credentials that `docker login` leaves: in its configuration file, or with a helper that the file names.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use flashpan_host::{last_lines, read_text, setting};
use serde::Deserialize;

use super::name::DOCKER_HUB;

/// What Docker files the Hub's credentials under.
const HUB_ADDRESS: &str = "https://index.docker.io/v1/";

/// It has no `Debug`, so that it cannot reach a log.
pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// To be exchanged for an access token.
    Refresh(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Auth>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Auth {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl Credentials {
    pub fn find(registry: &str) -> Result<Option<Credentials>> {
        let dir = setting("DOCKER_CONFIG")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".docker")));
        let Some(path) = dir.map(|dir| dir.join("config.json")).filter(|path| path.exists()) else {
            return Ok(None);
        };
        let find = || {
            // The parser's own report could quote a password.
            let config: DockerConfig = serde_json::from_str(&read_text(&path, 4)?).map_err(|error| {
                anyhow!("line {} is not what Docker writes; run `docker login` again", error.line())
            })?;
            let own = config.cred_helpers.into_iter().flatten().find(|(key, _)| host_of(key) == registry);
            let helper = own.map(|(_, helper)| helper).or(config.creds_store).filter(|name| !name.is_empty());
            let auth = config.auths.into_iter().flatten().find(|(key, _)| host_of(key) == registry);
            match (auth.map(|(_, auth)| auth.read()).transpose()?.flatten(), helper) {
                (None, Some(helper)) => {
                    ask_helper(&helper, if registry == DOCKER_HUB { HUB_ADDRESS } else { registry })
                }
                (found, _) => Ok(found),
            }
        };
        find().with_context(|| format!("reading the credentials in {}", path.display()))
    }

    pub fn basic(&self) -> Option<String> {
        let Credentials::Password { user, password } = self else { return None };
        Some(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))
    }
}

impl Auth {
    fn read(self) -> Result<Option<Credentials>> {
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

/// A key may be a whole URL.
fn host_of(key: &str) -> String {
    let host =
        key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(key).to_ascii_lowercase();
    if ["index.docker.io", "registry-1.docker.io"].contains(&host.as_str()) {
        DOCKER_HUB.into()
    } else {
        host
    }
}

fn ask_helper(name: &str, address: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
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
        // A file copied from a desktop names one, and public images need none.
        eprintln!("flashpan: {program:?} cannot be run, so the registry gets no credentials");
        return Ok(None);
    };
    // One that has ended already says why below.
    let _ = helper.stdin.take().map(|mut stdin| stdin.write_all(address.as_bytes()));
    let output = helper.wait_with_output()?;
    let said = last_lines(&[&output.stdout[..], &output.stderr].concat(), 3);
    match serde_json::from_slice(&output.stdout) {
        Ok(Answer { secret, .. }) if secret.is_empty() => Ok(None),
        Ok(Answer { username, secret }) if username == "<token>" => Ok(Some(Credentials::Refresh(secret))),
        Ok(Answer { username, secret }) => {
            Ok(Some(Credentials::Password { user: username, password: secret }))
        }
        Err(_) if output.status.success() => bail!("{program} did not answer with a user and a secret"),
        Err(_) if said.contains("credentials not found") => Ok(None),
        Err(_) => bail!("{program} failed: {said}"),
    }
}
