"""Carries messages over the link. Each is its length in four bytes, and then JSON."""

from __future__ import annotations

import json
import math
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INPUT = 3
OUTPUT = 4
MAX_MESSAGE_BYTES = 256 << 20

# Most messages arrive whole in a read of this size.
FIRST_READ_BYTES = 4096

CONSTANTS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
from_json = json.JSONDecoder(parse_constant=CONSTANTS.__getitem__).raw_decode


def make_encoder() -> Any:
    """Returns a function that takes a message and 0, and returns the message's JSON in pieces."""
    # Escapes would merge two halves of a surrogate pair into one character.
    encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
    module: Any = json.encoder
    try:
        # `encode` would set this up for each message, which takes longer than most messages do.
        return module.c_make_encoder(
            None, encoder.default, module.encode_basestring, None, ":", ",", False, False, True
        )
    except (AttributeError, TypeError):
        return encoder.iterencode


to_json_pieces = make_encoder()


def numpy_constant(name: str) -> Any:
    """Returns the float for one of JSON's constants, which is numpy's own NaN once that is loaded."""
    return getattr(sys.modules.get("numpy"), "nan", math.nan) if name == "NaN" else CONSTANTS[name]


class Link:
    """A `Link` is this process's end of the link.

    It counts bytes, so that the host can tell that none is left.
    """

    def __init__(self, system: Any = posix) -> None:
        """`system` has the system calls. They are kept here, since samples and tests replace them."""
        self.read = system.read
        self.write = system.write
        self.bytes_received = 0
        self.bytes_sent = 0
        # Where sandboxes have different paths for their directories, each pair has this side's and the
        # other's.
        self.path_translations: list[tuple[bytes, bytes]] = []
        self.from_json = from_json
        system.set_inheritable(INPUT, False)
        system.set_inheritable(OUTPUT, False)

    def choose_nan(self, source: str) -> None:
        """Has a NaN arrive as the one that this side's code names, since lists compare NaNs by identity."""
        if "np.nan" in source or "np.NaN" in source or "numpy.nan" in source:
            self.from_json = json.JSONDecoder(parse_constant=numpy_constant).raw_decode

    def send(self, message: object) -> None:
        """Writes a message."""
        data = "".join(to_json_pieces(message, 0)).encode("utf-8", "surrogatepass")
        for own, other in self.path_translations:
            data = data.replace(own, other)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message exceeds the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        data = len(data).to_bytes(4, "little") + data
        self.bytes_sent += len(data)
        sent = self.write(OUTPUT, data)
        while sent < len(data):
            sent += self.write(OUTPUT, memoryview(data)[sent:])

    def receive(self) -> Any:
        """Returns the next message. Raises `EOFError` if the link has ended."""
        start = self._read(FIRST_READ_BYTES)
        while len(start) < 4:
            start += self._read(FIRST_READ_BYTES)
        length = int.from_bytes(start[:4], "little")
        data = start[4:]
        if len(data) != length:
            data = self._read_rest(data, length)
        for own, other in self.path_translations:
            data = data.replace(other, own)
        return self.from_json(data.decode("utf-8", "surrogatepass"))[0]

    def _read_rest(self, start: bytes, length: int) -> bytes:
        if length > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message exceeds the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        chunks = [start]
        missing = length - len(start)
        while missing > 0:
            chunks.append(self._read(min(missing, 1 << 16)))
            missing -= len(chunks[-1])
        if missing:
            raise ValueError("a message came out of turn")
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        chunk: bytes = self.read(INPUT, size)
        if not chunk:
            raise EOFError
        self.bytes_received += len(chunk)
        return chunk
