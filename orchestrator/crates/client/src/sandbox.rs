//! The handle to a long-lived sandbox, and how requests are addressed to the services inside it.

use base64::prelude::*;
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::{ApiClient, PendingRequest};
use crate::error::{ApiFamily, ClientError, Result};

/// E2B's daemon for files and processes, envd, is addressed by this port.
pub(crate) const ENVD_PORT: u16 = 49983;

/// A `RemoteSandbox` is a long-lived sandbox on a server, with the user that calls on it act as.
#[derive(Debug, Clone)]
pub struct RemoteSandbox {
    pub(crate) client: ApiClient,
    id: String,
    /// `None` stands for the sandbox's default user.
    pub(crate) user: Option<String>,
}

/// Returns whether `text` has the form of a sandbox's id, which makes it safe in a URL's path.
pub fn is_sandbox_id(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

impl ApiClient {
    /// Returns a handle to the sandbox with this id, without asking the server.
    pub fn sandbox(&self, id: &str) -> Result<RemoteSandbox> {
        if !is_sandbox_id(id) {
            return Err(ClientError::InvalidSandboxId(id.into()));
        }
        Ok(RemoteSandbox { client: self.clone(), id: id.into(), user: None })
    }
}

impl RemoteSandbox {
    /// Returns the sandbox's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Makes later calls act as `user`, or with `None` as the sandbox's default user.
    pub fn with_user(self, user: Option<String>) -> RemoteSandbox {
        RemoteSandbox { user, ..self }
    }

    /// Starts a request to the service on `port` inside the sandbox.
    pub(crate) fn service_request(&self, method: Method, port: u16, path: &str) -> PendingRequest<'_> {
        let request = self
            .client
            .request(ApiFamily::E2b, method, path)
            .header("e2b-sandbox-id", &self.id)
            .header("e2b-sandbox-port", port);
        match &self.user {
            Some(user) => request
                .header("authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:")))),
            None => request,
        }
    }

    /// Calls one of envd's unary methods.
    pub(crate) async fn call_envd<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        self.service_request(Method::POST, ENVD_PORT, path).json(&body).send().await?.json().await
    }
}
