"""Making, finding and ending long-lived sandboxes, and who may."""

import base64
import hashlib
import json
import urllib.parse

import pytest

from support.host import wait_until
from support.sandboxes import Box, finish
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]


def refusal(server, **fields):
    answer = server.request(fields, path="/v2/sandboxes")
    return answer.status, answer.json["error_code"]


def test_bad_requests_are_refused_by_name(server):
    cases = {
        (400, "unknown_image"): [{"templateID": "nothing"}],
        (400, "invalid_timeout"): [{"timeout": 86401}],
        (400, "invalid_limit"): [{"memoryMB": 1}, {"cpuCount": 33}],
        (400, "invalid_env"): [{"envVars": {"a=b": ""}}],
        (400, "invalid_field"): [
            {"timeout": -1},
            {"metadata": {"a": "b" * 40_000}},
            {"limits": {"cpu_time": 1}},
        ],
        (400, "unsupported"): [{"volumeMounts": [{}]}, {"network": {"egressProxy": {"address": "a"}}}],
        (400, "unknown_field"): [{"polcy": {"spawn": False}}, {"Root": False}],
        (400, "unenforceable"): [{"policy": {"trace": True}}],
        (403, "ceiling_exceeded"): [{"network": {"allowOut": ["example.test"]}}],
        (403, "tier_forbidden"): [{"tier": "process"}],
    }
    for expected, requests in cases.items():
        assert [refusal(server, **fields) for fields in requests] == [expected] * len(requests)
    assert (
        server.get("/v2/sandboxes?state=asleep").status == server.get("/v2/sandboxes?limit=0").status == 400
    )


def test_each_token_opens_only_its_own_doors(server):
    with Box(server) as box, Box(server) as other:

        def status(port, path, **sent):
            headers = {"E2b-Sandbox-Id": box.id, "E2b-Sandbox-Port": port, **sent}
            return server.request(method="GET", path=path, headers=headers).status

        access, traffic = box.about["envdAccessToken"], box.about["trafficAccessToken"]
        offers = [
            {},
            {"X-Access-Token": other.about["envdAccessToken"]},
            {"E2B-Traffic-Access-Token": traffic},
        ]
        offers += [{"X-Access-Token": access}, {"X-API-Key": server.key}]
        assert [status(49983, "/health", **sent) for sent in offers] == [401, 401, 401, 204, 204]
        assert [status(49999, "/contexts", **sent) for sent in offers] == [401, 401, 200, 200, 200]
        assert [status(49999, "/execute", **sent) for sent in offers] == [401, 401, 401, 404, 404]
        assert server.request(method="GET", path="/sandboxes", headers={"X-API-Key": access}).status == 401
        inside = box.sh("env; sudo grep -as . /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true")
        listing = json.dumps([server.get("/v2/sandboxes").json, server.records()])
        assert box.id in inside and not any(
            secret in inside + listing for secret in (access, traffic, server.key)
        )


def test_a_signed_url_is_good_for_one_path_and_one_operation(server):
    with Box(server) as box:

        def status(method, signed, path, body=None, **headers):
            digest = hashlib.sha256(f"{signed}::{box.about['envdAccessToken']}".encode()).digest()
            query = {"path": path, "signature": "v1_" + base64.b64encode(digest).decode().rstrip("=")}
            return server.request(body, method, "/files?" + urllib.parse.urlencode(query), headers).status

        form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="other"\r\n\r\n1\r\n--b--\r\n'
        assert (
            status("POST", "a:write", "a", form, **{"Content-Type": "multipart/form-data; boundary=b"}) == 200
        )
        assert (box.transfer("a"), box.transfer("other")[0]) == ((200, b"1"), 404)
        assert status("GET", "a:read", "a") == 200
        assert [
            status("GET", "a:write", "a"),
            status("POST", "a:read", "a", b"2"),
            status("GET", "a:read", "b"),
        ] == [401] * 3


def test_the_operator_bounds_their_number_lifetime_and_root(target):
    with Server(
        target, "--pool", "0", config="sandboxes = {max_running = 1, max_lifetime = 2, root = false}"
    ) as server:
        assert [refusal(server, timeout=3), refusal(server, root=True)] == [
            (400, "invalid_timeout"),
            (400, "unenforceable"),
        ]
        headers = {"X-API-Key": server.key, "Idempotency-Key": "once"}
        first, again = (server.request({}, path="/sandboxes", headers=headers).json for _ in range(2))
        box = Box(server, first)
        assert (again["sandboxID"], first["root"]) == (box.id, False)
        with box.start("sleep 60") as events:
            assert refusal(server) == (429, "overloaded")
            # No extension passes the maximum.
            wait_until(lambda: box.control("/timeout", timeout=2).status == 404)
            assert "was not found" in finish(events).error["message"]
        assert server.request({}, path="/sandboxes").status == 201


def test_traffic_wakes_a_sandbox_that_paused_at_its_timeout(server):
    with Box(server, autoPause=True, autoResume={"enabled": True}) as box:
        assert box.value("kept = 41") is None
        box.control("/timeout", timeout=0)
        wait_until(lambda: box.info()["state"] == "paused")
        assert server.request(method="GET", path="/health", headers=box.headers()).status == 502
        assert (box.value("kept + 1"), box.info()["state"]) == ("42", "running")


def test_an_interpreter_that_dies_is_reported_and_replaced(server):
    with Box(server) as box:
        box.value("kept = 1")
        assert "its state is lost" in box.cell("import os; os._exit(3)")["error"]["value"]
        assert box.cell("kept")["error"]["name"] == "NameError"
        with box.open("/execute", {"code": "", "language": "r"}, port=49999) as response:
            assert response.status == 400 and b"python, javascript or bash" in response.read()
