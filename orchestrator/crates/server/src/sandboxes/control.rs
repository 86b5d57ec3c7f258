//! The routes that make, change and end sandboxes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use flashpan_runtime::RuntimeError;
use flashpan_runtime::long_lived::LongLivedSandbox;
use flashpan_types::policy::{InvalidRequest, check_range};
use serde_json::{Value, json};

use super::api::{JsonOrDefault, SandboxesApi};
use super::request::{Change, Network, NewSandbox};
use super::response::{sandbox_detail, snapshot_summary};
use crate::auth::Caller;
use crate::error::{ApiError, ErrorBody};
use crate::extract::PathParams;

const DEFAULT_LIFETIME_SECONDS: u32 = 300;
const DEFAULT_FORK_LIFETIME_SECONDS: u32 = 15;
/// `create` waits this long for a tier or an image. E2B's clients give up after a minute, and older ones never retry.
const MAX_PREPARATION_WAIT: Duration = Duration::from_secs(40);

/// Starts a long-lived sandbox
#[utoipa::path(post, path = "/v2/sandboxes", tag = "sandboxes", request_body = NewSandbox, responses(
    (status = 201, description = "It is running", body = Object), (status = "default", description = "It is not", body = ErrorBody)))]
pub async fn create(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    headers: HeaderMap,
    JsonOrDefault(request): JsonOrDefault<NewSandbox>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let lifetime = api.lifetime(request.timeout, DEFAULT_LIFETIME_SECONDS)?;
    let started = Instant::now();
    let record = request.into_record(caller.id(), &headers)?;
    let sandbox = loop {
        match api.sandboxes.create(record.clone(), lifetime).await {
            Err(error) if error.is_transient() && started.elapsed() < MAX_PREPARATION_WAIT => {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            created => break created?,
        }
    };
    Ok((StatusCode::CREATED, Json(sandbox_detail(&sandbox, api.domain(), &headers))))
}

/// Resumes a sandbox if it is paused, and extends its time
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 200, description = "It was running", body = Object), (status = 201, description = "It has been resumed", body = Object),
    (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn connect(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    headers: HeaderMap,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    let granted = sandbox.record().granted.clone();
    if change.cpu_count.is_some_and(|cpus| cpus != granted.cpus)
        || change.memory_mb.is_some_and(|mib| mib != granted.memory_mib)
    {
        let message = "a sandbox keeps its CPUs and memory; create another for more";
        return Err(InvalidRequest::new("unsupported", message).into());
    }
    let lifetime = api.lifetime(change.timeout, DEFAULT_LIFETIME_SECONDS)?;
    let with_memory = change.memory.unwrap_or(true);
    let was_paused = sandbox.connect(lifetime, with_memory).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(sandbox_detail(&sandbox, api.domain(), &headers))))
}

/// Ends a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)), responses(
    (status = 204, description = "It has gone"), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn kill(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    api.sandboxes.get(&id, caller.id())?.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Sets how long a sandbox has left
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is set"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn set_timeout(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<StatusCode, ApiError> {
    let Some(seconds) = change.timeout else {
        return Err(InvalidRequest::new("missing_field", "`timeout` is missing; give it in seconds").into());
    };
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    sandbox.set_timeout(api.sandboxes.validate_timeout(seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Pauses a sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/pause", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is stored"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn pause(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<StatusCode, ApiError> {
    let with_memory = change.memory.unwrap_or(true);
    let was_running = api.sandboxes.get(&id, caller.id())?.pause(with_memory).await?;
    if !was_running {
        return Err(RuntimeError::Conflict("already_paused", "the sandbox is paused already".into()).into());
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Starts copies of a running sandbox
#[utoipa::path(post, path = "/sandboxes/{id}/fork", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 201, description = "A `sandbox` or an `error` for each", body = Vec<Object>), (status = "default", description = "There is none", body = ErrorBody)))]
pub async fn fork(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    headers: HeaderMap,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let count = check_range("count", change.count, 1..=100)?.unwrap_or(1);
    let lifetime = api.lifetime(change.timeout, DEFAULT_FORK_LIFETIME_SECONDS)?;
    let parent = api.sandboxes.get(&id, caller.id())?;
    let forks = api.sandboxes.fork(parent, count, lifetime, change.memory).await?;
    let describe = |fork: Result<Arc<LongLivedSandbox>, RuntimeError>| match fork {
        Ok(fork) => json!({"sandbox": sandbox_detail(&fork, api.domain(), &headers)}),
        Err(error) => json!({"error": ApiError::from(error).body}),
    };
    Ok((StatusCode::CREATED, Json(forks.into_iter().map(describe).collect())))
}

/// Saves a running sandbox as a template
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 201, description = "Its `snapshotID`", body = Object), (status = "default", description = "There is none", body = ErrorBody)))]
pub async fn snapshot(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    let snapshot = api.sandboxes.snapshot(sandbox, change.name, change.memory).await?;
    Ok((StatusCode::CREATED, Json(snapshot_summary(&snapshot))))
}

/// Replaces a sandbox's network rules
#[utoipa::path(put, path = "/sandboxes/{id}/network", tag = "sandboxes", params(("id" = String, Path)), request_body = Network, responses(
    (status = 204, description = "They hold from now on"), (status = "default", description = "The old ones hold", body = ErrorBody)))]
pub async fn set_network(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    JsonOrDefault(network): JsonOrDefault<Network>,
) -> Result<StatusCode, ApiError> {
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    sandbox.set_network(network.into_egress(None)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Sets how long a sandbox is kept once paused
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", tag = "sandboxes", params(("id" = String, Path)), request_body = Change, responses(
    (status = 204, description = "It is set"), (status = "default", description = "It is as it was", body = ErrorBody)))]
pub async fn set_retention(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    JsonOrDefault(change): JsonOrDefault<Change>,
) -> Result<StatusCode, ApiError> {
    api.sandboxes.get(&id, caller.id())?.set_retention(change.paused_retention_seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}
