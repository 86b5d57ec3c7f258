//! The routes that describe sandboxes and snapshots, and change nothing.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use flashpan_runtime::long_lived::{self, UsageSample};
use flashpan_types::policy::{InvalidRequest, check_range};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use utoipa::IntoParams;

use super::api::SandboxesApi;
use super::response::{cpu_count, rfc3339, sandbox_detail, sandbox_summary, snapshot_summary};
use crate::auth::Caller;
use crate::body;
use crate::error::{ApiError, ErrorBody};
use crate::extract::{PathParams, QueryResult};
use crate::headers::NEXT_TOKEN;

/// A page has at most this many items, and by default exactly as many.
pub const MAX_PAGE: usize = 100;

/// `SandboxQuery` is the query of every route here. Each route reads the fields that concern it.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(default, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct SandboxQuery {
    /// `key=value&key=value`, percent-encoded
    metadata: Option<String>,
    /// `running`, `paused`, or both with a comma
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    /// `asc`, or `desc` by default
    order: Option<String>,
    /// At most 100
    limit: Option<usize>,
    /// The last page's `X-Next-Token`
    next_token: Option<String>,
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    /// Seconds from the epoch
    start: Option<u64>,
    end: Option<u64>,
}

/// Lists this key's sandboxes
#[utoipa::path(get, path = "/v2/sandboxes", tag = "sandboxes", operation_id = "list_sandboxes", params(SandboxQuery), responses(
    (status = 200, description = "One page", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn list(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    query: QueryResult<SandboxQuery>,
) -> Result<Response, ApiError> {
    let query = SandboxQuery::validate(query)?;
    let metadata = parse_metadata(query.metadata.as_deref().unwrap_or_default())
        .ok_or_else(|| invalid("`metadata` must be key=value&key=value"))?;
    let started_after = match &query.started_after {
        Some(time) => parse_time(time).ok_or_else(|| invalid("`startedAfter` must be an RFC 3339 time"))?,
        None => 0,
    };
    let states = query.states()?;
    let mut sandboxes = block_in_place(|| api.sandboxes.all());
    sandboxes.retain(|sandbox| {
        let state = sandbox.state();
        let record = sandbox.record();
        record.owner == *caller.id()
            && record.started_at >= started_after
            && states.contains(&state)
            && query.template.as_ref().is_none_or(|template| *template == record.template)
            && metadata.iter().all(|(name, value)| record.metadata.get(name) == Some(value))
    });
    query.respond_with_page(sandboxes, |sandbox| &sandbox.id, |sandbox| sandbox_summary(sandbox))
}

/// Describes a sandbox, with its tokens and what its network rules have denied
#[utoipa::path(get, path = "/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox", body = Object), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn detail(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    let denials = sandbox.denials(None).await;
    let mut detail = sandbox_detail(&sandbox, api.domain(), &headers);
    detail["denials"] = json!(denials);
    Ok(Json(detail))
}

/// Returns what a sandbox has used in the last hour
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", tag = "sandboxes", params(("id" = String, Path), SandboxQuery), responses(
    (status = 200, description = "A sample every five seconds", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn metrics(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    query: QueryResult<SandboxQuery>,
) -> Result<Json<Value>, ApiError> {
    let sandbox = api.sandboxes.get(&id, caller.id())?;
    let query = SandboxQuery::validate(query)?;
    let samples = sandbox.usage_samples().await;
    let granted = sandbox.record().granted.clone();
    let describe = |UsageSample { at, usage, busy_cpus }: UsageSample| {
        json!({
            "timestamp": rfc3339(at), "timestampUnix": at / 1000, "cpuCount": cpu_count(granted.cpus),
            "cpuUsedPct": (100.0 * busy_cpus / granted.cpus).min(100.0), "memUsed": usage.memory_bytes,
            "memCache": usage.cache_bytes, "memTotal": u64::from(granted.memory_mib) << 20,
            "diskUsed": usage.disk_bytes, "diskTotal": u64::from(granted.disk_mib) << 20,
        })
    };
    let range = query.start.unwrap_or(0)..=query.end.unwrap_or(u64::MAX);
    Ok(Json(samples.into_iter().filter(|sample| range.contains(&(sample.at / 1000))).map(describe).collect()))
}

/// Lists this key's snapshots
#[utoipa::path(get, path = "/snapshots", tag = "sandboxes", params(SandboxQuery), responses(
    (status = 200, description = "One page", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn snapshots(
    State(api): State<Arc<SandboxesApi>>,
    caller: Caller,
    query: QueryResult<SandboxQuery>,
) -> Result<Response, ApiError> {
    let query = SandboxQuery::validate(query)?;
    let mut snapshots = api.sandboxes.snapshots(caller.id());
    snapshots.retain(|snapshot| {
        query.sandbox_id.as_ref().is_none_or(|id| *id == snapshot.sandbox)
            && (query.name.is_none() || query.name == snapshot.name)
    });
    snapshots.reverse();
    query.respond_with_page(snapshots, |snapshot| &snapshot.id, snapshot_summary)
}

impl SandboxQuery {
    fn validate(query: QueryResult<SandboxQuery>) -> Result<SandboxQuery, InvalidRequest> {
        query.map(|Query(query)| query).map_err(|error| invalid(&error.body_text()))
    }

    fn states(&self) -> Result<Vec<long_lived::ReportedState>, InvalidRequest> {
        let parse = |name| match name {
            "running" => Ok(long_lived::ReportedState::Running),
            "paused" => Ok(long_lived::ReportedState::Paused),
            _ => Err(invalid("`state` must be running, paused, or both with a comma")),
        };
        let names = self.state.as_deref().filter(|names| !names.is_empty()).unwrap_or("running,paused");
        names.split(',').map(parse).collect()
    }

    /// Returns the requested page of `items`, which are given oldest first. A page's token is its last item's id.
    fn respond_with_page<T>(
        &self,
        mut items: Vec<T>,
        id_of: fn(&T) -> &String,
        describe: fn(&T) -> Value,
    ) -> Result<Response, ApiError> {
        let limit = check_range("limit", self.limit, 1..=MAX_PAGE)?.unwrap_or(MAX_PAGE);
        let is_ascending = match self.order.as_deref() {
            Some("asc") => true,
            Some("desc") | None => false,
            Some(_) => return Err(invalid("`order` must be asc or desc").into()),
        };
        if !is_ascending {
            items.reverse();
        }
        if let Some(last_id) = self.next_token.as_ref().filter(|token| !token.is_empty()) {
            items.retain(|item| if is_ascending { id_of(item) > last_id } else { id_of(item) < last_id });
        }
        let next_token = (items.len() > limit).then(|| [(NEXT_TOKEN, id_of(&items[limit - 1]).clone())]);
        let page: Value = items.iter().take(limit).map(describe).collect();
        Ok((next_token, Json(page)).into_response())
    }
}

fn invalid(message: &str) -> InvalidRequest {
    InvalidRequest::new("invalid_field", body::shorten(message))
}

/// Returns the milliseconds from the epoch to an RFC 3339 time with any offset.
fn parse_time(text: &str) -> Option<u64> {
    const DATE_AND_TIME_LENGTH: usize = "1970-01-01T00:00:00".len();
    // A `+` that was not percent-encoded arrives as a space.
    let (local, offset) = match text.get(DATE_AND_TIME_LENGTH..)?.find(['+', '-', ' ']) {
        Some(index) => text.split_at(DATE_AND_TIME_LENGTH + index),
        None => (text, "+00:00"),
    };
    let (hours, minutes) = offset[1..].split_once(':')?;
    let offset_minutes = 60 * u64::from(hours.parse::<u8>().ok()?) + u64::from(minutes.parse::<u8>().ok()?);
    let shift = Duration::from_secs(60 * offset_minutes);
    let local = humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?;
    let utc = if offset.starts_with('-') { local + shift } else { local.saturating_sub(shift) };
    utc.as_millis().try_into().ok()
}

/// Returns the names and values to match. Clients encode each, and then the whole list, before the query's own encoding.
fn parse_metadata(text: &str) -> Option<Vec<(String, String)>> {
    let decode =
        |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from);
    let pair = |pair: &str| pair.split_once('=').and_then(|(name, value)| decode(name).zip(decode(value)));
    decode(text)?.split('&').filter(|pair| !pair.is_empty()).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_with_its_offset() {
        for text in ["1970-01-01T03:00:00.5Z", "1970-01-01T05:30:00.500+02:30", "1970-01-01T02:00:00.5-01:00"]
        {
            assert_eq!(parse_time(text), Some(3 * 3_600_000 + 500), "{text}");
        }
        assert_eq!(parse_time("yesterday"), None);
    }

    #[test]
    fn metadata_is_decoded_twice_more() {
        assert_eq!(
            parse_metadata("a%2520b=c%2526d&e=f"),
            Some(vec![("a b".into(), "c&d".into()), ("e".into(), "f".into())])
        );
    }
}
