"""This module finds the text of a function or a class, in a file or a notebook, and the names it uses."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any


@dataclass(frozen=True)
class Source:
    """A `Source` is the text of one definition, with its file, first line and syntax tree."""

    file: str
    line: int
    text: str
    node: ast.AST

    def attribute_chains(self, name: str) -> Iterator[list[str]]:
        """Yields the attributes that are taken from `name`: `["b"]` and `["b", "c"]` for `name.b.c`."""
        for node in ast.walk(self.node):
            chain: list[str] = []
            while isinstance(node, ast.Attribute):
                chain.insert(0, node.attr)
                node = node.value
            if chain and isinstance(node, ast.Name) and node.id == name:
                yield chain


def compiled(node: ast.AST) -> CodeType:
    """Compiles a definition as the sandbox will, without evaluating annotations or using their names."""
    flags = __future__.annotations.compiler_flag
    tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])  # type: ignore[list-item]
    code: CodeType = compile(
        tree, "", "eval" if isinstance(node, ast.expr) else "exec", flags, dont_inherit=True
    )
    return code


def global_names(code: CodeType) -> list[str]:
    """Returns the global names that the code, or code nested in it, loads."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in loads]
    return names + [name for inner in _nested_code(code) for name in global_names(inner)]


def _nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> list[Any]:
    """Returns every function, lambda and class in a file's text, the outer ones first."""
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return []
    return [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef)
    ]


def _first_line(node: Any) -> int:
    """Returns the line where a definition starts, counting its decorators."""
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]))


def _lines(text: str, first: int, node: Any) -> str:
    return "\n".join(text.split("\n")[first - 1 : node.end_lineno])


def _fingerprint(code: CodeType) -> object:
    """Returns a summary of the bytecode that tells lambdas apart, whichever of their names are global."""
    scopes = ("LOAD_GLOBAL", "LOAD_DEREF")
    instructions = [
        (
            "name" if instruction.opname in scopes else instruction.opname,
            None if instruction.opcode in _JUMPS else instruction.argval,
        )
        for instruction in dis.get_instructions(code)
        if instruction.opname not in ("COPY_FREE_VARS", "PUSH_NULL")
    ]
    return [
        (name, _fingerprint(value) if isinstance(value, CodeType) else value) for name, value in instructions
    ]


_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _is_source_of(node: Any, code: CodeType) -> bool:
    """Returns whether `code` was compiled from the lambda `node`, among several on a line."""
    if not hasattr(code, "co_positions"):
        return _fingerprint(_nested_code(compiled(node))[-1]) == _fingerprint(code)
    body = node.body
    start = (body.lineno, body.col_offset)
    end = (body.end_lineno, body.end_col_offset)
    spans = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]
    return bool(spans) and all(start <= (span[0], span[2]) and (span[1], span[3]) <= end for span in spans)


def of_function(function: FunctionType) -> Source | None:
    """Returns a function's source, or None if it cannot be found."""
    code = function.__code__
    file = code.co_filename
    text = "".join(linecache.getlines(file, function.__globals__))
    found = [
        node
        for node in _definitions(text)
        if getattr(node, "name", "<lambda>") == code.co_name and _first_line(node) == code.co_firstlineno
    ]
    if len(found) > 1:
        # Outer ones come first, and their bodies hold the inner ones.
        found = [node for node in found if _is_source_of(node, code)][-1:]
    if not found:
        return None
    node = found[0]
    if isinstance(node, ast.Lambda):
        return Source(file, node.lineno, f"({ast.get_source_segment(text, node)})", node)
    return Source(file, node.lineno, _lines(text, node.lineno, node), node)


def of_class(cls: type) -> Source | None:
    """Returns a class's source, or None if it cannot be found."""
    module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    methods = [each.__code__ for each in vars(cls).values() if isinstance(each, FunctionType)]
    # A notebook's cells are no files, and are known only to `linecache`. The latest definition wins.
    cells = [file for file, entry in list(linecache.cache.items()) if len(entry) == 4 and entry[1] is None]
    if module.get("__file__"):
        files = [module["__file__"]]
    else:
        files = [code.co_filename for code in methods] + cells[::-1]
    for file in files:
        text = "".join(linecache.getlines(file, module))
        found = [
            node
            for node in _definitions(text)
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__
        ]
        if found:
            # The definition that holds the class's methods wins, and otherwise the last of the outermost.
            def rank(node: Any) -> tuple[bool, int, int]:
                has_methods = any(node.lineno <= code.co_firstlineno <= node.end_lineno for code in methods)
                return has_methods, -node.col_offset, node.lineno

            node = max(found, key=rank)
            return Source(file, _first_line(node), _lines(text, _first_line(node), node), node)
    return None
