"""A real nats-server and some nodes. Each has a network namespace, and a node's only link leads to NATS."""

import contextlib
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .host import SCALE, matching, wait_until, with_small_disk
from .network import Namespace
from .server import Server, fail_if_a_server_died
from .targets import Account

LOST_SECONDS = 3
NATS = "192.0.2.1"
ASK = """
import socket, sys
link = socket.create_connection((sys.argv[1], 4222))
link.sendall(sys.argv[2].encode())
print(next(line for line in link.makefile() if line.startswith("{")))
"""


def data_stream(job):
    """Returns the name of the stream that has the problems and results of the job with this path."""
    return f"FLASHPAN_DATA_{int(job[-1], 16) % 4}"


class Nats:
    """A nats-server with JetStream. Its namespace has a bridge, or is shared with the server `beside` it."""

    def __init__(self, config="", beside=None, port=4222, archive=None):
        self.netns = beside.netns if beside else Namespace()
        if not beside:
            # By default a bridge takes its lowest port's address, so a new port could cut every node off.
            hub = "link add hub address 02:00:00:00:00:01 type bridge", f"address add {NATS}/24 dev hub"
            self.netns.configure("link set lo up", *hub, "link set hub up")
        self.dir = Path(tempfile.mkdtemp(prefix="flashpan-nats-"))
        self.config = self.dir / "nats.conf"
        self.log = self.dir / "log"
        self.config.write_text(
            f"listen: {NATS}:{port}\njetstream {{store_dir: '{self.dir}/store'}}\n{config}"
        )
        self.links = 0
        if archive:
            subprocess.run(["tar", "--zstd", "--no-same-owner", "-xf", archive, "-C", self.dir], check=True)
        self.start()

    def start(self):
        log = self.log
        with log.open("w") as file:
            self.process = subprocess.Popen(self.netns.command("nats-server", "-c", self.config), stderr=file)
        wait_until(lambda: "Server is ready" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self.dir)

    def plug(self):
        """Makes a namespace with a link to the bridge, and returns it with the link's name."""
        self.links += 1
        netns = Namespace()
        link = f"node{self.links}"
        self.netns.configure(
            f"link add {link} type veth peer eth0 netns {netns.path}", f"link set {link} master hub up"
        )
        netns.configure(
            "link set lo up", f"address add 192.0.2.{10 + self.links}/24 dev eth0", "link set eth0 up"
        )
        return netns, link

    def ask(self, subject, body):
        """Calls JetStream's own API, and returns its answer."""
        text = json.dumps(body)
        request = f"CONNECT {{}}\r\nSUB back 1\r\nPUB $JS.API.{subject} back {len(text)}\r\n{text}\r\n"
        command = self.netns.command(sys.executable, "-c", ASK, NATS, request)
        answer = json.loads(subprocess.check_output(command, timeout=60))
        assert "error" not in answer, answer
        return answer

    @contextlib.contextmanager
    def refusing(self, stream):
        """Makes a stream refuse every message for the time of the `with` block."""
        usual = self.ask(f"STREAM.INFO.{stream}", {})["config"]
        self.ask(f"STREAM.UPDATE.{stream}", {**usual, "max_msg_size": 1})
        try:
            yield
        finally:
            self.ask(f"STREAM.UPDATE.{stream}", usual)

    def stored(self):
        """Returns all the bytes that JetStream has on disk."""
        blocks = []
        for path in matching(self.dir / "store", "**/*.blk"):
            with contextlib.suppress(FileNotFoundError):
                blocks.append(path.read_bytes())
        return b"".join(blocks)

    def subjects(self, job):
        """Returns the subjects on which anything of the job with this path is stored."""
        answers = (self.ask(f"STREAM.INFO.{name}", {"subjects_filter": ">"}) for name in self.streams())
        subjects = (subject for answer in answers for subject in answer["state"].get("subjects", {}))
        return {name for name in subjects if job[6:] in name and not name.startswith("flashpan.shared.")}

    def used_bytes(self):
        """Returns how much storage NATS counts against the account."""
        return self.ask("INFO", {})["storage"]

    def streams(self):
        """Returns the names of the streams on disk."""
        return {path.name for path in matching(self.dir / "store", "jetstream/*/streams/*")}


class Node(Server):
    """A server that is a member of a cluster. With `is_small`, its home has only 16 MiB."""

    def __init__(self, cluster, name, *args, target=None, config="", is_small=False):
        self.is_small = is_small
        self.cluster = cluster
        self.label = name
        self.flags = args
        self.netns, self.link = cluster.nats.plug()
        self.target = target or cluster.target
        self.account = Account(self.target)
        self.config = config
        self.start()

    def start(self):
        """Starts the node, or starts it again with the same home and network namespace."""
        config = f"cluster.name = '{self.label}'\ncluster.lost_seconds = {LOST_SECONDS}\n{self.config}"
        flags = "--pool", "1", "--max-running", "2", "--job-workers", "2", *self.cluster.flags, *self.flags
        super().__init__(
            self.target,
            *flags,
            account=self.account,
            config=config,
            netns=self.netns,
            prefix=with_small_disk(self.account.home) if self.is_small else (),
            FLASHPAN_API_KEY=self.cluster.key,
        )
        self.id = (self.home() / "node-id").read_text().strip()

    @contextlib.contextmanager
    def cut_off(self):
        """Unplugs the node from NATS for the time of the `with` block."""
        self.cluster.nats.netns.configure(f"link set {self.link} nomaster")
        try:
            yield
        finally:
            self.cluster.nats.netns.configure(f"link set {self.link} master hub")

    def made_it(self, name):
        """Returns whether the id of a run, job or sandbox was issued by this node."""
        return name[12:20] == self.id

    def graded(self):
        """Returns how many runs this node has done."""
        return self.metric("runs_total")


class Cluster:
    """A nats-server and `count` nodes, named a, b, c and d. Leaving its `with` block stops them all."""

    def __init__(self, target, count=3, nats_config="", flags=None, config="", archive=None):
        self.target = target
        self.key = f"e2b_{secrets.token_hex(20)}"
        self.nats = Nats(nats_config, archive=archive)
        self.flags = flags or ("--nats", f"nats://{NATS}")
        self.nodes = []
        try:
            for name in "abcd"[:count]:
                self.add(name, config=config)
        except BaseException:
            self.__exit__()
            raise

    def add(self, *args, **options):
        """Starts one more node, and returns it."""
        self.nodes.append(Node(self, *args, **options))
        # Each node reads which others are up once a second.
        time.sleep(0.2 * SCALE)
        return self.nodes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as closing:
            closing.callback(fail_if_a_server_died)
            closing.callback(self.nats.close)
            for node in self.nodes:
                closing.callback(node.account.close)
            for node in self.nodes:
                # A node that starts clears up after its killed predecessor.
                if not node.is_alive():
                    node.start()
                closing.callback(node.__exit__)

    def attempt(self, *args, flags=None, **env):
        """Runs a command against NATS, in a namespace and a home of its own, and returns the process."""
        account = Account(self.target)
        netns, _ = self.nats.plug()
        try:
            command = netns.command(*account.command(*args, *(self.flags if flags is None else flags)))
            env = account.env(**{"FLASHPAN_API_KEY": self.key, **env})
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60 * SCALE)
        finally:
            account.close()

    def cli(self, *args):
        """Returns the output of `flashpan nodes ARGS`, which must succeed."""
        ran = self.attempt("nodes", *args)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    def listed(self):
        """Returns what `flashpan nodes` says of each node, by name."""
        return {node["name"]: node for node in json.loads(self.cli("--json"))}

    def total(self, metric):
        """Returns the sum of a metric over all nodes."""
        return sum(node.metric(metric) for node in self.nodes)

    def states(self):
        return [node["state"] for node in self.listed().values()]


def client(node, key):
    """Returns a client of this node that uses a key, which another node may have made."""
    other = object.__new__(Server)
    other.__dict__.update(node.__dict__, key=key)
    return other
