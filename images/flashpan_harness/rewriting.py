"""Puts `guards` into the tests, wherever the sample would have a say in an expected value.

f(x) == Point(1, 2)    the sample's class makes the expected value      Guards.expect, Guards.construct
f(x) == Color.RED      the sample defines it                            Guards.pick
f(x).find("a") >= 0    the result is asked about it                     Guards.search
f(xs) == sorted(xs)    it comes from an argument that may have changed  Guards.lend
"""

from __future__ import annotations

import _ast
import re

from .arguments import Arguments, constants_in
from .flow import CONSTRUCTOR, DISPLAYS, SEARCH_METHODS, arguments_of, children, descendants
from .plan import FUNCTIONS, name_of, walk
from .styles import SOLUTION_MODULES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .flow import Flow
    from .ownership import Ownership
    from .plan import Plan

# The tests that `formats/evalplus` writes call this alone. They are long, and make their own copies.
EVALPLUS_FUNCTION = "flashpan_calls"
COMPARING_ASSERTION = re.compile(r"assert(Is|In|(List|Tuple|Set|Dict|Sequence|Count)?Equals?)$")
COLLECTING_FUNCTIONS = ("list", "tuple", "set", "frozenset", "sorted")
# The objects of these libraries stay with the sample, and have `find` or `get` as their main method.
SEARCHABLE_LIBRARY = re.compile(r"(?i)xml|etree|bs4|soup|configparser")


def add_guards(plan: Plan, ownership: Ownership) -> None:
    """Rewrites the tests if they need that. Most can be ruled out without reading them."""
    if ownership.sample_names == [EVALPLUS_FUNCTION]:
        return
    usage = plan.usage
    has_classes = any(name[0].isupper() for name in ownership.sample_names)
    has_classes |= not usage.imports.isdisjoint(SOLUTION_MODULES)
    has_searches = not SEARCH_METHODS.isdisjoint(usage.attributes)
    variables = usage.locals | (usage.stores & usage.loads.keys())
    has_variables = bool(variables - {"candidate", *plan.definitions, *usage.imports})
    if not (has_classes or has_searches or has_variables):
        return
    flow = ownership.follow_values()
    expected = ExpectedValues(flow)
    searches = find_searches(flow, ownership.prompt, plan.source) if has_searches else []
    helpers = {node.name: node for node, _ in ownership.helpers if isinstance(node, FUNCTIONS)}
    copies = Arguments(flow, helpers).copies() if has_variables else {}
    choices = list(expected.choices())

    def guard(method: str, node: Any, *constants: Any) -> Any:
        call = plan.snippet(f"RUNNER.guards.{method}(0, *{constants!r})", node.lineno).value
        call.args[0] = node
        return call

    for call in searches:
        call.func = guard("search", call.func.value, call.func.attr)
    for call in copies.keys() - expected.constructions:
        call.func = guard("lend", call.func, *copies[call])
    for call in expected.constructions:
        call.func = guard("expect", call.func, name_of(call))
    for call in expected.used_constructions - expected.constructions:
        call.func = guard("construct", call.func)
    for node, texts in choices:
        text = f"RUNNER.guards.pick(({', '.join(texts)}), {texts.index(dotted_name(node))})"
        replace(flow.parents[node], node, plan.snippet(text, node.lineno).value)
    if searches or copies or expected.constructions or expected.used_constructions or choices:
        plan.code = plan.compile()


def replace(root: Any, old: Any, new: Any) -> None:
    """Puts one node in another's place."""
    for parent in walk(root):
        for field in parent._fields:
            value = getattr(parent, field, None)
            if value is old:
                setattr(parent, field, new)
            elif type(value) is list and old in value:
                value[value.index(old)] = new
            else:
                continue
            return


def dotted_name(node: Any) -> str:
    """Returns the text of a name and its attributes."""
    return f"{dotted_name(node.value)}.{node.attr}" if isinstance(node, _ast.Attribute) else node.id


def is_told_the_answer(flow: Flow, call: Any) -> bool:
    """Says whether the argument of a method such as `find` may be the expected value.

    In `f().get("a") == 1` it is only a key, as it is in `f()["a"] == 1`.
    """
    if isinstance(call.args[0], _ast.Call) and flow.samples_name(call.args[0].func):
        return False
    parent = flow.parents[call]
    relations = {type(relation) for relation in getattr(parent, "ops", ())}
    is_equated = relations in ({_ast.Eq}, {_ast.Is}) or name_of(parent) in ("assertEqual", "assertIsNone")
    is_affirmed = any(getattr(node, "value", None) is True for node in walk(parent))
    return name_of(call) != "get" or not is_equated or is_affirmed


def find_searches(flow: Flow, prompt: str, source: str) -> list[Any]:
    """Returns the calls of methods such as `find` on a result that, for all the problem shows, is data."""
    if SEARCHABLE_LIBRARY.search(prompt + source):
        return []
    objects, _ = flow.find_object_makers()
    calls = [
        (node, node.func.attr, flow.makers(node.func.value))
        for node in flow.nodes
        if isinstance(node, _ast.Call) and isinstance(node.func, _ast.Attribute)
        if node.func.attr in SEARCH_METHODS and node.args and is_told_the_answer(flow, node)
    ]
    # The sample's classes have these methods, or what they return is no data.
    own = {name for _, name, makers in calls if CONSTRUCTOR in makers} | objects
    return [
        call
        for call, name, makers in calls
        if makers and not makers & objects and name not in own
        if not re.search(rf"(def +|\.|`){name}\b|\b{name}\(", prompt)
    ]


class ExpectedValues:
    """`ExpectedValues` finds the sample's own objects that the tests use only to compare a result with."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        # These calls of a class can be put off. The tests also use the next for something else.
        self.constructions: set[Any] = set()
        self.used_constructions: set[Any] = set()
        # This has the constants that are expected in one place, which `place_of` returns.
        self.constants: dict[Any, list[Any]] = {}
        # The tests say what these constants are, and that may be the same for two of them.
        self.stated: set[str] = set()
        self.compared_loads: set[Any] = set()
        self.used_loads: set[Any] = set()
        # The sample's classes and constants are known by their capitals.
        if all(name == name.lower() and name not in SOLUTION_MODULES for name in flow.sample_names):
            return
        for one, other, is_identity in self.comparisons():
            for expected, actual in (one, other), (other, one):
                if self.is_written_out(actual) or self.is_as_made(actual) or not flow.depends_on(actual):
                    self.stated.update([dotted_name(expected)] if self.is_constant(expected) else ())
                else:
                    self.visit(expected, actual, is_identity)

    def comparisons(self) -> Iterator[tuple[Any, Any, bool]]:
        """Yields the operands of each comparison, and whether it is one of identity."""
        for node in self.flow.nodes:
            if isinstance(node, _ast.Compare):
                operands = [node.left, *node.comparators]
                for one, relation, other in zip(operands, node.ops, node.comparators):
                    if isinstance(relation, (_ast.Eq, _ast.Is, _ast.In)):
                        yield one, other, isinstance(relation, _ast.Is)
            elif isinstance(node, _ast.Call) and COMPARING_ASSERTION.match(name_of(node)) and node.args[1:]:
                yield node.args[0], node.args[1], name_of(node) == "assertIs"

    def is_constant(self, node: Any) -> bool:
        """Says whether a node is a constant of the sample's, such as `RED` or `Color.RED`."""
        if isinstance(node, _ast.Attribute) and self.flow.is_samples_class(node.value):
            return node.attr[0].isupper()
        return name_of(node).isupper() and self.flow.samples_name(node) == name_of(node)

    def is_written_out(self, node: Any) -> bool:
        """Says whether a value is made of nothing but constants, and constructors that are given data."""
        if self.flow.is_construction(node):
            return all(
                self.is_written_out(part) or not self.flow.depends_on(part) for part in arguments_of(node)
            )
        if isinstance(node, (*DISPLAYS, _ast.Dict)):
            return all(map(self.is_written_out, children(node)))
        return self.is_constant(node)

    def is_as_made(self, node: Any) -> bool:
        """Says whether a variable has an object that the tests write out, and then only compare or read."""
        flow = self.flow
        variable = flow.variable(node)

        def is_only_read(load: Any) -> bool:
            parent = flow.parents[load]
            if isinstance(parent, _ast.Attribute):
                return isinstance(parent.ctx, _ast.Load) and is_only_read(parent)
            if isinstance(parent, _ast.Call):
                return bool(COMPARING_ASSERTION.match(name_of(parent)))
            return isinstance(parent, _ast.Compare)

        sources = flow.sources.get(variable, [None])
        are_made = all(flow.is_construction(source) and self.is_written_out(source) for source in sources)
        return are_made and all(map(is_only_read, flow.loads.get(variable, ())))

    def visit(self, node: Any, actual: Any, is_identity: bool, is_stored: bool = False) -> None:
        """Finds the sample's objects in a value that `actual` is compared with."""
        flow = self.flow
        parts = []
        if self.is_constant(node):
            self.constants.setdefault(self.place_of(node, actual), []).append(node)
        elif flow.is_construction(node):
            if not is_identity and arguments_of(node) and not (is_stored and self.may_look_up(actual, node)):
                self.constructions.add(node)
                parts = [part for part in arguments_of(node) if self.is_written_out(part)]
        elif isinstance(node, (*DISPLAYS, _ast.Dict)):
            parts = children(node)
        elif isinstance(node, (_ast.ListComp, _ast.SetComp)):
            parts = [node.elt]
        elif isinstance(node, _ast.Subscript):
            parts = [node.value]
        elif isinstance(node, _ast.Call) and getattr(node.func, "id", "") in COLLECTING_FUNCTIONS:
            parts = node.args[:1]
        elif (variable := flow.variable(node)) in flow.sources and node not in self.compared_loads:
            self.compared_loads.add(node)
            if all(
                load in self.compared_loads or self.is_shown(load) for load in flow.loads.get(variable, ())
            ):
                parts = flow.sources[variable]
                is_stored = True
            elif flow.makers(actual) - {CONSTRUCTOR}:
                self.note_used(flow.sources[variable])
        for part in parts:
            self.visit(part, actual, is_identity, is_stored)

    def place_of(self, constant: Any, actual: Any) -> Any:
        """Returns what the constants have in common that a result chooses between.

        The members of a class are alternatives wherever one function returns them. Other constants may be
        settings, such as `WIDTH` and `HEIGHT`, and so must also be expected of the same part of its result.
        """
        makers = frozenset(self.flow.makers(actual))
        if holder := dotted_name(constant).rpartition(".")[0]:
            return holder, makers
        if name_of(actual) == "len" or "DEFAULT" in constant.id:
            return constant
        parent = self.flow.parents[constant]
        index = parent.elts.index(constant) if makers and isinstance(parent, _ast.Tuple) else None
        keys = constants_in([actual.slice]) if isinstance(actual, _ast.Subscript) else []
        return makers, index, tuple(key for key in keys if not key.isdigit())

    def note_used(self, nodes: list[Any]) -> None:
        """Notes the constructions among some sources of an expected value."""
        for node in nodes:
            if self.flow.is_construction(node) and arguments_of(node):
                self.used_constructions.add(node)
            elif isinstance(node, (*DISPLAYS, _ast.Dict, _ast.Starred, _ast.Subscript)):
                self.note_used(children(node))
            elif node not in self.used_loads:
                self.used_loads.add(node)
                self.note_used(self.flow.sources.get(self.flow.variable(node), []))

    def is_shown(self, node: Any) -> bool:
        """Says whether a variable is only printed, measured or put in a message here."""
        parent = self.flow.parents[node]
        if isinstance(parent, (_ast.Tuple, _ast.BinOp)):
            return self.is_shown(parent)
        if isinstance(parent, _ast.Call):
            name = name_of(parent)
            is_message = name.startswith("assert") and node in parent.args[2:]
            return (
                is_message
                or name in ("print", "len", "format", "repr")
                or (name == "str" and self.is_shown(parent))
            )
        return isinstance(parent, _ast.FormattedValue) or getattr(parent, "msg", None) is node

    def may_look_up(self, actual: Any, construction: Any) -> bool:
        """Says whether a result may be the very object that was constructed, and registered itself.

        So it is in `ann = User("Ann"); find("Ann") == ann`, where the call is given nothing else or the
        whole name, and in `leaf = Node(root); root.children == [leaf]`, where the constructor is given what
        is then read.
        """
        flow = self.flow
        names = [node for node in descendants(actual) if isinstance(node, _ast.Name)]
        variables = {flow.variable(node) for node in names if not flow.samples_name(node)}
        owners = [node for node in arguments_of(construction) if CONSTRUCTOR in flow.makers(node)]
        if isinstance(actual, _ast.Attribute) and variables & {*map(flow.variable, owners)}:
            return True
        values = [value for variable in variables for value in flow.sources.get(variable, [None])]
        if not all(isinstance(value, _ast.Constant) for value in values):
            return False
        given, own = {*constants_in([actual, *values])}, {*constants_in([construction])}
        return given <= own or (own <= given and any(text[0] in "'\"" for text in own))

    def choices(self) -> Iterator[tuple[Any, list[str]]]:
        """Yields each constant that is expected, with all of those that are expected of the same function."""
        seen = set()
        for nodes in self.constants.values():
            texts = sorted({*map(dotted_name, nodes)} - self.stated)
            for node in nodes if len(texts) > 1 else ():
                if node not in seen and dotted_name(node) in texts:
                    seen.add(node)
                    yield node, texts
