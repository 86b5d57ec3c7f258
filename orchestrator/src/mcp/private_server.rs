//! Starting and stopping the `flashpan serve --private` that `flashpan mcp` uses when it is given no URL.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use flashpan_client::ApiClient;
use flashpan_types::policy::Tier;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

const MAX_ADDRESS_BYTES: u64 = 4096;

/// A `PrivateServer` is a child process. It stops when its input ends, so it cannot outlive this process however that dies.
pub struct PrivateServer(Child);

/// A `ServerAddress` is the one line that the server prints when it is ready.
#[derive(Deserialize)]
struct ServerAddress {
    url: String,
    key: String,
}

impl PrivateServer {
    /// Starts the server, waits until it is ready, and returns it with a client of it.
    pub async fn start(tier: Option<Tier>, config: Option<&Path>) -> Result<(PrivateServer, ApiClient)> {
        // This path holds even if an upgrade has replaced the file.
        let mut command = std::process::Command::new("/proc/self/exe");
        // One sandbox needs no pool.
        command.arg0("flashpan").args(["serve", "--private", "--pool", "0"]);
        if let Some(tier) = tier {
            command.arg(format!("--tier={tier}"));
        }
        if let Some(config) = config {
            command.arg("--config").arg(config);
        }
        // MCP clients end by killing the whole process group, which would leave the server no time to clear up.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut server = PrivateServer(Command::from(command).spawn().context("starting a private server")?);

        let stdout = server.0.stdout.take().context("it has no output")?;
        let mut line = String::new();
        BufReader::new(stdout.take(MAX_ADDRESS_BYTES)).read_line(&mut line).await?;
        let ServerAddress { url, key } = serde_json::from_str(&line).ok().context(
            "the private server did not start; this MCP server's log says why, and `flashpan doctor` gives the cure",
        )?;
        Ok((server, ApiClient::direct_with_key(&url, &key)?))
    }

    /// Returns whether the server's process has exited.
    pub fn has_exited(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Asks the server to stop, and waits until it has.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.0.stdin.take());
        self.0.wait().await?;
        Ok(())
    }
}

impl Drop for PrivateServer {
    /// Terminates a server that was not asked to stop: while it is setting up, it does not watch its input. A
    /// child that has been reaped has no id.
    fn drop(&mut self) {
        let pid = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        if let Some(pid) = pid
            && self.0.stdin.is_some()
        {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}
