//! Stateful interpreters. Each context is a command that runs one of `images/kernels/`.
//!
//! A cell goes to the kernel as NUL-terminated fields: an id, a count of variables, those, and the code. The kernel
//! answers with lines of ASCII JSON, between a `begin` and an `end` that have the id.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use flashpan_backend::agent::{Channel, Event, Refused};
use flashpan_host::{random, scaled_timeout};
use flashpan_protocol::resident::{Ask, Signal, Spawn, Tell, Wiring};
use flashpan_protocol::{Blame, Ending, Reply, Stream};
use flashpan_types::policy::{InvalidRequest, check_command, quote};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Line, LongLivedSandbox, lock, next_tell};
use crate::{Error, Permit};

const MAX_CONTEXTS: usize = 32;
const MAX_LINE: usize = 33 << 20;
const LABEL: &str = "context ";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Python,
    Javascript,
    Bash,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Context {
    pub id: String,
    pub language: Language,
    /// Where commands start, if it is absent.
    pub cwd: Option<String>,
}

#[derive(Debug)]
pub struct Cell {
    pub context: Context,
    pub code: String,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug)]
pub enum Output {
    Data(Stream, Vec<u8>),
    /// A result, an error or the count of executions, as one line of JSON, with its share of the server's memory.
    Json(String, Option<Permit>),
    End,
}

impl Language {
    const ALL: [(Language, &str); 3] =
        [(Language::Python, "python"), (Language::Javascript, "javascript"), (Language::Bash, "bash")];

    pub fn named(name: Option<&str>) -> Result<Language, InvalidRequest> {
        match name.unwrap_or("python").trim().to_ascii_lowercase().as_str() {
            "python" | "python3" | "py" => Ok(Language::Python),
            "javascript" | "js" => Ok(Language::Javascript),
            "bash" | "sh" => Ok(Language::Bash),
            other => {
                let cure = "use python, javascript or bash, or run it as a command";
                Err(InvalidRequest::new(
                    "unknown_language",
                    format!("there is no interpreter for {}; {cure}", quote(other)),
                ))
            }
        }
    }

    fn command(self) -> Vec<String> {
        macro_rules! kernel {
            ($name:literal) => {
                include_str!(concat!("../../../../../images/kernels/", $name))
            };
        }
        let words: &[&str] = match self {
            Language::Python => {
                &["python3", "-c", kernel!("python.py"), kernel!("charts.py"), kernel!("results.py")]
            }
            Language::Javascript => &[
                "/bin/bash",
                "-c",
                r#"exec node --expose-internals -e "$0" 3<&0 </dev/null"#,
                kernel!("javascript.js"),
            ],
            Language::Bash => &["bash", "-c", kernel!("bash.sh")],
        };
        words.iter().copied().map(String::from).collect()
    }
}

impl Cell {
    pub fn new(
        context: Context,
        code: String,
        env: BTreeMap<String, String>,
    ) -> Result<Cell, InvalidRequest> {
        if code.contains('\0') {
            return Err(InvalidRequest::new("invalid_field", "`code` has a NUL byte; write it as an escape"));
        }
        check_command(&[], &env).map(|()| Cell { context, code, env })
    }
}

fn error(name: &str, value: &str) -> Output {
    let line =
        json!({"type": "error", "name": name, "value": value, "traceback": format!("{name}: {value}")});
    Output::Json(line.to_string(), None)
}

impl LongLivedSandbox {
    /// Each language's default comes first, and has its name for an id. None starts before its first cell.
    pub fn contexts(&self) -> Vec<Context> {
        let defaults = Language::ALL.map(|(language, name)| Context { id: name.into(), language, cwd: None });
        defaults.into_iter().chain(self.record().contexts.clone()).collect()
    }

    pub fn context(&self, id: &str) -> Result<Context, Error> {
        self.contexts()
            .into_iter()
            .find(|context| context.id == id)
            .ok_or_else(|| Error::NotFound("context", quote(id)))
    }

    pub fn default_context(&self, language: Language) -> Context {
        self.contexts().swap_remove(language as usize)
    }

    pub fn add_context(&self, language: Language, cwd: Option<String>) -> Result<Context, Error> {
        let (contexts, context) =
            (&mut self.record().contexts, Context { id: flashpan_audit::new_id(), language, cwd });
        if contexts.len() >= MAX_CONTEXTS {
            return Err(InvalidRequest::new(
                "too_many",
                format!("the sandbox has {MAX_CONTEXTS} contexts already; remove one"),
            )
            .into());
        }
        contexts.push(context.clone());
        Ok(context)
    }

    /// Its next cell starts it afresh, unless it is to be `removed`.
    pub async fn reset_context(&self, line: &Line, id: &str, removed: bool) -> Result<()> {
        if removed {
            self.record().contexts.retain(|context| context.id != id);
            lock(&self.cells).remove(id);
        }
        let Some(pid) = kernel_of(line, id).await? else { return Ok(()) };
        line.ask(Ask::Signal { pid, signal: Signal::Kill }).await.map(drop)
    }

    /// If `outputs` is closed before the end, the cell is interrupted. An error means that the sandbox has gone.
    pub async fn run_cell(
        &self,
        line: &Line,
        cell: Cell,
        outputs: &mpsc::Sender<Output>,
        budget: Permit,
    ) -> Result<()> {
        let turn = Arc::clone(lock(&self.cells).entry(cell.context.id.clone()).or_default());
        let _turn = tokio::select! {
            turn = turn.lock() => turn,
            () = outputs.closed() => return Ok(()),
        };
        let started = Instant::now();
        let failure = match self.converse(line, cell, outputs, budget).await {
            Ok(false) => None,
            Ok(true) => Some(None),
            Err(lost) if !line.is_connected() => return Err(lost),
            Err(failure) => Some(Some(failure)),
        };
        if let Some(failure) = failure {
            let denials = self.explain_failure(started).await;
            let denials = (!denials.is_empty()).then(|| Output::Data(Stream::Stderr, denials.into_bytes()));
            let said = |failure: anyhow::Error| {
                failure
                    .downcast()
                    .map_or_else(|other| format!("{other:#}"), |Refused { message, .. }| message)
            };
            for output in
                denials.into_iter().chain(failure.map(|failure| error("InterpreterError", &said(failure))))
            {
                drop(outputs.send(output).await);
            }
        }
        drop(outputs.send(Output::End).await);
        Ok(())
    }

    async fn attach(&self, line: &Line, context: &Context) -> Result<(u32, Channel)> {
        if let Some(pid) = kernel_of(line, &context.id).await? {
            let mut channel = line.open(Ask::Follow { pid });
            match next_tell(&mut channel).await {
                Err(error)
                    if matches!(error.downcast_ref(), Some(Refused { blame: Blame::NotFound, .. })) => {}
                followed => return followed.map(|_| (pid, channel)),
            }
        }
        let (argv, cwd, label) =
            (context.language.command(), context.cwd.clone(), format!("{LABEL}{}", context.id));
        let spawn = Spawn {
            argv,
            env: BTreeMap::new(),
            user: None,
            cwd,
            wiring: Wiring::Interpreter,
            lifetime: None,
            label,
        };
        let mut channel = self.spawn(line, spawn)?;
        let Some(Tell::Spawned { pid, .. }) = next_tell(&mut channel).await? else {
            bail!("the agent answered out of turn")
        };
        Ok((pid, channel))
    }

    /// Returns whether the cell failed.
    async fn converse(
        &self,
        line: &Line,
        cell: Cell,
        outputs: &mpsc::Sender<Output>,
        budget: Permit,
    ) -> Result<bool> {
        self.note(
            "cell",
            json!({"language": cell.context.language, "code_sha256": flashpan_audit::digest(&cell.code)}),
        )?;
        let (pid, channel) = self.attach(line, &cell.context).await?;
        let id = hex::encode(random::<8>());
        let pairs: String = cell.env.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
        let request = format!("{id}\0{}\0{pairs}{}\0", cell.env.len(), cell.code);
        let mut listener =
            Listener { channel, id, has_begun: false, has_failed: false, text: String::new(), budget };
        let listening = async {
            // A kernel that takes no request has died, and that is reported where it is heard.
            let feeding = async {
                drop(line.feed(pid, request.as_bytes()).await);
                std::future::pending().await
            };
            tokio::select! { heard = listener.hear(outputs) => heard, never = feeding => never }
        };
        let mut listening = std::pin::pin!(listening);
        let interrupting = async {
            outputs.closed().await;
            // A kernel that is still starting, or has yet to begin the cell, would miss a single signal.
            for _ in 0..5 {
                line.ask(Ask::Signal { pid, signal: Signal::Interrupt }).await?;
                tokio::time::sleep(scaled_timeout(2)).await;
            }
            bail!("it would not be interrupted")
        };
        let heard = tokio::select! { heard = &mut listening => heard, gave_up = interrupting => gave_up };
        if heard.is_err() {
            // It may be gone already.
            drop(timeout(scaled_timeout(10), line.ask(Ask::Signal { pid, signal: Signal::Kill })).await);
        }
        heard
    }
}

async fn kernel_of(line: &Line, id: &str) -> Result<Option<u32>> {
    Ok(line
        .commands()
        .await?
        .into_iter()
        .find(|(_, label)| label.strip_prefix(LABEL) == Some(id))
        .map(|(pid, _)| pid))
}

struct Listener {
    channel: Channel,
    id: String,
    /// Until then, what it says is left from a cell that nobody waited for.
    has_begun: bool,
    has_failed: bool,
    /// The start of a line, and what that takes of the budget.
    text: String,
    budget: Permit,
}

impl Listener {
    /// It goes on listening for the end once nobody takes the outputs.
    async fn hear(&mut self, outputs: &mpsc::Sender<Output>) -> Result<bool> {
        loop {
            match self.channel.next().await? {
                Event::Data(stream, bytes) => drop(outputs.send(Output::Data(stream, bytes)).await),
                Event::Reply(Reply::Resident(Tell::Said(text))) => {
                    for piece in text.split_inclusive('\n') {
                        match self.take(piece)? {
                            Some(Output::End) => return Ok(self.has_failed),
                            Some(output) => drop(outputs.send(output).await),
                            None => {}
                        }
                    }
                }
                Event::Reply(Reply::Resident(Tell::Ended { ending, .. })) => {
                    let how = match ending {
                        Ending::Signal(9) => "was killed, perhaps for its memory".into(),
                        Ending::Signal(signal) => format!("died of signal {signal}"),
                        Ending::Code(code) => format!("exited with {code}"),
                    };
                    bail!("the interpreter {how}; its state is lost, and the next cell starts a new one")
                }
                Event::Reply(_) => bail!("the agent answered out of turn"),
            }
        }
    }

    fn take(&mut self, piece: &str) -> Result<Option<Output>> {
        #[derive(Deserialize)]
        struct Heading {
            r#type: String,
            id: Option<String>,
        }
        ensure!(self.text.len() + piece.len() <= MAX_LINE, "a result exceeds 32 MiB; write it to a file");
        ensure!(
            self.budget.try_grow(piece.len()),
            "the server is holding too many large results; retry shortly"
        );
        self.text.push_str(piece);
        if !piece.ends_with('\n') {
            return Ok(None);
        }
        let (mut line, share) = (std::mem::take(&mut self.text), Some(self.budget.split_off()));
        line.pop();
        // Clients split lines at more characters than JSON does.
        let is_plain = line.starts_with('{') && line.bytes().all(|byte| (b' '..=0x7f).contains(&byte));
        let Some(Heading { r#type, id }) = serde_json::from_str(&line).ok().filter(|_| is_plain) else {
            return Ok(None);
        };
        let is_ours = id.as_ref() == Some(&self.id);
        self.has_begun |= is_ours;
        self.has_failed |= self.has_begun && r#type == "error";
        Ok(match r#type.as_str() {
            "end" if is_ours => Some(Output::End),
            "result" | "error" | "number_of_executions" if self.has_begun => Some(Output::Json(line, share)),
            _ => None,
        })
    }
}
