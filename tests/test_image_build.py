"""`flashpan image build`."""

import json
import os
import signal
import subprocess

import pytest

from support.host import IS_ROOT, descendants, survivors, wait_until
from support.images import member, symlink, tar
from support.network import World

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

TOKEN = "RUN cat /proc/sys/kernel/random/uuid"


@pytest.fixture(autouse=True)
def small(images):
    images.add("small", tar(member("old/a"), member("old/b"), member("real/x"), symlink("link", "real")))


@pytest.mark.only("container", "container-rootless", "container-bare")
def test_what_a_step_adds_changes_and_removes_survives_a_cleared_cache(images, flashpan):
    dockerfile = """
FROM small
RUN rm /old/a && rm -r /real && mkdir /real && echo new >/real/y
RUN ln /real/y /z && chown 7:8 /z && mkfifo /pipe
RUN mv /old /moved && id -u >/who
"""
    images.do(*images.building(dockerfile))
    look = "ls /moved /real; ls /old 2>/dev/null; cat /who; stat -c '%h %F' /z /pipe; cat /etc/resolv.conf"
    expected = "/moved:\nb\n\n/real:\ny\n0\n2 regular file\n1 fifo\n"
    assert images.sh("built", look) == expected
    entry = images.tree("built").parent
    subprocess.run(["mv", entry, images.dir / "cleared"], check=True)
    assert images.sh("built", look) == expected


@pytest.mark.only("container", "container-rootless")
def test_a_step_may_gain_root_by_a_setuid_program_and_is_still_filtered(images):
    look = "grep -E '^(NoNewPrivs|Seccomp):' /proc/self/status; grep -c ' / overlay .*nosuid' /proc/mounts"
    images.do(*images.building(f"FROM small\nUSER 7\nRUN ({look}; true) >/tmp/seen"))
    assert images.sh("built", "cat /tmp/seen").split() == ["NoNewPrivs:", "0", "Seccomp:", "2", "0"]


@pytest.mark.only("container-bare")
def test_with_a_single_uid_a_failed_sudo_names_its_cure(images):
    assert "USER root" in images.refusal(*images.building("FROM small\nUSER 7\nRUN sudo true"))


def test_variables_and_arguments_expand_as_in_docker(images):
    dockerfile = """
ARG BASE=small
ARG SHARED=global
FROM ${BASE}
ARG SHARED
ARG GIVEN=default KEPT="two words"
ENV A=$GIVEN B="${UNSET:-x} $SHARED" \\
    # A comment.
    C='$A'
ENV OLD style $KEPT
RUN echo "$GIVEN|$KEPT|$BASE|$A" >/seen
RUN ["/bin/sh", "-c", "echo exec >>/seen"]
RUN <<END
echo here >>/seen
END
CMD ["never"]
"""
    ran = images.do(*images.building(dockerfile, "--build-arg", "GIVEN=$(x)", "--build-arg", "TYPO=1"))
    assert "ignored" in ran.stderr and 'no ARG takes the --build-arg "TYPO"' in ran.stderr
    said = images.sh("built", 'cat /seen; echo "$A|$B|$C|$OLD|$GIVEN"')
    assert said == "$(x)|two words||$(x)\nexec\nhere\n$(x)|x global|$A|style two words|\n"


def test_copy_places_files_as_docker_does(images):
    dockerfile = """
FROM small AS maker
RUN mkdir /out && echo made >/out/made && chown 5 /out/made
FROM small
WORKDIR /t
COPY a.txt renamed
COPY *.txt src dir/
COPY --chown=7:8 --chmod=700 a.txt deep/er/
COPY a.txt /link
COPY overlay /
COPY --from=maker /out .
"""
    files = dict.fromkeys(["a.txt", "b.txt", "c.md", "src/in/c", "src/skip.log", "overlay/link/y"], "x")
    images.do(*images.building(dockerfile, files={**files, ".dockerignore": "**/*.log\nb.txt"}))
    found = images.sh("built", "cd /t; find . /real -type f ! -name main.sh 2>/dev/null | sort").split()
    assert found == [
        *["./deep/er/a.txt", "./dir/a.txt", "./dir/in/c", "./made", "./renamed"],
        *["/real/a.txt", "/real/x", "/real/y"],
    ]
    owners = images.sh("built", "stat -c '%u:%g %a' renamed deep deep/er/a.txt made")
    assert owners == "1000:1000 644\n7:8 755\n7:8 700\n5:0 644\n"


def test_what_dockerignore_takes_back_brings_its_directories(images):
    files = {**dict.fromkeys(["a/b/keep", "a/b/drop", "a/c/drop"], "x"), ".dockerignore": "*\n!a/b/keep"}
    images.do(*images.building("FROM small\nCOPY --chown=7 . /t", files=files))
    found = images.sh("built", "find /t/* -exec stat -c '%n %u:%g' {} +")
    assert found == "/t/a 7:7\n/t/a/b 7:7\n/t/a/b/keep 7:7\n"


def test_only_the_stages_that_are_needed_are_built(images):
    dockerfile = """
ARG PICK=good
FROM small AS bad
RUN exit 9
FROM small AS good
ENV PATH=/more:$PATH
RUN --mount=type=cache,target=/cache cd /cache && echo good >/made
FROM $PICK AS picked
FROM small
COPY --from=2 /made /
"""
    for args in [], ["--target", "good"]:
        images.do(*images.building(dockerfile, *args))
        assert images.sh("built", "cat /made") == "good\n"
    assert "exit code 9" in images.refusal(*images.building(dockerfile, "--build-arg", "PICK=bad"))
    assert "correct --target" in images.refusal(*images.building(dockerfile, "--target", "none"))


def test_an_image_that_was_made_for_root_works_for_the_user_who_stands_in(images):
    dockerfile = """
FROM small
RUN mkdir -m 700 /root && echo model >/root/.model
WORKDIR /app
RUN mkdir logs && touch theirs && chown 7 theirs
"""
    images.do(*images.building(dockerfile))
    look = "id -u; cat ~/.model; touch logs/new; stat -c %u logs/new theirs /old"
    assert images.sh("built", look).split() == ["1000", "model", "1000", "7", "0"]
    images.do(*images.building(dockerfile + "USER 1234"))
    assert images.sh("built", "id -g; stat -c %u logs; cat /root/.model 2>/dev/null; true") == "0\n0\n"


def test_copy_reads_nothing_outside_the_context(images):
    secret = images.file("secret", "secret")
    arguments = images.building("FROM small\nCOPY leak /")
    (images.dir / "context/leak").symlink_to(secret)
    assert (images.dir / "context/leak").read_text() == "secret"
    assert "does not exist" in images.refusal(*arguments)
    assert "outside the context" in images.refusal(*images.building("FROM small\nCOPY ../secret /"))


def test_a_step_is_run_again_only_if_it_or_something_before_it_changed(images):
    dockerfile = f"FROM small\n{TOKEN} >/first\nARG A\nCOPY data /\n{TOKEN} >/second"

    def build(*args, data="1"):
        images.do(*images.building(dockerfile, *args, files={"data": data}))
        return *images.sh("built", "cat /first /second").split(), images.names()["built"]

    def kept(*args, **kwargs):
        return [new == old for new, old in zip(build(*args, **kwargs), original, strict=True)]

    original = build()
    os.utime(images.dir / "context/data", (1, 1))
    assert kept() == [True, True, True]
    assert kept(data="2") == kept("--build-arg", "A=1") == [True, False, False]
    assert kept("--no-cache") == [False, False, False]


FAILURES = {
    "exit code": ("RUN echo \x1b[2Jwhy; exit 3", ["why", "line 2", "exit code 3"]),
    "timeout": ("RUN sleep 30", ["--timeout"]),
    "memory": ("RUN dd if=/dev/zero of=/dev/null bs=400M count=1", ["--memory-mib"]),
    "unknown user": ("USER ghost\nRUN true", ['no user "ghost"']),
    "no such program": ('RUN ["nope"]', ["there is no nope"]),
    "refused before any step": ("RUN sleep 30\nADD a b", ["line 3: ADD is not supported"]),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_build_says_why_and_makes_no_image(images, case):
    lines, causes = FAILURES[case]
    said = images.refusal(*images.building(f"FROM small\n{lines}", "--timeout", "1"))
    assert all(cause in said for cause in causes) and "\x1b" not in said, said


def test_a_step_is_root_only_over_the_image(images):
    canary = images.file("safe", "canary")
    canary.chmod(0o666)
    probes = f"echo hit >{canary}", "mount -t tmpfs none /old", "mknod /disk b 8 0", "cat /proc/1/environ"
    checks = "\n".join(f"RUN ! ({probe})" for probe in probes)
    images.do(*images.building(f"FROM small\nRUN chown 9 /old/a && echo x >/old/a\n{checks}"))
    assert canary.read_text() == "safe"
    subprocess.run(["busybox", "sh", "-c", probes[0]], check=True)
    assert canary.read_text() == "hit\n"


def test_an_interrupted_build_leaves_nothing_running_or_half_made(images, account):
    trees, arguments = images.trees(), images.building("FROM small\nRUN echo ready; sleep 60")
    command = account.command("image", *map(str, arguments))
    with subprocess.Popen(command, env=account.env(), stderr=subprocess.PIPE, text=True) as build:
        assert "ready\n" in build.stderr
        started = descendants(build.pid)
        build.send_signal(signal.SIGINT)
    wait_until(lambda: not survivors(started))
    assert (build.returncode, list(images.names()), images.trees()) == (130, ["small"], trees)


@pytest.mark.skipif(not IS_ROOT, reason="making the hosts needs root")
def test_a_step_installs_from_an_allowed_index_onto_a_shipped_image(images, account, flashpan):
    world = World(account.make_dir("world"))
    dockerfile = """
FROM base
LABEL flashpan.preload=canary flashpan.memory_mib=300
RUN pip install -q --retries 0 --trusted-host web.test -i http://web.test/simple canary
"""

    def build(*args):
        arguments = map(str, images.building(dockerfile, *args))
        command = world.host.command(*account.command("image", *arguments))
        return subprocess.run(command, env=account.env(), capture_output=True, text=True)

    def is_preloaded():
        code = "import sys; print('canary' in sys.modules); import canary"
        return json.loads(flashpan("run", "--image", "built", "--json", "-c", code).stdout)["stdout"]

    try:
        denied, allowed = build("--allow-host", "other.test"), build("--allow-host", "web.test")
        assert denied.returncode == 125 and "denied dns web.test: pass it to --allow-host" in denied.stderr
        assert (allowed.returncode, is_preloaded()) == (0, "False\ninstalled\n"), allowed.stderr
        assert (build("--trust").returncode, is_preloaded()) == (0, "True\n")
    finally:
        world.close()
