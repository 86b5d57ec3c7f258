"""Reads test code, and finds the tests in it.

All of this follows from the problem, before any sample runs.
"""

from __future__ import annotations

import _ast
import re
import sys

from .report import is_failed_assertion, traceback_lines
from .styles import SOLUTION_MODULES
from .usage import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# The tests' globals have the runner under this name, which no source code can spell.
RUNNER_NAME = "<runner>"

# These attributes of a plan hold its syntax tree.
TREE_ATTRIBUTES = ("tree", "statements", "definitions")

FUNCTIONS = (_ast.FunctionDef, _ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, _ast.ClassDef)
IMPORTS = (_ast.Import, _ast.ImportFrom)
CONTAINER_CLASSES = ("list", "dict", "set", "deque", "Counter", "defaultdict", "OrderedDict")
TEST_NAME = re.compile(r"test($|[_A-Z0-9])")
CHECKING_NAME = re.compile(r"assert|fail|raises$|exit$|quit$")

# Without these, plain test functions run just as well without pytest, which is slow to start.
PYTEST_FEATURES = frozenset("fixture mark param skip xfail importorskip".split())
PYTEST_HOOKS = frozenset(
    "setup_module setup_function teardown_module teardown_function pytest_generate_tests".split()
)


class BrokenTests(Exception):
    """The tests can judge no sample. The message is a clause about them, with the cure."""


def parse(source: str, file: str) -> Any:
    """Returns the syntax tree of a module."""
    return compile(source, file, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)


def walk(node: Any, enters_definitions: bool = True) -> Iterator[Any]:
    """Yields a node and all those below it, in the order of the source.

    Importing `ast` for this takes too long.
    """
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        if enters_definitions or not isinstance(node, DEFINITIONS):
            for field in reversed(node._fields):
                value = getattr(node, field, None)
                if isinstance(value, _ast.AST):
                    stack.append(value)
                elif value and type(value) is list:
                    stack += [child for child in reversed(value) if isinstance(child, _ast.AST)]


def name_of(node: Any) -> str:
    """Returns `c` for an expression such as `c`, `a.b.c` or `c(x)`."""
    node = getattr(node, "func", node)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def is_check(node: Any) -> bool:
    """Says whether a node is an assertion, in any framework's words."""
    return isinstance(node, _ast.Assert) or (
        isinstance(node, _ast.Call) and bool(CHECKING_NAME.match(name_of(node)))
    )


def has_check(node: Any) -> bool:
    """Says whether there is an assertion in a node."""
    is_plain = isinstance(node, FUNCTIONS) and _ast.Assert in map(type, node.body)
    return is_plain or any(map(is_check, walk(node)))


def in_assertion_block(statement: Any, index: int) -> Any:
    """Returns `with RUNNER.assertion(index): statement`. Building that is far quicker than parsing it."""
    line = statement.lineno
    place = {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}
    method = _ast.Attribute(_ast.Name(RUNNER_NAME, _ast.Load(), **place), "assertion", _ast.Load(), **place)
    call = _ast.Call(method, [_ast.Constant(index, None, **place)], [], **place)
    return _ast.With([_ast.withitem(call, None)], [statement], None, **place)


def is_main_guard(node: Any) -> bool:
    """Says whether a statement is `if __name__ == "__main__"`."""
    test = node.test if isinstance(node, _ast.If) else None
    if not isinstance(test, _ast.Compare) or not isinstance(test.ops[0], _ast.Eq):
        return False
    operands = test.left, test.comparators[0]
    return {getattr(side, "id", None) or getattr(side, "value", None) for side in operands} == {
        "__name__",
        "__main__",
    }


def required_parameters(function: Any) -> list[str]:
    """Returns the names of the parameters that have no default."""
    parameters = function.args.posonlyargs + function.args.args
    return [parameter.arg for parameter in parameters[: len(parameters) - len(function.args.defaults)]]


def starts_empty(node: Any) -> bool:
    """Says whether an assignment starts a variable that code is to change, such as a count of calls."""
    value = getattr(node, "value", None)
    if isinstance(value, _ast.Constant):
        return not value.value
    if isinstance(value, _ast.Call):
        return name_of(value) in CONTAINER_CLASSES and (name_of(value) == "defaultdict" or not value.args)
    return isinstance(value, (_ast.List, _ast.Dict)) and not getattr(
        value, "elts", getattr(value, "keys", None)
    )


def is_always_skipped(definition: Any) -> bool:
    """Says whether a test or its class is marked to be skipped, whatever happens."""
    return any(name_of(decorator) == "skip" for decorator in definition.decorator_list)


class Plan:
    """A `Plan` is the compiled tests of one problem, and what is known about them beforehand.

    `settings` come from `bridge/src/python/mod.rs`, which describes them.
    """

    def __init__(self, source: str, file: str, settings: dict[str, Any]) -> None:
        self.source = source
        self.file = file
        self.settings = settings
        # Each of these lines starts an assertion that is a test by itself.
        self.assertion_lines: list[int] = []
        try:
            self.read()
            if settings["counts_assertions"]:
                self.count_assertions()
            self.code = self.compile()
            self.usage = Usage(self.code)
        except (SyntaxError, ValueError) as error:
            raise BrokenTests(f"do not compile: {error}; correct them") from None
        self.is_changed = False
        self.settle_check()
        self.find_named_tests()
        if self.is_changed:
            self.code = self.compile()
            self.usage = Usage(self.code)
        if not self.named_tests and not settings["expects_output"]:
            self.require_a_test()

    def read(self) -> None:
        """Parses the tests."""
        self.tree = parse(self.source, self.file)
        # These are the statements that run at the top level.
        self.statements = [
            inner for outer in self.tree.body for inner in (outer.body if is_main_guard(outer) else (outer,))
        ]
        self.definitions = {node.name: node for node in self.statements if isinstance(node, DEFINITIONS)}

    def drop_tree(self) -> None:
        """Frees the syntax tree, which is far larger than the code, and which few tests need as they run."""
        for name in TREE_ATTRIBUTES:
            vars(self).pop(name, None)

    def __getattr__(self, name: str) -> Any:
        """Parses the tests again after `drop_tree`."""
        if name not in TREE_ATTRIBUTES:
            raise AttributeError(name)
        self.read()
        return vars(self)[name]

    def compile(self) -> Any:
        """Compiles the tree, with its assertions whatever the interpreter's options."""
        return compile(self.tree, self.file, "exec", dont_inherit=True, optimize=0)

    def snippet(self, text: str, line: int) -> Any:
        """Returns a statement that is to be added to the tree at a line.

        `RUNNER` in it stands for the runner.
        """
        statement = parse(text, self.file).body[0]
        for node in walk(statement):
            if hasattr(node, "lineno"):
                node.lineno = node.end_lineno = line
            if getattr(node, "id", None) == "RUNNER":
                node.id = RUNNER_NAME
        self.is_changed = True
        return statement

    def settle_check(self) -> None:
        """Sees that `check` is called if the tests define it, and that a sample's own is never called in its
        place.
        """
        check = self.definitions.get("check")
        entry_point = self.settings["entry_point"]
        if "check" not in self.usage.stores and self.settings["style"] == "human-eval" and entry_point:
            last = self.tree.body[-1] if self.tree.body else None
            if isinstance(last, _ast.Expr) and name_of(last.value) == "check":
                self.tree.body.pop()
                self.statements.pop()
                self.is_changed = True
        if not isinstance(check, FUNCTIONS) or "check" in self.usage.loads or not has_check(check):
            return
        arguments = required_parameters(check)
        if len(arguments) == 1:
            arguments = [entry_point or self.settings["open_function"] or arguments[0]]
        if len(arguments) > 1 or arguments == ["candidate"]:
            if not any(TEST_NAME.match(name) or name.startswith("Test") for name in self.definitions):
                raise BrokenTests("never call `check`; call it, or name the function in `entry_point`")
            return
        call = self.snippet(f"check({''.join(arguments)})", check.lineno)
        self.tree.body.append(call)
        self.statements.append(call)

    def find_named_tests(self) -> None:
        """Finds the test functions and methods, and whether pytest must run them."""
        usage = self.usage
        self.named_tests: list[str] = []
        self.test_functions: list[str] = []
        self.has_test_classes = False
        self.needs_pytest = bool(PYTEST_HOOKS & usage.stores) or self.settings["has_conftest"]
        for name, node in self.definitions.items():
            if is_always_skipped(node):
                continue
            if isinstance(node, _ast.ClassDef):
                self.add_test_class(node)
            elif TEST_NAME.match(name) and name not in usage.loads:
                self.test_functions.append(name)
                self.needs_pytest |= bool(required_parameters(node))
            elif TEST_NAME.match(name) and not required_parameters(node) and has_check(node):
                # The tests call this themselves, and might only print that it failed.
                self.test_functions.append(name)
                node.decorator_list.insert(0, self.snippet("RUNNER.watch", node.lineno).value)
        self.named_tests += self.test_functions
        if "pytest" in usage.imports and PYTEST_FEATURES & usage.attributes:
            self.needs_pytest = True

    def add_test_class(self, node: Any) -> None:
        """Adds the tests of a class, if it is one of unittest's or pytest's."""
        bases = list(map(name_of, node.bases))
        own_bases = [self.definitions[base] for base in bases if base in self.definitions]
        is_test_case = any(
            name_of(base).endswith("TestCase")
            for cls in (node, *own_bases)
            for base in getattr(cls, "bases", ())
        )
        if not is_test_case and not (node.name.startswith("Test") and node.name not in self.usage.loads):
            return
        self.has_test_classes = True
        methods = {
            member.name: member
            for cls in (*own_bases, node)
            for member in cls.body
            if isinstance(member, FUNCTIONS)
        }
        names = [
            f"{node.name}.{name}"
            for name, method in methods.items()
            if (name.startswith("test") or name == "runTest") and not is_always_skipped(method)
        ]
        self.named_tests += names
        self.needs_pytest |= bool(names) and not is_test_case

    def count_assertions(self) -> None:
        """Makes a test of each statement with an assertion, at the top level or directly in `check`."""
        bodies = [self.tree.body, *(node.body for node in self.tree.body if is_main_guard(node))]
        if isinstance(self.definitions.get("check"), FUNCTIONS):
            bodies.append(self.definitions["check"].body)
        for body in bodies:
            for index, node in enumerate(body):
                asserts = (part for part in walk(node, False) if isinstance(part, _ast.Assert))
                # `assert True` would be credit for nothing.
                is_test = any(getattr(part.test, "value", None) is not True for part in asserts)
                if is_test and not is_main_guard(node):
                    body[index] = in_assertion_block(node, len(self.assertion_lines))
                    self.assertion_lines.append(node.lineno)

    def has_script_checks(self) -> bool:
        """Says whether code that runs by itself, and not as a named test, has an assertion."""
        return any(
            has_check(node) or any(isinstance(part, _ast.Raise) for part in walk(node))
            for node in self.live_statements()
            if not self.is_framework_call(node)
        )

    def is_framework_call(self, node: Any) -> bool:
        """Says whether a statement defines tests, or runs them as `sys.exit(pytest.main())` does."""
        if isinstance(node, DEFINITIONS):
            return node.name in self.test_functions or (
                isinstance(node, _ast.ClassDef) and self.has_test_classes
            )
        return any(
            isinstance(part, _ast.Attribute) and part.attr in ("main", "wasSuccessful") for part in walk(node)
        )

    def live_statements(self) -> list[Any]:
        """Returns the top-level statements, without the definitions that nothing refers to."""
        has_lookup = "globals" in self.usage.loads
        names = self.usage.loads
        return [
            node
            for node in self.statements
            if has_lookup or not isinstance(node, DEFINITIONS) or node.name in names
        ]

    def require_a_test(self) -> None:
        """Raises unless something runs that a sample could fail."""
        is_usual = (
            "check" in self.definitions
            and "check" in self.usage.loads
            and has_check(self.definitions["check"])
        )
        if (
            is_usual
            or any(isinstance(node, _ast.Assert) for node in self.statements)
            or self.has_script_checks()
        ):
            return
        for name, node in self.definitions.items():
            if TEST_NAME.match(name) or (isinstance(node, _ast.ClassDef) and self.has_test_classes):
                if is_always_skipped(node) or isinstance(node, _ast.ClassDef):
                    if not self.may_make_tests():
                        raise BrokenTests("have no test that is not skipped; add one")
            elif name not in self.usage.loads and has_check(node):
                raise BrokenTests(f"never call `{name}`; call it, or begin its name with `test_`")
        # A bare call still fails a sample that raises.
        builtins = vars(sys.modules["builtins"])
        calls = (
            part for node in self.live_statements() for part in walk(node) if isinstance(part, _ast.Call)
        )
        is_calling = any(name_of(call) not in builtins or name_of(call) in ("exec", "eval") for call in calls)
        if not is_calling and not self.usage.imports & {*self.settings["modules"], *SOLUTION_MODULES}:
            raise BrokenTests("have no assertion, test function or `TestCase`; add one")

    def may_make_tests(self) -> bool:
        """Says whether tests may appear as the code runs, or come from the problem's files."""
        return "setattr" in self.usage.loads or bool(self.usage.imports & {*self.settings["modules"]})

    def check_imports(self) -> None:
        """Raises if the tests import something that is missing.

        A sample could not have kept that import from running.
        """
        check = self.definitions.get("check")
        is_leading = True
        for node in [*self.statements, *(check.body if isinstance(check, FUNCTIONS) else ())]:
            if not isinstance(node, IMPORTS):
                is_leading &= isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Constant)
                continue
            if not is_leading and "path" in self.usage.loads.get("sys", ()):
                return
            is_from = isinstance(node, _ast.ImportFrom)
            for module in [node.module or "."] if is_from else [alias.name for alias in node.names]:  # type: ignore[union-attr]
                names = [alias.name for alias in node.names if is_from and alias.name != "*"]
                self.check_import(module, names, is_leading)
        if self.needs_pytest and self.named_tests:
            self.check_import("pytest", [], is_leading=False)

    def check_import(self, module: str, names: list[str], is_leading: bool) -> None:
        """Checks one import. Only one that no other code precedes is safe to run early."""
        package = module.partition(".")[0]
        if package in (*SOLUTION_MODULES, "__main__") or module in self.settings["modules"]:
            return
        try:
            if is_leading or module in sys.modules:
                found = __import__(module, fromlist=names)
                for name in names:
                    getattr(found, name)
            elif not any(finder.find_spec(package, None) for finder in sys.meta_path):
                raise ImportError(f"No module named {package!r}")
        except (ImportError, AttributeError, ValueError) as error:
            advice = "correct the import, add the module to `files`, or name an image that has it"
            raise BrokenTests(f"cannot import `{module}`: {error}; {advice}") from None

    def may_suppress(self, error: BaseException) -> bool:
        """Says whether a `with` block may end quietly at this error, because that would skip no assertion."""
        if is_failed_assertion(error):
            return False
        trace = error.__traceback__
        if trace is None or trace.tb_frame.f_code.co_filename != self.file:
            return True
        line = trace.tb_lineno
        around = [
            node
            for node in walk(self.tree)
            if isinstance(node, _ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        blocks = [node for node in around if isinstance(node, (_ast.With, _ast.AsyncWith))]
        if not blocks or isinstance(around[-1], _ast.Raise):
            return True
        return not any(
            is_check(node) and node.end_lineno >= line for part in blocks[-1].body for node in walk(part)
        )

    def has_text(self, text: str) -> bool:
        """Says whether a text is written out in the tests, as a literal of its own."""
        return any(isinstance(node, _ast.Constant) and node.value == text for node in walk(self.tree))

    def fails_on_purpose(self, error: BaseException) -> bool:
        """Says whether a callback's failed assertion is there for the sample to deal with."""
        lines = traceback_lines(error, self.file)
        statements = [
            node for node in walk(self.tree) if isinstance(node, _ast.stmt) and [node.lineno] == lines[-1:]
        ]
        is_constant = any(isinstance(getattr(node, "test", None), _ast.Constant) for node in statements)
        return is_constant or any(isinstance(node, _ast.Raise) for node in statements)
