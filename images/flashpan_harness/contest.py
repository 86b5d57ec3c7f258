"""Runs a sample as the grader of LiveCodeBench, verl or APPS would. Its answer is judged outside.

Standard input starts with the run's marker.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import sys
from functools import lru_cache

from .livecodebench import FUNCTION, run_wrapped, wrap_in_function
from .report import MARKER_BYTES, Reporter, describe_error, quote_traceback
from .styles import (
    DISABLED_FUNCTIONS,
    disable_functions,
    finish_script,
    import_all,
    import_named,
    new_module,
    read_source,
    script_module,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, NoReturn

CONTEST_RECURSION_LIMIT = 50_000

# A larger buffer would have the heap grow for each case.
READ_BYTES = 1 << 14

# The contests' harnesses import these for a sample.
CONTEST_MODULES = """string re datetime collections heapq bisect copy math random statistics itertools
    functools operator io sys json"""

# The graders of APPS and TACO import these modules for a sample, and these names from them.
APPS_IMPORTS = {
    "collections": "ChainMap Counter OrderedDict defaultdict deque",
    "fractions": "",
    "heapq": "",
    "itertools": "accumulate combinations permutations product",
    "math": "ceil cos exp fabs floor gcd log log2 sin sqrt tan",
    "random": "",
    "sys": "stdin stdout",
    "time": "",
    "functools": "lru_cache",
    "typing": "List Tuple",
}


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


@lru_cache(None)
def module_with_imports() -> ModuleType:
    """Returns the module into which the contests' harnesses have imported for a sample.

    Filling it writes to every object in it, so a process that is rewound does that once for all samples.
    """
    module = new_module("tmp_sol")
    import_all(f"{CONTEST_MODULES} builtins typing", vars(module))
    vars(module).update({name: sys.modules[name] for name in CONTEST_MODULES.split()})
    return module


def prepare_contest_module(style: str, file: str, source: str) -> ModuleType:
    """Sets the interpreter up as the harness `style` does, and returns the module for the sample's code."""
    module = module_with_imports()
    if style == "livecodebench":
        disable_functions(source)
        vars(module).update(DISABLED_FUNCTIONS["builtins"])
        sys.setrecursionlimit(CONTEST_RECURSION_LIMIT)
        if hasattr(sys, "set_int_max_str_digits"):
            sys.set_int_max_str_digits(50_000)
    else:
        imported = {name: value for name, value in vars(module).items() if not name.startswith("__")}
        module = script_module(file)
        vars(module).update(imported)
    allow_deep_c_calls(CONTEST_RECURSION_LIMIT)
    if style == "verl":
        vars(module).update(import_named("traceback", source))
    atexit._clear()
    return module


def prepare_apps_module(file: str, source: str, is_script: bool) -> ModuleType:
    """Returns the module for a sample of APPS or TACO, whose data has long integers and deep recursion."""
    module = script_module(file, "__main__" if is_script else "tmp_sol")
    names = vars(module)
    for name, members in APPS_IMPORTS.items():
        # `fractions` is slow to import.
        if name != "fractions" or name in source:
            names[name] = __import__(name)
            names.update({member: getattr(names[name], member) for member in members.split()})
    import_all("heapq", names)
    if numpy := import_named("numpy", source):
        names["np"] = numpy["numpy"]
    sys.setrecursionlimit(CONTEST_RECURSION_LIMIT)
    allow_deep_c_calls(CONTEST_RECURSION_LIMIT)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    return module


def find_function(style: str, names: dict[str, Any], function: str, source: str) -> Any:
    """Returns the sample's function, or its method of `Solution`."""
    if style == "livecodebench":
        is_method = "class Solution" in source and "Solution" in names
    else:
        # verl's own grader would call one of the imported functions, such as `count`, in a method's place.
        is_own_function = getattr(names.get(function), "__module__", None) == names["__name__"]
        is_method = hasattr(names.get("Solution"), function) and not (style == "verl" and is_own_function)
    if is_method:
        return getattr(names["Solution"](), function)
    if function not in names:
        raise NameError(f"there is no function {function!r}")
    return names[function]


def with_integer_keys(argument: Any) -> Any:
    """Turns the keys of a dictionary back into integers, if they all spell one. JSON could not hold them."""
    try:
        return {int(key): item for key, item in argument.items()}
    except (AttributeError, ValueError):
        return argument


def call_function(
    style: str, names: dict[str, Any], function: str, source: str, stdin: str
) -> tuple[str, object]:
    """Calls the sample's function with a JSON argument from each line. Returns the outcome and its value."""
    arguments = [json.loads(line) for line in stdin.split("\n") if line.strip()]
    if style == "apps":
        arguments[:1] = map(with_integer_keys, arguments[:1])
    value = find_function(style, names, function, source)(*arguments)
    if style == "verl":
        is_plain = value is None or isinstance(value, (dict, list, tuple, bool))
        print(json.dumps(value) if is_plain else value)
        return "passed", None
    value = list(value) if isinstance(value, tuple) else value
    try:
        # The answer is compared outside. For LiveCodeBench, whatever JSON would change is wrong.
        round_tripped = json.loads(json.dumps(value, default=to_plain_number))
        if style == "apps" or round_tripped == value:
            return "value", round_tripped
    except (TypeError, ValueError):
        pass
    return "assertion", "the answer is not plain data"


def to_plain_number(value: Any) -> object:
    """Returns the int or float that equals a number of another type."""
    return int(value) if value == int(value) else float(value)


class Sample:
    """A `Sample` has been compiled, and the interpreter has been set up for it. None of its code has run."""

    def __init__(self, style: str, file: str, function: str = "") -> None:
        self.style = style
        self.file = file
        self.function = function
        self.source = read_source(file)
        self.is_wrapped = style == "livecodebench" and not function
        # This is the outcome, its value and any traceback for a sample that cannot run.
        self.failure: tuple[str, object, str] | None
        try:
            self.failure = self.prepare()
        except BaseException as error:
            self.failure = describe_error(error, "")

    def prepare(self) -> tuple[str, str, str] | None:
        """Compiles the sample and makes its globals. Returns why it cannot run, if it cannot."""
        style, file, source = self.style, self.file, self.source
        try:
            parsed = wrap_in_function(source, file) if self.is_wrapped else source
            self.code = compile(parsed, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            return "syntax", str(error), ""
        if style != "apps" and "__future__" in self.code.co_names:
            return "syntax", "`from __future__` cannot follow the imports that this benchmark puts first", ""
        if self.is_wrapped and "class Solution" in source:
            return (
                "error",
                "LiveCodeBench fails a program that reads its input and has a `class Solution`",
                "",
            )
        if style == "apps":
            self.names = vars(prepare_apps_module(file, source, is_script=not self.function))
        else:
            self.names = vars(prepare_contest_module(style, file, source))
        if self.is_wrapped:
            # Only what the sample writes to `sys.stdout` is its output.
            os.dup2(2, 1)
        return None

    def run(self, real_stdout: int) -> tuple[str, object]:
        """Runs the sample on its input, and returns the outcome and its value. Its exceptions are raised."""
        style, function, names = self.style, self.function, self.names
        # Under verl, the sample's own code runs first, and may use the input up.
        is_input_hidden = self.is_wrapped or (function and style != "verl")
        stdin = read_input() if is_input_hidden else ""
        if self.is_wrapped:
            exec(self.code, names)
            run_wrapped(names[FUNCTION], stdin, real_stdout)
            return "passed", None
        try:
            exec(self.code, names)
            if not function:
                return "passed", None
            return call_function(
                style, names, function, self.source, stdin if is_input_hidden else sys.stdin.read()
            )
        except SystemExit as error:
            if function or error.code:
                raise
            return "passed", None
        finally:
            # LiveCodeBench judges only the value, and a search for streams writes to every imported object.
            finish_script({} if style == "livecodebench" else names)

    def run_and_exit(self, reporter: Reporter, real_stdout: int) -> NoReturn:
        """Runs the sample, writes the report and exits."""
        marker = os.read(0, MARKER_BYTES)
        try:
            report = self.failure or (*self.run(real_stdout), "")
        except BaseException as error:
            report = describe_error(error, quote_traceback(error, self.file, self.source))
        reporter.exit(marker, *report)


def read_input() -> str:
    """Returns the rest of standard input."""
    chunks = []
    while chunk := os.read(0, READ_BYTES):
        chunks.append(chunk)
    return b"".join(chunks).decode()


def main(*arguments: str) -> NoReturn:
    """Runs the sample that the style, the file and any function name."""
    reporter, real_stdout = Reporter(), os.dup(1)
    Sample(*arguments).run_and_exit(reporter, real_stdout)


def main_rewound(
    style: str, await_arguments: Callable[[], list[str]], await_case: Callable[[], None]
) -> NoReturn:
    """Does as `main`, but imports once for all samples, and compiles once for all of a sample's cases."""
    reporter, real_stdout = Reporter(), os.dup(1)
    if style == "apps":
        for name in APPS_IMPORTS:
            __import__(name)
    else:
        module_with_imports()
    # The collector would otherwise write to these objects in every case.
    gc.freeze()
    sample = Sample(*await_arguments())
    await_case()
    sample.run_and_exit(reporter, real_stdout)
