"""What both sides have in common: each asks the other to operate on its objects, and answers while it waits.

A message's values are a verb, any notes, and the verb's arguments. The verb is an operation or, in a reply,
`return`, `argument` (the result is the argument at this index) or `raise`. Notes tell of what else has
changed, such as output.

The usual requests have *short* forms, which are plain JSON and skip the codec. Each may be answered by any
ordinary message instead.

    [0, settings]                                   starts the sample
    [[[global, name, flags, binds], ...]]           its functions, numbered 1, 3, ..., if that is all
    [function, first number, released, *arguments]  calls a function with scalars and flat lists
    [result] or [null, items of a tuple]            such a result, if the sample kept and changed nothing

After an ordinary answer, both sides know the call's lists by even numbers from the first.
"""

from __future__ import annotations

import sys
from _thread import RLock

from .codec import Codec
from .handles import describe_function
from .link import Link
from .values import KINDS, SCALARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

    from .values import Kind

# Calls and callbacks may nest this deep. Each level takes this many frames that it would not take in one
# process.
MAX_NESTING = 1000
FRAMES_PER_LEVEL = 10

# The tests release all containers once looking for changes in them has cost this many items' worth of work.
# Otherwise many calls to a sample that keeps its arguments would take quadratic time.
MAX_SCAN_COST = 5_000_000

FunctionType = type(describe_function)


class Peer(Codec):
    """A `Peer` is one side of the link, for as long as one sample is tested."""

    def __init__(self, link: Link, is_tests: bool) -> None:
        super().__init__(2 if is_tests else 1)
        self.link = link
        self.is_tests = is_tests
        # A thread holds this from its request until the reply.
        self.turn = RLock()
        self.nesting = 0
        self.is_coding = False
        # These are the globals of the tests or of the sample.
        self.names: dict[str, Any] = {}
        # Both sides define these classes, and those in these modules, so their instances cross as data.
        self.common_classes: set[str] = set()
        self.common_modules: Sequence[str] = ()
        self.surroundings: Any = None
        self.tasks: list[Any] = []
        # This has a mirror for each local class of which the other side has kept an instance.
        self.local_mirrors: dict[type, type] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Has the other side perform an operation, and returns the result or raises the exception."""
        with self.turn:
            if self.is_coding:
                raise RuntimeError("an object of the other side's cannot be used while values are crossing")
            self.send(
                operation, arguments, self.is_tests and not self.nesting and self.scan_cost > MAX_SCAN_COST
            )
            return self.await_reply(operation, arguments, self.read())

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls an object of the other side's."""
        return self.ask("call", function, tuple(keywords) or None, *arguments, *keywords.values())

    def await_reply(self, operation: str, arguments: Sequence[Any], message: Any) -> Any:
        """Answers the other side's messages, beginning with this one, until one of them is the reply."""
        while True:
            verb, values = self.unpack(message)
            if verb in ("return", "argument", "raise"):
                return self.take_reply(operation, arguments, verb, values)
            self.answer_nested(verb, values)
            message = self.read()

    def take_reply(self, operation: str, arguments: Sequence[Any], verb: str, values: list[Any]) -> Any:
        """Returns or raises what a reply holds."""
        if verb == "raise":
            raise values[0]
        return values[0] if verb == "return" else arguments[values[0]]

    def answer_nested(self, operation: str, arguments: list[Any]) -> None:
        """Answers a request that the other side has made while it works on one of this side's."""
        if self.nesting == MAX_NESTING:
            self.break_off(ValueError(f"callbacks nest deeper than the limit of {MAX_NESTING}"))
        self.nesting += 1
        sys.setrecursionlimit(sys.getrecursionlimit() + FRAMES_PER_LEVEL)
        try:
            self.send(*self.answer(operation, arguments))
        finally:
            self.nesting -= 1
            sys.setrecursionlimit(sys.getrecursionlimit() - FRAMES_PER_LEVEL)

    def answer(self, operation: str, arguments: list[Any]) -> tuple[str, Sequence[Any]]:
        """Performs an operation, and returns the verb and the values of the reply."""
        try:
            result = self.find_operation(operation, arguments)(*arguments)
        except BaseException as error:
            return "raise", self.report_error(error)
        if type(result) not in SCALARS or result != result or type(result) is str:
            for index, argument in enumerate(arguments):
                if argument is result:
                    return "argument", (index,)
        return "return", (result,)

    def send(self, verb: str, values: Sequence[Any], must_release_all: bool = False) -> None:
        """Sends a message."""
        try:
            notes = self.gather_notes()
            self.is_coding = True
            message = self.encode([verb, tuple(notes) or None, *values], must_release_all)
            self.is_coding = False
            self.link.send(message)
        except BaseException as error:
            self.break_off(error)

    def read(self) -> Any:
        """Returns the next message."""
        try:
            return self.link.receive()
        except BaseException as error:
            self.break_off(error)

    def unpack(self, message: Any) -> tuple[str, list[Any]]:
        """Returns the verb and the values of a message."""
        try:
            self.is_coding = True
            verb, notes, *values = self.decode(message)
            self.is_coding = False
            if type(verb) is not str:
                raise TypeError("a verb was expected")
            for subject, *details in notes or ():
                self.apply_note(subject, details)
        except BaseException as error:
            self.break_off(error)
        return verb, values

    def describe(self, value: Any) -> tuple[Kind, Sequence[Any]]:
        """Returns the kind and the parts of a value whose class is not a core one."""
        if type(value) is FunctionType and not self.is_tests:
            return describe_function(value)
        if issubclass(type(value), BaseException):
            from .exceptions import describe_exception

            return describe_exception(self, value)
        if type(value) is type and value.__module__ == "builtins" and issubclass(value, BaseException):
            from .exceptions import describe_builtin_class

            if described := describe_builtin_class(value):
                return described
        from .objects import describe

        return describe(self, value)

    def find_kind(self, tag: str) -> Any:
        """Returns the kind that a node names, and loads the harness's module for it if need be."""
        if tag not in KINDS:
            from . import exceptions  # noqa: F401
        if tag not in KINDS:
            from . import objects  # noqa: F401
        if tag not in KINDS:
            from . import array_values  # noqa: F401
        return KINDS[tag]

    def note_import(self, module: str) -> None:
        """Notes that a value from the other side needs a library's module."""

    def find_operation(self, operation: str, arguments: list[Any]) -> Any:
        """Returns the function that performs an operation on these arguments.

        Raises if that is not allowed.
        """
        raise NotImplementedError

    def report_error(self, error: BaseException) -> Sequence[Any]:
        """Returns the values of the reply that raises `error`."""
        raise NotImplementedError

    def gather_notes(self) -> list[tuple[Any, ...]]:
        """Returns the notes for the next message."""
        raise NotImplementedError

    def apply_note(self, subject: str, details: list[Any]) -> None:
        """Acts on a note from the other side."""
        raise NotImplementedError

    def break_off(self, error: BaseException) -> NoReturn:
        """Ends this side, because the link has ended or is out of step."""
        raise NotImplementedError
