"""`flashpan mcp`, driven by the official client."""

import asyncio
import base64
import contextlib
import json
import secrets
import signal
import subprocess

import pytest
from mcp import Client, MCPError, StdioServerParameters

from support.host import BINARY, SCALE, descendants, survivors, wait_until
from support.images import member, tar
from support.server import Server

pytestmark = [pytest.mark.only("container"), pytest.mark.native, pytest.mark.anyio]

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Agent:
    """One `flashpan mcp` on the tests' server, whose sandboxes are told from others by a label."""

    def __init__(self, server):
        self.server, self.label = server, secrets.token_hex(4)
        self.env = {"FLASHPAN_URL": f"http://127.0.0.1:{server.port}", "FLASHPAN_API_KEY": server.key}

    @contextlib.asynccontextmanager
    async def connected(self, *flags, image="base", mode="auto"):
        args = ["mcp", "--image", image, "-m", f"test={self.label}", "--timeout", str(60 * SCALE), *flags]
        command = StdioServerParameters(command=str(BINARY), args=args, env=self.env)
        async with Client(command, mode=mode, read_timeout_seconds=600 * SCALE) as self.client:
            yield self.client

    def sandboxes(self):
        return self.server.get(f"/v2/sandboxes?metadata=test%3D{self.label}").json

    async def text(self, tool, is_error=False, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == is_error, result
        return "".join(part.text for part in result.content)

    async def error(self, tool, **arguments):
        return await self.text(tool, is_error=True, **arguments)

    async def until(self, condition):
        loop = f"until {condition}; do sleep 0.05; done; echo held"
        assert (await self.text("run_command", command=loop)).endswith("held\n")


@pytest.fixture
def agent(server):
    return Agent(server)


@pytest.mark.parametrize("mode, version", [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_one_sandbox_is_made_at_first_use_and_killed_at_the_end(agent, mode, version):
    async with agent.connected("-e", "WHO=me", "--memory-mib", "200", mode=mode) as client:
        assert (client.protocol_version, client.server_info.name) == (version, "flashpan")
        assert len((await client.list_tools()).tools) == 6
        assert agent.sandboxes() == []
        calls = [agent.text("run_command", command="echo $WHO") for _ in range(3)]
        assert await asyncio.gather(*calls) == ["me\n"] * 3
        assert [sandbox["memoryMB"] for sandbox in agent.sandboxes()] == [200]
    assert agent.sandboxes() == []


async def test_code_keeps_its_state_and_plots_come_as_images(agent):
    async with agent.connected(image="datascience") as client:
        assert await agent.text("run_code", code="x = 6; print('set')") == "set\n"
        traceback = await agent.error("run_code", code="x / 0")
        assert "ZeroDivisionError" in traceback and "\x1b" not in traceback
        assert await agent.text("run_code", code="x * 7") == "42\n"
        assert await agent.text("run_code", code="[1, 2].length", language="javascript") == "2\n"
        plot = await client.call_tool(
            "run_code", {"code": "import matplotlib.pyplot as p; p.plot([x]); p.show()"}
        )
        [image] = [part for part in plot.content if part.type == "image"]
        assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")


async def test_files_are_written_listed_and_read(agent):
    gif = base64.b64encode(b"GIF89a" + bytes(1000)).decode()
    async with agent.connected("--max-output", "256") as client:
        await agent.text("write_file", path="d/é.txt", content="あ" * 100)
        await agent.text("write_file", path="d/e/image", content=gif, encoding="base64")
        assert await agent.text("list_files", path="d") == "e/\né.txt (300 bytes)\n"
        assert "d/\n" in await agent.text("list_files")
        first = await agent.text("read_file", path="d/é.txt")
        assert first == "あ" * 85 + "There is more; continue with offset 255."
        assert await agent.text("read_file", path="d/é.txt", offset=255) == "あ" * 15
        [image] = (await client.call_tool("read_file", {"path": "d/e/image"})).content
        assert (image.mime_type, image.data) == ("image/gif", gif)
        assert "neither text nor an image" in await agent.error("read_file", path="/bin/sh")
        assert "missing" in await agent.error("read_file", path="missing")


async def test_failures_are_results_of_bounded_size(agent):
    async with agent.connected("--max-output", "256") as client:
        flood = await agent.error("run_command", command="seq 100000; exit 3")
        assert flood.startswith("1\n2\n") and flood.endswith("100000\nExit code 3.")
        assert "bytes left out" in flood and len(flood) < 320
        assert "timeout of 0.2 s" in await agent.error("run_command", command="sleep 600", timeout=0.2)
        assert "timeout of 0.2 s" in await agent.error("run_code", code="while True: pass", timeout=0.2)
        assert await agent.text("run_code", code="print(1)") == "1\n"
        assert "`cmd`" in await agent.error("run_command", cmd="true")
        assert "3600" in await agent.error("run_code", code="", timeout=-1)
        with pytest.raises(MCPError, match="no such tool"):
            await client.call_tool("fly")
    async with agent.connected(image="nothing"):
        assert "no sandbox could be made" in await agent.error("list_files")


async def test_cancelling_stops_the_work_and_keeps_the_state(agent):
    async with agent.connected():
        code = "x = 42; open('started', 'w')\nimport time; time.sleep(6000)"
        cell = asyncio.create_task(agent.text("run_code", code=code, timeout=3600))
        command = asyncio.create_task(agent.text("run_command", command="sleep 6000 | cat", timeout=3600))
        await agent.until("test -e started && pgrep -fx 'sleep 6000'")
        cell.cancel()
        command.cancel()
        await asyncio.wait([cell, command])
        await agent.until("! pgrep -fx 'sleep 6000'")
        assert await agent.text("run_code", code="print(x)") == "42\n"


async def test_a_sandbox_is_kept_alive_and_replaced_when_reset_or_lost(agent):
    async with agent.connected("--linger", str(5 * SCALE)):
        await agent.text("run_command", command="touch old; sleep 600 >log 2>&1 &")
        await agent.until("pgrep -fx 'sleep 600'")
        for _ in range(2):
            [before] = agent.sandboxes()
            wait_until(lambda before=before: agent.sandboxes()[0]["endAt"] > before["endAt"])
        await agent.text("reset_sandbox")
        assert agent.sandboxes() == []
        assert "old" not in await agent.text("list_files")
        agent.server.request(method="DELETE", path=f"/sandboxes/{agent.sandboxes()[0]['sandboxID']}")
        assert "variables are lost" in await agent.error("list_files")
        assert await agent.text("run_command", command="echo again") == "again\n"


async def test_each_loss_of_the_processes_is_reported_once(target, account, images):
    images.add("small", tar(member("marker")))
    with Server(target, "--pool", "0", account=account) as server:
        agent = Agent(server)
        async with agent.connected(image="small"):
            assert await agent.text("write_file", path="/tmp/note", content="kept") == "Wrote 4 bytes."
            path = f"/sandboxes/{agent.sandboxes()[0]['sandboxID']}"
            for _ in range(2):
                assert server.request({"memory": False}, path=f"{path}/pause").status == 204
                assert server.request({"timeout": 300}, path=f"{path}/connect").status == 201
                assert "variables are lost" in await agent.text("read_file", path="/tmp/note")
                assert await agent.text("read_file", path="/tmp/note") == "kept"


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}) + "\n"


@pytest.mark.parametrize("ending, code", [("end of input", 0), ("kill", -signal.SIGKILL)])
def test_a_private_server_lasts_as_long_as_the_command(account, ending, code):
    share = account.make_dir("share")
    command = account.command(
        "mcp", "--tier", "container", "--image", "base", "--read-write", f"{share}:/out"
    )
    with subprocess.Popen(command, env=account.env(), **PIPES) as process:
        process.stdin.write(
            request("tools/call", name="run_command", arguments={"command": "echo hi >/out/note"})
        )
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["result"]["isError"] is False
        started = descendants(process.pid)
        if ending == "kill":
            process.kill()
        process.stdin.close()
        assert process.wait(60 * SCALE) == code
    assert started and wait_until(lambda: not survivors(started))
    assert (share / "note").read_text() == "hi\n"


def test_bad_messages_are_refused_and_the_next_is_served(flashpan):
    future = {"io.modelcontextprotocol/protocolVersion": "2999-01-01"}
    lines = ["{\n", "[]\n", "x" * (17 << 20) + "\n", request("prompts/list"), request("ping", _meta=future)]
    ran = flashpan("mcp", stdin="".join([*lines, "\n", '{"method": "unknown"}\n', request("ping")]))
    *refusals, last = map(json.loads, ran.stdout.splitlines())
    assert [refusal["error"]["code"] for refusal in refusals] == [-32700, -32600, -32600, -32601, -32022]
    assert (ran.returncode, last["result"]) == (0, {})
