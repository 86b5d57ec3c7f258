"""Fills a cluster's NATS with one of each thing that Flashpan stores there, and prints it in base64."""

import base64
import json
import subprocess
import sys
import time

from support.cluster import Cluster
from support.grading import ADD, ANYTHING, RIGHT, WRONG, Job, job_body, samples_of
from support.host import wait_until
from support.images import member, oci_archive, tar
from support.targets import TARGETS

# With small messages, a small text is too large for one.
with Cluster(TARGETS["container"], 1, nats_config="max_payload: 16384") as cluster:
    [node] = cluster.nodes
    client = node.tenant()
    facts = {"secret": cluster.key, "key": client.key}

    # A template needs a shell. This one only exits, so that the image is small and holds nobody else's work.
    shell = node.account.dir / "sh"
    compiler = ["gcc", "-x", "assembler", "-nostdlib", "-static", "-s", "-Wl,-e,0x401000", "-o", shell, "-"]
    subprocess.run(compiler, input=b"mov $60, %eax; xor %edi, %edi; syscall\n", check=True)
    layer = tar(
        member("marker", "from the image"),
        member("bin/sh", shell.read_bytes(), mode=0o755),
        member("etc/passwd", "user:x:1000:1000::/workspace:/bin/sh\n"),
    )
    (node.account.dir / "image.tar").write_bytes(oci_archive(layer))
    node.cli("image", "import", str(node.account.dir / "image.tar"), "--name", "bare")
    build = client.request({"name": "template"}, path="/v3/templates").json["buildID"]
    steps = {"fromTemplate": "bare", "steps": [{"type": "ENV", "args": ["A", "b"]}]}
    assert client.request(steps, path=f"/v2/templates/template/builds/{build}").status == 202
    status = f"/templates/template/builds/{build}/status"
    assert wait_until(lambda: {client.get(status).json["status"]} - {"building"}) == {"ready"}

    padding = "# " + "x" * 5000
    problem = {**ADD, "test": ADD["test"] + padding}
    facts["body"] = job_body([problem], samples_of(problem, RIGHT + padding, WRONG), timeout=60).decode()
    headers = {"X-API-Key": client.key, "Idempotency-Key": "one"}
    answer = client.request(facts["body"].encode(), path="/jobs", headers=headers)
    done = Job.at(client, answer.headers["Location"])
    done.rows()

    # This waits only now, and not when the store is opened, whatever that machine's clock says.
    nap = f"import time; time.sleep(600 * (abs(time.time() - {time.time()}) < 60))"
    cancelled = Job(client, [ANYTHING], samples_of(ANYTHING, nap, "pass"), timeout=900)
    cancelled.wait_for(1)
    cancelled.cancel()
    facts["ended"] = {job.path: [job.status(), job.rows()] for job in (done, cancelled)}

    running = Job(client, [ANYTHING], samples_of(ANYTHING, "1 / 0", nap, nap + padding, nap), timeout=900)
    running.wait_for(1)
    facts["running"] = running.path

    node.__exit__()
    cluster.nats.process.terminate()
    cluster.nats.process.wait()
    (cluster.nats.dir / "facts.json").write_text(json.dumps(facts))
    command = ["tar", "--use-compress-program", "zstd -19", "-cC", cluster.nats.dir, "store", "facts.json"]
    sys.stdout.write(base64.b64encode(subprocess.check_output(command)).decode())
    cluster.nodes.clear()
    node.account.close()
