"""What is done to input and output on its way: validation, scrubbing, flags, and the terminal."""

import base64
import json
import os
import subprocess

import pytest

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

RUN = ("run", "--tier", "container", "-l", "bash")
HOSTILE = r"printf '\e[31mred\e]52;c;aGk=\a\e[2J\xc2\x9b'"


def test_escapes_are_neutralised_on_a_terminal_and_only_there(account, flashpan):
    ours, theirs = os.openpty()
    with open(ours, "rb", 0) as terminal, open(theirs, "wb") as output:
        command = account.command(*RUN, "-c", f"{HOSTILE} >&2")
        subprocess.run(command, env=account.env(), stdin=subprocess.DEVNULL, stderr=output, check=True)
        assert terminal.read(999).decode() == "\x1b[31mred␛]52;c;aGk=␇␛[2J<U+009B>\x1b[0m"
    assert flashpan(*RUN, "-c", HOSTILE).stdout == "\x1b[31mred\x1b]52;c;aGk=\a\x1b[2J\x9b"
    assert "\x1b]" not in flashpan(*RUN, "--neutralise", "always", "-c", HOSTILE).stdout
    assert flashpan(*RUN, "--json", "-c", HOSTILE).stdout.strip().isprintable()


def test_a_guests_names_stay_text_in_flashpans_own_lines(flashpan):
    ran = flashpan(*RUN, "--trace", "-c", r": >$'a\e[2J\nflashpan: forged'")
    assert ran.stderr.splitlines()[-1].endswith("openat /workspace/a␛[2J flashpan: forged")


MAKE = """mkdir out; cd out; cp /bin/true tool; chmod 4755 tool
base64 tool >notes.txt; echo '#!/bin/sh' >job; echo 1 >data"""


def test_collected_programs_are_flagged(server):
    files = server.execute(MAKE, language="bash", collect=["out"])["files"]
    assert {file["path"]: file.get("flags") for file in files} == {
        "out/data": None,
        "out/job": ["script"],
        "out/notes.txt": ["encoded_executable"],
        "out/tool": ["executable"],
    }
    assert server.bash("out/tool && ls out | wc -l", files=files) == "4\n"


def test_collected_files_are_saved_without_their_modes(flashpan, tmp_path):
    ran = flashpan(*RUN, "--collect", "out/tool", "--out-dir", "saved", "-c", MAKE, cwd=tmp_path)
    assert (tmp_path / "saved/out/tool").stat().st_mode == 0o100644
    assert 'out/tool is flagged ["executable"]' in ran.stderr


def test_the_command_line_shares_a_relative_path_under_the_same_name(flashpan, tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "in.txt").write_text("hi")
    ran = flashpan(
        *RUN, "--read-only", "in.txt", "--read-write", "./state", "-c", "cp in.txt state/", cwd=tmp_path
    )
    assert (ran.returncode, (tmp_path / "state/in.txt").read_text()) == (0, "hi")


def test_level_minimal_scrubs_streams_and_files(server):
    code = r"printf 'card-12'; sleep 0.1; printf '34 \e[1mx\n'; printf 'card-5\b6' | tee note >&2"
    with server.stream(code, language="bash", policy={"level": "minimal"}, collect=["note"]) as events:
        *chunks, result = events
    assert [chunk["data"] for chunk in chunks] == ["[redacted] x\n", "[redacted]"]
    assert "card" not in json.dumps(result) and result["files"][0]["content"] == "[redacted]"


@pytest.mark.parametrize(
    "fields",
    [
        {"code": "# \u202e"},
        {"stdin": "a\nb\x1b"},
        {"args": ["\U000e0041"]},
        {"env": {"LD_PRELOAD": "a"}},
        {"files": [{"path": "a", "content": "f0VMRgIBAQAAAAAA", "encoding": "base64"}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_level_minimal_validates_input(server, fields):
    assert server.refusal(**fields)[0] == 200
    assert server.refusal(**fields, policy={"level": "minimal"})[:2] == (400, "invalid_input")


def test_level_minimal_reads_shares_but_writes_none(server, share, flashpan):
    (share / "data").write_text("é\tplain\r\n")
    assert (
        server.bash(
            f"cat {share}/data", policy={"level": "minimal", "filesystem": {"read_only": [str(share)]}}
        )
        == "é\tplain\n"
    )
    assert server.refusal(policy={"level": "minimal", "filesystem": {"read_write": [str(share)]}})[:2] == (
        400,
        "invalid_policy",
    )
    assert [
        flashpan(*RUN, "--level", "minimal", "-c", "cat", stdin=text).returncode for text in ("a", "\x1b")
    ] == [0, 125]


def test_patterns_are_taken_out_of_a_file_that_is_not_utf8(server):
    code = r"printf 'caf\xe9,card-1' >latin"
    [file] = server.execute(code, language="bash", policy={"scrub": True}, collect=["latin"])["files"]
    assert base64.b64decode(file["content"]) == b"caf\xe9,[redacted]"
