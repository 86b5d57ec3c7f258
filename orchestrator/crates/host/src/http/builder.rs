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
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls::client_config())
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("flashpan/", env!("CARGO_PKG_VERSION")))
        .referer(false)
        // Another crate could turn these features on, and a digest is of the bytes as they were sent.
        .no_gzip()
        .no_brotli()
        .no_deflate()
        .no_zstd();
    match proxy_url(crate::env_var).and_then(|url| reqwest::Proxy::all(url).ok()) {
        Some(proxy) => builder.proxy(proxy.no_proxy(reqwest::NoProxy::from_env())),
        None => builder.no_proxy(),
    }
}

/// Returns the first HTTP proxy that the environment names.
///
/// That proxy serves every scheme, because a host that sets only `http_proxy` usually has no other way out for HTTPS.
fn proxy_url(variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"]
        .into_iter()
        .filter_map(variable)
        .find(|url| !url.starts_with("socks"))
}

/// Returns whether `host`, as a URL spells it, is `localhost` or a loopback address.
pub fn is_loopback_host(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(environment: &[(&str, &str)]) -> Option<String> {
        proxy_url(|name| environment.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).into()))
    }

    #[test]
    fn any_one_variable_names_the_proxy_and_socks_is_passed_over() {
        assert_eq!(chosen(&[]), None);
        assert_eq!(chosen(&[("http_proxy", "http://a")]).unwrap(), "http://a");
        assert_eq!(chosen(&[("http_proxy", "http://a"), ("HTTPS_PROXY", "http://b")]).unwrap(), "http://b");
        assert_eq!(chosen(&[("ALL_PROXY", "socks5://c"), ("http_proxy", "http://a")]).unwrap(), "http://a");
    }
}
