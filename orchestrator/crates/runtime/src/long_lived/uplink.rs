//! A long-lived sandbox's way to the proxy, whose rules can change while it runs.

use std::sync::Arc;

use anyhow::Result;
use flashpan_backend::Sandbox;
use flashpan_egress::{Judge, Names, ProxySession};
use flashpan_host::HostError;
use flashpan_host::gateway::Gateway;
use flashpan_types::policy::Network;

use crate::Proxy;

#[derive(Debug, Default)]
pub struct Uplink {
    gateway: Option<Gateway>,
    session: Option<ProxySession>,
    /// Those of the sessions before.
    names: Names,
}

impl Uplink {
    pub fn knowing(names: Names) -> Uplink {
        Uplink { names, ..Uplink::default() }
    }

    pub fn judge(&self) -> Option<Arc<Judge>> {
        self.session.as_ref().map(|session| Arc::clone(&session.judge))
    }

    pub fn names(&self) -> Names {
        self.judge().map_or_else(|| self.names.clone(), |judge| judge.names())
    }

    /// Cuts every connection.
    pub fn cut(&mut self) {
        (self.names, self.session) = (self.names(), None);
    }

    /// The connections that the old rules allowed are cut.
    pub async fn apply(
        &mut self,
        sandbox: &mut Sandbox,
        id: &str,
        network: &Network,
        proxy: &Proxy,
    ) -> Result<()> {
        let has_interface = sandbox.microvm().map(|(vmm, _)| vmm.shape().has_network);
        if has_interface == Some(false) && !network.allow.is_empty() {
            let cure = "create it with some host allowed, or with `allow_internet_access` given";
            return Err(HostError::new("this microVM was made without a network interface", cure).into());
        } else if self.gateway.is_none() && has_interface.unwrap_or(!network.allow.is_empty()) {
            self.gateway = Some(sandbox.open_gateway().await?);
        }
        let Some(gateway) = self.gateway.as_ref().map(Gateway::try_clone).transpose()? else { return Ok(()) };
        if !network.secrets.is_empty() {
            proxy.configure_guest(sandbox, network).await?;
        }
        let judge = Judge::new(id, network.clone(), proxy.log.clone()).resident(self.names());
        ProxySession::start(gateway, judge, &proxy.tls).map(|session| self.session = Some(session))
    }
}
