//! Requests to the agent of a running long-lived sandbox.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::{AgentHandle, Channel, ChannelEvent};
use flashpan_egress::EgressFilter;
use flashpan_host::scaled_timeout;
use flashpan_protocol::long_lived::{LongLivedReply, LongLivedRequest, MAX_COMMANDS, MAX_LABEL_BYTES};
use flashpan_protocol::{Reply, Request};
use tokio::time::timeout;

use super::plan::InstanceSpec;

/// A `SandboxConnection` leads straight to one instance's agent, without waiting for the sandbox's state driver.
#[derive(Debug, Clone)]
pub struct SandboxConnection {
    pub(super) agent: AgentHandle,
    /// The egress proxy's record of the instance's traffic, if the instance is connected to the proxy.
    pub(super) egress_filter: Option<Arc<EgressFilter>>,
    pub(super) spec: Arc<InstanceSpec>,
    pub(super) eviction_cause: Arc<OnceLock<&'static str>>,
}

/// Returns the agent's next message on `channel`, or `None` once the agent has answered `Done` or `Started`. It waits
/// for at most two minutes.
pub async fn next_message(channel: &mut Channel) -> Result<Option<LongLivedReply>> {
    let event = timeout(scaled_timeout(120), channel.next())
        .await
        .context("the sandbox did not answer in time")??;
    match event {
        ChannelEvent::Reply(Reply::LongLived(message)) => Ok(Some(message)),
        ChannelEvent::Reply(Reply::Done | Reply::Started) => Ok(None),
        _ => bail!("the agent answered out of turn"),
    }
}

impl SandboxConnection {
    /// Returns false once the instance has been destroyed, or its agent has been lost.
    pub fn is_connected(&self) -> bool {
        self.agent.is_connected()
    }

    /// Returns why the server has stored the sandbox and ended this instance, if it has. A new call wakes the sandbox.
    pub fn eviction_cause(&self) -> Option<&'static str> {
        self.eviction_cause.get().copied()
    }

    /// Gives the instance up. Its open channels fail with `why`.
    pub(super) fn disconnect(&self, why: &str) {
        self.agent.disconnect(why);
    }

    /// Sends a request on a new channel. The channel fails at once while the agent is far behind with its reading.
    pub fn open(&self, request: LongLivedRequest) -> Channel {
        self.agent.open_unless_backlogged(Request::LongLived(request))
    }

    /// Sends a request, and returns its channel once the agent has answered `Done` or `Started`.
    pub async fn request(&self, request: LongLivedRequest) -> Result<Channel> {
        let mut channel = self.open(request);
        ensure!(next_message(&mut channel).await?.is_none(), "the agent answered out of turn");
        Ok(channel)
    }

    /// Sends a request, and returns the one message that answers it.
    pub(super) async fn query(&self, request: LongLivedRequest) -> Result<LongLivedReply> {
        next_message(&mut self.open(request)).await?.context("the agent did not answer")
    }

    /// Returns the pid and the label of each running command.
    pub async fn commands(&self) -> Result<Vec<(u32, String)>> {
        let mut channel = self.open(LongLivedRequest::ListCommands);
        let mut commands = Vec::new();
        while let Some(LongLivedReply::Running { pid, label }) = next_message(&mut channel).await? {
            ensure!(
                commands.len() < MAX_COMMANDS && label.len() <= MAX_LABEL_BYTES,
                "the agent sent more than it may"
            );
            commands.push((pid, label));
        }
        Ok(commands)
    }

    /// Writes to a command's standard input, and returns when the command has taken all of it.
    pub async fn write_stdin(&self, pid: u32, bytes: &[u8]) -> Result<()> {
        let mut channel = self.open(LongLivedRequest::WriteInput { pid });
        channel.send(bytes).await?;
        channel.input().end();
        channel.expect(&Reply::Done).await
    }
}
