//! `flashpan key`. A running server on the same home follows each change at once.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flashpan_audit::Log;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::{self, Key, KeyFile, KeyLimits};
use flashpan_types::policy::{RunOptions, quote};
use serde_json::{Value, json};

use super::config::read_toml;
use super::local_key;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a key and print it. Only its hash is kept, so it cannot be shown again
    Create {
        name: String,
        /// It may read /metrics, and do nothing else
        #[arg(long)]
        metrics: bool,
        #[command(flatten)]
        limits: Limits,
    },
    /// List the keys, without their secrets
    List {
        #[arg(long)]
        json: bool,
    },
    /// Change a key's limits
    Set {
        /// Its name or its id
        key: String,
        /// Drop the limits that are not named here
        #[arg(long)]
        reset: bool,
        #[command(flatten)]
        limits: Limits,
    },
    /// Refuse a key from now on, and stop its sandboxes and jobs
    Revoke {
        /// Its name or its id
        key: String,
        /// Also delete its jobs, paused sandboxes, snapshots and templates
        #[arg(long)]
        purge: bool,
    },
}

#[derive(Debug, clap::Args)]
pub struct Limits {
    #[command(flatten)]
    quota: KeyLimits,
    /// A TOML file like the configuration's [ceilings]. They hold as well as the server's
    #[arg(long, value_name = "FILE")]
    ceilings: Option<PathBuf>,
}

impl Limits {
    fn ceilings(&self) -> Result<Option<RunOptions>> {
        let read = |path: &PathBuf| {
            let mut table: toml::Table = read_toml(path)?;
            // With the configuration's heading, or without.
            let headed = (table.len() == 1).then(|| table.remove("ceilings")).flatten();
            headed.unwrap_or(table.into()).try_into().with_context(|| format!("in {}", path.display()))
        };
        self.ceilings.as_ref().map(read).transpose()
    }
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Of several with one name, it is the one in use, or else the newest.
fn find<'a>(keys: &'a mut [Key], text: &str) -> Result<&'a mut Key> {
    // Each of two servers that joined one cluster may have had it.
    let in_use: Vec<_> = keys
        .iter()
        .filter(|key| key.name == text && key.revoked.is_none())
        .map(|key| key.id().to_string())
        .collect();
    ensure!(in_use.len() < 2, "several keys are named {text}; give one of their ids: {}", in_use.join(", "));
    let found = keys
        .iter_mut()
        .filter(|key| key.name == text || key.id().as_str() == text)
        .max_by_key(|key| key.revoked.is_none());
    let shown = if text.starts_with("e2b_") {
        "with that name; give its name or id, not its secret".into()
    } else {
        quote(text)
    };
    found.with_context(|| {
        format!("there is no key {shown}. `flashpan key list` shows those in this FLASHPAN_HOME")
    })
}

/// Leaves out what is not set.
fn without_blanks(mut value: Value) -> Value {
    if let Value::Object(fields) = &mut value {
        fields.values_mut().for_each(|field| *field = without_blanks(field.take()));
        fields.retain(|_, field| !field.is_null() && *field != json!({}));
    }
    value
}

fn describe(key: &Key) -> Value {
    json!({
        "id": key.id(), "name": key.name, "created": key.created, "revoked": key.revoked, "metrics": key.is_for_metrics,
        "limits": without_blanks(json!(key.quota)), "ceilings": without_blanks(json!(key.ceilings)),
    })
}

fn list(keys: &[Key]) {
    let width = keys.iter().map(|key| key.name.len()).fold(4, usize::max);
    println!("{:width$}  {:19}  {:10}  {:7}  LIMITS", "NAME", "ID", "CREATED", "STATE");
    for key in keys {
        let about = describe(key);
        let limits = about["limits"].as_object().into_iter().flatten();
        let mut words: Vec<_> =
            limits.map(|(name, most)| format!("{}={most}", name.replace('_', "-"))).collect();
        words.extend((about["ceilings"] != json!({})).then(|| "ceilings".into()));
        words.extend(key.is_for_metrics.then(|| "metrics-only".into()));
        let (day, state) =
            (key.created.get(..10).unwrap_or_default(), key.revoked.as_ref().map_or("active", |_| "revoked"));
        let line = format!("{:width$}  {}  {day}  {state:7}  {}", key.name, key.id(), words.join(" "));
        println!("{}", line.trim_end());
    }
}

/// A home with no log may be that of a server which keeps none. Revoking must work even if the log cannot be written.
fn record(home: &Home, event: &str, key: &Key) {
    let settings =
        flashpan_audit::Settings { enabled: home.audit_dir().exists(), keep_files: 0, ..Default::default() };
    let fields = json!({
        "event": event, "key": local_key(), "subject": key.id(), "name": key.name, "limits": key.quota,
        "ceilings_sha256": flashpan_audit::digest(json!(key.ceilings).to_string()),
    });
    if let Err(error) = Log::open(home, settings).and_then(|log| log.append("key", fields)) {
        eprintln!("flashpan: the change holds, but is not in the audit log: {error:#}");
    }
    if !flashpan_cluster::await_spread(home, key).unwrap_or(false) {
        eprintln!(
            "flashpan: the change holds here, and reaches the other nodes only when this one is up and has NATS"
        );
    }
}

pub fn key(command: Command) -> Result<u8> {
    let home = Home::open()?;
    match command {
        Command::Create { name, metrics, limits } => {
            let secret = keys::new_secret();
            let key = Key {
                name,
                sha256: keys::hash(secret.as_bytes()),
                created: now(),
                revoked: None,
                is_purged: false,
                is_for_metrics: metrics,
                quota: limits.quota,
                ceilings: limits.ceilings()?.unwrap_or_default(),
            };
            KeyFile::edit(&home, |keys| {
                let is_taken = keys.iter().any(|other| other.name == key.name && other.revoked.is_none());
                ensure!(
                    !is_taken,
                    "a key is named {} already; choose another name, or revoke that one",
                    key.name
                );
                ensure!(
                    keys.iter().all(|other| other.id() != key.id()),
                    "its id happens to be taken; run this again"
                );
                keys.push(key.clone());
                Ok(())
            })?;
            record(&home, "create", &key);
            println!("{secret}");
            eprintln!(
                "flashpan: made the key {} ({}) in {}; it is shown only this once",
                key.name,
                key.id(),
                home.dir().display()
            );
        }
        Command::List { json: true } => {
            println!("{}", KeyFile::of(&home).read()?.iter().map(describe).collect::<Value>())
        }
        Command::List { json: false } => list(&KeyFile::of(&home).read()?),
        Command::Set { key, reset, limits } => {
            let ceilings = limits.ceilings()?.or(reset.then(RunOptions::default));
            let key = KeyFile::edit(&home, |keys| {
                let key = find(keys, &key)?;
                ensure!(key.revoked.is_none(), "{} has been revoked; create another", key.name);
                key.quota = limits.quota.over(if reset { KeyLimits::default() } else { key.quota });
                key.ceilings = ceilings.unwrap_or(key.ceilings.clone());
                Ok(key.clone())
            })?;
            record(&home, "set", &key);
            list(&[key]);
        }
        Command::Revoke { key, purge } => {
            let key = KeyFile::edit(&home, |keys| {
                let key = find(keys, &key)?;
                key.revoked.get_or_insert_with(now);
                key.is_purged |= purge;
                Ok(key.clone())
            })?;
            record(&home, if purge { "purge" } else { "revoke" }, &key);
            let stored = if key.is_purged { "a server on this home deletes" } else { "--purge would delete" };
            eprintln!("flashpan: revoked the key {} ({}); {stored} what it stored", key.name, key.id());
        }
    }
    Ok(0)
}
