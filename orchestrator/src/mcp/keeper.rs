//! The one sandbox: made at its first use, kept alive, replaced when it is lost, and killed at the end.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::scaled_timeout;
use flashpan_types::policy::Tier;
use serde_json::Value;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::private::PrivateServer;
use crate::client::{Client, Sandbox};

/// Enough for a sandbox that is being made, and not for an image that is being built.
const LAST_CREATION: Duration = Duration::from_secs(1);

pub enum Source {
    Url(String),
    Private { tier: Option<Tier>, config: Option<PathBuf> },
}

pub struct Keeper {
    source: Source,
    wanted: Value,
    linger: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    client: Option<Client>,
    server: Option<PrivateServer>,
    kept: Option<Kept>,
    is_closed: bool,
}

struct Kept {
    sandbox: Sandbox,
    renewals: JoinHandle<Infallible>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.renewals.abort();
    }
}

impl Keeper {
    pub fn new(source: Source, wanted: Value, linger: u32) -> Keeper {
        Keeper { source, wanted, linger, state: Mutex::default() }
    }

    /// On a task of its own, so that a cancelled call neither loses a sandbox nor restarts a long set-up.
    pub async fn sandbox(self: &Arc<Self>) -> Result<Sandbox> {
        let keeper = Arc::clone(self);
        let (_present, mut caller) = oneshot::channel::<()>();
        let get = async move {
            let mut state = tokio::select! {
                state = keeper.state.lock() => state,
                _ = &mut caller => bail!("the call was cancelled"),
            };
            keeper.get(&mut state).await
        };
        tokio::spawn(get).await?
    }

    async fn get(&self, state: &mut State) -> Result<Sandbox> {
        ensure!(!state.is_closed, "the MCP server is stopping");
        if let Some(kept) = &state.kept {
            return Ok(kept.sandbox.clone());
        }
        if state.server.take_if(PrivateServer::has_ended).is_some() {
            state.client = None;
        }
        let client = match (&state.client, &self.source) {
            (Some(client), _) => client,
            (None, Source::Url(url)) => state.client.insert(Client::connect(url, None).await?),
            (None, Source::Private { tier, config }) => {
                let (server, client) = PrivateServer::start(*tier, config.as_deref()).await?;
                state.server = Some(server);
                state.client.insert(client)
            }
        };
        let (sandbox, _) = client.create(&self.wanted).await.context("no sandbox could be made")?;
        let (renewed, linger) = (sandbox.clone(), self.linger);
        let renewals = tokio::spawn(async move { renewed.keep_alive(linger).await });
        state.kept = Some(Kept { sandbox: sandbox.clone(), renewals });
        Ok(sandbox)
    }

    /// After a failure: whether the sandbox has gone, in which case the next call gets a new one.
    pub async fn has_lost(&self, sandbox: &Sandbox) -> bool {
        let is_unknown = matches!(timeout(scaled_timeout(5), sandbox.exists()).await, Ok(Ok(false)));
        let mut state = self.state.lock().await;
        let is_lost = is_unknown || state.server.as_mut().is_some_and(PrivateServer::has_ended);
        state.kept.take_if(|kept| is_lost && kept.sandbox.id == sandbox.id);
        is_lost
    }

    pub async fn reset(&self) -> Result<()> {
        // Held throughout, so that changes to shares are back before the next sandbox copies them.
        self.state.lock().await.kill().await
    }

    pub async fn close(&self) -> Result<()> {
        let Ok(mut state) = timeout(LAST_CREATION, self.state.lock()).await else { return Ok(()) };
        state.is_closed = true;
        let killed = state.kill().await;
        if let Some(server) = state.server.take() {
            timeout(scaled_timeout(60), server.stop()).await.context("the private server did not stop")??;
        }
        killed
    }
}

impl State {
    async fn kill(&mut self) -> Result<()> {
        let Some(sandbox) = self.kept.take().map(|kept| kept.sandbox.clone()) else { return Ok(()) };
        let killed =
            timeout(scaled_timeout(120), sandbox.kill()).await.unwrap_or_else(|late| Err(late.into()));
        killed.map(drop).context("the sandbox could not be killed, and is left to time out")
    }
}
