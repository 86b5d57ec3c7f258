//! The files of `COPY` steps. A client sends them without its key, so their URL is signed.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use aws_lc_rs::hmac;
use axum::Json;
use axum::body::HttpBody;
use axum::extract::{MatchedPath, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_builder::templates::{Error, MAX_UPLOAD};
use flashpan_host::random;
use flashpan_types::OwnerId;
use flashpan_types::policy::InvalidRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ApiError, App, Asked, Caller, Parts, body, parts, templates};

const LIFETIME_SECONDS: u64 = 3600;

/// Uploads do not outlive the process, so neither need their URLs.
static SIGNER: LazyLock<hmac::Key> = LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));

#[derive(Debug, Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Signed {
    #[param(value_type = String)]
    owner: OwnerId,
    expires: u64,
    signature: String,
}

/// Its handler checks the signature in place of a key.
pub fn is_signed_route(request: &Request) -> bool {
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    request.method() == Method::PUT && route == Some("/template-files/{hash}")
}

/// The key for which this process signed the URL.
pub fn signer(uri: &axum::http::Uri) -> Option<OwnerId> {
    let signed = axum::extract::Query::<Signed>::try_from_uri(uri).ok()?.0;
    signed.admits(uri.path().strip_prefix("/template-files/")?).then_some(signed.owner)
}

fn now() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn statement(owner: &OwnerId, hash: &str, expires: u64) -> String {
    format!("{expires} {owner} {hash}")
}

impl Signed {
    fn new(owner: &OwnerId, hash: &str, expires: u64) -> Signed {
        Signed {
            owner: owner.clone(),
            expires,
            signature: hex::encode(hmac::sign(&SIGNER, statement(owner, hash, expires).as_bytes())),
        }
    }

    fn admits(&self, hash: &str) -> bool {
        let signature = hex::decode(&self.signature).unwrap_or_default();
        now() <= self.expires
            && hmac::verify(&SIGNER, statement(&self.owner, hash, self.expires).as_bytes(), &signature)
                .is_ok()
    }
}

/// The server as the client reached it.
fn origin(headers: &HeaderMap) -> Result<String, InvalidRequest> {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = host.ok_or_else(|| {
        InvalidRequest::new("invalid_host", "the upload's URL is made from the `Host` header; send one")
    })?;
    let is_secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    Ok(format!("{}://{host}", if is_secure { "https" } else { "http" }))
}

/// Says whether a step's archive is here, and where to put it
#[utoipa::path(get, path = "/templates/{id}/files/{hash}", operation_id = "offer_upload", tag = "templates",
    params(("id" = String, Path), ("hash" = String, Path)),
    responses((status = 201, description = "`present`, and a signed `url`", body = Object)))]
pub(super) async fn offer(
    caller: Caller,
    path: Parts<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let (templates, (_, hash)) = (templates(&caller)?, parts(path));
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(
            InvalidRequest::new("invalid_hash", "the hash must be from 1 to 128 letters and digits").into()
        );
    }
    let Signed { owner, expires, signature } = Signed::new(caller.key.id(), &hash, now() + LIFETIME_SECONDS);
    let url = format!(
        "{}/template-files/{hash}?owner={owner}&expires={expires}&signature={signature}",
        origin(&headers)?
    );
    let present = templates.uploads.get(&owner, &hash).is_some();
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

/// Takes a step's archive: a tar, which may be compressed
#[utoipa::path(put, path = "/template-files/{hash}", operation_id = "upload_archive", tag = "templates", security(()), params(("hash" = String, Path), Signed),
    request_body(content_type = "application/octet-stream"), responses((status = 200, description = "It is stored")))]
pub(super) async fn receive(
    State(app): State<Arc<App>>,
    hash: Parts<String>,
    signed: Asked<Signed>,
    request: Request,
) -> Response {
    let hash = parts(hash);
    let signed = signed.ok().filter(|signed| signed.admits(&hash));
    let message =
        "the URL has expired or is not this server's; GET /templates/{id}/files/{hash} gives a new one";
    let signer = signed
        .map_or(Ok(None), |signed| app.in_force(&signed.owner))
        .and_then(|key| key.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message)));
    let caller = match signer {
        Ok(key) => Caller::new(&app, key),
        Err(refusal) => {
            body::discard(request);
            return refusal.into_response();
        }
    };
    let stored = store(&caller, &hash, request).await;
    caller.sign(stored.into_response())
}

async fn store(caller: &Caller, hash: &str, request: Request) -> Result<(), ApiError> {
    let bytes = request.body().size_hint().lower();
    let fits = caller.admit(&request).and_then(|()| match bytes {
        ..=MAX_UPLOAD => {
            Ok(caller.resources.disk.in_cache(bytes >> 20).map_err(flashpan_runtime::Error::from)?)
        }
        _ => Err(Error::TooLarge.into()),
    });
    match fits {
        Ok(()) => Ok(templates(caller)?.uploads.put(&caller.key, hash, body::Blocking::new(request)).await?),
        Err(refusal) => {
            body::discard(request);
            Err(refusal)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_serves_one_key_and_one_hash_until_it_expires() {
        let (fresh, old) =
            (Signed::new(&"key".into(), "a", now() + 60), Signed::new(&"key".into(), "a", now() - 1));
        let stolen = Signed { owner: "other".into(), ..Signed::new(&"key".into(), "a", now() + 60) };
        let admitted = [fresh.admits("a"), fresh.admits("b"), stolen.admits("a"), old.admits("a")];
        assert_eq!(admitted, [true, false, false, false]);
    }
}
