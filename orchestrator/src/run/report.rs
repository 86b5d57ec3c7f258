//! What `flashpan run` does with a result besides passing the output through.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use flashpan_host::output_dir::OutputDir;
use flashpan_protocol::WorkspacePath;
use flashpan_server::wire::{self, ExecuteResult};
use flashpan_types::Status;

use crate::console::neutraliser::one_line;
use crate::exit_code::{KILLED, TIMED_OUT};

/// Returns the exit code for a result. If the program met a limit, this says which, and how to raise it.
pub fn report_exit(result: &ExecuteResult) -> u8 {
    let program_code =
        result.exit_code.or(result.signal.map(|signal| signal.saturating_add(128))).unwrap_or(KILLED);
    let failure_code = if program_code == 0 { KILLED } else { program_code };
    let (limit, flag, code) = match result.status {
        Status::Ok | Status::Error => return program_code,
        Status::CompileError => match result.compile.as_ref().map(|compiled| compiled.status) {
            Some(Status::Timeout) => ("compiler's time", "--compile-timeout", TIMED_OUT),
            Some(Status::MemoryLimit) => ("compiler's memory", "--compile-memory-mib", KILLED),
            _ => return failure_code,
        },
        Status::Timeout => ("time", "--timeout or --cpu-time", TIMED_OUT),
        Status::MemoryLimit => ("memory", "--memory-mib", KILLED),
        Status::OutputLimit => ("output", "--output-bytes", KILLED),
        Status::DiskLimit => ("disk", "--disk-mib", failure_code),
        Status::ProcessLimit => ("process", "--processes", failure_code),
    };
    eprintln!("flashpan: the program met its {limit} limit; {flag} raises it");
    code
}

/// Prints the compiler's warnings, the trace, the denials and the flagged files on standard error.
pub fn print_diagnostics(result: &ExecuteResult) {
    let print = |line: String| eprintln!("flashpan: {}", one_line(&line));
    if let Some(compiled) = result.compile.as_ref().filter(|compiled| compiled.status == Status::Ok) {
        for line in compiled.output.lines() {
            eprintln!("{}", one_line(line));
        }
    }
    if let Some(trace) = &result.trace {
        for event in &trace.events {
            let refused = if event.refused { " (refused)" } else { "" };
            print(format!("trace {:>6} ms  {} {}{refused}", event.at_us / 1000, event.call, event.target));
        }
        if trace.dropped > 0 {
            print(format!("trace: {} more events were left out", trace.dropped));
        }
    }
    for denial in &result.denials {
        print(format!("denied {} {}: {}", denial.kind, denial.target, denial.message));
    }
    for file in result.files.iter().filter(|file| !file.flags.is_empty()) {
        print(format!("the collected file {} is flagged {}", file.path, serde_json::json!(file.flags)));
    }
}

/// Saves the collected files below `dir`. One that replaces a file keeps that file's mode, but none is executable.
pub fn save_files(files: Vec<wire::File>, dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    let mut destination = OutputDir::new(File::open(dir)?.into())?;
    for file in files {
        let (path, content) = file.decode()?;
        // The path may have come from a server, so it is checked again.
        let path = WorkspacePath::new(&path)?;
        let mode = destination.file_mode(path.as_str()).unwrap_or(0o644) & 0o666;
        let (staged_name, mut staged_file) = destination.stage_file(mode)?;
        staged_file.write_all(&content)?;
        destination.commit(path.as_str(), &staged_name, None)?;
    }
    Ok(())
}
