"""The command line."""

import json
import signal
import subprocess

import pytest

from support.host import SCALE, descendants, survivors

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

RUN = ("run", "--tier", "container")


@pytest.mark.parametrize(
    "args, code, notice",
    [
        (("--timeout", "0.2", "-c", "import time; time.sleep(60)"), 124, "time limit"),
        (("--memory-mib", "32", "-c", "b'x' * (99 << 20)"), 137, "--memory-mib"),
        (("-c", "import os; os.abort()"), 134, ""),
        (("-l", "cobol", "-c", ""), 125, "unknown language"),
        (("--timeout", "never", "-c", ""), 125, "--timeout"),
        (("missing.py",), 125, "missing.py"),
        ((), 125, "required"),
    ],
)
def test_run_tells_its_endings_apart(flashpan, args, code, notice):
    ran = flashpan(*RUN, *args)
    assert (ran.returncode, ran.stdout) == (code, "")
    assert notice in ran.stderr


def test_run_takes_the_language_from_the_files_name(flashpan, tmp_path):
    (tmp_path / "a.sh").write_text("\ufeffecho $1")
    (tmp_path / "a.txt").write_text("print(1)")
    assert flashpan(*RUN, str(tmp_path / "a.sh"), "bash").stdout == "bash\n"
    assert "--language" in flashpan(*RUN, str(tmp_path / "a.txt")).stderr


def test_the_log_has_levels(flashpan):
    refused = flashpan("run", "-c", "print(1)", FLASHPAN_LOG="loud")
    assert (refused.returncode, refused.stdout) == (125, "") and "FLASHPAN_LOG must be" in refused.stderr
    assert flashpan("run", "-c", "print(1)", FLASHPAN_LOG="debug").stdout == "1\n"


def test_run_prints_json_on_request(flashpan):
    ran = flashpan(*RUN, "--json", "-c", "print(1); exit(2)")
    assert (ran.returncode, json.loads(ran.stdout)["stdout"]) == (2, "1\n")


@pytest.mark.parametrize("ending, code", [("interrupt", 130), ("closed pipe", 141)])
def test_an_abandoned_run_stops_and_leaves_nothing(account, ending, code):
    command = account.command(
        *RUN, "--timeout", "600", "-l", "bash", "-c", "cat; while sleep 0.1; do echo; done"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=account.env(), bufsize=0, **pipes) as process:
        # Input is passed on as it comes, not at its end.
        process.stdin.write(b"ping\n")
        assert process.stdout.readline() == b"ping\n"
        started = descendants(process.pid)
        process.stdin.close()
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(20 * SCALE) == code
    assert started and not survivors(started)


def test_run_uses_the_server_that_is_named_and_finds_its_key(flashpan, server):
    env = {"FLASHPAN_URL": f"http://127.0.0.1:{server.port}", "FLASHPAN_HOME": str(server.account.home)}
    ran = flashpan("run", "-l", "bash", "-c", r"cat; printf '\xff'; exit 3", stdin=b"in", **env)
    assert (ran.returncode, ran.stdout, ran.stderr) == (3, b"in\xff", b"")
    refused = flashpan("run", "-c", "", FLASHPAN_API_KEY="wrong", **env)
    assert refused.returncode == 125 and "FLASHPAN_API_KEY" in refused.stderr


def test_with_no_tier_named_run_says_which_it_took_and_why(flashpan):
    ran = flashpan("run", "-c", "print(6*7)", FLASHPAN_FIRECRACKER="/missing")
    assert (ran.returncode, ran.stdout) == (0, "42\n")
    assert "tier container, because vm does not work here" in ran.stderr


def test_a_named_tier_is_never_swapped_for_a_weaker_one(flashpan):
    ran = flashpan("run", "--tier", "vm", "-c", "print(1)", FLASHPAN_FIRECRACKER="/missing")
    assert (ran.returncode, ran.stdout) == (125, "")
    assert "To fix it" in ran.stderr


def test_a_server_that_once_chose_vm_will_not_start_on_less(flashpan, account):
    (account.home / "state.json").write_text('{"version": 1, "tier": "vm"}')
    ran = flashpan("serve", "--listen", "127.0.0.1:0", FLASHPAN_FIRECRACKER="/missing")
    assert ran.returncode == 125 and "--tier container" in ran.stderr


def test_a_server_refuses_an_empty_key_and_a_port_in_use(flashpan, server):
    assert "FLASHPAN_API_KEY" in flashpan("serve", "--listen", "127.0.0.1:0", FLASHPAN_API_KEY="").stderr
    assert "--listen" in flashpan("serve", "--listen", f"127.0.0.1:{server.port}").stderr


@pytest.mark.only("container-bare")
def test_an_operator_can_require_cgroups(flashpan):
    ran = flashpan("serve", "--listen", "127.0.0.1:0", "--require-cgroup")
    assert ran.returncode == 125 and "Delegate=yes" in ran.stderr
