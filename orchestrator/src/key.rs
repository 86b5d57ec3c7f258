//! `flashpan key` manages API keys. A running server on the same home follows each change at once.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use flashpan_audit::AuditLog;
use flashpan_host::store::home::Home;
use flashpan_host::store::keys::{self, ApiKey, KeyFile, KeyLimits};
use flashpan_types::policy::{RunOptions, quote};
use serde_json::{Value, json};

use crate::config::toml_file::read_toml;
use crate::local_user::local_user_id;

/// These are the subcommands of `flashpan key`.
#[derive(Debug, clap::Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it. Only its hash is kept, so it cannot be shown again
    Create {
        name: String,
        /// Let the key read /metrics, and do nothing else
        #[arg(long)]
        metrics: bool,
        #[command(flatten)]
        limits: KeyLimitFlags,
    },
    /// List the keys, without their secrets
    List {
        /// Print the list as JSON
        #[arg(long)]
        json: bool,
    },
    /// Change a key's limits
    Set {
        /// The key's name or id
        key: String,
        /// Drop the limits that are not named here
        #[arg(long)]
        reset: bool,
        #[command(flatten)]
        limits: KeyLimitFlags,
    },
    /// Refuse a key from now on, and stop its sandboxes and jobs
    Revoke {
        /// The key's name or id
        key: String,
        /// Also delete its jobs, paused sandboxes, snapshots and templates
        #[arg(long)]
        purge: bool,
    },
}

/// `KeyLimitFlags` are the limits that `create` and `set` give a key.
#[derive(Debug, clap::Args)]
pub struct KeyLimitFlags {
    #[command(flatten)]
    quota: KeyLimits,
    /// A TOML file like the configuration's [ceilings]. They hold as well as the server's
    #[arg(long, value_name = "FILE")]
    ceilings: Option<PathBuf>,
}

impl KeyLimitFlags {
    /// Reads the file that `--ceilings` names. It may have the configuration's heading, or not.
    fn read_ceilings(&self) -> Result<Option<RunOptions>> {
        let Some(path) = &self.ceilings else { return Ok(None) };
        let mut table: toml::Table = read_toml(path)?;
        let under_heading = if table.len() == 1 { table.remove("ceilings") } else { None };
        let ceilings = under_heading.unwrap_or(table.into());
        ceilings.try_into().map(Some).with_context(|| format!("in {}", path.display()))
    }
}

/// Runs `flashpan key`, and returns its exit code.
pub fn main(command: KeyCommand) -> Result<u8> {
    let home = Home::open()?;
    match command {
        KeyCommand::Create { name, metrics, limits } => {
            let secret = keys::new_secret();
            let key = ApiKey {
                name,
                sha256: keys::hash(secret.as_bytes()),
                created: now(),
                revoked: None,
                is_purged: false,
                is_for_metrics: metrics,
                quota: limits.quota,
                ceilings: limits.read_ceilings()?.unwrap_or_default(),
            };
            create(&home, &key, &secret)?;
        }
        KeyCommand::List { json: true } => {
            println!("{}", KeyFile::of(&home).read()?.iter().map(describe).collect::<Value>());
        }
        KeyCommand::List { json: false } => print_table(&KeyFile::of(&home).read()?),
        KeyCommand::Set { key, reset, limits } => set_limits(&home, &key, &limits, reset)?,
        KeyCommand::Revoke { key, purge } => revoke(&home, &key, purge)?,
    }
    Ok(0)
}

fn create(home: &Home, key: &ApiKey, secret: &str) -> Result<()> {
    KeyFile::edit(home, |keys| {
        let is_name_taken = keys.iter().any(|other| other.name == key.name && other.revoked.is_none());
        ensure!(
            !is_name_taken,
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
    publish_change(home, "create", key);
    println!("{secret}");
    eprintln!(
        "flashpan: made the key {} ({}) in {}; it is shown only this once",
        key.name,
        key.id(),
        home.dir().display()
    );
    Ok(())
}

fn set_limits(home: &Home, name_or_id: &str, limits: &KeyLimitFlags, reset: bool) -> Result<()> {
    let ceilings = limits.read_ceilings()?;
    let key = KeyFile::edit(home, |keys| {
        let key = find_key(keys, name_or_id)?;
        ensure!(key.revoked.is_none(), "{} has been revoked; create another", key.name);
        if reset {
            key.quota = KeyLimits::default();
            key.ceilings = RunOptions::default();
        }
        key.quota = limits.quota.or(key.quota);
        if let Some(ceilings) = ceilings {
            key.ceilings = ceilings;
        }
        Ok(key.clone())
    })?;
    publish_change(home, "set", &key);
    print_table(&[key]);
    Ok(())
}

fn revoke(home: &Home, name_or_id: &str, purge: bool) -> Result<()> {
    let key = KeyFile::edit(home, |keys| {
        let key = find_key(keys, name_or_id)?;
        key.revoked.get_or_insert_with(now);
        key.is_purged |= purge;
        Ok(key.clone())
    })?;
    publish_change(home, if purge { "purge" } else { "revoke" }, &key);
    let deleter = if key.is_purged { "a server on this home deletes" } else { "--purge would delete" };
    eprintln!("flashpan: revoked the key {} ({}); {deleter} what it stored", key.name, key.id());
    Ok(())
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Finds a key. Of several with one name, it takes the one in use, or else the newest.
fn find_key<'a>(keys: &'a mut [ApiKey], name_or_id: &str) -> Result<&'a mut ApiKey> {
    // Two servers that joined one cluster may each have had a key of this name.
    let ids_in_use: Vec<_> = keys
        .iter()
        .filter(|key| key.name == name_or_id && key.revoked.is_none())
        .map(|key| key.id().to_string())
        .collect();
    ensure!(
        ids_in_use.len() < 2,
        "several keys are named {name_or_id}; give one of their ids: {}",
        ids_in_use.join(", ")
    );
    let found = keys
        .iter_mut()
        .filter(|key| key.name == name_or_id || key.id().as_str() == name_or_id)
        .max_by_key(|key| key.revoked.is_none());
    // A secret that was given by mistake is not repeated.
    let shown = if name_or_id.starts_with("e2b_") {
        "with that name; give its name or id, not its secret".into()
    } else {
        quote(name_or_id)
    };
    found.with_context(|| {
        format!("there is no key {shown}. `flashpan key list` shows those in this FLASHPAN_HOME")
    })
}

/// Records a change in the audit log, and waits for it to reach the rest of a cluster. A failure of either is only
/// a warning, because revoking must work even if the log cannot be written.
fn publish_change(home: &Home, event: &str, key: &ApiKey) {
    // A home with no log may be that of a server which keeps none.
    let settings = flashpan_audit::AuditSettings {
        enabled: home.audit_dir().exists(),
        keep_files: 0,
        ..Default::default()
    };
    let fields = json!({
        "event": event,
        "key": local_user_id(),
        "subject": key.id(),
        "name": key.name,
        "limits": key.quota,
        "ceilings_sha256": flashpan_audit::sha256_hex(json!(key.ceilings).to_string()),
    });
    if let Err(error) = AuditLog::open(home, settings).and_then(|log| log.append("key", fields)) {
        eprintln!("flashpan: the change holds, but is not in the audit log: {error:#}");
    }
    if !flashpan_cluster::wait_for_key_replication(home, key).unwrap_or(false) {
        eprintln!(
            "flashpan: the change holds here, and reaches the other nodes only when this one is up and has NATS"
        );
    }
}

/// Returns a key as `key list --json` shows it.
fn describe(key: &ApiKey) -> Value {
    json!({
        "id": key.id(),
        "name": key.name,
        "created": key.created,
        "revoked": key.revoked,
        "metrics": key.is_for_metrics,
        "limits": without_unset_fields(json!(key.quota)),
        "ceilings": without_unset_fields(json!(key.ceilings)),
    })
}

fn without_unset_fields(mut value: Value) -> Value {
    if let Value::Object(fields) = &mut value {
        for field in fields.values_mut() {
            *field = without_unset_fields(field.take());
        }
        fields.retain(|_, field| !field.is_null() && *field != json!({}));
    }
    value
}

fn print_table(keys: &[ApiKey]) {
    let width = keys.iter().map(|key| key.name.len()).fold("NAME".len(), usize::max);
    println!("{:width$}  {:19}  {:10}  {:7}  LIMITS", "NAME", "ID", "CREATED", "STATE");
    for key in keys {
        let day = key.created.get(.."YYYY-MM-DD".len()).unwrap_or_default();
        let state = if key.revoked.is_some() { "revoked" } else { "active" };
        let line = format!("{:width$}  {}  {day}  {state:7}  {}", key.name, key.id(), summarise_limits(key));
        println!("{}", line.trim_end());
    }
}

fn summarise_limits(key: &ApiKey) -> String {
    let description = describe(key);
    let limits = description["limits"].as_object().into_iter().flatten();
    let mut words: Vec<_> =
        limits.map(|(name, limit)| format!("{}={limit}", name.replace('_', "-"))).collect();
    if description["ceilings"] != json!({}) {
        words.push("ceilings".into());
    }
    if key.is_for_metrics {
        words.push("metrics-only".into());
    }
    words.join(" ")
}
