//! The flags that make up a policy.

use std::path::{Component, Path};

use anyhow::{Context, Result, bail};
use flashpan_host::env_var;
use flashpan_protocol::WORKSPACE;
use flashpan_types::policy::{
    Level, RequestedCommands, RequestedFilesystem, RequestedNetwork, RequestedPolicy, RequestedSecret,
    Syscalls,
};

/// `PolicyFlags` say what a sandbox may reach, read, write and execute.
#[derive(Debug, clap::Args)]
pub struct PolicyFlags {
    /// A preset, which the other flags override (default standard)
    #[arg(long)]
    level: Option<Level>,
    /// Let the program reach a name, *.suffix, address or CIDR, optionally with :PORT; repeat it for more
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_host: Option<Vec<String>>,
    /// Let the program reach every public host
    #[arg(long)]
    allow_internet: bool,
    /// Have the proxy add this header, with the value of your variable, to HTTPS requests for the host
    #[arg(long, value_name = "HOST,HEADER,VARIABLE")]
    secret: Option<Vec<String>>,
    /// Connections at one time (default 64)
    #[arg(long, value_name = "N")]
    max_connections: Option<u32>,
    /// Bytes through the proxy (default 1073741824)
    #[arg(long, value_name = "N")]
    max_bytes: Option<u64>,
    /// Lookups, connections and HTTP requests (default 6000)
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<u32>,
    /// Share a path for reading; a relative one appears below /workspace
    #[arg(long, value_name = "PATH[:GUEST]")]
    read_only: Option<Vec<String>>,
    /// Share a path, and bring the program's changes back
    #[arg(long, value_name = "PATH[:GUEST]")]
    read_write: Option<Vec<String>>,
    /// Hide a path in the sandbox
    #[arg(long, value_name = "GUEST")]
    blocked: Option<Vec<String>>,
    /// Let the program write only to /workspace and its writable shares
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only_root: Option<bool>,
    /// Let the program execute only these, and its own interpreter; repeat it for more
    #[arg(long, value_name = "COMMAND", value_delimiter = ',')]
    allow_command: Option<Vec<String>>,
    /// Forbid new processes
    #[arg(long, conflicts_with = "spawn")]
    no_spawn: bool,
    /// Allow new processes, where the level would not
    #[arg(long)]
    spawn: bool,
    /// The allowlist of system calls
    #[arg(long, value_name = "LIST")]
    syscalls: Option<Syscalls>,
    /// Record execs, file writes, connections and refused syscalls
    #[arg(long)]
    trace: bool,
    /// Take control characters and the configuration's patterns out of the output
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    scrub: Option<bool>,
    /// Refuse input that hides text or brings in a program
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    validate: Option<bool>,
}

impl PolicyFlags {
    /// Returns the policy that the flags ask for, with the paths of shares made absolute.
    pub fn into_policy(mut self) -> Result<RequestedPolicy> {
        if self.allow_internet {
            self.allow_host.get_or_insert_default().push("*".into());
        }
        Ok(RequestedPolicy {
            level: self.level,
            network: RequestedNetwork {
                allow: self.allow_host,
                max_connections: self.max_connections,
                max_bytes: self.max_bytes,
                requests_per_minute: self.requests_per_minute,
                secrets: parse_each(self.secret, parse_secret)?,
            },
            commands: RequestedCommands { allow: self.allow_command },
            spawn: (self.spawn || self.no_spawn).then_some(self.spawn),
            syscalls: self.syscalls,
            filesystem: RequestedFilesystem {
                read_only: parse_each(self.read_only, resolve_share)?,
                read_write: parse_each(self.read_write, resolve_share)?,
                blocked: self.blocked,
                read_only_root: self.read_only_root,
            },
            trace: self.trace.then_some(true),
            scrub: self.scrub,
            validate: self.validate,
        })
    }
}

/// Parses each value of a repeated flag. A flag that was not given stays `None`.
fn parse_each<T>(values: Option<Vec<String>>, parse: fn(&str) -> Result<T>) -> Result<Option<Vec<T>>> {
    values.map(|values| values.iter().map(|text| parse(text)).collect()).transpose()
}

/// Parses `--secret`. The value comes from a variable, because anyone on the host can read a command line.
fn parse_secret(text: &str) -> Result<RequestedSecret> {
    let [host, header, variable] = text.split(',').collect::<Vec<_>>()[..] else {
        bail!("write --secret as HOST,HEADER,VARIABLE");
    };
    let value = env_var(variable).context("the last part of --secret must name a variable that is set")?;
    Ok(RequestedSecret { host: host.into(), header: header.into(), value, plain_http: None })
}

/// Makes a share's host path absolute. A relative path means in the sandbox what it means here, since the program
/// starts in /workspace.
fn resolve_share(text: &str) -> Result<String> {
    let (host, guest) = match text.rsplit_once(':') {
        Some((host, guest)) => (host, Some(guest)),
        None => (text, None),
    };
    let path = Path::new(host);
    let has_parent_part = path.components().any(|part| part == Component::ParentDir);
    if path.is_absolute() && !has_parent_part {
        return Ok(text.into());
    }
    let resolved = path.canonicalize().with_context(|| format!("the share {host:?} cannot be opened"))?;
    let resolved =
        resolved.to_str().with_context(|| format!("the path of the share {host:?} is not UTF-8"))?;
    let default_guest = if has_parent_part { resolved.into() } else { format!("{WORKSPACE}/{host}") };
    Ok(format!("{resolved}:{}", guest.unwrap_or(&default_guest)))
}
