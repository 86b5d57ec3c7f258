//! `filesystem.Filesystem`: all that is done to files, but for moving their content.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use flashpan_backend::agent::{Channel, Event};
use flashpan_protocol::Reply;
use flashpan_protocol::resident::{Ask, Entry, FileTask, MAX_LISTED, Tell};
use flashpan_runtime::long_lived::{Line, next_tell};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Call, Events, parse};
use super::{Failure, Visit};

const MAX_PATH: usize = 4096;
const MAX_WATCHERS: usize = 64;
/// The rest wait for the next poll.
const MAX_POLLED_BYTES: usize = 4 << 20;
/// The end of the year 9999, past which no date can be written.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct About {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

#[derive(Debug)]
struct Watcher {
    sandbox: String,
    line: Line,
    channel: Arc<tokio::sync::Mutex<Channel>>,
}

/// The watches that are polled, by their ids. Between polls, a channel's window holds the changes.
#[derive(Debug, Default)]
pub struct Watchers(Mutex<HashMap<String, Watcher>>);

impl Watchers {
    /// Less those whose sandboxes have gone.
    fn living(&self) -> MutexGuard<'_, HashMap<String, Watcher>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, watcher| watcher.line.is_connected());
        all
    }
}

pub fn ask(user: Option<&str>, path: &str, task: FileTask) -> Result<Ask, Failure> {
    let to = if let FileTask::Move { to } = &task { to.as_str() } else { "" };
    if [path, to, user.unwrap_or_default()].iter().any(|text| text.len() >= MAX_PATH || text.contains('\0')) {
        return Err(Failure::invalid(format!("a path must be under {MAX_PATH} bytes, with no NUL")));
    }
    Ok(Ask::File { user: user.map(String::from), path: path.into(), task })
}

pub fn name_of(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

fn describe(entry: &Entry) -> Value {
    let kind = match entry.is_dir {
        Some(true) => "FILE_TYPE_DIRECTORY",
        Some(false) if entry.target.is_some() || FileType::from_raw_mode(entry.mode).is_file() => {
            "FILE_TYPE_FILE"
        }
        Some(false) => "FILE_TYPE_UNSPECIFIED",
        None => "FILE_TYPE_SYMLINK",
    };
    let first = if entry.target.is_some() {
        'L'
    } else if entry.is_dir == Some(true) {
        'd'
    } else {
        '-'
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(at, letter)| if entry.mode << at & 0o400 == 0 { '-' } else { letter });
    let mut described = json!({
        "name": name_of(entry), "path": entry.path, "type": kind, "size": entry.size.to_string(), "mode": entry.mode & 0o777,
        "permissions": std::iter::once(first).chain(bits).collect::<String>(), "owner": entry.owner, "group": entry.group,
        "modifiedTime": humantime::format_rfc3339_micros(UNIX_EPOCH + entry.modified.min(LATEST)).to_string(),
        "metadata": entry.metadata,
    });
    if let Some(target) = &entry.target {
        (described["symlinkTarget"], described["isSymlink"]) = (json!(target), json!(true));
    }
    described
}

fn change(tell: Tell) -> Option<Value> {
    let Tell::Change { name, kind, entry } = tell else { return None };
    let mut event = json!({"name": name, "type": format!("EVENT_TYPE_{kind:?}").to_uppercase()});
    entry.inspect(|entry| event["entry"] = describe(entry));
    Some(event)
}

pub async fn call(call: &Call, method: &str, request: &[u8]) -> Result<Response, Failure> {
    let (about, Visit { caller, line, resident }) = (parse::<About>(request)?, &call.visit);
    let open = |task| ask(call.user.as_deref(), &about.path, task).map(|ask| line.open(ask));
    let watcher = || {
        let all = caller.watchers.living();
        let found = all
            .get(&about.watcher_id)
            .filter(|watcher| watcher.sandbox == resident.id)
            .map(|watcher| Arc::clone(&watcher.channel));
        found.ok_or_else(|| {
            Failure::new(StatusCode::NOT_FOUND, "there is no such watcher; a pause ends them all")
        })
    };
    let mut channel = match method {
        "Stat" => open(FileTask::Stat)?,
        "MakeDir" => open(FileTask::MakeDir)?,
        "Move" => open(FileTask::Move { to: about.destination.clone() })?,
        "Remove" if about.path.is_empty() => {
            return Err(Failure::invalid("`path` is empty; name what is to be removed"));
        }
        "Remove" => open(FileTask::Remove)?,
        "ListDir" => return list(open(FileTask::List { depth: about.depth })?).await,
        "CreateWatcher" => {
            let (id, channel) = (flashpan_audit::new_id(), start_watch(call, &about).await?);
            let mut all = caller.watchers.living();
            if all.values().filter(|watcher| watcher.sandbox == resident.id).count() >= MAX_WATCHERS {
                return Err(Failure::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    format!("the sandbox has {MAX_WATCHERS} watchers; stop one"),
                ));
            }
            all.insert(
                id.clone(),
                Watcher {
                    sandbox: resident.id.clone(),
                    line: line.clone(),
                    channel: Arc::new(channel.into()),
                },
            );
            return Ok(Json(json!({"watcherId": id})).into_response());
        }
        "GetWatcherEvents" => return poll(&mut *watcher()?.lock().await).await,
        "RemoveWatcher" => {
            watcher().map(|_| caller.watchers.living().remove(&about.watcher_id))?;
            return Ok(Json(json!({})).into_response());
        }
        _ => return Err(connect::unimplemented()),
    };
    Ok(Json(match next_tell(&mut channel).await? {
        Some(Tell::Entry(entry)) => json!({"entry": describe(&entry)}),
        _ => json!({}),
    })
    .into_response())
}

/// Streamed, so that a large listing takes no memory here. A failure after its first entry cuts it short.
async fn list(mut channel: Channel) -> Result<Response, Failure> {
    let first = next_tell(&mut channel).await?;
    let pieces =
        futures_util::stream::try_unfold((channel, Some(first), 0), async |(mut channel, next, count)| {
            let (Some(next), start) = (next, if count == 0 { r#"{"entries":["# } else { "" }) else {
                return Ok(None);
            };
            let Some(Tell::Entry(entry)) = next else {
                return Ok(Some((format!("{start}]}}"), (channel, None, count))));
            };
            anyhow::ensure!(count < MAX_LISTED, "the agent sent more than it may");
            let (piece, next) = (
                format!("{}{}", if count == 0 { start } else { "," }, describe(&entry)),
                next_tell(&mut channel).await?,
            );
            Ok(Some((piece, (channel, Some(next), count + 1))))
        });
    Ok(([(header::CONTENT_TYPE, "application/json")], Body::from_stream(pieces)).into_response())
}

async fn start_watch(call: &Call, about: &About) -> Result<Channel, Failure> {
    let task = FileTask::Watch { recursive: about.recursive, entries: about.include_entry };
    Ok(call.visit.line.ask(ask(call.user.as_deref(), &about.path, task)?).await?)
}

async fn poll(channel: &mut Channel) -> Result<Response, Failure> {
    // A mark of its own, since an earlier poll may have left before the answer to its mark.
    let (mut events, mut bytes, mark) = (Vec::new(), 0, flashpan_host::random::<1>());
    // A watch that has failed says so below.
    drop(tokio::time::timeout(flashpan_host::scaled_timeout(1), channel.input().send(&mark)).await);
    while bytes < MAX_POLLED_BYTES
        && let Some(tell) = next_tell(channel).await?.filter(|tell| *tell != Tell::CaughtUp(mark[0]))
    {
        let event = change(tell);
        bytes += event.as_ref().map_or(64, |event| event.to_string().len());
        events.extend(event);
    }
    Ok(Json(json!({"events": events})).into_response())
}

pub async fn watch(call: &Call, about: About, events: &Events) -> Result<(), Failure> {
    let mut channel = start_watch(call, &about).await?;
    events.send(json!({"start": {}})).await;
    while let Event::Reply(Reply::Resident(tell)) = channel.next().await? {
        events.send(json!({"filesystem": change(tell)})).await;
    }
    Ok(())
}
