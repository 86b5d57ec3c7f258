"""Receipts, and `flashpan audit`."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.grading import ANYTHING, Job, samples_of
from support.host import BINARY, read, wait_until
from support.sandboxes import Box
from support.server import Server, receive

pytestmark = [pytest.mark.only("container"), pytest.mark.native]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def canonical(record):
    return json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def audit(home, *args):
    ran = subprocess.run(
        [BINARY, "audit", *args], env={"FLASHPAN_HOME": str(home)}, capture_output=True, text=True
    )
    return ran.returncode, ran.stdout + ran.stderr


def test_a_receipt_has_the_run_but_neither_its_code_nor_its_output(server):
    code = "import sys; print('hush' + ' words'); sys.exit('oh')"
    result = server.execute(code, timeout=2.5, policy={"spawn": False}, env={"A": "hush value"})
    receipt = server.get(f"/receipts/{result['id']}").json
    assert (receipt["kind"], receipt["key"], receipt["code_sha256"]) == (
        "run",
        f"sha256:{sha256(server.key)[:12]}",
        sha256(code),
    )
    outcome = receipt["outcome"]
    assert (outcome["status"], outcome["exit_code"]) == ("error", 1)
    assert (outcome["stdout_sha256"], outcome["stderr_sha256"]) == (sha256("hush words\n"), sha256("oh\n"))
    assert (receipt["policy"]["spawn"], receipt["limits"]["timeout_ms"]) == (False, 2500)
    log = json.dumps(server.records())
    assert result["id"] in log and "hush" not in log and server.key not in log


def test_refusals_and_cancelled_runs_are_recorded(server):
    for body, headers, key in [
        ({"code": "", "policy": {"level": "light"}}, None, True),
        ({"code": "", "args": "hush"}, None, True),
        ({}, {}, False),
    ]:
        answer = server.request(body, headers=headers)
        record = server.get(f"/receipts/{answer.headers['Flashpan-Receipt']}").json
        assert (record["kind"], record["error_code"], bool(record["key"])) == (
            "refusal",
            answer.json["error_code"],
            key,
        )
        assert "hush" not in json.dumps(record)
    with server.running():
        pass
    wait_until(lambda: server.records()[-1].get("outcome", {}).get("status") == "cancelled")


def test_a_stranger_cannot_flood_the_log(target):
    with Server(target, "--pool", "0") as server:
        assert {server.request({}, headers={}).status for _ in range(100)} == {401}
        assert len(server.records()) == 60


@pytest.mark.parametrize("id", ["0" * 32, "..%2fapi-key", "%ff", "x" * 5000])
def test_an_unknown_receipt_is_not_found(server, id):
    assert [server.get(path).json["error_code"] for path in (f"/receipts/{id}", f"/receipts/{id}/trace")] == [
        "receipt_not_found",
        "trace_not_found",
    ]


def test_one_receipt_is_verified_offline_however_it_is_laid_out(server, tmp_path):
    receipt = server.get(
        f"/receipts/{server.execute('', policy={'filesystem': {'blocked': ['é']}})['id']}"
    ).json
    key, file = audit(server.account.home, "key")[1].strip(), tmp_path / "receipt.json"
    file.write_text(json.dumps(dict(reversed(receipt.items())), indent=2))
    assert audit(tmp_path / "nowhere", "verify", file, "--public-key", key)[0] == 0
    assert (
        audit(tmp_path / "nowhere", "verify", file, "--public-key", audit(tmp_path / "other", "key")[1][:64])[
            0
        ]
        == 1
    )
    for forged in json.dumps({**receipt, "tier": "vm"}), '{"tier": "vm", ' + json.dumps(receipt)[1:]:
        file.write_text(forged)
        assert audit(tmp_path / "nowhere", "verify", file, "--public-key", key)[0] == 1


def test_a_directory_with_no_log_does_not_verify(server):
    assert audit(server.account.home, "verify", server.account.home)[0] == 125


def test_the_command_lines_refusals_are_recorded(flashpan, account):
    flashpan("run", "--tier", "vm", "-c", "", FLASHPAN_FIRECRACKER="/missing")
    flashpan("run", "--tier", "none", "--cpus", "0.5", "-c", "")
    [log] = account.home.glob("audit/*.jsonl")
    assert [json.loads(line)["error_code"] for line in log.open()] == ["tier_unavailable", "unenforceable"]


def test_the_documented_format_verifies_without_flashpan(server, tmp_path):
    server.execute("")
    *_, before, record = server.records()

    assert record["prev"] == sha256(canonical(before))
    (tmp_path / "signature").write_bytes(bytes.fromhex(record.pop("signature")))
    (tmp_path / "signed").write_text(canonical(record))
    (tmp_path / "key").write_bytes(
        bytes.fromhex("302a300506032b6570032100" + (server.account.home / "audit/public-key").read_text())
    )
    command = "openssl pkeyutl -verify -pubin -keyform DER -inkey key -rawin -in signed -sigfile signature"
    assert subprocess.run(command.split(), cwd=tmp_path, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def finished_home(target, tmp_path_factory):
    """A home whose log has six records, with a checkpoint of them."""
    home = tmp_path_factory.mktemp("finished") / "home"
    with Server(target, "--pool", "0") as server:
        for _ in range(6):
            server.execute("")
        shutil.copytree(server.account.home, home)
    (home / "checkpoint").write_text(audit(home, "checkpoint")[1])
    return home


TAMPERING = {
    "record 3 (0000000000000001.jsonl, line 3) was changed": lambda lines: [
        *lines[:2],
        lines[2].replace('"ok"', '"error"'),
        *lines[3:],
    ],
    "record 3 was removed": lambda lines: lines[:2] + lines[3:],
    "record 1 was removed": lambda lines: lines[1:],
    "record 3 was reordered": lambda lines: [*lines[:2], lines[4], lines[3], lines[2], lines[5]],
    "record 2 was reordered or repeated": lambda lines: lines[:2] + lines[1:],
    "record 5 was removed": lambda lines: lines[:4],
}


@pytest.mark.parametrize("verdict", TAMPERING)
def test_the_first_record_that_was_tampered_with_is_named(finished_home, tmp_path, verdict):
    copy = shutil.copytree(finished_home / "audit", tmp_path / "copy")
    check = (
        "verify",
        copy,
        "--public-key",
        copy / "public-key",
        "--checkpoint",
        finished_home / "checkpoint",
    )
    assert audit(tmp_path, *check)[1].startswith("ok: records 1 to 6")
    [file] = copy.glob("*.jsonl")
    file.write_text("".join(TAMPERING[verdict](file.read_text().splitlines(keepends=True))))
    code, said = audit(tmp_path, *check)
    assert code == 1 and said.startswith(f"FAILED: {verdict}"), said


def test_a_server_and_the_command_line_share_one_rotating_log_across_a_crash(target, account, flashpan):
    config = "audit = { rotate_kib = 4, keep_files = 0 }"
    with Server(target, account=account, config=config) as server, ThreadPoolExecutor(4) as pool:
        local = [pool.submit(flashpan, "run", "--tier", "process", "--json", "-c", "") for _ in range(4)]
        ids = [
            *pool.map(lambda _: server.execute("")["id"], range(20)),
            *(json.loads(run.result().stdout)["id"] for run in local),
        ]
        server.kill()
    with Server(target, "--pool", "0", account=account, config=config) as server:
        assert [server.get(f"/receipts/{id}").json["id"] for id in ids] == ids
    assert len(list(account.home.glob("audit/*.jsonl"))) > 3 and audit(account.home, "verify")[0] == 0


def test_nothing_runs_while_the_log_cannot_be_written(target):
    with Server(target, "--pool", "0") as server:
        server.execute("")
        [file] = server.account.home.glob("audit/*.jsonl")
        whole = file.read_text()
        file.write_text(whole + "damage\n")
        answers = [server.request({"code": ""}) for _ in range(2)]
        assert [(answer.status, answer.json["error_code"]) for answer in answers] == [
            (500, "audit_failed")
        ] * 2
        file.write_text(whole)
        assert server.output("print(1)") == "1\n"


def in_progress(account):
    """Returns the journals' text."""
    return "".join(read(path) for path in account.home.glob("in-progress/*"))


def lost(server):
    return [
        record
        for record in server.records()
        if "lost" in (record.get("event"), record.get("outcome", {}).get("status"))
    ]


def test_what_a_killed_server_was_doing_is_recorded_as_lost_once(target, account):
    with Server(target, "--pool", "0", account=account) as server:
        owner = server.tenant()
        key = owner.get(f"/receipts/{owner.execute('')['id']}").json["key"]
        gone, fallen_back, paused, killed = (Box(owner) for _ in range(4))
        fallen_back.pause()
        fallen_back.resume()
        paused.pause()
        killed.control("", method="DELETE")
        job = Job(owner, [ANYTHING], samples_of(ANYTHING, "import time; time.sleep(200)"), timeout=200)
        with owner.running("'private-code'"):
            wait_until(lambda: in_progress(account).count('"kind":"run"') == 2)
            assert "private-code" not in in_progress(account)
            server.cli("audit", "checkpoint")
            assert lost(server) == []
            server.kill()
    with Server(target, "--pool", "0", account=account) as server:
        owner.port = server.port
        records = lost(server)
        assert sorted(record["kind"] for record in records) == ["run", "run", "sandbox", "sandbox"]
        assert {record.get("sandbox") for record in records} == {None, gone.id, fallen_back.id}
        for record in records:
            assert record["key"] == key and owner.get(f"/receipts/{record['id']}").json == record
            assert server.get(f"/receipts/{record['id']}").status == 404
        assert owner.get(f"/receipts/{paused.id}").json["event"] == "create"
        assert fallen_back.info()["state"] == "paused"
        events = [record["event"] for record in server.records() if record.get("sandbox") == fallen_back.id]
        assert events == ["create", "pause", "resume", "lost", "roll_back"]
        assert owner.request(method="DELETE", path=job.path).status == 204
    assert audit(account.home, "checkpoint")[0] == audit(account.home, "verify")[0] == 0
    assert lost(server) == records and list(account.home.glob("in-progress/*")) == []


def test_a_running_server_records_a_killed_command_as_lost(target, account):
    code = "import time; print(flush=True); time.sleep(200)"
    command = account.command("run", "--tier", "container", "--timeout", "200", "-c", code)
    with Server(target, "--pool", "0", account=account) as server:
        with subprocess.Popen(command, env=account.env(), stdout=subprocess.PIPE) as run:
            run.stdout.readline()
            run.kill()
        [record] = wait_until(lambda: lost(server))
        assert server.get(f"/receipts/{record['id']}").json["code_sha256"] == sha256(code)
        # The next command clears up the killed one's cgroups, and records nothing more.
        server.cli("run", "--tier", "container", "-c", "")
        assert lost(server) == [record]


@contextlib.contextmanager
def lock_held(account):
    """Holds the log's lock, as a process would that was stopped while it wrote."""
    directory = os.open(account.home / "audit", os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield
    finally:
        os.close(directory)


def test_a_held_lock_fails_runs_and_nothing_else(target, account):
    with Server(target, "--pool", "0", account=account) as server:
        first, second = Box(server), Box(server)
        with lock_held(account):
            job = Job(server, [ANYTHING], samples_of(ANYTHING, "pass"))
            waiting = [server.send({"code": ""}) for _ in range(2 * os.cpu_count())]
            assert [server.get(path).status for path in ("/health", "/v2/sandboxes")] == [200, 200]
            assert "flashpan_" in server.metrics()
            for answer in map(receive, waiting):
                assert (answer.status, answer.json["error_code"]) == (500, "audit_failed")
                assert "held the lock" in answer.json["message"]
            assert first.control("", method="DELETE").status == 204
            assert job.done() == 0
        assert server.output("print(1)") == "1\n" and [row["passed"] for row in job.rows()] == [True]
        events = [record["event"] for record in server.records() if record.get("sandbox") == first.id]
        assert events == ["create", "kill"]
        with lock_held(account):
            assert server.stop() == 0
    assert audit(account.home, "checkpoint")[0] == audit(account.home, "verify")[0] == 0
    assert [record["id"] for record in lost(server)] == [second.id]
