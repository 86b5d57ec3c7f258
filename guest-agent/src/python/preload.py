"""Preloaded Python: a real `python3 main.py`, held just before it opens the script.

The interpreter imports this file as `sitecustomize`, which adds a path hook. When it has finished starting,
it asks that hook whether the script is an archive, and stays there as a zygote that forks workers. A worker
returns from the hook once it has a program, and CPython carries on as it always does. Nothing about running
a script is imitated, so frames, tracebacks and exit codes are the real ones.

Start reading at `preload`. The agent's side is in `zygote.rs` and `worker.rs`.
"""

import _io
import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import ctypes
import gc
import json
import os
import posix
import resource
import sys

from flashpan_heap import fill_holes
from flashpan_orphan import fork_orphan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TextIO

# What the agent can ask for besides an ordinary worker. `ForkKind` in `zygote.rs` has the same numbers.
FORK_ZYGOTE = 1
FORK_CELL_WORKER = 2
FORK_HARNESS_ZYGOTE = 3
FORK_ORPHANED_CELL_WORKER = 4

CLONE_NEWCGROUP = 0x02000000
CLONE_NEWPID = 0x20000000
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_SET_MODE_FILTER = 1
LANDLOCK_RESTRICT_SELF = 446
USER_HOOK = "usercustomize"
LIMIT_SIGNAL = _signal.SIGPWR
# A worker that is rewound announces its checkpoints with these. `rewind/template.rs` has the same.
PROGRAM_CHECKPOINT = _signal.SIGUSR1
CASE_CHECKPOINT = _signal.SIGTRAP
# A graded case makes this many writes to standard output before it starts to buffer.
UNBUFFERED_WRITES = 20_000
# These modules keep a random generator, and have a `seed()` that reseeds it from the system.
SEEDED_MODULES = ("random", "numpy.random", "sympy.core.random", "torch")
# Freeing an object of one of these types has no effect of its own.
CONTAINER_TYPES = frozenset((tuple, list, dict, set, frozenset))
PLAIN_TYPES = CONTAINER_TYPES.union(
    map(type, (None, True, 0, 0.0, 0j, "", b"", range(0), sys, len, int, lambda: 0, globals()["__loader__"]))
)
# A script's data is searched this far for other objects, since a longer search would cost more than it saves.
MAX_PLAIN_DEPTH = 4
MAX_PLAIN_ITEMS = 2000

libc = ctypes.PyDLL(None, use_errno=True)
# These are looked up here so that no worker pays for the lookup.
c_exit, setns, unshare, prctl, capset = (
    libc[name] for name in ("exit", "setns", "unshare", "prctl", "capset")
)
prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
CAPABILITY_HEADER = CAPABILITY_VERSION_3.to_bytes(4, sys.byteorder) + bytes(4)


def check_errno(result: int) -> int:
    """Returns the result of a C call, or raises the error that it reports."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def receive(socket: _socket.socket) -> tuple[bytes, list[int]]:
    """Returns the next message, and the descriptors that came with it."""
    data, ancillary, _, _ = socket.recvmsg(4096, _socket.CMSG_SPACE(64))
    descriptors = memoryview(ancillary[0][2]).cast("i").tolist() if ancillary else []
    return data, descriptors


def take_over_start_up() -> None:
    """Removes the traces of this module, runs the image's own `sitecustomize`, and adds the path hook."""
    directory, _, rest = os.environ.pop("PYTHONPATH").partition(":")
    if rest:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(directory)
    sys.path_importer_cache.pop(directory, None)
    del sys.modules["flashpan_heap"], sys.modules["flashpan_orphan"]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = this_module
    sys.path_hooks.insert(0, hold_before_script)  # type: ignore[arg-type]


def hold_before_script(path: str) -> None:
    """Is the path hook. By returning `None` in a worker, it tells CPython that the script is a plain file."""
    if os.path.abspath(path) != os.path.abspath(sys.argv[0]):
        raise ImportError
    sys.path_hooks.remove(hold_before_script)  # type: ignore[arg-type]
    run_or_exit(preload)


def load_modules(control: _socket.socket) -> None:
    """Loads the modules that the agent names, and the harness if it asks for that."""
    global harness_path
    harness_path, loads_harness, modules = json.loads(receive(control)[0])
    for name in modules:
        __import__(name)
    if loads_harness:
        load_harness()


def load_harness() -> None:
    """Loads the harness, unless that has been done."""
    if not hasattr(harness, "main"):
        with open(harness_path, "rb") as file:
            exec(compile(file.read(), harness_path, "exec"), vars(harness))


def prepare_to_fork(kept: list[object]) -> None:
    """Arranges the memory so that a worker writes to few pages, and adds the modules to `kept`."""
    global canary, preloaded_module_count
    warm_up()
    preloaded_module_count = len(sys.modules)
    kept += [module for module in sys.modules.values() if module is not main]
    gc.collect()
    fill_holes()
    # The collector would otherwise write to every inherited object.
    gc.freeze()
    # The collector lists this object unless a program freezes it too.
    canary = []


def warm_up() -> None:
    """Pays the first-use costs of compiling, and in a worker its page faults, ahead of the request."""
    code = compile("def f(x):\n return [x + 1, f'{x}']\nprint(end=f(1)[1][:0], flush=True)", "<>", "exec")
    exec(code, {})


def fork_workers(control: _socket.socket, kept: list[object]) -> _socket.socket:
    """Forks for each request on `control`. Returns only in a worker, with its socket to the agent.

    An ordinary worker is an orphan, so that the agent reaps it. A cell's worker stays this process's child.
    """
    serves_cells = False
    while True:
        request, descriptors = receive(control)
        if not request:
            os._exit(0)
        kind, namespaces, uid, gid = map(int, request[1:-1].split(b","))
        agent_socket, agent_pidfd, *cgroup_procs = descriptors
        if kind in (FORK_CELL_WORKER, FORK_ORPHANED_CELL_WORKER) and not serves_cells:
            serves_cells = True
            buffer_heavy_output()
            forbid_new_privileges()
        child = 0
        # A failure here means that the sandbox has gone. Its agent, if any, sees the socket close.
        if not namespaces or setns(agent_pidfd, CLONE_NEWPID) == 0:
            if kind != FORK_CELL_WORKER:
                if fork_orphan():
                    break
            elif not (child := os.fork()):
                os.setsid()
                break
        for descriptor in descriptors:
            os.close(descriptor)
        if child:
            _, status, usage = os.wait4(child, 0)
            control.send(b"[%d,%d,%d]" % (status, (usage.ru_utime + usage.ru_stime) * 1e6, usage.ru_maxrss))

    # This closes the zygote's socket, and costs less than a new object.
    socket = control
    os.dup2(agent_socket, socket.fileno(), inheritable=False)
    os.close(agent_socket)
    if kind == FORK_HARNESS_ZYGOTE:
        os.close(agent_pidfd)
        return become_harness_zygote(socket, kept)
    try:
        enter_sandbox(agent_pidfd, namespaces & ~CLONE_NEWPID, cgroup_procs)
        if not serves_cells:
            forbid_new_privileges()
        if kind != FORK_ZYGOTE:
            drop_privileges(uid, gid)
    except OSError as error:
        socket.send(json.dumps(repr(error)).encode())
        raise
    if kind == FORK_ZYGOTE:
        socket.send(b"null")
        return fork_workers(socket, kept)
    if not serves_cells:
        warm_up()
    return socket


def become_harness_zygote(control: _socket.socket, kept: list[object]) -> _socket.socket:
    """Loads the harness, and goes on as `fork_workers`. Requests wait on `control` meanwhile."""
    try:
        load_harness()
    except Exception as error:
        # The first request comes with a socket on which someone is listening.
        os.write(receive(control)[1][0], json.dumps(repr(error)).encode())
        raise
    prepare_to_fork(kept)
    return fork_workers(control, kept)


def enter_sandbox(agent_pidfd: int, namespaces: int, cgroup_procs: list[int]) -> None:
    """Joins the programs' cgroup and the agent's namespaces."""
    for procs_file in cgroup_procs:
        os.write(procs_file, b"0")
        os.close(procs_file)
    if namespaces:
        check_errno(setns(agent_pidfd, namespaces))
    os.close(agent_pidfd)
    check_errno(unshare(CLONE_NEWCGROUP))


def forbid_new_privileges() -> None:
    """Empties the bounding set and sets `no_new_privs`, but keeps the capabilities in hand.

    Every worker needs this, and can inherit it from a zygote that serves only cells.
    """
    capability = 0
    while prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    check_errno(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def drop_privileges(uid: int, gid: int) -> None:
    """Gives up every privilege, for good."""
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    check_errno(capset(CAPABILITY_HEADER, bytes(24)))
    # Changing uid cleared this, and `/proc/self` is closed to a process without it.
    check_errno(prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))


def restrict_self(seccomp_call: str, bpf: bytes, reply_socket: int, ruleset: int | None = None) -> None:
    """Enters the run's Landlock ruleset and seccomp filter, and sends the agent the filter's listener."""
    long = ctypes.c_long
    if ruleset is not None:
        check_errno(libc.syscall(long(LANDLOCK_RESTRICT_SELF), long(ruleset), long(0)))
        os.close(ruleset)
    # This is a `sock_fprog`: the count of instructions, padded, and their address.
    instructions = ctypes.create_string_buffer(bpf)
    header = (long * 2)(len(bpf) // 8, ctypes.addressof(instructions))
    socket = _socket.socket(fileno=reply_socket)
    call, flags = map(int, seccomp_call.split())
    listener = check_errno(libc.syscall(long(call), long(SECCOMP_SET_MODE_FILTER), long(flags), header))
    socket.sendmsg([b"null"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))])
    os.close(listener)
    socket.close()


def buffer_heavy_output() -> None:
    """Has standard output start to buffer once a program has written to it many times.

    Unbuffered output survives any kill. But a system call for each write would change the verdict of a graded
    case that prints a great deal against a time limit.
    """
    text = sys.stdout
    raw = text.buffer
    # The image's environment may have turned buffering on, and a cell's worker has this from its zygote.
    if isinstance(raw, _io.BufferedWriter) or "write" in raw.__dict__:
        return
    write = raw.write
    writes_left = UNBUFFERED_WRITES

    def count_and_write(data: bytes) -> int:
        nonlocal writes_left, write
        writes_left -= 1
        if writes_left <= 0 and "flush" not in raw.__dict__:
            # Programs write bytes to the file too, and may have kept it or this function. So it gets a buffer
            # in place, which closing it flushes.
            buffered = _io.BufferedWriter(_io.FileIO(raw.fileno(), "w", closefd=False))
            # Of threads that get here together, only the first has its buffer used.
            flush = raw.__dict__.setdefault("flush", buffered.flush)
            write = raw.__dict__["write"] = flush.__self__.write
            try:
                text.reconfigure(write_through=False)  # type: ignore[union-attr]
            except ValueError:
                # The program has detached the stream, and writes to the file by another way.
                pass
        return write(data)

    raw.__dict__["write"] = count_and_write


def flush_and_die(_number: int, _frame: object) -> None:
    """Handles the agent's signal that a limit has struck, by saving what was printed from the buffer."""
    try:
        sys.stdout.flush()
    finally:
        # This avoids `os.kill`, which some benchmarks take away.
        _signal.raise_signal(_signal.SIGKILL)


def await_program(socket: _socket.socket, workspace: str) -> None:
    """Takes on the streams, arguments and environment of the run that the agent sends.

    `encode_program` in `worker.rs` describes the message.
    """
    _signal.signal(LIMIT_SIGNAL, flush_and_die)
    socket.send(b"%d" % os.getpid())
    message, descriptors = receive(socket)
    if len(descriptors) < 3:
        os._exit(1)
    while len(message) < 4 + int.from_bytes(message[:4], "little"):
        more = socket.recv(1 << 20)
        if not more:
            os._exit(1)
        message += more
    socket.close()
    for target, stream in enumerate(descriptors[:3]):
        os.dup2(stream, target)
        os.close(stream)

    fields = message[4:].decode().split("\0")
    process_limit, profile, seccomp_call, bpf_hex, is_graded, is_rewound, link_count, word_count, *fields = (
        fields
    )
    link_ends, for_filter = descriptors[3 : 3 + int(link_count)], descriptors[3 + int(link_count) :]
    if is_graded == "1":
        buffer_heavy_output()
    is_harness = fields[0] != sys.argv[0]
    sys.argv[:] = sys.orig_argv[1:] = fields[: int(word_count)]
    for pair in fields[int(word_count) :]:
        name, _, value = pair.partition("=")
        os.environ[name] = value
    if int(process_limit):
        resource.setrlimit(resource.RLIMIT_NPROC, (int(process_limit), int(process_limit)))
    os.chdir(workspace)
    if profile:
        with open("/proc/self/attr/apparmor/current", "w") as label:
            label.write(f"changeprofile {profile}")
    if bpf_hex:
        restrict_self(seccomp_call, bytes.fromhex(bpf_hex), *for_filter)
    # The streams arrived first, so these have higher numbers than they are given.
    for target, end in enumerate(link_ends, 3):
        os.dup2(end, target)
        os.close(end)

    if any(name.partition(".")[0] in sys.modules or name.startswith(USER_HOOK) for name in os.listdir()):
        # The caller's file must win over the module that is already loaded, so a fresh interpreter runs.
        os.execv(sys.executable, sys.orig_argv)
    if is_harness:
        load_harness()
    if is_rewound == "0":
        reseed()
        if is_harness:
            harness.main()
    elif is_harness:
        harness.main_rewound(await_arguments, await_case)
    else:
        await_case()


def reseed() -> None:
    """Reseeds each random generator, which took its seed before a fork, a snapshot or a checkpoint."""
    for module in SEEDED_MODULES:
        if module in sys.modules:
            sys.modules[module].seed()


def await_arguments() -> list[str]:
    """Takes the checkpoint for programs. Returns once for each program, with the arguments of its script."""
    posix.kill(0, PROGRAM_CHECKPOINT)
    data = b""
    while chunk := posix.read(0, 1 << 12):
        data += chunk
    sys.argv[:] = sys.orig_argv[1:] = data.decode().split("\0")
    return sys.argv[1:]


def await_case() -> None:
    """Takes the checkpoint for cases. Returns once for each case, always in the same state."""
    posix.kill(0, CASE_CHECKPOINT)
    reseed()


class QuickExit:
    """Skips the teardown of the preloaded modules, which takes longer than most programs do.

    The object exits the process when CPython finalises it, just after the program's own globals, and only
    if nothing that is left could tell the difference.
    """

    def __init__(self, modules: list[object], canary: object) -> None:
        self.modules = modules
        self.canary = canary
        self.streams = (sys.__stdout__, sys.__stderr__)

    def __del__(self) -> None:
        survivors = gc.get_objects()
        # The canary is missing if the program hid its objects with a `gc.freeze` of its own.
        if flush(self.streams) and id(self.canary) in map(id, survivors):
            if not any(hasattr(kind, "__del__") for kind in set(map(type, survivors)) - {QuickExit}):
                c_exit(0)
        del survivors
        gc.unfreeze()
        gc.collect()


def flush(streams: "Iterable[TextIO | None]") -> bool:
    """Flushes the streams, and returns whether that worked."""
    try:
        for stream in streams:
            if stream:
                stream.flush()
    except (OSError, ValueError):
        return False
    return True


def has_nothing_to_finalise(names: dict[str, object], canary: object) -> bool:
    """Returns whether a script that has ended holds only data whose freeing has no effect."""
    if len(sys.modules) != preloaded_module_count:
        return False
    survivors = gc.get_objects()
    if not PLAIN_TYPES.issuperset(map(type, survivors)) or id(canary) not in map(id, survivors):
        return False
    # The collector does not list an extension's objects that hold no others, nor containers of only those.
    level = list(names.values())
    for _ in range(MAX_PLAIN_DEPTH):
        if not PLAIN_TYPES.issuperset(map(type, level)):
            return False
        containers = [value for value in level if type(value) in CONTAINER_TYPES]
        if not containers:
            return True
        if sum(map(len, containers)) > MAX_PLAIN_ITEMS:  # type: ignore[arg-type]
            return False
        level = gc.get_referents(*containers)
    return False


def at_exit(modules: list[object]) -> None:
    """Runs as the last atexit function, and arranges a `QuickExit` if the script ran off its end.

    Only such a script is known to be exiting with 0.
    """
    # CPython removes `__file__` when a script ends, except by SystemExit.
    names = vars(main)
    ran = hasattr(names.get("__loader__"), "path")
    ended = ran and "__file__" not in names and "__cached__" not in names
    # CPython is about to flush these, and a failure there changes the exit code.
    own_streams = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    if ended and own_streams and not (hasattr(sys, "last_value") or hasattr(sys, "last_exc")):
        if has_nothing_to_finalise(names, canary) and flush((sys.stdout, sys.stderr)):
            c_exit(0)
        holder = type(sys)("_quick_exit")
        modules.append(holder)
        vars(holder)["quick_exit"] = QuickExit(modules, canary)
        sys.modules[holder.__name__] = holder
    else:
        gc.unfreeze()
    del globals()["main"]


def preload() -> None:
    """Loads the modules and becomes the zygote. Returns only in a worker that has been given a program."""
    workspace = os.getcwd()
    control = _socket.socket(fileno=os.dup(0))
    load_modules(control)
    # CPython would free these as it exits, and each worker would copy the pages that freeing them writes.
    kept: list[object] = [*sys.path_importer_cache.values(), *sys.path_hooks, *sys.meta_path]
    prepare_to_fork(kept)
    atexit.register(at_exit, kept)
    control.send(b"null")
    socket = fork_workers(control, kept)
    os.close(0)
    # Holding descriptor 0 keeps the program's streams from arriving on it.
    os.open(os.devnull, os.O_RDONLY)
    await_program(socket, workspace)


def run_or_exit(step: "Callable[[], None]") -> None:
    """Exits if `step` fails. CPython would go on to run the script, perhaps with privileges."""
    try:
        step()
    except BaseException as failure:
        try:
            os.write(2, f"preloading failed: {failure!r}\n".encode())
        finally:
            os._exit(1)


main = sys.modules["__main__"]
harness = type(sys)("harness")
harness_path = ""
preloaded_module_count = 0
canary: list[object] = []
run_or_exit(take_over_start_up)
