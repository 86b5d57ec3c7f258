//! The guest agent: PID 1 of every sandbox, or on the host the reaper of its processes.
//!
//! It has one thread and no async runtime, so that it can fork freely and costs a sandbox almost nothing.
//! The orchestrator, which has threads, also runs this binary for the steps that need a process without.

#![forbid(unsafe_code)]

mod cell;
mod census;
mod changes;
mod collect;
mod export;
mod fault;
mod guest;
mod link;
mod offspring;
mod program;
mod resident;
mod root;
mod scratch;
mod server;
mod tree;
mod upload;
mod wall;

use std::ffi::OsString;
use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.split_first().map(|(role, rest)| (role.to_str(), rest)) {
        Some((Some("vm"), [])) if std::process::id() == 1 => wall::vm::init(),
        Some((Some("launcher"), [])) => wall::container::launcher(),
        Some((Some("process"), [])) => wall::process::supervise(),
        Some((Some("runtime"), [])) => wall::oci::run_runtime(),
        Some((Some("oci"), [config])) if std::process::id() == 1 => wall::oci::init(config),
        Some((Some("gateway"), [])) => wall::gateway::open(),
        Some((Some("jail"), rest)) => wall::jail::exec(rest),
        Some((Some("build"), rest)) => wall::build::exec(rest),
        Some((Some("tree"), [dir])) => wall::tree::work(dir.as_ref()),
        _ => Err(anyhow::anyhow!("this program is started by `flashpan`, not by hand")),
    };
    outcome.map(ExitCode::from).unwrap_or_else(|error| {
        eprintln!("{error:#}");
        ExitCode::FAILURE
    })
}
