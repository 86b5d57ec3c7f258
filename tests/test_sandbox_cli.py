"""`flashpan sandbox`."""

import contextlib
import http.server
import json
import os
import select
import signal
import socket
import subprocess
import termios
import threading
import urllib.parse

import pytest

from support.host import BINARY, SCALE, wait_until

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}

# A child's peak starts from its parent's size, so the parent must be small.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)
"""


class Cli:
    def __init__(self, port, **env):
        self.env = {"FLASHPAN_URL": f"http://127.0.0.1:{port}", **env}

    def run(self, *args, stdin=""):
        options = {"input": stdin, "text": isinstance(stdin, str), "timeout": 120 * SCALE}
        return subprocess.run([BINARY, "sandbox", *args], env=self.env, capture_output=True, **options)

    def out(self, *args):
        ran = self.run(*args)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.strip()

    def failure(self, *args):
        ran = self.run(*args)
        assert (ran.returncode, ran.stdout) == (125, "")
        return ran.stderr

    def sh(self, sandbox, text):
        return self.out("exec", sandbox, "sh", "-ec", text)

    def is_running(self, sandbox, command):
        return command in self.out("exec", sandbox, "ps", "-eo", "args").splitlines()

    @contextlib.contextmanager
    def started(self, *args, prefix=(), **streams):
        with subprocess.Popen([*prefix, BINARY, "sandbox", *args], env=self.env, **streams) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture
def cli(server):
    cli = Cli(server.port, FLASHPAN_HOME=str(server.account.home))
    before = set(cli.out("list", "-q").split())
    yield cli
    if made := set(cli.out("list", "-q").split()) - before:
        cli.out("kill", *made)


@pytest.fixture
def box(cli):
    return cli.out("create", "--timeout", str(300 * SCALE))


def test_a_sandbox_is_created_found_and_killed(cli, box):
    label = "a b=c&d%41\x1b"
    made = cli.out("create", "-e", "GREETING=hi", "-m", label, "--memory-mib", "128", "--no-root")
    assert cli.sh(made, "echo $GREETING; sudo -n true 2>/dev/null || echo no sudo") == "hi\nno sudo"
    [listed] = json.loads(cli.out("list", "--json", "-m", label))["sandboxes"]
    assert (listed["sandboxID"], listed["memoryMB"]) == (made, 128)
    heading, row = cli.out("list", "-m", label, "--image", "base").splitlines()
    assert (heading.split()[:3], row.split()[:3]) == (["ID", "STATE", "IMAGE"], [made, "running", "base"])
    assert row.endswith("a b=c&d%41␛") and " - " not in row
    assert "no such sandbox" in cli.failure("kill", "missing", made)
    assert {box, made} & set(cli.out("list", "-q").split()) == {box}


def test_the_policy_flags_apply(cli, share):
    made = cli.out("create", "--read-write", f"{share}:/out", "--no-spawn")
    assert cli.run("exec", made, "sh", "-c", "echo hi >/out/note; /bin/true; /bin/true").returncode != 0
    cli.out("kill", made)
    assert (share / "note").read_text() == "hi\n"


def test_pause_resume_and_fork(cli, box):
    cli.sh(box, "echo kept >note")
    cli.out("pause", box, box)
    assert cli.out("list", "-q", "--state", "paused") == box
    assert "resume" in cli.failure("exec", box, "true")
    cli.out("resume", box)
    forks = cli.out("fork", box, "--count", "2", "--files-only").split()
    assert [cli.sh(fork, "cat note") for fork in forks] == ["kept", "kept"]


def test_refusals_name_their_cure(cli, box, server, tmp_path):
    assert "nothing" in cli.failure("create", "--image", "nothing")
    assert "trace" in cli.failure("create", "--trace")
    assert "sandbox list" in cli.failure("exec", "../jobs", "true")
    assert "nobody-here" in cli.failure("exec", box, "--user", "nobody-here", "true")
    assert "sandbox exec" in cli.failure("shell", box)
    assert "ID:PATH" in cli.failure("cp", "a", "b")
    assert "has no" in cli.failure("cp", f"{box}:missing", tmp_path)
    assert "http://" in cli.failure("list", "--url", f"127.0.0.1:{server.port}")
    assert "FLASHPAN_API_KEY" in Cli(server.port, FLASHPAN_API_KEY="wrong").failure("list")
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        assert "flashpan serve" in Cli(unserved.getsockname()[1], FLASHPAN_HOME=str(tmp_path)).failure("list")


def test_exec_passes_bytes_and_the_exit_code_through(cli, box):
    data = os.urandom(1 << 20)
    ran = cli.run("exec", box, "sh", "-c", "cat; echo oops >&2; exit 3", stdin=data)
    assert (ran.returncode, ran.stdout == data, ran.stderr) == (3, True, b"oops\n")
    assert cli.run("exec", box, "head", "-c", "1", stdin=data).returncode == 0
    place = ("--user", "root", "--cwd", "/etc", "-e", "A=b")
    assert cli.out("exec", box, *place, "sh", "-c", "echo $(id -u) $PWD $A") == "0 /etc b"


def test_exec_tells_its_endings_apart(cli, box):
    assert cli.run("exec", box, "--timeout", "0.2", "sleep", "600").returncode == 124
    assert cli.run("exec", box, "sh", "-c", "kill -TERM $$").returncode == 143
    with cli.started("exec", box, "sh", "-c", "echo; sleep 600", **PIPES) as process:
        process.stdout.readline()
        cli.out("kill", box)
        assert process.wait(20 * SCALE) == 125


@pytest.mark.parametrize("ending, code", [("interrupt", 130), ("closed pipe", 141)])
def test_an_abandoned_exec_kills_its_command(cli, box, ending, code):
    with cli.started("exec", box, "sh", "-c", "sleep 600 & head -n1; yes", **PIPES) as process:
        process.stdin.write(b"ping\n")
        assert process.stdout.readline() == b"ping\n"
        wait_until(lambda: cli.is_running(box, "sleep 600"))
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(20 * SCALE) == code
    wait_until(lambda: not cli.is_running(box, "sleep 600"))


class Terminal:
    def __init__(self, cli):
        self.cli, self.shown = cli, b""
        self.outer, self.inner = os.openpty()

    def running(self, *args):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.inner)
        return self.cli.started(*args, prefix=("/usr/bin/setsid", "--ctty"), **streams)

    def type(self, keys):
        os.write(self.outer, keys)

    def expect(self, text):
        """What was shown before it."""
        while text not in self.shown:
            assert select.select([self.outer], [], [], 20 * SCALE)[0], self.shown
            self.shown += os.read(self.outer, 65536)
        before, _, self.shown = self.shown.partition(text)
        return before


@pytest.fixture
def terminal(cli):
    terminal = Terminal(cli)
    yield terminal
    os.close(terminal.outer)
    os.close(terminal.inner)


def test_exec_neutralises_escapes_on_a_terminal(terminal, box):
    with terminal.running("exec", box, "printf", r"\033]52;c;aGk=\007end"):
        assert terminal.expect(b"end").decode() == "␛]52;c;aGk=␇"


def test_a_shell_draws_follows_the_window_and_keeps_off_the_clipboard(terminal, box):
    termios.tcsetwinsize(terminal.outer, (30, 100))
    settings = termios.tcgetattr(terminal.inner)
    with terminal.running("shell", box) as process:
        terminal.expect(b"$ ")
        terminal.type(rb"printf '<\033]52;c;aGk=\007\033Pq\033\\\033[2;3H>'; stty size" + b"\r")
        terminal.expect(b"<\x1b[2;3H>30 100")
        termios.tcsetwinsize(terminal.outer, (40, 120))
        terminal.type(
            b"until stty size | grep ^40; do sleep 0.05; done; sh -c 'echo $((6*7)); exec sleep 600'\r"
        )
        terminal.expect(b" 120")
        terminal.expect(b"42")
        terminal.type(b"\x03")
        terminal.expect(b"$ ")
        terminal.type(b"exit 7\r")
        assert process.wait(20 * SCALE) == 7
    assert termios.tcgetattr(terminal.inner) == settings


@pytest.mark.parametrize("ending, code", [("signal", 143), ("escape", 129), ("killed sandbox", 125)])
def test_a_shell_restores_the_terminal_however_it_ends(cli, terminal, box, ending, code):
    settings = termios.tcgetattr(terminal.inner)
    with terminal.running("shell", box, "sh", "-c", r"printf '\033[?1049h'; sleep 600") as process:
        terminal.expect(b"\x1b[?1049h")
        assert termios.tcgetattr(terminal.inner) != settings
        {
            "signal": process.terminate,
            "escape": lambda: terminal.type(b"\r~."),
            "killed sandbox": lambda: cli.out("kill", box),
        }[ending]()
        terminal.expect(b"\x1b[?1049l")
        assert process.wait(20 * SCALE) == code
    assert termios.tcgetattr(terminal.inner) == settings


def contents(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and (path.read_bytes(), bool(path.stat().st_mode & 0o100))

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


def test_a_directory_is_copied_in_and_out_unchanged(cli, box, tmp_path):
    tree = tmp_path / "tree"
    (tree / "deep/empty").mkdir(parents=True)
    (tree / "deep/a b+%20&é").write_bytes(os.urandom(300_000))
    (tree / "nothing").touch()
    (tree / "-run").write_text("#!/bin/sh\necho ran")
    (tree / "-run").chmod(0o755)
    for name, target in {"link": "../-run", "near": "empty", "here": ".", "dangling": "gone"}.items():
        (tree / "deep" / name).symlink_to(target)
    cli.out("cp", tree, f"{box}:")
    assert cli.sh(box, "tree/deep/link") == "ran"
    cli.out("cp", f"{box}:tree", tmp_path / "renamed")
    cli.out("cp", f"{box}:~/tree/.", f"{tmp_path}/new/")
    assert contents(tmp_path / "renamed") == contents(tmp_path / "new") == contents(tree)


def test_a_large_file_is_copied_in_little_memory(cli, box, tmp_path):
    def peak_mib(*args):
        command = ["/usr/bin/python3", "-Sc", MEASURE, BINARY, "sandbox", "cp", *args]
        return int(subprocess.check_output(command, env=cli.env, timeout=120 * SCALE)) >> 10

    with (tmp_path / "large").open("wb") as file:
        file.truncate(96 << 20)
    assert peak_mib(tmp_path / "large", f"{box}:/tmp/in/") < 48
    assert peak_mib(f"{box}:/tmp/in/large", tmp_path / "back") < 48
    assert (tmp_path / "back").stat().st_size == 96 << 20
    assert "--max-mib" in cli.failure("cp", "--max-mib", "1", f"{box}:/tmp/in/large", tmp_path / "cut")
    assert sorted(os.listdir(tmp_path)) == ["back", "large"]


def test_no_link_leads_a_copy_out_of_its_destination(cli, box, tmp_path):
    outside, into = tmp_path / "outside", tmp_path / "into"
    outside.mkdir()
    cli.sh(box, f"mkdir d; cd d; ln -s {outside} far; ln -s .. up; echo x >file; chmod 4777 file")
    ran = cli.run("cp", f"{box}:d", into)
    assert (ran.returncode, os.listdir(into), (into / "file").stat().st_mode) == (0, ["file"], 0o100755)
    assert "left out far" in ran.stderr and "left out up" in ran.stderr

    (into / "sub").symlink_to(outside)
    cli.sh(box, "mkdir d/sub; touch d/sub/planted")
    cli.failure("cp", f"{box}:d/.", into)
    cli.failure("cp", f"{box}:d/sub", into)
    assert os.listdir(outside) == []


def test_a_copy_that_replaces_a_file_keeps_its_mode_and_one_that_fails_keeps_the_file(cli, box, tmp_path):
    cli.sh(box, "echo new >small; head -c 2M /dev/zero >large")
    file = tmp_path / "private"
    file.write_text("old")
    file.chmod(0o600)
    cli.failure("cp", "--max-mib=1", f"{box}:large", file)
    assert file.read_text() == "old"
    cli.out("cp", f"{box}:small", file)
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new\n", 0o600)


def test_a_pipe_is_left_out_of_a_copy(cli, box, tmp_path):
    cli.sh(box, "mkdir d; mkfifo d/pipe; touch d/rest")
    assert "left out pipe" in cli.run("cp", f"{box}:d/.", tmp_path).stderr
    assert os.listdir(tmp_path) == ["rest"]


@contextlib.contextmanager
def stand_in(answer):
    """For answers that a real server gives only with a hostile guest, or with over a hundred sandboxes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body, headers = answer(urllib.parse.urlsplit(self.path))
            self.send_response_only(200)
            for name, value in {"Connection": "close", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Cli(server.server_port, FLASHPAN_API_KEY="key")
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ["../planted", "..", "{outside}/planted"])
def test_a_name_that_is_a_path_stops_the_copy(tmp_path, name):
    file = {"name": name.format(outside=tmp_path), "type": "FILE_TYPE_FILE"}
    with stand_in(lambda _: ({"entry": {"type": "FILE_TYPE_DIRECTORY"}, "entries": [file]}, {})) as cli:
        assert "no file's name" in cli.failure("cp", "box:dir", tmp_path / "into")
    assert contents(tmp_path) == {"into": False}


def test_list_follows_every_page():
    pages = {"": ([{"sandboxID": "one"}], {"X-Next-Token": "a+b"}), "a+b": ([{"sandboxID": "two"}], {})}
    with stand_in(lambda url: pages[dict(urllib.parse.parse_qsl(url.query)).get("nextToken", "")]) as cli:
        assert cli.out("list", "-q") == "one\ntwo"
