//! The guest agent is PID 1 of every sandbox. For a program on the host, it is the reaper of its processes.
//!
//! The agent has one thread and no async runtime, so that it can fork freely and costs a sandbox almost
//! nothing. The orchestrator, which has threads, also runs this binary for the steps that need a
//! single-threaded process.
//!
//! # Layers
//!
//! A module imports only from the rows below its own.
//!
//! | Module | Job |
//! |---|---|
//! | [`role`] | The entry points, one for each first word of the command line |
//! | [`cell_spawner`] | Forks one cell after another to serve the host's connection |
//! | [`server`] | The event loop, and the dispatch of the host's requests |
//! | [`rewind`] | The handler for many cases in one process, which is rewound between them |
//! | [`run`], [`long_lived`] | The handlers for one run, and for a long-lived sandbox |
//! | [`cell`] | Builds a cell: fresh namespaces and a fresh root inside a sandbox |
//! | [`restrictions`] | Turns a policy into mounts, Landlock rules and seccomp filters |
//! | [`transfer`] | Moves files into and out of the sandbox |
//! | [`guest`] | The sandbox that the agent is in, and all that differs between tiers |
//! | [`python`] | The preloaded interpreter and its workers |
//! | [`rootfs`], [`spawn`], [`connection`] | The root file system, starting a process, and framing |
//! | [`sys`], [`error`] | Small wrappers around Linux, and errors that carry their kind |

#![forbid(unsafe_code)]

mod cell;
mod cell_spawner;
mod connection;
mod error;
mod guest;
mod long_lived;
mod python;
mod restrictions;
mod rewind;
mod role;
mod rootfs;
mod run;
mod server;
mod spawn;
mod sys;
mod transfer;

use std::ffi::OsString;
use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.split_first().map(|(role, rest)| (role.to_str(), rest)) {
        Some((Some("vm"), [])) if std::process::id() == 1 => role::vm::init(),
        Some((Some("launcher"), [])) => role::launcher::serve(),
        Some((Some("userns"), [])) => role::tenant::make_user_namespace(),
        Some((Some("process"), [])) => role::process::supervise(),
        Some((Some("runtime"), [])) => role::oci::run_runtime(),
        Some((Some("oci"), [config])) if std::process::id() == 1 => role::oci::init(config),
        Some((Some("gateway"), [])) => role::gateway::open(),
        Some((Some("jail"), command)) => role::jail::exec(command),
        Some((Some("build"), command)) => role::build::exec(command),
        Some((Some("tree"), [dir])) => role::image_tree::run_task(dir.as_ref()),
        _ => Err(anyhow::anyhow!("this program is started by `flashpan`, not by hand")),
    };
    match outcome {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
