"""How `scripts/bench` works its figures out and shows them. No test times anything."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bench.chart import PANELS
from bench.figures import Figure, compare
from bench.workloads import python_cases

pytestmark = pytest.mark.native

TIMES = {"Flashpan": [*[2.0] * 98, 7.0, 50.0], "a <b>": [4.0] * 100}


def show(figures, *flags):
    lines = "".join(json.dumps({**dataclasses.asdict(one), "met": one.met()}) + "\n" for one in figures)
    command = [sys.executable, "-m", "bench.report", *flags]
    library = Path(__file__).parent.parent / "scripts/lib"
    return subprocess.check_output(command, input=lines, text=True, cwd=library)


def test_a_miss_is_shown_with_its_percentiles():
    missed, met = (compare("work", TIMES, "times", target) for target in (0.4, 0.5))
    assert show([missed]).splitlines()[:2] == [
        "work: 0.5 times (target at most 0.4: MISSED)",
        "    Flashpan: p50 2, p99 7 ms, n=100",
    ]
    slow = Figure("rate", 2, "times", at_least=2.5)
    assert [one["met"] for one in json.loads(show([missed, met, slow], "--json"))] == [False, True, False]


def test_an_emulated_figure_is_labelled_and_has_no_absolute_time():
    text = show([Figure("work", 0.5, "times", emulated=True).with_times(TIMES)])
    assert "(emulated)" in text and "p50 0.5, p99 1.75 times the baseline's p50" in text and "ms" not in text


def test_the_chart_is_drawn_to_scale_and_only_from_a_whole_run(tmp_path):
    chart, figures = tmp_path / "chart.svg", [compare(name, TIMES, "times", 1) for name in PANELS]
    show(figures[1:], "--chart", chart)
    assert not chart.exists()
    show(figures, "--chart", chart)
    _, ours, theirs, *_ = ElementTree.parse(chart).findall("{*}rect")
    assert float(theirs.get("width")) == 2 * float(ours.get("width"))


@pytest.mark.parametrize("verdicts", [[True] * 4, [True] * 3, [True, True, True, None]])
def test_a_wrong_or_missing_verdict_ends_a_measurement(verdicts):
    def grade(verdicts):
        with python_cases(problems=4, group=1, cases=2).files() as files:
            files.results.write_text("".join(json.dumps({"passed": each}) + "\n" for each in verdicts))

    grade([True, True, True, False])
    with pytest.raises(SystemExit, match="`passed` should be False"):
        grade(verdicts)
