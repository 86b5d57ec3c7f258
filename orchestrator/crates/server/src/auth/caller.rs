//! Who a request is from, and what that key has used of its limits.

use std::sync::{Arc, Mutex};

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{Extensions, StatusCode};
use axum::response::Response;
use flashpan_host::lock;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;
use flashpan_types::policy::TokenBucket;

use super::refusal_sampler::RefusalSampler;
use crate::connections::ClientConnection;
use crate::error::ApiError;

/// A `Caller` is the principal whose credential a request carried. A handler gets it as an extractor.
#[derive(Debug, Clone)]
pub struct Caller {
    pub principal: Arc<Principal>,
    state: Arc<KeyState>,
}

/// `KeyState` is what the server remembers about one key between its requests.
#[derive(Debug, Default)]
pub(super) struct KeyState {
    request_rate: Mutex<Option<TokenBucket>>,
    refusals: RefusalSampler,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Caller, ApiError> {
        Caller::from_extensions(&parts.extensions)
    }
}

impl Caller {
    /// Returns the caller for a principal whose credential has been checked.
    pub(super) fn new(principal: Arc<Principal>, state: Arc<KeyState>) -> Caller {
        Caller { principal, state }
    }

    /// Returns the caller that `require_key` put into a request's extensions.
    pub fn from_extensions(extensions: &Extensions) -> Result<Caller, ApiError> {
        extensions.get().cloned().ok_or_else(|| ApiError::unauthorized("this route needs an API key"))
    }

    /// Returns the id that the caller's receipts and stored things carry.
    pub fn id(&self) -> &OwnerId {
        self.principal.id()
    }

    /// Returns the sampler that decides which of this key's refusals are recorded.
    pub fn refusal_sampler(&self) -> &RefusalSampler {
        &self.state.refusals
    }

    /// Counts the request and its connection against the key's limits, and refuses it if either is exceeded.
    pub fn charge_request(&self, request: &Request) -> Result<(), ApiError> {
        self.principal.rules()?;
        if let Some(connection) = request.extensions().get::<Arc<ClientConnection>>() {
            connection.charge_to(&self.principal)?;
        }
        let Some(limit) = self.principal.limits().requests_per_minute else { return Ok(()) };
        let mut rate = lock(&self.state.request_rate);
        rate.take_if(|rate| rate.per_minute != limit);
        let rate = rate.get_or_insert_with(|| TokenBucket::new(limit));
        if rate.try_take() {
            return Ok(());
        }
        let message = format!("this key may make {limit} requests a minute; slow down, or have that raised");
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", message)
            .retry_after(rate.time_to_next_token()))
    }

    /// Attaches the caller to its response, for the outer layers that record and log the answer.
    pub fn attach_to(self, mut response: Response) -> Response {
        response.extensions_mut().insert(self);
        response
    }
}
