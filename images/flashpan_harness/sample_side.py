"""Runs a sample, and answers the tests' requests until the link ends.

Nothing here is trusted by the tests.
"""

from __future__ import annotations

import sys
from functools import partial
from posix import _exit, register_at_fork

from .codec import are_scalars, count_references
from .handles import describe_function
from .link import Link
from .operations import OPERATIONS, TASK_OPERATIONS, call
from .peer import FunctionType, Peer
from .report import describe_error, flush_streams, quote_traceback
from .styles import REHEARSAL_STYLE, finish_script, prepare_module, read_source
from .usage import is_class_name
from .values import CORE_KINDS, SCALARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

MISSING = object()
is_unchanged = CORE_KINDS[list].is_unchanged  # type: ignore[attr-defined]

# These methods of `SamplePeer` are operations too.
OWN_OPERATIONS = frozenset(
    "finish get_global set_global delete_global public_names subclass inherited subscript".split()
)


class SamplePeer(Peer):
    """A `SamplePeer` is the sample's side of the link."""

    def __init__(self, style: str, file: str, rehearsal: Any = None) -> None:
        """A `rehearsal` takes the place of the link's pipes and of the file."""
        super().__init__(Link(rehearsal) if rehearsal else Link(), is_tests=False)
        self.style = style
        self.file = file
        self.source = rehearsal.source if rehearsal else read_source(file)
        self.link.choose_nan(self.source)
        self.is_forked = False
        if not rehearsal:
            register_at_fork(after_in_child=partial(setattr, self, "is_forked", True))
        self.has_pandas = False
        self.stdin = ""
        # The tests use these globals, and this has the value that they know for each.
        self.bindings: dict[str, Any] = {}
        # These are the `id`s of the sample's classes that the tests name.
        self.named_classes: set[int] = set()
        # The sample's code names these of the globals that the tests offer.
        self.wanted: list[str] = []
        # These are the first number, the lists and their contents for a short call that is being worked on.
        self.unnumbered: Any = None
        # These let the sample forget the decoys of a line-up.
        self.checkpoints: list[Any] = []
        # The sample is compiled while the tests are.
        try:
            self.code: Any = compile(self.source, file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            self.code = "syntax", str(error), ""
        except (MemoryError, RecursionError) as error:
            self.code = describe_error(error, "")

    def serve(self) -> NoReturn:
        """Answers requests. The sample's threads may call back only while one is being worked on."""
        self.turn.acquire()
        while True:
            message = self.read()
            if type(message[0]) is list:
                self.answer_request(message)
            elif message[0]:
                self.answer_short_call(*message)
            else:
                self.answer_start(message[1])
            # A container is only released once nothing here refers to it.
            del message

    def answer_request(self, message: Any) -> None:
        """Answers an ordinary message."""
        operation, arguments = self.unpack(message)
        self.turn.release()
        reply = self.answer(operation, arguments)
        self.turn.acquire()
        self.send(*reply)

    def answer_start(self, settings: dict[str, Any]) -> None:
        """Runs the sample's code, and sends the globals that the tests use."""
        self.turn.release()
        try:
            failure = self.start(settings)
        except BaseException as error:
            failure = describe_error(error, "")
        self.turn.acquire()
        functions = {name: self.names.get(name) for name in self.bindings}
        are_distinct = len({*map(id, functions.values())}) == len(functions)
        is_usual = not (failure or self.wanted or self.objects) and are_distinct
        if not is_usual or {*map(type, functions.values())} != {FunctionType} or not self.is_quiet():
            self.send("return", (failure,))
            return
        self.bindings = functions
        for function in functions.values():
            self.remember(function, self.next_number)
            self.next_number += 2
        self.send_short([[(name, *describe_function(function)[1]) for name, function in functions.items()]])

    def answer_short_call(self, number: int, first_number: int, released: list[int], *arguments: Any) -> None:
        """Calls a function with flat data."""
        for container in released:
            self.release(container)
        lists = [argument for argument in arguments if type(argument) is list]
        contents = list(map(list.copy, lists)) if lists else lists
        references = sum(map(count_references, lists)) if lists else 0
        self.unnumbered = first_number, lists, contents
        self.turn.release()
        try:
            verb, values = "return", [self.objects[number](*arguments)]
        except BaseException as error:
            verb, values = "raise", [*self.report_error(error)]
        self.turn.acquire()
        cls = type(values[0])
        if cls is tuple or (cls is list and count_references(values[0]) == 2):
            is_short = are_scalars(values[0])
        else:
            is_short = are_scalars(values)
        if verb == "return" and (cls is str or cls is float) and id(values[0]) in map(id, arguments):
            # The tests get their own object back, as `is` and a NaN can tell.
            verb, values, is_short = "argument", [2 + [*map(id, arguments)].index(id(values[0]))], False
        if is_short and lists:
            is_short = references == sum(map(count_references, lists)) and all(
                map(is_unchanged, lists, contents)
            )
        if is_short and self.unnumbered and not self.containers and self.is_quiet():
            for name, known in self.bindings.items():
                if self.names.get(name, known) is not known:
                    break
            else:
                self.unnumbered = None
                self.send_short([None, values[0]] if cls is tuple else values)
                return
        self.send(verb, values)

    def is_quiet(self) -> bool:
        """Flushes the sample's output, and says whether there can be no note of its surroundings."""
        flush_streams()
        if self.is_forked:
            # The sample has forked, and this child has returned from its call.
            _exit(0)
        return not self.surroundings

    def send_short(self, message: list[Any]) -> None:
        """Sends a short reply."""
        try:
            self.link.send(message)
        except BaseException as error:
            self.break_off(error)

    def encode(self, values: Sequence[Any], must_release_all: bool = False) -> list[Any]:
        """Returns an ordinary message. If it follows a short call, that call's lists now get numbers."""
        if self.unnumbered:
            self.remember_lists(*self.unnumbered)
            self.unnumbered = None
        return super().encode(values, must_release_all)

    def start(self, settings: dict[str, Any]) -> tuple[str, str, str] | None:
        """Runs the sample's code. Returns the outcome, the message and the traceback if that fails.

        The settings leave out whatever is empty.
        """
        if type(self.code) is tuple:
            return self.code
        self.has_pandas = "has_pandas" in settings
        self.common_modules = settings.get("common_modules", ())
        if "surroundings" in settings:
            from .surroundings import SampleSurroundings

            self.surroundings = SampleSurroundings(self, **settings["surroundings"])
        if self.style == "verl":
            self.stdin = sys.stdin.read()
        self.module = prepare_module(self.style, self.file, self.source)
        self.names = vars(self.module)
        try:
            exec(self.code, self.names)
        except BaseException as error:
            return describe_error(error, quote_traceback(error, self.file, self.source))
        imports = [
            pair for pair in settings.get("imports", ()) if "classes" in settings or self.lacks(pair[0])
        ]
        if imports or "classes" in settings:
            from .declarations import declare

            declare(self, imports, settings.get("classes", ()))
        self.wanted = [name for name in settings.get("offers", ()) if name in self.source]
        self.bindings = dict.fromkeys(settings.get("names", ()), MISSING)
        if "wants_all_names" in settings:
            self.bindings.update(dict.fromkeys(self.public_names(), MISSING))
        return None

    def lacks(self, name: str) -> bool:
        """Says whether the sample may need an import of the tests' that binds this name."""
        return name == "*" or (name not in self.names and name in self.source)

    def finish(self, function: str | None) -> None:
        """Calls the function that verl's harness would call after the tests, and ends the sample as a script
        ends.
        """
        if function:
            from .contest import call_function

            call_function(self.style, self.names, function, self.source, self.stdin)
        finish_script(self.names)

    def public_names(self) -> tuple[str, ...]:
        """Returns the names of the sample's own functions, classes and simple constants."""
        module = self.names["__name__"]
        return tuple(
            name
            for name, value in self.names.items()
            if name[0] != "_"
            and name not in self.common_classes
            and (type(value) in SCALARS or getattr(value, "__module__", None) == module)
        )

    def get_global(self, name: str) -> Any:
        """Returns one of the sample's globals."""
        if name not in self.names:
            raise AttributeError(f"the sample does not define {name!r}")
        value = self.names[name]
        if isinstance(value, type) and is_class_name(name) and value.__module__ == self.names["__name__"]:
            self.named_classes.add(id(value))
        return value

    def set_global(self, name: str, value: object) -> None:
        """Sets one of the sample's globals."""
        self.names[name] = value

    def delete_global(self, name: str) -> None:
        """Deletes one of the sample's globals."""
        self.get_global(name)
        del self.names[name]

    def subclass(self, name: str, bases: Any, members: Any, keywords: Any) -> int:
        """Makes a subclass that the tests have written, and returns the number that it is known by."""
        cls = __import__("types").new_class(name, bases, dict(keywords), lambda body: body.update(members))
        self.named_classes.add(id(cls))
        number = self.next_number
        self.next_number += 2
        self.remember(cls, number)
        return number

    def inherited(self, base: type, instance: Any, name: str, /, *arguments: Any) -> Any:
        """Calls a base class's method for such a subclass."""
        order = type(instance).__mro__
        return call(getattr(super(order[order.index(base) - 1], instance), name), *arguments)

    def subscript(self, cls: Any, key: object) -> Any:
        """Subscripts a class. A generic class stands for itself, so that the tests can construct it."""
        result = cls[key]
        return cls if getattr(result, "__origin__", None) is cls else result

    def find_operation(self, operation: str, arguments: list[Any]) -> Any:
        """Returns the function that performs an operation."""
        if operation in OPERATIONS:
            return OPERATIONS[operation]
        if operation in OWN_OPERATIONS:
            return getattr(self, operation)
        if operation in TASK_OPERATIONS:
            from . import coroutines

            return partial(getattr(coroutines, operation), self)
        from . import comparands

        return partial(comparands.OPERATIONS[operation], self)

    def report_error(self, error: BaseException) -> Sequence[Any]:
        """Returns the exception, and the sample's part of its traceback."""
        trace = quote_traceback(error, self.file, self.source)
        # The frames would keep the call's arguments from being released.
        BaseException.with_traceback(error, None)
        return error, trace

    def gather_notes(self) -> list[tuple[Any, ...]]:
        """Returns notes of the output, the files and the globals that have changed."""
        notes = [] if self.is_quiet() else self.surroundings.gather_notes()
        if self.wanted:
            notes.append(("wanted", *self.wanted))
            self.wanted = []
        for name, known in self.bindings.items():
            if self.names.get(name, known) is not known:
                self.bindings[name] = self.get_global(name)
                notes.append(("global", name, self.bindings[name]))
        return notes

    def apply_note(self, subject: str, details: list[Any]) -> None:
        """Acts on a note from the tests."""
        if subject == "global":
            name, self.names[name] = details
            if name in self.bindings:
                self.bindings[name] = self.names[name]
        else:
            self.surroundings.apply_note(subject, details)

    def break_off(self, error: BaseException) -> NoReturn:
        """Exits, quietly if the tests are over."""
        if self.style == REHEARSAL_STYLE:
            raise error
        is_over = isinstance(error, (EOFError, BrokenPipeError))
        if not is_over:
            print(f"{type(error).__name__}: {error}", file=sys.__stderr__)
        flush_streams()
        _exit(0 if is_over else 1)


def warm_up(style: str) -> None:
    """Pays once, in a process that will be rewound for each sample, what each would pay on first use.

    This uses neither descriptors 0 to 4 nor the workspace, and a sample only finds more modules loaded.
    """
    from .rehearsal import rehearse

    rehearse(style, SamplePeer)


def main(style: str, file: str) -> NoReturn:
    """Serves the tests, and exits."""
    SamplePeer(style, file).serve()
