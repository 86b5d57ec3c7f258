//! Running cells of code in stateful interpreters.
//!
//! Each context is a command in the sandbox that runs one of the kernels in `images/kernels/`. A cell goes to the kernel
//! as NUL-terminated fields: an id, a count of variables, those variables, and the code. The kernel answers with lines
//! of ASCII JSON, between a `begin` and an `end` line that carry the id.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use flashpan_backend::agent::{AgentError, Channel, ChannelEvent};
use flashpan_host::{lock, random, scaled_timeout};
use flashpan_protocol::long_lived::{
    CommandSignal, LongLivedReply, LongLivedRequest, SpawnRequest, StdioMode,
};
use flashpan_protocol::{ExitReason, FailureKind, Reply, Stream};
use flashpan_types::policy::{InvalidRequest, check_command, quote};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::connection::{SandboxConnection, next_message};
use super::handle::LongLivedSandbox;
pub use super::interpreter_context::{InterpreterContext, InterpreterLanguage};
use super::state::Amendment;
use crate::error::RuntimeError;
use crate::quota::Permit;

const MAX_LINE_BYTES: usize = 33 << 20;

/// A kernel's command is labelled with this, followed by its context's id.
const LABEL_PREFIX: &str = "context ";

/// A `CodeCell` is a piece of code to run in an interpreter context, as in a notebook.
#[derive(Debug)]
pub struct CodeCell {
    pub context: InterpreterContext,
    pub code: String,
    /// Variables that are set for this cell.
    pub env: BTreeMap<String, String>,
}

/// A `CellOutput` is one thing that a running cell produces.
#[derive(Debug)]
pub enum CellOutput {
    Data(Stream, Vec<u8>),
    /// A result, an error or the count of executions, as one line of JSON. The permit accounts for its memory.
    Json(String, Option<Permit>),
    End,
}

/// A `CellEnd` says how a cell that its kernel ran to the end has gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum CellEnd {
    Succeeded,
    Raised,
}

impl CodeCell {
    /// Returns a cell, or refuses code or variables that cannot be sent to a kernel.
    pub fn new(
        context: InterpreterContext,
        code: String,
        env: BTreeMap<String, String>,
    ) -> Result<CodeCell, InvalidRequest> {
        if code.contains('\0') {
            return Err(InvalidRequest::new("invalid_field", "`code` has a NUL byte; write it as an escape"));
        }
        check_command(&[], &env)?;
        Ok(CodeCell { context, code, env })
    }

    /// Returns the cell as a kernel reads it.
    fn encode(&self, cell_id: &str) -> String {
        let variables: String = self.env.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
        format!("{cell_id}\0{}\0{variables}{}\0", self.env.len(), self.code)
    }
}

impl LongLivedSandbox {
    /// Returns the sandbox's interpreter contexts, each language's default one first.
    pub fn contexts(&self) -> Vec<InterpreterContext> {
        InterpreterLanguage::ALL
            .into_iter()
            .map(InterpreterLanguage::default_context)
            .chain(self.record().contexts.clone())
            .collect()
    }

    /// Returns the context with this id.
    pub fn context(&self, id: &str) -> Result<InterpreterContext, RuntimeError> {
        let found = self.contexts().into_iter().find(|context| context.id == id);
        found.ok_or_else(|| RuntimeError::NotFound("context", quote(id)))
    }

    /// Returns the context that cells in `language` run in unless they name another.
    pub fn default_context(&self, language: InterpreterLanguage) -> InterpreterContext {
        language.default_context()
    }

    /// Adds a context, and returns it.
    pub async fn add_context(
        &self,
        language: InterpreterLanguage,
        cwd: Option<String>,
    ) -> Result<InterpreterContext, RuntimeError> {
        let context = InterpreterContext { id: flashpan_audit::new_id(), language, cwd };
        self.amend(Amendment::AddContext(context.clone())).await?;
        Ok(context)
    }

    /// Kills a context's kernel, so that its next cell starts afresh. With `remove`, the context is removed too.
    pub async fn reset_context(&self, connection: &SandboxConnection, id: &str, remove: bool) -> Result<()> {
        if remove {
            self.amend(Amendment::RemoveContext(id.into())).await?;
            lock(&self.context_locks).remove(id);
        }
        if let Some(pid) = find_kernel(connection, id).await? {
            connection.request(LongLivedRequest::Signal { pid, signal: CommandSignal::Kill }).await?;
        }
        Ok(())
    }

    /// Runs a cell once its context is free, and sends what it produces to `outputs`. Closing `outputs` interrupts the
    /// cell. Results in transit are counted against `budget`. An error means that the sandbox has gone.
    pub async fn run_cell(
        &self,
        connection: &SandboxConnection,
        cell: CodeCell,
        outputs: &mpsc::Sender<CellOutput>,
        budget: Permit,
    ) -> Result<()> {
        let context_lock = Arc::clone(lock(&self.context_locks).entry(cell.context.id.clone()).or_default());
        let _running = tokio::select! {
            guard = context_lock.lock() => guard,
            () = outputs.closed() => return Ok(()),
        };
        let started = Instant::now();
        let result = match self.run_in_kernel(connection, cell, outputs, budget).await {
            Err(error) if !connection.is_connected() => return Err(error),
            result => result,
        };
        // Sending fails only once the caller has hung up.
        if !matches!(result, Ok(CellEnd::Succeeded)) {
            let denials = self.explain_failure(started).await;
            if !denials.is_empty() {
                let _ = outputs.send(CellOutput::Data(Stream::Stderr, denials.into_bytes())).await;
            }
        }
        if let Err(error) = result {
            let _ = outputs.send(interpreter_error(error)).await;
        }
        let _ = outputs.send(CellOutput::End).await;
        Ok(())
    }

    /// Sends a cell to its kernel and follows it to its end. A kernel that fails is killed.
    async fn run_in_kernel(
        &self,
        connection: &SandboxConnection,
        cell: CodeCell,
        outputs: &mpsc::Sender<CellOutput>,
        budget: Permit,
    ) -> Result<CellEnd> {
        let digest = flashpan_audit::sha256_hex(&cell.code);
        self.audit.record("cell", json!({"language": cell.context.language, "code_sha256": digest}))?;
        let Kernel { pid, channel } = self.attach_kernel(connection, &cell.context).await?;
        let cell_id = hex::encode(random::<8>());
        let request = cell.encode(&cell_id);
        let mut reader = KernelReader {
            channel,
            cell_id,
            has_begun: false,
            end: CellEnd::Succeeded,
            partial_line: String::new(),
            budget,
        };
        let result = tokio::select! {
            result = reader.read_to_end(outputs) => result,
            never = send_cell(connection, pid, &request) => match never {},
            result = interrupt_on_hang_up(connection, pid, outputs) => result.map(|never| match never {}),
        };
        if result.is_err() {
            // The kernel may be gone already.
            let _ = timeout(
                scaled_timeout(10),
                connection.request(LongLivedRequest::Signal { pid, signal: CommandSignal::Kill }),
            )
            .await;
        }
        result
    }

    /// Follows the output of a context's kernel, after starting the kernel if it is not running.
    async fn attach_kernel(
        &self,
        connection: &SandboxConnection,
        context: &InterpreterContext,
    ) -> Result<Kernel> {
        if let Some(pid) = find_kernel(connection, &context.id).await? {
            let mut channel = connection.open(LongLivedRequest::Follow { pid });
            match next_message(&mut channel).await {
                Ok(_) => return Ok(Kernel { pid, channel }),
                // It has just ended.
                Err(error)
                    if matches!(
                        error.downcast_ref(),
                        Some(AgentError { blame: FailureKind::NotFound, .. })
                    ) => {}
                Err(error) => return Err(error),
            }
        }
        let command = SpawnRequest {
            argv: context.language.kernel_argv(),
            env: BTreeMap::new(),
            user: None,
            cwd: context.cwd.clone(),
            stdio: StdioMode::Interpreter,
            lifetime: None,
            label: format!("{LABEL_PREFIX}{}", context.id),
        };
        let mut channel = self.spawn(connection, command)?;
        let Some(LongLivedReply::Spawned { pid, .. }) = next_message(&mut channel).await? else {
            bail!("the agent answered out of turn")
        };
        Ok(Kernel { pid, channel })
    }
}

/// A `Kernel` is a running interpreter, and the channel that carries its output.
struct Kernel {
    pid: u32,
    channel: Channel,
}

/// Returns the pid of a context's kernel, if that is running.
async fn find_kernel(connection: &SandboxConnection, context_id: &str) -> Result<Option<u32>> {
    let commands = connection.commands().await?;
    let kernel = commands.into_iter().find(|(_, label)| label.strip_prefix(LABEL_PREFIX) == Some(context_id));
    Ok(kernel.map(|(pid, _)| pid))
}

/// Writes a cell to its kernel, and then never returns. A kernel that does not take the cell has died, and the reader
/// of its output reports that.
async fn send_cell(connection: &SandboxConnection, pid: u32, request: &str) -> Infallible {
    let _ = connection.write_stdin(pid, request.as_bytes()).await;
    std::future::pending().await
}

/// Interrupts the kernel once nobody takes its `outputs`, and fails if it is still being polled ten seconds later.
async fn interrupt_on_hang_up(
    connection: &SandboxConnection,
    pid: u32,
    outputs: &mpsc::Sender<CellOutput>,
) -> Result<Infallible> {
    outputs.closed().await;
    // A kernel that is still starting, or has yet to begin the cell, would miss a single signal.
    for _ in 0..5 {
        connection.request(LongLivedRequest::Signal { pid, signal: CommandSignal::Interrupt }).await?;
        tokio::time::sleep(scaled_timeout(2)).await;
    }
    bail!("it would not be interrupted")
}

/// Returns a failure of the kernel itself, in the form of an error that a cell raised.
fn interpreter_error(error: anyhow::Error) -> CellOutput {
    const NAME: &str = "InterpreterError";
    let value = match error.downcast() {
        Ok(AgentError { message, .. }) => message,
        Err(other) => format!("{other:#}"),
    };
    let line =
        json!({"type": "error", "name": NAME, "value": value, "traceback": format!("{NAME}: {value}")});
    CellOutput::Json(line.to_string(), None)
}

/// A `KernelReader` turns what a kernel writes into the outputs of one cell.
struct KernelReader {
    channel: Channel,
    cell_id: String,
    /// Until the cell has begun, the kernel's lines are left over from a cell that nobody waited for.
    has_begun: bool,
    end: CellEnd,
    partial_line: String,
    /// It holds the size of `partial_line`.
    budget: Permit,
}

/// `LineHeader` holds the fields that say what one of a kernel's lines is.
#[derive(Deserialize)]
struct LineHeader {
    #[serde(rename = "type")]
    kind: String,
    id: Option<String>,
}

impl KernelReader {
    /// Passes the cell's outputs on until it ends. It goes on reading once nobody takes them.
    async fn read_to_end(&mut self, outputs: &mpsc::Sender<CellOutput>) -> Result<CellEnd> {
        loop {
            match self.channel.next().await? {
                ChannelEvent::Data(stream, bytes) => {
                    let _ = outputs.send(CellOutput::Data(stream, bytes)).await;
                }
                ChannelEvent::Reply(Reply::LongLived(LongLivedReply::InterpreterMessage(text))) => {
                    for piece in text.split_inclusive('\n') {
                        match self.push(piece)? {
                            Some(CellOutput::End) => return Ok(self.end),
                            Some(output) => {
                                let _ = outputs.send(output).await;
                            }
                            None => {}
                        }
                    }
                }
                ChannelEvent::Reply(Reply::LongLived(LongLivedReply::Ended { reason, .. })) => {
                    let how = match reason {
                        ExitReason::Signal(9) => "was killed, perhaps for its memory".into(),
                        ExitReason::Signal(signal) => format!("died of signal {signal}"),
                        ExitReason::Code(code) => format!("exited with {code}"),
                    };
                    bail!("the interpreter {how}; its state is lost, and the next cell starts a new one")
                }
                ChannelEvent::Reply(_) => bail!("the agent answered out of turn"),
            }
        }
    }

    /// Adds a piece of a line, and returns the output that the line stands for once it is complete.
    fn push(&mut self, piece: &str) -> Result<Option<CellOutput>> {
        ensure!(
            self.partial_line.len() + piece.len() <= MAX_LINE_BYTES,
            "a result exceeds 32 MiB; write it to a file"
        );
        ensure!(
            self.budget.try_grow(piece.len()),
            "the server is holding too many large results; retry shortly"
        );
        self.partial_line.push_str(piece);
        if !piece.ends_with('\n') {
            return Ok(None);
        }
        let mut line = std::mem::take(&mut self.partial_line);
        line.pop();
        let permit = self.budget.split_off();
        // Clients split lines at more characters than JSON does.
        let is_plain = line.starts_with('{') && line.bytes().all(|byte| (b' '..=0x7f).contains(&byte));
        let Some(LineHeader { kind, id }) = serde_json::from_str(&line).ok().filter(|_| is_plain) else {
            return Ok(None);
        };
        let has_cell_id = id.as_ref() == Some(&self.cell_id);
        self.has_begun |= has_cell_id;
        if self.has_begun && kind == "error" {
            self.end = CellEnd::Raised;
        }
        Ok(match kind.as_str() {
            "end" if has_cell_id => Some(CellOutput::End),
            "result" | "error" | "number_of_executions" if self.has_begun => {
                Some(CellOutput::Json(line, Some(permit)))
            }
            _ => None,
        })
    }
}
