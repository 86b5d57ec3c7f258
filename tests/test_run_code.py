"""SandboxFusion's routes, through its own client and as verl calls them."""

import base64
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sandbox_fusion

from support.host import descendants, wait_until
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]


@pytest.fixture
def run(server):
    def run(code, language="python", **fields):
        request = sandbox_fusion.RunCodeRequest(code=code, language=language, **fields)
        return sandbox_fusion.run_code(
            request, endpoint=f"http://127.0.0.1:{server.port}/k/{server.key}", max_attempts=1
        )

    return run


def as_verl(server, code, stdin="", **fields):
    body = {
        "compile_timeout": 10,
        "run_timeout": 10,
        "code": code,
        "stdin": stdin,
        "memory_limit_MB": 1024,
        "language": "python",
        "files": {},
        "fetch_files": [],
        **fields,
    }
    return server.request(body, path=f"/k/{server.key}/run_code", headers={})


def test_the_official_client_gets_output_and_files(run):
    files = {"in/a": base64.b64encode(b"\xff").decode(), "skipped": None}
    code = "print(input()); open('b', 'wb').write(open('in/a', 'rb').read() * 2)"
    result = run(code, stdin="hi", files=files, fetch_files=["b", "absent"])
    assert (result.status, result.run_result.stdout, result.compile_result) == ("Success", "hi\n", None)
    assert result.files == {"b": base64.b64encode(b"\xff\xff").decode()}


def test_the_official_client_can_tell_every_ending(run):
    mapping = sandbox_fusion.SummaryMapping(CompileFailed="compile", RunFailed="run", RunTimeout="time")
    results = [
        run("int main() {}", "cpp", compile_timeout=60),
        run("int main( {", "cpp", compile_timeout=60),
        run("import os; os.kill(os.getpid(), 9)"),
        run("held = [b'x' * 2**20 for _ in range(9999)]"),
        run("while True: pass", run_timeout=0.3),
        run("console.log(1)", "nodejs"),
    ]
    summaries = [sandbox_fusion.summary_run_code_result(result, mapping) for result in results]
    assert summaries == ["Success", "compile", "run", "run", "time", "Success"]
    assert results[1].run_result is None and "error" in results[1].compile_result.stderr


def test_the_key_in_the_url_opens_these_routes_alone_and_reaches_no_log(server):
    def status(path, method="GET"):
        answer = server.request(method=method, path=path, headers={})
        assert server.key not in str(answer.json)
        return answer.status

    own = f"/k/{server.key}"
    assert server.request(method="GET", path=f"{own}/v1/ping", headers={}).json == "pong"
    assert [status(path) for path in ("/v1/ping", "/k/wrong/v1/ping", f"{own}x/v1/ping")] == [401] * 3
    assert [status(path) for path in (f"{own}/jobs", f"{own}/../../jobs", f"{own}/run_code")] == [
        404,
        404,
        405,
    ]
    assert status(f"{own}/run_code", "POST") == as_verl(server, "", language="cobol").status == 422
    assert server.key not in server.log.read_text() + str(server.records())


def test_at_verls_defaults_no_reward_is_wrong(target):
    def code(index):
        others = {0: "while True: pass", 1: "while True: pass", 2: "held = b'x' * (300 << 20); print(4)"}
        return others.get(index, "print(2 * int(input()))")

    def reward(index):
        # verl tries three times, but how many tries it takes depends on how busy the host is.
        answer = next(
            answer for _ in range(12) if (answer := as_verl(server, code(index), str(index))).status != 504
        )
        run = answer.json["run_result"]
        return run["status"] if run["return_code"] is None else run["stdout"] == f"{index * 2}\n"

    with Server(target, "--max-queued", "0") as server, ThreadPoolExecutor(64) as threads:
        rewards = list(threads.map(reward, range(128)))
    assert rewards == ["TimeLimitExceeded"] * 2 + [True] * 126


def test_a_request_that_cannot_be_served_in_time_gets_504(target):
    with Server(target, "--max-running", "1", "--max-queued", "0") as server:
        with server.running():
            assert server.refusal()[0] == 429
            assert as_verl(server, "", compile_timeout=0.1, run_timeout=0.1).status == 504
        assert as_verl(server, "").json["status"] == "Success"


def test_a_slow_program_is_not_starved_by_the_cases_of_a_hung_one(target):
    with Server(target, "--max-running", "4") as server:
        hung = {"code": "import time; time.sleep(99)", "language": "python", "run_timeout": 10}
        with contextlib.ExitStack() as requests:
            for _ in range(12):
                requests.enter_context(contextlib.closing(server.send(hung, path="/run_code")))
            wait_until(server.records)
            assert as_verl(server, "import time; time.sleep(1.5)").json["status"] == "Success"


def test_a_shape_that_is_asked_for_again_and_again_gets_a_pool(target):
    with Server(target, "--pool", "1") as server:

        def resting_processes_after(requests):
            for _ in range(requests):
                assert server.execute("", cases=[{"expected_stdout": ""}])["passed"]
            time.sleep(1)
            return len(descendants(server.process.pid))

        # The first request also starts the zygote that has the harness.
        assert resting_processes_after(1) == resting_processes_after(2) < resting_processes_after(1)
