"""Ways to set NATS up: with TLS and credentials, and as three servers."""

import contextlib

import pytest

from support.cluster import NATS, Cluster, Nats
from support.grading import ANYTHING, Job, job_body, samples_of
from support.host import IS_ROOT, wait_until
from support.images import member, tar
from support.network import certify
from support.nkeys import UNLIMITED, NKey
from support.sandboxes import Box

pytestmark = [
    pytest.mark.only("container"),
    pytest.mark.native,
    pytest.mark.idle,
    pytest.mark.skipif(not IS_ROOT, reason="it needs root to make network namespaces"),
]


def test_only_those_with_the_credentials_the_authority_and_the_secret_get_in(target, tmp_path):
    authority, _ = certify(tmp_path, f"IP:{NATS}")
    files = f"cert_file: '{tmp_path}/site.pem', key_file: '{tmp_path}/site.key', ca_file: '{authority}'"
    config = f"tls {{{files}, verify: true}}\nauthorization {{user: node, password: 'p@ss'}}"
    url, trust = ("--nats", f"tls://node:p%40ss@{NATS}"), ("--nats-ca", str(authority))
    own = "--nats-cert", str(tmp_path / "site.pem"), "--nats-key", str(tmp_path / "site.key")
    with Cluster(target, 2, config, (*url, *trust, *own)) as cluster:
        one, other = cluster.nodes
        with Box(one) as box:
            assert Box(other, box.about).sh("echo 1") == "1\n"
        serve = "serve", "--tier", "container", "--listen", "127.0.0.1:0"
        for flags in [
            ("--nats", f"tls://node:wrong-word@{NATS}", *trust, *own),
            (*url, *own),
            (*url, *trust),
        ]:
            ran = cluster.attempt(*serve, flags=flags)
            assert ran.returncode == 125 and "cannot use NATS" in ran.stderr, ran.stderr
            assert "wrong-word" not in ran.stderr and "p%40ss" not in ran.stderr
        for env in {"FLASHPAN_API_KEY": "another"}, {"FLASHPAN_CLUSTER_SECRET": "x" * 32}:
            assert "has another secret" in cluster.attempt(*serve, **env).stderr
        assert "the same id" in cluster.attempt(*serve, FLASHPAN_HOME=str(one.account.home)).stderr
        assert cluster.states() == ["up"] * 2


def by_nkey(own, other, _):
    return f"authorization {{users: [{{nkey: {own.public}}}]}}", own.seed, other.seed


def by_token(own, other, folder):
    operator = NKey("operator", folder / "operator")
    system, account, unknown = (NKey("account", folder / name) for name in ("system", "account", "unknown"))
    limits = {**UNLIMITED, "conn": -1, "disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1}
    config = f"""
operator: '{operator.vouch_for(operator)}'
system_account: {system.public}
resolver: MEMORY
resolver_preload {{
    {system.public}: '{operator.vouch_for(system)}'
    {account.public}: '{operator.vouch_for(account, limits=limits)}'
}}"""
    return config, account.credentials_for(own), unknown.credentials_for(other)


@pytest.mark.parametrize("way", [by_nkey, by_token])
def test_a_file_of_credentials_gets_in_and_another_does_not(target, tmp_path, way):
    config, *texts = way(NKey("user", tmp_path / "own"), NKey("user", tmp_path / "other"), tmp_path)
    own, other, url = tmp_path / "own.creds", tmp_path / "other.creds", ("--nats", f"nats://{NATS}")
    for path, text in zip((own, other), texts, strict=True):
        path.write_text(text + "\n")
    with Cluster(target, 1, config, (*url, "--nats-creds", str(own))) as cluster:
        assert cluster.states() == ["up"]
        assert Job(cluster.nodes[0], [ANYTHING], samples_of(ANYTHING, "pass")).rows()[0]["passed"]
        assert "cannot use NATS" in cluster.attempt("nodes", flags=(*url, "--nats-creds", str(other))).stderr


def test_jobs_and_images_go_on_while_one_of_three_nats_servers_is_down_and_outlive_a_restart(target, images):
    def config(at):
        routes = ", ".join(f"'nats://{NATS}:{6222 + other}'" for other in range(3))
        return f"server_name: n{at}\ncluster {{name: all, listen: {NATS}:{6222 + at}, routes: [{routes}]}}"

    def leaders():
        return [one for one in servers if "Self is new JetStream cluster metadata" in one.log.read_text()]

    urls = ",".join(f"nats://{NATS}:{4222 + at}" for at in range(3))
    with contextlib.ExitStack() as closing, Cluster(target, 0, config(0), ("--nats", urls)) as cluster:
        servers = [cluster.nats]
        for at in 1, 2:
            servers.append(Nats(config(at), cluster.nats, 4222 + at))
            closing.callback(servers[-1].close)
        leader = wait_until(leaders, seconds=30)[-1]
        one, other = cluster.add("a"), cluster.add("b")
        codes = [f"import time; time.sleep(0.15); assert {at} % 3" for at in range(60)]
        job = Job(one, [ANYTHING], samples_of(ANYTHING, *codes), timeout=30)
        job.wait_for(1)
        leader.kill()
        assert one.graded() + other.graded() < 60
        wait_until(lambda: other.get(job.path).json.get("state") == "done", seconds=90)
        assert [row["passed"] for row in Job.at(other, job.path).rows()] == [at % 3 > 0 for at in range(60)]

        # Whichever shard a new job falls into, it needs no new stream, not even for a large text.
        body = job_body([ANYTHING], samples_of(ANYTHING, "pass #" + "x" * 300_000), timeout=30)

        def submit(node):
            """A shard may still be electing its leader."""
            sent = wait_until(lambda: node.request(body, path="/jobs").headers.get("Location"), seconds=60)
            return Job.at(node, sent)

        kept, deleted = submit(one), submit(other)
        rows = kept.rows()
        assert rows[0]["passed"] and deleted.rows()[0]["passed"]
        images.add("small", tar(member("marker", "whole")))
        one.cli("image", "import", str(images.dir / "image.tar"), "--name", "small")
        wait_until(lambda: "small" in other.cli("image", "list"), seconds=60)

        # NATS 2.9 empties a stream at a restart if one of its subjects has been purged.
        assert one.request(method="DELETE", path=deleted.path).status == 204
        for server in servers:
            server.kill()
        for server in servers:
            server.start()
        listed = wait_until(lambda: other.get("/jobs").json.get("jobs"), seconds=90)
        assert [f"/jobs/{record['id']}" for record in listed] == [kept.path, job.path]
        assert wait_until(lambda: other.get(f"{kept.path}/results").json.get("results"), seconds=60) == rows
