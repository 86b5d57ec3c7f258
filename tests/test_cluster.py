"""Three nodes as one service: overflow, sandboxes, keys, images and draining."""

import base64
import concurrent.futures
import contextlib
import hashlib
import json
import random
import socket
import urllib.parse

import pytest

from support.cluster import Cluster, client
from support.grading import ANYTHING, Job, samples_of
from support.host import IS_ROOT, wait_until
from support.images import member, tar
from support.sandboxes import Box, finish
from support.server import at_once, receive

pytestmark = [
    pytest.mark.only("container"),
    pytest.mark.native,
    pytest.mark.idle,
    pytest.mark.skipif(not IS_ROOT, reason="it needs root to make network namespaces"),
]

ONLINE = {"network": {"allow": ["a.test"]}}
ECHO = """
import socket
with socket.create_server(("127.0.0.1", 8000)) as server:
    print("ready", flush=True)
    stream = server.accept()[0].makefile("rwb", 0)
    while stream.readline().strip():
        pass
    stream.write(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n")
    stream.write(stream.readline())
"""


@pytest.fixture(scope="module")
def cluster(target):
    with Cluster(target, config="ceilings.policy.network.allow = ['a.test']") as cluster:
        yield cluster


@contextlib.contextmanager
def full(node):
    wait_until(lambda: not node.metric("running"))
    with node.running(), node.running():
        assert node.metric("running") == 2
        yield


def test_runs_stay_on_a_node_with_room_and_overflow_from_one_without(cluster):
    one = cluster.nodes[0]
    assert one.made_it(one.execute("print(1)")["id"])
    with full(one):
        result = one.execute("print(input())", stdin="x" * 1_000_000)
        assert result["stdout"] == "x" * 1_000_000 + "\n" and not one.made_it(result["id"])
        assert one.get(f"/receipts/{result['id']}").json["id"] == result["id"]
        answer = one.request(
            {"code": "print(2)", "language": "python"}, path=f"/k/{one.key}/run_code", headers={}
        )
        assert answer.json["run_result"]["stdout"] == "2\n" and not one.made_it(
            answer.headers["Flashpan-Receipt"]
        )
        assert one.refusal(language="cobol")[0] == 400
        with one.running():
            assert sum(node.metric("running") for node in cluster.nodes) >= 3
        # Hanging up reaches the other node.
        wait_until(lambda: sum(node.metric("running") for node in cluster.nodes) == 2)


@pytest.mark.parametrize(
    "fields, is_rerun",
    [({}, True), ({"policy": ONLINE}, False), ({"policy": ONLINE, "rerun": True}, True)],
    ids=["offline", "online", "allowed"],
)
def test_a_run_whose_node_is_lost_is_run_again_only_if_that_is_safe(cluster, fields, is_rerun):
    one, *others = cluster.nodes
    wait_until(lambda: not any(node.metric("running") for node in others))
    before = [node.metric("pool_takes_total") for node in others]
    with full(one):
        sent = one.send({"code": "import time; time.sleep(1.5); print(1)", **fields})
        [(victim, _)] = wait_until(
            lambda: [pair for pair in zip(others, before, strict=True) if pair[0].metric("running")]
        )
        victim.kill()
        answer = receive(sent)
    [(survivor, taken)] = [pair for pair in zip(others, before, strict=True) if pair[0] is not victim]
    victim.start()
    assert survivor.metric("pool_takes_total") - taken == is_rerun
    if is_rerun:
        assert answer.json["stdout"] == "1\n"
    else:
        assert (answer.status, answer.json["error_code"]) == (502, "node_gone") and "rerun" in answer.json[
            "message"
        ]


def test_a_sandbox_is_reached_from_every_node(cluster):
    one, other, third = cluster.nodes
    with Box(one) as own:
        box, content = Box(other, own.about), random.Random(1).randbytes(5_000_000)
        assert one.made_it(box.id) and Box(third, own.about).info()["state"] == "running"
        assert box.transfer("/workspace/file", content)[0] == 200
        assert Box(third, own.about).transfer("/workspace/file") == (200, content)
        assert box.value("6 * 7") == "42"

        box.transfer("/workspace/echo.py", ECHO.encode())
        with box.start("python3 /workspace/echo.py") as events:
            # The program has not ended, so this did not wait for the whole answer.
            assert next(event for event in events if "data" in event.get("event", {}))
            with third.netns.entered():
                stream = socket.create_connection(("127.0.0.1", third.port), timeout=20).makefile("rwb", 0)
            headers = box.headers(8000, Host="a", Connection="upgrade", Upgrade="echo")
            stream.write(
                (
                    "GET / HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()) + "\r\n"
                ).encode()
            )
            assert stream.readline().startswith(b"HTTP/1.1 101")
            while stream.readline().strip():
                pass
            stream.write(b"hello\n")
            assert (stream.readline(), finish(events).code) == (b"hello\n", 0)

        digest = hashlib.sha256(f"/workspace/echo.py:read::{own.about['envdAccessToken']}".encode()).digest()
        query = {
            "path": "/workspace/echo.py",
            "signature": "v1_" + base64.b64encode(digest).decode().rstrip("="),
        }
        with contextlib.closing(
            other.send(None, "GET", "/files?" + urllib.parse.urlencode(query), {})
        ) as signed:
            assert signed.getresponse().read() == ECHO.encode()
        wrong = box.headers(**{"X-Access-Token": "wrong"})
        assert other.request({}, path="/process.Process/List", headers=wrong).status == 401


def test_lists_snapshots_and_idempotency_keys_span_the_nodes_and_no_key_sees_anothers(cluster, images):
    images.add("small", tar(member("marker")))
    cluster.nodes[0].cli("image", "import", str(images.dir / "image.tar"), "--name", "tiny")
    key = cluster.nodes[0].tenant().key
    clients = [client(node, key) for node in cluster.nodes]
    wait_until(lambda: all(one.get("/v2/templates/tiny").status == 200 for one in clients))
    boxes = [Box(one, templateID="tiny") for one in clients]
    assert [node.made_it(box.id) for node, box in zip(cluster.nodes, boxes, strict=True)] == [True] * 3

    first = clients[0].get("/v2/sandboxes?limit=2")
    rest = clients[1].get(f"/v2/sandboxes?limit=2&nextToken={first.headers['X-Next-Token']}")
    assert [about["sandboxID"] for about in first.json + rest.json] == [box.id for box in boxes[::-1]]
    assert "X-Next-Token" not in rest.headers and cluster.nodes[1].get("/v2/sandboxes").json == []
    assert cluster.nodes[1].get(f"/sandboxes/{boxes[0].id}").status == 404

    boxes[0].transfer("/workspace/kept", b"kept")
    saved = Box(clients[1], boxes[0].about).control("/snapshots", name="saved").json
    assert clients[2].get("/snapshots").json == [saved]
    boxes += [Box(clients[2], templateID=name) for name in ("saved", saved["snapshotID"])]
    assert [box.transfer("/workspace/kept") for box in boxes[3:]] == [(200, b"kept")] * 2
    assert clients[1].request(method="DELETE", path="/templates/saved").status == 204

    headers = {"X-API-Key": key, "Idempotency-Key": "one"}
    made = [one.request({}, path="/v2/sandboxes", headers=headers).json for one in clients]
    assert len({about["sandboxID"] for about in made}) == 1
    for about in [made[0], *(box.about for box in boxes)]:
        assert Box(clients[1], about).control("", method="DELETE").status == 204


def test_a_caller_is_told_when_the_node_is_gone_and_a_paused_sandbox_returns_with_it(cluster, images):
    one, other, _ = cluster.nodes
    images.add("small", tar(member("marker")))
    one.cli("image", "import", str(images.dir / "image.tar"), "--name", "lasting")
    running, paused = Box(other, Box(one).about), Box(other, Box(one, templateID="lasting").about)
    paused.transfer("/workspace/kept", b"kept")
    paused.pause()
    with running.start("echo ready; sleep 600") as events:
        next(events)
        one.kill()
        with pytest.raises(Exception, match="IncompleteRead"):
            list(events)
    for answer in running.call("List"), paused.control("/connect"):
        assert (answer.status, answer.json["error_code"]) == (502, "node_gone") and one.id in answer.json[
            "message"
        ]
    wait_until(lambda: cluster.states() == ["gone", "up", "up"])
    one.start()
    with paused:
        paused.resume()
        assert (paused.transfer("/workspace/kept"), running.control("/connect").status) == (
            (200, b"kept"),
            404,
        )


def test_keys_hold_on_every_node_and_a_node_that_is_cut_off_stops_trusting_them(cluster):
    one, other, third = cluster.nodes
    kept, doomed = one.tenant(), one.tenant()

    def statuses(tenant):
        return [client(node, tenant.key).get("/languages").status for node in cluster.nodes]

    wait_until(lambda: statuses(kept) == statuses(doomed) == [200] * 3)
    with third.cut_off():
        other.cli("key", "revoke", doomed.name)
        wait_until(lambda: statuses(doomed) == [401, 401, 503], seconds=30)
        assert (third.get("/health").json["status"], third.output("print(1)")) == ("cut_off", "1\n")
    wait_until(lambda: (statuses(kept), statuses(doomed)) == ([200] * 3, [401] * 3), seconds=40)
    wait_until(lambda: cluster.states() == ["up"] * 3)


def test_a_template_built_through_any_nodes_reaches_all_by_its_digest(cluster, images):
    one, other, third = cluster.nodes
    images.add("small", tar(member("marker")))
    one.cli("image", "import", str(images.dir / "image.tar"), "--name", "start")

    def digests(name):
        listed = [json.loads(node.cli("image", "list", "--json"))["images"] for node in cluster.nodes]
        return [{image["name"]: image["digest"] for image in images}.get(name) for images in listed]

    wait_until(lambda: all(digests("start")))
    for text in "first", "second":
        build = one.request({"name": "made"}, path="/v3/templates").json["buildID"]
        route = f"/templates/made/builds/{build}"
        offer = other.get(f"/templates/made/files/{text}").json["url"]
        place = "/" + offer.split("/", 3)[3]
        for node in cluster.nodes:
            assert node.request(tar(member("file", text)), "PUT", place, {}).status == 200
        steps = [{"type": "COPY", "args": ["file", "/file"], "filesHash": text}]
        assert third.request({"fromImage": "start", "steps": steps}, path=f"/v2{route}").status == 202
        assert wait_until(
            lambda route=route: {other.get(f"{route}/status").json["status"]} - {"building"}
        ) == {"ready"}
        # At once, with no wait for the copies.
        results = [node.execute("cat /file", language="sh", image="made") for node in cluster.nodes]
        assert [result["stdout"] for result in results] == [text] * 3
    [digest] = set(digests("made"))
    assert all((node.account.home / "images/blobs/sha256" / digest[7:]).exists() for node in cluster.nodes)
    third.cli("image", "remove", "made")
    wait_until(lambda: digests("made") == [None] * 3)


def test_two_keys_have_their_own_template_of_one_name_on_every_node(cluster, images):
    one, other, _ = cluster.nodes
    images.add("small", tar(member("marker")))
    one.cli("image", "import", str(images.dir / "image.tar"), "--name", "common")
    wait_until(lambda: all("common" in node.cli("image", "list") for node in cluster.nodes))
    keys = {"first": one.tenant().key, "second": other.tenant().key}
    for (word, key), node in zip(keys.items(), (one, other), strict=True):
        builder = client(node, key)
        wait_until(lambda key=key: all(client(at, key).get("/jobs").status == 200 for at in cluster.nodes))
        build = builder.request({"name": "same"}, path="/v3/templates").json["buildID"]
        route = f"/templates/same/builds/{build}"
        steps = {"fromImage": "common", "steps": [{"type": "ENV", "args": ["WORD", word]}]}
        assert builder.request(steps, path=f"/v2{route}").status == 202
        wait_until(lambda at=builder, route=route: at.get(f"{route}/status").json["status"] == "ready")

    def words(key):
        return {
            client(at, key).execute("echo $WORD", language="sh", image="same")["stdout"]
            for at in cluster.nodes
        }

    assert [words(key) for key in keys.values()] == [{"first\n"}, {"second\n"}]
    assert client(one, keys["first"]).request(method="DELETE", path="/templates/same").status == 204
    assert client(other, keys["first"]).refusal(language="sh", image="same")[1] == "unknown_image"
    assert words(keys["second"]) == {"second\n"}


def test_a_build_is_ready_only_once_nats_has_it_and_holds_up_no_other_key(cluster, images):
    node = cluster.nodes[0]
    images.add("small", tar(member("marker")))
    node.cli("image", "import", str(images.dir / "image.tar"), "--name", "origin")
    wait_until(lambda: all("origin" in other.cli("image", "list") for other in cluster.nodes))
    other_key = node.tenant().key
    wait_until(lambda: all(client(at, other_key).get("/jobs").status == 200 for at in cluster.nodes))
    route = f"/templates/late/builds/{node.request({'name': 'late'}, path='/v3/templates').json['buildID']}"
    steps = {"fromImage": "origin", "steps": [{"type": "ENV", "args": ["A", "b"]}]}
    with cluster.nats.refusing("OBJ_flashpan-images"):
        assert node.request(steps, path=f"/v2{route}").status == 202
        wait_until(lambda: any("late@" in other.cli("image", "list") for other in cluster.nodes))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            asking = pool.submit(node.get, f"{route}/status")
            assert all(client(at, other_key).get("/v2/templates").json == [] for at in cluster.nodes)
            assert not asking.done() and asking.result().json["status"] == "building"
    wait_until(lambda: node.get(f"{route}/status").json["status"] == "ready", seconds=60)


def test_a_joining_nodes_image_is_kept_if_the_cluster_has_another_of_its_name(cluster, images):
    one, other, _ = cluster.nodes

    def add(node, text):
        images.add("small", tar(member("marker", text)))
        return node.cli("image", "import", str(images.dir / "image.tar"), "--name", "both").split()[1]

    other.__exit__()
    own = add(other, "own")
    add(one, "shared")
    one.execute_when_ready("", language="sh", image="both")
    wait_until(lambda: "both" in cluster.nodes[2].cli("image", "list"))
    other.start()
    kept = f"both:kept-{own[7:19]}"
    wait_until(lambda: kept in one.cli("image", "list"))
    for node in one, other:
        runs = [node.execute_when_ready("cat /marker", language="sh", image=name) for name in ("both", kept)]
        assert [run["stdout"] for run in runs] == ["shared", "own"]


def test_a_key_has_no_more_connections_to_a_node_by_coming_through_others(target):
    with Cluster(target, 2, config="server.max_connections = 16") as cluster:
        holder, entry = cluster.nodes
        greedy = holder.tenant("--share", "25")
        with Box(greedy) as own, Box(holder) as others, contextlib.ExitStack() as streams:
            relayed = Box(client(entry, greedy.key), own.about)
            wait_until(lambda: relayed.server.get("/jobs").status == 200)
            for box in own, own, relayed, relayed:
                next(streams.enter_context(box.start("sleep 600")))
            assert relayed.server.get("/jobs").status == 200
            assert relayed.server.get(f"/sandboxes/{own.id}").status == 429
            assert Box(entry, others.about).sh("echo 1") == "1\n"
            streams.close()
            wait_until(lambda: relayed.server.get(f"/sandboxes/{own.id}").status == 200)


def test_a_drained_node_finishes_what_it_has_and_takes_no_more(cluster):
    one, other, _ = cluster.nodes
    with Box(one) as box:
        assert wait_until(lambda: cluster.listed()["a"]["load"]["sandboxes"] == 1)
        assert cluster.cli().splitlines()[1].split()[:4] == ["a", one.id, "up", "container"]
        assert cluster.attempt("nodes").stderr == ""
        cluster.cli("drain", "a")
        wait_until(lambda: one.get("/health").status == 503)
        before = one.graded()
        rows = Job(one, [ANYTHING], samples_of(ANYTHING, *["import time; time.sleep(0.2)"] * 12)).rows()
        with Box(one) as later:
            assert not any(
                map(one.made_it, [later.id, one.execute("")["id"], *(row["receipt_id"] for row in rows)])
            )
        assert (one.graded(), Box(other, box.about).sh("echo 1"), cluster.states()[0]) == (
            before,
            "1\n",
            "draining",
        )
    cluster.cli("drain", one.id, "--wait")
    assert (
        cluster.states()[0] == "drained" and "stop it first" in cluster.attempt("nodes", "forget", "a").stderr
    )
    cluster.cli("resume", "a")
    wait_until(lambda: one.made_it(one.execute("")["id"]))


def test_waiting_for_a_node_to_drain_fails_if_it_is_lost(cluster):
    one = cluster.nodes[0]
    # Its last report may then be of this earlier drain.
    cluster.cli("drain", "a", "--wait")
    cluster.cli("resume", "a")
    wait_until(lambda: one.get("/health").status == 200)
    with Box(one), one.cut_off():
        ran = cluster.attempt("nodes", "drain", "a", "--wait")
    cluster.cli("resume", "a")
    assert ran.returncode == 125 and "may still have work" in ran.stderr
    wait_until(lambda: cluster.states() == ["up"] * 3 and one.get("/health").status == 200)


def test_a_burst_at_one_node_is_spread_over_all(cluster):
    wait_until(lambda: not any(node.metric("running") for node in cluster.nodes))
    results = at_once(*[lambda: cluster.nodes[0].execute("import time; time.sleep(1)")] * 9)
    assert {result["id"][12:20] for result in results} == {node.id for node in cluster.nodes}
