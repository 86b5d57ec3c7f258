//! Every route but `GET /health` needs the key.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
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

    fn matches(&self, offered: &[u8]) -> bool {
        self.digest.ct_eq(&Sha256::digest(offered)).into()
    }
}

fn offered(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes())).collect()
}

pub(super) async fn require_key(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let is_public =
        request.uri().path() == "/health" && matches!(*request.method(), Method::GET | Method::HEAD);
    let keys = offered(request.headers());
    let refusal = if !is_public && !keys.iter().any(|key| app.key.matches(key)) {
        let problem =
            if keys.is_empty() { "no API key was sent" } else { "the API key is not this server's" };
        let message =
            format!("{problem}; send the server's key as `Authorization: Bearer KEY` or `X-API-Key: KEY`");
        Refusal::new(StatusCode::UNAUTHORIZED, "unauthorized", message)
    } else if request.headers().contains_key("e2b-sandbox-id") {
        // Such a request is meant for a long-lived sandbox, so it must never run in a fresh one.
        let message = "no sandbox has that E2b-Sandbox-Id; leave the header out to run in a fresh sandbox";
        Refusal::new(StatusCode::NOT_FOUND, "sandbox_not_found", message)
    } else {
        return next.run(request).await;
    };
    body::discard(request);
    refusal.into_response()
}
