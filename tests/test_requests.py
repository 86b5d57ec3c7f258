"""The HTTP door: keys, refusals and the API's description. None of it depends on the tier."""

import json
import re
import subprocess

import pytest

from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]


def with_file(path, **more):
    return {"code": "", "files": [{"path": path, "content": "", **more}]}


def with_files(*paths):
    return {"code": "", "files": [{"path": path, "content": ""} for path in paths]}


def with_policy(**policy):
    return {"code": "", "policy": policy}


REFUSED = {
    "no body": (b"", "invalid_json", "JSON object"),
    "cut short": (b'{"code": "x', "invalid_json", "line 1"),
    "an array": (b'["print(1)"]', "invalid_json", "JSON object"),
    "trailing text": (b'{"code": ""} x', "invalid_json", "trailing"),
    "not UTF-8": (b'{"code": "\xff"}', "invalid_json", "code point"),
    "no code": ({}, "missing_field", "`code`"),
    "code twice": (b'{"code": "1", "code": "2"}', "invalid_field", "duplicate"),
    "wrong type": ({"code": "", "args": [1]}, "invalid_field", "args[0]"),
    "unknown field": ({"code": "", "timeot": 1}, "unknown_field", "`timeot`"),
    "unknown limit": ({"code": "", "limits": {"ram": 1}}, "unknown_field", "`memory_mib`"),
    "unknown policy field": (with_policy(network={"deny": []}), "unknown_field", "`deny`"),
    "level": (with_policy(level="lax"), "invalid_field", "`strict`"),
    "a URL for a host": (with_policy(network={"allow": ["https://a.test"]}), "invalid_policy", "no scheme"),
    "many hosts": (with_policy(network={"allow": ["a.test"] * 257}), "invalid_policy", "256"),
    "no connections": (with_policy(network={"max_connections": 0}), "invalid_limit", "1 to 4096"),
    "a command line": (with_policy(commands={"allow": ["ls -l"]}), "invalid_policy", "no arguments"),
    "a missing command": (with_policy(commands={"allow": ["cobc"]}), "invalid_policy", "cobc"),
    "a relative share": (with_policy(filesystem={"read_only": ["data"]}), "invalid_policy", "absolute"),
    "a share with a mode": (with_policy(filesystem={"read_only": ["/a:ro"]}), "invalid_policy", "mode"),
    "a share in /proc": (with_policy(filesystem={"read_only": ["/a:/proc/a"]}), "invalid_policy", "/proc"),
    "the workspace blocked": (with_policy(filesystem={"blocked": ["."]}), "invalid_policy", "/workspace"),
    "Python blocked": (with_policy(filesystem={"blocked": ["/usr"]}), "invalid_policy", "`blocked`"),
    "huge field name": ({"code": "", "x" * 100_000: 1}, "unknown_field", "expected one of"),
    "language": ({"code": "", "language": "cobol\x1b"}, "unknown_language", "bash, c, cpp, go, java"),
    "image": ({"code": "", "image": "other"}, "unknown_image", "flashpan image pull"),
    "compile limit": ({"code": "", "compile": {"timeout": 0}}, "invalid_limit", "compile.timeout"),
    "tier": ({"code": "", "tier": "jail"}, "invalid_field", "`container`, `vm`"),
    "timeout": ({"code": "", "timeout": 0}, "invalid_limit", "0.001 to 3600"),
    "memory": ({"code": "", "limits": {"memory_mib": 10**6}}, "invalid_limit", "limits.memory_mib"),
    "negative": ({"code": "", "limits": {"processes": -1}}, "invalid_field", "limits.processes"),
    "dot-dot": (with_file("a/../../x"), "invalid_path", "leaves /workspace"),
    "absolute": (with_file("/etc/passwd"), "invalid_path", "leaves /workspace"),
    "NUL in a path": (with_file("a\0b"), "invalid_path", "NUL"),
    "long name": (with_file("x" * 256), "invalid_path", "too long"),
    "the code's file": (with_file("./main.py"), "invalid_path", "`code`"),
    "same path twice": (with_files("a", "./a"), "invalid_path", "twice"),
    "file as directory": (with_files("a/b", "a"), "invalid_path", "both"),
    "many files": (with_files(*map(str, range(1001))), "too_many_files", "1000"),
    "base64": (with_file("a", content="*", encoding="base64"), "invalid_field", "base64"),
    "collect outside": ({"code": "", "collect": ["../*"]}, "invalid_path", "leaves /workspace"),
    "bad glob": ({"code": "", "collect": ["[a"]}, "invalid_path", "glob"),
    "variable name": ({"code": "", "env": {"A=B": ""}}, "invalid_env", "A=B"),
    "NUL in an argument": ({"code": "", "args": ["\0"]}, "invalid_field", "NUL"),
    "huge argument": ({"code": "", "args": ["x" * (128 << 10)]}, "invalid_field", "128 KiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_refused_with_its_cause(server, case):
    body, error_code, cause = REFUSED[case]
    answer = server.request(body)
    assert (answer.status, answer.json["code"], answer.json["error_code"]) == (400, 400, error_code)
    assert cause in answer.json["message"]
    assert answer.json["message"].isprintable() and len(answer.json["message"]) < 1000


@pytest.mark.parametrize("stack_mib", [1, 64])
def test_the_largest_arguments_allowed_really_fit(server, stack_mib):
    args = ["x" * ((128 << 10) - 1), "\x01" * 60_000]
    code = "import sys; print(*map(len, sys.argv[1:]))"
    assert server.output(code, args=args, limits={"stack_mib": stack_mib}) == "131071 60000\n"


def test_nulls_a_byte_order_mark_and_the_stated_defaults_are_accepted(server):
    body = {"code": "print(1)", "stdin": None, "limits": None, "tier": "container", "image": "base"}
    assert server.request(b"\xef\xbb\xbf" + json.dumps(body).encode()).json["stdout"] == "1\n"


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(server, chunked):
    pieces = [b" " * (1 << 20)] * 65
    answer = server.request(iter(pieces) if chunked else b"".join(pieces))
    assert (answer.status, answer.json["error_code"]) == (413, "body_too_large")


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    assert server.request(headers={"X-API-Key": server.key, "Content-Length": str(10**12)}).status == 413


@pytest.mark.parametrize("headers", [{}, {"X-API-Key": ""}, {"Authorization": "Bearer wrong"}])
@pytest.mark.parametrize("method, path", [("POST", "/execute"), ("GET", "/openapi.json"), ("GET", "/other")])
def test_every_route_but_health_needs_the_key(server, headers, method, path):
    answer = server.request({"code": ""}, method, path, headers)
    assert (answer.status, answer.json["error_code"]) == (401, "unauthorized")


def test_health_needs_no_key(server):
    answer = server.request(method="GET", path="/health", headers={})
    assert (answer.status, answer.json["status"], answer.json["tier"]) == (200, "ok", "container")


def test_the_key_works_as_a_bearer_token(server):
    assert server.request({"code": ""}, headers={"Authorization": f"bearer {server.key}"}).status == 200


@pytest.mark.parametrize("method, path, status", [("GET", "/other", 404), ("GET", "/execute", 405)])
def test_a_wrong_route_gets_a_json_refusal(server, method, path, status):
    assert server.request(method=method, path=path).json["code"] == status


def test_a_request_for_a_long_lived_sandbox_never_runs_in_a_fresh_one(server):
    assert (
        server.request({"code": ""}, headers={"X-API-Key": server.key, "E2b-Sandbox-Id": "a"}).status == 502
    )


def test_a_made_key_is_private_and_survives_a_restart(target, account):
    keys = []
    for _ in range(2):
        with Server(target, "--pool", "0", account=account) as server:
            keys.append(server.key)
            assert server.key not in server.log.read_text()
    assert keys[0] == keys[1] and re.fullmatch("e2b_[0-9a-f]{40}", keys[0])
    assert (account.home / "api-key").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("env", [{}, {"FLASHPAN_API_KEY": "it's-$mine"}], ids=["made key", "given key"])
def test_the_printed_curl_line_works_as_it_stands(target, env):
    with Server(target, "--pool", "0", **env) as server:
        [line] = [line for line in server.log.read_text().splitlines() if line.startswith("curl")]
        said = subprocess.check_output(["sh", "-c", line], env={"PATH": "/usr/bin:/bin"})
    assert json.loads(said)["stdout"] == "42\n"


def test_the_description_is_valid_and_matches_real_answers(server):
    import jsonschema
    import openapi_spec_validator

    document = server.request(method="GET", path="/openapi.json").json
    openapi_spec_validator.validate(document)
    assert {"/v3/templates", "/v2/sandboxes", "/snapshots"} < set(document["paths"])
    assert {path for path in document["paths"] if not re.search("template|sandbox|snap", path)} == {
        "/execute",
        "/health",
        "/jobs",
        "/jobs/{id}",
        "/jobs/{id}/cancel",
        "/jobs/{id}/results",
        "/languages",
        "/metrics",
        "/openapi.json",
        "/receipts/{id}",
        "/receipts/{id}/trace",
        "/receipts/{id}/write-back",
        "/run_code",
        "/v1/ping",
    }

    body = {"code": r"printf '\xff' | tee out; kill -9 $$", "language": "bash", "collect": ["out"]}
    with server.stream(**body) as events:
        samples = [("StreamEvent", event) for event in events]
    samples += [
        ("ExecuteRequest", body),
        ("ExecuteResult", server.request(body).json),
        ("ErrorBody", server.request({}).json),
        ("Health", server.request(method="GET", path="/health").json),
    ]
    for name, sample in samples:
        jsonschema.validate(
            sample, {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
        )
