//! `flashpan run`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc as blocking;

use anyhow::{Context, Result, bail};
use flashpan_protocol::{CHUNK, Stream};
use tokio::sync::{mpsc, oneshot};

use super::{announce, remote, warn_of_shortfall};
use crate::api::wire::{ExecuteRequest, ExecuteResult};
use crate::host::setting;
use crate::language;
use crate::policy::{RequestedLimits, Tier};
use crate::sandbox::{Capacity, Engine, Input, Status, Tiers};
use crate::store::cache::Cache;

const TIMED_OUT: u8 = 124;
const KILLED: u8 = 128 + 9;
const BROKEN_PIPE: u8 = 128 + 13;

const MAX_CODE: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("program").required(true))]
pub struct Options {
    /// The program; its extension or `#!` line gives the language
    #[arg(group = "program")]
    file: Option<PathBuf>,
    /// The program's text
    #[arg(short, long, group = "program", allow_hyphen_values = true)]
    code: Option<String>,
    /// python (the default), bash or javascript
    #[arg(short, long)]
    language: Option<String>,
    /// By default vm if it works here, else container
    #[arg(long)]
    tier: Option<Tier>,
    /// Seconds (default 30)
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// Set a variable; repeat it for more
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Print the result as POST /execute would, instead of passing the output through
    #[arg(long)]
    json: bool,
    /// Arguments for FILE
    #[arg(value_name = "ARGS", requires = "file")]
    plain_args: Vec<String>,
    /// Arguments that look like flags, or that go with --code
    #[arg(last = true)]
    args: Vec<String>,
    #[command(flatten, next_help_heading = "Limits")]
    limits: RequestedLimits,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

impl Options {
    fn into_request(self) -> Result<ExecuteRequest> {
        let mut language = self.language;
        let code = match self.file {
            None => self.code.unwrap_or_default(),
            Some(path) => {
                let code = read_code(&path).with_context(|| format!("reading {}", path.display()))?;
                language = language.or_else(|| language::of_file(&path, &code).map(String::from));
                if language.is_none() && (path.extension().is_some() || code.starts_with("#!")) {
                    bail!(
                        "{path:?} is in no known language; pass --language with one of {}",
                        language::names()
                    );
                }
                code
            }
        };
        Ok(ExecuteRequest {
            code,
            language,
            args: Some([self.plain_args, self.args].concat()),
            env: Some(self.env.into_iter().collect()),
            timeout: self.timeout,
            tier: self.tier,
            limits: Some(self.limits),
            ..ExecuteRequest::default()
        })
    }
}

fn read_code(path: &std::path::Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_CODE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_CODE {
        bail!("it exceeds the limit of {} MiB", MAX_CODE >> 20);
    }
    let text = String::from_utf8(bytes).ok().context("it is not UTF-8; save it in that encoding")?;
    // Bash would take a byte-order mark for part of a command.
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub async fn run(options: Options) -> Result<u8> {
    let json = options.json;
    let request = options.into_request()?;
    let (printer, mut printed) = start_printer();
    let passthrough = (!json).then(|| printer.clone());
    let running = async {
        match setting("FLASHPAN_URL") {
            Some(url) => remote::run(url, request, passthrough).await,
            None => run_here(request, passthrough).await,
        }
    };
    let result = tokio::select! {
        result = running => result,
        failure = &mut printed => return printing_failed(failure?).map(|code| code.unwrap_or(BROKEN_PIPE)),
    };
    if let (Ok(result), true) = (&result, json) {
        // A printer that has stopped says why just below.
        let _ = printer.send((Stream::Main, format!("{}\n", serde_json::to_string(result)?).into_bytes()));
    }
    drop(printer);
    let unprinted = printing_failed(printed.await?)?;
    let result = result?;
    Ok(unprinted.unwrap_or_else(|| conclude(&result)))
}

fn printing_failed(outcome: io::Result<()>) -> Result<Option<u8>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Some(BROKEN_PIPE)),
        outcome => outcome.map(|()| None).context("writing the output"),
    }
}

async fn run_here(request: ExecuteRequest, passthrough: Option<Printer>) -> Result<ExecuteResult> {
    let named = request.tier;
    let job = request.into_job()?;
    let tiers = Tiers::new(Cache::open()?)?;
    let choice = tiers.choose(named, None).await?;
    match named {
        None => announce(&tiers, &choice),
        Some(_) => warn_of_shortfall(&tiers, &choice),
    }
    let engine = Engine::start(tiers, choice, &[], Capacity { pool: 0, running: 1, queued: 0 }).await?;

    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let mut output = |stream, bytes| match (&passthrough, stream) {
        (Some(printer), _) => drop(printer.send((stream, bytes))),
        (None, Stream::Main) => stdout.extend(bytes),
        (None, Stream::Stderr) => stderr.extend(bytes),
    };
    let outcome = engine.lease(None, &job.limits).await?.run(&job, forward_stdin(), &mut output).await?;
    Ok(ExecuteResult::new(outcome, stdout, stderr))
}

/// The exit code, after a word on any limit that struck.
fn conclude(result: &ExecuteResult) -> u8 {
    let own = result.exit_code.or(result.signal.map(|signal| signal.saturating_add(128))).unwrap_or(KILLED);
    let (limit, flag, code) = match result.status {
        Status::Ok | Status::Error | Status::CompileError => return own,
        Status::Timeout => ("time", "--timeout or --cpu-time", TIMED_OUT),
        Status::MemoryLimit => ("memory", "--memory-mib", KILLED),
        Status::OutputLimit => ("output", "--output-bytes", KILLED),
        Status::DiskLimit => ("disk", "--disk-mib", own),
        Status::ProcessLimit => ("process", "--processes", own),
    };
    eprintln!("flashpan: the program met its {limit} limit; {flag} raises it");
    code
}

pub type Printer = blocking::Sender<(Stream, Vec<u8>)>;

/// Writes on a thread of its own, so that a stalled reader holds up no deadline and no interrupt.
fn start_printer() -> (Printer, oneshot::Receiver<io::Result<()>>) {
    let (printer, queue) = blocking::channel::<(Stream, Vec<u8>)>();
    let (done, printed) = oneshot::channel();
    std::thread::spawn(move || {
        done.send(queue.into_iter().try_for_each(|(stream, bytes)| match stream {
            Stream::Main => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
            Stream::Stderr => io::stderr().write_all(&bytes),
        }))
    });
    (printer, printed)
}

/// Reads on a plain thread, which is left behind if the program ends without wanting more.
fn forward_stdin() -> Input {
    // Reading a terminal from the background would stop this process.
    let in_background =
        || rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    if io::stdin().is_terminal() && in_background() {
        return Input::Whole(Vec::new());
    }
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut bytes = vec![0; CHUNK];
        while let Ok(length @ 1..) = io::stdin().read(&mut bytes)
            && sender.blocking_send(bytes[..length].to_vec()).is_ok()
        {}
    });
    Input::Streamed(chunks)
}
