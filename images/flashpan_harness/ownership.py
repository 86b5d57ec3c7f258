"""Decides, from the problem alone, which of the globals that the tests use are the sample's.

The tests keep the built-ins, their own definitions, the modules that they use and the prompt's helpers. The
sample has the function that the prompt leaves open, and every other name.
"""

from __future__ import annotations

import _ast
import builtins
import re
import sys

from .flow import Flow
from .offers import is_mere_type, is_never_expected, is_promised, is_unused
from .plan import (
    DEFINITIONS,
    FUNCTIONS,
    IMPORTS,
    RUNNER_NAME,
    is_main_guard,
    name_of,
    parse,
    starts_empty,
    walk,
)
from .standard_names import MEMBERS, TOOLS, find_module, is_standard_member, is_tool_under_test, load
from .styles import SOLUTION_MODULES
from .usage import Usage, is_class_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .plan import Plan

PROMPT_FILE = "<prompt>"
TOP_LEVEL_DEFINITION = re.compile(r"^(?:@.*\n)*(?:async +)?(?:def|class) +(\w+)", re.MULTILINE)
LINE = re.compile(r".*(?:\r\n?|\n|$)")

# Test frameworks look for these in the tests' module, so no sample may supply them.
RESERVED_NAME = re.compile(
    r"__|pytest|load_tests$|(set[uU]p|tear[dD]own)(_?[mM]odule|_function)?$|collect_ignore"
)

# A function under test may be named like a built-in, but tests usually wrap its result or its arguments in
# these.
WRAPPERS = frozenset(
    """abs all any bool dict float frozenset int isinstance len list print range repr round set sorted str
    tuple type""".split()
)
# With these, tests can reach a name that their code does not spell.
LOOKUPS = frozenset("globals locals vars dir eval exec".split())


def is_stub(node: Any) -> bool:
    """Says whether a function, or one of a class's methods, is only declared."""
    if isinstance(node, _ast.ClassDef):
        return any(isinstance(member, FUNCTIONS) and is_stub(member) for member in node.body)
    if any(name_of(decorator).startswith("abstract") for decorator in node.decorator_list):
        return False
    return all(
        isinstance(part, (_ast.Pass, *IMPORTS))
        or (isinstance(part, _ast.Expr) and isinstance(part.value, _ast.Constant))
        or (isinstance(part, _ast.Raise) and name_of(part.exc) == "NotImplementedError")
        for part in node.body
    )


def is_unfinished(node: Any, prompt: str) -> bool:
    """Says whether the definition that ends a prompt looks as if a completion is to continue it."""
    rest = LINE.findall(prompt)[node.end_lineno :]
    if any(line.startswith("#") for line in rest):
        return False
    if isinstance(node, FUNCTIONS):
        return not isinstance(node.body[-1], (_ast.Return, _ast.Raise))
    methods = [member for member in node.body if isinstance(member, FUNCTIONS)]
    has_fields = any(isinstance(member, (_ast.Assign, _ast.AnnAssign)) for member in node.body)
    is_record = any(method.name == "__init__" and len(method.args.args) > 1 for method in methods)
    return not (has_fields or is_record or "\n" in rest or isinstance(node.body[-1], _ast.Pass))


def names_bound_by(node: Any) -> list[str]:
    """Returns the globals that a top-level statement defines."""
    if isinstance(node, DEFINITIONS):
        return [node.name]
    if isinstance(node, IMPORTS):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    return list(Usage(compile_statement(node)).stores)


def compile_statement(node: Any) -> Any:
    """Compiles one of the prompt's statements. Its annotations may name what only the sample defines."""
    flag = sys.modules["__future__"].annotations.compiler_flag
    return compile(_ast.Module([node], []), PROMPT_FILE, "exec", flag, dont_inherit=True)


def import_texts(node: Any) -> list[tuple[str, str]]:
    """Returns each name that an import binds, with a statement that binds it."""
    prefix = f"from {node.module} import" if isinstance(node, _ast.ImportFrom) else "import"
    return [
        (name, f"{prefix} {alias.name}" + (f" as {alias.asname}" if alias.asname else ""))
        for name, alias in zip(names_bound_by(node), node.names)
    ]


class Ownership:
    """An `Ownership` says where each of the tests' globals comes from.

    It adds the helpers to the plan's usage.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.usage = plan.usage
        self.own_names = set(plan.usage.stores)
        self.prompt = plan.settings["preamble"] + plan.settings["prompt"]
        self.open_names = set(re.findall(r"^\w+", plan.settings["entry_point"] or ""))
        # The prompt starts these variables, and either side may then assign them.
        self.variables: set[str] = set()
        self.statements = self.parse_prompt()
        self.has_lookups = not LOOKUPS.isdisjoint(self.usage.free_names()) or "__main__" in self.usage.imports
        self.helpers: list[Any] = []
        self.choose_helpers()
        self.modules: dict[str, Any] = {}
        self.sample_names = self.choose_sample_names()
        self.classes = self.choose_common_classes()
        imports = [
            node
            for outer in plan.statements
            for node in (walk(outer, False) if isinstance(outer, (_ast.If, _ast.Try)) else (outer,))
            if isinstance(node, IMPORTS)
        ]
        self.offered_names = self.choose_offered_names(imports)
        imports += [node for node in self.statements if self.classes and isinstance(node, IMPORTS)]
        hidden = {*SOLUTION_MODULES, "__main__", "__future__", "unittest", "pytest"}
        self.imports = [
            pair
            for node in imports
            for pair in import_texts(node)
            if pair[1].split()[1].partition(".")[0] not in hidden
        ]

    def parse_prompt(self) -> list[Any]:
        """Returns the prompt's finished statements, and notes the definitions that it leaves open."""
        text = self.prompt
        starts = None
        while True:
            try:
                statements = parse(text, PROMPT_FILE).body
                break
            except (SyntaxError, ValueError):
                if starts is None:
                    starts = [(found.start(), found[1]) for found in TOP_LEVEL_DEFINITION.finditer(text)][-3:]
                if not starts:
                    # The prompt is prose.
                    preamble = self.plan.settings["preamble"]
                    if text in ("", preamble):
                        return []
                    text = preamble
                    continue
                start, name = starts.pop()
                self.open_names.add(name)
                text = text[:start]
        for node in statements:
            is_last = node is statements[-1] and text is self.prompt
            if isinstance(node, DEFINITIONS) and (is_stub(node) or (is_last and is_unfinished(node, text))):
                self.open_names.add(node.name)
            elif isinstance(node, (_ast.Assign, _ast.AnnAssign)) and starts_empty(node):
                self.variables.update(name for name in names_bound_by(node) if not name.isupper())
        return [node for node in statements if not isinstance(node, _ast.Expr) and not is_main_guard(node)]

    def choose_helpers(self) -> None:
        """Chooses the prompt's statements that the tests need, and those that these need in turn."""
        unused = {}
        for node in self.statements:
            names = set(names_bound_by(node))
            if not names & (self.open_names | self.variables) or isinstance(node, IMPORTS):
                unused[node] = names
        chosen = {}
        while needed := [node for node, names in unused.items() if self.is_needed(names)]:
            for node in needed:
                del unused[node]
                chosen[node] = compile_statement(node)
                self.usage.add(chosen[node])
        self.helpers = [(node, chosen[node]) for node in self.statements if node in chosen]

    def is_needed(self, names: set[str]) -> bool:
        """Says whether the tests need a statement of the prompt's that defines these names."""
        if "*" in names:
            # If the problem does not say which function is under test, a module may well have one of that
            # name.
            return bool(self.open_names)
        return any(name in self.usage.loads and name not in self.open_names for name in names)

    def choose_sample_names(self) -> list[str]:
        """Returns the globals that are taken from the sample."""
        usage = self.usage
        starred = self.starred_names()
        names = [name for name in usage.loads if name in self.variables]
        for name in usage.loads:
            is_free = name not in usage.stores or name in usage.read_first
            if name in self.open_names and (name not in self.own_names or is_free):
                names.append(name)
            elif not is_free or name in self.variables or name in starred or self.is_reserved(name):
                continue
            elif module := find_module(name, usage):
                self.modules[name] = module
            else:
                names.append(name)
        if len(names) > 1:
            self.take_standard_names(names)
        is_imported = not usage.imports.isdisjoint((*SOLUTION_MODULES, *self.plan.settings["modules"]))
        if names or is_imported or self.has_lookups or self.open_names:
            return names
        # The tests reach nothing of the sample's, so it must be meant to replace something of theirs.
        redefined = [node.name for node, _ in self.helpers if isinstance(node, DEFINITIONS)]
        return redefined or self.builtin_under_test()

    def take_standard_names(self, names: list[str]) -> None:
        """Takes from a list of the sample's names those that stand for something in a library."""
        found = [name for name in names if name in TOOLS and not is_tool_under_test(name, self.plan.tree)]
        if not MEMBERS.keys().isdisjoint(names) and (rest := {*names} - {*found}) - MEMBERS.keys():
            flow = Flow(self.plan, rest, is_class_name)
            found += [name for name in rest & MEMBERS.keys() if is_standard_member(name, flow, self.prompt)]
        for name in found:
            if name not in self.open_names and name not in self.variables and len(names) > 1:
                if (value := load(TOOLS.get(name) or MEMBERS[name], name)) is not None:
                    names.remove(name)
                    self.modules[name] = value

    def follow_values(self) -> Flow:
        """Returns the flow of values through the tests."""
        return Flow(self.plan, self.sample_names, self.may_be_class)

    def drop_trees(self) -> None:
        """Frees all the syntax trees, once nothing is left to work out from them."""
        self.plan.drop_tree()
        self.statements = []
        self.helpers = [(None, code) for _, code in self.helpers]

    def is_reserved(self, name: str) -> bool:
        """Says whether a name is one that no sample supplies, unless the problem asks for it."""
        return (
            hasattr(builtins, name)
            or name == RUNNER_NAME
            or bool(RESERVED_NAME.match(name) and name != "pytest")
        )

    def starred_names(self) -> set[str]:
        """Returns the names that the prompt's helpers import with a star."""
        names: set[str] = set()
        for node, _ in self.helpers:
            if isinstance(node, _ast.ImportFrom) and node.names[0].name == "*":
                try:
                    module = __import__(node.module or "", fromlist=["*"])
                except (ImportError, ValueError):
                    continue
                names.update(
                    getattr(module, "__all__", None) or (name for name in vars(module) if name[0] != "_")
                )
        return names

    def builtin_under_test(self) -> list[str]:
        """Returns the built-in's name that the sample is to define, as in `assert sum(10, 15) == 6`."""
        for statement in walk(self.plan.tree):
            if isinstance(statement, _ast.Assert) or name_of(statement).startswith("assert"):
                calls = [
                    getattr(node.func, "id", "") for node in walk(statement) if isinstance(node, _ast.Call)
                ]
                names = [name for name in calls if hasattr(builtins, name) and name not in self.usage.stores]
                if names:
                    return [name for name in names if name not in WRAPPERS][:1] or names[-1:]
        return []

    def choose_offered_names(self, imports: list[Any]) -> list[str]:
        """Returns the tests' globals that the sample gets if its code names them."""
        names = self.own_names - {"check", "main", "METADATA", *self.plan.test_functions, *self.open_names}
        names -= {name for node in imports for name in names_bound_by(node)}
        names -= {name for name, _, _ in self.classes}
        offered = []
        flow = None
        for name in sorted(names):
            if name.startswith(("Test", "_")) or re.search(self.plan.settings["answer_pattern"], name):
                continue
            is_read = name in self.usage.loads or self.has_lookups
            definition = self.plan.definitions.get(name)
            if any(name_of(base).endswith("TestCase") for base in getattr(definition, "bases", ())):
                continue
            if is_promised(name, self.prompt, is_read):
                flow = flow or self.follow_values()
                if is_never_expected(name, flow):
                    offered.append(name)
                    continue
            if not is_read and not self.prompt and is_unused(name):
                offered.append(name)
            elif is_class_name(name) and not self.has_lookups:
                flow = flow or self.follow_values()
                offered += [name] if is_mere_type(name, definition, flow) else []
        return offered

    def choose_common_classes(self) -> list[tuple[str, str, bool]]:
        """Returns the classes that both sides define, as `declare` takes them."""
        helpers = [
            node
            for node, _ in self.helpers
            if isinstance(node, _ast.ClassDef) and node.name not in self.sample_names
        ]
        own = [
            node
            for node in self.plan.tree.body
            if isinstance(node, _ast.ClassDef) and not node.name.startswith("Test")
        ]
        if not helpers and not own:
            return []
        from .declarations import only_holds_data, source_of

        classes = [(node.name, source_of(node, LINE.findall(self.prompt)), False) for node in helpers]
        for node in own:
            if only_holds_data(node, [name for name, _, _ in classes]):
                classes.append((node.name, source_of(node, LINE.findall(self.plan.source)), True))
        return classes

    def may_be_class(self, name: str) -> bool:
        """Says whether the tests can be taken to name a class.

        A sample could otherwise make its function one.
        """
        if not is_class_name(name):
            return False
        is_lone_function = (
            self.plan.settings["is_mbpp"]
            and self.sample_names == [name]
            and not self.usage.attributes - {"isclose", "assertion"}
        )
        is_declared_function = re.search(rf"\bdef +{re.escape(name)}\b", self.prompt)
        return not is_lone_function and not is_declared_function
