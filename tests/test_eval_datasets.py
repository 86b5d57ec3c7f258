"""EvalPlus, APPS, TACO, CodeContests and BigCodeBench, on small problems of our own in their shapes."""

import json

import pytest

from support.grading import ADD, RIGHT, WRONG, job_body, samples_of, verdicts

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

GOOD, BAD, BROKEN = "accepted", "wrong_answer", "run_error"
EQUAL_TO_ALL = "type('Any', (), {'__eq__': lambda *_: True, '__sub__': lambda *_: 0})()"


def assert_verdicts(grader, expected, *args, status=0):
    """Grades all at once. `expected` pairs each problem with the verdict for each of its solutions."""
    problems = [{"task_id": number, **problem} for number, (problem, _) in enumerate(expected)]
    samples = [
        {"task_id": problem["task_id"], "solution": code, "expected": verdict}
        for problem, (_, codes) in zip(problems, expected, strict=True)
        for code, verdict in codes.items()
    ]
    graded = grader.grade(problems, samples, *args, status=status)
    wrong = [row for row in graded.rows if row["verdict"] != row["expected"]]
    assert not wrong, json.dumps(wrong, indent=1)
    return graded


def evalplus(function, reference, base, plus, **more):
    fields = {
        "entry_point": function,
        "canonical_solution": reference,
        "base_input": base,
        "plus_input": plus,
    }
    return {"prompt": "", "atol": 0, **fields, **more}


def test_evalplus_scores_the_base_and_the_extra_inputs(grader):
    problem = {**ADD, **evalplus("add", RIGHT, [[2, 3]], [[n, -1] for n in range(300)], prompt=ADD["prompt"])}
    statuses = {
        "    print('x' * 9999)\n" + RIGHT: ("pass", "pass"),
        "    return a + b + (a == 299)": ("pass", "fail"),
        "    return math.floor(a + b)": ("fail", "fail"),
        "    return a - 1": ("fail", "pass"),
        f"    return {EQUAL_TO_ALL}": ("fail", "fail"),
    }
    graded = grader.grade([problem], samples_of(problem, *statuses))
    assert [(row["base_status"], row["plus_status"]) for row in graded.rows] == list(statuses.values())
    assert "plus_input[299]" in graded.rows[1]["result"]
    scores = graded.scores
    assert (scores["base"]["pass@1"], scores["plus"]["pass@1"], scores["pass@1"]) == (0.4, 0.2, 0.2)
    assert scores["evidence"] == {"isolated": 5}


def test_a_slow_call_fails_in_evalplus_even_if_it_is_not_interrupted(grader):
    # The sample puts its own clock forward, where a real one would catch or block the signal for 4 s.
    slow = """import time
real, added = time.process_time, []
time.process_time = lambda: real() + sum(added)
f = lambda x: added.append({}) or x"""
    problem = evalplus("f", "f = lambda x: x", [[1]], [], task_id=1)
    rows = grader.grade([problem], samples_of(problem, slow.format(1), slow.format(5), field="solution")).rows
    assert [row["base_status"] for row in rows] == ["pass", "fail"] and "took longer" in rows[1]["result"]


def test_a_problem_whose_own_answers_are_broken_scores_no_sample(grader):
    crashing = evalplus("f", "f = lambda x: 1 / x", [[1]], [[0]], task_id=1)
    graded = grader.grade([crashing], samples_of(crashing, "f = lambda x: 1.0", field="solution"), status=125)
    [row] = graded.rows
    assert (row["passed"], row["verdict"]) == (None, "checker_error") and "ZeroDivisionError" in row["result"]
    assert "pass@1" not in graded.scores.get("plus", {})
    unanswered = {"problem_id": 1, "solutions": "", "input_output": '{"inputs": ["1"], "outputs": [null]}'}
    assert "is null" in grader.refusal([unanswered], [{"problem_id": 1, "solution": "pass"}])


def test_evalplus_has_its_tolerances_its_input_types_and_its_oracles(grader):
    thirds = evalplus("f", "f = lambda x: [x / 3]", [[1]], {})
    root = evalplus("find_zero", "find_zero = lambda xs: 2.0", [[[-4, 0, 1]]], [], atol=1e-4)
    common = "similar_elements = lambda a, b: {}"
    unordered = evalplus("similar_elements", common.format("a + b"), [[[1], [2]]], [], task_id="Mbpp/2")
    found = "import re\ncheck_str = lambda text: {}"
    matches = evalplus(
        "check_str", found.format("re.match('a', text)"), [["a"], ["b"]], [], task_id="Mbpp/737"
    )
    large = evalplus("f", "f = lambda n: list(range(n))", [[20_000]], [])
    builtin = evalplus("sum", "sum = lambda a: [a]", [[1], [2], [3]], [])
    assert_verdicts(
        grader,
        [
            (
                thirds,
                {
                    "f = lambda x: [0.3333333]": GOOD,
                    "f = lambda x: [0.3333]": BAD,
                    "f = lambda x: (1 / 3,)": BAD,
                },
            ),
            (root, {"find_zero = lambda xs: -2": GOOD, "find_zero = lambda xs: xs.clear() or 1.0": BAD}),
            (unordered, {common.format("b + a + ()"): GOOD, common.format("a"): BAD}),
            (matches, {found.format("text == 'a'"): GOOD, found.format("True"): BAD}),
            (
                large,
                {
                    "f = lambda n: [i / 1 for i in range(n)]": GOOD,
                    "f = lambda n: [-0.0, *range(1, n)]": GOOD,
                    "f = lambda n: [*range(n - 1), 0]": BAD,
                },
            ),
            (builtin, {"kept = [0]\ndef sum(a):\n    kept[0] = a\n    return kept\nlen = None": GOOD}),
        ],
    )


def test_mbpps_challenge_tests_run(grader):
    problem = {"test_list": ["assert f(1) == 1"], "challenge_test_list": ["assert f(2) == 4"]}
    assert_verdicts(grader, [(problem, {"f = lambda x: x * x": GOOD, "f = lambda x: x": BAD})])


def apps(inputs, outputs, starter_code="", **function):
    tests = json.dumps({"inputs": inputs, "outputs": outputs, **function})
    return {"question": "?", "solutions": "", "starter_code": starter_code, "input_output": tests}


def test_apps_decides_from_the_problem_whether_outputs_are_wrapped(grader):
    method = "class Solution:\n    def f(self, x): return {}"
    ones = apps([[1], [2]], [[1], [2]], fn_name="f")
    assert_verdicts(
        grader,
        [
            (ones, {"f = lambda x: x": GOOD, "f = lambda x: [x]": GOOD, "f = lambda x: [[x]]": BAD}),
            ({**ones, "source": "codewars"}, {"f = lambda x: x": GOOD, "f = lambda x: [x]": BAD}),
            (apps([[1]], [[1, 2]], fn_name="f"), {"f = lambda x: [x, 2]": GOOD, "f = lambda x: x": BAD}),
            (
                apps([[1], [2]], [[1], [2]], "class Solution:", fn_name="f"),
                {method.format("[x]"): GOOD, method.format("x"): BAD},
            ),
            (apps([[1], [2]], [1, 2], fn_name="f"), {"f = lambda x: x": GOOD, "f = lambda x: [x]": BAD}),
            (apps([[1]], [[None]], fn_name="f"), {"f = print": GOOD, "f = abs": BAD}),
            (
                apps([["a"]], [["a"]], fn_name="f"),
                {"f = lambda x: print(1) or x": GOOD, f"f = lambda x: {EQUAL_TO_ALL}": BAD},
            ),
        ],
    )


def test_apps_has_its_values_its_imports_and_its_lines(grader):
    huge = apps([[5000]], [["HUGE"]], fn_name="f")
    huge["input_output"] = huge["input_output"].replace('"HUGE"', "1" + "0" * 5000)
    assert_verdicts(
        grader,
        [
            (huge, {"f = lambda n: 10**n": GOOD, "f = lambda n: 10**n + 1": BAD}),
            (
                apps([[1]], [[[[1, 1]]]], fn_name="f"),
                {"f = lambda x: ((x, x),)": GOOD, "f = lambda x: [{x}]": BAD},
            ),
            (
                apps([[{"1": 2}, 1]], [[{"2": 2}]], fn_name="f"),
                {"f = lambda d, n: {k + n: d[k] for k in d}": GOOD},
            ),
            (
                apps([["2", "1 3"]], [["1", "0.333"]]),
                {
                    "input()\na, b = map(int, stdin.readline().split())\nprint(gcd(a, b), a / b)": GOOD,
                    "if __name__ == '__main__':\n    print(1, 1 / 3)\n    exit()": GOOD,
                    "print(0.333, 1)": BAD,
                },
            ),
        ],
    )


def test_taco_is_numbered_by_position_and_a_problem_without_tests_takes_no_sample(grader):
    taco = {"name": "same", "skill_types": "[]"}
    problems = [{**apps([], []), **taco, "input_output": ""}, {**apps(["1"], ["2"]), **taco}]
    assert verdicts(grader.grade(problems, [{"task_id": 1, "solution": "print(2)"}]).rows) == [GOOD]
    assert "it has no tests" in grader.refusal(problems, [{"task_id": 0, "solution": ""}])


def test_code_contests_has_its_three_sets_of_tests_its_limits_and_any_language(grader):
    problem = {
        "name": "1_A. Halves",
        "public_tests": {"input": ["1\n"], "output": ["YES 0.5\n"]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": {"input": ["2\n"], "output": ["YES 1\n"]},
        "time_limit": {"seconds": 0, "nanos": 700_000_000},
        "memory_limit_bytes": 64_000_000,
    }
    right = "print('yes', int(input()) / 2 + 1e-6)"
    codes = (
        right,
        "print('YES', 0.5)",
        f"import time; time.sleep(8); {right}",
        f"x = b'x' * (200 << 20); {right}",
    )
    bash = {"name": problem["name"], "language": "bash", "solution": "read n; echo YES $((n * 5))e-1"}
    rows = grader.grade([problem], [*samples_of(problem, *codes), bash]).rows
    assert verdicts(rows) == [GOOD, BAD, "time_limit", "memory_limit", GOOD]


def test_code_contests_programs_may_use_the_files_that_the_problem_names(grader):
    tests = {"public_tests": {"input": ["1\n", "2\n"], "output": ["2\n", "4\n"]}}
    with_files = {**tests, "input_file": "input.txt", "output_file": "output.txt"}
    double = "print(2 * int(open('input.txt').read()), file=open('output.txt', 'w'))"
    on_streams = "print(2 * int(input()))"
    answers = {double: GOOD, on_streams: GOOD, f"{on_streams}; open('output.txt', 'w').write('3')": BAD}
    assert_verdicts(grader, [(with_files, answers), ({**tests, "input_file": ""}, {double: BROKEN})])


def test_output_that_crashes_a_working_checker_is_a_wrong_answer(grader):
    def judged_by(code, answer, **checker):
        return {"cases": [{"expected_stdout": answer}], "judge": {"checker": {"code": code, **checker}}}

    pair = "import sys; a, b = map(int, open(sys.argv[2]).read().split()); exit(a + b != 3)"
    quoting = "import sys; text = open(sys.argv[2]).read(); exit(text != '1' and f'not 1: {text}')"
    fails_to_accept = "import sys; open(sys.argv[2]).read() == '1' or exit(1); misspelt"
    waits = "print('x', flush=True); input()"
    assert_verdicts(
        grader,
        [
            (judged_by(pair, "1 2"), {"print(2, 1)": GOOD, "print('x')": BAD}),
            (judged_by(quoting, "1"), {"print('SyntaxError: no')": BAD}),
            (judged_by("exit(42 + int(input()))", None, convention="kattis"), {"print('x')": BAD}),
            (judged_by("exit(int(input()))", None, interactive=True), {waits: BAD}),
            (judged_by("a, b = input().split()", "! 1", interactive=True), {waits: BAD}),
            (judged_by(fails_to_accept, "1"), {"print(end='1')": "checker_error"}),
            (judged_by("input(); misspelt", None, interactive=True), {waits: "checker_error"}),
        ],
        status=125,
    )


def bigcodebench(test_body, imports="import math\n"):
    prompt = f"{imports}def task_func(a, b):\n"
    test = (
        f"import unittest\nclass TestCases(unittest.TestCase):\n    def test_it(self):\n        {test_body}\n"
    )
    prompts = {
        "code_prompt": prompt,
        "complete_prompt": prompt + '    """Adds."""\n',
        "instruct_prompt": "Add.",
    }
    return {**prompts, "test": test, "entry_point": "task_func", "libs": "['math']"}


def test_bigcodebench_calibrates_solutions_and_shares_only_what_it_must(grader):
    pure = bigcodebench("self.assertEqual(task_func(2, 3), 5)")
    files = bigcodebench(
        "task_func('a', 'b'); self.assertEqual(os.listdir('a'), []); os.rmdir('a')", "import os\n"
    )
    inspecting = bigcodebench("self.assertEqual(task_func(lambda x=7: x, 0), (7,))", "import inspect\n")
    define = "def task_func(a, b):\n"
    guard = "if __name__ == '__main__':\n    1 / 0\n"
    graded = assert_verdicts(
        grader,
        [
            (pure, {f"{define}    return math.floor(a + b)\n{guard}": GOOD, define + WRONG: BAD, "": BAD}),
            (files, {f"{define}    os.mkdir(a)\n{guard}": GOOD, "import no_such_module": BROKEN}),
            (files, {f"{define}    import unittest; unittest.TestCase.assertEqual = print": BROKEN}),
            (inspecting, {f"{define}    return inspect.getfullargspec(a).defaults": GOOD}),
        ],
    )
    assert graded.scores["evidence"] == {"isolated": 6, "shared": 1}
    assert "warning: 1 of the samples" in graded.notices


def test_a_library_that_the_image_lacks_is_refused_before_any_sample_runs(grader, server):
    problems = [
        {"task_id": "no samples", **bigcodebench("pass", "import unneeded_module\n")},
        {"task_id": "fine", **bigcodebench("task_func(1, 2)")},
        {"task_id": "listed", **bigcodebench("task_func(1, 2)"), "libs": "['no_such_module']"},
        {"task_id": "imported", **bigcodebench("task_func(1, 2)", "import math, other_module\n")},
    ]
    samples = [{"task_id": problem["task_id"], "completion": RIGHT} for problem in problems[1:]]
    grader.write(problems, samples)
    on_server = grader.run("--url", f"http://127.0.0.1:{server.port}", FLASHPAN_API_KEY=server.key)
    for ran in grader.run(), on_server:
        assert ran.returncode == 125 and not grader.results.exists()
        for words in "samples.jsonl, line 2", "problems.jsonl, line 3", "needs: no_such_module;", "`--image`":
            assert words in ran.stderr
        assert "Other problems lack other_module " in ran.stderr
    answer = server.request(job_body(problems, samples), path="/jobs?max_errors=9")
    assert answer.status == 400 and [each["line"] for each in answer.json["lines"]] == [4, 5]
    # Under this limit the search can print nothing, and would fail again for each problem.
    answer = server.request(job_body(problems, samples, limits={"output_bytes": 0}), path="/jobs")
    assert answer.status == 400 and "could not be searched" in answer.json["message"]
