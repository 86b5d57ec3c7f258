//! Connects sandboxes to the egress proxy.

use std::sync::Arc;

use anyhow::{Context, Result};
use flashpan_audit::AuditLog;
use flashpan_backend::Sandbox;
use flashpan_egress::{EgressFilter, ProxySession, TlsInterceptor};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{Reply, Request, network};
use flashpan_types::policy::NetworkPolicy;
use tokio::time::timeout;

/// These variables make programs trust the proxy's certificate authority. Most clients carry their own list of
/// authorities, and each reads a different variable.
pub(crate) const TRUST_VARIABLES: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", network::CA_BUNDLE_PATH),
    ("REQUESTS_CA_BUNDLE", network::CA_BUNDLE_PATH),
    ("PIP_CERT", network::CA_BUNDLE_PATH),
    ("NODE_EXTRA_CA_CERTS", network::PROXY_CA_PATH),
];

/// A `Proxy` holds what every proxy session needs: the certificate authority, and the log that records connections.
#[derive(Debug, Clone, Default)]
pub struct Proxy {
    pub log: AuditLog,
    pub tls: Arc<TlsInterceptor>,
}

impl Proxy {
    /// Routes the sandbox's traffic through the proxy for as long as the returned session lives.
    ///
    /// `id` names the run or build in the audit log.
    pub(crate) async fn connect(
        &self,
        sandbox: &mut Sandbox,
        id: &str,
        network: &NetworkPolicy,
    ) -> Result<ProxySession> {
        let filter = EgressFilter::new(id, network.clone(), self.log.clone());
        let session = ProxySession::start(sandbox.open_gateway().await?, filter, &self.tls)?;
        self.configure_guest(sandbox, network).await?;
        Ok(session)
    }

    /// Tells the agent to use the proxy, and gives it the certificate authority if the proxy must add secrets.
    pub(crate) async fn configure_guest(&self, sandbox: &Sandbox, network: &NetworkPolicy) -> Result<()> {
        let authority = if network.secrets.is_empty() { None } else { Some(self.tls.authority_pem()?) };
        let mut channel = sandbox.agent.open(Request::UseProxy { authority });
        timeout(scaled_timeout(30), channel.expect(&Reply::Done)).await.context("setting up the network")?
    }
}
