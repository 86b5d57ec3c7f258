"""Cases that run in a rewound process, against the same cases in fresh cells."""

import json
import platform
from pathlib import Path

import pytest

from support.grading import ADD, RIGHT, WRONG, Job, samples_of
from support.host import IS_REDUCED_LAB, SCALE
from support.rewinding import ECHO_CASES, assert_same_rows, graded_both_ways, rewound_cases
from support.server import Server

pytestmark = [
    pytest.mark.guest,
    pytest.mark.needs("own wall", "image"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has rewinding"),
]

DISTURBER = (Path(__file__).parent.parent / "rewind-programs/disturber.py").read_text()
UNDONE = [
    *["write", "map", "grow the stack", "grow the heap", "renew the heap", "close", "duplicate"],
    *["flag", "open", "ignore", "block", "round", "segment"],
]
LASTING = ["flip", "unmap", "replace", "clear", "move", "patch"]
OUTSIDE = ["alarm", "fork", "unblock", "limit", "chdir", "mkdir", "unlink", "chmod", "truncate"]


@pytest.fixture(scope="module")
def lone(target):
    """With one worker, each sample follows the last in the same process."""
    with Server(target, "--pool", "0", "--job-workers", "1") as server:
        yield server


def disturber(seed, kinds):
    return f"SEED, KINDS = {seed}, {kinds}\n{DISTURBER}"


def problem_in(format, inputs, outputs):
    """Returns a problem whose samples run as plain scripts, or are prepared by the harness of a contest."""
    if format == "plain":
        cases = [{"stdin": a, "expected_stdout": b} for a, b in zip(inputs, outputs, strict=True)]
        return {"task_id": "p", "cases": cases}
    if format == "apps":
        return {"task_id": "p", "input_output": json.dumps({"inputs": inputs, "outputs": outputs})}
    tests = [{"input": a, "output": b, "testtype": "stdin"} for a, b in zip(inputs, outputs, strict=True)]
    return {
        "question_id": "p",
        "public_test_cases": json.dumps(tests),
        "private_test_cases": "[]",
        "metadata": "{}",
    }


@pytest.mark.lab("vm", "container")
@pytest.mark.parametrize("format", ["plain", pytest.param("apps", marks=pytest.mark.native)])
def test_after_random_calls_and_writes_the_next_case_observes_what_a_fresh_cell_does(lone, format):
    def grade(codes, outputs, **options):
        problem = problem_in(format, [f"{number:4} unread" for number in range(len(outputs))], outputs)
        return Job(
            lone, [problem], samples_of(problem, *codes), format=format, timeout=20 * SCALE, **options
        ).rows()

    [fresh] = grade([disturber(0, ["open"])], ["?"], isolate="cell")
    seen = fresh["failure"]["stdout"].partition(" ")[2]
    assert json.loads(seen)["memory"] is False
    count = 3 if IS_REDUCED_LAB else 8
    # Samples that are rewound lie between the others, or the job would stop trying.
    kinds = [UNDONE, UNDONE + LASTING]
    if not IS_REDUCED_LAB:
        kinds += [each for name in OUTSIDE for each in ([name], UNDONE + LASTING)]
    rows = grade(
        [disturber(*pair) for pair in enumerate(kinds)], [f"{number} {seen}" for number in range(count)]
    )
    assert [row["result"] for row in rows] == ["passed"] * len(kinds)
    assert [rewound_cases(lone, row) for row in rows] == [0 if len(names) == 1 else count for names in kinds]


@pytest.mark.native
def test_without_a_rewind_those_disturbances_show(lone):
    kinds = ["map", "duplicate", "ignore", "block", "round", "segment", "flip", "limit", "chdir", "mkdir"]
    unchanged = json.loads(lone.output(disturber(None, kinds), stdin="   0"))
    # Only a fork has another pid, and the C library may overwrite the vector register.
    assert set(unchanged) <= {"pid", "xmm15"}


# Each program echoes its input after doing something else, and is rewound or not.
PROGRAMS = {
    "pass": True,
    "import decimal, fractions; fractions.Fraction(1, 3)": True,
    "print('noise', file=__import__('sys').stderr); '\\d'": True,
    "print('wrong')": True,
    "1 / 0": True,
    "raise SystemExit(3)": True,
    "def f(:": True,
    "def f(n): return n and f(n - 1)\n__import__('sys').setrecursionlimit(10**5); f(20_000)": True,
    "def f(): f()\nf()": True,
    "held = bytearray(b'x') * (40 << 20)": True,
    "held = bytearray(b'x') * (100 << 20)": False,
    "held = bytearray(b'x') * (200 << 20)": False,
    "import os; os.wait() if __import__('posix').fork() else os._exit(0)": False,
    "import threading; thread = threading.Thread(target=int); thread.start(); thread.join()": False,
    "import os; os.close(os.open('file', os.O_CREAT | os.O_EXCL))": False,
    "import ctypes; ctypes.string_at(0)": False,
    "import time; time.sleep(0.01)": False,
    "import time; assert time.process_time() < 9": False,
    "import os; assert len([name for name in os.listdir('/proc') if name.isdigit()]) < 3": False,
    "import os; os.write(2, bytes(200_000)); os._exit(0)": False,
}
ECHO = "print(input())"


@pytest.mark.native
@pytest.mark.per_tier
@pytest.mark.parametrize("format", ["plain", "livecodebench"])
def test_every_kind_of_program_gets_the_row_that_fresh_cells_give(lone, format):
    problem = problem_in(format, ECHO_CASES, ECHO_CASES)
    codes = [code for program in PROGRAMS for code in (f"{program}\n{ECHO}", ECHO)]
    limits = {"memory_mib": 160, "output_bytes": 150_000}
    rewound, fresh = graded_both_ways(lone, problem, codes, format=format, limits=limits, timeout=20 * SCALE)
    assert_same_rows(rewound, fresh)
    assert {"accepted", "wrong_answer", "run_error", "memory_limit", "output_limit"} < {
        row["verdict"] for row in fresh
    }
    assert (
        dict(zip(PROGRAMS, (rewound_cases(lone, row) > 0 for row in rewound[::2]), strict=True)) == PROGRAMS
    )
    assert {rewound_cases(lone, row) for row in rewound[1::2]} == {len(ECHO_CASES)}
    assert {rewound_cases(lone, row) for row in fresh} == {0}


@pytest.mark.native
def test_a_case_that_loops_runs_once_and_keeps_what_it_printed(lone):
    problem = problem_in("plain", ECHO_CASES, ECHO_CASES)
    loop = "for n in range(20_010): print(end='' if n < 20_005 else 'x')\nwhile True: pass"
    rewound, fresh = graded_both_ways(
        lone, problem, [loop, ECHO], timeout=0.4 * SCALE, judge={"stop_at_failure": True}
    )
    assert_same_rows(rewound, fresh)
    assert (rewound[0]["verdict"], rewound[0]["failure"]["stdout"]) == ("time_limit", "xxxxx")
    assert [rewound_cases(lone, row) for row in rewound] == [1, len(ECHO_CASES)]


@pytest.mark.native
@pytest.mark.per_tier
def test_large_inputs_and_many_cases_take_several_requests(lone):
    inputs = [*(str(number) for number in range(300)), "x" * 400_000, "y" * 200_000, "z"]
    problem = problem_in("plain", inputs, inputs)
    [row] = Job(lone, [problem], samples_of(problem, "print(open(0).read())"), timeout=20 * SCALE).rows()
    assert (row["result"], rewound_cases(lone, row)) == ("passed", len(inputs))


def test_each_case_draws_its_own_random_numbers_and_the_answer_names_the_control(lone):
    code = "import os, random\nprint(random.random(), os.urandom(8).hex(), hasattr(os, 'seen'))\nos.seen = 1"
    answer = lone.execute(code, cases=[{"expected_stdout": ""}] * 3)
    columns = zip(*(case["stdout"].split() for case in answer["cases"]), strict=True)
    assert [len(set(column)) for column in columns] == [3, 3, 1]
    assert "rewind" in answer["enforced"]
    assert "rewind" not in lone.execute(code)["enforced"]


@pytest.mark.native
def test_a_rewound_process_has_no_restartable_sequences(lone):
    # Their handlers would run in place of the calls that a rewind injects.
    code = """import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
area = libc.pthread_self
area.restype = ctypes.c_size_t
cpu = ctypes.c_int.from_address(area() + ctypes.c_long.in_dll(libc, '__rseq_offset').value + 4).value
libc.syscall(334, ctypes.c_size_t(4096), 32, 0, 0)
print(cpu >= 0, errno.errorcode[ctypes.get_errno()])"""
    assert lone.output(code) == "True EINVAL\n"
    answer = lone.execute(code, cases=[{"expected_stdout": "False ENOSYS"}] * 2)
    assert answer["verdict"] == "accepted", answer


@pytest.mark.native
def test_a_script_that_runs_off_its_end_skips_the_interpreters_teardown(lone):
    # The teardown takes longer than ten short cases, and its last step is to call this function.
    code = "import ctypes\nctypes.pythonapi.Py_AtExit(ctypes.CDLL(None).abort)\n"
    answers = [lone.execute(code + end, cases=[{"expected_stdout": ""}] * 2) for end in ("", "exit(0)")]
    assert [answer["verdict"] for answer in answers] == ["accepted", "run_error"]


# Each is the body of the function that is tested, and is rewound or not.
BESIDE_TESTS = {
    RIGHT: True,
    WRONG: True,
    "    print('noise'); return a + b\n": True,
    "    raise KeyError(a)\n": True,
    "    return (\n": True,
    "    import json; json.calls = getattr(json, 'calls', 0) + 1; return a + b + json.calls - 1\n": True,
    "    import os; os.write(4, b'\\xff' * 9); return a + b\n": True,
    "    import os; os._exit(0)\n": False,
    "    import posix; posix.kill(-1, 0); return a + b\n": False,
    "    import glob; return a + b + len(glob.glob('/proc/[3-9]*/mem'))\n": False,
}


@pytest.mark.lab("vm")
def test_a_sample_beside_its_tests_gets_the_row_that_two_sandboxes_give(lone):
    bodies = dict(list(BESIDE_TESTS.items())[:: 3 if IS_REDUCED_LAB else 1])
    # The sample that changes a module comes twice in a row.
    codes = [code for body in bodies for code in (body, body if "json" in body else RIGHT)]
    rewound, fresh = graded_both_ways(lone, ADD, codes, timeout=20 * SCALE)
    assert_same_rows(rewound, fresh)
    assert dict(zip(bodies, (rewound_cases(lone, row) > 0 for row in rewound[::2]), strict=True)) == bodies


@pytest.mark.native
@pytest.mark.per_tier
def test_a_sample_that_loops_or_waits_beside_its_tests_is_stopped(lone):
    codes = ["    while True: pass\n", RIGHT, "    import os; os.read(3, 1)\n", RIGHT]
    rewound, fresh = graded_both_ways(lone, ADD, codes, timeout=0.4 * SCALE)
    assert_same_rows(rewound, fresh)
    assert [(row["verdict"], rewound_cases(lone, row)) for row in rewound[::2]] == [
        ("time_limit", 1),
        ("time_limit", 0),
    ]


@pytest.mark.native
def test_tests_that_do_more_than_compute_keep_a_sandbox_of_their_own(lone):
    impure = {**ADD, "task_id": "impure", "test": f"open('made', 'w')\n{ADD['test']}"}
    samples = [{"task_id": name, "completion": RIGHT} for name in ("add", "impure", "add")]
    rows = Job(lone, [ADD, impure], samples, timeout=20 * SCALE).rows()
    assert [(row["result"], rewound_cases(lone, row)) for row in rows] == [("passed", n) for n in (1, 0, 1)]
