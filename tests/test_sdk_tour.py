"""One short pass through the Python package, for `scripts/test fast`. tests/sdk/ has the thorough tests."""

import flashpan as sdk
import pytest

pytestmark = [pytest.mark.only("container"), pytest.mark.native, pytest.mark.fast]


def test_the_package_runs_code_drives_a_sandbox_and_grades(server, monkeypatch):
    monkeypatch.setenv("FLASHPAN_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("FLASHPAN_API_KEY", server.key)
    assert sdk.execute("print(input())", stdin="hi").stdout == "hi\n"

    with sdk.Sandbox("base") as sandbox:
        sandbox.files.write("number", "20")
        assert sandbox.commands.run("cat number").stdout == "20"
        assert sandbox.run_code("int(open('number').read()) + 1").text == "21"
    assert not sandbox.is_running()

    problem = {"task_id": "add", "tests": "assert add(2, 3) == 5"}
    samples = [{"task_id": "add", "completion": f"add = lambda a, b: a {sign} b"} for sign in "+-"]
    assert [row["verdict"] for row in sdk.evaluate(samples, [problem]).rows] == ["accepted", "wrong_answer"]
