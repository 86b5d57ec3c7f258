"""Writes the steps that rebuild a function in a sandbox, in terms of the helpers in `_runner`.

The caller's own functions and classes go as source, plain data as literals, and libraries as imports. Nothing
else goes, so that a client that holds a key, say, is never carried in unnoticed.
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
from typing import Any

from . import _source
from ._source import Source
from .errors import UnshippableException

# Each of these is a callable and its arguments, by `__reduce__`.
_VALUES = (
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    *(PurePath, decimal.Decimal, fractions.Fraction, range, slice, enum.Enum, logging.Logger),
)
_CACHED = type(functools.cache(len))


class _Unfinished(Exception):
    """A class is needed by something that its own definition needs."""

    def __init__(self, waiting: list[Callable[[], None]]) -> None:
        self.waiting = waiting


def _is_installed(name: str, file: str | None) -> bool:
    if name == "__main__" or not file:
        return name.partition(".")[0] in sys.stdlib_module_names
    parts, stdlib = PurePath(file).parts, sysconfig.get_path("stdlib") + os.sep
    return (
        "site-packages" in parts
        or "dist-packages" in parts
        or file.startswith(stdlib)
        or not file.endswith(".py")
    )


def _find(module: object, name: str) -> object:
    for part in name.split("."):
        module = getattr(module, part, _find)
    return module


class _Shipment:
    def __init__(self, package: str | None) -> None:
        self.steps: list[str] = []
        self._package = package
        # By id, with the object, so that the id is not used again.
        self._sent: dict[int, tuple[str, object]] = {}
        self._bound: set[tuple[str, str]] = set()
        self._unfinished: dict[int, list[Callable[[], None]]] = {}
        self._files: dict[str, str] = {}

    def _is_own(self, name: str) -> bool:
        module = vars(sys.modules[name]) if name in sys.modules else {}
        file = module.get("__file__") or next((f"{place}/.py" for place in module.get("__path__", [])), None)
        return name.partition(".")[0] == self._package or not _is_installed(name, file)

    def _keep(self, value: object, expression: str) -> str:
        name = f"_{len(self._sent)}"
        self._sent[id(value)] = name, value
        self.steps.append(f"{name} = {expression}")
        return name

    def assign(self, target: str, value: object, trail: str) -> None:
        """`trail` says how the function leads to the value."""
        try:
            self.steps.append(f"{target} = {self._expression(value, trail)}")
        except _Unfinished as unfinished:
            unfinished.waiting.append(lambda: self.assign(target, value, trail))

    def _expression(self, value: Any, trail: str) -> str:
        if id(value) in self._sent:
            return self._sent[id(value)][0]
        if (data := self._data(value, trail)) is not None:
            return data
        if isinstance(value, ModuleType):
            return self._module(vars(value)) if self._is_own(value.__name__) else f"load({value.__name__!r})"
        if imported := self._import(value):
            return imported
        if isinstance(value, FunctionType):
            return self._function(value, trail)
        if isinstance(value, type):
            return self._class(value, trail)
        if isinstance(value, _CACHED):
            cache = self._applied(functools.lru_cache, (), value.cache_parameters(), trail)
            inner = self._expression(value.__wrapped__, trail)
            # A recursive function has reached its own cache by now.
            return (
                self._sent[id(value)][0]
                if id(value) in self._sent
                else self._keep(value, f"{cache}({inner})")
            )
        if isinstance(value, functools.partial):
            return self._applied(functools.partial, (value.func, *value.args), value.keywords, trail)
        if isinstance(value, MethodType):
            return self._applied(getattr, (value.__self__, value.__name__), {}, trail)
        raise UnshippableException(
            f"{trail} cannot be sent into a sandbox, since it is an object of type {type(value).__name__}; "
            "make it inside the function, or pass its data as an argument"
        )

    def _data(self, value: Any, trail: str) -> str | None:
        kind = type(value)
        if value is None or value is ... or kind in (bool, int, str, bytes, bytearray):
            return hex(value) if kind is int else ascii(value)
        if kind in (float, complex):
            return f"{kind.__name__}({repr(value)!r})"
        if kind in (tuple, frozenset, list, set):
            items = f"{kind.__name__}([{', '.join(self._expression(item, trail) for item in value)}])"
            return self._keep(value, items) if kind in (list, set) else items
        if kind is dict:
            pairs = (f"{self._expression(k, trail)}: {self._expression(v, trail)}" for k, v in value.items())
            return self._keep(value, f"{{{', '.join(pairs)}}}")
        if kind in (Counter, OrderedDict, defaultdict):
            factory = [value.default_factory] if kind is defaultdict else []
            return self._keep(value, self._applied(kind, (*factory, dict(value)), {}, trail))
        if kind is re.Pattern:
            return self._applied(re.compile, (value.pattern, value.flags), {}, trail)
        if isinstance(value, _VALUES):
            recipe = value.__reduce_ex__(2)
            return self._applied(recipe[0], recipe[1], {}, trail)
        return None

    def _applied(self, maker: object, args: object, kwargs: object, trail: str) -> str:
        return "{}(*{}, **{})".format(*(self._expression(part, trail) for part in (maker, args, kwargs)))

    def _import(self, value: Any) -> str | None:
        """Prefers the outermost module that has it, since inner ones change between versions."""
        # `random.randint` and the like are methods of a hidden object.
        owners = value, type(value), type(getattr(value, "__self__", None))
        modules = [name for owner in owners if isinstance(name := getattr(owner, "__module__", None), str)]
        names = [
            name for key in ("__qualname__", "__name__") if isinstance(name := getattr(value, key, None), str)
        ]
        for parts in (module.split(".") for module in modules if not self._is_own(module)):
            for module in (".".join(parts[: count + 1]) for count in range(len(parts))):
                for name in names:
                    if _find(sys.modules.get(module), name) is value:
                        return f"load({module!r}, {name!r})"
        return None

    def _module(self, scope: Mapping[str, Any]) -> str:
        if id(scope) not in self._sent:
            name = scope.get("__name__", "__main__")
            self._keep(scope, f"stand_in({name!r}, {self._is_own(name)})")
        return self._sent[id(scope)][0]

    def _global(self, scope: Mapping[str, Any], name: str, trail: str) -> None:
        module = self._module(scope)
        if name in scope and name != "__builtins__" and (module, name) not in self._bound:
            self._bound.add((module, name))
            try:
                self.assign(f"vars({module})[{name!r}]", scope[name], trail)
            except UnshippableException:
                self._bound.remove((module, name))
                raise

    def _globals(self, scope: Mapping[str, Any], names: list[str], source: Source, trail: str) -> None:
        for name in dict.fromkeys(names):
            self._global(scope, name, f"{trail} -> {name}")
            self._attributes(scope.get(name), name, source, trail)

    def _attributes(self, root: object, name: str, source: Source, trail: str) -> None:
        """Of the caller's modules only what is used goes, and a library's submodules need importing."""
        for chain in source.attribute_chains(name) if isinstance(root, ModuleType) else ():
            module = root
            for step in chain:
                if not isinstance(module, ModuleType):
                    break
                inner = vars(module).get(step)
                if self._is_own(module.__name__):
                    self._global(vars(module), step, f"{trail} -> {module.__name__}.{step}")
                elif isinstance(inner, ModuleType) and inner.__name__ == f"{module.__name__}.{step}":
                    self.steps.append(f"load({inner.__name__!r})")
                module = inner

    def _place(self, source: Source) -> str:
        """The sandbox is not told of this machine's directories."""
        name = os.path.basename(source.file)
        label = f"{len(self._files)}/{name}" if name in self._files.values() or name == "<string>" else name
        return f"{self._files.setdefault(source.file, label)!r}, {source.line}, {source.text!r}"

    def _function(self, function: FunctionType, trail: str) -> str:
        if not (source := _source.of_function(function)):
            raise _no_source(trail)
        code, scope = function.__code__, function.__globals__
        cells: dict[str, CellType] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        new = {name: cell for name, cell in cells.items() if id(cell) not in self._sent}
        for cell in new.values():
            self._keep(cell, "types.CellType()")
        closure = ", ".join(f"{name!r}: {self._sent[id(cell)][0]}" for name, cell in cells.items())
        # It exists before what it refers to, which may refer back to it.
        sent = self._keep(function, f"function({self._module(scope)}, {{{closure}}}, {self._place(source)})")
        for name, cell in cells.items():
            try:
                value = cell.cell_contents
            except ValueError:
                continue
            if name in new:
                self.assign(f"{self._sent[id(cell)][0]}.cell_contents", value, f"{trail} -> {name}")
            self._attributes(value, name, source, trail)
        for kind in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, kind):
                self.assign(f"{sent}.{kind}", defaults, f"{trail} -> a default argument")
        # A tool that rewrites code as it loads, as pytest does, adds names that the source lacks.
        written = {node.id for node in ast.walk(source.node) if isinstance(node, ast.Name)}
        self._globals(scope, [name for name in _source.global_names(code) if name in written], source, trail)
        return sent

    def _class(self, kind: type, trail: str) -> str:
        if id(kind) in self._unfinished:
            raise _Unfinished(self._unfinished[id(kind)])
        if "<locals>" in kind.__qualname__:
            raise UnshippableException(f"{trail} is a class of another function; define it at the top level")
        outer, _, name = kind.__qualname__.rpartition(".")
        module = sys.modules.get(kind.__module__)
        if outer:
            return f"{self._expression(_find(module, outer), trail)}.{name}"
        if not module or not (source := _source.of_class(kind)):
            raise _no_source(trail)
        waiting = self._unfinished.setdefault(id(kind), [])
        try:
            self._globals(vars(module), _source.global_names(_source.compiled(source.node)), source, trail)
            # Dataclasses and validators read some of the fields' annotations.
            fields = [node.annotation for node in ast.walk(source.node) if isinstance(node, ast.AnnAssign)]
            for node in (node for field in fields for node in ast.walk(field) if isinstance(node, ast.Name)):
                with contextlib.suppress(UnshippableException):
                    self._global(vars(module), node.id, trail)
        finally:
            del self._unfinished[id(kind)]
        sent = self._keep(kind, f"define_class({self._module(vars(module))}, {self._place(source)})")
        for step in waiting:
            step()
        return sent


def _no_source(trail: str) -> UnshippableException:
    return UnshippableException(
        f"the source of {trail} cannot be found; define it with `def` or `class` in a file or a notebook"
    )


def _steps(function: object, package: str | None) -> str:
    shipment, name = _Shipment(package), getattr(function, "__name__", "the function")
    try:
        shipment.assign("target", function, name)
    except RecursionError:
        raise UnshippableException(f"{name} refers to data that holds itself, or is too deep") from None
    return "\n".join(shipment.steps)


def ship(function: object) -> str:
    """Python that sets `target` to the function."""
    if not callable(function):
        raise UnshippableException(f"`call` takes a function, not {type(function).__name__}; see `run_code`")
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    if package not in sys.stdlib_module_names:
        # The caller's own program may be installed like a library. A real one fails, and is imported.
        with contextlib.suppress(UnshippableException):
            return _steps(function, package)
    return _steps(function, None)
