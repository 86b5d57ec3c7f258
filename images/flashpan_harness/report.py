"""The report, which is one line on standard error: the run's marker, a word for the outcome, a space and some
JSON.
"""

from __future__ import annotations

import sys
from json import dumps

# Samples close, replace and disable what is in `os`.
from posix import _exit, dup, register_at_fork, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

MARKER_BYTES = 32
MAX_TEXT = 2000


class Reporter:
    """A `Reporter` writes reports. It must be made before any sample or test runs."""

    def __init__(self) -> None:
        self.descriptor = dup(2)
        self.is_forked = False
        register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))

    def write(self, marker: bytes, outcome: str, value: object, trace: str = "", offer: bytes = b"") -> None:
        """Writes a traceback, the report and any offer to serve another sample."""
        flush_streams()
        # A child that was forked may get here too, and must not report.
        if not self.is_forked:
            report = f"{outcome} {dumps(value)}".encode()
            rest = b"%s\n%s%s\n%s" % (trace.encode(errors="replace"), marker, report, offer)
            while rest:
                rest = rest[write(self.descriptor, rest) :]

    def exit(self, marker: bytes, outcome: str, value: object, trace: str = "") -> NoReturn:
        """Writes the report and ends the process."""
        self.write(marker, outcome, value, trace)
        _exit(0 if outcome in ("passed", "value") else 1)


def flush_streams() -> None:
    """Flushes standard output and error, whatever has become of them."""
    for stream in sys.stdout, sys.stderr, sys.__stdout__:
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass


def traceback_lines(error: BaseException, file: str) -> list[int]:
    """Returns the lines of `file` that the error's traceback passes through, the outermost first."""
    lines = []
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == file:
            lines.append(trace.tb_lineno)
        trace = trace.tb_next
    return lines


def quote_traceback(error: BaseException, file: str, source: str, label: str = "line") -> str:
    """Returns the part of the error's traceback that is in `file`, without the slow import of `traceback`."""
    numbers = traceback_lines(error, file)[-8:]
    lines = source.split("\n") if numbers else []
    quotes = []
    for number in numbers:
        line = lines[number - 1] if number in range(1, len(lines) + 1) else ""
        quotes.append(f"{label} {number}: {line.strip()[:200]}\n")
    return "".join(quotes)


def is_failed_assertion(error: BaseException) -> bool:
    """Says whether the error is a failed assertion, which in pytest need not be an `AssertionError`."""
    outcomes = sys.modules.get("_pytest.outcomes")
    return isinstance(error, AssertionError) or (outcomes is not None and isinstance(error, outcomes.Failed))


def describe_error(error: BaseException, traceback: str) -> tuple[str, str, str]:
    """Returns the outcome, the message and the whole traceback for an error."""
    try:
        text = str(error)[:MAX_TEXT]
    except Exception:
        text = ""
    outcome = (
        "assertion" if is_failed_assertion(error) else "memory" if isinstance(error, MemoryError) else "error"
    )
    return outcome, text, f"{traceback}{type(error).__name__}: {text}\n"
