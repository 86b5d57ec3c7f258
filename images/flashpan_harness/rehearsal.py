"""Runs the sample's side on a made-up sample, so that the real ones find it warm.

A process that is rewound forgets the modules that it has imported, the bytecode that it has specialised and
the interpreter's caches. What it did before its checkpoint is all that it keeps.
"""

from __future__ import annotations

import gc
import json
import sys

# A sample needs these once it returns an object, or uses one of the tests' imports.
from . import comparands, declarations  # noqa: F401
from .styles import REHEARSAL_STYLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Samples often import these. None of them is changed by `disable_functions`, or keeps a random seed.
USUAL_MODULES = """array bisect cmath collections copy decimal fractions functools hashlib heapq itertools
    math operator re string typing""".split()
# The other styles import from the workspace first, where a problem's file may have such a name.
STYLES_WITHOUT_WORKSPACE_IMPORTS = ("human-eval", "humaneval-x")

# Python specialises an instruction once it has run a few times.
ROUNDS = 3

SOURCE = '''from typing import List, Optional, Tuple


def answer(form: str, items: List[int] = []) -> Optional[Tuple[int, float]]:
    """Returns a value of this form."""
    total = 0
    for index, item in enumerate(sorted(items)):
        if item % 2 == 0 and not index > 1:
            total += item * 1.5
    if form == "error":
        return items[len(items)]
    if form == "nested":
        return {f"{item}": [(item, None), {item}] for item in items}
    if form == "generator":
        return (item for item in items)
    return {"text": " ".join(form.split()).upper(), "list": items[::-1], "tuple": (1, total)}.get(form, total)
'''

# `peer` and `codec` describe these forms. A reply is short only while no container is remembered.
REQUESTS = [
    [0, {"names": ["answer"]}],
    [1, 2, [], "number"],
    [1, 2, [], "text"],
    [1, 2, [], "number", [2, 1.5]],
    [1, 4, [], "list", [2, 1]],
    [1, 6, [], "tuple", [2, 1]],
    [1, 8, [], "nested", [2, 1]],
    [["call", None, [1], None, "nested", [-1]], [["tuple", -1, [2, 1]]], []],
    [["call", None, [1], None, "list", [10]], [["list", 10, []], ["=", 10, [2, 1]]], []],
    [1, 12, [], "error", [2, 1]],
    [1, 14, [], "generator", [2, 1]],
]


class Rehearsal:
    """A `Rehearsal` has a sample's source, and stands in for the system calls of its link."""

    source = SOURCE

    def __init__(self) -> None:
        self.requests = iter(REQUESTS)

    def read(self, _descriptor: int, _size: int) -> bytes:
        """Returns the next request, or nothing after the last."""
        request = next(self.requests, None)
        data = json.dumps(request).encode()
        return len(data).to_bytes(4, "little") + data if request else b""

    def write(self, _descriptor: int, data: bytes) -> int:
        """Discards a reply."""
        return len(data)

    def set_inheritable(self, _descriptor: int, _is_inheritable: bool) -> None:
        """Does nothing."""


def rehearse(style: str, peer_class: Any) -> None:
    """Imports what samples of a style need, and has a `SamplePeer` answer the usual requests."""
    for name in USUAL_MODULES if style in STYLES_WITHOUT_WORKSPACE_IMPORTS else ():
        try:
            __import__(name)
        except ImportError:
            pass
    for _ in range(ROUNDS):
        try:
            peer_class(REHEARSAL_STYLE, "<rehearsal>", Rehearsal()).serve()
        except EOFError:
            pass
    # Equal annotations share an entry in these caches, so a sample's own could come out in another order.
    for clear_cache in getattr(sys.modules["typing"], "_cleanups", ()):
        clear_cache()
    # The collector would otherwise write to all that has been imported, and those pages would be put back.
    gc.collect()
    gc.freeze()
