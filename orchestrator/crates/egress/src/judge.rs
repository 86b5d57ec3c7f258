//! Every decision about one sandbox's traffic, and the record of it.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use flashpan_audit::Log;
use flashpan_confine::net::route;
use flashpan_host::metrics::{METRICS, labels};
use flashpan_protocol::network::FIRST_ALIAS;
use flashpan_types::policy::{Denial, Host, Network, Rate, Rule, address, secret};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};
use tokio::time::Instant;

const MAX_NAMES: usize = 4096;
const MAX_ADDRESSES: usize = 8;

/// After this many the sandbox is cut off, so that every decision can be logged and none floods the log.
const MAX_DENIED: u32 = 1000;

const LOOKUP_PATIENCE: Duration = Duration::from_secs(10);

/// How long a name's addresses are used before a lookup finds them afresh.
const FRESH: Duration = Duration::from_secs(300);
const MAX_RECENT: usize = 16;
const IN_DENY: &str = "an address that is denied";

/// Resolved names, in the order of their aliases. Programs remember aliases, so a later session takes them over.
pub type Names = Vec<(String, Vec<IpAddr>)>;

/// It has been recorded, and the caller has only to say no.
#[derive(Debug)]
pub struct Denied;

/// Where an admitted connection may go.
#[derive(Debug)]
pub struct Target {
    /// The name, or the address that was dialled.
    pub host: String,
    pub is_named: bool,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
    _slot: OwnedSemaphorePermit,
}

#[derive(Debug)]
pub struct Judge {
    run: String,
    pub network: Network,
    log: Log,
    slots: Arc<Semaphore>,
    bytes: AtomicU64,
    /// Read by each connection until the sandbox has no more to send on it.
    pub sending: Arc<RwLock<()>>,
    ledger: Mutex<Ledger>,
}

#[derive(Debug)]
struct Ledger {
    names: Names,
    /// When each was resolved, unless an earlier session did that.
    resolved: HashMap<usize, Instant>,
    /// The latest denials, each with its time.
    recent: VecDeque<(Denial, Instant)>,
    rate: Rate,
    denials: Vec<Denial>,
    denied: u32,
    /// When a long-lived sandbox's bytes and denials were last counted afresh.
    renewed: Option<Instant>,
}

/// A bucket that holds a minute's requests.
impl Ledger {
    /// The name's place, and whether its addresses are fresh.
    fn find(&self, name: &str) -> (Option<usize>, bool) {
        let index = self.names.iter().position(|(known, _)| known == name);
        (index, index.and_then(|index| self.resolved.get(&index)).is_some_and(|at| at.elapsed() < FRESH))
    }
}

impl Target {
    pub fn label(&self) -> String {
        label(&self.host, self.port)
    }
}

fn label(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

impl Judge {
    pub fn new(run: &str, network: Network, log: Log) -> Judge {
        let ledger = Ledger {
            names: Vec::new(),
            resolved: HashMap::new(),
            recent: VecDeque::new(),
            rate: Rate::new(network.requests_per_minute),
            denials: Vec::new(),
            denied: 0,
            renewed: None,
        };
        let slots = Arc::new(Semaphore::new(network.max_connections as usize));
        Judge {
            run: run.into(),
            network,
            log,
            slots,
            bytes: 0.into(),
            sending: Arc::default(),
            ledger: Mutex::new(ledger),
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn denials(&self) -> Vec<Denial> {
        self.ledger().denials.clone()
    }

    pub fn denials_within(&self, time: Duration) -> Vec<Denial> {
        self.ledger()
            .recent
            .iter()
            .rev()
            .filter(|(_, at)| at.elapsed() <= time)
            .map(|(denial, _)| denial.clone())
            .collect()
    }

    pub fn names(&self) -> Names {
        self.ledger().names.clone()
    }

    /// For a long-lived sandbox, whose caps are for each hour.
    pub fn resident(self, names: Names) -> Judge {
        self.ledger().names = names;
        self.ledger().renewed = Some(Instant::now());
        self
    }

    pub fn bytes_moved(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed).min(self.network.max_bytes)
    }

    pub fn deny(&self, kind: &str, target: &str, reason: &str, message: &str) -> Denied {
        METRICS.denials.get_or_create(&labels([("kind", &kind)])).inc();
        let mut ledger = self.ledger();
        ledger.denied = ledger.denied.saturating_add(1);
        let denial = match ledger.denied {
            ..MAX_DENIED => Denial::new(kind, target, reason, message),
            MAX_DENIED => Denial::new(
                kind,
                target,
                "cut_off",
                format!("the network was cut off after {MAX_DENIED} denials"),
            ),
            _ => return Denied,
        };
        // The answer is no in any case.
        let _ = self.record(kind, target, Some(&denial.reason), &[]);
        ledger.recent.retain(|(known, _)| *known != denial);
        ledger.recent.push_front((denial.clone(), Instant::now()));
        ledger.recent.truncate(MAX_RECENT);
        if ledger.denied == MAX_DENIED {
            ledger.denials.insert(0, denial);
        } else {
            denial.add_to(&mut ledger.denials);
        }
        Denied
    }

    /// Nothing is allowed unless it has been logged.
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
            "run": self.run, "action": kind, "target": String::from_utf8_lossy(&target),
            "allowed": reason.is_none(), "reason": reason, "addresses": addresses,
        });
        self.log.append("egress", fields)
    }

    /// Takes one request from the rate.
    pub fn count(&self, kind: &str, target: &str) -> Result<(), Denied> {
        let (is_cut_off, has_room) = {
            let mut ledger = self.ledger();
            if ledger.renewed.is_some_and(|at| at.elapsed() >= Duration::from_secs(3600)) {
                (ledger.renewed, ledger.denied) = (Some(Instant::now()), 0);
                self.bytes.store(0, Ordering::Relaxed);
            }
            (ledger.denied >= MAX_DENIED, ledger.rate.take())
        };
        if is_cut_off || !has_room {
            let message = format!(
                "over {} requests a minute; slow down, or raise `network.requests_per_minute`",
                self.network.requests_per_minute
            );
            return Err(self.deny(kind, target, "rate_limit", &message));
        }
        Ok(())
    }

    /// Takes bytes from the allowance.
    pub fn spend(&self, target: &str, bytes: usize) -> Result<(), Denied> {
        if self.bytes.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64 > self.network.max_bytes {
            let message = format!("over {} bytes; raise `network.max_bytes`", self.network.max_bytes);
            return Err(self.deny("connect", target, "byte_limit", &message));
        }
        Ok(())
    }

    /// `None` asks about any port.
    pub fn check_name(&self, kind: &str, name: &str, port: Option<u16>) -> Result<(), Denied> {
        if self.network.allow.iter().any(|rule| rule.has_name(name) && rule.has_port(port)) {
            return Ok(());
        }
        Err(self.deny_unlisted(kind, &port.map_or(name.into(), |port| label(name, port))))
    }

    pub fn deny_unlisted(&self, kind: &str, target: &str) -> Denied {
        self.deny(kind, target, "not_allowed", "the policy does not list it; add it to `network.allow`")
    }

    /// The alias of an allowed name, or `None` if it does not exist. The host's resolver hears of no other name.
    pub async fn look_up(&self, name: &str) -> Result<Option<Ipv4Addr>, Denied> {
        let alias = |index: usize| {
            u32::try_from(index).ok().map(|index| Ipv4Addr::from_bits(FIRST_ALIAS.to_bits() + index))
        };
        if let (Some(index), true) = self.ledger().find(name) {
            return Ok(alias(index));
        }
        self.count("dns", name)?;
        self.allow("dns", name, &[])?;
        let Ok(Ok(found)) = tokio::time::timeout(LOOKUP_PATIENCE, tokio::net::lookup_host((name, 0))).await
        else {
            return Ok(None);
        };
        let addresses: Vec<_> =
            found.map(|found| found.ip().to_canonical()).take(4 * MAX_ADDRESSES).collect();
        self.admissible("dns", name, Some(name), &addresses, None)?;
        let mut ledger = self.ledger();
        let index = ledger.find(name).0.unwrap_or(ledger.names.len());
        if index == MAX_NAMES {
            drop(ledger);
            return Err(self.deny(
                "dns",
                name,
                "name_limit",
                &format!("a run may look up {MAX_NAMES} names"),
            ));
        }
        match ledger.names.get_mut(index) {
            Some((_, known)) => *known = addresses,
            None => ledger.names.push((name.into(), addresses)),
        }
        ledger.resolved.insert(index, Instant::now());
        Ok(alias(index))
    }

    pub fn admit(&self, dialled: SocketAddr) -> Result<Target, Denied> {
        let (address, port) = (dialled.ip().to_canonical(), dialled.port());
        let index = if let IpAddr::V4(alias) = address {
            alias.to_bits().checked_sub(FIRST_ALIAS.to_bits())
        } else {
            None
        };
        let known = index.and_then(|index| self.ledger().names.get(index as usize).cloned());
        let is_named = known.is_some();
        let (host, addresses) = known.unwrap_or_else(|| (address.to_string(), vec![address]));
        let target = label(&host, port);

        if is_named {
            self.check_name("connect", &host, Some(port))?;
        // The sandbox's loopback is its own, so such an address here is the proxy's own port, dialled directly.
        } else if address.is_loopback()
            || !self.network.allow.iter().any(|rule| rule.has_address(address) && rule.has_port(Some(port)))
        {
            return Err(self.deny_unlisted("connect", &target));
        }
        let addresses =
            self.admissible("connect", &target, is_named.then_some(&host), &addresses, Some(port))?;
        self.count("connect", &target)?;
        let slot = Arc::clone(&self.slots).try_acquire_owned().map_err(|_| {
            let message = format!(
                "over {} connections at once; close some, or raise `network.max_connections`",
                self.network.max_connections
            );
            self.deny("connect", &target, "connection_limit", &message)
        })?;
        self.allow("connect", &target, &addresses)?;
        Ok(Target { host, is_named, port, addresses, _slot: slot })
    }

    /// Those of the addresses that may be dialled, if there are any.
    pub fn admissible(
        &self,
        kind: &str,
        target: &str,
        name: Option<&str>,
        addresses: &[IpAddr],
        port: Option<u16>,
    ) -> Result<Vec<IpAddr>, Denied> {
        // If the kernel will not say, the address counts as the host's.
        let verdict = |&address: &IpAddr| {
            may_dial(&self.network, name, address, port, route::is_own(address).unwrap_or(true))
        };
        let verdicts: Vec<_> = addresses.iter().map(verdict).collect();
        let open: Vec<_> = verdicts.iter().flatten().copied().take(MAX_ADDRESSES).collect();
        match verdicts.first() {
            Some(Err(IN_DENY)) if open.is_empty() => Err(self.deny(
                kind,
                target,
                "denied",
                &format!("it leads to {IN_DENY}; take that out of `denyOut`, or allow it"),
            )),
            Some(Err(what)) if open.is_empty() => {
                let cure =
                    "list that address in `network.allow`, which on a server the operator's ceiling must too";
                Err(self.deny(kind, target, "private_address", &format!("it leads to {what}; {cure}")))
            }
            _ => Ok(open),
        }
    }
}

/// An address that is not public needs the operator's listing, and a rule of the sandbox's other than `*`.
fn may_dial(
    network: &Network,
    name: Option<&str>,
    address: IpAddr,
    port: Option<u16>,
    is_own: bool,
) -> Result<IpAddr, &'static str> {
    let mut specific = network.allow.iter().filter(|rule| rule.host != Host::Public && rule.has_port(port));
    let is_listed = |rule: &Rule| rule.has_address(address) || name.is_some_and(|name| rule.has_name(name));
    if network.deny.iter().any(|rule| rule.has_address(address)) && !specific.clone().any(is_listed) {
        return Err(IN_DENY);
    }
    let Some(closed) = address::closed(address, is_own) else { return Ok(address) };
    let is_opened = network.opened.iter().any(|rule| rule.has_port(port) && rule.opens(address, closed));
    let is_meant =
        specific.any(|rule| rule.opens(address, closed) || name.is_some_and(|name| rule.has_name(name)));
    if is_opened && is_meant { Ok(address) } else { Err(closed.what) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use flashpan_types::policy::Policy;

    fn dials(allow: &str, opened: &str, name: Option<&str>, address: &str) -> bool {
        let rules = |list: &str| list.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        let network = Network { allow: rules(allow), opened: rules(opened), ..Policy::default().network };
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
        let judge = Judge::new("run", Policy::default().network, Log::default());
        judge.count("dns", "a.test").unwrap();
        (0..2 * MAX_DENIED)
            .for_each(|number| drop(judge.check_name("dns", &format!("n{number}.test"), None)));
        assert_eq!((judge.denials()[0].reason.as_str(), judge.denials().len()), ("cut_off", 201));
        judge.count("dns", "a.test").unwrap_err();
    }
}
