//! Opening a build, giving it its steps, and following it.

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use flashpan_builder::templates::{Error, Job, Name, RequestedPlan, Size, Status, timestamp};
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, null_as_default};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use utoipa::{IntoParams, ToSchema};

use super::catalog::finished_build;
use super::page::Page;
use super::{ApiError, Asked, Caller, Parts, named, parts, query, tagged, templates};

const MAX_ENTRIES: usize = 100;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NewTemplate {
    /// `NAME` or `NAME:TAG`
    name: Option<String>,
    /// What older clients call the name
    alias: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    tags: Vec<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct Following {
    /// How many entries of the log to skip
    logs_offset: Option<usize>,
    /// At most 100
    limit: Option<usize>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Joined by commas
    statuses: Option<String>,
    /// Joined by commas
    tags: Option<String>,
}

/// Opens a build of a template
#[utoipa::path(post, path = "/v3/templates", operation_id = "open_build", tag = "templates", request_body = NewTemplate,
    responses((status = 202, description = "Its `templateID` and `buildID`", body = Object)))]
pub(super) async fn open(caller: Caller, request: Request) -> Result<(StatusCode, Json<Value>), ApiError> {
    let NewTemplate { name, alias, mut tags, cpu_count, memory_mb } = super::json(&caller, request).await?;
    let (templates, text) = (templates(&caller)?, name.or(alias).unwrap_or_default());
    let name = Name::parse(&text)?;
    if text.contains(':') || tags.is_empty() {
        tags.insert(0, name.tag().into());
    }
    let (names, size) = (tagged(&name, &tags)?, Size { cpus: cpu_count, memory_mib: memory_mb });
    let job = block_in_place(|| templates.open(&caller.key, names, size))?;
    let reply = json!({
        "templateID": id_of(&job), "buildID": job.id, "public": false, "names": [name.template],
        "aliases": [name.template], "tags": job.names.iter().map(Name::tag).collect::<Vec<_>>(),
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// A name that will lead to this build, without a tag if that does.
fn id_of(job: &Job) -> String {
    job.names.iter().find(|name| name.tag.is_none()).unwrap_or(&job.names[0]).to_string()
}

/// Gives a build its steps, and starts it
#[utoipa::path(post, path = "/v2/templates/{id}/builds/{build}", operation_id = "start_build", tag = "templates", request_body = RequestedPlan,
    params(("id" = String, Path), ("build" = String, Path)), responses((status = 202, description = "It is queued")))]
pub(super) async fn launch(
    caller: Caller,
    path: Parts<(String, String)>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let (plan, templates, (id, build)) =
        (super::json(&caller, request).await?, templates(&caller)?, parts(path));
    templates.launch(templates.build(caller.key.id(), &named(&id)?, &build)?, plan)?;
    Ok(StatusCode::ACCEPTED)
}

/// Returns a build's status and a part of its log
#[utoipa::path(get, path = "/templates/{id}/builds/{build}/status", operation_id = "build_status", tag = "templates",
    params(("id" = String, Path), ("build" = String, Path), Following),
    responses((status = 200, description = "`status`, `logEntries`, and after a failure `reason`", body = Object)))]
pub(super) async fn status(
    caller: Caller,
    path: Parts<(String, String)>,
    asked: Asked<Following>,
) -> Result<Json<Value>, ApiError> {
    let ((id, build), Following { logs_offset, limit }) = (parts(path), query(asked)?);
    let job = templates(&caller)?.build(caller.key.id(), &named(&id)?, &build)?;
    let (state, limit) = (job.state(), limit.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES));
    let entries: Vec<_> = state.journal.entries.iter().skip(logs_offset.unwrap_or(0)).take(limit).collect();
    let logs: Vec<_> =
        entries.iter().map(|entry| format!("[{}] {}", entry.timestamp, entry.message)).collect();
    let mut reply = json!({"templateID": id_of(&job), "buildID": job.id, "status": state.status, "logs": logs, "logEntries": entries});
    if let Some(reason) = &state.reason {
        reply["reason"] = json!(reason);
    }
    Ok(Json(reply))
}

/// Lists a template's recent builds, and those that have a tag
#[utoipa::path(get, path = "/templates/{id}/builds", operation_id = "list_builds", tag = "templates", params(("id" = String, Path), Filter, Page),
    responses((status = 200, description = "The newest first", body = [Object])))]
pub(super) async fn list(
    caller: Caller,
    id: Parts<String>,
    filter: Asked<Filter>,
    page: Asked<Page>,
) -> Result<Response, ApiError> {
    let (templates, name, filter) = (templates(&caller)?, named(&parts(id))?, query(filter)?);
    let jobs = templates.builds(caller.key.id(), &name);
    let tags = match block_in_place(|| templates.shelf(caller.key.id()).tags(&name)) {
        Err(Error::NotFound(_)) if !jobs.is_empty() => Vec::new(),
        tags => tags?,
    };
    let mut builds: Vec<_> = jobs.iter().map(|job| describe(job)).collect();
    for tagged in &tags {
        let known =
            builds.iter().position(|build| build["buildID"] == tagged.build_id).unwrap_or(builds.len());
        builds.extend((known == builds.len()).then(|| finished_build(tagged)));
        let held = tags.iter().filter(|other| other.build_id == tagged.build_id);
        builds[known]["tags"] = held.map(|tagged| tagged.name.tag()).collect();
        (builds[known]["cpuCount"], builds[known]["memoryMB"]) =
            (json!(tagged.cpus), json!(tagged.memory_mib));
    }
    let admits = |list: &Option<String>, values: &[Value]| {
        list.as_ref().is_none_or(|list| list.split(',').any(|word| values.contains(&json!(word))))
    };
    builds.retain(|build| {
        admits(&filter.statuses, std::slice::from_ref(&build["status"]))
            && admits(&filter.tags, build["tags"].as_array().map_or(&[], Vec::as_slice))
    });
    Ok(query(page)?.of(builds))
}

fn describe(job: &Job) -> Value {
    let state = job.state();
    // A build that is ready has the tags that the store says it has.
    let tags: Vec<_> = job.names.iter().filter(|_| state.status != Status::Ready).map(Name::tag).collect();
    let mut build = json!({
        "buildID": job.id, "status": state.status, "tags": tags, "createdAt": timestamp(job.created),
        "updatedAt": timestamp(state.finished.unwrap_or(job.created)),
        "cpuCount": job.size.cpus.unwrap_or(1), "memoryMB": job.size.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB),
    });
    if let Some(finished) = state.finished {
        build["finishedAt"] = json!(timestamp(finished));
    }
    build
}
