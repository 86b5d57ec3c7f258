"""Public benchmarks with known results, from the directory that FLASHPAN_TEST_DATA names."""

import gzip
import itertools
import json
import os
from pathlib import Path

import pytest

from support.host import IN_LAB, SCALE
from support.replies import replies
from support.rewinding import assert_same_rows

DATA = Path(os.environ.get("FLASHPAN_TEST_DATA", ""))
HUMAN_EVAL = "humaneval/HumanEval.jsonl.gz"
# Emulation is too slow for a benchmark's own timeout.
PATIENCE = ["--timeout", str(3 * SCALE)] if IN_LAB else []

pytestmark = [
    pytest.mark.skipif(not DATA.name, reason="FLASHPAN_TEST_DATA is not set; see docs/testing.md"),
    pytest.mark.only("container", "vm"),
]


def load(name):
    content = (DATA / name).read_bytes()
    text = gzip.decompress(content) if name.endswith(".gz") else content
    return json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]


def failed_references(grader, name, reference, field, *args):
    samples = [{"task_id": row["task_id"], field: row[reference]} for row in load(name)]
    rows = grader.grade((DATA / name).read_bytes(), samples, *args).rows
    return len(rows), {row["task_id"]: row["verdict"] for row in rows if not row["passed"]}


def test_every_human_eval_reference_passes(grader):
    assert failed_references(grader, HUMAN_EVAL, "canonical_solution", "completion", *PATIENCE) == (164, {})


def test_a_models_samples_get_the_reference_harnesss_verdicts(grader):
    rows = grader.grade(load(HUMAN_EVAL), load("model-samples/samples.jsonl"), *PATIENCE).rows
    expected = load("model-samples/expected.jsonl")
    assert [(row["task_id"], row["passed"]) for row in rows] == [
        (row["task_id"], row["passed"]) for row in expected
    ]


@pytest.mark.native
def test_human_evals_example_has_its_published_scores(grader):
    files = [load(f"humaneval/example_{name}.jsonl") for name in ("problem", "samples")]
    scores = grader.grade(*files, "--k", "1,2").scores
    assert (scores["pass@1"], scores["pass@2"]) == pytest.approx((0.5, 0.8))


@pytest.mark.native
def test_every_mbpp_reference_passes(grader):
    assert failed_references(grader, "mbpp/sanitized-mbpp.json", "code", "solution") == (427, {})


# docs/eval.md says why these fail, and why Go/95 may.
EXCEPTIONS = {
    "python": {},
    "cpp": {},
    "java": {},
    "go": {},
    "rust": {},
    "js": {"JavaScript/112": "wrong_answer", "JavaScript/155": "wrong_answer", "JavaScript/162": "run_error"},
}


@pytest.mark.native
@pytest.mark.parametrize("language", EXCEPTIONS)
def test_humaneval_x_references_pass(grader, language):
    found = failed_references(
        grader, f"humaneval-x/humaneval_{language}.jsonl.gz", "canonical_solution", "generation"
    )
    found[1].pop("Go/95", None)
    assert found == (164, EXCEPTIONS[language])


@pytest.mark.native
@pytest.mark.parametrize("language", EXCEPTIONS)
def test_humaneval_x_references_pass_as_chat_replies(grader, language):
    problems = load(f"humaneval-x/humaneval_{language}.jsonl.gz")
    # A unit test checks the text of every reply, since running them all takes hours.
    if language != "python":
        problems = [problems[number] for number in (0, 10, 38, 50, 65, 162)]
    samples = [
        {"task_id": row["task_id"], "wrapping": wrapping, "completion": reply}
        for row in problems
        for wrapping, reply in replies(language, row, row["canonical_solution"]).items()
        if row["task_id"] not in EXCEPTIONS[language]
    ]
    rows = grader.grade(problems, samples, "--extract").rows
    assert [(row["task_id"], row["wrapping"], row["result"]) for row in rows if not row["passed"]] == []


@pytest.mark.native
@pytest.mark.parametrize("name, count", [("HumanEvalPlus", 164), ("MbppPlus", 378)])
def test_every_evalplus_reference_passes(grader, name, count):
    assert failed_references(grader, f"evalplus/{name}.jsonl.gz", "canonical_solution", "completion") == (
        count,
        {},
    )


@pytest.mark.native
def test_a_models_samples_get_the_evalplus_packages_statuses(grader):
    problems = (DATA / "evalplus/HumanEvalPlus.jsonl.gz").read_bytes()
    graded = grader.grade(problems, load("model-samples/samples.jsonl"))
    statuses = [
        {name: row[name] for name in ("task_id", "base_status", "plus_status")} for row in graded.rows
    ]
    assert statuses == load("evalplus/model-samples-expected.jsonl")
    assert graded.scores["evidence"] == {"isolated": 164}


def references(name, reference, field):
    return [{"task_id": row["task_id"], field: row[reference]} for row in load(name)]


def shifted(samples, field):
    """Returns samples that each have the next problem's code, and so fail in many ways."""
    return [{**row, field: other[field]} for row, other in itertools.pairwise(samples)]


@pytest.mark.native
@pytest.mark.parametrize(
    "name, reference, field",
    [
        (HUMAN_EVAL, "canonical_solution", "completion"),
        ("mbpp/sanitized-mbpp.json", "code", "solution"),
        ("humaneval-x/humaneval_python.jsonl.gz", "canonical_solution", "generation"),
    ],
)
def test_rewound_samples_get_the_rows_that_fresh_cells_give(grader, name, reference, field):
    samples = references(name, reference, field)
    samples += shifted(samples, field) + (load("model-samples/samples.jsonl") if name == HUMAN_EVAL else [])
    rewound = grader.grade((DATA / name).read_bytes(), samples).rows
    grader.results.unlink()
    assert_same_rows(rewound, grader.grade((DATA / name).read_bytes(), samples, "--isolate", "cell").rows)
