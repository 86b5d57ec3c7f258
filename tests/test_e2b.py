"""E2B's own SDKs, unmodified, against a real server on loopback. `scripts/test` installs them."""

import shutil
import subprocess
import sys

import pytest

from support.host import REPO

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

TOOLS = REPO / "target/test-tools"


@pytest.mark.parametrize("client", ["newest", "2.45.1", "npm"])
def test_the_official_sdk_needs_only_its_variables(server, client):
    server.execute_when_ready("", image="datascience")
    url, scenario = f"http://127.0.0.1:{server.port}", REPO / "tests/official/scenario.py"
    command = [sys.executable if client == "newest" else TOOLS / "older/bin/python", scenario]
    if client == "npm":
        # Node looks for packages beside the script.
        command = [TOOLS / "npm/node", shutil.copy(scenario.with_suffix(".mjs"), TOOLS / "npm")]
    env = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": server.key, "E2B_DOMAIN": "e2b.invalid"}
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert ran.stdout == "done\n", ran.stderr
