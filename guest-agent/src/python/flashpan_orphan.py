"""Forks a process that the init of its PID namespace adopts, for the price of one fork.

Only an orphan is adopted, so there must be an intermediate process that forks and exits. An ordinary one has
the zygote's page tables copied and torn down for nothing. This one shares the zygote's memory, as after
`vfork`, and so it must not run Python. It runs the C library's `daemon`, which forks and exits, on a stack of
its own:

    zygote         swapcontext ─▶ clone(CLONE_VM | CLONE_VFORK) ·············▶ resumes
    intermediate                    └─▶ daemon: fork, _exit
    orphan                                        └─▶ setsid ─▶ resumes
"""

import ctypes
import os

CLONE_VM = 0x100
CLONE_VFORK = 0x4000
CLONE_CHILD_CLEARTID = 0x200000
CLONE_CHILD_SETTID = 0x1000000
# With this flag, `waitpid` sees only the children that send no signal when they exit.
WAIT_CLONE = -0x80000000
# The handlers that libraries have registered for a fork run on one of these stacks.
STACK_BYTES = 256 << 10
# On x86_64, the C library registers for restartable sequences with this call, length and signature.
RSEQ_CALL, RSEQ_BYTES, RSEQ_SIGNATURE = 334, 32, 0x53053053

libc = ctypes.PyDLL(None)


class Context(ctypes.Structure):
    """A `Context` is a `ucontext_t`. Only its first fields are needed."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
        ("opaque", ctypes.c_char * 5120),
    )


def fork_twice() -> bool:
    """Forks an orphan that leads a new session, and returns whether this process is the orphan."""
    try:
        intermediate = os.fork()
    except OSError:
        return False
    if intermediate:
        os.waitpid(intermediate, 0)
        return False
    intermediate = os.getpid()
    if os.fork():
        os._exit(0)
    os.setsid()
    wait_for_adoption(intermediate)
    return True


def wait_for_adoption(intermediate: int) -> None:
    """Returns once the intermediate process has exited."""
    while os.getppid() == intermediate:
        os.sched_yield()


def find_rseq_area() -> "ctypes.c_void_p | None":
    """Returns the area that the C library has registered for this thread's restartable sequences, if any."""
    if not hasattr(libc, "__rseq_size") or not ctypes.c_uint.in_dll(libc, "__rseq_size").value:
        return None
    libc.pthread_self.restype = ctypes.c_size_t
    return ctypes.c_void_p(libc.pthread_self() + ctypes.c_long.in_dll(libc, "__rseq_offset").value)


class SharedMemoryFork:
    """A `SharedMemoryFork` does the work of `fork_twice` through an intermediate that shares this memory."""

    def __init__(self) -> None:
        libc.malloc.restype = ctypes.c_void_p
        self.makecontext, self.swapcontext = libc.makecontext, libc.swapcontext
        self.before_fork, self.after_fork = libc.PyOS_BeforeFork, libc.PyOS_AfterFork_Child
        # The kernel writes the intermediate's pid here, and clears it when the intermediate exits.
        self.intermediate = ctypes.c_int()
        self.resume = ctypes.byref(Context())
        self.start, detach = self.new_context(), self.new_context()
        self.detach_call = (detach, libc.daemon, 2, 1, 1)
        flags = CLONE_VM | CLONE_VFORK | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID
        stack_top = ctypes.c_void_p(libc.malloc(STACK_BYTES) + STACK_BYTES)
        arguments = (libc.setcontext, stack_top, flags, detach, None, None, ctypes.byref(self.intermediate))
        self.start_call = (self.start, libc.clone, len(arguments), *arguments)
        self.abandon = self.new_context()
        self.syscall, self.rseq_area = libc.syscall, find_rseq_area()

    def new_context(self) -> object:
        """Returns a pointer to a context with a stack, which resumes Python when its function returns."""
        context = Context()
        libc.getcontext(ctypes.byref(context))
        context.link = ctypes.cast(self.resume, ctypes.c_void_p)
        context.stack, context.stack_bytes = libc.malloc(STACK_BYTES), STACK_BYTES
        return ctypes.byref(context)

    def __call__(self) -> bool:
        self.makecontext(*self.detach_call)
        self.makecontext(*self.start_call)
        self.swapcontext(self.resume, self.start)
        intermediate = self.intermediate.value
        if not intermediate:
            self.reap_intermediate()
            return False
        if intermediate == os.getpid():
            # The fork has failed, and the intermediate has come back here on the zygote's stack. So the
            # zygote cannot resume, and is sent to `_exit` instead.
            self.makecontext(self.abandon, libc._exit, 1, 1)
            ctypes.memmove(self.resume, self.abandon, ctypes.sizeof(Context))  # type: ignore[arg-type]
            os._exit(1)
        # The kernel has dropped this registration with the shared memory, and the C library counts on it.
        if self.rseq_area:
            self.syscall(RSEQ_CALL, self.rseq_area, RSEQ_BYTES, 0, RSEQ_SIGNATURE)
        # The zygote has only one Python thread, so the first of these need not come before the fork.
        self.before_fork()
        self.after_fork()
        wait_for_adoption(intermediate)
        return True

    def reap_intermediate(self) -> None:
        """Exits if the intermediate was killed, since it may have held a lock in this process's memory."""
        try:
            _, status = os.waitpid(-1, WAIT_CLONE)
        except ChildProcessError:
            # None could be made.
            return
        if status:
            os._exit(1)


# musl has no contexts, and a tunable can turn on shadow stacks, which the intermediate would share too.
can_share_memory = hasattr(libc, "makecontext") and "GLIBC_TUNABLES" not in os.environ
fork_orphan = SharedMemoryFork() if can_share_memory and os.uname().machine == "x86_64" else fork_twice
