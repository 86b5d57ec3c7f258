//! Every route but `GET /health` needs the key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::error::Refusal;
use super::{App, body};

#[derive(Debug)]
pub struct Key {
    /// Compared in the key's place, so that comparing tells nothing of its length.
    digest: [u8; 32],
    /// What receipts call it.
    pub(super) id: String,
}

impl Key {
    pub fn new(key: &[u8]) -> Key {
        let digest: [u8; 32] = Sha256::digest(key).into();
        Key { digest, id: format!("sha256:{}", hex::encode(&digest[..6])) }
    }

    /// Another secret for the same caller.
    pub fn replaced_by(self, secret: &[u8]) -> Key {
        Key { id: self.id, ..Key::new(secret) }
    }

    fn matches(&self, offered: &[u8]) -> bool {
        self.digest.ct_eq(&Sha256::digest(offered)).into()
    }

    /// Messages go to logs, the caller's as well as ours.
    pub(super) fn hide_in(&self, path: &str) -> String {
        let mut parts: Vec<_> = path.split('/').collect();
        for index in 1..parts.len() {
            if parts[index - 1] == "k" || self.matches(&decode(parts[index])) {
                parts[index] = "KEY";
            }
        }
        parts.join("/")
    }
}

fn decode(part: &str) -> Vec<u8> {
    percent_encoding::percent_decode_str(part).collect()
}

/// Only `/run_code` and its ping are routed below `/k/KEY`.
fn in_path(path: &str) -> Option<Vec<u8>> {
    path.strip_prefix("/k/")?.split('/').next().map(decode)
}

fn offered(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes())).collect()
}

pub(super) fn has_key(app: &App, headers: &HeaderMap) -> bool {
    offered(headers).iter().any(|key| app.key.matches(key))
}

/// For a request that goes on to a guest, whose own credentials stay.
pub(super) fn remove_key(app: &App, headers: &mut HeaderMap) {
    for name in [header::AUTHORIZATION, HeaderName::from_static("x-api-key")] {
        let is_key =
            |value: &HeaderValue| has_key(app, &HeaderMap::from_iter([(name.clone(), value.clone())]));
        if headers.get_all(&name).iter().any(is_key) {
            headers.remove(&name);
        }
    }
}

pub(super) async fn require_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let is_public =
        request.uri().path() == "/health" && matches!(*request.method(), Method::GET | Method::HEAD);
    let is_public = is_public || super::templates::is_signed_route(&request);
    let (mut keys, in_path) = (offered(request.headers()), in_path(request.uri().path()));
    keys.extend(in_path.as_deref());
    let refusal = if !is_public && !keys.iter().any(|key| app.key.matches(key)) {
        let problem =
            if keys.is_empty() { "no API key was sent" } else { "the API key is not this server's" };
        let message = match request.uri().path() {
            "/run_code" | "/v1/ping" => format!(
                "{problem}; put the server's key in the URL, as /k/KEY/run_code, or send `X-API-Key: KEY`"
            ),
            _ => {
                format!("{problem}; send the server's key as `Authorization: Bearer KEY` or `X-API-Key: KEY`")
            }
        };
        Refusal::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    } else {
        return next.run(request).await;
    };
    body::discard(request);
    refusal.into_response()
}
