"""Python's harness by itself, on this interpreter: its loader, its warm-up, and when its tests stay."""

import contextlib
import json
import os
import py_compile
import shutil
import subprocess
import sys
from importlib.util import cache_from_source

import pytest

from support.host import REPO, SCALE

pytestmark = pytest.mark.native

IMAGES = REPO / "images"
PYTHON = [sys.executable, "-B", "-S"]
MARKER = "M" * 32
SETTINGS = {
    **dict.fromkeys(("entry_point", "open_function", "function", "stdin")),
    **dict.fromkeys(("is_mbpp", "counts_assertions", "expects_output", "has_conftest", "uses_files"), False),
    **dict.fromkeys(("modules", "common_modules", "withheld_files"), ()),
    **dict.fromkeys(("preamble", "prompt", "other_tests"), ""),
    "style": "script",
    "shares_imports": True,
    "answer_pattern": "expect",
}


def with_harness(code, directory=IMAGES):
    """Runs code that can use `harness`, and returns what it prints."""
    ran = subprocess.run(
        [*PYTHON, "-c", f"import harness\n{code}"],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=60 * SCALE,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


def run_sides(directory, tests, sample):
    """Runs both sides on a link. Returns the outcome, and whether the tests have offered to stay."""
    (directory / "main.py").write_text(sample)
    to_sample, to_tests = os.pipe(), os.pipe()

    def start(arguments, *ends, **streams):
        script = 'exec "$@" 3</proc/self/fd/{} 4>/proc/self/fd/{}'.format(*ends)
        command = ["sh", "-c", script, "sh", *PYTHON, IMAGES / "harness.py", *arguments]
        return subprocess.Popen(command, cwd=directory, pass_fds=ends, text=True, **streams)

    with contextlib.ExitStack() as stack:
        for descriptor in (*to_sample, *to_tests):
            stack.callback(os.close, descriptor)
        sides = [
            start(["sample", "script", "main.py"], to_sample[0], to_tests[1]),
            start(["tests"], to_tests[0], to_sample[1], stdin=subprocess.PIPE, stderr=subprocess.PIPE),
        ]
        for side in sides:
            stack.enter_context(side)
            stack.callback(side.kill)
        request = f"{MARKER}{json.dumps({**SETTINGS, 'tests': tests})}\n"
        _, report, *offer = sides[1].communicate(request, timeout=60 * SCALE)[1].split(MARKER)
    return report.split()[0], bool(offer)


def test_a_compiled_module_is_used_only_while_it_matches_its_source(tmp_path):
    shutil.copy(IMAGES / "harness.py", tmp_path)
    shutil.copytree(IMAGES / "flashpan_harness", tmp_path / "flashpan_harness")
    source = tmp_path / "flashpan_harness/probe.py"
    source.write_text("ORIGIN = 'source 1'")
    compiled = tmp_path / cache_from_source(source, optimization=2)
    py_compile.compile(source, optimize=2, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    compiled.write_bytes(compiled.read_bytes().replace(b"source 1", b"compiled"))
    probe = "print(harness.load('probe').ORIGIN)"
    assert with_harness(probe, tmp_path) == "compiled"
    source.write_text("ORIGIN = 'source 2'")
    assert with_harness(probe, tmp_path) == "source 2"


def test_a_warm_up_needs_no_descriptor_and_only_loads_modules():
    changed = with_harness("""
import builtins, os, random, sys, typing

def look():
    found = {f"{module.__name__}.{name}": repr(value)
             for module in (builtins, os, sys) for name, value in vars(module).items()
             if name not in ("modules", "path_importer_cache")}
    # An annotation that is left in these caches could come out in the place of a sample's equal one.
    found["cached"] = sum(clear.__self__.cache_info().currsize for clear in typing._cleanups)
    return {**found, "random": random.getstate(), "files": os.listdir(), "open": os.listdir("/proc/self/fd")}

report = os.dup2(1, 9)
os.closerange(0, 5)
for clear in typing._cleanups:
    clear()
before = look()
harness.load("sample_side").warm_up("human-eval")
after = look()
changed = [name for name in {*before, *after} if before.get(name) != after.get(name)]
missing = {"hashlib", "flashpan_harness.mirrors"} - sys.modules.keys()
os.write(report, repr([*changed, *missing]).encode())
""")
    assert changed == "[]"


def test_names_are_found_beyond_the_reach_of_one_byte():
    found = with_harness("""
source = "def f():\\n" + "".join(f" g{n}.a{n}; (h{n}, 1 + f()).b\\n" for n in range(300))
loads = harness.load("usage").Usage(compile(source, "", "exec")).loads
print(all(loads[f"g{n}"] == {f"a{n}"} and not loads[f"h{n}"] for n in range(300)), len(loads))
""")
    assert found == "True 601"


@pytest.mark.parametrize(
    ("value", "stays"),
    [
        ("[(n for n in [1]), re.match('a', 'a'), Counter('a'), defaultdict(list), {1: 2}.keys()]", True),
        ("defaultdict(decimal.Decimal)", False),
        ("dataclasses.make_dataclass('Point', ['x'])(1)", False),
    ],
)
def test_pure_tests_stay_unless_an_answer_has_left_something_behind(tmp_path, value, stays):
    sample = f"import dataclasses, decimal, re\nfrom collections import *\ndef f(): return {value}"
    assert run_sides(tmp_path, "assert f() is not None", sample) == ("passed", stays)


def test_a_child_that_returns_from_a_call_does_not_answer_it(tmp_path):
    sample = "import os\ndef f():\n child = os.fork()\n return child and os.waitpid(child, 0)[1] == 0"
    assert run_sides(tmp_path, "assert f() is True\nassert f() is True", sample) == ("passed", True)
