//! What each tool does. `tools.json` describes the tools to the model.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use flashpan_client::{CodeOutput, RemoteExit, RemoteProcessEvent, RemoteProcessSpec, RemoteSandbox};
use flashpan_host::scaled_timeout;
use flashpan_server::text::complete_utf8_len;
use rmcp::model::{CallToolResult, JsonObject, Tool};
use serde::Deserialize;
use serde_json::json;

use super::session_sandbox::SessionSandbox;
use super::tool_output::{MAX_IMAGE_BYTES, ToolOutput, image_type};
use crate::console::neutraliser::one_line;

/// A call may ask for a timeout of up to this many seconds.
pub const MAX_TIMEOUT_SECONDS: u32 = 3600;

const MAX_ERROR_CHARACTERS: usize = 4096;

/// These are the tools as `tools/list` gives them.
pub static TOOL_DESCRIPTIONS: LazyLock<Vec<Tool>> =
    LazyLock::new(|| serde_json::from_str(include_str!("tools.json")).expect("tools.json is valid"));

/// Returns whether there is a tool of this name.
pub fn is_tool(name: &str) -> bool {
    TOOL_DESCRIPTIONS.iter().any(|tool| tool.name == name)
}

/// `Tools` carries out tool calls in one sandbox.
pub struct Tools {
    pub sandbox: Arc<SessionSandbox>,
    /// This applies to a call that names no timeout.
    pub default_timeout_seconds: u32,
    /// A result holds this many bytes of a guest's text.
    pub max_text_bytes: usize,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "name", content = "arguments", rename_all = "snake_case", deny_unknown_fields)]
enum ToolCall {
    RunCode { code: String, language: Option<String>, timeout: Option<f64> },
    RunCommand { command: String, cwd: Option<String>, timeout: Option<f64> },
    ReadFile { path: String, offset: Option<u64> },
    WriteFile { path: String, content: String, encoding: Option<ContentEncoding> },
    ListFiles { path: Option<String> },
    ResetSandbox {},
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ContentEncoding {
    Utf8,
    Base64,
}

impl Tools {
    /// Carries out one call. A failure is a result too, so that the model sees it. Dropping the future stops what
    /// the call runs.
    pub async fn call(&self, name: &str, arguments: JsonObject) -> CallToolResult {
        let mut output = ToolOutput::new(self.max_text_bytes);
        if let Err(error) = self.try_call(name, arguments, &mut output).await {
            output.fail(format!("{error:#}").chars().take(MAX_ERROR_CHARACTERS).collect::<String>());
        }
        output.into_result()
    }

    async fn try_call(&self, name: &str, arguments: JsonObject, output: &mut ToolOutput) -> Result<()> {
        let call = serde_json::from_value(json!({"name": name, "arguments": arguments}))
            .context("the arguments do not fit the tool's schema")?;
        if matches!(call, ToolCall::ResetSandbox {}) {
            output.add_note("The sandbox was discarded. The next call gets a fresh one.");
            return self.sandbox.reset().await;
        }
        let timeout = self.timeout_of(&call)?;
        let sandbox = self.sandbox.get().await?;
        // The server times a command, and its answer brings the last of the output.
        let grace =
            if matches!(call, ToolCall::RunCommand { .. }) { scaled_timeout(10) } else { Duration::ZERO };
        let outcome =
            tokio::time::timeout(timeout + grace, self.call_in(&sandbox, call, timeout, output)).await;
        // This comes after the call, which may be what wakes the sandbox.
        for note in self.sandbox.new_losses(&sandbox).await {
            output.add_note(note);
        }
        match outcome {
            Ok(Err(_)) if self.sandbox.forget_if_lost(&sandbox).await => {
                bail!(
                    "The sandbox has ended, and its files and variables are lost. The next call gets a fresh one."
                )
            }
            Ok(result) => result,
            Err(_) => bail!(timeout_message(timeout)),
        }
    }

    fn timeout_of(&self, call: &ToolCall) -> Result<Duration> {
        let requested = match call {
            ToolCall::RunCode { timeout, .. } | ToolCall::RunCommand { timeout, .. } => *timeout,
            _ => None,
        };
        let seconds = requested.unwrap_or(self.default_timeout_seconds.into());
        ensure!(
            seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS.into(),
            "give a timeout above 0 and up to {MAX_TIMEOUT_SECONDS}"
        );
        Ok(Duration::from_secs_f64(seconds))
    }

    async fn call_in(
        &self,
        sandbox: &RemoteSandbox,
        call: ToolCall,
        timeout: Duration,
        output: &mut ToolOutput,
    ) -> Result<()> {
        match call {
            ToolCall::RunCode { code, language, .. } => {
                run_code(sandbox, &code, language.as_deref().unwrap_or("python"), output).await
            }
            ToolCall::RunCommand { command, cwd, .. } => {
                run_command(sandbox, command, cwd, timeout, output).await
            }
            ToolCall::ReadFile { path, offset } => {
                read_file(sandbox, &path, offset.unwrap_or(0), self.max_text_bytes, output).await
            }
            ToolCall::WriteFile { path, content, encoding } => {
                write_file(sandbox, &path, content, encoding.unwrap_or(ContentEncoding::Utf8), output).await
            }
            ToolCall::ListFiles { path } => list_files(sandbox, path.as_deref().unwrap_or("."), output).await,
            // This needs no sandbox, so `try_call` has dealt with it.
            ToolCall::ResetSandbox {} => Ok(()),
        }
    }
}

fn timeout_message(timeout: Duration) -> String {
    format!(
        "Stopped at the timeout of {} s. Give a longer `timeout`, or do less at once.",
        timeout.as_secs_f64()
    )
}

async fn run_code(
    sandbox: &RemoteSandbox,
    code: &str,
    language: &str,
    output: &mut ToolOutput,
) -> Result<()> {
    let mut execution = sandbox.run_code(code, language).await?;
    loop {
        match execution.next().await? {
            CodeOutput::Stdout { text } | CodeOutput::Stderr { text } => output.write(text.as_bytes()),
            CodeOutput::Result { text, markdown, png, jpeg } => {
                if let Some(image) = png.or(jpeg) {
                    // Notebooks' base64 may be broken into lines.
                    output.add_image(&BASE64_STANDARD.decode(image.replace('\n', "")).unwrap_or_default());
                } else if let Some(text) = markdown.or(text) {
                    output.write_line(&text);
                }
            }
            CodeOutput::Error { name, value, traceback } => {
                output.write_line(&traceback);
                if !(traceback.contains(&name) && traceback.contains(&value)) {
                    output.write_line(&format!("{name}: {value}"));
                }
                output.is_error = true;
            }
            CodeOutput::TooLarge => output.write_line("[an output of over 32 MiB left out]"),
            CodeOutput::Other => {}
            CodeOutput::EndOfExecution => return Ok(()),
        }
    }
}

async fn run_command(
    sandbox: &RemoteSandbox,
    command: String,
    cwd: Option<String>,
    timeout: Duration,
    output: &mut ToolOutput,
) -> Result<()> {
    // This is no login shell, whose profile could not run where the policy forbids new processes.
    let argv = vec!["/bin/bash".into(), "-c".into(), command];
    let spec = RemoteProcessSpec { argv, cwd, timeout: Some(timeout), ..Default::default() };
    let mut process = sandbox.spawn(spec).await?;
    let exit = loop {
        match process.next().await? {
            RemoteProcessEvent::Output(_, bytes) => output.write(&bytes),
            RemoteProcessEvent::Exited(exit) => break exit,
        }
    };
    match exit {
        RemoteExit::Code(0) => {}
        RemoteExit::Code(code) => output.fail(format!("Exit code {code}.")),
        RemoteExit::TimedOut => output.fail(timeout_message(timeout)),
    }
    Ok(())
}

async fn read_file(
    sandbox: &RemoteSandbox,
    path: &str,
    offset: u64,
    max_text_bytes: usize,
    output: &mut ToolOutput,
) -> Result<()> {
    let is_image = |bytes: &[u8]| offset == 0 && image_type(bytes).is_some();
    let max_bytes = |bytes: &[u8]| if is_image(bytes) { MAX_IMAGE_BYTES } else { max_text_bytes };
    let mut content = sandbox.read_file(path).await?;
    let mut bytes = Vec::new();
    let mut left_to_skip = offset;
    // Reading goes past the limit, to learn whether there is more.
    while bytes.len() <= max_bytes(&bytes)
        && let Some(chunk) = content.chunk().await?
    {
        let skipped = left_to_skip.min(chunk.len() as u64);
        left_to_skip -= skipped;
        bytes.extend_from_slice(&chunk[usize::try_from(skipped)?..]);
    }
    if is_image(&bytes) {
        output.add_image(&bytes);
        return Ok(());
    }
    let has_more = bytes.len() > max_text_bytes;
    if has_more {
        bytes.truncate(complete_utf8_len(&bytes[..max_text_bytes]));
    }
    ensure!(
        !bytes.contains(&0),
        "This is neither text nor an image; examine it with run_code or run_command."
    );
    output.write(&bytes);
    if has_more {
        output.add_note(format!("There is more; continue with offset {}.", offset + bytes.len() as u64));
    }
    Ok(())
}

async fn write_file(
    sandbox: &RemoteSandbox,
    path: &str,
    content: String,
    encoding: ContentEncoding,
    output: &mut ToolOutput,
) -> Result<()> {
    let bytes = match encoding {
        ContentEncoding::Base64 => BASE64_STANDARD.decode(content).context("content is not base64")?,
        ContentEncoding::Utf8 => content.into_bytes(),
    };
    let length = bytes.len();
    sandbox.write_file(path, bytes).await?;
    output.add_note(format!("Wrote {length} bytes."));
    Ok(())
}

async fn list_files(sandbox: &RemoteSandbox, path: &str, output: &mut ToolOutput) -> Result<()> {
    let entries = sandbox.list_dir(path).await?;
    if entries.is_empty() {
        output.add_note("The directory is empty.");
    }
    for entry in entries {
        let line = match &entry.symlink_target {
            Some(target) => format!("{} -> {target}", entry.name),
            None if entry.is_dir() => format!("{}/", entry.name),
            None => format!("{} ({} bytes)", entry.name, entry.size()),
        };
        output.write_line(&one_line(&line));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn clients_get_every_field_of_the_descriptions() {
        let written: Value = serde_json::from_str(include_str!("tools.json")).unwrap();
        assert_eq!(json!(*TOOL_DESCRIPTIONS), written);
    }
}
