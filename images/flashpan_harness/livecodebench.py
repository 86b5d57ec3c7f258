"""Runs a script as LiveCodeBench's grader does: inside a function, with stand-ins for its streams.

The stand-ins fail some sound ways of reading and writing. They do so here too, so that scores are the
published ones.
"""

from __future__ import annotations

import _ast
import builtins
import io
import sys
from posix import write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FUNCTION = "wrapped_function"


class StandInBuffer:
    """A `StandInBuffer` is `sys.stdin.buffer`. It keeps no position, and has no other methods."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def read(self, *_: object) -> bytes:
        """Returns the whole input."""
        return self.data

    def readline(self, *_: object) -> bytes:
        """Returns the first line, every time."""
        return self.data.partition(b"\n")[0] + b"\n"


class StandInStdin:
    """A `StandInStdin` is `sys.stdin`. It cannot be iterated over, and only `readline` keeps a position."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.stream = io.StringIO(text)
        self.readline = self.stream.readline
        self.buffer = StandInBuffer(text.encode())

    def read(self, *_: object) -> str:
        """Returns the whole input."""
        return self.text

    def readlines(self, *_: object) -> list[str]:
        """Returns all lines without their ends, and an empty one after a final newline."""
        return self.text.split("\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class StandInStdout(io.StringIO):
    """A `StandInStdout` is `sys.stdout`. It has no `buffer`."""

    def close(self) -> None:
        """Raises `TypeError`."""
        raise TypeError("LiveCodeBench's standard output cannot be closed")


def wrap_in_function(source: str, file: str) -> Any:
    """Rewrites a script so that it has no final main guard, and all but its imports are in `FUNCTION`."""
    tree: Any = compile(source, file, "exec", _ast.PyCF_ONLY_AST, True)
    wrapper: Any = compile(f"def {FUNCTION}(): pass", file, "exec", _ast.PyCF_ONLY_AST)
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


def replace_input(text: str) -> None:
    """Offers the input in each way that the grader does. Descriptor 0 must be at its end."""
    stand_in = StandInStdin(text)
    # A sample that has imported `stdin` by name holds the real stream, on which three methods are replaced.
    lines = iter(text.split("\n"))
    vars(sys.stdin).update(read=stand_in.read, readlines=stand_in.readlines, readline=lambda *_: next(lines))
    sys.stdin = stand_in
    # The sample's own `open` is still the real one, since the grader imports that name for it.
    vars(builtins)["open"] = lambda *_, **__: io.StringIO(text)


def run_wrapped(function: Callable[[], object], text: str, real_stdout: int) -> None:
    """Calls the wrapped script on this input, and passes what it prints on to a descriptor."""
    replace_input(text)
    sys.stdout = captured = StandInStdout()
    try:
        function()
    except SystemExit:
        pass
    finally:
        # The grader does not wait, so its verdict on a thread that outlives the script depends on timing.
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        rest = memoryview(captured.getvalue().encode(errors="replace"))
        while rest:
            rest = rest[write(real_stdout, rest) :]
