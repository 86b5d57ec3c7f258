//! A template is a process that has started, has stopped where the program's own code begins, and then only forks. An
//! executable can have the loader run some of its code sooner, so it is under the filter from its start, with no input.
//!
//! Stopping any later would be unsound even with the input withheld: every case would see the clock readings and the
//! random numbers that the program had got by then.

use std::fs;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashpan_confine::seccomp::{FIRST_SPARE_DESCRIPTOR, SyscallFilter};
use flashpan_confine::trace::Tracee;
use flashpan_protocol::RunRequest;
use rustix::process::Signal;

use super::calls::{CallRules, TracedProcess};
use super::checkpoint::{Checkpoint, SpareDescriptor, StartUp};
use super::memory::MemoryMap;
use super::streams::Streams;
use super::supervision::{Ending, Supervision, Surroundings};
use crate::guest::Guest;
use crate::python::worker::{PythonWorker, WorkerConfinement};
use crate::python::zygote::WorkerPlacement;
use crate::restrictions::confinement;
use crate::restrictions::prepared::PreparedRestrictions;
use crate::run::handler::process_spec;
use crate::spawn::stdio::ChildStdio;

/// Python sends itself this signal where a case starts. `preload.py` has the same.
pub const CASE_CHECKPOINT: i32 = Signal::TRAP.as_raw();
/// Python's harness sends itself this signal where it reads a program's arguments, to prepare that for its cases.
const PROGRAM_CHECKPOINT: i32 = Signal::USR1.as_raw();

/// A template has at most this many descriptors.
const MAX_DESCRIPTORS: usize = 16;

/// This tag in a process's auxiliary vector has the address of its first instruction.
const AT_ENTRY: u64 = 9;

/// A `Template` is the stopped process that workers are forks of.
#[derive(Debug)]
pub struct Template {
    pub tracee: Tracee,
    pub checkpoint: Checkpoint,
    pub kind: TemplateKind,
}

/// A `TemplateKind` says where a template has stopped, and so which programs it can serve.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TemplateKind {
    /// It has stopped at the first instruction of one executable, whose libraries are loaded.
    Executable,
    /// It is a Python that has yet to open its script, and serves any program with the same command.
    Python,
    /// It is a Python that prepares a program, and only then reaches the checkpoint for cases. It serves any program in
    /// the same style.
    PreparingPython,
}

/// Has a Python worker start on `run` as a child of this process. Returns its pid, and its tracee if it `is_rewound`.
pub fn start_python(
    guest: &Guest,
    run: &RunRequest,
    stdio: ChildStdio,
    link_ends: &[OwnedFd],
    is_rewound: bool,
) -> Result<(u32, Option<Tracee>)> {
    let zygote = guest.cell_zygote().filter(|_| PythonWorker::can_serve(&guest.config, run));
    let worker =
        guest.fork_worker(zygote.context("it needs a fresh Python")?, WorkerPlacement::RewindingCell)?;
    let tracee = is_rewound.then(|| Tracee::seize(worker.pid)).transpose().context("tracing Python")?;
    let confinement = WorkerConfinement {
        process_limit: confinement::process_rlimit(guest, &run.limits),
        is_rewound,
        ..WorkerConfinement::default()
    };
    Ok((worker.start_program(run, stdio, link_ends, &confinement)?.pid, tracee))
}

impl Template {
    /// Starts the run's program with these ends of any link, and stops it. Also returns its streams.
    pub fn start(
        guest: &Guest,
        run: &RunRequest,
        link_ends: &[OwnedFd],
        workspace: &OwnedFd,
        around: &mut Surroundings<'_, '_>,
    ) -> Result<(Template, Streams)> {
        let (mut streams, stdio) = Streams::open(guest.program_user())?;
        let rules = CallRules { workspace, kept_mappings: &MemoryMap::default(), removable_file: None };
        let is_compiled = run.argv.first().is_some_and(|program| program.starts_with("./"));
        let (mut process, kind, cpu_time) = if is_compiled && link_ends.is_empty() {
            let mut restrictions = PreparedRestrictions::prepare(guest, run, &mut Vec::new())?;
            let mut spec = process_spec(guest, run, &mut restrictions, stdio, Vec::new())?;
            spec.confinement.is_traced = true;
            let mut process = TracedProcess::new(Tracee::adopt(spec.spawn()?.pid)?)?;
            // The executable is the program's, and can have the loader run its code.
            let rules = CallRules { kept_mappings: &confine(&mut process.tracee)?, ..rules };
            let entry = entry_point(process.tracee.pid())?;
            let original = process.tracee.set_breakpoint(entry)?;
            let ending =
                Supervision::new(around, &mut process, &mut streams, None, rules, Duration::ZERO)?.run()?;
            ensure!(ending == Ending::Signalled(Signal::TRAP.as_raw()), "it has not reached its entry point");
            process.tracee.remove_breakpoint(entry, original)?;
            let cpu_time = process.tracee.cpu_time()?;
            (process, TemplateKind::Executable, cpu_time)
        } else {
            let (_, tracee) = start_python(guest, run, stdio, link_ends, true)?;
            let mut process = TracedProcess::new(tracee.context("Python is not traced")?)?;
            let mut starting =
                Supervision::new(around, &mut process, &mut streams, None, rules, Duration::ZERO)?;
            let kind = match starting.wait()? {
                Ending::Signalled(CASE_CHECKPOINT) => TemplateKind::Python,
                Ending::Signalled(PROGRAM_CHECKPOINT) => TemplateKind::PreparingPython,
                ending => bail!("Python has not reached its checkpoint: {ending:?}"),
            };
            // Up to its checkpoint, the side that answers tests only does what a fresh cell would leave out.
            let cpu_time = if link_ends.is_empty() { starting.cpu_time()? } else { Duration::ZERO };
            confine(&mut process.tracee)?;
            (process, kind, cpu_time)
        };

        let start_up = StartUp { cpu_time, memory: process.sample_memory()?, output: streams.output.clone() };
        let map = MemoryMap::read_with_flags(process.tracee.pid())?;
        let mut checkpoint = Checkpoint::take(&mut process, map, start_up)?;
        checkpoint.descriptors = copy_descriptors(&mut process.tracee)?;
        Ok((Template { tracee: process.tracee, checkpoint, kind }, streams))
    }
}

/// Puts a stopped process under the filter that has it stop at each call that needs a decision. Returns its mappings.
fn confine(tracee: &mut Tracee) -> Result<MemoryMap> {
    let map = MemoryMap::read(tracee.pid())?;
    tracee.prepare_injection(map.vdso()?)?;
    tracee.end_restartable_sequences()?;
    tracee.install_filter(&SyscallFilter::for_rewinding(tracee.pid())?).context("installing the filter")?;
    Ok(map)
}

/// Returns the address of the first instruction of the executable that a process has loaded.
fn entry_point(pid: u32) -> Result<u64> {
    let vector = fs::read(format!("/proc/{pid}/auxv"))?;
    let words: Vec<_> = vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    let entry = words.as_chunks().0.iter().find(|[tag, _]| *tag == AT_ENTRY);
    Ok(entry.context("it has no entry point")?[1])
}

/// Returns the descriptors that a process has open, other than spare ones.
pub fn open_descriptors(pid: u32) -> Result<Vec<RawFd>> {
    let mut descriptors = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        descriptors.push(entry?.file_name().to_string_lossy().parse()?);
    }
    descriptors.retain(|descriptor| *descriptor < FIRST_SPARE_DESCRIPTOR);
    Ok(descriptors)
}

/// Gives a template a spare copy of each descriptor, from which a worker gets back one that it has closed.
fn copy_descriptors(tracee: &mut Tracee) -> Result<Vec<SpareDescriptor>> {
    let descriptors = open_descriptors(tracee.pid())?;
    ensure!(descriptors.len() <= MAX_DESCRIPTORS, "it has too many descriptors");
    let mut spares = Vec::new();
    for (descriptor, expected) in descriptors.into_iter().zip(0..) {
        // Forks would share an open file's offset.
        let is_pipe = fs::metadata(format!("/proc/{}/fd/{descriptor}", tracee.pid()))?.file_type().is_fifo();
        ensure!(is_pipe && descriptor == expected, "it has opened or closed a file before it starts");
        spares.push(SpareDescriptor::Kept { closes_on_exec: tracee.closes_on_exec(descriptor)? });
        tracee.duplicate(descriptor, FIRST_SPARE_DESCRIPTOR + descriptor, true)?;
    }
    Ok(spares)
}
