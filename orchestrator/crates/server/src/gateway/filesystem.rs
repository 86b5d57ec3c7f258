//! envd's `filesystem.Filesystem` service: everything that is done to files, except moving their content.

use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_host::{random, scaled_timeout};
use flashpan_protocol::long_lived::{
    FileInfo, FileOperation, LongLivedReply, LongLivedRequest, MAX_LISTED_ENTRIES,
};
use flashpan_protocol::{CHUNK_BYTES, Reply};
use flashpan_runtime::Permit;
use flashpan_runtime::long_lived::next_message;
use futures_util::{StreamExt, stream};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, MessageSender, RpcCall};
use super::endpoint::FilesystemMethod;
use super::error::GatewayError;
use super::watchers::Watchers;

const MAX_PATH: usize = 4096;
/// One poll returns about this many bytes of events at most. The rest wait for the next poll.
const MAX_POLLED_BYTES: usize = 4 << 20;
/// This is the end of the year 9999, past which no date can be written.
const LATEST_TIME: Duration = Duration::from_secs(253_402_300_799);

/// A `FilesystemRequest` is the message of every method. Each method reads the fields that concern it.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FilesystemRequest {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

/// Refuses a path, or a user's name, that the guest's kernel could not take.
pub fn check_path(path: &str) -> Result<(), GatewayError> {
    if path.len() >= MAX_PATH || path.contains('\0') {
        return Err(GatewayError::invalid(format!("a path must be under {MAX_PATH} bytes, with no NUL")));
    }
    Ok(())
}

/// Returns the request that has the agent do `operation` to `path` as `user`.
pub fn file_request(
    user: Option<&str>,
    path: &str,
    operation: FileOperation,
) -> Result<LongLivedRequest, GatewayError> {
    check_path(path)?;
    check_path(user.unwrap_or_default())?;
    if let FileOperation::Move { to } = &operation {
        check_path(to)?;
    }
    Ok(LongLivedRequest::File { user: user.map(String::from), path: path.into(), operation })
}

/// Returns the last component of an entry's path.
pub fn file_name(entry: &FileInfo) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

/// Serves a method that has one request and one response.
pub async fn call_unary(
    call: &RpcCall,
    watchers: &Watchers,
    method: FilesystemMethod,
    request: FilesystemRequest,
) -> Result<Response, GatewayError> {
    let session = &call.session;
    let open = |operation| {
        file_request(call.user.as_deref(), &request.path, operation)
            .map(|request| session.agent.open(request))
    };
    let reply = match method {
        FilesystemMethod::Stat => entry_reply(open(FileOperation::Stat)?).await?,
        FilesystemMethod::MakeDir => entry_reply(open(FileOperation::MakeDir)?).await?,
        FilesystemMethod::Move => {
            entry_reply(open(FileOperation::Move { to: request.destination.clone() })?).await?
        }
        FilesystemMethod::Remove if request.path.is_empty() => {
            return Err(GatewayError::invalid("`path` is empty; name what is to be removed"));
        }
        FilesystemMethod::Remove => entry_reply(open(FileOperation::Remove)?).await?,
        FilesystemMethod::ListDir => {
            return stream_listing(open(FileOperation::List { depth: request.depth })?).await;
        }
        FilesystemMethod::CreateWatcher => {
            let id = watchers.add(session, start_watch(call, &request).await?)?;
            json!({"watcherId": id})
        }
        FilesystemMethod::GetWatcherEvents => {
            let channel = watchers.channel(session, &request.watcher_id)?;
            let reply = poll_changes(&mut *channel.lock().await, session.open_permit()).await?;
            return Ok(([(header::CONTENT_TYPE, "application/json")], reply).into_response());
        }
        FilesystemMethod::RemoveWatcher => {
            watchers.remove(session, &request.watcher_id)?;
            json!({})
        }
        FilesystemMethod::WatchDir | FilesystemMethod::Unknown => return Err(connect::unimplemented()),
    };
    Ok(Json(reply).into_response())
}

/// Serves `WatchDir`: streams a directory's changes until the caller hangs up.
pub async fn watch(
    call: &RpcCall,
    request: FilesystemRequest,
    sender: &MessageSender,
) -> Result<(), GatewayError> {
    let mut channel = start_watch(call, &request).await?;
    sender.send(json!({"start": {}})).await;
    while let ChannelEvent::Reply(Reply::LongLived(reply)) = channel.next().await? {
        sender.send(json!({"filesystem": describe_change(reply)})).await;
    }
    Ok(())
}

/// Waits for the agent's answer, and returns the reply with the entry that it describes, if any.
async fn entry_reply(mut channel: Channel) -> Result<Value, GatewayError> {
    Ok(match next_message(&mut channel).await? {
        Some(LongLivedReply::Entry(entry)) => json!({"entry": describe_entry(&entry)}),
        _ => json!({}),
    })
}

/// Streams a listing, so that a large one takes no memory here. A failure after its first entry cuts the response short.
async fn stream_listing(mut channel: Channel) -> Result<Response, GatewayError> {
    let Some(LongLivedReply::Entry(first)) = next_message(&mut channel).await? else {
        return Ok(Json(json!({"entries": []})).into_response());
    };
    let opening = format!(r#"{{"entries":[{}"#, describe_entry(&first));
    let other_entries = stream::try_unfold((channel, 1), async |(mut channel, count)| {
        let Some(LongLivedReply::Entry(entry)) = next_message(&mut channel).await? else { return Ok(None) };
        anyhow::ensure!(count < MAX_LISTED_ENTRIES, "the agent sent more than it may");
        Ok(Some((format!(",{}", describe_entry(&entry)), (channel, count + 1))))
    });
    let pieces = stream::iter([Ok(opening)]).chain(other_entries).chain(stream::iter([Ok("]}".into())]));
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response())
}

async fn start_watch(call: &RpcCall, request: &FilesystemRequest) -> Result<Channel, GatewayError> {
    let operation = FileOperation::Watch { recursive: request.recursive, entries: request.include_entry };
    Ok(call.session.agent.request(file_request(call.user.as_deref(), &request.path, operation)?).await?)
}

/// Returns the reply with the changes so far, or with as many as `permit` can cover.
///
/// It sends the agent a marker, which the agent echoes after the changes that came before it.
async fn poll_changes(channel: &mut Channel, mut permit: Permit) -> Result<String, GatewayError> {
    // The marker is random, because an earlier poll may have returned before its own marker came back.
    let marker = random::<1>();
    // If the watch has failed, reading from the channel reports that.
    let _ = tokio::time::timeout(scaled_timeout(1), channel.input().send(&marker)).await;
    let mut events = String::new();
    let mut bytes = 0;
    while bytes < MAX_POLLED_BYTES
        && permit.try_grow_to(bytes.saturating_sub(CHUNK_BYTES))
        && let Some(reply) = next_message(channel).await?
        && reply != LongLivedReply::CaughtUp(marker[0])
    {
        let event = describe_change(reply).map(|event| format!("{event},"));
        bytes += event.as_ref().map_or(64, String::len);
        events.extend(event);
    }
    Ok(format!(r#"{{"events":[{}]}}"#, events.trim_end_matches(',')))
}

fn describe_change(reply: LongLivedReply) -> Option<Value> {
    let LongLivedReply::Change { name, kind, entry } = reply else { return None };
    let mut event = json!({"name": name, "type": format!("EVENT_TYPE_{kind:?}").to_uppercase()});
    if let Some(entry) = entry {
        event["entry"] = describe_entry(&entry);
    }
    Some(event)
}

fn describe_entry(entry: &FileInfo) -> Value {
    let file_type = match entry.is_dir {
        Some(true) => "FILE_TYPE_DIRECTORY",
        Some(false) if entry.target.is_some() || FileType::from_raw_mode(entry.mode).is_file() => {
            "FILE_TYPE_FILE"
        }
        Some(false) => "FILE_TYPE_UNSPECIFIED",
        None => "FILE_TYPE_SYMLINK",
    };
    let modified = humantime::format_rfc3339_micros(UNIX_EPOCH + entry.modified.min(LATEST_TIME));
    let mut described = json!({
        "name": file_name(entry), "path": entry.path, "type": file_type, "size": entry.size.to_string(),
        "mode": entry.mode & 0o777, "permissions": permissions_text(entry), "owner": entry.owner, "group": entry.group,
        "modifiedTime": modified.to_string(), "metadata": entry.metadata,
    });
    if let Some(target) = &entry.target {
        described["symlinkTarget"] = json!(target);
        described["isSymlink"] = json!(true);
    }
    described
}

/// Returns the mode as Go prints it, for example `drwxr-xr-x`.
fn permissions_text(entry: &FileInfo) -> String {
    let mut text = String::from(match entry.is_dir {
        _ if entry.target.is_some() => 'L',
        Some(true) => 'd',
        _ => '-',
    });
    for (index, letter) in "rwxrwxrwx".chars().enumerate() {
        text.push(if entry.mode & (0o400 >> index) == 0 { '-' } else { letter });
    }
    text
}
