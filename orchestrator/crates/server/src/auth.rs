//! Every route but `GET /health` needs a key: the server's own, or one from `flashpan key create`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use flashpan_host::store::keys::hash;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;
use subtle::ConstantTimeEq;

use super::error::ApiError;
use super::{App, Caller, body, run_code};

/// The server's own.
#[derive(Debug)]
pub struct Key {
    /// Compared in the key's place, so that comparing tells nothing of its length.
    hash: String,
    id: OwnerId,
    /// No other is let in.
    is_alone: bool,
}

impl Key {
    pub fn new(secret: &[u8]) -> Key {
        Key { id: OwnerId::of_key_hash(&hash(secret)), hash: hash(secret), is_alone: false }
    }

    /// Returns the id of the operator, who holds this key.
    pub fn id(&self) -> &OwnerId {
        &self.id
    }

    /// For a private server: another secret for the same caller, and the only one.
    pub fn replaced_by(self, secret: &[u8]) -> Key {
        Key { hash: hash(secret), is_alone: true, ..self }
    }
}

impl App {
    fn knows_its_keys(&self) -> bool {
        let is_cut_off = self.relay.as_ref().is_some_and(|relay| relay.is_cut_off());
        self.principals.refresh().is_ok() && !is_cut_off
    }

    /// It may have been revoked. While the file of keys cannot be read, only the server's own is known.
    fn holder(&self, secret: &[u8]) -> Option<Arc<Principal>> {
        let (hash, tenants) = (hash(secret), &self.principals);
        if hash.as_bytes().ct_eq(self.own_key.hash.as_bytes()).into() {
            return Some(Arc::clone(tenants.operator()));
        }
        (!self.own_key.is_alone && self.knows_its_keys()).then(|| tenants.key_with_hash(&hash))?
    }

    /// The keys in the headers that are in force.
    pub(super) fn keys_in(&self, headers: &HeaderMap) -> impl Iterator<Item = Arc<Principal>> {
        offered(headers).into_iter().filter_map(|secret| self.holder(secret)).filter(|key| !key.is_revoked())
    }

    /// For a credential that stands in for a key, and so ends with it.
    pub(super) fn in_force(&self, id: &OwnerId) -> Result<Option<Arc<Principal>>, ApiError> {
        let is_current = self.knows_its_keys();
        match self.principals.resolve(id) {
            Ok(principal) if is_current || principal.is_operator() => {
                Ok((!principal.is_revoked()).then_some(principal))
            }
            Err(_) if is_current => Ok(None),
            _ => Err(unreadable()),
        }
    }

    /// Messages go to logs, the caller's as well as ours.
    pub(super) fn hide_keys(&self, path: &str) -> String {
        let mut parts: Vec<_> = path.split('/').take(64).collect();
        for index in 1..parts.len() {
            if parts[index - 1] == "k" || self.holder(&decode(parts[index])).is_some() {
                parts[index] = "KEY";
            }
        }
        parts.join("/")
    }

    /// For a request that goes on to a guest, whose own credentials stay.
    pub(super) fn remove_keys(&self, headers: &mut HeaderMap) {
        for name in [header::AUTHORIZATION, HeaderName::from_static("x-api-key")] {
            let is_key = |value: &HeaderValue| {
                let alone = HeaderMap::from_iter([(name.clone(), value.clone())]);
                offered(&alone).into_iter().any(|secret| self.holder(secret).is_some())
            };
            if headers.get_all(&name).iter().any(is_key) {
                headers.remove(&name);
            }
        }
    }

    fn identify(&self, request: &Request) -> Result<Arc<Principal>, ApiError> {
        let (path, mut secrets) = (request.uri().path(), offered(request.headers()));
        let in_path = in_path(path);
        secrets.extend(in_path.as_deref());
        let known = secrets.iter().filter_map(|secret| self.holder(secret));
        let problem = match known.min_by_key(|key| key.is_revoked()) {
            Some(key) if !key.is_revoked() => return Ok(key),
            Some(_) => "the API key has been revoked",
            None if secrets.is_empty() => "no API key was sent",
            None if !self.knows_its_keys() => return Err(unreadable()),
            None => "the API key is not this server's",
        };
        let cure = match path {
            "/run_code" | "/v1/ping" => {
                "put the server's key in the URL, as /k/KEY/run_code, or send `X-API-Key: KEY`"
            }
            _ => "send the server's key as `Authorization: Bearer KEY` or `X-API-Key: KEY`",
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", format!("{problem}; {cure}")))
    }
}

fn unreadable() -> ApiError {
    let message =
        "the server cannot read its list of keys, or the cluster's; tell the operator, whose log says why";
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "keys_unavailable", message)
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

/// The metrics tell of every key.
fn check_route(tenant: &Principal, path: &str) -> Result<(), ApiError> {
    let message = match (tenant.key().map(|key| key.is_for_metrics), path == "/metrics") {
        (Some(true), false) => "this key may only read /metrics; use another",
        (Some(false), true) => {
            "/metrics needs the server's own key, or one from `flashpan key create --metrics`"
        }
        _ => return Ok(()),
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, "key_forbidden", message))
}

pub(super) async fn require_key(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let is_public =
        request.uri().path() == "/health" && matches!(*request.method(), Method::GET | Method::HEAD);
    if is_public || super::templates::is_signed_route(&request) {
        return next.run(request).await;
    }
    let caller = match app.identify(&request) {
        Ok(key) => Caller::new(&app, key),
        Err(refusal) => {
            body::discard(request);
            return refusal.into_response();
        }
    };
    let path = request.uri().path();
    if let Err(refusal) = caller.admit(&request).and_then(|()| check_route(&caller.key, path)) {
        let refusal = if path.ends_with("/run_code") { run_code::translate(refusal) } else { refusal };
        body::discard(request);
        return caller.sign(refusal.into_response());
    }
    request.extensions_mut().insert(caller.clone());
    caller.sign(next.run(request).await)
}
