"""Schemathesis against the OpenAPI document, in a network namespace that has only loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.host import IS_ROOT
from support.network import Namespace
from support.server import Server

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
HOOKS = Path(__file__).with_name("support") / "schema_hooks.py"
CONFIG = """
images.build_missing = false
ceilings = {timeout = 1, limits.memory_mib = 256}
sandboxes.max_lifetime = 2
"""


@pytest.mark.skipif(not IS_ROOT, reason="it needs root to make a network namespace")
@pytest.mark.only("container")
@pytest.mark.native
def test_no_generated_request_breaks_the_server_or_the_document(target, tmp_path):
    alone = Namespace()
    alone.configure("link set lo up")
    with Server(target, "--pool", "0", netns=alone, config=CONFIG) as server:
        (tmp_path / "openapi.json").write_text(json.dumps(server.get("/openapi.json").json))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--checks", CHECKS]
        command += ["--url", f"http://127.0.0.1:{server.port}", "--header", f"X-API-Key: {server.key}"]
        command += [
            "--phases",
            "fuzzing",
            "--max-examples",
            "15",
            "--seed",
            "1",
            "--generation-database",
            "none",
        ]
        ran = subprocess.run(
            alone.command(*command),
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "SCHEMATHESIS_HOOKS": str(HOOKS)},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert ran.returncode == 0, ran.stdout[-20_000:] + ran.stderr
        assert server.metric("runs_total") and "panicked" not in server.log.read_text()
