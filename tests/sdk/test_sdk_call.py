"""`sandbox.call`, in a sandbox that is locked down."""

import asyncio
import contextlib
import dataclasses
import enum
import functools
import importlib
import linecache
import math
import os
import pickle
import re
import sys
import threading
import types
import xml.dom.minidom
from datetime import date
from pathlib import PurePosixPath
from random import randint

import flashpan as sdk
import pytest

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

SETTINGS = {
    "word": re.compile(r"\w+", re.I),
    "day": date(2020, 1, 2),
    "path": PurePosixPath("/a"),
    "top": math.inf,
}
LOCK = threading.Lock()
COUNT = 0


@pytest.fixture(scope="module")
def sandbox(server):
    url = f"http://127.0.0.1:{server.port}"
    with sdk.Sandbox(
        mode="container", image="base", url=url, api_key=server.key, max_bytes=4 << 20
    ) as sandbox:
        yield sandbox


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    colour: Colour = Colour.RED

    def moved(self):
        return shifted(self)


def shifted(point):
    return Point(point.x + 1)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@contextlib.contextmanager
def counted():
    global COUNT
    COUNT += 1
    yield


@doubled
def scaled(number: threading.Thread, by=COUNT + 3, *, plus=0):
    return number * by + plus


def uses_constants():
    tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
    return [
        tag,
        SETTINGS["word"].findall("b c"),
        str(SETTINGS["day"]),
        SETTINGS["path"].name,
        SETTINGS["top"],
    ]


def uses_helpers():
    with counted():
        return [COUNT, fibonacci(60), randint(7, 7), Point(1).moved().x, Point(1).colour.name]


async def waits(value):
    await asyncio.sleep(0)
    return value


def fails():
    raise KeyError("\x1b[2Jgone")


def test_a_function_brings_what_it_refers_to(sandbox):
    assert sandbox.call(uses_constants) == ["a", ["b", "c"], "2020-01-02", "a", math.inf]
    assert sandbox.call(uses_helpers) == [1, 1548008755920, 7, 2, "RED"]
    assert sandbox.call(scaled, 5, plus=1) == 32
    assert COUNT == 0


def test_closures_lambdas_coroutines_and_library_functions_can_be_called(sandbox):
    step = 3

    def count_down(n):
        return [n, *count_down(n - step)] if n > 0 else []

    first, second = lambda: step + 1, lambda: step + 2
    assert sandbox.call(count_down, 7) == [7, 4, 1]
    assert [sandbox.call(first), sandbox.call(second)] == [4, 5]
    assert sandbox.call(waits, value="é" * 200_000) == "é" * 200_000
    assert sandbox.call(os.getuid) == 1000


def test_a_notebooks_cells_and_the_callers_modules_go_too(sandbox, tmp_path, monkeypatch):
    (tmp_path / "sdk_helpers.py").write_text("import threading\nUNUSED = threading.Lock()\nBASE = 40\n")
    monkeypatch.syspath_prepend(tmp_path)
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    notebook.helpers = importlib.import_module("sdk_helpers")
    cells = [
        "class Box:\n    n = 1\n",
        "class Box:\n    n = 2\n",
        "def answer():\n    return helpers.BASE + Box.n\n",
    ]
    for number, cell in enumerate(cells):
        # As IPython keeps a cell.
        name = f"<cell-{number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), vars(notebook))
    assert sandbox.call(notebook.answer) == 42


def test_an_exception_comes_back_with_its_traceback(sandbox):
    with pytest.raises(sdk.CallException) as raised:
        sandbox.call(fails)
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.name == "KeyError"
    place = (
        f'File "test_sdk_call.py", line {fails.__code__.co_firstlineno + 1}, in fails\n    raise KeyError('
    )
    assert place in error.traceback and place in str(error)


def test_what_is_printed_is_shown_inert_and_is_not_the_value(sandbox, capsys):
    assert sandbox.call(lambda: print("\x1b[2J1") or os.write(1, b"2")) == 1
    assert capsys.readouterr().err == "\\x1b[2J1\n2"


def test_only_json_comes_back_and_only_so_much(sandbox):
    with pytest.raises(sdk.CallException, match="must be JSON, and set is not"):
        sandbox.call(lambda: {1})
    with pytest.raises(sdk.CallException, match="no value.*3"):
        sandbox.call(lambda: os._exit(3))
    with pytest.raises(sdk.OutputLimitException):
        sandbox.call(lambda: "a" * (5 << 20))


def test_what_cannot_be_sent_is_named(sandbox):
    def locks():
        return LOCK.locked()

    with pytest.raises(sdk.UnshippableException, match="<lambda> -> locks -> LOCK cannot be sent"):
        sandbox.call(lambda: locks())
    with pytest.raises(sdk.UnshippableException, match="source"):
        sandbox.call(eval("lambda: 1"))
    with pytest.raises(sdk.InvalidArgumentException, match="must be JSON"):
        sandbox.call(len, {1})
