"""`flashpan key`, and what keeps one key from another."""

import json
import select

import pytest

from support.grading import ADD, ANYTHING, RIGHT, Job, job_body, samples_of
from support.host import wait_until
from support.images import member, tar
from support.sandboxes import Box
from support.server import Server, receive

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

NAP = {"code": "sleep 600", "language": "bash", "timeout": 600}


def listed(server):
    return {key["name"]: key for key in json.loads(server.cli("key", "list", "--json"))}


def with_ceilings(server, text):
    path = server.account.dir / "ceilings.toml"
    path.write_text(text)
    return "--ceilings", str(path)


def make_template(client, name):
    made = client.request({"name": name}, path="/v3/templates").json
    route = f"/templates/{name}/builds/{made['buildID']}"
    assert client.request({"fromImage": "small", "steps": []}, path=f"/v2{route}").status == 202
    wait_until(lambda: client.get(f"{route}/status").json["status"] == "ready")
    return route


@pytest.mark.fast
def test_a_key_works_at_once_is_stored_only_as_a_hash_and_ends_when_revoked(server):
    client = server.tenant()
    result = client.execute("print(1)")
    about = listed(server)[client.name]
    assert client.get(f"/receipts/{result['id']}").json["key"] == about["id"] and about["revoked"] is None
    assert (
        client.request(
            {"code": "", "language": "python"}, path=f"/k/{client.key}/run_code", headers={}
        ).status
        == 200
    )
    stored = [path for path in server.account.home.rglob("*") if path.is_file()]
    assert not [path for path in [*stored, server.log] if client.key[4:].encode() in path.read_bytes()]
    assert (server.account.home / "keys.json").stat().st_mode & 0o077 == 0

    server.cli("key", "revoke", client.name)
    status, _, message = client.refusal()
    assert status == 401 and "revoked" in message
    assert listed(server)[client.name]["revoked"] and server.output("print(1)") == "1\n"
    events = [record["event"] for record in server.records() if record.get("subject") == about["id"]]
    assert events == ["create", "revoke"]


@pytest.mark.parametrize(
    "args, named",
    [
        (["create", "taken"], "already"),
        (["create", "a b"], "name must be"),
        (["create", "a", "--share", "0"], "--share"),
        (["create", "a", "--ceilings", "/dev/stdin"], "timout"),
        (["revoke", "absent"], "flashpan key list"),
        (["revoke", "e2b_secret"], "not its secret"),
    ],
)
def test_a_bad_command_changes_nothing(flashpan, args, named):
    flashpan("key", "create", "taken")
    before, ran = flashpan("key", "list").stdout, flashpan("key", *args, stdin="timout = 1")
    assert (ran.returncode, ran.stdout, flashpan("key", "list").stdout) == (125, "", before)
    assert named in ran.stderr and "e2b_secret" not in ran.stderr and "taken" in before


@pytest.mark.fast
def test_no_route_shows_one_key_what_is_anothers(target, account, images):
    images.add("small", tar(member("marker")))
    with Server(target, "--pool", "0", account=account) as server:
        owner, other = server.tenant(), server.tenant()
        build = make_template(owner, "mine")
        run = owner.execute("", policy={"trace": True})["id"]
        refusal = owner.request({"cod": ""}).headers["Flashpan-Receipt"]
        job = Job(owner, [ANYTHING], samples_of(ANYTHING, "true"), image="mine", language="sh")
        box = Box(owner, templateID="mine")
        snapshot = box.control("/snapshots").json["snapshotID"]
        inside = {"E2b-Sandbox-Id": box.id}
        sandbox, on_image = f"/sandboxes/{box.id}", {"code": "", "language": "sh", "image": "mine"}
        calls = [
            *(("GET", f"/receipts/{path}") for path in (run, f"{run}/trace", refusal)),
            *(("GET", path) for path in (job.path, f"{job.path}/results", sandbox, f"{sandbox}/metrics")),
            *(("GET", path) for path in ("/v2/templates/mine", "/templates/aliases/mine", f"{build}/status")),
            *(("GET", f"/templates/mine/{what}") for what in ("tags", "builds")),
            ("GET", "/health", None, inside),
            ("POST", "/execute", on_image),
            ("POST", "/execute", {**on_image, "image": images.names()["mine"]}),
            ("POST", "/execute", {**on_image, "cases": [{"expected_stdout": ""}]}),
            ("POST", "/jobs", job_body([ADD], samples_of(ADD, RIGHT), image="mine")),
            *(("POST", "/v2/sandboxes", {"templateID": name}) for name in ("mine", snapshot)),
            ("POST", "/templates/tags", {"target": "mine", "tags": ["next"]}),
            ("PUT", f"{sandbox}/network", {}),
            ("PUT", f"{sandbox}/paused-retention", {}),
            ("POST", f"{sandbox}/timeout", {"timeout": 300}),
            *(
                ("POST", f"{sandbox}/{what}", {})
                for what in ("fork", "snapshots", "pause", "resume", "connect")
            ),
            ("POST", f"{job.path}/cancel"),
            *(("DELETE", path) for path in (job.path, sandbox, f"/templates/{snapshot}", "/templates/mine")),
        ]

        def attempt(client, method, path, body=None, headers=()):
            return client.request(body, method, path, {"X-API-Key": client.key, **dict(headers)})

        for path in ("/jobs", "/v2/sandboxes", "/snapshots", "/v2/templates"):
            seen = [client.get(path).json for client in (owner, other, server)]
            assert [bool(page["jobs"] if path == "/jobs" else page) for page in seen] == [True, False, False]
        digest = images.names()["mine"][7:19]
        for call in calls:
            for answer in attempt(other, *call), attempt(server, *call):
                is_unknown = answer.status in (404, 502) or answer.json["error_code"] == "unknown_image"
                assert is_unknown and (digest not in answer.json["message"] or digest in str(call)), call
            assert attempt(owner, *call).status < 300, call


@pytest.mark.fast
def test_a_keys_ceilings_hold_on_every_route_and_for_that_key_alone(server):
    client = server.tenant(*with_ceilings(server, "limits.memory_mib = 128\npolicy.spawn = false"))
    large = {"limits": {"memory_mib": 129}}
    for path, body in [
        ("/execute", {"code": "", **large}),
        ("/run_code", {"code": "", "language": "python", "memory_limit_MB": 129}),
        ("/jobs", job_body([ADD], samples_of(ADD, RIGHT), **large)),
        ("/v2/sandboxes", {"timeout": 1, **large}),
        ("/v3/templates", {"name": "large", "memoryMB": 129}),
    ]:
        assert client.request(body, path=path).json["error_code"] == "ceiling_exceeded", path
        assert server.request(body, path=path).status < 300, path
    forking = "import os; os.fork()"
    assert [one.execute(forking)["status"] for one in (client, server)] == ["error", "ok"]
    assert [
        Job(one, [ANYTHING], samples_of(ANYTHING, "import subprocess as s; s.run('true')")).rows()[0][
            "passed"
        ]
        for one in (client, server)
    ] == [False, True]
    server.cli("key", "set", client.name, "--reset")
    assert client.execute(forking, **large)["status"] == "ok"


def test_a_key_is_kept_to_its_own_root_and_a_link_leads_it_nowhere(server, share):
    for name in ("own", "others"):
        (share / name).mkdir()
        (share / name / "file").write_text(name)
    (share / "planted").symlink_to(server.account.make_dir("outside"))
    client = server.tenant(
        *with_ceilings(server, f"policy.filesystem.read_only = ['{share}/own', '{share}/planted']")
    )

    def read(one, name):
        policy = {"filesystem": {"read_only": [f"{share}/{name}:d"]}}
        answer = one.request({"code": "cat d/file", "language": "bash", "policy": policy}).json
        return answer.get("error_code") or answer["stdout"]

    assert [read(client, name) for name in ("own", "others", "planted")] == ["own", *["ceiling_exceeded"] * 2]
    assert read(server, "others") == "others"


def test_a_rate_is_held_and_verl_is_told_to_retry(server):
    client = server.tenant("--requests-per-minute", "3")
    with Box(client) as box:
        assert [box.call("List").status, client.get("/jobs").status] == [200, 200]
        refused = client.get("/jobs")
        assert (refused.status, refused.json["error_code"], box.call("List").status) == (
            429,
            "rate_limited",
            429,
        )
        assert 1 < int(refused.headers["Retry-After"]) <= 21
        assert client.request({"code": "", "language": "python"}, path="/run_code").status == 504
        assert server.get("/jobs").status == 200
        server.cli("key", "set", client.name, "--requests-per-minute", "600")
        assert client.get("/jobs").status == 200


def test_a_key_at_its_limits_waits_or_is_refused_and_others_are_not(server):
    client = server.tenant("--max-running", "1", "--max-sandboxes", "1")
    with client.running():
        second = client.send({"code": "print(2)"})
        wait_until(lambda: server.metric("queued") == 1)
        assert server.output("print(1)") == "1\n" and server.metric("queued") == 1
    assert receive(second).json["stdout"] == "2\n"
    with Box(client), Box(server):
        refused = client.request({}, path="/v2/sandboxes")
        assert refused.status == 429 and "--max-sandboxes" in refused.json["message"]


def test_a_key_that_fills_the_queue_makes_way_for_another(target):
    with Server(target, "--pool", "0", "--max-running", "1", "--max-queued", "4") as server:
        greedy, modest = server.tenant(), server.tenant()
        with greedy.running():
            naps = {nap.sock: nap for nap in (greedy.send(NAP) for _ in range(4))}
            wait_until(lambda: server.metric("queued") == 4)
            assert greedy.refusal()[0] == 429
            quick = modest.send({"code": "print(1)"})
            [displaced], _, _ = select.select(list(naps), [], [], 20)
            assert receive(naps.pop(displaced)).status == 429
            # The greedy key still holds the only slot, and its other requests still wait.
            assert receive(quick).json["stdout"] == "1\n" and server.metric("queued") == 3
        for nap in naps.values():
            nap.close()


def test_revoking_stops_what_a_key_runs_and_purging_deletes_what_it_stored(target, account, images):
    images.add("small", tar(member("marker")))
    with Server(target, "--pool", "0", account=account) as server:
        client, bystander = server.tenant(), Box(server, templateID="small")
        make_template(client, "mine")
        running, paused = Box(client, templateID="small"), Box(client, templateID="small")
        paused.control("/snapshots")
        paused.pause()
        Job(client, [ANYTHING], samples_of(ANYTHING, "import time; time.sleep(600)"), timeout=600)
        assert (running.call("List").status, server.metric("jobs_running")) == (200, 1)

        def stored():
            shelves = [
                len(list((account.home / name).iterdir())) for name in ("jobs", "sandboxes", "snapshots")
            ]
            return [*shelves, "mine" in images.names()]

        server.cli("key", "revoke", client.name)
        assert running.call("List").status == 502
        wait_until(lambda: (server.metric("jobs_running"), server.metric("sandboxes", "running")) == (0, 1))
        wait_until(lambda: stored() == [1, 2, 1, True])
        server.cli("key", "revoke", client.name, "--purge")
        wait_until(lambda: stored() == [0, 0, 0, False])
        assert bystander.call("List").status == 200


def test_a_damaged_list_of_keys_lets_none_of_them_in_and_loses_nothing(server):
    client, path = server.tenant(), server.account.home / "keys.json"
    job, whole = Job(client, [ADD], samples_of(ADD, RIGHT)), path.read_text()
    for damage in lambda: path.write_text(whole[:50]), path.unlink:
        damage()
        assert client.refusal()[:2] == (503, "keys_unavailable")
        assert (server.output("print(1)"), server.get(job.path).status) == ("1\n", 404)
    path.write_text(whole)
    assert job.rows()[0]["passed"]

    later = server.tenant()
    box = Box(later)
    assert box.call("List").status == 200
    path.write_text(whole)
    assert (later.refusal()[0], box.call("List").status) == (401, 502) and listed(server)["lost"]["revoked"]


def test_new_ceilings_bind_a_running_job(server):
    client = server.tenant()
    samples = samples_of(ANYTHING, *["import subprocess as s; s.run(['sleep', '0.2'])"] * 60)
    job = Job(client, [ANYTHING], samples)
    job.wait_for(1)
    server.cli("key", "set", client.name, *with_ceilings(server, "policy.spawn = false"))
    rows = job.rows()
    assert (rows[0]["passed"], rows[-1]["passed"]) == (True, False)


def test_new_ceilings_bind_a_sandbox_that_resumes(server):
    client = server.tenant()
    with Box(client, root=False) as plain, Box(client) as rooted:
        plain.sh("echo 1 >/workspace/secret")
        for box in plain, rooted:
            box.pause()
        assert plain.resume() and plain.sh("cat /workspace/secret") == "1\n"
        plain.pause()
        blocked = with_ceilings(server, "policy.filesystem.blocked = ['/workspace/secret']")
        server.cli("key", "set", client.name, *blocked)
        assert not plain.resume() and plain.sh("cat /workspace/secret 2>/dev/null; true") == ""
        assert "has root" in rooted.control("/connect").json["message"]
        server.cli("key", "set", client.name, "--reset")
        assert rooted.resume()


def test_a_key_that_reads_no_answers_is_held_to_its_share_of_memory(server):
    client, flood = server.tenant("--share", "1"), {"code": "print('x' * 15_000_000)"}
    unread = []
    while client.refusal("print(1)")[0] == 200:
        assert len(unread) < 8
        unread.append(client.send(flood))
        select.select([unread[-1].sock], [], [], 20)
    assert client.refusal("print(1)")[:2] == (429, "overloaded") and server.output("print(1)") == "1\n"
    assert all(receive(one).status == 200 for one in unread)
    wait_until(lambda: client.refusal("print(1)")[0] == 200)
