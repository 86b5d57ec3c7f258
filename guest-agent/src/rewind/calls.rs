//! The agent decides on each system call at which a traced process stops, and notes what the call changes.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use anyhow::{Result, bail, ensure};
use flashpan_confine::seccomp::{FIRST_SPARE_DESCRIPTOR, MAX_CHOSEN_DESCRIPTOR, TracedCall};
use flashpan_confine::trace::Tracee;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::memory::{MemoryFiles, MemoryMap, MemoryUse, PAGE};
use crate::python::zygote::CELL_WORKER_PID;

/// Each stop costs the process a few microseconds, which it would not spend in a fresh cell.
const MAX_STOPS: u32 = 4000;

/// A process that makes this many descriptors cannot reach the spare ones.
const MAX_NEW_DESCRIPTORS: RawFd = FIRST_SPARE_DESCRIPTOR - 2 * MAX_CHOSEN_DESCRIPTOR;

/// These files are outside the root file system, and show nothing of earlier cases. Rust's runtime reads the last.
const HARMLESS_FILES: [&[u8]; 3] = [NULL_DEVICE, b"/dev/urandom", b"/proc/self/maps"];
const NULL_DEVICE: &[u8] = b"/dev/null";

/// A `TracedProcess` is a template or a worker.
#[derive(Debug)]
pub struct TracedProcess {
    pub tracee: Tracee,
    pub memory: MemoryFiles,
    pub changes: Changes,
}

/// `Changes` lists what a process has done since it was last rewound, apart from writing to its memory.
#[derive(Debug, Default)]
pub struct Changes {
    /// The process has done something that a rewind does not undo.
    pub are_lasting: bool,
    /// The process has moved its program break, or changed any mapping.
    pub has_remapped: bool,
    /// This is the lowest address to which the process has moved its program break.
    pub lowest_break: Option<u64>,
    /// The process has closed, replaced or flagged these descriptors.
    pub descriptors: BTreeSet<RawFd>,
    /// This is how many descriptors the process has made.
    pub new_descriptors: RawFd,
    /// The process has set its actions on these signals.
    pub signals: BTreeSet<i32>,
    pub peak_memory: MemoryUse,
    stops: u32,
}

/// `CallRules` holds what a decision depends on besides the call.
#[derive(Debug, Clone, Copy)]
pub struct CallRules<'a> {
    pub workspace: &'a OwnedFd,
    /// A rewind expects to find these mappings as they were.
    pub kept_mappings: &'a MemoryMap,
    /// The process may remove this file from the workspace, because the next case gets a new one anyway.
    pub removable_file: Option<&'a str>,
}

/// A `Decision` says what becomes of a process that has stopped at a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Resume,
    Exited(u8),
    /// The process has sent itself this signal, which is how Python announces a checkpoint.
    Signalled(i32),
}

impl TracedProcess {
    /// Starts to watch a tracee.
    pub fn new(tracee: Tracee) -> Result<TracedProcess> {
        Ok(TracedProcess { memory: MemoryFiles::open(tracee.pid())?, tracee, changes: Changes::default() })
    }

    /// Adds the memory that the process has now to its peak, and returns the peak.
    pub fn sample_memory(&mut self) -> Result<MemoryUse> {
        self.changes.peak_memory = self.changes.peak_memory.max(self.memory.usage()?);
        Ok(self.changes.peak_memory)
    }

    /// Decides on the call at which the process has stopped, or fails if the case needs a fresh cell for it.
    ///
    /// The process has one thread and no shared memory, so a path cannot change between this check and the call.
    pub fn decide(&mut self, rules: CallRules<'_>) -> Result<Decision> {
        self.changes.stops += 1;
        ensure!(self.changes.stops <= MAX_STOPS, "it makes too many calls that must be checked");
        let registers = self.tracee.registers()?;
        match TracedCall::decode(registers.call_number(), registers.arguments()) {
            TracedCall::Exit(code) => return Ok(Decision::Exited(code)),
            TracedCall::SignalGroup(signal) => {
                self.tracee.skip_call(0)?;
                return Ok(Decision::Signalled(signal));
            }
            // The real id would tell how many workers earlier cases have used up.
            TracedCall::OwnId => self.tracee.skip_call(CELL_WORKER_PID.into())?,
            // They would let the process run during a rewind. The C library does without them.
            TracedCall::RestartableSequences => {
                self.tracee.skip_call(i64::from(-Errno::NOSYS.raw_os_error()).cast_unsigned())?;
            }
            TracedCall::Break(0) | TracedCall::Query => {}
            TracedCall::Break(address) => {
                // Memory is given back only by these calls, so the peak is among their samples and the last.
                self.sample_memory()?;
                self.changes.has_remapped = true;
                self.changes.lowest_break = Some(self.changes.lowest_break.unwrap_or(u64::MAX).min(address));
            }
            TracedCall::Remap(ranges) => {
                self.sample_memory()?;
                self.changes.has_remapped = true;
                for range in ranges {
                    let whole_pages =
                        range.start..range.end.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
                    // Calls are injected through the vDSO.
                    let vdso = rules.kept_mappings.vdso()?;
                    ensure!(
                        whole_pages.end <= vdso.start || vdso.end <= whole_pages.start,
                        "it changes its vDSO"
                    );
                    self.changes.are_lasting |= rules.kept_mappings.overlaps(&whole_pages);
                }
            }
            TracedCall::Inspect { directory, path } => {
                let path = self.tracee.read_path(path)?;
                // With no path, the call is about the descriptor.
                if !(path.is_empty() && (0..FIRST_SPARE_DESCRIPTOR).contains(&directory)) {
                    check_path(rules.workspace, directory, &path)?;
                }
            }
            TracedCall::Open { directory, path, writes } => {
                let path = self.tracee.read_path(path)?;
                ensure!(!writes || path == NULL_DEVICE, "it writes to a file");
                if !HARMLESS_FILES.contains(&&*path) {
                    check_path(rules.workspace, directory, &path)?;
                }
                self.count_new_descriptor()?;
            }
            TracedCall::Unlink { path } => {
                let path = self.tracee.read_path(path)?;
                ensure!(
                    rules.removable_file.is_some_and(|file| file.as_bytes() == path),
                    "it removes a file"
                );
            }
            TracedCall::ChangeDescriptor(descriptor) => {
                self.changes.descriptors.insert(descriptor);
            }
            TracedCall::Duplicate => self.count_new_descriptor()?,
            TracedCall::SetSignalAction(signal) => {
                self.changes.signals.insert(signal);
            }
            TracedCall::Lasting | TracedCall::SignalReturn => self.changes.are_lasting = true,
            TracedCall::Other(name) => bail!("it calls {name}"),
        }
        Ok(Decision::Resume)
    }

    fn count_new_descriptor(&mut self) -> Result<()> {
        self.changes.new_descriptors += 1;
        ensure!(self.changes.new_descriptors <= MAX_NEW_DESCRIPTORS, "it opens too many files");
        Ok(())
    }
}

/// Fails unless looking `path` up stays in the root file system. `/proc`, `/sys` and `/dev` would show other processes,
/// and what earlier cases have used.
fn check_path(workspace: &OwnedFd, directory: RawFd, path: &[u8]) -> Result<()> {
    ensure!(directory == rustix::fs::CWD.as_raw_fd(), "it looks a path up from a descriptor");
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    match rustix::fs::openat2(workspace, path, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
        Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
        Err(_) => bail!("it looks outside the root file system"),
    }
}
