//! A tracer can have a stopped tracee make a system call, by pointing its registers at one and running it until that
//! returns.
//!
//! An injected call leaves the tracee's registers changed. The tracee must be unable to run code of its own instead, so it
//! must have its vDSO as the kernel mapped it, and no restartable sequences, whose handlers the kernel jumps to after a
//! stop.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;

use super::registers::SYSCALL_INSTRUCTION;
use super::tracee::{Stop, Tracee};
use crate::seccomp::SyscallFilter;

/// A function may keep data this far below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;

/// A system call reports an error by returning its negated number, which is at most this.
const MAX_ERRNO: i32 = 4095;

const RSEQ_FLAG_UNREGISTER: u64 = 1;

/// A `SignalAction` is what a process does on one signal, in the kernel's layout.
#[derive(Debug, Clone, Copy)]
pub struct SignalAction([u8; 32]);

impl Tracee {
    /// Finds the instruction for injected calls in `vdso`, which every process has. Call this before any other method
    /// of this file.
    pub fn prepare_injection(&mut self, vdso: &Range<u64>) -> io::Result<()> {
        let mut code = vec![0; usize::try_from(vdso.end - vdso.start).map_err(io::Error::other)?];
        self.read(vdso.start, &mut code)?;
        let offset = code.windows(2).position(|bytes| bytes == SYSCALL_INSTRUCTION);
        self.syscall_instruction = offset.map(|offset| vdso.start + offset as u64);
        Ok(())
    }

    /// Has the tracee install `filter`, and leaves its registers as they were. It must have `no_new_privs`.
    pub fn install_filter(&mut self, filter: &SyscallFilter) -> io::Result<()> {
        let registers = self.registers()?.outside_call();
        let instructions = filter.to_bytes();
        let count = instructions.len() as u64 / 8;
        self.with_stack_space(16 + instructions.len(), |tracee, address| {
            // This is a `sock_fprog`, which the instructions follow.
            let program = [&count.to_ne_bytes()[..], &(address + 16).to_ne_bytes(), &instructions].concat();
            tracee.write(&[(address, &program)])?;
            tracee.inject(libc::SYS_seccomp, &[libc::SECCOMP_SET_MODE_FILTER.into(), 0, address])
        })?;
        self.set_registers(registers)
    }

    /// Has the tracee stop using restartable sequences, and leaves its registers as they were. It must not have run any
    /// untrusted code yet.
    pub fn end_restartable_sequences(&mut self) -> io::Result<()> {
        let Some([address, length, signature]) = self.restartable_sequences()? else { return Ok(()) };
        let registers = self.registers()?.outside_call();
        self.inject(libc::SYS_rseq, &[address, length, RSEQ_FLAG_UNREGISTER, signature])?;
        self.set_registers(registers)
    }

    /// Has the tracee fork, and returns the copy, which is a stopped child of this process.
    pub fn fork(&mut self) -> io::Result<Tracee> {
        let flags = (libc::CLONE_PARENT | libc::SIGCHLD).unsigned_abs();
        let pid = self.inject(libc::SYS_clone, &[flags.into(), 0, 0, 0, 0])?;
        let mut copy = Tracee::adopt(u32::try_from(pid).map_err(io::Error::other)?)?;
        copy.syscall_instruction = self.syscall_instruction;
        Ok(copy)
    }

    /// Has the tracee move its program break, and returns where that is afterwards. An address of 0 moves nothing.
    pub fn set_break(&mut self, address: u64) -> io::Result<u64> {
        self.inject(libc::SYS_brk, &[address])
    }

    /// Has the tracee unmap whatever lies in `range`.
    pub fn unmap(&mut self, range: &Range<u64>) -> io::Result<()> {
        self.inject(libc::SYS_munmap, &[range.start, range.end - range.start]).map(drop)
    }

    /// Returns whether one of the tracee's descriptors would be closed by `exec`.
    pub fn closes_on_exec(&mut self, descriptor: RawFd) -> io::Result<bool> {
        Ok(self.inject(libc::SYS_fcntl, &[word(descriptor), word(libc::F_GETFD)])? != 0)
    }

    /// Has the tracee make `target` a copy of `source`.
    pub fn duplicate(&mut self, source: RawFd, target: RawFd, closes_on_exec: bool) -> io::Result<()> {
        let flags = if closes_on_exec { libc::O_CLOEXEC } else { 0 };
        self.inject(libc::SYS_dup3, &[source, target, flags].map(word)).map(drop)
    }

    /// Has the tracee close any descriptors in `range`.
    pub fn close(&mut self, range: Range<RawFd>) -> io::Result<()> {
        self.inject(libc::SYS_close_range, &[range.start, range.end - 1, 0].map(word)).map(drop)
    }

    /// Returns what the tracee does on a signal.
    pub fn signal_action(&mut self, signal: i32) -> io::Result<SignalAction> {
        let mut action = SignalAction([0; 32]);
        self.with_stack_space(action.0.len(), |tracee, address| {
            tracee.inject(libc::SYS_rt_sigaction, &[word(signal), 0, address, 8])?;
            tracee.read(address, &mut action.0)
        })?;
        Ok(action)
    }

    /// Sets what the tracee does on a signal.
    pub fn set_signal_action(&mut self, signal: i32, action: &SignalAction) -> io::Result<()> {
        self.with_stack_space(action.0.len(), |tracee, address| {
            tracee.write(&[(address, &action.0)])?;
            tracee.inject(libc::SYS_rt_sigaction, &[word(signal), address, 0, 8]).map(drop)
        })
    }

    /// Gives `work` the address of `length` unused bytes on the tracee's stack. Afterwards it puts back what was there,
    /// because a faulty program's result can depend on that.
    fn with_stack_space<T>(
        &mut self,
        length: usize,
        work: impl FnOnce(&mut Tracee, u64) -> io::Result<T>,
    ) -> io::Result<T> {
        let address = self.registers()?.stack_pointer().wrapping_sub(RED_ZONE_BYTES + length as u64) & !15;
        let mut original = vec![0; length];
        self.read(address, &mut original)?;
        let result = work(self, address)?;
        self.write(&[(address, &original)])?;
        Ok(result)
    }

    fn inject(&mut self, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let registers = self.registers()?.calling(number.unsigned_abs(), arguments);
        if self.stop == Some(Stop::Call) {
            self.set_registers(registers)?;
        } else {
            let instruction = self.syscall_instruction.ok_or(io::ErrorKind::Unsupported)?;
            self.set_registers(registers.outside_call().jumping_to(instruction))?;
            self.run_to_call_boundary()?;
            // The tracer decides on no call here, so any other must not be made.
            let entered = self.registers()?;
            if (entered.call_number(), entered.arguments())
                != (registers.call_number(), registers.arguments())
            {
                return Err(io::Error::other("the process has made a call of its own"));
            }
        }
        self.run_to_call_boundary()?;
        let result = self.registers()?.result();
        match i32::try_from(result.wrapping_neg()) {
            Ok(errno @ 1..=MAX_ERRNO) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(result),
        }
    }

    fn run_to_call_boundary(&mut self) -> io::Result<()> {
        loop {
            self.restart(libc::PTRACE_SYSCALL, 0)?;
            match self.wait()? {
                Stop::CallBoundary => return Ok(()),
                Stop::Call | Stop::Forked | Stop::Interrupted => {}
                stop => return Err(io::Error::other(format!("an injected call was cut short: {stop:?}"))),
            }
        }
    }
}

fn word(value: i32) -> u64 {
    value.cast_unsigned().into()
}
