"""E2B's own SDKs, unmodified, against a real server on loopback. `scripts/test` installs them."""

import shutil
import subprocess
import sys

import pytest

from support.cluster import Cluster
from support.host import IS_ROOT, REPO, wait_until

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

TOOLS = REPO / "target/test-tools"


def variables(server):
    url = f"http://127.0.0.1:{server.port}"
    return {
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_API_KEY": server.key,
        "E2B_DOMAIN": "e2b.invalid",
    }


def play(client, server):
    scenario = REPO / "tests/official/scenario.py"
    command = [sys.executable if client == "newest" else TOOLS / "older/bin/python", scenario]
    if client == "npm":
        # Node looks for packages beside the script.
        command = [TOOLS / "npm/node", shutil.copy(scenario.with_suffix(".mjs"), TOOLS / "npm")]
    if server.netns:
        command = server.netns.command(*command)
    ran = subprocess.run(command, env=variables(server), capture_output=True, text=True, timeout=300)
    assert ran.stdout == "done\n", ran.stderr


@pytest.mark.parametrize("client", ["newest", "2.45.1", "npm"])
def test_the_official_sdk_needs_only_its_variables(server, client):
    server.execute_when_ready("", image="datascience")
    play(client, server)


@pytest.mark.skipif(not IS_ROOT, reason="it needs root to make network namespaces")
def test_it_works_through_a_node_that_holds_none_of_its_sandboxes(target):
    with Cluster(target, 2) as cluster:
        asked, holder = cluster.nodes
        holder.execute_when_ready("", image="datascience")
        cluster.cli("drain", "a", "--wait")
        play("newest", asked)
        assert not asked.metric("pool_takes_total") and holder.metric("pool_takes_total") > 1


@pytest.mark.skipif(not IS_ROOT, reason="it needs root to make network namespaces")
def test_a_sandbox_runs_on_through_a_restart_of_its_node(target):
    with Cluster(target, 2) as cluster:
        asked, holder = cluster.nodes
        cluster.cli("drain", "a", "--wait")
        command = asked.netns.command(sys.executable, REPO / "tests/official/restart.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=variables(asked), **pipes) as client:
            assert client.stdout.readline() == "waiting\n"
            assert holder.stop() == 0
            holder.start()
            wait_until(lambda: asked.get("/v2/sandboxes").json)
            assert client.communicate("\n", timeout=300)[0] == "done\n"
