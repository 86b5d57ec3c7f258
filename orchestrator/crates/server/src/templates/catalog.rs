//! Finding, tagging and deleting templates.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use flashpan_builder::templates::{TemplateError, TemplateName, TemplateTag};
use flashpan_types::OwnerId;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::api::{TemplatesApi, name_in_path, names_with_tags};
use super::page::PageQuery;
use crate::auth::Caller;
use crate::error::ApiError;
use crate::extract::{PathParams, QueryResult, valid_query};
use crate::sandboxes::ENVD_VERSION;

// `NewTags` is the body of the request that adds tags.
#[derive(Debug, Deserialize, ToSchema)]
pub struct NewTags {
    /// `NAME` or `NAME:TAG`
    target: String,
    tags: Vec<String>,
}

// `OldTags` is the body of the request that removes tags.
#[derive(Debug, Deserialize, ToSchema)]
pub struct OldTags {
    name: String,
    tags: Vec<String>,
}

/// Describes the finished build that a tag points to.
pub(super) fn describe_stored_build(tag: &TemplateTag) -> Value {
    json!({
        "buildID": tag.build_id, "status": "ready", "cpuCount": tag.cpus, "memoryMB": tag.memory_mib,
        "createdAt": tag.added, "updatedAt": tag.added, "finishedAt": tag.added,
    })
}

/// Describes a template with the fields of both of E2B's shapes. The first of `tags` stands for the template.
fn describe_template(tags: &[TemplateTag]) -> Value {
    let first = &tags[0];
    let times = || tags.iter().map(|tag| &tag.added);
    let builds: HashSet<_> = tags.iter().map(|tag| &tag.build_id).collect();
    let mut reply = json!({
        "templateID": first.name.to_string(), "names": [first.name.template], "aliases": [first.name.template],
        "public": !first.is_own, "isDefault": !first.is_own, "createdAt": times().min(), "updatedAt": times().max(),
        "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0, "buildCount": builds.len(),
        "buildID": first.build_id, "buildStatus": "ready", "cpuCount": first.cpus, "memoryMB": first.memory_mib,
        "diskSizeMB": 0, "envdVersion": ENVD_VERSION,
    });
    if first.name.tag.is_none() {
        reply["defaultBuild"] = describe_stored_build(first);
    }
    reply
}

fn tags_of(api: &TemplatesApi, owner: &OwnerId, id: &str) -> Result<Vec<TemplateTag>, ApiError> {
    let catalog = api.templates()?.catalog(owner);
    let name = name_in_path(id)?;
    Ok(block_in_place(|| catalog.tags(&name))?)
}

/// Lists the key's templates
#[utoipa::path(get, path = "/v2/templates", operation_id = "list_templates", tag = "templates", params(PageQuery),
    responses((status = 200, description = "In order of name", body = [Object])))]
pub async fn list(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    page: QueryResult<PageQuery>,
) -> Result<Response, ApiError> {
    let catalog = api.templates()?.catalog(caller.id());
    let page = valid_query(page)?;
    let templates = block_in_place(|| catalog.list_own())?;
    Ok(page.respond_with(templates.values().map(|tags| describe_template(tags)).collect()))
}

/// Describes a template
#[utoipa::path(get, path = "/v2/templates/{id}", operation_id = "describe_template", tag = "templates", params(("id" = String, Path)),
    responses((status = 200, description = "The template, with its default build", body = Object)))]
pub async fn describe(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(describe_template(&tags_of(&api, caller.id(), &id)?)))
}

/// Says whether a template or an image has this name
#[utoipa::path(get, path = "/templates/aliases/{name}", operation_id = "find_template", tag = "templates", params(("name" = String, Path)),
    responses((status = 200, description = "Its `templateID`", body = Object)))]
pub async fn alias(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams(name): PathParams<String>,
) -> Result<Json<Value>, ApiError> {
    let catalog = api.templates()?.catalog(caller.id());
    let name = name_in_path(&name)?;
    let found = block_in_place(|| catalog.find(&name))?;
    Ok(Json(json!({"templateID": found.name.to_string(), "public": !found.is_own})))
}

/// Deletes a snapshot, a template, or as `NAME:TAG` one tag of it
#[utoipa::path(delete, path = "/templates/{id}", operation_id = "delete_template", tag = "templates", params(("id" = String, Path)),
    responses((status = 204, description = "It is gone, and its builds are cancelled")))]
pub async fn delete(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<StatusCode, ApiError> {
    // A snapshot wins over a template of the same name, as it does when a sandbox is created.
    if api.sandboxes.delete_snapshot(&id, caller.id())? {
        return Ok(StatusCode::NO_CONTENT);
    }
    let Some(templates) = &api.templates else {
        let message = "there is no such snapshot, and this server builds no templates";
        return Err(TemplateError::NotFound(message.into()).into());
    };
    let name = name_in_path(&id)?;
    let removes_every_tag = !id.contains(':');
    block_in_place(|| templates.remove_tags(caller.id(), &name, |tag| removes_every_tag || *tag == name))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists a template's tags
#[utoipa::path(get, path = "/templates/{id}/tags", operation_id = "list_tags", tag = "templates", params(("id" = String, Path)),
    responses((status = 200, description = "Each with its `buildID`", body = [Object])))]
pub async fn tags(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams(id): PathParams<String>,
) -> Result<Json<Value>, ApiError> {
    let describe =
        |tag: &TemplateTag| json!({"tag": tag.name.tag(), "buildID": tag.build_id, "createdAt": tag.added});
    Ok(Json(tags_of(&api, caller.id(), &id)?.iter().map(describe).collect()))
}

/// Gives a build more tags
#[utoipa::path(post, path = "/templates/tags", tag = "templates", request_body = NewTags,
    responses((status = 201, description = "The tags and the `buildID`", body = Object)))]
pub async fn add_tags(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    request: Request,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let NewTags { target, tags } = api.read_json(&caller.principal, request).await?;
    let catalog = api.templates()?.catalog(caller.id());
    let target = TemplateName::parse(&target)?;
    let names = names_with_tags(&target, &tags)?;
    let build_id = block_in_place(|| catalog.add_tags(&target, &names))?;
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": build_id}))))
}

/// Removes tags from a template
#[utoipa::path(delete, path = "/templates/tags", tag = "templates", request_body = OldTags,
    responses((status = 204, description = "They are gone")))]
pub async fn remove_tags(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let OldTags { name, tags } = api.read_json(&caller.principal, request).await?;
    let templates = api.templates()?;
    let name = TemplateName::parse(&name)?;
    let names = names_with_tags(&name, &tags)?;
    block_in_place(|| templates.remove_tags(caller.id(), &name, |tag| names.contains(tag)))?;
    Ok(StatusCode::NO_CONTENT)
}
