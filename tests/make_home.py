"""Fills a home with one of each thing that Flashpan stores, and prints it in base64. It needs tier vm."""

import base64
import json
import subprocess
import sys
import time

from support.grading import ADD, ANYTHING, RIGHT, WRONG, Job, samples_of
from support.host import wait_until
from support.images import member, oci_archive, tar
from support.sandboxes import Box
from support.server import Server
from support.targets import TARGETS, Account

account = Account(TARGETS["container"])
# A template needs a shell. This one only exits, so that the image is small and holds nobody else's work.
source = b"mov $60, %eax; xor %edi, %edi; syscall\n"
compiler = [
    "gcc",
    "-x",
    "assembler",
    "-nostdlib",
    "-static",
    "-s",
    "-Wl,-e,0x401000",
    "-o",
    account.dir / "sh",
    "-",
]
subprocess.run(compiler, input=source, check=True)
layer = tar(
    member("marker", "from the image"),
    member("bin/sh", (account.dir / "sh").read_bytes(), mode=0o755),
    member("etc/passwd", "user:x:1000:1000::/workspace:/bin/sh\n"),
)
(account.dir / "image.tar").write_bytes(oci_archive(layer))
(account.dir / "ceilings.toml").write_text("limits.memory_mib = 512")
with Server(TARGETS["vm"], "--pool", "0", "--allow-tier", "container", account=account) as server:
    server.cli("image", "import", str(account.dir / "image.tar"), "--name", "bare")
    client = server.tenant("--max-running", "2", "--ceilings", str(account.dir / "ceilings.toml"))
    revoked = server.tenant()
    server.cli("key", "revoke", revoked.name)
    facts = {"key": client.key, "revoked": revoked.key}
    facts["run"] = client.execute("print(1)", tier="container", policy={"trace": True})["id"]

    build = client.request({"name": "template"}, path="/v3/templates").json["buildID"]
    steps = {"fromTemplate": "bare", "steps": [{"type": "ENV", "args": ["A", "b"]}]}
    assert client.request(steps, path=f"/v2/templates/template/builds/{build}").status == 202
    status = f"/templates/template/builds/{build}/status"
    assert wait_until(lambda: {client.get(status).json["status"]} - {"building"}) == {"ready"}

    for tier in "container", "vm":
        box = Box(client, templateID="bare", tier=tier, metadata={"tier": tier}, limits={"disk_mib": 16})
        assert box.transfer("/workspace/kept", tier.encode())[0] == 200
        facts[f"{tier} snapshot"] = box.control("/snapshots", memory=False).json["snapshotID"]
        # A microVM's memory is large, and loads only on the processor that saved it.
        box.pause(memory=False)
        facts[f"{tier} sandbox"] = box.about

    done = Job(client, [ADD], samples_of(ADD, RIGHT, WRONG), tier="container", timeout=60)
    facts["done"], facts["rows"] = done.path, done.rows()
    # The last waits only now, and not when the home is opened, whatever that machine's clock says.
    last = f"import time; time.sleep(600 * (abs(time.time() - {time.time()}) < 60))"
    running = Job(client, [ANYTHING], samples_of(ANYTHING, "1 / 0", last), tier="container", timeout=900)
    running.wait_for(1)
    facts["running"] = running.path

(account.home / "facts.json").write_text(json.dumps(facts))
command = ["tar", "--sparse", "--use-compress-program", "zstd -19", "-cC", account.home, "."]
sys.stdout.write(base64.b64encode(subprocess.check_output(command)).decode())
account.close()
