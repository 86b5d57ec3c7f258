"""What one key can make the server hold in memory, and what is left for the others."""

import base64
import contextlib
import json
import select
import socket
import struct

import pytest

from support.host import read, wait_until
from support.sandboxes import Box
from support.server import Server, receive

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

# This share is below the least that a key gets, which is 81 MiB.
SMALLEST_SHARE = ("--share", "1")


def resident_mib(server):
    return int(read(f"/proc/{server.process.pid}/status").split("RssAnon:")[1].split()[0]) >> 10


def start_message(box, sent):
    """Sends the start of a Connect message of 4 MiB, and returns the socket."""
    size = 4 << 20
    fields = box.headers(**{"Content-Type": "application/connect+json", "Content-Length": 5 + size})
    head = "".join(f"{name}: {value}\r\n" for name, value in {"Host": "a", **fields}.items())
    connection = socket.create_connection(("127.0.0.1", box.server.port))
    start = f"POST /process.Process/StreamInput HTTP/1.1\r\n{head}\r\n".encode()
    connection.sendall(start + struct.pack(">BI", 0, size) + b" " * sent)
    return connection


def test_unfinished_messages_count_against_the_owner_of_the_token(server):
    with Box(server.tenant(*SMALLEST_SHARE)) as box, Box(server.tenant()) as other:
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(start_message(box, 3 << 20)) for _ in range(30)]
            # Each takes 4 MiB with its stream's own buffers, so at most 20 fit.
            wait_until(lambda: len(select.select(streams, [], [], 0)[0]) >= 10)
            assert len(select.select(streams, [], [], 0)[0]) < 30
            assert other.sh("echo 1") == "1\n"
        wait_until(lambda: box.call("List").status == 200)


def test_watchers_are_counted_until_their_sandbox_has_gone(server):
    client = server.tenant(*SMALLEST_SHARE)
    with Box(client) as second:
        with Box(client) as first:
            answers = [box.call("CreateWatcher", path="/tmp") for box in [first] * 60 + [second] * 30]
            assert [answer.status for answer in answers] == [200] * 81 + [429] * 9
            # With its share full, the key can still keep a sandbox alive, and read and remove a watcher.
            assert client.request({"timeout": 600}, path=f"/sandboxes/{first.id}/timeout").status == 204
            for method in "GetWatcherEvents", "RemoveWatcher":
                assert first.call(method, watcherId=answers[0].json["watcherId"]).status == 200
            wait_until(lambda: second.call("CreateWatcher", path="/tmp").status == 200)
            assert second.call("CreateWatcher", path="/tmp").status == 429
        wait_until(lambda: second.call("CreateWatcher", path="/tmp").status == 200)


def test_queued_runs_wait_while_answers_are_unread_and_no_result_is_lost(target):
    with Server(target, "--pool", "0", "--max-running", "1") as server:
        client = server.tenant(*SMALLEST_SHARE)
        flood = {"code": "head -c 50000000 /dev/zero | tr '\\0' x", "language": "sh", "timeout": 600}
        with client.running():
            floods = [client.send({**flood, "limits": {"output_bytes": 60_000_000}}) for _ in range(2)]
            wait_until(lambda: server.metric("queued") == 2)
            last = client.send({"code": "print(1)"})
            wait_until(lambda: server.metric("queued") == 3)
        responses = [one.getresponse() for one in floods]
        wait_until(lambda: server.metric("running") == 0)
        assert server.output("print(2)") == "2\n" and server.metric("queued") == 1
        assert [len(json.load(one)["stdout"]) for one in responses] == [50_000_000] * 2
        assert receive(last).json["stdout"] == "1\n"


def test_an_unread_answer_takes_the_size_of_its_bytes_and_not_of_its_json(target):
    with Server(target, "--pool", "0") as server:
        server.bash("true")
        before = resident_mib(server)
        # As JSON this is 96 MB.
        with contextlib.closing(
            server.send({"code": "head -c 16000000 /dev/zero", "language": "sh"})
        ) as deaf:
            assert deaf.getresponse().status == 200
            wait_until(lambda: resident_mib(server) < before + 48)


def test_long_output_and_files_come_back_exactly(server):
    data = b'\0"\xe2\x80\xa8\xff\n' * 20_000
    code = f"for name in 1, 'f': open(name, 'wb', 0).write({data[:7]!r} * 20_000)"
    with server.stream(code, collect=["f"]) as events:
        *_, streamed = events
    for result in server.execute(code, collect=["f"]), streamed:
        assert result["stdout"] == data.decode(errors="replace")
        assert result["stdout_base64"] == result["files"][0]["content"] == base64.b64encode(data).decode()
    fusion = server.request({"code": code, "language": "python", "fetch_files": ["f"]}, path="/run_code").json
    assert fusion["run_result"]["stdout"] == data.decode(errors="replace")
    assert base64.b64decode(fusion["files"]["f"]) == data


def test_a_body_of_tiny_values_is_refused_before_it_is_parsed(server):
    assert server.refusal(args=[""] * 300_000)[:2] == (413, "body_too_large")
    assert server.output("print(len(input()))", stdin='"",' * 300_000) == "900000\n"
    line = b'{"problem": {"a": [' + b"0," * 1_000_000 + b"0]}}"
    answer = server.request(line, path="/jobs")
    assert answer.status == 400 and "1000000 values" in answer.json["message"]
