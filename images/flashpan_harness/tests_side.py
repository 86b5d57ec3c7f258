"""Runs a problem's tests, which call the sample over the link, and reports their results.

Standard input has a marker and a request for each sample. The request is one line of JSON, with the tests in
it. So this program is the same for every problem, and stays for the next sample if the tests can have left
nothing behind.
"""

from __future__ import annotations

import builtins
import gc
import io
import os
import sys
from functools import lru_cache
from json import loads

from .codec import are_scalars
from .exceptions import SampleExit
from .flow import Operands
from .guards import Guards
from .handles import FunctionHandle, build_function, is_expected, is_handle
from .link import Link
from .ownership import RESERVED_NAME, Ownership
from .peer import Peer
from .plan import BrokenTests, Plan
from .purity import is_pure
from .report import MARKER_BYTES, MAX_TEXT, Reporter, describe_error, is_failed_assertion, quote_traceback
from .rewriting import add_guards
from .runner import Runner
from .styles import SOLUTION_MODULES, UnreadableStdin, new_module
from .usage import is_class_name
from .values import CORE_KINDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, NoReturn

# This is the file in the workspace that the tests appear to be in.
TESTS_FILE = "flashpan_test.py"

# The tests of this many recent requests of up to this size are kept compiled.
CACHED_REQUESTS = 16
MAX_CACHED_BYTES = 1 << 18
# Samples of one problem are not always adjacent, so many more are kept of those that are this small.
CACHED_SMALL_REQUESTS = 1024
MAX_SMALL_BYTES = 1 << 12

# Garbage is collected after a sample that has sent this many bytes, so that it is not charged to the next.
MUCH_DATA = 1 << 18

# In one program, the tests would have had any higher limit that the sample set.
RECURSION_LIMIT = 10_000

# Values of these kinds leave nothing behind in this process, unless they call `note_import`. Most of the
# others load a library or fill a cache.
TRACELESS_KINDS = {
    *(kind.tag for kind in CORE_KINDS.values()),
    *("function", "exception", "builtin exception", "class", "object", "data class"),
    *("singleton", "str", "float", "slice", "bytearray", "keys", "values", "items"),
    *("deque", "counter", "ordered dict", "default dict", "date", "time", "datetime", "timedelta"),
}

# These operations and special methods only look at an object.
QUESTIONS = frozenset(
    """plain_values order state states checkpoint roll_back getattr next __iter__ __getitem__ __len__ __bool__
    __str__ __repr__ __int__ __float__ __complex__ __index__ __abs__""".split()
)

# Tests that need a cell of their own exit with this, before they have run.
NOT_PURE_EXIT_CODE = 75

MISSING = object()


class LinkLost(BaseException):
    """The link has ended before the tests began."""


def read_tests(request: bytes) -> tuple[Ownership, bool]:
    """Compiles the tests in a request. Returns whose names they use, and whether they are pure."""
    settings = loads(request)
    if settings["modules"]:
        from .files import allow_imports

        allow_imports(os.getcwd(), settings["modules"])
    plan = Plan(settings["tests"], TESTS_FILE, settings)
    ownership = Ownership(plan)
    plan.check_imports()
    are_pure = is_pure(plan, ownership)
    add_guards(plan, ownership)
    ownership.drop_trees()
    return ownership, are_pure


recall_tests = lru_cache(CACHED_SMALL_REQUESTS)(read_tests)


class Problem:
    """A `Problem` is all that is worked out from one request, and serves any number of samples."""

    def __init__(self, request: bytes) -> None:
        ownership, self.is_pure = (recall_tests if len(request) <= MAX_SMALL_BYTES else read_tests)(request)
        self.ownership = ownership
        self.plan = ownership.plan
        self.settings = settings = self.plan.settings
        self.workspace = os.getcwd()
        self.operands: Operands | None = None
        sample_settings = {
            "names": ownership.sample_names,
            "offers": ownership.offered_names,
            "wants_all_names": ownership.has_lookups,
            "imports": settings["shares_imports"] and ownership.imports,
            "classes": ownership.classes,
            "common_modules": settings["common_modules"],
            "has_pandas": "pandas" in sys.modules or "pandas" in self.plan.usage.imports,
        }
        self.sample_settings = {key: value for key, value in sample_settings.items() if value}


class TestsPeer(Peer):
    """A `TestsPeer` is the tests' side of the link. All that it receives is hostile."""

    def __init__(self, link: Link, problem: Problem, reporter: Reporter, marker: bytes) -> None:
        super().__init__(link, is_tests=True)
        self.problem = problem
        self.plan = problem.plan
        self.ownership = problem.ownership
        self.reporter = reporter
        self.marker = marker
        self.runner = Runner(self.plan, self.describe_failure, self.is_samples)
        self.runner.guards = Guards(self)
        # This chooses the decoys of line-ups.
        self.random: Any = None
        self.module = new_module("__main__")
        self.names = vars(self.module)
        self.common_classes = {name for name, _, _ in self.ownership.classes}
        self.common_modules = problem.settings["common_modules"]
        self.has_pandas = True
        # These globals are the sample's or are meant for it, and this has the value that it knows for each.
        self.bindings: dict[str, Any] = dict.fromkeys(self.ownership.sample_names, MISSING)
        self.offers: dict[str, Any] = dict.fromkeys(self.ownership.variables, MISSING)
        # The sample may operate on the objects with these `id`s, within its permissions.
        self.handed_over: set[int] = set()
        self.permissions: Any = None
        # This has the class that the tests see for each exception class that the sample has given a second
        # name.
        self.aliases: dict[type, type] = {}
        # The sample is held to these until the tests ask for more than a look at an object.
        self.standing_answers: dict[tuple[Any, ...], Any] = {}
        self.swallowed_assertion: BaseException | None = None
        self.sample_traceback: tuple[BaseException | None, str] = None, ""
        # This is the outcome, the message and the traceback with which the sample's own code failed, if it
        # did.
        self.start_failure: tuple[str, str, str] | None = None
        self.has_started = False
        self.has_sample_spoken = False
        self.may_stay = problem.is_pure
        self.has_mirrors = False

    def run(self) -> tuple[str, dict[str, Any], str]:
        """Starts the sample and runs the tests.

        Returns the outcome, the value and the traceback for the report.
        """
        self.prepare_globals()
        self.start_sample()
        ledger = self.runner.ledger
        if not self.start_failure:
            self.runner.run(self.module)
            if self.plan.settings["expects_output"] and not ledger.failure:
                self.finish_sample()
            return self.runner.report()
        if self.plan.named_tests:
            # Only their framework can count the tests, and that count must not depend on the sample.
            self.names.update(dict.fromkeys(self.bindings))
            self.runner.run(self.module)
        ledger.outcomes = dict.fromkeys(ledger.outcomes)
        ledger.failure = self.start_failure
        return self.runner.report()

    def prepare_globals(self) -> None:
        """Gives the tests their modules, and sets up what tests that are not pure may need."""
        self.names.update(self.ownership.modules, __file__=f"{self.problem.workspace}/{TESTS_FILE}")
        if self.may_stay:
            if "print" in self.plan.usage.loads:
                self.names["print"] = self.print
            return
        from .solution_module import install_modules
        from .surroundings import TestsSurroundings

        self.link.choose_nan(self.plan.source)
        stdin = self.plan.settings["stdin"]
        sys.stdin = (
            UnreadableStdin() if stdin is None else io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8")
        )
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        install_modules(
            self, [name for name in SOLUTION_MODULES if name not in self.plan.settings["modules"]]
        )
        self.surroundings = TestsSurroundings(self)
        if not self.plan.usage.loads.keys().isdisjoint(("eval", "exec")):
            from .eval_guard import guarded_builtins

            self.names.update(guarded_builtins(self))

    def print(self, *values: Any, **options: Any) -> None:
        """Prints for pure tests.

        The host could take late output for the next sample's, so they then do not stay.
        """
        self.may_stay = False
        builtins.print(*values, **options)

    def start_sample(self) -> None:
        """Runs the prompt's helpers here, and has the sample run its code and send the globals that are its
        own.
        """
        undefined = self.define_helpers([code for _, code in self.ownership.helpers])
        settings = self.problem.sample_settings
        if self.surroundings:
            settings = {**settings, "surroundings": self.surroundings.sample_settings()}
        try:
            failure = self.ask_to_start(settings)
            if failure is not None:
                outcome, message, trace = failure
                if outcome not in ("syntax", "error", "assertion", "memory"):
                    raise ValueError("that is no outcome")
                self.start_failure = (
                    outcome,
                    str.__str__(message)[:MAX_TEXT],
                    str.__str__(trace)[-8 * MAX_TEXT :],
                )
        except LinkLost:
            pass
        except BaseException as error:
            self.start_failure = describe_error(error, "")
        self.has_started = True
        # A helper may need the sample's names to be defined. If it fails again, so do the tests that use it.
        self.define_helpers(undefined)

    def ask_to_start(self, settings: dict[str, Any]) -> Any:
        """Has the sample run its code, and returns how that failed, if it did."""
        message = self.exchange([0, settings])
        if len(message) != 1:
            return self.await_reply("start", (), message)
        try:
            for index, (name, *parts) in enumerate(message[0]):
                self.remember(build_function(self, *parts), 2 * index + 1)
                self.bind(name, self.objects[2 * index + 1])
        except Exception as error:
            self.break_off(error)
        return None

    def define_helpers(self, codes: list[Any]) -> list[Any]:
        """Runs statements of the prompt's, and returns those that fail. The sample's names are left alone."""
        samples = {name: self.names[name] for name in self.bindings if name in self.names}
        failed = []
        for code in codes:
            try:
                exec(code, self.names)
            except Exception:
                failed.append(code)
        for name in self.bindings if codes else ():
            self.names.pop(name, None)
        self.names.update(samples)
        return failed

    def finish_sample(self) -> None:
        """Lets the sample print what it prints as it ends."""
        try:
            self.ask("finish", self.plan.settings["function"])
        except BaseException as error:
            self.runner.fail(None, error)

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Has the sample perform an operation, unless it failed to start."""
        if self.start_failure:
            raise RuntimeError("the sample failed to start")
        self.has_sample_spoken |= self.has_started
        if any(map(is_expected, arguments)):
            from .line_up import built

            arguments = built(arguments)
        if (arguments[1] if operation == "special" else operation) not in QUESTIONS:
            self.standing_answers.clear()
            for handle in filter(is_handle, arguments):
                handle._flashpan.as_number = None
        if self.surroundings and self.surroundings.files:
            self.surroundings.files.note_arguments(arguments)
        return super().ask(operation, *arguments)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls an object of the sample's, by a short message if nothing but flat data has to cross."""
        if (
            keywords
            or self.surroundings
            or self.offers
            or self.nesting
            or type(function) is not FunctionHandle
        ):
            return super().call(function, arguments, keywords)
        lists: Sequence[Any] = ()
        is_flat = are_scalars(arguments)
        if not is_flat:
            lists = [argument for argument in arguments if type(argument) is list]
            items = [argument for argument in arguments if type(argument) is not list]
            for argument in lists:
                items += argument
            is_flat = are_scalars(items) and (len(lists) == 1 or len({*map(id, lists)}) == len(lists))
        if (
            not is_flat
            or self.start_failure
            or self.is_coding
            or (released := self.release_all_unused() if self.containers else []) is None
        ):
            return super().call(function, arguments, keywords)
        self.has_sample_spoken = True
        self.standing_answers.clear()
        first_number = self.next_number
        self.next_number += 2 * len(lists)
        message = self.exchange([self.numbers[id(function)], first_number, released, *arguments])
        if len(message) == 1:
            return message[0]
        if len(message) == 2 and type(message[1]) is list:
            return tuple(message[1])
        self.remember_lists(first_number, lists, lists)
        return self.await_reply("call", (function, None, *arguments), message)

    def exchange(self, request: list[Any]) -> list[Any]:
        """Sends a short message, and returns the next one from the sample."""
        try:
            self.link.send(request)
            message = self.link.receive()
            if type(message) is not list:
                raise TypeError("a list was expected")
        except BaseException as error:
            self.break_off(error)
        return message

    def take_reply(self, operation: str, arguments: Sequence[Any], verb: str, values: list[Any]) -> Any:
        """Returns or raises what a reply holds."""
        if verb == "raise":
            is_valid = (
                len(values) == 2 and issubclass(type(values[0]), BaseException) and type(values[1]) is str
            )
        else:
            is_valid = len(values) == 1 and (verb == "return" or values[0] in range(len(arguments)))
        if not is_valid:
            self.break_off(ValueError("a reply has the wrong form"))
        if self.surroundings:
            self.surroundings.issue_warnings()
        if error := self.swallowed_assertion:
            # Inside another callback, the sample could still catch it.
            self.swallowed_assertion = error if self.nesting else None
            raise error
        if verb == "return" and operation == "getattr" and is_class_name(arguments[1]):
            return self.admit_caught(arguments[1], values[0])
        if verb != "raise":
            return values[0] if verb == "return" else arguments[int(values[0])]
        method = arguments[1] if operation in ("method", "special") else None
        is_iterating = operation in ("next", "poll_task") or method in ("send", "throw", "__anext__")
        error = self.admit_error(values[0], is_iterating)
        self.sample_traceback = error, values[1][-8 * MAX_TEXT :]
        raise error

    def admit_error(self, error: BaseException, may_stop_iteration: bool) -> BaseException:
        """Returns the exception that the tests see for one that the sample raised."""
        if not issubclass(type(error), BaseException):
            self.break_off(ValueError("an exception was expected"))
        names = self.plan.usage.all_names
        if isinstance(error, (StopIteration, StopAsyncIteration)) and not may_stop_iteration:
            # In `map` or the like, this would end a loop over the test cases as if they had all passed.
            if "StopIteration" not in names or not names.isdisjoint(("map", "filter", "starmap")):
                return RuntimeError(f"the sample raised {type(error).__name__}")
        if type(error) in self.aliases:
            return self.aliases[type(error)](*error.args)  # type: ignore[no-any-return]
        return error

    def holds_here(self, use: str, fact: str) -> bool:
        """Says whether a fact holds for an operand on the line of the tests that is running."""
        if not self.problem.operands:
            self.problem.operands = Operands(self.ownership.follow_values(), TESTS_FILE)
        return self.problem.operands.holds_here(use, fact)

    def is_samples(self, error: BaseException) -> bool:
        """Says whether an exception has come from the sample."""
        return id(error) in self.numbers or isinstance(error, SampleExit)

    def describe_failure(self, error: BaseException) -> tuple[str, str, str]:
        """Returns the outcome, the message and the traceback through both sides for an error."""
        trace = quote_traceback(error, TESTS_FILE, self.plan.source, "tests, line")
        return describe_error(
            error, trace + (self.sample_traceback[1] if error is self.sample_traceback[0] else "")
        )

    def is_tests_module(self, module: str) -> bool:
        """Says whether a module is the tests' own, or one of the problem's files."""
        return module == "__main__" or module in self.plan.settings["modules"] or module == "conftest"

    def adopt(self, subclass: type, number: Any) -> None:
        """Notes the number by which the sample knows a subclass that the tests have written."""
        if type(number) is not int or number < 0 or self.is_own(number) or number in self.objects:
            self.break_off(ValueError("a number is taken"))
        self.remember(subclass, number)

    def find_kind(self, tag: str) -> Any:
        """Returns the kind that a node names."""
        self.may_stay &= tag in TRACELESS_KINDS
        self.has_mirrors |= tag in ("class", "object")
        return super().find_kind(tag)

    def note_import(self, module: str) -> None:
        """Keeps the next sample from finding a library loaded because of this one."""
        self.may_stay &= module in sys.modules

    def find_operation(self, operation: str, arguments: list[Any]) -> Any:
        """Returns the function that performs an operation on these arguments.

        Raises if that is not allowed.
        """
        self.may_stay = False
        self.has_sample_spoken = True
        if operation == "flush":
            return lambda: None
        if not self.permissions:
            from .permissions import Permissions

            self.permissions = Permissions(self)
        return self.permissions.find_operation(operation, arguments)

    def report_error(self, error: BaseException) -> Sequence[Any]:
        """Returns the exception that a callback raised.

        If it is a failed assertion, catching it is no help.
        """
        if (
            is_failed_assertion(error)
            and not self.is_samples(error)
            and not self.plan.fails_on_purpose(error)
        ):
            self.swallowed_assertion = error
        return (error,)

    def decode(self, message: Any) -> list[Any]:
        """Applies a message's changes, and returns its values."""
        if self.surroundings and self.surroundings.files:
            self.surroundings.files.note_message(message)
        return super().decode(message)

    def gather_notes(self) -> list[tuple[Any, ...]]:
        """Returns notes of what the tests have changed around the sample."""
        notes = self.surroundings.gather_notes() if self.surroundings and self.has_started else []
        for name, known in self.offers.items():
            value = self.names.get(name, known)
            if value is not known and value is not self.bindings.get(name, MISSING):
                self.offers[name] = self.bindings[name] = value
                notes.append(("global", name, value))
        return notes

    def apply_note(self, subject: str, details: list[Any]) -> None:
        """Acts on a note from the sample."""
        if subject == "global":
            self.bind(*details)
        elif subject == "wanted":
            self.offers.update({name: MISSING for name in self.ownership.offered_names if name in details})
        else:
            self.surroundings.apply_note(subject, details)

    def bind(self, name: str, value: Any) -> None:
        """Takes the value of one of the sample's globals, unless the name is not the sample's to define."""
        if name not in self.bindings:
            is_taken = name in self.names or name in self.plan.usage.stores or hasattr(builtins, name)
            if self.has_started or not self.ownership.has_lookups or is_taken or RESERVED_NAME.match(name):
                return
            self.bindings[name] = MISSING
        self.has_sample_spoken |= type(value) is not FunctionHandle and name in self.plan.usage.loads
        is_variable = name in self.ownership.variables
        if is_variable or self.names.get(name, MISSING) is self.bindings[name]:
            self.names[name] = self.bindings[name] = self.admit_global(name, value)
            if is_variable:
                self.offers[name] = self.names[name]

    def admit_global(self, name: str, value: Any) -> Any:
        """Returns what the tests see for one of the sample's globals."""
        if "_flashpan_is_mirror" in vars(type(value)) and self.ownership.may_be_class(name):
            type.__setattr__(value, "_flashpan_named_as", name)
        return self.admit_caught(name, value)

    def admit_caught(self, name: str, value: Any) -> Any:
        """Returns what the tests see for a value that they may name in `except`."""
        if issubclass(type(value), tuple) and any(map(catches_assertions, value)):
            return tuple(
                self.admit_caught(name, item) if catches_assertions(item) else item for item in value
            )
        if catches_assertions(value) and value.__name__ != name:
            # With `MyError = Exception`, the tests' `except MyError` would catch their own failures.
            self.may_stay = False
            return self.aliases.setdefault(value, type(name, (value,), {}))
        return value

    def break_off(self, error: BaseException) -> NoReturn:
        """Reports the results so far and exits, so that no test can catch this."""
        if isinstance(error, (EOFError, BrokenPipeError)):
            failure = "lost", "it exited before its tests had ended", ""
        else:
            outcome, message, _ = describe_error(error, "")
            failure = (
                "memory" if outcome == "memory" else "error",
                f"its link to the tests failed: {message}",
                "",
            )
        if not self.has_started and self.plan.named_tests:
            self.start_failure = failure
            raise LinkLost
        self.runner.ledger.fail(None, failure)
        self.reporter.exit(self.marker, *self.runner.report())

    def forget_sample(self, bytes_received: int) -> None:
        """Leaves this process as the next sample must find it. The peer is of no use afterwards."""
        plan = self.plan
        # A mirror is a class, which only the collector frees.
        has_garbage = self.has_mirrors or bytes_received > MUCH_DATA
        # Without its cycles, all else that the sample has sent is freed at once.
        self.names.clear()
        vars(self).clear()
        plan.drop_tree()
        if has_garbage:
            gc.collect()
        if "random" in plan.usage.all_names and "random" in sys.modules:
            sys.modules["random"].seed()


def catches_assertions(value: Any) -> bool:
    """Says whether a value is a class that catches a failed assertion."""
    return type(value) is type and issubclass(AssertionError, value) and issubclass(value, BaseException)


def read_request() -> tuple[bytes, bytes]:
    """Returns the next marker and request. Exits if there is none."""
    chunks = [b""]
    while not chunks[-1].endswith(b"\n"):
        chunks.append(os.read(0, 1 << 16))
        if not chunks[-1]:
            os._exit(0)
    data = b"".join(chunks)
    return data[:MARKER_BYTES], data[MARKER_BYTES:]


def main(only: str = "") -> NoReturn:
    """Tests one sample after another, for as long as that is safe. In the sample's cell, `only` is `pure`."""
    reporter = Reporter()
    link = Link()
    sys.argv[:] = [TESTS_FILE]
    sys.setrecursionlimit(RECURSION_LIMIT)
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
    problems: dict[bytes, Problem] = {}
    while True:
        marker, request = read_request()
        try:
            problem = problems.pop(request, None) or Problem(request)
        except BrokenTests as error:
            reporter.exit(marker, "broken", {"message": f"the tests {error}"})
        except Exception as error:
            reporter.exit(
                marker, "broken", {"message": f"the tests cannot be loaded: {error!r}; correct them"}
            )
        if only and not problem.is_pure:
            os._exit(NOT_PURE_EXIT_CODE)
        if len(request) <= MAX_CACHED_BYTES:
            problems[request] = problem
        if len(problems) > CACHED_REQUESTS:
            del problems[next(iter(problems))]
        peer = TestsPeer(link, problem, reporter, marker)
        received = link.bytes_received
        report = peer.run()
        if not peer.may_stay:
            reporter.exit(marker, *report)
        reporter.write(marker, *report, b"%snext %d %d\n" % (marker, link.bytes_received, link.bytes_sent))
        peer.forget_sample(link.bytes_received - received)
