//! Turning a secret into a principal. A secret is the server's own key, or one from `flashpan key create`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use flashpan_cluster::Replicator;
use flashpan_host::lock;
use flashpan_host::store::keys::hash;
use flashpan_runtime::{Principal, Principals};
use flashpan_types::OwnerId;
use subtle::ConstantTimeEq;

use super::caller::{Caller, KeyState};
use crate::error::ApiError;
use crate::headers::API_KEY;
use crate::route::KeyInPath;

/// A key in a path follows this segment, as in `/k/KEY/run_code`.
pub const KEY_SEGMENT: &str = "k";

/// The `OperatorKey` is the server's own API key.
#[derive(Debug)]
pub struct OperatorKey {
    /// Hashes are compared in place of secrets, so that the comparison reveals nothing about the secret's length.
    hash: String,
    id: OwnerId,
    /// Whether created keys are refused.
    is_only_key: bool,
}

impl OperatorKey {
    /// Returns the key that has this secret.
    pub fn new(secret: &[u8]) -> OperatorKey {
        OperatorKey { id: OwnerId::of_key_hash(&hash(secret)), hash: hash(secret), is_only_key: false }
    }

    /// Returns the id of the operator, who holds this key.
    pub fn id(&self) -> &OwnerId {
        &self.id
    }

    /// Returns the key of a private server: the operator keeps its id, and `secret` is the only one accepted.
    pub fn replaced_by(self, secret: &[u8]) -> OperatorKey {
        OperatorKey { hash: hash(secret), is_only_key: true, ..self }
    }
}

/// The `Authenticator` checks API keys, and keeps each key's state between its requests.
#[derive(Debug)]
pub struct Authenticator {
    operator_key: OperatorKey,
    principals: Arc<Principals>,
    /// In a cluster, the replicator keeps this node's file of keys up to date.
    replicator: Option<Arc<Replicator>>,
    key_states: Mutex<HashMap<OwnerId, Arc<KeyState>>>,
}

impl Authenticator {
    /// Returns an authenticator that accepts `operator_key` and the created keys in `principals`.
    pub fn new(
        operator_key: OperatorKey,
        principals: Arc<Principals>,
        replicator: Option<Arc<Replicator>>,
    ) -> Authenticator {
        Authenticator { operator_key, principals, replicator, key_states: Mutex::default() }
    }

    /// Returns the caller whose key the request carries. A key in force wins over a revoked one.
    pub fn authenticate(&self, request: &Request, key_in_path: KeyInPath) -> Result<Caller, ApiError> {
        let path_secret = match key_in_path {
            KeyInPath::Accepted => secret_in_path(request.uri().path()),
            KeyInPath::No | KeyInPath::Suggested => None,
        };
        let mut secrets = secrets_in_headers(request.headers());
        secrets.extend(path_secret.as_deref());
        let known = secrets.iter().filter_map(|secret| self.principal_with_secret(secret));
        let problem = match known.min_by_key(|principal| principal.is_revoked()) {
            Some(principal) if !principal.is_revoked() => return Ok(self.caller(principal)),
            Some(_) => "the API key has been revoked",
            None if secrets.is_empty() => "no API key was sent",
            None if !self.has_current_keys() => return Err(keys_unavailable()),
            None => "the API key is not this server's",
        };
        let cure = if key_in_path == KeyInPath::Suggested {
            "put the server's key in the URL, as /k/KEY/run_code, or send `X-API-Key: KEY`"
        } else {
            "send the server's key as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
        };
        Err(ApiError::unauthorized(format!("{problem}; {cure}")))
    }

    /// Returns the caller for whom a sandbox's token or a signed URL acts, which the caller of this has checked.
    ///
    /// Such a credential ends with its owner's key, so this returns `None` if the key is revoked or unknown.
    pub fn delegated_caller(&self, owner: &OwnerId) -> Result<Option<Caller>, ApiError> {
        let has_current_keys = self.has_current_keys();
        match self.principals.resolve(owner) {
            Ok(principal) if has_current_keys || principal.is_operator() => {
                Ok((!principal.is_revoked()).then(|| self.caller(principal)))
            }
            Err(_) if has_current_keys => Ok(None),
            _ => Err(keys_unavailable()),
        }
    }

    /// Returns the principals whose keys are in the headers and have not been revoked.
    pub fn principals_in(&self, headers: &HeaderMap) -> impl Iterator<Item = Arc<Principal>> {
        let known =
            secrets_in_headers(headers).into_iter().filter_map(|secret| self.principal_with_secret(secret));
        known.filter(|principal| !principal.is_revoked())
    }

    /// Returns `path` with `KEY` in place of any key, for a message that may end up in anyone's log.
    pub fn redact_keys(&self, path: &str) -> String {
        let mut segments: Vec<_> = path.split('/').take(64).collect();
        for index in 1..segments.len() {
            if segments[index - 1] == KEY_SEGMENT
                || self.principal_with_secret(&percent_decode(segments[index])).is_some()
            {
                segments[index] = "KEY";
            }
        }
        segments.join("/")
    }

    /// Removes the server's keys from a request that goes on to a guest. The guest's own credentials stay.
    pub fn remove_keys(&self, headers: &mut HeaderMap) {
        for name in [header::AUTHORIZATION, HeaderName::from_static(API_KEY)] {
            let is_key = |value: &HeaderValue| {
                let one_header = HeaderMap::from_iter([(name.clone(), value.clone())]);
                secrets_in_headers(&one_header)
                    .into_iter()
                    .any(|secret| self.principal_with_secret(secret).is_some())
            };
            if headers.get_all(&name).iter().any(is_key) {
                headers.remove(&name);
            }
        }
    }

    fn caller(&self, principal: Arc<Principal>) -> Caller {
        let state = Arc::clone(lock(&self.key_states).entry(principal.id().clone()).or_default());
        Caller::new(principal, state)
    }

    /// Says whether the list of keys is known to be up to date, so that no revocation can have been missed.
    fn has_current_keys(&self) -> bool {
        let is_cut_off = self.replicator.as_ref().is_some_and(|replicator| replicator.has_stale_keys());
        self.principals.refresh().is_ok() && !is_cut_off
    }

    /// Returns the holder of `secret`, revoked or not. While the list of keys is not current, only the operator is known.
    fn principal_with_secret(&self, secret: &[u8]) -> Option<Arc<Principal>> {
        let hash = hash(secret);
        if hash.as_bytes().ct_eq(self.operator_key.hash.as_bytes()).into() {
            return Some(Arc::clone(self.principals.operator()));
        }
        if self.operator_key.is_only_key || !self.has_current_keys() {
            return None;
        }
        self.principals.key_with_hash(&hash)
    }
}

fn keys_unavailable() -> ApiError {
    let message =
        "the server cannot read its list of keys, or the cluster's; tell the operator, whose log says why";
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "keys_unavailable", message)
}

fn percent_decode(segment: &str) -> Vec<u8> {
    percent_encoding::percent_decode_str(segment).collect()
}

/// This reads the path itself, because an unknown path below `/k/KEY` has no parameters to extract.
fn secret_in_path(path: &str) -> Option<Vec<u8>> {
    let rest = path.strip_prefix('/')?.strip_prefix(KEY_SEGMENT)?.strip_prefix('/')?;
    rest.split('/').next().map(percent_decode)
}

fn secrets_in_headers(headers: &HeaderMap) -> Vec<&[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked(7)?;
        scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
    });
    bearer.into_iter().chain(headers.get(API_KEY).map(|value| value.as_bytes())).collect()
}
