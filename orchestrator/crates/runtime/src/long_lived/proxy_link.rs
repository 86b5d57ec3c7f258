//! An instance's link to the egress proxy, whose rules can change while the instance runs.

use std::sync::Arc;

use anyhow::Result;
use flashpan_backend::Sandbox;
use flashpan_egress::{EgressFilter, ProxySession, ResolvedNames};
use flashpan_host::gateway::Gateway;
use flashpan_types::policy::NetworkPolicy;

use crate::proxy::Proxy;

/// A `ProxyLink` leads one instance's traffic through one proxy session after another.
#[derive(Debug)]
pub struct ProxyLink {
    proxy: Proxy,
    sandbox_id: String,
    gateway: Option<Gateway>,
    session: Option<ProxySession>,
    /// The host names that earlier sessions resolved.
    earlier_names: ResolvedNames,
}

impl ProxyLink {
    /// Returns a link with no session yet. `earlier_names` are those of the checkpoint that the instance starts from.
    pub fn new(proxy: Proxy, sandbox_id: String, earlier_names: ResolvedNames) -> ProxyLink {
        ProxyLink { proxy, sandbox_id, gateway: None, session: None, earlier_names }
    }

    /// Returns the current session's record of what it allowed and denied.
    pub fn egress_filter(&self) -> Option<Arc<EgressFilter>> {
        self.session.as_ref().map(|session| Arc::clone(&session.filter))
    }

    /// Returns the host names that have been resolved, which the next session must take over.
    pub fn resolved_names(&self) -> ResolvedNames {
        self.egress_filter().map_or_else(|| self.earlier_names.clone(), |filter| filter.names())
    }

    /// Ends the session, which cuts every connection.
    pub fn disconnect(&mut self) {
        self.earlier_names = self.resolved_names();
        self.session = None;
    }

    /// Starts a session under the rules of `network`. The connections of the session before are cut.
    pub async fn connect(&mut self, sandbox: &mut Sandbox, network: &NetworkPolicy) -> Result<()> {
        if sandbox.needs_gateway(network)? && self.gateway.is_none() {
            self.gateway = Some(sandbox.open_gateway().await?);
        }
        let Some(gateway) = &self.gateway else { return Ok(()) };
        let gateway = gateway.try_clone()?;
        if !network.secrets.is_empty() {
            self.proxy.configure_guest(sandbox, network).await?;
        }
        let filter = EgressFilter::new(&self.sandbox_id, network.clone(), self.proxy.log.clone())
            .for_long_lived(self.resolved_names());
        self.session = Some(ProxySession::start(gateway, filter, &self.proxy.tls)?);
        Ok(())
    }
}
