//! The settings that all of Flashpan's HTTP clients share.

use std::net::IpAddr;
use std::time::Duration;

use super::tls;

/// A connection, with its TLS handshake, must be made within this time.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Returns a builder for a client that trusts the system's certificates and honours the proxy variables.
///
/// The client never decompresses a body. The certificates are read at the process's first TLS handshake, so a client
/// that speaks only plain HTTP is cheap to build. For a blocking client, pass the builder to
/// `reqwest::blocking::ClientBuilder::from`, and replace the timeout of 30 seconds that it adds.
pub fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls::client_config())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("flashpan/", env!("CARGO_PKG_VERSION")))
        .referer(false)
        // Another crate could turn these features on, and a digest is of the bytes as they were sent.
        .no_gzip()
        .no_brotli()
        .no_deflate()
        .no_zstd()
}

/// Returns whether `host`, as a URL spells it, is `localhost` or a loopback address.
pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
