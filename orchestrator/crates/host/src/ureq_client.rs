//! The client that the commands use to reach a server.

use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

/// Returns a blocking client that trusts the system's certificates and honours the proxy variables.
pub fn http_client() -> ureq::Agent {
    ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(15)))
        .http_status_as_error(false)
        .build()
        .into()
}
