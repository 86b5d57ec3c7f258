//! Making, listing, pausing, forking and killing sandboxes.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use axum::body::Body;
use flashpan_host::{last_lines, scaled_timeout};
use hyper::Method;
use serde_json::{Value, json};

use super::{Answer, Client, Refused, Sandbox, escape, found};

const MAX_PAGES: usize = 1000;

/// An image and a guest kernel may both have to be built.
const PREPARING_SECONDS: u32 = 1800;

impl Client {
    /// Waits for an image or a tier that the server is preparing. Also gives the server's whole answer.
    pub async fn create(&self, wanted: &Value) -> Result<(Sandbox, Value)> {
        let (deadline, mut has_told) = (Instant::now() + scaled_timeout(PREPARING_SECONDS), false);
        loop {
            let refused: Refused =
                match self.send_json(self.request(Method::POST, "/v2/sandboxes"), wanted).await {
                    Ok(answer) => {
                        let made = answer.json().await?;
                        return Ok((self.described(&made)?, made));
                    }
                    Err(error) => error.downcast()?,
                };
            if !refused.code.ends_with("_preparing") || Instant::now() > deadline {
                bail!(refused);
            } else if !std::mem::replace(&mut has_told, true) {
                eprintln!("flashpan: waiting for the server: {refused}");
            }
            let wait = refused.retry_after.unwrap_or_default();
            tokio::time::sleep(wait.clamp(Duration::from_millis(250), Duration::from_secs(2))).await;
        }
    }

    /// From every page.
    pub async fn list(
        &self,
        state: Option<&str>,
        image: Option<&str>,
        metadata: &[(String, String)],
    ) -> Result<Vec<Value>> {
        // E2B's encoding: each part, then the whole, then again as a query's value.
        let pairs: Vec<_> = metadata.iter().map(|(key, value)| escape(key) + "=" + &escape(value)).collect();
        let metadata = (!pairs.is_empty()).then(|| escape(&pairs.join("&")));
        let (mut listed, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let query: Vec<_> = [
                ("state", state.or(Some("running,paused"))),
                ("template", image),
                ("metadata", metadata.as_deref()),
                ("nextToken", token.as_deref()),
            ]
            .into_iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", escape(value?))))
            .collect();
            let request = self.request(Method::GET, &format!("/v2/sandboxes?{}", query.join("&")));
            let page = self.send(request, Body::empty()).await?;
            token = page.header("x-next-token").filter(|token| !token.is_empty()).map(String::from);
            listed.extend(page.json::<Vec<Value>>().await?);
            if token.is_none() {
                return Ok(listed);
            }
        }
        bail!("the list has more than {MAX_PAGES} pages; narrow it with a filter")
    }

    fn described(&self, made: &Value) -> Result<Sandbox> {
        self.sandbox(
            made["sandboxID"].as_str().context("the server named no sandbox; check that it is Flashpan's")?,
        )
    }
}

impl Sandbox {
    async fn control(&self, action: &str, body: Value) -> Result<Answer> {
        let request = self.client.request(Method::POST, &format!("/sandboxes/{}/{action}", self.id));
        self.client.send_json(request, &body).await
    }

    /// `None` if there is no such sandbox.
    async fn ask(&self, method: Method) -> Result<Option<Answer>> {
        let request = self.client.request(method, &format!("/sandboxes/{}", self.id));
        found(self.client.send(request, Body::empty()).await)
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.ask(Method::GET).await?.is_some())
    }

    /// False if it had ended already.
    pub async fn kill(&self) -> Result<bool> {
        Ok(self.ask(Method::DELETE).await?.is_some())
    }

    /// One that is paused already stays so.
    pub async fn pause(&self) -> Result<()> {
        match self.control("pause", json!({})).await {
            Err(error) if error.downcast_ref().is_some_and(|it: &Refused| it.code == "already_paused") => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// Has it running for at least that long. False if it came back from its files alone.
    pub async fn resume(&self, seconds: u32) -> Result<bool> {
        let resumed: Value = self.control("connect", json!({"timeout": seconds})).await?.json().await?;
        Ok(resumed["memoryKept"] != false)
    }

    /// Keeps its end at least `seconds` away, for as long as this is polled.
    pub async fn keep_alive(&self, seconds: u32) -> Infallible {
        let interval = Duration::from_secs(seconds.into()) / 5;
        loop {
            // The next may do better, and a sandbox that has gone is noticed by whoever uses it.
            let _ = tokio::time::timeout(interval * 2, self.renew(seconds)).await;
            tokio::time::sleep(interval).await;
        }
    }

    /// Neither shortens its life nor undoes someone's pause.
    async fn renew(&self, seconds: u32) -> Result<()> {
        if let Some(detail) = self.ask(Method::GET).await?
            && detail.json::<Value>().await?["state"] == "running"
        {
            self.resume(seconds).await?;
        }
        Ok(())
    }

    /// Each fork fails separately.
    pub async fn fork(&self, count: u8, seconds: u32, files_only: bool) -> Result<Vec<Result<Sandbox>>> {
        let mut body = json!({"count": count, "timeout": seconds});
        if files_only {
            body["memory"] = false.into();
        }
        let forks: Vec<Value> = self.control("fork", body).await?.json().await?;
        let read = |fork: &Value| match fork["error"]["message"].as_str().or(fork["error"].as_str()) {
            Some(why) => Err(anyhow!(last_lines(why.as_bytes(), 20))),
            None => self.client.described(&fork["sandbox"]),
        };
        Ok(forks.iter().map(read).collect())
    }
}
