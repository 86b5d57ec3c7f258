//! This module sorts the system calls of a process that is to be rewound.
//!
//! A process can be rewound only while the kernel holds no state of its that is not put back. So the filter allows the
//! calls that leave none, and stops the process at every other, for its tracer to decide.

use std::ops::Range;
use std::os::fd::RawFd;

use anyhow::Result;
use seccompiler::SeccompCmpOp::{Eq, Lt};
use seccompiler::{SeccompAction, SeccompRule};
use syscalls::Sysno;

use super::filter::SyscallFilter;
use super::rules::{Rules, masked, names, number, rule, unconditional};

/// The process keeps spare copies of its descriptors from this number on, and may not use them.
pub const FIRST_SPARE_DESCRIPTOR: RawFd = 1008;

/// The process may ask for a descriptor with a number below this.
pub const MAX_CHOSEN_DESCRIPTOR: RawFd = 128;

/// These change nothing, but for the set of blocked signals, which is put back with the registers.
const ALWAYS_ALLOWED: &str = "rt_sigprocmask getrandom gettimeofday time getcwd uname sysinfo getrlimit
    getuid geteuid getgid getegid getgroups";

/// These use a descriptor, which is one of the tracer's pipes or a file that is open for reading.
const DESCRIPTOR_CALLS: &str = "read write readv writev pread64 lseek fstat getdents64";

/// These change the process in ways that are not undone, and that end with it.
const LASTING_CALLS: &str = "sigaltstack arch_prctl set_tid_address set_robust_list";

/// The other clocks count CPU time, which a rewind does not put back.
const WALL_CLOCKS: [libc::clockid_t; 6] = [
    libc::CLOCK_REALTIME,
    libc::CLOCK_MONOTONIC,
    libc::CLOCK_MONOTONIC_RAW,
    libc::CLOCK_REALTIME_COARSE,
    libc::CLOCK_MONOTONIC_COARSE,
    libc::CLOCK_BOOTTIME,
];

/// These are `TCGETS`, `TCGETS2` and `TIOCGWINSZ`, which ask about a terminal.
const TERMINAL_QUERIES: [i32; 3] = [0x5401, 0x802c_542a_u32.cast_signed(), 0x5413];
const FIONCLEX: i32 = 0x5450;
const FIOCLEX: i32 = 0x5451;

/// A `TracedCall` says what a call would do at which the filter has stopped the process.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TracedCall {
    Exit(u8),
    /// The call returns the id of the process or of its thread.
    OwnId,
    /// The call sends this signal to the process's own group.
    SignalGroup(i32),
    /// The call returns from a signal handler.
    SignalReturn,
    /// The call registers for restartable sequences.
    RestartableSequences,
    /// The call moves the program break to this address.
    Break(u64),
    /// The call replaces, moves, clears or protects the memory in these ranges.
    Remap([Range<u64>; 2]),
    /// The call looks a path up from a directory, and changes nothing there.
    Inspect {
        directory: RawFd,
        path: u64,
    },
    /// The call opens a path. If it `writes`, it may also create or truncate the file.
    Open {
        directory: RawFd,
        path: u64,
        writes: bool,
    },
    /// The call removes a path, which starts from the working directory.
    Unlink {
        path: u64,
    },
    /// The call closes, replaces or flags this descriptor.
    ChangeDescriptor(RawFd),
    /// The call makes a new descriptor.
    Duplicate,
    /// The call sets what the process does on this signal.
    SetSignalAction(i32),
    /// The call changes nothing.
    Query,
    /// The call changes the process in a way that is not undone, and that ends with it.
    Lasting,
    /// The call may do anything else. This is its name.
    Other(&'static str),
}

impl SyscallFilter {
    /// Returns the filter for the process `pid` and its forks, which are to be rewound. Without a tracer, a call that it
    /// does not allow fails.
    pub fn for_rewinding(pid: u32) -> Result<SyscallFilter> {
        let own_descriptor = || (0, Lt, FIRST_SPARE_DESCRIPTOR);
        let command = |value: i32| rule(&[own_descriptor(), (1, Eq, value)]);
        let mut rules: Rules = unconditional(names(ALWAYS_ALLOWED));
        let mut allow = |calls: &str, when: Vec<SeccompRule>| {
            rules.extend(names(calls).filter_map(number).map(|call| (call, when.clone())));
        };
        allow(DESCRIPTOR_CALLS, vec![rule(&[own_descriptor()])]);
        allow("fcntl", [libc::F_GETFD, libc::F_GETFL].map(command).into());
        allow("ioctl", TERMINAL_QUERIES.map(command).into());
        // A mapping that replaces nothing is found and removed at the rewind.
        allow("mmap", vec![rule(&[(3, masked(libc::MAP_FIXED | libc::MAP_HUGETLB), 0)])]);
        allow("clock_gettime clock_getres", WALL_CLOCKS.map(|clock| rule(&[(0, Eq, clock)])).into());
        // The process must not sleep, because its CPU time stands for its wall time.
        allow("poll", vec![rule(&[(2, Eq, 0)])]);
        allow("futex", vec![rule(&[(1, Eq, libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG)])]);
        allow("sched_getaffinity", [0, pid.cast_signed()].map(|pid| rule(&[(0, Eq, pid)])).into());
        SyscallFilter::new(rules, SeccompAction::Allow, SeccompAction::Trace(0))
    }
}

impl TracedCall {
    /// Decodes the call with this number and these arguments.
    pub fn decode(number: u64, arguments: [u64; 6]) -> TracedCall {
        let name =
            usize::try_from(number).ok().and_then(Sysno::new).map_or("an unknown call", |call| call.name());
        TracedCall::decode_named(name, arguments)
    }

    fn decode_named(name: &'static str, arguments: [u64; 6]) -> TracedCall {
        // The kernel ignores the upper half of an argument that is an `int`.
        #[expect(clippy::cast_possible_truncation)]
        let int = |index: usize| arguments[index] as i32;
        let range = |start: usize, length: usize| {
            arguments[start]..arguments[start].saturating_add(arguments[length])
        };
        let is_own = |index| (0..FIRST_SPARE_DESCRIPTOR).contains(&int(index));
        let may_choose = |index| (0..MAX_CHOSEN_DESCRIPTOR).contains(&int(index));
        let open = |directory, path: usize| {
            let writes = int(path + 1) & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) != 0;
            TracedCall::Open { directory, path: arguments[path], writes }
        };
        match name {
            "exit" | "exit_group" => TracedCall::Exit(arguments[0].to_le_bytes()[0]),
            "getpid" | "gettid" => TracedCall::OwnId,
            "kill" if int(0) == 0 => TracedCall::SignalGroup(int(1)),
            "rseq" => TracedCall::RestartableSequences,
            "rt_sigreturn" => TracedCall::SignalReturn,
            "brk" => TracedCall::Break(arguments[0]),
            "munmap" => TracedCall::Remap([range(0, 1), 0..0]),
            "mmap" if int(3) & libc::MAP_HUGETLB == 0 => TracedCall::Remap([range(0, 1), 0..0]),
            "mprotect" if int(2) & !(libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) == 0 => {
                TracedCall::Remap([range(0, 1), 0..0])
            }
            "madvise" if matches!(int(2), libc::MADV_DONTNEED | libc::MADV_FREE | libc::MADV_HUGEPAGE) => {
                TracedCall::Remap([range(0, 1), 0..0])
            }
            "mremap" => {
                let target = if int(3) & libc::MREMAP_FIXED == 0 { 0..0 } else { range(4, 2) };
                TracedCall::Remap([range(0, 1), target])
            }
            "stat" | "lstat" | "access" | "readlink" => {
                TracedCall::Inspect { directory: libc::AT_FDCWD, path: arguments[0] }
            }
            "newfstatat" | "statx" | "faccessat" | "faccessat2" | "readlinkat" => {
                TracedCall::Inspect { directory: int(0), path: arguments[1] }
            }
            "open" => open(libc::AT_FDCWD, 0),
            "openat" => open(int(0), 1),
            "unlink" => TracedCall::Unlink { path: arguments[0] },
            "close" if int(0) < FIRST_SPARE_DESCRIPTOR => TracedCall::ChangeDescriptor(int(0)),
            "dup" if is_own(0) => TracedCall::Duplicate,
            "dup2" | "dup3" if is_own(0) && may_choose(1) => TracedCall::ChangeDescriptor(int(1)),
            "fcntl" if is_own(0) && int(1) == libc::F_SETFD => TracedCall::ChangeDescriptor(int(0)),
            "fcntl"
                if is_own(0) && matches!(int(1), libc::F_DUPFD | libc::F_DUPFD_CLOEXEC) && may_choose(2) =>
            {
                TracedCall::Duplicate
            }
            "ioctl" if is_own(0) && matches!(int(1), FIOCLEX | FIONCLEX) => {
                TracedCall::ChangeDescriptor(int(0))
            }
            "rt_sigaction" if arguments[1] == 0 => TracedCall::Query,
            "rt_sigaction" => TracedCall::SetSignalAction(int(0)),
            "prlimit64" if int(0) == 0 && arguments[2] == 0 => TracedCall::Query,
            _ if names(LASTING_CALLS).any(|lasting| lasting == name) => TracedCall::Lasting,
            _ => TracedCall::Other(name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(name: &'static str, given: &[u64]) -> TracedCall {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        TracedCall::decode_named(name, arguments)
    }

    #[test]
    fn the_spare_descriptors_are_out_of_reach() {
        let spare = FIRST_SPARE_DESCRIPTOR.unsigned_abs().into();
        assert_eq!(decode("dup2", &[2, 1]), TracedCall::ChangeDescriptor(1));
        for (name, arguments) in [
            ("close", [spare, 0, 0]),
            ("close", [spare | 1 << 32, 0, 0]),
            ("dup", [spare, 0, 0]),
            ("dup2", [1, spare, 0]),
            ("fcntl", [1, libc::F_DUPFD.unsigned_abs().into(), spare]),
        ] {
            assert_eq!(decode(name, &arguments), TracedCall::Other(name));
        }
    }

    #[test]
    fn a_move_touches_both_of_its_ranges_however_long_they_are() {
        let fixed = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED).unsigned_abs().into();
        assert_eq!(decode("mremap", &[8, 1, u64::MAX, fixed, 16]), TracedCall::Remap([8..9, 16..u64::MAX]));
        assert_eq!(decode("mremap", &[8, 1, 2, 0, 16]), TracedCall::Remap([8..9, 0..0]));
    }

    #[test]
    fn truncating_or_creating_is_writing() {
        for (flags, writes) in
            [(libc::O_CLOEXEC, false), (libc::O_TRUNC, true), (libc::O_CREAT, true), (libc::O_RDWR, true)]
        {
            let call = decode("openat", &[5, 64, flags.unsigned_abs().into()]);
            assert_eq!(call, TracedCall::Open { directory: 5, path: 64, writes });
        }
    }
}
