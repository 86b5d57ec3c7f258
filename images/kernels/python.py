"""Runs the cells of one Python context: in IPython where it is installed, else in a small interpreter.

Usage: python3 -c THIS CHARTS RESULTS, which are the texts of charts.py and results.py. Standard input is the
control socket. A request is NUL-terminated fields: an id, a count, that many NAME=value, and the code. The
answer is lines of JSON from `begin` to `end`. SIGINT ends the running cell. It must run on Python 3.8.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# A user's `random.py` in the working directory must not be taken for the library's while the kernel loads.
OWN_PATH = sys.path[:]
sys.path[:] = filter(None, OWN_PATH)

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
        BACKEND,
        DATA_FORMATS,
        TEXT_FORMATS,
        AfterImport,
        adapt_matplotlib,
        adapt_pillow,
        enrich,
        publish,
        show_figures,
    )

MAX_ERROR_TEXT = 1024 * 1024


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def encode(message: dict[str, Any]) -> bytes:
    line = json.dumps(message)
    if "\\ud" in line:
        # Half a surrogate pair is a valid `str` but not valid JSON.
        line = json.dumps(json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace")))
    return line.encode() + b"\n"


class Control:
    """The socket, and when SIGINT may raise."""

    def __init__(self) -> None:
        self.fd = os.dup(0)
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        self.pid = os.getpid()
        self.unread = bytearray()
        self.lock = threading.RLock()
        self.in_cell = self.failed = self.interruptible = self.interrupted = False
        signal.signal(signal.SIGINT, self.on_signal)
        os.register_at_fork(after_in_child=self.on_fork)

    @property
    def forked(self) -> bool:
        return os.getpid() != self.pid

    @property
    def listening(self) -> bool:
        return self.in_cell and not self.forked

    def on_fork(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def on_signal(self, *_: object) -> None:
        if self.interruptible or self.forked:
            raise KeyboardInterrupt
        self.interrupted = True

    def allow_interrupts(self) -> None:
        self.interruptible = True
        if self.interrupted:
            self.interrupted = False
            raise KeyboardInterrupt

    def field(self) -> str:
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
        """`in_cell` opens or closes a cell. Outside one, what a thread displays has nowhere to go."""
        if self.forked:
            return
        shielded = self.interruptible and threading.current_thread() is threading.main_thread()
        if shielded:
            self.interruptible = False
        flush()
        with self.lock:
            rest = memoryview(line if self.in_cell or in_cell else b"")
            while rest:
                rest = rest[os.write(self.fd, rest) :]
            if in_cell is not None:
                self.in_cell = in_cell
        if shielded:
            self.allow_interrupts()


def report(error: BaseException) -> None:
    """Sends the cell's first error, less the frames of the machinery that ran it."""
    if control.forked:
        leave_fork(error)
    if control.failed:
        return
    steps = []
    step = error.__traceback__
    while step:
        names = step.tb_frame.f_globals
        if names is not globals() and not str(names.get("__name__")).startswith("IPython."):
            steps.append(step)
        step = step.tb_next
    kept = None
    for step in reversed(steps):
        kept = types.TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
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
    control.failed = True
    control.write(line)


def leave_fork(error: BaseException | None) -> NoReturn:
    """A child that reaches the end of its cell ends as a script would."""
    status = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(status, BaseException):
            traceback.print_exception(type(status), status, status.__traceback__)
        elif not isinstance(status, (int, type(None))):
            print(status, file=sys.stderr)
        flush()
    finally:
        os._exit(status & 255 if isinstance(status, int) else int(status is not None))


class Loop:
    """One event loop for all cells, made when one first awaits. Its tasks go on between cells."""

    def __init__(self) -> None:
        self.loop: Any = None

    def run(self, cell: Coroutine[Any, Any, Any]) -> Any:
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
                report(error.with_traceback(None))
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    self.loop.run_until_complete(task)
            elif not task.cancelled():
                task.exception()
            raise

    def idle(self) -> None:
        if self.loop is None or self.loop.is_closed() or control.unread:
            return
        asked = self.loop.create_future()
        self.loop.add_reader(control.fd, lambda: asked.done() or asked.set_result(None))
        while not asked.done():
            # A task may exit, or stop the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt, RuntimeError):
                self.loop.run_until_complete(asked)
        self.loop.remove_reader(control.fd)


class Basic:
    """The interpreter for images without IPython."""

    def __init__(self) -> None:
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        self.names = vars(module)
        self.names["__builtins__"] = builtins
        # The usual `exit` closes standard input first.
        vars(builtins).update(display=self.display, exit=sys.exit, quit=sys.exit)

    def display(self, *values: Any, raw: bool = False, **_: object) -> None:
        for value in values:
            publish(value if raw else self.forms(value))

    def forms(self, value: Any) -> dict[str, Any]:
        def call(method: str, **options: None) -> Any:
            if not hasattr(type(value), method):
                return None
            with contextlib.suppress(Exception):
                form = getattr(value, method)(**options)
                # The second of a pair is metadata.
                return form[0] if isinstance(form, tuple) else form

        bundle = {"text/plain": repr(value)}
        for _, mime, method in TEXT_FORMATS + DATA_FORMATS:
            if (form := call(method)) is not None:
                bundle[mime] = form
        bundle.update(call("_repr_mimebundle_", include=None, exclude=None) or {})
        enrich(value, bundle)
        return bundle

    def run(self, code: str, count: int) -> None:
        if code.lstrip("\r\n")[:1] in " \t":
            code = textwrap.dedent(code)
        name = f"<cell {count}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)

        def build(source: Any, mode: str, flags: int = 0) -> Any:
            return compile(source, name, mode, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

        tree = build(code, "exec", ast.PyCF_ONLY_AST)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [build(tree, "exec")] + ([build(ast.Expression(last.value), "eval")] if last else [])
        coroutine = 0x80  # `inspect` names this flag, but is slow to import.

        async def run_all() -> Any:
            for part in parts:
                value = eval(part, self.names)
                if part.co_flags & coroutine:
                    value = await value
            return value

        if any(part.co_flags & coroutine for part in parts):
            value = loop.run(run_all())
        else:
            value = [eval(part, self.names) for part in parts][-1]
        if value is not None and not code.rstrip().endswith(";"):
            self.names["_"] = value
            publish(self.forms(value), main=True)


@contextlib.contextmanager
def without_terminal() -> Iterator[None]:
    """Most of IPython's import time goes on line editing and completion, which have no use here."""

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


class Rich:
    """IPython's shell, in this process, with nothing on disk."""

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
                    report(error)

            def showsyntaxerror(self, *_: object, **__: object) -> None:
                self.showtraceback()

            showindentationerror = showsyntaxerror

            def show_usage_error(self, error: BaseException) -> None:
                report(error)

            def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
                import matplotlib

                matplotlib.use("agg" if gui == "agg" else f"module://{BACKEND}")
                return None, gui or "inline"

            # IPython's own two need a terminal or swallow an interrupt.
            def system(self, command: str) -> None:
                self.command(self.var_expand(command, depth=1))

            def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
                command = self.var_expand(command, depth=depth + 1)
                text = self.command(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
                return SList(text.splitlines()) if split else text

            def command(self, command: str, **pipes: Any) -> Any:
                flush()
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
        forms = self.shell.display_formatter.format

        def more_forms(value: Any, *args: Any, **options: Any) -> Any:
            bundle, metadata = forms(value, *args, **options)
            if bundle:
                enrich(value, bundle)
            return bundle, metadata

        self.shell.display_formatter.format = more_forms

    def run(self, code: str, count: int) -> None:
        result = self.shell.run_cell(code, store_history=True)
        if result is not None:
            result.raise_error()


@contextlib.contextmanager
def variables(assignments: list[str]) -> Iterator[None]:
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


def attempt(action: Callable[..., None], *args: object) -> None:
    try:
        control.allow_interrupts()
        action(*args)
        control.interruptible = False
    except BaseException as error:
        control.interruptible = False
        report(error)
    if control.forked:
        leave_fork(None)


def serve() -> NoReturn:
    count = 0
    while True:
        loop.idle()
        request = control.field()
        assignments = [control.field() for _ in range(int(control.field()))]
        code = control.field()
        count += 1
        control.failed = control.interrupted = False
        control.write(encode({"type": "begin", "id": request}), in_cell=True)
        control.write(encode({"type": "number_of_executions", "execution_count": count}))
        with variables(assignments):
            attempt(interpreter.run, code, count)
            # The cell may have set its own.
            signal.signal(signal.SIGINT, control.on_signal)
            attempt(show_figures)
        control.write(encode({"type": "end", "id": request}), in_cell=False)


def choose() -> Rich | Basic:
    try:
        return Rich()
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == "IPython"):
            print(f"IPython did not start, so cells run without it: {error!r}", file=sys.stderr)
        return Basic()


exec(compile(sys.argv[2], "<results>", "exec"))
control: Control = Control()
loop = Loop()
CHARTS: str = sys.argv[1]
charts: types.ModuleType = types.ModuleType("charts")
sys.argv[:] = [""]
for output in (sys.stdout, sys.stderr):
    if isinstance(output, io.TextIOWrapper):
        output.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
interpreter: Rich | Basic = choose()
sys.meta_path.insert(0, AfterImport({"matplotlib": adapt_matplotlib, "PIL.Image": adapt_pillow}))
sys.path[:] = OWN_PATH
try:
    serve()
except (EOFError, ConnectionError):
    flush()
    # An ordinary exit would wait for the cells' threads.
    os._exit(0)
