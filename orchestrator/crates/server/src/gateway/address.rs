//! The three ways in which a request names a sandbox: by headers, by host name, and by a signed file URL.

use axum::extract::{Query, Request};
use axum::http::{HeaderMap, Method};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use flashpan_audit::is_id;
use flashpan_host::since_epoch;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::endpoint::{ENVD_PORT, Endpoint};
use crate::headers::header_text;

const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
/// This header carries the token that allows everything in a sandbox.
pub const ACCESS_TOKEN: &str = "x-access-token";
/// This header carries the token that allows reaching a sandbox's ports.
pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// These headers name a sandbox or carry its tokens.
pub const SANDBOX_HEADERS: [&str; 4] = [SANDBOX_ID, SANDBOX_PORT, ACCESS_TOKEN, TRAFFIC_TOKEN];

/// A `SandboxAddress` says which sandbox and port a request is for.
#[derive(Debug, PartialEq)]
pub struct SandboxAddress<'a> {
    pub id: &'a str,
    /// This is `None` if the port's header is not a number.
    pub port: Option<u16>,
    /// This is the host name's second label, which may be the sandbox's host token.
    pub label: Option<&'a str>,
}

/// A `FileQuery` is the query of a request to `/files`.
#[derive(Debug, Default, Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// A `SignedFileUrl` allows reading or writing one file. A client signs it with the sandbox's access token.
#[derive(Debug)]
pub struct SignedFileUrl {
    query: FileQuery,
    operation: &'static str,
}

/// Returns the id of the sandbox that a request's headers or host name address, if they address one.
pub fn addressed_sandbox(headers: &HeaderMap) -> Option<&str> {
    SandboxAddress::parse(headers).map(|address| address.id)
}

/// Says whether the request is for a file, and has a signature, right or wrong.
pub fn is_signed_file_url(request: &Request) -> bool {
    SignedFileUrl::parse(request).is_some()
}

/// Compares a token with the secret in constant time.
pub fn matches_secret(offered: Option<&str>, secret: &str) -> bool {
    offered.is_some_and(|offered| offered.as_bytes().ct_eq(secret.as_bytes()).into())
}

impl SandboxAddress<'_> {
    /// Reads the address from E2B's headers, or else from a host name of the form `PORT-ID.DOMAIN`.
    pub fn parse(headers: &HeaderMap) -> Option<SandboxAddress<'_>> {
        if let Some(id) = headers.get(SANDBOX_ID) {
            let port = match headers.get(SANDBOX_PORT) {
                Some(port) => port.to_str().ok().and_then(|port| port.parse().ok()),
                None => Some(ENVD_PORT),
            };
            return Some(SandboxAddress { id: id.to_str().unwrap_or_default(), port, label: None });
        }
        let mut labels = header_text(headers, "host")?.split('.');
        let (port, id) = labels.next()?.split_once('-').filter(|(_, id)| is_id(id))?;
        Some(SandboxAddress { id, port: Some(port.parse().ok()?), label: labels.next() })
    }
}

impl SignedFileUrl {
    /// Returns the request's signed URL, if it has one. The signature is not yet checked.
    pub fn parse(request: &Request) -> Option<SignedFileUrl> {
        if Endpoint::parse(ENVD_PORT, request.uri().path()) != Endpoint::Files {
            return None;
        }
        let Query(query) = Query::<FileQuery>::try_from_uri(request.uri()).ok()?;
        let operation = if request.method() == Method::POST { "write" } else { "read" };
        query.signature.is_some().then_some(SignedFileUrl { query, operation })
    }

    /// Returns a test of whether the URL was signed with an access token, or `None` if no token can have signed it.
    ///
    /// Many tokens may be tried, so whatever comes before the token is hashed only once.
    pub fn verifier(&self) -> Option<impl Fn(&str) -> bool> {
        let digest = STANDARD_NO_PAD.decode(self.query.signature.as_deref()?.strip_prefix("v1_")?).ok()?;
        let digest: [u8; 32] = digest.try_into().ok()?;
        let path = self.query.path.as_deref().unwrap_or_default();
        let user = self.query.username.as_deref().unwrap_or_default();
        let start = Sha256::new_with_prefix(format!("{path}:{}:{user}:", self.operation));
        let expiry = self.query.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        Some(move |access_token: &str| {
            start.clone().chain_update(access_token).chain_update(&expiry).finalize()[..]
                .ct_eq(&digest)
                .into()
        })
    }

    /// Says whether the URL has an expiry that has passed.
    pub fn is_expired(&self) -> bool {
        self.query.signature_expiration.is_some_and(|time| time < since_epoch().as_secs().cast_signed())
    }
}

#[cfg(test)]
mod tests {
    use axum::http::header;

    use super::*;

    #[test]
    fn only_a_port_and_a_whole_id_make_a_host_name_address_a_sandbox() {
        let id = "0123456789abcdef0123456789abcdef";
        let headers = |host: String| HeaderMap::from_iter([(header::HOST, host.parse().expect("a host"))]);
        let named = headers(format!("8000-{id}.token.localhost:8787"));
        assert_eq!(
            SandboxAddress::parse(&named),
            Some(SandboxAddress { id, port: Some(8000), label: Some("token") })
        );
        for host in ["10-prod.example.com".into(), format!("api-{id}.example.com"), "localhost".into()] {
            assert_eq!(SandboxAddress::parse(&headers(host)), None);
        }
    }
}
