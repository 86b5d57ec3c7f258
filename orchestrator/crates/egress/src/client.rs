//! Requests that the host makes for a caller, held to the rules that the caller's sandboxes have.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use flashpan_audit::Log;
use flashpan_host::http_settings;
use flashpan_types::policy::{Denial, Network, plain_name};
use hyper::Uri;
use ureq::config::Config;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use super::judge::{Denied, Judge};

/// Its clients make no request once it has been dropped.
#[derive(Debug)]
pub struct Errand(Arc<Judge>);

/// Every request is resolved here, a redirected one too, and only the addresses that this returns are dialled.
#[derive(Debug)]
struct Gate(Weak<Judge>);

impl Errand {
    pub fn new(id: &str, network: &Network, log: &Log) -> Errand {
        Errand(Arc::new(Judge::new(id, network.clone(), log.clone())))
    }

    pub fn client(&self) -> ureq::Agent {
        // A proxy would resolve the names itself, where they cannot be checked.
        let settings = http_settings().proxy(None).build();
        ureq::Agent::with_parts(settings, DefaultConnector::default(), Gate(Arc::downgrade(&self.0)))
    }

    pub fn denials(&self) -> Vec<Denial> {
        self.0.denials()
    }
}

fn refusal(_: Denied) -> ureq::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the request was denied").into()
}

impl Resolver for Gate {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let judge = self.0.upgrade().ok_or(Denied).map_err(refusal)?;
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
        let host = uri.host().unwrap_or_default();
        let (target, name) = (format!("{host}:{port}"), plain_name(host));
        let address: Option<IpAddr> = host.trim_matches(['[', ']']).parse().ok();
        let is_listed = judge.network.allow.iter().filter(|rule| rule.has_port(Some(port))).any(|rule| {
            name.as_ref().is_some_and(|name| rule.has_name(name))
                || address.is_some_and(|address| rule.has_address(address))
        });
        if !is_listed {
            return Err(refusal(judge.deny_unlisted("connect", &target)));
        }
        judge.count("connect", &target).map_err(refusal)?;

        let found = DefaultResolver::default().resolve(uri, config, timeout)?;
        let found: Vec<_> = found.iter().map(|place| place.ip().to_canonical()).collect();
        let open =
            judge.admissible("connect", &target, name.as_deref(), &found, Some(port)).map_err(refusal)?;
        judge.allow("connect", &target, &open).map_err(refusal)?;
        let mut places = self.empty();
        open.into_iter().for_each(|address| places.push(SocketAddr::new(address, port)));
        Ok(places)
    }
}
