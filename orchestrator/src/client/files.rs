//! A sandbox's files.

use anyhow::Result;
use axum::body::Body;
use hyper::Method;
use hyper::http::request::Builder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, ENVD_PORT, Refused, Sandbox, escape, found};

/// Every field is the guest's word.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    /// Absolute.
    pub path: String,
    /// Of a link's target.
    r#type: String,
    /// Protobuf's JSON has it as a string.
    size: Value,
    pub mode: u32,
    /// Absolute and resolved, unless it leads nowhere.
    pub symlink_target: Option<String>,
}

impl Entry {
    pub fn is_dir(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }

    pub fn is_file(&self) -> bool {
        self.r#type == "FILE_TYPE_FILE"
    }

    pub fn size(&self) -> u64 {
        self.size.as_u64().or_else(|| self.size.as_str()?.parse().ok()).unwrap_or(0)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply {
    entry: Entry,
    entries: Vec<Entry>,
}

impl Sandbox {
    pub async fn stat(&self, path: &str) -> Result<Option<Entry>> {
        let reply = found(self.call::<Reply>("/filesystem.Filesystem/Stat", json!({"path": path})).await)?;
        Ok(reply.map(|reply| reply.entry))
    }

    pub async fn list_dir(&self, path: &str) -> Result<Vec<Entry>> {
        Ok(self
            .call::<Reply>("/filesystem.Filesystem/ListDir", json!({"path": path, "depth": 1}))
            .await?
            .entries)
    }

    /// With its parents, unless it is there.
    pub async fn make_dir(&self, path: &str) -> Result<()> {
        match self.call::<Value>("/filesystem.Filesystem/MakeDir", json!({"path": path})).await {
            Err(error) if error.downcast_ref().is_some_and(|it: &Refused| it.code == "already_exists") => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    pub async fn read(&self, path: &str) -> Result<Answer> {
        self.client.send(self.file_request(Method::GET, path), Body::empty()).await
    }

    /// Makes its parents, and replaces what was there.
    pub async fn write(&self, path: &str, content: Body) -> Result<()> {
        let request =
            self.file_request(Method::POST, path).header("content-type", "application/octet-stream");
        self.client.send(request, content).await?.whole().await.map(drop)
    }

    fn file_request(&self, method: Method, path: &str) -> Builder {
        let user = self.user.as_deref().map(|user| format!("&username={}", escape(user))).unwrap_or_default();
        self.request(method, ENVD_PORT, &format!("/files?path={}{user}", escape(path)))
    }
}
