//! The routes that make, change and end sandboxes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode};
use flashpan_runtime::Error;
use flashpan_runtime::long_lived::LongLivedSandbox;
use flashpan_types::policy::{InvalidRequest, within};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::wire::{self, Change, Network, NewSandbox};
use crate::error::ApiError;
use crate::receipts::Id;
use crate::{Caller, ErrorBody, body};

const USUAL_SECONDS: u32 = 300;
const FORK_SECONDS: u32 = 15;
const MAX_BODY: usize = 1 << 20;
/// E2B's clients give up after a minute, and the older ones never ask again.
const PREPARING: Duration = Duration::from_secs(40);

pub type Answer = Result<(StatusCode, Json<Value>), ApiError>;

/// A JSON body, which may be left out.
pub struct Given<T>(T);

impl<S: Sync, T: DeserializeOwned + Default> FromRequest<S> for Given<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let caller = Caller::of(request.extensions())?;
        match body::read(request, &caller).await?.0 {
            bytes if bytes.len() > MAX_BODY => Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "body_too_large",
                "the body exceeds 1 MiB; send files apart",
            )),
            bytes => Ok(Given(if bytes.is_empty() { T::default() } else { body::parse(&bytes)? })),
        }
    }
}

pub fn find(caller: &Caller, id: Id) -> Result<Arc<LongLivedSandbox>, Error> {
    caller.residents.get(&id.map(|id| id.0).unwrap_or_default(), caller.key.id())
}

fn time(caller: &Caller, asked: Option<u32>, usual: u32) -> Result<Duration, InvalidRequest> {
    caller.residents.lifetime(asked.unwrap_or(usual.min(caller.residents.settings.max_lifetime)))
}

/// Starts a long-lived sandbox
#[utoipa::path(post, path = "/v2/sandboxes", tag = "sandboxes", request_body = NewSandbox, responses(
    (status = 201, description = "It is running", body = Object), (status = "default", description = "It is not", body = ErrorBody)))]
pub async fn create(caller: Caller, headers: HeaderMap, Given(asked): Given<NewSandbox>) -> Answer {
    let (time, started) = (time(&caller, asked.timeout, USUAL_SECONDS)?, Instant::now());
    let record = asked.into_record(caller.key.id(), &headers)?;
    loop {
        match caller.residents.create(record.clone(), time).await {
            Err(error) if error.is_transient() && started.elapsed() < PREPARING => {
                tokio::time::sleep(Duration::from_millis(500)).await
            }
            made => return Ok((StatusCode::CREATED, Json(wire::whole(&caller, &*made?, &headers)))),
        }
    }
}

/// Resumes a sandbox if it is paused, and extends its time
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 200, description = "It was running", body = Object), (status = 201, description = "It has been resumed", body = Object),
    (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn connect(caller: Caller, id: Id, headers: HeaderMap, Given(asked): Given<Change>) -> Answer {
    let resident = find(&caller, id)?;
    let facts = resident.record().facts.clone();
    if asked.cpu_count.is_some_and(|cpus| cpus != facts.cpus)
        || asked.memory_mb.is_some_and(|mib| mib != facts.memory_mib)
    {
        return Err(InvalidRequest::new(
            "unsupported",
            "a sandbox keeps its CPUs and memory; create another for more",
        )
        .into());
    }
    let was_paused =
        resident.connect(time(&caller, asked.timeout, USUAL_SECONDS)?, asked.memory != Some(false)).await?;
    Ok((
        if was_paused { StatusCode::CREATED } else { StatusCode::OK },
        Json(wire::whole(&caller, &resident, &headers)),
    ))
}

/// Ends a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)), responses(
    (status = 204, description = "It has gone"), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn kill(caller: Caller, id: Id) -> Result<StatusCode, ApiError> {
    Ok(find(&caller, id)?.kill().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Sets how long a sandbox has left
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is set"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn set_timeout(
    caller: Caller,
    id: Id,
    Given(asked): Given<Change>,
) -> Result<StatusCode, ApiError> {
    let seconds = asked
        .timeout
        .ok_or_else(|| InvalidRequest::new("missing_field", "`timeout` is missing; give it in seconds"))?;
    Ok(find(&caller, id)?
        .set_timeout(caller.residents.lifetime(seconds)?)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

/// Pauses a sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/pause", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is stored"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn pause(caller: Caller, id: Id, Given(asked): Given<Change>) -> Result<StatusCode, ApiError> {
    let was_running = find(&caller, id)?.pause(asked.memory != Some(false)).await?;
    let already = || Error::Conflict("already_paused", "the sandbox is paused already".into());
    Ok(was_running.then_some(StatusCode::NO_CONTENT).ok_or_else(already)?)
}

/// Starts copies of a running sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/fork", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 201, description = "A `sandbox` or an `error` for each", body = Vec<Object>), (status = "default", description = "There is none", body = ErrorBody)))]
pub async fn fork(caller: Caller, id: Id, headers: HeaderMap, Given(asked): Given<Change>) -> Answer {
    let (count, time) =
        (within("count", asked.count, 1..=100)?.unwrap_or(1), time(&caller, asked.timeout, FORK_SECONDS)?);
    let describe = |fork: Result<Arc<LongLivedSandbox>, Error>| match fork {
        Ok(fork) => json!({"sandbox": wire::whole(&caller, &fork, &headers)}),
        Err(error) => json!({"error": ApiError::from(error).body}),
    };
    Ok((
        StatusCode::CREATED,
        Json(
            caller
                .residents
                .fork(find(&caller, id)?, count, time, asked.memory)
                .await?
                .into_iter()
                .map(describe)
                .collect(),
        ),
    ))
}

/// Saves a running sandbox as a template
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 201, description = "Its `snapshotID`", body = Object), (status = "default", description = "There is none", body = ErrorBody)))]
pub async fn snapshot(caller: Caller, id: Id, Given(asked): Given<Change>) -> Answer {
    Ok((
        StatusCode::CREATED,
        Json(wire::snapshot(&caller.residents.snapshot(find(&caller, id)?, asked.name, asked.memory).await?)),
    ))
}

/// Replaces a sandbox's network rules
#[utoipa::path(put, path = "/sandboxes/{id}/network", tag = "sandboxes", params(("id" = String, Path)), request_body = Network, responses(
    (status = 204, description = "They hold from now on"), (status = "default", description = "The old ones hold", body = ErrorBody)))]
pub async fn set_network(
    caller: Caller,
    id: Id,
    Given(asked): Given<Network>,
) -> Result<StatusCode, ApiError> {
    Ok(find(&caller, id)?.set_network(asked.into_egress(None)?).await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Sets how long a sandbox is kept once paused
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is set"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn set_retention(
    caller: Caller,
    id: Id,
    Given(asked): Given<Change>,
) -> Result<StatusCode, ApiError> {
    Ok(find(&caller, id)?
        .set_retention(asked.paused_retention_seconds)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}
