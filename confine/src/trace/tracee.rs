//! A tracee is a single-threaded process that this one traces.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::registers::{BREAKPOINT_INSTRUCTION, ProcessorState, Registers};
use crate::errno::check;

const OPTIONS: libc::c_int = libc::PTRACE_O_EXITKILL
    | libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEEXEC;

const GENERAL_REGISTERS: usize = 1;
const FLOATING_POINT_REGISTERS: usize = 2;
const EXTENDED_REGISTERS: usize = 0x202;
/// No processor's `XSAVE` area is this large.
const MAX_EXTENDED_BYTES: usize = 64 << 10;

const PTRACE_GETSIGMASK: libc::c_uint = 0x420a;
const PTRACE_SETSIGMASK: libc::c_uint = 0x420b;
const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;

/// One call to `process_vm_writev` takes at most this many pieces.
const MAX_PIECES: usize = 1024;

/// A `Tracee` is a traced child of this process. Dropping it kills and reaps it.
#[derive(Debug)]
pub struct Tracee {
    pid: Pid,
    memory: File,
    /// This is the address of a `syscall` instruction, through which calls are injected.
    pub(super) syscall_instruction: Option<u64>,
    /// This is why the tracee is stopped, if it is.
    pub(super) stop: Option<Stop>,
}

/// A `Stop` says why a tracee is not running.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Its seccomp filter has passed a system call to the tracer. The call has not been made yet.
    Call,
    /// It is entering or leaving a system call that the tracer has injected.
    CallBoundary,
    /// This signal is about to be delivered.
    Signal(i32),
    /// The tracer has interrupted it.
    Interrupted,
    Forked,
    Executed,
    Ended,
}

impl Tracee {
    /// Starts to trace a child, which goes on running.
    pub fn seize(pid: u32) -> io::Result<Tracee> {
        let tracee = Tracee::of(pid)?;
        tracee.request(libc::PTRACE_SEIZE, 0, OPTIONS.unsigned_abs() as usize)?;
        Ok(tracee)
    }

    /// Takes over a child that is traced already, and waits for its first stop.
    pub fn adopt(pid: u32) -> io::Result<Tracee> {
        let mut tracee = Tracee::of(pid)?;
        tracee.wait()?;
        tracee.request(libc::PTRACE_SETOPTIONS, 0, OPTIONS.unsigned_abs() as usize)?;
        Ok(tracee)
    }

    fn of(pid: u32) -> io::Result<Tracee> {
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Tracee { pid, memory, syscall_instruction: None, stop: None })
    }

    /// Returns the tracee's pid.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Returns the CPU time that the tracee has used.
    pub fn cpu_time(&self) -> io::Result<Duration> {
        crate::clock::cpu_time_of(self.pid())
    }

    /// Waits until the tracee stops.
    pub fn wait(&mut self) -> io::Result<Stop> {
        self.wait_with(0)?.ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    /// Returns why the tracee has stopped, unless it is still running.
    pub fn try_wait(&mut self) -> io::Result<Option<Stop>> {
        self.wait_with(libc::WNOHANG)
    }

    fn wait_with(&mut self, options: libc::c_int) -> io::Result<Option<Stop>> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        if check(unsafe { libc::waitpid(self.pid.as_raw_pid(), &raw mut status, options | libc::__WALL) })?
            == 0
        {
            return Ok(None);
        }
        self.stop = Some(match (status >> 16, libc::WSTOPSIG(status)) {
            _ if !libc::WIFSTOPPED(status) => Stop::Ended,
            (libc::PTRACE_EVENT_SECCOMP, _) => Stop::Call,
            (libc::PTRACE_EVENT_FORK, _) => Stop::Forked,
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Executed,
            (libc::PTRACE_EVENT_STOP, _) => Stop::Interrupted,
            (_, signal) if signal == libc::SIGTRAP | 0x80 => Stop::CallBoundary,
            (_, signal) => Stop::Signal(signal),
        });
        Ok(self.stop)
    }

    /// Lets the tracee run. A signal for which it has stopped is discarded.
    pub fn resume(&mut self) -> io::Result<()> {
        self.restart(libc::PTRACE_CONT, 0)
    }

    /// Lets the tracee run, and delivers `signal`, for which it has stopped.
    pub fn deliver(&mut self, signal: Signal) -> io::Result<()> {
        self.restart(libc::PTRACE_CONT, signal.as_raw())
    }

    pub(super) fn restart(&mut self, request: libc::c_uint, signal: i32) -> io::Result<()> {
        self.stop = None;
        self.request(request, 0, signal.unsigned_abs() as usize)
    }

    /// Stops a running tracee that was seized, or that was forked from one, and returns why it has stopped.
    ///
    /// If it has just stopped for another reason, it is interrupted when it next runs.
    pub fn interrupt(&mut self) -> io::Result<Stop> {
        self.request(libc::PTRACE_INTERRUPT, 0, 0)?;
        self.wait()
    }

    /// Has the call at which the tracee has stopped return `result` without being made.
    pub fn skip_call(&self, result: u64) -> io::Result<()> {
        self.set_registers(self.registers()?.returning(result))
    }

    /// Returns the general registers.
    pub fn registers(&self) -> io::Result<Registers> {
        let mut registers = Registers::default();
        // A process that has switched to 32-bit code has another, smaller set.
        if self.transfer_registers(libc::PTRACE_GETREGSET, GENERAL_REGISTERS, &mut registers.0)?
            != size_of::<Registers>()
        {
            return Err(io::Error::other("the process is running 32-bit code"));
        }
        Ok(registers)
    }

    pub(super) fn set_registers(&self, mut registers: Registers) -> io::Result<()> {
        self.transfer_registers(libc::PTRACE_SETREGSET, GENERAL_REGISTERS, &mut registers.0).map(drop)
    }

    /// Returns the state with which the tracee would go on, outside any system call.
    pub fn processor_state(&self) -> io::Result<ProcessorState> {
        let mut extended = vec![0u8; MAX_EXTENDED_BYTES];
        let mut read = |set| {
            self.transfer_registers(libc::PTRACE_GETREGSET, set, &mut extended).map(|length| (set, length))
        };
        let (extended_set, length) = match read(EXTENDED_REGISTERS) {
            // A kernel that does not use `XSAVE` gives programs no registers beyond these.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => read(FLOATING_POINT_REGISTERS)?,
            other => other?,
        };
        extended.truncate(length);
        let mut blocked_signals = 0u64;
        self.request(PTRACE_GETSIGMASK, size_of::<u64>(), (&raw mut blocked_signals).expose_provenance())?;
        Ok(ProcessorState {
            general: self.registers()?.outside_call(),
            extended,
            extended_set,
            blocked_signals,
        })
    }

    /// Puts the whole of `state` back, or fails.
    pub fn set_processor_state(&self, state: &mut ProcessorState) -> io::Result<()> {
        if !self.registers()?.can_become(&state.general) {
            return Err(io::Error::other("the process has changed a flag that cannot be put back"));
        }
        self.set_registers(state.general)?;
        self.transfer_registers(libc::PTRACE_SETREGSET, state.extended_set, &mut state.extended)?;
        self.request(
            PTRACE_SETSIGMASK,
            size_of::<u64>(),
            (&raw const state.blocked_signals).expose_provenance(),
        )
    }

    /// Returns the address, the length and the signature with which the tracee has registered for restartable sequences,
    /// if it has.
    pub(super) fn restartable_sequences(&self) -> io::Result<Option<[u64; 3]>> {
        let mut configuration = [0u64; 3];
        let size = size_of_val(&configuration);
        self.request(PTRACE_GET_RSEQ_CONFIGURATION, size, configuration.as_mut_ptr().expose_provenance())?;
        let [address, length_and_signature, _] = configuration;
        Ok((address != 0).then_some([
            address,
            length_and_signature & 0xffff_ffff,
            length_and_signature >> 32,
        ]))
    }

    /// Reads or writes a set of registers, and returns its size in bytes. `T` must be an integer type.
    fn transfer_registers<T>(
        &self,
        request: libc::c_uint,
        set: usize,
        buffer: &mut [T],
    ) -> io::Result<usize> {
        let mut piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: size_of_val(buffer) };
        self.request(request, set, (&raw mut piece).expose_provenance())?;
        Ok(piece.iov_len)
    }

    /// Has the tracee stop with `SIGTRAP` when it reaches `address`. Returns the word that the breakpoint is in.
    pub fn set_breakpoint(&self, address: u64) -> io::Result<[u8; 8]> {
        let mut original = [0; 8];
        self.read(address, &mut original)?;
        let mut patched = original;
        patched[0] = BREAKPOINT_INSTRUCTION;
        self.write_code(address, patched)?;
        Ok(original)
    }

    /// Removes the breakpoint at which the tracee has stopped, and has it go on from there.
    pub fn remove_breakpoint(&self, address: u64, original: [u8; 8]) -> io::Result<()> {
        let registers = self.registers()?;
        if registers.instruction_pointer() != address + 1 {
            return Err(io::Error::other("the process has stopped somewhere else"));
        }
        self.write_code(address, original)?;
        self.set_registers(registers.jumping_to(address))
    }

    fn write_code(&self, address: u64, word: [u8; 8]) -> io::Result<()> {
        self.request(libc::PTRACE_POKETEXT, to_usize(address), to_usize(u64::from_ne_bytes(word)))
    }

    /// Fills `buffer` from the tracee's memory. Unlike `process_vm_readv`, this leaves shared pages shared.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.memory.read_exact_at(buffer, address)
    }

    /// Returns the C string at `address`, without its end. Fails if it is longer than a path can be.
    pub fn read_path(&self, address: u64) -> io::Result<Vec<u8>> {
        // Nearly all paths are short, and a read costs more for each page.
        for capacity in [256, libc::PATH_MAX.unsigned_abs() as usize] {
            let mut path = vec![0; capacity];
            let length = self.memory.read_at(&mut path, address)?;
            if let Some(end) = path[..length].iter().position(|byte| *byte == 0) {
                path.truncate(end);
                return Ok(path);
            }
        }
        Err(io::ErrorKind::InvalidFilename.into())
    }

    /// Writes each piece to its address in the tracee's writable memory.
    pub fn write(&self, pieces: &[(u64, &[u8])]) -> io::Result<()> {
        for pieces in pieces.chunks(MAX_PIECES) {
            let mut local = Vec::with_capacity(pieces.len());
            let mut remote: Vec<libc::iovec> = Vec::new();
            for &(address, bytes) in pieces {
                local.push(libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() });
                // The kernel looks each remote piece up by itself, so neighbours are joined.
                match remote.last_mut() {
                    Some(last) if last.iov_base.addr() + last.iov_len == to_usize(address) => {
                        last.iov_len += bytes.len();
                    }
                    _ => remote.push(libc::iovec {
                        iov_base: std::ptr::without_provenance_mut(to_usize(address)),
                        iov_len: bytes.len(),
                    }),
                }
            }
            // SAFETY: the kernel only reads the local pieces, which are borrowed, and the remote ones are not in this
            // process.
            let written = unsafe {
                let [local_count, remote_count] =
                    [local.len(), remote.len()].map(|count| count as libc::c_ulong);
                libc::process_vm_writev(
                    self.pid.as_raw_pid(),
                    local.as_ptr(),
                    local_count,
                    remote.as_ptr(),
                    remote_count,
                    0,
                )
            };
            if check(written as i64)?.unsigned_abs()
                != local.iter().map(|piece| piece.iov_len as u64).sum::<u64>()
            {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }

    fn request(&self, request: libc::c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: where a request takes `data` for a pointer, the caller has passed one to memory of the right size.
        check(unsafe { libc::ptrace(request, self.pid.as_raw_pid(), address, data) }).map(drop)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        if self.stop != Some(Stop::Ended) && rustix::process::kill_process(self.pid, Signal::KILL).is_ok() {
            while self.wait().is_ok_and(|stop| stop != Stop::Ended) {}
        }
    }
}

fn to_usize(word: u64) -> usize {
    usize::try_from(word).expect("Flashpan runs only on 64-bit processors")
}
