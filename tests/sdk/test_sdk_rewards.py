"""The reward functions, against a real server. `tests/trainers/` has them inside TRL and verl."""

import asyncio
import importlib.util
import json
import pickle

import flashpan as sdk
import pytest
from flashpan import _reward_grader, reward

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

ADD = {"task_id": "add", "tests": "assert add(2, 3) == 5"}
DOUBLING = {"inputs": ["0", "2"], "outputs": ["0", "4"]}
DOUBLE = "print(2 * int(input()))"
EQUAL_TO_ANYTHING = "type('Any', (), {'__eq__': lambda *_: True})()"
HELPER = "import math\n\n\ndef twice(x):\n    return 2 * x\n\n\n"
STUB = HELPER + 'def quadruple(x):\n    """Returns four times x."""\n'


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```"


def chat(text):
    return [{"role": "system", "content": "You're a coder."}, {"role": "user", "content": text}]


def as_trl(function, completions, rows):
    """Calls a reward as TRL does: by columns, with None where a row lacks one."""
    names = {name for row in rows for name in row}
    columns = {name: [row.get(name) for row in rows] for name in names}
    return function(completions=completions, trainer_state=object(), log_metric=print, **columns)


@pytest.fixture(autouse=True)
def configured(server, monkeypatch):
    monkeypatch.setenv("FLASHPAN_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("FLASHPAN_API_KEY", server.key)


@pytest.fixture
def jobs(monkeypatch):
    """The problems of each job that is sent."""
    sent = []
    grade_as_job = _reward_grader.grade_as_job

    def recorded(io, samples, problems, *args, **kwargs):
        sent.append(problems)
        return grade_as_job(io, samples, problems, *args, **kwargs)

    monkeypatch.setattr(_reward_grader, "grade_as_job", recorded)
    return sent


def test_the_reward_takes_what_trl_passes():
    completions = [
        [{"role": "assistant", "content": fenced("add = lambda a, b: a + b")}],
        "no code \ud800",
        fenced("print(2 * int(input()))"),
        "    return 1\n",
        fenced("def one():\n    return 1"),
    ]
    check = "def check(f):\n    assert f() == 1"
    rewards = pickle.loads(pickle.dumps(sdk.code_reward))(
        prompts=["", "", "", 'def one():\n    """One."""\n', "Write `def one()`, please."],
        completions=completions,
        completion_ids=[[1]] * 5,
        trainer_state=object(),
        solution=["a reference"] * 5,
        tests=[ADD["tests"], ADD["tests"], None, None, None],
        cases=[None, None, [{"stdin": "2", "expected_stdout": "4"}], None, None],
        test=[None, None, None, check, check],
        entry_point=[None, None, None, "one", "one"],
    )
    assert (rewards, sdk.code_reward.__name__) == ([1.0, 0.0, 1.0, 1.0, 1.0], "code_reward")


def test_the_reward_takes_what_verl_passes():
    spec = importlib.util.spec_from_file_location("custom_module", reward.__file__)
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    half = {"solution_str": fenced("print(input())"), "ground_truth": json.dumps(DOUBLING)}
    assert loaded.compute_score(data_source="taco", extra_info={}, reward_router_address=None, **half) == 0.5
    solutions = [half["solution_str"], fenced("print(2 * int(input()))")]
    batch = reward.compute_score_batch_async(["taco"] * 2, solutions, [DOUBLING] * 2, partial=False)
    assert asyncio.run(batch) == [0.0, 1.0]


def test_the_reward_raises_when_grading_fails():
    def judged_by(checker):
        problem = {"cases": [{"expected_stdout": ""}], "judge": {"checker": {"code": checker}}}
        return sdk.CodeReward("problem")(completions=["pass"], problem=[problem])

    assert judged_by("exit(1)") == [0.0]
    with pytest.raises(sdk.GradingException, match="not be graded: the checker failed"):
        judged_by("exit(3)")


def test_the_reward_takes_no_bare_answer_for_tests():
    with pytest.raises(sdk.InvalidArgumentException, match="must be a dict"):
        sdk.compute_score("gsm8k", "anything", "42")
    with pytest.raises(sdk.InvalidArgumentException, match="no tests"):
        sdk.code_reward(completions=["pass"], answer=["42"])


def test_a_problems_settings_apply_in_any_format():
    one = {"inputs": [""], "outputs": ["1"]}
    check = {"entry_point": "f", "test": "def check(f):\n    assert f() == 1"}
    sleepy = "import time; time.sleep(1); print(1); f = lambda: 1"
    greedy = "b'x' * (200 << 20); print(1)"
    trials = [
        (sleepy, {"cases": [{"expected_stdout": "1"}]}, {"timeout": 0.2}),
        (sleepy, check, {"timeout": 0.2}),
        (greedy, {"ground_truth": json.dumps(one)}, {"memory_mib": 64.0}),
        ("import os; print(len(os.listdir()))", one, {"files": {"a": "", "another row's": None}}),
        ("print(' 1')", {"reward_model": {"ground_truth": one}}, {"judge": '{"compare": "tokens"}'}),
    ]
    completions = [code for code, _, _ in trials]
    unset = [problem | {"timeout": 30} for _, problem, _ in trials]
    rows = unset + [problem | settings for _, problem, settings in trials]
    assert as_trl(sdk.code_reward, completions * 2, rows) == [1, 1, 1, 1, 0] + [0, 0, 0, 0, 1]


def test_a_column_that_is_not_json_matters_only_if_the_format_reads_it(caplog):
    rows = [ADD | {"image": object()}, ADD | {"files": {"data": b"\xff"}}]
    assert as_trl(sdk.code_reward, ["add = lambda a, b: a + b"] * 2, rows) == [1, None]
    assert "could not be sent as JSON: files" in caplog.text


def test_adjacent_rows_share_a_problem_only_if_they_are_the_same_data(jobs):
    outputs = [1, 1, True, 1.0, "1"]
    problems = [{"fn_name": "f", "inputs": [[0]], "outputs": [[each]]} for each in outputs]
    reward.score([fenced("def f(_):\n    return 1")] * len(outputs), problems)
    assert [json.dumps(sent["outputs"]) for sent in jobs[0]] == ["[[1]]", "[[true]]", "[[1.0]]", '[["1"]]']


def test_problems_keep_their_ids_and_may_share_one():
    prompt = 'def one():\n    """One."""\n'
    x = {"task_id": "Python/0", "prompts": prompt, "declaration": "def one():\n"}
    multipl_e = {"name": "one", "language": "py", "prompts": prompt, "stop_tokens": ["\ndef"]}
    rows = [x | {"test": "assert one() == 1"}, x | {"test": "assert one() == 2"}]
    rows.append(multipl_e | {"tests": "assert one() == 1"})
    assert as_trl(sdk.code_reward, ["    return 1\n"] * 3, rows) == [1, 0, 1]


@pytest.mark.parametrize(
    "problem",
    [
        {"entry_point": "quadruple", "test": "def check(f):\n    assert f(3) == twice(6)"},
        {"tests": "assert quadruple(3) == twice(6)"},
    ],
    ids=["human-eval", "plain"],
)
def test_the_prompts_helpers_are_found_in_a_chat_and_cannot_be_replaced(problem):
    prompts = [
        chat(STUB),
        chat(f"Don't explain.\n```python\n{STUB}\nprint(quadruple(input()))\n```\nThat's all:"),
        chat([{"type": "text", "text": f"Complete this: {STUB}Thanks"}]),
        f"Given\n```\n{HELPER}```\nwrite\n```\ndef quadruple(x):\n```",
    ]
    right = fenced("def quadruple(x):\n    return math.floor(twice(twice(x)))")
    forged = fenced("def twice(x):\n    return 0\ndef quadruple(x):\n    return 0")
    rows = [problem | {"prompts": prompt} for prompt in prompts]
    assert as_trl(sdk.code_reward, [right] * 4 + [forged], [*rows, rows[0]]) == [1, 1, 1, 1, 0]


def test_the_code_prompt_is_found_in_another_column_but_no_solution_is():
    problem = {"entry_point": "quadruple", "test": "def check(f):\n    assert f(3) == 12"}
    solution = STUB + "    return 4 * x\n"
    uses_helper = "def quadruple(x):\n    return twice(twice(x))"
    rows = [
        problem | {"prompts": chat("Write quadruple."), "starter": STUB},
        problem | {"prompts": chat("Write quadruple."), "reference": solution},
        problem | {"prompts": chat(f"Tidy this:\n```python\n{solution}```")},
        {"tests": "assert quadruple(3) == 12", "prompts": solution},
    ]
    assert as_trl(sdk.code_reward, [uses_helper, uses_helper, "pass", "pass"], rows) == [1, 0, 0, 0]


def test_partial_counts_assertions_and_a_forgery_earns_nothing():
    assertions = ["assert f(1) == 2", "assert f(0) == 0", "assert f(2) == 4", "assert f(3) == 6"]
    problems = [{"test_list": assertions}, {"tests": "\n".join(assertions)}, {"assert_case": assertions}]
    completions = [f"f = lambda x: {value}" for value in ("2 * x", "x", EQUAL_TO_ANYTHING) for _ in problems]
    assert reward.score(completions, problems * 3, partial=True) == [1] * 3 + [0.25] * 3 + [0] * 3
    assert reward.score(completions[3:6], problems) == [0] * 3


def test_evalplus_rows_earn_a_share_for_each_set_that_has_inputs(caplog):
    problem = {
        "entry_point": "quadruple",
        "canonical_solution": "    return twice(twice(x))\n",
        "base_input": [[1]],
        "plus_input": [[2]],
        "prompts": chat(fenced(STUB)),
    }
    right, weak = "def quadruple(x):\n    return 4 * x", "def quadruple(x):\n    return 4"
    trials = [
        (right, {}, 1),
        (weak, {}, 0.5),
        (" ", {}, 0),
        (weak, {"base_input": [[2]], "plus_input": {}}, 0),
        (right, {"prompts": chat("Write quadruple.")}, None),
        (right, {"prompts": chat(fenced("def quadruple(x):"))}, None),
    ]
    completions, changes, expected = zip(*trials, strict=True)
    rows = [problem | change for change in changes]
    assert as_trl(sdk.CodeReward(partial=True), completions, rows) == list(expected)
    assert "needs quadruple," in caplog.text and "needs twice," in caplog.text


def test_apps_rows_keep_what_decides_how_their_outputs_compare():
    tests = {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [2]]}
    answers = [f"class Solution:\n    def f(self, x): return {value}" for value in ("[x]", "x")]
    verl = {"reward_model": {"ground_truth": json.dumps(tests)}}
    rows = [verl | {"prompts": chat(text)} for text in ("Write class Solution.", "Write f.") for _ in answers]
    assert as_trl(sdk.code_reward, answers * 2, rows) == [1, 0, 1, 1]
    assert reward.score(answers, [tests | {"source": "leetcode"}] * 2) == [1, 0]
    rows = [{"input_output": json.dumps(tests), "starter_code": "class Solution:"}] * 2
    rows.append({"input_output": json.dumps({"inputs": [""], "outputs": ["0.333333"]}), "solutions": "[]"})
    assert as_trl(sdk.CodeReward("input_output"), [*answers, "print(1 / 3)"], rows) == [1, 0, 1]


def test_shared_tests_raise_unless_they_are_allowed():
    problem = {"task_id": "source", "tests": "import inspect\nassert 'return' in inspect.getsource(f)"}
    code = "def f():\n    return 1"
    with pytest.raises(sdk.GradingException, match="'source' has `shared`.* because its tests.*allow_shared"):
        reward.score([code, DOUBLE], [problem, DOUBLING])
    with pytest.raises(sdk.InvalidArgumentException, match="True or False"):
        sdk.compute_score("any", code, problem, allow_shared="false")
    assert sdk.compute_score("any", code, problem, allow_shared=True) == 1
    assert sdk.CodeReward("problem", allow_shared=True)(completions=[code], problem=[problem]) == [1]


def test_a_sample_has_a_time_budget_over_its_cases(jobs):
    endless = "if input() == '1':\n    import time; time.sleep(600)"
    problem = {"inputs": ["0", "1", "0", "0"], "outputs": [""] * 4, "timeout": 600}
    assert sdk.compute_score("any", endless, problem, judge={"total_timeout": 1}) == 0.25
    problems = [DOUBLING, DOUBLING | {"timeout": 300}, DOUBLING | {"judge": {"total_timeout": 50}}]
    assert reward.score([DOUBLE] * 3, problems) == [1] * 3
    assert [each["judge"]["total_timeout"] for each in jobs[-1]] == [120, 3000, 50]
    with pytest.raises(sdk.InvalidArgumentException, match="write 'judge.total_timeout'"):
        sdk.compute_score("any", endless, problem, total_timeout=1)


def test_each_bad_row_is_reported_by_itself(caplog):
    one = {"cases": [{"expected_stdout": "4"}]}
    bad = {
        "must be a dict": "{oops",
        "differ in length": {"inputs": ["1"], "outputs": []},
        "unknown language": DOUBLING | {"language": "cobol"},
        "10001 test cases": {"inputs": [""] * 10_001, "outputs": [""] * 10_001},
        "the tests do not compile": {"tests": "assert f( == 1"},
        "the checker failed": one | {"judge": {"checker": {"code": "exit(3)"}}},
        "absent": one | {"judge": {"checker": {"code": "", "image": "absent"}}},
    }
    completions = [DOUBLE, *["print(4)"] * len(bad), "print(4)"]
    assert reward.score(completions, [DOUBLING, *bad.values(), DOUBLING]) == [1, *[None] * len(bad), 0]
    for index, (reason, message) in enumerate(zip(bad, caplog.messages, strict=True), 1):
        assert f"no reward for completion {index}:" in message and reason in message


def test_many_bad_rows_cost_few_jobs_and_only_bad_rows_raise(jobs):
    bad = [{"inputs": [str(index)], "outputs": []} for index in range(200)]
    bad += [{"inputs": [str(index)], "outputs": [""], "language": "cobol"} for index in range(200)]
    assert reward.score([DOUBLE] * 401, [*bad, DOUBLING]) == [None] * 400 + [1]
    assert [len(problems) for problems in jobs] == [401, 201, 1]
    with pytest.raises(sdk.InvalidArgumentException, match="no completion of the batch.* differ in length"):
        reward.score([DOUBLE] * 400, bad)


@pytest.mark.parametrize("options", [{"image": "absent"}, {"format": "absent"}, {"language": "absent"}])
def test_a_wrong_option_is_blamed_on_no_row(jobs, options):
    with pytest.raises(sdk.InvalidArgumentException, match="absent") as refused:
        reward.score([DOUBLE] * 8, [DOUBLING] * 8, **options)
    assert "could not be graded" not in str(refused.value) and len(jobs) <= 2


def test_nothing_that_a_model_writes_leaves_it_unscored():
    failures = [
        None,
        "",
        [{"role": "assistant", "content": None, "tool_calls": []}],
        f"{DOUBLE} # \ud800",
        f"{DOUBLE} # \0",
        "```cobol\nDISPLAY 4.\n```",
        f"{DOUBLE} #" + "x" * (16 << 20),
    ]
    completions = [*failures, "\ud800 and \0 in prose\n" + fenced(DOUBLE)]
    assert reward.score(completions, [DOUBLING] * len(completions)) == [0] * len(failures) + [1]
    hidden = f"{DOUBLE} # \u202e"
    assert reward.score([hidden, DOUBLE], [DOUBLING] * 2, policy={"validate": True}) == [0, 1]
    assert sdk.compute_score("any", hidden, DOUBLING) == 1


def test_output_that_crashes_a_working_checker_scores_0():
    judge = {"checker": {"code": "import sys; exit(int(open(sys.argv[2]).read()) % 2)"}}
    with_answer = {"cases": [{"expected_stdout": "2"}], "judge": judge}
    # Only the completion that passes shows that this checker works.
    picky = {"checker": {"code": "import sys; {'four': 0}[open(sys.argv[2]).read().strip()]"}}
    without_answer = {"cases": [{"stdin": ""}], "judge": picky}
    assert sdk.compute_score("any", "print('x')", with_answer) == 0
    assert reward.score(["print('x')", "print('four')"], [without_answer] * 2) == [0, 1]


def test_an_event_loop_keeps_a_bounded_number_of_jobs(monkeypatch):
    running, counts = [], []

    async def graded(*_, **__):
        running.append(None)
        counts.append(len(running))
        await asyncio.sleep(0.05)
        running.pop()
        return sdk.Evaluation(
            {}, sdk.Progress(1), {}, [{"passed": True, "verdict": "", "evidence": "outputs"}]
        )

    async def all_at_once():
        return await asyncio.gather(*(reward.compute_score_async("any", "", DOUBLING) for _ in range(300)))

    monkeypatch.setattr(_reward_grader, "grade_as_job", graded)
    assert asyncio.run(all_at_once()) == [1] * 300 and max(counts) <= 32
