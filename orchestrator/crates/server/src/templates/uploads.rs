//! Uploading the files of `COPY` steps. A client sends them without its key, so their URL is signed.

use std::sync::{Arc, LazyLock};

use aws_lc_rs::hmac;
use axum::Json;
use axum::body::HttpBody;
use axum::extract::{Query, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use flashpan_builder::templates::{MAX_UPLOAD_BYTES, TemplateError};
use flashpan_host::{random, since_epoch};
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::TemplatesApi;
use crate::auth::Caller;
use crate::body::{self, BodyReader};
use crate::error::ApiError;
use crate::extract::{PathParams, QueryResult};
use crate::headers::FORWARDED_PROTO;

/// An upload's path is this, followed by the archive's hash.
pub const UPLOAD_PATH_PREFIX: &str = "/template-files/";
const URL_LIFETIME_SECONDS: u64 = 3600;

/// Uploads do not outlive the process, so their URLs need not either.
static SIGNING_KEY: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));

/// An `UploadGrant` is the query of a signed URL. It lets anyone upload one archive for its owner.
#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UploadGrant {
    #[param(value_type = String)]
    owner: OwnerId,
    expires: u64,
    signature: String,
}

impl UploadGrant {
    fn new(owner: &OwnerId, hash: &str, expires: u64) -> UploadGrant {
        let signature = hmac::sign(&SIGNING_KEY, signed_text(owner, hash, expires).as_bytes());
        UploadGrant { owner: owner.clone(), expires, signature: hex::encode(signature) }
    }

    fn is_valid_for(&self, hash: &str) -> bool {
        let signature = hex::decode(&self.signature).unwrap_or_default();
        let text = signed_text(&self.owner, hash, self.expires);
        now() <= self.expires && hmac::verify(&SIGNING_KEY, text.as_bytes(), &signature).is_ok()
    }
}

/// Returns the owner for whom this process signed the URL, if it did. The URL may come from another node's query.
pub fn upload_owner(uri: &Uri) -> Option<OwnerId> {
    let Query(grant) = Query::<UploadGrant>::try_from_uri(uri).ok()?;
    let hash = uri.path().strip_prefix(UPLOAD_PATH_PREFIX)?;
    grant.is_valid_for(hash).then_some(grant.owner)
}

fn now() -> u64 {
    since_epoch().as_secs()
}

fn signed_text(owner: &OwnerId, hash: &str, expires: u64) -> String {
    format!("{expires} {owner} {hash}")
}

/// Returns the scheme and the host by which the client reached the server.
fn origin(headers: &HeaderMap) -> Result<String, InvalidRequest> {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = host.ok_or_else(|| {
        InvalidRequest::new("invalid_host", "the upload's URL is made from the `Host` header; send one")
    })?;
    let is_secure = headers.get(FORWARDED_PROTO).is_some_and(|scheme| scheme == "https");
    Ok(format!("{}://{host}", if is_secure { "https" } else { "http" }))
}

/// Says whether a step's archive is here, and where to put it
#[utoipa::path(get, path = "/templates/{id}/files/{hash}", operation_id = "offer_upload", tag = "templates",
    params(("id" = String, Path), ("hash" = String, Path)),
    responses((status = 201, description = "`present`, and a signed `url`", body = Object)))]
pub async fn offer(
    State(api): State<Arc<TemplatesApi>>,
    caller: Caller,
    PathParams((_, hash)): PathParams<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let templates = api.templates()?;
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let message = "the hash must be from 1 to 128 letters and digits";
        return Err(InvalidRequest::new("invalid_hash", message).into());
    }
    let origin = origin(&headers)?;
    let UploadGrant { owner, expires, signature } =
        UploadGrant::new(caller.id(), &hash, now() + URL_LIFETIME_SECONDS);
    let url =
        format!("{origin}{UPLOAD_PATH_PREFIX}{hash}?owner={owner}&expires={expires}&signature={signature}");
    let present = templates.uploads.get(&owner, &hash).is_some();
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

/// Takes a step's archive: a tar, which may be compressed
#[utoipa::path(put, path = "/template-files/{hash}", operation_id = "upload_archive", tag = "templates", security(()), params(("hash" = String, Path), UploadGrant),
    request_body(content_type = "application/octet-stream"), responses((status = 200, description = "It is stored")))]
pub async fn receive(
    State(api): State<Arc<TemplatesApi>>,
    PathParams(hash): PathParams<String>,
    grant: QueryResult<UploadGrant>,
    request: Request,
) -> Response {
    let caller = match authenticate_grant(&api, grant, &hash) {
        Ok(caller) => caller,
        Err(error) => {
            body::discard(request);
            return error.into_response();
        }
    };
    let stored = store_archive(&api, &caller, &hash, request).await;
    caller.attach_to(stored.into_response())
}

fn authenticate_grant(
    api: &TemplatesApi,
    grant: QueryResult<UploadGrant>,
    hash: &str,
) -> Result<Caller, ApiError> {
    if let Ok(Query(grant)) = grant
        && grant.is_valid_for(hash)
        && let Some(caller) = api.authenticator.delegated_caller(&grant.owner)?
    {
        return Ok(caller);
    }
    let message =
        "the URL has expired or is not this server's; GET /templates/{id}/files/{hash} gives a new one";
    Err(ApiError::unauthorized(message))
}

async fn store_archive(
    api: &TemplatesApi,
    caller: &Caller,
    hash: &str,
    request: Request,
) -> Result<(), ApiError> {
    if let Err(error) = check_limits(api, caller, &request) {
        body::discard(request);
        return Err(error);
    }
    Ok(api.templates()?.uploads.put(&caller.principal, hash, BodyReader::new(request)).await?)
}

/// Checks the key's limits, and that an archive of the declared size is allowed and fits the disk.
fn check_limits(api: &TemplatesApi, caller: &Caller, request: &Request) -> Result<(), ApiError> {
    caller.charge_request(request)?;
    let declared_bytes = request.body().size_hint().lower();
    if declared_bytes > MAX_UPLOAD_BYTES {
        return Err(TemplateError::UploadTooLarge.into());
    }
    api.disk.check_cache(declared_bytes >> 20).map_err(flashpan_runtime::RuntimeError::from)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_serves_one_key_and_one_hash_until_it_expires() {
        let fresh = UploadGrant::new(&"key".into(), "a", now() + 60);
        let old = UploadGrant::new(&"key".into(), "a", now() - 1);
        let stolen =
            UploadGrant { owner: "other".into(), ..UploadGrant::new(&"key".into(), "a", now() + 60) };
        let admitted = [
            fresh.is_valid_for("a"),
            fresh.is_valid_for("b"),
            stolen.is_valid_for("a"),
            old.is_valid_for("a"),
        ];
        assert_eq!(admitted, [true, false, false, false]);
    }
}
