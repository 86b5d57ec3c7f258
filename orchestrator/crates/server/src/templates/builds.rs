//! Opening a build, giving it its steps, and following it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use flashpan_builder::templates::{
    BuildStatus, RequestedPlan, TemplateBuild, TemplateError, TemplateName, TemplateResources, TemplateTag,
    timestamp,
};
use flashpan_types::policy::{DEFAULT_MEMORY_MIB, null_as_default};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use utoipa::{IntoParams, ToSchema};

use super::api::{TemplatesApi, name_in_path, names_with_tags};
use super::catalog::describe_stored_build;
use super::page::PageQuery;
use crate::auth::Caller;
use crate::error::ApiError;
use crate::extract::{PathParams, QueryResult, valid_query};

const MAX_LOG_ENTRIES: usize = 100;

// `NewTemplate` is the body of the request that opens a build.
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

/// A `LogQuery` says which part of a build's log is wanted.
#[derive(Debug, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// How many entries of the log to skip
    logs_offset: Option<usize>,
    /// At most 100
    limit: Option<usize>,
}

/// A `BuildFilter` says which builds to list.
#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct BuildFilter {
    /// Joined by commas
    statuses: Option<String>,
    /// Joined by commas
    tags: Option<String>,
}

/// `NotYetShared` marks a request whose key has a template that only this node of the cluster has.
///
/// No build is reported as ready then, since other nodes would still run the old template, and it could be lost.
#[derive(Debug, Clone, Copy)]
pub struct NotYetShared;

/// Opens a build of a template
#[utoipa::path(post, path = "/v3/templates", operation_id = "open_build", tag = "templates", request_body = NewTemplate,
    responses((status = 202, description = "Its `templateID` and `buildID`", body = Object)))]
pub async fn open(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    request: Request,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let NewTemplate { name, alias, mut tags, cpu_count, memory_mb } =
        api.read_json(&caller.principal, request).await?;
    let templates = api.templates()?;
    let name_text = name.or(alias).unwrap_or_default();
    let name = TemplateName::parse(&name_text)?;
    if name_text.contains(':') || tags.is_empty() {
        tags.insert(0, name.tag().into());
    }
    let names = names_with_tags(&name, &tags)?;
    let resources = TemplateResources { cpus: cpu_count, memory_mib: memory_mb };
    let build = block_in_place(|| templates.open_build(&caller.principal, names, resources))?;
    let reply = json!({
        "templateID": template_id(&build), "buildID": build.id, "public": false, "names": [name.template],
        "aliases": [name.template], "tags": build.names.iter().map(TemplateName::tag).collect::<Vec<_>>(),
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// Returns a name that will lead to this build, and prefers one without a tag.
fn template_id(build: &TemplateBuild) -> String {
    build.names.iter().find(|name| name.tag.is_none()).unwrap_or(&build.names[0]).to_string()
}

/// Gives a build its steps, and starts it
#[utoipa::path(post, path = "/v2/templates/{id}/builds/{build}", operation_id = "start_build", tag = "templates", request_body = RequestedPlan,
    params(("id" = String, Path), ("build" = String, Path)), responses((status = 202, description = "It is queued")))]
pub async fn start(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams((id, build_id)): PathParams<(String, String)>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let plan = api.read_json(&caller.principal, request).await?;
    let templates = api.templates()?;
    let build = templates.find_build(caller.id(), &name_in_path(&id)?, &build_id)?;
    templates.start_build(build, plan)?;
    Ok(StatusCode::ACCEPTED)
}

/// Returns a build's status and a part of its log
#[utoipa::path(get, path = "/templates/{id}/builds/{build}/status", operation_id = "build_status", tag = "templates",
    params(("id" = String, Path), ("build" = String, Path), LogQuery),
    responses((status = 200, description = "`status`, `logEntries`, and after a failure `reason`", body = Object)))]
pub async fn status(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams((id, build_id)): PathParams<(String, String)>,
    not_yet_shared: Option<Extension<NotYetShared>>,
    query: QueryResult<LogQuery>,
) -> Result<Json<Value>, ApiError> {
    let LogQuery { logs_offset, limit } = valid_query(query)?;
    let build = api.templates()?.find_build(caller.id(), &name_in_path(&id)?, &build_id)?;
    let state = build.state();
    let limit = limit.unwrap_or(MAX_LOG_ENTRIES).min(MAX_LOG_ENTRIES);
    let entries: Vec<_> = state.log.entries.iter().skip(logs_offset.unwrap_or(0)).take(limit).collect();
    let logs: Vec<_> =
        entries.iter().map(|entry| format!("[{}] {}", entry.timestamp, entry.message)).collect();
    let status = match state.status {
        BuildStatus::Ready if not_yet_shared.is_some() => BuildStatus::Building,
        status => status,
    };
    let mut reply = json!({
        "templateID": template_id(&build), "buildID": build.id, "status": status, "logs": logs,
        "logEntries": entries,
    });
    if let Some(reason) = &state.reason {
        reply["reason"] = json!(reason);
    }
    Ok(Json(reply))
}

/// Lists a template's recent builds, and those that have a tag
#[utoipa::path(get, path = "/templates/{id}/builds", operation_id = "list_builds", tag = "templates", params(("id" = String, Path), BuildFilter, PageQuery),
    responses((status = 200, description = "The newest first", body = [Object])))]
pub async fn list(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
    filter: QueryResult<BuildFilter>,
    page: QueryResult<PageQuery>,
) -> Result<Response, ApiError> {
    let templates = api.templates()?;
    let name = name_in_path(&id)?;
    let filter = valid_query(filter)?;
    let recent = templates.list_builds(caller.id(), &name);
    let tags = match block_in_place(|| templates.catalog(caller.id()).tags(&name)) {
        Err(TemplateError::NotFound(_)) if !recent.is_empty() => Vec::new(),
        tags => tags?,
    };
    let mut builds: Vec<_> = recent.iter().map(|build| describe_recent_build(build)).collect();
    merge_stored_builds(&mut builds, &tags);
    builds.retain(|build| filter.matches(build));
    Ok(valid_query(page)?.respond_with(builds))
}

/// Adds the builds that only the store remembers, and gives every stored build its tags and its size.
fn merge_stored_builds(builds: &mut Vec<Value>, tags: &[TemplateTag]) {
    for tagged in tags {
        let index =
            builds.iter().position(|build| build["buildID"] == tagged.build_id).unwrap_or(builds.len());
        if index == builds.len() {
            builds.push(describe_stored_build(tagged));
        }
        let build = &mut builds[index];
        let same_build = tags.iter().filter(|other| other.build_id == tagged.build_id);
        build["tags"] = same_build.map(|other| other.name.tag()).collect();
        build["cpuCount"] = json!(tagged.cpus);
        build["memoryMB"] = json!(tagged.memory_mib);
    }
}

impl BuildFilter {
    fn matches(&self, build: &Value) -> bool {
        let has_any = |wanted: &Option<String>, values: &[Value]| {
            wanted.as_ref().is_none_or(|wanted| wanted.split(',').any(|word| values.contains(&json!(word))))
        };
        has_any(&self.statuses, std::slice::from_ref(&build["status"]))
            && has_any(&self.tags, build["tags"].as_array().map_or(&[], Vec::as_slice))
    }
}

fn describe_recent_build(build: &TemplateBuild) -> Value {
    let state = build.state();
    // Once a build is ready, the store says which tags it has.
    let tags: Vec<_> =
        build.names.iter().filter(|_| state.status != BuildStatus::Ready).map(TemplateName::tag).collect();
    let mut described = json!({
        "buildID": build.id, "status": state.status, "tags": tags, "createdAt": timestamp(build.created),
        "updatedAt": timestamp(state.finished.unwrap_or(build.created)),
        "cpuCount": build.resources.cpus.unwrap_or(1), "memoryMB": build.resources.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB),
    });
    if let Some(finished) = state.finished {
        described["finishedAt"] = json!(timestamp(finished));
    }
    described
}
