"""This program runs a Python sample as a benchmark's own harness would, and reports how far it got.

Usage: harness.py STYLE FILE [FUNCTION | FIRST_LINE_OF_TESTS]. Standard input starts with the run's mark. The
report is one line on standard error: the mark, a word for the outcome, a space and some JSON.

It starts once for every sample, so it imports as little as it can, and returns plain tuples.
"""

from __future__ import annotations

import _ast
import atexit
import builtins
import io
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

MARK_BYTES = 32
MAX_TEXT = 2000
CONTEST_RECURSION_LIMIT = 50_000

# These are the modules that HumanEval-X's harness, and the contests' harnesses, import for a sample.
HUMANEVAL_X_MODULES = """math re sys copy datetime itertools collections heapq statistics functools hashlib
    numpy string"""
CONTEST_MODULES = """string re datetime collections heapq bisect copy math random statistics itertools
    functools operator io sys json"""

# human-eval and its descendants take these functions from a sample. This is not for isolation: it makes the
# same samples fail.
DISABLED_FUNCTIONS = {
    "builtins": "quit help",
    "os": "kill system putenv remove removedirs rmdir fchdir setuid fork forkpty killpg rename renames "
    "truncate replace unlink fchmod fchown chmod chown chroot lchflags lchmod lchown getcwd chdir",
    "shutil": "rmtree move chown",
    "subprocess": "Popen",
}
BLOCKED_MODULES = "ipdb joblib resource psutil tkinter"
# Those harnesses have imported these modules before a sample runs. Here only a sample that names one pays for
# the import.
PRELOADED_MODULES = "multiprocessing numpy shutil subprocess tempfile"


class UnreadableStdin(io.StringIO):
    """An `UnreadableStdin` fails every read, as standard input does under human-eval."""

    def read(self, *_: object) -> NoReturn:
        """Raises `OSError`."""
        raise OSError

    readline = readlines = read


def import_named(modules: str, source: str) -> dict[str, Any]:
    """Imports those of the modules that the source names and the image has, and returns them by name."""
    found = {}
    for name in modules.split():
        if name in source or (name == "numpy" and "np." in source):
            try:
                found[name] = __import__(name)
            except ImportError:
                pass
    return found


def disable_functions(source: str) -> None:
    """Takes away the functions and modules that human-eval takes away."""
    if "tempfile" in import_named(PRELOADED_MODULES, source):
        sys.modules["tempfile"].gettempdir()
    for module, names in DISABLED_FUNCTIONS.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(dict.fromkeys(names.split()))
    sys.modules.update(dict.fromkeys(BLOCKED_MODULES.split()))  # type: ignore[arg-type]


def import_all(modules: str, names: dict[str, Any]) -> None:
    """Does `from module import *` into `names` for each of the modules."""
    for name in modules.split():
        found = vars(__import__(name))
        names.update({key: found[key] for key in found.get("__all__", ()) if key in found})
        if "__all__" not in found:
            names.update({key: value for key, value in found.items() if key[0] != "_"})


def allow_deep_c_calls(depth: int) -> None:
    """Raises the hidden limit that, from 3.12, stops recursion through C at a few thousand calls.

    `@cache` meets that limit, and the contests' harnesses have an older Python without it. In the thread's
    state, the hidden counter follows the usual recursion limit.
    """
    if sys.version_info[:2] in ((3, 12), (3, 13)) and (
        ctypes := import_named("ctypes", "ctypes").get("ctypes")
    ):
        ctypes.pythonapi.PyThreadState_Get.restype = ctypes.POINTER(ctypes.c_int * 16)
        state = ctypes.pythonapi.PyThreadState_Get().contents
        if indexes := [index for index in range(8, 15) if state[index] == sys.getrecursionlimit()]:
            state[indexes[0] + 1] += 3 * depth


def prepare_globals(style: str, file: str, source: str) -> dict[str, Any]:
    """Sets the interpreter up as the harness `style` does, and returns the sample's globals."""
    if style in ("human-eval", "humaneval-x"):
        names: dict[str, Any] = {}
        if style == "humaneval-x":
            names.update(import_named(HUMANEVAL_X_MODULES, source))
            if "numpy" in names:
                names["np"] = names["numpy"]
            import_all("typing collections", names)
        os.unlink(file)
        disable_functions(source)
        vars(builtins)["exit"] = None
        sys.stdin = UnreadableStdin()
        return names

    module = type(sys)("tmp_sol" if style == "livecodebench" else "__main__")
    names = vars(module)
    if style == "livecodebench":
        disable_functions(source)
        sys.setrecursionlimit(CONTEST_RECURSION_LIMIT)
        if hasattr(sys, "set_int_max_str_digits"):
            sys.set_int_max_str_digits(50_000)
    else:
        names["__file__"] = os.path.abspath(file)
        sys.path.insert(0, os.getcwd())
        sys.modules["__main__"] = module
    if style != "script":
        allow_deep_c_calls(CONTEST_RECURSION_LIMIT)
        import_all(f"{CONTEST_MODULES} builtins typing", names)
        names.update({name: sys.modules[name] for name in CONTEST_MODULES.split()})
    return names


def wrap_in_function(source: str, file: str) -> Any:
    """Rewrites a script as LiveCodeBench does: no final main guard, and all but imports in a function."""
    tree: Any = compile(source, file, "exec", _ast.PyCF_ONLY_AST, True)
    wrapper: Any = compile(
        "def wrapped_function(): pass\nwrapped_function()", file, "exec", _ast.PyCF_ONLY_AST
    )
    if tree.body and isinstance(tree.body[-1], _ast.If):
        test: Any = tree.body[-1].test
        if isinstance(test, _ast.Compare) and isinstance(test.ops[0], _ast.Eq):
            operands = getattr(test.left, "id", None), getattr(test.comparators[0], "value", None)
            if operands == ("__name__", "__main__"):
                tree.body[-1:] = tree.body[-1].body
    imports = [statement for statement in tree.body if isinstance(statement, (_ast.Import, _ast.ImportFrom))]
    wrapper.body[0].body += [statement for statement in tree.body if statement not in imports]
    wrapper.body[:0] = imports
    return wrapper


def call_function(
    style: str, names: dict[str, Any], function: str, source: str, stdin: str
) -> tuple[str, object]:
    """Calls the sample's function with a JSON argument from each line. Returns the outcome and its value."""
    arguments = [json.loads(line) for line in stdin.split("\n") if line.strip()]
    is_method = "class Solution" in source if style == "livecodebench" else function not in names
    if is_method and "Solution" in names:
        value = getattr(names["Solution"](), function)(*arguments)
    elif function in names:
        value = names[function](*arguments)
    else:
        raise NameError(f"there is no function {function!r}")
    if style == "verl":
        is_plain = value is None or isinstance(value, (dict, list, tuple, bool))
        print(json.dumps(value) if is_plain else value)
        return "passed", None
    value = list(value) if isinstance(value, tuple) else value
    try:
        # The answer is compared outside, so it must come through JSON as it is.
        round_tripped = json.loads(json.dumps(value, allow_nan=False, default=to_plain_number))
        if round_tripped == value:
            return "value", round_tripped
    except (TypeError, ValueError):
        pass
    return "assertion", "the answer is not plain data"


def to_plain_number(value: Any) -> object:
    """Returns the int or float that equals a number of another type."""
    return int(value) if value == int(value) else float(value)


def traceback_lines(error: BaseException, file: str) -> list[int]:
    """Returns the lines of `file` that the error's traceback passes through, the outermost first."""
    lines = []
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == file:
            lines.append(trace.tb_lineno)
        trace = trace.tb_next
    return lines


def run_sample(style: str, file: str, source: str, function_or_line: str) -> tuple[str, object]:
    """Runs the sample, and returns the outcome and its value. An exception in the sample is raised."""
    function = "" if function_or_line.isdigit() else function_or_line
    stdin = sys.stdin.read() if function else ""
    is_wrapped = style == "livecodebench" and not function
    try:
        code = compile(
            wrap_in_function(source, file) if is_wrapped else source, file, "exec", dont_inherit=True
        )
    except (SyntaxError, ValueError) as error:
        return "syntax", str(error)
    names = prepare_globals(style, file, source)
    is_script = style not in ("human-eval", "humaneval-x")
    if is_script:
        atexit._clear()
    try:
        exec(code, names)
        return call_function(style, names, function, source, stdin) if function else ("passed", None)
    except SystemExit as error:
        # Tests may end themselves, as `unittest.main()` does.
        if function_or_line.isdigit() and traceback_lines(error, file)[-1] >= int(function_or_line):
            return ("assertion", "the tests failed") if error.code else ("passed", None)
        if is_wrapped:
            return "passed", None
        raise
    finally:
        if is_script:
            finish_script(names)


def finish_script(names: dict[str, Any]) -> None:
    """Does those parts of the interpreter's exit that can write a script's output."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, *names.values():
        if isinstance(stream, io.IOBase) and not stream.closed:
            stream.flush()


def describe_error(error: BaseException, file: str, source: str) -> tuple[str, str, str]:
    """Returns the outcome, message and traceback for an error, without the slow import of `traceback`."""
    try:
        text = str(error)[:MAX_TEXT]
    except Exception:
        text = ""
    lines = dict(enumerate(source.split("\n"), 1))
    trace = [
        f"line {number}: {lines.get(number, '').strip()[:200]}\n"
        for number in traceback_lines(error, file)[-8:]
    ]
    kinds = {AssertionError: "assertion", MemoryError: "memory"}
    outcome = next((outcome for kind, outcome in kinds.items() if isinstance(error, kind)), "error")
    return outcome, text, f"{''.join(trace)}{type(error).__name__}: {text}\n"


def main() -> NoReturn:
    """Runs the sample, writes the report and exits."""
    style, file, function_or_line = [*sys.argv[1:], ""][:3]
    sys.argv[:] = [file]
    mark = os.read(0, MARK_BYTES)
    # These are saved first, since a sample may close or replace any of them.
    report_fd = os.dup(2)
    write = os.write
    exit_now = os._exit
    dumps = json.dumps
    getpid = os.getpid
    pid = getpid()
    with open(file, "rb") as program:
        source = program.read().decode()
    try:
        outcome, value = run_sample(style, file, source, function_or_line)
        trace = ""
    except BaseException as error:
        outcome, value, trace = describe_error(error, file, source)
    for stream in sys.stdout, sys.stderr, sys.__stdout__:
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass
    # A child that the sample forked may get here too, and must not report.
    if getpid() == pid:
        trace_bytes = trace.encode(errors="replace")
        rest = b"%s\n%s%s %s\n" % (trace_bytes, mark, outcome.encode(), dumps(value).encode())
        while rest:
            rest = rest[write(report_fd, rest) :]
    exit_now(0 if outcome in ("passed", "value") else 1)


if __name__ == "__main__":
    del sys.path[0]
    main()
