//! The routes that only tell of sandboxes and snapshots.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use flashpan_runtime::long_lived::{self, LongLivedSandbox, Sample};
use flashpan_types::policy::{InvalidRequest, within};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi};

use super::control::{self, find};
use super::wire;
use crate::error::ApiError;
use crate::receipts::Id;
use crate::{Caller, ErrorBody, body};

pub const PAGE: usize = 100;

#[derive(Debug, OpenApi)]
#[openapi(paths(
    control::create,
    control::connect,
    control::kill,
    control::set_timeout,
    control::pause,
    control::fork,
    control::snapshot,
    control::set_network,
    control::set_retention,
    list,
    detail,
    metrics,
    snapshots
))]
pub struct Documented;

/// Each route reads those that concern it.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(default, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Filter {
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

type Asked = Result<Query<Filter>, QueryRejection>;

fn invalid(message: &str) -> InvalidRequest {
    InvalidRequest::new("invalid_field", body::shorten(message))
}

fn read(asked: Asked) -> Result<Filter, InvalidRequest> {
    asked.map(|Query(filter)| filter).map_err(|error| invalid(&error.body_text()))
}

/// Milliseconds from the epoch, of an RFC 3339 time with any offset.
fn moment(text: &str) -> Option<u64> {
    let (local, offset) =
        text.get(19..)?.find(['+', '-', ' ']).map_or((text, "+00:00"), |at| text.split_at(19 + at));
    let (hours, minutes) = offset[1..].split_once(':')?;
    let shift = Duration::from_secs(
        60 * (60 * u64::from(hours.parse::<u8>().ok()?) + u64::from(minutes.parse::<u8>().ok()?)),
    );
    let local = humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?;
    (if offset.starts_with('-') { local + shift } else { local.saturating_sub(shift) })
        .as_millis()
        .try_into()
        .ok()
}

/// Clients encode the pairs, and then the whole, before the query's own encoding.
fn pairs(text: &str) -> Option<Vec<(String, String)>> {
    let decode =
        |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8().ok().map(String::from);
    let pair = |pair: &str| pair.split_once('=').and_then(|(name, value)| decode(name).zip(decode(value)));
    decode(text)?.split('&').filter(|pair| !pair.is_empty()).map(pair).collect()
}

impl Filter {
    /// `items` are oldest first, each with its id.
    fn page<T>(
        &self,
        mut items: Vec<(String, T)>,
        describe: impl Fn(&T) -> Value,
    ) -> Result<Response, ApiError> {
        let (limit, is_ascending) =
            (within("limit", self.limit, 1..=PAGE)?.unwrap_or(PAGE), self.order.as_deref() == Some("asc"));
        if !is_ascending {
            self.order
                .as_ref()
                .is_none_or(|order| order == "desc")
                .then_some(())
                .ok_or_else(|| invalid("`order` must be asc or desc"))?;
            items.reverse();
        }
        let last = self.next_token.as_ref().filter(|token| !token.is_empty());
        items.retain(|(id, _)| last.is_none_or(|last| if is_ascending { id > last } else { id < last }));
        let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
        Ok((next, Json(items.iter().take(limit).map(|(_, item)| describe(item)).collect::<Value>()))
            .into_response())
    }
}

/// Lists this key's sandboxes
#[utoipa::path(get, path = "/v2/sandboxes", tag = "sandboxes", operation_id = "list_sandboxes", params(Filter), responses(
    (status = 200, description = "One page", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn list(caller: Caller, asked: Asked) -> Result<Response, ApiError> {
    let filter = read(asked)?;
    let wanted = pairs(filter.metadata.as_deref().unwrap_or_default())
        .ok_or_else(|| invalid("`metadata` must be key=value&key=value"))?;
    let after = filter
        .started_after
        .as_deref()
        .map_or(Some(0), moment)
        .ok_or_else(|| invalid("`startedAfter` must be an RFC 3339 time"))?;
    let state = |name| match name {
        "running" => Ok(long_lived::State::Running),
        "paused" => Ok(long_lived::State::Paused),
        _ => Err(invalid("`state` must be running, paused, or both with a comma")),
    };
    let states = filter.state.as_deref().filter(|names| !names.is_empty()).unwrap_or("running,paused");
    let states = states.split(',').map(state).collect::<Result<Vec<_>, _>>()?;
    let matches = |resident: &Arc<LongLivedSandbox>| {
        let (state, record) = (resident.state(), resident.record());
        (record.owner == *caller.key.id() && record.started_at >= after && states.contains(&state))
            && filter.template.as_ref().is_none_or(|template| *template == record.template)
            && wanted.iter().all(|(name, value)| record.metadata.get(name) == Some(value))
    };
    let found = tokio::task::block_in_place(|| caller.residents.all()).into_iter().filter(matches);
    filter.page(found.map(|resident| (resident.id.clone(), resident)).collect(), |resident| {
        wire::listed(resident)
    })
}

/// Describes a sandbox, with its tokens and what its network rules have denied
#[utoipa::path(get, path = "/sandboxes/{id}", tag = "sandboxes", params(("id" = String, Path)), responses(
    (status = 200, description = "The sandbox", body = Object), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn detail(caller: Caller, id: Id, headers: HeaderMap) -> Result<Json<Value>, ApiError> {
    let resident = find(&caller, id)?;
    let (denials, mut detail) = (resident.denials(None).await, wire::whole(&caller, &resident, &headers));
    detail["denials"] = json!(denials);
    Ok(Json(detail))
}

/// Returns what a sandbox has used in the last hour
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", tag = "sandboxes", params(("id" = String, Path), Filter), responses(
    (status = 200, description = "A sample every five seconds", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn metrics(caller: Caller, id: Id, asked: Asked) -> Result<Json<Value>, ApiError> {
    let (resident, filter) = (find(&caller, id)?, read(asked)?);
    let (samples, facts) = (resident.samples().await, resident.record().facts.clone());
    let describe = |Sample { at, usage, busy_cpus }: Sample| {
        json!({
            "timestamp": wire::date(at), "timestampUnix": at / 1000, "cpuCount": wire::cpu_count(facts.cpus),
            "cpuUsedPct": (100.0 * busy_cpus / facts.cpus).min(100.0), "memUsed": usage.memory_bytes,
            "memCache": usage.cache_bytes, "memTotal": u64::from(facts.memory_mib) << 20, "diskUsed": usage.disk_bytes,
            "diskTotal": u64::from(facts.disk_mib) << 20,
        })
    };
    let range = filter.start.unwrap_or(0)..=filter.end.unwrap_or(u64::MAX);
    Ok(Json(samples.into_iter().filter(|sample| range.contains(&(sample.at / 1000))).map(describe).collect()))
}

/// Lists this key's snapshots
#[utoipa::path(get, path = "/snapshots", tag = "sandboxes", params(Filter), responses(
    (status = 200, description = "One page", body = Vec<Object>), (status = "default", description = "A refusal", body = ErrorBody)))]
pub async fn snapshots(caller: Caller, asked: Asked) -> Result<Response, ApiError> {
    let (filter, mut all) = (read(asked)?, caller.residents.snapshots(caller.key.id()));
    all.retain(|snapshot| {
        filter.sandbox_id.as_ref().is_none_or(|id| *id == snapshot.sandbox)
            && (filter.name.is_none() || filter.name == snapshot.name)
    });
    filter
        .page(all.into_iter().rev().map(|snapshot| (snapshot.id.clone(), snapshot)).collect(), wire::snapshot)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_with_its_offset() {
        for text in ["1970-01-01T03:00:00.5Z", "1970-01-01T05:30:00.500+02:30", "1970-01-01T02:00:00.5-01:00"]
        {
            assert_eq!(moment(text), Some(3 * 3_600_000 + 500), "{text}");
        }
        assert_eq!(moment("yesterday"), None);
    }

    #[test]
    fn metadata_is_decoded_twice_more() {
        assert_eq!(
            pairs("a%2520b=c%2526d&e=f"),
            Some(vec![("a b".into(), "c&d".into()), ("e".into(), "f".into())])
        );
    }
}
