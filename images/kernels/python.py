"""This kernel runs the cells of one Python context, in IPython if it is installed, else by itself.

Usage: python3 -c THIS CHARTS RESULTS, which are the texts of charts.py and results.py. Standard input is the
control socket. A request is NUL-terminated fields: an id, a count, that many NAME=value, and the code. The
answer is lines of JSON from `begin` to `end`. SIGINT ends the running cell. It must run on Python 3.8.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# A user's `random.py` in the working directory must not be taken for the library's while the kernel loads.
ORIGINAL_PATH = sys.path[:]
sys.path[:] = filter(None, ORIGINAL_PATH)

import ast
import builtins
import contextlib
import io
import json
import linecache
import os
import signal
import textwrap
import threading
import traceback
import types
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Iterator
    from typing import Any, NoReturn

    from results import (
        DATA_FORMATS,
        MATPLOTLIB_BACKEND,
        TEXT_FORMATS,
        ImportHooks,
        adapt_matplotlib,
        adapt_pillow,
        add_extra_forms,
        publish,
        show_figures,
    )

MAX_ERROR_TEXT = 1024 * 1024


def flush_streams() -> None:
    """Flushes the standard streams, whatever a cell has done to them."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def encode(message: dict[str, Any]) -> bytes:
    """Returns a message as one line of valid JSON."""
    line = json.dumps(message)
    if "\\ud" in line:
        # Half a surrogate pair is a valid `str` but not valid JSON.
        line = json.dumps(json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace")))
    return line.encode() + b"\n"


class ControlSocket:
    """A `ControlSocket` carries requests and answers, and decides when SIGINT may raise."""

    def __init__(self) -> None:
        self.fd = os.dup(0)
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        self.pid = os.getpid()
        self.unread = bytearray()
        self.lock = threading.RLock()
        self.in_cell = False
        self.error_sent = False
        self.interruptible = False
        self.interrupt_pending = False
        signal.signal(signal.SIGINT, self.on_signal)
        os.register_at_fork(after_in_child=self.on_fork)

    @property
    def forked(self) -> bool:
        """Returns whether this process is a child that a cell forked."""
        return os.getpid() != self.pid

    @property
    def listening(self) -> bool:
        """Returns whether a result that is sent now would reach a client."""
        return self.in_cell and not self.forked

    def on_fork(self) -> None:
        """Closes a forked child's copy of the socket."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def on_signal(self, *_: object) -> None:
        """Raises `KeyboardInterrupt` if that is safe now, and otherwise saves it for later."""
        if self.interruptible or self.forked:
            raise KeyboardInterrupt
        self.interrupt_pending = True

    def allow_interrupts(self) -> None:
        """Lets SIGINT raise from now on, and raises for one that has already come."""
        self.interruptible = True
        if self.interrupt_pending:
            self.interrupt_pending = False
            raise KeyboardInterrupt

    def read_field(self) -> str:
        """Reads the next NUL-terminated field of a request."""
        searched = 0
        while (end := self.unread.find(0, searched)) < 0:
            searched = len(self.unread)
            chunk = os.read(self.fd, 1 << 16)
            if not chunk:
                raise EOFError
            self.unread += chunk
        text = self.unread[:end].decode(errors="replace")
        del self.unread[: end + 1]
        return text

    def write(self, line: bytes, in_cell: bool | None = None) -> None:
        """Sends a whole line, with interrupts held back. `in_cell` opens or closes a cell.

        Outside a cell the line is dropped, since what a thread displays then has nowhere to go.
        """
        if self.forked:
            return
        holds_interrupts = self.interruptible and threading.current_thread() is threading.main_thread()
        if holds_interrupts:
            self.interruptible = False
        flush_streams()
        with self.lock:
            rest = memoryview(line if self.in_cell or in_cell else b"")
            while rest:
                rest = rest[os.write(self.fd, rest) :]
            if in_cell is not None:
                self.in_cell = in_cell
        if holds_interrupts:
            self.allow_interrupts()


def report_error(error: BaseException) -> None:
    """Sends the cell's first error, without the frames of the kernel and IPython."""
    if control.forked:
        exit_forked_child(error)
    if control.error_sent:
        return
    entries = []
    entry = error.__traceback__
    while entry:
        names = entry.tb_frame.f_globals
        if names is not globals() and not str(names.get("__name__")).startswith("IPython."):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = types.TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    try:
        value = str(error)
    except Exception:
        value = "<str() failed>"
    message = {
        "type": "error",
        "name": type(error).__name__,
        "value": value[:MAX_ERROR_TEXT],
        "traceback": "".join(traceback.format_exception(type(error), error, kept))[:MAX_ERROR_TEXT],
    }
    line = encode(message)
    control.error_sent = True
    control.write(line)


def exit_forked_child(error: BaseException | None) -> NoReturn:
    """Ends a forked child that has reached the end of its cell, as a script would end."""
    status = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(status, BaseException):
            traceback.print_exception(type(status), status, status.__traceback__)
        elif not isinstance(status, (int, type(None))):
            print(status, file=sys.stderr)
        flush_streams()
    finally:
        os._exit(status & 255 if isinstance(status, int) else int(status is not None))


class SharedLoop:
    """A `SharedLoop` is one event loop for all cells, made at the first `await`.

    Its tasks go on between cells.
    """

    def __init__(self) -> None:
        self.loop: Any = None

    def run(self, cell: Coroutine[Any, Any, Any]) -> Any:
        """Runs a cell that awaits, and cancels it if it is interrupted."""
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(cell)
        try:
            return self.loop.run_until_complete(task)
        except BaseException as error:
            if not task.done():
                # Left alone, the cell would carry on later.
                report_error(error.with_traceback(None))
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    self.loop.run_until_complete(task)
            elif not task.cancelled():
                task.exception()
            raise

    def run_until_request(self) -> None:
        """Runs the loop's tasks until the next request arrives."""
        if self.loop is None or self.loop.is_closed() or control.unread:
            return
        request_arrived = self.loop.create_future()

        def on_readable() -> None:
            if not request_arrived.done():
                request_arrived.set_result(None)

        self.loop.add_reader(control.fd, on_readable)
        while not request_arrived.done():
            # A task may exit, or stop the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt, RuntimeError):
                self.loop.run_until_complete(request_arrived)
        self.loop.remove_reader(control.fd)


class BasicInterpreter:
    """A `BasicInterpreter` runs cells in images without IPython."""

    def __init__(self) -> None:
        module = types.ModuleType("__main__")
        sys.modules["__main__"] = module
        self.names = vars(module)
        self.names["__builtins__"] = builtins
        # The usual `exit` closes standard input first.
        vars(builtins).update(display=self.display, exit=sys.exit, quit=sys.exit)

    def display(self, *values: Any, raw: bool = False, **_: object) -> None:
        """Sends each value as a result, as IPython's `display` does."""
        for value in values:
            publish(value if raw else self.mime_bundle(value))

    def mime_bundle(self, value: Any) -> dict[str, Any]:
        """Returns a value's forms by MIME type, from its `_repr_*_` methods."""

        def call(method: str, **options: None) -> Any:
            if not hasattr(type(value), method):
                return None
            with contextlib.suppress(Exception):
                form = getattr(value, method)(**options)
                # The second of a pair is metadata.
                return form[0] if isinstance(form, tuple) else form

        bundle = {"text/plain": repr(value)}
        for each in TEXT_FORMATS + DATA_FORMATS:
            if (form := call(each.method)) is not None:
                bundle[each.mime] = form
        bundle.update(call("_repr_mimebundle_", include=None, exclude=None) or {})
        add_extra_forms(value, bundle)
        return bundle

    def run(self, code: str, count: int) -> None:
        """Runs a cell, and sends the value of its last expression."""
        if code.lstrip("\r\n")[:1] in " \t":
            code = textwrap.dedent(code)
        name = f"<cell {count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)

        def build(source: Any, mode: str, flags: int = 0) -> Any:
            return compile(source, name, mode, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

        tree = build(code, "exec", ast.PyCF_ONLY_AST)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [build(tree, "exec")] + ([build(ast.Expression(last.value), "eval")] if last else [])
        coroutine_flag = 0x80  # `inspect` names this flag, but is slow to import.

        async def run_all() -> Any:
            for part in parts:
                value = eval(part, self.names)
                if part.co_flags & coroutine_flag:
                    value = await value
            return value

        if any(part.co_flags & coroutine_flag for part in parts):
            value = loop.run(run_all())
        else:
            value = [eval(part, self.names) for part in parts][-1]
        if value is not None and not code.rstrip().endswith(";"):
            self.names["_"] = value
            publish(self.mime_bundle(value), main=True)


@contextlib.contextmanager
def without_terminal() -> Iterator[None]:
    """Keeps IPython from importing line editing and completion, which take most of its import time."""

    def embed(**options: Any) -> None:
        from IPython.terminal.embed import embed

        embed(**options)

    stubs: dict[str, Any] = {"jedi": None, "IPython.terminal.embed": types.SimpleNamespace(embed=embed)}
    sys.modules.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            sys.modules.pop(name, None)


class IPythonInterpreter:
    """An `IPythonInterpreter` runs cells in IPython's shell, in this process, with nothing on disk."""

    def __init__(self) -> None:
        with without_terminal():
            from IPython.core import interactiveshell
        import subprocess

        from IPython.core.displayhook import DisplayHook
        from IPython.core.displaypub import DisplayPublisher
        from IPython.display import display
        from IPython.utils.text import SList
        from traitlets.config import Config

        def ignore(*_: object, **__: object) -> None:
            pass

        class Hook(DisplayHook):  # type: ignore[misc]
            start_displayhook = write_output_prompt = finish_displayhook = ignore

            def write_format_data(self, bundle: dict[str, Any], *_: object) -> None:
                publish(bundle, main=True)

        class Publisher(DisplayPublisher):  # type: ignore[misc]
            clear_output = ignore

            def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
                publish(data)

        class Shell(interactiveshell.InteractiveShell):  # type: ignore[misc]
            init_ipython_dir = init_profile_dir = init_virtualenv = enable_gui = ignore
            profile_dir = types.SimpleNamespace(location=os.devnull, startup_dir=os.devnull)
            exiter = staticmethod(sys.exit)

            def showtraceback(self, exc_tuple: Any = None, *_: object, **__: object) -> None:
                if error := (exc_tuple or sys.exc_info())[1]:
                    report_error(error)

            def showsyntaxerror(self, *_: object, **__: object) -> None:
                self.showtraceback()

            showindentationerror = showsyntaxerror

            def show_usage_error(self, error: BaseException) -> None:
                report_error(error)

            def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
                import matplotlib

                matplotlib.use("agg" if gui == "agg" else f"module://{MATPLOTLIB_BACKEND}")
                return None, gui or "inline"

            # IPython's own `system` and `getoutput` need a terminal or swallow an interrupt.
            def system(self, command: str) -> None:
                self.run_shell(self.var_expand(command, depth=1))

            def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
                command = self.var_expand(command, depth=depth + 1)
                text = self.run_shell(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
                return SList(text.splitlines()) if split else text

            def run_shell(self, command: str, **pipes: Any) -> Any:
                flush_streams()
                shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
                done = subprocess.run([shell, "-c", command], errors="replace", **pipes)
                self.user_ns["_exit_code"] = done.returncode
                return done.stdout

        # Bookmarks and the history of `%cd` would otherwise need a directory.
        interactiveshell.PickleShareDB = lambda _: {}
        config = Config()
        config.HistoryManager.enabled = False
        config.HistoryManager.hist_file = ":memory:"
        config.PlainTextFormatter.max_seq_length = 0
        config.InteractiveShell.colors = "nocolor"
        config.InteractiveShell.display_page = True
        self.shell = Shell.instance(config=config, displayhook_class=Hook, display_pub_class=Publisher)
        self.shell.loop_runner = lambda cell: loop.run(cell)
        self.display = display
        warnings.filterwarnings("ignore", "To exit: use")
        original_format = self.shell.display_formatter.format

        def format_with_extras(value: Any, *args: Any, **options: Any) -> Any:
            bundle, metadata = original_format(value, *args, **options)
            if bundle:
                add_extra_forms(value, bundle)
            return bundle, metadata

        self.shell.display_formatter.format = format_with_extras

    def run(self, code: str, count: int) -> None:
        """Runs a cell. IPython's hooks send its results."""
        result = self.shell.run_cell(code, store_history=True)
        if result is not None:
            result.raise_error()


@contextlib.contextmanager
def temporary_env(assignments: list[str]) -> Iterator[None]:
    """Sets environment variables, each `NAME=value`, for the length of the block."""
    values = {name: value for name, _, value in (text.partition("=") for text in assignments) if name}
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, old in before.items():
            if old is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = old


def run_interruptibly(action: Callable[..., None], *args: object) -> None:
    """Runs `action` with interrupts allowed, and reports what it raises."""
    try:
        control.allow_interrupts()
        action(*args)
        control.interruptible = False
    except BaseException as error:
        control.interruptible = False
        report_error(error)
    if control.forked:
        exit_forked_child(None)


def serve() -> NoReturn:
    """Answers requests until the socket closes."""
    count = 0
    while True:
        loop.run_until_request()
        request_id = control.read_field()
        assignments = [control.read_field() for _ in range(int(control.read_field()))]
        code = control.read_field()
        count += 1
        control.error_sent = control.interrupt_pending = False
        control.write(encode({"type": "begin", "id": request_id}), in_cell=True)
        control.write(encode({"type": "number_of_executions", "execution_count": count}))
        with temporary_env(assignments):
            run_interruptibly(interpreter.run, code, count)
            # The cell may have set its own handler.
            signal.signal(signal.SIGINT, control.on_signal)
            run_interruptibly(show_figures)
        control.write(encode({"type": "end", "id": request_id}), in_cell=False)


def start_interpreter() -> IPythonInterpreter | BasicInterpreter:
    """Returns IPython's interpreter if it starts, and otherwise the basic one."""
    try:
        return IPythonInterpreter()
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == "IPython"):
            print(f"IPython did not start, so cells run without it: {error!r}", file=sys.stderr)
        return BasicInterpreter()


exec(compile(sys.argv[2], "<results>", "exec"))
control: ControlSocket = ControlSocket()
loop = SharedLoop()
CHARTS_SOURCE: str = sys.argv[1]
charts: types.ModuleType = types.ModuleType("charts")
sys.argv[:] = [""]
for output in (sys.stdout, sys.stderr):
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
interpreter: IPythonInterpreter | BasicInterpreter = start_interpreter()
sys.meta_path.insert(0, ImportHooks({"matplotlib": adapt_matplotlib, "PIL.Image": adapt_pillow}))
sys.path[:] = ORIGINAL_PATH
try:
    serve()
except (EOFError, ConnectionError):
    flush_streams()
    # An ordinary exit would wait for the cells' threads.
    os._exit(0)
