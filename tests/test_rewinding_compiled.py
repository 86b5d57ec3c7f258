"""Compiled programs in a rewound process, against the same programs in fresh cells."""

import platform

import pytest

from support.host import SCALE
from support.rewinding import ECHO_CASES, assert_same_rows, graded_both_ways, rewound_cases
from support.server import Server

pytestmark = [
    pytest.mark.only("container"),
    pytest.mark.native,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has rewinding"),
]

HEADERS = "".join(
    f"#include <{name}.h>\n" for name in ("pthread", "stdio", "stdlib", "string", "time", "unistd")
)
# Each program has these declarations and statements, then echoes its input. It is rewound or not.
PROGRAMS = {
    ("int runs; char *kept;", "if (runs++ || kept) return 1; kept = malloc(1 << 20);"): True,
    ("volatile char big[200 << 20];", "if (big[99 << 20]++) return 1;"): True,
    (
        "int depth(int n) { volatile char pad[99] = {1}; return n ? depth(n - 1) * pad[0] : 0; }",
        "depth(20000);",
    ): True,
    ("int runs; __attribute__((constructor)) void start(void) { runs++; }", "if (runs != 1) return 1;"): True,
    ("", "return 7;"): True,
    ("", "*(volatile int *)0 = 1;"): False,
    ("", "abort();"): False,
    ("", "if (!fork()) _exit(0);"): False,
    ("void *idle(void *a) { return a; }", "pthread_t thread; pthread_create(&thread, 0, idle, 0);"): False,
    ("", 'if (!fopen("file", "wx")) return 1;'): False,
    ("", "if (clock() < 0) return 1;"): False,
    (
        "unsigned long getauxval(unsigned long); int mprotect();"
        "void early(void) { mprotect(getauxval(33), 4096, 5); }"
        '__attribute__((section(".preinit_array"))) void *p = early;'.replace("", ""),
        "",
    ): False,
    # The loader runs this before the checkpoint, so the filter must be in place by then.
    (
        "void early(void) { if (!fork()) _exit(0); }"
        '__attribute__((section(".preinit_array"))) void *p = early;',
        "",
    ): False,
}


def in_c(declarations="", statements=""):
    echo = 'char line[9]; return scanf("%8s", line) != 1 || puts(line) < 0;'
    return f"{HEADERS}{declarations}\nint main(void) {{ {statements} {echo} }}\n"


def echo_problem(language):
    return {
        "task_id": "p",
        "language": language,
        "cases": [{"stdin": a, "expected_stdout": a} for a in ECHO_CASES],
    }


@pytest.fixture(scope="module")
def lone(target):
    with Server(target, "--pool", "0", "--job-workers", "1") as server:
        yield server


def test_every_kind_of_c_program_gets_the_row_that_fresh_cells_give(lone):
    # The programs that are rewound come between the others, or the job would stop trying.
    programs = sorted(PROGRAMS, key=lambda program: list(PROGRAMS).index(program) % 5)
    rewound, fresh = graded_both_ways(
        lone, echo_problem("c"), [in_c(*each) for each in programs], timeout=20 * SCALE
    )
    assert_same_rows(rewound, fresh)
    assert dict(zip(programs, (rewound_cases(lone, row) > 0 for row in rewound), strict=True)) == PROGRAMS


@pytest.mark.parametrize(
    "language, code",
    [
        ("cpp", "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << n; }"),
        ("rust", 'fn main() { print!("{}", std::io::read_to_string(std::io::stdin()).unwrap()); }'),
    ],
)
def test_the_runtimes_of_other_languages_can_be_rewound(lone, language, code):
    answer = lone.execute(code, language=language, cases=echo_problem(language)["cases"])
    assert answer["verdict"] == "accepted"
    assert rewound_cases(lone, {"receipt_id": answer["id"]}) == len(ECHO_CASES)
