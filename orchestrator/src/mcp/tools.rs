//! What each tool does. `tools.json` describes them to the model.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use flashpan_server::text::whole_characters;
use serde::Deserialize;
use serde_json::{Value, json};

use super::keeper::Keeper;
use super::reply::{MAX_IMAGE, Reply, image_type};
use crate::client::Sandbox;
use crate::client::interpreter::Output;
use crate::client::process::{Ending, Event, Launch};
use crate::terminal::one_line;

pub const MAX_SECONDS: u32 = 3600;

pub static DESCRIPTIONS: LazyLock<Vec<Value>> =
    LazyLock::new(|| serde_json::from_str(include_str!("tools.json")).expect("it is valid"));

pub struct Tools {
    pub keeper: Arc<Keeper>,
    /// For a call that names no timeout.
    pub seconds: u32,
    pub max_output: usize,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "name", content = "arguments", rename_all = "snake_case", deny_unknown_fields)]
enum Call {
    RunCode { code: String, language: Option<String>, timeout: Option<f64> },
    RunCommand { command: String, cwd: Option<String>, timeout: Option<f64> },
    ReadFile { path: String, offset: Option<u64> },
    WriteFile { path: String, content: String, encoding: Option<Encoding> },
    ListFiles { path: Option<String> },
    ResetSandbox {},
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Utf8,
    Base64,
}

impl Tools {
    /// Failures are results too, so that the model sees them. Dropping it stops what it runs.
    pub async fn call(&self, name: &str, arguments: Value) -> Value {
        let mut reply = Reply::new(self.max_output);
        if let Err(error) = self.try_call(name, arguments, &mut reply).await {
            reply.fail(format!("{error:#}").chars().take(4096).collect::<String>());
        }
        reply.into_result()
    }

    async fn try_call(&self, name: &str, arguments: Value, reply: &mut Reply) -> Result<()> {
        let call = serde_json::from_value(json!({"name": name, "arguments": arguments}))
            .context("the arguments do not fit the tool's schema")?;
        let seconds = match call {
            Call::ResetSandbox {} => {
                reply.note("The sandbox was discarded. The next call gets a fresh one.");
                return self.keeper.reset().await;
            }
            Call::RunCode { timeout: Some(seconds), .. }
            | Call::RunCommand { timeout: Some(seconds), .. } => seconds,
            _ => self.seconds.into(),
        };
        ensure!(
            seconds > 0.0 && seconds <= MAX_SECONDS.into(),
            "give a timeout above 0 and up to {MAX_SECONDS}"
        );
        let (sandbox, limit) = (self.keeper.sandbox().await?, Duration::from_secs_f64(seconds));
        match tokio::time::timeout(limit, self.perform(call, &sandbox, limit, reply)).await {
            Ok(Err(_)) if self.keeper.has_lost(&sandbox).await => {
                bail!(
                    "The sandbox has ended, and its files and variables are lost. The next call gets a fresh one."
                )
            }
            Ok(outcome) => outcome,
            Err(_) => bail!(timed_out(limit)),
        }
    }

    async fn perform(&self, call: Call, sandbox: &Sandbox, limit: Duration, reply: &mut Reply) -> Result<()> {
        match call {
            Call::RunCode { code, language, .. } => {
                run_code(sandbox, &code, language.as_deref().unwrap_or("python"), reply).await
            }
            Call::RunCommand { command, cwd, .. } => {
                // No login shell, whose profile could not run where the policy forbids new processes.
                let argv = vec!["/bin/bash".into(), "-c".into(), command];
                run_command(sandbox, Launch { argv, cwd, timeout: Some(limit), ..Launch::default() }, reply)
                    .await
            }
            Call::ReadFile { path, offset } => {
                read_file(sandbox, &path, offset.unwrap_or(0), self.max_output, reply).await
            }
            Call::WriteFile { path, content, encoding } => {
                let bytes = match encoding {
                    Some(Encoding::Base64) => {
                        BASE64_STANDARD.decode(content).context("content is not base64")?
                    }
                    Some(Encoding::Utf8) | None => content.into_bytes(),
                };
                let done = format!("Wrote {} bytes.", bytes.len());
                sandbox.write(&path, bytes.into()).await.map(|()| reply.note(done))
            }
            Call::ListFiles { path } => list_files(sandbox, path.as_deref().unwrap_or("."), reply).await,
            Call::ResetSandbox {} => Ok(()),
        }
    }
}

fn timed_out(limit: Duration) -> String {
    format!(
        "Stopped at the timeout of {} s. Give a longer `timeout`, or do less at once.",
        limit.as_secs_f64()
    )
}

async fn run_code(sandbox: &Sandbox, code: &str, language: &str, reply: &mut Reply) -> Result<()> {
    let mut cell = sandbox.run_code(code, language).await?;
    loop {
        match cell.next().await? {
            Output::Stdout { text } | Output::Stderr { text } => reply.write(text.as_bytes()),
            Output::Result { text, markdown, png, jpeg } => match (png.or(jpeg), markdown.or(text)) {
                (Some(image), _) => {
                    // Notebooks' base64 may be broken into lines.
                    reply.add_image(&BASE64_STANDARD.decode(image.replace('\n', "")).unwrap_or_default());
                }
                (None, Some(text)) => reply.write_line(&text),
                (None, None) => {}
            },
            Output::Error { name, value, traceback } => {
                reply.write_line(&traceback);
                if !(traceback.contains(&name) && traceback.contains(&value)) {
                    reply.write_line(&format!("{name}: {value}"));
                }
                reply.is_error = true;
            }
            Output::TooLarge => reply.write_line("[an output of over 32 MiB left out]"),
            Output::Other => {}
            Output::EndOfExecution => return Ok(()),
        }
    }
}

async fn run_command(sandbox: &Sandbox, launch: Launch, reply: &mut Reply) -> Result<()> {
    let limit = launch.timeout.unwrap_or_default();
    let mut process = sandbox.start(launch).await?;
    let ending = loop {
        match process.next().await? {
            Event::Output(_, bytes) => reply.write(&bytes),
            Event::Ended(ending) => break ending,
        }
    };
    match ending {
        Ending::Code(0) => {}
        Ending::Code(code) => reply.fail(format!("Exit code {code}.")),
        Ending::TimedOut => reply.fail(timed_out(limit)),
    }
    Ok(())
}

async fn read_file(
    sandbox: &Sandbox,
    path: &str,
    offset: u64,
    max_text: usize,
    reply: &mut Reply,
) -> Result<()> {
    let (mut content, mut bytes, mut to_skip) = (sandbox.read(path).await?, Vec::new(), offset);
    let is_image = |bytes: &[u8]| offset == 0 && image_type(bytes).is_some();
    while bytes.len() <= if is_image(&bytes) { MAX_IMAGE } else { max_text }
        && let Some(chunk) = content.chunk().await?
    {
        let skipped = to_skip.min(chunk.len() as u64);
        to_skip -= skipped;
        bytes.extend_from_slice(&chunk[usize::try_from(skipped)?..]);
    }
    if is_image(&bytes) {
        reply.add_image(&bytes);
        return Ok(());
    }
    if bytes.len() > max_text {
        bytes.truncate(whole_characters(&bytes[..max_text]));
        reply.note(format!("There is more; continue with offset {}.", offset + bytes.len() as u64));
    }
    if bytes.contains(&0) {
        *reply = Reply::new(max_text);
        bail!("This is neither text nor an image; examine it with run_code or run_command.");
    }
    reply.write(&bytes);
    Ok(())
}

async fn list_files(sandbox: &Sandbox, path: &str, reply: &mut Reply) -> Result<()> {
    let entries = sandbox.list_dir(path).await?;
    if entries.is_empty() {
        reply.note("The directory is empty.");
    }
    for entry in entries {
        reply.write_line(&one_line(&match &entry.symlink_target {
            Some(target) => format!("{} -> {target}", entry.name),
            None if entry.is_dir() => format!("{}/", entry.name),
            None => format!("{} ({} bytes)", entry.name, entry.size()),
        }));
    }
    Ok(())
}
