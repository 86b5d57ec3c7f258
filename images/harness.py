"""Runs a Python sample as a benchmark's own harness would, and says how far it got.

Usage: harness.py STYLE FILE [FUNCTION | FIRST_LINE_OF_TESTS]. Standard input starts with the run's mark. The
report is one line on standard error: the mark, a word, a space and some JSON.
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
CONTEST_DEPTH = 50_000

HUMANEVAL_X = """math re sys copy datetime itertools collections heapq statistics functools hashlib numpy
    string"""
CONTEST = """string re datetime collections heapq bisect copy math random statistics itertools functools
    operator io sys json"""

# What human-eval and its descendants take from a sample. It is no wall: it makes the same samples fail.
DISABLED = {
    "builtins": "quit help",
    "os": "kill system putenv remove removedirs rmdir fchdir setuid fork forkpty killpg rename renames "
    "truncate replace unlink fchmod fchown chmod chown chroot lchflags lchmod lchown getcwd chdir",
    "shutil": "rmtree move chown",
    "subprocess": "Popen",
}
UNIMPORTABLE = "ipdb joblib resource psutil tkinter"
# Those harnesses have loaded these by then. Here only a sample that names one pays for it.
LOADED = "multiprocessing numpy shutil subprocess tempfile"


class Unreadable(io.StringIO):
    def read(self, *_: object) -> NoReturn:
        raise OSError

    readline = readlines = read


def load(modules: str, source: str) -> dict[str, Any]:
    found = {}
    for name in modules.split():
        if name in source or (name == "numpy" and "np." in source):
            try:
                found[name] = __import__(name)
            except ImportError:
                pass
    return found


def disable(source: str) -> None:
    if "tempfile" in load(LOADED, source):
        sys.modules["tempfile"].gettempdir()
    for module, names in DISABLED.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(dict.fromkeys(names.split()))
    sys.modules.update(dict.fromkeys(UNIMPORTABLE.split()))  # type: ignore[arg-type]


def import_all(modules: str, names: dict[str, Any]) -> None:
    for name in modules.split():
        found = vars(__import__(name))
        names.update({key: found[key] for key in found.get("__all__", ()) if key in found})
        if "__all__" not in found:
            names.update({key: value for key, value in found.items() if key[0] != "_"})


def allow_deep_c_calls(depth: int) -> None:
    """From 3.12 a hidden limit stops recursion through C, as under `@cache`, at a few thousand calls.

    The contests' harnesses have an older Python. In the thread's state, its counter follows the usual limit.
    """
    if sys.version_info[:2] in ((3, 12), (3, 13)) and (ctypes := load("ctypes", "ctypes").get("ctypes")):
        ctypes.pythonapi.PyThreadState_Get.restype = ctypes.POINTER(ctypes.c_int * 16)
        state = ctypes.pythonapi.PyThreadState_Get().contents
        if places := [place for place in range(8, 15) if state[place] == sys.getrecursionlimit()]:
            state[places[0] + 1] += 3 * depth


def namespace(style: str, file: str, source: str) -> dict[str, Any]:
    if style in ("human-eval", "humaneval-x"):
        names: dict[str, Any] = {}
        if style == "humaneval-x":
            names.update(load(HUMANEVAL_X, source))
            names.update({"np": names["numpy"]} if "numpy" in names else {})
            import_all("typing collections", names)
        os.unlink(file)
        disable(source)
        vars(builtins)["exit"] = None
        sys.stdin = Unreadable()
        return names

    module = type(sys)("tmp_sol" if style == "livecodebench" else "__main__")
    names = vars(module)
    if style == "livecodebench":
        disable(source)
        sys.setrecursionlimit(CONTEST_DEPTH)
        getattr(sys, "set_int_max_str_digits", int)(50_000)
    else:
        names["__file__"] = os.path.abspath(file)
        sys.path.insert(0, os.getcwd())
        sys.modules["__main__"] = module
    if style != "script":
        allow_deep_c_calls(CONTEST_DEPTH)
        import_all(f"{CONTEST} builtins typing", names)
        names.update({name: sys.modules[name] for name in CONTEST.split()})
    return names


def as_function(source: str, file: str) -> Any:
    """LiveCodeBench opens a final main guard, and runs all but the imports inside a function."""
    tree: Any = compile(source, file, "exec", _ast.PyCF_ONLY_AST, True)
    wrapper: Any = compile(
        "def wrapped_function(): pass\nwrapped_function()", file, "exec", _ast.PyCF_ONLY_AST
    )
    if tree.body and isinstance(tree.body[-1], _ast.If):
        test: Any = tree.body[-1].test
        if isinstance(test, _ast.Compare) and isinstance(test.ops[0], _ast.Eq):
            sides = getattr(test.left, "id", None), getattr(test.comparators[0], "value", None)
            if sides == ("__name__", "__main__"):
                tree.body[-1:] = tree.body[-1].body
    imports = [step for step in tree.body if isinstance(step, (_ast.Import, _ast.ImportFrom))]
    wrapper.body[0].body += [step for step in tree.body if step not in imports]
    wrapper.body[:0] = imports
    return wrapper


def call(style: str, names: dict[str, Any], function: str, source: str, given: str) -> tuple[str, object]:
    arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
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
        carried = json.loads(json.dumps(value, allow_nan=False, default=plain))
        if carried == value:
            return "value", carried
    except (TypeError, ValueError):
        pass
    return "assertion", "the answer is not plain data"


def plain(value: Any) -> object:
    """For numbers of other types that equal a plain one."""
    return int(value) if value == int(value) else float(value)


def lines_of(error: BaseException, file: str) -> list[int]:
    lines, trace = [], error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == file:
            lines.append(trace.tb_lineno)
        trace = trace.tb_next
    return lines


def run(style: str, file: str, source: str, detail: str) -> tuple[str, object]:
    function = "" if detail.isdigit() else detail
    given = sys.stdin.read() if function else ""
    is_wrapped = style == "livecodebench" and not function
    try:
        code = compile(as_function(source, file) if is_wrapped else source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return "syntax", str(error)
    names = namespace(style, file, source)
    is_script = style not in ("human-eval", "humaneval-x")
    if is_script:
        atexit._clear()
    try:
        exec(code, names)
        return call(style, names, function, source, given) if function else ("passed", None)
    except SystemExit as error:
        # Tests may end themselves, as `unittest.main()` does.
        if detail.isdigit() and lines_of(error, file)[-1] >= int(detail):
            return ("assertion", "the tests failed") if error.code else ("passed", None)
        if is_wrapped:
            return "passed", None
        raise
    finally:
        if is_script:
            finish(names)


def finish(names: dict[str, Any]) -> None:
    """As much of a script's ending as can write its output."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, *names.values():
        if isinstance(stream, io.IOBase) and not stream.closed:
            stream.flush()


def explain(error: BaseException, file: str, source: str) -> tuple[str, str, str]:
    """Importing `traceback` would cost more than most samples do."""
    try:
        text = str(error)[:MAX_TEXT]
    except Exception:
        text = ""
    lines = dict(enumerate(source.split("\n"), 1))
    trace = [
        f"line {number}: {lines.get(number, '').strip()[:200]}\n" for number in lines_of(error, file)[-8:]
    ]
    kinds = {AssertionError: "assertion", MemoryError: "memory"}
    word = next((word for kind, word in kinds.items() if isinstance(error, kind)), "error")
    return word, text, f"{''.join(trace)}{type(error).__name__}: {text}\n"


def main() -> NoReturn:
    style, file, detail = [*sys.argv[1:], ""][:3]
    sys.argv[:] = [file]
    # A sample may close or replace any of these.
    mark, report, write, leave, dumps, own = (
        os.read(0, MARK_BYTES),
        os.dup(2),
        os.write,
        os._exit,
        json.dumps,
        os.getpid,
    )
    pid = own()
    with open(file, "rb") as program:
        source = program.read().decode()
    try:
        (word, value), trace = run(style, file, source, detail), ""
    except BaseException as error:
        word, value, trace = explain(error, file, source)
    for stream in sys.stdout, sys.stderr, sys.__stdout__:
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass
    if own() == pid:
        rest = b"%s\n%s%s %s\n" % (trace.encode(errors="replace"), mark, word.encode(), dumps(value).encode())
        while rest:
            rest = rest[write(report, rest) :]
    leave(0 if word in ("passed", "value") else 1)


if __name__ == "__main__":
    del sys.path[0]
    main()
