//! Moves a run's files into its sandbox's workspace, and the files that it asked for back out.

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::Sandbox;
use flashpan_backend::agent::{Channel, ChannelEvent};
use flashpan_host::scaled_timeout;
use flashpan_protocol::{CollectRequest, Reply, Request, WorkspacePath, is_executable};
use flashpan_types::policy::{MAX_COLLECTED_BYTES, MAX_COLLECTED_FILES, RunSpec};
use tokio::time::{Instant, timeout, timeout_at};

/// `CollectedFiles` holds the paths and contents of files that came out of a workspace.
#[derive(Debug, Default)]
pub(crate) struct CollectedFiles {
    pub files: Vec<(WorkspacePath, Vec<u8>)>,
    /// Some files matched and were left out.
    pub truncated: bool,
}

/// Sends the code and the other files, and returns the channels on which the agent will acknowledge them.
pub(crate) async fn send_files(sandbox: &Sandbox, spec: &RunSpec) -> Result<Vec<Channel>> {
    let mut pending_writes = Vec::new();
    for (path, content) in spec.files() {
        let executable = is_executable(content);
        let mut write = sandbox.agent.open(Request::Write { path: path.clone(), executable });
        timeout(scaled_timeout(60), write.send(content)).await.context("sending the files")??;
        write.input().end();
        pending_writes.push(write);
    }
    Ok(pending_writes)
}

/// Fetches the files that match any of the glob `patterns`.
pub(crate) async fn collect_files(sandbox: &Sandbox, patterns: &[String]) -> Result<CollectedFiles> {
    if patterns.is_empty() {
        return Ok(CollectedFiles::default());
    }
    let mut channel = sandbox.agent.open(Request::Collect(CollectRequest {
        patterns: patterns.to_vec(),
        max_files: MAX_COLLECTED_FILES,
        max_bytes: MAX_COLLECTED_BYTES,
    }));
    let deadline = Instant::now() + scaled_timeout(60);
    let mut files: Vec<(WorkspacePath, Vec<u8>)> = Vec::new();
    let mut total_bytes = 0;
    loop {
        let event = timeout_at(deadline, channel.next()).await.context("collecting files")??;
        match (event, files.last_mut()) {
            (ChannelEvent::Reply(Reply::File { path }), _) => files.push((path, Vec::new())),
            (ChannelEvent::Data(_, bytes), Some((_, content))) => {
                total_bytes += bytes.len() as u64;
                content.extend(bytes);
            }
            (ChannelEvent::Reply(Reply::Collected { truncated }), _) => {
                return Ok(CollectedFiles { files, truncated });
            }
            _ => bail!("the agent answered out of turn"),
        }
        ensure!(
            files.len() <= MAX_COLLECTED_FILES && total_bytes <= MAX_COLLECTED_BYTES,
            "the agent sent more than it was asked for"
        );
    }
}
