"""Preloaded Python: a real `python3 main.py`, held just before it opens the script.

The interpreter imports this file as `sitecustomize`, and stays here forking workers. A worker returns
from the import once it has a program, and CPython carries on as it always does. Nothing about running
a script is imitated, so frames, tracebacks and exit codes are the real ones.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import ctypes
import gc
import json
import os
import resource
import site
import sys

HEIR, CELLS_WORKER = 1, 2
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWPID = 0x20000000
PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38
CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_SET_MODE_FILTER = 1
LANDLOCK_RESTRICT_SELF = 446
USERS_HOOK = "usercustomize"
LAST_CALL = _signal.SIGPWR
# The modules that keep a generator, each with a `seed()` that takes a new one from the system.
SEEDED = ("random", "numpy.random", "sympy.core.random", "torch")

libc = ctypes.PyDLL(None, use_errno=True)
# Looked up here so that no worker pays for it.
c_fork, c_exit, setns, unshare, prctl, capset = (
    libc[name] for name in ("fork", "exit", "setns", "unshare", "prctl", "capset")
)
prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
CAPABILITY_HEADER = CAPABILITY_VERSION_3.to_bytes(4, sys.byteorder) + bytes(4)


def must(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def receive(socket: _socket.socket) -> tuple[bytes, list[int]]:
    data, control, _, _ = socket.recvmsg(4096, _socket.CMSG_SPACE(64))
    return data, memoryview(control[0][2]).cast("i").tolist() if control else []


def load(control: _socket.socket) -> None:
    """Removes the traces of the hook, runs the image's own, and loads what the image names."""
    hook, _, rest = os.environ.pop("PYTHONPATH").partition(":")
    if rest:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(hook)
    sys.path_importer_cache.pop(hook, None)
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = this
    # `site` looks for the user's hook next, and would search in vain in every worker.
    if site.ENABLE_USER_SITE and not any(finder.find_spec(USERS_HOOK, None) for finder in sys.meta_path):
        search = site.execusercustomize
        site.execusercustomize = lambda: setattr(site, "execusercustomize", search)
    # CPython would likewise try the script as an archive, and note that it is none.
    sys.path_importer_cache[os.path.abspath(sys.argv[0])] = None
    path, modules = json.loads(receive(control)[0])
    for name in modules:
        __import__(name)
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(harness))
    rehearse()


def rehearse() -> None:
    """Takes the first-use costs of compiling, and in a worker its page faults, ahead of the request."""
    code = compile("def f(x):\n return [x + 1, f'{x}']\nprint(end=f(1)[1][:0], flush=True)", "<>", "exec")
    exec(code, {})


def fork_workers(control: _socket.socket) -> _socket.socket:
    """Returns only in a worker, with its socket to the agent."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    serves_cells = False
    while True:
        request, descriptors = receive(control)
        if not request:
            os._exit(0)
        kind, namespaces, uid, gid = map(int, request[1:-1].split(b","))
        link, agent, *entrances = descriptors
        if kind == CELLS_WORKER and not serves_cells:
            serves_cells = True
            forswear()
        # A failure here means that the sandbox has gone; its agent, if any, sees the link close.
        is_aimed = not namespaces or setns(agent, CLONE_NEWPID) == 0
        child = (os.fork if serves_cells else c_fork)() if is_aimed else -1
        if child == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
        if serves_cells and child > 0:
            # A second fork, for the cell to reap it, would cost more than many programs do.
            _, status, usage = os.wait4(child, 0)
            control.send(b"[%d,%d,%d]" % (status, (usage.ru_utime + usage.ru_stime) * 1e6, usage.ru_maxrss))

    control.close()
    # The second fork orphans the worker, so that the agent reaps it.
    middle = -1 if serves_cells else os.getpid()
    if not serves_cells and os.fork():
        os._exit(0)
    socket = _socket.socket(fileno=link)
    try:
        enter(agent, namespaces & ~CLONE_NEWPID, entrances)
        if not serves_cells:
            forswear()
        if kind != HEIR:
            become(uid, gid)
        while os.getppid() == middle:
            os.sched_yield()
    except OSError as error:
        socket.send(repr(error).encode())
        raise
    if kind == HEIR:
        socket.send(b"null")
        return fork_workers(socket)
    if not serves_cells:
        rehearse()
    return socket


def enter(agent: int, namespaces: int, entrances: list[int]) -> None:
    for entrance in entrances:
        os.write(entrance, b"0")
        os.close(entrance)
    if namespaces:
        must(setns(agent, namespaces))
    os.close(agent)
    must(unshare(CLONE_NEWCGROUP))
    os.setsid()


def forswear() -> None:
    """What every worker must have done, and can inherit. The capabilities in hand stay."""
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    capability = 0
    while prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def become(uid: int, gid: int) -> None:
    """Gives up every privilege, for good."""
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    must(capset(CAPABILITY_HEADER, bytes(24)))
    # Changing uid cleared this, and `/proc/self` is closed to a process without it.
    must(prctl(PR_SET_DUMPABLE, 1, 0, 0, 0))


def seal(seccomp: str, program: bytes, report: int, ruleset: int | None = None) -> None:
    """Takes on the run's own restrictions, and hands the agent the filter's listener."""
    long = ctypes.c_long
    if ruleset is not None:
        must(libc.syscall(long(LANDLOCK_RESTRICT_SELF), long(ruleset), long(0)))
        os.close(ruleset)
    # A `sock_fprog`: the count of instructions, padded, and their address.
    instructions = ctypes.create_string_buffer(program)
    header = (long * 2)(len(program) // 8, ctypes.addressof(instructions))
    socket = _socket.socket(fileno=report)
    call, flags = map(int, seccomp.split())
    listener = must(libc.syscall(long(call), long(SECCOMP_SET_MODE_FILTER), long(flags), header))
    socket.sendmsg([b"null"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))])
    os.close(listener)
    socket.close()


def flush_and_die(_number: int, _frame: object) -> None:
    """The agent's warning that time is up: what was printed is saved from the buffer."""
    try:
        sys.stdout.flush()
    finally:
        # Not `os.kill`, which some benchmarks take away.
        _signal.raise_signal(_signal.SIGKILL)


def await_program(socket: _socket.socket, workspace: str) -> None:
    """Takes on the streams, arguments and environment of the run that the agent sends."""
    _signal.signal(LAST_CALL, flush_and_die)
    socket.send(b"%d" % os.getpid())
    message, descriptors = receive(socket)
    if len(descriptors) < 3:
        os._exit(1)
    while len(message) < 4 + int.from_bytes(message[:4], "little"):
        message += socket.recv(1 << 20) or os._exit(1)
    socket.close()
    for target, stream in enumerate(descriptors[:3]):
        os.dup2(stream, target)
        os.close(stream)

    processes, profile, seccomp, program, count, *fields = message[4:].decode().split("\0")
    is_harness = fields[0] != sys.argv[0]
    sys.argv[:] = sys.orig_argv[1:] = fields[: int(count)]
    for pair in fields[int(count) :]:
        name, _, value = pair.partition("=")
        os.environ[name] = value
    if int(processes):
        resource.setrlimit(resource.RLIMIT_NPROC, (int(processes), int(processes)))
    os.chdir(workspace)
    if profile:
        with open("/proc/self/attr/apparmor/current", "w") as label:
            label.write(f"changeprofile {profile}")
    if program:
        seal(seccomp, bytes.fromhex(program), *descriptors[3:])

    if any(name.partition(".")[0] in sys.modules or name.startswith(USERS_HOOK) for name in os.listdir()):
        # The caller's file must win over the module that is already loaded.
        os.execv(sys.executable, sys.orig_argv)
    # Each generator took its seed before the fork, or before a microVM's snapshot.
    for generator in SEEDED:
        if generator in sys.modules:
            sys.modules[generator].seed()
    if is_harness:
        harness.main()


class QuickExit:
    """Skips the teardown of the preloaded modules, which takes longer than most programs do.

    It acts when CPython finalises it, just after the program's own globals, and only if nothing that
    is left could tell the difference.
    """

    def __init__(self, modules: list[object], canary: object) -> None:
        self.modules = modules
        self.canary = canary
        self.streams = (sys.__stdout__, sys.__stderr__)

    def __del__(self) -> None:
        survivors = gc.get_objects()
        # The canary is missing if the program hid its objects with a `gc.freeze` of its own.
        if self.flushed() and id(self.canary) in map(id, survivors):
            if not any(hasattr(kind, "__del__") for kind in set(map(type, survivors)) - {QuickExit}):
                c_exit(0)
        del survivors
        gc.unfreeze()
        gc.collect()

    def flushed(self) -> bool:
        try:
            for stream in self.streams:
                if stream:
                    stream.flush()
        except (OSError, ValueError):
            return False
        return True


def at_exit(modules: list[object], canary: object) -> None:
    """The last atexit function. Only a script that ran off its end is known to be exiting with 0."""
    # CPython removes `__file__` when a script ends, except by SystemExit.
    names = vars(main)
    ran = hasattr(names.get("__loader__"), "path")
    ended = ran and "__file__" not in names and "__cached__" not in names
    # CPython is about to flush these, and a failure there changes the exit code.
    own_streams = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    if ended and own_streams and not (hasattr(sys, "last_value") or hasattr(sys, "last_exc")):
        holder = type(sys)("_quick_exit")
        modules.append(holder)
        vars(holder)["quick_exit"] = QuickExit(modules, canary)
        sys.modules[holder.__name__] = holder
    else:
        gc.unfreeze()
    del globals()["main"]


def leftovers() -> list[object]:
    """What CPython would free as it ends this import, or exits. Freeing an object copies its page."""
    found: list[object] = [*sys.path_importer_cache.values(), *sys.path_hooks, *sys.meta_path]
    frame = sys._getframe().f_back
    while frame:
        found += [frame.f_code, *(frame.f_locals.values() if frame.f_locals is not frame.f_globals else ())]
        frame = frame.f_back
    return found


def preload() -> None:
    workspace = os.getcwd()
    control = _socket.socket(fileno=os.dup(0))
    load(control)
    modules = leftovers() + [module for module in sys.modules.values() if module is not main]
    # The collector would otherwise write to every inherited object, and so copy its page.
    gc.collect()
    gc.freeze()
    atexit.register(at_exit, modules, [])
    control.send(b"null")
    socket = fork_workers(control)
    os.close(0)
    # Holding descriptor 0 keeps the program's streams from arriving on it.
    os.open(os.devnull, os.O_RDONLY)
    await_program(socket, workspace)


main = sys.modules["__main__"]
harness = type(sys)("harness")
try:
    preload()
except BaseException as failure:
    # `site` would swallow this and run the script, perhaps with privileges.
    try:
        os.write(2, f"preloading failed: {failure!r}\n".encode())
    finally:
        os._exit(1)
