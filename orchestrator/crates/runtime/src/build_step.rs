//! Runs one `RUN` of an image's build, in a sandbox of the image so far.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::agent::ChannelEvent;
use flashpan_backend::{CommandRequest, OutputSink, Sandbox, SandboxSpec, Stdin, TenantId};
use flashpan_host::scaled_timeout;
use flashpan_image::Image;
use flashpan_protocol::{ExitReason, Reply, Request};
use flashpan_types::Status;
use flashpan_types::policy::{Denial, Limits, NetworkPolicy, Tier};
use tokio::time::timeout;

use crate::memory_monitor::MemoryMonitor;
use crate::proxy::Proxy;
use crate::tiers::Tiers;

/// `BuildSandboxes` describes the sandboxes that the steps of one build run in.
#[derive(Debug)]
pub struct BuildSandboxes<'a> {
    /// This is the build's id in the audit log.
    pub id: &'a str,
    pub tenant: TenantId,
    pub tier: Tier,
    pub limits: &'a Limits,
    pub network: &'a NetworkPolicy,
    pub proxy: &'a Proxy,
    pub memory_monitor: &'a Arc<MemoryMonitor>,
}

/// A `BuildStep` is a step that has ended, with the sandbox that still holds its changes.
#[derive(Debug)]
pub struct BuildStep {
    pub status: Status,
    pub ending: ExitReason,
    pub denials: Vec<Denial>,
    sandbox: Sandbox,
}

/// `LayerTooLarge` is the error for a step whose changes exceed the limit on its layer.
#[derive(Debug, thiserror::Error)]
#[error("{}; --max-size-mib raises the limit", Self::PROBLEM)]
pub struct LayerTooLarge;

impl LayerTooLarge {
    /// This is the message without its advice, for a caller who has no command line.
    pub const PROBLEM: &str = "the step's files are too large";
}

impl BuildSandboxes<'_> {
    /// Runs `argv` in a new sandbox of `image`.
    pub async fn run(
        &self,
        tiers: &Tiers,
        image: Image,
        argv: Vec<String>,
        output: OutputSink<'_>,
    ) -> Result<BuildStep> {
        let spec = SandboxSpec {
            limits: self.limits.clone(),
            network: !self.network.allow.is_empty(),
            ..SandboxSpec::default()
        };
        let tenant = tiers.backends.tenant(&self.tenant);
        let mut sandbox = tiers.backends.open(tenant, self.tier, Some(image)).await?.create(&spec).await?;
        self.memory_monitor.watch(&mut sandbox, self.id);
        let mut proxy_session = None;
        if spec.network {
            proxy_session = Some(self.proxy.connect(&mut sandbox, self.id, self.network).await?);
        }
        let result = sandbox
            .run_command(CommandRequest::unrestricted(argv, self.limits), Stdin::EMPTY, output)
            .await?;
        let denials = match proxy_session {
            Some(session) => session.finish().await.0,
            None => Vec::new(),
        };
        Ok(BuildStep { status: result.status, ending: result.exit.reason, denials, sandbox })
    }
}

impl BuildStep {
    /// Writes the step's changes as a layer's tar of at most `max_bytes`. The layer is no more trusted than any other.
    pub async fn export(self, mut layer: impl Write, max_bytes: u64) -> Result<()> {
        let mut channel = self.sandbox.agent.open(Request::ExportLayer);
        let mut written = 0;
        loop {
            match timeout(scaled_timeout(120), channel.next()).await.context("the sandbox has stalled")?? {
                ChannelEvent::Data(_, bytes) => {
                    written += bytes.len() as u64;
                    ensure!(written <= max_bytes, LayerTooLarge);
                    layer.write_all(&bytes)?;
                }
                ChannelEvent::Reply(Reply::Collected { .. }) => return Ok(()),
                ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
            }
        }
    }
}
