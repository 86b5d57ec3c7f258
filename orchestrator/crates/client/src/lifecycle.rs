//! Making, listing, pausing, forking and killing long-lived sandboxes.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use flashpan_host::scaled_timeout;
use reqwest::Method;
use serde_json::{Value, json};

use crate::client::{ApiClient, percent_encode};
use crate::error::{ApiFamily, ClientError, Result, none_if_not_found, printable};
use crate::response::ResponseBody;
use crate::sandbox::RemoteSandbox;

const MAX_PAGES: usize = 1000;

/// A creation waits this long for the server, which may have to build both an image and a guest kernel.
const PREPARING_SECONDS: u32 = 1800;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

/// A `CreatedSandbox` is a new sandbox, with all that the server said about it.
#[derive(Debug)]
pub struct CreatedSandbox {
    pub sandbox: RemoteSandbox,
    /// The server's whole response, which includes the sandbox's tokens.
    pub description: Value,
}

/// A `ListFilter` chooses the sandboxes to list.
#[derive(Debug)]
pub struct ListFilter {
    /// `running` or `paused`; by default both are listed.
    pub state: Option<String>,
    pub image: Option<String>,
    /// The labels that a sandbox must have, by name and value.
    pub metadata: Vec<(String, String)>,
}

/// `Resumed` says how much of a sandbox came back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resumed {
    WithProcesses,
    FilesOnly,
}

/// `Losses` says when a sandbox that still exists last lost work. The times are RFC 3339 of one length, and so sort as
/// text.
#[derive(Debug, Default)]
pub struct Losses {
    /// When it last went back to a stored copy.
    pub rolled_back_at: Option<String>,
    /// When that copy was stored.
    pub rolled_back_to: Option<String>,
    /// When it last started from its files alone.
    pub rebooted_at: Option<String>,
}

/// `ForkContents` says how much of a sandbox its forks get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ForkContents {
    FilesAndProcesses,
    FilesOnly,
}

impl ApiClient {
    /// Makes the sandbox that `request` describes. If the server is preparing its image or its tier, this says
    /// so once on standard error, and waits.
    pub async fn create_sandbox(&self, request: &Value) -> Result<CreatedSandbox> {
        let deadline = Instant::now() + scaled_timeout(PREPARING_SECONDS);
        let mut has_announced_wait = false;
        loop {
            match self.request(ApiFamily::E2b, Method::POST, "/v2/sandboxes").json(request).send().await {
                Ok(body) => {
                    let description = body.json().await?;
                    return Ok(CreatedSandbox {
                        sandbox: self.described_sandbox(&description)?,
                        description,
                    });
                }
                Err(ClientError::Refused(response))
                    if response.code.ends_with("_preparing") && Instant::now() <= deadline =>
                {
                    if !has_announced_wait {
                        eprintln!("flashpan: waiting for the server: {response}");
                        has_announced_wait = true;
                    }
                    let delay = response.retry_after.unwrap_or_default();
                    tokio::time::sleep(delay.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the server's description of each sandbox that `filter` chooses, from every page.
    pub async fn list_sandboxes(&self, filter: &ListFilter) -> Result<Vec<Value>> {
        let first_page = format!("/v2/sandboxes?{}", filter.to_query());
        let mut path = first_page.clone();
        let mut sandboxes = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.request(ApiFamily::E2b, Method::GET, &path).send().await?;
            let next_token =
                page.header("x-next-token").filter(|token| !token.is_empty()).map(percent_encode);
            sandboxes.extend(page.json::<Vec<Value>>().await?);
            match next_token {
                Some(token) => path = format!("{first_page}&nextToken={token}"),
                None => return Ok(sandboxes),
            }
        }
        Err(ClientError::TooManyPages(MAX_PAGES))
    }

    fn described_sandbox(&self, description: &Value) -> Result<RemoteSandbox> {
        self.sandbox(description["sandboxID"].as_str().ok_or(ClientError::NoSandboxId)?)
    }
}

impl ListFilter {
    fn to_query(&self) -> String {
        let mut query =
            format!("state={}", percent_encode(self.state.as_deref().unwrap_or("running,paused")));
        if let Some(image) = &self.image {
            query += &format!("&template={}", percent_encode(image));
        }
        if !self.metadata.is_empty() {
            // E2B's encoding escapes each part, then the whole, and then that as a query's value.
            let encode_pair =
                |(name, value): &(String, String)| percent_encode(name) + "=" + &percent_encode(value);
            let pairs: Vec<_> = self.metadata.iter().map(encode_pair).collect();
            query += &format!("&metadata={}", percent_encode(&percent_encode(&pairs.join("&"))));
        }
        query
    }
}

impl RemoteSandbox {
    /// Returns whether the server has this sandbox, running or paused.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.send_if_exists(Method::GET).await?.is_some())
    }

    /// Returns when the sandbox last lost work, or `None` if there is no such sandbox.
    pub async fn losses(&self) -> Result<Option<Losses>> {
        let Some(response) = self.send_if_exists(Method::GET).await? else { return Ok(None) };
        let description: Value = response.json().await?;
        let time = |name: &str| description[name].as_str().map(printable);
        Ok(Some(Losses {
            rolled_back_at: time("rolledBackAt"),
            rolled_back_to: time("rolledBackTo"),
            rebooted_at: time("rebootedAt"),
        }))
    }

    /// Kills the sandbox, and returns false if it had ended already.
    pub async fn kill(&self) -> Result<bool> {
        Ok(self.send_if_exists(Method::DELETE).await?.is_some())
    }

    /// Pauses the sandbox, unless it is paused already.
    pub async fn pause(&self) -> Result<()> {
        match self.post_action("pause", json!({})).await {
            Err(error) if !error.has_code("already_paused") => Err(error),
            _ => Ok(()),
        }
    }

    /// Resumes the sandbox if it is paused, and has it run for at least `seconds`.
    pub async fn resume(&self, seconds: u32) -> Result<Resumed> {
        let response: Value = self.post_action("connect", json!({"timeout": seconds})).await?.json().await?;
        Ok(if response["memoryKept"] == false { Resumed::FilesOnly } else { Resumed::WithProcesses })
    }

    /// Keeps the sandbox's end at least `seconds` away, for as long as this future is polled.
    pub async fn keep_alive(&self, seconds: u32) -> Infallible {
        let interval = Duration::from_secs(seconds.into()) / 5;
        loop {
            // The next renewal may do better, and a sandbox that has gone is noticed by whoever uses it.
            let _ = tokio::time::timeout(interval * 2, self.renew(seconds)).await;
            tokio::time::sleep(interval).await;
        }
    }

    /// Starts `count` copies of the sandbox, which live for `seconds`. Each fork fails separately.
    pub async fn fork(
        &self,
        count: u8,
        seconds: u32,
        contents: ForkContents,
    ) -> Result<Vec<Result<RemoteSandbox>>> {
        let mut body = json!({"count": count, "timeout": seconds});
        if contents == ForkContents::FilesOnly {
            body["memory"] = false.into();
        }
        let forks: Vec<Value> = self.post_action("fork", body).await?.json().await?;
        let read_fork = |fork: &Value| match fork["error"]["message"].as_str().or(fork["error"].as_str()) {
            Some(reason) => Err(ClientError::ForkFailed(printable(reason))),
            None => self.client.described_sandbox(&fork["sandbox"]),
        };
        Ok(forks.iter().map(read_fork).collect())
    }

    /// Extends the sandbox's life. It neither shortens that nor undoes someone's pause.
    async fn renew(&self, seconds: u32) -> Result<()> {
        if let Some(description) = self.send_if_exists(Method::GET).await?
            && description.json::<Value>().await?["state"] == "running"
        {
            self.resume(seconds).await?;
        }
        Ok(())
    }

    async fn post_action(&self, action: &str, body: Value) -> Result<ResponseBody> {
        let path = format!("/sandboxes/{}/{action}", self.id());
        self.client.request(ApiFamily::E2b, Method::POST, &path).json(&body).send().await
    }

    /// Sends a request to the sandbox's own path, and returns `None` if there is no such sandbox.
    async fn send_if_exists(&self, method: Method) -> Result<Option<ResponseBody>> {
        let path = format!("/sandboxes/{}", self.id());
        none_if_not_found(self.client.request(ApiFamily::E2b, method, &path).send().await)
    }
}
