"""This module serializes a function as Python statements that rebuild it in a sandbox.

The statements, called steps, use the helpers in `_call_runner`. The caller's own functions and classes go as
source, plain data as literals, and libraries as imports. Nothing else goes, so that an object such as a
client that holds a key is never sent unnoticed.
"""

from __future__ import annotations

import ast
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import logging
import os
import re
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import _source
from ._source import Source
from .errors import UnshippableException

# A value of one of these types is rebuilt from the callable and the arguments that its `__reduce__` gives.
_REDUCIBLE_TYPES = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    PurePath,
    decimal.Decimal,
    fractions.Fraction,
    range,
    slice,
    enum.Enum,
    logging.Logger,
)
_CACHED_FUNCTION = type(functools.cache(len))
_MISSING = object()


class _Variable(NamedTuple):
    """A `_Variable` is the name that the steps gave to an object."""

    name: str
    # The object is held so that its id is not used again.
    value: object


class _ClassNotDefinedYet(Exception):
    """Signals that a class is needed by something that its own definition needs.

    What is appended to `deferred` runs once the class is defined.
    """

    def __init__(self, deferred: list[Callable[[], None]]) -> None:
        self.deferred = deferred


def _is_installed(name: str, file: str | None) -> bool:
    """Returns whether a module is in the standard library or an installed package."""
    if name == "__main__" or not file:
        return name.partition(".")[0] in sys.stdlib_module_names
    parts = PurePath(file).parts
    stdlib = sysconfig.get_path("stdlib") + os.sep
    return (
        "site-packages" in parts
        or "dist-packages" in parts
        or file.startswith(stdlib)
        or not file.endswith(".py")
    )


def _get_attribute(module: object, name: str) -> object:
    """Returns the attribute with the dotted `name`, or a value that equals no attribute."""
    for part in name.split("."):
        module = getattr(module, part, _MISSING)
    return module


class _Serializer:
    """A `_Serializer` collects the steps that rebuild a value and all that it refers to.

    The modules of `package` count as the caller's own, even if they are installed. Each `trail` says how the
    function leads to a value, for error messages.
    """

    def __init__(self, package: str | None) -> None:
        self.steps: list[str] = []
        self._package = package
        # The keys of `_variables` and `_deferred_by_class` are ids of objects.
        self._variables: dict[int, _Variable] = {}
        self._globals_set: set[tuple[str, str]] = set()
        self._deferred_by_class: dict[int, list[Callable[[], None]]] = {}
        self._file_labels: dict[str, str] = {}

    def _is_own(self, name: str) -> bool:
        """Returns whether a module is the caller's own code, which goes as source."""
        module = vars(sys.modules[name]) if name in sys.modules else {}
        file = module.get("__file__") or next(
            (f"{directory}/.py" for directory in module.get("__path__", [])), None
        )
        return name.partition(".")[0] == self._package or not _is_installed(name, file)

    def _new_variable(self, value: object, expression: str) -> str:
        """Adds a step that stores `expression` in a new variable for `value`, and returns its name."""
        name = f"_{len(self._variables)}"
        self._variables[id(value)] = _Variable(name, value)
        self.steps.append(f"{name} = {expression}")
        return name

    def assign(self, target: str, value: object, trail: str) -> None:
        """Adds a step that sets `target` to the value, at once or after a class that the value needs."""
        try:
            self.steps.append(f"{target} = {self._expression(value, trail)}")
        except _ClassNotDefinedYet as cycle:
            cycle.deferred.append(lambda: self.assign(target, value, trail))

    def _expression(self, value: Any, trail: str) -> str:
        """Returns an expression for any value, after adding the steps that the expression needs."""
        if id(value) in self._variables:
            return self._variables[id(value)].name
        if (data := self._data_expression(value, trail)) is not None:
            return data
        if isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                return self._add_module(vars(value))
            return f"import_object({value.__name__!r})"
        if imported := self._import_expression(value):
            return imported
        if isinstance(value, FunctionType):
            return self._add_function(value, trail)
        if isinstance(value, type):
            return self._add_class(value, trail)
        if isinstance(value, _CACHED_FUNCTION):
            cache = self._call_expression(functools.lru_cache, (), value.cache_parameters(), trail)
            inner = self._expression(value.__wrapped__, trail)
            # A recursive function has reached its own cache by now.
            if id(value) in self._variables:
                return self._variables[id(value)].name
            return self._new_variable(value, f"{cache}({inner})")
        if isinstance(value, functools.partial):
            return self._call_expression(functools.partial, (value.func, *value.args), value.keywords, trail)
        if isinstance(value, MethodType):
            return self._call_expression(getattr, (value.__self__, value.__name__), {}, trail)
        raise UnshippableException(
            f"{trail} cannot be sent into a sandbox, since it is an object of type {type(value).__name__}; "
            "make it inside the function, or pass its data as an argument"
        )

    def _data_expression(self, value: Any, trail: str) -> str | None:
        """Returns an expression for plain data, or None if the value is something else."""
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, str, bytes, bytearray):
            return hex(value) if kind is int else ascii(value)
        if kind in (float, complex):
            return f"{kind.__name__}({repr(value)!r})"
        if kind in (tuple, frozenset, list, set):
            items = f"{kind.__name__}([{', '.join(self._expression(item, trail) for item in value)}])"
            return self._new_variable(value, items) if kind in (list, set) else items
        if kind is dict:
            pairs = (f"{self._expression(k, trail)}: {self._expression(v, trail)}" for k, v in value.items())
            return self._new_variable(value, f"{{{', '.join(pairs)}}}")
        if kind in (Counter, OrderedDict, defaultdict):
            factory = [value.default_factory] if kind is defaultdict else []
            return self._new_variable(value, self._call_expression(kind, (*factory, dict(value)), {}, trail))
        if kind is re.Pattern:
            return self._call_expression(re.compile, (value.pattern, value.flags), {}, trail)
        if isinstance(value, _REDUCIBLE_TYPES):
            reduced = value.__reduce_ex__(2)
            return self._call_expression(reduced[0], reduced[1], {}, trail)
        return None

    def _call_expression(self, factory: object, args: object, kwargs: object, trail: str) -> str:
        """Returns an expression that calls `factory` with these arguments."""
        return "{}(*{}, **{})".format(*(self._expression(part, trail) for part in (factory, args, kwargs)))

    def _import_expression(self, value: Any) -> str | None:
        """Returns an expression that imports the value from a library, or None if no library has it.

        The outermost module that has the value is preferred, since inner modules change between versions.
        """
        # `random.randint` and the like are methods of a hidden object.
        owners = value, type(value), type(getattr(value, "__self__", None))
        modules = [name for owner in owners if isinstance(name := getattr(owner, "__module__", None), str)]
        names = [
            name for key in ("__qualname__", "__name__") if isinstance(name := getattr(value, key, None), str)
        ]
        for parts in (module.split(".") for module in modules if not self._is_own(module)):
            for module in (".".join(parts[: count + 1]) for count in range(len(parts))):
                for name in names:
                    if _get_attribute(sys.modules.get(module), name) is value:
                        return f"import_object({module!r}, {name!r})"
        return None

    def _add_module(self, scope: Mapping[str, Any]) -> str:
        """Returns the variable of the module that stands in for the globals `scope`."""
        if id(scope) not in self._variables:
            name = scope.get("__name__", "__main__")
            self._new_variable(scope, f"define_module({name!r}, {self._is_own(name)})")
        return self._variables[id(scope)].name

    def _add_global(self, scope: Mapping[str, Any], name: str, trail: str) -> None:
        """Adds the step that sets one global of a module, unless that step exists."""
        module = self._add_module(scope)
        if name in scope and name != "__builtins__" and (module, name) not in self._globals_set:
            self._globals_set.add((module, name))
            try:
                self.assign(f"vars({module})[{name!r}]", scope[name], trail)
            except UnshippableException:
                self._globals_set.remove((module, name))
                raise

    def _add_globals(self, scope: Mapping[str, Any], names: list[str], source: Source, trail: str) -> None:
        """Adds the steps for the globals that `source` uses, and for their attributes."""
        for name in dict.fromkeys(names):
            self._add_global(scope, name, f"{trail} -> {name}")
            self._add_attributes(scope.get(name), name, source, trail)

    def _add_attributes(self, root: object, name: str, source: Source, trail: str) -> None:
        """Adds the steps for the attributes that `source` uses of `root`, if `root` is a module.

        Of the caller's own modules only what is used is sent, and a library's submodules need importing.
        """
        for chain in source.attribute_chains(name) if isinstance(root, ModuleType) else ():
            module = root
            for step in chain:
                if not isinstance(module, ModuleType):
                    break
                inner = vars(module).get(step)
                if self._is_own(module.__name__):
                    self._add_global(vars(module), step, f"{trail} -> {module.__name__}.{step}")
                elif isinstance(inner, ModuleType) and inner.__name__ == f"{module.__name__}.{step}":
                    self.steps.append(f"import_object({inner.__name__!r})")
                module = inner

    def _source_arguments(self, source: Source) -> str:
        """Returns a definition's file, line and text as arguments, without this machine's directories."""
        name = os.path.basename(source.file)
        label = (
            f"{len(self._file_labels)}/{name}"
            if name in self._file_labels.values() or name == "<string>"
            else name
        )
        return f"{self._file_labels.setdefault(source.file, label)!r}, {source.line}, {source.text!r}"

    def _add_function(self, function: FunctionType, trail: str) -> str:
        """Adds the steps for a function, its closure, defaults and globals, and returns its variable."""
        if not (source := _source.of_function(function)):
            raise _no_source_error(trail)
        code = function.__code__
        scope = function.__globals__
        cells: dict[str, CellType] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        new_cells = {name: cell for name, cell in cells.items() if id(cell) not in self._variables}
        for cell in new_cells.values():
            self._new_variable(cell, "types.CellType()")
        closure = ", ".join(f"{name!r}: {self._variables[id(cell)].name}" for name, cell in cells.items())
        # The function is defined before what it refers to, which may refer back to it.
        variable = self._new_variable(
            function,
            f"define_function({self._add_module(scope)}, {{{closure}}}, {self._source_arguments(source)})",
        )
        for name, cell in cells.items():
            try:
                value = cell.cell_contents
            except ValueError:
                continue
            if name in new_cells:
                self.assign(f"{self._variables[id(cell)].name}.cell_contents", value, f"{trail} -> {name}")
            self._add_attributes(value, name, source, trail)
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, attribute):
                self.assign(f"{variable}.{attribute}", defaults, f"{trail} -> a default argument")
        # A tool that rewrites code as it loads, as pytest does, adds names that the source lacks.
        names_in_source = {node.id for node in ast.walk(source.node) if isinstance(node, ast.Name)}
        self._add_globals(
            scope, [name for name in _source.global_names(code) if name in names_in_source], source, trail
        )
        return variable

    def _add_class(self, cls: type, trail: str) -> str:
        """Adds the steps for a class and the globals that it uses, and returns an expression for it."""
        if id(cls) in self._deferred_by_class:
            raise _ClassNotDefinedYet(self._deferred_by_class[id(cls)])
        if "<locals>" in cls.__qualname__:
            raise UnshippableException(f"{trail} is a class of another function; define it at the top level")
        outer, _, name = cls.__qualname__.rpartition(".")
        module = sys.modules.get(cls.__module__)
        if outer:
            return f"{self._expression(_get_attribute(module, outer), trail)}.{name}"
        if not module or not (source := _source.of_class(cls)):
            raise _no_source_error(trail)
        deferred = self._deferred_by_class.setdefault(id(cls), [])
        try:
            self._add_globals(
                vars(module), _source.global_names(_source.compiled(source.node)), source, trail
            )
            # Dataclasses and validators read some of the fields' annotations.
            fields = [node.annotation for node in ast.walk(source.node) if isinstance(node, ast.AnnAssign)]
            for node in (node for field in fields for node in ast.walk(field) if isinstance(node, ast.Name)):
                with contextlib.suppress(UnshippableException):
                    self._add_global(vars(module), node.id, trail)
        finally:
            del self._deferred_by_class[id(cls)]
        variable = self._new_variable(
            cls, f"define_class({self._add_module(vars(module))}, {self._source_arguments(source)})"
        )
        for step in deferred:
            step()
        return variable


def _no_source_error(trail: str) -> UnshippableException:
    return UnshippableException(
        f"the source of {trail} cannot be found; define it with `def` or `class` in a file or a notebook"
    )


def _serialize(function: object, package: str | None) -> str:
    serializer = _Serializer(package)
    name = getattr(function, "__name__", "the function")
    try:
        serializer.assign("target", function, name)
    except RecursionError:
        raise UnshippableException(f"{name} refers to data that holds itself, or is too deep") from None
    return "\n".join(serializer.steps)


def serialize_function(function: object) -> str:
    """Returns Python statements that set the variable `target` to the function."""
    if not callable(function):
        raise UnshippableException(f"`call` takes a function, not {type(function).__name__}; see `run_code`")
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    if package not in sys.stdlib_module_names:
        # The caller's own program may be installed like a library. A real library fails, and is imported.
        with contextlib.suppress(UnshippableException):
            return _serialize(function, package)
    return _serialize(function, None)
