//! `flashpan run`.

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use flashpan_backend::Stdin;
use flashpan_host::store::cache::Cache;
use flashpan_host::store::home::Home;
use flashpan_host::{read_text, setting};
use flashpan_image::Images;
use flashpan_protocol::{CHUNK, Stream};
use flashpan_runtime::{Capacity, Error, HostResources, Principal, Queueing, Runner, Scheduler, Tiers};
use flashpan_server::text::json_line;
use flashpan_server::wire::{ExecuteRequest, ExecuteResult};
use flashpan_types::language::Languages;
use flashpan_types::policy::{RequestedCompile, RequestedLimits, Tier};
use tokio::sync::mpsc;

use super::config::{Callers, Config};
use super::policy_flags::PolicyFlags;
use super::printer::{self, Neutralise, Printer};
use super::{announce, local_key, remote, report, warn_of_shortfall};

pub const BROKEN_PIPE: u8 = 128 + 13;

const MAX_CODE_MIB: u64 = 64;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("program").required(true))]
pub struct Options {
    /// The program; its extension or `#!` line gives the language
    #[arg(group = "program")]
    file: Option<PathBuf>,
    /// The program's text
    #[arg(short, long, group = "program", allow_hyphen_values = true)]
    code: Option<String>,
    /// python (the default), bash, javascript, typescript, c, cpp, go, rust, java, ruby, r, sql or pytest
    #[arg(short, long)]
    language: Option<String>,
    /// A name or a digest from `flashpan image list` (default: the language's)
    #[arg(long)]
    image: Option<String>,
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
    /// Bring back the files in /workspace that match; repeat it for more
    #[arg(long, value_name = "GLOB")]
    collect: Option<Vec<String>>,
    /// Where to save them
    #[arg(long, value_name = "DIR", requires = "collect")]
    out_dir: Option<PathBuf>,
    /// When to defuse terminal escapes in the output, other than colours
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    neutralise: Neutralise,
    /// A configuration file, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Arguments for FILE
    #[arg(value_name = "ARGS", requires = "file")]
    plain_args: Vec<String>,
    /// Arguments that look like flags, or that go with --code
    #[arg(last = true)]
    args: Vec<String>,
    #[command(flatten, next_help_heading = "Limits")]
    limits: RequestedLimits,
    #[command(flatten, next_help_heading = "Limits")]
    compile: RequestedCompile,
    #[command(flatten, next_help_heading = "Policy")]
    policy: PolicyFlags,
}

pub fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

impl Options {
    /// A server may know languages that this command does not.
    fn into_request(self, languages: &Languages, is_remote: bool) -> Result<ExecuteRequest> {
        let mut language = self.language;
        let code = match self.file {
            None => self.code.unwrap_or_default(),
            Some(path) => {
                let code =
                    read_text(&path, MAX_CODE_MIB).with_context(|| format!("reading {}", path.display()))?;
                let extension =
                    path.extension().and_then(|extension| extension.to_str()).filter(|_| is_remote);
                language =
                    language.or_else(|| languages.of_file(&path, &code).or(extension).map(String::from));
                if language.is_none() && (path.extension().is_some() || code.starts_with("#!")) {
                    bail!(
                        "{path:?} is in no known language; pass --language with one of {}",
                        languages.names()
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
            collect: self.collect,
            image: self.image,
            limits: Some(self.limits),
            compile: Some(self.compile).filter(|compile| !compile.is_empty()),
            policy: Some(self.policy.into_policy()?),
            ..ExecuteRequest::default()
        })
    }
}

pub async fn run(options: Options) -> Result<u8> {
    let (json, out_dir, url) = (options.json, options.out_dir.clone(), setting("FLASHPAN_URL"));
    ensure!(options.collect.is_none() || json || out_dir.is_some(), "--collect needs --out-dir or --json");
    ensure!(
        options.config.is_none() || url.is_none(),
        "the server at FLASHPAN_URL has its own configuration; unset that, or leave --config out"
    );
    let config = Config::load(options.config.as_deref())?;
    let (printer, mut printed) = printer::start(options.neutralise);
    let request = options.into_request(&config.languages()?, url.is_some())?;
    let passthrough = (!json).then(|| printer.clone());
    let running = async {
        match url {
            Some(url) => remote::run(url, request, passthrough).await,
            None => run_here(request, &config, passthrough).await,
        }
    };
    let result = tokio::select! {
        result = running => result,
        failure = &mut printed => return printing_failed(failure?).map(|code| code.unwrap_or(BROKEN_PIPE)),
    };
    if let (Ok(result), true) = (&result, json) {
        // A printer that has stopped says why just below.
        let _ = printer.send((Stream::Main, json_line(result).into_bytes()));
    }
    drop(printer);
    let unprinted = printing_failed(printed.await?)?;
    let result = result?;
    if !json {
        report::tell(&result);
    }
    let code = unprinted.unwrap_or_else(|| report::conclude(&result));
    out_dir.map(|dir| report::save(result.files, &dir)).transpose()?;
    Ok(code)
}

pub fn printing_failed(outcome: io::Result<()>) -> Result<Option<u8>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Some(BROKEN_PIPE)),
        outcome => outcome.map(|()| None).context("writing the output"),
    }
}

async fn run_here(
    request: ExecuteRequest,
    config: &Config,
    passthrough: Option<Printer>,
) -> Result<ExecuteResult> {
    let (home, cache, named) = (Home::open()?, Cache::open()?, request.tier);
    let rules = Arc::new(config.rules(&home, &cache, Callers::Local)?);
    let proxy = config.proxy(&home, Callers::Local)?;
    let caller = Principal::operator(local_key(), Arc::clone(&rules));
    let log = proxy.log.clone();
    let refused = |error: Error| {
        log.refuse(&flashpan_audit::Refusal {
            key: Some(caller.id().as_str()),
            error_code: error.code(),
            message: &error.to_string(),
            ..Default::default()
        });
        error
    };
    let (job, _) = request.into_job(&rules).map_err(|error| refused(error.into()))?;
    // Input can be validated only if it is all there before the program starts.
    let stdin = if job.policy.validate { Some(remote::whole_stdin().await?.into_bytes()) } else { None };
    stdin.as_ref().map(|stdin| job.validate(stdin)).transpose().map_err(|error| refused(error.into()))?;

    let tiers = Tiers::new(Images::new(&home, cache), config.walls(&home)?)?;
    if named.is_none_or(Tier::has_image) {
        tiers.images.find(job.image_name()).map_err(|error| match error.downcast() {
            Ok(invalid) => refused(Error::Invalid(invalid)).into(),
            Err(error) => error,
        })?;
    }
    let choice = tiers.choose(named, None, job.image_name()).await.inspect_err(|error| {
        refused(Error::TierUnavailable(named.unwrap_or(Tier::Container), error.to_string()));
    })?;
    match named {
        None => announce(&tiers, &choice),
        Some(_) => warn_of_shortfall(&tiers, &choice),
    }
    let scheduler = Scheduler::start(tiers, choice, &[], Capacity::ONE, HostResources::default()).await?;
    let runner = Runner::new(scheduler, proxy);

    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let mut output = |stream, bytes| match (&passthrough, stream) {
        (Some(printer), _) => drop(printer.send((stream, bytes))),
        (None, Stream::Main) => stdout.extend(bytes),
        (None, Stream::Stderr) => stderr.extend(bytes),
    };
    let mut lease = runner.admit(&caller, None, job, Queueing::Bounded).await.map_err(refused)?;
    let input =
        stdin.map(Stdin::Bytes).or_else(|| stdin_chunks().map(Stdin::Streamed)).unwrap_or(Stdin::EMPTY);
    let outcome = lease.execute(input, &mut output).await?;
    Ok(ExecuteResult::new(outcome, stdout, stderr))
}

/// Reads on a plain thread, which is left behind if the program ends without wanting more.
pub fn stdin_chunks() -> Option<mpsc::Receiver<Vec<u8>>> {
    // Reading a terminal from the background would stop this process.
    let in_background =
        || rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp());
    if io::stdin().is_terminal() && in_background() {
        return None;
    }
    let (sender, chunks) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut bytes = vec![0; CHUNK];
        while let Ok(length @ 1..) = io::stdin().read(&mut bytes)
            && sender.blocking_send(bytes[..length].to_vec()).is_ok()
        {}
    });
    Some(chunks)
}
