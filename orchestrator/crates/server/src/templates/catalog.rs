//! Finding, tagging and deleting templates.

use std::collections::HashSet;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use flashpan_builder::templates::{Error, Name, Tagged};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::page::Page;
use super::{ApiError, Asked, Caller, Parts, named, parts, query, tagged, templates};
use crate::e2b::ENVD_VERSION;

#[derive(Debug, Deserialize, ToSchema)]
pub struct NewTags {
    /// `NAME` or `NAME:TAG`
    target: String,
    tags: Vec<String>,
}

#[derive(Debug, Deserialize, ToSchema)]
pub struct OldTags {
    name: String,
    tags: Vec<String>,
}

pub(super) fn finished_build(tagged: &Tagged) -> Value {
    json!({
        "buildID": tagged.build_id, "status": "ready", "cpuCount": tagged.cpus, "memoryMB": tagged.memory_mib,
        "createdAt": tagged.added, "updatedAt": tagged.added, "finishedAt": tagged.added,
    })
}

/// It has the fields of both of E2B's shapes. The first of the `tags` stands for the template.
fn template(tags: &[Tagged]) -> Value {
    let (first, times) = (&tags[0], || tags.iter().map(|tagged| &tagged.added));
    let builds: HashSet<_> = tags.iter().map(|tagged| &tagged.build_id).collect();
    let mut reply = json!({
        "templateID": first.name.to_string(), "names": [first.name.template], "aliases": [first.name.template],
        "public": !first.is_own, "isDefault": !first.is_own, "createdAt": times().min(), "updatedAt": times().max(),
        "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0, "buildCount": builds.len(),
        "buildID": first.build_id, "buildStatus": "ready", "cpuCount": first.cpus, "memoryMB": first.memory_mib,
        "diskSizeMB": 0, "envdVersion": ENVD_VERSION,
    });
    if first.name.tag.is_none() {
        reply["defaultBuild"] = finished_build(first);
    }
    reply
}

fn tags_of(caller: &Caller, id: Parts<String>) -> Result<Vec<Tagged>, ApiError> {
    let (shelf, name) = (templates(caller)?.shelf(caller.key.id()), named(&parts(id))?);
    Ok(block_in_place(|| shelf.tags(&name))?)
}

/// Lists the key's templates
#[utoipa::path(get, path = "/v2/templates", operation_id = "list_templates", tag = "templates", params(Page),
    responses((status = 200, description = "In order of name", body = [Object])))]
pub(super) async fn list(caller: Caller, page: Asked<Page>) -> Result<Response, ApiError> {
    let shelf = templates(&caller)?.shelf(caller.key.id());
    Ok(query(page)?.of(block_in_place(|| shelf.all())?.values().map(|tags| template(tags)).collect()))
}

/// Describes a template
#[utoipa::path(get, path = "/v2/templates/{id}", operation_id = "describe_template", tag = "templates", params(("id" = String, Path)),
    responses((status = 200, description = "The template, with its default build", body = Object)))]
pub(super) async fn describe(caller: Caller, id: Parts<String>) -> Result<Json<Value>, ApiError> {
    Ok(Json(template(&tags_of(&caller, id)?)))
}

/// Says whether a template or an image has this name
#[utoipa::path(get, path = "/templates/aliases/{name}", operation_id = "find_template", tag = "templates", params(("name" = String, Path)),
    responses((status = 200, description = "Its `templateID`", body = Object)))]
pub(super) async fn alias(caller: Caller, name: Parts<String>) -> Result<Json<Value>, ApiError> {
    let (shelf, name) = (templates(&caller)?.shelf(caller.key.id()), named(&parts(name))?);
    let found = block_in_place(|| shelf.find(&name))?;
    Ok(Json(json!({"templateID": found.name.to_string(), "public": !found.is_own})))
}

/// Deletes a snapshot, a template, or as `NAME:TAG` one tag of it
#[utoipa::path(delete, path = "/templates/{id}", operation_id = "delete_template", tag = "templates", params(("id" = String, Path)),
    responses((status = 204, description = "It is gone, and its builds are cancelled")))]
pub(super) async fn delete(caller: Caller, id: Parts<String>) -> Result<StatusCode, ApiError> {
    let id = parts(id);
    // A snapshot comes first here, as it does when a sandbox is created.
    if caller.residents.delete_snapshot(&id, caller.key.id())? {
        return Ok(StatusCode::NO_CONTENT);
    } else if caller.templates.is_none() {
        return Err(
            Error::NotFound("there is no such snapshot, and this server builds no templates".into()).into()
        );
    }
    let (templates, name) = (templates(&caller)?, named(&id)?);
    block_in_place(|| templates.remove(caller.key.id(), &name, |tag| !id.contains(':') || *tag == name))?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists a template's tags
#[utoipa::path(get, path = "/templates/{id}/tags", operation_id = "list_tags", tag = "templates", params(("id" = String, Path)),
    responses((status = 200, description = "Each with its `buildID`", body = [Object])))]
pub(super) async fn tags(caller: Caller, id: Parts<String>) -> Result<Json<Value>, ApiError> {
    let describe = |tagged: &Tagged| json!({"tag": tagged.name.tag(), "buildID": tagged.build_id, "createdAt": tagged.added});
    Ok(Json(tags_of(&caller, id)?.iter().map(describe).collect()))
}

/// Gives a build more tags
#[utoipa::path(post, path = "/templates/tags", tag = "templates", request_body = NewTags,
    responses((status = 201, description = "The tags and the `buildID`", body = Object)))]
pub(super) async fn add_tags(
    caller: Caller,
    request: Request,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let NewTags { target, tags } = super::json(&caller, request).await?;
    let (shelf, target) = (templates(&caller)?.shelf(caller.key.id()), Name::parse(&target)?);
    let names = tagged(&target, &tags)?;
    let build_id = block_in_place(|| shelf.tag(&target, &names))?;
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": build_id}))))
}

/// Removes tags from a template
#[utoipa::path(delete, path = "/templates/tags", tag = "templates", request_body = OldTags,
    responses((status = 204, description = "They are gone")))]
pub(super) async fn remove_tags(caller: Caller, request: Request) -> Result<StatusCode, ApiError> {
    let OldTags { name, tags } = super::json(&caller, request).await?;
    let (templates, name) = (templates(&caller)?, Name::parse(&name)?);
    let names = tagged(&name, &tags)?;
    block_in_place(|| templates.remove(caller.key.id(), &name, |tag| names.contains(tag)))?;
    Ok(StatusCode::NO_CONTENT)
}
