"""Names that clients, dashboards and other nodes rely on are exactly those in `golden/`.

Each file there lists what the first release has. Add a line for a new name; never change or remove one.
"""

import re
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.grading import ANYTHING, Job, samples_of
from support.host import IS_ROOT
from support.server import Server

GOLDEN = Path(__file__).with_name("golden")

# This tier needs no image, and no name depends on the tier.
pytestmark = [pytest.mark.only("process"), pytest.mark.native]


@pytest.fixture
def assert_golden(tmp_path):
    """Compares a set of lines with `golden/NAME.txt`, and leaves them in a file if they differ."""

    def check(name, lines):
        actual = tmp_path / f"{name}.txt"
        actual.write_text("".join(f"{line}\n" for line in sorted(set(lines))))
        assert actual.read_text() == (GOLDEN / actual.name).read_text(), f"see {actual}"

    return check


def leaves(value, path=""):
    """Yields the dotted path and the value of everything in a JSON document that has no parts."""
    if isinstance(value, dict) and value:
        for name, part in value.items():
            yield from leaves(part, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value:
        for part in value:
            yield from leaves(part, f"{path}[]")
    else:
        yield path, value


def test_the_openapi_document_keeps_its_names(server, assert_golden):
    document = server.get("/openapi.json").json
    prose = re.compile(r"(?<!\.properties)\.(description|summary|examples?)\b")
    names = leaves({**document["paths"], **document["components"]})
    assert_golden("openapi", (f"{path} = {value}" for path, value in names if not prose.search(path)))


def commands_and_flags(flashpan, *command):
    """Yields a command, each of its flags, and the same for its subcommands."""
    text = flashpan(*command, "-h").stdout
    name = " ".join(["flashpan", *command])
    yield name
    for flag in re.findall(r"^ {2}(?:(-\w), | {4})(--[\w-]+)", text, re.MULTILINE):
        yield " ".join([name, *filter(None, flag)])
    for variable in re.findall(r"\[env: (\w+)", text):
        yield f"{name} ${variable}"
    for values in re.findall(r"\[possible values: ([^]]+)\]", text):
        yield f"{name} [{' '.join(values.split())}]"
    listing = re.search(r"^Commands:\n((?: .*\n)+)", text, re.MULTILINE)
    for subcommand in re.findall(r"^ {2}(\S+)", listing[1] if listing else "", re.MULTILINE):
        if subcommand != "help":
            yield from commands_and_flags(flashpan, *command, subcommand)


def test_the_command_line_keeps_its_commands_and_flags(flashpan, assert_golden):
    assert_golden("flags", commands_and_flags(flashpan))


def configuration_keys(flashpan, table=""):
    """Yields the keys in and below a table, which the error for an unknown key lists."""
    header = "[[secrets]]" if table == "secrets" else f"[{table}]" if table else ""
    ran = flashpan("doctor", config=f"{header}\nno_such_key = 1")
    if table == "languages":
        yield from configuration_keys(flashpan, "languages.NAME")
    elif expected := re.search(r"unknown field `no_such_key`, expected (.*)", ran.stderr):
        for name in re.findall(r"`(\w+)`", expected[1]):
            key = f"{table}.{name}" if table else name
            yield key
            # The keys of an environment are free, so none is unknown.
            if name != "env":
                yield from configuration_keys(flashpan, key)


def test_the_configuration_keeps_its_keys(flashpan, assert_golden):
    assert_golden("configuration", configuration_keys(flashpan))


def provoke_errors(server):
    """Yields a line for each of the errors that one bad request can cause."""
    run = {"code": ""}
    job = b'{"options": {}}\n'
    tenant = server.tenant("--max-running", "1")
    for client, method, path, body in [
        (server, "POST", "/execute", b"{"),
        (server, "POST", "/execute", {}),
        (server, "POST", "/execute", {"code": 1}),
        (server, "POST", "/execute", {**run, "no_such_field": 1}),
        (server, "POST", "/execute", {**run, "language": "no-such"}),
        (server, "POST", "/execute", {**run, "timeout": -1}),
        (server, "POST", "/execute", {**run, "env": {"=": ""}}),
        (server, "POST", "/execute", {**run, "files": [{"path": "../a", "content": ""}]}),
        (server, "POST", "/execute", {**run, "tier": "none"}),
        (server, "POST", "/execute", {**run, "policy": {"network": {"allow": ["not a host"]}}}),
        (server, "POST", "/execute", {**run, "policy": {"filesystem": {"read_only": ["/usr"]}}}),
        (server, "GET", "/execute", None),
        (server, "GET", "/no-such-route", None),
        (server, "POST", "/jobs", job),
        (server, "GET", "/jobs?limit=many", None),
        (server, "GET", f"/jobs/{'0' * 32}", None),
        (server, "GET", f"/receipts/{'0' * 32}", None),
        (server, "GET", f"/receipts/{'0' * 32}/trace", None),
        (server, "GET", f"/sandboxes/{'0' * 32}", None),
        (server, "GET", "/v2/templates/no-such", None),
        (server, "POST", "/v3/templates", {"name": "not a name"}),
        (tenant, "GET", "/metrics", None),
    ]:
        answer = client.request(body, method, path)
        yield f"{method} {path} {body}: {answer.status} {answer.json['error_code']}"
    answer = server.request(run, headers={})
    yield f"POST /execute without a key: {answer.status} {answer.json['error_code']}"


def test_errors_keep_their_codes_and_statuses(target, assert_golden):
    with Server(target, "--pool", "0") as server:
        assert_golden("errors", provoke_errors(server))


def metric_names(server):
    """Yields each metric's type, and each series with the labels that do not vary from run to run."""
    for line in server.metrics().splitlines():
        if line.startswith("# TYPE"):
            yield line
        elif not line.startswith("#"):
            yield re.sub(r'\b(key|ready|version)="[^"]*"', r"\1", line.rpartition(" ")[0])


def test_metrics_and_audit_records_keep_their_names(target, assert_golden):
    with Server(target, "--pool", "0") as server:
        policy = {"trace": True, "spawn": False, "filesystem": {"blocked": ["/etc/apt"]}}
        server.execute("import os; os.fork()", policy=policy)
        server.execute("exit 0", language="bash")
        server.execute("sleep 60", language="bash", timeout=0.2)
        server.refusal(no_such_field=1)
        server.request(headers={})
        assert_golden("metrics", metric_names(server))

        server.tenant()
        server.refusal(policy={"filesystem": {"read_only": ["/usr"]}})
        Job(server, [ANYTHING], samples_of(ANYTHING, "pass", field="code")).rows()
        fields = (f"{record['kind']} {path}" for record in server.records() for path, _ in leaves(record))
        # What is enforced depends on the host, and an empty list has a path of its own.
        assert_golden("audit", (field.removesuffix("[]") for field in fields))


def nats_names(nats):
    """Yields each stream with its subjects and consumers, with every id and number as `ID`."""
    for stream in nats.streams():
        info = nats.ask(f"STREAM.INFO.{stream}", {"subjects_filter": ">"})
        consumers = nats.ask(f"CONSUMER.LIST.{stream}", {})["consumers"]
        names = [*info["config"]["subjects"], *info["state"].get("subjects", {})]
        names += filter(None, (consumer["config"].get("durable_name") for consumer in consumers))
        for name in names:
            line = re.sub(r"(?<=\.[CM]\.)[^>]+$", "ID", f"{stream} {name}")
            yield re.sub(r"(?i)(?<![a-z0-9])([0-9a-f]{8,}|\d+)(?![a-z0-9])", "ID", line)


@pytest.mark.skipif(not IS_ROOT, reason="it needs root to make network namespaces")
def test_a_cluster_keeps_its_streams_subjects_and_metrics(target, assert_golden):
    # With `trace`, NATS logs the subjects that are not stored as well.
    with Cluster(target, 2, nats_config="trace: true") as cluster:
        node, other = cluster.nodes
        node.tenant()
        # The first is too long for one message, and the second keeps the job running.
        codes = "pass #" + "x" * 300_000, "import time; time.sleep(600)"
        job = Job(node, [ANYTHING], samples_of(ANYTHING, *codes, field="code"), timeout=600)
        job.wait_for(1)
        run = node.execute("")
        assert other.get(f"/receipts/{run['id']}").status == 200

        names = list(nats_names(cluster.nats))
        sent = re.findall(r"\[H?PUB (flashpan\.(?:node|nudge)\S*)", cluster.nats.log.read_text())
        names += [re.sub(r"[0-9a-f]{8,}", "ID", subject) for subject in sent]
        names += [name for name in metric_names(node) if re.search("flashpan_(nats|cluster)", name)]
        job.cancel()
        assert_golden("cluster", names)
