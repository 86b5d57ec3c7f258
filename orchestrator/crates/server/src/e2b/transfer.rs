//! `/files`: a file's content, in or out, through a bounded window whatever its size.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, bail};
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, Request};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use flashpan_backend::agent::{Channel, Event};
use flashpan_host::{scaled_timeout, since_epoch};
use flashpan_protocol::Reply;
use flashpan_protocol::resident::{FileTask, Tell};
use flashpan_runtime::long_lived::{LongLivedSandbox, next_tell};
use flashpan_types::policy::InvalidRequest;
use flate2::write::MultiGzDecoder;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::filesystem::{ask, name_of};
use super::{Failure, Visit, is_same, text};
use crate::App;
use crate::body::Incoming;

const MAX_FILES: usize = 10_000;
/// What one ext4 block holds.
const MAX_METADATA: usize = 3072;
/// At the most that gzip can expand it, this is a mebibyte.
const INFLATED_AT_ONCE: usize = 1024;
/// What the multipart parser may hold without passing any of it on.
const MAX_HELD: usize = 4 << 20;

#[derive(Debug, Default, Deserialize)]
struct Place {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

#[derive(Debug)]
pub struct Signed {
    place: Place,
    operation: &'static str,
}

impl Signed {
    pub fn of(uri: &Uri, method: &Method) -> Option<Signed> {
        let place = Some(uri)
            .filter(|uri| uri.path() == "/files")
            .and_then(|uri| Query::<Place>::try_from_uri(uri).ok())?
            .0;
        let operation = if method == Method::POST { "write" } else { "read" };
        place.signature.is_some().then_some(Signed { place, operation })
    }

    /// The URL names no sandbox, so each one's token is tried.
    pub fn find(&self, app: &App) -> Result<Arc<LongLivedSandbox>, Failure> {
        let Place { path, username, signature, signature_expiration } = &self.place;
        let [path, user] = [path, username].map(|text| text.as_deref().unwrap_or_default());
        let expiry = signature_expiration.map(|at| format!(":{at}")).unwrap_or_default();
        let is_signer = |resident: &Arc<LongLivedSandbox>| {
            let text = format!("{path}:{}:{user}:{}{expiry}", self.operation, resident.record().access_token);
            is_same(signature.as_deref(), &format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(text))))
        };
        let refuse = |message| Failure::new(StatusCode::UNAUTHORIZED, message);
        let signer =
            app.residents.known().into_iter().filter(|_| path.len() + user.len() < 8192).find(is_signer);
        let signer = signer.ok_or_else(|| refuse("the signature is wrong, or its sandbox has gone"))?;
        let is_expired = signature_expiration.is_some_and(|at| at < since_epoch().as_secs().cast_signed());
        if is_expired { Err(refuse("signature is already expired")) } else { Ok(signer) }
    }
}

pub async fn serve(visit: &Visit, request: Request) -> Result<Response, Failure> {
    let place =
        Query::<Place>::try_from_uri(request.uri()).map_err(|error| Failure::invalid(error.body_text()))?.0;
    match (request.uri().path(), request.method()) {
        ("/files", &Method::GET | &Method::HEAD) => download(visit, &place).await,
        ("/files", &Method::POST) => upload(visit, &place, request).await,
        _ => Err(Failure::no_route()),
    }
}

async fn download(visit: &Visit, place: &Place) -> Result<Response, Failure> {
    let path = place.path.as_deref().unwrap_or_default();
    let mut channel = visit.line.open(ask(place.username.as_deref(), path, FileTask::Read)?);
    next_tell(&mut channel).await?;
    let content =
        futures_util::stream::try_unfold(channel, async |mut channel| {
            match tokio::time::timeout(scaled_timeout(120), channel.next()).await?? {
                Event::Data(_, bytes) => Ok(Some((bytes, channel))),
                Event::Reply(Reply::Done) => Ok(None),
                Event::Reply(_) => bail!("the agent answered out of turn"),
            }
        });
    // A guest's file must never be a page of this server's.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(content)).into_response())
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>, Failure> {
    let pairs =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    let pairs: BTreeMap<_, _> = pairs
        .map(|(name, value)| (name.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
        .collect();
    let size: usize = pairs.iter().map(|(name, value)| name.len() + value.len() + 32).sum();
    if size > MAX_METADATA || pairs.keys().any(|name| !(1..=240).contains(&name.len())) {
        return Err(Failure::invalid("metadata must be under 3 KiB in all, with names of 1 to 240 bytes"));
    }
    Ok(pairs)
}

/// A request's body, inflated if it says that it is compressed.
struct Content {
    body: Incoming,
    inflater: Option<MultiGzDecoder<Vec<u8>>>,
    waiting: Bytes,
}

impl Content {
    async fn next(&mut self) -> Result<Option<Bytes>, InvalidRequest> {
        let Some(inflater) = &mut self.inflater else { return self.body.next().await };
        let damaged = |_| {
            InvalidRequest::new(
                "invalid_body",
                "the body is not whole gzip; correct it, or leave Content-Encoding out",
            )
        };
        if self.waiting.is_empty() {
            self.waiting = self.body.next().await?.unwrap_or_default();
        }
        let is_last = self.waiting.is_empty();
        while !self.waiting.is_empty() && inflater.get_ref().len() < flashpan_protocol::CHUNK {
            inflater
                .write_all(&self.waiting.split_to(self.waiting.len().min(INFLATED_AT_ONCE)))
                .map_err(damaged)?;
        }
        is_last.then(|| inflater.try_finish()).transpose().map_err(damaged)?;
        let inflated = std::mem::take(inflater.get_mut());
        Ok((!is_last || !inflated.is_empty()).then(|| inflated.into()))
    }
}

async fn upload(visit: &Visit, place: &Place, request: Request) -> Result<Response, Failure> {
    let (headers, mut written) = (request.headers(), Vec::new());
    let boundary = text(headers, "content-type").and_then(|kind| multer::parse_boundary(kind).ok());
    let inflater = match text(headers, "content-encoding") {
        None | Some("identity") => None,
        Some("gzip") => Some(MultiGzDecoder::new(Vec::new())),
        Some(_) => return Err(Failure::invalid("the only Content-Encoding is gzip")),
    };
    let task = FileTask::Write { metadata: metadata(headers)? };
    let open = |name: Option<String>| {
        // A signature covers the path in the URL, so no part may name another.
        let path = place.path.clone().filter(|path| !path.is_empty()).or(name);
        let path = path.ok_or_else(|| Failure::invalid("name the file, as `path` in the query"))?;
        ask(place.username.as_deref(), &path, task.clone()).map(|ask| visit.line.open(ask))
    };
    let mut content = Content { body: Incoming::new(request), inflater, waiting: Bytes::new() };
    let Some(boundary) = boundary else {
        // Nothing is overwritten for a body that is wrong from its start.
        let (mut piece, mut channel) = (content.next().await?, open(None)?);
        while let Some(bytes) = piece {
            send(&mut channel, &bytes).await?;
            piece = content.next().await?;
        }
        return Ok(Json([finish(channel).await?]).into_response());
    };
    let held = Arc::new(AtomicUsize::new(0));
    let pieces =
        futures_util::stream::try_unfold((content, Arc::clone(&held)), async |(mut content, held)| {
            // The parser takes all that is ready.
            tokio::task::yield_now().await;
            let Some(bytes) = content.next().await? else { return Ok(None) };
            let fits = held.fetch_add(bytes.len(), Ordering::Relaxed) < MAX_HELD;
            if fits {
                Ok(Some((bytes, (content, held))))
            } else {
                Err(InvalidRequest::new("invalid_body", "a part's headers never end"))
            }
        });
    let (mut parts, wrong) = (multer::Multipart::new(pieces, boundary), |error| {
        Failure::invalid(format!("the multipart body is wrong: {error}"))
    });
    while let Some(mut part) = parts.next_field().await.map_err(wrong)? {
        if written.len() == MAX_FILES {
            return Err(Failure::invalid(format!(
                "only the first {MAX_FILES} files were written; send the rest apart"
            )));
        }
        let is_file = part.name() == Some("file");
        let mut channel =
            is_file.then(|| open(part.file_name().map(|name| name.replace("%22", "\"")))).transpose()?;
        while let Some(bytes) = part.chunk().await.map_err(wrong)? {
            held.store(0, Ordering::Relaxed);
            if let Some(channel) = &mut channel {
                send(channel, &bytes).await?;
            }
        }
        held.store(0, Ordering::Relaxed);
        if let Some(channel) = channel {
            written.push(finish(channel).await?);
        }
    }
    if written.is_empty() {
        Err(Failure::invalid("no part is named `file`"))
    } else {
        Ok(Json(written).into_response())
    }
}

async fn send(channel: &mut Channel, bytes: &[u8]) -> anyhow::Result<()> {
    tokio::time::timeout(scaled_timeout(120), channel.send(bytes)).await.context("the sandbox has stalled")?
}

async fn finish(mut channel: Channel) -> anyhow::Result<Value> {
    channel.input().end();
    let Some(Tell::Entry(entry)) = next_tell(&mut channel).await? else {
        bail!("the agent answered out of turn")
    };
    let metadata = Some(&entry.metadata).filter(|metadata| !metadata.is_empty());
    Ok(json!({"name": name_of(&entry), "type": "file", "path": entry.path, "metadata": metadata}))
}
