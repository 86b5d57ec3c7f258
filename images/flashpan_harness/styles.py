"""Sets the interpreter up for a sample as a benchmark's own harness would.

`contest` has the contests' styles.
"""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, NoReturn

# Tests may import the sample by any of these names.
SOLUTION_MODULES = ("solution", "main", "submission")

# HumanEval-X's harness imports these for a sample.
HUMANEVAL_X_MODULES = """math re sys copy datetime itertools collections heapq statistics functools hashlib
    numpy string"""

# human-eval and its descendants take these functions from a sample. This is not for isolation: it makes the
# same samples fail.
DISABLED_FUNCTIONS = {
    "builtins": dict.fromkeys(("quit", "help")),
    "os": dict.fromkeys(
        """kill system putenv remove removedirs rmdir fchdir setuid fork forkpty killpg rename renames
        truncate replace unlink fchmod fchown chmod chown chroot lchflags lchmod lchown getcwd
        chdir""".split()
    ),
    "shutil": dict.fromkeys(("rmtree", "move", "chown")),
    "subprocess": dict.fromkeys(("Popen",)),
}
BLOCKED_MODULES: dict[str, Any] = dict.fromkeys("ipdb joblib resource psutil tkinter".split())
# Those harnesses have imported these modules before a sample runs. Here only a sample that names one pays for
# the import.
PRELOADED_MODULES = "multiprocessing numpy shutil subprocess tempfile"

# A sample of this style is the harness's own, and changes nothing around it. See `rehearsal`.
REHEARSAL_STYLE = "rehearsal"

# Most programs are shorter than this. A larger buffer would have the heap grow.
FIRST_READ_BYTES = 1 << 14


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
            vars(sys.modules[module]).update(names)
    sys.modules.update(BLOCKED_MODULES)


def import_all(modules: str, names: dict[str, Any]) -> None:
    """Does `from module import *` into `names` for each of the modules."""
    for name in modules.split():
        found = vars(__import__(name))
        names.update({key: found[key] for key in found.get("__all__", ()) if key in found})
        if "__all__" not in found:
            names.update({key: value for key, value in found.items() if key[0] != "_"})


def new_module(name: str) -> ModuleType:
    """Returns an empty module.

    `exec` would give it the harness's copy of the built-ins, so it has the real ones.
    """
    module = type(sys)(name)
    vars(module)["__builtins__"] = vars(builtins)
    return module


def script_module(file: str, name: str = "__main__") -> ModuleType:
    """Returns the module in which `file` runs as a script, or as if it were imported by another name."""
    module = sys.modules[name] = new_module(name)
    workspace = os.getcwd()
    module.__file__ = os.path.normpath(os.path.join(workspace, file))
    sys.path.insert(0, workspace)
    atexit._clear()
    return module


def prepare_module(style: str, file: str, source: str) -> ModuleType:
    """Sets the interpreter up as the harness `style` does, and returns the module for the sample's code."""
    if style == "script":
        return script_module(file)
    if style == "module":
        return script_module(file, SOLUTION_MODULES[0])
    if style == "verl":
        from .contest import prepare_contest_module

        return prepare_contest_module(style, file, source)
    # These harnesses run a sample in bare globals, where `__name__` is that of the built-ins.
    module = new_module("builtins")
    names = vars(module)
    if style == REHEARSAL_STYLE:
        return module
    if style == "humaneval-x":
        names.update(import_named(HUMANEVAL_X_MODULES, source))
        if "numpy" in names:
            names["np"] = names["numpy"]
        import_all("typing collections", names)
    os.unlink(file)
    disable_functions(source)
    vars(builtins)["exit"] = None
    sys.stdin = UnreadableStdin()
    return module


def read_source(file: str) -> str:
    """Returns the program's text, and makes the arguments look as if it had been started by itself."""
    sys.argv[:] = [file]
    # This touches far fewer of the zygote's pages than a buffered file would.
    descriptor = os.open(file, os.O_RDONLY)
    data = os.read(descriptor, FIRST_READ_BYTES)
    # Only the end of a regular file cuts such a read short.
    if len(data) == FIRST_READ_BYTES:
        while chunk := os.read(descriptor, 1 << 24):
            data += chunk
    os.close(descriptor)
    return data.decode()


def finish_script(names: dict[str, Any]) -> None:
    """Does those parts of the interpreter's exit that can write a script's output."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, *names.values()):
        if issubclass(type(stream), io.IOBase) and not stream.closed:
            stream.flush()
