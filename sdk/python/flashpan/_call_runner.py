"""This program is the half of `call` that runs in the sandbox, on any Python from 3.8 on.

It reads one line of JSON: the steps that rebuild the function, and the arguments. The steps are Python, and
call this module's public functions by name. It writes one JSON object to standard output, so whatever the
function prints goes to standard error.
"""

from __future__ import annotations
import __future__

import ast
import importlib
import json
import linecache
import os
import sys
import types
from typing import Any

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


def import_object(module: str, name: str = "") -> Any:
    """Imports a module, and returns it or its attribute with the dotted `name`."""
    found = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part)
    return found


def define_module(name: str, is_importable: bool) -> types.ModuleType:
    """Makes an empty module to hold the globals of one of the caller's modules."""
    module = types.ModuleType(name)
    if is_importable:
        sys.modules[name] = module
    return module


def _parse(file: str, line: int, source: str) -> Any:
    """Parses one definition with its line numbers and indentation, so that tracebacks match its file."""
    cached: Any = linecache.cache.setdefault(file, (0, None, [], file))
    lines = cached[2]
    new = [text + "\n" for text in source.split("\n")]
    lines += ["\n"] * (line - len(lines))
    lines[line - 1 : line - 1 + len(new)] = new
    if not source[0].isspace():
        return ast.increment_lineno(ast.parse(source).body[0], line - 1)
    block: Any = ast.parse("if 1:\n" + source).body[0]
    return ast.increment_lineno(block.body[0], line - 2)


def define_function(
    module: types.ModuleType, cells: dict[str, Any], file: str, line: int, source: str
) -> Any:
    """Rebuilds a function in `module`, with the closure `cells`.

    The code is taken out of a definition that is never run, so its decorators and defaults are not evaluated.
    """
    node = _parse(file, line, source)
    node.type_params = []
    name = getattr(node, "name", "<lambda>")
    scope = "pass" if name in cells or name == "<lambda>" else f"global {name}"
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): {scope}")
    outer.body[0].body.append(node)
    code: Any = compile(outer, file, "exec", _LAZY_ANNOTATIONS, dont_inherit=True)
    for wanted in ("outer", name):
        code = [each for each in code.co_consts if getattr(each, "co_name", None) == wanted][-1]
    return types.FunctionType(code, vars(module), closure=tuple(cells[name] for name in code.co_freevars))


def define_class(module: types.ModuleType, file: str, line: int, source: str) -> Any:
    """Runs a class's definition in `module`, and returns the class."""
    node = _parse(file, line, source)
    exec(compile(ast.Module([node], []), file, "exec", _LAZY_ANNOTATIONS, dont_inherit=True), vars(module))
    return getattr(module, node.name)


def _json_default(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the function's value must be JSON, and {type(value).__name__} is not")


def _run_request(request: dict[str, Any]) -> str:
    """Rebuilds and calls the function, and returns its value or its exception as JSON."""
    try:
        scope = dict(globals())
        exec(compile(request["steps"], "<string>", "exec"), scope)
        value = scope["target"](*request["args"], **request["kwargs"])
        if isinstance(value, types.CoroutineType):
            value = import_object("asyncio").run(value)
        return json.dumps({"value": value}, default=_json_default)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == "<string>":
            frames = frames.tb_next
        traceback = "".join(import_object("traceback").format_exception(type(error), error, frames))
        return json.dumps({"name": type(error).__name__, "value": str(error), "traceback": traceback})


def main() -> None:
    """Answers the one request on standard input."""
    request = json.loads(sys.stdin.buffer.readline())
    pid = os.getpid()
    answer_fd = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    answer = _run_request(request)
    # A child that the function forked may return here too.
    if os.getpid() == pid:
        with open(answer_fd, "w") as out:
            out.write(answer)
    sys.stderr.flush()


if __name__ == "__main__":
    main()
