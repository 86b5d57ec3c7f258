//! A `flashpan serve --private` of this process's own.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use flashpan_types::policy::Tier;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::client::Client;

const MAX_GREETING: u64 = 4096;

/// It stops when its input ends, so it cannot outlive this process however that dies.
pub struct PrivateServer(Child);

#[derive(Deserialize)]
struct Greeting {
    url: String,
    key: String,
}

impl PrivateServer {
    pub async fn start(tier: Option<Tier>, config: Option<&Path>) -> Result<(PrivateServer, Client)> {
        // This path holds even if an upgrade has replaced the file.
        let mut command = std::process::Command::new("/proc/self/exe");
        // One sandbox needs no pool.
        command.arg0("flashpan").args(["serve", "--private", "--pool", "0"]);
        command.args(tier.map(|tier| format!("--tier={tier}")));
        command.args(config.into_iter().flat_map(|path| [Path::new("--config"), path]));
        // Clients end by killing the whole group, which would leave it no time to clear up.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = PrivateServer(Command::from(command).spawn().context("starting a private server")?);

        let (stdout, mut line) = (server.0.stdout.take().context("it has no output")?, String::new());
        BufReader::new(stdout.take(MAX_GREETING)).read_line(&mut line).await?;
        let Greeting { url, key } = serde_json::from_str(&line).ok().context(
            "the private server did not start; this MCP server's log says why, and `flashpan doctor` gives the cure",
        )?;
        Ok((server, Client::connect(&url, Some(key)).await?))
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    pub async fn stop(mut self) -> Result<()> {
        drop(self.0.stdin.take());
        Ok(self.0.wait().await.map(drop)?)
    }
}

impl Drop for PrivateServer {
    /// For one that is still setting up. A child that has been reaped has no id.
    fn drop(&mut self) {
        let pid = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        if let (Some(pid), Some(_)) = (pid, &self.0.stdin) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}
