"""The body of a job, from rows or from files of them."""

from __future__ import annotations

import gzip
import importlib
import io
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from .errors import InvalidArgumentException, SandboxException
from .files import chunks
from .options import StrPath

Rows = Iterable[Mapping[str, Any]] | StrPath


def _unpacked(file: io.BufferedReader) -> Any:
    if file.peek(4).startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if file.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
        try:
            return importlib.import_module("compression.zstd").open(file)
        except ImportError:
            raise InvalidArgumentException(
                f"{file.name} is in zstd, which needs Python 3.14; unpack it"
            ) from None
    return file


def _read(path: StrPath) -> Iterator[tuple[str, Any]]:
    """JSON Lines or one array. Each row comes with its place."""
    name = place = os.fspath(path)
    with open(path, "rb") as file, io.TextIOWrapper(_unpacked(file), "utf-8-sig", newline="\n") as text:
        try:
            for number, line in enumerate(text, 1):
                place = f"{name}, line {number}"
                if line.lstrip().startswith("["):
                    yield from _numbered(name, json.loads(line + text.read()))
                elif line.strip():
                    yield place, json.loads(line.lstrip("\ufeff"))
        except (ValueError, EOFError) as error:
            raise InvalidArgumentException(f"{place}: it is not JSON in UTF-8: {error}") from None


def _numbered(name: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}[{index}]", row) for index, row in enumerate(rows))


def plain(value: Any) -> Any:
    """Rows from Parquet or pandas hold arrays and their numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


class Body:
    """Kept in a file, so that it may be large and can still be sent again."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(16 << 20)
        self._places: IO[str] = tempfile.SpooledTemporaryFile(1 << 20, "w+")

    def fill(self, options: Mapping[str, Any], problems: Rows, samples: Rows) -> None:
        self._add("options", "the options", options)
        for kind, rows in (("problem", problems), ("sample", samples)):
            for place, row in (
                _read(rows) if isinstance(rows, str | os.PathLike) else _numbered(f"{kind}s", rows)
            ):
                self._add(kind, place, row)

    def _add(self, kind: str, place: str, row: object) -> None:
        if not isinstance(row, Mapping):
            raise InvalidArgumentException(f"{place}: a row must be a dict, not {type(row).__name__}")
        try:
            line = json.dumps({kind: row}, default=plain, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentException(f"{place}: {error}") from None
        # A model can emit half of a surrogate pair, which must not fail the whole job.
        self._file.write(line.encode(errors="replace") + b"\n")
        self._places.write(json.dumps(place) + "\n")

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return chunks(self._file)

    def blame(self, error: SandboxException) -> SandboxException:
        """The server counts the lines of a body that the caller never saw."""
        if not (found := re.match(r"line (\d+): ", str(error))):
            return error
        self._places.seek(0)
        place = next(itertools.islice(self._places, int(found[1]) - 1, None), '"a row"')
        return type(error)(
            f"{json.loads(place)}: {str(error)[found.end() :]}", error.status_code, error.error_code
        )

    def close(self) -> None:
        self._file.close()
        self._places.close()
