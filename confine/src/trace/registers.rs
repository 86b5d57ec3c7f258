//! These are the registers of x86-64, as `ptrace` presents them.

/// This is the `syscall` instruction.
pub(super) const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
/// This is the `int3` instruction.
pub(super) const BREAKPOINT_INSTRUCTION: u8 = 0xcc;

// These are indexes into the kernel's `user_regs_struct`.
const RAX: usize = 10;
const ORIG_RAX: usize = 15;
const RIP: usize = 16;
const EFLAGS: usize = 18;
const RSP: usize = 19;
/// A call's arguments are in `rdi`, `rsi`, `rdx`, `r10`, `r8` and `r9`.
const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];

/// A program can change this flag, and its tracer cannot.
const ID_FLAG: u64 = 1 << 21;

/// `Registers` holds a stopped process's general registers.
#[derive(Debug, Clone, Copy, Default)]
pub struct Registers(pub(super) [u64; 27]);

/// A `ProcessorState` is all that the kernel keeps for a stopped thread and that the thread can change by itself, or by
/// blocking signals.
#[derive(Debug)]
pub struct ProcessorState {
    pub(super) general: Registers,
    /// These are the floating-point, vector and protection key registers, and the next is the number of their set.
    pub(super) extended: Vec<u8>,
    pub(super) extended_set: usize,
    pub(super) blocked_signals: u64,
}

impl Registers {
    /// Returns the number of the system call at which the process has stopped.
    pub fn call_number(&self) -> u64 {
        self.0[ORIG_RAX]
    }

    /// Returns that call's arguments.
    pub fn arguments(&self) -> [u64; 6] {
        ARGUMENTS.map(|index| self.0[index])
    }

    pub(super) fn result(&self) -> u64 {
        self.0[RAX]
    }

    pub(super) fn instruction_pointer(&self) -> u64 {
        self.0[RIP]
    }

    pub(super) fn stack_pointer(&self) -> u64 {
        self.0[RSP]
    }

    /// Says whether a tracer can turn these registers into `other`.
    pub(super) fn can_become(&self, other: &Registers) -> bool {
        (self.0[EFLAGS] ^ other.0[EFLAGS]) & ID_FLAG == 0
    }

    pub(super) fn jumping_to(mut self, address: u64) -> Registers {
        self.0[RIP] = address;
        self
    }

    /// Returns registers with which the kernel neither makes nor restarts the call that the process has stopped in.
    pub(super) fn outside_call(mut self) -> Registers {
        self.0[ORIG_RAX] = u64::MAX;
        self
    }

    /// Does as [`Registers::outside_call`], and has the call seem to return `result`.
    pub(super) fn returning(mut self, result: u64) -> Registers {
        self.0[RAX] = result;
        self.outside_call()
    }

    /// Returns registers that ask for this call, whether the process is about to enter a call or has just entered one.
    pub(super) fn calling(mut self, number: u64, arguments: &[u64]) -> Registers {
        self.0[RAX] = number;
        self.0[ORIG_RAX] = number;
        for (index, argument) in ARGUMENTS.into_iter().zip(arguments) {
            self.0[index] = *argument;
        }
        self
    }
}
