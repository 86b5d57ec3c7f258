"""What an operator sees and sets: metrics, the log, TLS, the configuration, and `doctor`."""

import http.client
import json
import ssl
import subprocess
import sys

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from support.host import REPO, wait_until
from support.sandboxes import Box
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

EXAMPLE = REPO / "packaging/flashpan.toml"


def make_certificate(folder, name="server"):
    chain, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    more = ["-addext", "basicConstraints=CA:FALSE", "-out", chain, "-keyout", key]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    return chain, key


def test_the_metrics_count_what_happened_and_all_are_in_the_manual(target):
    with (
        Server(target, "--pool", "2", config="ceilings.policy.network.allow = ['a.test']") as server,
        Box(server),
    ):
        server.output("")
        server.execute("1 / 0")
        server.execute("import os; os.fork()", policy={"spawn": False})
        lookup = "import socket; socket.gethostbyname('b.test')"
        server.execute(lookup, policy={"network": {"allow": ["a.test"]}})
        server.refusal(language="none")
        with server.running():
            assert (server.metric("running") >= 1, server.metric("memory_reserved_bytes") >= 256 << 20) == (
                True,
                True,
            )
        wait_until(lambda: (server.metric("running"), server.metric("pool_ready")) == (0, 2))
        statuses = [server.metric("runs_total", f'status="{name}"') for name in ("ok", "error", "cancelled")]
        assert statuses == [1, 3, 1]
        assert [server.metric(f"{name}_seconds_count") for name in ("queue", "start", "run")] == [4, 4, 4]
        assert all(server.metric("denials_total", f'kind="{kind}"') for kind in ("spawn", "dns"))
        assert (
            server.metric("refusals_total", "unknown_language") == server.metric("sandboxes", "running") == 1
        )
        assert server.metric("requests_total", 'route="/execute"', 'status="200"') == 5
        manual = (REPO / "docs/operations.md").read_text()
        for family in text_string_to_metric_families(server.metrics()):
            assert f"`{family.name.removeprefix('flashpan_')}" in manual


def test_only_the_operator_and_a_key_for_metrics_read_them(server):
    tenant, scraper = server.tenant(), server.tenant("--metrics")
    assert (tenant.get("/metrics").status, scraper.refusal()[:2]) == (403, (403, "key_forbidden"))
    assert server.request(method="GET", path="/metrics", headers={}).status == 401
    assert scraper.metric("build_info") == 1


def test_the_log_is_json_with_request_ids_and_holds_nothing_of_a_callers(target):
    with Server(target, "--pool", "0", "--log-format", "json", "--log-requests") as server:
        ran = server.request(
            {"code": "print('private')"}, headers={"X-API-Key": server.key, "X-Request-Id": "mine-1"}
        )
        odd = server.request(method="GET", path=f"/k/{server.key}/private", headers={"X-Request-Id": '"\t{'})
        text = server.log.read_text()
    lines = {line.get("request_id"): line for line in map(json.loads, text.splitlines())}
    line = lines[ran.headers["X-Request-Id"]]
    assert (line["request_id"], line["route"], line["status"], line["receipt"]) == (
        "mine-1",
        "/execute",
        200,
        ran.json["id"],
    )
    assert line["key"].startswith("sha256:") and line["peer"].startswith("127.0.0.1:")
    assert (
        odd.headers["X-Request-Id"].isalnum()
        and lines[odd.headers["X-Request-Id"]]["error_code"] == "not_found"
    )
    assert server.key not in text and "private" not in text


def test_tls_serves_clients_that_trust_it_and_follows_a_renewal(target, account, flashpan):
    (chain, key), renewed = make_certificate(account.dir), make_certificate(account.dir, "renewed")
    config = "server = {tls_cert = 'server.pem', tls_key = 'server.key'}"
    with Server(target, "--pool", "0", account=account, config=config) as server:

        def get(trusted, path="/health"):
            context = ssl.create_default_context(cafile=trusted)
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context, timeout=20)
            connection.request("GET", path, headers={"X-API-Key": server.key})
            return json.load(connection.getresponse())

        assert get(chain, "/templates/a/files/b")["url"].startswith("https://")
        env = {"FLASHPAN_URL": f"https://127.0.0.1:{server.port}", "SSL_CERT_FILE": str(chain)}
        assert flashpan("run", "-c", "print(1)", **env).stdout == "1\n"
        assert flashpan("sandbox", "list", **env).returncode == 0
        env |= {"FLASHPAN_API_KEY": server.key, "PYTHONPATH": str(REPO / "sdk/python")}
        for call in "execute('1')", "asyncio.run(execute_async('1'))":
            command = [sys.executable, "-c", f"import asyncio; from flashpan import *; print({call}.status)"]
            assert subprocess.check_output(command, env=env, timeout=60) == b"ok\n"
        with pytest.raises((http.client.HTTPException, OSError)):
            server.get("/health")
        with pytest.raises(ssl.SSLCertVerificationError):
            get(renewed[0])
        renewed[1].rename(key)
        assert get(chain)["status"] == "ok"
        renewed[0].rename(chain)
        assert get(chain)["status"] == "ok"


def test_the_example_configuration_is_valid_with_its_options_taken_up(flashpan, account):
    assert flashpan("serve", "--check", "--config", str(EXAMPLE)).returncode == 0
    chain, key = make_certificate(account.dir)
    for name in "api-token", "nats.creds", "cluster-secret":
        (account.dir / name).write_text("0123456789abcdef")
    lines = [
        line.removeprefix("# ") if " = " in line or "[[" in line else line
        for line in EXAMPLE.read_text().splitlines()
    ]
    text = (
        "\n".join(lines)
        .replace("/etc/flashpan/fullchain.pem", str(chain))
        .replace("/etc/flashpan/privkey.pem", str(key))
        .replace("/etc/flashpan", str(account.dir))
    )
    ran = flashpan("serve", "--check", config=text.replace("/srv/datasets", "/usr"))
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    "config, named",
    [
        ("server.max_runing = 1", "max_runing"),
        ("server.max_running = 0", "server.max_running"),
        ("server.tls_cert = 'a.pem'", "--tls-key"),
        ("server = {tls_cert = 'a.pem', tls_key = 'b.key'}", "is not the key of"),
        ("server = {tls_cert = 'a.key', tls_key = 'a.key'}", "must hold certificates"),
        ("server.spare_memory_mib = 4000000000", "spare_memory_mib"),
        ("jobs.keep_days = 0", "keep_days"),
        ("cluster.nats_creds = 'lost'", "lost, which is `cluster.nats_creds`"),
        ("defaults.timeout = 9\nceilings.timeout = 1", "ceilings.timeout"),
    ],
)
def test_the_check_names_a_fault_in_the_configuration(flashpan, account, config, named):
    for name in "ab":
        make_certificate(account.dir, name)
    ran = flashpan("serve", "--check", config=config)
    assert ran.returncode == 125 and named in ran.stderr


def test_a_flag_outranks_the_file(target):
    with Server(
        target, "--max-running", "3", config="server = {max_running = 2, max_queued = 7, pool = 0}"
    ) as server:
        assert (server.metric("running_limit"), server.metric("queued_limit")) == (3, 7)


def test_doctor_says_what_a_production_host_lacks(flashpan, account):
    def problems(config):
        ran = flashpan("doctor", "--production", "--json", config=config)
        found = {check["name"] for check in json.loads(ran.stdout)["production"] if check["problem"]}
        assert ran.returncode == bool(found)
        return found & {"tls", "ceilings", "audit", "home", "config"}

    account.home.chmod(0o755)
    careless = "server.listen = '0.0.0.0:1'\naudit.enabled = false\njobs.keep_days = 0"
    assert problems(careless) == {"tls", "ceilings", "audit", "home", "config"}
    account.home.chmod(0o700)
    assert problems(EXAMPLE.read_text()) == set()


def test_bash_completes_commands_and_flags(flashpan):
    ask = "COMP_WORDS=(flashpan key create --max-r); COMP_CWORD=3\n"
    ask += "_flashpan flashpan --max-r create; echo $COMPREPLY"
    script = flashpan("completions", "bash").stdout
    assert subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True) == "--max-running\n"
    assert all("max-running" in flashpan("completions", shell).stdout for shell in ("zsh", "fish"))
