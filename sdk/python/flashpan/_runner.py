"""The half of `call` that runs in the sandbox, on whatever Python 3.8 or later its image has.

It reads one line of JSON: the steps that rebuild the function, and the arguments. It writes one JSON object
to standard output, so whatever the function prints goes to standard error.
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


def load(module: str, name: str = "") -> Any:
    found = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        found = getattr(found, part)
    return found


def stand_in(name: str, is_importable: bool) -> types.ModuleType:
    """Holds the globals of one of the caller's modules."""
    module = types.ModuleType(name)
    if is_importable:
        sys.modules[name] = module
    return module


def _parse(file: str, line: int, source: str) -> Any:
    """It keeps its line numbers and its indentation, so that tracebacks match the caller's file."""
    cached: Any = linecache.cache.setdefault(file, (0, None, [], file))
    lines, new = cached[2], [text + "\n" for text in source.split("\n")]
    lines += ["\n"] * (line - len(lines))
    lines[line - 1 : line - 1 + len(new)] = new
    if not source[0].isspace():
        return ast.increment_lineno(ast.parse(source).body[0], line - 1)
    block: Any = ast.parse("if 1:\n" + source).body[0]
    return ast.increment_lineno(block.body[0], line - 2)


def function(module: types.ModuleType, cells: dict[str, Any], file: str, line: int, source: str) -> Any:
    """Takes the code out of a definition that is never run, so its decorators and defaults are not either."""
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
    node = _parse(file, line, source)
    exec(compile(ast.Module([node], []), file, "exec", _LAZY_ANNOTATIONS, dont_inherit=True), vars(module))
    return getattr(module, node.name)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the function's value must be JSON, and {type(value).__name__} is not")


def _answer(request: dict[str, Any]) -> str:
    try:
        scope = dict(globals())
        exec(compile(request["steps"], "<string>", "exec"), scope)
        value = scope["target"](*request["args"], **request["kwargs"])
        if isinstance(value, types.CoroutineType):
            value = load("asyncio").run(value)
        return json.dumps({"value": value}, default=_plain)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == "<string>":
            frames = frames.tb_next
        traceback = "".join(load("traceback").format_exception(type(error), error, frames))
        return json.dumps({"name": type(error).__name__, "value": str(error), "traceback": traceback})


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    pid, answers = os.getpid(), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    answer = _answer(request)
    # A child that the function forked may return here too.
    if os.getpid() == pid:
        with open(answers, "w") as out:
            out.write(answer)
    sys.stderr.flush()


if __name__ == "__main__":
    main()
