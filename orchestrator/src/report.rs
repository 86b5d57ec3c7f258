//! What `flashpan run` does with a result besides passing the output through.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use flashpan_host::landing::Landing;
use flashpan_protocol::WorkspacePath;
use flashpan_server::wire::{self, ExecuteResult};
use flashpan_types::Status;

use super::terminal::one_line;

pub const TIMED_OUT: u8 = 124;
const KILLED: u8 = 128 + 9;

/// The exit code, after a word on any limit that struck.
pub fn conclude(result: &ExecuteResult) -> u8 {
    let own = result.exit_code.or(result.signal.map(|signal| signal.saturating_add(128))).unwrap_or(KILLED);
    let failed = if own == 0 { KILLED } else { own };
    let (limit, flag, code) = match result.status {
        Status::Ok | Status::Error => return own,
        Status::CompileError => match result.compile.as_ref().map(|compiled| compiled.status) {
            Some(Status::Timeout) => ("compiler's time", "--compile-timeout", TIMED_OUT),
            Some(Status::MemoryLimit) => ("compiler's memory", "--compile-memory-mib", KILLED),
            _ => return failed,
        },
        Status::Timeout => ("time", "--timeout or --cpu-time", TIMED_OUT),
        Status::MemoryLimit => ("memory", "--memory-mib", KILLED),
        Status::OutputLimit => ("output", "--output-bytes", KILLED),
        Status::DiskLimit => ("disk", "--disk-mib", failed),
        Status::ProcessLimit => ("process", "--processes", failed),
    };
    eprintln!("flashpan: the program met its {limit} limit; {flag} raises it");
    code
}

/// The compiler's warnings, the trace, the denials and the flagged files, on standard error.
pub fn tell(result: &ExecuteResult) {
    let say = |line: String| eprintln!("flashpan: {}", one_line(&line));
    if let Some(compiled) = result.compile.as_ref().filter(|compiled| compiled.status == Status::Ok) {
        compiled.output.lines().for_each(|line| eprintln!("{}", one_line(line)));
    }
    if let Some(trace) = &result.trace {
        for event in &trace.events {
            let refused = if event.refused { " (refused)" } else { "" };
            say(format!("trace {:>6} ms  {} {}{refused}", event.at_us / 1000, event.call, event.target));
        }
        if trace.dropped > 0 {
            say(format!("trace: {} more events were left out", trace.dropped));
        }
    }
    for denial in &result.denials {
        say(format!("denied {} {}: {}", denial.kind, denial.target, denial.message));
    }
    for file in result.files.iter().filter(|file| !file.flags.is_empty()) {
        say(format!("the collected file {} is flagged {}", file.path, serde_json::json!(file.flags)));
    }
}

/// None of them is made executable.
pub fn save(files: Vec<wire::File>, dir: &Path) -> Result<()> {
    let save = || {
        fs::create_dir_all(dir)?;
        let mut landing = Landing::new(File::open(dir)?.into())?;
        for file in files {
            // It may have come from a server.
            let (path, content) = file.decode()?;
            let path = WorkspacePath::new(&path)?;

            let (staged, mut file) = landing.stage_file(0o644)?;
            file.write_all(&content).and_then(|()| landing.put(path.as_str(), &staged, None))?;
        }
        anyhow::Ok(())
    };
    save().with_context(|| format!("saving the collected files in {}", dir.display()))
}
