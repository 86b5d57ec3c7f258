//! Who a request is from, and what that key has used of its limits.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use axum::extract::{FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use flashpan_host::lock;
use flashpan_runtime::Principal;
use flashpan_types::OwnerId;
use flashpan_types::policy::Rate;

use super::App;
use super::error::ApiError;
use super::lanes::Lanes;
use super::link::Link;
use super::receipts::Sampler;

/// The server as one key has it.
#[derive(Debug, Clone)]
pub struct Caller {
    app: Arc<App>,
    pub key: Arc<Principal>,
    pub desk: Arc<Desk>,
}

/// What is kept of one key between its requests.
#[derive(Debug, Default)]
pub struct Desk {
    rate: Mutex<Option<Rate>>,
    /// With the number of slots that they were made for.
    lanes: Mutex<Option<(usize, Arc<Lanes>)>>,
    pub turned_away: Sampler,
}

#[derive(Debug, Default)]
pub struct Desks(Mutex<HashMap<OwnerId, Arc<Desk>>>);

impl Deref for Caller {
    type Target = App;

    fn deref(&self) -> &App {
        &self.app
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Caller, ApiError> {
        Caller::of(&parts.extensions)
    }
}

impl Caller {
    /// The credential has been checked.
    pub(super) fn new(app: &Arc<App>, key: Arc<Principal>) -> Caller {
        let desk = Arc::clone(lock(&app.desks.0).entry(key.id().clone()).or_default());
        Caller { app: Arc::clone(app), key, desk }
    }

    pub fn of(extensions: &axum::http::Extensions) -> Result<Caller, ApiError> {
        let missing =
            || ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", "this route needs an API key");
        extensions.get().cloned().ok_or_else(missing)
    }

    /// Counts the request, and its connection, against the key.
    pub(super) fn admit(&self, request: &Request) -> Result<(), ApiError> {
        self.key.rules()?;
        if request.extensions().get::<Arc<Link>>().is_some_and(|link| !link.claim(&self.key)) {
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", super::link::FULL));
        }
        let Some(most) = self.key.limits().requests_per_minute else { return Ok(()) };
        let mut kept = lock(&self.desk.rate);
        kept.take_if(|rate| rate.per_minute != most);
        let rate = kept.get_or_insert_with(|| Rate::new(most));
        let message =
            || format!("this key may make {most} requests a minute; slow down, or have that raised");
        match rate.take() {
            true => Ok(()),
            false => {
                Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", message())
                    .after(rate.wait()))
            }
        }
    }

    /// For the layers around, which record and log the answer.
    pub(super) fn sign(self, mut response: Response) -> Response {
        response.extensions_mut().insert(self);
        response
    }

    pub fn lanes(&self) -> Arc<Lanes> {
        let (slots, mut kept) =
            (self.scheduler.capacity().running.min(self.key.max_running()), lock(&self.desk.lanes));
        kept.take_if(|(made_for, _)| *made_for != slots);
        Arc::clone(&kept.get_or_insert_with(|| (slots, Arc::new(Lanes::new(slots)))).1)
    }
}
