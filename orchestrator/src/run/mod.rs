//! `flashpan run` runs one program in a fresh sandbox, here or on a server.

mod local;
mod remote;
mod report;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flashpan_host::{env_var, read_text};
use flashpan_protocol::Stream;
use flashpan_server::text::json_line;
use flashpan_server::wire::ExecuteRequest;
use flashpan_types::language::Languages;
use flashpan_types::policy::{RequestedCompile, RequestedLimits, Tier};

use crate::config::Config;
use crate::console::printer::{Neutralise, Printer, exit_code_of_write};
use crate::flags::name_value::parse_name_value;
use crate::flags::policy::PolicyFlags;

const MAX_CODE_MIB: u64 = 64;

/// These are the arguments of `flashpan run`.
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("program").required(true))]
pub struct RunArgs {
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
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    env: Vec<(String, String)>,
    /// Print the result as POST /execute would, instead of passing the output through
    #[arg(long)]
    json: bool,
    /// Bring back the files in /workspace that match; repeat it for more
    #[arg(long, value_name = "GLOB")]
    collect: Option<Vec<String>>,
    /// Where to save the collected files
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

/// Runs `flashpan run`, and returns the program's exit code.
pub async fn main(args: RunArgs) -> Result<u8> {
    let wants_json = args.json;
    let out_dir = args.out_dir.clone();
    let server_url = env_var("FLASHPAN_URL");
    ensure!(args.collect.is_none() || wants_json || out_dir.is_some(), "--collect needs --out-dir or --json");
    ensure!(
        args.config.is_none() || server_url.is_none(),
        "the server at FLASHPAN_URL has its own configuration; unset that, or leave --config out"
    );
    let config = Config::load(args.config.as_deref())?;
    let (printer, mut printer_done) = Printer::start(args.neutralise);
    let request = args.into_request(&config.languages()?, server_url.as_deref())?;

    let running = async {
        let passthrough = if wants_json { None } else { Some(&printer) };
        match &server_url {
            Some(url) => remote::run(url, request, passthrough).await,
            None => local::run(request, &config, passthrough).await,
        }
    };
    let result = tokio::select! {
        result = running => result,
        failed_write = &mut printer_done => return exit_code_of_write(failed_write?),
    };
    if wants_json && let Ok(result) = &result {
        printer.print(Stream::Main, json_line(result).into_bytes());
    }
    drop(printer);
    let write_code = exit_code_of_write(printer_done.await?)?;

    let result = result?;
    if !wants_json {
        report::print_diagnostics(&result);
    }
    let code = if write_code == 0 { report::report_exit(&result) } else { write_code };
    if let Some(dir) = out_dir {
        report::save_files(result.files, &dir)
            .with_context(|| format!("saving the collected files in {}", dir.display()))?;
    }
    Ok(code)
}

/// Returns the language that a file's extension or `#!` line gives, or `None` if the file has neither.
fn detect_language(
    path: &Path,
    code: &str,
    languages: &Languages,
    server_url: Option<&str>,
) -> Result<Option<String>> {
    if let Some(language) = languages.of_file(path, code) {
        return Ok(Some(language.into()));
    }
    // A server may know languages that this command does not.
    if server_url.is_some()
        && let Some(extension) = path.extension().and_then(|extension| extension.to_str())
    {
        return Ok(Some(extension.into()));
    }
    if path.extension().is_some() || code.starts_with("#!") {
        bail!("{path:?} is in no known language; pass --language with one of {}", languages.names());
    }
    Ok(None)
}

impl RunArgs {
    fn into_request(self, languages: &Languages, server_url: Option<&str>) -> Result<ExecuteRequest> {
        let code = match &self.file {
            Some(path) => {
                read_text(path, MAX_CODE_MIB).with_context(|| format!("reading {}", path.display()))?
            }
            None => self.code.unwrap_or_default(),
        };
        let language = match (self.language, &self.file) {
            (None, Some(path)) => detect_language(path, &code, languages, server_url)?,
            (language, _) => language,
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
