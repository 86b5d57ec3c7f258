//! Compiles a run's code in its sandbox.

use anyhow::Result;
use flashpan_backend::agent::Channel;
use flashpan_backend::{CommandRequest, OutputSink, Sandbox, Stdin};
use flashpan_protocol::{Restrictions, Stream};
use flashpan_types::Status;
use flashpan_types::language::SandboxPlaceholders;
use flashpan_types::policy::{Limits, RunSpec};

use crate::outcome::{Compilation, Execution};
use crate::workspace::{self, CollectedFiles};

/// The first errors are the ones that matter, and one C++ template can fill pages.
const MAX_COMPILER_OUTPUT: usize = 256 << 10;

/// Returns the values that a language's command line may refer to, such as the heap size for a JVM.
pub(crate) fn sandbox_placeholders<'a>(
    sandbox: &Sandbox,
    limits: &Limits,
    support_dir: &'a str,
) -> SandboxPlaceholders<'a> {
    SandboxPlaceholders {
        memory_mib: sandbox.program_memory_mib(limits),
        stack_mib: limits.stack_mib,
        cpus: limits.cpus,
        support_dir,
    }
}

/// Runs the language's compiler under `limits`, which are the compiler's own.
pub(crate) async fn compile(
    sandbox: &Sandbox,
    spec: &RunSpec,
    limits: &Limits,
    program_restrictions: &Restrictions,
    pending_writes: Vec<Channel>,
) -> Result<Execution> {
    let request = CommandRequest {
        command: spec.compile_command(&sandbox_placeholders(sandbox, limits, &sandbox.support_dir())),
        limits,
        restrictions: compiler_restrictions(spec, program_restrictions),
        pending_writes,
    };
    let max_output = MAX_COMPILER_OUTPUT.min(spec.limits.output_bytes);
    let mut output = Vec::new();
    let mut truncated = false;
    let mut keep = |_, bytes: Vec<u8>| {
        output.extend(bytes);
        truncated |= output.len() > max_output;
        output.truncate(max_output);
    };
    let result = sandbox.run_command(request, Stdin::EMPTY, &mut keep).await?;
    let compilation = Compilation {
        status: result.status,
        exit: result.exit.clone(),
        output: String::from_utf8_lossy(&output).into_owned(),
        truncated,
    };
    Ok(Execution {
        started: result.started,
        result,
        compilation: Some(compilation),
        files: Vec::new(),
        truncated: false,
    })
}

/// Compiles without running, and returns everything that the workspace then holds, to be run in other cells.
pub(crate) async fn compile_and_collect(
    sandbox: &Sandbox,
    spec: &RunSpec,
    limits: &Limits,
    program_restrictions: &Restrictions,
    output: OutputSink<'_>,
) -> Result<Execution> {
    let pending_writes = workspace::send_files(sandbox, spec).await?;
    let mut compiled = compile(sandbox, spec, limits, program_restrictions, pending_writes).await?;
    if compiled.result.status == Status::Ok {
        let CollectedFiles { files, truncated } = workspace::collect_files(sandbox, &["**/*".into()]).await?;
        if !truncated {
            return Ok(Execution { files, ..compiled });
        }
        if let Some(compilation) = &mut compiled.compilation {
            compilation.output +=
                "flashpan: to be judged, the compiled program must fit 64 MiB and 1,000 files\n";
            compilation.status = Status::Error;
        }
    }
    Ok(report_failure(spec, compiled, output))
}

/// Marks a run as a compile error, and passes the compiler's messages on as the run's standard error.
pub(crate) fn report_failure(spec: &RunSpec, mut failed: Execution, output: OutputSink<'_>) -> Execution {
    if let Some(compilation) = &failed.compilation {
        let mut message = compilation.failure_message().into_bytes();
        failed.truncated = compilation.truncated || message.len() > spec.limits.output_bytes;
        message.truncate(spec.limits.output_bytes);
        output(Stream::Stderr, message);
    }
    failed.result.status = Status::CompileError;
    failed
}

/// A compiler starts other programs and writes to caches, so only the restrictions that hide or guard files bind it.
fn compiler_restrictions(spec: &RunSpec, program_restrictions: &Restrictions) -> Restrictions {
    let Restrictions { copied_shares, in_place_shares, blocked, .. } = program_restrictions.clone();
    let mut restrictions =
        Restrictions { copied_shares, in_place_shares, blocked, ..Restrictions::default() };
    if restrictions != *program_restrictions {
        // The compiler is freer than the program, so the agent must not let it execute a file that the caller sent.
        let shares = restrictions.copied_shares.iter().map(|(share, _)| share.clone());
        restrictions.untrusted_paths = shares.chain(spec.files().keys().map(Into::into)).collect();
    }
    restrictions
}
