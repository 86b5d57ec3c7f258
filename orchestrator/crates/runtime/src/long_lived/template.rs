//! A template's start and ready commands, which run when a sandbox is created from it.

use std::collections::BTreeMap;
use std::time::Duration;

use flashpan_backend::SandboxImage;
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_host::scaled_timeout;
use flashpan_protocol::long_lived::{LongLivedReply, LongLivedRequest, SpawnRequest, StdioMode};
use flashpan_protocol::{ExitReason, Reply};
use flashpan_types::policy::InvalidRequest;
use tokio::time::timeout;

use super::connection::{SandboxConnection, next_message};
use super::handle::LongLivedSandbox;
use crate::error::RuntimeError;

const READY_INTERVAL: Duration = Duration::from_millis(100);

/// Runs the image's start command, and then its ready command until that succeeds. Most images have neither.
pub async fn start(sandbox: &LongLivedSandbox, image: &SandboxImage) -> Result<(), RuntimeError> {
    let Some(connection) = sandbox.connection() else { return Ok(()) };
    let script = |label| image.label(label).filter(|script| !script.is_empty());
    if let Some(script) = script("flashpan.start") {
        let mut command = spawn_script(sandbox, &connection, script)?;
        if let Err(error) = next_message(&mut command).await {
            return Err(InvalidRequest::new("template_failed", format!("its start command: {error}")).into());
        }
    }
    let Some(script) = script("flashpan.ready") else { return Ok(()) };
    let late = "the template's ready command did not succeed within 50 s; correct it, or its start command";
    timeout(scaled_timeout(50), wait_until_ready(sandbox, &connection, script))
        .await
        .map_err(|_| InvalidRequest::new("template_failed", late))?
}

async fn wait_until_ready(
    sandbox: &LongLivedSandbox,
    connection: &SandboxConnection,
    script: &str,
) -> Result<(), RuntimeError> {
    loop {
        let mut command = spawn_script(sandbox, connection, script)?;
        if let Some(port) = awaited_port(script)
            && connection.request(LongLivedRequest::Connect { port }).await.is_ok()
        {
            return Ok(());
        }
        if wait_for_end(&mut command).await? == ExitReason::Code(0) {
            return Ok(());
        }
        tokio::time::sleep(READY_INTERVAL).await;
    }
}

/// Returns the port, if `script` is the one that E2B's `wait_for_port` writes. That script needs `ss`, which few images
/// have, so the port is also dialled.
fn awaited_port(script: &str) -> Option<u16> {
    script.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#)?.strip_suffix(r#")" ]"#)?.parse().ok()
}

fn spawn_script(
    sandbox: &LongLivedSandbox,
    connection: &SandboxConnection,
    script: &str,
) -> Result<Channel, RuntimeError> {
    let command = SpawnRequest {
        argv: ["/bin/bash", "-l", "-c", script].map(String::from).into(),
        env: BTreeMap::new(),
        user: None,
        cwd: None,
        stdio: StdioMode::Pipes { input: false },
        lifetime: None,
        label: String::new(),
    };
    sandbox.spawn(connection, command)
}

async fn wait_for_end(command: &mut Channel) -> Result<ExitReason, RuntimeError> {
    loop {
        let event = command.next().await.map_err(RuntimeError::SandboxFailed)?;
        if let ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Ended { reason, .. })) = event {
            return Ok(reason);
        }
    }
}
