"""This program runs Python samples and their tests, and reports how far they got.

    harness.py sample STYLE FILE       the sample, which answers the tests' calls over the link
    harness.py tests [pure]            the tests, which call the sample over the link
    harness.py shared FILE SETTINGS    a sample and its tests in one process
    harness.py STYLE FILE [FUNCTION]   a sample whose output is judged, in a contest's style

The code is in `flashpan_harness/`, and this file only loads it. Python 3.8 must be able to run all of it.
"""

from __future__ import annotations

import _imp
import builtins
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER
from marshal import loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PACKAGE = "flashpan_harness"
# The zygote executes this file without giving it a `__file__`.
DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(sys._getframe().f_code.co_filename)), PACKAGE)
MODULE_OF_ROLE = {"sample": "sample_side", "tests": "tests_side", "shared": "shared"}
# The zygote loads these and what they import, so that a typical sample compiles nothing of the harness.
PRELOADED_MODULES = ("contest", "exceptions", "sample_side", "tests_side")

# Samples and tests replace built-ins, so the harness has a copy of its own.
OWN_BUILTINS = dict(vars(builtins))

# A `.pyc` file starts with this if the hash of its source follows, and is to be checked (PEP 552).
CHECKED_PYC = MAGIC_NUMBER + (3).to_bytes(4, "little")
SOURCE_HASH_KEY = int.from_bytes(MAGIC_NUMBER, "little")
PYC_HEADER_BYTES = 16


def read_file(path: str) -> bytes:
    """Returns the content of a file."""
    with OWN_BUILTINS["open"](path, "rb", buffering=0) as file:
        return file.read()  # type: ignore[no-any-return]


def find_code(path: str) -> Any:
    """Returns a module's code, without its docstrings.

    The shipped images have it compiled, which `base.sh` does. An image that extends one may since have been
    given another Python or another harness, and then the source is compiled here.
    """
    source = read_file(path)
    directory, _, file = path.rpartition("/")
    header = CHECKED_PYC + _imp.source_hash(SOURCE_HASH_KEY, source)
    try:
        compiled = read_file(f"{directory}/__pycache__/{file[:-3]}.{sys.implementation.cache_tag}.opt-2.pyc")
    except OSError:
        compiled = b""
    if compiled[:PYC_HEADER_BYTES] == header:
        return loads(compiled[PYC_HEADER_BYTES:])
    return compile(source, path, "exec", dont_inherit=True, optimize=2)


class Loader:
    """A `Loader` imports the package's modules.

    Unlike Python's own, it neither lists nor writes to a directory.
    """

    def find_spec(self, name: str, _target: object = None) -> Any:
        """Returns the spec of a module in the package."""
        file = f"{DIRECTORY}/{name.rpartition('.')[2]}.py"
        return type(sys.__spec__)(name, self, origin=file)  # type: ignore[arg-type]

    def create_module(self, _spec: object) -> None:
        """Leaves Python to make the module."""

    def exec_module(self, module: Any) -> None:
        """Runs the module's code."""
        module.__builtins__ = OWN_BUILTINS
        exec(find_code(module.__spec__.origin), vars(module))


def load(name: str) -> Any:
    """Returns one of the package's modules."""
    if PACKAGE not in sys.modules:
        sys.modules[PACKAGE] = package = type(sys)(PACKAGE)
        package.__path__ = [DIRECTORY]
        sys.path_importer_cache[DIRECTORY] = Loader()
    module = f"{PACKAGE}.{name}"
    if module not in sys.modules:
        __import__(module)
    return sys.modules[module]


def main() -> None:
    """Plays the role that the arguments name, and exits."""
    if sys.argv[1] in MODULE_OF_ROLE:
        load(MODULE_OF_ROLE[sys.argv[1]]).main(*sys.argv[2:])
    else:
        load("contest").main(*sys.argv[1:])


def main_rewound(await_arguments: Callable[[], list[str]], await_case: Callable[[], None]) -> None:
    """Does as `main`, in a process that is rewound to wherever it calls these functions.

    None of a sample's code may run before `await_case`, which returns once for each case.
    """
    if sys.argv[1] == "sample":
        load("sample_side").warm_up(sys.argv[2])
        await_case()
        main()
    else:
        load("contest").main_rewound(sys.argv[1], await_arguments, await_case)


if __name__ == "__main__":
    del sys.path[0]
    main()
else:
    for preloaded in PRELOADED_MODULES:
        load(preloaded)
