//! A policy with every field decided.

use flashpan_protocol::{Access, GuestPath};
use regex::bytes::Regex;
use serde::Serialize;

use super::limits::within;
use super::share::guest_path;
use super::{InvalidRequest, Level, RequestedPolicy, Rule, Secret, Share, Syscalls, quote};

const MAX_ENTRIES: usize = 256;
const MAX_SHARES: usize = 16;
const MAX_SECRETS: usize = 16;

/// As serialised, it goes into receipts.
#[derive(Debug, Clone, Serialize)]
pub struct Policy {
    pub level: Level,
    pub network: Network,
    pub commands: Option<Vec<String>>,
    pub spawn: bool,
    pub syscalls: Syscalls,
    /// Outer ones first.
    pub shares: Vec<Share>,
    pub blocked: Vec<GuestPath>,
    pub read_only_root: bool,
    pub trace: bool,
    pub scrub: bool,
    pub validate: bool,
    /// What scrubbing takes out.
    #[serde(skip)]
    pub patterns: Vec<Regex>,
    /// The operator's blocked paths, which are also blocked as host paths, wherever a share puts them.
    #[serde(skip)]
    pub blocked_on_host: Vec<GuestPath>,
    /// A level or a list of hosts was named, which counts on the rest of the network being closed.
    #[serde(skip)]
    pub counts_on_wall: bool,
}

#[derive(Debug, Clone, Serialize)]
pub struct Network {
    pub allow: Vec<Rule>,
    /// Addresses that `*` leaves out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<Rule>,
    pub max_connections: u32,
    pub max_bytes: u64,
    pub requests_per_minute: u32,
    /// A later one replaces an earlier one's header.
    pub secrets: Vec<Secret>,
    /// The operator's list, which alone can open an address that is not public.
    #[serde(skip)]
    pub opened: Vec<Rule>,
}

fn list<S, T>(
    field: &str,
    given: Option<Vec<S>>,
    most: usize,
    read: impl Fn(&S) -> Result<T, InvalidRequest>,
) -> Result<Vec<T>, InvalidRequest> {
    let given = given.unwrap_or_default();
    if given.len() > most {
        return Err(InvalidRequest::policy(format!(
            "`{field}` has {} entries; give at most {most}",
            given.len()
        )));
    }
    given.iter().map(read).collect()
}

fn command(name: &str) -> Result<String, InvalidRequest> {
    if name.is_empty()
        || name.len() > 1024
        || name.contains(|c: char| c.is_control() || c == '*' || (c == ' ' && !name.contains('/')))
    {
        let problem = "is no command; give a name or a path, with no arguments or wildcards";
        return Err(InvalidRequest::policy(format!("{} in `commands.allow` {problem}", quote(name))));
    }
    Ok(name.into())
}

impl Policy {
    /// `asked` has its preset filled in already.
    pub(super) fn new(asked: RequestedPolicy) -> Result<Policy, InvalidRequest> {
        let (level, network, files) = (asked.level.unwrap_or_default(), asked.network, asked.filesystem);
        let mut shares = Vec::new();
        for (given, access) in [(files.read_only, Access::ReadOnly), (files.read_write, Access::ReadWrite)] {
            shares.extend(list(Share::field(access), given, MAX_SHARES, |text| Share::new(text, access))?);
        }
        shares.sort_by(|one, other| one.guest.cmp(&other.guest));
        let (connections, bytes, requests) =
            if level == Level::Light { (16, 256 << 20, 300) } else { (64, 1 << 30, 6000) };
        Ok(Policy {
            level,
            counts_on_wall: asked.level.is_some() || network.allow.is_some(),
            network: Network {
                allow: list("network.allow", network.allow, MAX_ENTRIES, |text| text.parse())?,
                max_connections: within("network.max_connections", network.max_connections, 1..=4096)?
                    .unwrap_or(connections),
                max_bytes: within("network.max_bytes", network.max_bytes, 1..=1 << 40)?.unwrap_or(bytes),
                requests_per_minute: within(
                    "network.requests_per_minute",
                    network.requests_per_minute,
                    1..=1_000_000,
                )?
                .unwrap_or(requests),
                secrets: list("network.secrets", network.secrets, MAX_SECRETS, |asked| {
                    Secret::new(asked, "")
                })?,
                deny: Vec::new(),
                opened: Vec::new(),
            },
            commands: asked
                .commands
                .allow
                .map(|names| list("commands.allow", Some(names), MAX_ENTRIES, |name| command(name)))
                .transpose()?,
            spawn: asked.spawn.unwrap_or(true),
            syscalls: asked.syscalls.unwrap_or_default(),
            shares,
            blocked: list("filesystem.blocked", files.blocked, MAX_ENTRIES, |text| {
                guest_path("filesystem.blocked", text)
            })?,
            read_only_root: files.read_only_root.unwrap_or(false),
            trace: asked.trace.unwrap_or(false),
            scrub: asked.scrub.unwrap_or(false),
            validate: asked.validate.unwrap_or(false),
            patterns: Vec::new(),
            blocked_on_host: Vec::new(),
        })
    }

    /// Refuses a policy that is at odds with itself.
    pub(super) fn check(&self) -> Result<(), InvalidRequest> {
        let problem = if let Some([share, _]) =
            self.shares.windows(2).find(|pair| pair[0].guest == pair[1].guest)
        {
            format!(
                "two shares are at {}; give one another place, as HOST:GUEST",
                quote(share.guest.as_str())
            )
        } else if self.level == Level::Minimal
            && self.shares.iter().any(|share| share.access == Access::ReadWrite)
        {
            "level minimal has no writable shares; use level standard with `scrub` and `validate`".into()
        } else if self.blocked.contains(&GuestPath::workspace()) {
            "`filesystem.blocked` has /workspace, where the program is; block paths below it instead".into()
        } else if let Some(secret) =
            self.network.secrets.iter().find(|secret| !secret.is_reachable(&self.network.allow))
        {
            format!("the secret for {} could never be sent; add that host to `network.allow`", secret.host)
        } else {
            return Ok(());
        };
        Err(InvalidRequest::policy(problem))
    }

    pub fn has_network(&self) -> bool {
        !self.network.allow.is_empty()
    }

    pub fn blocks(&self, path: &GuestPath) -> bool {
        self.blocked.iter().any(|blocked| path.below(blocked).is_some())
    }
}

impl Default for Policy {
    fn default() -> Policy {
        Policy::new(RequestedPolicy::default()).expect("nothing was asked, so nothing is wrong")
    }
}
