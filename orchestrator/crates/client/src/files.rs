//! Reading, writing and listing a sandbox's files.

use std::io;

use futures_util::Stream;
use reqwest::{Body, Method};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::{PendingRequest, percent_encode, streamed_body};
use crate::error::{Result, none_if_not_found};
use crate::response::{MAX_MESSAGE_BYTES, ResponseBody};
use crate::sandbox::{ENVD_PORT, RemoteSandbox};

/// A `RemoteEntry` describes a file, a directory or a link. The guest chooses every field, so none is trusted.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RemoteEntry {
    pub name: String,
    /// The absolute path.
    pub path: String,
    /// For a link, this is the type of its target.
    #[serde(rename = "type")]
    file_type: String,
    /// Protobuf's JSON writes a 64-bit number as a string.
    size: Value,
    pub mode: u32,
    /// A link's target, which is absolute and resolved unless it leads nowhere.
    pub symlink_target: Option<String>,
}

impl RemoteEntry {
    /// Returns whether this is a directory, or a link to one.
    pub fn is_dir(&self) -> bool {
        self.file_type == "FILE_TYPE_DIRECTORY"
    }

    /// Returns whether this is a regular file, or a link to one.
    pub fn is_file(&self) -> bool {
        self.file_type == "FILE_TYPE_FILE"
    }

    /// Returns the size in bytes.
    pub fn size(&self) -> u64 {
        self.size.as_u64().or_else(|| self.size.as_str()?.parse().ok()).unwrap_or(0)
    }
}

/// The response to `Stat` has `entry`, and the response to `ListDir` has `entries`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct FilesystemResponse {
    entry: RemoteEntry,
    entries: Vec<RemoteEntry>,
}

impl RemoteSandbox {
    /// Describes what is at `path`, or returns `None` if nothing is.
    pub async fn stat(&self, path: &str) -> Result<Option<RemoteEntry>> {
        let result = self.call_filesystem("Stat", json!({"path": path})).await;
        Ok(none_if_not_found(result)?.map(|response| response.entry))
    }

    /// Lists one directory, without its subdirectories' contents.
    pub async fn list_dir(&self, path: &str) -> Result<Vec<RemoteEntry>> {
        Ok(self.call_filesystem("ListDir", json!({"path": path, "depth": 1})).await?.entries)
    }

    /// Makes a directory and its parents, unless it exists.
    pub async fn make_dir(&self, path: &str) -> Result<()> {
        match self.call_filesystem("MakeDir", json!({"path": path})).await {
            Err(error) if !error.has_code("already_exists") => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts to read a file.
    pub async fn read_file(&self, path: &str) -> Result<ResponseBody> {
        self.file_request(Method::GET, path).send().await
    }

    /// Writes a file, making its parents and replacing any file that was there.
    pub async fn write_file(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.upload(path, content.into()).await
    }

    /// Writes a file as [`RemoteSandbox::write_file`] does, without holding all of it in memory.
    pub async fn write_file_from(
        &self,
        path: &str,
        chunks: impl Stream<Item = io::Result<Vec<u8>>> + Send + Sync + 'static,
    ) -> Result<()> {
        self.upload(path, streamed_body(chunks)).await
    }

    async fn upload(&self, path: &str, content: Body) -> Result<()> {
        let request = self.file_request(Method::POST, path).body("application/octet-stream", content);
        request.send().await?.read_to_end(MAX_MESSAGE_BYTES).await?;
        Ok(())
    }

    async fn call_filesystem(&self, method: &str, body: Value) -> Result<FilesystemResponse> {
        self.call_envd(&format!("/filesystem.Filesystem/{method}"), body).await
    }

    fn file_request(&self, method: Method, path: &str) -> PendingRequest<'_> {
        let mut target = format!("/files?path={}", percent_encode(path));
        if let Some(user) = &self.user {
            target += &format!("&username={}", percent_encode(user));
        }
        self.service_request(method, ENVD_PORT, &target)
    }
}
