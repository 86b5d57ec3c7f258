//! `flashpan run` on the server that `FLASHPAN_URL` names.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::store::home::Home;
use flashpan_host::{detached, http_client, is_loopback, last_lines, setting};
use flashpan_protocol::Stream;
use flashpan_server::ErrorBody;
use flashpan_server::wire::{ExecuteRequest, ExecuteResult, StreamEvent};
use rustix::event::{PollFd, PollFlags};

use super::printer::Printer;

const MAX_STDIN: u64 = 64 << 20;

/// The largest output, escaped as JSON in both the stream and the result, is below this.
const MAX_ANSWER: u64 = 2 << 30;

pub async fn run(
    url: String,
    mut request: ExecuteRequest,
    passthrough: Option<Printer>,
) -> Result<ExecuteResult> {
    let key = key_for(&url)?;
    request.stdin = Some(whole_stdin().await?);
    detached(move || call(&url, &key, &request, passthrough)).await
}

/// A terminal counts as empty.
pub async fn whole_stdin() -> Result<String> {
    detached(|| {
        let (mut text, wait) = (String::new(), Duration::from_secs(2).try_into()?);
        if io::stdin().is_terminal() {
            return Ok(text);
        } else if rustix::event::poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], Some(&wait))? == 0 {
            eprintln!("flashpan: waiting for standard input to end; if there is none, add `</dev/null`");
        }
        let limited = "input for a server, or for validation, must be UTF-8 and at most 64 MiB";
        io::stdin().take(MAX_STDIN + 1).read_to_string(&mut text).context(limited)?;
        ensure!(text.len() as u64 <= MAX_STDIN, limited);
        Ok(text)
    })
    .await
}

fn call(
    url: &str,
    key: &str,
    request: &ExecuteRequest,
    passthrough: Option<Printer>,
) -> Result<ExecuteResult> {
    let response = http_client()
        .post(format!("{}/execute", url.trim_end_matches('/')))
        .header("authorization", format!("Bearer {key}"))
        .header("accept", "application/x-ndjson")
        .content_type("application/json")
        .send(serde_json::to_vec(request)?)
        .with_context(|| {
            format!("no answer from {url}; start the server, correct FLASHPAN_URL, or unset it to run here")
        })?;
    let answer = accepted(response)?;
    for line in BufReader::new(answer.take(MAX_ANSWER)).lines() {
        let (stream, chunk) =
            match serde_json::from_str(&line?).with_context(|| format!("{url} is no Flashpan server"))? {
                StreamEvent::Stdout(chunk) => (Stream::Main, chunk),
                StreamEvent::Stderr(chunk) => (Stream::Stderr, chunk),
                StreamEvent::Result(result) => return Ok(*result),
                StreamEvent::Error(refusal) => bail!(last_lines(refusal.message.as_bytes(), 20)),
            };
        if let Some(printer) = &passthrough {
            printer.send((stream, chunk.into_bytes()?))?;
        }
    }
    bail!("the server hung up before the result")
}

#[derive(Debug, thiserror::Error)]
#[error("the server answered {0}{1}")]
pub struct Refused(pub hyper::StatusCode, pub String);

/// The body, unless the answer is a refusal.
pub fn accepted(response: hyper::Response<ureq::Body>) -> Result<impl Read> {
    let (status, answer) = (response.status(), response.into_body().into_reader());
    ensure!(status != 401, Refused(status, "; set FLASHPAN_API_KEY to its key".into()));
    if !status.is_success() {
        let refusal = serde_json::from_reader(answer.take(1 << 20)).map(|refusal: ErrorBody| refusal.message);
        bail!(Refused(status, format!(": {}", last_lines(refusal.unwrap_or_default().as_bytes(), 20))));
    }
    Ok(answer)
}

/// The local server's key is offered to no other host.
pub fn key_for(url: &str) -> Result<String> {
    let has_scheme = url.starts_with("http://") || url.starts_with("https://");
    ensure!(
        has_scheme,
        "FLASHPAN_URL or --url must start with http:// or https://, as in http://127.0.0.1:8787"
    );
    if let Some(key) = setting("FLASHPAN_API_KEY") {
        return Ok(key);
    }
    let url: hyper::Uri = url.parse().context("FLASHPAN_URL or --url is no URL")?;
    let key = if is_loopback(&url) { Home::open()?.key()? } else { None };
    key.context("there is no key for that server; set FLASHPAN_API_KEY")
}
