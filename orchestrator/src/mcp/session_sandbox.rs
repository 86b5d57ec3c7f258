//! The one sandbox behind the tools: made at its first use, kept alive, replaced when it is lost, and killed at
//! the end.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_client::{ApiClient, Losses, RemoteSandbox};
use flashpan_host::scaled_timeout;
use flashpan_types::policy::Tier;
use serde_json::Value;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::private_server::PrivateServer;

/// Closing waits this long for a creation in progress. That is enough for a sandbox that is being made, and not
/// for an image that is being built.
const CREATION_GRACE: Duration = Duration::from_secs(1);

/// A `ServerChoice` says where the sandbox runs.
pub enum ServerChoice {
    Url(String),
    /// A [`PrivateServer`], started with these flags.
    Private {
        tier: Option<Tier>,
        config: Option<PathBuf>,
    },
}

/// A `SessionSandbox` owns the sandbox of one MCP connection, and the private server if there is one.
pub struct SessionSandbox {
    server: ServerChoice,
    create_request: Value,
    /// The sandbox outlives its last renewal by this long.
    linger_seconds: u32,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    client: Option<ApiClient>,
    private_server: Option<PrivateServer>,
    current: Option<RenewedSandbox>,
    is_closed: bool,
}

/// A `RenewedSandbox` is a sandbox whose timeout is renewed until this is dropped.
struct RenewedSandbox {
    sandbox: RemoteSandbox,
    renewals: JoinHandle<Infallible>,
    /// The model has been told of these losses.
    reported: Losses,
}

impl RenewedSandbox {
    fn new(sandbox: RemoteSandbox, linger_seconds: u32) -> RenewedSandbox {
        let renewed = sandbox.clone();
        RenewedSandbox {
            sandbox,
            renewals: tokio::spawn(async move { renewed.keep_alive(linger_seconds).await }),
            reported: Losses::default(),
        }
    }
}

impl Drop for RenewedSandbox {
    fn drop(&mut self) {
        self.renewals.abort();
    }
}

impl SessionSandbox {
    /// Prepares to make a sandbox with `create_request`. Nothing starts until the first use.
    pub fn new(server: ServerChoice, create_request: Value, linger_seconds: u32) -> SessionSandbox {
        SessionSandbox { server, create_request, linger_seconds, state: Mutex::default() }
    }

    /// Returns the sandbox, and makes it first if there is none. That is done on a task of its own, so that a
    /// cancelled call neither loses a sandbox nor restarts a long set-up.
    pub async fn get(self: &Arc<Self>) -> Result<RemoteSandbox> {
        let session = Arc::clone(self);
        let (_caller_is_waiting, caller_gone) = oneshot::channel::<()>();
        let task = tokio::spawn(async move {
            let mut state = tokio::select! {
                state = session.state.lock() => state,
                _ = caller_gone => bail!("the call was cancelled"),
            };
            session.get_or_create(&mut state).await
        });
        task.await?
    }

    /// Checks, after a failure, whether `sandbox` has gone. If so, the next call gets a new one.
    pub async fn forget_if_lost(&self, sandbox: &RemoteSandbox) -> bool {
        let is_unknown = matches!(timeout(scaled_timeout(5), sandbox.exists()).await, Ok(Ok(false)));
        let mut state = self.state.lock().await;
        let is_lost = is_unknown || state.private_server.as_mut().is_some_and(PrivateServer::has_exited);
        if is_lost {
            state.current.take_if(|current| current.sandbox.id() == sandbox.id());
        }
        is_lost
    }

    /// Returns a note for each kind of loss that `sandbox` has had since the last notes. If the server does not answer,
    /// they come with a later call.
    pub async fn new_losses(&self, sandbox: &RemoteSandbox) -> Vec<String> {
        let Ok(Ok(Some(losses))) = timeout(scaled_timeout(5), sandbox.losses()).await else {
            return Vec::new();
        };
        let mut state = self.state.lock().await;
        match &mut state.current {
            Some(current) if current.sandbox.id() == sandbox.id() => {
                describe_new_losses(losses, &mut current.reported)
            }
            _ => Vec::new(),
        }
    }

    /// Kills the sandbox, so that the next call gets a new one.
    pub async fn reset(&self) -> Result<()> {
        // The lock is held throughout, so that changes to shares are back before the next sandbox copies them.
        self.state.lock().await.kill_sandbox().await
    }

    /// Kills the sandbox, stops the private server, and refuses any later use.
    pub async fn close(&self) -> Result<()> {
        let Ok(mut state) = timeout(CREATION_GRACE, self.state.lock()).await else { return Ok(()) };
        state.is_closed = true;
        let killed = state.kill_sandbox().await;
        if let Some(server) = state.private_server.take() {
            timeout(scaled_timeout(60), server.stop()).await.context("the private server did not stop")??;
        }
        killed
    }

    async fn get_or_create(&self, state: &mut SessionState) -> Result<RemoteSandbox> {
        ensure!(!state.is_closed, "the MCP server is stopping");
        if let Some(current) = &state.current {
            return Ok(current.sandbox.clone());
        }
        let client = self.client(state).await?;
        let created =
            client.create_sandbox(&self.create_request).await.context("no sandbox could be made")?;
        state.current = Some(RenewedSandbox::new(created.sandbox.clone(), self.linger_seconds));
        Ok(created.sandbox)
    }

    /// Returns a client of the server. A private server is started first, if it is not running.
    async fn client(&self, state: &mut SessionState) -> Result<ApiClient> {
        if state.private_server.as_mut().is_some_and(PrivateServer::has_exited) {
            state.private_server = None;
            state.client = None;
        }
        if let Some(client) = &state.client {
            return Ok(client.clone());
        }
        let client = match &self.server {
            ServerChoice::Url(url) => ApiClient::direct(url).await?,
            ServerChoice::Private { tier, config } => {
                let (server, client) = PrivateServer::start(*tier, config.as_deref()).await?;
                state.private_server = Some(server);
                client
            }
        };
        state.client = Some(client.clone());
        Ok(client)
    }
}

impl SessionState {
    async fn kill_sandbox(&mut self) -> Result<()> {
        const FAILURE: &str = "the sandbox could not be killed, and is left to time out";
        let Some(sandbox) = self.current.take().map(|current| current.sandbox.clone()) else { return Ok(()) };
        timeout(scaled_timeout(120), sandbox.kill()).await.context(FAILURE)?.context(FAILURE)?;
        Ok(())
    }
}

/// Describes those of `losses` that are later than `reported`, and adds them to it.
fn describe_new_losses(losses: Losses, reported: &mut Losses) -> Vec<String> {
    let mut notes = Vec::new();
    if losses.rolled_back_at > reported.rolled_back_at {
        reported.rolled_back_at = losses.rolled_back_at;
        let stored_at = losses.rolled_back_to.as_deref().unwrap_or("an earlier time");
        notes.push(format!(
            "The sandbox failed, and went back to a copy stored at {stored_at}. \
             Changes to its files and variables between then and the failure are lost."
        ));
    }
    if losses.rebooted_at > reported.rebooted_at {
        reported.rebooted_at = losses.rebooted_at;
        notes.push(String::from(
            "The sandbox was restarted from its stored files. Its earlier processes and variables are lost.",
        ));
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_return_to_the_same_copy_is_described_once() {
        let mut reported = Losses::default();
        let notes = ["01:00", "01:00", "02:00", "01:00"].map(|at| {
            let rolled_back_to = Some("00:30".to_owned());
            let losses = Losses { rolled_back_at: Some(at.to_owned()), rolled_back_to, rebooted_at: None };
            describe_new_losses(losses, &mut reported).concat()
        });
        assert_eq!(notes.map(|note| note.contains("stored at 00:30")), [true, false, true, false]);
    }
}
