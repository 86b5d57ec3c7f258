//! Makes every decision about one sandbox's traffic, and records each in the audit log.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use flashpan_audit::AuditLog;
use flashpan_confine::net::route;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_protocol::network::FIRST_ALIAS;
use flashpan_types::policy::{
    Denial, EgressRule, HostPattern, NetworkPolicy, TokenBucket, address, normalize_host_name, secret,
};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio::time::Instant;

const MAX_NAMES: usize = 4096;
const MAX_ADDRESSES: usize = 8;

/// After this many denials the sandbox is cut off, so that every decision can be logged and no sandbox floods the log.
const MAX_DENIED: u32 = 1000;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// A name's addresses are used for this long before a lookup finds them afresh.
const LOOKUP_TTL: Duration = Duration::from_secs(300);
const MAX_RECENT: usize = 16;

/// A long-lived sandbox's bytes and denials are counted afresh after this long.
const COUNTING_PERIOD: Duration = Duration::from_secs(3600);

/// A `ResolvedNames` lists the names that a sandbox has looked up, with their addresses, in the order of their aliases.
///
/// An alias is the made-up IPv4 address that the sandbox gets for a name. Programs remember aliases, so a later session
/// takes them over.
pub type ResolvedNames = Vec<(String, Vec<IpAddr>)>;

/// A `Denied` shows that a denial has been recorded, so the caller has only to refuse.
#[derive(Debug)]
pub struct Denied;

/// A `Destination` is where an admitted connection may go. It counts against `max_connections` until it is dropped.
#[derive(Debug)]
pub struct Destination {
    /// This is the name, or else the address that the sandbox dialled.
    pub host: String,
    /// The sandbox dialled the alias of a name.
    pub is_named: bool,
    pub port: u16,
    /// Only these addresses may be dialled.
    pub addresses: Vec<IpAddr>,
    _slot: OwnedSemaphorePermit,
}

/// An `EgressFilter` applies one sandbox's network policy, counts its traffic and keeps its denials.
///
/// In its methods, `kind` is the action as the audit log names it (`dns`, `connect`, `request`, ...), and `target` is
/// the name, or the host and port, that the action is for.
#[derive(Debug)]
pub struct EgressFilter {
    run_id: String,
    pub network: NetworkPolicy,
    log: AuditLog,
    connection_slots: Arc<Semaphore>,
    bytes: AtomicU64,
    /// Each connection holds this for reading until the sandbox has no more to send on it.
    pub sending: Arc<RwLock<()>>,
    state: Mutex<FilterState>,
}

#[derive(Debug)]
struct FilterState {
    names: ResolvedNames,
    /// This says when each of `names` was resolved, by index, unless an earlier session resolved it.
    resolved_at: HashMap<usize, Instant>,
    /// These are the latest denials, newest first, each with its time.
    recent: VecDeque<(Denial, Instant)>,
    rate: TokenBucket,
    denials: Vec<Denial>,
    denial_count: u32,
    /// This is when a long-lived sandbox's bytes and denials were last counted afresh.
    period_start: Option<Instant>,
}

impl FilterState {
    fn index_of(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|(known, _)| known == name)
    }

    /// Returns the index of `name` if its addresses are recent enough to use without a lookup.
    fn fresh_index_of(&self, name: &str) -> Option<usize> {
        let index = self.index_of(name)?;
        (self.resolved_at.get(&index)?.elapsed() < LOOKUP_TTL).then_some(index)
    }
}

/// A `Forbidden` says why an address may not be dialled.
#[derive(Debug)]
enum Forbidden {
    /// The policy's own `deny` list has the address.
    ByDenyList,
    /// The address is not public. This holds a description of it.
    NotPublic(&'static str),
}

impl Destination {
    /// Returns `host:port`, as denials and the audit log show it.
    pub fn label(&self) -> String {
        label(&self.host, self.port)
    }
}

fn label(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl EgressFilter {
    /// Creates a filter whose records in `log` carry `run_id`.
    pub fn new(run_id: &str, network: NetworkPolicy, log: AuditLog) -> EgressFilter {
        let state = FilterState {
            names: Vec::new(),
            resolved_at: HashMap::new(),
            recent: VecDeque::new(),
            rate: TokenBucket::new(network.requests_per_minute),
            denials: Vec::new(),
            denial_count: 0,
            period_start: None,
        };
        let connection_slots = Arc::new(Semaphore::new(network.max_connections as usize));
        EgressFilter {
            run_id: run_id.into(),
            network,
            log,
            connection_slots,
            bytes: 0.into(),
            sending: Arc::default(),
            state: Mutex::new(state),
        }
    }

    fn state(&self) -> MutexGuard<'_, FilterState> {
        flashpan_host::lock(&self.state)
    }

    /// Returns the denials for the result.
    pub fn denials(&self) -> Vec<Denial> {
        self.state().denials.clone()
    }

    /// Returns the latest denials that are no older than `time`, oldest first.
    pub fn denials_within(&self, time: Duration) -> Vec<Denial> {
        self.state()
            .recent
            .iter()
            .rev()
            .filter(|(_, at)| at.elapsed() <= time)
            .map(|(denial, _)| denial.clone())
            .collect()
    }

    /// Returns the names that have been looked up, for a later session to take over.
    pub fn names(&self) -> ResolvedNames {
        self.state().names.clone()
    }

    /// Adapts the filter to a long-lived sandbox, which keeps its aliases and whose limits apply to each hour.
    pub fn for_long_lived(self, names: ResolvedNames) -> EgressFilter {
        self.state().names = names;
        self.state().period_start = Some(Instant::now());
        self
    }

    /// Returns how many bytes have passed, in both directions.
    pub fn bytes_moved(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed).min(self.network.max_bytes)
    }

    /// Records a denial in the metrics, the audit log and the result.
    pub fn deny(&self, kind: &str, target: &str, reason: &str, message: &str) -> Denied {
        METRICS.denials.get_or_create(&labels([("kind", &kind)])).inc();
        let mut state = self.state();
        state.denial_count = state.denial_count.saturating_add(1);
        let denial = match state.denial_count {
            ..MAX_DENIED => Denial::new(kind, target, reason, message),
            MAX_DENIED => Denial::new(
                kind,
                target,
                "cut_off",
                format!("the network was cut off after {MAX_DENIED} denials"),
            ),
            _ => return Denied,
        };
        let reason = denial.reason.clone();
        state.recent.retain(|(known, _)| *known != denial);
        state.recent.push_front((denial.clone(), Instant::now()));
        state.recent.truncate(MAX_RECENT);
        if state.denial_count == MAX_DENIED {
            state.denials.insert(0, denial);
        } else {
            denial.add_to(&mut state.denials);
        }
        // Logging may wait for another process, and this sandbox's other connections must not wait behind it.
        drop(state);
        // The denial stands even if it cannot be logged.
        let _ = self.record(kind, target, Some(&reason), &[]);
        Denied
    }

    /// Logs that an action is allowed. An action that cannot be logged is denied.
    pub fn allow(&self, kind: &str, target: &str, addresses: &[IpAddr]) -> Result<(), Denied> {
        self.record(kind, target, None, addresses).map_err(|error| {
            tracing::error!("{error:#}");
            self.deny(kind, target, "unrecorded", "the audit log could not be written; tell the operator")
        })
    }

    fn record(
        &self,
        kind: &str,
        target: &str,
        reason: Option<&str>,
        addresses: &[IpAddr],
    ) -> anyhow::Result<()> {
        let mut target = target.as_bytes().to_vec();
        secret::mask(&self.network.secrets, &mut target);
        let fields = json!({
            "run": self.run_id,
            "action": kind,
            "target": String::from_utf8_lossy(&target),
            "allowed": reason.is_none(),
            "reason": reason,
            "addresses": addresses,
        });
        self.log.append("egress", fields)
    }

    /// Counts one request against `requests_per_minute`. It also fails once the sandbox has been cut off.
    pub fn count_request(&self, kind: &str, target: &str) -> Result<(), Denied> {
        let mut state = self.state();
        if state.period_start.is_some_and(|at| at.elapsed() >= COUNTING_PERIOD) {
            state.period_start = Some(Instant::now());
            state.denial_count = 0;
            self.bytes.store(0, Ordering::Relaxed);
        }
        let is_cut_off = state.denial_count >= MAX_DENIED;
        let is_within_rate = state.rate.try_take();
        drop(state);
        if is_cut_off || !is_within_rate {
            let message = format!(
                "over {} requests a minute; slow down, or raise `network.requests_per_minute`",
                self.network.requests_per_minute
            );
            return Err(self.deny(kind, target, "rate_limit", &message));
        }
        Ok(())
    }

    /// Counts bytes against `max_bytes`.
    pub fn count_bytes(&self, target: &str, bytes: usize) -> Result<(), Denied> {
        if self.bytes.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64 > self.network.max_bytes {
            let message = format!("over {} bytes; raise `network.max_bytes`", self.network.max_bytes);
            return Err(self.deny("connect", target, "byte_limit", &message));
        }
        Ok(())
    }

    /// Fails unless the policy lists `name` with this port, or with any port if `port` is `None`.
    pub fn check_name(&self, kind: &str, name: &str, port: Option<u16>) -> Result<(), Denied> {
        if self.network.allow.iter().any(|rule| rule.matches_name(name) && rule.matches_port(port)) {
            return Ok(());
        }
        Err(self.deny_unlisted(kind, &port.map_or(name.into(), |port| label(name, port))))
    }

    /// Checks the host that a connection names in its TLS handshake or in a request.
    ///
    /// An allowed address may serve any host, but an allowed name may not stand in for another name.
    pub fn check_claimed_host(&self, target: &Destination, kind: &str, claimed: &str) -> Result<(), Denied> {
        if !target.is_named {
            return Ok(());
        }
        let name =
            normalize_host_name(claimed).unwrap_or_else(|| claimed.escape_default().take(253).collect());
        self.check_name(kind, &name, Some(target.port))
    }

    /// Records that the policy does not list `target`.
    pub fn deny_unlisted(&self, kind: &str, target: &str) -> Denied {
        self.deny(kind, target, "not_allowed", "the policy does not list it; add it to `network.allow`")
    }

    /// Resolves a name and returns its alias, or `None` if the name does not exist.
    ///
    /// The caller has checked that the name is allowed, so that the host's resolver hears of no other.
    pub async fn look_up(&self, name: &str) -> Result<Option<Ipv4Addr>, Denied> {
        let alias = |index: usize| {
            u32::try_from(index).ok().map(|index| Ipv4Addr::from_bits(FIRST_ALIAS.to_bits() + index))
        };
        if let Some(index) = self.state().fresh_index_of(name) {
            return Ok(alias(index));
        }
        self.count_request("dns", name)?;
        self.allow("dns", name, &[])?;
        let Ok(Ok(found)) = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((name, 0))).await
        else {
            return Ok(None);
        };
        let addresses: Vec<_> =
            found.map(|found| found.ip().to_canonical()).take(4 * MAX_ADDRESSES).collect();
        self.admissible_addresses("dns", name, Some(name), &addresses, None)?;
        let mut state = self.state();
        let index = state.index_of(name).unwrap_or(state.names.len());
        if index == MAX_NAMES {
            drop(state);
            return Err(self.deny(
                "dns",
                name,
                "name_limit",
                &format!("a run may look up {MAX_NAMES} names"),
            ));
        }
        match state.names.get_mut(index) {
            Some((_, known)) => *known = addresses,
            None => state.names.push((name.into(), addresses)),
        }
        state.resolved_at.insert(index, Instant::now());
        Ok(alias(index))
    }

    /// Decides on a new connection to the alias or address that the sandbox dialled.
    pub fn admit(&self, dialled: SocketAddr) -> Result<Destination, Denied> {
        let address = dialled.ip().to_canonical();
        let port = dialled.port();
        let index = if let IpAddr::V4(alias) = address {
            alias.to_bits().checked_sub(FIRST_ALIAS.to_bits())
        } else {
            None
        };
        let known = index.and_then(|index| self.state().names.get(index as usize).cloned());
        let is_named = known.is_some();
        let (host, addresses) = known.unwrap_or_else(|| (address.to_string(), vec![address]));
        let target = label(&host, port);

        if is_named {
            self.check_name("connect", &host, Some(port))?;
        // The sandbox's loopback is its own, so such an address here is the proxy's own port, dialled directly.
        } else if address.is_loopback()
            || !self
                .network
                .allow
                .iter()
                .any(|rule| rule.matches_address(address) && rule.matches_port(Some(port)))
        {
            return Err(self.deny_unlisted("connect", &target));
        }
        let addresses =
            self.admissible_addresses("connect", &target, is_named.then_some(&host), &addresses, Some(port))?;
        self.count_request("connect", &target)?;
        let slot = Arc::clone(&self.connection_slots).try_acquire_owned().map_err(|_| {
            let message = format!(
                "over {} connections at once; close some, or raise `network.max_connections`",
                self.network.max_connections
            );
            self.deny("connect", &target, "connection_limit", &message)
        })?;
        self.allow("connect", &target, &addresses)?;
        Ok(Destination { host, is_named, port, addresses, _slot: slot })
    }

    /// Returns those of `addresses` that may be dialled. If all are forbidden, it records a denial.
    pub fn admissible_addresses(
        &self,
        kind: &str,
        target: &str,
        name: Option<&str>,
        addresses: &[IpAddr],
        port: Option<u16>,
    ) -> Result<Vec<IpAddr>, Denied> {
        // If the kernel will not say, the address counts as the host's.
        let verdict = |&address: &IpAddr| {
            may_dial(&self.network, name, address, port, route::is_local(address).unwrap_or(true))
        };
        let verdicts: Vec<_> = addresses.iter().map(verdict).collect();
        let admitted: Vec<_> = verdicts.iter().flatten().copied().take(MAX_ADDRESSES).collect();
        match verdicts.first() {
            Some(Err(Forbidden::ByDenyList)) if admitted.is_empty() => Err(self.deny(
                kind,
                target,
                "denied",
                "it leads to an address that is denied; take that out of `denyOut`, or allow it",
            )),
            Some(Err(Forbidden::NotPublic(what))) if admitted.is_empty() => {
                let cure =
                    "list that address in `network.allow`, which on a server the operator's ceiling must too";
                Err(self.deny(kind, target, "private_address", &format!("it leads to {what}; {cure}")))
            }
            _ => Ok(admitted),
        }
    }
}

/// Returns the address if it may be dialled. `is_own` says that it is one of the host's.
///
/// An address that is not public needs the operator's listing, and a rule of the sandbox's other than `*`.
fn may_dial(
    network: &NetworkPolicy,
    name: Option<&str>,
    address: IpAddr,
    port: Option<u16>,
    is_own: bool,
) -> Result<IpAddr, Forbidden> {
    let mut specific =
        network.allow.iter().filter(|rule| rule.host != HostPattern::Public && rule.matches_port(port));
    let is_listed =
        |rule: &EgressRule| rule.matches_address(address) || name.is_some_and(|name| rule.matches_name(name));
    if network.deny.iter().any(|rule| rule.matches_address(address)) && !specific.clone().any(is_listed) {
        return Err(Forbidden::ByDenyList);
    }
    let Some(closed) = address::closed_range_of(address, is_own) else { return Ok(address) };
    let is_opened =
        network.operator_allow.iter().any(|rule| rule.matches_port(port) && rule.opens(address, closed));
    let is_requested =
        specific.any(|rule| rule.opens(address, closed) || name.is_some_and(|name| rule.matches_name(name)));
    if is_opened && is_requested { Ok(address) } else { Err(Forbidden::NotPublic(closed.description)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use flashpan_types::policy::Policy;

    fn dials(allow: &str, opened: &str, name: Option<&str>, address: &str) -> bool {
        let rules = |list: &str| list.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        let network =
            NetworkPolicy { allow: rules(allow), operator_allow: rules(opened), ..Policy::default().network };
        may_dial(&network, name, address.parse().unwrap(), Some(443), false).is_ok()
    }

    #[test]
    fn an_allowed_name_that_resolves_inwards_needs_the_operators_listing() {
        let name = Some("a.test");
        assert!(dials("a.test", "a.test", name, "192.0.2.1"));
        for inner in ["10.0.0.1", "127.0.0.1", "169.254.169.254", "fd00::1", "::ffff:10.0.0.1", "0.0.0.0"] {
            assert!(!dials("a.test", "* a.test 0.0.0.0/0 ::/0", name, inner), "{inner}");
        }
        assert!(dials("a.test", "a.test 10.0.0.0/8:443", name, "10.0.0.1"));
        assert!(!dials("a.test", "a.test 10.0.0.0/8:80", name, "10.0.0.1"));
    }

    #[test]
    fn all_public_hosts_means_no_others_whatever_the_operator_opened() {
        assert!(!dials("*", "* 10.0.0.0/8", Some("a.test"), "10.0.0.1"));
        assert!(!dials("0.0.0.0/0", "* 10.0.0.0/8", None, "10.0.0.1"));
        assert!(dials("* 10.0.0.1", "* 10.0.0.0/8", None, "10.0.0.1"));
    }

    #[test]
    fn a_flood_of_denials_cuts_the_sandbox_off() {
        let filter = EgressFilter::new("run", Policy::default().network, AuditLog::default());
        filter.count_request("dns", "a.test").unwrap();
        for number in 0..2 * MAX_DENIED {
            let _ = filter.check_name("dns", &format!("n{number}.test"), None);
        }
        assert_eq!((filter.denials()[0].reason.as_str(), filter.denials().len()), ("cut_off", 201));
        filter.count_request("dns", "a.test").unwrap_err();
    }
}
