//! The flags of `flashpan run` that make up a policy.

use std::path::{Component, Path};

use anyhow::{Context, Result};
use flashpan_host::setting;
use flashpan_protocol::WORKSPACE;
use flashpan_types::policy::{
    Level, RequestedCommands, RequestedFilesystem, RequestedNetwork, RequestedPolicy, RequestedSecret,
    Syscalls,
};

#[derive(Debug, clap::Args)]
pub struct PolicyFlags {
    /// A preset, which the other flags override (default standard)
    #[arg(long)]
    level: Option<Level>,
    /// Let it reach a name, *.suffix, address or CIDR, optionally with :PORT; repeat it for more
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    allow_host: Option<Vec<String>>,
    /// Let it reach every public host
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
    /// Let it write only to /workspace and its writable shares
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only_root: Option<bool>,
    /// Let it execute only these, and its own interpreter; repeat it for more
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
    pub fn into_policy(mut self) -> Result<RequestedPolicy> {
        if self.allow_internet {
            self.allow_host.get_or_insert_default().push("*".into());
        }
        let shares = |given: Option<Vec<String>>| {
            given.map(|each| each.iter().map(|text| share(text)).collect()).transpose()
        };
        Ok(RequestedPolicy {
            level: self.level,
            network: RequestedNetwork {
                allow: self.allow_host,
                max_connections: self.max_connections,
                max_bytes: self.max_bytes,
                requests_per_minute: self.requests_per_minute,
                secrets: self
                    .secret
                    .map(|each| each.iter().map(|text| secret(text)).collect())
                    .transpose()?,
            },
            commands: RequestedCommands { allow: self.allow_command },
            spawn: (self.spawn || self.no_spawn).then_some(self.spawn),
            syscalls: self.syscalls,
            filesystem: RequestedFilesystem {
                read_only: shares(self.read_only)?,
                read_write: shares(self.read_write)?,
                blocked: self.blocked,
                read_only_root: self.read_only_root,
            },
            trace: self.trace.then_some(true),
            scrub: self.scrub,
            validate: self.validate,
        })
    }
}

/// The value comes from a variable because anyone on the host can read a command line.
fn secret(text: &str) -> Result<RequestedSecret> {
    let parts: [&str; 3] = text
        .split(',')
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .context("write --secret as HOST,HEADER,VARIABLE")?;
    let [host, header, variable] = parts;
    let value = setting(variable).context("the last part of --secret must name a variable that is set")?;
    Ok(RequestedSecret { host: host.into(), header: header.into(), value, plain_http: None })
}

/// A relative path means in the sandbox what it means here, since the program starts in /workspace.
fn share(text: &str) -> Result<String> {
    let (host, guest) = text.rsplit_once(':').map_or((text, None), |(host, guest)| (host, Some(guest)));
    let path = Path::new(host);
    let climbs = path.components().any(|part| part == Component::ParentDir);
    if path.is_absolute() && !climbs {
        return Ok(text.into());
    }
    let real = path.canonicalize().with_context(|| format!("the share {host:?} cannot be opened"))?;
    let real = real.to_str().with_context(|| format!("the path of the share {host:?} is not UTF-8"))?;
    let own = if climbs { real.into() } else { format!("{WORKSPACE}/{host}") };
    Ok(format!("{real}:{}", guest.unwrap_or(&own)))
}
