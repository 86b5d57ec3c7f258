//! envd's `/files`: moving a file's content in or out, through a bounded window whatever its size.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, bail};
use axum::body::{Body, Bytes};
use axum::extract::{Query, Request};
use axum::http::{HeaderMap, Method, header};
use axum::response::{IntoResponse, Response};
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_host::scaled_timeout;
use flashpan_protocol::long_lived::{FileOperation, LongLivedReply};
use flashpan_protocol::{CHUNK_BYTES, Reply};
use flashpan_runtime::long_lived::next_message;
use flashpan_types::policy::InvalidRequest;
use flate2::write::MultiGzDecoder;
use serde_json::{Value, json};

use super::address::FileQuery;
use super::error::GatewayError;
use super::filesystem::{file_name, file_request};
use super::session::SandboxSession;
use crate::body::{self, BodyStream};
use crate::headers::header_text;

const MAX_FILES: usize = 10_000;
/// A file's metadata must fit one ext4 block of extended attributes.
const MAX_METADATA_BYTES: usize = 3072;
/// This many bytes are inflated at a time. At gzip's highest ratio they become a mebibyte.
const INFLATE_STEP_BYTES: usize = 1024;
/// The inflater's window and one step's output, twice over while it is passed on, fit in this much.
const INFLATER_BYTES: usize = 2 << 20;
/// The multipart parser may buffer this much without passing any of it on.
const MAX_PARSER_BUFFER_BYTES: usize = 4 << 20;

/// Serves a download or an upload.
pub async fn serve(session: &SandboxSession, request: Request) -> Result<Response, GatewayError> {
    let query = file_query(&request)?;
    match *request.method() {
        Method::GET | Method::HEAD => download(session, &query).await,
        Method::POST => upload(session, &query, request).await,
        _ => Err(GatewayError::no_route()),
    }
}

/// Parses the request's query.
pub fn file_query(request: &Request) -> Result<FileQuery, GatewayError> {
    match Query::try_from_uri(request.uri()) {
        Ok(Query(query)) => Ok(query),
        Err(error) => Err(GatewayError::invalid(error.body_text())),
    }
}

async fn download(session: &SandboxSession, query: &FileQuery) -> Result<Response, GatewayError> {
    let path = query.path.as_deref().unwrap_or_default();
    let mut channel = session.agent.open(file_request(query.username.as_deref(), path, FileOperation::Read)?);
    next_message(&mut channel).await?;
    let content =
        futures_util::stream::try_unfold(channel, async |mut channel| {
            match tokio::time::timeout(scaled_timeout(120), channel.next()).await?? {
                ChannelEvent::Data(_, bytes) => Ok(Some((bytes, channel))),
                ChannelEvent::Reply(Reply::Done) => Ok(None),
                ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
            }
        });
    // A browser must never render a guest's file as a page of this server's.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(content)).into_response())
}

/// Writes the request's body to one file, or each part of a multipart body to a file of its own.
async fn upload(
    session: &SandboxSession,
    query: &FileQuery,
    request: Request,
) -> Result<Response, GatewayError> {
    let headers = request.headers();
    let boundary = header_text(headers, "content-type").and_then(|kind| multer::parse_boundary(kind).ok());
    let inflater = match header_text(headers, "content-encoding") {
        None | Some("identity") => None,
        Some("gzip") => Some(MultiGzDecoder::new(Vec::new())),
        Some(_) => return Err(GatewayError::invalid("the only Content-Encoding is gzip")),
    };
    let destination = UploadDestination { session, query, metadata: metadata_in(headers)? };
    let body = DecodedBody { body: BodyStream::new(request), inflater, compressed: Bytes::new() };
    let mut inflater_permit = session.open_permit();
    body::reserve(&mut inflater_permit, body.inflater.as_ref().map_or(0, |_| INFLATER_BYTES))?;
    let written = match boundary {
        Some(boundary) => upload_parts(&destination, body, boundary).await?.join(","),
        None => upload_single(&destination, body).await?.to_string(),
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], format!("[{written}]")).into_response())
}

async fn upload_single(
    destination: &UploadDestination<'_>,
    mut body: DecodedBody,
) -> Result<Value, GatewayError> {
    // The first piece is read before the file is opened, so that a body that is wrong from its start overwrites nothing.
    let mut piece = body.next().await?;
    let mut channel = destination.open(None)?;
    while let Some(bytes) = piece {
        write_piece(&mut channel, &bytes).await?;
        piece = body.next().await?;
    }
    Ok(finish_file(channel).await?)
}

/// Writes each part to a file, and returns the JSON that describes each.
async fn upload_parts(
    destination: &UploadDestination<'_>,
    body: DecodedBody,
    boundary: String,
) -> Result<Vec<String>, GatewayError> {
    // This counts what the parser has been given since it last produced anything.
    let buffered = Arc::new(AtomicUsize::new(0));
    let pieces = futures_util::stream::try_unfold(
        (body, Arc::clone(&buffered), destination.session.open_permit()),
        async |(mut body, buffered, mut permit)| {
            // Without a yield, the parser would take everything that is ready before it returned anything.
            tokio::task::yield_now().await;
            let Some(bytes) = body.next().await? else { return Ok(None) };
            let held = buffered.fetch_add(bytes.len(), Ordering::Relaxed);
            if held >= MAX_PARSER_BUFFER_BYTES {
                return Err(GatewayError::invalid("a part's headers never end"));
            }
            body::reserve(&mut permit, held)?;
            Ok(Some((bytes, (body, buffered, permit))))
        },
    );
    let mut parts = multer::Multipart::new(pieces, boundary);
    let mut written = Vec::new();
    let mut written_bytes = 0;
    let mut written_permit = destination.session.open_permit();
    while let Some(mut part) = parts.next_field().await.map_err(malformed)? {
        if written.len() == MAX_FILES {
            let message = format!("only the first {MAX_FILES} files were written; send the rest apart");
            return Err(GatewayError::invalid(message));
        }
        body::reserve(&mut written_permit, written_bytes)?;
        let mut channel = None;
        if part.name() == Some("file") {
            channel = Some(destination.open(part.file_name().map(|name| name.replace("%22", "\"")))?);
        }
        while let Some(bytes) = part.chunk().await.map_err(malformed)? {
            buffered.store(0, Ordering::Relaxed);
            if let Some(channel) = &mut channel {
                write_piece(channel, &bytes).await?;
            }
        }
        buffered.store(0, Ordering::Relaxed);
        if let Some(channel) = channel {
            let description = finish_file(channel).await?.to_string();
            written_bytes += description.len();
            written.push(description);
        }
    }
    if written.is_empty() {
        return Err(GatewayError::invalid("no part is named `file`"));
    }
    Ok(written)
}

/// Returns the error for a multipart body that could not be parsed, or the one that stopped its reading.
fn malformed(error: multer::Error) -> GatewayError {
    let cause = match error {
        multer::Error::StreamReadFailed(cause) => match cause.downcast() {
            Ok(error) => return *error,
            Err(cause) => cause,
        },
        other => other.into(),
    };
    GatewayError::invalid(format!("the multipart body is wrong: {cause}"))
}

/// An `UploadDestination` says where an upload's files go, and which metadata they get.
struct UploadDestination<'a> {
    session: &'a SandboxSession,
    query: &'a FileQuery,
    metadata: BTreeMap<String, String>,
}

impl UploadDestination<'_> {
    /// Opens the channel that writes a file. The query's path wins over a part's, because a signature covers only it.
    fn open(&self, part_path: Option<String>) -> Result<Channel, GatewayError> {
        let path = self.query.path.clone().filter(|path| !path.is_empty()).or(part_path);
        let path = path.ok_or_else(|| GatewayError::invalid("name the file, as `path` in the query"))?;
        let task = FileOperation::Write { metadata: self.metadata.clone() };
        Ok(self.session.agent.open(file_request(self.query.username.as_deref(), &path, task)?))
    }
}

/// Returns the metadata in the `X-Metadata-*` headers.
fn metadata_in(headers: &HeaderMap) -> Result<BTreeMap<String, String>, GatewayError> {
    let pairs =
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)));
    let pairs: BTreeMap<_, _> = pairs
        .map(|(name, value)| (name.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
        .collect();
    let size: usize = pairs.iter().map(|(name, value)| name.len() + value.len() + 32).sum();
    if size > MAX_METADATA_BYTES || pairs.keys().any(|name| !(1..=240).contains(&name.len())) {
        return Err(GatewayError::invalid(
            "metadata must be under 3 KiB in all, with names of 1 to 240 bytes",
        ));
    }
    Ok(pairs)
}

/// A `DecodedBody` is a request's body, inflated if it says that it is compressed.
struct DecodedBody {
    body: BodyStream,
    inflater: Option<MultiGzDecoder<Vec<u8>>>,
    /// These bytes have arrived and have not been inflated yet.
    compressed: Bytes,
}

impl DecodedBody {
    async fn next(&mut self) -> Result<Option<Bytes>, InvalidRequest> {
        let Some(inflater) = &mut self.inflater else { return self.body.next().await };
        let damaged = |_| {
            let message = "the body is not whole gzip; correct it, or leave Content-Encoding out";
            InvalidRequest::new("invalid_body", message)
        };
        if self.compressed.is_empty() {
            self.compressed = self.body.next().await?.unwrap_or_default();
        }
        let is_at_end = self.compressed.is_empty();
        while !self.compressed.is_empty() && inflater.get_ref().len() < CHUNK_BYTES {
            let step = self.compressed.split_to(self.compressed.len().min(INFLATE_STEP_BYTES));
            inflater.write_all(&step).map_err(damaged)?;
        }
        if is_at_end {
            inflater.try_finish().map_err(damaged)?;
        }
        let inflated = std::mem::take(inflater.get_mut());
        if is_at_end && inflated.is_empty() {
            return Ok(None);
        }
        Ok(Some(inflated.into()))
    }
}

async fn write_piece(channel: &mut Channel, bytes: &[u8]) -> anyhow::Result<()> {
    tokio::time::timeout(scaled_timeout(120), channel.send(bytes)).await.context("the sandbox has stalled")?
}

/// Ends a file's content, and describes the file that the agent wrote.
async fn finish_file(mut channel: Channel) -> anyhow::Result<Value> {
    channel.input().end();
    let Some(LongLivedReply::Entry(entry)) = next_message(&mut channel).await? else {
        bail!("the agent answered out of turn")
    };
    let metadata = Some(&entry.metadata).filter(|metadata| !metadata.is_empty());
    Ok(json!({"name": file_name(&entry), "type": "file", "path": entry.path, "metadata": metadata}))
}
