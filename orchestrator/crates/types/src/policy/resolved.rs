//! A policy that has been parsed, and in which every field has a value.

use flashpan_protocol::{GuestPath, ShareAccess};
use regex::bytes::Regex;
use serde::Serialize;

use super::egress_rule::EgressRule;
use super::error::{InvalidRequest, quote};
use super::limits::check_range;
use super::request::{Level, RequestedNetwork, RequestedPolicy, Syscalls};
use super::secret::Secret;
use super::share::{Share, guest_path};

const MAX_LIST_ENTRIES: usize = 256;
const MAX_SHARES: usize = 16;
const MAX_SECRETS: usize = 16;

/// A `Policy` says what one sandbox may do. Its serialised form goes into receipts.
#[derive(Debug, Clone, Serialize)]
pub struct Policy {
    pub level: Level,
    pub network: NetworkPolicy,
    /// Only these programs may be started. `None` allows every program.
    pub commands: Option<Vec<String>>,
    /// The program may start new processes.
    pub spawn: bool,
    pub syscalls: Syscalls,
    /// These are sorted by guest path, so a share comes before any share that lies inside it.
    pub shares: Vec<Share>,
    /// These guest paths can be neither read nor written.
    pub blocked: Vec<GuestPath>,
    pub read_only_root: bool,
    /// The program's execs, file writes, connections and refused system calls are recorded.
    pub trace: bool,
    /// Control characters and the operator's patterns are removed from the output.
    pub scrub: bool,
    /// Input that hides text or brings in a program is refused.
    pub validate: bool,
    /// Scrubbing removes whatever matches one of these.
    #[serde(skip)]
    pub scrub_patterns: Vec<Regex>,
    /// These are the operator's blocked paths. They are blocked as host paths too, wherever a share puts them.
    #[serde(skip)]
    pub blocked_on_host: Vec<GuestPath>,
    /// A level or a list of hosts was named. Either relies on the rest of the network being closed, so a tier that
    /// isolates nothing must refuse the run.
    #[serde(skip)]
    pub requires_isolation: bool,
}

/// A `NetworkPolicy` says which hosts a sandbox may reach through the egress proxy, and how much traffic it may cause.
#[derive(Debug, Clone, Serialize)]
pub struct NetworkPolicy {
    /// If this is empty, the sandbox has no network.
    pub allow: Vec<EgressRule>,
    /// These addresses are left out of `*`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<EgressRule>,
    pub max_connections: u32,
    pub max_bytes: u64,
    pub requests_per_minute: u32,
    /// If two secrets set the same header, the later one wins.
    pub secrets: Vec<Secret>,
    /// These are the hosts that the operator permits. Only a rule in this list can open an address that is not public.
    #[serde(skip)]
    pub operator_allow: Vec<EgressRule>,
}

impl Policy {
    /// Parses a policy whose level has been expanded, and fills in the built-in defaults. No ceiling is applied.
    pub(super) fn new(requested: RequestedPolicy) -> Result<Policy, InvalidRequest> {
        let level = requested.level.unwrap_or_default();
        let filesystem = requested.filesystem;
        let mut shares = parse_shares(filesystem.read_only, ShareAccess::ReadOnly)?;
        shares.extend(parse_shares(filesystem.read_write, ShareAccess::ReadWrite)?);
        shares.sort_by(|one, other| one.guest.cmp(&other.guest));
        Ok(Policy {
            level,
            requires_isolation: requested.level.is_some() || requested.network.allow.is_some(),
            network: NetworkPolicy::new(requested.network, level)?,
            commands: match requested.commands.allow {
                None => None,
                names => {
                    Some(parse_list("commands.allow", names, MAX_LIST_ENTRIES, |name| parse_command(name))?)
                }
            },
            spawn: requested.spawn.unwrap_or(true),
            syscalls: requested.syscalls.unwrap_or_default(),
            shares,
            blocked: parse_list("filesystem.blocked", filesystem.blocked, MAX_LIST_ENTRIES, |text| {
                guest_path("filesystem.blocked", text)
            })?,
            read_only_root: filesystem.read_only_root.unwrap_or(false),
            trace: requested.trace.unwrap_or(false),
            scrub: requested.scrub.unwrap_or(false),
            validate: requested.validate.unwrap_or(false),
            scrub_patterns: Vec::new(),
            blocked_on_host: Vec::new(),
        })
    }

    /// Refuses a policy whose fields contradict each other.
    pub(super) fn check_consistency(&self) -> Result<(), InvalidRequest> {
        if let Some([share, _]) = self.shares.windows(2).find(|pair| pair[0].guest == pair[1].guest) {
            return Err(InvalidRequest::policy(format!(
                "two shares are at {}; give one another place, as HOST:GUEST",
                quote(share.guest.as_str())
            )));
        }
        if self.level == Level::Minimal
            && self.shares.iter().any(|share| share.access == ShareAccess::ReadWrite)
        {
            return Err(InvalidRequest::policy(
                "level minimal has no writable shares; use level standard with `scrub` and `validate`",
            ));
        }
        if self.blocked.contains(&GuestPath::workspace()) {
            return Err(InvalidRequest::policy(
                "`filesystem.blocked` has /workspace, where the program is; block paths below it instead",
            ));
        }
        if let Some(secret) =
            self.network.secrets.iter().find(|secret| !secret.is_reachable(&self.network.allow))
        {
            return Err(InvalidRequest::policy(format!(
                "the secret for {} could never be sent; add that host to `network.allow`",
                secret.host
            )));
        }
        Ok(())
    }

    /// Says whether the sandbox may reach any host.
    pub fn has_network(&self) -> bool {
        !self.network.allow.is_empty()
    }

    /// Says whether `path` is a blocked path, or lies below one.
    pub fn blocks(&self, path: &GuestPath) -> bool {
        self.blocked.iter().any(|blocked| path.relative_to(blocked).is_some())
    }
}

impl Default for Policy {
    fn default() -> Policy {
        Policy::new(RequestedPolicy::default()).expect("nothing was asked, so nothing is wrong")
    }
}

impl NetworkPolicy {
    fn new(requested: RequestedNetwork, level: Level) -> Result<NetworkPolicy, InvalidRequest> {
        let is_light = level == Level::Light;
        Ok(NetworkPolicy {
            allow: parse_list("network.allow", requested.allow, MAX_LIST_ENTRIES, |text| text.parse())?,
            max_connections: check_range("network.max_connections", requested.max_connections, 1..=4096)?
                .unwrap_or(if is_light { 16 } else { 64 }),
            max_bytes: check_range("network.max_bytes", requested.max_bytes, 1..=1 << 40)?
                .unwrap_or(if is_light { 256 << 20 } else { 1 << 30 }),
            requests_per_minute: check_range(
                "network.requests_per_minute",
                requested.requests_per_minute,
                1..=1_000_000,
            )?
            .unwrap_or(if is_light { 300 } else { 6000 }),
            secrets: parse_list("network.secrets", requested.secrets, MAX_SECRETS, |secret| {
                Secret::new(secret, "")
            })?,
            deny: Vec::new(),
            operator_allow: Vec::new(),
        })
    }
}

/// Parses each entry of the list `field`, which may have up to `max_entries`. An absent list counts as empty.
fn parse_list<S, T>(
    field: &str,
    entries: Option<Vec<S>>,
    max_entries: usize,
    parse: impl Fn(&S) -> Result<T, InvalidRequest>,
) -> Result<Vec<T>, InvalidRequest> {
    let entries = entries.unwrap_or_default();
    let count = entries.len();
    if count > max_entries {
        return Err(InvalidRequest::policy(format!(
            "`{field}` has {count} entries; give at most {max_entries}"
        )));
    }
    entries.iter().map(parse).collect()
}

fn parse_shares(entries: Option<Vec<String>>, access: ShareAccess) -> Result<Vec<Share>, InvalidRequest> {
    parse_list(Share::policy_field(access), entries, MAX_SHARES, |text| Share::new(text, access))
}

fn parse_command(name: &str) -> Result<String, InvalidRequest> {
    // A path may have spaces. In a bare name, a space is taken for the start of an argument.
    let is_forbidden = |c: char| c.is_control() || c == '*' || (c == ' ' && !name.contains('/'));
    if name.is_empty() || name.len() > 1024 || name.contains(is_forbidden) {
        let problem = "is no command; give a name or a path, with no arguments or wildcards";
        return Err(InvalidRequest::policy(format!("{} in `commands.allow` {problem}", quote(name))));
    }
    Ok(name.into())
}
