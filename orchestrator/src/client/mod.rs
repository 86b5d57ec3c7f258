//! A client of a server's long-lived sandboxes.
//!
//! It is asynchronous, unlike `remote`, because hanging up is how a cell is interrupted, and a blocking read
//! cannot be abandoned.

mod connections;
pub mod files;
pub mod interpreter;
pub mod lifecycle;
pub mod process;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::{Body, Bytes};
use flashpan_host::last_lines;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request::Builder;
use hyper::{HeaderMap, Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::connections::Connections;
use super::remote::key_for;

const ENVD_PORT: u16 = 49983;

/// For one JSON answer, frame or line.
const MAX_MESSAGE: usize = 32 << 20;

#[derive(Clone)]
pub struct Client {
    connections: Arc<Connections>,
    key: Arc<str>,
}

/// A sandbox, and the user that calls on it act as.
#[derive(Clone)]
pub struct Sandbox {
    client: Client,
    pub id: String,
    pub user: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    status: StatusCode,
    /// Flashpan's `error_code`, or Connect's `code`.
    code: String,
    message: String,
    retry_after: Option<Duration>,
}

impl Refused {
    fn new(status: StatusCode, body: &Value) -> Refused {
        let code: String = body["error_code"].as_str().or(body["code"].as_str()).unwrap_or_default().into();
        let said = last_lines(body["message"].as_str().unwrap_or_default().as_bytes(), 20);
        let message = match status {
            _ if said.is_empty() => format!("the server answered {status}; check that it is Flashpan's"),
            _ if (status == StatusCode::BAD_GATEWAY || code == "unavailable")
                && said.contains("was not found") =>
            {
                "the sandbox has ended or is paused; see `flashpan sandbox list`, then `resume` or `create`"
                    .into()
            }
            // An unknown user is a 401 too.
            StatusCode::UNAUTHORIZED if !said.contains("user") => {
                "the server refused the key; set FLASHPAN_API_KEY to its key".into()
            }
            _ => said,
        };
        Refused { status, code, message, retry_after: None }
    }
}

/// `None` in place of a 404.
fn found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(|refused: &Refused| refused.status == 404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Client {
    /// With no `key`, it takes the environment's or the local server's.
    pub async fn connect(url: &str, key: Option<String>) -> Result<Client> {
        // First, since a server that has never run has no key, and starting it is the cure for both.
        let connections = Arc::new(Connections::open(url).await?);
        Ok(Client { connections, key: key.map_or_else(|| key_for(url), Ok)?.into() })
    }

    pub fn sandbox(&self, id: &str) -> Result<Sandbox> {
        ensure!(is_id(id), "{id:?} is no sandbox's id; `flashpan sandbox list` shows them");
        Ok(Sandbox { client: self.clone(), id: id.into(), user: None })
    }

    fn request(&self, method: Method, path: &str) -> Builder {
        self.connections.request(method, path).header("x-api-key", &*self.key)
    }

    /// Any status but a success is a `Refused`.
    async fn send(&self, request: Builder, body: Body) -> Result<Answer> {
        let request = request.body(body).context("the key or the URL has a character that HTTP forbids")?;
        let (head, body) = self.connections.send(request).await?.into_parts();
        let answer = Answer { headers: head.headers, body };
        if head.status.is_success() {
            return Ok(answer);
        }
        let retry_after = answer.header("retry-after").and_then(|text| text.parse().ok());
        let bytes = answer.whole().await.unwrap_or_default();
        let body = serde_json::from_slice(&bytes)
            .unwrap_or_else(|_| serde_json::json!({"message": String::from_utf8_lossy(&bytes)}));
        Err(Refused { retry_after: retry_after.map(Duration::from_secs), ..Refused::new(head.status, &body) }
            .into())
    }

    async fn send_json(&self, request: Builder, body: &Value) -> Result<Answer> {
        self.send(request.header("content-type", "application/json"), body.to_string().into()).await
    }
}

impl Sandbox {
    /// For a service of the sandbox's own.
    fn request(&self, method: Method, port: u16, path: &str) -> Builder {
        use base64::prelude::*;
        let request = self
            .client
            .request(method, path)
            .header("e2b-sandbox-id", &self.id)
            .header("e2b-sandbox-port", port);
        match &self.user {
            Some(user) => request
                .header("authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:")))),
            None => request,
        }
    }

    /// One of envd's unary methods.
    async fn call<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        self.client.send_json(self.request(Method::POST, ENVD_PORT, path), &body).await?.json().await
    }
}

/// Dropping it hangs up.
pub struct Answer {
    headers: HeaderMap,
    body: Incoming,
}

impl Answer {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        while let Some(frame) = self.body.frame().await {
            if let Ok(bytes) = frame.map_err(|_| cut_short())?.into_data() {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            ensure!(bytes.len() + chunk.len() <= MAX_MESSAGE, "the answer exceeds 32 MiB; ask for less");
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    async fn json<T: DeserializeOwned>(self) -> Result<T> {
        parse(&self.whole().await?)
    }
}

fn cut_short() -> anyhow::Error {
    anyhow!("the answer was cut short: the sandbox ended or was paused, or the server went away")
}

/// The parser's own message could quote the guest.
fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .ok()
        .context("the answer makes no sense; check that the server is Flashpan's")
}

pub fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
